"""Each common mistake gives one error that names its cause, the same from Python and from the command."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pumice
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B, command, identity, model_bytes

UNSUPPORTED = model_bytes("""
    strange (float[2, 3] a, float[2, 3] b) => (float[2, 3] y) {
        t = com.example.Frobnicate(a)
        u = Add(t, b)
        y = com.example.Twiddle(u)
    }""")
GOOD = {"model": ARITHMETIC, "inputs": {"a": A, "b": B}, "device": "cpu"}

# What differs from a good call, the error, and words that its message must hold.
MISTAKES = {
    "missing file": ({"model": None}, "ModelError", ["my model.onnx", "No such file"]),
    "empty file": ({"model": b""}, "ModelError", ["my model.onnx", "empty"]),
    "not ONNX": ({"model": b"<!DOCTYPE html><html>Not found</html>"}, "ModelError", ["my model.onnx", "ONNX"]),
    "cut short": ({"model": ARITHMETIC[:60]}, "ModelError", ["my model.onnx"]),
    "unsupported operators": ({"model": UNSUPPORTED}, "UnsupportedError", ["Frobnicate", "Twiddle"]),
    "wrong name": ({"inputs": {"a": A, "c": B}}, "InputError", ['"c"', '"b"']),
    "missing input": ({"inputs": {"a": A}}, "InputError", ['"b"']),
    "wrong size": ({"inputs": {"a": A, "b": B[:, :2]}}, "InputError", ['"b"', "[rows,3]", "[2,2]"]),
    "wrong rank": ({"inputs": {"a": A, "b": B[0]}}, "InputError", ['"b"', "[rows,3]", "[3]"]),
    "wrong type": ({"model": identity(np.int64), "inputs": {"x": A / 2}}, "InputError", ['"x"', "i64", "0.5"]),
    "missing device": ({"device": "vulkan://99"}, "DeviceError", ["vulkan://99", "cpu"]),
    "missing driver": ({"device": "cuda://0"}, "DeviceError", ["cuda", "cpu"]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gives_one_error_that_names_the_cause(tmp_path, mistake):
    change, kind, words = MISTAKES[mistake]
    call, path = GOOD | change, tmp_path / "my model.onnx"
    if call["model"] is not None:
        path.write_bytes(call["model"])
    with pytest.raises(getattr(pumice, kind)) as raised:
        pumice.load(path, call["device"]).run(call["inputs"])
    assert [word for word in words if word not in str(raised.value)] == []

    np.savez(tmp_path / "inputs.npz", **call["inputs"])
    message = command("run", path, "--device", call["device"], "--input", tmp_path / "inputs.npz", status=1)
    assert message == f"{kind}: {raised.value}\n"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.run(A, B, A), "3 inputs were given, but the model takes 2"),
        (lambda model: model(A, B, a=A), '"a"'),
        (lambda model: model.run({0: A, "a": A, "b": B}), '"0"'),
        (lambda _: pumice.load(ARITHMETIC, precision="fp16"), "fp16"),
        (lambda _: pumice.load(ARITHMETIC, dims={"rows": -1}), "rows"),
        (lambda _: pumice.load(ARITHMETIC, dims={"rows": 1.5}), "rows"),
        (lambda _: pumice.load(ARITHMETIC, dims={"columns": 1}), "columns"),
        (lambda _: pumice.load(ARITHMETIC, dims=[("rows", 1)]), "dims"),
        (lambda _: pumice.load(ARITHMETIC, device=0), "URI"),
        (lambda _: pumice.load(42), "from a path or from bytes"),
        (lambda _: pumice.asarray(["text"]), "text"),
    ],
)
def test_a_wrong_argument_is_an_input_error(call, cause):
    with pytest.raises(pumice.InputError, match=cause):
        call(pumice.load(ARITHMETIC, "cpu"))


def test_a_device_error_keeps_its_reason_between_processes():
    with pytest.raises(pumice.Error) as raised:
        pumice.get_device("vulkan://99")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.reason, str(copy)) == (pumice.DeviceError, "missing", str(raised.value))


@pytest.mark.parametrize("lacking", ["loader", "drivers"])
def test_a_machine_without_gpu_drivers_runs_on_the_cpu(tmp_path, lacking):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("VK_", "PUMICE_"))}
    if lacking == "loader":
        for loader in ("libvulkan.so.1", "libOpenCL.so.1"):
            (tmp_path / loader).touch()  # hides the system's own, and does not load
        environment["LD_LIBRARY_PATH"] = str(tmp_path)
    else:
        environment["VK_DRIVER_FILES"] = str(tmp_path / "none.json")
        environment["OCL_ICD_VENDORS"] = str(tmp_path)

    report = json.loads(command("run", DIGITS, "--input", SEVEN, "--json", env=environment))
    assert (report["device"]["type"], report["outputs"][0]["values"]) == ("cpu", [7])
    assert [device["type"] for device in json.loads(command("devices", "--json", env=environment))] == ["cpu"]
    assert command("inspect", DIGITS, "--device", "vulkan", status=1, env=environment).startswith("DeviceError: ")

    script = f"import numpy, pumice; print(pumice.load({str(DIGITS)!r}).run(numpy.load({str(SEVEN)!r}))['digit'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[7]\n", "")


def test_a_keras_file_without_tensorflow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(pumice.UnsupportedError, match="pip install tensorflow"):
        pumice.load("model.keras", "cpu")
