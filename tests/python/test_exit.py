"""However a process ends, it ends cleanly: the scenarios of tests/exit, from C++ and from Python."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "build/tests"
IN_BOTH = (
    "release_orders",
    "thread_locals",
    "thread_still_running",
    "thread_still_loading",
    "uncaught_exception",
    "forked_child",
)
IN_CPP = ("statics", "work_in_flight", "release_from_atexit", "compute_from_atexit", "exit_from_another_thread")
IN_PYTHON = ("globals_and_cycles", "compute_and_release_from_atexit")
PYTHON = [sys.executable, "-W", "ignore::DeprecationWarning", ROOT / "tests/exit/scenarios.py"]  # it warns of fork
COMMANDS = {
    **{f"cpp-{name}": [PROGRAMS / "exit_scenarios", name] for name in IN_BOTH + IN_CPP},
    "cpp-dlclose": [PROGRAMS / "exit_plugin_host", PROGRAMS / "libexit_plugin.so"],
    **{f"python-{name}": [*PYTHON, name] for name in IN_BOTH + IN_PYTHON},
}

pytestmark = pytest.mark.devices("cpu", "vulkan", "swiftshader", "opencl")


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """Layers that give back a positive input, so that any program can check the result."""
    nodes = []
    names = ["x", "a", "b", "c", "y"]
    for source, result in itertools.pairwise(names):
        nodes.append(helper.make_node("MatMul", [source, "identity"], [f"{result}_product"]))
        nodes.append(helper.make_node("Relu", [f"{result}_product"], [result]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [32, 128]) for name in "xy")
    identity = numpy_helper.from_array(np.eye(128, dtype=np.float32), "identity")
    graph = helper.make_graph(nodes, "echo", [x], [y], [identity])
    path = tmp_path_factory.mktemp("exit") / "echo.onnx"
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]).SerializeToString())
    return path


def check_scenario(scenario, model_path, device):
    # As users run: the validation layer would stand between the exit handlers and the driver's.
    left_out = ("PUMICE_VULKAN_VALIDATE", "PUMICE_DUMP_SHADERS", "PUMICE_DEFAULT_DEVICE")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    command = [*COMMANDS[scenario], model_path, device]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    report = f"{scenario}: {result}"
    assert result.stdout == ("child done\n" if scenario.endswith("forked_child") else "done\n"), report
    if scenario == "python-uncaught_exception":
        assert result.returncode == 1, report
        assert result.stderr.splitlines()[-1].startswith("RuntimeError: ('nobody catches this'"), report
    else:
        assert (result.returncode, result.stderr) == (7, ""), report


@pytest.mark.parametrize("scenario", COMMANDS)
def test_the_process_ends_cleanly(scenario, model_path, device):
    check_scenario(scenario, model_path, device)


@pytest.mark.slow
def test_many_processes_end_cleanly_under_load(model_path, device):
    count = int(os.environ.get("PUMICE_SOAK_PROCESSES", 100))
    scenarios = itertools.islice(itertools.cycle(COMMANDS), count)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda scenario: check_scenario(scenario, model_path, device), scenarios))
