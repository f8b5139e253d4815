"""Trains a small byte-level language model through foveal, on any text file.

Each layer is one call of `foveal.dsa_attention`. Its indexer starts out random and learns from its own loss:
first from the attention over all keys, and then over only those that it selects. That loss is given a
coefficient, so it needs no place in the model's: its gradients and its value come with the backward.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import foveal

ROTARY = 64  # a key's last columns carry its position, and the others are also its value
INDEX_DIM = 128
INDEX_HEADS = 8
DENSE_SHARE = 0.4  # of the steps, at the start, that use the dense loss
PROBED_QUERIES = 64

# Each size: its default on the CPU, its default on a GPU, and what it is.
SIZES = {
    "steps": (300, 300, "training steps"),
    "batch": (8, 1, "sequences in a step"),
    "context": (128, 4096, "bytes in a sequence"),
    "topk": (32, 1024, "keys that a query attends to"),
    "layers": (2, 2, "transformer blocks"),
    "width": (128, 512, "width of the residual stream"),
    "heads": (4, 64, "attention heads"),
    "dim": (128, 576, "width of a query or key: a multiple of 16 from 80 to 576"),
}

# Takes q [B, T, H, D], kv [B, T, D] and the indexer. Gives out [B, T, H, D - ROTARY], any loss and the ids.
Attend = Callable[[Tensor, Tensor, foveal.Indexer], foveal.LayerOutput]
Loss = Literal["dense", "sparse"]


def foveal_attention(q: Tensor, kv: Tensor, indexer: foveal.Indexer) -> foveal.LayerOutput:
    return foveal.dsa_attention(q, kv, indexer, d_v=q.shape[-1] - ROTARY)


def softmax_over(q: Tensor, kv: Tensor, hidden: Tensor) -> Tensor:
    """Attention's weights [B, T, H, N] on the keys that are not `hidden`, [B, T, N] or [T, N]."""
    logits = torch.einsum("bthd,bnd->bthn", q * q.shape[-1] ** -0.5, kv)
    return logits.masked_fill(hidden.unsqueeze(-2), -torch.inf).softmax(-1)


