"""Makes the ids that queries attend to. Each row keeps the visible keys of the highest priority."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .cases import Case

OVERLAPS = {"overlap40": 0.4, "overlap90": 0.9}
COMMON_KEYS = 32
_CHUNK_ELEMENTS = 1 << 26


def causal_ends(case: Case, device: torch.device) -> Tensor:
    """How many keys each query sees."""
    return torch.arange(case.keys - case.tokens + 1, case.keys + 1, dtype=torch.int32, device=device)


def hide_future(scores: Tensor, ends: Tensor) -> Tensor:
    """Sets each row's scores to -inf from its end on, in place."""
    columns = torch.arange(scores.shape[1], dtype=ends.dtype, device=ends.device)
    return scores.masked_fill_(columns >= ends[:, None], -torch.inf)


def _random_priorities(case: Case, counts: list[int], device: torch.device) -> Iterator[Tensor]:
    """From one query to the next, each key draws a new priority at the rate that gives the overlap."""
    if case.pattern not in OVERLAPS:
        yield from (torch.rand(count, case.keys, device=device) for count in counts)
        return
    chance = case.topk / (case.keys - case.tokens / 2)
    rate = (1 - OVERLAPS[case.pattern]) / (1 - chance)
    previous = torch.rand(case.keys, device=device)
    for count in counts:
        draws = torch.rand(count + 1, case.keys, device=device)
        draws[0] = previous
        redrawn = torch.rand_like(draws) < rate
        redrawn[0] = True
        # On a tie cummax gives the latest position, so it finds the row of each key's last draw.
        priorities = draws.gather(0, redrawn.cummax(0).indices)[1:]
        previous = priorities[-1].clone()
        yield priorities


def _window_priorities(case: Case, counts: list[int], device: torch.device) -> Iterator[Tensor]:
    """The latest keys, and a few early ones that every query picks."""
    priority = torch.arange(case.keys, dtype=torch.float32, device=device)
    early = max(case.keys - case.tokens - case.topk, COMMON_KEYS)
    priority[torch.randperm(early, device=device)[:COMMON_KEYS]] = case.keys
    return (priority.repeat(count, 1) for count in counts)


def make_indices(case: Case, device: torch.device) -> Tensor:
    """[T, K] int32: distinct causal ids, ascending unless the pattern is "unsorted", then -1."""
    ends = causal_ends(case, device).split(max(_CHUNK_ELEMENTS // case.keys, 1))
    draw = _window_priorities if case.pattern == "window" else _random_priorities
    chunks = []
    for end, priorities in zip(ends, draw(case, [len(end) for end in ends], device), strict=True):
        unsorted = case.pattern == "unsorted"
        ids = hide_future(priorities, end).topk(case.topk, sorted=unsorted).indices.int()
        ids = ids if unsorted else ids.sort().values
        chunks.append(ids.masked_fill_(ids >= end[:, None], -1))
    return torch.cat(chunks)
