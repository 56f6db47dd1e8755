"""`pumice.ort`: the same script gives the same results with it as with ONNX Runtime."""

import json
import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
import pumice.ort
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B, identity, model_bytes

CPU = ["CPUExecutionProvider"]
BOTH = (pumice.ort, onnxruntime)
FEED = {"a": A, "b": B}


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


def test_dimensions_are_overridden_by_denotation():
    model = onnx.load_from_string(ARITHMETIC)
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def shapes(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_denotation("data_batch", 2)
        options.add_free_dimension_override_by_denotation("DATA_TIME", 5)
        return [port.shape for port in ort.InferenceSession(model.SerializeToString(), options, CPU).get_inputs()]

    assert shapes(pumice.ort) == shapes(onnxruntime) == [[2, 3], [2, 3]]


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


@pytest.mark.devices("cpu", "vulkan")
def test_a_gpu_is_reported_in_the_words_that_libraries_look_for(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", device)
    ort, cuda = pumice.ort, "CUDAExecutionProvider"
    if device == "cpu":
        assert (ort.get_device(), ort.get_available_providers()) == ("CPU", CPU)
        with pytest.warns(UserWarning, match=f"no GPU for {cuda}") as warned:
            assert ort.InferenceSession(ARITHMETIC, providers=[cuda]).get_providers() == CPU
        assert warned[0].filename == __file__
    else:
        assert (ort.get_device(), ort.get_available_providers()) == ("GPU", ["PumiceExecutionProvider", cuda, *CPU])
        options = ort.SessionOptions()
        options.add_provider(cuda, {"enable_cuda_graph": False})
        reported = ort.InferenceSession(ARITHMETIC, options).get_provider_options()
        assert reported == {cuda: {"device_id": "0", "enable_cuda_graph": "0"}, CPU[0]: {}}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_attributes_and_defaults(name):
    own, theirs = (getattr(ort, name)() for ort in BOTH)
    plain = {key: getattr(theirs, key) for key in dir(theirs) if key[0] != "_" and not callable(getattr(theirs, key))}
    for key, value in plain.items():
        assert getattr(own, key) == getattr(value, "value", value), key  # enumerations are compared by number


@pytest.mark.parametrize(
    "ask",
    [
        lambda options: setattr(options, "optimized_model_filepath", "optimised.onnx"),
        lambda options: options.register_custom_ops_library("custom.so"),
        lambda options: options.add_session_config_entry("session.load_model_format", "ORT"),
        lambda options: options.add_session_config_entry("session.model_external_initializers_file_folder_path", "x"),
        lambda options: options.add_session_config_entry("ep.context_enable", "1"),
        lambda options: options.add_external_initializers_from_files_in_memory(["data"], [b""], [0]),
        lambda options: pumice.ort.RunOptions().add_active_adapter(object()),
        lambda options: pumice.ort.set_seed(1),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask):
    options = pumice.ort.SessionOptions()
    with pytest.raises(pumice.UnsupportedError):
        ask(options)
        pumice.ort.InferenceSession(ARITHMETIC, options, CPU)


def test_the_cpu_can_be_ruled_out():
    options = pumice.ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(pumice.Error, match="the CPU would run the whole model"):
        pumice.ort.InferenceSession(ARITHMETIC, options, CPU)


@pytest.mark.parametrize(
    ("name", "source", "names", "feed"),
    [
        ("NoSuchFile", "absent.onnx", None, FEED),
        ("InvalidProtobuf", b"not a model", None, FEED),
        ("InvalidGraph", model_bytes("g (float x) => (float y) { y = Relu <slope = 1> (x) }"), None, FEED),
        ("InvalidArgument", ARITHMETIC, ["sum"], FEED),
        ("InvalidArgument", ARITHMETIC, None, {**FEED, "c": A}),
        ("InvalidArgument", ARITHMETIC, None, {"a": A[0], "b": B}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("ort", BOTH)
def test_errors_have_the_same_classes(ort, name, source, names, feed):
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, name)):
        ort.InferenceSession(source, providers=CPU).run(names, feed)


def test_a_missing_device_keeps_its_reason():
    with pytest.raises(pumice.ort.capi.onnxruntime_pybind11_state.EPFail) as raised:
        pumice.ort.InferenceSession(ARITHMETIC, providers=["vulkan://99"])
    assert raised.value.reason == "missing"


def test_a_call_in_the_background_reports_its_results_or_its_error():
    session, answers = pumice.ort.InferenceSession(ARITHMETIC, providers=CPU), queue.Queue()
    session.run_async(["difference"], FEED, lambda *answer: answers.put(answer), "first")
    np.testing.assert_equal(answers.get(timeout=60), ([A - B], "first", ""))
    session.run_async(None, {"a": A}, lambda *answer: answers.put(answer), "second")
    results, tag, message = answers.get(timeout=60)
    assert (results, tag) == ([], "second") and '"b"' in message


def test_profiling_writes_a_trace(tmp_path):
    options = pumice.ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    session = pumice.ort.InferenceSession(ARITHMETIC, options, CPU)
    session.run(None, FEED)
    path = Path(session.end_profiling())
    assert path.parent == tmp_path and "difference" in json.dumps(json.loads(path.read_text()))
    assert options.enable_profiling and session.end_profiling() == ""


# `scale` may be overridden, with any length. `shift` is not an input, and so may only be replaced.
SCALED = model_bytes("""
    scaled (float[3] x, float[n] scale) => (float[3] y) <float[1] scale = {2}, float[3] shift = {1, 2, 3}> {
        product = Mul(x, scale)
        y = Add(product, shift)
    }""")


@pytest.mark.devices("cpu", "vulkan")
def test_a_call_overrides_an_initializer(device, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(SCALED)
    own, theirs = pumice.ort.InferenceSession(path, providers=[device]), onnxruntime.InferenceSession(path, None, CPU)
    path.unlink()
    assert ports(own) == ports(theirs)
    assert own.get_overridable_initializers() == [pumice.ort.NodeArg("scale", "tensor(float)", ["n"])]
    for extra in [{}, {"scale": B[0]}, {"scale": B[1]}, {"scale": B[0, :1]}, {}]:
        np.testing.assert_equal(own.run(None, {"x": A[0], **extra}), theirs.run(None, {"x": A[0], **extra}))
    with pytest.raises(pumice.InputError, match='no input named "shift"'):
        own.run(None, {"x": A[0], "shift": A[0]})


def test_options_replace_an_initializer():
    def results(ort):
        options, shift = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(B[0])
        options.add_initializer("shift", shift)
        session = ort.InferenceSession(SCALED, options, CPU)
        return session.run(None, {"x": A[0]}) + session.run(None, {"x": A[0], "scale": B[1]})

    for ort in BOTH:
        np.testing.assert_equal(results(ort), [2 * A[0] + B[0], B[1] * A[0] + B[0]])


def test_an_initializer_that_is_given_needs_no_file():
    model = onnx.load_from_string(SCALED)
    shift = model.graph.initializer[1]
    shift.ClearField("float_data")
    shift.data_location = onnx.TensorProto.EXTERNAL
    shift.external_data.add(key="location", value="absent.bin")
    options = pumice.ort.SessionOptions()
    options.add_external_initializers(["shift"], [pumice.ort.OrtValue.ortvalue_from_numpy(B[0])])
    session = pumice.ort.InferenceSession(model.SerializeToString(), options, CPU)
    np.testing.assert_equal(session.run(None, {"x": A[0]}), [2 * A[0] + B[0]])


def bound_by_every_means(ort, where):
    """Each way to bind, and what it gives. `where` is a device type."""
    session = ort.InferenceSession(ARITHMETIC, providers=CPU if where == "cpu" else None)
    binding, seen = session.io_binding(), []
    a = ort.OrtValue.ortvalue_from_numpy(A.copy(), where)
    quotient = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, where)
    seen.append((a.shape(), a.data_type(), a.element_type(), a.is_tensor(), a.tensor_size_in_bytes()))
    binding.bind_input("a", a.device_name(), 0, np.float32, a.shape(), a.data_ptr())
    binding.bind_cpu_input("b", B)
    binding.bind_output("difference", where)
    binding.bind_ortvalue_output("quotient", quotient)
    session.run_with_iobinding(binding)
    seen += [binding.copy_outputs_to_cpu(), quotient.numpy().copy()]
    assert [value.device_name() for value in binding.get_outputs()] == [where, where]

    # An output becomes an input, an input changes in place, and an output goes to an address on the host.
    binding.bind_ortvalue_input("b", binding.get_outputs()[1])
    a.update_inplace(3 * A)
    binding.clear_binding_outputs()
    memory = np.zeros((2, 3), np.float32)
    binding.bind_output("difference", "cpu", 0, onnx.TensorProto.FLOAT, memory.shape, memory.ctypes.data)
    binding.bind_output("quotient", where)
    session.run_with_iobinding(binding)
    seen += [memory, binding.copy_outputs_to_cpu()]
    results = session.run_with_ort_values(["difference"], {"a": a, "b": quotient})
    return [*seen, results[0].numpy(), session.run(["difference"], {"a": a, "b": B})]


@pytest.mark.devices("cpu", "vulkan")
def test_bindings_give_the_same(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", device)
    own = bound_by_every_means(pumice.ort, "cpu" if device == "cpu" else "cuda")
    np.testing.assert_equal(own, bound_by_every_means(onnxruntime, "cpu"))


@pytest.mark.devices("vulkan")
def test_bound_tensors_never_visit_the_host(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", device)
    session = pumice.ort.InferenceSession(ARITHMETIC)
    binding, a = session.io_binding(), pumice.ort.OrtValue.ortvalue_from_numpy(A, "cuda")
    binding.bind_cpu_input("b", B)
    binding.bind_ortvalue_input("a", a)
    binding.bind_ortvalue_output("difference", a)
    with monkeypatch.context() as patch:
        patch.delattr(pumice.Array, "numpy")
        for _ in range(3):
            session.run_with_iobinding(binding)
    np.testing.assert_array_equal(a.numpy(), A - 3 * B)


def test_a_binding_that_does_not_fit_is_refused_and_left_unwritten():
    session = pumice.ort.InferenceSession(ARITHMETIC, providers=CPU)
    binding, fitting, small = session.io_binding(), np.zeros((2, 3), "f"), np.zeros(3, "f")
    for name, value in FEED.items():
        binding.bind_cpu_input(name, value)
    with pytest.raises(pumice.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    for name, memory in {"quotient": fitting, "difference": small}.items():
        binding.bind_output(name, "cpu", 0, np.float32, memory.shape, memory.ctypes.data)
    with pytest.raises(pumice.InputError, match=r'"difference" is float32\[2, 3\], but is bound to float32\[3\]'):
        session.run_with_iobinding(binding)
    assert not fitting.any() and not small.any()
    with pytest.raises(pumice.UnsupportedError, match="cuda memory of another library"):
        binding.bind_input("a", "cuda", 0, np.float32, [2, 3], A.ctypes.data)
    with pytest.raises(pumice.InputError, match="0x0 is not an address"):
        binding.bind_input("a", "cpu", 0, np.float32, [2, 3], 0)


PROGRAM = """
import importlib.metadata, multiprocessing, sys
import neighbour
import onnxruntime
from onnxruntime.capi._pybind_state import InvalidArgument

def engine(_=None):
    return onnxruntime.InferenceSession.__module__.split(".")[0]

if __name__ == "__main__":
    assert issubclass(InvalidArgument, sys.modules["pumice"].InputError)
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(engine(), *pool.map(engine, [0]), *sys.argv[1:])
    sys.exit(3)
"""


@pytest.mark.parametrize("program", [["scripts/app.py"], ["-m", "app"]])
def test_a_program_and_its_workers_run_with_pumice_installed(program, tmp_path):
    (folder := tmp_path / "scripts").mkdir()
    (folder / "app.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    command = [sys.executable, "-m", "pumice.ort", *program, "-m", "--", "--help"]
    result = subprocess.run(command, cwd=folder if "-m" in program else tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, "pumice pumice -m -- --help\n", "")


def test_installing_too_late_warns():
    program = "import onnxruntime, pumice.ort; pumice.ort.install(); import onnxruntime.capi as c; print(c.__file__)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "already imported" in result.stderr and Path(result.stdout).parent.parent.name == "ort"
