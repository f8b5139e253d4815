"""Gradients that cannot be differentiated again."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


class _FinalGradients(torch.autograd.Function):
    """Makes a second derivative an error. `once_differentiable` lets it be zero when dout is a constant."""

    @staticmethod
    def forward(ctx: Any, name: str, backward: Callable[..., Any], *arguments: object) -> Any:
        ctx.function_name = name
        return backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError(f"foveal.{ctx.function_name} has no second derivative")


def final_gradients(name: str, backward: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    """Runs the backward of `foveal.<name>`. Gradients are enabled in a backward under create_graph=True."""
    if torch.is_grad_enabled():
        return _FinalGradients.apply(name, backward, *arguments)
    return backward(*arguments)
