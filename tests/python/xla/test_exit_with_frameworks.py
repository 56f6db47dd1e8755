"""The exit matrix, in processes that import TensorFlow and JAX before Pumice or after it."""

import pytest

import matrix

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("order", ["tensorflow, jax, pumice", "pumice, jax, tensorflow"]),
]
DEVICES = ("cpu", "vulkan", "swiftshader", "opencl")
SCENARIOS = [name.removeprefix("python-") for name in matrix.COMMANDS if name.startswith("python-")]

WORK_IN_FLIGHT = """
import sys, pumice.jax, pumice.tf
total = tensorflow.Variable([0.0, 0.0])
add = tensorflow.function(lambda x: total.assign_add(x), [tensorflow.TensorSpec([None])], autograph=False)
model, sine = pumice.tf.compile(add, device=sys.argv[2]), pumice.jax.jit(jax.numpy.sin, sys.argv[2])
weights = jax.numpy.ones(2)
unread = [model(sine(weights)) for _ in range(3)]
print("done")
sys.exit(7)
"""


def fault_of(name, code, device, monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # or it says on standard error that they are on
    monkeypatch.setitem(matrix.COMMANDS, name, [*matrix.PYTHON[:-1], "-c", code])
    return matrix.fault_of(name, device, order=0)


# Importing TensorFlow takes seconds, so the scenarios take turns at the devices.
@pytest.mark.parametrize(
    ("scenario", "device"), [(name, DEVICES[i % 4]) for i, name in enumerate(SCENARIOS)], indirect=["device"]
)
def test_the_process_ends_cleanly(order, scenario, device, monkeypatch):
    run = f"sys.argv.insert(1, {scenario!r}); runpy.run_path({str(matrix.PYTHON[-1])!r}, run_name='__main__')"
    assert fault_of(f"python-{scenario}", f"import runpy, sys, {order}; {run}", device, monkeypatch) is None


@pytest.mark.devices(*DEVICES)
def test_compiled_functions_may_be_running_at_exit(order, device, monkeypatch):
    assert fault_of("frameworks", f"import {order}{WORK_IN_FLIGHT}", device, monkeypatch) is None
