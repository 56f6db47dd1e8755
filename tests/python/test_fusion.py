"""What fuses into how many kernels, and that it still gives the right answer."""

import re

import numpy as np
import pytest

import pumice
from graphs import Graph, assert_matches, check, reference
from test_onnx_operators import build

HEADS = "{0}1 = MatMul(x, w{0}) {0}2 = Reshape({0}1, split) {0} = Transpose <perm = [0, 2, {1}]> ({0}2)"
SELF_ATTENTION = f"""
    {HEADS.format("q", "1, 3")} {HEADS.format("k", "3, 1")} {HEADS.format("v", "1, 3")}
    p = MatMul(q, k) s = Div(p, scale) m = Where(keep, s, lowest) w = Softmax(m) a = MatMul(w, v)
    t = Transpose <perm = [0, 2, 1, 3]> (a) h = Reshape(t, merge) o = MatMul(h, wq) y = Add(o, x)"""
# Each round reads the one before twice, as those of a hash do.
ROUNDS = "r0 = Neg(x)" + "".join(
    f" a{i} = Mul(r{i}, half) m{i} = Max(a{i}, r{i}) r{i + 1} = Neg(m{i})" for i in range(24)
)

# Each case: the graph, its dispatches, and the barriers between them.
CASES = {
    "a short branch runs beside a long one": (
        Graph(
            "a = MatMul(x, w) b = MatMul(a, w) c = MatMul(x, v) y = Add(b, c)",
            {"x": (5, 8)},
            {"w": (8, 8), "v": (8, 8)},
        ),
        3,
        1,
    ),
    "a chain of elementwise nodes": (Graph("a = Add(x, z) b = Tanh(a) y = Mul(b, a)", {"x": (4, 6), "z": (6,)}), 1, 0),
    "rounds that share their values": (Graph(f"{ROUNDS} y = Abs(r24)", {"x": (4, 6)}, {"half": 0.5}), 1, 0),
    "a long chain that two steps want is stored by one more": (
        Graph(
            f"{ROUNDS} p = MatMul(x, w) y = Add(p, r24) q = MatMul(y, w) y2 = Add(q, r24)",
            {"x": (4, 6)},
            {"half": 0.5, "w": (6, 6)},
        ),
        3,
        1,
    ),
    "a dear mask is made once": (
        Graph(
            f"{ROUNDS} k = Less(r24, x) p = MatMul(x, w) y = Where(k, p, x) q = MatMul(y, w) y2 = Where(k, q, x)",
            {"x": (4, 6)},
            {"half": 0.5, "w": (6, 6)},
        ),
        3,
        2,
    ),
    "views fold into indices": (
        Graph(
            "t = Transpose(x) r = Reshape(t, shape) y = Add(r, z)", {"x": (4, 6), "z": (2, 3, 4)}, {"shape": [2, 3, 4]}
        ),
        1,
        0,
    ),
    "a reshape that cuts across a transpose": (
        Graph("t = Transpose(x) r = Reshape(t, shape) y = Transpose(r)", {"x": (4, 6)}, {"shape": [4, 6]}),
        2,
        1,
    ),
    "bias, GELU and a residual join a matmul": (
        Graph("p = MatMul(x, w) a = Add(p, b) g = Gelu(a) y = Add(g, x)", {"x": (2, 5, 8)}, {"w": (8, 8), "b": (8,)}),
        1,
        0,
    ),
    "one matmul gives two results": (Graph("y = MatMul(x, w) y2 = Relu(y)", {"x": (5, 8)}, {"w": (8, 8)}), 1, 0),
    "independent matmuls share a barrier": (
        Graph("y = MatMul(x, w) y2 = MatMul(x, v)", {"x": (5, 8)}, {"w": (8, 8), "v": (8, 4)}),
        2,
        0,
    ),
    "a norm that is spelled out": (
        Graph(
            """m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, epsilon)
                 s = Sqrt(e) y = Div(d, s)""",
            {"x": (6, 40)},
            {"last": [-1], "epsilon": 1e-5},
        ),
        1,
        0,
    ),
    "a norm from two sibling sums": (
        Graph(
            "m = ReduceMean(x, last) q = Mul(x, x) v = ReduceMean(q, last) d = Sub(x, m) y = Div(d, v)",
            {"x": (6, 40)},
            {"last": [-1]},
        ),
        1,
        0,
    ),
    "embeddings and their norm": (
        Graph(
            "a = Gather(words, i) b = Add(a, places) y = LayerNormalization(b, g)",
            {"i": np.array([[3, 0, 9]])},
            {"words": (10, 16), "places": (3, 16), "g": (16,)},
        ),
        1,
        0,
    ),
    "a residual block stays channels-last": (
        Graph(
            """a = Conv <pads = [1, 1, 1, 1]> (x, w, b) n = BatchNormalization(a, g, b, m, v) r = Relu(n)
                 c = Conv <pads = [1, 1, 1, 1]> (r, w) s = Add(c, r) y = GlobalAveragePool(s)""",
            {"x": (1, 4, 6, 6)},
            {"w": (4, 4, 3, 3), "g": (4,), "b": (4,), "m": (4,), "v": np.full(4, 2, np.float32)},
        ),
        3,
        2,
    ),
    "padding folds into a convolution": (
        Graph(
            "p = Pad(x, pads) y = Conv(p, w)",
            {"x": (1, 2, 5, 5)},
            {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "w": (3, 2, 3, 3)},
        ),
        1,
        0,
    ),
    "matmuls write into a concatenation": (
        Graph(
            "a = MatMul(x, w) b = MatMul(x, v) c = Concat <axis = 1> (a, b) y = Softmax(c)",
            {"x": (5, 8)},
            {"w": (8, 8), "v": (8, 4)},
        ),
        3,
        2,
    ),
    "a slice of a concatenation is its part": (
        Graph(
            "a = MatMul(x, w) b = MatMul(x, v) c = Concat <axis = 1> (a, b, a) y = Slice(c, first, end, last)",
            {"x": (5, 8)},
            {"w": (8, 8), "v": (8, 4), "first": [8], "end": [12], "last": [1]},
        ),
        1,
        0,
    ),
    "self-attention with its heads": (
        Graph(
            SELF_ATTENTION,
            {"x": (2, 6, 16), "keep": np.tri(6, dtype=bool)},
            {
                "wq": (16, 16),
                "wk": (16, 16),
                "wv": (16, 16),
                "split": [2, 6, 2, 8],
                "merge": [2, 6, 16],
                "scale": 60.0,
                "lowest": float(np.finfo(np.float32).min),
            },
        ),
        5,
        2,
    ),
    "constants and shapes fold away": (
        Graph("s = Shape(x) e = Exp(c) f = Expand(e, s) y = Add(x, f)", {"x": (4, 6)}, {"c": (6,)}),
        1,
        0,
    ),
    "repeated and unused work goes": (
        Graph("a = MatMul(x, w) b = MatMul(x, w) c = MatMul(a, w) y = Add(a, b)", {"x": (5, 8)}, {"w": (8, 8)}),
        1,
        0,
    ),
}


