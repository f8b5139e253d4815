"""The drop-ins for attention: FlashMLA's and cuDNN frontend's."""

from dataclasses import replace

import pytest
import torch

import cases
import reference
from compare import assert_attention, assert_same_bits
from foveal.compat.cudnn import DSA
from foveal.compat.cudnn.api_base import TensorDesc
from foveal.compat.flash_mla import flash_mla_sparse_fwd

INF = torch.inf


def ragged_case(backend, **shape):
    """Rows 1 and 2 are empty, and row 3 is short."""
    case = cases.attention(backend.device, **{"T": 6, "H": 5, "K": 200} | shape)
    case.indices = cases.spoil(case.indices, len(case.kv), 0.2)
    case.indices[2] = -1
    case.lengths = cases.integers([200, 0, 200, 70, 150, 999], backend.device)
    return case


def assert_statistics(got, want):
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=1e-4)


def check_forward(case, indexer_topk, out, max_logits, lse, lse_indexer=None):
    truth = reference.attention(case)
    logits = truth["logits"]
    assert_attention({"out": out}, case, truth=truth)
    assert_statistics(max_logits, logits.amax(-1))
    assert_statistics(lse, logits.logsumexp(-1).nan_to_num(neginf=INF))
    assert (lse_indexer is None) == (indexer_topk == 0)
    if indexer_topk:
        prefix = logits[..., :indexer_topk].logsumexp(-1).nan_to_num(neginf=INF)
        assert_statistics(lse_indexer, prefix.where(case.lengths[:, None] >= indexer_topk, INF))


def forward(case, **options):
    return DSA.sparse_attention_forward_wrapper(
        case.q, case.kv, case.indices, attn_sink=case.sink, topk_length=case.lengths, **options
    )


def saved(case):
    out, _, lse, _ = forward(case)
    return case.q, case.kv, out, case.dout, lse, case.sink, case.indices


@pytest.mark.parametrize("indexer_topk", [0, 128, 100, 200])
def test_flash_mla(backend, indexer_topk):
    case = ragged_case(backend)
    inputs = (case.q, case.kv[:, None], case.indices[:, None], case.scale, 512, case.sink, case.lengths)
    results = flash_mla_sparse_fwd(*inputs, indexer_topk=indexer_topk)
    assert len(results) == (4 if indexer_topk else 3)
    check_forward(case, indexer_topk, *results)


@pytest.mark.parametrize("indexer_topk", [0, 64])
def test_cudnn_forward(backend, indexer_topk):
    case = ragged_case(backend, D=512)
    results = forward(case, indexer_topk=indexer_topk)
    assert list(results.keys()) == ["out", "max_logits", "lse", "lse_indexer"]
    check_forward(case, indexer_topk, *results)


