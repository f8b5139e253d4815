"""The sparse indexer loss: its cases, its definition in float64, and its guarded calls."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import cases
import reference
from calls import Output
from compare import FLOAT32_BOUND, SCORE_BOUND, assert_near
from reference import INF, Truth

GRADIENT_BOUND = 6e-3
MASS_BOUND = 4e-3  # that of out, which is made of the same 16-bit probabilities


@dataclass
class Loss(cases.Case):
    BY_ROW: ClassVar = ("q", "weights", "indices", "lengths", "mass", "factors")
    q: Tensor
    k: Tensor
    weights: Tensor
    indices: Tensor
    mass: Tensor
    factors: Tensor | None  # the gradient of each row's loss
    lengths: Tensor | None = None
    scale: float = 1.0

    def inputs(self):
        return {name: value for name, value in vars(self).items() if name not in ("mass", "factors")}

    def live(self):
        return reference.live_slots(cases.Attention(self.q, self.k, self.indices, None, 1, self.lengths))


def case(device, *, T=5, Hi=32, N=300, K=150, dtype=torch.bfloat16, ascending=False):
    """Every slot is live. Ids may repeat unless they are `ascending`, as a selection's are."""
    if ascending:
        indices = torch.rand(T, N).topk(K).indices.sort().values.int()
    else:
        indices = torch.randint(max(N, 1), (T, K), dtype=torch.int32)
    return Loss(
        q=torch.randn(T, Hi, 128).to(dtype),
        k=torch.randn(N, 128).to(dtype),
        weights=torch.randn(T, Hi),
        indices=indices,
        mass=torch.randn(T, K).exp(),
        factors=torch.rand(T) + 0.5,
        scale=(Hi * 128) ** -0.5,
    ).to(device)


def true_mass(attention):
    """Each slot's weight under the one softmax of pool, window and sink, added up over the heads."""
    both = reference.listed(attention)
    live = reference.live_slots(both)
    keys = torch.cat([both.kv.double(), both.kv.new_zeros(1, both.kv.shape[1])])
    logits = both.scale * both.q.double() @ keys[both.indices.where(live, -1).long()].mT
    logits = logits.masked_fill(~live[:, None], -INF)
    sink = logits.new_full(logits.shape[1:2], -INF) if both.sink is None else both.sink.double()
    sink = sink.clamp(-1e100, 1e100).expand(logits.shape[:2])[..., None]
    return torch.cat([logits, sink], -1).softmax(-1).sum(1)[:, : attention.indices.shape[1]].detach()


def assert_mass(got, attention):
    want = true_mass(attention)
    assert not got[~reference.live_slots(attention)].any()
    bound = FLOAT32_BOUND if attention.q.dtype == torch.float32 else MASS_BOUND
    assert_near("mass", got, Truth(want, want.norm(dim=-1)), bound)


def truth(c):
    """Scores, each row's loss, and the gradients from autograd."""
    live = c.live()
    counts = live.any(1) & (c.mass.where(live, 0).sum(1) != 0)
    q, weights = (t.detach().double().nan_to_num().requires_grad_() for t in (c.q, c.weights))
    k = c.k.detach().double().requires_grad_()
    slots = torch.cat([k, k.new_zeros(1, 128)])[c.indices.where(live, -1).long()]
    dots = q @ slots.mT
    scores = c.scale * (weights[:, None] @ dots.relu())[:, 0]
    mass = c.mass.double().where(live, 0)
    y = mass / mass.sum(1, keepdim=True).where(counts[:, None], 1)
    log_p = scores.masked_fill(~live, -1e300).log_softmax(1)
    loss = (torch.xlogy(y, y) - y * log_p.where(live, 0)).sum(1)
    factors = 1 if c.factors is None else c.factors.double()
    dq, dk, d_weights, d_scores = torch.autograd.grad((loss * factors).sum(), (q, k, weights, scores))

    with torch.no_grad():
        d_dots2 = (c.scale * d_scores[:, None] * weights[..., None] * (dots > 0)).square()
        by_slot = (d_dots2 * q.square().sum(-1, keepdim=True)).sum(1)
        dk2 = k.new_zeros(len(k) + 1).index_put_((c.indices.where(live, -1).long(),), by_slot, True)
        d_weights2 = (c.scale * d_scores[:, None] * dots.relu()).square().sum((1, 2))
        sizes = c.scale * (weights.square()[:, None] @ dots.square())[:, 0].sqrt()
        return {
            "scores": Truth(scores.where(live, 0), sizes.norm(dim=-1)),
            "loss": loss.detach(),
            "dq": Truth(dq, (d_dots2 * slots.square().sum(-1)[:, None]).sum(-1).sqrt()),
            "dk": Truth(dk, dk2[:-1].sqrt()),
            "d_weights": Truth(d_weights, d_weights2.sqrt()),
        }


def assert_loss(got, c, *, cancels=False):
    """Checks each of scores, loss, total, dq, dk and d_weights that `got` holds."""
    want = truth(c)
    for name, value in got.items():
        if name == "scores":
            assert (value[~c.live()] == -INF).all()
            rows = c.q.flatten(1).isfinite().all(1, keepdim=True)  # the others' are NaN, and unused
            scores = Truth(want[name].value * rows, want[name].terms)
            assert_near(name, value.where(c.live() & rows, 0), scores, SCORE_BOUND, cancels=cancels)
        elif name in ("loss", "total"):
            loss = want["loss"] if name == "loss" else want["loss"].sum()[None]
            torch.testing.assert_close(value.double(), loss, rtol=2e-5, atol=2e-6 * len(want["loss"]))
        elif name != "d_scores":
            # A float32 p - y is off by a rounding of p, which is larger than itself.
            bound = 5 * FLOAT32_BOUND if c.q.dtype == torch.float32 else GRADIENT_BOUND
            assert_near(name, value, want[name], bound, cancels=cancels)


def forward(lib, c):
    lib.skip_unless_typed(c.q.dtype)
    per_slot = Output(c.indices.shape, torch.float32)
    found = lib.call("slot_scores", **c.inputs(), scores=per_slot)
    given = {"mass": c.mass, "indices": c.indices, "lengths": c.lengths, "keys": len(c.k)}
    outputs = {"loss": Output((len(c.q),), torch.float32), "total": Output((1,), torch.float32)}
    return found | lib.call("indexer_loss", **found, **given, **outputs, d_scores=per_slot)


def _gradients(lib, op, c, *, dk_dtype=None, **options):
    return lib.call(
        op,
        **c.inputs(),
        **options,
        factors=c.factors,
        dq=Output(c.q.shape, c.q.dtype),
        dk=Output(c.k.shape, dk_dtype or c.k.dtype),
        d_weights=Output(c.weights.shape, c.weights.dtype),
    )


def backward(lib, c, d_scores, **options):
    return _gradients(lib, "slot_scores_backward", c, d_scores=d_scores, **options)


def at_once(lib, c, **options):
    lib.skip_unless_typed(c.q.dtype)
    loss = Output((len(c.q),), torch.float32)
    return _gradients(lib, "indexer_loss_backward", c, mass=c.mass, loss=loss, **options)


def run(lib, c, **options):
    found = forward(lib, c)
    return found | backward(lib, c, found["d_scores"], **options)
