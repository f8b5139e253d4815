"""Context parallelism on 2 and 4 processes gives what one process does."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import foveal
import ranks
from compare import BOUNDS, FLOAT32_BOUND, assert_same_run
from foveal import _attached_loss, parallel
from marks import card
from ranks import draw

HEADS, INDEX_HEADS, TOPK, WINDOW = 4, 8, 6, 20
DIMS = {"cpu": 32, "cuda": 512}
# Documents that are empty, shorter than a block, and longer than a rank's share; then ranks with no tokens.
PACKS = {"ragged": [37, 0, 3, 150, 1, 66], "tiny": [1, 2]}
MODES = ["zigzag", "contiguous"]


def bounds_of(pack):
    return torch.tensor([0, *accumulate(PACKS[pack])], dtype=torch.int32, device=ranks.DEVICE)


def leaves(tensors):
    return {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}


def assert_matches_one_process(split, rows, shared, whole_layer, split_layer):
    """`rows` have a row for each token, and every rank has all of `shared`."""
    dout = draw(*rows["q"].shape)
    whole = leaves(rows | shared)
    part = leaves({name: split.shard(tensor) for name, tensor in rows.items()} | shared)
    want, got = whole_layer(**whole), split_layer(**part)
    for result, gradient in ((want, dout), (got, split.shard(dout))):
        ((result.out * gradient).sum() + (0 if result.loss is None else 3 * result.loss)).backward()
    totals = {name: ranks.summed(part[name].grad) for name in shared if part[name].grad is not None}
    totals["loss"] = None if got.loss is None else ranks.summed(got.loss)

    assert torch.equal(got.out, split.shard(want.out))
    assert got.indices is want.indices is None or torch.equal(got.indices, split.shard(want.indices))
    expected = {name: whole[name].grad for name in shared if whole[name].grad is not None}
    expected |= {name: split.shard(whole[name].grad) for name in rows if whole[name].grad is not None}
    totals |= {name: part[name].grad for name in rows if part[name].grad is not None}
    bound = FLOAT32_BOUND if ranks.DEVICE == "cpu" else BOUNDS["dkv"]
    assert_same_run(totals, expected | {"loss": want.loss}, bound)


def query_rows(tokens):
    return {
        "q": draw(tokens, HEADS, DIMS[ranks.DEVICE]),
        "kv": draw(tokens, DIMS[ranks.DEVICE]),
        "index_q": draw(tokens, INDEX_HEADS, 128),
        "weights": draw(tokens, INDEX_HEADS),
    }


def check_dsa(pack, mode, loss):
    bounds = bounds_of(pack)
    tokens = int(bounds[-1])
    padding = torch.arange(tokens, device=bounds.device) % 11 == 10
    split = parallel.Split(bounds, mode, padding=padding)

    def layer(attend, q, kv, index_q, index_k, weights):
        first = attend(q, kv, foveal.Indexer(index_q, index_k, weights, TOPK, 1 / 32, loss=loss))
        return first._replace(out=attend(first.out, kv, indices=first.indices).out)

    rows = query_rows(tokens) | {"index_k": draw(tokens, 128)}
    whole = partial(foveal.dsa_attention, cu_seqlens_q=bounds, padding=padding)
    part = partial(parallel.dsa_attention, split)
    assert_matches_one_process(split, rows, {}, partial(layer, whole), partial(layer, part))


def check_v4(pack, mode, ratio, loss):
    bounds = bounds_of(pack)
    tokens, overlap, dim = int(bounds[-1]), ratio == 4, DIMS[ranks.DEVICE]
    split = parallel.Split(bounds, mode)

    def layer(compress, positions, attend, q, kv, index_q, weights, values, gates, bias, sink):
        entries = indexer = None
        if ratio:
            pooled = compress(values, gates, bias, overlap=overlap) * (1 + positions(ratio)[:, None] / 256)
            entries = pooled[:, :dim]
        if overlap:
            indexer = foveal.Indexer(index_q, pooled[:, dim:], weights, TOPK, 1 / 32, loss=loss)
        return attend(q, kv, entries, indexer, ratio=ratio, window=WINDOW, sink=sink)

    width = 2 * (dim + 128) if overlap else dim
    rows = query_rows(tokens) | {"values": draw(tokens, width), "gates": draw(tokens, width)}
    shared = {"bias": draw(ratio or 1, width).float(), "sink": draw(HEADS).float()}
    whole = (
        partial(foveal.compress, cu_seqlens=bounds),
        lambda ratio: foveal.entry_layout(tokens, bounds, ratio).positions,
        partial(foveal.compressed_attention, cu_seqlens_q=bounds),
    )
    part = (
        partial(parallel.compress, split),
        split.entry_positions,
        partial(parallel.compressed_attention, split),
    )
    assert_matches_one_process(split, rows, shared, partial(layer, *whole), partial(layer, *part))


def check_zigzag_is_megatrons():
    rank, count = dist.get_rank(), dist.get_world_size()
    documents = torch.arange(10 * count).split([4 * count, 6 * count])
    want = [document.chunk(2 * count)[i] for document in documents for i in (rank, -1 - rank)]
    assert parallel.Split([0, 4 * count, 10 * count]).ids.equal(torch.cat(want))


def check_shares_are_even():
    for mode in MODES:
        assert len(parallel.Split(range(102), mode).ids) - 101 // dist.get_world_size() in (0, 1)


def check_sums_are_float32():
    """Rank 0 adds 257 ones to the first key's gradient and rank 1 takes 256 away. bfloat16 has no 257."""
    split = parallel.Split([0, 257 * dist.get_world_size()], "contiguous", device=ranks.DEVICE)
    kv = torch.zeros(257, 16, dtype=torch.bfloat16, device=ranks.DEVICE, requires_grad=True)
    q, first_key = kv.new_zeros(257, 1, 16), kv.new_zeros(257, 1, dtype=torch.int32)
    dout = torch.full_like(q, {0: 1, 1: -1}.get(dist.get_rank(), 0))
    dout[0] *= dist.get_rank() == 0
    parallel.dsa_attention(split, q, kv, indices=first_key).out.backward(dout)
    assert kv.grad[0].eq(dist.get_rank() == 0).all()


