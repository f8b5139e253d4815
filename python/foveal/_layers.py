"""One call for each kind of attention layer: selection, attention and the indexer's loss."""

from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ._attached_loss import attach_loss, attend_with_loss
from ._attention import Inputs, sparse_attention
from ._compressor import entry_layout
from ._dense_loss import dense_indexer_loss
from ._layouts import KeyRanges, compact_indices, key_ranges
from ._loss import indexer_loss
from ._quantize import quantize, quantize_rows
from ._registry import lowered, require_tensor
from ._selection import Selection, indexer_topk
from ._shortcut import intercepted

Offsets = Tensor | int | None


class Indexer(NamedTuple):
    """A layer's indexer: its projected tensors, how it selects, and how it learns."""

    q: Tensor
    """[T, Hi, 128] or [B, S, Hi, 128], a row for each query."""
    k: Tensor
    """[N, 128] or [B, Sk, 128], a row for each key that may be selected: kv's in DSA, the entries' in CSA."""
    weights: Tensor
    """[T, Hi] or [B, S, Hi]."""
    topk: int
    """How many keys each query keeps."""
    scale: float = 1.0
    """Multiplies the scores. The models use (Hi * 128) ** -0.5."""
    quantize: Literal["fp8", "mxfp8"] | None = None
    """Select from q and k rounded to this format. The loss still uses and trains them as they are."""
    loss: Literal["sparse", "dense"] | None = "sparse"
    """Over the selected keys, over all visible keys (for warm-up), or not at all."""
    reduction: Literal["mean", "sum"] | int = "mean"
    """The mean is over the rows of this call that are not padding. A number divides the sum by that many."""
    group: Any = None
    """The tensor-parallel process group that shares the attention's heads, to add up the loss's target."""
    max_keys: int | None = None
    """The most keys in any packed document. Optional: it makes the dense loss of short documents faster."""
    coefficient: float | Tensor | None = None
    """If given, the layer returns no loss, and `out`'s backward also differentiates the loss times this,
    which is faster. A tensor is one float32. If it requires a gradient, that is the loss's value."""


class LayerOutput(NamedTuple):
    """What a layer returns. The leading axes are q's: [T] or [B, S]."""

    out: Tensor
    """[..., H, d_v] in q's type. Zero on padding rows."""
    loss: Tensor | None
    """The indexer's loss, a float32 scalar that trains only it. None if it has none, or has a coefficient."""
    indices: Tensor | None
    """[..., topk] int32: the chosen rows of the keys, counted over the whole batch, then -1."""


def _check_rows(name: str, tensor: Tensor, axes: int, like: str, rows: tuple[int, ...]) -> None:
    """A tensor with `axes` of its own must have the same leading ones as another."""
    require_tensor(name, tensor)
    if tensor.ndim != len(rows) + axes or tensor.shape[: len(rows)] != rows:
        raise ValueError(
            f"{name} must have {len(rows) + axes} axes and start with {list(rows)} like {like}, "
            f"got shape {list(tensor.shape)}"
        )


def _trains(indexer: Indexer) -> bool:
    tensors = (indexer.q, indexer.k, indexer.weights, indexer.coefficient)
    return torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)


def _checked_coefficient(indexer: Indexer, q: Tensor) -> Indexer:
    """Drops a loss that nothing would see."""
    given = indexer.coefficient
    if given is None:
        return indexer
    if not isinstance(given, int | float | Real | torch.SymFloat):
        require_tensor("indexer.coefficient, unless a number,", given)
        if given.numel() != 1 or given.dtype != torch.float32 or given.device != q.device:
            raise ValueError(
                f"indexer.coefficient must be one float32 on {q.device}, "
                f"got shape {list(given.shape)} of {given.dtype} on {given.device}"
            )
    return indexer if _trains(indexer) else indexer._replace(loss=None)


