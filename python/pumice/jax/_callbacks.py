"""Calls from a running program back to Python, such as `pure_callback` and `debug.print` make.

They are lowered by JAX's own rules for the CPU, to custom calls that name their functions by an index. There that is a
place in the executable's list, which no plugin is shown. Here it is a key of one table for the whole process.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core

from pumice._errors import Error


@dataclasses.dataclass(eq=False)
class _Callback:
    function: Callable[..., Sequence[Any]]
    operands: Sequence[Any]
    is_ordered: bool
    """If so, the function also takes and gives a token, before all else."""

    def __call__(self, *operands: bytes) -> list[bytes]:
        arrays = [_array_of(*pair) for pair in zip(self.operands, operands, strict=True)]
        results = self.function(None, *arrays)[1:] if self.is_ordered else self.function(*arrays)
        return [_bytes_of(result) for result in results]


def _array_of(aval: Any, elements: bytes) -> np.ndarray[Any, Any]:
    aval = core.physical_aval(aval)  # which for keys is that of their bits
    dtype = np.bool_ if aval.dtype == jax.dtypes.float0 else aval.dtype
    return np.frombuffer(elements, dtype).reshape(aval.shape)


def _bytes_of(array: np.ndarray[Any, Any]) -> bytes:
    return bytes(math.prod(array.shape)) if array.dtype == jax.dtypes.float0 else array.tobytes()


# Each lives as long as what JAX has lowered or compiled with it.
_table: weakref.WeakValueDictionary[int, _Callback] = weakref.WeakValueDictionary()
_indices = itertools.count()


def dispatch(index: int, *operands: bytes) -> list[bytes]:
    """What the library calls, with each operand's elements."""
    callback = _table.get(index)
    if callback is None:
        raise Error("the program calls back to a Python function that no longer exists")
    return callback(*operands)


class _OneFunction:
    """Stands in for a module's list while a rule appends one function, and takes the last place for its index."""

    def __init__(self) -> None:
        self.index = next(_indices)
        self.function: Callable[..., Any] | None = None

    def append(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __len__(self) -> int:
        return self.index + 1


def adapted(cpu_rule: Callable[..., Any]) -> Callable[..., Any]:
    """A lowering rule for Pumice's platform."""

    def rule(context: Any, *operands: Any, **parameters: Any) -> Any:
        place = _OneFunction()
        module = context.module_context.replace(platforms=("cpu",), backend=None, host_callbacks=place)
        as_cpu = context.replace(module_context=module, platforms=None)
        results = cpu_rule(as_cpu, *operands, **parameters)
        if as_cpu.tokens_out is not None:
            context.set_tokens_out(as_cpu.tokens_out)
        if place.function:
            _table[place.index] = callback = _Callback(place.function, context.avals_in, as_cpu.tokens_out is not None)
            context.module_context.add_host_callback(callback)
        return results

    return rule
