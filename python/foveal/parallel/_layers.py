"""The one-call layers and the compressor, on one rank's share of the tokens."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .. import _compressor, _layers
from .._layers import Indexer, LayerOutput
from .._layouts import KeyRanges
from ._exchange import Pending, Route
from ._split import Split, require_rows


def _started(name: str, rows: Tensor | Pending, start: Callable[[Tensor], Pending], route: Route) -> Pending:
    pending = start(rows) if isinstance(rows, Tensor) else rows
    if pending.route is not route:
        raise ValueError(f"{name} was sent for another split, ratio or window than this call's")
    return pending


def _select(
    indexer: Indexer | None, keys: Pending | None, indices: Tensor | None, ranges: KeyRanges, longest: int
) -> tuple[Indexer | None, Tensor | None]:
    """Selection needs only the indexer's keys, so it runs while the attention's are on their way."""
    if indexer is None or keys is None:
        return None, indices
    indexer = indexer._replace(k=keys.wait(widen=indexer.loss is not None), max_keys=longest or None)
    return indexer, _layers.select(indexer, ranges).indices if indices is None else indices


def _own_share(split: Split, indexer: Indexer | None) -> Indexer | None:
    """Takes the loss's mean over the whole pack."""
    if indexer is None or indexer.reduction != "mean":
        return indexer
    return indexer._replace(reduction=max(split.queries, 1))


def dsa_attention(
    split: Split,
    q: Tensor,
    kv: Tensor | Pending,
    indexer: Indexer | None = None,
    *,
    indices: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
) -> LayerOutput:
    """`foveal.dsa_attention` for this rank's queries. All ranks call it, and its backward, together.

    Every tensor has a row for each of this rank's tokens, the indexer's k too. `kv` may also be what
    `split.gather` returned. The ids count over the whole pack, and the ranks' losses add up to the pack's.
    """
    require_rows("q", q, len(split.ids))
    keys = None if indexer is None else split.gather(indexer.k)
    pool = _started("kv", kv, split.gather, split.tokens.gather)
    indexer, indices = _select(indexer, keys, indices, split.ranges, split.longest)
    layer = partial(_layers.dsa_attention, q, pool.wait(), indices=indices, ranges=split.ranges)
    return layer(_own_share(split, indexer), scale=scale, sink=sink, d_v=d_v)


def compress(split: Split, values: Tensor, gates: Tensor, bias: Tensor, *, overlap: bool = False) -> Tensor:
    """`foveal.compress` from this rank's tokens to its entries, which are at `split.entry_positions(ratio)`.

    Where a block crosses to other ranks, their rows are fetched.
    """
    require_rows("values", values, len(split.ids))
    require_rows("gates", gates, len(split.ids))
    route, cu_seqlens, kept = split.blocks(len(bias), overlap)
    # One entry alone uses each element, so its gradient is no sum and loses nothing in 16 bits.
    values, gates = (trip.wait(widen=False) for trip in (Pending(values, route), Pending(gates, route)))
    entries = _compressor.compress(values, gates, bias, overlap=overlap, cu_seqlens=cu_seqlens)
    return entries.index_select(0, kept)


def compressed_attention(
    split: Split,
    q: Tensor,
    kv: Tensor | Pending,
    entries: Tensor | Pending | None = None,
    indexer: Indexer | None = None,
    *,
    ratio: int | None = None,
    window: int = 128,
    indices: Tensor | None = None,
    scale: float | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
) -> LayerOutput:
    """`foveal.compressed_attention` for this rank's queries. All ranks call it, and its backward, together.

    `entries` and the indexer's k have a row for each of this rank's entries, and the other tensors for each
    of its tokens. `kv` may also be what `split.fetch_window` returned, and `entries` what `split.gather` did.
    The ids count over the whole pack's entries, and the ranks' losses add up to the pack's.
    """
    require_rows("q", q, len(split.ids))
    route, window_ranges = split.window(window)
    near = _started("kv", kv, partial(split.fetch_window, window=window), route)
    pool = ranges = None
    if entries is not None:
        if ratio is None:
            raise ValueError("entries need a ratio, got None")
        layout = split.entries(ratio)
        keys = None if indexer is None else split.gather(indexer.k, ratio=ratio)
        far = _started("entries", entries, partial(split.gather, ratio=ratio), layout.shares.gather)
        indexer, indices = _select(indexer, keys, indices, layout.ranges, split.longest // ratio)
        pool, ranges = far.wait(), layout.ranges
    layer = partial(_layers.compressed_attention, q, near.wait(), pool, window=window, indices=indices)
    layer = partial(layer, ranges=ranges, window_ranges=window_ranges, scale=scale, sink=sink, d_v=d_v)
    return layer(_own_share(split, indexer))
