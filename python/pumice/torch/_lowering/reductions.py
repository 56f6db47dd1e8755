"""Reductions, running totals and sorting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Combine, Value
from pumice._native import DType
from pumice.torch._builder import Size, product
from pumice.torch._lowering.table import Site, Trait, along_one_axis, axes_of, lowers

Dims = int | Sequence[int] | None


def _finish(result: Value, axes: Sequence[int], keeps: bool) -> Value:
    return result if keeps else result.without(axes)


def _reduce(combine: Combine, site: Site, x: Value, dims: Dims = None, keeps: bool = False, *_: Any) -> Value:
    axes = axes_of(x, dims)
    return _finish(site.wide(x.to(site.dtype)).reduce(combine, axes), axes, keeps)


def _mean(site: Site, x: Value, dims: Dims = None, keeps: bool = False, *_: Any) -> Value:
    axes = axes_of(x, dims)
    return _finish(site.wide(x.to(site.dtype)).mean(axes), axes, keeps)


def _over_all_axes(lowering: Callable[[Site, Value], Value], site: Site, x: Value, _dtype: object) -> Value:
    return lowering(site, x)


def _test(wants_all: bool, site: Site, x: Value, dims: Dims = None, keeps: bool = False) -> Value:
    axes = [] if dims in ([], ()) else axes_of(x, dims)
    found = (x.to(DType.bool) ^ wants_all).to(DType.i32).reduce(Combine.max, axes) > 0
    return _finish(found ^ wants_all, axes, keeps)


def _position(combine: Combine, x: Value, axis: int) -> Value:
    return _graph.position_of_extreme(combine, x.to(DType.i32) if x.dtype is DType.bool else x, axis)


def _extreme(combine: Combine, site: Site, x: Value, dim: int, keeps: bool) -> tuple[Value, Value]:
    return _reduce(combine, site, x, dim, keeps), _extreme_position(combine, site, x, dim, keeps)


def _extreme_position(combine: Combine, site: Site, x: Value, dim: int | None, keeps: bool) -> Value:
    if dim is None or x.rank == 0:
        return _position(combine, x.flat(), 0).reshape([1] * x.rank if keeps else [])
    return _finish(_position(combine, x, dim), [dim % x.rank], keeps)


def _accumulate(combine: Combine, site: Site, x: Value, axis: int, *_: Any) -> Value:
    return _graph.accumulate(combine, site.wide(x.to(site.dtype)), axis)


def _running_extreme(combine: Combine, site: Site, x: Value, axis: int) -> tuple[Value, Value]:
    values = _accumulate(combine, site, x, axis)
    reached = (values.equals(site.wide(x)) | x.is_nan()).select(x.positions(axis), 0)
    return values, _graph.accumulate(Combine.max, reached, axis)


for _name, _along, _lowering in [
    ("sum", "dim_IntList", functools.partial(_reduce, Combine.add)),
    ("prod", "dim_int", functools.partial(_reduce, Combine.mul)),
    ("mean", "dim", functools.partial(_mean)),
]:
    lowers(f"{_name}.{_along}")(_lowering)
    lowers(_name)(functools.partial(_over_all_axes, _lowering))
for _name, _combine in {"cumsum": Combine.add, "cumprod": Combine.mul}.items():
    lowers(_name)(along_one_axis(functools.partial(_accumulate, _combine)))
for _name in ("any", "all"):
    lowers(f"{_name} {_name}.dim {_name}.dims")(functools.partial(_test, _name == "all"))
for _name, _combine in {"min": Combine.min, "max": Combine.max}.items():
    lowers(f"{_name} a{_name}")(functools.partial(_reduce, _combine))
    lowers(f"{_name}.dim")(functools.partial(_extreme, _combine))
    lowers(f"arg{_name}")(functools.partial(_extreme_position, _combine))
    lowers(f"cum{_name}")(along_one_axis(functools.partial(_running_extreme, _combine)))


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
    return variance.sqrt(), mean


@lowers("std.correction", Trait.PLAIN_NUMBERS)
def std(site: Site, *arguments: Any) -> Value:
    return std_mean(site, *arguments)[0]


def norm(x: Value, order: float, axes: Sequence[int]) -> Value:
    if math.isinf(order):
        return abs(x).reduce(Combine.max if order > 0 else Combine.min, axes)
    if order == 0:
        return (~x.equals(0)).to(x.dtype).sum(axes)
    return _graph.power(_graph.power(abs(x), x.like(order)).sum(axes), x.like(1 / order))


@lowers("linalg_vector_norm", Trait.PLAIN_NUMBERS)
def vector_norm(site: Site, x: Value, order: float, dims: Dims, keeps: bool, _: object) -> Value:
    axes = axes_of(x, dims)
    return _finish(norm(site.wide(x), order, axes), axes, keeps)


def _gaps(a: Value, b: Value) -> Value:
    """Each row of `a` less each row of `b`."""
    return a.widen().replace_axes(a.rank - 1, a.rank - 1, [1]) - b.widen().replace_axes(b.rank - 2, b.rank - 2, [1])


@lowers("_cdist_forward")
def distances(site: Site, a: Value, b: Value, order: float, _: object) -> Value:
    gaps = _gaps(a, b)
    return norm(gaps, order, [gaps.rank - 1]).without([gaps.rank - 1])


@lowers("_cdist_backward")
def distances_backward(site: Site, gradient: Value, a: Value, b: Value, order: float, lengths: Value) -> Value:
    """With respect to `a`."""
    gaps = _gaps(a, b)
    gradient, lengths = (it.widen().reshape([*gaps.shape[:-1], 1]) for it in (gradient, lengths))
    if math.isinf(order):
        slopes = abs(gaps).equals(lengths).to(gaps.dtype)
    else:
        slopes = _graph.power(abs(gaps) / lengths, gaps.like(order - 1)) if order else gaps.like(0)
    terms = gaps.equals(0).select(0, (gaps < 0).select(-slopes, slopes) * gradient)
    return terms.sum([-2]).without([terms.rank - 2])


def log_add_exp(*terms: Value) -> Value:
    peak = functools.reduce(Value.maximum, terms)
    shift = abs(peak).equals(math.inf).select(0, peak)
    return functools.reduce(operator.add, [(term - shift).exp() for term in terms]).log() + shift


@lowers("logcumsumexp")
@along_one_axis
def log_cumulative_sum_exp(site: Site, x: Value, axis: int) -> Value:
    """No one shift suits all prefixes, so each turn joins two spans of the same length, which then doubles."""

    def turn(builder: Builder, values: list[Value]) -> list[Value]:
        _, span, totals = values
        earlier = _graph.clamped_gather(totals, builder.iota(totals.shape[axis]) - span, axis)
        totals = (totals.positions(axis) >= span).select(log_add_exp(totals, earlier), totals)
        return [span < span.like(totals.shape[axis]) - span, span * 2, totals]

    span = site.builder.value(1, DType.i32)
    return x if x.count == 0 else _graph.repeat_while([span < x.shape[axis], span, x.widen()], [], turn)[2]


@lowers("hash_tensor")
def hash_elements(site: Site, x: Value, dims: Dims, keeps: bool, mode: int) -> Value:
    """The exclusive or of the elements as 64 bits each, which is the parity of each bit's sum."""
    if mode != 0:
        raise UnsupportedError("the only hash is the exclusive or")
    axes, places = axes_of(x, dims), site.builder.iota(64).to(DType.u64)
    words = x.to(DType.f64).bitcast(DType.u64) if x.is_float else x.to(DType.i64).bitcast(DType.u64)
    sums = ((words.along(0, x.rank + 1) >> places) & 1).to(DType.u32).sum(axes)
    return _finish(((sums & 1).to(DType.u64) << places).sum([x.rank]).without([x.rank]), axes, keeps)


