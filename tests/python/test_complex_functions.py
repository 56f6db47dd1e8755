"""StableHLO's and CHLO's functions of complex numbers against the C library's, at cuts, infinities and extremes."""

import numpy as np
import pytest

from stablehlo_calls import call

FUNCTIONS = {
    "stablehlo.sqrt": np.sqrt,
    "stablehlo.exponential": np.exp,
    "stablehlo.log": np.log,
    "stablehlo.sine": np.sin,
    "stablehlo.cosine": np.cos,
    "stablehlo.tan": np.tan,
    "stablehlo.tanh": np.tanh,
    "chlo.sinh": np.sinh,
    "chlo.cosh": np.cosh,
    "chlo.asin": np.arcsin,
    "chlo.acos": np.arccos,
    "chlo.atan": np.arctan,
    "chlo.asinh": np.arcsinh,
    "chlo.acosh": np.arccosh,
    "chlo.atanh": np.arctanh,
}
# C does not have these, so only finite arguments are compared.
FURTHER = {
    "stablehlo.exponential_minus_one": lambda z: 2 * np.exp(z / 2) * np.sinh(z / 2),
    "stablehlo.log_plus_one": lambda z: np.where(abs(z) < 0.5, 2 * np.arctanh(z / (2 + z)), np.log(1 + z)),
    "stablehlo.rsqrt": lambda z: 1 / np.sqrt(z),
    "stablehlo.cbrt": lambda z: np.exp(np.log(z).real / 3) * np.exp(1j * (np.angle(z) / 3)),
    "stablehlo.logistic": lambda z: 1 / (1 + np.exp(-z)),
    "stablehlo.sign": lambda z: z / abs(z),
}
CASES = [("cpu", "complex64"), ("cpu", "complex128"), pytest.param("vulkan", "complex64", marks=pytest.mark.slow)]


def grid(dtype, sizes):
    parts = np.array([*sizes, *np.negative(sizes)])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def exp_roundings(device, name, z):
    """Vulkan allows a GPU's exp(x) an error of 3 + 2 |x| units in the last place."""
    uses_exp = name.split(".")[1] in (
        "exponential",
        "exponential_minus_one",
        "logistic",
        "sine",
        "cosine",
        "sinh",
        "cosh",
    )
    return 2 * np.fmin(abs(z.astype(np.complex128)), 90) if uses_exp and not device.startswith("cpu") else 0


def assert_close(z, got, exact, roundings=12):
    """Each finite part is close beside the whole number. Where the other part is NaN, C leaves the sign open."""
    with np.errstate(all="ignore"):
        limits, exact = np.finfo(z.dtype), exact.astype(z.dtype)
        parts = [np.where(np.isfinite(part), abs(part), 0) for part in (exact.real, exact.imag)]
        tolerance = roundings * limits.eps * np.maximum(*parts) + 4 * limits.tiny
        is_right = np.ones(z.shape, bool)
        for ours, theirs in [(got.real, exact.real), (got.imag, exact.imag)]:
            ours, theirs = (np.where(np.isnan(exact) | np.isnan(z), abs(x), x) for x in (ours, theirs))
            is_right &= (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | (abs(ours - theirs) <= tolerance)
    assert is_right.all(), list(zip(z[~is_right], got[~is_right], exact[~is_right], strict=True))[:6]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("device", "dtype"), CASES, indirect=["device"])
def test_functions_match_the_c_library(device, dtype, name):
    limits = np.finfo(dtype)
    sizes = [0, 4 * limits.tiny, 1e-20, 1e-5, 0.3, 1 - limits.eps, 1, 1.001, 1.5, 3, 45, np.log(limits.max) + 0.2]
    z = grid(dtype, [*sizes, 1e10, limits.max / 8, limits.max, np.inf, np.nan])
    if name == "chlo.acosh":  # for which editions of C differ here
        z = z[(z.real != 0) | ~np.isnan(z.imag)]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](z.astype(np.complex128))
    assert_close(z, *call(device, name, [z], [z]), exact, 12 + exp_roundings(device, name, z))


@pytest.mark.parametrize("name", FURTHER)
@pytest.mark.parametrize(("device", "dtype"), CASES, indirect=["device"])
def test_further_functions_are_accurate_near_zero(device, dtype, name):
    z = grid(dtype, [1e-20, 1e-5, 0.3, 0.9, 1.5, 4, 45])
    assert_close(
        z, *call(device, name, [z], [z]), FURTHER[name](z.astype(np.complex128)), 24 + exp_roundings(device, name, z)
    )


def test_division_neither_overflows_nor_loses_an_infinity():
    inf = np.inf
    a = np.array([1 + 2j, 3e38 + 3e38j, 1e-30, 1 + 1j, complex(inf, inf), 1 + 1j, 0], np.complex64)
    b = np.array([3 - 4j, 3e38 + 3e38j, 1e-30j, complex(inf, 1), 2, 0, 0], np.complex64)
    exact = np.array([-0.2 + 0.4j, 1, -1j, 0, complex(inf, inf), complex(inf, inf), complex(np.nan, np.nan)])
    assert_close(a, *call("cpu", "stablehlo.divide", [a, b], [a]), exact)


def test_powers_of_zero_one_and_infinity():
    a = np.array([0, 0, np.inf, np.inf, 1, np.nan, -8, 1 + 2j], np.complex64)
    b = np.array([0, 2, 2, -2, np.nan, 0, 1 / 3, 0.5 - 1j], np.complex64)
    exact = np.array([1, 0, np.inf, 0, 1, 1, 1 + 3**0.5 * 1j, (1 + 2j) ** (0.5 - 1j)])
    assert_close(a, *call("cpu", "stablehlo.power", [a, b], [a]), exact)


def test_broadcasting_forms_take_complex_numbers():
    a, b = grid("complex64", [1, 2]).reshape(4, 4), grid("complex64", [3])
    (product,) = call("cpu", "chlo.broadcast_multiply", [a, b], [a], "broadcast_dimensions = array<i64: 0>")
    np.testing.assert_array_equal(product, a * b[:, None])
    (joined,) = call("cpu", "chlo.broadcast_complex", [a.real, b.real], [a])
    np.testing.assert_array_equal(joined, a.real + 1j * b.real)


def test_a_bit_cast_keeps_the_order_of_memory():
    wide = np.array([1 + 2j, -3.3 + 0.7j])
    narrow = wide.view(np.complex64).reshape(2, 2)
    for given, expected in [(wide, narrow), (narrow, wide)]:
        assert call("cpu", "stablehlo.bitcast_convert", [given], [expected])[0].tobytes() == expected.tobytes()