def check_work_overlaps_both_trips():
    split, events = parallel.Split([0, 16]), []
    kv, other = (torch.ones(len(split.ids), 16, requires_grad=True) for _ in range(2))
    kv.register_hook(lambda _: events.append("kv's gradient came"))
    pending = split.gather(kv)
    q = other[:, None] * 2
    q.register_hook(lambda _: events.append("q's work"))
    pending.wait().grad_fn.register_hook(lambda *_: events.append("kv's gradient left"))
    parallel.dsa_attention(split, q, pending, indices=split.ids[:, None]).out.sum().backward()
    assert events == ["kv's gradient left", "q's work", "kv's gradient came"]


@contextmanager
def small_layer_with_watched_gradients():
    """A split, the layer's five inputs, and a mock of the call that sends a gradient back."""
    split = parallel.Split([0, 16])
    shapes = [(1, 16), (16,), (1, 128), (128,), (1,)]
    inputs = [torch.randn(len(split.ids), *shape, requires_grad=True) for shape in shapes]
    route = split.tokens.gather
    with mock.patch.object(route, "send_back", wraps=route.send_back) as send_back:
        yield split, inputs, send_back


def check_the_indexers_gradient_leaves_before_the_attentions_backward():
    events = []
    with small_layer_with_watched_gradients() as (split, (q, kv, *tensors), send_back):
        out, loss, _ = parallel.dsa_attention(split, q, kv, foveal.Indexer(*tensors, TOPK))
        q.register_hook(lambda _: events.extend(call.args[0].shape for call in send_back.call_args_list))
        (out.sum() + loss).backward()
    assert events == [(16, 128)]


def check_a_coefficient_over_the_pack(loss):
    bounds = bounds_of("ragged")
    tokens, split = int(bounds[-1]), parallel.Split(bounds)

    def layer(attend, q, kv, index_q, index_k, weights, coefficient):
        return attend(
            q, kv, foveal.Indexer(index_q, index_k, weights, TOPK, 1 / 32, loss=loss, coefficient=coefficient)
        )

    rows = query_rows(tokens) | {"index_k": draw(tokens, 128)}
    whole, part = partial(foveal.dsa_attention, cu_seqlens_q=bounds), partial(parallel.dsa_attention, split)
    shared = {"coefficient": torch.full((), 3.0, device=ranks.DEVICE)}
    assert_matches_one_process(split, rows, shared, partial(layer, whole), partial(layer, part))


