"""Each kind of kernel, at sizes that take it through its edges and variants."""

import re

import numpy as np
import pytest

import pumice
from graphs import Graph, assert_matches, check, is_emulated, reference, with_options

OPAQUE = "fragment_layout=0"


def matmul(a, b, constant=True, before=""):
    body = before or "y = MatMul(a, b)"
    return Graph(body, {"a": a}, {"b": b}) if constant else Graph(body, {"a": a, "b": b})


def conv(x, w, attributes=""):
    """After a Relu, so that the convolution reads a tensor of its own device's making."""
    return Graph(f"r = Relu(x) y = Conv <{attributes}> (r, w, b)".replace("<>", ""), {"x": x}, {"w": w, "b": w[:1]})


def second_conv(x, channels, w, attributes=""):
    """Behind another, so that its input is channels-last."""
    body = f"h = Conv(x, v) y = Conv <{attributes}> (h, w, b)".replace("<>", "")
    return Graph(body, {"x": x}, {"v": (channels, x[1]) + (1,) * (len(x) - 2), "w": w, "b": w[:1]})


def attention(batch, queries, keys, head_size, value_size=None, mask=None):
    """Relu makes the operands temporaries, which f16 precision narrows."""
    body = f"""
        q = Relu(a) k = Relu(b) v = Relu(c)
        t = Transpose <perm = [0, 2, 1]> (k) p = MatMul(q, t) s = Mul(p, scale)
        {"m = Add(s, mask)" if mask else "m = Identity(s)"} w = Softmax <axis = -1> (m) y = MatMul(w, v)"""
    inputs = {
        "a": (batch, queries, head_size),
        "b": (batch, keys, head_size),
        "c": (batch, keys, value_size or head_size),
    }
    return Graph(body, inputs | ({"mask": mask} if mask else {}), {"scale": head_size**-0.5})


def reduction(operator, shape, axes):
    return Graph(f"y = {operator}(x, axes)", {"x": shape}, {"axes": axes})


def layer_norm(shape, columns):
    return Graph("y = LayerNormalization(x, g, b)", {"x": shape}, {"g": (columns,), "b": (columns,)})


def group_norm(x, channels, groups):
    """As exporters spell it, between convolutions."""
    body = """h = Conv(x, v, offset) s = Shape(h) g = Reshape(h, groups) n = InstanceNormalization(g, one, zero)
        r = Reshape(n, s) m = Mul(r, scale) y = Conv(m, w)"""
    weights = {"v": (channels, x[1], 1, 1), "w": (2, channels, 1, 1), "scale": (channels, 1, 1)}
    weights |= {"one": np.ones(groups, "f4"), "zero": np.zeros(groups, "f4"), "offset": (channels,)}
    return Graph(body, {"x": x}, weights | {"groups": [0, groups, -1]})


