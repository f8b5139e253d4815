"""Quantisation to FP4 and FP8, and the layouts of its scales."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import _C
from ._registry import Run, empty_like, kernel

Format = Literal["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2"]


class Recipe(NamedTuple):
    """The types of a format's data and scales, and the values in a block."""

    data: torch.dtype
    scales: torch.dtype
    block: int

    @property
    def packing(self) -> int:
        return 2 if self.data == torch.float4_e2m1fn_x2 else 1


RECIPES = {
    "nvfp4": Recipe(torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 16),
    "mxfp4": Recipe(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, 32),
    "mxfp8": Recipe(torch.float8_e4m3fn, torch.float8_e8m0fnu, 32),
    "mxfp8_e5m2": Recipe(torch.float8_e5m2, torch.float8_e8m0fnu, 32),
}
_HADAMARD_LENGTH = 16
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_ROW_ALIGNMENT = 16  # bytes; a GPU's products read other rows several times more slowly


class Quantized(NamedTuple):
    """A block-scaled tensor [..., R, K]. A value is its code times its block's scale and a global scale."""

    data: Tensor
    """[..., R, K] codes. FP4 has two in each element."""
    scales: Tensor
    """[..., Rp, Cp] in the blocked layout, or else [..., R, C]: one for each block along K."""
    global_scale: Tensor | None = None
    """[..., R or 1, E or 1] float32."""
    blocked: bool = True
    length: int | None = None
    """K before any padding. None if there was none."""
    ends: Tensor | None = None
    """[E], where each expert's tokens ended along K."""
    padded_ends: Tensor | None = None
    """[E] int32, where they end in `data`."""
    hadamard_signs: int | None = None
    """None if the values were not transformed."""


def recipe_of(name: str) -> Recipe:
    if name not in RECIPES:
        raise ValueError(f"format must be one of {', '.join(map(repr, RECIPES))}, got {name!r}")
    return RECIPES[name]


def round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


def blocked_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, _TILE_ROWS), round_up(columns, _TILE_COLUMNS)


