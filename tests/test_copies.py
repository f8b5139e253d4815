"""Inputs whose rows cannot be read in place are copied, at any size and in any type."""

import pytest
import torch

import cases
from calls import Output
from compare import assert_same_bits
from grouped import Wgrad
from marks import sanitize, small

COPIED = ["shifted", "stepped", "transposed"]


@small
@sanitize
@pytest.mark.parametrize("layout", COPIED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_long_rows_and_many(lib, dtype, layout):
    values, bias = torch.randn(260, 592, device=lib.home).to(dtype), torch.zeros(1, 592, device=lib.home)
    given = cases.relaid(values, layout)
    # At ratio 1 an entry is its token's value.
    got = lib.call(
        "compressor_forward",
        values=given,
        gates=values,
        bias=bias,
        seqlen=260,
        entries=Output(values.shape, dtype),
    )
    assert torch.equal(got["entries"], values)


@small
@pytest.mark.parametrize("layout", COPIED)
def test_bytes(lib, layout):
    case = cases.indexer(lib.home, T=3, Hi=2, N=270, dtype=cases.FP8)
    relaid = case.replace(q=cases.relaid(case.q, layout), k=cases.relaid(case.k, layout))
    assert_same_bits({"scores": lib.indexer_scores(relaid)}, {"scores": lib.indexer_scores(case)})


@small
@sanitize
def test_rows_that_are_not_whole_chunks(lib):
    wgrad = Wgrad.of("bfloat16", [150, 51], 8, 16, exact=True)
    stepped = cases.relaid(wgrad.b.data, "stepped")
    assert torch.equal(wgrad.run(lib, b=stepped), wgrad.reference().float())