MATRIX_CASES = {
    "matmul of whole tiles": matmul((128, 128), (128, 128)),
    "matmul of ragged tiles": matmul((67, 72), (72, 136)),
    "matmul of odd sizes": matmul((19, 37), (37, 23)),
    "matmul of one row": matmul((1, 200), (200, 50)),
    "matmul of a few rows": matmul((5, 1100), (1100, 37)),
    "matmul of a few rows in each of a batch": matmul((3, 2, 21), (3, 21, 10)),
    "matmul of one row by activations": matmul((1, 44), (30, 44), False, "t = Transpose(b) y = MatMul(a, t)"),
    "matmul of one column": matmul((33, 16), (16, 1)),
    "matmul of a long K": matmul((9, 9000), (9000, 12)),
    "matmul of a batch and shared weights": matmul((3, 5, 24), (24, 16)),
    "matmul of batched weights": matmul((2, 3, 9, 24), (3, 24, 16)),
    "matmul of batched weights in panels": matmul((3, 9, 64), (3, 64, 7)),
    "matmul of activations": matmul((2, 40, 24), (2, 24, 48), False, "c = Relu(b) y = MatMul(a, c)"),
    "matmul of ragged activations": matmul((2, 7, 13), (2, 13, 21), False, "c = Relu(b) y = MatMul(a, c)"),
    "matmul of a transposed left": matmul((24, 40), (24, 16), True, "t = Transpose(a) y = MatMul(t, b)"),
    "convolution of an image": conv((1, 3, 21, 18), (16, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
    "convolution of 3x3": second_conv((2, 4, 9, 10), 16, (24, 16, 3, 3), "pads = [1, 1, 1, 1]"),
    "convolution of 1x1 with a stride": second_conv((1, 4, 9, 9), 24, (10, 24, 1, 1), "strides = [2, 2]"),
    "convolution with dilation": second_conv((1, 4, 11, 9), 5, (7, 5, 3, 2), "dilations = [2, 3], pads = [0, 2, 1, 0]"),
    "convolution in groups": second_conv((1, 4, 6, 6), 16, (12, 8, 3, 3), "group = 2, pads = [1, 1, 1, 1]"),
    "convolution of panels": second_conv((1, 4, 5, 4), 128, (10, 64, 2, 3), "group = 2, pads = [1, 1, 0, 1]"),
    "convolution in one dimension": conv((2, 8, 50), (8, 8, 3), "pads = [1, 1]"),
    "convolution in three dimensions": second_conv((1, 2, 4, 5, 6), 8, (4, 8, 2, 3, 1), "pads = [1, 1, 0, 0, 1, 0]"),
    "depthwise": second_conv((2, 4, 9, 8), 16, (16, 1, 3, 3), "group = 16, pads = [1, 1, 1, 1], strides = [2, 1]"),
    "depthwise of 7x7": second_conv((1, 4, 9, 8), 6, (6, 1, 7, 7), "group = 6, pads = [3, 3, 3, 3]"),
    "convolution of patches": conv((2, 3, 8, 24), (10, 3, 4, 8), "strides = [4, 8]"),
    "depthwise with a multiplier": conv((1, 4, 7, 7), (8, 1, 3, 3), "group = 4"),
    "convolution by a filter that is passed": Graph("y = Conv(x, w)", {"x": (1, 8, 6, 5), "w": (12, 8, 3, 3)}),
    "convolution by a filter that is computed": Graph(
        "f = Abs(w) y = Conv <group = 2> (x, f)", {"x": (1, 20, 7), "w": (6, 10, 2)}
    ),
    "max pool": Graph(
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)", {"x": (2, 8, 9, 9)}
    ),
    "average pool": Graph("y = AveragePool <kernel_shape = [2, 3], pads = [1, 1, 0, 1]> (x)", {"x": (1, 5, 6, 7)}),
    "attention of one block": attention(2, 16, 32, 32),
    "attention of many blocks": attention(1, 70, 300, 64, mask=(1, 1, 300)),
    "attention of odd sizes": attention(3, 5, 11, 6, 10, mask=(5, 11)),
    "attention of one query": attention(4, 1, 40, 128, mask=(4, 1, 40)),
    "attention of two queries at odd head sizes": attention(2, 2, 75, 6, 200, mask=(2, 75)),
    "attention of one query over a long cache": attention(1, 1, 5000, 24),
}

ROW_CASES = {
    "softmax": Graph("y = Softmax(x)", {"x": (5, 77)}),
    "softmax across rows": Graph("y = Softmax <axis = 1> (x)", {"x": (2, 9, 40)}),
    "softmax too long for registers": Graph("y = Softmax(x)", {"x": (2, 20000)}),
    "layer norm": layer_norm((3, 4, 384), 384),
    "layer norm of many rows": layer_norm((700, 20), 20),
    "mean over an image": reduction("ReduceMean", (2, 7, 7, 70), [1, 2]),
    "maximum over scattered axes": reduction("ReduceMax", (3, 4, 5, 6), [0, 2]),
    "sum in two stages": Graph("s = Mul(x, x) y = ReduceSum(s)", {"x": (300, 700)}),
    "sum of groups of channels in two stages": reduction(  # of whole numbers, which the reference adds exactly
        "ReduceSum", np.arange(102000, dtype=np.float32).reshape(2, 1700, 3, 10) % 97, [1, 3]
    ),
    "group norm of a large image": group_norm((2, 3, 64, 64), 20, 4),
    "running sum from the end": Graph("y = CumSum <reverse = 1> (x, axis)", {"x": (2, 12)}, {"axis": 1}),
    "sum of nothing": reduction("ReduceSum", (3, 0), [1]),
    "sum of integers": reduction("ReduceSum", np.arange(900).reshape(3, 300) << 33, [1]),
}

DYNAMIC_CASES = {
    "matmul": matmul(("n", 24), (24, 40)),
    "matmul of weights in panels": matmul(("n", 96), (96, 9)),
    "matmul of a dynamic K": matmul((5, "n"), ("n", 16), False, "c = Relu(b) y = MatMul(a, c)"),
    "convolution": second_conv((1, 3, "n", 6), 8, (8, 8, 3, 3), "pads = [1, 1, 1, 1], strides = [2, 2]"),
    "attention of one query": attention(2, 1, "n", 16, mask=(2, 1, "n")),
    "attention": attention(2, "n", "n", 16, mask=(2, 1, "n")),
    "softmax": Graph("y = Softmax(x)", {"x": (3, "n")}),
    "layer norm": layer_norm(("n", 48), 48),
    "group norm": group_norm((2, 3, "n", "n"), 16, 2),
}


@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize("name", MATRIX_CASES)
def test_matrix_kernels(name, precision, device):
    check(MATRIX_CASES[name], device, precision)


@pytest.mark.parametrize("name", ROW_CASES)
def test_row_kernels(name, device):
    check(ROW_CASES[name], device)


@pytest.mark.parametrize("name", DYNAMIC_CASES)
def test_one_compilation_serves_all_sizes(name, device):
    graph = DYNAMIC_CASES[name]
    precision = None if device == "cpu" or "=0" in device else "f16"
    model = pumice.load(graph.model(), device=device, precision=precision)
    for size in (1, 3, 7, 33, 47, 8, 130):
        feed = graph.feed(n=size)
        assert_matches(model.run(feed), reference(graph.model(), feed), precision)
    assert model.stats()["specializations"] == 1


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", ["matmul of whole tiles", "convolution of 3x3", "attention of one block"])
def test_f16_uses_cooperative_matrices(name, device):
    own = "cooperative" if name.startswith("conv") else "registers"
    for precision, options, engine in (("f16", "", own), ("f16", OPAQUE, "cooperative"), (None, "", "plain")):
        model = pumice.load(MATRIX_CASES[name].model(), with_options(device, options), precision=precision)
        assert f" {engine} " in model._dump()


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", [name for name in MATRIX_CASES if name.startswith(("mat", "conv", "att"))])
def test_fragments_of_an_unknown_layout(name, device):
    check(MATRIX_CASES[name], with_options(device, OPAQUE), "f16")


TUNED = ["matmul of ragged tiles", "convolution of 3x3", "attention of odd sizes", "attention of one query"]


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("candidates", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [pytest.param(TUNED[0], marks=pytest.mark.slow), *TUNED[1:], "matmul of a few rows"])
def test_every_candidate_kernel_is_right(name, candidates, device):
    model = pumice.load(MATRIX_CASES[name].model(), with_options(device, "cores=16"), precision="f16", tune=candidates)
    verdicts = [(each["launches"], each["verdict"]) for step in model.tuning() for each in step["candidates"]]
    assert len(verdicts) >= 3
    assert [launches for launches, verdict in verdicts if verdict != "right"] == []


def behind_a_convolution(x, channels, body):
    return Graph(f"h = Conv(x, v) {body}", {"x": x}, {"v": (channels, x[1]) + (1,) * (len(x) - 2)})


ROOMY = "architecture=nvidia&cores=1"
# Steps whose candidates differ in more than their sizes: the device's options, the precision, and one such launch.
VARIED = {
    "pixels that share a window's loads": (
        second_conv((2, 4, 6, 9), 8, (8, 1, 7, 7), "group = 8, pads = [3, 3, 3, 3]"),
        *(ROOMY, None, "depthwise by 4x4"),
    ),
    "the same with a stride and no padding": (
        behind_a_convolution((1, 2, 23), 4, "y = MaxPool <kernel_shape = [6], strides = [2]> (h)"),
        *(ROOMY, None, "pool by 4x2"),
    ),
    "runs that cross rows": (
        behind_a_convolution((3, 2, 5, 7), 48, "y = GlobalAveragePool(h)"),
        *("cores=1", None, "rows 32x"),
    ),
    "split-K in registers": (matmul((16, 600), (600, 16)), "", "f16", r"registers .* /[2-9]"),
    "two units of queries": (attention(1, 70, 100, 16), "", "f16", "registers 64x8 by 4x1"),
}


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", VARIED)
def test_each_form_of_a_kernel_is_right(name, device):
    graph, options, precision, launch = VARIED[name]
    model, feed = pumice.load(graph.model(), with_options(device, options), precision=precision, tune=60), graph.feed()
    assert_matches(model.run(feed), reference(graph.model(), feed), precision)
    tried = [(each["launches"][0], each["verdict"]) for step in model.tuning() for each in step["candidates"]]
    assert {verdict for _, verdict in tried} == {"right"}
    assert not is_emulated(device) or any(re.search(launch, each) for each, _ in tried), tried


@pytest.mark.devices("cpu", "vulkan")
def test_a_group_norm_reads_its_image_once_for_its_statistics(device):
    graph = group_norm((2, 3, 128, 128), 8, 4)
    steps = [node["work"].split()[0] for node in pumice.load(graph.model(), device).profile(graph.feed(), 1).nodes]
    assert steps.count("rows") == 2
    check(graph, device)


def test_a_variance_in_two_stages_is_exact_far_from_a_mean_of_zero(device):
    """Each number is exact, and so is their mean. A sum of squares less a square would keep only a few digits."""
    x = np.random.default_rng(0).integers(-8, 9, (2, 1024, 8)).astype(np.float32)
    x = np.concatenate([x, -x], 1) + 1000
    body = "m = ReduceMean(x, axes) d = Sub(x, m) s = Mul(d, d) y = ReduceMean(s, axes)"
    result = pumice.load(Graph(body, {"x": x}, {"axes": [1]}).model(), device).run(x)["y"]
    np.testing.assert_allclose(result, x.astype(np.float64).var(1, keepdims=True), 1e-6)


# Rows, columns and K, and the cores that they are spread over. Between them they take each way of tiling.
DEEPLY_TILED = [(9, 12, 40000, 64), (9, 12, 500, 64)]
TILED = [*DEEPLY_TILED, (30, 200, 700, 132), (70, 100, 100, 16)]
LARGE_TILES = [(250, 130, 600, 1), (500, 64, 200, 4)]
SLOWLY_TILED = [*LARGE_TILES, (200, 200, 72, 8), (64, 64, 2000, 16), (16, 256, 3000, 16)]
SLOWLY_TILED += [(9, 12, 9000, 132), (40, 56, 520, 32), (100, 100, 40, 4)]


@pytest.mark.devices("vulkan", "opencl")
@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize(
    "sizes", [*TILED, *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in SLOWLY_TILED)], ids=str
)
def test_tilings_for_real_gpus(sizes, precision, device):
    if sizes in LARGE_TILES and precision == "f16" and device.startswith("vulkan") and is_emulated(device):
        pytest.skip("lavapipe takes minutes to build a tile of so many fragments")
    rows, columns, k, cores = sizes
    check(matmul((rows, k), (k, columns)), with_options(device, f"cores={cores}"), precision)


