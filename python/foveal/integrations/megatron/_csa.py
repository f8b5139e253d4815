"""The batched and packed forwards of Megatron's V4 attention. Its own modules still make the entries."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import Indexer, KeyRanges, LayerOutput, compressed_attention, key_ranges
from ...parallel._exchange import Gather, Pending
from .._hooks import hook_or_disable, require
from ._common import VARIANTS, WANTED, LateLoss, by_position, by_sample

_MODULE = f"{VARIANTS}.csa"


@cache
def _csa() -> ModuleType:
    return require(
        _MODULE,
        f"{WANTED}. With other versions, foveal.compat.install() alone serves V4's kernel calls",
        "use_fused_dsa_kernels",
        "CompressedSparseAttention._forward_fused_sbhd:query,key,x,qr",
        "CompressedSparseAttention._forward_packed:boundary_hidden,boundary_kv,packed_seq_params",
        "Compressor.forward_packed:max_seqlen_q,compressed_group_ids,compressed_position_ids",
        "CSAIndexer.forward_before_topk",
        "CSAIndexer.project_packed_queries",
        "cp_utils.prepare_cp_compressor_input",
        "cp_utils.apply_thd_cp_local_rope_fused",
        "cp_utils.apply_thd_cp_local_rope_unfused",
    )


class _RotateOutput(torch.autograd.Function):
    """Megatron's fused rotation works in place and has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, rope: Any) -> Any:
        ctx.rope = rope
        return rope.apply_(out.clone(memory_format=torch.contiguous_format))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.contiguous()
        return ctx.rope.undo(gradient, out=torch.empty_like(gradient)), None


def _trains(layer: Any) -> bool:
    return bool(layer.training) and torch.is_grad_enabled()


def _has_loss(layer: Any) -> bool:
    return _trains(layer) and (layer.config.dsa_indexer_loss_coeff or 0.0) > 0