def check_a_coefficient_with_shared_heads(compiled):
    rows = query_rows(40) | {"q": draw(40, 8, DIMS[ranks.DEVICE]), "index_k": draw(40, 128)}
    rows["coefficient"] = torch.full((), 3.0, device=ranks.DEVICE)

    def layer(group, q, kv, index_q, index_k, weights, coefficient):
        indexer = foveal.Indexer(
            index_q, index_k, weights, TOPK, 1 / 32, group=group, coefficient=coefficient
        )
        return foveal.dsa_attention(q, kv, indexer).out

    whole, part = (
        leaves(rows),
        leaves(rows | {"q": rows["q"].chunk(dist.get_world_size(), 1)[dist.get_rank()]}),
    )
    layer(None, **whole).sum().backward()
    own = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    own(dist.group.WORLD, **part).sum().backward()
    got, want = ({name: t[name].grad for name in rows.keys() - {"q", "kv"}} for t in (part, whole))
    assert_same_run(got, want, FLOAT32_BOUND if ranks.DEVICE == "cpu" else BOUNDS["dkv"])


def check_kvs_gradient_leaves_before_the_loss_is_made():
    events = []
    with small_layer_with_watched_gradients() as (split, (q, kv, *tensors), send_back):
        out = parallel.dsa_attention(split, q, kv, foveal.Indexer(*tensors, TOPK, coefficient=1)).out
        with mock.patch.object(
            _attached_loss, "loss_and_gradients", wraps=_attached_loss.loss_and_gradients
        ) as loss:
            send_back.side_effect = lambda gradient: (
                events.append((gradient.shape[1], loss.called)) or mock.DEFAULT
            )
            out.sum().backward()
    assert events == [(16, False), (128, True)]


def check_errors():
    split = parallel.Split([0, 16])
    q, kv = torch.ones(len(split.ids), 1, 16), torch.ones(len(split.ids), 16)
    gathered = split.gather(kv)
    gathered.wait()
    for message, call in {
        "start at 0 and never fall": lambda: parallel.Split([0, 9, 4]),
        "integers": lambda: parallel.Split([0.0, 4.0]),
        "mode must be": lambda: parallel.Split([0, 4], "ring"),
        r"padding must be bool \[4\]": lambda: parallel.Split([0, 4], padding=torch.zeros(4)),
        "must have 16 rows": lambda: split.shard(kv),
        "q must have this rank's": lambda: parallel.dsa_attention(split, torch.ones(16, 1, 16), kv),
        "another split, ratio or window": lambda: parallel.compressed_attention(split, q, gathered),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


V4_LAYERS = [(4, "sparse"), (4, "dense"), (16, None), (None, None)]
LAYER_CHECKS = ranks.named(
    *product([check_dsa], PACKS, MODES, ["sparse", "dense", None]),
    *((check_v4, pack, mode, *layer) for pack, mode, layer in product(PACKS, MODES, V4_LAYERS)),
    *product([check_a_coefficient_over_the_pack], ["sparse", "dense"]),
    *product([check_a_coefficient_with_shared_heads], [False, True]),
)
CHECKS = LAYER_CHECKS | ranks.named(
    [check_zigzag_is_megatrons],
    [check_shares_are_even],
    [check_sums_are_float32],
    [check_work_overlaps_both_trips],
    [check_the_indexers_gradient_leaves_before_the_attentions_backward],
    [check_kvs_gradient_leaves_before_the_loss_is_made],
    [check_errors],
)


@cache
def failures(count, device="cpu"):
    return ranks.run(count, CHECKS if count > 1 else LAYER_CHECKS, device)


@pytest.mark.xdist_group("parallel")
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("count", [2, 4])
def test_ranks(count, name):
    assert name not in failures(count), failures(count)[name]


@card
@pytest.mark.xdist_group("parallel")
@pytest.mark.parametrize(("count", "name"), [*product([1], LAYER_CHECKS), *product([4], CHECKS)])
def test_ranks_on_gpus(device, count, name):
    assert name not in failures(count, device), failures(count, device)[name]


def test_torchrun_starts_the_example(device, tmp_path):
    count = 2 if device == "cpu" else torch.cuda.device_count()
    example = Path(__file__).parent.parent / "examples" / "context_parallel.py"
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *loopback,
        f"--nproc-per-node={count}",
        f"--log-dir={tmp_path}",
    ]
    done = subprocess.run(
        [*launch, example, f"--device={device}", "--tokens=256", "--steps=8"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[3]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 8
    assert losses[-1] < losses[0]
