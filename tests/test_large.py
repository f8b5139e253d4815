"""Sizes at which 16-bit grid limits and 32-bit offsets break. Each is held to a run on a few of its rows."""

import pytest
import torch

import cases
import foveal
import reference
from compare import assert_attention, assert_scores, assert_selection
from marks import card
from public import attend, scores, select, train

# One at a time, for their memory.
pytestmark = [card, pytest.mark.xdist_group("large")]


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.get_device_properties(0).total_memory < 30 * 2**30:
        pytest.skip("needs a GPU with 30 GiB")
    yield
    torch.cuda.empty_cache()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)


def some_rows(count):
    edges = [0, 1, 32_767, 32_768, 65_535, 65_536, count - 2, count - 1]
    return (
        torch.tensor([row for row in edges if row < count] + torch.randint(count, (8,)).tolist())
        .unique()
        .cuda()
    )


@pytest.mark.parametrize(
    ("T", "H", "N", "K"),
    [(66_000, 64, 5000, 70), (2**20 + 1, 1, 2**20, 64), (300, 16, 3_800_000, 200)],
    ids=["over_2^31_in_dout", "a_million_tokens", "over_2^31_in_kv"],
)
def test_attention(backend, T, H, N, K):
    indices = torch.randint(N, (T, K), dtype=torch.int32, device="cuda")
    indices[:, 0] = N - 1
    # Only the sampled rows get a gradient, so dkv and d_sink are theirs alone.
    rows, dout = some_rows(T), torch.zeros(T, H, 512, dtype=torch.bfloat16, device="cuda")
    dout[rows] = normal(len(rows), H, 512)
    case = cases.Attention(
        normal(T, H, 576), normal(N, 576), indices, dout, 1 / 24, sink=normal(H).float() + 3
    )
    got = train(case)

    keys, renumbered = indices[rows].unique(return_inverse=True)
    sample = case.rows(rows).replace(kv=case.kv[keys], indices=renumbered)
    picked = {
        "out": got["out"][rows],
        "dq": got["dq"][rows],
        "dkv": got["dkv"][keys],
        "d_sink": got["d_sink"],
    }
    assert_attention(picked, sample, cancels=H == 1)
    got["dq"][rows] = got["dkv"][keys] = 0
    assert not got["dq"].any()
    assert not got["dkv"].any()
    for first in range(0, T, 30_000):
        chunk = slice(first, first + 30_000)
        assert torch.equal(attend(case.rows(chunk)), got["out"][chunk])


def test_views_with_over_2_to_the_31_elements_between_their_ends(backend):
    case = cases.attention("cuda", T=3, H=3, N=3)
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device="cuda")
    for strides in ((2**30 + 1024, 1024, 1), (1024, 2**30 + 1024, 1)):
        views = {
            "q": memory.as_strided(case.q.shape, strides, 0),
            "dout": memory.as_strided(case.dout.shape, strides, 2**16),
            "kv": memory.as_strided(case.kv.shape, (2**30 + 1024, 1), 2**17),
        }
        far = case.replace(**{name: view.copy_(getattr(case, name)) for name, view in views.items()})
        assert_attention(train(far), case)


@pytest.mark.parametrize(("T", "N", "k"), [(4096, 262_209, 2048), (8200, 262_209, 64), (2**20 + 1, 100, 16)])
def test_topk(backend, T, N, k):
    given, rows = torch.randn(T, N, device="cuda"), some_rows(T)
    got = foveal.topk(given, k, return_scores=True)
    assert_selection(foveal.Selection(*(t[rows] for t in got)), reference.topk(given[rows], k))
    half = foveal.topk(given[T // 2 :], k)
    assert torch.equal(half.indices, got.indices[T // 2 :])


@pytest.mark.parametrize(
    ("T", "Hi", "document", "k", "dtype"),
    [(2**17, 32, 2**17, 2048, cases.FP8), (2**20 + 4096, 16, 4096, 512, torch.bfloat16)],
    ids=["128K_causal", "a_million_packed"],
)
def test_fused_selection_and_its_memory(backend, T, Hi, document, k, dtype):
    starts, ends = foveal.key_ranges(T, seqlen_q=document, device="cuda")
    assert torch.equal(ends, torch.arange(1, T + 1, dtype=torch.int32, device="cuda"))
    q, keys = normal(T, Hi, 128, dtype=dtype), normal(T, 128, dtype=dtype)
    case, rows = cases.Indexer(q, keys, normal(T, Hi), starts=starts, ends=ends), some_rows(T)
    torch.cuda.reset_peak_memory_stats()
    got = select(case, k)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 * 2**20

    assert torch.equal(got.lengths, (ends - starts).clamp(max=k))
    sample = case.rows(rows)
    assert_scores(scores(sample), sample, backend.name)
    want = reference.topk(scores(sample), k, starts=sample.starts, ends=sample.ends)
    assert torch.equal(got.indices[rows], want.indices)
    assert torch.equal(foveal.compact_indices(got.indices).indices, got.indices)


def test_over_2_to_the_31_plain_scores(backend):
    case, rows = cases.indexer("cuda", T=8200, Hi=2, N=262_209), some_rows(8200)
    got = scores(case)[rows]
    assert_scores(got, case.rows(rows), backend.name)
