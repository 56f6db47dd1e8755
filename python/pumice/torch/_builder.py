"""The library's graph builder, with PyTorch's element types. src/formats/recipe/vocabulary.cpp lists its functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from pumice import _native
from pumice._errors import UnsupportedError
from pumice.torch import _tensors


class Builder:
    def __init__(self, draft: _native.Draft) -> None:
        self._draft = draft

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *error: object) -> None:
        del self._draft  # it dies with the call, but a traceback keeps values alive

    def call(self, name: str, *arguments: Any) -> Any:
        return self.wrap(self._draft.call(name, arguments))

    def wrap(self, result: Any) -> Any:
        if type(result) is _native.ValueId:
            return Value(self, result)
        if type(result) is list:
            return [self.wrap(item) for item in result]
        return Symbolic(self, result) if type(result) is _native.SizeId else result

    def constant(self, tensor: torch.Tensor) -> Value:
        return self.wrap(self._draft.constant(_tensors.elements(tensor), native(tensor.dtype)))

    def value(self, operand: Operand, dtype: torch.dtype) -> Value:
        """A tensor or a number, as a tensor of `dtype`."""
        if isinstance(operand, Value):
            return operand.to(dtype)
        if isinstance(operand, complex):
            raise UnsupportedError("complex numbers are not supported")
        if isinstance(operand, Symbolic):
            return self.call("integer", native(dtype), operand)
        if dtype is torch.bool:
            operand = bool(operand)
        if dtype.is_floating_point or isinstance(operand, float):
            return self.call("real", native(dtype), float(operand))
        return self.call("integer", native(dtype), (operand + 2**63) % 2**64 - 2**63)

    def full(self, shape: Sequence[Size], operand: Operand, dtype: torch.dtype) -> Value:
        return self.value(operand, dtype).broadcast_to(shape)

    def iota(self, count: Size) -> Value:
        return self.call("iota", count)

    def require_at_most(self, a: Size, b: Size, complaint: str) -> None:
        self.call("require_at_most", a, b, complaint)


def native(dtype: torch.dtype) -> _native.DType:
    if dtype not in _tensors.NATIVE:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _tensors.NATIVE[dtype]


class Symbolic:
    """A size that differs from call to call. `==` is false where equality cannot be proved.

    Anything that needs the number itself, such as `int()` or a `<` that could go either way, has the graph compiled
    for each call's exact sizes.
    """

    __slots__ = ("builder", "id")

    def __init__(self, builder: Builder, identity: _native.SizeId) -> None:
        self.builder = builder
        self.id = identity

    def _combine(self, name: str, a: Size, b: Size) -> Size:
        return self.builder.call(name, a, b) if isinstance(a, Size) and isinstance(b, Size) else NotImplemented

    def __add__(self, other: Size) -> Size:
        return self._combine("add_sizes", self, other)

    def __mul__(self, other: Size) -> Size:
        return self._combine("multiply_sizes", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return self._combine("divide_sizes", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return self._combine("divide_sizes", other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and other.id.index == self.id.index

    def __hash__(self) -> int:
        return self.id.index

    def __le__(self, other: Size) -> bool:
        if self.builder.call("is_at_most", other + 1, self):
            return False
        return self.builder.call("is_at_most", self, other) or int(self) <= int(other)

    def __lt__(self, other: Size) -> bool:
        return self + 1 <= other

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        return self.builder.call("require_static", self)


Size: TypeAlias = int | Symbolic


def _binary(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        operands = (self, other if isinstance(other, Value) else self.like(other))
        return self.builder.call("elementwise", name, operands[::-1] if swapped else operands)

    return apply


class Value:
    """A tensor in a graph under construction. The tensors of an operation share a type, which numbers take too."""

    def __init__(self, builder: Builder, identity: _native.ValueId) -> None:
        self.builder = builder
        self.id = identity
        self._narrower: Value | None = None

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return _tensors.TORCH[self.call("dtype")]

    @functools.cached_property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.call("shape"))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    def call(self, name: str, *arguments: Any) -> Any:
        return self.builder.call(name, self, *arguments)

    def map(self, name: str, *others: Operand) -> Value:
        """Applies one of the scalar operations of src/graph/scalar_op.hpp."""
        return self.builder.call("elementwise", name, (self, *map(self.like, others)))

    def like(self, operand: Operand) -> Value:
        return self.builder.value(operand, self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype is self.dtype:
            return self
        if self._narrower is not None and dtype is torch.int32:
            return self._narrower
        result: Value = self.call("cast", native(dtype))
        if (self.dtype, dtype) == (torch.int32, torch.int64):
            result._narrower = self  # positions are i32, and PyTorch's i64 for them need never be stored
        return result

    def widen(self) -> Value:
        return self.to(widened(self.dtype))

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    equals, minimum, maximum = _binary("equal"), _binary("min"), _binary("max")

    def __neg__(self) -> Value:
        return self.map("neg")

    def __invert__(self) -> Value:
        return self.map("not")

    def __abs__(self) -> Value:
        return self.map("abs")

    def __matmul__(self, other: Value) -> Value:
        return self.call("matmul", other)

    def __bool__(self) -> bool:
        raise TypeError("a value in a graph is neither true nor false")

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def select(self, a: Operand, b: Operand) -> Value:
        """`a` where this is true, and else `b`. One of them is a tensor."""
        typed = a if isinstance(a, Value) else b
        assert isinstance(typed, Value)
        return self.builder.call("elementwise", "select", (self, typed.like(a), typed.like(b)))

    def reshape(self, shape: Sequence[Size]) -> Value:
        return self.call("reshape", shape)

    def broadcast_to(self, shape: Sequence[Size]) -> Value:
        return self.call("broadcast_to", shape)

    def permute(self, axes: Sequence[int]) -> Value:
        return self.call("transpose", axes)

    def move(self, source: int, destination: int) -> Value:
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.permute(axes)

    def replace_axes(self, first: int, end: int, sizes: Sequence[Size]) -> Value:
        return self.reshape((*self.shape[:first], *sizes, *self.shape[end:]))

    def along(self, axis: int, rank: int) -> Value:
        """Adds axes of size 1 on both sides, so that the first axis becomes `axis` of `rank`."""
        return self.reshape((1,) * axis + self.shape + (1,) * (rank - axis - self.rank))

    def without(self, axes: Sequence[int]) -> Value:
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def narrow(self, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        ranges: list[tuple[Size, Size, int]] = [(0, size, 1) for size in self.shape]
        ranges[axis] = (start, count, step)
        return self.call("slice", ranges)

    def pad(self, axis: int, before: Size, after: Size) -> Value:
        """Adds zeros, or crops where an amount is negative."""
        sides = [[amount if other == axis else 0 for other in range(self.rank)] for amount in (before, after)]
        return self.call("pad_or_crop", *sides, self.like(0))

    def positions(self, axis: int) -> Value:
        """Each element's position along `axis`, as i32, in a shape that broadcasts with this one."""
        return self.builder.iota(self.shape[axis]).along(axis % self.rank, self.rank)

    def reduce(self, operation: str, axes: Sequence[int]) -> Value:
        """The result keeps `axes`, with size 1."""
        return self.builder.call("reduce", operation, self, axes)

    def sum(self, axes: Sequence[int]) -> Value:
        return self.reduce("add", axes)

    def mean(self, axes: Sequence[int]) -> Value:
        return self.call("mean", axes)


class Number(Value):
    """A Python number that is passed with each call. Like one, it yields to tensors in type promotion."""


Operand: TypeAlias = Value | Symbolic | bool | int | float


def product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
