"""From the third call of a signature on, the extension repeats a recording and runs no kernel's Python."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cases
import foveal
import reference
from compare import assert_attention, assert_same_bits, assert_selection
from foveal import _replay
from public import attend, scores, select, train

WARM_UP = 2


def python_kernels(call):
    """How many kernels run their Python during a call."""
    seen = []

    def watch(frame, event, _argument):
        if event == "call" and frame.f_code.co_varnames[:1] == ("run",):
            seen.append(frame.f_code.co_name)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            call()
    finally:
        sys.setprofile(before)
    return len(seen)


def _attention(device):
    return train(cases.attention(device, T=3, K=41))


def _selection(device):
    case = cases.indexer(device, T=3)
    all_scores = scores(case)
    fused, alone = select(case, 9, return_scores=True), foveal.topk(all_scores, 7)
    return [
        all_scores,
        *fused,
        alone.indices,
        *foveal.compact_indices(fused.indices, ends=case.ends // 2)[:2],
    ]


def _loss(device):
    case = cases.indexer(device, T=3, dtype=torch.bfloat16)
    leaves = [tensor.requires_grad_() for tensor in (case.q, case.k, case.weights)]
    chosen = foveal.indexer_topk(*leaves, 11, return_scores=True)
    mass = torch.rand(3, 11, device=device)
    losses = [foveal.indexer_loss(*leaves, chosen.indices, mass, scores=s) for s in (None, chosen.scores)]
    return [*losses, *torch.autograd.grad(sum(losses), leaves)]


def _compressor(device):
    leaves = [torch.randn(rows, 32, device=device, requires_grad=True) for rows in (13, 13, 4)]
    entries = foveal.compress(*leaves, overlap=True, cu_seqlens=cases.integers([0, 5, 13], device))
    return [entries, *torch.autograd.grad(entries, leaves, torch.randn_like(entries))]


def _experts(device):
    x, weights = (torch.randn(*shape, 128, device=device, dtype=torch.bfloat16) for shape in ([5], [2, 8]))
    coded = [foveal.quantize(tensor, "nvfp4") for tensor in (x, weights)]
    return [foveal.dequantize(coded[0]), foveal.grouped_matmul(*coded, cases.integers([2, 5], device))]


@pytest.mark.parametrize("work", [_attention, _selection, _loss, _compressor, _experts])
def test_a_replay_gives_what_the_python_does(device, work, deterministic_mode):
    deterministic_mode(True)

    def results(seed):
        torch.manual_seed(seed)
        got = work(device)
        return got if isinstance(got, dict) else dict(enumerate(got))

    first = results(0)
    others = [results(seed) for seed in range(1, WARM_UP + 1)]  # kept, so that their addresses stay taken
    assert_same_bits(results(0), first)
    assert python_kernels(lambda: others.append(results(0))) == 0


def test_each_part_of_a_signature_counts(device):
    wide = torch.randn(6, 130, device=device)
    base = wide[:3, :64]
    for _ in range(WARM_UP + 1):
        for values, k in (
            (base, 5),
            (base, 6),
            (wide[:4, :64], 5),
            (wide[::2, :64], 5),
            (wide[:3, :128:2], 5),
            (wide[:3, 1:65], 5),
            (wide.half()[:3, :64], 5),
            (wide.bfloat16()[:3, :64], 5),
            (torch._neg_view(base), 5),
        ):
            assert_selection(foveal.topk(values, k), reference.topk(values.resolve_neg(), k))
        assert foveal.topk(base, 5, return_scores=True).scores is not None
    case = cases.attention(device, T=2)
    for scale in [0.05] * WARM_UP + [0.07]:
        assert_attention({"out": attend(case.replace(scale=scale))}, case.replace(scale=scale))


def test_deterministic_mode_has_its_own_recordings(device, deterministic_mode):
    case = cases.attention(device, T=2, K=43)
    for _ in range(WARM_UP):
        train(case)
    deterministic_mode(True)
    assert python_kernels(lambda: train(case)) > 0


def test_one_tensor_given_twice_is_not_taken_for_both_later(device):
    values, gates, bias = (torch.randn(rows, 48, device=device) for rows in (6, 6, 3))
    want = foveal.compress(values[None], gates[None], bias)[0]
    for _ in range(WARM_UP):
        foveal.compress(values, values, bias)
    assert torch.equal(foveal.compress(values, gates, bias), want)


def test_a_copy_of_an_input_is_made_each_time(device):
    for _ in range(WARM_UP + 2):
        case = cases.attention(device, T=2, K=45)
        assert torch.equal(attend(case.replace(kv=case.kv.float())), attend(case))


def test_a_replay_finds_a_larger_workspace():
    case, before = cases.attention("cpu", T=11), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        for _ in range(WARM_UP):
            want = train(case)
        torch.set_num_threads(5)
        assert_same_bits(train(case), want)
    finally:
        torch.set_num_threads(before)


def test_a_replay_is_refused_as_a_first_call_is(device, monkeypatch):
    values = torch.randn(2, 33, device=device)
    for _ in range(WARM_UP):
        foveal.topk(values, 3)
    monkeypatch.setenv("FOVEAL_BACKEND", "fast")
    with pytest.raises(ValueError, match="topk: FOVEAL_BACKEND must be"):
        foveal.topk(values, 3)


def test_threads_may_drop_each_others_recordings(device, monkeypatch):
    monkeypatch.setattr(_replay, "_MOST_SIGNATURES", 2)
    values = torch.randn(20, 3000, device=device)

    def work(k):
        return [foveal.topk(values, k) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for k, results in enumerate(pool.map(work, range(12))):
            want = reference.topk(values, k)
            for got in results:
                assert_selection(got, want)


def test_a_gradient_of_efficient_zeros(device):
    """torch.sgn's backward gives a tensor that has no memory."""
    case = cases.attention(device)
    q, kv = case.q.requires_grad_(), case.kv.requires_grad_()
    for _ in range(WARM_UP + 1):
        foveal.sparse_attention(q, kv, case.indices).sgn().sum().backward()
    assert not q.grad.any()
    assert not kv.grad.any()


def test_an_input_that_is_only_checked_is_checked_each_time():
    q, k, weights = torch.randn(4, 2, 128), torch.randn(9, 128), torch.randn(4, 2)
    indices, mass = torch.randint(9, (4, 4)), torch.rand(4, 4)
    for _ in range(WARM_UP + 1):
        foveal.indexer_loss(q, k, weights, indices, mass, scores=mass)
    q.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="q must point"):
        foveal.indexer_loss(q, k, weights, indices, mass, scores=mass)
