"""A wrong call names the argument, what was expected and what came."""

import re

import pytest
import torch

import cases
import foveal
from foveal import _C
from marks import card


def valid_call(function, device):
    attention, indexer = cases.attention(device).inputs(), cases.indexer(device).inputs()
    return {
        "sparse_attention": attention,
        "indexer_topk": indexer | {"topk": 8},
        "indexer_scores": indexer,
        "topk": {"scores": indexer["weights"], "k": 8},
        "key_ranges": {"tokens": 8, "device": device},
        "compact_indices": {"indices": attention["indices"]},
    }[function]


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def i32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


# For each function: changes to a valid call, and the message, in which * stands for anything.
MISTAKES = {
    "sparse_attention": [
        ({"q": bf16(2, 4, 8, 576)}, "q must have shape [T, H, D], got [2, 4, 8, 576]"),
        ({"q": bf16()}, "q must have shape [T, H, D], got []"),
        ({"q": bf16(4, 129, 576)}, "H of q must be from 1 to 128, got 129"),
        ({"q": bf16(4, 8, 100)}, "D of q must be a multiple of 16 from 16 to 576, got 100"),
        ({"q": bf16(4, 8, 0)}, "D of q must be a multiple of 16 from 16 to 576, got 0"),
        ({"q": bf16(4, 8, 576).double()}, "q must be *float16 or bfloat16, got torch.float64"),
        ({"kv": bf16(200, 576).half()}, "kv must be bfloat16, got float16"),
        ({"kv": bf16(200, 512)}, "kv must have shape [N, D] with D = 576 as in q, got [200, 512]"),
        ({"kv": bf16(200, 1, 576)}, "kv must have shape [N, D], got [200, 1, 576]"),
        ({"indices": i32(5, 96)}, "indices must have shape [T, K] with T = 4 as in q, got [5, 96]"),
        ({"indices": i32(4, 96).bool()}, "indices must be int32 or int64, got torch.bool"),
        ({"lengths": i32()}, "lengths must have shape [T], got []"),
        ({"lengths": i32(4).float()}, "lengths must be int32 or int64, got float32"),
        ({"sink": bf16(7)}, "sink must have shape [H] with H = 8 as in q, got [7]"),
        ({"d_v": 100}, "d_v of out must be a multiple of 16 from 16 to 576, got 100"),
        ({"d_v": -16}, "d_v must be from 16 to 576, got -16"),
        ({"scale": float("inf")}, "scale must be finite, got inf"),
        ({"scratch_limit": -1}, "scratch_limit must be a number of bytes, got -1"),
    ],
    "indexer_topk": [
        ({"q": bf16(8, 65, 128)}, "Hi of q must be from 1 to 64, got 65"),
        ({"q": bf16(8, 16, 64)}, "Di of q must be 128, got 64"),
        ({"k": bf16(300, 128).to(cases.FP8)}, "k must be bfloat16, got float8_e4m3fn"),
        ({"k": bf16(300, 128).to(torch.float8_e5m2)}, "k must be bfloat16, got float8_e5m2"),
        ({"weights": bf16(8)}, "weights must have shape [T, Hi], got [8]"),
        ({"k_scale": bf16(299)}, "k_scale must have shape [N] with N = 300 as in k, got [299]"),
        ({"ends": i32(8).short()}, "ends must be int32 or int64, got torch.int16"),
        ({"topk": 4097}, "topk must be from 0 to 4096, got 4097"),
    ],
    "indexer_scores": [({"k": bf16(300, 1, 128)}, "k must have shape [N, Di], got [300, 1, 128]")],
    "topk": [
        ({"scores": bf16(8)}, "scores must have shape [T, N], got [8]"),
        ({"scores": i32(8, 8)}, "scores must be float32, float16 or bfloat16, got int32"),
        ({"k": -1}, "k must be from 0 to 4096, got -1"),
    ],
    "key_ranges": [
        ({"seqlen_q": 3}, "seqlen_q must divide T = 8, got 3"),
        ({"cu_seqlens_q": i32(3), "seqlen_q": 4}, "or seqlen_q and seqlen_k, got some of each"),
        ({"ratio": 0}, "ratio must be from 1 to *, got 0"),
        ({"cu_seqlens_q": i32(3), "ratio": 4}, "must be given together, got only cu_seqlens_q"),
        ({"q_causal_offsets": i32(1)}, "q_causal_offsets needs seqlen_k or cu_seqlens_k, got neither"),
    ],
    "compact_indices": [({"starts": i32(3)}, "starts must have shape [T] with T = 4 as in indices, got [3]")],
}
every_mistake = pytest.mark.parametrize(
    ("function", "changes", "message"),
    [pytest.param(f, *m, id=f"{f}-{n}") for f, mistakes in MISTAKES.items() for n, m in enumerate(mistakes)],
)


