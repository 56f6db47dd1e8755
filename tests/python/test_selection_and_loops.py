"""Suppression, top-k, wide concatenations and loops, which each have fast paths of their own."""

import functools
import re

import numpy as np
import pytest

import pumice
from graphs import reference
from test_onnx_ml import SLOW_GPUS, always_on_a_gpu
from test_onnx_operators import build, compare

pytestmark = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow), *SLOW_GPUS)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("limits", ["few, overlap, least", slow("all, overlap"), slow("most, overlap, least")])
@always_on_a_gpu
def test_suppression_takes_what_onnx_runtime_does(device, limits):
    constants = {"few": [7], "all": [2**62], "overlap": [0.25], "least": [0.8]}
    inputs = "float[b,n,4] boxes, float[b,3,n] scores, int64[1] most"
    source = build(inputs, f"y = NonMaxSuppression(boxes, scores, {limits})", **constants).SerializeToString()
    model, random = pumice.load(source, device), np.random.default_rng(0)
    for count, highest in ((700, 1), (700, 0.5), (3, 1)):
        # Whole corners make ratios that equal the limit, and boxes of no area. Scores have ties.
        boxes = random.integers(0, 12, (2, count, 4)).astype("f")
        scores = (random.random((2, 3, count)) * highest).round(2).astype("f")
        feed = {"boxes": boxes, "scores": scores, "most": np.array([40])}
        np.testing.assert_array_equal(model.run(feed)["y"], reference(source, feed)[0], strict=True)


@pytest.mark.parametrize(("dtype", "count"), [("float", 5), ("float", 300), ("int64", 40)])
def test_the_top_of_long_rows_is_that_of_a_stable_sort(device, dtype, count):
    body = "y, y1 = TopK(x, k) t = Transpose(x) y2, y3 = TopK <axis = 0, largest = 0> (t, k)"
    model = pumice.load(build(f"{dtype}[3,n] x", body, k=[count]).SerializeToString(), device)
    for length in (2500, count):
        rows = [np.random.default_rng(0).integers(-400, 400, length), np.arange(length), np.full(length, 3)]
        x = (np.array(rows) * 2**31).astype("f" if dtype == "float" else "q")
        results = model.run(x)
        np.testing.assert_array_equal(results["y1"], np.argsort(-x, kind="stable")[:, :count])
        np.testing.assert_array_equal(results["y3"].T, np.argsort(x, kind="stable")[:, :count])
        np.testing.assert_array_equal(results["y"], np.take_along_axis(x, results["y1"], 1))


@always_on_a_gpu
def test_nan_is_the_greatest_and_the_zeros_are_equal(device):
    x = np.random.default_rng(0).choice(np.float32([0.0, -0.0, -1e-42, -np.inf]), 500)
    x[[499, 70, 300, 200]] = [np.nan, -np.nan, np.inf, 1e-42]
    model = pumice.load(build("float[n] x", "y, y1 = TopK(x, k)", k=[9]).SerializeToString(), device)
    for each in (model, pumice.load(model._mlir([x.shape]).encode(), "cpu")):
        assert each.run(x)["y1"].tolist() == [70, 499, 300, 200, *np.flatnonzero(x == 0)[:5]]


@pytest.mark.parametrize(("element", "dtype"), [("float", "f"), slow("uint8", "B"), slow("double", "d")])
@always_on_a_gpu
def test_many_parts_take_few_kernels(device, element, dtype):
    widths = [index % 5 for index in range(70)]
    inputs = ", ".join(
        f"{element}[n,{width if index % 9 else f'w{index}'},2] x{index}" for index, width in enumerate(widths)
    )
    parts = ", ".join(f"x{index}" for index in range(len(widths)))
    model = pumice.load(build(inputs, f"y = Concat <axis = 1> ({parts})").SerializeToString(), device)
    arrays = [
        np.random.default_rng(index).integers(200, size=(3, width, 2)).astype(dtype)
        for index, width in enumerate(widths)
    ]
    np.testing.assert_array_equal(model.run(*arrays)["y"], np.concatenate(arrays, axis=1), strict=True)
    assert device.startswith("cpu") or model.stats()["dispatches"] < 12


