"""Sparse attention and its gradient."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, NoReturn, overload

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
    lowered,
    lowered_keys,
    needs_autograd,
    refuse_transforms,
    require_range,
    rounded,
)
from ._shortcut import intercepted, unwatched, watched

_DEFAULT_D_V = 512
_INPUTS = (
    "Tensor q, Tensor? kv, Tensor? indices, Tensor? lengths, Tensor? sink, float? scale, Tensor? starts,"
    " Tensor? ends, Tensor? window_kv, Tensor? window_starts, Tensor? window_ends, SymInt? window"
)


class Inputs(NamedTuple):
    """fv_attention_inputs. Both halves of the operator take these first, in this order."""

    q: Tensor
    kv: Tensor | None
    indices: Tensor | None = None
    lengths: Tensor | None = None
    sink: Tensor | None = None
    scale: float | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    window_kv: Tensor | None = None
    window_starts: Tensor | None = None
    window_ends: Tensor | None = None
    window: int | None = None


_INPUT_COUNT = len(Inputs._fields)


def _fields(inputs: tuple[Any, ...]) -> tuple[object, ...]:
    """`Inputs` as the library takes them."""
    q, kv, indices, lengths, sink, scale, starts, ends, window_kv, window_starts, window_ends, window = inputs
    if scale is None:
        shape = q.shape
        scale = ((shape and shape[-1]) or 1) ** -0.5
    kv, window_kv = rounded(kv, q), rounded(window_kv, q)
    return q, kv, indices, lengths, sink, scale, starts, ends, window_kv, window_starts, window_ends, window


def slots_shape(indices: Tensor | None) -> tuple[int, ...]:
    """[T, K]. With a wrong rank it is empty, so little is allocated before the library refuses."""
    return indices.shape if indices is not None and indices.ndim == 2 else (0, 0)


def _run_forward(run: Run, *arguments: Any, with_mass: bool = False) -> tuple[Tensor, ...]:
    q, indices, d_v = arguments[0], arguments[2], arguments[_INPUT_COUNT]
    shape = q.shape
    tokens, heads, dim = shape if len(shape) == 3 else (0, 0, 0)  # `run` refuses any other rank
    if d_v is None:
        d_v = min(dim, _DEFAULT_D_V)
    else:
        require_range("d_v", d_v, 16, _C.MAX_DIM)
    out = _C.empty(q, q.dtype, tokens, heads, d_v)
    lse = _C.empty(q, torch.float32, tokens, heads)
    mass = _C.empty(q, torch.float32, *slots_shape(indices)) if with_mass else None
    run("attention_forward", None, *_fields(arguments[:_INPUT_COUNT]), out, lse, mass, None, None, 0, 0)
    return (out, lse) if mass is None else (out, lse, mass)


_forward = kernel(f"sparse_attention_forward({_INPUTS}, SymInt? d_v) -> (Tensor out, Tensor lse)")(
    _run_forward
)
_forward_with_mass = kernel(
    f"sparse_attention_forward_with_mass({_INPUTS}, SymInt? d_v) -> (Tensor out, Tensor lse, Tensor mass)"
)(partial(_run_forward, with_mass=True))


# Each takes a tuple of the `Inputs` and d_v. The second of a pair is with the mass.
Forward = Callable[[tuple[object, ...]], tuple[Tensor, ...]]
_WATCHED: tuple[Forward, Forward] = (lambda a: _forward(*a), lambda a: _forward_with_mass(*a))
_UNWATCHED: tuple[Forward, Forward] = (unwatched(_forward), unwatched(_forward_with_mass))


def _gradient_of(pool: Tensor | None, q: Tensor) -> Tensor:
    return _C.empty(q, q.dtype, 0, q.shape[-1]) if pool is None else empty_like(pool)


def _run_backward(run: Run, *arguments: Any, with_mass: bool = False) -> tuple[Tensor, ...]:
    """The gradient of an input that is absent has no elements."""
    inputs, (*saved, scratch_limit) = Inputs._make(arguments[:_INPUT_COUNT]), arguments[_INPUT_COUNT:]
    q, sink = inputs.q, inputs.sink
    dq = empty_like(q)
    dkv, d_window_kv = _gradient_of(inputs.kv, q), _gradient_of(inputs.window_kv, q)
    d_sink = _C.empty(q, torch.float32, *((0,) if sink is None else sink.shape))
    limit = None if scratch_limit is None else max(scratch_limit, 1)  # the library reads 0 as its default
    fields = (*_fields(inputs), *saved, dq, dkv, None if sink is None else d_sink, d_window_kv, limit)
    mass = _C.empty(q, torch.float32, *slots_shape(inputs.indices)) if with_mass else None
    run("attention_backward", None, *fields, torch.are_deterministic_algorithms_enabled(), mass)
    return (dq, dkv, d_sink, d_window_kv) if mass is None else (dq, dkv, d_sink, d_window_kv, mass)


_SAVED = f"{_INPUTS}, Tensor out, Tensor lse, Tensor dout, int? scratch_limit"
_GRADIENTS = "Tensor dq, Tensor dkv, Tensor d_sink, Tensor d_window_kv"
_backward = kernel(f"sparse_attention_backward({_SAVED}) -> ({_GRADIENTS})")(_run_backward)
_backward_with_mass = kernel(f"sparse_attention_backward_with_mass({_SAVED}) -> ({_GRADIENTS}, Tensor mass)")(
    partial(_run_backward, with_mass=True)
)


@kernel(f"sparse_attention_mass({_INPUTS}, Tensor lse) -> Tensor")
def _mass(run: Run, *arguments: Any) -> Tensor:
    mass = _C.empty(arguments[0], torch.float32, *slots_shape(arguments[2]))
    run("attention_mass", None, *_fields(arguments[:_INPUT_COUNT]), arguments[_INPUT_COUNT], mass)
    return mass


class SparseAttention(torch.autograd.Function):
    """Autograd spends time on each tensor that it sees, so those with no gradient go in and out in tuples.

    The trained tensors are q, kv, the sink, the window's kv and, optionally, one whose gradient is the mass.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_trained: Tensor | None) -> tuple[Any, ...]:
        forward, arguments, scratch_limit = call
        results = forward(arguments)
        ctx.save_for_backward(*(results[:2] + arguments[:5] + arguments[6:11]))
        ctx.numbers = (arguments[5], arguments[11], scratch_limit)
        ctx.set_materialize_grads(False)
        return results[0], results[1:]

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("foveal.sparse_attention does not support forward-mode differentiation")

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, _others: None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if dout is None:
            return (None,) * len(needed)
        out, lse, q, kv, indices, lengths, sink, *dense = ctx.saved_tensors
        scale, window, scratch_limit = ctx.numbers
        inputs = (q, kv, indices, lengths, sink, scale, *dense, window)
        backward = _backward
        if len(needed) > 5:
            if not any(needed[:5]):
                return None, None, None, None, None, _mass(*inputs, lse)
            backward = _backward_with_mass
        arguments = (*inputs, out, lse, dout, scratch_limit)
        dq, dkv, d_sink, d_window_kv, *mass = final_gradients("sparse_attention", backward, arguments)
        # Autograd gives d_sink the sink's type.
        return (
            None,
            dq,
            None if kv is None else dkv,
            None if sink is None else d_sink,
            None if window is None else d_window_kv,
            *mass,
        )


