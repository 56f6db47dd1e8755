"""torch.special: gamma functions, the normal distribution, Bessel functions and orthogonal polynomials."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from pumice import _graph
from pumice._errors import ModelError
from pumice._graph import Builder, Combine, Value
from pumice._native import DType
from pumice.torch._builder import Operand
from pumice.torch._lowering.table import Site, lowers

# Up to this degree, Chebyshev's recurrence is more accurate than the closed form.
_MAX_RECURRENCE_INSIDE = 16


def _digamma(x: Value) -> Value:
    return x.equals(0).select(-1 / x, _graph.digamma(x))


def _spherical_bessel_j0(x: Value) -> Value:
    return x.equals(0).select(1, abs(x).equals(math.inf).select(0, x.sin() / x))


# Their operands all take the type that the result is computed in.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "lgamma": _graph.log_gamma,
    "digamma": _digamma,
    "igamma": lambda a, x: _graph.incomplete_gamma(a, x)[0],
    "igammac": lambda a, x: _graph.incomplete_gamma(a, x)[1],
    "special_zeta special_zeta.self_scalar special_zeta.other_scalar": _graph.hurwitz_zeta,
    "special_erfcx": _graph.scaled_erfc,
    "special_log_ndtr": _graph.log_normal_cdf,
    "special_ndtri": _graph.inverse_normal_cdf,
    "special_airy_ai": _graph.airy_ai,
    "special_bessel_j0": lambda x: _graph.bessel_j(x, 0),
    "special_bessel_j1": lambda x: _graph.bessel_j(x, 1),
    "special_bessel_y0": lambda x: _graph.bessel_y(x, 0),
    "special_bessel_y1": lambda x: _graph.bessel_y(x, 1),
    "special_spherical_bessel_j0": _spherical_bessel_j0,
    "i0 special_modified_bessel_i0": lambda x: _graph.bessel_i(x, 0, False),
    "special_i1 special_modified_bessel_i1": lambda x: _graph.bessel_i(x, 1, False),
    "special_i0e": lambda x: _graph.bessel_i(x, 0, True),
    "special_i1e": lambda x: _graph.bessel_i(x, 1, True),
    "special_modified_bessel_k0": lambda x: _graph.bessel_k(x, 0, False),
    "special_modified_bessel_k1": lambda x: _graph.bessel_k(x, 1, False),
    "special_scaled_modified_bessel_k0": lambda x: _graph.bessel_k(x, 0, True),
    "special_scaled_modified_bessel_k1": lambda x: _graph.bessel_k(x, 1, True),
}


def _apply(function: Callable[..., Value], site: Site, *operands: Operand) -> Value:
    return function(*map(site.wide, operands))


for _names, _function in _FUNCTIONS.items():
    lowers(_names)(functools.partial(_apply, _function))


@lowers("polygamma")
def polygamma(site: Site, order: int, x: Value) -> Value:
    if order < 0:
        raise ModelError(f"the order {order} is negative")
    return _digamma(site.wide(x)) if order == 0 else _graph.polygamma(site.wide(order), site.wide(x))


_Start = Callable[[Value], Value]
"""The polynomial of degree 1."""
_Step = Callable[[Value, Value, Value, Value], Value]
"""That of degree k + 1, from x, k, and those of the degrees k and k - 1."""


def _by_recurrence(x: Value, degree: Value, start: _Start, step: _Step) -> Value:
    def is_open(k: Value, degree: Value, current: Value) -> Value:
        return (k < degree) & ~current.is_nan()

    def is_any(flags: Value) -> Value:
        return flags.to(DType.i32).flat().reduce(Combine.max, [0]).reshape([]) > 0

    def advance(_builder: Builder, inputs: list[Value]) -> list[Value]:
        _, k, current, previous, x, degree = inputs
        following = is_open(k, degree, current).select(step(x, k.to(x.dtype), current, previous), current)
        return [is_any(is_open(k + 1, degree, following)), k + 1, following, current]

    shape = (x.to(DType.i32) + degree).shape
    k, first, one = degree.like(1), start(x).broadcast_to(shape), x.like(1).broadcast_to(shape)
    last = _graph.repeat_while([is_any(is_open(k, degree, first)), k, first, one], [x, degree], advance)[2]
    return (degree > 0).select(last, degree.equals(0))


def _whole_degree(degree: Value) -> Value:
    """As in PyTorch, a degree is truncated, and one that is not finite counts as negative."""
    return (abs(degree) < math.inf).select(degree, -1).to(DType.i32)


def _polynomial(start: _Start, step: _Step, site: Site, x: Operand, degree: Operand) -> Value:
    return _by_recurrence(site.wide(x), _whole_degree(site.wide(degree)), start, step)


def _chebyshev(start: _Start, is_shifted: bool, site: Site, given: Operand, given_degree: Operand) -> Value:
    """From -1 to 1, each kind is cos(n t) + (start(x) - x) sin(n t) / sin(t), for x = cos(t)."""
    x = 2 * site.wide(given) - 1 if is_shifted else site.wide(given)
    degree = _whole_degree(site.wide(given_degree))
    n, angle, is_odd = degree.to(x.dtype), _graph.acos(abs(x)), (degree & 1).equals(1)
    ratio = angle.equals(0).select(n, (n * angle).sin() / angle.sin())
    closed = (n * angle).cos() + (x < 0).select(x - start(x), start(x) - x) * ratio
    is_closed = (abs(x) <= 1) & (degree > _MAX_RECURRENCE_INSIDE)
    stepped = _by_recurrence(x, is_closed.select(0, degree), start, lambda x, _, p, q: 2 * x * p - q)
    return is_closed.select(((x < 0) & is_odd).select(-closed, closed), stepped)


_CHEBYSHEV_STARTS: dict[str, _Start] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
_RECURRENCES: dict[str, tuple[_Start, _Step]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}


def _overloads(name: str) -> str:
    return f"special_{name} special_{name}.x_scalar special_{name}.n_scalar"


for _kind, _start in _CHEBYSHEV_STARTS.items():
    lowers(_overloads(f"chebyshev_polynomial_{_kind}"))(functools.partial(_chebyshev, _start, False))
    lowers(_overloads(f"shifted_chebyshev_polynomial_{_kind}"))(functools.partial(_chebyshev, _start, True))
for _name, _recurrence in _RECURRENCES.items():
    lowers(_overloads(_name))(functools.partial(_polynomial, *_recurrence))