def _indexer(layer: Any, longest: int, q: Tensor, k: Tensor, weights: Tensor) -> Indexer:
    indexer = Indexer(q, k, weights, layer.indexer.index_topk, layer.indexer.softmax_scale, loss=None)
    if not _has_loss(layer):
        return indexer
    kind: Any = "sparse" if layer.config.dsa_indexer_use_sparse_loss else "dense"
    return indexer._replace(loss=kind, reduction="sum", max_keys=longest // layer.compress_ratio or None)


def _finish(
    layer: Any,
    attend: Callable[[Indexer | None], LayerOutput],
    indexer: Indexer | None,
    rows: Tensor | int,
    rope: Any,
    group: Any,
) -> Tensor:
    """Attends, rotates the [T, H, D] output if asked to, and ties the loss to it as Megatron does."""
    csa, config = _csa(), layer.config

    def scaled(total: Tensor) -> Any:
        return total * config.dsa_indexer_loss_coeff / (1 if config.calculate_per_token_loss else rows)

    def log(total: Tensor) -> None:
        csa.DSAIndexerLossLoggingHelper.save_loss_to_tracker(
            loss=scaled(total),
            layer_number=layer.layer_number,
            num_layers=config.num_layers + (config.mtp_num_layers or 0),
            reduce_group=group,
        )

    if late := LateLoss.of(indexer):
        out, loss = late.stand_in(attend(late.indexer).out)
        late.logs.append(log)
        total: Tensor | None = loss
    else:
        out, total, _ = attend(indexer)
        if total is not None:
            log(total)
    out = out if rope is None else _RotateOutput.apply(out, rope)
    if total is not None:
        loss = scaled(total)
    elif indexer is not None and _trains(layer):
        # Megatron's data parallelism waits for a gradient from every parameter.
        loss = torch.stack([tensor[:0].sum().float() for tensor in indexer[:3]]).sum()
    else:
        return out
    tied: Tensor = csa.DSAIndexerLossAutoScaler.apply(out, loss)
    return tied


def _forward_batched(
    layer: Any, query: Tensor, key: Tensor, x: Tensor, qr: Tensor, out_rope: Any = None
) -> Tensor:
    length, batch = query.shape[:2]
    entries = None if layer.compressor is None else layer.compressor(x)  # None too without a whole block
    indexer = ranges = None
    if entries is not None:
        entries = by_sample(entries)
        ranges = key_ranges(length * batch, seqlen_q=length, ratio=layer.compress_ratio, device=x.device)
        if layer.indexer is not None:
            indexer = _indexer(
                layer, length, *map(by_sample, layer.indexer.forward_before_topk(x.detach(), qr.detach()))
            )
    by_samples = partial(
        compressed_attention,
        by_sample(query),
        by_sample(key.squeeze(2)),
        entries,
        window=layer.window_size,
        ranges=ranges,
        window_ranges=key_ranges(length * batch, seqlen_q=length, device=x.device),
        scale=layer.softmax_scale,
        sink=layer.attn_sink.float(),
        d_v=query.shape[-1],
    )

    def attend(indexer: Indexer | None) -> LayerOutput:
        result = by_samples(indexer)
        return result._replace(out=by_position(result.out, query).flatten(0, 1))

    return _finish(layer, attend, indexer, length * batch, out_rope, None).reshape(length, batch, -1)


def _packed_queries(layer: Any, x: Tensor, qr: Tensor, bounds: Tensor, first: int, longest: int) -> Any:
    """The indexer's rotated q and its weights, for the rows from `first` on."""
    csa, module = _csa(), layer.indexer
    q, weights = module.project_packed_queries(x.detach(), qr.detach())
    place = (module.index_head_dim - module.qk_pos_emb_head_dim, module.qk_pos_emb_head_dim, bounds, first)
    if layer.config.apply_rope_fusion:
        tables = module.rotary_pos_emb.get_cached_cos_sin(longest, dtype=q.dtype, packed_seq=True, mscale=1.0)
        q = csa.cp_utils.apply_thd_cp_local_rope_fused(q, *tables, *place)
    else:
        angles = module.rotary_pos_emb(longest, packed_seq=True)
        angles = angles[0] if isinstance(angles, tuple) else angles
        q = csa.cp_utils.apply_thd_cp_local_rope_unfused(q, angles, *place, layer.config)
    return csa.rotate_activation(q), weights


def _forward_packed(
    layer: Any,
    query: Tensor,
    key: Tensor,
    x: Tensor,
    qr: Tensor,
    boundary_hidden: Tensor,
    boundary_kv: Tensor,
    packed_seq_params: Any,
    out_rope: Any = None,
) -> Tensor:
    """This rank has a contiguous part of the pack, and the rows just before it in the two boundaries."""
    group, ratio, longest = layer.pg_collection.cp, layer.compress_ratio, int(packed_seq_params.max_seqlen_q)
    real, bounds = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
    rows = len(query) * group.size() if bounds is None or bounds is real else real[-1].clamp(min=1)
    bounds, first = real if bounds is None else bounds, group.rank() * len(query)

    ids = torch.arange(first, first + len(query), device=query.device, dtype=torch.int32)
    documents = torch.searchsorted(bounds[1:-1], ids, right=True)
    positions = ids - bounds[documents]
    seen = torch.where(positions < real.diff()[documents], positions + 1, 0)
    kv = torch.cat([boundary_kv.flatten(1), key.flatten(1)])
    ends = ids + (1 + len(boundary_kv) - first)
    window_ranges = KeyRanges((ends - seen).clamp(min=0), ends)

    entries = indexer = ranges = None
    if layer.compressor is not None:
        hidden, blocks, block_positions, cu_entries, slots = _csa().cp_utils.prepare_cp_compressor_input(
            x, boundary_hidden, bounds, first, group.size(), ratio
        )
        ranges = KeyRanges(cu_entries[documents], cu_entries[documents] + seen // ratio)
        route = Gather(len(blocks), slots.clamp(min=0), group)
        places = {"compressed_group_ids": blocks, "compressed_position_ids": block_positions}

        def gather(compressor: Any, tokens: Tensor) -> Pending:
            return Pending(
                compressor.forward_packed(tokens, bounds, max_seqlen_q=longest, **places)[:, 0], route
            )

        pending = gather(layer.compressor, hidden)
        if layer.indexer is not None:
            keys = gather(layer.indexer.compressor, hidden.detach())
            q, weights = _packed_queries(layer, x, qr, bounds, first, longest)
            indexer = _indexer(layer, longest, q, keys.wait(widen=_has_loss(layer)), weights)
        entries = pending.wait()
    attend = partial(
        compressed_attention,
        query,
        kv,
        entries,
        window=layer.window_size,
        ranges=ranges,
        window_ranges=window_ranges,
        scale=layer.softmax_scale,
        sink=layer.attn_sink.float(),
        d_v=query.shape[-1],
    )
    return _finish(layer, attend, indexer, rows, out_rope, group).reshape(len(query), 1, -1)


def _hook(module: ModuleType) -> None:
    layer = _csa().CompressedSparseAttention
    layer._forward_fused_sbhd, layer._forward_packed = _forward_batched, _forward_packed
    # A property, so that layers that were built earlier switch too.
    layer.use_fused_kernels = property(
        lambda self: module.use_fused_dsa_kernels(self.config), lambda *_: None
    )


def install() -> None:
    hook_or_disable(_MODULE, "CompressedSparseAttention", _hook)