_apply = bare_apply(SparseAttention)


def _attend(
    forward: Forward, arguments: tuple[Any, ...], scratch_limit: int | None, *link: Tensor
) -> tuple[Tensor, ...]:
    if scratch_limit is not None and not (isinstance(scratch_limit, Integral) and 0 <= scratch_limit < 2**63):
        raise ValueError(f"scratch_limit must be a number of bytes, got {scratch_limit!r}")
    q, kv, sink, window_kv = arguments[0], arguments[1], arguments[4], arguments[8]
    if torch._C._is_any_autocast_enabled():
        q, kv, window_kv = lowered(q), lowered_keys(kv), lowered_keys(window_kv)
        arguments = (q, kv, *arguments[2:8], window_kv, *arguments[9:])
    if not needs_autograd(q, kv, sink, window_kv, *link):
        return forward(arguments)
    out, others = _apply((forward, arguments, scratch_limit), q, kv, sink, window_kv, *link)
    return out, *others


def attend_for_loss(inputs: Inputs, d_v: int | None, link: Tensor) -> Tensor:
    """The output, whose backward gives the mass to `link` as its gradient."""
    return _attend(_WATCHED[False], (*inputs, d_v), None, link)[0]


def _composite(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    d_v: int | None = None,
    scratch_limit: int | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    *,
    with_mass: bool = False,
) -> tuple[Tensor, ...]:
    refuse_transforms("foveal.sparse_attention")
    dense = (starts, ends, window_kv, window_starts, window_ends, window)
    return _attend(_WATCHED[with_mass], (q, kv, indices, lengths, sink, scale, *dense, d_v), scratch_limit)


