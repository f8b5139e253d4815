"""The grouped products of a mixture of experts: the inputs, the contenders and the float64 values."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

import foveal
from foveal import Quantized
from foveal.compat import cudnn

from .cases import DTYPES, Case, ExpertCase
from .workload import Contender, NotApplicableError, Workload, baseline_dtype, relative_error

_CHECKED_ROWS = 16
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def expert_ends(case: ExpertCase, step: int) -> Tensor:
    """Skewed, the k-th busiest expert has 1 / k of the busiest one's tokens, and one expert has none."""
    shares = torch.ones(case.experts)
    if case.pattern == "skewed":
        shares /= torch.arange(1, case.experts + 1)
        shares[-1] = 0
        shares = shares[torch.randperm(case.experts)]
    return (shares.cumsum(0) / shares.sum() * case.experts * case.tokens / step).round().int() * step


def _expand_in_pytorch(x: Quantized, dtype: torch.dtype) -> Tensor:
    """From plain scales, without the global one."""
    values = x.data
    if values.dtype == torch.float4_e2m1fn_x2:
        nibbles = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=dtype, device=values.device)
        pairs = torch.cartesian_prod(nibbles, nibbles).flip(1)
        values = torch.nn.functional.embedding(values.view(torch.uint8).int(), pairs).flatten(-2)
    blocks: Tensor = values.to(dtype).unflatten(-1, (x.scales.shape[-1], -1))
    return blocks.mul_(x.scales.to(dtype)[..., None]).flatten(-2)


class Operand:
    """Random numbers [..., R, K] in a case's format, and the same expanded for PyTorch."""

    def __init__(self, case: Case, x: Tensor, dtype: torch.dtype, ends: Tensor | None = None) -> None:
        self.ours: Tensor | Quantized = x
        self.expand: Callable[[], Tensor] = lambda: x.to(dtype)
        if case.dtype not in DTYPES:
            # A global scale of 1 leaves every value exact in bfloat16, so all contenders multiply the same.
            one = x.new_ones((), dtype=torch.float32) if case.dtype == "nvfp4" else None
            quantize = partial(foveal.quantize, x, cast(Any, case.dtype), encode_scale=one)
            self.ours = quantize(ends=ends, per_row=ends is None and x.ndim == 2)
            if x.is_cuda:
                self.expand = partial(foveal.dequantize, self.ours, dtype)
            else:
                self.expand = partial(_expand_in_pytorch, quantize(blocked=False), dtype)
        self.expanded = self.expand()


def _parts(x: Operand) -> tuple[Tensor, Tensor | None]:
    return (x.ours.data, x.ours.scales) if isinstance(x.ours, Quantized) else (x.ours, None)


def _addresses(stacked: Tensor | None) -> Tensor | None:
    if stacked is None:
        return None
    return torch.tensor([part.data_ptr() for part in stacked], device=stacked.device)


def _block_length(case: Case) -> int:
    return 32 if case.dtype.startswith("mx") else 16


