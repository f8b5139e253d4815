"""The attention backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention import default_scale
from ..._calls import require_shape, run
from .._results import Results
from ..api_base import APIBase, Stream, TupleDict, on_stream, samples_among

__all__ = ["SparseAttentionBackward", "sparse_attention_backward_wrapper"]


class _Inputs(NamedTuple):
    """By the names of fv_attention_backward_args."""

    q: Tensor
    kv: Tensor
    out: Tensor
    dout: Tensor
    lse: Tensor
    sink: Tensor | None
    indices: Tensor
    lengths: Tensor | None


def _backward(
    inputs: _Inputs,
    scale: float | None,
    deterministic: bool,
    with_target: bool,
    target_heads: int | None,
    stream: Stream,
    buffers: tuple[Tensor | None, ...],
) -> TupleDict:
    q = require_shape("q", inputs.q, "Tq", "H", "D")
    kv = require_shape("kv", inputs.kv, "Tkv", "D")
    indices = require_shape("topk_idxs", inputs.indices, "Tq", "K")
    if (target_heads is not None or buffers[3] is not None) and not with_target:
        raise ValueError("cli_target and cli_target_head_count need return_cli_target=True")
    if target_heads is not None and target_heads < 1:
        raise ValueError(f"cli_target_head_count must be 1 or more, got {target_heads}")
    scale = default_scale(q, scale)
    with on_stream(stream, *inputs, *buffers):
        results = Results(q)
        run(
            "attention_backward",
            **inputs._asdict(),
            scale=scale,
            dq=results.add("dq", buffers[0], q.shape, q.dtype),
            dkv=results.add("dkv", buffers[1], kv.shape, kv.dtype, torch.float32),
            d_sink=results.floats("d_sink", buffers[2], q.shape[1]),
            deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
        )
        if with_target:  # the backward's own mass is of 16-bit p, which has too few digits at few heads
            target = results.floats("cli_target", buffers[3], *indices.shape)
            fields = inputs._asdict()
            del fields["out"], fields["dout"]
            run("attention_mass", **fields, scale=scale, mass=target)
            target.div_(target_heads or q.shape[1])
        return results.finish()


def sparse_attention_backward_wrapper(
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    softmax_scale: float | None = None,
    topk_length: Tensor | None = None,
    dq: Tensor | None = None,
    dkv: Tensor | None = None,
    block_tile: int = 64,
    deterministic: bool = False,
    stream: Stream = None,
    workspace: Tensor | None = None,
    q_cluster_mode: str = "off",
    deterministic_relay_cluster_size: int | None = None,
    deterministic_dkv_mode: str = "records",
    *,
    return_cli_target: bool = False,
    cli_target_head_count: int | None = None,
) -> TupleDict:
    """Returns dq, dkv and d_sink, then if asked cli_target: each slot's weight, averaged over the heads."""
    inputs = _Inputs(q, kv, out, dout, lse, attn_sink, topk_idxs, topk_length)
    options = (softmax_scale, deterministic, return_cli_target, cli_target_head_count)
    return _backward(inputs, *options, stream, (dq, dkv, None, None))


class SparseAttentionBackward(APIBase):
    def __init__(
        self,
        sample_q: Tensor,
        sample_kv: Tensor,
        sample_out: Tensor,
        sample_dout: Tensor,
        sample_lse: Tensor,
        sample_attn_sink: Tensor | None,
        sample_topk_idxs: Tensor,
        sample_dq: Tensor | None = None,
        sample_dkv: Tensor | None = None,
        sample_topk_length: Tensor | None = None,
        softmax_scale: float | None = None,
        block_tile: int = 64,
        deterministic: bool = False,
        q_cluster_mode: str = "off",
        deterministic_relay_cluster_size: int | None = None,
        deterministic_dkv_mode: str = "records",
        *,
        return_cli_target: bool = False,
        cli_target_head_count: int | None = None,
    ) -> None:
        super().__init__(**samples_among(locals()))
        self.softmax_scale, self.deterministic = softmax_scale, deterministic
        self.return_cli_target, self.cli_target_head_count = return_cli_target, cli_target_head_count

    def execute(
        self,
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        dout: Tensor,
        lse: Tensor,
        attn_sink: Tensor | None,
        topk_idxs: Tensor,
        dq: Tensor | None,
        dkv: Tensor | None,
        topk_length: Tensor | None = None,
        softmax_scale: float | None = None,
        current_stream: Stream = None,
        workspace: Tensor | None = None,
        *,
        d_sink: Tensor | None = None,
        cli_target: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        inputs = _Inputs(q, kv, out, dout, lse, attn_sink, topk_idxs, topk_length)
        scale = self.softmax_scale if softmax_scale is None else softmax_scale
        options = (scale, self.deterministic, self.return_cli_target, self.cli_target_head_count)
        return tuple(_backward(inputs, *options, current_stream, (dq, dkv, d_sink, cli_target)))
