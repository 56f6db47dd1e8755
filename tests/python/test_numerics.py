"""Scalar functions over their whole range and at their edges, and what 16-bit storage may not lose."""

import itertools
import math

import numpy as np
import onnx
import pytest

import pumice
from graphs import Graph, with_options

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


@pytest.fixture(params=["fused", "split"])
def fused_or_not(request, device):
    """The device, and the same without a fused multiply-add."""
    without = "isa=baseline" if device.startswith("cpu") else "fma=0"
    return with_options(device, without if request.param == "split" else "")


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
def test_functions(operator, function, rtol, atol, fused_or_not):
    y = run(f"y = {operator}(x)", fused_or_not, x=NUMBERS)
    np.testing.assert_allclose(y, exactly(function, NUMBERS), rtol, atol)


@pytest.mark.parametrize(
    ("node", "function", "rtol"), [("Pow", np.power, 2e-5), ("Mod <fmod = 1>", np.fmod, 0), ("Min", np.minimum, 0)]
)
def test_functions_of_two(node, function, rtol, fused_or_not):
    a, b = np.meshgrid(*2 * [np.array([*EDGES, 0.1, 7.0, -7.0, 12345.678], np.float32)])
    np.testing.assert_allclose(run(f"y = {node} (a, b)", fused_or_not, a=a, b=b), exactly(function, a, b), rtol, 2e-38)


@pytest.mark.parametrize("exponent", [0.5, 1.0, 2.0, 3.0])
def test_a_constant_exponent_keeps_the_edge_cases_of_a_power(exponent, device):
    x = np.float32([-np.inf, -4, -0.0, 0, 4, np.inf, np.nan])
    expected = exactly(np.power, x, np.full_like(x, exponent))
    y = run("y = Pow(x, e)", device, weights={"e": np.float32(exponent)}, x=x)
    np.testing.assert_allclose(y, expected, 3e-7)
    np.testing.assert_array_equal(np.signbit(y[[0, 2]]), np.signbit(expected[[0, 2]]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers_at_the_ends_of_the_exponents(dtype, device):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([[2, low], [-1, low], [-1, low + 1], [1, low], [-1, high], [0, high], [3, 4]], dtype).T
    np.testing.assert_array_equal(run("y = Pow(a, b)", device, a=a, b=b), [0, 1, -1, 1, -1, 0, 81])


def test_exact_quotients_are_exact(fused_or_not):
    """Small ones, and ones of every length and magnitude."""
    quotient, divisor = (x.ravel() for x in np.meshgrid(*2 * [np.arange(1.0, 200)]))
    random = np.random.default_rng(0)
    bits = random.integers(1, 24, 50000)
    quotient = np.append(quotient, np.ldexp(random.integers(1, 2**bits), random.integers(-100, 100, bits.size)))
    divisor = np.append(divisor, np.ldexp(random.integers(1, 2 ** (24 - bits)), random.integers(-126, 127, bits.size)))
    divisor[::3] *= -1
    fits = (abs(quotient * divisor) >= 2.0**-126) & (np.maximum(abs(quotient * divisor), abs(divisor)) < 2.0**128)
    a, b = np.float32([(quotient * divisor)[fits], divisor[fits]])
    np.testing.assert_array_equal(run("y = Div(a, b)", fused_or_not, a=a, b=b), quotient[fits])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_quotient_is_the_nearest_float(dtype, fused_or_not):
    a, b = np.random.default_rng(0).uniform(0.1, 10, (2, 20000)).astype(dtype)
    np.testing.assert_array_equal(run("y = Div(a, b)", fused_or_not, a=a, b=b), a / b)


def test_a_quotient_of_halves_is_exact_before_it_is_stored(fused_or_not):
    quotient, divisor = np.meshgrid(*2 * [np.arange(1, 45, dtype=np.float16)])
    y = run("q = Div(a, b) y = Floor(q)", fused_or_not, a=quotient * divisor, b=divisor)
    np.testing.assert_array_equal(y, quotient)


@pytest.mark.parametrize("divisor", [5, 7, -2, -5, 2**40 + 1])
def test_a_wide_modulus_by_a_constant(divisor, device):
    x = np.arange(-20, 20)
    np.testing.assert_array_equal(run("y = Mod(x, d)", device, weights={"d": [divisor]}, x=x), x % divisor)


@pytest.mark.parametrize("body", ["y = Cast <to = 10> (x)", "h = Cast <to = 10> (x) y = Cast <to = 1> (h)"])
def test_a_cast_to_f16_rounds_to_nearest(body, device):
    x = np.concatenate([NUMBERS, np.float32([65519, 65520, 2049, 2051])])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(body, device, x=x), x.astype(np.float16))


def test_a_cast_to_f8_rounds_once(device):
    x = np.array([17 + 1e-9, 17, 19 - 1e-9, -17 - 1e-9])
    y = run("h = Cast <to = 17> (x) y = Cast <to = 1> (h)", device, x=x)
    np.testing.assert_array_equal(y, [18, 16, 18, -18])


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [(np.float64, np.float32), (np.int32, np.float32), (np.int64, np.float64), (np.float32, np.int32)],
)
def test_a_round_trip_through_another_type_is_not_skipped(wide, narrow, device):
    x = np.array([0.1, 2**24 + 1, -(2**30) - 1] + [2**53 + 1] * (wide == np.int64), object).astype(wide)
    there, back = (onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in (narrow, wide))
    y = run(f"h = Cast <to = {there}> (x) y = Cast <to = {back}> (h)", device, x=x)
    np.testing.assert_array_equal(y, x.astype(narrow).astype(wide))


