"""A training step through foveal's one call, and the same step put together from the best peers' kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

import foveal

from ..workload import chunks, peer_module
from .clock import Clock, FollowOperators
from .inputs import Inputs

# Gives the output and each leaf's gradient, as pieces of consecutive rows.
Step = Callable[[Clock], dict[str, list[Tensor]]]

PEER_MODULES = ("deep_gemm", "flashinfer", "flash_mla", "cudnn")
_SCORED_ROWS = 4096  # a whole sequence's scores would not fit
_ATTENDED_ROWS = 16384  # keeps q under 2^31 elements
_HCA_SLOTS = 1152  # at least; the lengths say how many count


def ours(
    x: Inputs, *, with_loss: bool = True, returns_loss: bool = False, deterministic: bool = False
) -> Step:
    """The loss's value comes as its coefficient's gradient, unless the layer is to return it."""
    model, leaves = x.model, x.leaves
    coefficient = torch.ones((), device=x.device, requires_grad=True)

    def layer() -> foveal.LayerOutput:
        indexer = None
        if model.topk:
            tensors = (leaves["index_q"], x.index_k(), leaves["weights"])
            loss: Any = "sparse" if with_loss else None
            indexer = foveal.Indexer(*tensors, model.topk, model.index_scale, quantize="fp8", loss=loss)
            indexer = indexer if returns_loss else indexer._replace(coefficient=coefficient)
        if not model.window:
            return foveal.dsa_attention(leaves["q"], leaves["kv"], indexer)
        entries = foveal.compress(*x.pooled(""), overlap=model.overlapping)
        options: dict[str, Any] = {"ratio": model.ratio, "window": model.window, "sink": leaves["sink"]}
        return foveal.compressed_attention(leaves["q"], leaves["kv"], entries, indexer, **options)

    def step(clock: Clock) -> dict[str, list[Tensor]]:
        trained = [tensor.requires_grad_() for tensor in leaves.values()]
        torch.use_deterministic_algorithms(deterministic)
        try:
            with FollowOperators(clock):
                out, loss, _ = layer()
                sources, seeds = (
                    ([out], [x.dout]) if loss is None else ([out, loss], [x.dout, torch.ones_like(loss)])
                )
                *gradients, _ = torch.autograd.grad(
                    sources, [*trained, coefficient], seeds, allow_unused=True
                )
        finally:
            torch.use_deterministic_algorithms(False)
        return {"out": [out]} | {n: [g] for n, g in zip(leaves, gradients, strict=True) if g is not None}

    return step


class Peers:
    """DeepGEMM and FlashInfer select, FlashMLA attends, and cuDNN does the rest.

    They are spared some work: what depends on shapes alone is built beforehand, 32 index heads are padded to
    cuDNN's 64 beforehand, and the loss's value is not computed. They borrow foveal's FP8 quantiser, and its
    compressor at ratio 128, since cuDNN's needs Blackwell.
    """

    def __init__(self, x: Inputs, *, fused_target: bool = False) -> None:
        self.x, self.model, self.leaves = x, x.model, x.leaves
        self.deep_gemm, self.flashinfer, self.flash_mla, self.cudnn = (
            peer_module(m, True) for m in PEER_MODULES
        )
        self.fused_target = fused_target
        self.pieces = chunks(range(x.tokens), _ATTENDED_ROWS)
        self.zeros, self.one = torch.zeros_like(x.ends), torch.ones(1, device=x.device)
        self.entries = x.tokens // x.model.ratio if x.model.window else 0
        self.tables = [x.ends.new_tensor([0, rows]) for rows in (x.tokens, self.entries)]
        self.sink = self.leaves.get("sink", self.one.new_full((x.model.heads,), -torch.inf))
        self.counts = x.ends.clamp(max=x.model.topk) if x.model.topk else x.ends
        # The pool is the entries and then the tokens. A row lists its window first.
        positions = torch.arange(x.tokens, dtype=torch.int32, device=x.device)[:, None]
        near = positions - torch.arange(x.model.window, dtype=torch.int32, device=x.device).flip(0)
        self.near = (near + self.entries).where(near >= 0, -1)
        self.lengths = self.counts + (near >= 0).sum(1, dtype=torch.int32)
        if x.model.topk:
            # Where the chosen keys lie in the rows whose window is short.
            self.early_slots = positions[: x.model.window] + 1 + torch.arange(x.model.topk, device=x.device)
            spare = 64 - x.model.index_heads
            q, weights = (
                self.leaves["index_q"].detach(),
                self.leaves["weights"].detach() * x.model.index_scale,
            )
            self.weights, self.padded = (
                weights,
                (pad(q, (0, 0, 0, spare)) if spare else q, pad(weights, (0, spare))),
            )
        else:
            far = torch.arange(
                max(self.entries, _HCA_SLOTS - x.model.window), dtype=torch.int32, device=x.device
            )
            self.all_ids = self._with_window(far.where(far < x.ends[:, None], -1))

    def _with_window(self, chosen: Tensor) -> Tensor:
        if not self.model.window:
            return chosen
        ids, short = torch.cat([self.near, chosen], 1), slice(self.model.window)
        ids[short] = foveal.compact_indices(ids[short]).indices
        return ids

    def _compress(self, prefix: str) -> Tensor:
        if not self.model.overlapping:
            with torch.enable_grad():
                return foveal.compress(*(tensor.requires_grad_() for tensor in self.x.pooled(prefix)))
        run = self.cudnn.CSA.csa_compressor_forward_wrapper
        out: Tensor = run(*self._pooled(prefix), ratio=self.model.ratio, coff=2, total_comp=self.entries)[
            "out"
        ]
        return out

    def _pooled(self, prefix: str) -> list[Tensor]:
        return [*(tensor.detach() for tensor in self.x.pooled(prefix)), *self.tables]

    def _compress_backward(self, prefix: str, entries: Tensor, d_entries: Tensor) -> dict[str, list[Tensor]]:
        if self.model.overlapping:
            run = self.cudnn.CSA.csa_compressor_backward_wrapper
            gradients = run(*self._pooled(prefix), d_entries, ratio=self.model.ratio, coff=2).values()
        else:
            gradients = torch.autograd.grad(entries, self.x.pooled(prefix), d_entries)
        return {prefix + name: [g] for name, g in zip(("values", "gates", "bias"), gradients, strict=True)}

    def _select(self, index_k: Tensor) -> Tensor:
        q, q_scale = foveal.quantize_rows(self.leaves["index_q"], power_of_two=True)
        k, k_scale = foveal.quantize_rows(index_k, power_of_two=True)
        weights, chosen = self.leaves["weights"] * q_scale, []
        for rows in chunks(range(self.x.tokens), _SCORED_ROWS):
            seen, bounds = slice(rows.stop // self.model.ratio), (self.zeros[rows], self.x.ends[rows])
            scores = self.deep_gemm.fp8_mqa_logits(
                q[rows], (k[seen], k_scale[seen]), weights[rows], *bounds, False
            )
            whole = scores.as_strided((len(scores), scores.stride(0)), scores.stride())
            chosen.append(self.flashinfer.top_k_ragged_transform(whole, *bounds, self.model.topk))
        return torch.cat(chosen)

    def _loss(
        self, rows: slice, index_k: Tensor, pool: Tensor, chosen: Tensor, lse: Tensor, mass: Any
    ) -> Any:
        dsa, ids, keys = self.cudnn.DSA, chosen[None, rows], index_k[None, : rows.stop // self.model.ratio]
        lengths = self.counts[None, rows].clamp(min=1)
        if mass is None:
            q, lse = self.leaves["q"].detach()[None, rows], torch.logaddexp(lse, self.sink)[None]
            scale = self.model.dim**-0.5
            target = dsa.sparse_attn_score_recompute_wrapper(
                q, pool[None], lse, ids, scale, topk_length=lengths
            )["target"]
        elif self.model.window:
            far = mass[:, self.model.window :]
            if rows.start == 0:
                far[: self.model.window] = mass[: self.model.window].gather(1, self.early_slots)
            target = normalize(far[None], 1, -1)
        else:
            target = mass[None]
        q, weights = self.leaves["index_q"].detach()[None, rows], self.weights[None, rows]
        predict = dsa.sparse_indexer_score_recompute_wrapper(q, keys, weights, ids, topk_length=lengths)[
            "predict"
        ]
        padded, share = (
            (tensor[None, rows] for tensor in self.padded),
            (rows.stop - rows.start) / self.x.tokens,
        )
        return dsa.indexer_backward_wrapper(*padded, keys, target, predict, ids, self.one, loss_coeff=share)

    @torch.no_grad()
    def __call__(self, clock: Clock) -> dict[str, list[Tensor]]:
        model, q, kv, sink = (
            self.model,
            self.leaves["q"].detach(),
            self.leaves["kv"].detach(),
            self.sink.detach(),
        )
        found: dict[str, list[Tensor]] = {name: [] for name in ("out", "q", "index_q", "weights")}
        if model.window:
            clock.start("compressor")
            entries = self._compress("")
        if model.topk:
            index_k = self._compress("index_") if model.window else self.leaves["index_k"].detach()
            clock.start("select")
            chosen = self._select(index_k)

        clock.start("forward")
        ids = self._with_window(chosen) if model.topk else self.all_ids
        pool, scale, lses = torch.cat([entries, kv]) if model.window else kv, model.dim**-0.5, []
        for rows in self.pieces:
            out, _, lse = self.flash_mla.flash_mla_sparse_fwd(
                q[rows],
                pool[:, None],
                ids[rows, None],
                scale,
                attn_sink=self.leaves.get("sink"),
                topk_length=self.lengths[rows],
            )
            found["out"].append(out)
            lses.append(lse)

        clock.start("backward")
        d_pool, d_sink = torch.zeros_like(pool, dtype=torch.float32), torch.zeros_like(sink)
        d_index_k = torch.zeros_like(index_k, dtype=torch.float32) if model.topk else None
        options = {"return_cli_target": True} if self.fused_target else {}
        for rows, out, lse in zip(self.pieces, found["out"], lses, strict=True):
            clock.start("backward")
            seen = slice(self.entries + rows.stop)
            got = self.cudnn.DSA.sparse_attention_backward_wrapper(
                q[rows],
                pool[seen],
                out,
                self.x.dout[rows],
                lse,
                sink,
                ids[rows],
                scale,
                self.lengths[rows],
                **options,
            )
            found["q"].append(got["dq"])
            d_pool[seen] += got["dkv"]
            d_sink += got["d_sink"]
            if d_index_k is not None:
                clock.start("loss")
                got = self._loss(rows, index_k, pool, chosen, lse, got.get("cli_target"))
                found["index_q"].append(got["d_index_q"][0, :, : model.index_heads])
                found["weights"].append(got["d_weights"][0, :, : model.index_heads] * model.index_scale)
                d_index_k[: got["d_index_k"].shape[1]] += got["d_index_k"][0]

        clock.start("backward")
        d_entries, d_kv = d_pool.to(kv.dtype).split([self.entries, len(kv)])
        found |= {"kv": [d_kv], "sink": [d_sink]}
        if model.window:
            clock.start("compressor")
            found |= self._compress_backward("", entries, d_entries)
        if d_index_k is not None:
            d_index_k = d_index_k.to(kv.dtype)
            found |= (
                self._compress_backward("index_", index_k, d_index_k)
                if model.window
                else {"index_k": [d_index_k]}
            )
        return found
