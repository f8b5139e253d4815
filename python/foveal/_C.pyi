from collections.abc import Callable
from typing import Any

from torch import Tensor, dtype

VERSION: str
CPU: int
OTHER_DEVICE: int
MAX_DIM: int
MAX_TOPK: int
MAX_EXTENT: int
FLOAT32: int
FLOAT16: int
BFLOAT16: int
FLOAT8_E4M3: int
FLOAT8_E5M2: int
FLOAT8_E8M0: int
FLOAT4_E2M1X2: int
UINT8: int
INT32: int
INT64: int

def attach(
    exchange_api: object,
    describe: Callable[[Tensor], tuple[object, ...]],
    current_stream: Callable[[int], int],
    thread_count: Callable[[], int],
    types: tuple[object, ...],
    memory: tuple[object, ...],
    /,
) -> bool: ...
def fields(op: str, /) -> list[str]: ...
def plan(op: str, /, *fields: object) -> tuple[str, int]: ...
def run(op: str, workspace: object, /, *fields: object) -> None: ...
def freeze(op: str, places: bytes, /, *fields: object) -> object: ...
def replay(
    book: tuple[object, ...], otherwise: Callable[..., Any], arguments: tuple[object, ...], /
) -> Any: ...
def empty(like: Tensor, dtype: dtype, /, *shape: int) -> Tensor: ...
def gpu_count() -> int: ...
def describe_device(device: int, /) -> tuple[str, tuple[str, ...], int, int]: ...
