"""Models in bf16: on matrix hardware that takes that type, and under `precision="f16"` on any other."""

import numpy as np
import onnx.parser
import pytest
from ml_dtypes import bfloat16, finfo

import pumice
from graphs import with_options

RANDOM = np.random.default_rng(0)
# The result is rounded to 8 bits, and attention's weights are too.
TOLERANCE = 4e-3


def bfloats(*shape, scale=1.0):
    return (RANDOM.standard_normal(shape) * scale).astype(bfloat16)


def run(body, feed, weights, uri, **options):
    """The result, and the names of the kernels that made it."""
    inputs = ", ".join(f"bfloat16{list(x.shape)} {name}" for name, x in feed.items())
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> g ({inputs}) => () {{ {body} }}')
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    loaded = pumice.load(model.SerializeToString(), uri, **options)
    launches = [each["name"] for node in loaded.profile(feed, runs=1).nodes for each in node["launches"]]
    return loaded.run(feed)["y"].astype(np.float64), " ".join(launches)


def assert_close(result, expected):
    assert np.linalg.norm(result - expected) <= TOLERANCE * np.linalg.norm(expected)


def exact(x):
    return x.astype(np.float64)


OPTIONS = ["", pytest.param("fragment_layout=0", marks=pytest.mark.slow)]


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("sizes", [(67, 72, 50), pytest.param((512, 256, 384), marks=pytest.mark.slow)], ids=str)
def test_a_matmul_keeps_the_range_of_bf16(sizes, options, device):
    rows, k, columns = sizes
    x, w = bfloats(rows, k, scale=1e12), bfloats(k, columns, scale=1e-9)
    result, _ = run("a = Neg(x) y = MatMul(a, w)", {"x": x}, {"w": w}, with_options(device, options))
    assert_close(result, -exact(x) @ exact(w))


@pytest.mark.devices("vulkan", "opencl")
def test_a_matmul_rounds_its_sums_to_nearest_even(device):
    """Each sum has three terms, and is exact in f32."""
    heads = [1, 1 + 2**-7, 2 - 2**-7, 2.0**100, float(finfo(bfloat16).max), np.inf, np.nan]
    units = [2.0 ** (np.frexp(head)[1] - 8) for head in heads]
    tails = [(0, 0), (0.25, 0), (0.5, -(2**-16)), (0.5, 0), (0.5, 2**-16), (0.75, 0)]
    x = np.array([[head, a * unit, b * unit] for head, unit in zip(heads, units, strict=True) for a, b in tails])
    w = np.tile([1, -1], (3, 4))
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (x @ w).astype(np.float32).astype(bfloat16)
    result, _ = run("y = MatMul(x, w)", {"x": x.astype(bfloat16)}, {"w": w.astype(bfloat16)}, device)
    np.testing.assert_array_equal(result, exact(expected))


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("options", OPTIONS)
def test_causal_attention_ignores_a_hidden_nan(options, device):
    q, k, v = (bfloats(1, 2, 70, 32) for _ in range(3))
    scores = np.where(np.tri(70, dtype=bool), exact(q) @ exact(k).swapaxes(2, 3) / 32**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True) @ exact(v)
    v[:, :, 69, 3] = np.nan
    result, _ = run(
        "y = Attention <is_causal = 1> (q, k, v)", {"q": q, "k": k, "v": v}, {}, with_options(device, options)
    )
    assert_close(result[:, :, :69], expected[:, :, :69])
    assert np.isnan(result[:, :, 69, 3]).all()


@pytest.mark.devices("vulkan")
def test_f16_precision_reaches_matrix_hardware_that_has_no_bf16(device):
    x, w = bfloats(32, 64), bfloats(64, 32)
    uri = with_options(device, "bf16_matrix=0")
    for precision, has_fragments in ((None, False), ("f16", True)):
        result, launches = run("a = Neg(x) y = MatMul(a, w)", {"x": x}, {"w": w}, uri, precision=precision)
        assert_close(result, -exact(x) @ exact(w))
        assert (" plain " not in launches) == has_fragments


@pytest.mark.devices("vulkan", "opencl")
def test_a_batch_against_one_matrix_is_one_gemm(device):
    x, w = bfloats(12, 5, 32), bfloats(32, 24)
    result, launches = run(
        "t = Transpose <perm = [1, 0, 2]> (x) y = MatMul(t, w)", {"x": x}, {"w": np.stack([w])}, device
    )
    assert_close(result, exact(x).swapaxes(0, 1) @ exact(w))
    assert "matmul 1x60x24x32 " in launches
