"""`pumice.ort`: the same script gives the same results with it as with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
import pumice.ort
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B, identity

CPU = ["CPUExecutionProvider"]


def ports(session):
    return [(port.name, port.type, port.shape) for port in (*session.get_inputs(), *session.get_outputs())]


def classify(ort):
    ort.set_default_logger_severity(2)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.enable_mem_pattern = False
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(DIGITS), sess_options=options, providers=ort.get_available_providers())
    return ports(session), session.run(None, {session.get_inputs()[0].name: np.load(SEVEN)}, ort.RunOptions())


def test_a_script_needs_only_another_import(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", device)
    (own_ports, own), (their_ports, theirs) = classify(pumice.ort), classify(onnxruntime)
    assert own_ports == their_ports
    for actual, expected in zip(own, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("names", [None, [], ["difference"], ("difference", "quotient")])
def test_outputs_come_as_they_are_named(names):
    own, theirs = (ort.InferenceSession(ARITHMETIC, None, CPU) for ort in (pumice.ort, onnxruntime))
    np.testing.assert_array_equal(own.run(names, {"a": A, "b": B}), theirs.run(names, {"a": A, "b": B}), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [None, [], ["n", None, 3]])
def test_ports_are_described_in_the_same_words(dtype, shape):
    own, theirs = (ort.InferenceSession(identity(dtype, shape), providers=CPU) for ort in (pumice.ort, onnxruntime))
    assert ports(own) == ports(theirs)


def test_dimensions_are_overridden_by_name():
    def session(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("rows", 2)
        options.add_free_dimension_override_by_name("absent", 5)
        return ort.InferenceSession(ARITHMETIC, options, CPU)

    assert ports(session(pumice.ort)) == ports(session(onnxruntime))


@pytest.mark.parametrize("as_source", [str, lambda path: path, lambda path: path.read_bytes()])
def test_metadata_is_the_same(tmp_path, as_source):
    model = onnx.load_from_string(ARITHMETIC)
    model.producer_name, model.doc_string, model.model_version = "a test", "two sums", 3
    onnx.helper.set_model_props(model, {"names": "{0: 'café'}"})
    onnx.save(model, tmp_path / "m.onnx")
    own, theirs = (
        ort.InferenceSession(as_source(tmp_path / "m.onnx"), providers=CPU).get_modelmeta()
        for ort in (pumice.ort, onnxruntime)
    )
    assert vars(own) == {name: getattr(theirs, name) for name in vars(own)}


@pytest.mark.devices("vulkan")
def test_the_first_provider_chooses_the_device(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", device)
    cuda, threads = "CUDAExecutionProvider", onnxruntime.SessionOptions()
    threads.intra_op_num_threads = 3
    session = pumice.ort.InferenceSession(ARITHMETIC, threads)
    for providers, uri, names in [
        (None, device, ["PumiceExecutionProvider", *CPU]),
        ([(cuda, {"device_id": 0}), *CPU], device, [cuda, *CPU]),
        ([*CPU, cuda], "cpu://?threads=3", CPU),
        (["cpu://?threads=2"], "cpu://?threads=2", CPU),
    ]:
        session.set_providers(providers)
        assert (session.model.device, session.get_providers()) == (pumice.get_device(uri), names)
    with pytest.raises(pumice.DeviceError, match="no device vulkan://99"):
        session.set_providers([cuda], [{"device_id": "99"}])


def test_mistakes_are_named():
    session = pumice.ort.InferenceSession(ARITHMETIC, providers=CPU)
    for names in (["sum"], "quotient"):
        with pytest.raises(pumice.InputError, match=r"must list some of \['quotient', 'difference'\]"):
            session.run(names, {"a": A, "b": B})
    with pytest.raises(pumice.InputError, match='"b"'):
        session.run(None, {"a": A})
    with pytest.raises(pumice.Error, match="cancelled"):
        session.run(None, {"a": A, "b": B}, pumice.ort.RunOptions(terminate=True))
