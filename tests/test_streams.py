"""Side streams and CUDA graphs, on each GPU back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cases
import foveal
import reference
from compare import assert_attention, assert_selection
from marks import card
from public import scores, select, train

pytestmark = card
TOKENS, KEYS, TOPK = 24, 3000, 130


def new_inputs():
    attention, indexer = cases.attention("cuda", T=TOKENS, N=KEYS), cases.indexer("cuda", T=TOKENS, N=KEYS)
    attention.lengths = cases.random_bounds(TOKENS, TOPK).cuda()
    attention.lengths[:6] = torch.tensor([0, -3, 1, 63, 64, 65])
    attention.lengths[:] = attention.lengths[torch.randperm(TOKENS)]
    return attention, indexer


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        for name, tensor in target.tensors().items():
            tensor.copy_(getattr(source, name))


def step(attention, indexer):
    """Every operator."""
    chosen = select(indexer, TOPK, return_scores=True)
    plain = foveal.topk(scores(indexer), TOPK)
    ranges = foveal.key_ranges(TOKENS, seqlen_k=KEYS, q_causal_offsets=indexer.ends[:1])
    ids = foveal.compact_indices(chosen.indices, ends=ranges.ends).indices
    return chosen, plain, ids, train(attention.replace(indices=ids))


def check(results, attention, indexer):
    chosen, plain, ids, trained = results
    assert_selection(chosen, reference.topk(scores(indexer), TOPK, starts=indexer.starts, ends=indexer.ends))
    assert_selection(plain, reference.topk(scores(indexer), TOPK))
    ends = indexer.ends[0] + torch.arange(1, TOKENS + 1, device="cuda")
    assert ids.tolist() == reference.compact_indices(chosen.indices, ends=ends)[0]
    assert_attention(trained, attention.replace(indices=ids))


def test_a_side_stream_is_used(backend):
    """The inputs arrive late on that stream, so a kernel on any other would see the old ones."""
    inputs, fresh, side = new_inputs(), new_inputs(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(2):  # loading kernels and growing the pool synchronise; the second step is recorded
            step(*inputs)
        torch.cuda._sleep(100_000_000)
        overwrite(inputs, fresh)
        results = step(*inputs)
    side.synchronize()
    check(results, *fresh)


def test_a_graph_replays_with_new_values(backend):
    inputs, graph, side = new_inputs(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        step(*inputs)
        step(*inputs)  # so that the capture is of the extension's replays
    with torch.cuda.graph(graph):
        results = step(*inputs)
    for all_empty in (False, True, False):
        fresh = new_inputs()
        fresh[0].lengths *= not all_empty
        overwrite(inputs, fresh)
        graph.replay()
        check(results, *fresh)


def test_selection_repeats_beside_a_busy_stream(backend):
    """The cut-off lies among thousands of zeros from the ReLU."""
    case = cases.indexer("cuda", T=200, Hi=8, N=20_000, ranges=False)
    case.q, case.k = case.q.abs(), case.k - 0.35
    all_scores = scores(case)
    want = reference.topk(all_scores, 2048)
    assert (want.scores == 0).any(1).all()

    side, matrix = torch.cuda.Stream(), torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    results = []
    for _ in range(5):
        with torch.cuda.stream(side):
            matrix @ matrix
        results += [select(case, 2048), foveal.topk(all_scores, 2048)]
    side.synchronize()
    for got in results:
        assert_selection(got, want)


def test_a_gpu_that_is_not_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = cases.attention("cuda:1")
    assert_attention(train(case), case)
    assert torch.cuda.current_device() == 0


def test_a_new_thread_needs_no_earlier_cuda_call(backend):
    """With memory at hand PyTorch makes none, and a tensor map is then the first to need a context."""
    indexer = new_inputs()[1]
    want = scores(indexer).cpu()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(scores, indexer).result().cpu(), want)
