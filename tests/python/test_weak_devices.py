"""Devices that lack 64-bit integers and narrow storage, or have the lowest limits that Vulkan allows."""

import numpy as np
import onnx
import pytest

import pumice
from graphs import Graph, check, with_options
from test_kernels import MATRIX_CASES, ROW_CASES, attention

VULKAN_MINIMUM = "max_bindings=4&max_group_threads=128&max_shared_bytes=16384&max_groups=65535&int64=0&narrow_storage=0"

# SwiftShader has no 64-bit integers, and the others are told to do without.
on_32_bits = pytest.mark.devices(
    "swiftshader", *(pytest.param(d, marks=pytest.mark.slow) for d in ("vulkan", "opencl"))
)


def run(body, device, **inputs):
    model = pumice.load(Graph(body, inputs).model(), device=with_options(device, "int64=0"))
    results = model.run(inputs)
    assert model.stats()["cpu_fallbacks"] == []
    return results["y"]


def numbers(dtype):
    """Both sides of each carry and of each rounding to f32, and random numbers of every length."""
    random = np.random.default_rng(0)
    edges = [(1 << bit) + step for bit in (0, 16, 24, 31, 32, 33, 53, 63) for step in (-1, 0, 1)]
    ties = [(odd << bit) + step for odd in (2**24 + 1, 2**24 + 3) for bit in (1, 8, 20, 39) for step in (-1, 0, 1)]
    drawn = [int(random.integers(2**64, dtype=np.uint64)) >> bit for bit in range(0, 64, 2)]
    return np.array([sign * n % 2**64 for n in edges + ties + drawn for sign in (1, -1)], np.uint64).astype(dtype)


def truncated_quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# In Python's integers, which never overflow.
OF_TWO = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": truncated_quotient,
    "Mod": lambda a, b: a % b if b else 0,
    "Min": min,
    "Max": max,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
}


@on_32_bits
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("operator", OF_TWO)
def test_wide_arithmetic_is_exact(operator, dtype, device):
    a, b = (x.ravel() for x in np.meshgrid(numbers(dtype), numbers(dtype)))
    expected = [OF_TWO[operator](*pair) % 2**64 for pair in zip(a.tolist(), b.tolist(), strict=True)]
    assert run(f"y = {operator}(a, b)", device, a=a, b=b).astype(np.uint64).tolist() == expected


@on_32_bits
@pytest.mark.parametrize(("operator", "function"), [("Neg", np.negative), ("Abs", np.abs), ("BitwiseNot", np.invert)])
def test_wide_functions_of_one(operator, function, device):
    x = numbers(np.int64)
    np.testing.assert_array_equal(run(f"y = {operator}(x)", device, x=x), function(x))


@on_32_bits
@pytest.mark.parametrize(("direction", "function"), [("LEFT", np.left_shift), ("RIGHT", np.right_shift)])
def test_wide_shifts(direction, function, device):
    x, count = np.meshgrid(numbers(np.uint64), np.arange(66, dtype=np.uint64))
    y = run(f'y = BitShift <direction = "{direction}"> (x, count)', device, x=x, count=count)
    np.testing.assert_array_equal(y, function(x, count))


def cast(x, to, device):
    return run(f"y = Cast <to = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(to))}> (x)", device, x=x)


@on_32_bits
@pytest.mark.parametrize("wide", [np.int64, np.uint64])
@pytest.mark.parametrize("other", [np.bool_, np.int8, np.int32, np.uint32, np.float32])
def test_casts_to_and_from_wide_integers(wide, other, device):
    x = numbers(wide)
    np.testing.assert_array_equal(cast(x, other, device), x.astype(other), strict=True)
    narrow = x.astype(other) * np.float32(0.37) if other == np.float32 else x.astype(other)
    np.testing.assert_array_equal(cast(narrow, wide, device), narrow.astype(wide), strict=True)


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("wide", [np.int64, np.uint64])
def test_a_device_with_f64_may_still_lack_wide_integers(wide, device):
    x = numbers(wide)
    np.testing.assert_array_equal(cast(x, np.float64, device), x.astype(np.float64))
    np.testing.assert_array_equal(cast(x * 0.37, wide, device), (x * 0.37).astype(wide))


@on_32_bits
def test_floats_saturate_in_wide_integers(device):
    x, limits = np.float32([np.nan, np.inf, -np.inf, 2.0**63, -(2.0**63), -0.9]), np.iinfo(np.int64)
    assert cast(x, np.int64, device).tolist() == [0, limits.max, limits.min, limits.max, limits.min, 0]


@on_32_bits
def test_an_index_is_out_of_range_by_its_high_word(device):
    with pytest.raises(pumice.InputError, match="out of range"):
        run("y = Gather(x, i)", device, x=np.zeros(4, np.float32), i=np.array([2**32 + 1]))


@pytest.mark.devices("swiftshader")
def test_f64_runs_on_the_cpu_and_is_reported(device):
    x = np.array([0.1, 1e300])
    model = pumice.load(Graph("[sum] y = Add(x, x)", {"x": x}).model(), device=device)
    np.testing.assert_array_equal(model.run({"x": x})["y"], x + x)
    assert model.stats()["cpu_fallbacks"] == ["sum"]


def summed(count):
    names = [f"x{i}" for i in range(count)]
    return Graph(
        f"y = Sum({', '.join(names)}) y2 = Concat <axis = 0> ({', '.join(names)})", dict.fromkeys(names, (3, 7))
    )


@pytest.mark.devices("swiftshader")
def test_more_operands_than_a_shader_binds(device):
    check(summed(70), device)


FLAGS = np.arange(21).reshape(3, 7) % 3 == 0
AT_THE_MINIMUM = {
    "many operands": summed(9),
    "a choice of three tensors": Graph("y = Where(c, a, b)", {"c": FLAGS, "a": ("n", 7), "b": ("n", 7)}),
    "a checked gather": Graph("y = Gather(x, i)", {"x": ("n", 7), "i": np.array([2, -1, 0])}),
    "attention with a mask": attention(2, "n", "n", 16, mask=(2, 1, "n")),
    "attention of the largest head size": attention(1, 20, 20, 256),
    **MATRIX_CASES,
    **ROW_CASES,
}
QUICK = [*list(AT_THE_MINIMUM)[:5], "matmul of a long K", "convolution of 3x3", "layer norm", "sum of integers"]


@pytest.mark.devices("swiftshader", pytest.param("opencl", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in AT_THE_MINIMUM]
)
def test_kernels_at_vulkans_lowest_limits(name, device):
    check(AT_THE_MINIMUM[name], with_options(device, f"{VULKAN_MINIMUM}&cores=64"), n=3)


@pytest.mark.devices("vulkan")
def test_attention_where_the_largest_group_is_no_power_of_two(device):
    check(attention(2, 24, 24, 16), with_options(device, "max_group_threads=192&cores=1"))
