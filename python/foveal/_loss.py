"""The sparse indexer loss and its gradient."""

from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from . import _C, _native
from ._attention import slots_shape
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
    rounded,
)
from ._selection import rows_of
from ._shortcut import intercepted

Reduction = Literal["mean", "sum", "none"]

_INPUTS = "Tensor q, Tensor k, Tensor weights, Tensor indices, Tensor? lengths, float scale"
_INPUT_COUNT = 6


@kernel(
    f"indexer_loss_forward({_INPUTS}, Tensor mass, Tensor? scores)"
    " -> (Tensor loss, Tensor total, Tensor d_scores)"
)
def _forward(
    run: Run,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    scale: float,
    mass: Tensor,
    scores: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    d_scores = _C.empty(q, torch.float32, *slots_shape(indices))
    fields = (q, rounded(k, q), weights, indices, lengths, scale, d_scores)
    if scores is None or run is _native.check:
        run("slot_scores", None, *fields)
    else:
        _C.plan("slot_scores", *fields)  # so that a bad input is not first found by the backward
    loss, total = _C.empty(q, torch.float32, d_scores.shape[0]), _C.empty(q, torch.float32)
    inputs = (d_scores if scores is None else scores, mass, indices, lengths, rows_of(k, 2))
    run("indexer_loss", None, *inputs, loss, total.view(1), d_scores)
    return loss, total, d_scores


@kernel(
    f"indexer_loss_backward({_INPUTS}, Tensor d_scores, Tensor factors)"
    " -> (Tensor dq, Tensor dk, Tensor d_weights)"
)
def _backward(
    run: Run,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    scale: float,
    d_scores: Tensor,
    factors: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, d_weights = empty_like(q), empty_like(k), empty_like(weights)
    inputs = (q, rounded(k, q), weights, indices, lengths, scale, d_scores, factors)
    run(
        "slot_scores_backward", None, *inputs, dq, dk, d_weights, torch.are_deterministic_algorithms_enabled()
    )
    return dq, dk, d_weights


@kernel(
    f"indexer_loss_and_gradients({_INPUTS}, Tensor mass, Tensor factors)"
    " -> (Tensor loss, Tensor dq, Tensor dk, Tensor d_weights)"
)
def loss_and_gradients(run: Run, q: Tensor, k: Tensor, weights: Tensor, *others: Any) -> tuple[Tensor, ...]:
    loss = _C.empty(q, torch.float32, rows_of(q, 3))
    gradients = empty_like(q), empty_like(k), empty_like(weights)
    fields = (q, rounded(k, q), weights, *others, *gradients, torch.are_deterministic_algorithms_enabled())
    run("indexer_loss_backward", None, *fields, loss)
    return loss, *gradients


class IndexerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, per_row: bool, *arguments: Any) -> Tensor:
        *tensors, ctx.scale = arguments[:_INPUT_COUNT]
        loss, total, d_scores = _forward(*arguments)
        ctx.save_for_backward(*tensors, d_scores)
        result: Tensor = loss if per_row else total
        return result

    @staticmethod
    def jvp(_ctx: Any, *_tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("foveal.indexer_loss does not support forward-mode differentiation")

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, d_scores = ctx.saved_tensors
        arguments = (*tensors, ctx.scale, d_scores, d_loss.expand(d_scores.shape[0]))
        gradients = final_gradients("indexer_loss", _backward, arguments)
        return None, *gradients, None, None, None, None, None


_apply = bare_apply(IndexerLoss)


def _loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    mass: Tensor,
    lengths: Tensor | None = None,
    scale: float = 1.0,
    scores: Tensor | None = None,
    per_row: bool = False,
) -> Tensor:
    refuse_transforms("foveal.indexer_loss")
    arguments = (lowered(q), lowered_keys(k), weights, indices, lengths, scale, mass, scores)
    result: Tensor = (
        _apply(per_row, *arguments)
        if needs_autograd(q, k, weights)
        else _forward(*arguments)[0 if per_row else 1]
    )
    return result


_loss_operator = composite(
    "indexer_loss(Tensor q, Tensor k, Tensor weights, Tensor indices, Tensor mass, Tensor? lengths=None,"
    " float scale=1.0, Tensor? scores=None, bool per_row=False) -> Tensor",
    _loss,
)


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    mass: Tensor,
    *,
    lengths: Tensor | None = None,
    scale: float = 1.0,
    scores: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """How far the indexer's ranking of each row's slots is from the attention's. Over the live slots:

        y = mass[t] / mass[t].sum()        p = softmax(score[t])        loss[t] = sum(y * (ln y - ln p))

    `q`, `k` and `weights` get gradients. A row with no live slot, or with no mass, adds exactly nothing.

    Args:
        q: [T, Hi, 128], bfloat16 or float16; float32 too on the CPU.
        k: [N, 128]. It has q's type, or is float32: then it is rounded to q's type, but its gradient is not.
        weights: [T, Hi], float32 or 16-bit.
        indices: [T, K], as given to `sparse_attention`.
        mass: [T, K] float32, from `sparse_attention(..., return_mass=True)`. Where tensor-parallel ranks
            share the attention's heads, all-reduce it first.
        lengths: [T], how many slots of each row count. K by default. Give padding rows 0.
        scale: Multiplies every score.
        scores: [T, K], from `indexer_topk(..., return_scores=True)` on these same inputs. Saves computing
            them again.
        reduction: "mean" over all T rows, "sum", or "none" for each row's loss.

    Returns:
        A float32 scalar, or [T] for "none".
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    compute = _loss_operator if intercepted() else _loss
    loss: Tensor = compute(q, k, weights, indices, mass, lengths, scale, scores, reduction == "none")
    return loss / max(indices.shape[0], 1) if reduction == "mean" else loss
