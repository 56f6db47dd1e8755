"""Attention on the CPU widens 16-bit keys and values as it reads them."""

import numpy as np
import onnx
import pytest

import pumice

pytestmark = pytest.mark.devices("cpu")


@pytest.mark.parametrize("queries", [1, 9])
def test_attention_reads_f16_keys_and_values_where_they_lie(queries, device):
    text = f"""<ir_version: 10, opset_import: ["": 23]>
        g (float16[1,4,{queries},32] x, float16[1,2,300,32] k, float16[1,2,300,32] v) => (float16[1,4,{queries},32] y)
        {{ q = Neg(x) y = Attention(q, k, v) }}"""
    random = np.random.default_rng(0)
    x, k, v = (
        random.standard_normal((1, *shape, 32)).astype(np.float16) for shape in ((4, queries), (2, 300), (2, 300))
    )
    feed = {"x": x, "k": k, "v": v}
    model = pumice.load(onnx.parser.parse_model(text).SerializeToString(), device)

    weights = np.exp(-x.astype(np.float64) @ k.repeat(2, 1).swapaxes(2, 3) / 32**0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    np.testing.assert_allclose(model.run(feed)["y"], expected, rtol=1e-3, atol=1e-5)
    assert [step["type"] for step in model.profile(feed, runs=1).nodes] == ["Neg", "Attention"]
