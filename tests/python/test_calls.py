"""Loading and calling a model from Python."""

import gc
import logging
import os
import subprocess
import sys
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pumice
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B, identity, model_bytes

WAYS_TO_CALL = {
    "dict": lambda call: call({"b": B, "a": A}),
    "read-only mapping": lambda call: call(MappingProxyType({"a": A, "b": B})),
    "a tokenizer's kind of mapping": lambda call: call(UserDict(a=A.tolist(), b=B.tolist())),
    "keywords": lambda call: call(b=B, a=A),
    "positions": lambda call: call(A, B),
    "position and keyword": lambda call: call(A, b=B),
    "mapping and keyword": lambda call: call({"b": B}, a=A),
}


@pytest.mark.parametrize("way", WAYS_TO_CALL)
def test_every_way_to_pass_inputs_gives_the_outputs_in_order(way):
    model = pumice.load(ARITHMETIC, "cpu")
    outputs = WAYS_TO_CALL[way](model.run)
    assert list(outputs) == ["quotient", "difference"]
    assert_array_equal(list(outputs.values()), [A / B, A - B])
    assert_array_equal([array.numpy() for array in WAYS_TO_CALL[way](model)], [A / B, A - B])


@pytest.mark.parametrize("name", ["self", "inputs", "/encoder/x:0", "größe"])
def test_any_name_works_as_a_keyword(name):
    model = pumice.load(identity(np.float32, [2, 3], input_name=name), "cpu")
    assert_array_equal(model.run(**{name: A})["y"], A)


def test_a_name_that_is_not_utf8_still_reaches_its_input():
    model = pumice.load(identity(np.float32, [2, 3], input_name="caf#").replace(b"caf#", b"caf\xe9"), "cpu")
    assert_array_equal(model.run({model.inputs[0].name: A})["y"], A)


@pytest.mark.parametrize("as_source", [str, lambda path: path, lambda path: bytearray(path.read_bytes())])
def test_loads_from_a_path_with_spaces_and_accents_or_from_bytes(tmp_path, as_source):
    path = tmp_path / "mon modèle (1).onnx"
    path.write_bytes(ARITHMETIC)
    assert_array_equal(pumice.load(as_source(path), "cpu").run(A, B)["difference"], A - B)


def test_inputs_and_outputs_are_described():
    model = pumice.load(identity(np.int16, ["batch", 3, None]), "cpu")
    assert model.inputs == [pumice.TensorInfo("x", np.dtype(np.int16), ("batch", 3, None))]
    assert [(output.name, output.dtype) for output in model.outputs] == [("y", np.int16)]


def test_dims_fixes_a_named_dimension():
    model = pumice.load(ARITHMETIC, "cpu", dims={"rows": np.int64(2)})
    assert model.inputs[0].shape == (2, 3)
    with pytest.raises(pumice.InputError, match='"a"'):
        model.run(A[:1], B[:1])


def test_f16_precision_keeps_the_types_of_inputs_and_outputs(device):
    exact, narrow = (pumice.load(DIGITS, device, precision=p).run(np.load(SEVEN)) for p in (None, "f16"))
    assert narrow["probabilities"].dtype == np.float32
    assert_allclose(narrow["probabilities"], exact["probabilities"], atol=5e-3)


def test_results_are_the_callers_own(device):
    graph = """aliases (float[2, 3] x) => (float[2, 3] same, float[2, 3] again, float[1] fixed) {
        same = Identity(x)
        again = Identity(x)
        fixed = Constant<value = float[1] {7}>()
    }"""
    model, x = pumice.load(model_bytes(graph), device), pumice.asarray(A, device)
    first = model.run(x)
    first["same"][...] = first["fixed"][...] = -1
    assert_array_equal(first["again"], A)
    assert_array_equal(x.numpy(), A)
    assert model.run(B)["fixed"] == 7
    del model, x
    gc.collect()
    assert_array_equal(first["again"], A)


def test_a_host_input_may_be_reused_as_soon_as_the_call_returns(device):
    model, a = pumice.load(ARITHMETIC, device), A.copy()
    _, difference = model(a, B)
    a[...] = 0
    model(a, B)
    assert_array_equal(difference.numpy(), A - B)


def test_one_calls_array_feeds_the_next(device):
    model = pumice.load(ARITHMETIC, device)
    _, difference = model(A, B)
    assert difference.device is model.device
    assert_array_equal(model.run(difference, pumice.asarray(B, "cpu"))["difference"], A - B - B)


