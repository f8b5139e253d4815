"""Sparse attention and its gradient."""

import warnings
from numbers import Integral
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _C
from ._registry import Run, autocast, composite, kernel, require_range
from ._shortcut import intercepted

_DEFAULT_D_V = 512
_INPUTS = "Tensor q, Tensor kv, Tensor indices, Tensor? lengths, Tensor? sink, float? scale"


def _scale(scale: float | None, dim: int) -> float:
    return max(dim, 1) ** -0.5 if scale is None else scale


@kernel(f"sparse_attention_forward({_INPUTS}, SymInt? d_v) -> (Tensor out, Tensor lse)")
def _forward(
    run: Run,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    sink: Tensor | None,
    scale: float | None,
    d_v: int | None,
) -> tuple[Tensor, Tensor]:
    shape = q.shape
    tokens, heads, dim = shape if len(shape) == 3 else (0, 0, 0)  # `run` refuses any other rank
    if d_v is None:
        d_v = min(dim, _DEFAULT_D_V)
    else:
        require_range("d_v", d_v, 16, _C.MAX_DIM)
    out = q.new_empty(tokens, heads, d_v)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    run("attention_forward", None, q, kv, indices, lengths, sink, _scale(scale, dim), out, lse)
    return out, lse


def _alert_not_deterministic(reason: Exception) -> None:
    message = (
        "foveal.sparse_attention's backward does not have a deterministic implementation for this call, "
        f"but you set 'torch.use_deterministic_algorithms(True)' ({reason})"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{message}. Pass 'warn_only=True' there to run it all the same") from None
    warnings.warn(message, stacklevel=2)


@kernel(
    f"sparse_attention_backward({_INPUTS}, Tensor out, Tensor lse, Tensor dout, int? scratch_limit)"
    " -> (Tensor dq, Tensor dkv, Tensor d_sink)"
)
def _backward(
    run: Run,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    sink: Tensor | None,
    scale: float | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    scratch_limit: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dkv = q.new_empty(q.shape), kv.new_empty(kv.shape)
    d_sink = q.new_empty(0 if sink is None else sink.shape, dtype=torch.float32)
    inputs = (q, kv, indices, lengths, sink, _scale(scale, q.shape[-1]), out, lse, dout)
    limit = None if scratch_limit is None else max(scratch_limit, 1)  # the library reads 0 as its default
    fields = (*inputs, dq, dkv, None if sink is None else d_sink, limit)
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        run("attention_backward", None, *fields, deterministic)
    except NotImplementedError as refusal:
        _C.plan("attention_backward", *fields, False)  # raises if determinism was not the obstacle
        _alert_not_deterministic(refusal)
        run("attention_backward", None, *fields, False)
    return dq, dkv, d_sink


class AttentionGradients(torch.autograd.Function):
    """Makes a second derivative an error. `once_differentiable` lets it be zero when dout is a constant."""

    @staticmethod
    def forward(_ctx: Any, *arguments: object) -> Any:
        return _backward(*arguments)

    @staticmethod
    def backward(_ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError("foveal.sparse_attention has no second derivative")


class SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        sink: Tensor | None,
        indices: Tensor,
        lengths: Tensor | None,
        options: tuple[float | None, int | None, int | None],
    ) -> tuple[Tensor, Tensor]:
        ctx.scale, d_v, ctx.scratch_limit = options
        out, lse = _forward(q, kv, indices, lengths, sink, ctx.scale, d_v)
        ctx.save_for_backward(q, kv, indices, lengths, sink, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("foveal.sparse_attention does not support forward-mode differentiation")

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, _dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 6
        q, kv, indices, lengths, sink, out, lse = ctx.saved_tensors
        # Gradients are enabled here under create_graph=True.
        backward = AttentionGradients.apply if torch.is_grad_enabled() else _backward
        dq, dkv, d_sink = backward(
            q, kv, indices, lengths, sink, ctx.scale, out, lse, dout, ctx.scratch_limit
        )
        return dq, dkv, d_sink.to(sink.dtype) if ctx.needs_input_grad[2] else None, None, None, None


def _attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    d_v: int | None = None,
    scratch_limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    if scratch_limit is not None and not (isinstance(scratch_limit, Integral) and 0 <= scratch_limit < 2**63):
        raise ValueError(f"scratch_limit must be a number of bytes, got {scratch_limit!r}")
    if torch._C._are_functorch_transforms_active():  # their wrappers hide that a gradient is needed
        raise NotImplementedError(
            "foveal.sparse_attention does not support torch.func's transforms, other than vmap"
        )
    q, kv = autocast(q, kv)
    backward_mode = torch.is_grad_enabled() and torch._C._any_requires_grad(q, kv, sink)
    if backward_mode or forward_ad._current_level >= 0:
        out, lse = SparseAttention.apply(q, kv, sink, indices, lengths, (scale, d_v, scratch_limit))
    else:
        out, lse = _forward(q, kv, indices, lengths, sink, scale, d_v)
    return out, lse


_attend_operator = composite(
    "sparse_attention(Tensor q, Tensor kv, Tensor indices, Tensor? lengths=None, Tensor? sink=None,"
    " float? scale=None, SymInt? d_v=None, int? scratch_limit=None) -> (Tensor out, Tensor lse)",
    _attend,
)


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: Literal[False] = False,
    scratch_limit: int | None = None,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: Literal[True],
    scratch_limit: int | None = None,
) -> tuple[Tensor, Tensor]: ...


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: bool = False,
    scratch_limit: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each query over the rows of `kv` that its row of `indices` names.

    A slot is live when its position is below the row's length and its id is in [0, N). Other slots have no
    effect, and a row with none gives zeros. `q`, `kv` and `sink` get gradients.

    Args:
        q: [T, H, D], bfloat16 or float16; float32 too on the CPU.
        kv: [N, D], shared by all heads. A row is a key, and its first `d_v` columns are the value.
        indices: [T, K], int32 or int64.
        scale: Multiplies the logits. D ** -0.5 by default.
        lengths: [T], how many slots of each row count. K by default.
        sink: [H], a logit for each head that takes part in the softmax and has no value.
        d_v: A multiple of 16 up to D. min(D, 512) by default.
        return_lse: Also return the natural log-sum-exp of the logits, without the sink: [T, H] float32,
            -inf on an empty row. It has no gradient.
        scratch_limit: The most bytes that the backward borrows beyond two float32 copies of kv's gradient.
            2 GiB by default; less may be slower.

    Returns:
        out [T, H, d_v] in q's type, or (out, lse).
    """
    # Graphs and vmap need the operator whole. Other calls save a pass through the dispatcher.
    attend = _attend_operator if intercepted() else _attend
    out, lse = attend(q, kv, indices, lengths, sink, scale, d_v, scratch_limit)
    return (out, lse) if return_lse else out
