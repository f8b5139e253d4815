"""A back end for Megatron's DSA layer: it calls the two `run_` functions here by their names."""

import copy
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ... import Indexer, KeyRanges, dsa_attention, sparse_attention
from .._hooks import require
from ._common import VARIANTS, WANTED, LateLoss, by_position, by_sample

# Set while a layer runs whose ids later layers reuse. It receives them.
_shared_ids: ContextVar[list[Tensor] | None] = ContextVar("shared_ids", default=None)

_LATE = "_foveal_late_loss"  # an attribute of a stand-in


def _first_keys(key: Tensor) -> Tensor:
    """[B, 1]: where each sample's keys start."""
    return torch.arange(key.shape[1], device=key.device, dtype=torch.int32)[:, None] * key.shape[0]


def _refuse_unless(supported: bool, what: str) -> None:
    if not supported:
        raise NotImplementedError(
            f"foveal does not run DSA with {what}. Set attention_backend=unfused for Megatron's PyTorch path"
        )


def run_fused_dsa_attention(
    *,
    query: Tensor,
    key: Tensor,
    up_v_weight: Tensor | None,
    q_indexer: Tensor,
    k_indexer: Tensor,
    indexer_weights: Tensor,
    indexer_topk: int,
    softmax_scale: float,
    loss_coeff: float,
    sparse_loss: bool,
    calculate_per_token_loss: bool,
    varlen_starts: Tensor | None,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    query_valid_rows: Tensor | None,
    use_relu: bool,
    pg_collection: Any,
    **_hints: object,
) -> tuple[Tensor, Tensor | None]:
    """Megatron has gathered the keys, and the rows' bounds say all about packing and context parallelism."""
    _refuse_unless(up_v_weight is not None, "keys and values for each head: it needs absorbed MLA")
    _refuse_unless(varlen_starts is not None and key_positions is None, "a mask other than the causal one")
    _refuse_unless(use_relu, "dsa_indexer_scoring_relu=False")
    assert up_v_weight is not None
    assert varlen_starts is not None
    assert varlen_ends is not None

    firsts = _first_keys(key)
    starts, ends = (firsts + bound.clamp(0, len(key)).int() for bound in (varlen_starts, varlen_ends))
    rows: Tensor | int = max(starts.numel(), 1)
    if query_valid_rows is not None:
        ends, rows = ends.where(query_valid_rows, starts), query_valid_rows.sum().clamp(min=1)
    heads_group = pg_collection.tp if pg_collection.tp.size() > 1 else None
    indexer = Indexer(
        by_sample(q_indexer),
        by_sample(k_indexer),
        by_sample(indexer_weights),
        min(indexer_topk, len(key)),
        loss=None if not loss_coeff else "sparse" if sparse_loss else "dense",
        reduction="sum",
        group=heads_group,
        max_keys=len(key),
    )
    late = LateLoss.of(indexer)
    out, loss, ids = dsa_attention(
        by_sample(query),
        by_sample(key.squeeze(2)),
        indexer if late is None else late.indexer,
        ranges=KeyRanges(starts.flatten(), ends.flatten()),
        scale=softmax_scale,
        d_v=up_v_weight.shape[2],
    )
    if (shared := _shared_ids.get()) is not None:
        assert ids is not None
        shared.append(_moved(ids.unflatten(0, starts.shape), -firsts))
    if late is not None:
        out, loss = late.stand_in(out)
    if loss is not None:
        rows = 1 if calculate_per_token_loss else rows
        loss = loss * loss_coeff / rows
        if late is not None:
            vars(loss)[_LATE] = (late.logs, rows, loss_coeff)
    return torch.einsum("sbhc,hdc->sbhd", by_position(out, query), up_v_weight).flatten(2), loss


def _moved(ids: Tensor, offsets: Tensor) -> Tensor:
    """Adds an offset for each sample to the live ones of [B, S, K] ids."""
    return ids if len(ids) == 1 else torch.where(ids < 0, ids, ids + offsets[:, None])


