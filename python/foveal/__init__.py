"""DeepSeek sparse attention for training: key selection, attention and its gradient, on GPUs and CPUs."""

# PyTorch comes first, so that the extension binds to the OpenMP runtime that it loads and shares its threads.
import torch  # noqa: F401

from ._attention import sparse_attention
from ._C import VERSION as __version__
from ._devices import DeviceInfo, device_info
from ._layouts import KeyRanges, compact_indices, key_ranges
from ._selection import Selection, indexer_scores, indexer_topk, topk

__all__ = [
    "DeviceInfo",
    "KeyRanges",
    "Selection",
    "__version__",
    "compact_indices",
    "device_info",
    "indexer_scores",
    "indexer_topk",
    "key_ranges",
    "sparse_attention",
    "topk",
]
