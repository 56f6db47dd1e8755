"""Reductions, running totals and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from pumice.torch._builder import Size, Value, product
from pumice.torch._lowering.table import Site, Trait, along_one_axis, axes_of, lowers

Dims = int | Sequence[int] | None


def _finish(result: Value, axes: Sequence[int], keeps: bool) -> Value:
    return result if keeps else result.without(axes)


def _reduce(operation: str, site: Site, x: Value, dims: Dims = None, keeps: bool = False, *_: Any) -> Value:
    axes = axes_of(x, dims)
    x = site.wide(x.to(site.dtype))
    return _finish(x.mean(axes) if operation == "mean" else x.reduce(operation, axes), axes, keeps)


def _test(operation: str, site: Site, x: Value, dims: Dims = None, keeps: bool = False) -> Value:
    axes = [] if dims in ([], ()) else axes_of(x, dims)
    found = (x.to(torch.bool) ^ (operation == "all")).to(torch.int32).reduce("max", axes) > 0
    return _finish(found ^ (operation == "all"), axes, keeps)


def _position(operation: str, x: Value, axis: int) -> Value:
    return x.builder.call(
        "position_of_extreme", operation, x.to(torch.int32) if x.dtype is torch.bool else x, axis, False
    )


def _extreme(operation: str, site: Site, x: Value, dim: int, keeps: bool) -> tuple[Value, Value]:
    return _reduce(operation, site, x, dim, keeps), _extreme_position(operation, site, x, dim, keeps)


def _extreme_position(operation: str, site: Site, x: Value, dim: int | None, keeps: bool) -> Value:
    if dim is None or x.rank == 0:
        return _position(operation, x.reshape([x.count]), 0).reshape([1] * x.rank if keeps else [])
    return _finish(_position(operation, x, dim), [dim % x.rank], keeps)


def _accumulate(operation: str, site: Site, x: Value, axis: int, *_: Any) -> Value:
    return site.builder.call("accumulate", operation, site.wide(x.to(site.dtype)), axis, False)


def _running_extreme(operation: str, site: Site, x: Value, axis: int) -> tuple[Value, Value]:
    values = _accumulate(operation, site, x, axis)
    reached = (values.equals(site.wide(x)) | x.is_nan()).select(x.positions(axis), 0)
    return values, site.builder.call("accumulate", "max", reached, axis, False)


for _operation, _names in {"add": "sum.dim_IntList", "mul": "prod.dim_int", "mean": "mean.dim"}.items():
    lowers(_names)(functools.partial(_reduce, _operation))
for _operation, _names in {"add": "sum", "mul": "prod", "mean": "mean"}.items():
    lowers(_names)(functools.partial(lambda operation, site, x, _: _reduce(operation, site, x), _operation))
for _operation, _names in {"add": "cumsum", "mul": "cumprod"}.items():
    lowers(_names)(along_one_axis(functools.partial(_accumulate, _operation)))
for _operation in ("any", "all"):
    lowers(f"{_operation} {_operation}.dim {_operation}.dims")(functools.partial(_test, _operation))
for _operation in ("min", "max"):
    lowers(f"{_operation} a{_operation}")(functools.partial(_reduce, _operation))
    lowers(f"{_operation}.dim")(functools.partial(_extreme, _operation))
    lowers(f"arg{_operation}")(functools.partial(_extreme_position, _operation))
    lowers(f"cum{_operation}")(along_one_axis(functools.partial(_running_extreme, _operation)))


@lowers("var_mean.correction", Trait.PLAIN_NUMBERS)
def var_mean(site: Site, x: Value, dims: Dims, correction: float | None, keeps: bool) -> tuple[Value, Value]:
    x, axes = x.widen(), axes_of(x, dims)
    mean = x.mean(axes)
    deviation = x - mean
    freedom = x.like(product([x.shape[axis] for axis in axes])) - (1 if correction is None else correction)
    return _finish((deviation * deviation).sum(axes) / freedom.maximum(0), axes, keeps), _finish(mean, axes, keeps)


@lowers("var.correction", Trait.PLAIN_NUMBERS)
def var(site: Site, *arguments: Any) -> Value:
    return var_mean(site, *arguments)[0]


@lowers("std_mean.correction", Trait.PLAIN_NUMBERS)
def std_mean(site: Site, *arguments: Any) -> tuple[Value, Value]:
    variance, mean = var_mean(site, *arguments)
    return variance.map("sqrt"), mean


@lowers("std.correction", Trait.PLAIN_NUMBERS)
def std(site: Site, *arguments: Any) -> Value:
    return std_mean(site, *arguments)[0]


def norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    if math.isinf(order):
        return abs(x).reduce("max" if order > 0 else "min", axes)
    if order == 0:
        return (~x.equals(0)).to(x.dtype).sum(axes)
    return abs(x).call("power", x.like(order)).sum(axes).call("power", x.like(1 / order))


@lowers("linalg_vector_norm", Trait.PLAIN_NUMBERS)
def vector_norm(site: Site, x: Value, order: float, dims: Dims, keeps: bool, _: object) -> Value:
    axes = axes_of(x, dims)
    return _finish(norm(site.wide(x), order, axes), axes, keeps)


@lowers("_cdist_forward")
def distances(site: Site, a: Value, b: Value, order: float, _: object) -> Value:
    gaps = a.widen().replace_axes(a.rank - 1, a.rank - 1, [1]) - b.widen().replace_axes(b.rank - 2, b.rank - 2, [1])
    return norm(gaps, order, [gaps.rank - 1]).without([gaps.rank - 1])


@lowers("logsumexp")
def logsumexp(site: Site, x: Value, dims: Dims, keeps: bool) -> Value:
    axes = axes_of(x, dims)
    return _finish(site.wide(x).call("log_sum_exp", axes), axes, keeps)


@lowers("sort")
@along_one_axis
def sort(site: Site, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    order = x.call("argsort", axis, descending)
    return x.call("gather_elements", order, axis), order


@lowers("sort.stable")
def stable_sort(site: Site, x: Value, _: object, dim: int, descending: bool) -> Any:
    return sort(site, x, dim, descending)


@along_one_axis
def _top(site: Site, x: Value, axis: int, count: Size, greatest: bool) -> list[Value]:
    return x.call("top_k", axis, count, greatest)


@lowers("topk")
def topk(site: Site, x: Value, count: Size, dim: int, greatest: bool, _: bool) -> Any:
    return _top(site, x, dim, count, greatest)


@lowers("kthvalue")
def kthvalue(site: Site, x: Value, k: Size, dim: int, keeps: bool) -> Any:
    ranked = sort(site, x, dim, False)
    return [_finish(part.narrow(dim, k - 1, 1), [dim % x.rank], keeps) for part in ranked] if x.rank else ranked


@lowers("median.dim")
def median(site: Site, x: Value, dim: int, keeps: bool, skips_nan: bool = False) -> Any:
    ranked = sort(site, x, dim, False)
    if x.rank == 0:
        return ranked
    numbers = x.equals(x).to(torch.int32).sum([dim])  # NaNs are sorted last
    middle = (numbers - 1).maximum(0) / 2
    place = middle if skips_nan else (numbers < x.shape[dim]).select(numbers, middle)
    return [_finish(part.call("gather_elements", place, dim), [dim % x.rank], keeps) for part in ranked]


@lowers("median")
def overall_median(site: Site, x: Value, skips_nan: bool = False) -> Value:
    return site.wide(math.nan) if x.count == 0 else median(site, x.reshape([x.count]), 0, False, skips_nan)[0]


lowers("nanmedian.dim")(functools.partial(median, skips_nan=True))
lowers("nanmedian")(functools.partial(overall_median, skips_nan=True))
