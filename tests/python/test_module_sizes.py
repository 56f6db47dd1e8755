"""A module serves every size that its source does, from one graph, and compiles to as good a plan."""

import itertools
import random
import re

import numpy as np
import onnx
import pytest

import architectures
import pumice
import test_onnx_suite as suite
from bench.onnx_decoders import CACHE, greedy_tokens
from module_files import Parts, assert_serves, is_stored_as_graphs, outcome
from small_models import model_bytes
from test_architectures import FEEDS

END = 2**63 - 1
FEW = (0, 1, 2, 3)


def ints(name, *values):
    return f"{name} = Constant<value_ints=[{', '.join(map(str, values))}]>()"


def sliced(start, end, step, x="x", y="y"):
    bounds = " ".join(ints(y + name, value) for name, value in zip("abcd", (start, end, 0, step), strict=True))
    return f"{bounds} {y} = Slice({x}, {y}a, {y}b, {y}c, {y}d)"


def padded(before, after, mode="constant", x="x"):
    return f'{ints("pads", before, after)} y = Pad<mode="{mode}">({x}, pads)'


def resized(mode):
    return f'size = Shape(z) y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , , size)'


def branch(condition, then, otherwise):
    return f"""{condition} y = If(condition) <then_branch = a () => (float[?] p) {{ {then} }},
        else_branch = b () => (float[?] q) {{ {otherwise} }}>"""


FIRST = ints("zero", 0) + " p = Gather(x, zero)"
POSITIVE = "none = Constant<value_float=0.0>() keep{0} = Greater({0}, none) {1} = Compress({0}, keep{0})"

# Each computes y from the vectors x and z, which are given every pair of lengths.
BODIES = {
    "the last eight": (sliced(-8, END, 1), range(12)),
    "all but the ends": (sliced(1, -1, 1), range(5)),
    "backwards": (sliced(-2, -END, -2), range(6)),
    "backwards from before the start": (sliced(-END, -END, -1), FEW),
    "a chain of slices": (
        " ".join(sliced(1, -1, 1, "x" if i == 0 else f"y{i}", f"y{i + 1}" if i < 19 else "y") for i in range(20)),
        (0, 7, 40, 43),
    ),
    "a slice by another's length": (f"{ints('start', 0)} end = Shape(z) y = Slice(x, start, end)", FEW),
    "a slice from the end by another's length": (
        f"{ints('end', END)} n = Shape(z) start = Neg(n) y = Slice(x, start, end)",
        FEW,
    ),
    "a range between lengths": (
        "n = Size(x) m = Size(z) one = Constant<value_int=1>() r = Range(n, m, one) y = Cast<to=1>(r)",
        FEW,
    ),
    "broadcasting": ("y = Sub(x, z)", FEW),
    "broadcasting with a fixed size": ("w = Constant<value_floats=[1.0, 2.0, 3.0]>() y = Sub(x, w)", range(5)),
    "broadcasting sizes that differ": (f"{sliced(1, END, 1, y='rest')} y = Add(x, rest)", range(5)),
    "expanding": ("shape = Shape(z) y = Expand(x, shape)", FEW),
    "empty parts": ("y = Concat<axis=0>(x, z, x)", FEW),
    "a reshape to 0 keeps the size": ("shape = Shape(z) y = Reshape(x, shape)", FEW),
    "a reshape to a size that may be -1": (
        f"n = Shape(z) {ints('two', 2)} shape = Sub(n, two) y = Reshape(x, shape)",
        range(5),
    ),
    "cropping into the padding": (padded(-2, 3), range(5)),
    "padding by a difference": (
        "n = Shape(x) m = Shape(z) d = Sub(m, n) pads = Concat<axis=0>(d, d) y = Pad(x, pads)",
        range(5),
    ),
    "padding with the edge": (padded(2, -1, "edge"), FEW),
    "resizing by corners": (resized("align_corners"), FEW),
    "resizing as PyTorch does": (resized("pytorch_half_pixel"), FEW),
    "dividing lengths": (
        "n = Shape(x) m = Shape(z) q = Div(n, m) r = Mod(n, m) shape = Add(q, r) y = ConstantOfShape(shape)",
        range(5),
    ),
    "a length that overflows": (
        f"n = Shape(x) {ints('big', 2**62 + 1)} {ints('seven', 7)} p = Mul(n, big) r = Mod(p, seven) "
        "y = ConstantOfShape(r)",
        range(5),
    ),
    "a branch on the length": (
        branch("n = Size(x) none = Constant<value_int=0>() condition = Greater(n, none)", FIRST, "q = ReduceSum(z)"),
        FEW,
    ),
    "a branch on data that suits only some lengths": (
        branch(
            "s = ReduceL1(x) none = Constant<value_float=0.0>() condition = Greater(s, none)", FIRST, "q = ReduceSum(z)"
        ),
        FEW,
    ),
    "data decides a size": (POSITIVE.format("x", "y"), range(6)),
    "data decides what broadcasts": (
        f"{POSITIVE.format('x', 'a')} keepz = Greater(z, none) b = Compress(z, keepz) y = Sub(a, b)",
        range(5),
    ),
    "data decides what a slice clamps": (
        f"{POSITIVE.format('x', 'kept')} {sliced(-3, -1, 1, 'kept')}",
        range(9, -1, -1),
    ),
    "data decides a long chain of slices": (
        POSITIVE.format("x", "y0")
        + " "
        + " ".join(sliced(1, -1, 1, f"y{i}", f"y{i + 1}" if i < 19 else "y") for i in range(20)),
        (100, 0, 7, 90),
    ),
    "data decides a negative bound": (
        f"{ints('end', END)} s = ReduceSum(z) start = Cast<to=7>(s) y = Slice(x, start, end)",
        (0, 1, 4, 70, 71, 72, 73),
    ),
}


