"""The backward where float16's range is short, and where one query holds a NaN or an infinity."""

import pytest
import torch

import cases
from cases import integers
from compare import assert_attention, assert_same_bits
from marks import small

pytestmark = small


def half_case(lib, *, size, **shape):
    case = cases.attention(lib.home, dtype=torch.float16, **shape)
    return case.replace(dout=(case.dout.float() * size).half())


def check_gradients(lib, case):
    got = lib.attention(case)
    assert_attention({name: got[name] for name in ("dq", "dkv")}, case)
    return got


def test_junk_in_empty_rows_and_dead_keys_costs_float16_no_digits(lib):
    case = half_case(lib, size=1e-3, T=3, N=600, K=512, sink=False)
    case.lengths = integers([512, 512, 0], lib.home)
    case.indices[:2] %= 599
    case.indices[2] = 599
    clean = check_gradients(lib, case)
    case.dout[2] = 60000
    case.kv[599] = 60000
    assert_same_bits(check_gradients(lib, case), clean, ["dq"])


@pytest.mark.parametrize("sink", [14, 18])
def test_a_strong_sink_does_not_underflow_float16(lib, sink):
    case = half_case(lib, size=1024, T=2, N=600, K=512)
    case.sink[:] = sink
    check_gradients(lib, case)


def test_large_values_do_not_overflow_float16(lib):
    case = half_case(lib, size=1e-4, K=4, sink=False)
    check_gradients(lib, case.replace(kv=case.kv * 2000, q=case.q * 8e-5, scale=1.0))


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize(("name", "value"), [("q", torch.nan), ("dout", torch.inf), ("kv", torch.inf)])
def test_a_bad_value_reaches_only_its_own_query(lib, name, value, row):
    case = cases.attention(lib.home, T=2, N=140, K=70, sink=False)
    case.indices[:] = torch.arange(140).view(2, 70)
    other = slice(1 - row, 2 - row)
    alone = case.rows(other).map(torch.clone)
    if name == "kv":
        case.kv[70 * row, 0] = value
    else:
        getattr(case, name)[row, 0, 0] = value

    got = lib.attention(case)
    own_keys = case.indices[row].long()
    assert not got["dkv"][own_keys].isfinite().all()
    assert_attention({"dq": got["dq"][other], "dkv": got["dkv"].index_fill(0, own_keys, 0)}, alone)
