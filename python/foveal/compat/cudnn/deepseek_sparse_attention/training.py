"""Attention with autograd, and its weights as a target for the indexer."""

from typing import Any

import torch
from torch import Tensor

from ...._final_gradients import final_gradients
from ..._attention import default_scale
from ..._calls import require_shape
from ..api_base import TupleDict
from ._layouts import converted_ids
from .score_recompute import sparse_attn_score_recompute_wrapper
from .sparse_attention_backward import sparse_attention_backward_wrapper
from .sparse_attention_forward import sparse_attention_forward_wrapper

__all__ = ["sparse_attention", "sparse_attention_score_recompute"]


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(sparse_attention_backward_wrapper(*arguments))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        sink: Tensor | None,
        indices: Tensor,
        lengths: Tensor | None,
        scale: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, max_logits, lse, _ = sparse_attention_forward_wrapper(
            q, kv, indices, attn_sink=sink, topk_length=lengths, softmax_scale=scale
        )
        ctx.scale = scale
        ctx.save_for_backward(q, kv, out, lse, sink, indices, lengths)
        ctx.mark_non_differentiable(max_logits, lse)
        ctx.set_materialize_grads(False)
        return out, max_logits, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *_statistics: None) -> tuple[Tensor | None, ...]:
        if dout is None:
            return (None,) * 6
        q, kv, out, lse, sink, indices, lengths = ctx.saved_tensors
        arguments = (q, kv, out, dout, lse, sink, indices, ctx.scale, lengths)
        dq, dkv, d_sink = final_gradients("compat.cudnn.DSA.sparse_attention", _gradients, arguments)
        return dq, dkv, None if sink is None else d_sink, None, None, None


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    attn_sink: Tensor | None = None,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
    trusted_compact_metadata: bool = False,
) -> TupleDict:
    """Returns out, max_logits and lse. Only out has a gradient."""
    out, max_logits, lse = _Attention.apply(q, kv, attn_sink, indices, topk_length, softmax_scale)
    return TupleDict(out=out, max_logits=max_logits, lse=lse)


def sparse_attention_score_recompute(
    q: Tensor,
    kv: Tensor,
    lse: Tensor,
    indices: Tensor,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
) -> TupleDict:
    """Returns target, whose rows sum to 1, and indices with -1 in their dead slots."""
    require_shape("indices", indices, "Tq", "K")
    ends = indices.new_full((1,), kv.shape[0]).expand(indices.shape[0])
    live = converted_ids(indices, lengths=topk_length, ends=ends)
    batch = (q[None], kv[None], lse[None], live[None])
    (target,) = sparse_attn_score_recompute_wrapper(*batch, default_scale(q, softmax_scale))
    return TupleDict(target=target[0], indices=live)
