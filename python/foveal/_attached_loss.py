"""An indexer's loss that is differentiated along with the attention's output, and is never returned.

The backward acts as if  coefficient * (the sum of the rows' losses) / rows  had been added to what it
differentiates. So the loss's value is the coefficient's gradient. The coefficient is kept as it is, not
saved, since the Megatron integration fills in its `data` only in the backward.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._attention import _INPUTS as _ATTENTION_INPUTS
from ._attention import Inputs, attend_for_loss
from ._final_gradients import final_gradients
from ._loss import loss_and_gradients
from ._registry import bare_apply, composite, lowered, lowered_keys, refuse_transforms
from ._shortcut import intercepted


class TargetLink(torch.autograd.Function):
    """Its result holds nothing. The attention's backward gives that the loss's target as a gradient.

    So the loss is a node of its own, and the gradients of q and kv go on their way before it runs.
    """

    @staticmethod
    def forward(
        ctx: Any, options: tuple[float, str | None, Tensor], coefficient: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.options = (*options, coefficient.detach(), coefficient._version)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        indices = tensors[3]
        return indices.new_empty((), dtype=torch.float32).expand(indices.shape)

    @staticmethod
    def backward(ctx: Any, mass: Tensor | None) -> tuple[Tensor | None, ...]:
        if mass is None:
            return (None,) * 7
        scale, group, rows, coefficient, version = ctx.options
        if coefficient._version != version:
            raise RuntimeError("indexer.coefficient was modified in place between a forward and its backward")
        mass = mass.detach()
        if group is not None:
            collectives = torch.ops._c10d_functional
            mass = collectives.wait_tensor(collectives.all_reduce(mass, "sum", group))
        arguments = (*ctx.saved_tensors, scale, mass, (coefficient / rows).expand(mass.shape[0]))
        losses, *gradients = final_gradients("indexer_loss", loss_and_gradients, arguments)
        return None, losses.sum() / rows if ctx.needs_input_grad[1] else None, *gradients, None, None


class AttachedValue(torch.autograd.Function):
    """Gives a loss that the forward has computed a gradient of 1 when `out` gets one."""

    @staticmethod
    def forward(_ctx: Any, out: Tensor, _loss: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(_ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        return dout, dout.new_ones((), dtype=torch.float32)


_link, _attach = bare_apply(TargetLink), bare_apply(AttachedValue)
_refuse_transforms = partial(refuse_transforms, "an indexer with a coefficient", takes_vmap=False)


def _attend(q: Tensor, k: Tensor, weights: Tensor, coefficient: Tensor, *others: Any) -> Tensor:
    _refuse_transforms()
    options, inputs, d_v = others[:3], Inputs._make(others[3:-1]), others[-1]
    link = _link(options, coefficient, lowered(q), lowered_keys(k), weights, inputs.indices, inputs.lengths)
    return attend_for_loss(inputs, d_v, link)


def _with_value(out: Tensor, loss: Tensor) -> Tensor:
    _refuse_transforms()
    attached: Tensor = _attach(out, loss)
    return attached


_attend_operator = composite(
    "sparse_attention_with_loss(Tensor index_q, Tensor index_k, Tensor weights, Tensor coefficient,"
    f" float index_scale, str? group, Tensor rows, {_ATTENTION_INPUTS}, SymInt? d_v) -> Tensor",
    _attend,
)
_with_value_operator = composite("attach_loss(Tensor(a) out, Tensor loss) -> Tensor(a)", _with_value)


def attend_with_loss(
    inputs: Inputs,
    d_v: int | None,
    indexer: tuple[Tensor, Tensor, Tensor],
    *,
    scale: float,
    group: Any,
    coefficient: Tensor,
    rows: Tensor,
) -> Tensor:
    """`sparse_attention`, whose backward also makes the sparse loss and its gradients."""
    options = (scale, None if group is None else group.group_name, rows)
    out: Tensor = (_attend_operator if intercepted() else _attend)(
        *indexer, coefficient, *options, *inputs, d_v
    )
    return out


def attach_loss(out: Tensor, loss: Tensor) -> Tensor:
    """`out`, whose backward also differentiates `loss`."""
    attached: Tensor = (_with_value_operator if intercepted() else _with_value)(out, loss)
    return attached
