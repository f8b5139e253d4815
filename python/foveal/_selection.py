"""The indexer's scores, and the choice of each query's keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _C
from ._registry import Run, autocast, kernel, require_range

_INDEXER_INPUTS = (
    "Tensor q, Tensor k, Tensor weights, Tensor? k_scale, Tensor? starts, Tensor? ends, float scale,"
    " Tensor? q_block_scale, Tensor? k_block_scale"
)


class Selection(NamedTuple):
    """The keys chosen for each row."""

    indices: Tensor
    """[T, topk] int32: ascending ids, then -1."""
    lengths: Tensor
    """[T] int32: how many ids each row has."""
    scores: Tensor | None = None
    """[T, topk] float32: each id's score, then -inf. None unless asked for."""


def rows_of(tensor: Tensor, ndim: int) -> int:
    """The first extent. With a wrong rank it is 0, so little is allocated before the library refuses."""
    return tensor.shape[0] if tensor.ndim == ndim else 0


def _select(
    run: Run, op: str, inputs: tuple[object, ...], like: Tensor, rows: int, width: int, with_scores: bool
) -> list[Tensor]:
    indices = _C.empty(like, torch.int32, rows, width)
    lengths = _C.empty(like, torch.int32, rows)
    scores = _C.empty(like, torch.float32, rows, width) if with_scores else None
    run(op, None, *inputs, indices, lengths, scores)
    return [indices, lengths] if scores is None else [indices, lengths, scores]


@kernel(f"indexer_topk({_INDEXER_INPUTS}, SymInt topk, bool return_scores) -> Tensor[]")
def _indexer_topk(
    run: Run,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    scale: float,
    q_block_scale: Tensor | None,
    k_block_scale: Tensor | None,
    topk: int,
    return_scores: bool,
) -> list[Tensor]:
    require_range("topk", topk, 0, _C.MAX_TOPK)
    inputs = (q, k, weights, k_scale, starts, ends, scale, q_block_scale, k_block_scale)
    return _select(run, "indexer_topk", inputs, q, rows_of(q, 3), topk, return_scores)


@kernel(f"indexer_scores({_INDEXER_INPUTS}) -> Tensor")
def _indexer_scores(
    run: Run,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    k_scale: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    scale: float,
    q_block_scale: Tensor | None,
    k_block_scale: Tensor | None,
) -> Tensor:
    scores = _C.empty(q, torch.float32, rows_of(q, 3), rows_of(k, 2))
    inputs = (q, k, weights, k_scale, starts, ends, scale, q_block_scale, k_block_scale)
    run("indexer_scores", None, *inputs, scores)
    return scores


@kernel("topk(Tensor scores, Tensor? lengths, SymInt k, bool return_scores) -> Tensor[]")
def _topk(run: Run, scores: Tensor, lengths: Tensor | None, k: int, return_scores: bool) -> list[Tensor]:
    require_range("k", k, 0, _C.MAX_TOPK)
    return _select(run, "topk", (scores, lengths), scores, rows_of(scores, 2), k, return_scores)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    scale: float = 1.0,
    k_scale: Tensor | None = None,
    q_block_scale: Tensor | None = None,
    k_block_scale: Tensor | None = None,
    return_scores: bool = False,
) -> Selection:
    """Scores each query's keys and keeps the best `topk`, in under 256 MiB of workspace at any T and N.

        score[t, j] = scale * k_scale[j] * sum_h weights[t, h] * relu(q[t, h] . k[j])

    The result equals `topk` of `indexer_scores` exactly. Nothing in it has a gradient.

    Args:
        q: [T, Hi, 128], bfloat16, float16 or float8_e4m3fn; float32 too on the CPU.
        k: [N, 128], in q's type.
        weights: [T, Hi], float32 or 16-bit.
        topk: From 0 to 4096.
        starts: [T], the first key that each row sees. 0 by default.
        ends: [T], one past the last. N by default. `key_ranges` makes both.
        scale: Multiplies every score.
        k_scale: [N], multiplies each key's scores.
        q_block_scale: [T, Hi, 4], float8_e8m0fnu or uint8. MXFP8: a scale for each 32 channels of an E4M3 q.
        k_block_scale: [N, 4], the same for k. Give both or neither.
        return_scores: Also return the chosen keys' scores.
    """
    q, k = autocast(q, k)
    outputs = _indexer_topk(
        q, k, weights, k_scale, starts, ends, scale, q_block_scale, k_block_scale, topk, return_scores
    )
    return Selection(*outputs)


def indexer_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    scale: float = 1.0,
    k_scale: Tensor | None = None,
    q_block_scale: Tensor | None = None,
    k_block_scale: Tensor | None = None,
) -> Tensor:
    """All the scores that `indexer_topk` chooses from, with no gradient.

    Returns:
        [T, N] float32, -inf outside each row's range.
    """
    q, k = autocast(q, k)
    scores: Tensor = _indexer_scores(
        q, k, weights, k_scale, starts, ends, scale, q_block_scale, k_block_scale
    )
    return scores


def topk(scores: Tensor, k: int, *, lengths: Tensor | None = None, return_scores: bool = False) -> Selection:
    """The columns of each row's `k` highest scores.

    Ties go to the lower id, -0 equals +0, -inf is an ordinary score and NaN ranks below it. Nothing in the
    result has a gradient.

    Args:
        scores: [T, N], float32 or 16-bit.
        k: From 0 to 4096.
        lengths: [T], how many columns of each row count. N by default.
        return_scores: Also return the chosen scores.
    """
    return Selection(*_topk(scores, lengths, k, return_scores))