def check_launch(graph, uri, launch, precision=None, **sizes):
    model, feed = pumice.load(graph.model(), uri, precision=precision), graph.feed(**sizes)
    assert_matches(model.run(feed), reference(graph.model(), feed), precision)
    names = [each["name"] for node in model.profile(feed, runs=1).nodes for each in node["launches"]]
    assert any(re.search(launch, name) for name in names), names


def residual_matmul(rows, k, columns):
    body = "h = Relu(a) p = MatMul(h, b) y = Add(p, r)"
    return Graph(body, {"a": (rows, k), "r": (rows, columns)}, {"b": (k, columns)})


STAGED = {
    "one K tile": residual_matmul(21, 60, 38),
    "two K tiles": residual_matmul(21, 120, 38),
    "many K tiles": residual_matmul(32, 300, 32),
    "windows": second_conv((1, 3, 5, 5), 24, (20, 24, 3, 3), "pads = [1, 1, 1, 1]"),
}


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "two K tiles" else pytest.mark.slow) for n in STAGED]
)
def test_either_operand_may_be_staged_on_its_way_to_registers(name, device):
    """A real GPU has larger fragments, so that fewer ways of staging fit these matmuls, and it ranks them last."""
    steps = pumice.load(STAGED[name].model(), device, precision="f16", tune=8 if is_emulated(device) else 500).tuning()
    tried = [(each["launches"][0], each["verdict"]) for step in steps for each in step["candidates"]]
    assert {verdict for _, verdict in tried} == {"right"}
    staged = {"sd", "ds"} & {word for launch, _ in tried for word in launch.split()}
    assert len(staged) >= (2 if is_emulated(device) else 1)


