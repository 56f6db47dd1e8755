"""Tensors made from nothing: fills, ranges and random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Combine, Symbolic, Value
from pumice._native import DType
from pumice.torch._builder import Operand, Size, constant
from pumice.torch._lowering.indexing import searchsorted
from pumice.torch._lowering.table import Site, Trait, lowers, operator_named
from pumice.torch._tensors import TORCH

_TABLES = """
    bartlett_window bartlett_window.periodic blackman_window blackman_window.periodic fft_fftfreq fft_rfftfreq
    hamming_window hamming_window.periodic hamming_window.periodic_alpha hamming_window.periodic_alpha_beta hann_window
    hann_window.periodic kaiser_window kaiser_window.beta kaiser_window.periodic
"""


@lowers("full")
def full(site: Site, shape: Sequence[Size], filler: Operand, *_: Any) -> Value:
    return site.builder.full(shape, filler, site.dtype)


@lowers("full_like fill.Scalar fill.Tensor")
def full_like(site: Site, x: Value, filler: Operand, *_: Any) -> Value:
    return full(site, x.shape, filler)


@lowers("empty.memory_format empty_strided empty_permuted zeros")
def zeros(site: Site, shape: Sequence[Size], *_: Any) -> Value:
    return full(site, shape, 0)


@lowers("zero")
def zeros_like(site: Site, x: Value) -> Value:
    return full(site, x.shape, 0)


@lowers("scalar_tensor")
def scalar_tensor(site: Site, number: Operand, *_: Any) -> Value:
    return full(site, (), number)


def ramp(site: Site, count: Size, start: Operand, step: Operand) -> Value:
    return site.wide(site.builder.iota(count)) * site.wide(step) + site.wide(start)


@lowers("arange.start_step", Trait.PLAIN_NUMBERS)
def arange(site: Site, start: Any, end: Any, step: Any, *_: Any) -> Value:
    if any(isinstance(number, float) for number in (start, end, step)):
        start, end, step = (int(number) if isinstance(number, Symbolic) else number for number in (start, end, step))
        count = math.ceil((end - start) / step)
        return constant(site.builder, torch.arange(start, end, step, dtype=TORCH[site.dtype], device="cpu")[:count])
    return ramp(site, -((start - end) // step), start, step)


@lowers("prims::iota")
def iota(site: Site, count: Size, start: Size, step: Size, *_: Any) -> Value:
    return ramp(site, count, start, step)


def _table_of(operator: Any, site: Site, length: int, *rest: Any) -> Value:
    """These depend on their numbers alone, so PyTorch's CPU computes them while the graph is built."""
    return constant(site.builder, operator(length, *rest[:-4], dtype=TORCH[site.dtype], device="cpu"))


for _name in _TABLES.split():
    lowers(_name)(functools.partial(_table_of, operator_named(_name)))


@lowers("rand", Trait.RANDOM)
def rand(site: Site, shape: Sequence[Size], *_: Any) -> Value:
    # Rounding to 16 bits could give 1.
    steps = 2 / torch.finfo(TORCH[site.dtype]).eps
    uniform = site.uniform(shape)
    return (uniform * steps).floor() / steps if site.dtype in (DType.f16, DType.bf16) else uniform


@lowers("randn", Trait.RANDOM)
def randn(site: Site, shape: Sequence[Size], *_: Any) -> Value:
    return site.normal(shape)


@lowers("rand_like", Trait.RANDOM)
def rand_like(site: Site, x: Value, *_: Any) -> Value:
    return rand(site, x.shape)


@lowers("randn_like", Trait.RANDOM)
def randn_like(site: Site, x: Value, *_: Any) -> Value:
    return randn(site, x.shape)


def require_own_generator(generator: object) -> None:
    if generator is not None:
        raise UnsupportedError("a torch.Generator draws its numbers on the CPU")


@lowers("uniform", Trait.RANDOM)
def uniform(site: Site, x: Value, low: float, high: float, generator: object) -> Value:
    require_own_generator(generator)
    return site.wide(rand(site, x.shape)) * (high - low) + low


@lowers("normal_functional", Trait.RANDOM)
def normal(site: Site, x: Value, mean: float, deviation: float, generator: object) -> Value:
    require_own_generator(generator)
    return site.wide(randn(site, x.shape)) * deviation + mean


@lowers("bernoulli.p bernoulli.Tensor", Trait.RANDOM)
def bernoulli(site: Site, x: Value, probability: Operand, generator: object) -> Value:
    require_own_generator(generator)
    return site.uniform(x.shape) < site.builder.value(probability, DType.f32)


@lowers("exponential", Trait.RANDOM)
def exponential(site: Site, x: Value, rate: float, generator: object) -> Value:
    require_own_generator(generator)
    return -site.uniform(x.shape).maximum(2.0**-25).log() / rate


def _random_bits(site: Site, shape: Sequence[Size]) -> Value:
    """48 of them, as i64."""
    halves = (site.uniform((2, *shape)) * 2.0**24).to(DType.i64)
    return (halves.narrow(0, 0, 1) * 2**24 + halves.narrow(0, 1, 1)).reshape(shape)


@lowers("randint.low", Trait.RANDOM)
def randint(site: Site, low: Size, high: Size, shape: Sequence[Size], *_: Any) -> Value:
    if isinstance(high - low, int) and not 0 < high - low <= 2**32:
        raise UnsupportedError("random integers span 1 to 2^32 values")
    return _random_bits(site, shape).rem(high - low) + low


@lowers("random.from", Trait.RANDOM)
def random_between(site: Site, x: Value, low: int, high: int | None, generator: object) -> Value:
    require_own_generator(generator)
    if high is None:
        raise UnsupportedError("random integers need an upper bound")
    return randint(site, low, high, x.shape)


@lowers("multinomial", Trait.RANDOM | Trait.CHECKS_INDICES)
def multinomial(site: Site, weights: Value, count: Size, replaces: bool, generator: object) -> Value:
    require_own_generator(generator)
    rates = weights.widen()
    is_valid = ((rates >= 0) & (rates < math.inf)).to(DType.i32).reduce(Combine.min, [-1]).equals(1) & (
        rates.sum([-1]) > 0
    )
    if replaces and count != 1:
        totals = _graph.accumulate(Combine.add, rates, rates.rank - 1)
        points = rates.like(site.uniform((*rates.shape[:-1], count))) * totals.reduce(Combine.max, [-1])
        chosen = searchsorted(site, totals, points, True, True, None, None).minimum(rates.shape[-1] - 1)
    else:  # of clocks that ring at these rates, the first to ring
        chosen = _graph.top_k(rates / rates.like(exponential(site, rates, 1, None)), -1, count, True)[1]
    # Weights that are no distribution fail the run, as an index out of range.
    return _graph.gather(site.builder.iota(weights.shape[-1]), is_valid.select(chosen, weights.shape[-1]), 0)


@lowers("randperm", Trait.RANDOM)
def randperm(site: Site, count: Size, *_: Any) -> Value:
    return _graph.argsort(_random_bits(site, [count]), 0, False)