def _checked_indexer(
    indexer: Indexer | None, q: Tensor, keys: Tensor, ranges: KeyRanges | None
) -> Indexer | None:
    """With max_keys: a sequence has no more keys than its share, unless the ranges are the caller's."""
    if indexer is None:
        return None
    if not isinstance(indexer, Indexer):
        raise TypeError(f"indexer must be a foveal.Indexer, got {type(indexer).__name__}")
    _check_rows("indexer.q", indexer.q, 2, "q", q.shape[:-2])
    _check_rows("indexer.weights", indexer.weights, 0, "indexer.q", indexer.q.shape[:-1])
    _check_rows("indexer.k", indexer.k, 1, "the keys that it stands for", keys.shape[:-1])
    for name, value, allowed in (
        ("quantize", indexer.quantize, (None, "fp8", "mxfp8")),
        ("loss", indexer.loss, (None, "sparse", "dense")),
    ):
        if value not in allowed:
            raise ValueError(f"indexer.{name} must be one of {allowed}, got {value!r}")
    reduction = indexer.reduction
    is_count = isinstance(reduction, int | Integral | torch.SymInt) and reduction > 0
    if not is_count and not (isinstance(reduction, str) and reduction in ("mean", "sum")):
        raise ValueError(
            f"indexer.reduction must be one of 'mean', 'sum' or a count of rows, got {reduction!r}"
        )
    indexer = _checked_coefficient(indexer, q)
    if indexer.max_keys is not None or ranges is not None:
        return indexer
    return indexer._replace(max_keys=keys.shape[-2])


def _check_layout(q: Tensor, kv: Tensor, ranges: KeyRanges | None, *tables: Offsets) -> None:
    """`tables` are cu_seqlens_q, cu_seqlens_k, q_causal_offsets, and then any others."""
    require_tensor("q", q)
    if q.ndim not in (3, 4):
        raise ValueError(f"q must have shape [T, H, D] or [B, S, H, D], got {list(q.shape)}")
    _check_rows("kv", kv, 2, "q", q.shape[:-3])
    cu_seqlens_q, cu_seqlens_k, offsets = tables[:3]
    if ranges is not None:
        if any(table is not None for table in tables):
            raise ValueError("give either ranges, or cu_seqlens and offsets, got some of each")
    elif cu_seqlens_q is not None and q.ndim == 4:
        raise ValueError(f"with cu_seqlens_q, q must have shape [T, H, D], got {list(q.shape)}")
    elif (
        cu_seqlens_k is None and kv.shape[-2] != q.shape[-3] and (offsets is None or cu_seqlens_q is not None)
    ):
        needed = "q_causal_offsets" if cu_seqlens_q is None else "cu_seqlens_k"
        raise ValueError(f"{q.shape[-3]} queries beside {kv.shape[-2]} rows of kv need {needed}, got None")


def _tokens(q: Tensor) -> int:
    return q.shape[0] * q.shape[1] if q.ndim == 4 else q.shape[0]


def _causal_ranges(
    q: Tensor, keys: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, offsets: Offsets, ratio: int
) -> KeyRanges:
    sizes: dict[str, Any] = {"seqlen_q": q.shape[-3], "seqlen_k": keys.shape[-2]}
    if cu_q is not None or cu_k is not None:
        sizes = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_q if cu_k is None else cu_k}
    return key_ranges(_tokens(q), **sizes, q_causal_offsets=offsets, ratio=ratio, device=q.device)


def _without_padding(name: str, ranges: KeyRanges, q: Tensor, padding: Tensor | None) -> KeyRanges:
    if len(ranges) != 2:
        raise ValueError(f"{name} must be a pair of starts and ends, got a length of {len(ranges)}")
    starts, ends = ranges
    rows = (_tokens(q),)
    _check_rows(f"{name}.starts", starts, 0, "q's flat rows", rows)
    _check_rows(f"{name}.ends", ends, 0, "q's flat rows", rows)
    if padding is None:
        return KeyRanges(starts, ends)
    _check_rows("padding", padding, 0, "q", q.shape[:-2])
    if padding.dtype != torch.bool:  # a mask of ones and zeros usually means the opposite
        raise ValueError(f"padding must be bool, and true on padding rows, got {padding.dtype}")
    if padding.device != q.device:
        raise ValueError(f"padding must be on q's device, {q.device}, got {padding.device}")
    return KeyRanges(starts, torch.where(padding.flatten(), starts, ends))


def _flat(indexer: Indexer) -> tuple[Tensor, Tensor, Tensor]:
    return indexer.q.flatten(0, -3), indexer.k.flatten(0, -2), indexer.weights.flatten(0, -2)