@pytest.mark.slow
@pytest.mark.devices("vulkan", "opencl")
def test_tiles_of_wide_weights_go_down_a_band_at_a_time(device):
    check(matmul((1100, 8), (8, 2100)), device)


@pytest.mark.slow
@pytest.mark.devices("vulkan")
def test_a_staged_tile_of_several_units_and_steps(device):
    check_launch(residual_matmul(48, 128, 128), with_options(device, "cores=1"), r" sd\b", "f16")


LARGE_MAPS = {
    "flat": (Graph("s = Sigmoid(x) y = Mul(x, s)", {"x": (36, 1000)}), "map by 4"),
    "broadcast": (Graph("y = Add(x, b)", {"x": (202, 180), "b": (202, 1)}), "map by 2"),
    "transposed": (Graph("y = Transpose(x)", {"x": (101, 92)}), "map by 4"),
    "of an open size": (Graph("y = Sub(x, b)", {"x": ("n", 48), "b": (48,)}), "map by 4"),
}


@pytest.mark.devices("vulkan", "opencl")
@pytest.mark.parametrize("name", LARGE_MAPS)
def test_threads_take_several_turns_at_a_large_map(name, device):
    graph, launch = LARGE_MAPS[name]
    check_launch(graph, with_options(device, "cores=1&checked=1"), launch, n=701)


@pytest.mark.devices("vulkan", "opencl")
def test_tensors_longer_than_a_binding(device):
    indices = np.array([0, 499, 250, 127, 128, -1])
    body = "rows = Gather(table, i) t = Transpose(table) h = MatMul(rows, t) y = Softmax(h)"
    graph = Graph(body, {"i": indices}, {"table": (np.random.default_rng(0).random((500, 8), np.float32))})
    check(graph, with_options(device, "max_binding_bytes=4096"))


@pytest.mark.devices("vulkan", "opencl")
def test_grids_wider_than_the_device_allows(device):
    check(Graph("y = Softmax(x) y2 = Relu(x)", {"x": (501, 33)}), with_options(device, "max_groups=16"))


@pytest.mark.devices("vulkan")
def test_an_embedding_of_gpt2s_size_that_is_also_the_last_layer(device):
    """154 MB, where lavapipe binds 128 MiB."""
    body = "rows = Gather(table, i) t = Transpose(table) y = MatMul(rows, t)"
    stats = check(Graph(body, {"i": np.array([0, 43690, 43691, 50256])}, {"table": (50257, 768)}), device)
    assert stats["weight_bytes"] == 50257 * 768 * 4
