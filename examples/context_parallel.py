"""Trains a DSA layer and a CSA layer on packed documents that are split over several processes.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each process uses a GPU if there are any. The task is to predict the next token of repeating documents.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the group alive, whose threads can abort the exit
from torch import Tensor, nn

from foveal import Indexer, parallel

VOCABULARY, WIDTH, HEADS, DIM, INDEX_HEADS, TOPK, RATIO = 64, 128, 8, 64, 4, 32, 4


class Layer(nn.Module):
    """DSA, or with `compressed` CSA. Norms and RoPE are left out: they work on local rows as ever."""

    def __init__(self, compressed: bool) -> None:
        super().__init__()
        self.compressed = compressed
        self.q, self.kv, self.out = (
            nn.Linear(WIDTH, HEADS * DIM),
            nn.Linear(WIDTH, DIM),
            nn.Linear(HEADS * DIM, WIDTH),
        )
        self.index_q, self.weights = nn.Linear(WIDTH, INDEX_HEADS * 128), nn.Linear(WIDTH, INDEX_HEADS)
        self.index_k = Compressor(128) if compressed else nn.Linear(WIDTH, 128)
        if compressed:
            self.entries = Compressor(DIM)

    def forward(self, x: Tensor, split: parallel.Split) -> tuple[Tensor, Tensor]:
        # The keys set off first, so that the other projections hide their trip, and their gradients'.
        if self.compressed:
            kv, entries = split.fetch_window(self.kv(x)), split.gather(self.entries(x, split), ratio=RATIO)
        else:
            kv = split.gather(self.kv(x))
        q, fixed = self.q(x).unflatten(1, (HEADS, DIM)), x.detach()
        indexer = Indexer(
            self.index_q(fixed).unflatten(1, (INDEX_HEADS, 128)),
            self.index_k(fixed, split) if self.compressed else self.index_k(fixed),
            self.weights(fixed),
            TOPK,
            scale=(INDEX_HEADS * 128) ** -0.5,
        )
        if self.compressed:
            out, loss, _ = parallel.compressed_attention(split, q, kv, entries, indexer, ratio=RATIO)
        else:
            out, loss, _ = parallel.dsa_attention(split, q, kv, indexer)
        assert loss is not None
        return x + self.out(out.flatten(1)), loss


class Compressor(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project, self.bias = nn.Linear(WIDTH, 4 * dim), nn.Parameter(torch.zeros(RATIO, 2 * dim))

    def forward(self, x: Tensor, split: parallel.Split) -> Tensor:
        values, gates = self.project(x).chunk(2, dim=1)
        return parallel.compress(split, values, gates, self.bias, overlap=True)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([Layer(compressed=False), Layer(compressed=True)])

    def forward(self, tokens: Tensor, targets: Tensor, split: parallel.Split) -> Tensor:
        """This rank's share of the pack's two mean losses: the task's and the indexers'."""
        x, losses = self.embed(split.shard(tokens)), []
        for layer in self.layers:
            x, loss = layer(x, split)
            losses.append(loss)
        task = (
            nn.functional.cross_entropy(self.head(x), split.shard(targets), reduction="sum") / split.queries
        )
        return torch.stack([task, torch.stack(losses).sum()])


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)  # every rank draws the same weights and the same packs
    model = Model().to(options.device)
    replicated = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(options.steps):
        cuts = torch.randint(options.tokens, (3,)).sort().values.tolist()
        text = (torch.arange(options.tokens + 1) + torch.randint(VOCABULARY, ())).to(
            options.device
        ) % VOCABULARY
        split = parallel.Split([0, *cuts, options.tokens], options.mode, device=options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            losses = replicated(text[:-1], text[1:], split)
        (losses.sum() * dist.get_world_size()).backward()  # the shares add up, but the wrapper averages
        optimizer.step()
        optimizer.zero_grad()
        totals = losses.detach()
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {totals[0]:.4f}  indexer loss {totals[1]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--mode", choices=["zigzag", "contiguous"], default="zigzag")
    parser.add_argument("--tokens", type=int, default=2048, help="in the whole pack")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
