"""`pumice compile`, and the picture that `pumice inspect` draws."""

import ctypes
import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import pumice
from graphs import Graph
from small_models import ARITHMETIC, DIGITS, ROOT, SEVEN, A, B, command, identity, model_bytes
from test_state import COUNTER

HOSTILE = identity(np.float32, ["*/ ??/"], 'x"\n#error\\', "<y>&\x1b é")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", "cpu")
    Path("m.onnx").write_bytes(ARITHMETIC)
    Path("hostile.onnx").write_bytes(HOSTILE)


def test_every_subcommand_takes_a_module():
    assert json.loads(command("compile", DIGITS, "--json")) == {
        "files": [{"path": "model.pumice", "bytes": os.path.getsize("model.pumice")}]
    }
    for words in (["run", "--input", SEVEN], ["inspect"], ["check"]):
        assert command(*words, "model.pumice") == command(*words, DIGITS)


def test_options_narrow_the_module():
    command("compile", "m.onnx", "-o", "narrow", "--dim", "rows=2", "--keep", "difference")
    model = pumice.load("narrow")
    assert (model.inputs[0].shape, list(model.run(A, B))) == ((2, 3), ["difference"])
    Path("counter.onnx").write_bytes(COUNTER)
    np.save("x.npy", np.ones(2))
    command("compile", "counter.onnx", "--state", "next=total", "--input", "x.npy")
    model = pumice.load("counter.pumice")
    assert [model.run([1, 2])["y"].tolist() for _ in range(2)] == [[0, 0], [1, 4]]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-o", "m.onnx"], 1, "is the model itself"),
        (["-o", "absent/m.pumice"], 1, "cannot write"),
        (["--emit", "exe"], 2, "--emit"),
        (["--state", "quotient"], 2, "OUTPUT=INPUT"),
        (["--emit", "obj", "--name", "2fast"], 1, "must be a C identifier"),
        (["--emit", "obj", "-o", "mine.o"], 1, "not a header that this command wrote"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(words, status, message):
    Path("mine.h").write_text("int mine;\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command("compile", "m.onnx", *words, status=status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_missing_c_compiler_is_named():
    message = command("compile", "m.onnx", "--emit=lib", status=1, env={**os.environ, "CC": "absent-cc -O2"})
    assert 'cannot run the C compiler "absent-cc"' in message


def test_a_kill_at_any_moment_leaves_the_old_file_or_the_new_one():
    Path("large.onnx").write_bytes(Graph("y = Add(x, w)", {"x": (1,)}, {"w": (4 << 20,)}).model())
    command("compile", "m.onnx", "-o", "old")
    start = time.monotonic()
    command("compile", "large.onnx", "-o", "new")
    seconds, old, new = time.monotonic() - start, Path("old").read_bytes(), Path("new").read_bytes()
    target, words = Path("out/m.pumice"), ["pumice", "compile", "large.onnx", "-o", "out/m.pumice"]
    target.parent.mkdir()

    draw = random.Random(0)
    for _ in range(20):
        target.write_bytes(old)
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
            time.sleep(draw.uniform(0, 1.2 * seconds))
            process.kill()
        assert target.read_bytes() in (old, new)

    # A limit on the size of files kills it at a chosen byte of the writing.
    for size in (0, 64, 5000, len(new) // 2, len(new) - 1):
        target.write_bytes(old)

        def limit(size=size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        assert subprocess.run(words, preexec_fn=limit).returncode == -signal.SIGXFSZ
        assert target.read_bytes() == old


def test_a_library_holds_the_model():
    command("compile", DIGITS, "--emit", "lib", "-o", "libmy digits.so")
    assert "my_digits_load(" in Path("my digits.h").read_text()
    library, size, model = ctypes.CDLL("./libmy digits.so"), ctypes.c_size_t(), ctypes.c_void_p()
    library.my_digits_module.restype = ctypes.c_void_p
    address = library.my_digits_module(ctypes.byref(size))
    assert address % 4096 == 0
    assert pumice.load(ctypes.string_at(address, size.value)).run(np.load(SEVEN))["digit"].tolist() == [7]
    assert library.my_digits_load(None, ctypes.byref(model)) == 0
    library.pumice_model_release(model)


def test_names_from_a_model_stay_text_in_its_header():
    Path('odd "folder\\').mkdir()
    environment = {**os.environ, "TMPDIR": os.path.abspath('odd "folder\\')}
    command("compile", "hostile.onnx", "--emit", "obj", "-o", "3 ways.o", env=environment)
    assert os.listdir('odd "folder\\') == []
    Path("use.c").write_text('#include "3 ways.h"\nint main(void) { return model_3_ways_module(0) == 0; }\n')
    for language in (["cc", "-std=c99"], ["c++", "-xc++"]):
        flags = ["-Wall", "-Werror", "-pedantic", "-fsyntax-only", f"-I{ROOT}/include"]
        subprocess.run([*language, *flags, "use.c"], check=True)


def test_the_ir_has_the_graph_and_its_fused_steps():
    text = command("compile", DIGITS, "--emit", "ir", "--dim", "batch=3")
    assert "parameter() : f32[3,8,8]" in text
    assert re.search(r"^step .*\n  convolution", text, re.MULTILINE)


def test_stablehlo_gives_the_same_results():
    command("compile", "m.onnx", "--emit", "stablehlo", "--dim", "rows=2", "-o", "m.mlir")
    assert [result.tolist() for result in pumice.load("m.mlir").run(A, B).values()] == [
        (A / B).tolist(),
        (A - B).tolist(),
    ]


@pytest.mark.devices("cpu", "vulkan")
def test_spirv_is_valid_with_or_without_a_gpu(device):
    command("compile", DIGITS, "--emit", "spirv", "--device", device, "-o", "shaders")
    shaders = sorted(Path("shaders").iterdir())
    assert len(shaders) >= 3
    for shader in shaders:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", shader], check=True)


@pytest.mark.devices("opencl")
def test_opencl_is_the_code_that_the_device_runs(device):
    np.savez("inputs.npz", a=A, b=B)
    words = ["m.onnx", "--device", device, "--dim", "rows=2"]
    command(
        "run",
        *words,
        "--input",
        "inputs.npz",
        env={**os.environ, "PUMICE_DUMP_SHADERS": "ran", "PUMICE_CACHE_DIR": "cache"},
    )
    command("compile", *words, "--emit", "opencl")
    emitted = {path.read_text() for path in Path("m-opencl").glob("*.cl")}
    assert emitted
    assert emitted <= {path.read_text() for path in Path("ran").iterdir()}


def test_dot_joins_inputs_steps_and_outputs():
    Path("chain.onnx").write_bytes(
        Graph("h = MatMul(x, w) r = Relu(h) y = MatMul(r, w)", {"x": (4, 8)}, {"w": (8, 8)}).model()
    )
    text = command("compile", "chain.onnx", "--emit", "dot")
    assert re.findall(r"<br/>([a-z0-9]+(?: \+ \w+)?)", text) == ["f32", "matmul + max", "matmul", "f32"]
    assert re.findall(r"n(\d) -> n(\d)", text) == [("0", "1"), ("1", "2"), ("2", "3")]


@pytest.mark.parametrize(
    ("source", "label"),
    [
        (HOSTILE, 'x"\\x0a#error\\'),
        (model_bytes("g (float[n] x) => (int64[1,?] y) { y = NonZero(x) }"), "sizes"),
        (model_bytes("g (float[n,2] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }"), "x"),
    ],
    ids=["odd names", "in subgraphs", "compiled when called"],
)
def test_inspect_draws_a_picture(source, label):
    Path("m.onnx").write_bytes(source)
    command("inspect", "m.onnx", "--draw", "m.svg")
    assert label in [text.text for text in ElementTree.parse("m.svg").iterfind(".//{*}text")]