def plain_attention(q: Tensor, kv: Tensor, indexer: foveal.Indexer) -> foveal.LayerOutput:
    """The same layer in PyTorch alone: dense products and a mask. It always returns its loss."""
    batch, context = q.shape[:2]
    position = torch.arange(context, device=q.device)

    def attend(rows: slice, seen: slice) -> tuple[Tensor, Tensor]:
        future = position[seen] > position[rows, None]
        with torch.autocast(q.device.type, enabled=False):
            logits = torch.einsum("bthd,bnd->bthn", indexer.q[:, rows].float(), indexer.k[:, seen].float())
            scores = indexer.scale * torch.einsum(
                "bth,bthn->btn", indexer.weights[:, rows].float(), logits.relu()
            )
        best = (
            scores.masked_fill(future, -torch.inf)
            .sort(descending=True, stable=True)
            .indices[..., : indexer.topk]
        )
        hidden = torch.ones_like(scores, dtype=torch.bool).scatter_(-1, best, False) | future
        p = softmax_over(q[:, rows], kv[:, seen], hidden)
        out = torch.einsum("bthn,bnd->bthd", p, kv[:, seen, :-ROTARY])
        if indexer.loss == "dense":
            hidden, p = future, softmax_over(q[:, rows].detach(), kv[:, seen].detach(), future)
        predicted = scores.masked_fill(hidden, -1e30).log_softmax(-1)
        return out, functional.kl_div(predicted, p.detach().mean(2), reduction="sum")

    # A chunk of queries at a time, recomputed in the backward, so that the logits fit in memory.
    chunks = [(slice(start, start + 1024), slice(start + 1024)) for start in range(0, context, 1024)]
    outputs, losses = zip(*(checkpoint(attend, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return foveal.LayerOutput(torch.cat(outputs, 1), torch.stack(losses).sum() / (batch * context), None)


@torch.no_grad()
def caught_mass(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    """The share of dense attention's mass on the selected keys, and the most that so many keys could have.

    It looks at some queries in the second half of each sequence.
    """
    context = q.shape[1]
    position = torch.arange(context, device=q.device)
    rows = slice(context // 2, None, max(context // 2 // PROBED_QUERIES, 1))
    mass = softmax_over(q[:, rows], kv, position > position[rows, None]).float().mean(2)
    ids = indices[:, rows].long()  # they count over the whole batch, and -1 follows them
    caught = (mass.gather(-1, ids % context) * (ids >= 0)).sum(-1)
    best = mass.topk(min(ids.shape[-1], context)).values.sum(-1)
    return torch.stack([caught.mean(), best.mean()])


def rotate(x: Tensor) -> Tensor:
    """Rotary positions on the last columns of x [B, T, H, D]."""
    half = ROTARY // 2
    speeds = 10000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    rest, a, b = x.split([x.shape[-1] - ROTARY, half, half], -1)
    return torch.cat((rest, a * cos - b * sin, a * sin + b * cos), -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dim: int, topk: int) -> None:
        super().__init__()
        self.heads, self.topk = heads, topk
        self.norm = nn.RMSNorm(width)
        self.q = nn.Linear(width, heads * dim)
        self.kv = nn.Linear(width, dim)  # one key for all heads, as in multi-head latent attention
        self.out = nn.Linear(heads * (dim - ROTARY), width, bias=False)
        self.index_q = nn.Linear(width, INDEX_HEADS * INDEX_DIM)
        self.index_k = nn.Sequential(nn.Linear(width, INDEX_DIM), nn.LayerNorm(INDEX_DIM))
        self.index_weights = nn.Linear(width, INDEX_HEADS)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def indexer(self, normed: Tensor, loss: Loss, coefficient: Tensor) -> foveal.Indexer:
        normed = normed.detach()  # its loss trains nothing else
        q = rotate(self.index_q(normed).unflatten(-1, (INDEX_HEADS, -1)))
        k = rotate(self.index_k(normed)[:, :, None])[:, :, 0].to(q.dtype)
        scale = (INDEX_HEADS * INDEX_DIM) ** -0.5
        weights = self.index_weights(normed)
        return foveal.Indexer(q, k, weights, self.topk, scale, loss=loss, coefficient=coefficient)

    def forward(
        self, x: Tensor, attend: Attend, loss: Loss, coefficient: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        normed = self.norm(x)
        q = rotate(self.q(normed).unflatten(-1, (self.heads, -1)))
        kv = rotate(self.kv(normed)[:, :, None])[:, :, 0]
        out, indexer_loss, _ = attend(q, kv, self.indexer(normed, loss, coefficient))
        # Adam moves a layer's output in proportion to its fan-in, which many wide heads make very large.
        damping = self.out.out_features / self.out.in_features
        x = x + damping * self.out(out.flatten(2))
        return x + self.mlp(x), indexer_loss


class Model(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, dim: int, topk: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, heads, dim, topk) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, batch: Tensor, attend: Attend, loss: Loss, coefficient: Tensor) -> Tensor:
        """The loss of predicting each byte of batch [B, T + 1] from those before it, and any returned."""
        x, returned, share = (
            self.embed(batch[:, :-1]),
            coefficient.new_zeros(()),
            coefficient / len(self.blocks),
        )
        for block in self.blocks:
            x, indexer_loss = block(x, attend, loss, share)
            if indexer_loss is not None:
                returned = returned + share * indexer_loss
        text_loss = functional.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())
        return torch.stack([text_loss, returned])


class Trainer:
    def __init__(self, model: Model, attend: Attend) -> None:
        self.model, self.attend = model, attend
        self.optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def losses(self, batch: Tensor, attend: Attend, loss: Loss, coefficient: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            losses: Tensor = self.model(batch, attend, loss, coefficient)
        return losses

    def step(self, batch: Tensor, learning_rate: float, loss: Loss) -> list[float]:
        """The batch's two losses, and the seconds that the step took."""
        started = time.perf_counter()
        coefficient = torch.ones((), device=batch.device, requires_grad=True)
        losses = self.losses(batch, self.attend, loss, coefficient)
        losses.sum().backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert coefficient.grad is not None  # the mean of the indexers' losses
        return [losses[0].item(), coefficient.grad.item(), time.perf_counter() - started]

    @torch.no_grad()
    def caught(self, batch: Tensor) -> Tensor:
        """`caught_mass`, averaged over the layers."""
        shares = []

        def attend(q: Tensor, kv: Tensor, indexer: foveal.Indexer) -> foveal.LayerOutput:
            result = foveal_attention(q, kv, indexer)
            assert result.indices is not None
            shares.append(caught_mass(q, kv, result.indices))
            return result

        self.losses(batch, attend, "sparse", torch.ones((), device=batch.device))
        return torch.stack(shares).mean(0)


def train(text: Tensor, args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = Model(args.layers, args.width, args.heads, args.dim, args.topk).to(args.device)
    trainers = {"foveal": Trainer(model, foveal_attention)}
    if args.compare:
        trainers["PyTorch"] = Trainer(copy.deepcopy(model), plain_attention)

    parameters = sum(p.numel() for p in model.parameters())
    print(f"{len(text):,} bytes, {parameters:,} parameters, on {foveal.device_info(args.device).name}")
    print(", ".join(f"{name} {getattr(args, name)}" for name in SIZES))
    print("caught: the share of dense attention's mass on the selected keys; best: the most that it could be")
    print(
        "Losses of the text and of the indexer in nats, the mean since the line before; median time of a step"
    )
    print("step    loss  caught    best" + "".join(f"{name:>10}{'indexer':>9}{'ms':>8}" for name in trainers))

    windows = text.unfold(0, args.context + 1, 1)
    peak_rate = 0.5 / args.width
    history = []
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,))].to(args.device).long()
        done = step / args.steps
        learning_rate = peak_rate * min(10 * done, 1.1 - done)
        loss: Loss = "dense" if done <= DENSE_SHARE else "sparse"
        history.append([trainer.step(batch, learning_rate, loss) for trainer in trainers.values()])
        if step == 1 or step == args.steps or step % max(args.steps // 20, 1) == 0:
            figures, (caught, best) = torch.tensor(history), trainers["foveal"].caught(batch)
            columns = zip(*figures.mean(0).T[:2], figures[..., 2].median(0).values, strict=True)
            cells = "".join(f"{a:10.4f}{b:9.4f}{seconds * 1e3:8.1f}" for a, b, seconds in columns)
            print(f"{step:4}{loss:>8}{caught:8.1%}{best:8.1%}{cells}", flush=True)
            history.clear()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the file to learn, read as bytes")
    parser.add_argument("--compare", action="store_true", help="also train a copy on plain PyTorch attention")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda where PyTorch sees a GPU")
    parser.add_argument("--seed", type=int, default=0)
    for name, (on_cpu, on_gpu, meaning) in SIZES.items():
        parser.add_argument(f"--{name}", type=int, help=f"{meaning} (CPU: {on_cpu}, GPU: {on_gpu})")
    args = parser.parse_args(argv)

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    for name, (on_cpu, on_gpu, _) in SIZES.items():
        if getattr(args, name) is None:
            setattr(args, name, on_gpu if args.device == "cuda" else on_cpu)
        elif getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1, got {getattr(args, name)}")
    for name, most in (("heads", 128), ("topk", 4096)):
        if getattr(args, name) > most:
            parser.error(f"--{name} must be at most {most}, got {getattr(args, name)}")
    if args.dim not in range(ROTARY + 16, 577, 16):
        parser.error(f"--dim must be a multiple of 16 from {ROTARY + 16} to 576, got {args.dim}")

    try:
        data = bytearray(args.text.read_bytes())
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(data) <= args.context:
        parser.error(
            f"{args.text} has {len(data)} bytes, and a context of {args.context} needs at least "
            f"{args.context + 1}: give a longer file or a smaller --context"
        )
    train(torch.frombuffer(data, dtype=torch.uint8), args)


if __name__ == "__main__":
    main()
