"""The bounds on workspace, from plans alone: nothing of these sizes is allocated."""

import pytest
import torch

from cases import FP8
from marks import small

pytestmark = small
MiB, GiB = 2**20, 2**30


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def selection(rows, width):
    return {
        "out_indices": meta(torch.int32, rows, width),
        "out_lengths": meta(torch.int32, rows),
        "out_scores": meta(torch.float32, rows, width),
    }


@pytest.mark.parametrize(
    ("T", "N", "k"),
    [
        (2**17, 2**17, 2048),
        (2**15, 2**16, 2048),
        (2**20, 2**20, 512),
        (2**20, 2**20, 4096),
        (8, 2**28, 4096),
        (1056, 2**16, 4096),
        (704, 2**16, 4096),
        (3000, 2**14, 4096),
    ],
)
def test_selection_needs_under_256_mib(lib, T, N, k):
    for dtype, heads in ((torch.bfloat16, 32), (FP8, 64), (FP8, 1)):
        inputs = {
            "q": meta(dtype, T, heads, 128),
            "k": meta(dtype, N, 128),
            "weights": meta(torch.float32, T, heads),
        }
        assert lib.workspace_bytes("indexer_topk", **inputs, **selection(T, k)) < 256 * MiB
    assert lib.workspace_bytes("topk", scores=meta(torch.float32, T, N), **selection(T, k)) < 256 * MiB


@pytest.mark.parametrize(
    ("T", "N", "H", "K"),
    [(2**17, 2**17, 64, 2048), (2**20, 2**20, 128, 512), (2**20, 2**10, 128, 512), (2**15, 2**16, 16, 8192)],
)
@pytest.mark.parametrize(("limit", "deterministic"), [(0, False), (64 * MiB, False), (64 * MiB, True)])
def test_attention_needs_two_copies_of_dkv_and_the_scratch(lib, T, N, H, K, limit, deterministic):
    q, kv, out = (meta(torch.bfloat16, *shape) for shape in ((T, H, 576), (N, 576), (T, H, 512)))
    forward = {
        "q": q,
        "kv": kv,
        "indices": meta(torch.int32, T, K),
        "out": out,
        "lse": meta(torch.float32, T, H),
    }
    assert lib.workspace_bytes("attention_forward", **forward) < 256 * MiB
    sinks = {"sink": meta(torch.float32, H), "d_sink": meta(torch.float32, H)}
    backward = forward | sinks | {"dout": out, "dq": q, "dkv": kv, "scratch_limit": limit}
    backward["deterministic"] = deterministic
    bound = 2 * 4 * kv.numel() + (limit or 2 * GiB)
    assert lib.workspace_bytes("attention_backward", **backward) <= bound
    backward["dout"] = meta(torch.bfloat16).expand_as(out)  # the gradient of out.sum()
    assert lib.workspace_bytes("attention_backward", **backward) <= bound
