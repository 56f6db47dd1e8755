"""Random numbers from other distributions than the uniform and the standard normal one."""

from __future__ import annotations

import math

import torch

from pumice import _graph
from pumice._graph import Value
from pumice._native import DType
from pumice.torch._builder import Operand, only_if
from pumice.torch._lowering.creation import exponential, normal, require_own_generator
from pumice.torch._lowering.table import Site, Trait, lowers
from pumice.torch._tensors import TORCH

# Every element makes all of its attempts at rejection sampling. With so many, all fail for one in a billion at most.
_GAMMA_ATTEMPTS = 7
_POISSON_ATTEMPTS = 16
# A uniform number may be 0, which has no logarithm.
_LEAST_UNIFORM = 2.0**-25


def _only_if_all(holds: Value, result: Value) -> Value:
    return only_if((~holds).to(DType.i32).flat().sum([0]).reshape([]).equals(0), result)


@lowers("normal.Tensor_float", Trait.RANDOM)
def normal_around(site: Site, mean: Operand, deviation: Operand, generator: object) -> Value:
    require_own_generator(generator)
    mean, deviation = site.wide(mean), site.wide(deviation)
    return mean + deviation * site.wide(site.normal((mean + deviation).shape))


@lowers("normal.float_Tensor normal.Tensor_Tensor", Trait.RANDOM | Trait.CHECKS_INDICES)
def normal_with_deviations(site: Site, mean: Operand, deviations: Value, generator: object) -> Value:
    return _only_if_all(deviations >= 0, normal_around(site, mean, deviations, generator))


@lowers("log_normal", Trait.RANDOM)
def log_normal(site: Site, x: Value, mean: float, deviation: float, generator: object) -> Value:
    return normal(site, x, mean, deviation, generator).exp()


@lowers("cauchy", Trait.RANDOM)
def cauchy(site: Site, x: Value, median: float, scale: float, generator: object) -> Value:
    require_own_generator(generator)
    return site.wide(_graph.tan((site.uniform(x.shape) + (2.0**-25 - 0.5)) * math.pi)) * scale + median


@lowers("geometric", Trait.RANDOM)
def geometric(site: Site, x: Value, probability: float, generator: object) -> Value:
    return exponential(site, x, -math.log1p(-probability), generator).ceil().maximum(1)


def _rows(x: Value) -> list[Value]:
    return [x.narrow(0, row, 1).without([0]) for row in range(x.shape[0])]


def _log_gamma_variates(site: Site, shapes: Value) -> Value:
    """By Marsaglia and Tsang (2000), as logarithms, since small shapes give numbers too small for a float."""
    shapes = site.wide(shapes)
    normals = _rows(site.wide(site.normal([_GAMMA_ATTEMPTS, *shapes.shape])))
    # A position decides both kinds of number, so those that the normal ones have used are passed over.
    uniforms = _rows(site.wide(site.uniform([2 * _GAMMA_ATTEMPTS + 1, *shapes.shape]).maximum(_LEAST_UNIFORM)))
    d = (shapes < 1).select(shapes + 1, shapes) - 1 / 3
    log_cube = site.wide(0)
    for normal_number, uniform in zip(normals, uniforms[_GAMMA_ATTEMPTS:], strict=False):
        step = normal_number / (9 * d).sqrt()
        candidate = 3 * _graph.log1p(step)
        bound = normal_number * normal_number / 2 + d * (candidate - _graph.expm1(candidate))
        log_cube = ((step > -1) & (uniform.log() < bound)).select(candidate, log_cube)
    return d.log() + log_cube + (shapes < 1).select(uniforms[-1].log() / shapes, 0)


@lowers("_standard_gamma", Trait.RANDOM)
def standard_gamma(site: Site, shapes: Value, generator: object) -> Value:
    require_own_generator(generator)
    return _log_gamma_variates(site, shapes).exp().maximum(torch.finfo(TORCH[site.dtype]).tiny)


@lowers("_sample_dirichlet", Trait.RANDOM)
def dirichlet(site: Site, concentrations: Value, generator: object) -> Value:
    require_own_generator(generator)
    limits, shares = torch.finfo(TORCH[site.dtype]), _log_gamma_variates(site, concentrations)
    return _graph.softmax(shares, [shares.rank - 1]).maximum(limits.tiny).minimum(1 - limits.eps / 2)


def _poisson_by_inversion(rates: Value, uniform: Value) -> Value:
    """For rates below 10. The sum stops where its terms no longer show in a float."""
    term = total = (-rates).exp()
    count = rates.like(0)
    for k in range(1, 36):
        count = count + ((total <= uniform) & (term > _LEAST_UNIFORM)).to(rates.dtype)
        term = term * rates / k
        total = total + term
    return count


def _poisson_by_rejection(rates: Value, uniforms: list[Value]) -> Value:
    """Hörmann's transformed rejection (1993), for rates from 10."""
    b = 0.931 + 2.53 * rates.sqrt()
    a, scale = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)
    count = rates.round()
    for u, v in zip(uniforms[::2], uniforms[1::2], strict=True):
        margin = 0.5 - abs(u - 0.5)
        k = ((2 * a / margin + b) * (u - 0.5) + rates + 0.43).floor()
        # With Stirling's series for k!, the large terms of the logarithm of k's probability cancel beforehand.
        stirling = (2 * math.pi * k).log() / 2 + (1 / 12 - 1 / (360 * k * k)) / k
        log_probability = k.equals(0).select(-rates, k - rates - k * _graph.log1p((k - rates) / rates) - stirling)
        count = ((k >= 0) & ((v * scale / (a / (margin * margin) + b)).log() <= log_probability)).select(k, count)
    return count


@lowers("poisson", Trait.RANDOM | Trait.CHECKS_INDICES)
def poisson(site: Site, rates: Value, generator: object) -> Value:
    require_own_generator(generator)
    rates = site.wide(rates)
    uniforms = _rows(site.wide(site.uniform([2 * _POISSON_ATTEMPTS, *rates.shape]).maximum(_LEAST_UNIFORM)))
    counts = (rates < 10).select(_poisson_by_inversion(rates, uniforms[0]), _poisson_by_rejection(rates, uniforms))
    return _only_if_all(rates >= 0, counts)