@pytest.mark.parametrize(("dtype", "factor"), [(np.int32, 2**29 + 1), (np.int64, 2**61 + 1), (np.int64, -(2**61) - 1)])
def test_arithmetic_on_open_sizes_wraps(dtype, factor):
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"s = Shape(x) n = Cast <to = {element}> (s) y = Mul(n, factor) y2 = Less(y, factor)"
    model = pumice.load(Graph(body, {"x": ("n",)}, {"factor": dtype(factor)}).model(), "cpu")
    for size in (3, 5, 9):
        product = np.array([size], dtype) * dtype(factor)
        y, is_less = model.run(np.zeros(size, np.float32)).values()
        assert (y, is_less) == (product, product < factor)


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


LARGE_INPUTS = {
    "matmul": ("y = MatMul(x, w)", (16, 64), {"w": np.eye(64, dtype=np.float32)}),
    "ragged matmul": ("y = MatMul(x, w)", (16, 37), {"w": np.eye(37, dtype=np.float32)}),
    "convolution": ("y = Conv(x, w)", (1, 3, 6, 6), {"w": np.eye(3, dtype=np.float32)[..., None, None]}),
    "attention": (
        "t = Transpose(w) p = MatMul(w, t) s = Softmax(p) y = MatMul(s, x)",
        (16, 16),
        {"w": np.eye(16, dtype=np.float32) * 10},
    ),
}


@pytest.mark.parametrize("name", LARGE_INPUTS)
def test_f16_precision_saturates_large_inputs(name, device):
    """Each graph gives its input back."""
    body, shape, weights = LARGE_INPUTS[name]
    x = np.ones(shape, np.float32)
    x.flat[[0, -1]] = 1e5, -3e38
    np.testing.assert_allclose(run(body, device, "f16", weights, x=x).clip(-65504, 65504), x.clip(-65504, 65504), 1e-3)


def test_f16_precision_saturates_large_quantised_weights(device):
    weights = {"codes": np.eye(64, dtype=np.int8) * 100, "scale": 1000.0}
    x = np.eye(64, dtype=np.float32)
    y = run("w = DequantizeLinear(codes, scale) y = MatMul(x, w)", device, "f16", weights, x=x)
    np.testing.assert_array_equal(y.clip(0, 65504), x * 65504)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_a_wholly_masked_row_attends_evenly(precision, device):
    body = "r = Relu(x) t = Transpose(r) p = MatMul(r, t) s = Add(p, mask) w = Softmax(s) y = MatMul(w, r)"
    x = np.arange(40, dtype=np.float32).reshape(5, 8) / 8
    y = run(body, device, precision, x=x, mask=np.full((5, 5), LOWEST))
    np.testing.assert_allclose(y, np.tile(x.mean(0), (5, 1)), rtol=1e-6)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / 2**0.5) / 2


ACTIVATIONS = {
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Gelu": gelu,
    'Gelu <approximate = "tanh">': lambda x: x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Selu": lambda x: 1.05070102 * np.where(x < 0, 1.67326319 * np.expm1(x), x),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": np.tanh,
}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("node", ACTIVATIONS)
def test_activations_are_finite_for_large_arguments_and_keep_nan(node, dtype, device):
    large = np.geomspace(10, np.finfo(dtype).max * 0.9, 200)
    x = np.concatenate([large, -large, [np.nan]]).astype(dtype)
    y = run(f"y = {node} (x)", device, x=x)
    np.testing.assert_allclose(y, exactly(ACTIVATIONS[node], x), 1e-5 if dtype == np.float32 else 1e-3, 1e-6)