def vector(length):
    """Both signs, so that a selection keeps some of the elements."""
    return np.sin(np.arange(1, length + 1) * 2.0 + length, dtype=np.float32) * 3


def saved_and_loaded(model, path, device="cpu", **options):
    model.save(path)
    assert is_stored_as_graphs(path)
    assert len(Parts(path.read_bytes()).cases()) == 1
    return pumice.load(path, device, **options)


@pytest.mark.parametrize("name", BODIES)
def test_a_module_does_what_its_source_does_at_every_size(name, tmp_path):
    body, lengths = BODIES[name]
    source = pumice.load(model_bytes(f"g (float[n] x, float[m] z) => (float[?] y) {{ {body} }}"), "cpu")
    module = saved_and_loaded(source, tmp_path / "m.pumice")
    saved_twice = saved_and_loaded(module, tmp_path / "twice.pumice")
    served = 0
    for n, m in itertools.product(lengths, lengths if "z" in body.replace("ize", "").replace("zero", "") else [1]):
        feed = {"x": vector(n), "z": vector(m)}
        expected = outcome(source, feed)
        served += expected is not None
        np.testing.assert_equal(outcome(module, feed), expected, err_msg=f"{n=} {m=}")
        np.testing.assert_equal(outcome(saved_twice, feed), expected, err_msg=f"{n=} {m=}")
    assert served


