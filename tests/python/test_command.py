"""The `pumice` command."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
import urllib.parse

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pumice
from graphs import Graph
from small_models import ARITHMETIC, DIGITS, ROOT, SEVEN, A, B, command, identity, model_bytes


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(ARITHMETIC)
    np.save("a.npy", A)
    np.save("b=é (1).npy", B)
    np.save("B.npy", B)
    np.savez("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)


def run_identity(tmp_path, array, *options, **names):
    (tmp_path / "identity.onnx").write_bytes(identity(array.dtype, **names))
    np.save("x.npy", array)
    return command("run", "identity.onnx", "--device=cpu", "--input", "x.npy", *options)


def test_the_readmes_command_for_a_checkout_prints_what_the_readme_shows():
    blocks = (ROOT / "README.md").read_text().split("## From a checkout")[1].split("```")[1::2]
    words = shlex.split(blocks[0].splitlines()[1], comments=True)
    assert words[:2] == ["./dev", "run"]
    printed = command(*words[1:], cwd=ROOT).splitlines()
    assert printed[1:4] == blocks[1].splitlines()[2:5] == ["digit: i64[1]", "  [7]", "probabilities: f32[1,10]"]
    assert DIGITS.stat().st_size < 1_000_000


def test_run_matches_onnx_runtime(device):
    report = json.loads(command("run", DIGITS, "--input", f"images={SEVEN}", "--device", device, "--json"))
    expected = onnxruntime.InferenceSession(DIGITS).run(None, {"images": np.load(SEVEN)})
    described = [(output["name"], output["dtype"], output["shape"]) for output in report["outputs"]]
    assert described == [("digit", "i64", [1]), ("probabilities", "f32", [1, 10])]
    for output, values in zip(report["outputs"], expected, strict=True):
        assert_allclose(output["values"], values, rtol=1e-4)


@pytest.mark.parametrize(
    "inputs",
    [
        ["b=B.npy", "a=a.npy"],
        ["a.npy", "B.npy"],
        ["B.npy", "a=a.npy"],
        ["a=a.npy", "b=b=é (1).npy"],
        ["a=a.npy", "./b=é (1).npy"],
        ["named.npz"],
        ["unnamed.npz"],
        ["a=a.npy", "b=named.npz"],
    ],
    ids=" ".join,
)
def test_inputs_are_matched_by_name_or_by_position(inputs):
    command("run", *(word for option in inputs for word in ("--input", option)), "m.onnx", "--output", "out.npz")
    with np.load("out.npz") as results:
        assert list(results) == ["quotient", "difference"]
        assert_array_equal(list(results.values()), [A / B, A - B])


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (np.array(True), ["y: bool[]", "  true"]),
        (np.ones((2, 0), np.int8), ["y: i8[2,0]", "  []"]),
        (A / 4, ["y: f32[2,3]", "  [[0.25, 0.5, 0.75],", "   [1, 1.25, 1.5]]"]),
        (
            np.r_[np.nan, np.arange(1.0, 100)][None],
            [
                "y: f64[1,100]",
                "  [[nan, 1, 2, ..., 97, 98, 99]]",
                "  highest 99 at [0,99], lowest 1 at [0,1], mean 50, 1 NaN",
            ],
        ),
    ],
)
def test_results_are_readable(tmp_path, array, text):
    assert run_identity(tmp_path, array).splitlines()[1:] == text


@pytest.mark.parametrize(
    ("array", "values"),
    [
        (np.array([np.nan, np.inf, -np.inf, 0.1]), ["NaN", "Infinity", "-Infinity", 0.1]),
        (np.array([2**64 - 1], np.uint64), [2**64 - 1]),
        (np.array([[True], [False]]), [[True], [False]]),
    ],
)
def test_json_loses_no_value(tmp_path, array, values):
    assert json.loads(run_identity(tmp_path, array, "--json"))["outputs"][0]["values"] == values


def test_names_from_a_model_stay_text(tmp_path):
    name = '../"é"\x1b[2J\n'
    assert '../"é"\\x1b[2J\\x0a: f32[2,3]' in run_identity(tmp_path, A, output_name=name)
    report = json.loads(run_identity(tmp_path, A, "--json", "--output", "out.npz", output_name=name))
    assert report["outputs"][0]["name"] == name
    with np.load("out.npz") as results:
        assert_array_equal(results[urllib.parse.quote(name, safe="")], A)


def test_devices_lists_what_python_finds():
    report = json.loads(command("devices", "--json"))
    assert [device["uri"] for device in report if device.pop("default")] == [pumice.get_first_device().uri]
    drivers = map(pumice.get_driver, pumice.query_available_drivers())
    assert report == [device for driver in drivers for device in driver.query_available_devices()]
    assert [line.split()[0] for line in command("devices").splitlines()[1:]] == [device["uri"] for device in report]


def test_inspect_shows_inputs_and_outputs():
    assert command("inspect", DIGITS).splitlines()[0].split() == ["Input", "images", "f32[batch,8,8]"]
    report = json.loads(command("inspect", "m.onnx", "--dim", "rows=5", "--precision", "f16", "--json"))
    assert report["inputs"] == [{"name": name, "dtype": "f32", "shape": [5, 3]} for name in "ab"]
    assert [output["name"] for output in report["outputs"]] == ["quotient", "difference"]


@pytest.mark.parametrize(("options", "rows"), [([], 1), (["--dim", "rows=4"], 4), (["--input", "a.npy"], 2)])
def test_bench_makes_up_the_inputs_that_are_not_given(options, rows):
    report = json.loads(command("bench", "m.onnx", "--runs", 5, "--json", *options))
    assert [tensor["shape"] for tensor in report["inputs"]] == [[rows, 3], [rows, 3]]
    assert report["runs"] == 5
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["max_ms"]
    made_up = [{"input": name, "axis": 0, "name": "rows", "size": 1} for name in "ab"]
    assert report["made_up_sizes"] == ([] if options else made_up)


@pytest.mark.parametrize(
    "line",
    ["bench --runs 1", "profile --runs 1", "tune", "check --reference cpu://?fusion=0", "compile --emit stablehlo"],
)
def test_made_up_sizes_are_stated_and_a_failure_names_the_options_that_set_them(tmp_path, line):
    (tmp_path / "pool.onnx").write_bytes(
        model_bytes("g (float[1,2,height,?] x) => (float[1,2,?,?] y) { y = MaxPool<kernel_shape=[3,3]>(x) }")
    )
    words = [*line.split(), "--device=cpu"]
    assert "Open sizes were made up: rows=1 (set by --dim" in command(*words, "m.onnx")
    assert "sizes were made up" not in command(*words, "pool.onnx", "--shape", "x=1x2x5x5")
    message = command(*words, "pool.onnx", status=1)
    assert re.search(r'height=1 \(set by --dim.*axis 3 of "x".*--shape', message)


@pytest.mark.parametrize("form", ["onnx", "pumice"])
@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "h = MatMul(x, w) y = ReduceSum(h, axes)",
        "s = SequenceConstruct(x) t = ConcatFromSequence<axis=0>(s) h = MatMul(t, w) y = Squeeze(h)",
    ],
    ids=["compiled at load", "compiled when called", "a script"],
)
def test_inspect_counts_the_weights_of_every_model(tmp_path, body, form):
    model = onnx.load_from_string(model_bytes(f"g (float[n,64] x, int64[1] axes) => (float[?,?] y) {{ {body} }}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 32), np.float32), "w"))
    onnx.save(model, "weighty.onnx")
    command("compile", "weighty.onnx", "--device=cpu")
    assert json.loads(command("inspect", f"weighty.{form}", "--device=cpu", "--json"))["weight_bytes"] == 8192
    assert "Weights  8.0 KiB" in command("inspect", f"weighty.{form}", "--device=cpu")


def test_inspect_counts_the_weights_of_stablehlo_once_for_all_its_functions(tmp_path):
    kind = "tensor<3xf32>"
    (tmp_path / "m.mlir").write_text(
        f"""func.func @main() -> {kind} {{ %0 = call @other() : () -> {kind} return %0 : {kind} }}
        func.func @other() -> {kind} {{ %0 = stablehlo.constant dense<[1.0, 2.0, 3.0]> : {kind} return %0 : {kind} }}"""
    )
    assert json.loads(command("inspect", "m.mlir", "--device=cpu", "--json"))["weight_bytes"] == 12


def test_check_with_one_device_says_that_it_compared_nothing():
    words = ("check", "m.onnx", "--device=cpu")
    assert command(*words).startswith("This compared nothing, since cpu://0")
    assert json.loads(command(*words, "--json"))["compared"] is False
    assert json.loads(command(*words, "--json", "--reference=cpu://?fusion=0"))["compared"] is True


def test_the_librarys_warnings_reach_standard_error(tmp_path):
    (tmp_path / "wide.onnx").write_bytes(Graph("y = Exp(x)", {"x": np.ones(5)}).model())
    words = ["pumice", "compile", "wide.onnx", "--device=cpu", "--emit=spirv"]
    assert subprocess.run(words, capture_output=True, text=True).stderr.startswith('Warning: node "y" has no kernel')


def test_a_long_wait_shows_progress_on_a_terminal(tmp_path):
    (tmp_path / "endless.onnx").write_bytes(
        model_bytes("""g (int64 turns, float[4] x) => (float[4] y) {
          y = Loop(turns, , x) <body = b (int64 i, bool go, float[4] t) => (bool more, float[4] u) {
            more = Identity(go) u = Sin(t) }> }""")
    )
    screen, terminal = pty.openpty()
    words = ["pumice", "run", "endless.onnx", "--device=cpu", "--input=2000000000", "--input=1"]
    with subprocess.Popen(words, stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while not re.search(rb"\rRunning the model.* \(\d+ s\)", shown):
                shown += os.read(screen, 200)
        finally:
            process.kill()
            os.close(screen)
    assert b"\n" not in shown


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "devices"),
        ("frobnicate", "frobnicate"),
        ("run", "model"),
        ("run m.onnx --colour", "--colour"),
        ("run m.onnx --precision f8", "f8"),
        ("run m.onnx --dim rows", "NAME=N"),
        ("run m.onnx --dim rows=", "NAME=N"),
        ("run m.onnx --dim rows=-1", "NAME=N"),
        ("run m.onnx --dim rows=2x", "NAME=N"),
        ("bench m.onnx --runs 0", "--runs"),
        ("bench m.onnx --shape a=2,-3", "INPUT=N,N"),
        ("run m.onnx --scale 255", "LOW..HIGH"),
        ("run m.onnx --std 1,0,1", "--std"),
    ],
)
def test_wrong_usage_exits_with_2(line, cause):
    assert cause in command(*line.split(), status=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--input named.npz --input a.npy", "3 inputs were given, but the model takes 2"),
        ("--input named.npz --input a=a.npy", '"a"'),
        ("--input a=unnamed.npz", 'none is named "a"'),
        ("--input a=absent.npy", '"absent.npy": No such file'),
        ("--input named.npz --output absent/out.npz", 'cannot write "absent/out.npz": No such file'),
        ("--input named.npz --output a.npy", "can hold one array, but there are 2"),
    ],
)
def test_a_failure_exits_with_1_and_touches_no_file(options, cause):
    before = {name: os.stat(name).st_mtime_ns for name in os.listdir()}
    assert cause in command("run", "m.onnx", *options.split(), status=1)
    assert {name: os.stat(name).st_mtime_ns for name in os.listdir()} == before


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("f16", 1e-2), ("bf16", 5e-2)])
def test_checks_tolerance_suits_the_precision(precision, tolerance):
    report = command("check", "m.onnx", "--input=named.npz", "--device=cpu", "--precision", precision, "--json")
    assert json.loads(report)["tolerance"] == tolerance


def test_the_package_starts_the_command():
    printed = subprocess.check_output([sys.executable, "-m", "pumice", "--version"], text=True)
    assert printed == f"pumice {pumice.__version__}\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run m.onnx --input x.npy --output m.onnx", "is the model itself"),
        ("run m.onnx --input x.npy --output link", "is the model itself"),
        ("run link --input x.npy --output folder/../hard", "is the model itself"),
        ("run m.onnx --input x.npy --output x.npy", "holds an input"),
        ("run m.onnx --input x=x.npz --output ./x.npz", "holds an input"),
        ("run m.onnx --input x.pb --output x.data", "holds an input"),
        ("run m.onnx --weights x.npz --output x.npz", "weights"),
        ("profile m.onnx --csv m.onnx", "is the model itself"),
        ("profile m.onnx --csv new --trace m.h", "weights"),
        ("profile m.onnx --csv new --trace ./new", "two outputs"),
        ("inspect m.onnx --draw link.svg", "is the model itself"),
        ("compile m.onnx -o m.h", "weights"),
        ("compile m.onnx --emit ir --input x.npy -o x.npy", "holds an input"),
        ("compile m.onnx --emit obj", "weights"),
        ("compile m.pumice", "is the model itself"),
    ],
)
def test_no_command_writes_over_a_file_that_it_reads(tmp_path, line, cause):
    model = onnx.load_from_string(Graph("y = Add(x, w)", {"x": (3,)}, {"w": (400, 3)}).model())
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.h")
    pumice.load("m.onnx", "cpu").save("m.pumice")
    np.save("x.npy", A[0])
    np.savez("x.npz", x=A[0])
    A[0].tofile("x.data")
    tensor = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[3], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="x.data")
    onnx.save_tensor(tensor, "x.pb")
    os.mkdir("folder")
    os.link("m.onnx", "hard")
    for name in ("link", "link.svg"):
        os.symlink("m.onnx", name)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    before = contents()
    assert cause in command(*line.split(), "--device", "cpu", status=1)
    assert contents() == before