def select(indexer: Indexer, ranges: KeyRanges, *, return_scores: bool = False) -> Selection:
    """A layer's first step: the keys that the indexer chooses within each flat row's range."""
    q, k, weights = (tensor.detach() for tensor in _flat(indexer))
    options: dict[str, Any] = {"scale": indexer.scale, "return_scores": return_scores}
    if indexer.quantize == "fp8":
        q, q_scale = quantize_rows(q, power_of_two=True)
        k, options["k_scale"] = quantize_rows(k, power_of_two=True)
        weights = weights * q_scale
    elif indexer.quantize == "mxfp8":
        q, options["q_block_scale"] = quantize(q, "mxfp8", blocked=False)[:2]
        k, options["k_block_scale"] = quantize(k, "mxfp8", blocked=False)[:2]
    else:
        q = lowered(q)
        k = k.to(q.dtype) if k.dtype == torch.float32 else lowered(k)  # as the losses round it
    return indexer_topk(q, k, weights, indexer.topk, starts=ranges[0], ends=ranges[1], **options)


def _waits_for_backward(indexer: Indexer) -> bool:
    """Whether the loss takes its target from the attention's backward."""
    return indexer.loss == "sparse" and indexer.coefficient is not None


def _counted_rows(indexer: Indexer, own_tokens: KeyRanges) -> Tensor | int:
    if isinstance(indexer.reduction, str) and indexer.reduction == "mean":
        return (own_tokens.ends > own_tokens.starts).sum().clamp(min=1)
    return 1 if isinstance(indexer.reduction, str) else indexer.reduction


