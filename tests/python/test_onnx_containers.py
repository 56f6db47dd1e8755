"""Sequences, optionals and maps as a model's inputs and outputs, against ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
import pumice.ort
from small_models import A, B


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]> {graph}')


SEQUENCES = parsed("""
    g (seq(float[]) s, float[?] x) => (seq(float[]) longer, int64 length, seq(int64[?]) shapes, seq(float[]) same) {
        longer = SequenceInsert(s, x)
        length = SequenceLength(s)
        shapes = SequenceMap(s) <body = b (float[] item) => (int64[?] shape) { shape = Shape(item) }>
        same = Identity(s)
    }""").SerializeToString()
OPTIONALS = parsed("""
    g (float[2, 3] x, optional(float[2, 3]) bias, optional(seq(float[])) s)
      => (float[2, 3] y, optional(float[2, 3]) same, optional(seq(float[])) same_s) {
        has = OptionalHasElement(bias)
        y = If(has) <then_branch = t () => (float[2, 3] r) { b = OptionalGetElement(bias) r = Add(x, b) },
                     else_branch = e () => (float[2, 3] r) { r = Neg(x) }>
        same = Identity(bias)
        same_s = Identity(s)
    }""").SerializeToString()
WORDS = parsed("""
    g (map(string, float) counts) => (float[1, 3] first, float[1, 2] second) {
        first = ai.onnx.ml.DictVectorizer <string_vocabulary = ["ox", "café", "ant"]> (counts)
        second = ai.onnx.ml.DictVectorizer <string_vocabulary = ["bee", "ox"]> (counts)
    }""").SerializeToString()
NUMBERS = parsed("""
    g (map(int64, float) counts) => (float[1, 3] y) {
        y = ai.onnx.ml.DictVectorizer <int64_vocabulary = [7, -2, 40]> (counts)
    }""").SerializeToString()
CLASSIFIER = """
    g (map(string, float) counts) => ({label_type}[1] label, seq(map({label_type}, float)) probabilities) {{
        x = ai.onnx.ml.DictVectorizer <string_vocabulary = ["ox", "bee"]> (counts)
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 0.0, 0.0, 2.0, 0.5, 0.5],
                                                     intercepts = [0.0, 0.0, 0.25], {classifier}> (x)
        probabilities = ai.onnx.ml.ZipMap <{zip_map}> (scores)
    }}"""
NAMES, CODES = 'classlabels_strings = ["farm", "hive", "zoo"]', "[4, -1, 9]"
NAMING = parsed(CLASSIFIER.format(label_type="string", classifier=NAMES, zip_map=NAMES)).SerializeToString()
NUMBERING = parsed(
    CLASSIFIER.format(
        label_type="int64", classifier=f"classlabels_ints = {CODES}", zip_map=f"classlabels_int64s = {CODES}"
    )
).SerializeToString()

RAGGED = [A, B[0], np.zeros((0, 4), np.float32), np.array(5, np.float32)]
CASES = {
    "sequences": (SEQUENCES, [{"s": items, "x": A[0]} for items in (RAGGED, [B], [A.T.copy(), A])]),
    "optionals": (OPTIONALS, [{"x": A, "bias": B, "s": RAGGED}, {"x": A, "bias": None, "s": None}]),
    "words": (WORDS, [{"counts": {"café": 2.0, "ox": 0.5, "unknown": 9.0}}, {"counts": {"bee": 1.0}}]),
    "named classes": (NAMING, [{"counts": {"ox": 2.0}}, {"counts": {"bee": 1.0}}]),
    "numbered classes": (NUMBERING, [{"counts": {"ox": 2.0}}, {"counts": {"bee": 1.0}}]),
    "numbers": (NUMBERS, [{"counts": {40: 1.0, -2: 0.25, 3: 8.0}}]),
}


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, dict):
        assert actual == expected
    elif expected is not None:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("source", "feeds"), CASES.values(), ids=CASES)
@pytest.mark.devices("cpu", "vulkan")
def test_a_session_takes_and_gives_the_same(device, source, feeds):
    own, theirs = pumice.ort.InferenceSession(source, providers=[device]), onnxruntime.InferenceSession(source)
    for own_port, port in zip(*(s.get_inputs() + s.get_outputs() for s in (own, theirs)), strict=True):
        assert (own_port.name, own_port.type, own_port.shape) == (port.name, port.type, port.shape)
    for feed in feeds:
        assert_same(own.run(None, feed), theirs.run(None, feed))


@pytest.mark.parametrize(("source", "feeds"), CASES.values(), ids=CASES)
def test_a_saved_or_pickled_model_keeps_its_containers(source, feeds, tmp_path):
    model = pumice.load(source, "cpu")
    model.save(tmp_path / "m.pumice")
    for copy in (pumice.load(tmp_path / "m.pumice", "cpu"), pickle.loads(pickle.dumps(model)), model.clone()):
        assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
        assert_same([*copy.run(feeds[0]).values()], [*model.run(feeds[0]).values()])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.devices("vulkan")
def test_outputs_that_are_bound_to_a_gpu_are_the_same(device, case):
    source, (feed, *_) = CASES[case]
    session = pumice.ort.InferenceSession(source, providers=[device])
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    for port in session.get_outputs():
        binding.bind_output(port.name, "cuda")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), session.run(None, feed))


def test_an_empty_sequence_is_not_an_empty_optional():
    model = pumice.load(OPTIONALS, "cpu")
    assert_same([*model.run(x=A).values()], [-A, None, None])
    assert_same([*model.run(A, B, []).values()], [A + B, B, []])
    y, same, items = model(A, B, (A.tolist(),))
    assert_same([y.numpy(), same, items], [A + B, B, [A]])
    assert_same(pumice.load(SEQUENCES, "cpu", outputs=["longer"]).run([], A[0])["longer"], [A[0]])


@pytest.mark.parametrize(
    ("source", "feed", "message"),
    [
        (SEQUENCES, {"s": A, "x": A[0]}, 'input "s": expected a list of arrays'),
        (SEQUENCES, {"s": None, "x": A[0]}, 'input "s": expected a list of arrays'),
        (SEQUENCES, {"s": [A, "text"], "x": A[0]}, r'input "s"\[1\]: expected f32'),
        (SEQUENCES, {"x": A[0]}, 'input "s".* is missing'),
        (WORDS, {"counts": [1.0]}, "expected a dict"),
        (WORDS, {"counts": {1: 1.0}}, "the key 1 is not text"),
        (WORDS, {"counts": {"ox": [1.0, 2.0]}}, "must be one number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(source, feed, message):
    with pytest.raises(pumice.InputError, match=message):
        pumice.load(source, "cpu").run(feed)


@pytest.mark.parametrize("numbers", [[], [-1], [1], [1, 17], [1, 1, 9], [1, 3, *[2**31 - 1] * 3], [0, 0], [2**31 - 1]])
def test_the_library_refuses_bytes_that_are_no_sequence(numbers):
    """As a program in C could pass them."""
    handle, types = pumice.load(SEQUENCES, "cpu")._handle, pumice._native.DType
    with pytest.raises(pumice.InputError, match="not a packed sequence"):
        handle.start([(b"s", types.u8, np.array(numbers, np.int64).view(np.uint8)), (b"x", types.f32, A[0])])


def test_a_weight_that_replaces_an_initializer_is_saved_too(tmp_path):
    source = parsed("g (seq(float[]) s) => (seq(float[]) y) <float[3] w = {0, 0, 0}> { y = SequenceInsert(s, w) }")
    pumice.load(source.SerializeToString(), "cpu", weights={"w": B[0]}).save(tmp_path / "m.pumice")
    assert_same(pumice.load(tmp_path / "m.pumice", "cpu").run([A])["y"], [A, B[0]])