def pattern(message):
    return re.escape(message).replace(r"\*", ".*")


def mistaken_call(function, changes, device):
    moved = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in changes.items()}
    return valid_call(function, device) | moved


@every_mistake
def test_eager(device, function, changes, message):
    with pytest.raises(ValueError, match=pattern(message)):
        getattr(foveal, function)(**mistaken_call(function, changes, device))


@every_mistake
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(function, changes, message, dynamic):
    """The compiler wraps what is raised while it traces."""
    torch.compiler.reset()
    compiled = torch.compile(getattr(foveal, function), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with pytest.raises((ValueError, RuntimeError), match=pattern(message)):
        compiled(**mistaken_call(function, changes, "cpu"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a Tensor, got NoneType"),
        ({"indices": [[0]]}, TypeError, "indices must be a Tensor, got list"),
        ({"lengths": [1]}, TypeError, "lengths must be a Tensor, got list"),
        ({"scale": torch.nn.Parameter(torch.ones(()))}, TypeError, "scale must be a number, got a Tensor"),
        ({"scale": "1"}, RuntimeError, "type 'Optional[float]' for argument 'scale' but * type 'str'"),
        ({"kv": bf16(9, 576).to("meta")}, ValueError, "kv must be on the CPU or a CUDA GPU, got meta"),
        ({"kv": bf16(9, 576).to_sparse()}, ValueError, "kv must be a dense tensor *, got torch.sparse_coo"),
    ],
)
def test_not_a_plain_tensor(changes, error, message):
    with pytest.raises(error, match=pattern(message)):
        foveal.sparse_attention(**valid_call("sparse_attention", "cpu") | changes)


def test_a_tensor_for_a_scale_is_refused_under_compile_too():
    torch.compiler.reset()
    compiled = torch.compile(foveal.sparse_attention, backend="aot_eager")
    with pytest.raises(TypeError, match="scale must be a number, got a Tensor"):
        compiled(**valid_call("sparse_attention", "cpu") | {"scale": torch.ones((), requires_grad=True)})


@card
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(backend="aot_eager")], ids=["eager", "compiled"])
def test_mistakes_that_need_a_gpu(device, wrap):
    call = valid_call("sparse_attention", device)
    for changes, message in [
        ({"indices": i32(4, 96)}, "indices must be on cuda:0 like q, got cpu"),
        ({"q": call["q"].float()}, "q must be float16 or bfloat16, got float32"),
    ]:
        torch.compiler.reset()
        with pytest.raises((ValueError, RuntimeError), match=pattern(message)):
            wrap(foveal.sparse_attention)(**call | changes)


def test_forcing_a_back_end_that_cannot_run(device, monkeypatch):
    """So a GPU tensor never falls back to the CPU."""
    other = "sm80" if device == "cpu" else "cpu"
    monkeypatch.setenv("FOVEAL_BACKEND", other)
    with pytest.raises(NotImplementedError, match=f"FOVEAL_BACKEND is {other}, which does not run on"):
        foveal.topk(**valid_call("topk", device))
    monkeypatch.setenv("FOVEAL_BACKEND", "fast")
    with pytest.raises(ValueError, match='FOVEAL_BACKEND must be cpu, sm80 or sm90, got "fast"'):
        foveal.topk(**valid_call("topk", device))


def test_a_refused_call_writes_nothing(device):
    indices, lengths = i32(2, 4).to(device) + 7, i32(3).to(device) + 7
    with pytest.raises(ValueError, match=pattern("out.lengths must have shape [T] with T = 2")):
        _C.run("topk", None, torch.randn(2, 9, device=device), None, indices, lengths, None)
    assert (indices == 7).all()
    assert (lengths == 7).all()


def test_an_integer_is_not_cut_to_32_bits():
    with pytest.raises(ValueError, match="signs must fit in 32 bits, got 4294967297"):
        foveal.hadamard(torch.randn(2, 16), signs=2**32 + 1)