def _for_wgrad(data: Tensor, ends: Tensor) -> Tensor:
    """[R, T] as Transformer Engine has it: FP4 in a matrix for each expert, and others by token."""
    if data.dtype != torch.float4_e2m1fn_x2:
        return data.T.contiguous().T
    codes = data.view(torch.uint8)
    bounds = pairwise([0, *(ends // 2).tolist(), codes.shape[1]])
    return torch.cat([codes[:, begin:end].flatten() for begin, end in bounds]).view(codes.shape)


def _wgrad_drop_in(case: ExpertCase, dy: Operand, x: Operand, ends: Tensor) -> Callable[[], Tensor]:
    """Each expert's gradient is given by its address."""
    (a, a_scales), (b, b_scales) = _parts(dy), _parts(x)
    out = a.new_empty(case.experts, case.outputs, case.inputs, dtype=torch.bfloat16)
    one = torch.ones(case.experts, device=a.device) if case.dtype == "nvfp4" else None
    call = partial(
        cudnn.grouped_gemm_wgrad_wrapper_sm100,
        *(_for_wgrad(a, ends), _for_wgrad(b, ends).T, a_scales, b_scales, ends),
        output_mode="discrete",
        wgrad_ptrs=_addresses(out),
        global_scale_a=one,
        global_scale_b=one,
        sf_vec_size=_block_length(case),
        input_order="tensor_ragged",
    )

    def written() -> Tensor:
        call()
        return out

    return written


def _matmul_drop_in(case: ExpertCase, x: Operand, weights: Operand, ends: Tensor) -> Callable[[], Tensor]:
    """Each expert's weights are given by their address. The call also gives the result's amax."""
    b, b_scales = _parts(weights)
    call = partial(
        cudnn.grouped_gemm_quant_wrapper_sm100,
        *(*_parts(x), ends, torch.ones(case.experts, device=b.device)),
        b_ptrs=_addresses(b),
        sfb_ptrs=_addresses(b_scales),
        n=b.shape[1],
        b_dtype=b.dtype,
        b_major="k" if b.stride(2) == 1 else "n",
        sf_vec_size=_block_length(case),
    )
    return lambda: call()["d_tensor"]


def _workload(
    case: ExpertCase,
    ours: Callable[[], Tensor],
    drop_in: Callable[[], Callable[[], Tensor]],
    theirs: Callable[[Tensor, Tensor], Tensor],
    operands: tuple[Operand, Operand],
    error: Callable[[Tensor], float],
    *,
    transpose: bool = False,
) -> Workload:
    """With `transpose`, PyTorch gets operands expanded beforehand with their other axis contiguous."""

    def contender(call: Callable[[], Tensor]) -> Contender:
        return Contender(call, lambda: error(call()))

    def expanding() -> Contender:
        if case.dtype in DTYPES:
            raise NotApplicableError
        return contender(lambda: theirs(*(x.expand() for x in operands)))

    def expanded() -> Contender:
        return contender(
            partial(theirs, *(x.expanded.mT.contiguous().mT if transpose else x.expanded for x in operands))
        )

    contenders: dict[str, Callable[[], Contender]] = {
        "foveal": partial(contender, ours),
        "drop-in": lambda: contender(drop_in()),
        "pytorch": expanded,
        "expand+pytorch": expanding,
    }
    return Workload(contenders, 2 * case.experts * case.tokens * case.outputs * case.inputs)


def _random(case: Case, device: torch.device) -> tuple[Callable[..., Tensor], torch.dtype]:
    """What makes inputs, and the type that PyTorch multiplies in."""
    random = partial(torch.randn, dtype=DTYPES.get(case.dtype, torch.bfloat16), device=device)
    return random, baseline_dtype(random(1))


def _busiest(ends: Tensor) -> tuple[int, slice]:
    bounds = torch.nn.functional.pad(ends, (1, 0))
    expert = int(bounds.diff().argmax())
    return expert, slice(int(bounds[expert]), int(bounds[expert + 1]))


def wgrad(case: Case, device: torch.device) -> Workload:
    assert isinstance(case, ExpertCase)
    random, dtype = _random(case, device)
    # Block scales need whole tiles of them, and PyTorch 16-byte boundaries.
    ends = expert_ends(case, 8 if case.dtype in DTYPES else 128).to(device)
    dy, x = (
        Operand(case, random(case.experts * case.tokens, width).T, dtype, ends)
        for width in (case.outputs, case.inputs)
    )
    expert, tokens = _busiest(ends)
    want = dy.expanded[-_CHECKED_ROWS:, tokens].double() @ x.expanded[:, tokens].double().T
    return _workload(
        case,
        partial(foveal.grouped_wgrad, dy.ours, x.ours, ends),
        partial(_wgrad_drop_in, case, dy, x, ends),
        lambda a, b: torch._grouped_mm(a, b.T, ends),
        (dy, x),
        lambda out: relative_error((out[expert, -_CHECKED_ROWS:], want)),
        transpose=True,
    )


def _tokens_by_weights(case: Case, device: torch.device, *, backward: bool) -> Workload:
    assert isinstance(case, ExpertCase)
    random, dtype = _random(case, device)
    ends, stored = expert_ends(case, 1).to(device), random(case.experts, case.outputs, case.inputs)
    weights = Operand(case, stored.mT if backward else stored, dtype)
    x = Operand(case, random(case.experts * case.tokens, weights.expanded.shape[-1]), dtype)
    expert, tokens = _busiest(ends)
    rows = slice(max(tokens.stop - _CHECKED_ROWS, tokens.start), tokens.stop)
    want = x.expanded[rows].double() @ weights.expanded[expert].double().T
    return _workload(
        case,
        partial(foveal.grouped_matmul, x.ours, weights.ours, ends),
        partial(_matmul_drop_in, case, x, weights, ends),
        lambda a, b: torch._grouped_mm(a, b.mT, ends),
        (x, weights),
        lambda out: relative_error((out[rows], want)),
    )


def matmul(case: Case, device: torch.device) -> Workload:
    return _tokens_by_weights(case, device, backward=False)


def dgrad(case: Case, device: torch.device) -> Workload:
    return _tokens_by_weights(case, device, backward=True)
