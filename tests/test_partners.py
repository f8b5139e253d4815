"""The backward of neighbours with keys in common. On Hopper, two thread blocks share those adds."""

import pytest
import torch

import cases
import reference
from cases import integers
from compare import assert_attention, assert_same_bits
from marks import params, sanitize, small


def enough(lib):
    """An odd number of tokens, for a few blocks on each multiprocessor."""
    on_card = lib.backend.device == "cuda"
    return 3 * (torch.cuda.get_device_properties().multi_processor_count if on_card else 2) + 1


def neighbours(lib, common, *, N=600, K=200, **sizes):
    """Distinct ascending ids, of which `common` are every query's."""
    case = cases.attention(lib.home, T=enough(lib), N=N, K=K, **sizes)
    priority = torch.rand(len(case.q), N)
    priority[:, torch.randperm(N)[:common]] = 1
    return case.replace(indices=priority.topk(K).indices.sort().values.int().to(lib.home))


def gradients(lib, case):
    return lib.backward(case, lib.forward(case))


@params(
    "H,D,common,dtype",
    [(40, 576, 190, torch.bfloat16), (64, 512, 200, torch.float16), (65, 576, 0, torch.float16)],
    [(64, 576, 70, torch.float16), (33, 512, 195, torch.bfloat16), (128, 512, 0, torch.bfloat16)],
)
@sanitize
def test_common_keys(lib, H, D, common, dtype):
    case = neighbours(lib, common, H=H, D=D, dtype=dtype)
    got = gradients(lib, case)
    assert_attention(got, case)
    assert_same_bits(gradients(lib, case), got, ["dq", "d_sink"])


@params("H,D,d_v", [(33, 208, 176), (66, 144, 144)], [(64, 320, 256), (128, 544, 512)])
@sanitize
def test_other_dimensions_with_a_common_mean(lib, H, D, d_v):
    case = neighbours(lib, 195, H=H, D=D, d_v=d_v)
    case = case.replace(kv=case.kv + 2 * torch.randn(D, device=lib.home).sign().bfloat16())
    assert_attention(gradients(lib, case), case)


@params("common", [0, 100], [])
def test_common_keys_out_of_order(lib, common):
    """Such rows are sorted, and then share whatever tiles they can."""
    case = neighbours(lib, common, H=33, D=512)
    case = case.replace(indices=case.indices.flip(1))
    assert_attention(gradients(lib, case), case)


@params("pools", ["ids and window", "range and window"], ["window", "range"])
def test_sliding_windows_and_growing_ranges(lib, pools):
    T = enough(lib)
    case = cases.pooled_attention(lib.home, pools, T=T, H=33, D=512, N=130, Nw=T + 100, window=128)
    position = torch.arange(T, dtype=torch.int32, device=lib.home)
    if "ids" in pools:
        case = case.replace(indices=case.indices[:1].sort().values.expand(T, -1), lengths=None)
    if "range" in pools:
        case = case.replace(starts=None, ends=62 + position // 3)
    if "window" in pools:
        case = case.replace(window_starts=None, window_ends=position + 100)
    assert_attention(gradients(lib, case), case)


@small
@pytest.mark.parametrize("ascending", [False, True])
def test_repeated_and_dead_ids_in_rows_of_unlike_lengths(lib, ascending):
    case = cases.attention(lib.home, T=enough(lib) + 6, H=33, D=512, N=150, K=260)
    case.indices[:, :230] = case.indices[0, :230].clone()
    case.indices[1::3, ::19] = 150
    case.lengths = integers([(250, 240, 240, 250, 0, 260, 70)[t % 7] for t in range(len(case.q))], lib.home)
    if ascending:
        case.indices = case.indices.sort().values
    assert_attention(gradients(lib, case), case)


@params("H", [33, 80], [])
def test_one_partner_is_swept_again(lib, H):
    """Its attention is so sharp that delta's error matters."""
    case = neighbours(lib, 130, H=H, D=512, K=150, sink=False)
    case.q[::3, :64] *= 40
    case.q[1::4, 64:] *= 40
    assert_attention(gradients(lib, case), case)


@small
def test_a_bad_value_reaches_only_its_own_keys(lib):
    case = neighbours(lib, 122, H=33, D=512, N=300, K=128, sink=False)
    others = case.replace(lengths=integers([128 * (t != 2) for t in range(len(case.q))], lib.home))
    truth = reference.attention(others)
    case.dout[2, 0] = torch.nan
    got = gradients(lib, case)
    own = case.indices[2].long()
    got["dq"][2], got["dkv"][own] = 0, truth["dkv"][0][own].to(got["dkv"].dtype)
    assert_attention(got, others, truth=truth)
