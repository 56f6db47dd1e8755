"""Ctrl-C stops a long run or load, and leaves the model usable."""

import contextlib
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import pumice
from small_models import model_bytes

FOR_EVER = 2**62
COUNTING = model_bytes("""
    counting (float[4] x, int64 turns) => (float[4] y) <float one = {1}> {
        y = Loop(turns, , x) <body = b (int64 turn, bool goes_on, float[4] before) => (bool goes_on, float[4] after) {
            after = Add(before, one)
        }>
    }""")
# One kernel, which takes seconds for 40,000 rows.
PAIRS = model_bytes("""
    pairs (float[n, 1] x) => (float[n, 1] y) <int64[1] columns = {1}> {
        across = Transpose(x)
        gaps = Sub(x, across)
        waves = Cos(gaps)
        y = ReduceSum(waves, columns)
    }""")
X = np.arange(4, dtype=np.float32)


@contextlib.contextmanager
def signal_after(seconds, number=signal.SIGINT, handler=signal.default_int_handler):
    earlier = signal.signal(number, handler)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.main_thread().ident, number])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(number, earlier)


@pytest.mark.parametrize("call", [pumice.Model.run, pumice.Model.__call__])
def test_an_endless_run_stops_and_the_model_goes_on(call, device):
    own_device = pumice.get_device(device, cache=False)
    model = pumice.load(COUNTING, own_device)
    model.run(X, 1)
    with pytest.raises(KeyboardInterrupt), signal_after(0.05):
        call(model, X, FOR_EVER)
    np.testing.assert_array_equal(model.run(X, 3)["y"], X + 3)
    del model
    assert own_device.memory_stats()["live_buffers"] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_refuses_a_model_that_was_running_at_the_fork():
    busy, idle = (pumice.load(COUNTING, "cpu") for _ in range(2))
    children = []

    def fork_and_stop(_number, _frame):
        forker = threading.Thread(target=fork)  # a signal handler's own thread cannot make calls
        forker.start()
        forker.join()
        raise KeyboardInterrupt

    def fork():
        if child := os.fork():
            children.append(child)
            return
        try:
            assert idle.run(X, 1)["y"][0] == 1
            busy.run(X, 1)
        except pumice.Error as error:
            os._exit(0 if "in use when this process was forked" in str(error) else 1)
        finally:
            os._exit(1)

    idle.run(X, 1)
    with pytest.raises(KeyboardInterrupt), signal_after(0.2, handler=fork_and_stop):
        busy.run(X, FOR_EVER)
    assert os.waitpid(children[0], 0)[1] == 0
    assert busy.run(X, 1)["y"][0] == 1


def test_a_run_on_the_cpu_stops_inside_a_kernel():
    model = pumice.load(PAIRS, "cpu")
    arguments, finished = model._bind((np.zeros((40_000, 1)),), {}), []
    with pytest.raises(KeyboardInterrupt), signal_after(0.01):
        # No Python code runs between the call's end and the list, so a late interrupt would find the list filled.
        finished.extend(map(model._handle.start, [arguments]))
    assert finished == []
    np.testing.assert_allclose(model.run(np.zeros((3, 1)))["y"], 3)


def test_a_load_stops_before_it_reaches_the_device():
    header = '<domain: "com.example", opset_import: ["": 20, "com.example": 1]>'
    doubling = (
        f"{header} f{i} (p) => (q) {{ a = com.example.f{i + 1}(p) q = com.example.f{i + 1}(a) }}" for i in range(18)
    )
    long = model_bytes(f"""
        long (float[4] x) => (float[4] y) {{ y = com.example.f0(x) }}
        {" ".join(doubling)} {header} f18 (p) => (q) {{ q = Cos(p) }}""")
    own_device = pumice.get_device("cpu", cache=False)
    with pytest.raises(KeyboardInterrupt), signal_after(0.05):
        pumice.load(long, own_device)
    assert own_device.memory_stats()["peak_bytes"] == 0


def test_only_a_handler_that_raises_stops_a_run():
    model, seen = pumice.load(COUNTING, "cpu"), []

    def raise_the_second_time(number, _frame):
        seen.append(number)
        if len(seen) == 2:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    with pytest.raises(TimeoutError), signal_after(0.05, signal.SIGALRM, raise_the_second_time):
        model.run(X, FOR_EVER)


def test_a_handler_that_calls_into_the_interrupted_library_gets_an_error_and_no_deadlock():
    model = pumice.load(COUNTING, "cpu")

    def run_again(_number, _frame):
        model.run(X, 1)
        signal.setitimer(signal.ITIMER_REAL, 0.05)  # it came before the call

    with pytest.raises(pumice.Error, match="signal handler"), signal_after(0.05, signal.SIGALRM, run_again):
        model.run(X, FOR_EVER)


def test_the_command_stops_and_writes_nothing(tmp_path, device):
    (tmp_path / "m.onnx").write_bytes(COUNTING)
    np.savez(tmp_path / "in.npz", x=X, turns=FOR_EVER)
    command = ["pumice", "run", "m.onnx", "--device", device, "--input", "in.npz", "--output", "out.npz"]
    # A handler is reset by exec, whereas an ignored signal, as in a background job, would be inherited.
    with signal_after(1000), subprocess.Popen(command, cwd=tmp_path) as child:
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.5)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == -signal.SIGINT
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "m.onnx"]