def test_an_input_may_give_a_shape_with_any_of_its_special_values(tmp_path):
    source = model_bytes("g (float[n,3] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    module, x = saved_and_loaded(pumice.load(source, "cpu"), tmp_path / "m.pumice"), vector(12).reshape(4, 3)
    for shape, expected in 2 * [
        ([3, 4], (3, 4)),
        ([2, 6], (2, 6)),
        ([12, 1], (12, 1)),
        ([6, 2], (6, 2)),
        ([0, -1], (4, 3)),
        ([-1, 2], (6, 2)),
    ]:
        np.testing.assert_array_equal(module.run(x, shape)["y"], x.reshape(expected))
    with pytest.raises(pumice.InputError):
        module.run(x, [5, -1])


def with_open_sizes(case):
    """A case of ONNX's suite, with a dimension of its own for each axis of its data. Other inputs become weights."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feed, weights = {}, {}
    for port, value in zip(model.graph.input, case.data_sets[0][0], strict=False):
        array = suite.as_array(value)
        if feed and ((array.dtype == np.int64 and array.ndim <= 1) or port.name in ("W", "R", "B", "P")):
            weights[port.name] = array
            continue
        feed[port.name] = array
        for size in port.type.tensor_type.shape.dim:
            size.Clear()
    return pumice.load(model.SerializeToString(), "cpu", weights=weights), feed


def shrunk_feeds(feed):
    """The feed itself, and then with one axis, or all the axes of one size, cut to 1 and to 0."""
    axes = [(name, axis) for name, array in feed.items() for axis in range(array.ndim)]
    lengths = sorted({feed[name].shape[axis] for name, axis in axes})
    groups = [tuple(place for place in axes if feed[place[0]].shape[place[1]] == length) for length in lengths]
    yield feed
    for group, size in itertools.product(dict.fromkeys([*groups, *((place,) for place in axes)]), (1, 0)):
        yield {
            name: array[(*(slice(size if (name, axis) in group else None) for axis in range(array.ndim)), ...)]
            for name, array in feed.items()
        }


def has_only_tensors(graph):
    return all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output))


# Casts and expanded functions bring no new handling of sizes, and the others fit no input that has elements.
LEFT_OUT = rf"{suite.RANDOM}|cast.*|.*_expanded.*|reshape_allowzero_reordered|split_zero_size.*"
LEFT_OUT += "|unpack_empty|dequantizepacked_empty"
OPERATOR_CASES = [
    name
    for name in suite.CASES
    if name.startswith("node/")
    and not suite.is_unsupported(name)
    and has_only_tensors(suite.CASES[name].model.graph)
    and not re.fullmatch(LEFT_OUT, name.removeprefix("node/"))
]
OPERATOR_SAMPLE = set(random.Random(1).sample(OPERATOR_CASES, 40))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in OPERATOR_SAMPLE else pytest.mark.slow) for name in OPERATOR_CASES]
)
def test_each_operator_serves_empty_and_broadcast_axes_from_a_module(name, tmp_path):
    source, feed = with_open_sizes(suite.CASES[name])
    source.save(tmp_path / "m.pumice")
    module = pumice.load(tmp_path / "m.pumice", "cpu")
    for shrunk in shrunk_feeds(feed):
        if (expected := outcome(source, shrunk)) is not None:
            assert_serves(module, shrunk, expected)


@pytest.mark.parametrize("name", FEEDS)
def test_whole_architectures_keep_their_open_sizes_and_their_plans(name, tmp_path):
    source = pumice.load(architectures.tiny(name), "cpu")
    module = saved_and_loaded(source, tmp_path / "m.pumice")
    for size in (13, 17):
        feed = FEEDS[name](np.random.default_rng(0), size)
        np.testing.assert_equal(dict(module.run(feed)), dict(source.run(feed)))
        assert module.stats() == source.stats()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("when", ["saving", "loading"])
def test_a_decoder_keeps_its_plans_and_its_cache_in_place(name, when, tmp_path):
    source = pumice.load(architectures.tiny(name), "cpu", state=CACHE)
    stateless = pumice.load(architectures.tiny(name), "cpu") if when == "loading" else None
    module = saved_and_loaded(stateless or source, tmp_path / "m.pumice", state=CACHE if stateless else None)
    for tokens in zip(*(greedy_tokens(model, [3, 1, 4, 1, 5]) for model in (source, module)), range(8), strict=False):
        assert tokens[0] == tokens[1]
        assert module.stats() == source.stats()


@pytest.mark.parametrize(
    ("device", "count"),
    [("cpu", 1000), ("vulkan", 40), pytest.param("vulkan", 1000, marks=pytest.mark.slow)],
    indirect=["device"],
)
def test_a_concatenation_of_many_inputs_with_lengths_of_their_own(device, count, tmp_path):
    inputs = ", ".join(f"float[n{i}] x{i}" for i in range(count))
    names = ", ".join(f"x{i}" for i in range(count))
    text = f"g ({inputs}) => (float[?] y) {{ all = Concat<axis=0>({names}) y = Neg(all) }}"
    source = pumice.load(model_bytes(text), device)
    module = saved_and_loaded(source, tmp_path / "m.pumice", device)
    parts = [vector(length) for length in np.random.default_rng(0).integers(1, 9, count)]
    for model in (source, module):
        np.testing.assert_array_equal(model.run(*parts)["y"], -np.concatenate(parts))
