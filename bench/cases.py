"""The shapes and id patterns that the benchmark runs."""

from dataclasses import dataclass, replace

import torch

OPERATORS = (
    "forward",
    "backward",
    "indexer_topk",
    "indexer_scores",
    "topk",
    "mass",
    "loss",
    "loss_backward",
    "dense_loss",
    "compress",
    "compress_backward",
    "wgrad",
    "matmul",
    "dgrad",
    "quantize",
    "mlp",
    "host",
)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
KI = 1024


@dataclass(frozen=True, kw_only=True)
class Case:
    """The queries are the last `tokens` of a causal sequence of `keys` tokens. A size of 0 does not apply."""

    op: str
    tokens: int
    keys: int
    heads: int = 0
    dim: int = 0
    topk: int = 0
    index_heads: int = 0
    """Beside the attention's `heads`."""
    dtype: str = "bf16"
    pattern: str = ""
    deterministic: bool = False
    """Also time the backward under `torch.use_deterministic_algorithms`."""
    host: bool = False
    """Time the host's share of the call."""

    @property
    def group(self) -> str:
        return "host" if self.host else self.op

    @property
    def label(self) -> str:
        sizes = {"T": self.tokens, "N": self.keys, "H": self.heads, "D": self.dim, "K": self.topk}
        sizes["Hi"] = self.index_heads
        words = [
            f"{axis}{size // KI}K" if axis in "TN" and size % KI == 0 else f"{axis}{size}"
            for axis, size in sizes.items()
            if size
        ]
        return " ".join(filter(None, [self.op if self.host else "", *words, self.dtype, self.pattern]))


@dataclass(frozen=True, kw_only=True)
class CompressorCase(Case):
    """One document, whose entries have `dim` channels."""

    keys: int = 0
    ratio: int
    overlap: bool = False

    @property
    def label(self) -> str:
        return f"{super().label} ratio{self.ratio}" + " overlap" * self.overlap


