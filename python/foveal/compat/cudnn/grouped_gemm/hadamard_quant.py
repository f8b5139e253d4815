"""The gated product, with its result and that result's Hadamard transform in NVFP4."""

import math
from typing import Any

import torch
from torch import Tensor

from ...._grouped import Activation
from ...._quantize import new_codes
from ..._calls import require_shape, run
from ..api_base import Stream, TupleDict
from ._call import Call, Operation
from ._forward import activations, forward, squared_relu, width_of_d
from ._layouts import FP4, flat_scales, matrix, new_matrix, new_scales, vector, weights_shape
from ._outputs import cast_staged, quantize_into, staged


def _activation(call: Call) -> Activation:
    """Only `glu_limit` clamps, and it clamps the gate on both sides."""
    limit, kinds = math.inf if call.glu_limit is None else call.glu_limit, activations(call)
    geglu = kinds["geglu"]._replace(gate_min=-limit, gate_max=limit, up_min=-limit, up_max=limit)
    swiglu = kinds["swiglu"] if call.glu_limit is None else geglu._replace(sharpness=1.0, up_offset=0.0)
    activation: Activation = call.choose(
        "act_func", {"swiglu": swiglu, "geglu": geglu, "srelu": squared_relu(call)}
    )
    return activation


def _glu_hadamard_quant(call: Call) -> None:
    d, prob = staged("d_tensor", call.d_tensor, torch.bfloat16), vector(call.prob_tensor)
    if call.glu_alpha is not None and call.act_func != "srelu":
        prob = (
            d.new_full((len(d),), call.glu_alpha, dtype=torch.float32)
            if prob is None
            else prob.float() * call.glu_alpha
        )
    ends = forward(call, _activation(call), d, prob=prob)

    def encode(x: Tensor, data: Tensor, scales: Tensor, encode_scale: float, **options: Any) -> None:
        quantize_into(call, x, data, scales, d.new_full((1,), encode_scale, dtype=torch.float32), **options)

    if call.sfd_tensor is None:
        cast_staged("d_tensor", d, call.d_tensor)
    else:
        encode(d, matrix("d_tensor", call.d_tensor), call.sfd_tensor, call.norm_const)
    if call.rht_rowwise_tensor is not None:
        rows = matrix("rht_rowwise_tensor", call.rht_rowwise_tensor)
        if call.sfrht_rowwise_tensor is None:
            run("hadamard_transform", x=d.bfloat16()[None], out=rows[None])
        else:
            encode(d.bfloat16(), rows, call.sfrht_rowwise_tensor, call.rht_norm_const, hadamard=True)
    if call.rht_colwise_tensor is not None:
        require_shape("rht_colwise_tensor", call.rht_colwise_tensor, d.numel() // 2)
        columns = call.rht_colwise_tensor.view(d.shape[1], len(d) // 2)
        encode(
            d.bfloat16().T,
            columns,
            call.sfrht_colwise_tensor,
            call.rht_norm_const,
            hadamard=True,
            ends=ends,
            ragged=True,
        )


def _new_outputs(call: Call) -> None:
    tokens, width, like = len(call.a_tensor), width_of_d(call), call.a_tensor

    def scales(rows: int, length: int, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
        tiles = new_scales(call, rows, length, dtype)
        return tiles.view(-1) if like.ndim == 2 else tiles

    call.set(
        c_tensor=new_matrix(call, weights_shape(call)[1], call.c_dtype),
        d_tensor=new_matrix(call, width, call.d_dtype),
    )
    if call.d_dtype == FP4:
        call.set(sfd_tensor=scales(tokens, width, call.sfa_tensor.dtype))
    if call.rht_rowwise_dtype is not None:
        call.set(rht_rowwise_tensor=new_matrix(call, width, call.rht_rowwise_dtype))
    if call.rht_rowwise_dtype == FP4:
        call.set(sfrht_rowwise_tensor=scales(tokens, width))
    if call.rht_colwise_dtype is not None:
        call.set(
            rht_colwise_tensor=new_codes(like, (tokens * width // 2,), FP4),
            sfrht_colwise_tensor=flat_scales(scales(width, tokens)),
        )


def grouped_gemm_glu_hadamard_quant_wrapper_sm100(
    a_tensor: Tensor,
    sfa_tensor: Tensor | None,
    padded_offsets: Tensor,
    alpha_tensor: Tensor,
    prob_tensor: Tensor | None,
    b_tensor: Tensor | None = None,
    sfb_tensor: Tensor | None = None,
    b_ptrs: Tensor | None = None,
    sfb_ptrs: Tensor | None = None,
    n: int | None = None,
    b_dtype: torch.dtype | None = None,
    b_major: str = "k",
    bias_tensor: Tensor | None = None,
    acc_dtype: torch.dtype | None = None,
    c_dtype: torch.dtype | None = None,
    d_dtype: torch.dtype | None = None,
    cd_major: str = "n",
    rht_rowwise_dtype: torch.dtype | None = None,
    rht_colwise_dtype: torch.dtype | None = None,
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    norm_const: float = 1.0,
    rht_norm_const: float = 1.0,
    mma_tiler_mn: tuple[int, ...] = (256, 256),
    cluster_shape_mn: tuple[int, ...] | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    act_func: str = "swiglu",
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
    glu_layout: str = "interleaved_32",
) -> TupleDict:
    """C, D = glu_alpha * prob * act_func(C), and the transform of each 16 of D's features or tokens.

    D is rounded to bfloat16 first. The column-wise result is an operand for the weight gradient, in its
    "tensor_ragged" order.
    """
    call = Call(locals())
    if rht_rowwise_dtype not in (None, torch.bfloat16, FP4):
        raise ValueError(f"rht_rowwise_dtype must be bfloat16 or float4_e2m1fn_x2, got {rht_rowwise_dtype}")
    if rht_colwise_dtype not in (None, FP4):
        raise NotImplementedError(f"rht_colwise_dtype must be float4_e2m1fn_x2, got {rht_colwise_dtype}")
    with call.stream():
        _new_outputs(call)
        _glu_hadamard_quant(call)
    return call.results("c", "d", "sfd", "rht_rowwise", "sfrht_rowwise", "rht_colwise", "sfrht_colwise")


class GroupedGemmGluHadamardQuantSm100(Operation):
    """`grouped_gemm_glu_hadamard_quant_wrapper_sm100` into the caller's buffers."""

    def __init__(
        self,
        sample_a: Tensor,
        sample_c: Tensor,
        sample_d: Tensor,
        sample_sfa: Tensor | None,
        sample_padded_offsets: Tensor,
        sample_alpha: Tensor,
        sample_prob: Tensor | None,
        sample_b: Tensor | None = None,
        sample_sfb: Tensor | None = None,
        num_experts: int | None = None,
        b_shape: tuple[int, ...] | None = None,
        b_dtype: torch.dtype | None = None,
        b_major: str = "k",
        sample_sfd: Tensor | None = None,
        sample_rht_rowwise: Tensor | None = None,
        sample_sfrht_rowwise: Tensor | None = None,
        sample_rht_colwise: Tensor | None = None,
        sample_sfrht_colwise: Tensor | None = None,
        sample_bias: Tensor | None = None,
        acc_dtype: torch.dtype | None = None,
        mma_tiler_mn: tuple[int, ...] = (256, 256),
        cluster_shape_mn: tuple[int, ...] | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        vector_f32: bool = False,
        m_aligned: int = 256,
        act_func: str = "swiglu",
        use_dynamic_sched: bool = False,
        glu_alpha: float | None = None,
        glu_limit: float | None = None,
        glu_layout: str = "interleaved_32",
    ) -> None:
        super().__init__(locals(), _glu_hadamard_quant)

    def execute(
        self,
        a_tensor: Tensor,
        c_tensor: Tensor,
        d_tensor: Tensor,
        sfa_tensor: Tensor | None,
        padded_offsets: Tensor,
        alpha_tensor: Tensor,
        prob_tensor: Tensor | None,
        b_tensor: Tensor | None = None,
        sfb_tensor: Tensor | None = None,
        b_ptrs: Tensor | None = None,
        sfb_ptrs: Tensor | None = None,
        sfd_tensor: Tensor | None = None,
        rht_rowwise_tensor: Tensor | None = None,
        sfrht_rowwise_tensor: Tensor | None = None,
        rht_colwise_tensor: Tensor | None = None,
        sfrht_colwise_tensor: Tensor | None = None,
        bias_tensor: Tensor | None = None,
        norm_const: float = 1.0,
        rht_norm_const: float = 1.0,
        current_stream: Stream = None,
    ) -> None:
        self._execute(locals())