def test_cudnn_backward(backend):
    case = ragged_case(backend)
    got = DSA.sparse_attention_backward_wrapper(
        *saved(case), topk_length=case.lengths, return_cli_target=True
    )
    target, truth = got.pop("cli_target"), reference.attention(case)
    assert_attention(got, case, truth=truth)
    weights = (truth["logits"] - truth["lse"].logaddexp(case.sink.double())[..., None]).exp()
    torch.testing.assert_close(target.double(), weights.mean(1), rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("layout", ["contiguous", "shifted", "transposed"])
def test_classes_fill_the_callers_buffers(backend, layout):
    case = ragged_case(backend)
    want = forward(case, indexer_topk=64)
    buffers = {
        name: cases.relaid(torch.full_like(result, torch.nan), layout) for name, result in want.items()
    }
    op = DSA.SparseAttentionForward(case.q, case.kv, case.indices, case.sink, case.lengths, indexer_topk=64)
    assert op.check_support()
    op.compile()
    op.execute(case.q, case.kv, case.indices, attn_sink=case.sink, topk_length=case.lengths, **buffers)
    assert_same_bits(buffers, dict(want))

    dirty = {"dq": case.q, "dkv": case.kv, "d_sink": case.sink}
    dirty = {name: cases.relaid(torch.full_like(like, torch.nan), layout) for name, like in dirty.items()}
    op = DSA.SparseAttentionBackward(*saved(case), sample_topk_length=case.lengths)
    assert op.check_support()
    workspace = case.q.new_empty(op.scratch_workspace_bytes(), dtype=torch.uint8)
    op(*saved(case), topk_length=case.lengths, workspace=workspace, **dirty)
    assert_attention(dirty, case)


def test_a_sample_may_be_a_description():
    q, kv, ids = (
        TensorDesc(dtype, shape, torch.empty(shape).stride(), (), torch.device("cuda"))
        for dtype, shape in ((torch.bfloat16, (3, 8, 576)), (torch.bfloat16, (9, 576)), (torch.int32, (3, 5)))
    )
    op = DSA.SparseAttentionForward(q, kv, ids)
    assert op.check_support()
    assert (op.num_heads, op.head_dim, op.head_dim_v, op.logical_topk) == (8, 576, 512, 5)
    with pytest.raises(ValueError, match="kv must be bfloat16"):
        DSA.SparseAttentionForward(q, replace(kv, dtype=torch.float16), ids).check_support()


def test_autograd_and_its_target(backend):
    case = ragged_case(backend)
    q, kv, sink = (tensor.detach().requires_grad_() for tensor in (case.q, case.kv, case.sink))
    out, max_logits, lse = DSA.sparse_attention(q, kv, case.indices, sink, topk_length=case.lengths)
    check_forward(case, 0, out.detach(), max_logits, lse)
    out.backward(case.dout)
    truth = reference.attention(case)
    assert_attention({"dq": q.grad, "dkv": kv.grad, "d_sink": sink.grad}, case, truth=truth)

    target, ids = DSA.sparse_attention_score_recompute(q, kv, lse, case.indices, topk_length=case.lengths)
    assert torch.equal(ids, case.indices.where(reference.live_slots(case), -1))
    torch.testing.assert_close(
        target.double(), truth["logits"].softmax(-1).nan_to_num().mean(1), rtol=1e-3, atol=1e-8
    )


def test_autograd_has_no_second_derivative(backend):
    case = ragged_case(backend)
    q = case.q.detach().requires_grad_()
    out = DSA.sparse_attention(q, case.kv, case.indices, case.sink, topk_length=case.lengths)["out"]
    (dq,) = torch.autograd.grad(out, q, case.dout, create_graph=True)
    assert_attention({"dq": dq.detach()}, case)
    with pytest.raises(RuntimeError, match=r"DSA\.sparse_attention has no second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize("rank", [0, 2])
def test_aligned_hca_backward(backend, rank):
    tokens, ranks = 256, 3
    case = cases.attention(backend.device, T=tokens, H=2, D=512, N=128 + tokens + ranks * 3)
    entry_rows = [384, 385, 388, 389, 391, 392]
    rows = []
    for i in range(tokens):
        position = rank * tokens + i
        row = [128 + i - back for back in range(min(128, position + 1))] + entry_rows[: (position + 1) // 128]
        rows.append(row + [-1] * (134 - len(row)))
    case.indices = cases.integers(rows, backend.device)
    inputs = saved(case)[:-1]
    assert_attention(dict(DSA.aligned_hca_backward_wrapper(*inputs, cp_rank=rank, cp_size=ranks)), case)
    dirty = [torch.full_like(like, torch.nan) for like in (case.q, case.kv, case.sink)]
    op = DSA.AlignedHCABackward(*inputs, *dirty, cp_rank=rank, cp_size=ranks)
    op.compile()
    op.execute(*inputs, *dirty, None)
    assert_attention(dict(zip(["dq", "dkv", "d_sink"], dirty, strict=True)), case)


@pytest.mark.parametrize("empty", ["T", "N", "K"])
def test_empty_inputs(backend, empty):
    case = cases.attention(backend.device, **{empty: 0})
    out, max_logits, lse, _ = forward(case)
    assert out.shape == case.dout.shape
    assert not out.any()
    assert (max_logits == -INF).all()
    assert (lse == INF).all()
    assert not any(gradient.any() for gradient in DSA.sparse_attention_backward_wrapper(*saved(case)))


@pytest.mark.card
def test_a_given_stream_runs_the_call(backend):
    case, side = ragged_case(backend), torch.cuda.Stream()
    want, late = forward(case), torch.zeros_like(case.q)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        late.copy_(case.q)
    got = forward(case.replace(q=late), stream=side.cuda_stream)
    side.synchronize()
    assert_same_bits(got, want, ["out", "lse"])


def test_refusals_name_the_argument():
    case = cases.attention("cpu")
    with pytest.raises(NotImplementedError, match="extra_kv"):
        forward(case, extra_kv=case.kv)
    with pytest.raises(ValueError, match="indexer_topk must be from 0 to K = 96, got 128"):
        forward(case, indexer_topk=128)
    with pytest.raises(ValueError, match=r"kv must have shape \[Skv, 1, D\], got \[100, 2, 576\]"):
        flash_mla_sparse_fwd(case.q, case.kv.view(100, 2, 576), case.indices[:, None], 1.0)
    with pytest.raises(ValueError, match=r"the buffer for dq must have dtype torch\.bfloat16"):
        DSA.sparse_attention_backward_wrapper(*saved(case), dq=case.q.float())
    with pytest.raises(ValueError, match="kv must be bfloat16, got float16"):
        DSA.SparseAttentionForward(case.q, case.kv.half(), case.indices).check_support()
