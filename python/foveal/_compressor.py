"""DeepSeek-V4's compressor and its gradient."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from . import _C
from ._final_gradients import final_gradients
from ._registry import (
    Run,
    bare_apply,
    composite,
    empty_like,
    kernel,
    needs_autograd,
    refuse_transforms,
    require_range,
    require_tensor,
)
from ._selection import rows_of
from ._shortcut import intercepted

_INPUTS = (
    "Tensor values, Tensor gates, Tensor bias, Tensor? cu_seqlens, Tensor? cu_entries, SymInt? seqlen,"
    " bool overlap"
)


class EntryLayout(NamedTuple):
    """Where the entries of packed documents lie."""

    cu_seqlens: Tensor
    """[B + 1] int32: where each document's entries start."""
    positions: Tensor
    """[T // ratio] int32: ratio * j for a document's entry j, which is its position for RoPE; or else 0."""


@kernel("entry_layout(Tensor cu_seqlens, int ratio, SymInt rows) -> (Tensor cu_entries, Tensor positions)")
def _entry_layout(run: Run, cu_seqlens: Tensor, ratio: int, rows: int) -> tuple[Tensor, Tensor]:
    cu_entries = _C.empty(cu_seqlens, torch.int32, rows_of(cu_seqlens, 1))
    positions = _C.empty(cu_seqlens, torch.int32, rows)
    run("entry_layout", None, cu_seqlens, ratio, cu_entries, positions)
    return cu_entries, positions


@kernel(f"compressor_forward({_INPUTS}, SymInt rows) -> Tensor")
def _forward(
    run: Run,
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    cu_seqlens: Tensor | None,
    cu_entries: Tensor | None,
    seqlen: int | None,
    overlap: bool,
    rows: int,
) -> Tensor:
    require_range("rows", rows, 0, _C.MAX_EXTENT)
    width = values.shape[1] if values.ndim == 2 else 0  # `run` refuses any other rank
    entries = _C.empty(values, values.dtype, rows, width // 2 if overlap else width)
    run("compressor_forward", None, values, gates, bias, cu_seqlens, cu_entries, seqlen, overlap, entries)
    return entries


@kernel(
    f"compressor_backward({_INPUTS}, Tensor d_entries) -> (Tensor d_values, Tensor d_gates, Tensor d_bias)"
)
def _backward(
    run: Run,
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    cu_seqlens: Tensor | None,
    cu_entries: Tensor | None,
    seqlen: int | None,
    overlap: bool,
    d_entries: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = (empty_like(values), empty_like(gates), empty_like(bias, torch.float32))
    inputs = (values, gates, bias, cu_seqlens, cu_entries, seqlen, overlap)
    run("compressor_backward", None, *inputs, d_entries, *gradients)
    return gradients


class Compressor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:5])
        ctx.options = arguments[5:7]
        return _forward(*arguments)

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("foveal.compress does not support forward-mode differentiation")

    @staticmethod
    def backward(ctx: Any, d_entries: Tensor) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.options, d_entries)
        return *final_gradients("compress", _backward, arguments), *(None,) * 5


_apply = bare_apply(Compressor)


def _compress(
    values: Tensor, gates: Tensor, bias: Tensor, cu_seqlens: Tensor | None = None, overlap: bool = False
) -> Tensor:
    refuse_transforms("foveal.compress")
    if values.ndim != 2 and (values.ndim != 3 or cu_seqlens is not None):
        raise ValueError(
            f"values must have shape [T, W], or [B, S, W] without cu_seqlens, got {list(values.shape)}"
        )
    if gates.shape != values.shape:
        raise ValueError(f"gates must have values' shape {list(values.shape)}, got {list(gates.shape)}")
    if bias.ndim != 2 or bias.shape[0] == 0:
        raise ValueError(f"bias must have shape [ratio, W] with a ratio of 1 or more, got {list(bias.shape)}")
    ratio, seqlen = bias.shape[0], values.shape[-2]
    layout: tuple[Tensor | None, Tensor | None, int | None]
    if cu_seqlens is None:
        layout = (None, None, seqlen)
    else:
        layout = (cu_seqlens, _entry_layout(cu_seqlens, ratio, 0)[0], None)
    forward = _apply if needs_autograd(values, gates, bias) else _forward
    if values.ndim == 2:
        entries: Tensor = forward(values, gates, bias, *layout, overlap, seqlen // ratio)
    else:
        shape = (values.shape[0], seqlen // ratio)
        inputs = (values.flatten(0, 1), gates.flatten(0, 1), bias)
        entries = forward(*inputs, *layout, overlap, shape[0] * shape[1]).unflatten(0, shape)
    return entries


_compress_operator = composite(
    "compress(Tensor values, Tensor gates, Tensor bias, Tensor? cu_seqlens=None, bool overlap=False)"
    " -> Tensor",
    _compress,
)


def compress(
    values: Tensor, gates: Tensor, bias: Tensor, *, overlap: bool = False, cu_seqlens: Tensor | None = None
) -> Tensor:
    """Pools each whole block of `ratio` tokens into an entry, with a softmax over them for each channel.

        entry = sum_i softmax_i(gates[i] + bias[i % ratio]) * values[i]

    All three tensors get gradients, which are bitwise repeatable.

    Args:
        values: [T, W], or [B, S, W] for a batch; float32 or 16-bit.
        gates: The same.
        bias: [ratio, W], float32 or 16-bit. Its first extent, at most 1024, sets the ratio.
        overlap: As in CSA: W is twice an entry's width, and one softmax covers the second half of the block's
            columns and the first half of the previous block's.
        cu_seqlens: [B + 1], where each packed document starts.

    Returns:
        [T // ratio, d] or [B, S // ratio, d] in values' type, where d, a multiple of 16, is W or with overlap
        W / 2. Packed documents' entries lie as `entry_layout` says, and zeros follow them.
    """
    for name, tensor in (("values", values), ("gates", gates), ("bias", bias)):
        require_tensor(name, tensor)
    call = _compress_operator if intercepted() else _compress
    entries: Tensor = call(values, gates, bias, cu_seqlens, overlap)
    return entries


def entry_layout(tokens: int, cu_seqlens: Tensor, ratio: int) -> EntryLayout:
    """Where `compress` puts the entries of packed documents: back to back, length // ratio for each.

    Args:
        tokens: T, the number of tokens in all.
        cu_seqlens: [B + 1], where each document starts.
        ratio: Tokens for each entry.
    """
    require_range("tokens", tokens, 0, _C.MAX_EXTENT)
    require_range("ratio", ratio, 1, _C.MAX_EXTENT)
    return EntryLayout(*_entry_layout(cu_seqlens, ratio, tokens // ratio))
