"""A model neither follows its file nor dies with it, whenever and however that is written to."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import numpy_helper

import pumice
from small_models import model_bytes

WIDTH = 4096
LARGE_ROWS = 2100  # which makes a file too large to be copied into memory
CHANGED = "has changed since"

# The value of `shape` is compiled in, so that each new one reads the weights again.
LOOKUP = """lookup (int64[1] row, int64[2] shape) => (float[?,?] y) {
    picked = Gather(w, row)
    y = Reshape(picked, shape)
}"""
# This runs as a script, which feeds `start` to the loop's body in each call and gives it back if there is no turn.
GROWING = """growing (int64[1] row, int64 turns) => (float[?,?] y) {
    picked = Gather(w, row)
    go = Constant<value = bool {1}>()
    y = Loop(turns, go, start) <body = turn (int64 i, bool more, float[?,?] rows) => (bool next, float[?,?] longer) {
        next = Identity(more)
        longer = Concat<axis = 0>(rows, picked)
    }>
}"""


def onnx_file(path, graph, rows, *, external=False):
    """Saves a model whose weights are ones, and gives the file that holds them."""
    model = onnx.load_from_string(model_bytes(graph))
    for name, count in {"w": rows, "start": 2}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones((count, WIDTH), np.float32), name))
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return path.with_name("weights") if external else path


def saved(folder, form, graph, rows):
    """The path to load, and the file that holds the weights."""
    path = folder / "m.onnx"
    weights = onnx_file(path, graph, rows, external=form == "external")
    if form == "module":
        pumice.load(path, "cpu").save(folder / "m.pumice")
        path = weights = folder / "m.pumice"
    return path, weights


def cut(path):
    os.truncate(path, 0)


def overwrite(path):
    contents = path.read_bytes().replace(np.float32([1] * 64).tobytes(), np.float32([7] * 64).tobytes())
    with path.open("r+b") as file:
        file.write(contents)


def overwrite_keeping_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_ones(outputs, *shape):
    assert_array_equal(outputs["y"], np.ones(shape))


FORMS = ["onnx", "external", "module"]


@pytest.mark.parametrize("change", [cut, overwrite])
@pytest.mark.parametrize("form", FORMS)
def test_a_small_model_has_no_more_need_of_its_file(tmp_path, form, change):
    path, weights = saved(tmp_path, form, LOOKUP, 4)
    model = pumice.load(path, "cpu")
    change(weights)
    model.save(tmp_path / "again.pumice")
    for twin in (model, pickle.loads(pickle.dumps(model)), pumice.load(tmp_path / "again.pumice", "cpu")):
        assert_ones(twin.run([3], [2, -1]), 2, WIDTH // 2)


def test_stablehlo_text_has_no_more_need_of_its_file(tmp_path):
    path = tmp_path / "m.mlir"
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
        %y = stablehlo.negate %x : tensor<2xf32>
        return %y : tensor<2xf32>
    }"""
    path.write_text(text.ljust(4 * LARGE_ROWS * WIDTH))
    model = pumice.load(path, "cpu")
    cut(path)
    assert_array_equal(*pickle.loads(pickle.dumps(model)).run([1, 2]).values(), [-1, -2])


@pytest.mark.parametrize(
    ("form", "change"), [("onnx", cut), ("external", overwrite_keeping_times), ("module", overwrite)]
)
def test_a_large_model_keeps_its_answers_and_refuses_to_read_a_changed_file(tmp_path, form, change):
    path, weights = saved(tmp_path, form, LOOKUP, LARGE_ROWS)
    model = pumice.load(path, "cpu")
    model.run([0], [2, -1])
    change(weights)
    (tmp_path / "old").write_text("kept")
    for action in (lambda: model.run([0], [4, -1]), lambda: model.save(tmp_path / "old"), lambda: pickle.dumps(model)):
        with pytest.raises(pumice.ModelError, match=f"{weights.name}. {CHANGED}"):
            action()
    assert (tmp_path / "old").read_text() == "kept"
    assert_ones(model.run([LARGE_ROWS - 1], [2, -1]), 2, WIDTH // 2)


@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("change", [cut, overwrite])
def test_a_warm_script_does_not_read_its_file(tmp_path, device, change):
    path, weights = saved(tmp_path, "external", GROWING, 4)
    os.truncate(weights, 4 * LARGE_ROWS * WIDTH)
    model = pumice.load(path, device)
    for turns in (3, 3, 0):
        model.run([0], turns)
    change(weights)
    for turns in (3, 0):
        assert_ones(model.run([1], turns), 2 + turns, WIDTH)


def test_to_move_replace_or_protect_a_file_is_no_change(tmp_path):
    path, _ = saved(tmp_path, "module", LOOKUP, LARGE_ROWS)
    model = pumice.load(path, "cpu")
    assert str(path) in Path("/proc/self/maps").read_text()
    moved = tmp_path / "moved"
    steps = [lambda: path.rename(moved), lambda: moved.chmod(0o400), lambda: model.save(moved), moved.unlink]
    for index, step in enumerate(steps):
        step()
        assert_ones(model.run([0], [2**index, -1]), 2**index, WIDTH >> index)


def amid(action, change, path):
    """Runs `action` while another thread changes the file, as soon as some of it has been read."""
    done = threading.Event()

    def is_being_read():
        _, found, facts = Path("/proc/self/smaps").read_text().partition(f"{path}\n")
        return found and int(facts.partition("Rss:")[2].split()[0]) > 4096

    def watch():
        while not done.is_set() and not is_being_read():
            pass
        change(path)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return action()
    finally:
        done.set()
        watcher.join()


@pytest.mark.parametrize("action", ["load", "save"])
def test_a_file_that_is_cut_while_it_is_read_is_an_error(tmp_path, action):
    graph = "g (int64[1] row) => (float[1,?] y) { y = Gather(w, row) }"

    def attempt():
        path, weights = saved(tmp_path, "external", graph, LARGE_ROWS)
        if action == "load":
            return amid(lambda: pumice.load(path, "cpu"), cut, weights)
        model = pumice.load(path, "cpu")
        amid(lambda: model.save(tmp_path / "m.pumice"), cut, weights)
        return pumice.load(tmp_path / "m.pumice", "cpu")

    with pytest.raises(pumice.ModelError, match=CHANGED):
        for _ in range(50):  # the cut may come too late, and then the model is whole
            assert_ones(attempt().run([LARGE_ROWS - 1]), 1, WIDTH)


def test_the_programs_own_handler_of_bus_errors_is_put_back(tmp_path):
    def handler():
        action = (ctypes.c_void_p * 32)()
        assert ctypes.CDLL(None).sigaction(signal.SIGBUS, None, action) == 0
        return action[0]

    before = handler()
    model = pumice.load(saved(tmp_path, "onnx", LOOKUP, 4)[0], "cpu")
    model.run([0], [1, -1])
    assert handler() == before


@pytest.mark.slow
def test_a_bus_error_that_is_not_ours_still_ends_the_process(tmp_path):
    saved(tmp_path, "external", "g (int64[1] row) => (float[1,?] y) { y = Gather(w, row) }", LARGE_ROWS)
    (tmp_path / "other").write_bytes(bytes(4096))
    program = """if True:
        import mmap, os, threading, time, pumice
        other = mmap.mmap(os.open("other", os.O_RDWR), 0)
        os.truncate("other", 0)
        threading.Thread(target=lambda: [pumice.load("m.onnx", "cpu") and 0 for _ in range(1000)], daemon=True).start()
        time.sleep(0.5)
        other[0]"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=60).returncode == -signal.SIGBUS