@pytest.mark.devices("cpu", "vulkan", "opencl")
@pytest.mark.parametrize("name", CASES)
def test_fusion(name, device):
    graph, dispatches, barriers = CASES[name]
    stats = check(graph, device)
    if device != "cpu":  # whose kernels may take several launches, and run one at a time
        assert (stats["dispatches"], stats["barriers"]) == (dispatches, barriers)


def test_only_the_ends_of_a_convolutional_network_are_transposed():
    dump = pumice.load(CASES["a residual block stays channels-last"][0].model(), device="cpu")._dump()
    assert dump.count("transpose{permutation=[0,2,3,1]}(%0)") == dump.count("transpose{permutation=[0,3,1,2]}") == 1
    assert dump.partition("reduce")[0].count("= mul(") == 1  # all that is left of the batch norm, beside the bias


@pytest.mark.parametrize(
    "norm",
    [
        "n = GroupNormalization <num_groups = 2> (c, g, b)",
        "s = Reshape(c, groups) i = InstanceNormalization(s, g, b) whole = Shape(c) n = Reshape(i, whole)",
    ],
    ids=["as one node", "as PyTorch exports it"],
)
@pytest.mark.parametrize("height", [5, "n"])
def test_channels_stay_last_through_a_group_norm(norm, height):
    weights = {"w": (8, 8, 1, 1), "g": (2,), "b": (2,), "groups": [0, 2, -1]}
    graph = Graph(f"c = Conv(x, w) {norm} y = Conv(n, w)", {"x": (3, 8, height, 6)}, weights)
    check(graph, "cpu", n=5)
    model = pumice.load(graph.model(), device="cpu")
    model.run(graph.feed(n=5))
    transposed = re.findall(r"= transpose.* : f32\[(.*)\]", model._dump())
    assert sum("6" in shape.split(",") for shape in transposed) == 2  # of images, only the input and the result