def test_arrays_and_host_inputs_may_take_turns(device):
    model, kept = pumice.load(ARITHMETIC, device), pumice.asarray(A, device)
    for scale in range(2, 6):  # each new array may lie where the last one did
        for given, values in ((kept, A), (kept, A), (A * scale, A * scale), (kept, A), (None, A + scale), (None, -A)):
            first = pumice.asarray(values, device) if given is None else given
            assert_array_equal(model.run(first, B)["difference"], values - B)
            del first


def test_mapped_results_last_until_they_are_dropped(device):
    model = pumice.load(ARITHMETIC, device)
    place = [output.name for output in model.outputs].index("difference")

    def borrow(a):
        return model._handle.start_mapped(model._bind((a, B), {}))[place]

    def read(array):
        array.copy_to(values := np.empty(array.shape, A.dtype))
        return values

    held = [borrow(A * scale).part([[0, size, 1] for size in A.shape], [A.size]) for scale in range(2)]
    held += [borrow(A * scale) for scale in range(2, 5)]
    assert_array_equal(model.run(-A, B)["difference"], -A - B)
    for scale, array in enumerate(held):
        assert_array_equal(read(array).reshape(A.shape), A * scale - B)

    del held, array
    recordings = model.stats()["recordings"]
    for scale in range(8):
        assert_array_equal(read(borrow(A * scale)), A * scale - B)
    assert model.stats()["recordings"] == recordings


def test_threads_share_a_model(device):
    model = pumice.load(ARITHMETIC, device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: model.run(A * scale, B)["difference"], range(40)))
    assert_array_equal(results, [A * scale - B for scale in range(40)])


def test_stats_count_the_work(device):
    model = pumice.load(DIGITS, device)
    model.run(np.load(SEVEN))
    stats = model.stats()
    assert stats["dispatches"] > 0
    assert stats["kernels_compiled"] > 0
    assert stats["weight_bytes"] > 30_000
    assert stats["cpu_fallbacks"] == []


def test_debug_messages_reach_the_logger_only_while_it_takes_them(caplog):
    pumice.load(DIGITS, "cpu").run(np.load(SEVEN))
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "pumice"):
        pumice.load(DIGITS, "cpu").run(np.load(SEVEN))
    assert {(record.name, record.levelname) for record in caplog.records} == {("pumice", "DEBUG")}


def test_the_process_exits_cleanly_while_daemon_threads_run_a_model(device):
    script = """if True:
        import sys, threading, numpy, pumice
        model, x = pumice.load(sys.argv[1], sys.argv[2]), numpy.load(sys.argv[3])
        started = threading.Barrier(4)
        def run_for_ever():
            model.run(x)
            started.wait()
            while True:
                model.run(x)
        for _ in range(3):
            threading.Thread(target=run_for_ever, daemon=True).start()
        started.wait()
    """
    environment = {**os.environ, "PUMICE_VULKAN_VALIDATE": "0"}  # the layer itself is torn down at exit
    for _ in range(3):
        command = [sys.executable, "-c", script, DIGITS, device, SEVEN]
        result = subprocess.run(command, capture_output=True, timeout=60, env=environment)
        assert (result.returncode, result.stderr) == (0, b"")


def test_a_slow_front_end_in_python_can_fold_constants():
    script = """if True:
        import time
        from pumice import _graph, _native
        def build(builder, parameters):
            time.sleep(0.3)  # by when the call around it is due to look for signals
            return [_graph.scatter_along(parameters[0], builder.iota(4), parameters[0], 0, _graph.Combine.add)]
        x, y = ((name, _native.DType.f32, [4]) for name in "xy")
        functions = [(b"main", _graph.make_source([x], [y], build, False, []), "")]
        _native.assemble(functions, [], [], _native.get_device("cpu", True), _native.Precision.model)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_results_are_their_own_whichever_way_each_input_arrives():
    model = pumice.load(identity(np.float32, ["n"]), "cpu")
    inputs = [np.arange(length, dtype=np.float32) + turn for turn, length in enumerate([64, 63, 64, 62, 61, 64])]
    expected = [x.copy() for x in inputs]
    results = [model(pumice.asarray(x, "cpu") if turn % 3 == 2 else x) for turn, x in enumerate(inputs)]
    for x in inputs:
        x[:] = -1
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(result.numpy(), wanted)
