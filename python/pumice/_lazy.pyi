"""The PyTorch device's values, recording and traces, as src/python/lazy/bindings.cpp binds them.

The headers beside that file describe each function.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import torch

from pumice._native import Array, DType, Model, Profile

_Layout: TypeAlias = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]

def connect_to_pytorch(tensor_class: type, samples: list[tuple[torch.Tensor, DType | None]], /) -> None: ...

@final
class Lazy:
    """A row-major tensor. It waits for a recorded call until that has run, and then has `array`, `host` or both.

    If it depends on an index that was out of range, it has only a `failure`, which says so.
    """

    array: Array | None
    host: torch.Tensor | None
    channels: int
    def __new__(cls, dtype: torch.dtype, shape: Sequence[int], /) -> Lazy: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def is_waiting(self) -> bool: ...
    @property
    def failure(self) -> str | None: ...
    def fail(self, failure: str, /) -> None: ...
    def weak(self) -> WeakLazy: ...
    def is_small_integer_work(self, max_calls: int, max_bytes: int, /) -> bool: ...

@final
class WeakLazy:
    def __call__(self) -> Lazy | None: ...

@final
class Cell:
    """What a storage holds now: one value, whose elements lie in it as `layout` says. Views share their base's cell."""

    nbytes: int
    @property
    def value(self) -> Lazy | None: ...
    @property
    def layout(self) -> _Layout | None: ...
    def restore(self, value: Lazy | None, layout: _Layout | None) -> None: ...
    def replace(self, expected: Lazy, value: Lazy, layout: _Layout, /) -> None:
        """Unless another thread has written to it meanwhile."""
    def tensor(self, layout: _Layout, /) -> torch.Tensor:
        """One with a new storage, which holds this cell too."""

def cell_at(address: int, /) -> Cell | None: ...
def cell_of(tensor: torch.Tensor, /) -> Cell: ...

class Kind(enum.Enum):
    other = 0
    view = 1
    batched_matmul = 2
    convolution = 3

class Signature:
    def __init__(self, form: object, sizes: Sequence[int], layouts: Sequence[_Layout | None], kind: Kind) -> None: ...

class Tape:
    on_full: Callable[[], None]
    on_piece: Callable[[], None]
    read_slowly: Callable[[torch.Tensor], Lazy]
    view_signature: Callable[[_Layout, tuple[int, ...], tuple[int, ...], int], Signature]
    calls: int
    bytes: int
    max_calls: int
    max_bytes: int
    piece_calls: int
    keeps_overwritten: bool
    @property
    def calls_ever(self) -> int: ...
    def record(
        self, signature: Signature, inputs: Sequence[Lazy], numbers: Sequence[float] = ()
    ) -> list[Lazy | None]: ...
    def store(self, cell: Cell, value: Lazy, layout: _Layout, /) -> None: ...
    def allocate(self, layout: _Layout, value: Lazy | None = None) -> torch.Tensor: ...
    def read(self, tensor: torch.Tensor, /) -> Lazy: ...
    def try_to_replace(self, tensor: torch.Tensor, value: Lazy, /) -> bool: ...
    def waiting_values(self) -> list[Lazy]: ...
    def waiting_images(self) -> list[Cell]: ...
    def overwritten(self) -> list[tuple[Cell | None, Lazy, _Layout]]: ...
    def lengths(self) -> tuple[int, int]:
        """Of the lists of cells that wait, and of those that were overwritten."""
    def forget(self, waiting: int, overwritten: int, /) -> None: ...
    def trace(self, more: Sequence[Lazy], /) -> Trace:
        """Of the values that wait in cells, and these."""

class Recorder:
    def __init__(
        self,
        tape: Tape,
        parameters: list[tuple[str, Any, bool]],
        get_default_dtype: Callable[[], torch.dtype],
        gives_list: bool,
        is_random: bool,
        checks_indices: bool,
        prefers_constants: bool,
        is_anchor: bool,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def record(self, args: Sequence[Any], kwargs: dict[str, Any], /) -> tuple[Sequence[Any], list[Any]] | None:
        """The results' layouts and values, or nothing if this use of the operator cannot be lowered."""
    def for_each(
        self, columns: tuple[Any, ...], writes: bool, otherwise: Callable[[list[Any]], Any], /
    ) -> list[torch.Tensor]: ...

@final
class Viewer:
    def __init__(
        self, reinterpret: Callable[..., Any], is_inference: Callable[..., bool], is_inference_mode: Callable[[], bool]
    ) -> None: ...
    def as_strided(
        self, tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None, /
    ) -> torch.Tensor | None: ...
    def view(self, tensor: torch.Tensor, shape: Sequence[int], /) -> torch.Tensor | None: ...

@final
class PackedStructure:
    def unpack(self) -> tuple[Any, Any, Any]: ...

@final
class Summary:
    structure: PackedStructure
    sizes: list[int]
    numbers: list[float]
    def leaf_shapes(self) -> list[tuple[int, ...]]: ...

@final
class Trace:
    structure: PackedStructure
    roots: list[Lazy]
    leaves: list[Lazy]
    def __init__(self, wanted: Sequence[Lazy], /) -> None: ...
    def __bool__(self) -> bool: ...
    def summary(self) -> Summary: ...

def spoil(values: Sequence[Lazy], /) -> None: ...

@final
class Completion:
    def wait(self) -> None: ...

@final
class CompiledTrace:
    def __init__(
        self, model: Model, leaders: list[int], constants: list[tuple[int, float]], vectors: list[list[int]], /
    ) -> None: ...
    def suits(self, trace: Trace, /) -> bool: ...
    def run(self, trace: Trace, waits: bool, may_donate: bool, /) -> Completion: ...
    def profile(self, trace: Trace, may_donate: bool, /) -> Profile: ...
