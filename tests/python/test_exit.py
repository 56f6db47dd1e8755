"""However a process ends, it ends cleanly: the scenarios of tests/exit, from C++ and from Python."""

import re
import sys

import pytest

import matrix

pytestmark = pytest.mark.devices("cpu", "vulkan", "swiftshader", "opencl")


@pytest.mark.parametrize("scenario", matrix.COMMANDS)
def test_the_process_ends_cleanly(scenario, device):
    assert matrix.fault_of(scenario, device) is None


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("code", "report"),
    [("ctypes.string_at(0)", "ended with SIGSEGV(.|\n)*libc"), ("time.sleep(60)", "hung for 2 s(.|\n)*libc")],
)
def test_a_planted_crash_or_hang_is_reported_with_its_stack(code, report, device, monkeypatch):
    script = f"import atexit, ctypes, time; atexit.register(lambda: {code}); print('done'); exit(7)"
    monkeypatch.setitem(matrix.COMMANDS, "planted", [sys.executable, "-c", script])
    assert re.search(report, matrix.fault_of("planted", device, limit=2 if "sleep" in code else 120))


@pytest.mark.slow
def test_many_processes_end_cleanly_under_load(device):
    assert [fault for _, fault in matrix.soak(device, 100) if fault] == []
