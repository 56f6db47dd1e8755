"""What a user sees of a lost device and of running out of memory, and the report of leaks."""

import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import pumice
from small_models import ARITHMETIC, DIGITS, ROOT, SEVEN, A, B


def run_script(script, *arguments, **variables):
    header = "import ctypes, os, sys\nimport numpy as np, pumice, pytest\nuri, path, image = sys.argv[1:]\n"
    command = [sys.executable, "-c", header + textwrap.dedent(script), *arguments, DIGITS, SEVEN]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.devices("vulkan")
def test_after_a_device_is_lost_a_new_one_opens(device):
    script = """
        lost = pumice.get_device(uri)
        model, x = pumice.load(path, lost), np.load(image)
        array = pumice.asarray(x, lost)
        assert model.run(array)["digit"] == 7
        os.environ["LOSE_DEVICE"] = "1"
        for use in (lambda: model.run(x), lambda: model(x), array.numpy, lambda: pumice.load(path, lost)):
            with pytest.raises(pumice.DeviceError) as caught:
                use()
            assert caught.value.reason == "lost"
            os.environ.pop("LOSE_DEVICE", None)
        del model, array, use, caught
        assert lost.memory_stats()["live_buffers"] == 0
        assert pumice.get_first_device([uri]) is pumice.get_device(uri) is not lost
        assert pumice.load(path, uri).run(x)["digit"] == 7
    """
    assert run_script(script, device, PUMICE_VULKAN_LOADER=str(ROOT / "build/tests/libfaulty_loader.so")) == ""


@pytest.mark.devices("vulkan", "swiftshader", "opencl")
@pytest.mark.parametrize("call", [pumice.Model.run, pumice.Model.__call__])
def test_a_model_works_on_after_a_call_runs_out_of_memory(call, device):
    model = pumice.load(ARITHMETIC, f"{device}?max_memory_bytes=1000000")
    model.run(A, B)
    with pytest.raises(pumice.DeviceError) as caught:
        call(model, *np.ones((2, 100_000, 3), np.float32))
    assert caught.value.reason == "out of memory"
    np.testing.assert_array_equal(model.run(A, B)["difference"], A - B)


@pytest.mark.devices("cpu", "vulkan", "opencl")
def test_the_leak_report_names_what_made_each_buffer_that_is_still_alive(device):
    script = """
        def leak(thing):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
        released = pumice.load(path, uri)
        in_flight = released(np.load(image))
        leak(pumice.asarray(np.zeros(250, np.float32), uri))
        leak(pumice.load(path, uri))
    """
    array, weights = sorted(run_script(script, device, PUMICE_LEAK_REPORT="1").splitlines(), key=len)
    assert re.fullmatch(r'.* alive at exit: 1 buffer of 1000 bytes on \S+: an array, called from "<string>:9"', array)
    assert re.fullmatch(r'.* buffers? of \d+ bytes on \S+: weights, loading ".*model.onnx", .* "<string>:10"', weights)
    assert run_script(script, device) == ""