def _compressor(tokens: int) -> list[Case]:
    """CSA's keys, its indexer's, HCA's, and a shape that nothing is tuned for."""
    csa = CompressorCase(op="compress", tokens=tokens, dim=512, ratio=4, overlap=True)
    odd = replace(csa, tokens=tokens // 3, dim=208, ratio=12, dtype="fp16")
    cases = [csa, replace(csa, dim=128), replace(csa, ratio=128, overlap=False), odd]
    return [*cases, *(replace(case, op="compress_backward") for case in cases)]


@dataclass(frozen=True, kw_only=True)
class ExpertCase(Case):
    """A layer of weights [experts, outputs, inputs]. An expert has `tokens` on average."""

    keys: int = 0
    layer: str
    experts: int
    outputs: int
    inputs: int

    @property
    def label(self) -> str:
        sizes = f"E{self.experts} {self.outputs}x{self.inputs} t{self.tokens}"
        return f"{self.layer} {sizes} {self.dtype} {self.pattern}"


# The hidden size, an expert's width, and the experts on one GPU.
_EXPERT_MODELS = {
    "v3": (7168, 2048, 8),
    "v4-flash": (4096, 2048, 8),
    "v4-pro": (7168, 3072, 8),
    "glm5": (6144, 2048, 8),
    "qwen3": (2048, 768, 32),
}


def _expert_products(layers: list[ExpertCase]) -> list[Case]:
    """Weights are quantised again for the data gradient, so in FP4 and FP8 that is a `matmul`."""
    forward = [replace(case, op="matmul") for case in layers]
    return [*layers, *forward, *(replace(case, op="dgrad") for case in layers if case.dtype in DTYPES)]


def _expert_layers(steps: list[ExpertCase]) -> list[Case]:
    """A step's `outputs` is an expert's width. The last step's tensors are also quantised alone."""
    formats = ("nvfp4", "mxfp8")
    uses = ("tokens", "features", "weights", "transposed", "expanding")
    alone = replace(steps[-1], op="quantize", outputs=steps[-1].tokens)
    return [
        *(replace(alone, layer=use, dtype=dtype) for use in uses for dtype in formats),
        *(replace(step, dtype=dtype) for step in steps for dtype in ("bf16", *formats)),
    ]


def _gpu_expert_layers() -> list[Case]:
    step = ExpertCase(op="mlp", layer="", experts=0, outputs=0, inputs=0, tokens=2048, pattern="skewed")
    return _expert_layers(
        [
            replace(step, layer=model, experts=experts, outputs=width, inputs=hidden)
            for model in ("qwen3", "v4-flash", "v3")
            for hidden, width, experts in [_EXPERT_MODELS[model]]
        ]
    )


def _gpu_experts() -> list[Case]:
    layers = [
        ExpertCase(
            op="wgrad",
            layer=f"{model} {layer}",
            experts=experts,
            outputs=outputs,
            inputs=inputs,
            tokens=tokens,
            dtype=dtype,
            pattern=pattern,
        )
        for model, (hidden, width, experts) in _EXPERT_MODELS.items()
        for layer, outputs, inputs in (("fc1", 2 * width, hidden), ("fc2", hidden, width))
        for tokens in (256, 2048, 8192)
        for pattern in ("even", "skewed")
        for dtype in ("bf16", "nvfp4", "mxfp8")
    ]
    odd = replace(
        layers[0], layer="untuned", experts=21, outputs=2920, inputs=1504, tokens=640, pattern="skewed"
    )
    wgrads = [
        replace(layers[0], layer="deep", tokens=4096),
        replace(layers[0], layer="shallow", experts=32, inputs=4096),
    ]
    return [
        *_expert_products([*layers, *(replace(odd, dtype=dtype) for dtype in ("bf16", "mxfp4"))]),
        *wgrads,
    ]


def _cpu_experts() -> list[Case]:
    qwen = ExpertCase(
        op="wgrad", layer="qwen3 fc1", experts=4, outputs=1536, inputs=2048, tokens=256, pattern="skewed"
    )
    tiny = replace(qwen, layer="tiny", outputs=40, inputs=96, tokens=128)
    return _expert_products(
        [replace(case, dtype=dtype) for case in (qwen, tiny) for dtype in ("bf16", "nvfp4", "mxfp8")]
    )


def _both_ways(forward: list[Case]) -> list[Case]:
    return [*forward, *(replace(case, op="backward") for case in forward)]


def _loss(attention: list[Case], indexers: list[Case]) -> list[Case]:
    return [
        *(replace(case, op="mass") for case in attention),
        *(replace(case, op=op, dim=128) for op in ("loss", "loss_backward") for case in indexers),
    ]


def _host() -> list[Case]:
    return [
        Case(op="forward", tokens=1, keys=256, heads=16, dim=64, topk=16, pattern="chance", host=True),
        Case(op="indexer_topk", tokens=1, keys=256, heads=4, topk=16, host=True),
        Case(op="topk", tokens=1, keys=256, topk=16, dtype="fp32", host=True),
    ]


def _dense_losses() -> list[Case]:
    glm = Case(op="dense_loss", tokens=8 * KI, keys=8 * KI, heads=64, dim=576, index_heads=32)
    packed = replace(glm, tokens=64 * KI, keys=64 * KI, pattern="packed")
    return [
        glm,
        replace(glm, pattern="lse"),
        replace(glm, tokens=2 * KI, keys=128 * KI),
        replace(glm, tokens=2 * KI, keys=128 * KI, pattern="lse"),
        replace(glm, tokens=2 * KI, keys=32 * KI, heads=128, index_heads=64, pattern="lse"),
        packed,
        replace(packed, pattern="packed+max_keys"),
        replace(glm, tokens=3001, keys=20011, heads=20, dim=192, index_heads=24, dtype="fp16"),
    ]


def gpu_cases() -> list[Case]:
    glm = Case(op="forward", tokens=4 * KI, keys=32 * KI, heads=64, dim=576, topk=2048, pattern="chance")
    attention = [
        replace(glm, keys=8 * KI, deterministic=True),
        replace(glm, deterministic=True),
        replace(glm, keys=128 * KI, deterministic=True),
        replace(glm, heads=128, dim=512, topk=1152, deterministic=True),
        replace(glm, dim=512, topk=640, deterministic=True),
        *(replace(glm, pattern=pattern) for pattern in ("overlap40", "overlap90", "window", "unsorted")),
        *(replace(glm, keys=128 * KI, pattern=pattern) for pattern in ("overlap40", "overlap90")),
        replace(glm, tokens=32 * KI),
        *(replace(glm, heads=heads) for heads in (32, 16, 8)),
        replace(glm, heads=16, pattern="overlap90", deterministic=True),
        # Shapes that nothing is tuned for.
        replace(glm, tokens=3001, keys=20011, heads=48, topk=1000, dtype="fp16"),
        replace(glm, tokens=5000, keys=9000, heads=20, dim=192, topk=333),
    ]
    select = Case(op="indexer_topk", tokens=4 * KI, keys=32 * KI, heads=32, topk=2048, dtype="fp8")
    top = replace(select, op="topk", heads=0, dtype="fp32")
    return [
        *_both_ways(attention),
        replace(select, dtype="bf16"),
        replace(select, heads=64),
        replace(select, keys=128 * KI),
        replace(select, tokens=128 * KI, keys=128 * KI),
        replace(select, heads=64, topk=512),
        replace(select, tokens=3001, keys=20011, heads=24, topk=1000, dtype="fp16"),
        replace(select, op="indexer_scores", heads=64, topk=0),
        top,
        replace(top, keys=128 * KI),
        replace(top, tokens=3001, keys=20011, topk=1000, dtype="bf16"),
        *_loss(
            [*attention[:5], attention[-2]],
            [
                replace(glm, heads=32, deterministic=True),
                replace(glm, heads=32, tokens=16 * KI, keys=128 * KI),
                *(
                    replace(glm, heads=32, pattern=pattern)
                    for pattern in ("overlap40", "overlap90", "window")
                ),
                replace(glm, topk=512, deterministic=True),
                replace(glm, tokens=3001, keys=20011, heads=24, topk=1000, dtype="fp16", pattern="unsorted"),
            ],
        ),
        *_compressor(128 * KI),
        *_gpu_experts(),
        *_dense_losses(),
        *_gpu_expert_layers(),
        *_host(),
    ]


def cpu_cases() -> list[Case]:
    glm = Case(op="forward", tokens=64, keys=8 * KI, heads=64, dim=576, topk=2048, pattern="chance")
    small = replace(glm, tokens=KI, keys=KI, heads=8, dim=64, topk=128, dtype="fp32")
    attention = [
        replace(glm, dtype="fp32"),
        glm,
        replace(glm, heads=16, dtype="fp32", pattern="overlap90"),
        replace(glm, dim=512, topk=640, dtype="fp32", pattern="window"),
        small,
        replace(small, tokens=101, keys=999, heads=20, dim=192, topk=77, pattern="unsorted"),
    ]
    select = Case(op="indexer_topk", tokens=128, keys=8 * KI, heads=32, topk=2048, dtype="fp32")
    top = Case(op="topk", tokens=512, keys=32 * KI, topk=2048, dtype="fp32")
    dense = Case(op="dense_loss", tokens=128, keys=4 * KI, heads=64, dim=576, index_heads=32)
    return [
        *_both_ways(attention),
        select,
        replace(select, dtype="bf16"),
        replace(select, heads=64, dtype="fp8"),
        replace(select, tokens=101, keys=999, heads=5, topk=77),
        replace(select, op="indexer_scores", topk=0),
        replace(select, op="indexer_scores", tokens=101, keys=999, heads=5, topk=0),
        top,
        replace(top, tokens=101, keys=999, topk=77),
        *_loss([glm, small], [replace(glm, heads=32), replace(glm, heads=32, dtype="fp32"), small]),
        *_compressor(8 * KI),
        *_cpu_experts(),
        dense,
        replace(dense, pattern="lse"),
        replace(dense, dtype="fp32"),
        replace(dense, tokens=101, keys=999, heads=20, dim=192, index_heads=5, dtype="fp32"),
        *_expert_layers(
            [ExpertCase(op="mlp", layer="small", experts=3, outputs=128, inputs=256, tokens=256)]
        ),
        *_host(),
    ]
