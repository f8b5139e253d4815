"""Calls the C operators with guard bytes round every buffer, and junk in the outputs and the workspace."""

import math
from typing import NamedTuple

import pytest
import torch

from foveal import Selection, _native

GUARD = 4096  # more than a row of kv


class Output(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    initial: torch.Tensor | None = None  # in place of junk
    transposed: bool = False  # the last two axes, in memory


def _junk(dtype):
    """A byte that repeats to NaN in every float type. As an integer it is -1, which passes for padding."""
    return 0xFF if dtype.is_floating_point or dtype == torch.uint8 else 0x01


class Library:
    def __init__(self, backend, *, bare=False):
        self.backend = backend
        self.guard = 0 if bare else GUARD
        self.home = "cpu" if bare else backend.device  # where tests keep inputs, results and references

    def _allocate(self, size, dtype, lead=0):
        """Bytes between two guards, and a function that says whether the guards are whole."""
        start = self.guard + lead
        memory = torch.empty(start + size + self.guard, dtype=torch.uint8, device=self.backend.device)
        if self.guard:
            memory.fill_(_junk(dtype))

        def guards_whole():
            return (torch.cat([memory[:start], memory[start + size :]]) == _junk(dtype)).all()

        return memory[start : start + size], guards_whole

    def _input(self, tensor):
        """A copy with the same strides and alignment, and a function that says whether it is untouched."""
        source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        memory, guards_whole = self._allocate(len(source), tensor.dtype)
        typed = memory.copy_(source).view(tensor.dtype)
        copy = typed.as_strided(
            tensor.shape, tensor.stride(), typed.storage_offset() + tensor.storage_offset()
        )
        return copy, lambda: guards_whole() & (memory == source.to(memory.device)).all()

    def _output(self, output):
        memory, guards_whole = self._allocate(math.prod(output.shape) * output.dtype.itemsize, output.dtype)
        typed = memory.view(output.dtype)
        if output.transposed:
            typed = typed.view(*output.shape[:-2], output.shape[-1], output.shape[-2]).mT
        else:
            typed = typed.view(output.shape)
        return typed if output.initial is None else typed.copy_(output.initial), guards_whole

    def _ordered(self, op, fields):
        names = self.backend.extension.fields(op)
        assert set(fields) <= set(names)
        return [self.backend.present(fields.get(name)) for name in names]

    def workspace_bytes(self, op, **fields):
        """The plan for meta tensors, so that any size can be asked about."""
        for name, value in fields.items():
            if isinstance(value, torch.Tensor):
                fields[name] = _native.describe(value, address=256, place=self.backend.place)
        return self.backend.extension.plan(op, *self._ordered(op, fields))[1]

    def call(self, op, **fields):
        """Runs an operator. Returns a tensor for each field that is an Output."""
        outputs = [name for name, value in fields.items() if isinstance(value, Output)]
        blank = [name for name in outputs if fields[name].initial is None]
        checks = {}
        for name, value in fields.items():
            if isinstance(value, torch.Tensor | Output):
                fields[name], checks[name] = self._output(value) if name in outputs else self._input(value)
        ordered = self._ordered(op, fields)
        chosen, size = self.backend.extension.plan(op, *ordered)
        assert chosen == self.backend.name
        # Any alignment will do.
        workspace, checks["the workspace"] = self._allocate(size, torch.uint8, lead=3)
        if (
            not self.guard
            and chosen == "sm90"
            and op in ("attention_backward", "slot_scores_backward", "indexer_loss_backward")
        ):
            # initcheck would report spare rows and bulk stores. Any other early read gives NaN.
            workspace.copy_(torch.full((size,), _junk(torch.uint8), dtype=torch.uint8))
        if not self.guard and chosen == "sm90" and op.startswith(("grouped_", "attention_forward")):
            # Nor does it see tensor stores. An element that nothing writes stays NaN.
            for out in (fields[name] for name in blank):
                out.copy_(torch.full(out.shape, math.nan, dtype=out.dtype))
        self.backend.extension.run(op, workspace, *ordered)

        if self.guard:
            whole = torch.stack([check() for check in checks.values()]).tolist()
            assert all(whole), f"{op} wrote out of place: {dict(zip(checks, whole, strict=True))}"
        return {name: fields[name].to(self.home) for name in outputs}

    def skip_unless_typed(self, dtype):
        if dtype not in (*self.backend.dtypes, torch.float8_e4m3fn):
            pytest.skip(f"only the CPU takes {dtype}")

    def _attend(self, op, case, **fields):
        """Skips only where the library does refuse, so that a shape that it comes to take is tested."""
        _, heads, dim = case.q.shape
        if not self.backend.takes_attention(dim, case.d_v, heads=heads, backward=op == "attention_backward"):
            with pytest.raises(NotImplementedError, match="no back end takes this call"):
                self.call(op, **case.inputs(), **fields)
            pytest.skip(f"{self.backend.name} leaves this shape to sm80")
        return self.call(op, **case.inputs(), **fields)

    def forward(self, case):
        tokens, heads, _ = case.q.shape
        self.skip_unless_typed(case.q.dtype)
        out = Output((tokens, heads, case.d_v), case.q.dtype)
        lse = Output((tokens, heads), torch.float32)
        return self._attend("attention_forward", case, out=out, lse=lse)

    def backward(self, case, forward, *, dkv_dtype=None, **options):
        def gradient(pool):
            return None if pool is None else Output(pool.shape, dkv_dtype or pool.dtype)

        return self._attend(
            "attention_backward",
            case,
            **forward,
            **options,
            dout=case.dout,
            dq=Output(case.q.shape, case.q.dtype),
            dkv=gradient(case.kv),
            d_window_kv=gradient(case.window_kv),
            d_sink=None if case.sink is None else Output(case.sink.shape, torch.float32),
        )

    def attention(self, case, **options):
        forward = self.forward(case)
        return forward | self.backward(case, forward, **options)

    def _select(self, op, rows, width, with_scores, **inputs):
        result = self.call(
            op,
            **inputs,
            out_indices=Output((rows, width), torch.int32),
            out_lengths=Output((rows,), torch.int32),
            out_scores=Output((rows, width), torch.float32) if with_scores else None,
        )
        return Selection(*result.values())

    def topk(self, scores, k, lengths=None, *, with_scores=True):
        return self._select("topk", len(scores), k, with_scores, scores=scores, lengths=lengths)

    def indexer_topk(self, case, k, *, with_scores=True):
        self.skip_unless_typed(case.q.dtype)
        return self._select("indexer_topk", len(case.q), k, with_scores, **case.inputs())

    def indexer_scores(self, case):
        self.skip_unless_typed(case.q.dtype)
        scores = Output((len(case.q), len(case.k)), torch.float32)
        return self.call("indexer_scores", **case.inputs(), scores=scores)["scores"]

    def key_ranges(self, tokens, **fields):
        bound = Output((tokens,), torch.int32)
        return tuple(self.call("key_ranges", **fields, starts=bound, ends=bound).values())

    def compact_indices(self, indices, **fields):
        outputs = {
            "out_indices": Output(indices.shape, torch.int32),
            "out_lengths": Output((len(indices),), torch.int32),
        }
        return Selection(*self.call("compact_indices", indices=indices, **fields, **outputs).values())
