"""Scalar functions over their whole range and at their edges, and what 16-bit storage may not lose."""

import math

import numpy as np
import pytest

import pumice
from graphs import Graph

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, 2.5, 88.0, -104.0, 200.0, 1e30, -3e38, np.inf, -np.inf, np.nan]
MAGNITUDES = np.geomspace(1e-20, 1e20, 1500)
NUMBERS = np.concatenate([EDGES, MAGNITUDES, -MAGNITUDES, np.linspace(-12, 12, 1500)]).astype(np.float32)
LOWEST = np.finfo(np.float32).min


def run(body, device, precision=None, weights=None, **inputs):
    model = pumice.load(Graph(body, inputs, weights or {}).model(), device=device, precision=precision)
    return model.run(inputs)["y"]


def exactly(function, *operands):
    with np.errstate(all="ignore"):
        return function(*(x.astype(np.float64) for x in operands)).astype(np.float32)


# The operator, its reference, and the relative and absolute error that it may have.
FUNCTIONS = [
    ("Exp", np.exp, 2e-5, 2e-38),
    ("Log", np.log, 2e-6, 0),
    ("Sqrt", np.sqrt, 3e-7, 0),
    ("Tanh", np.tanh, 1e-6, 0),
    ("Erf", np.vectorize(math.erf), 1e-6, 0),
    ("Sin", np.sin, 1e-6, 1e-7),
    ("Cos", np.cos, 1e-6, 1e-7),
    ("Atan", np.arctan, 1e-6, 0),
    ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 2e-5, 2e-38),
    ("Relu", lambda x: np.maximum(x, 0), 0, 0),
    ("Round", np.round, 0, 0),
]


@pytest.mark.parametrize(("operator", "function", "rtol", "atol"), FUNCTIONS, ids=[case[0] for case in FUNCTIONS])
def test_functions(operator, function, rtol, atol, device):
    np.testing.assert_allclose(run(f"y = {operator}(x)", device, x=NUMBERS), exactly(function, NUMBERS), rtol, atol)


@pytest.mark.parametrize(
    ("node", "function", "rtol"), [("Pow", np.power, 2e-5), ("Mod <fmod = 1>", np.fmod, 0), ("Min", np.minimum, 0)]
)
def test_functions_of_two(node, function, rtol, device):
    a, b = np.meshgrid(*2 * [np.array([*EDGES, 0.1, 7.0, -7.0, 12345.678], np.float32)])
    np.testing.assert_allclose(run(f"y = {node} (a, b)", device, a=a, b=b), exactly(function, a, b), rtol, 2e-38)


def test_exact_quotients_are_exact(device):
    quotient, divisor = np.meshgrid(*2 * [np.arange(1, 200, dtype=np.float32)])
    np.testing.assert_array_equal(run("y = Div(a, b)", device, a=quotient * divisor, b=divisor), quotient)


@pytest.mark.parametrize("body", ["y = Cast <to = 10> (x)", "h = Cast <to = 10> (x) y = Cast <to = 1> (h)"])
def test_a_cast_to_f16_rounds_to_nearest(body, device):
    x = np.concatenate([NUMBERS, np.float32([65519, 65520, 2049, 2051])])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(body, device, x=x), x.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_never_traps(dtype, device):
    lowest = np.iinfo(dtype).min
    a, b = np.array([7, -7, 7, lowest], dtype), np.array([2, 2, 0, -1], dtype)
    np.testing.assert_array_equal(run("y = Div(a, b)", device, a=a, b=b), [3, -3, 0, lowest])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_signed_overflow_wraps(dtype, device):
    """A compiler that takes overflow to be impossible would fold the comparisons."""
    x = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min, -5, 5], dtype)
    body = "s = Add(x, one) grows = Greater(s, x) a = Abs(x) fits = GreaterOrEqual(a, one) y = And(grows, fits)"
    np.testing.assert_array_equal(run(body, device, weights={"one": np.ones(1, dtype)}, x=x), [0, 0, 1, 1])


def test_a_product_is_rounded_before_it_is_added(device):
    a, b = np.random.default_rng(0).random((2, 256), np.float32)
    np.testing.assert_array_equal(run("p = Mul(a, b) y = Sub(p, c)", device, a=a, b=b, c=a * b), 0)


def test_f16_precision_saturates_large_constants(device):
    weights = np.diag(np.float32([LOWEST, 1, 1, 1, 1, 1, 1, 1]))
    y = run("y = MatMul(x, w)", device, "f16", {"w": weights}, x=np.eye(8, dtype=np.float32))
    assert np.isfinite(y).all()
    assert y[0, 0] <= -65504


@pytest.mark.parametrize("precision", [None, "f16"])
def test_a_wholly_masked_row_attends_evenly(precision, device):
    body = "r = Relu(x) t = Transpose(r) p = MatMul(r, t) s = Add(p, mask) w = Softmax(s) y = MatMul(w, r)"
    x = np.arange(40, dtype=np.float32).reshape(5, 8) / 8
    y = run(body, device, precision, x=x, mask=np.full((5, 5), LOWEST))
    np.testing.assert_allclose(y, np.tile(x.mean(0), (5, 1)), rtol=1e-6)