def _scalar(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.view(())
    if torch.compiler.is_compiling():  # which would compile again for each number that fills a tensor
        one: Tensor = like.new_ones((), dtype=torch.float32)
        return one.mul(value)
    return like.new_full((), value, dtype=torch.float32)


def _selection(q: Tensor, indexer: Indexer | None, indices: Tensor | None, ranges: KeyRanges) -> Selection:
    if indices is not None:
        _check_rows("indices", indices, 1, "q", q.shape[:-2])
        return compact_indices(indices.flatten(0, -2), starts=ranges.starts, ends=ranges.ends)
    if indexer is None:
        raise ValueError("the layer needs an indexer or indices, got neither")
    # The loss can use selection's scores, unless `keep_selection` may be at work: it would keep them too.
    reuse = (
        indexer.loss == "sparse"
        and not _waits_for_backward(indexer)
        and indexer.quantize is None
        and not intercepted()
    )
    return select(indexer, ranges, return_scores=reuse)


def _attend_to_selection(
    q: Tensor,
    keys: Tensor,
    indexer: Indexer | None,
    indices: Tensor | None,
    ranges: KeyRanges,
    own_tokens: KeyRanges,
    d_v: int | None,
    shared: dict[str, Any],
) -> LayerOutput:
    """A query is padding if it sees none of `own_tokens`. Attention and the dense loss both take `shared`."""
    ids, lengths, scores = _selection(q, indexer, indices, ranges)
    rows, q, keys = q.shape[:-2], q.flatten(0, -3), keys.flatten(0, -2)
    loss = None
    if indexer is not None and _waits_for_backward(indexer):
        out = attend_with_loss(
            Inputs(q, keys, ids, lengths, **shared),
            d_v,
            _flat(indexer),
            scale=indexer.scale,
            group=indexer.group,
            coefficient=_scalar(indexer.coefficient, q),
            rows=_scalar(_counted_rows(indexer, own_tokens), q),
        )
    elif indexer is not None and indexer.loss == "sparse":
        out, mass = sparse_attention(q, keys, ids, lengths=lengths, d_v=d_v, return_mass=True, **shared)
        if indexer.group is not None:
            torch.distributed.all_reduce(mass, group=indexer.group)
        options: dict[str, Any] = {"lengths": lengths, "scale": indexer.scale, "scores": scores}
        loss = indexer_loss(*_flat(indexer), ids, mass, reduction="sum", **options)
    else:
        out = sparse_attention(q, keys, ids, lengths=lengths, d_v=d_v, **shared)
    if indexer is not None and indexer.loss == "dense":
        options = {"index_scale": indexer.scale, "group": indexer.group, "max_keys": indexer.max_keys}
        options |= {"starts": ranges.starts, "ends": ranges.ends, **shared}
        loss = dense_indexer_loss(*_flat(indexer), q, keys, reduction="sum", **options)
    if indexer is not None and loss is not None:
        loss = loss / _counted_rows(indexer, own_tokens)
        if indexer.coefficient is not None:
            out, loss = attach_loss(out, loss * _scalar(indexer.coefficient, q)), None
    return LayerOutput(out.unflatten(0, rows), loss, ids.unflatten(0, rows))


def dsa_attention(
    q: Tensor,
    kv: Tensor,
    indexer: Indexer | None = None,
    *,
    indices: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_causal_offsets: Offsets = None,
    ranges: KeyRanges | None = None,
    padding: Tensor | None = None,
) -> LayerOutput:
    """The attention of a DeepSeek-V3.2 or GLM-5 layer: each query attends to the keys that it selects.

    The tokens are one sequence, a batch, or packed documents. A query sees the keys of its own sequence up to
    its own position. `out` trains q, kv and the sink, and the indexer's loss trains its tensors.

    Args:
        q: [T, H, D], or [B, S, H, D] for a batch.
        kv: [N, D] or [B, Sk, D].
        indexer: Selects the keys unless `indices` are given, and has the loss.
        indices: The ids that an earlier layer returned. Those that a query may not see are dropped.
        scale: Multiplies the logits. D ** -0.5 by default.
        sink: [H], as in `sparse_attention`.
        d_v: As in `sparse_attention`.
        cu_seqlens_q: [B + 1], where each packed document's queries start. Rows outside it are padding.
        cu_seqlens_k: [B + 1], the same for its keys. `cu_seqlens_q` by default.
        q_causal_offsets: [B] or one number, the position of each sequence's first query. 0 by default.
        ranges: In place of the last three, the flat rows of `kv` that each flat query sees.
        padding: [T] or [B, S], bool: true on further queries that see nothing and do not count in the loss.
    """
    _check_layout(q, kv, ranges, cu_seqlens_q, cu_seqlens_k, q_causal_offsets)
    indexer = _checked_indexer(indexer, q, kv, ranges)
    if ranges is None:
        ranges = _causal_ranges(q, kv, cu_seqlens_q, cu_seqlens_k, q_causal_offsets, 1)
    ranges = _without_padding("ranges", ranges, q, padding)
    return _attend_to_selection(q, kv, indexer, indices, ranges, ranges, d_v, {"scale": scale, "sink": sink})


def _entry_ranges(
    q: Tensor, kv: Tensor, entries: Tensor, ratio: int | None, tables: tuple[Any, ...]
) -> KeyRanges:
    cu_q, cu_k, offsets, cu_entries, kv_offsets = tables
    if not isinstance(ratio, Integral | torch.SymInt) or ratio < 1:
        raise ValueError(f"entries need a whole ratio of 1 or more, got {ratio!r}")
    if cu_entries is None and kv_offsets is None and entries.shape[-2] != kv.shape[-2] // ratio:
        raise ValueError(
            f"entries must have {kv.shape[-2] // ratio} rows for {kv.shape[-2]} of kv at ratio {ratio}, "
            f"got {entries.shape[-2]}; otherwise give cu_seqlens_entries or kv_offsets"
        )
    if cu_entries is None and cu_q is not None:
        if kv_offsets is not None:
            raise ValueError("packed documents with kv_offsets need cu_seqlens_entries, got None")
        cu_entries = entry_layout(0, cu_q if cu_k is None else cu_k, ratio).cu_seqlens
    return _causal_ranges(q, entries, cu_q, cu_entries, offsets, ratio)


def _check_offsets(q: Tensor, cu_q: Tensor | None, **offsets: Offsets) -> None:
    """One is subtracted from the other before the library sees them, and that would broadcast."""
    sequences = q.shape[0] if q.ndim == 4 else 1
    if isinstance(cu_q, Tensor):
        sequences = cu_q.numel() - 1
    for name, given in offsets.items():
        if given is not None and not isinstance(given, int | Integral | torch.SymInt):
            _check_rows(name, given, 0, "the sequences", (sequences,))
            if given.dtype not in (torch.int32, torch.int64) or given.device != q.device:
                raise ValueError(
                    f"{name} must be int32 or int64 on {q.device}, got {given.dtype} on {given.device}"
                )


def compressed_attention(
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None = None,
    indexer: Indexer | None = None,
    *,
    ratio: int | None = None,
    window: int = 128,
    indices: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_entries: Tensor | None = None,
    q_causal_offsets: Offsets = None,
    kv_offsets: Offsets = None,
    ranges: KeyRanges | None = None,
    window_ranges: KeyRanges | None = None,
    padding: Tensor | None = None,
) -> LayerOutput:
    """The attention of a DeepSeek-V4 layer: one softmax over a window of tokens, entries and the sink.

    The query at position p sees the tokens from p - window + 1 to p, and may see the first (p + 1) // ratio
    entries of its sequence. With an indexer or `indices` it attends to the chosen entries (CSA), with neither
    to all of them (HCA), and without entries to the window alone.

    Args:
        q: [T, H, D], or [B, S, H, D] for a batch.
        kv: [N, D] or [B, Sk, D], the tokens' keys.
        entries: [E, D] or [B, Se, D], the compressed keys: `compress`'s result after its norm and RoPE.
        indexer: Selects among the entries unless `indices` are given, and has the loss.
        ratio: Tokens for each entry. Needed with `entries`.
        window: How many tokens a query sees, its own among them.
        indices: The ids that an earlier layer returned. Those that a query may not see are dropped.
        scale: Multiplies the logits. D ** -0.5 by default.
        sink: [H], as in `sparse_attention`.
        d_v: As in `sparse_attention`.
        cu_seqlens_q: [B + 1], where each packed document's queries start. Rows outside it are padding.
        cu_seqlens_k: [B + 1], the same for its rows of `kv`. `cu_seqlens_q` by default.
        cu_seqlens_entries: [B + 1], the same for its entries. By default, as `compress` lays out
            documents that start at `cu_seqlens_k`.
        q_causal_offsets: [B] or one number, the position of each sequence's first query. 0 by default.
        kv_offsets: The same for its first row of `kv`, which need hold only the queries' windows.
        ranges: In place of `ratio` and the last five, the flat entries that each flat query may see.
        window_ranges: Goes with `ranges`: the same for `kv`, of which the last `window` rows count.
        padding: [T] or [B, S], bool: true on further queries that see nothing and do not count in the loss.
    """
    tables = (cu_seqlens_q, cu_seqlens_k, q_causal_offsets, cu_seqlens_entries, kv_offsets)
    _check_layout(q, kv, window_ranges, *tables)
    if entries is not None:
        _check_rows("entries", entries, 2, "q", q.shape[:-3])
        if (ranges is None) != (window_ranges is None):
            raise ValueError("ranges and window_ranges must be given together, got only one")
        ranges = _entry_ranges(q, kv, entries, ratio, tables) if ranges is None else ranges
        indexer = _checked_indexer(indexer, q, entries, window_ranges)
    elif indexer is not None or indices is not None or ranges is not None or ratio:
        raise ValueError("an indexer, indices, ranges or a ratio need entries, got None")
    if window_ranges is None:
        if kv_offsets is not None:
            _check_offsets(q, cu_seqlens_q, q_causal_offsets=q_causal_offsets, kv_offsets=kv_offsets)
            q_causal_offsets = -kv_offsets if q_causal_offsets is None else q_causal_offsets - kv_offsets
        window_ranges = _causal_ranges(q, kv, cu_seqlens_q, cu_seqlens_k, q_causal_offsets, 1)
    near = _without_padding("window_ranges", window_ranges, q, padding)
    shared: dict[str, Any] = {"scale": scale, "sink": sink, "window": window, "window_kv": kv.flatten(0, -2)}
    shared |= {"window_starts": near.starts, "window_ends": near.ends}

    if entries is None or ranges is None:
        out = sparse_attention(q.flatten(0, -3), None, d_v=d_v, **shared)
    else:
        far = _without_padding("ranges", ranges, q, padding)
        if indexer is not None or indices is not None:
            return _attend_to_selection(q, entries, indexer, indices, far, near, d_v, shared)
        shared |= {"starts": far.starts, "ends": far.ends}
        out = sparse_attention(q.flatten(0, -3), entries.flatten(0, -2), d_v=d_v, **shared)
    return LayerOutput(out.unflatten(0, q.shape[:-2]), None, None)


def keep_selection() -> tuple[Any, Any]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint`: keeps the ids, so that selection runs once."""
    contexts: tuple[Any, Any] = create_selective_checkpoint_contexts([torch.ops.foveal.indexer_topk.default])
    return contexts
