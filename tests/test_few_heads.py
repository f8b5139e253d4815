"""The backward of many queries with 32 heads or fewer. On Hopper, neighbours share a block and their adds."""

import pytest
import torch

import cases
import reference
from cases import integers
from compare import assert_attention, assert_same_bits
from marks import params, sanitize, small


def enough(lib, heads):
    """Tokens for over four blocks on each multiprocessor, the last of them not full."""
    return 4 * lib.backend.processors * (4 if heads <= 16 else 2) + 1


def gradients(lib, case, **options):
    return lib.backward(case, lib.forward(case), **options)


@params(
    "H,D,pools,dtype",
    [(16, 576, "ids and window", torch.bfloat16), (20, 512, "range and window", torch.float16)],
    [
        (1, 512, "window", torch.bfloat16),
        (8, 576, "range", torch.float16),
        (8, 272, "ids and window", torch.bfloat16),
        (17, 576, "ids and window", torch.float16),
        (32, 576, "ids and window", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
@sanitize
def test_both_pools(lib, H, D, pools, dtype, deterministic):
    case = cases.pooled_attention(lib.home, pools, T=enough(lib, H), H=H, D=D, dtype=dtype)
    got = gradients(lib, case, deterministic=deterministic)
    assert_attention(got, case)
    again = gradients(lib, case, deterministic=deterministic)
    assert_same_bits(again, got, None if deterministic else ["dq", "d_sink"])


@params("H,K", [(3, 70)], [(2, 512), (2, 513), (32, 300)])
@pytest.mark.parametrize("ascending", [False, True])
def test_repeated_and_dead_ids(lib, H, K, ascending):
    """512 slots just fit in the rows of dq that two heads have."""
    case = cases.attention(lib.home, T=enough(lib, H), H=H, D=512, N=K, K=K, sink=False)
    case.indices[1::3, ::5] = K
    case.indices[4:9] = -1
    if ascending:
        case.indices = case.indices.sort().values
    assert_attention(gradients(lib, case), case)


@params("H", [16], [32])
def test_neighbours_from_unlike_documents(lib, H):
    """Odd and even queries have keys of their own, with other means, and gradients of other sizes."""
    case = cases.attention(lib.home, T=enough(lib, H), H=H, N=200, K=128, sink=False)
    case.indices %= 100
    case.indices[1::2] += 100
    means = 2 * torch.randn(2, 1, 576, device=lib.home).sign()
    case.kv = (case.kv.view(2, 100, -1) + means).view(200, -1).bfloat16()
    case.kv[100:] *= 1024
    case.q[1::2] /= 1024
    case.dout[::2] /= 2**20
    got, truth = gradients(lib, case), reference.attention(case)
    for parity in range(2):
        rows = {"dq": slice(parity, None, 2), "dkv": slice(100 * parity, 100 * parity + 100)}
        own = {name: reference.Truth(*(t[at] for t in truth[name])) for name, at in rows.items()}
        assert_attention({name: got[name][at] for name, at in rows.items()}, case, truth=own)


@small
def test_a_sharp_query_among_flat_ones_with_larger_gradients(lib):
    case = cases.attention(lib.home, T=enough(lib, 4), H=4, N=80, K=40, sink=False)
    case.indices %= 40
    case.indices[1::4] += 40
    case.q[1::4] *= 40
    case.dout[1::4] /= 1024
    got, truth = gradients(lib, case), reference.attention(case)
    own = {"dkv": reference.Truth(*(t[40:] for t in truth["dkv"]))}
    assert_attention({"dkv": got["dkv"][40:]}, case, truth=own)


@params(
    "name,value,dtype",
    [
        ("q", torch.nan, torch.bfloat16),
        ("dout", torch.inf, torch.float16),
        ("kv", -torch.inf, torch.bfloat16),
    ],
    [("kv", torch.nan, torch.float16), ("dout", torch.nan, torch.bfloat16)],
)
def test_a_bad_value_reaches_no_neighbour(lib, name, value, dtype):
    case = cases.attention(lib.home, T=enough(lib, 4), H=4, N=41, K=8, sink=False, dtype=dtype)
    case.indices %= 40
    case.indices[5] = 40
    others = case.replace(lengths=integers([8 * (t != 5) for t in range(len(case.q))], lib.home))
    truth = reference.attention(others)
    getattr(case, name)[(40, -1) if name == "kv" else (5, -1, -1)] = value
    got = gradients(lib, case)
    got["dq"][5], got["dkv"][40] = 0, 0
    assert_attention(got, others, truth=truth)
