"""The exit matrix, with live arrays of JAX's on the device."""

from pathlib import Path

import pytest

import matrix

# JAX itself does not survive a fork beside a busy thread.
SCENARIOS = [name for name in matrix.IN_BOTH if name != "fork_beside_a_busy_thread"]


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan", "opencl")
@pytest.mark.parametrize("scenario", [*SCENARIOS, "thread_still_calling_back", "exit_during_a_callback"])
def test_the_process_ends_cleanly(scenario, device, monkeypatch):
    script = Path(__file__).with_name("exit_scenarios.py")
    command = [*matrix.PYTHON[:-1], "-W", "ignore:os.fork():RuntimeWarning", script, scenario]
    monkeypatch.setitem(matrix.COMMANDS, f"python-{scenario}", command)
    assert matrix.fault_of(f"python-{scenario}", device, order=0) is None
