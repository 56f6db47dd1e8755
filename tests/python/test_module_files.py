"""Saving and pickling: a model does the same afterwards, or says why it cannot."""

import copy
import logging
import multiprocessing
import operator
import os
import pickle
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import pumice
import test_onnx_suite as suite
from graphs import Graph, assert_matches, reference
from module_files import Parts, nodes_in, without_frameworks
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B, identity, model_bytes
from test_state import CACHE, CACHE_STATE, COUNTER, frames

pytestmark = pytest.mark.devices("cpu", "vulkan")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pumice"


def reloaded(source, path, device="cpu", **options):
    pumice.load(source, "cpu", **options).save(path)
    return pumice.load(path, device)


def assert_same(results, expected):
    assert list(results) == list(expected)
    for name, result in results.items():
        assert (result.dtype, result.shape) == (expected[name].dtype, expected[name].shape)
        assert result.tobytes() == expected[name].tobytes(), name


def test_a_module_has_the_interface_the_kernels_and_the_results_of_its_source(device, path):
    original, saved = pumice.load(DIGITS, device), reloaded(DIGITS, path, device)
    assert (saved.inputs, saved.outputs) == (original.inputs, original.outputs)
    for count in (1, 5, 0):
        images = np.repeat(np.load(SEVEN), count, axis=0)
        assert_same(saved.run(images), original.run(images))
    assert saved.stats() == original.stats()


def test_precision_and_dims_stay_options_of_loading(device, path):
    pumice.load(DIGITS, "cpu", precision="f32").save(path)
    options = {"precision": "f16", "dims": {"batch": 1}, "outputs": ["probabilities"]}
    saved, original = (pumice.load(source, device, **options) for source in (path.read_bytes(), DIGITS))
    assert_same(saved.run(np.load(SEVEN)), original.run(np.load(SEVEN)))


SAMPLE = set(random.Random(1).sample(list(suite.CASES), 250))
SAVED_CASES = [
    pytest.param(case, marks=() if case in SAMPLE else pytest.mark.slow)
    for case in suite.CASES
    if not suite.is_unsupported(case)
]


@pytest.mark.parametrize("case", SAVED_CASES)
def test_the_onnx_suite_passes_from_module_files(case, path, monkeypatch):
    load = pumice.load
    monkeypatch.setattr(pumice, "load", lambda source, device: (load(source, device).save(path), load(path, device))[1])
    suite.check(case, "cpu")


@pytest.mark.parametrize(
    ("first", "second", "sizes"),
    [
        pytest.param(("n",), ("m",), {"n": 4, "m": 4}, id="two names for one size"),
        pytest.param(("n",), ("m",), {"n": 4, "m": 1}, id="a size of 1 broadcasts"),
        pytest.param(("n", 2), ("n", 1), {"n": 0}, id="empty"),
    ],
)
def test_calls_that_break_a_guard_are_served(first, second, sizes, path):
    graph = Graph("y = Sub(a, b)", {"a": first, "b": second})
    feed = graph.feed(**sizes)
    assert_matches(reloaded(graph.model(), path).run(feed), reference(graph.model(), feed))


