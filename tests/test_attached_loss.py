"""A layer whose indexer has a coefficient: the loss comes with the backward of out."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foveal
import layers
from compare import relative_error
from layers import assert_matches, call, draw, truth
from marks import card

INDEXER = ("index_q", "index_k", "weights")
indexed = pytest.mark.parametrize("kind", ["dsa", "csa"])
either_loss = pytest.mark.parametrize("loss", ["sparse", "dense"])


def three(device):
    return torch.full((), 3.0, device=device, requires_grad=True)


def results(layer, coefficient, out, loss, indices):
    """`layers.results`, with the coefficient's gradient for the loss."""
    assert loss is None
    leaves = {name: tensor for name, tensor in layer.tensors().items() if tensor.requires_grad}
    leaves["loss"] = coefficient
    gradients = torch.autograd.grad(out, [*leaves.values()], layer.dout.to(out.dtype))
    return {"out": out.detach(), "indices": indices, **dict(zip(leaves, gradients, strict=True))}


def train(layer, function=call, *, coefficient=None, **options):
    layer = layers.with_leaves(layer)
    coefficient = three(layer.q.device) if coefficient is None else coefficient
    return results(layer, coefficient, *function(layer, coefficient=coefficient, **options))


def assert_true(got, layer, **options):
    assert_matches(got, truth(layer, got["indices"], **options))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator.namespace == "foveal" and ("attention" in operator.name() or "loss" in operator.name()):
            self.names.append(operator.name().removeprefix("foveal::"))
        return operator(*arguments, **(keywords or {}))


@indexed
@either_loss
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_it_matches_float64(backend, kind, loss, reduction):
    layer = draw(kind, backend.device, (37, 3, 0, 22), tail=5)
    assert_true(train(layer, loss=loss, reduction=reduction), layer, loss=loss, reduction=reduction)


@indexed
def test_it_gives_the_gradients_of_a_returned_loss(device, kind):
    layer = draw(kind, device, (90, 40), dtype=torch.float32 if device == "cpu" else torch.float16)
    got, want = train(layer, topk=20, reduction=7), layers.train(layer, topk=20, reduction=7)
    assert got.keys() == want.keys()
    assert torch.equal(got["out"], want["out"])
    assert want["loss"].item() == pytest.approx(call(layer, topk=20, reduction="sum").loss.item() / 7)
    for name in got.keys() - {"indices"}:
        assert relative_error(got[name], want[name]) <= (1e-6 if device == "cpu" else 2e-3), name


@either_loss
def test_microbatches_add_up_their_values(device, loss):
    layer = layers.with_leaves(draw("dsa", device))
    coefficients = torch.tensor([9, 1.5, 9], device=device, requires_grad=True)
    for out in [call(layer, loss=loss, coefficient=coefficients[1:2]).out for _ in range(2)]:
        out.backward(torch.zeros_like(out))
    want = layers.train(layer, loss=loss)
    assert coefficients.grad.tolist() == pytest.approx([0, 2 * want["loss"].item(), 0], rel=1e-3)
    assert all(relative_error(getattr(layer, name).grad, want[name]) < 8e-3 for name in INDEXER)


@either_loss
@pytest.mark.parametrize(("coefficient", "rows"), [(3, 1), (np.float32(6), np.int64(2))])
def test_a_coefficient_may_be_a_number(device, loss, coefficient, rows):
    layer = draw("csa", device)
    got = layers.train(layer, loss=loss, coefficient=coefficient, reduction=rows)
    want = truth(layer, got["indices"], loss=loss, reduction="sum")
    del want["loss"]
    assert_matches(got, want)


@either_loss
def test_a_coefficient_of_zero_gives_only_the_value(device, loss):
    layer = draw("dsa", device)
    got = train(layer, loss=loss, coefficient=torch.zeros((), device=device, requires_grad=True))
    assert not any(got[name].any() for name in INDEXER)
    assert got["loss"].item() == pytest.approx(call(layer, loss=loss).loss.item(), rel=1e-3)


@either_loss
def test_without_a_backward_no_loss_is_computed(device, loss):
    layer = layers.with_leaves(draw("dsa", device))
    with Operators() as seen:
        with torch.no_grad():
            assert call(layer, loss=loss, coefficient=three(device)).loss is None
        assert call(layer.map(torch.Tensor.detach), loss=loss, coefficient=1.0).loss is None
    assert seen.names == ["sparse_attention_forward"] * 2