_ARGUMENTS = (
    "Tensor q, Tensor? kv, Tensor? indices=None, Tensor? lengths=None, Tensor? sink=None, float? scale=None,"
    " SymInt? d_v=None, int? scratch_limit=None, Tensor? starts=None, Tensor? ends=None,"
    " Tensor? window_kv=None, Tensor? window_starts=None, Tensor? window_ends=None, SymInt? window=None"
)
_operator = composite(f"sparse_attention({_ARGUMENTS}) -> (Tensor out, Tensor lse)", _composite)
_operator_with_mass = composite(
    f"sparse_attention_with_mass({_ARGUMENTS}) -> (Tensor out, Tensor lse, Tensor mass)",
    partial(_composite, with_mass=True),
)


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: Literal[False] = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    scratch_limit: int | None = None,
) -> Tensor: ...


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: Literal[True],
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    scratch_limit: int | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def sparse_attention(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: bool = False,
    return_mass: Literal[True],
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    scratch_limit: int | None = None,
) -> tuple[Tensor, ...]: ...


def sparse_attention(
    q: Tensor,
    kv: Tensor | None,
    indices: Tensor | None = None,
    *,
    scale: float | None = None,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    d_v: int | None = None,
    return_lse: bool = False,
    return_mass: bool = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    window_kv: Tensor | None = None,
    window_starts: Tensor | None = None,
    window_ends: Tensor | None = None,
    window: int | None = None,
    scratch_limit: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attention of each query over some rows of `kv` and a sliding window of `window_kv`, under one softmax.

    The rows of `kv` are those that `indices` names or, without it, all in the query's range. A slot of
    `indices` is live when its position is below the row's length and its id is in [0, N). Other slots have no
    effect, and a query with no key gives zeros. `key_ranges` makes the ranges of both pools, which are
    clamped to them. `q`, `kv`, `window_kv` and `sink` get gradients.

    Args:
        q: [T, H, D], bfloat16 or float16; float32 too on the CPU.
        kv: [N, D], shared by all heads. A row is a key, and its first `d_v` columns are the value. It has q's
            type, or is float32: then it is rounded to q's type, but its gradient is not. None for a window
            alone.
        indices: [T, K], int32 or int64.
        scale: Multiplies the logits. D ** -0.5 by default.
        lengths: [T], how many slots of each row count. K by default.
        sink: [H], a logit for each head that takes part in the softmax and has no value.
        d_v: A multiple of 16 up to D. min(D, 512) by default.
        return_lse: Also return the natural log-sum-exp of the logits, without the sink: [T, H] float32,
            -inf on an empty row. It has no gradient.
        return_mass: Also return each slot's weight in `out`, added up over the heads: [T, K] float32, 0 in
            dead slots. It is the target of `indexer_loss`, needs `indices`, and has no gradient.
        starts: [T], without `indices`: the first row of `kv` that each query attends to. 0 by default.
        ends: [T], one past its last. N by default.
        window_kv: [Nw, D], a second pool like `kv`.
        window_starts: [T], the first row of `window_kv` that each query may see. 0 by default.
        window_ends: [T], one past its last. Needed with `window_kv`.
        window: A query attends to this many rows from the end of that range. Needed with `window_kv`.
        scratch_limit: The most bytes that the backward borrows beyond two float32 copies of each pool.
            2 GiB by default; less may be slower.

    Returns:
        out [T, H, d_v] in q's type, or a tuple of out and then whichever of lse and mass were asked for.
    """
    arguments = (
        q,
        kv,
        indices,
        lengths,
        sink,
        scale,
        starts,
        ends,
        window_kv,
        window_starts,
        window_ends,
        window,
        d_v,
    )
    results: tuple[Tensor, ...]
    if not watched():
        results = _attend(_UNWATCHED[bool(return_mass)], arguments, scratch_limit)
    elif not intercepted():
        results = _attend(_WATCHED[bool(return_mass)], arguments, scratch_limit)
    else:  # graphs and vmap need the operator whole
        operator = _operator_with_mass if return_mass else _operator
        results = operator(*arguments[:6], d_v, scratch_limit, *arguments[6:12])
    if return_lse:
        return tuple(results)
    return (results[0], results[2]) if return_mass else results[0]
