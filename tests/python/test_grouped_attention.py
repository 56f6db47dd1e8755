"""GroupQueryAttention against ONNX Runtime, call by call and with its cache as state."""

import numpy as np
import onnx.parser
import pytest

import pumice
from graphs import draw, reference

ROTARY = "do_rotary = 1"
CASES = {
    "plain": ("", "q, k, v", ""),
    "packed, with a scale": ("scale = 0.5", 'all, "", ""', ""),
    "rotated": (ROTARY, "q, k, v", ", cos, sin"),
    "rotated in neighbouring pairs": (f"{ROTARY}, rotary_interleaved = 1", "q, k, v", ", cos, sin"),
    "a window and a cap": ("local_window_size = 3, softcap = 2.0", "q, k, v", ""),
    "sinks": ("", "q, k, v", ', "", "", "", "", sinks'),
}


def model_of(name):
    attributes, projections, rest = CASES[name]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
        g (float[b,n,8] x, int32[b,t] mask, float[b,2,p,16] past_k, float[b,2,p,16] past_v)
            => (float[b,n,64] y, float[b,2,?,16] present_k, float[b,2,?,16] present_v) {{
          q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) all = Concat <axis = 2> (q, k, v)
          lengths = ReduceSum <keepdims = 0> (mask, axes) last = Sub(lengths, one)
          shape = Shape(mask) width = Gather(shape, index) total = Cast <to = 6> (width)
          y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2{", " if attributes else ""}{attributes}>
            ({projections}, past_k, past_v, last, total{rest})
        }}""")
    weights = {"wq": (8, 64), "wk": (8, 32), "wv": (8, 32), "cos": (64, 8), "sin": (64, 8), "sinks": (4,)}
    weights |= {"axes": [1], "one": np.int32(1), "index": 1}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in draw(weights, 0).items())
    return model.SerializeToString()


def calls(lengths, steps):
    """A prompt that is padded at its end, and then a token at a time."""
    for step in range(steps):
        mask = np.arange(max(lengths) + step) < np.array(lengths)[:, None] + step
        x = draw({"x": (len(lengths), 1 if step else max(lengths), 8)}, step)["x"] / 4
        yield {"x": x, "mask": mask.astype(np.int32)}, (slice(None) if step else mask)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.devices("cpu", "vulkan")
def test_a_batch_of_unequal_lengths_decodes_in_place(name, device):
    source = model_of(name)
    model, stats = pumice.load(source, device, state={"present_*": "past_*"}), []
    past = dict.fromkeys(["past_k", "past_v"], np.zeros((2, 2, 0, 16), np.float32))
    for feed, is_real in calls([5, 2], 14):
        expected, past["past_k"], past["past_v"] = reference(source, feed | past)
        np.testing.assert_allclose(model.run(feed)["y"][is_real], expected[is_real], rtol=1e-4, atol=1e-5)
        stats.append(model.stats())
    np.testing.assert_allclose(model.state["past_k"].numpy()[0], past["past_k"][0], atol=1e-5)
    assert stats[1] == stats[-1]
    assert stats[-1]["cpu_fallbacks"] == []


def test_a_cache_may_be_longer_than_its_contents(device):
    source = model_of("rotated")
    model, past = pumice.load(source, device), dict.fromkeys(["past_k", "past_v"], np.zeros((1, 2, 9, 16), np.float32))
    for feed, _ in calls([3], 3):
        actual, expected = model.run(feed | past), reference(source, feed | past)
        for ours, theirs in zip(actual.values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
        past = {"past_k": actual["present_k"], "past_v": actual["present_v"]}
    assert model.stats()["specializations"] == 1


def test_a_cache_need_not_be_initialised(device):
    """The shorter sequence leaves places unwritten that the longer one has reached."""
    source = model_of("plain")
    model = pumice.load(source, device)
    clean, past = ({name: np.full((2, 2, 9, 16), x, np.float32) for name in ("past_k", "past_v")} for x in (0, np.nan))
    for feed, is_real in calls([5, 2], 4):
        expected, clean["past_k"], clean["past_v"] = reference(source, feed | clean)
        actual, past["past_k"], past["past_v"] = model.run(feed | past).values()
        np.testing.assert_allclose(actual[is_real], expected[is_real], rtol=1e-4, atol=1e-5)