@indexed
@either_loss
@pytest.mark.parametrize("trained", [INDEXER, ("index_k",), ("q", "kv")])
def test_frozen_tensors(device, kind, loss, trained):
    layer, coefficient = draw(kind, device), three(device)
    own = layer.replace(**{name: getattr(layer, name).detach().requires_grad_() for name in trained})
    with Operators() as seen:
        got = results(own, coefficient, *call(own, loss=loss, coefficient=coefficient))
    want = truth(layer, got["indices"], loss=loss)
    assert_matches(got, {name: want[name] for name in ("out", "loss", *trained)})
    assert any("attention_backward" in name for name in seen.names) == ("q" in trained)


@indexed
def test_autocast(device, kind):
    layer = draw(kind, device)

    def lowered(layer, **options):
        with torch.autocast(device, torch.bfloat16):
            return call(layer, **options)

    got = train(layer.map(torch.Tensor.float), lowered)
    assert got["index_q"].dtype == torch.float32
    assert_true(got, layer)


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": foveal.keep_selection},
    ],
)
def test_a_checkpoint_makes_the_mass_once(device, options):
    layer, coefficient = layers.with_leaves(draw("csa", device)), three(device)

    def attend(q):
        return call(layer.replace(q=q), coefficient=coefficient)[::2]

    with Operators() as seen:
        out, indices = checkpoint(attend, layer.q, **options)
        out.backward(layer.dout)
    assert seen.names == [
        *["sparse_attention_forward"] * 2,
        "sparse_attention_backward_with_mass",
        "indexer_loss_and_gradients",
    ]
    got = {name: getattr(layer, name).grad for name in layers.TRAINED}
    assert_true(got | {"out": out.detach(), "loss": coefficient.grad, "indices": indices}, layer)


@pytest.mark.parametrize(("kind", "loss"), [("dsa", "sparse"), ("csa", "sparse"), ("csa", "dense")])
def test_it_compiles_whole_for_any_length(device, kind, loss):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((37, 3, 22), "default"), ((29, 50, 2, 16), "fail_on_recompile")):
        layer = draw(kind, device, lengths, tail=2, H=3)
        with torch.compiler.set_stance(stance):
            assert_true(train(layer, compiled, loss=loss), layer, loss=loss)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_layers_and_microbatches_share_a_coefficient(device, compiler, checkpointed):
    layer = layers.with_leaves(draw("dsa", device))
    coefficient = torch.full((), 0.75, device=device, requires_grad=True)

    def attend(coefficient, q):
        return call(layer.replace(q=q), coefficient=coefficient).out

    def twice(q):
        once = partial(checkpoint, attend, use_reentrant=False) if checkpointed else attend
        return once(coefficient, q) + once(0.75, q * 1)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend=compiler)
    for out in [compiled(layer.q) for _ in range(2)]:
        out.backward(layer.dout)
    want = layers.train(layer)
    assert coefficient.grad.item() == pytest.approx(2 * want["loss"].item(), rel=1e-3)
    assert relative_error(layer.weights.grad, want["weights"]) < 8e-3


@either_loss
def test_a_scheduled_coefficient_is_compiled_once(device, loss):
    layer = draw("dsa", device)
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for coefficient, stance in ((0.5, "default"), (3.0, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = layers.train(layer, compiled, loss=loss, coefficient=coefficient)
    assert relative_error(got["weights"], layers.train(layer, loss=loss)["weights"]) < 8e-3


@either_loss
def test_changing_a_coefficient_before_the_backward_is_an_error(device, loss):
    coefficient = torch.ones((), device=device)
    out = call(layers.with_leaves(draw("dsa", device)), loss=loss, coefficient=coefficient).out
    coefficient *= 2
    with pytest.raises(RuntimeError, match=r"modified .*in ?place"):
        out.sum().backward()


@card
@indexed
def test_a_graph_replays_a_step_with_a_new_coefficient(device, kind):
    layer, coefficient = draw(kind, device), torch.ones((), device=device, requires_grad=True)
    train(layer, coefficient=coefficient)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = train(layer, coefficient=coefficient)
    coefficient.detach().fill_(3)
    graph.replay()
    assert_true(got, layer)


def test_a_second_derivative_is_an_error(device):
    layer = layers.with_leaves(draw("dsa", device))
    (gradient,) = torch.autograd.grad(call(layer, coefficient=1).out.sum(), layer.weights, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coefficient": "1"}, "indexer.coefficient, unless a number, must be a Tensor, got str"),
        ({"coefficient": torch.ones(2)}, r"must be one float32 on cpu, got shape \[2\]"),
        ({"coefficient": torch.ones((), dtype=torch.bfloat16)}, "must be one float32 .* of torch.bfloat16"),
        ({"coefficient": torch.ones((), device="meta")}, "must be one float32 on cpu, .* on meta"),
        ({"reduction": 0}, "indexer.reduction must be one of .* got 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(draw("dsa", "cpu"), **options)