@pytest.mark.devices("vulkan")
def test_the_filter_of_a_transposed_convolution_is_laid_out_at_load(device):
    graph = Graph("y = ConvTranspose <strides = [2, 2]> (x, w)", {"x": (1, 4, 5, 5)}, {"w": (4, 3, 2, 2)})
    assert check(graph, device)["dispatches"] == 1


@pytest.mark.parametrize(("stride", "pads"), [(1, [1, 1]), (1, [0, 2]), (1, [2, 2]), (2, [2, 1]), (2, [3, 4])])
def test_a_transposed_convolution_computes_no_whole_stride_that_it_would_crop(stride, pads):
    body = f"y = ConvTranspose <strides = [{stride}], pads = {pads}> (x, w)"
    graph = Graph(body, {"x": (1, 2, 9)}, {"w": (2, 3, 3 * stride)})
    check(graph, "cpu")
    positions = 9 + max(0, 2 - sum(pad // stride for pad in pads))
    dump = pumice.load(graph.model(), device="cpu")._dump()
    assert f"f32[1,{positions},{3 * stride}]" in next(line for line in dump.splitlines() if "= convolution" in line)


def masked_attention(queries_part, weights):
    """The mask is built as exporters build it, from a part for the queries and a part for the keys."""
    body = f"""{queries_part} kept = Greater(padding, zero) seen = And(asks, kept) mask = Where(seen, zero, low)
        t = Transpose(x) p = MatMul(x, t) s = Add(p, mask) w = Softmax(s) y = MatMul(w, x)"""
    return Graph(body, {"x": ("n", 8), "padding": (1, "n")}, {"zero": 0.0, "low": -30.0, **weights})


def positions_from(least):
    body = """shape = Shape(x) n = Gather(shape, first) places = Range(first, n, one)
        column = Unsqueeze(places, axes) asks = GreaterOrEqual(column, least)"""
    return masked_attention(body, {"first": 0, "one": 1, "axes": [1], "least": least})


MASKS = {
    "a constant that is all true": (masked_attention("", {"asks": np.ones((70, 1), bool)}), {"n": 70}, True),
    "a constant with one exception": (masked_attention("", {"asks": np.arange(70)[:, None] < 69}), {"n": 70}, False),
    "fixed positions from 0": (positions_from(0), {"n": 70}, True),
    "open positions from 0": (positions_from(0), {}, True),
    "open positions from 1": (positions_from(1), {}, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_the_same_for_all_queries_has_one_row(name):
    graph, dims, has_one_row = MASKS[name]
    model, feed = pumice.load(graph.model(dims), "cpu"), graph.feed(n=70)
    assert_matches(model.run(feed), reference(graph.model(dims), feed))
    (row_stride,) = re.findall(r"^  attention.*:(\w+), \w+:1\]$", model._dump(), re.MULTILINE)
    assert (row_stride == "0") == has_one_row


@pytest.mark.devices("vulkan", "opencl")
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((48, 32), (1, 0)), (("n", 24, 20), (0, 2, 1)), ((32, 5, "n", 16), (3, 1, 2, 0)), ((7, 9, 6), (2, 0, 1))],
)
def test_a_map_that_transposes_reaches_every_element(device, dtype, shape, order):
    """Its threads take the elements in an order of their own."""
    inputs = f"{dtype}[{','.join(map(str, shape))}] x"
    model = pumice.load(
        build(inputs, f"t = Transpose <perm = {list(order)}> (x) y = Neg(t)").SerializeToString(), device
    )
    for size in (1, 5, 6):
        x = np.random.default_rng(size).standard_normal([size if axis == "n" else axis for axis in shape])
        x = x.astype("f2" if dtype == "float16" else "f4")
        np.testing.assert_array_equal(model(x), -x.transpose(order), strict=True)


@pytest.mark.devices("vulkan", "swiftshader", "opencl")
@pytest.mark.parametrize("rows", [1, 40])
def test_a_matmul_reads_operands_that_were_widened_as_they_lie(device, rows):
    """The sums are still f32, and far beyond the range of f16."""
    body = "a = Cast <to = 1> (x) b = Cast <to = 1> (z) t = Transpose(b) y = MatMul(a, t)"
    model = pumice.load(build(f"float16[{rows},64] x, float16[48,64] z", body).SerializeToString(), device)
    x, z = (np.random.default_rng(lines).normal(0, 3000, (lines, 64)).astype("f2") for lines in (rows, 48))
    assert_matches(model.run(x, z), [(x.astype("f8") @ z.astype("f8").T).astype("f4")])
    assert re.search(r"matmul input\d:f16\[.*\] input\d:f16\[", model._dump())
