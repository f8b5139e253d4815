"""MXFP8 indexer inputs. They must give the very bits that the same numbers give in bfloat16."""

from dataclasses import dataclass
from itertools import product

import pytest
import torch
from torch import Tensor

import cases
import foveal
from calls import Output
from cases import FP8
from compare import assert_scores, assert_selection
from marks import card, params, sanitize, small
from test_workspace import MiB, meta, selection

E8M0 = torch.float8_e8m0fnu


@dataclass
class Scaled(cases.Indexer):
    q_block_scale: Tensor | None = None
    k_block_scale: Tensor | None = None


def draw(device, **shape):
    """Where q's scales are large k's are small, so that no block can be rounded away beside another."""
    case = cases.indexer("cpu", dtype=FP8, **shape)
    tilt = torch.tensor([-40, 0, 17, 40])
    q_codes = 127 + tilt + torch.randint(-2, 3, (*case.q.shape[:2], 4))
    k_codes = 127 - tilt + torch.randint(-2, 3, (len(case.k), 4))
    return Scaled(**vars(case), q_block_scale=q_codes.byte(), k_block_scale=k_codes.byte()).to(device)


def expanded(case):
    def expand(data, scales):
        return (data.float() * scales.view(E8M0).float().repeat_interleave(32, -1)).bfloat16()

    numbers = {"q": expand(case.q, case.q_block_scale), "k": expand(case.k, case.k_block_scale)}
    return case.replace(**numbers, q_block_scale=None, k_block_scale=None)


def check(lib, case, k):
    plain, scores = expanded(case), lib.indexer_scores(case)
    torch.testing.assert_close(scores, lib.indexer_scores(plain), rtol=0, atol=0, equal_nan=True)
    assert_selection(lib.indexer_topk(case, k), lib.indexer_topk(plain, k))
    return scores


@sanitize
@params(
    "T, Hi, N, k",
    [(70, 3, 150, 20), (3, 64, 2500, 8), (0, 2, 5, 3), (2, 2, 0, 3)],
    [(40, 32, 20_000, 2048), (9, 64, 9000, 512)],
)
def test_scores_and_selection_are_those_of_the_expanded_numbers(lib, T, Hi, N, k):
    case = draw(lib.home, T=T, Hi=Hi, N=N)
    assert_scores(check(lib, case, k), expanded(case), lib.backend.name)


@card
@pytest.mark.parametrize("Hi", [32, 64])
def test_many_chunks_of_queries(lib, Hi):
    check(lib, draw(lib.home, T=9001, Hi=Hi, N=3000), 512)


@small
def test_scales_may_have_any_strides_and_their_own_type(lib):
    case = draw(lib.home, T=5, Hi=4, N=90)
    scales = {
        "q_block_scale": cases.relaid(case.q_block_scale, "stepped").view(E8M0),
        "k_block_scale": cases.relaid(case.k_block_scale, "transposed").view(E8M0),
    }
    check(lib, case.replace(**scales, q=cases.relaid(case.q, "transposed")), 20)


@small
def test_a_nan_scale_reaches_only_its_own_key(lib):
    case = draw(lib.home, T=3, Hi=4, N=70, ranges=False)
    case.k_block_scale[9, 2] = 255
    assert check(lib, case, 20).isnan().any(0).nonzero().flatten().tolist() == [9]


@small
def test_local_columns(lib):
    case = draw(lib.home, T=70, Hi=2, N=90)
    options = {"scores": Output((70, 40), torch.float32), "local": True}
    got, want = (lib.call("indexer_scores", **c.inputs(), **options) for c in (case, expanded(case)))
    assert torch.equal(got["scores"], want["scores"])


@small
@pytest.mark.parametrize("N", [2**14, 2**17, 2**19, 2**20, 2**26])
def test_selection_needs_under_256_mib(lib, monkeypatch, N):
    """Nor may the number of queries change the back end, which would change a row's bits."""
    if N > 2**19:
        monkeypatch.delenv("FOVEAL_BACKEND")  # sm90 leaves these to sm80
    for T, Hi, k in product((33, 400, 1056, 3168, 20000, 2**20), (32, 64), (512, 2048, 4096)):
        inputs = {"q": meta(FP8, T, Hi, 128), "k": meta(FP8, N, 128), "weights": meta(torch.float32, T, Hi)}
        scales = {"q_block_scale": meta(E8M0, T, Hi, 4), "k_block_scale": meta(E8M0, N, 4)}
        assert lib.workspace_bytes("indexer_topk", **inputs, **scales, **selection(T, k)) < 256 * MiB


def test_python_takes_block_scales(device):
    case = draw(device)
    assert_selection(*(foveal.indexer_topk(**c.inputs(), topk=9) for c in (case, expanded(case))))
    assert torch.equal(*(foveal.indexer_scores(**c.inputs()) for c in (case, expanded(case))))


def test_bad_scales_are_named():
    case = draw("cpu")
    for change, message in [
        ({"k_block_scale": None}, "must be given together, got only q_block_scale"),
        (
            {"q": case.q.bfloat16(), "k": case.k.bfloat16()},
            "q must be .*e4m3.* with block scales, got bfloat16",
        ),
        ({"q_block_scale": case.q_block_scale[..., :2]}, "Di/32 of q_block_scale must be 4, got 2"),
        ({"k_block_scale": case.k_block_scale[1:]}, "k_block_scale must have shape .* with N = 300"),
        ({"k_block_scale": case.k_block_scale.float()}, "k_block_scale must be .*, got float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            foveal.indexer_scores(**case.replace(**change).inputs())
