"""Trains a small byte-level language model through foveal, on any text file.

In each layer `foveal.indexer_topk` picks the keys and `foveal.sparse_attention` attends to them.

DeepSeek's models train their indexer with a loss of its own, which foveal does not have yet. So the indexer
here has no weights. It reads the attention's own queries and keys, and adds a bias towards recent bytes.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import foveal

ROTARY = 64  # a key's last columns carry its position, and the others are also its value
INDEX_DIM = 128
INDEX_HEADS = 16
RECENCY = 4.0  # how far the indexer's score falls over a distance of `topk` bytes

# Each size: its default on the CPU, its default on a GPU, and what it is.
SIZES = {
    "steps": (300, 300, "training steps"),
    "batch": (8, 1, "sequences in a step"),
    "context": (128, 4096, "bytes in a sequence"),
    "topk": (32, 1024, "keys that a query attends to"),
    "layers": (2, 2, "transformer blocks"),
    "width": (128, 512, "width of the residual stream"),
    "heads": (4, 64, "attention heads"),
    "dim": (128, 576, "width of a query or key: a multiple of 16 from 128 to 576"),
}

# Takes q [B, T, H, D], kv [B, T, D] and topk. Gives [B, T, H, D - ROTARY].
Attend = Callable[[Tensor, Tensor, int], Tensor]


@torch.no_grad()
def indexer_inputs(q: Tensor, kv: Tensor, topk: int) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's queries, keys and weights.

    Its heads are the attention's first few, cut to their last columns, and one more whose logit is the key's
    position. That takes two columns, as two digits, because bfloat16 is exact only up to 256.
    """
    heads = min(q.shape[2], INDEX_HEADS - 1)
    index_q = functional.pad(q[:, :, :heads, 2 - INDEX_DIM :], (2, 0, 0, 1))
    index_q[:, :, heads, 0] = 256
    index_q[:, :, heads, 1] = 1
    index_k = functional.pad(kv[..., 2 - INDEX_DIM :], (2, 0))
    position = torch.arange(kv.shape[1], device=kv.device)
    index_k[..., 0] = position // 256
    index_k[..., 1] = position % 256
    weights = torch.full(index_q.shape[:3], INDEX_DIM**-0.5 / heads, device=q.device)
    weights[..., heads] = RECENCY / topk
    return index_q, index_k, weights


def foveal_attention(q: Tensor, kv: Tensor, topk: int) -> Tensor:
    batch, context, _, dim = q.shape
    # foveal sees flat tokens. The ranges keep each query to the past of its own sequence.
    starts, ends = foveal.key_ranges(batch * context, seqlen_q=context, device=q.device)
    index_q, index_k, weights = (x.flatten(0, 1) for x in indexer_inputs(q, kv, topk))
    chosen = foveal.indexer_topk(index_q, index_k, weights, topk, starts=starts, ends=ends)
    out = foveal.sparse_attention(
        q.flatten(0, 1), kv.flatten(0, 1), chosen.indices, lengths=chosen.lengths, d_v=dim - ROTARY
    )
    return out.reshape(batch, context, *out.shape[1:])


def plain_attention(q: Tensor, kv: Tensor, topk: int) -> Tensor:
    """The same selection and attention in PyTorch alone: dense products and a mask."""
    index_q, index_k, weights = indexer_inputs(q, kv, topk)
    _, context, _, dim = q.shape
    position = torch.arange(context, device=q.device)

    def attend(queries: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
        logits = torch.einsum("bthd,bnd->bthn", queries * dim**-0.5, keys)
        p = logits.masked_fill(hidden[:, :, None], -torch.inf).softmax(-1)
        return torch.einsum("bthn,bnd->bthd", p, keys[..., :-ROTARY])

    # A chunk of queries at a time, recomputed in the backward, so that the logits fit in memory.
    outputs = []
    for start in range(0, context, 1024):
        rows, seen = slice(start, start + 1024), slice(start + 1024)
        future = position[seen] > position[rows, None]
        with torch.autocast(q.device.type, enabled=False):
            logits = torch.einsum("bthd,bnd->bthn", index_q[:, rows].float(), index_k[:, seen].float())
            scores = torch.einsum("bth,bthn->btn", weights[:, rows], logits.relu_())
        best = scores.masked_fill(future, -torch.inf).topk(min(topk, scores.shape[-1])).indices
        hidden = torch.ones_like(scores, dtype=torch.bool).scatter_(-1, best, False) | future
        outputs.append(checkpoint(attend, q[:, rows], kv[:, seen], hidden, use_reentrant=False))
    return torch.cat(outputs, 1)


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
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        normed = self.norm(x)
        q = rotate(self.q(normed).unflatten(-1, (self.heads, -1)))
        kv = rotate(self.kv(normed)[:, :, None])[:, :, 0]
        # Adam moves a layer's output in proportion to its fan-in, which many wide heads make very large.
        damping = self.out.out_features / self.out.in_features
        x = x + damping * self.out(attend(q, kv, self.topk).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Model(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, dim: int, topk: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, heads, dim, topk) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, batch: Tensor, attend: Attend) -> Tensor:
        """The loss of predicting each byte of batch [B, T + 1] from those before it."""
        x = self.embed(batch[:, :-1])
        for block in self.blocks:
            x = block(x, attend)
        return functional.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())


class Trainer:
    def __init__(self, model: Model, attend: Attend) -> None:
        self.model, self.attend = model, attend
        self.optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def step(self, batch: Tensor, learning_rate: float) -> tuple[float, float]:
        """The batch's loss, and the seconds that the step took."""
        started = time.perf_counter()
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = self.model(batch, self.attend)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), time.perf_counter() - started


def train(text: Tensor, args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = Model(args.layers, args.width, args.heads, args.dim, args.topk).to(args.device)
    trainers = {"foveal": Trainer(model, foveal_attention)}
    if args.compare:
        trainers["PyTorch"] = Trainer(copy.deepcopy(model), plain_attention)

    parameters = sum(p.numel() for p in model.parameters())
    print(f"{len(text):,} bytes, {parameters:,} parameters, on {foveal.device_info(args.device).name}")
    print(", ".join(f"{name} {getattr(args, name)}" for name in SIZES))
    print("Loss in nats a byte, the mean since the line before; median time of a step")
    print("step" + "".join(f"{name:>10}{'ms':>8}" for name in trainers))

    windows = text.unfold(0, args.context + 1, 1)
    peak_rate = 0.5 / args.width
    history = []
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,))].to(args.device).long()
        done = step / args.steps
        learning_rate = peak_rate * min(10 * done, 1.1 - done)
        history.append([trainer.step(batch, learning_rate) for trainer in trainers.values()])
        if step == 1 or step == args.steps or step % max(args.steps // 20, 1) == 0:
            losses, seconds = torch.tensor(history).unbind(-1)
            columns = zip(losses.mean(0), seconds.median(0).values, strict=True)
            print(f"{step:4}" + "".join(f"{loss:10.4f}{s * 1e3:8.1f}" for loss, s in columns), flush=True)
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
    if args.dim not in range(INDEX_DIM, 577, 16):
        parser.error(f"--dim must be a multiple of 16 from {INDEX_DIM} to 576, got {args.dim}")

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