@lowers("logsumexp")
def logsumexp(site: Site, x: Value, dims: Dims, keeps: bool) -> Value:
    axes = axes_of(x, dims)
    return _finish(_graph.log_sum_exp(site.wide(x), axes), axes, keeps)


@lowers("sort")
@along_one_axis
def sort(site: Site, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    order = _graph.argsort(x, axis, descending)
    return _graph.gather_elements(x, order, axis), order


@lowers("sort.stable")
def stable_sort(site: Site, x: Value, _: object, dim: int, descending: bool) -> Any:
    return sort(site, x, dim, descending)


@along_one_axis
def _top(site: Site, x: Value, axis: int, count: Size, greatest: bool) -> tuple[Value, Value]:
    return _graph.top_k(x, axis, count, greatest)


@lowers("topk")
def topk(site: Site, x: Value, count: Size, dim: int, greatest: bool, _: bool) -> Any:
    return _top(site, x, dim, count, greatest)


@lowers("kthvalue")
def kthvalue(site: Site, x: Value, k: Size, dim: int, keeps: bool) -> Any:
    ranked = sort(site, x, dim, False)
    return [_finish(part.narrow(dim, k - 1, 1), [dim % x.rank], keeps) for part in ranked] if x.rank else ranked


@lowers("mode")
def mode(site: Site, x: Value, dim: int, keeps: bool) -> Any:
    """The least of the most frequent values, and its last position."""
    ranked = sort(site, x, dim, False)
    if x.rank == 0:
        return ranked
    axis, values = dim % x.rank, ranked[0]
    continues = values.equals(_graph.clamped_gather(values, site.builder.iota(x.shape[axis]) - 1, axis))
    starts = _graph.accumulate(Combine.max, continues.select(0, x.positions(axis)), axis)
    place = _position(Combine.max, x.positions(axis) - starts, axis)
    return [_finish(_graph.gather_elements(part, place, axis), [axis], keeps) for part in ranked]


@lowers("median.dim")
def median(site: Site, x: Value, dim: int, keeps: bool, skips_nan: bool = False) -> Any:
    ranked = sort(site, x, dim, False)
    if x.rank == 0:
        return ranked
    numbers = x.equals(x).to(DType.i32).sum([dim])  # NaNs are sorted last
    middle = (numbers - 1).maximum(0) / 2
    place = middle if skips_nan else (numbers < x.shape[dim]).select(numbers, middle)
    return [_finish(_graph.gather_elements(part, place, dim), [dim % x.rank], keeps) for part in ranked]


@lowers("median")
def overall_median(site: Site, x: Value, skips_nan: bool = False) -> Value:
    return site.wide(math.nan) if x.count == 0 else median(site, x.flat(), 0, False, skips_nan)[0]


lowers("nanmedian.dim")(functools.partial(median, skips_nan=True))
lowers("nanmedian")(functools.partial(overall_median, skips_nan=True))