def run_fused_absorbed_sparse_attention(
    query: Tensor, key: Tensor, ids: Tensor, scale: float, d_v: int, lengths: Tensor | None
) -> Tensor:
    """For a layer that is given its ids, which count within each sample."""
    ids = _moved(ids, _first_keys(key)).flatten(0, 1)
    lengths = None if lengths is None else lengths.flatten()
    out = sparse_attention(
        by_sample(query), by_sample(key.squeeze(2)), ids, lengths=lengths, scale=scale, d_v=d_v
    )
    return by_position(out, query)


def _sharing_ids(forward: Callable[..., Tensor], kernels: Any) -> Callable[..., Tensor]:
    """Megatron splits a layer whose ids are reused into steps, and has only PyTorch for the dense loss there.

    So such a layer runs as one that shares nothing, and its ids are then stored where Megatron keeps them.
    """
    parameters = signature(forward)

    @wraps(forward)
    def run(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not kernels.use_fused_dsa_kernels(layer.config) or layer.skip_topk:
            return forward(layer, *args, **kwargs)
        if kernels._get_backend_module_name(layer.config) != __name__:
            return forward(layer, *args, **kwargs)
        if getattr(layer.indexer, "index_kpool", 1) > 1:
            warnings.warn("with dsa_indexer_kpool, Megatron selects in PyTorch, not on foveal", stacklevel=2)
            return forward(layer, *args, **kwargs)
        if not layer.index_share:
            return forward(layer, *args, **kwargs)

        alone, shared = copy.copy(layer), list[Tensor]()
        alone.index_share = False
        token = _shared_ids.set(shared)
        try:
            output = forward(alone, *args, **kwargs)
        finally:
            _shared_ids.reset(token)
        given = parameters.bind(layer, *args, **kwargs).arguments
        holder = layer._get_index_share_topk_holder(given.get("packed_seq_params"), given["attention_mask"])
        (holder[layer.layer_number],) = shared
        return output

    return run


def _logging_late(save: Callable[..., None]) -> Callable[..., None]:
    """Megatron logs a loss at once. For a stand-in, the same call is made when the value comes."""

    @wraps(save)
    def save_or_wait(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if _LATE not in vars(loss):
            save(loss, *args, **kwargs)
            return
        logs, rows, coefficient = vars(loss).pop(_LATE)

        with_raw = kwargs.pop("raw_loss", None) is not None

        def log(total: Tensor) -> None:
            raw = {"raw_loss": total / rows} if with_raw else {}
            save(total * coefficient / rows, *args, **kwargs, **raw)

        logs.append(log)

    return save_or_wait


@cache
def replace_cudnn_backend() -> None:
    """Makes dsa_kernel_backend="cudnn" mean this module."""
    kernels = require(
        f"{VARIANTS}.dsa_kernels",
        WANTED,
        "_BACKEND_MODULE_NAME_BY_BACKEND",
        "_get_backend_module_name",
        "use_fused_dsa_kernels",
        "run_fused_dsa_attention:varlen_starts,query_valid_rows,pg_collection",
        "run_fused_absorbed_sparse_attention:topk_length",
    )
    dsa = require(
        f"{VARIANTS}.dsa",
        WANTED,
        "DSAttention.forward:attention_mask,packed_seq_params",
        "DSAttention._get_index_share_topk_holder",
        "DSAIndexerLossLoggingHelper.save_loss_to_tracker:loss",
    )
    layer, helper = dsa.DSAttention, dsa.DSAIndexerLossLoggingHelper
    helper.save_loss_to_tracker = staticmethod(_logging_late(helper.save_loss_to_tracker))
    kernels._BACKEND_MODULE_NAME_BY_BACKEND["cudnn"] = __name__
    layer.forward = _sharing_ids(layer.forward, kernels)
