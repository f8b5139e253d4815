"""The outputs that upstream's kernels make in their epilogues. Here a second pass quantises."""

import math

import torch
from torch import Tensor

from .... import _C
from ..._calls import run
from ._call import Call
from ._layouts import FLOATS, FP4, FP8, HALVES, in_memory_order, matrix, new_matrix, new_scales, scale_shape


def new_outputs(call: Call, name: str, width: int, amax_shape: tuple[int, ...], *, with_column: bool) -> None:
    """Gives the call its D, under `name`, and what goes with D's type. A given D is kept."""
    dtype, tokens, like = call.d_dtype or torch.bfloat16, len(call.a_tensor), call.a_tensor
    if dtype not in (*FLOATS, *FP8):
        raise NotImplementedError(f"d_dtype must be float32, 16-bit or FP8, got {dtype}")
    if (given := getattr(call, name)) is None:
        call.set(**{name: new_matrix(call, width, dtype)})
    elif given.dtype != dtype:
        raise ValueError(f"{name} must have dtype {dtype}, got {given.dtype}")
    if call.sfa_tensor is None:
        return
    if with_column:
        call.set(d_col_tensor=new_matrix(call, width, dtype))
    if dtype in HALVES and call.generate_amax is not False:
        call.set(amax_tensor=like.new_full(amax_shape, -math.inf, dtype=torch.float32))
    if dtype in FP8 and like.dtype in FP8:
        call.set(sfd_row_tensor=new_scales(call, tokens, width, call.sfa_tensor.dtype))
        call.set(
            sfd_col_tensor=new_scales(call, width, tokens, call.sfa_tensor.dtype) if with_column else None
        )


def staged(name: str, out: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Where the product is to write: the output itself, unless that is FP8 or FP4."""
    rows = matrix(name, out)
    if out.dtype in FLOATS:
        return rows
    return _C.empty(rows, dtype, len(rows), rows.shape[1] * (2 if out.dtype == FP4 else 1))


def cast_staged(name: str, values: Tensor, out: Tensor) -> None:
    """Finishes an output that has no scales."""
    if out.dtype in FP8:
        limit = torch.finfo(out.dtype).max
        matrix(name, out).copy_(values.clamp_(-limit, limit))
    elif out.dtype not in FLOATS:
        raise ValueError(f"{name} of dtype {out.dtype} needs a tensor for its scales")


def _coded_fields(call: Call, x: Tensor, data: Tensor, scales: Tensor, prefix: str = "") -> dict[str, object]:
    """Blocks run along x's last axis."""
    shape, stored = scale_shape(x.shape[0], x.shape[1], call.sf_vec_size), in_memory_order(scales)
    if stored.numel() != math.prod(shape) or not stored.is_contiguous():
        raise ValueError(
            f"the scales of {list(x.shape)} values must be {math.prod(shape)} in the blocked layout,"
            f" got shape {list(scales.shape)} and strides {list(scales.stride())}"
        )
    fields = {"data": data[None], "scales": stored.view(1, *shape), "block_length": call.sf_vec_size}
    return {prefix + name: value for name, value in fields.items()}


def quantize_into(
    call: Call,
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    encode_scale: Tensor,
    rows: tuple[Tensor, Tensor] | None = None,
    **options: object,
) -> None:
    """`rows` are data and scales for x.T, which is then quantised too."""
    options |= _coded_fields(call, x, data, scales) | {"encode_scale": encode_scale.reshape(1, 1, 1)}
    if rows is None:
        run("quantize", x=x[None], **options)
    else:
        run("quantize_twice", x=x[None], **options, **_coded_fields(call, x.T, *rows, "swapped_"))


def finish_d(call: Call, name: str, values: Tensor, ends: object) -> None:
    """An FP8 D is quantised twice: in blocks of features, and of tokens."""
    d = getattr(call, name)
    if d.dtype not in FP8 or call.sfd_row_tensor is None:
        cast_staged(name, values, d)
        return
    if call.norm_const_tensor is None:
        raise ValueError("norm_const_tensor is required with an FP8 output")
    rows = (matrix(name, d), call.sfd_row_tensor)
    if call.sfd_col_tensor is None:
        quantize_into(call, values, *rows, call.norm_const_tensor)
        return
    columns = (matrix("d_col_tensor", call.d_col_tensor).T, call.sfd_col_tensor)
    quantize_into(
        call, values.T, *columns, call.norm_const_tensor, rows, ends=ends if call.discrete_col_sfd else None
    )


def raise_amax(amax: Tensor, found: Tensor, ends: Tensor) -> None:
    """Upstream keeps a running maximum in the caller's buffer. An expert with no tokens leaves it alone."""
    if amax.numel() != found.numel() or amax.dtype != torch.float32:
        raise ValueError(f"an amax must be {found.numel()} float32, got {amax.numel()} of {amax.dtype}")
    empty = ends.diff(prepend=ends.new_zeros(1)) <= 0
    found.masked_fill_(empty.view(-1, *[1] * (found.ndim - 1)), -math.inf)
    torch.maximum(amax, found.view(amax.shape), out=amax)
