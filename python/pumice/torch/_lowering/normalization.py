"""Softmax and the normalisations, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pumice import _graph
from pumice._graph import Combine, Value
from pumice._native import DType
from pumice.torch._builder import Operand, Size, product
from pumice.torch._lowering.table import Site, axes_of, lowers

_MEAN = 1  # among the reductions of a loss

Triple = tuple[Value, Value, Value]


@lowers("_softmax")
def softmax(site: Site, x: Value, dim: int, _: object) -> Value:
    return _graph.softmax(x.widen(), axes_of(x, dim))


@lowers("_safe_softmax")
def safe_softmax(site: Site, x: Value, dim: int, _: object) -> Value:
    x = x.to(site.dtype)
    return x.reduce(Combine.max, axes_of(x, dim)).equals(-math.inf).select(0, softmax(site, x, dim, None))


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    site: Site,
    gradient: Value,
    x: Value,
    labels: Value,
    weights: Value | None,
    reduction: int,
    ignored: int,
    total: Value,
) -> Value:
    """It compares where PyTorch's decomposition scatters into zeros, so that it fuses with softmax's gradient."""
    classes = min(x.rank - 1, 1)

    def for_each_class(value: Value) -> Value:
        return value.replace_axes(classes, classes, [1]) if value.rank == x.rank - 1 else value

    factor = -for_each_class(gradient.widen()) / (total.widen() if reduction == _MEAN else 1)
    if weights is not None:
        factor = factor * weights.widen().along(classes, x.rank)
    labels = for_each_class(labels).to(DType.i64)
    # An ignored label matches no class.
    chosen = labels.equals(ignored).select(-1, labels.to(DType.i32))
    return x.positions(classes).equals(chosen).select(factor, 0).broadcast_to(x.shape)


@lowers("_log_softmax")
def log_softmax(site: Site, x: Value, dim: int, _: object) -> Value:
    return _graph.log_softmax(x.widen(), axes_of(x, dim))


@lowers("_softmax_backward_data")
def softmax_backward(site: Site, gradient: Value, y: Value, dim: int, _: object) -> Value:
    gradient, y = gradient.widen(), y.widen()
    return y * (gradient - (gradient * y).sum(axes_of(y, dim)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(site: Site, gradient: Value, y: Value, dim: int, _: object) -> Value:
    gradient = gradient.widen()
    return gradient - y.widen().exp() * gradient.sum(axes_of(y, dim))


@lowers("native_layer_norm")
def layer_norm(
    site: Site, x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, epsilon: float
) -> Triple:
    result, mean, _, inverse_deviation = _graph.standardize(x, range(x.rank - len(shape), x.rank), epsilon)
    return _graph.scale_and_shift(result, weight, bias), mean, inverse_deviation


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    site: Site,
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    inverse_deviation: Value,
    weight: Value | None,
    *_: Any,
) -> Triple:
    outer, inner = [*range(x.rank - len(shape))], [*range(x.rank - len(shape), x.rank)]
    gradient, inverse_deviation = gradient.widen(), inverse_deviation.widen()
    standardized = (x.widen() - mean.widen()) * inverse_deviation
    return (
        _graph.standardize_gradient(
            _graph.scale_and_shift(gradient, weight, None), standardized, inverse_deviation, inner
        ),
        (gradient * standardized).sum(outer).without(outer),
        gradient.sum(outer).without(outer),
    )


def _by_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if vector is None else vector.widen().along(1, x.rank) for vector in vectors]


@lowers("native_group_norm")
def group_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _n: Size,
    _c: Size,
    _space: Size,
    groups: int,
    epsilon: float,
) -> Triple:
    result, mean, _, inverse_deviation = _graph.standardize_groups(x, groups, epsilon)
    result = _graph.scale_and_shift(result, *_by_channel(x, weight, bias))
    return result, mean.reshape(mean.shape[:2]), inverse_deviation.reshape(mean.shape[:2])


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_with_statistics(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _: Operand,
    epsilon: float,
) -> Triple:
    one, zero = (site.builder.full(mean.shape, filler, mean.dtype) for filler in (1, 0))
    scale, shift = _by_channel(x, one if weight is None else weight, zero if bias is None else bias)
    centre, spread = _by_channel(x, mean, variance)
    return (
        _graph.batch_norm(x.widen(), scale, shift, centre, spread, epsilon),
        mean,
        _graph.inverse_deviation(variance, epsilon),
    )


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    site: Site, x: Value, weight: Value | None, bias: Value | None, _training: bool, _momentum: Operand, epsilon: float
) -> Triple:
    return _train_batch_norm(x, weight, bias, epsilon)[:3]


def _train_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, epsilon: float
) -> tuple[Value, Value, Value, Value]:
    axes = _all_but_channels(x)
    result, mean, variance, inverse_deviation = _graph.standardize(x, axes, epsilon)
    result = _graph.scale_and_shift(result, *_by_channel(x, weight, bias))
    return result, mean.without(axes), inverse_deviation.without(axes), variance.without(axes)


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    old_mean: Value,
    old_variance: Value,
    is_training: bool,
    momentum: Operand,
    epsilon: float,
) -> tuple[Value, ...]:
    if not is_training:
        results = batch_norm_with_statistics(site, x, weight, bias, old_mean, old_variance, momentum, epsilon)
        return *results, old_mean, old_variance
    result, mean, inverse_deviation, variance = _train_batch_norm(x, weight, bias, epsilon)
    count, momentum = mean.like(product([x.shape[axis] for axis in _all_but_channels(x)])), mean.like(momentum)
    moved = [(old_mean, mean), (old_variance, variance * (count / (count - 1)))]
    return result, mean, inverse_deviation, *(new * momentum + new.like(old) * (1 - momentum) for old, new in moved)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    site: Site,
    gradient: Value,
    x: Value,
    weight: Value | None,
    old_mean: Value,
    old_variance: Value,
    mean: Value,
    inverse_deviation: Value,
    is_training: bool,
    epsilon: float,
    _: object,
) -> Triple:
    if not is_training:
        mean, inverse_deviation = old_mean, _graph.inverse_deviation(old_variance, epsilon)
    weight, mean, inverse_deviation = _by_channel(x, weight, mean, inverse_deviation)
    axes, gradient = _all_but_channels(x), gradient.widen()
    standardized = (x.widen() - mean) * inverse_deviation
    factor = _graph.scale_and_shift(inverse_deviation, weight, None)
    return (
        _graph.standardize_gradient(gradient, standardized, factor, axes) if is_training else gradient * factor,
        (gradient * standardized).sum(axes).without(axes),
        gradient.sum(axes).without(axes),
    )