def new_codes(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Uninitialised one-byte numbers, made as bytes since PyTorch has few operators for FP4."""
    return _C.empty(like, torch.uint8, *shape).view(dtype)


def _as_matrices(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have shape [..., R, K], got {list(tensor.shape)}")
    if tensor.ndim <= 3:
        return tensor if tensor.ndim == 3 else tensor.unsqueeze(0)
    return tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


def _as_shared(scale: Tensor | None, lead: Sequence[int]) -> Tensor | None:
    """A tensor that broadcasts to [..., R, E], as [B, R or 1, E or 1]."""
    return None if scale is None else _as_matrices("", scale.expand(*lead, *(1, 1, *scale.shape)[-2:]))


def _shared_shape(x: Tensor, ends: Tensor | None, per_row: bool) -> tuple[int, ...]:
    return (*x.shape[:-2], x.shape[-2] if per_row else 1, 1 if ends is None else ends.numel())


def _transform(hadamard: bool, signs: int) -> int | None:
    if signs and not hadamard:
        raise ValueError("hadamard_signs needs hadamard=True")
    return signs if hadamard else None


@kernel("amax(Tensor x, Tensor? ends, int? hadamard_signs, bool per_row) -> Tensor")
def _amax(run: Run, x: Tensor, ends: Tensor | None, signs: int | None, per_row: bool) -> Tensor:
    matrices = _as_matrices("x", x)
    out = _C.empty(x, torch.float32, *_shared_shape(x, ends, per_row))
    run("amax", None, matrices, ends, signs is not None, signs, _as_matrices("", out))
    return out


class _Outputs(NamedTuple):
    """Those of a quantiser's kernel. One that the call lacks is empty."""

    data: Tensor
    scales: Tensor
    global_scale: Tensor
    padded_ends: Tensor


def _new_outputs(
    x: Tensor,
    name: str,
    ends: Tensor | None,
    signs: int | None,
    shared: Sequence[int] | None,
    blocked: bool = True,
    aligned: bool = True,
) -> _Outputs:
    """`shared` is the shape of the global scale, if there is one. `aligned` rows are padded with zeros."""
    recipe = recipe_of(name)
    *lead, rows, length = x.shape
    experts = 0 if ends is None else ends.numel()
    if ends is None:
        step = recipe.packing if signs is None else _HADAMARD_LENGTH
        length = round_up(length, _ROW_ALIGNMENT * recipe.packing if aligned else step)
    else:
        unit = _TILE_COLUMNS * recipe.block
        length = (length + experts * (unit - 1)) // unit * unit
    columns = (length + recipe.block - 1) // recipe.block
    return _Outputs(
        new_codes(x, (*lead, rows, length // recipe.packing), recipe.data),
        new_codes(x, (*lead, *(blocked_shape(rows, columns) if blocked else (rows, columns))), recipe.scales),
        _C.empty(x, torch.float32, *((0,) if shared is None else shared)),
        _C.empty(x, torch.int32, experts),
    )


def _coded_fields(out: _Outputs, blocked: bool) -> tuple[object, ...]:
    """Those of an fv_quantized."""
    global_scale = _as_matrices("", out.global_scale) if out.global_scale.ndim > 1 else None
    return _as_matrices("", out.data), _as_matrices("", out.scales), global_scale, None, not blocked, False


@kernel(
    "quantize(Tensor x, str format, Tensor? ends, int? hadamard_signs, Tensor? encode_scale, bool per_row,"
    " bool blocked, bool aligned) -> (Tensor data, Tensor scales, Tensor global_scale,"
    " Tensor padded_ends)"
)
def _quantize(
    run: Run,
    x: Tensor,
    name: str,
    ends: Tensor | None,
    signs: int | None,
    encode_scale: Tensor | None,
    per_row: bool,
    blocked: bool,
    aligned: bool,
) -> tuple[Tensor, ...]:
    matrices, shared = _as_matrices("x", x), _shared_shape(x, ends, per_row) if name == "nvfp4" else None
    if (encode_scale := _as_shared(encode_scale, x.shape[:-2])) is not None:
        shared = (*x.shape[:-2], *encode_scale.shape[1:])
    written = out = _new_outputs(x, name, ends, signs, shared, blocked, aligned)
    if not blocked and shared is None and x.stride(-1) == 1:  # small matrices would each take a whole tile
        matrices = matrices.flatten(0, 1)[None]
        written = out._replace(data=out.data.flatten(0, -2), scales=out.scales.flatten(0, -2))
    source, padded_ends = (
        (matrices, ends, signs is not None, signs),
        None if ends is None else out.padded_ends,
    )
    run("quantize", None, *source, encode_scale, *_coded_fields(written, blocked), padded_ends)
    return tuple(out)


@kernel(
    "quantize_twice(Tensor x, str format, Tensor? ends, int? hadamard_signs, bool per_row) -> (Tensor data,"
    " Tensor scales, Tensor global_scale, Tensor swapped_data, Tensor swapped_scales,"
    " Tensor swapped_global_scale, Tensor padded_ends)"
)
def _quantize_twice(
    run: Run, x: Tensor, name: str, ends: Tensor | None, signs: int | None, per_row: bool
) -> tuple[Tensor, ...]:
    source, nvfp4 = (_as_matrices("x", x).mT, ends, signs is not None, signs), name == "nvfp4"
    rows = _new_outputs(x, name, None, None, _shared_shape(x, None, per_row) if nvfp4 else None)
    columns = _new_outputs(x.mT, name, ends, signs, _shared_shape(x.mT, ends, False) if nvfp4 else None)
    first = (*_coded_fields(columns, True), None if ends is None else columns.padded_ends)
    run("quantize_twice", None, *source, None, *first, *_coded_fields(rows, True))
    return *rows[:3], *columns


@kernel(
    "dequantize(Tensor data, Tensor scales, Tensor? global_scale, bool blocked, SymInt? length, Tensor? ends,"
    " int? hadamard_signs, ScalarType dtype) -> Tensor"
)
def _dequantize(
    run: Run,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    blocked: bool,
    length: int | None,
    ends: Tensor | None,
    signs: int | None,
    dtype: torch.dtype,
) -> Tensor:
    codes = [_as_matrices("data", data), _as_matrices("scales", scales).contiguous()]
    if length is None:
        length = data.shape[-1] * (2 if data.dtype == torch.float4_e2m1fn_x2 else 1)
    x = _C.empty(data, dtype, *data.shape[:-1], length)
    matrices = _as_matrices("", x)
    if not blocked and global_scale is None and data.stride(-1) == 1 and data.shape[:-1] == scales.shape[:-1]:
        matrices, *codes = (tensor.flatten(0, 1)[None] for tensor in (matrices, *codes))
    coded = (*codes, _as_shared(global_scale, data.shape[:-2]), None, not blocked, False)
    run("dequantize", None, *coded, matrices, ends, signs is not None, signs)
    return x


@kernel("hadamard(Tensor x, int signs) -> Tensor")
def _hadamard(run: Run, x: Tensor, signs: int) -> Tensor:
    matrices, out = _as_matrices("x", x), empty_like(x)
    run("hadamard_transform", None, matrices, signs, _as_matrices("", out))
    return out


@kernel("block_scales(Tensor scales) -> Tensor")
def _block_scales(run: Run, scales: Tensor) -> Tensor:
    plain = _as_matrices("scales", scales)
    out = scales.new_empty(*scales.shape[:-2], *blocked_shape(*scales.shape[-2:]))
    run("block_scales", None, plain, _as_matrices("", out), False)
    return out


@kernel("unblock_scales(Tensor scales, SymInt rows, SymInt columns) -> Tensor")
def _unblock_scales(run: Run, scales: Tensor, rows: int, columns: int) -> Tensor:
    blocked = _as_matrices("scales", scales).contiguous()
    if min(rows, columns) < 0 or blocked_shape(rows, columns) != scales.shape[-2:]:
        raise ValueError(f"scales of shape {list(scales.shape)} do not hold {rows} rows of {columns} columns")
    out = scales.new_empty(*scales.shape[:-2], rows, columns)
    run("block_scales", None, _as_matrices("", out), blocked, True)
    return out


@kernel("quantize_rows(Tensor x, bool power_of_two) -> (Tensor data, Tensor scales)")
def _quantize_rows(run: Run, x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    rows = _as_matrices("x", x)
    data = empty_like(x, torch.float8_e4m3fn)
    scales = _C.empty(x, torch.float32, *x.shape[:-1])
    run("quantize_rows", None, rows, power_of_two, data.view(rows.shape), scales.view(rows.shape[:2]))
    return data, scales


def _detached(x: Tensor) -> Tensor:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def quantize(
    x: Tensor,
    format: Format,
    *,
    ends: Tensor | None = None,
    per_row: bool = False,
    encode_scale: Tensor | None = None,
    hadamard: bool = False,
    hadamard_signs: int = 0,
    blocked: bool = True,
) -> Quantized:
    """Quantises in blocks along the last axis. For the other axis pass `x.mT`, which is read as fast.

    A block that holds an infinity or a NaN gets a NaN scale. The result has no gradient.

    Args:
        x: [..., R, K], float32 or 16-bit.
        format: "nvfp4", "mxfp4", "mxfp8", or "mxfp8_e5m2" for MXFP8 with E5M2 data.
        ends: [E], where each expert's tokens end along K. Each expert is then padded with zeros to a multiple
            of four blocks and has its scales blocked on their own, as a weight gradient's operands need.
        per_row: Gives each row its own NVFP4 global scale, amax / 2688. Else each matrix and expert has one.
        encode_scale: The reciprocal of a global scale to use instead: float32, broadcast to [..., R, E].
        hadamard: First transforms each 16 values, as `foveal.hadamard` does, and rounds them to bfloat16.
        hadamard_signs: The transform's `signs`.
        blocked: Scales come in the blocked layout that the grouped products read, or else as a plain matrix.
    """
    signs = _transform(hadamard, hadamard_signs)
    data, scales, global_scale, padded_ends = _quantize(
        _detached(x), format, ends, signs, encode_scale, per_row, blocked, False
    )
    global_scale = global_scale if format == "nvfp4" or encode_scale is not None else None
    return Quantized(
        data, scales, global_scale, blocked, x.shape[-1], ends, None if ends is None else padded_ends, signs
    )


def quantize_aligned(x: Tensor, format: Format, *, per_row: bool = False) -> Quantized:
    """`quantize`, with each row padded to the length that the products read fastest."""
    data, scales, global_scale, _ = _quantize(_detached(x), format, None, None, None, per_row, True, True)
    return Quantized(data, scales, global_scale if format == "nvfp4" else None, True, x.shape[-1])


def quantize_twice(
    x: Tensor, format: Format, *, per_row: bool = False, ends: Tensor | None = None, signs: int | None = None
) -> tuple[Quantized, Quantized]:
    """`quantize_aligned` of x with `per_row`, and of `x.mT` with `ends` and a transform, at once."""
    parts = _quantize_twice(_detached(x), format, ends, signs, per_row)
    first, second = (parts[2], parts[5]) if format == "nvfp4" else (None, None)
    padded_ends = None if ends is None else parts[6]
    return (
        Quantized(parts[0], parts[1], first, True, x.shape[-1]),
        Quantized(parts[3], parts[4], second, True, x.shape[-2], ends, padded_ends, signs),
    )


def dequantize(q: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Undoes `quantize`, its padding and its transform too. Tokens past the last end become zeros."""
    out: Tensor = _dequantize(
        q.data, q.scales, q.global_scale, q.blocked, q.length, q.ends, q.hadamard_signs, dtype
    )
    return out


def amax(
    x: Tensor,
    *,
    ends: Tensor | None = None,
    per_row: bool = False,
    hadamard: bool = False,
    hadamard_signs: int = 0,
) -> Tensor:
    """The largest magnitude in each matrix of x [..., R, K], or NaN if there is one.

    The arguments are those of `quantize`. The result is float32 [..., R or 1, E or 1], and 0 for no values.
    """
    out: Tensor = _amax(_detached(x), ends, _transform(hadamard, hadamard_signs), per_row)
    return out


def hadamard(x: Tensor, *, signs: int = 0) -> Tensor:
    """Multiplies each 16 values of x [..., R, K] by H[i, j] = (-1) ** popcount(i & j) / 4. No gradient.

    Bit i of `signs` negates value i first. Without signs the transform is its own inverse.
    """
    out: Tensor = _hadamard(_detached(x), signs)
    return out


def block_scales(scales: Tensor) -> Tensor:
    """Scales [..., R, C] in the blocked layout, padded with zeros to multiples of 128 rows and 4 columns."""
    out: Tensor = _block_scales(scales)
    return out


def unblock_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undoes `block_scales`."""
    out: Tensor = _unblock_scales(scales, rows, columns)
    return out


def quantize_rows(x: Tensor, *, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """E4M3 with a float32 scale for each row, amax / 448, as `indexer_topk` takes its inputs.

    The keys' scales are its `k_scale`, and the queries' are multiplied into its `weights`. No gradient.

    Args:
        x: [..., R, D], float32 or 16-bit. D is a multiple of 8.
        power_of_two: Rounds the scales up to powers of two.

    Returns:
        data [..., R, D] and scales [..., R].
    """
    data, scales = _quantize_rows(_detached(x), power_of_two)
    return data, scales
