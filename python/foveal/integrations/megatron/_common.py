"""What Megatron's two attention variants share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import Indexer

VARIANTS = "megatron.core.transformer.experimental_attention_variant"
WANTED = "megatron-core 0.21"

Log = Callable[[Tensor], None]


def by_sample(tensor: Tensor) -> Tensor:
    """[S, B, ...] to [B * S, ...]. Neighbouring rows then share most of their keys, which is faster."""
    return tensor.transpose(0, 1).flatten(0, 1)


def by_position(tensor: Tensor, like: Tensor) -> Tensor:
    """The reverse, with the sizes of `like`."""
    return torch.unflatten(tensor, 0, (like.shape[1], like.shape[0])).transpose(0, 1)


class _Coefficient(torch.autograd.Function):
    """Passes the indexer's q on beside a coefficient, and logs that one's gradient: the loss's value."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, logs: list[Log]) -> tuple[Tensor, Tensor]:
        ctx.logs = logs
        return q.view_as(q), q.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, value: Tensor) -> tuple[Tensor, None]:
        for log in ctx.logs:
            log(value)
        return dq, None


class _StandIn(torch.autograd.Function):
    """Passes `out` on beside a zero, whose gradient becomes the coefficient before `out`'s goes further."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, coefficient: Tensor) -> tuple[Tensor, Tensor]:
        ctx.coefficient = coefficient
        return out.view_as(out), torch.zeros_like(coefficient)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, d_loss: Tensor) -> tuple[Tensor, None]:
        ctx.coefficient.copy_(d_loss)
        return dout, None


class LateLoss:
    """A sparse loss that is made in the backward. Megatron scales a stand-in, and `logs` get the value."""

    def __init__(self, indexer: Indexer) -> None:
        self.logs: list[Log] = []
        q, self._coefficient = _Coefficient.apply(indexer.q, self.logs)
        self.indexer = indexer._replace(q=q, coefficient=self._coefficient)

    @classmethod
    def of(cls, indexer: Indexer | None) -> "LateLoss | None":
        if indexer is None or indexer.loss != "sparse":
            return None
        return cls(indexer) if indexer.q.requires_grad and torch.is_grad_enabled() else None

    def stand_in(self, out: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, and what to scale and attach in place of its loss."""
        both: tuple[Tensor, Tensor] = _StandIn.apply(out, self._coefficient.data)
        return both