def looping(body, carried="float[n,m] a, float[n,m] b", outputs="float[n,m] a1, float[n,m] b1", **constants):
    graph = f"<body = g (int64 i, bool c, {carried}) => (bool more, {outputs}) {{ {body} }}>"
    return build(
        "float[n,m] x, float[n,m] z", f"y, y1 = Loop {graph} (turns, go, x, z)", turns=150, go=True, **constants
    )


CARRIED = {
    "swapped": looping("more = Identity(c) a1 = Identity(b) b1 = Identity(a)"),
    "each from the other": looping("more = Identity(c) s = Add(a, b) a1 = Tanh(s) b1 = Sub(a, a1)"),
    "one stays": looping("more = Identity(c) s = Mul(a, b) a1 = Tanh(s) b1 = Identity(b)"),
    "one value twice": looping("more = Identity(c) s = Sub(a, b) a1 = Cos(s) b1 = Identity(a1)"),
    "read in reverse": looping(
        "more = Identity(c) r = Slice(a, last, far, first, last) s = Add(r, b) a1 = Tanh(s) b1 = Softmax(a)",
        last=[-1],
        far=[-99],
        first=[0],
    ),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_loop_s_values_reach_the_next_turn(device, name):
    compare(CARRIED[name], device)


@always_on_a_gpu
def test_a_loop_ends_where_its_data_says(device):
    """A turn beyond the last would read outside the table, and fail the run."""
    body = "e = Gather(table, i) more = Less(e, end) a1 = Add(a, e) b1 = Neg(b)"
    compare(looping(body, table=[1.0] * 36 + [3.0], end=2.0), device)


@pytest.mark.parametrize("hidden", [5, 16])
@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("RNN", 1, "")],
)
@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_a_small_recurrent_layer(device, operator, gates, options, hidden):
    outputs, initial = ("y, y1, y2", "h, h") if operator == "LSTM" else ("y, y1", "h")
    attributes = f'hidden_size = {hidden}, direction = "bidirectional"{options}'
    weights = {"w": (2, gates * hidden, 3), "r": (2, gates * hidden, hidden), "b": (2, 2 * gates * hidden)}
    inputs = f"float[t,n,3] x, int32[n] lengths, float[2,n,{hidden}] h"
    source = build(
        inputs, f"{outputs} = {operator} <{attributes}> (x, w, r, b, lengths, {initial})", **weights
    ).SerializeToString()
    model, random = pumice.load(source, device), np.random.default_rng(0)
    for steps, batch in ((9, 1), (2, 3), (4, 55)):
        feed = {
            "x": random.standard_normal((steps, batch, 3), "f"),
            "h": random.standard_normal((2, batch, hidden), "f"),
        }
        feed["lengths"] = random.integers(1, steps + 1, batch, "i")
        for (name, actual), expected in zip(model.run(feed).items(), reference(source, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-5, err_msg=name, strict=True)


@pytest.mark.parametrize(("operator", "gates", "hidden"), [("LSTM", 4, 203), ("GRU", 3, 250), ("LSTM", 4, 260)])
@pytest.mark.parametrize("threads", [1, 3])
def test_one_row_of_a_wider_recurrent_layer(operator, gates, hidden, threads):
    random = np.random.default_rng(0)
    shapes = {"w": (1, gates * hidden, 3), "r": (1, gates * hidden, hidden), "b": (1, 2 * gates * hidden)}
    weights = {name: random.standard_normal(shape, "f") / 16 for name, shape in shapes.items()}
    source = build(
        "float[t,1,3] x", f"y = {operator} <hidden_size = {hidden}> (x, w, r, b)", **weights
    ).SerializeToString()
    feed = {"x": random.standard_normal((7, 1, 3), "f")}
    actual = pumice.load(source, f"cpu://?threads={threads}").run(feed)["y"]
    np.testing.assert_allclose(actual, reference(source, feed)[0], rtol=1e-4, atol=1e-6, strict=True)


def test_an_iteration_of_an_lstm_is_three_steps_and_the_host_counts_them(device):
    source = build("float[t,1,8] x", "y, y1, y2 = LSTM <hidden_size = 8, clip = 9.0> (x, w, w)", w=(1, 32, 8))
    model = pumice.load(source.SerializeToString(), device)
    model.run(np.ones((20, 1, 8), "f"))
    first_loop = re.search(r"repeat .* times\n((?:  .*\n)*)", model._dump())[1]
    assert len(re.findall("^  step ", first_loop, re.MULTILINE)) == (3 if device.startswith("cpu") else 6)  # of two
