"""ONNX's Attention against the package's reference, as ONNX Runtime follows older text; and what masks hide."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import pumice
from graphs import draw
from test_onnx_operators import build

pytestmark = pytest.mark.devices(
    "cpu", "vulkan", *(pytest.param(name, marks=pytest.mark.slow) for name in ("swiftshader", "opencl"))
)

KEYS = 9
INPUTS = "float[2,4,n,8] q, float[2,2,m,8] k, float[2,2,m,8] v, bool[2,1,n,m] seen, float[n,m] bias, int64[2] lengths"
# The attributes and further inputs of each. All hide the last key, and most leave some query with no key.
MASKINGS = {
    "a bool mask": ("", ", seen"),
    "causal": ("is_causal = 1", ""),
    "a static cache": ("is_causal = 1", ", , , , lengths"),
    "a static cache and a bias": ("is_causal = 1", ", bias, , , lengths"),
    "a window": ("left_window_size = 1, right_window_size = 2", ", seen, , , lengths"),
}


def feed(queries):
    arrays = draw({"q": (2, 4, queries, 8), "k": (2, 2, KEYS, 8), "v": (2, 2, KEYS, 8), "bias": (queries, KEYS)}, 0)
    seen = np.random.default_rng(0).random((2, 1, queries, KEYS)) < 0.7
    seen[0, 0, 0], seen[..., -1], seen[1, ..., 0], arrays["bias"][2:3] = False, False, True, -np.inf
    return arrays | {"seen": seen, "lengths": np.array([7, 2])}


def attention(name):
    attributes, inputs = MASKINGS[name]
    return build(INPUTS, f"y = Attention {f'<{attributes}>' if attributes else ''} (q, k, v{inputs})", 25)


@pytest.mark.parametrize("name", MASKINGS)
def test_a_hidden_key_has_no_effect_and_a_query_with_no_key_gives_zeros(device, name):
    source = attention(name)
    model = pumice.load(source.SerializeToString(), device)
    for queries in (1, 5):
        arrays = feed(queries)
        with np.errstate(invalid="ignore"):
            (expected,) = ReferenceEvaluator(source).run(None, arrays)
        arrays["k"][:, :, -1] = np.nan
        np.testing.assert_allclose(model.run(arrays)["y"], expected, atol=2e-6)
    assert "= attention" in model._dump()
    assert model.stats()["specializations"] == 1


@pytest.mark.parametrize("name", ["a bool mask", "a static cache"])
def test_a_nan_in_a_key_that_is_seen_shows(device, name):
    arrays = feed(1)
    arrays["k"][1, :, 0] = np.nan
    y = pumice.load(attention(name).SerializeToString(), device).run(arrays)["y"]
    assert np.isnan(y[1]).all()
    assert not np.isnan(y[0]).any()


@pytest.mark.parametrize(
    "operator",
    [
        "MultiHeadAttention <num_heads = 2> (q, k, v, , padding)",
        "MultiHeadAttention <num_heads = 2> (q, k, v, , lengths)",
        "MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, v)",
        "GroupQueryAttention <num_heads = 2, kv_num_heads = 2> (q, k, v, , , last, total)",
    ],
)
def test_microsoft_s_operators_hide_keys_too(device, operator):
    numbers = {"padding": [[1, 1, 1, 0]], "lengths": [3], "last": [3], "total": 4}
    inputs = ", ".join(f"float[1,4,16] {name}" for name in "qkv")
    source = build(inputs, f"y = com.microsoft.{operator}", **{name: np.int32(x) for name, x in numbers.items()})
    model, arrays = pumice.load(source.SerializeToString(), device), draw(dict.fromkeys("qkv", (1, 4, 16)), 0)
    expected = model.run(arrays)["y"][:, :3]
    arrays["k"][:, 3] = np.nan
    np.testing.assert_allclose(model.run(arrays)["y"][:, :3], expected, atol=1e-6, equal_nan=False)
    assert "= attention" in model._dump()