def rows_with_oddities(columns):
    """Rows with a NaN, an infinity or both infinities at either end or in the middle, and one with none."""
    oddities = [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.inf, np.nan]]
    x = np.random.default_rng(0).uniform(0.98, 1.02, (3 * len(oddities) + 1, columns)).astype(np.float32)
    for row, (values, place) in zip(x, itertools.product(oddities, (0, columns // 2, columns - 1)), strict=False):
        row[[place, place - 1][: len(values)]] = values
    return x


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, 3, -1)


# Each takes x [rows, columns].
ACROSS_ROWS = {
    "y = ReduceSum <keepdims = 0> (x, last)": lambda x: x.sum(1),
    "y = ReduceProd <keepdims = 0> (x, last)": lambda x: x.prod(1),
    "y = ReduceMax <keepdims = 0> (x, last)": lambda x: x.max(1),
    "y = ReduceMin <keepdims = 0> (x, last)": lambda x: x.min(1),
    "y = ReduceLogSumExp <keepdims = 0> (x, last)": lambda x: np.log(np.exp(x).sum(1)),
    "y = Softmax(x)": softmax,
    "y = LayerNormalization(x, ones)": lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5),
    "y = Clip(x, low, high)": lambda x: np.clip(x, -2, 2),
    "y = MatMul(x, eye)": lambda x: (x[:, :, None] * np.eye(x.shape[1])).sum(1),  # a zero weight still makes a NaN
    "p = MatMul(x, full) y = Relu(p)": lambda x: np.maximum(x.sum(1, keepdims=True), 0).repeat(x.shape[1], 1),
    "u = Unsqueeze(x, middle) y = MaxPool <kernel_shape = [3]> (u)": lambda x: windows(x[:, None]).max(-1),
    "u = Unsqueeze(x, middle) y = AveragePool <kernel_shape = [3]> (u)": lambda x: windows(x[:, None]).mean(-1),
    "u = Unsqueeze(x, middle) y = Conv(u, taps)": lambda x: windows(x[:, None]).sum(-1),
}


@pytest.mark.parametrize("columns", [37, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize("body", ACROSS_ROWS)
def test_nan_and_infinity_reach_their_own_results_and_no_others(body, columns, device):
    x = rows_with_oddities(columns)
    weights = {"last": [-1], "middle": [1], "low": -2.0, "high": 2.0, "ones": np.ones(columns, np.float32)}
    weights |= {"eye": np.eye(columns, dtype=np.float32), "full": np.ones((columns, columns), np.float32)}
    weights["taps"] = np.ones((1, 1, 3), np.float32)
    np.testing.assert_allclose(run(body, device, weights=weights, x=x), exactly(ACROSS_ROWS[body], x), 1e-4, 1e-4)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_attention_keeps_nan_to_its_row_and_ignores_keys_masked_by_infinity(precision, device):
    body = "t = Transpose(k) p = MatMul(q, t) s = Add(p, mask) w = Softmax(s) y = MatMul(w, k)"
    random = np.random.default_rng(0)
    q, k = (random.integers(-8, 8, (rows, 8)).astype(np.float32) / 8 for rows in (5, 150))
    mask = np.zeros((5, 150), np.float32)
    q[0, 3], mask[1, :140], mask[2], mask[3, 70] = np.nan, -np.inf, -np.inf, np.inf
    expected = exactly(lambda q, k, mask: softmax(q @ k.T + mask) @ k, q, k, mask)
    np.testing.assert_allclose(
        run(body, device, precision, q=q, k=k, mask=mask), expected, 1e-3, 1e-3 if precision else 1e-6
    )


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


# Each takes x [1, 4, n], whose squares and sums are far beyond f16.
HALF_NORMS = {
    "y = InstanceNormalization(x, ones, zeros)": lambda x: standardized(x, 2),
    "y = GroupNormalization <num_groups = 4> (x, ones, zeros)": lambda x: standardized(x, 2),
    "y = MeanVarianceNormalization <axes = [2]> (x)": lambda x: standardized(x, 2),
    "y = LpNormalization(x)": lambda x: x / np.linalg.norm(x, axis=2, keepdims=True),
    "y = GlobalAveragePool(x)": lambda x: x.mean(2, keepdims=True),
    "y = Softmax(x)": softmax,
    "z = Sub(x, x) y = LogSoftmax(z)": lambda x: np.log(softmax(0 * x)),
}


@pytest.mark.parametrize("options", ["", pytest.param("passes=0&fusion=0", marks=pytest.mark.slow)])
@pytest.mark.parametrize("body", HALF_NORMS)
def test_f16_norms_do_not_overflow(body, options, device):
    x = np.random.default_rng(0).normal(9000, 5000, (1, 4, 70000)).astype(np.float16)
    weights = {"ones": np.ones(4, np.float16), "zeros": np.zeros(4, np.float16)}
    model = onnx.load_from_string(Graph(body, {"x": x}, weights).model())
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "n"
    y = pumice.load(model.SerializeToString(), device=with_options(device, options)).run(x)["y"]
    np.testing.assert_allclose(y, exactly(HALF_NORMS[body], x), 2e-3, 1e-5)


def test_f16_precision_keeps_the_statistics_of_a_spelled_out_norm_wide(device):
    body = "h = MatMul(x, eye) s = Mul(h, h) m = ReduceMean(s, last) r = Sqrt(m) n = Div(h, r) y = MatMul(n, eye)"
    x = np.random.default_rng(0).normal(0, 5000, (3, 96)).astype(np.float32)
    y = run(body, device, "f16", {"last": [-1], "eye": np.eye(96, dtype=np.float32)}, x=x)
    np.testing.assert_allclose(y, exactly(lambda x: x / np.sqrt((x * x).mean(1, keepdims=True)), x), 2e-3)


def test_every_f16_survives_the_trip_through_f32(device):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = run("y = Cast <to = 1> (x)", device, x=x)
    np.testing.assert_array_equal(wide, x.astype(np.float32))
    np.testing.assert_array_equal(run("y = Cast <to = 10> (x)", device, x=wide), x)
