"""The dense indexer loss and its gradient."""

from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from . import _C
from ._attention import _INPUT_COUNT, _INPUTS, Inputs, _fields
from ._final_gradients import final_gradients
from ._registry import (
    Run,
    bare_apply,
    composite,
    empty_like,
    kernel,
    lowered,
    lowered_keys,
    needs_autograd,
    refuse_transforms,
    require_range,
    rounded,
)
from ._selection import rows_of
from ._shortcut import intercepted

_INDEXER = "Tensor index_q, Tensor index_k, Tensor weights"
_OPTIONS = "float index_scale, Tensor? lse, SymInt? max_keys, int? scratch_limit, str? group"
_BY_ROW = ("q", "starts", "ends", "window_starts", "window_ends")
_SCRATCH_BYTES = 224 << 20


def _rows(inputs: Inputs, rows: slice) -> Inputs:
    tensors = {name: getattr(inputs, name) for name in _BY_ROW}
    return inputs._replace(**{name: t[rows] for name, t in tensors.items() if t is not None})


def _across_ranks(
    group: str,
    inputs: Inputs,
    indexer: tuple[Tensor, Tensor, Tensor, float],
    options: tuple[Tensor | None, int | None, int | None],
    outputs: tuple[Tensor, ...],
) -> None:
    """The library's loop over chunks, with an all-reduce of each chunk's mass."""
    index_q, index_k, weights, index_scale = indexer
    lse, max_keys, scratch_limit = options
    tokens, width = len(index_q), min(max_keys or len(index_k), len(index_k))
    step = max((scratch_limit or _SCRATCH_BYTES) // (8 * width + 1), 1)
    buffer = outputs[0].new_zeros(min(step, tokens), width)
    c10d: Any = torch.distributed.distributed_c10d
    ranks = c10d._resolve_process_group(group)
    for first in range(0, max(tokens, 1), step):
        rows = slice(first, first + step)
        chunk, mass = _rows(inputs, rows), buffer[: tokens - first]
        _C.run("dense_mass", None, *chunk, None if lse is None else lse[rows], mass, True, True, None)
        torch.distributed.all_reduce(mass, group=ranks)
        loss, *gradients = (t if i == 2 else t[rows] for i, t in enumerate(outputs))
        fields = (index_q[rows], index_k, weights[rows], index_scale, None, mass, max_keys, scratch_limit)
        _C.run(
            "dense_indexer_loss", None, *chunk, *fields, loss, *(gradients or (None,) * 3), None, first > 0
        )


@kernel(
    f"dense_indexer_loss_forward({_INDEXER}, {_INPUTS}, {_OPTIONS}, bool with_gradients) -> Tensor[]",
    replayed=False,
)
def _forward(run: Run, index_q: Tensor, index_k: Tensor, weights: Tensor, *arguments: Any) -> list[Tensor]:
    """Each row's loss and then, if asked for, the gradients of their sum."""
    inputs = Inputs._make(_fields(arguments[:_INPUT_COUNT]))
    index_scale, lse, max_keys, scratch_limit, group, with_gradients = arguments[_INPUT_COUNT:]
    if max_keys is not None:
        require_range("max_keys", max_keys, 0, _C.MAX_EXTENT)
        max_keys = torch.sym_max(max_keys, 1)  # the library reads 0 as its default
    if scratch_limit is not None:
        require_range("scratch_limit", scratch_limit, 0, 2**63 - 1)
        scratch_limit = max(scratch_limit, 1)
    outputs = [_C.empty(index_q, torch.float32, rows_of(inputs.q, 3))]
    if with_gradients:
        outputs += [empty_like(index_q), *(empty_like(t, torch.float32) for t in (index_k, weights))]
    indexer: Any = (index_q, rounded(index_k, index_q), weights, index_scale)
    fields = (
        *inputs,
        *indexer,
        lse,
        None,
        max_keys,
        scratch_limit,
        *[*outputs, None, None, None][:4],
        None,
        None,
    )
    if group is None or run is not _C.run:
        run("dense_indexer_loss", None, *fields)
    else:
        _C.plan("dense_indexer_loss", *fields)  # checks the whole before it is cut
        _across_ranks(group, inputs, indexer, (lse, max_keys, scratch_limit), tuple(outputs))
    return outputs


def _scaled(factor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Takes the gradients and then the inputs, so that autograd sees the result depend on those."""
    # As a vector the factor makes the product float32. As a scalar a GPU would round it to the gradient's
    # type, and a large loss scale overflows float16.
    return tuple(
        torch.mul(gradient, factor.view(1), out=torch.empty_like(gradient, dtype=like.dtype))
        for gradient, like in zip(tensors[:3], tensors[3:], strict=True)
    )


class DenseIndexerLoss(torch.autograd.Function):
    """The gradients come with the loss, since they need the same target. The backward only scales them."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        loss, *gradients = _forward(*arguments, True)
        ctx.save_for_backward(*gradients, *arguments[:3])
        ctx.others = len(arguments) - 3
        total: Tensor = loss.sum()
        return total

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("foveal.dense_indexer_loss does not support forward-mode differentiation")

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = final_gradients("dense_indexer_loss", _scaled, (d_loss, *ctx.saved_tensors))
        return *gradients, *[None] * ctx.others


_apply = bare_apply(DenseIndexerLoss)


def _loss(index_q: Tensor, index_k: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    refuse_transforms("foveal.dense_indexer_loss")
    inputs = Inputs._make(arguments[:_INPUT_COUNT])
    inputs = inputs._replace(
        q=lowered(inputs.q), kv=lowered_keys(inputs.kv), window_kv=lowered_keys(inputs.window_kv)
    )
    # The target is a constant, so the loss keeps no hold on the graph that made it.
    rest = [a.detach() if isinstance(a, Tensor) else a for a in (*inputs, *arguments[_INPUT_COUNT:])]
    indexer = (lowered(index_q), lowered_keys(index_k), weights)
    total: Tensor = (
        _apply(*indexer, *rest) if needs_autograd(*indexer) else _forward(*indexer, *rest, False)[0].sum()
    )
    return total


_loss_operator = composite(f"dense_indexer_loss({_INDEXER}, {_INPUTS}, {_OPTIONS}) -> Tensor", _loss)


def dense_indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    index_scale: float = 1.0,
    scale: float | None = None,
    sink: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    lse: Tensor | None = None,
    max_keys: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    group: "torch.distributed.ProcessGroup | None" = None,
    scratch_limit: int | None = None,
) -> Tensor:
    """How far the indexer's ranking of all visible keys is from dense attention's, with no [T, N] matrix.

    Over the keys j in [starts[t], ends[t]):

        mass[j] = sum_h softmax(q[t, h] against those keys, the window and the sink)[j]
        y = mass / mass.sum()        p = softmax(score[t])        loss[t] = sum(y * (ln y - ln p))

    Only `index_q`, `index_k` and `weights` get gradients. They are found along with the loss, and have the
    same bits on every run. A row with no keys adds exactly nothing, whatever it holds.

    Args:
        index_q: [T, Hi, 128], bfloat16 or float16; float32 too on the CPU.
        index_k: [N, 128]. It has index_q's type, or is float32: then it is rounded, but its gradient is not.
        weights: [T, Hi], float32 or 16-bit.
        q: [T, H, D], the attention's queries.
        kv: [N, D], the attention's keys.
        starts: [T], the first key that each row sees. 0 by default.
        ends: [T], one past the last. N by default. `key_ranges` makes both.
        index_scale: Multiplies the indexer's scores.
        scale: As in `sparse_attention`.
        sink: As in `sparse_attention`.
        window_kv: As in `sparse_attention`.
        window_starts: As in `sparse_attention`.
        window_ends: As in `sparse_attention`.
        window: As in `sparse_attention`.
        lse: [T, H] float32, if attention over these same ranges and this window has given it already. Saves
            about a third of the time.
        max_keys: The most keys that a row sees, N by default. Makes many short documents faster. The loss is
            NaN if a row sees more.
        reduction: "mean" over all T rows, or "sum".
        group: Tensor-parallel ranks that each have some of the attention's heads, and the same indexer. Each
            gets the whole loss and the whole gradients.
        scratch_limit: The most bytes for a chunk of rows' scores and mass. 224 MiB by default on a GPU.

    Returns:
        A float32 scalar.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    inputs = Inputs(
        q, kv, None, None, sink, scale, starts, ends, window_kv, window_starts, window_ends, window
    )
    options = (index_scale, lse, max_keys, scratch_limit, None if group is None else group.group_name)
    loss: Tensor = (_loss_operator if intercepted() else _loss)(index_q, index_k, weights, *inputs, *options)
    rows: Any = torch.sym_max(q.shape[0], 1)
    if reduction == "mean":
        loss = loss / rows
    return loss
