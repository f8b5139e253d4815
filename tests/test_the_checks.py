"""The suite's own checks must fail on planted faults."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import cases
import reference
from backends import Backend
from calls import Library
from compare import assert_attention, assert_scores, assert_selection
from foveal import _C

CPU = Backend("cpu", "cpu")


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dkv", "d_sink"])
def test_a_small_error_everywhere_fails(name):
    case = cases.attention("cpu")
    got = Library(CPU).attention(case)[name]
    with pytest.raises(AssertionError):
        assert_attention({name: got * (1.03 if name == "d_sink" else 1.01)}, case)


@pytest.mark.parametrize("name", ["out", "dq", "dkv"])
def test_an_error_in_one_row_fails(name):
    case = cases.attention("cpu", T=40, H=64, D=64, N=2000)
    got = Library(CPU).attention(case)[name]
    got.view(-1, 64)[case.indices[0, 0]] *= 1.1
    with pytest.raises(AssertionError, match=rf"{name}\[.*\] is off"):
        assert_attention({name: got}, case)


def test_one_dropped_slot_fails():
    case = cases.attention("cpu", T=2, K=2048)
    got = Library(CPU).forward(case.replace(indices=case.indices[:, :-1]))
    with pytest.raises(AssertionError):
        assert_attention({"out": got["out"]}, case)


def test_rounded_scores_fail():
    case = cases.indexer("cpu")
    with pytest.raises(AssertionError):
        assert_scores(Library(CPU).indexer_scores(case).half().float(), case, "cpu")


def test_a_tie_to_the_higher_id_fails():
    got = Library(CPU).topk(torch.ones(1, 9), 3)
    with pytest.raises(AssertionError):
        assert_selection(got._replace(indices=got.indices + 1), reference.topk(torch.ones(1, 9), 3))


@pytest.mark.parametrize("offset", [-1, 3])
def test_a_write_beside_an_output_fails(offset):
    def run(op, workspace, *fields):
        _C.run(op, workspace, *fields)
        fields[2].as_strided((1,), (1,), fields[2].storage_offset() + offset).fill_(-1)

    stray = dataclasses.replace(CPU, extension=SimpleNamespace(fields=_C.fields, plan=_C.plan, run=run))
    with pytest.raises(AssertionError, match="'out_indices': False"):
        Library(stray).topk(torch.ones(1, 9), 3)
