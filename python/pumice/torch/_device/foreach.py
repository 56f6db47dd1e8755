"""The `_foreach_` operators, which optimisers and gradient clipping call. Each is recorded in one native loop."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pumice.torch._device.dispatch import KERNELS, recorder_for
from pumice.torch._lowering import LOWERINGS
from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten

_UNARY = """
    abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal round
    rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
"""


def _operators_of_items() -> Iterator[tuple[str, str]]:
    """Each overload without its prefix, and the operator that takes the same arguments for one tensor of its lists."""
    yield from ((name, name) for name in _UNARY.split())
    for name in ("add", "sub", "mul", "div"):
        yield from ((f"{name}.{kind}", f"{name}.Tensor") for kind in ("List", "Scalar", "ScalarList", "Tensor"))
    for kind in ("Scalar", "ScalarList"):
        yield from ((f"{name}.{kind}", name) for name in ("addcmul", "addcdiv", "clamp_min", "clamp_max"))
        yield from [(f"maximum.{kind}", "clamp_min"), (f"minimum.{kind}", "clamp_max")]
        yield from [(f"lerp.{kind}", "lerp.Scalar"), (f"pow.{kind}", "pow.Tensor_Scalar")]
    yield from [("maximum.List", "maximum"), ("clamp_min.List", "maximum")]
    yield from [("minimum.List", "minimum"), ("clamp_max.List", "minimum")]
    yield from [("lerp.List", "lerp.Tensor"), ("pow.List", "pow.Tensor_Tensor")]


class _ForEach:
    def __init__(self, operator: Any, writer: Any = None) -> None:
        """`writer` is the operator's twin that works in place, if the results go to the first list."""
        self._recorder = recorder_for(operator)
        self._writes = writer is not None
        self._one = writer or operator
        self._schema = operator._schema.arguments

    def __call__(self, *columns: Any, **keywords: Any) -> list[torch.Tensor] | None:
        """A keyword is the operator's next argument."""
        tensors = columns[0]
        if not tensors:
            raise RuntimeError("Tensor list must have at least one tensor.")
        for column in columns:
            if isinstance(column, list) and len(column) != len(tensors):
                raise RuntimeError(
                    f"Tensor lists must have the same number of tensors, got {len(tensors)} and {len(column)}"
                )
        results = self._recorder.for_each((*columns, *keywords.values()), self._writes, self._dispatch)
        if not self._writes:
            return results
        torch.autograd.graph.increment_version(tensors)
        return None

    def _dispatch(self, arguments: list[Any]) -> Any:
        pairs = list(zip(self._schema, arguments, strict=True))
        keywords = {it.name: value for it, value in pairs if it.kwarg_only}
        return self._one(*(value for it, value in pairs if not it.kwarg_only), **keywords)


def _overload(name: str, suffix: str = "") -> Any:
    packet, dot, overload = name.partition(".")
    try:
        return operator_named(f"{packet}{suffix}{dot}{overload}")
    except AttributeError:  # as for `_foreach_sub.Tensor`
        return None


def _norms(for_each: _ForEach, tensors: Sequence[torch.Tensor], order: Any = 2, dtype: Any = None) -> Any:
    return for_each(tensors, order, None, False, dtype)


def kernels() -> Iterator[tuple[Any, Any]]:
    """PyTorch's own loops serve the rest, through its dispatcher."""
    for name, item in _operators_of_items():
        if (operator := operator_named(item)) not in LOWERINGS or operator in KERNELS:
            continue
        if functional := _overload(f"_foreach_{name}"):
            yield functional, _ForEach(operator)
        if (in_place := _overload(f"_foreach_{name}", "_")) and (writer := _in_place(item)):
            yield in_place, _ForEach(operator, writer)
    yield aten._foreach_norm.Scalar, functools.partial(_norms, _ForEach(aten.linalg_vector_norm.default))


def _in_place(name: str) -> Any:
    twins = {
        "maximum": "clamp_min.Tensor",
        "minimum": "clamp_max.Tensor",
        "pow.Tensor_Scalar": "pow.Scalar",
        "pow.Tensor_Tensor": "pow.Tensor",
    }
    return _overload(twins.get(name, name), "_")