def test_one_name_may_stand_for_two_sizes(path):
    joined = model_bytes("g (float[n] a, float[n] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    assert reloaded(joined, path).run([1], [2, 3])["y"].tolist() == [1, 2, 3]


def test_inputs_that_do_not_fit_get_an_error_with_their_sizes(path):
    with pytest.raises(
        pumice.InputError, match=r'^input "b" is f32\[3,3\], .* is 2 in "a".*"quotient": .* cannot be broadcast'
    ):
        reloaded(ARITHMETIC, path).run(A, np.ones((3, 3)))


NONZERO = model_bytes("g (float[n] x) => (int64[1,?] y) { y = NonZero(x) }")
SQUEEZE = model_bytes("g (float[n,m] x, float[1] w) => (float[?] y) { sum = Add(x, w) y = Squeeze(sum) }")
SEQUENCE = model_bytes("""g (float[n] x) => (float[?] y) {
    parts = SplitToSequence(x) y = ConcatFromSequence<axis=0>(parts) }""")


@pytest.mark.parametrize(
    ("source", "inputs", "expected"),
    [
        pytest.param(SQUEEZE, [[[1, 2]], [1]], [2, 3], id="sizes decide a rank"),
        pytest.param(SEQUENCE, [[1, 2, 3]], [1, 2, 3], id="a sequence"),
        pytest.param(identity(np.float32), [[[1, 2]]], [[1, 2]], id="any rank"),
    ],
)
def test_an_onnx_model_that_is_no_one_graph_is_kept_as_it_came(source, inputs, expected, path):
    assert reloaded(source, path).run(*map(np.array, inputs))["y"].tolist() == expected
    parts = Parts(path.read_bytes())
    assert parts.section(parts.manifest["functions"][0]["onnx"]["model"]) == source


def test_such_a_model_keeps_the_inputs_that_were_fixed_as_weights(path):
    saved = reloaded(SQUEEZE, path, weights={"w": np.float32([10])})
    assert [info.name for info in saved.inputs] == ["x"]
    assert reloaded(path, path).run([[1], [2]])["y"].tolist() == [11, 12]


@pytest.mark.parametrize("body", ["y = Mul(x, w)", "product = Mul(x, w) y = NonZero(product)"])
def test_external_data_moves_into_the_module(body, path, tmp_path):
    graph = Graph(body, {"x": (300,)}, {"w": (300,)})
    onnx.save(onnx.load_from_string(graph.model()), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    pumice.load(tmp_path / "m.onnx", "cpu").save(path)
    (tmp_path / "w.bin").unlink()
    assert_matches(pumice.load(path, "cpu").run(graph.feed()), reference(graph.model(), graph.feed()))


def test_weights_are_stored_once_aligned_and_as_they_came(path):
    weights = {"w": (256, 256), "v": (256, 3)}
    source = Graph("h = MatMul(x, w) y = MatMul(h, v)", {"x": ("n", 256)}, weights).model()
    pumice.load(source, "cpu", precision="f16").save(path)
    parts = Parts(path.read_bytes())
    extents = {tuple(node["value"]["data"].values()) for node in nodes_in(parts.graphs()) if node["op"] == "constant"}
    stored = {bytes(parts.data[offset:][:size]): parts.data_offset + offset for offset, size in extents}
    large, small = (tensor.raw_data for tensor in onnx.load_from_string(source).graph.initializer)
    assert (stored[large] % 4096, stored[small] % 64) == (0, 0)
    assert path.stat().st_size < len(source) + 16384


def test_options_that_narrow_the_model_stay_with_it(path):
    saved = reloaded(ARITHMETIC, path, dims={"rows": 2}, outputs=["difference"])
    assert ([info.shape for info in saved.inputs], [info.name for info in saved.outputs]) == (
        [(2, 3)] * 2,
        ["difference"],
    )
    assert "div" not in {node.get("function") for node in nodes_in(Parts(path.read_bytes()).graphs())}
    assert pumice.load(path, "cpu", dims={"rows": 2}).run(A, B)["difference"].tolist() == (A - B).tolist()
    with pytest.raises(pumice.InputError, match='"rows" was fixed at 2'):
        pumice.load(path, "cpu", dims={"rows": 3})
    assert list(reloaded(ARITHMETIC, path, outputs=["difference", "quotient"]).run(A, B)) == ["difference", "quotient"]


def test_names_are_kept_whatever_their_bytes(path):
    source = identity(np.float32, ['a "size"'], 'x"\\\n\0é', "yyyy").replace(b"yyyy", b"\xff\xfe/y")
    original, saved = pumice.load(source, "cpu"), reloaded(source, path)
    assert (saved.inputs, saved.outputs) == (original.inputs, original.outputs)


@pytest.mark.parametrize("when", ["saving", "loading"])
def test_a_cache_grows_in_place_from_a_module(when, device, path):
    original = pumice.load(CACHE, device, state=CACHE_STATE)
    pumice.load(CACHE, "cpu", state=CACHE_STATE if when == "saving" else None).save(path)
    saved = pumice.load(path, device, state=CACHE_STATE if when == "loading" else None)
    for seed, length in enumerate([3, 1, 1, 1]):
        assert_same(saved.run(frames(1, 2, length, 3, seed=seed)), original.run(frames(1, 2, length, 3, seed=seed)))
    assert saved.stats() == original.stats()


def test_state_is_saved_as_at_first_unless_asked_for(path, caplog):
    model = pumice.load(COUNTER, "cpu", state={"next": "total"})
    model.run([1, 2])
    with caplog.at_level(logging.WARNING):
        model.save(path)
    assert not caplog.records
    assert pumice.load(path, "cpu").run([1, 2])["y"].tolist() == [0, 0]
    model.save(path, current_state=True)
    saved = pumice.load(path, "cpu")
    assert saved.run([1, 2])["y"].tolist() == [1, 4]
    saved.reset_state()
    assert saved.run([1, 2])["y"].tolist() == [0, 0]


def test_a_stateful_module_runs_in_a_process_that_has_no_framework(path):
    pumice.load(COUNTER, "cpu", state={"next": "total"}).save(path)
    assert without_frameworks(path, "[model([1, 2]) for _ in range(3)]") == [[0, 0], [1, 4], [2, 8]]


def test_stablehlo_text_runs_in_a_process_that_has_no_framework(path):
    pumice.load(pumice.load(ARITHMETIC, "cpu", dims={"rows": 2})._mlir().encode(), "cpu").save(path)
    assert without_frameworks(path, f"model({A.tolist()}, {B.tolist()})") == [(A / B).tolist(), (A - B).tolist()]


@pytest.mark.slow
def test_a_torch_module_keeps_its_buffers_its_open_sizes_and_its_nesting(path):
    import torch

    import pumice.torch

    class Averager(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 2)
            self.register_buffer("total", torch.ones(2))

        def forward(self, batch):
            hidden = self.linear(batch["x"]).relu()
            self.total.add_(hidden.sum(0))
            return {"hidden": hidden, "total": self.total * 1}

    module, shapes = Averager(), [{"x": {0: torch.export.Dim("rows")}}]
    pumice.torch.export(module, [{"x": torch.from_numpy(A)}], dynamic_shapes=shapes, device="cpu").save(path)
    batches = [A.tolist(), [*B.tolist(), [-1.0, 0.0, 5.0]], [[1.0, 1.0, 1.0]]]
    for result, x in zip(without_frameworks(path, f"[model({{'x': x}}) for x in {batches}]"), batches, strict=True):
        for name, expected in module({"x": torch.tensor(x)}).items():
            np.testing.assert_allclose(result[name], expected.detach(), rtol=1e-5, atol=1e-6)


def test_saving_is_repeatable_and_may_replace_the_file_in_use(path):
    saved = reloaded(DIGITS, path)
    first = path.read_bytes()
    path.chmod(0o640)
    saved.save(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777, os.listdir(path.parent)) == (first, 0o640, [path.name])
    assert saved.run(np.zeros((0, 8, 8)))["digit"].shape == (0,)  # which is compiled anew


@pytest.mark.parametrize(("name", "words"), [("absent/m.pumice", "No such file"), (".", "directory"), ("a\0b", "null")])
def test_a_path_that_cannot_be_written_is_an_error(name, words, tmp_path):
    with pytest.raises(pumice.Error, match=words):
        pumice.load(ARITHMETIC, "cpu").save(os.path.join(tmp_path, name))
    assert os.listdir(tmp_path) == []


def test_a_pickle_keeps_the_device_the_options_and_the_state(device):
    model = pumice.load(CACHE, device, precision="f16", state=CACHE_STATE, max_dims={"length": 2}, dims={"batch": 1})
    model.run(frames(1, 2, 2, 3))
    twin = pickle.loads(pickle.dumps(model))
    assert twin.device is model.device
    assert twin.stats()["kernels_compiled"] == model.stats()["kernels_compiled"]
    assert_same(twin.run(frames(1, 2, 1, 3, seed=1)), model.run(frames(1, 2, 1, 3, seed=1)))


def test_a_pickle_runs_in_another_process():
    model = pumice.load(NONZERO, "cpu://?threads=1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(model.run, [0, 5, 7]).result()["y"].tolist() == [[1, 2]]
        assert pool.submit(operator.attrgetter("device.uri"), model).result() == model.device.uri


def test_a_pickle_whose_device_is_missing_moves_to_the_default(monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", "cpu")
    pickled = pickle.dumps(pumice.load(ARITHMETIC, "cpu")).replace(b"cpu://0", b"cpu://7")
    with pytest.warns(UserWarning, match="cpu://7"):
        assert pickle.loads(pickled).run(A, B)["difference"].tolist() == (A - B).tolist()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_a_clone(duplicate):
    model = pumice.load(COUNTER, "cpu", state={"next": "total"})
    model.run([1, 2])
    twin = duplicate(model)
    assert [each.run([1, 2])["y"].tolist() for each in (model, twin)] == [[1, 4], [1, 4]]
