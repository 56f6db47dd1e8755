"""Any byte but 0 is true, as in NumPy, by whichever way a bool comes in."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import pumice
from small_models import command, identity, model_bytes

BYTES = np.resize(np.uint8([0, 1, 2, 255, 128, 0, 254]), 67)
ODD = BYTES.view(bool)
TRUTH = BYTES != 0
USES = """
    inverse = Not(x)
    number = Cast<to = 1>(x)
    both = And(x, yes)
    same = Equal(x, yes)
    y = Identity(x)"""
RESULTS = "bool[67] inverse, float[67] number, bool[67] both, bool[67] same, bool[67] y"
MODEL = model_bytes(f"g (bool[67] x, bool[67] yes) => ({RESULTS}) {{ {USES} }}")
YES = np.ones(67, bool)


def assert_right(outputs):
    for name, expected in {"inverse": ~TRUTH, "both": TRUTH, "same": TRUTH, "y": TRUTH}.items():
        if name in outputs:
            assert np.asarray(outputs[name]).tobytes() == expected.tobytes(), name
    assert_array_equal(outputs["number"], TRUTH)


def test_as_an_input_and_as_an_array(device):
    model = pumice.load(MODEL, device)
    for x in (ODD, np.repeat(BYTES, 2).view(bool)[::2], pumice.asarray(ODD, device), pumice.asarray(ODD, "cpu")):
        assert_right(model.run(x, YES))


def test_as_a_weight(device):
    assert_right(pumice.load(MODEL, device, weights={"x": ODD}).run(YES))


@pytest.mark.parametrize("field", [{"raw_data": BYTES.tobytes()}, {"int32_data": BYTES}], ids=["raw", "typed"])
def test_as_an_initializer(device, field):
    model = onnx.load_from_string(model_bytes(f"g (bool[67] yes) => ({RESULTS}) {{ {USES} }}"))
    model.graph.initializer.add(name="x", data_type=onnx.TensorProto.BOOL, dims=[67], **field)
    assert_right(pumice.load(model.SerializeToString(), device).run(YES))


def test_as_state(device):
    model = pumice.load(MODEL, device, state={"y": "x"})
    model.state["x"] = ODD
    assert_right(model.run(YES))


@pytest.mark.parametrize("dtype", [np.bool_, np.int32, np.float32])
def test_converted_from_python_and_from_files(tmp_path, dtype):
    expected = TRUTH.astype(dtype).tobytes()
    assert pumice.load(identity(dtype), "cpu").run(ODD)["y"].tobytes() == expected
    (tmp_path / "m.onnx").write_bytes(identity(dtype))
    np.save(tmp_path / "x.npy", ODD)
    np.savez(tmp_path / "x.npz", x=ODD)
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.BOOL, dims=[67], raw_data=BYTES.tobytes())
    onnx.save_tensor(tensor, tmp_path / "x.pb")
    for name in ("x.npy", "x.npz", "x.pb"):
        command("run", "m.onnx", "--device", "cpu", "--input", name, "--output", "y.npy", cwd=tmp_path)
        assert np.load(tmp_path / "y.npy").tobytes() == expected, name
