"""The wheel, the sdist and the repository, each installed by pip into a plain virtual environment."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from small_models import ROOT
from test_installed import check_the_examples
from tools.workspace import need

pytestmark = pytest.mark.slow

RUNTIMES = r"(lib(c|m|dl|pthread|rt|gcc_s|stdc\+\+)|ld-linux.*)\.so\.\d"
# Other interpreters, such as "python3.10 python3.13", get a wheel of their own.
PYTHONS = [sys.executable, *os.environ.get("PUMICE_PYTHONS", "").split()]


def output_of(*words, cwd=None, **variables):
    """Runs with nothing that `./dev` has set up."""
    plain = {name: value for name, value in os.environ.items() if not re.match("PUMICE_|VK_|OCL_|PYTHON|LD_", name)}
    plain["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.startswith(str(ROOT)))
    return subprocess.check_output([*map(str, words)], cwd=cwd, env={**plain, **variables}, text=True)


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """With the same layout in every build, ccache can spare all but the first."""
    folder = tmp_path_factory.mktemp("builds")
    variables = {"TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder), "SKBUILD_BUILD_DIR": "build"}
    return lambda venv, *words, module="pip": output_of(venv / "bin/python", "-m", module, *words, **variables)


def new_venv(folder, python=sys.executable):
    output_of(python, "-m", "venv", folder)
    return folder


@pytest.fixture(scope="module")
def sdist(pip, tmp_path_factory):
    venv = new_venv(tmp_path_factory.mktemp("builder"))
    pip(venv, "install", "build")
    pip(venv, "--sdist", "--outdir", venv / "dist", ROOT, module="build")
    return next((venv / "dist").iterdir())


@pytest.fixture(scope="module", params=PYTHONS)
def wheel(request, pip, sdist, tmp_path_factory):
    """The file, and the environment that it is installed in."""
    venv = new_venv(tmp_path_factory.mktemp("wheel"), request.param)
    pip(venv, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", venv / "dist", sdist)
    (file,) = (venv / "dist").iterdir()
    pip(venv, "install", file)
    return file, venv


def check_the_readme(venv, folder):
    shutil.copytree(ROOT / "examples/digits", folder / "examples/digits")
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert output_of(venv / "bin/python", "-c", example, cwd=folder) == "[7]\n"
    words = ["run", "examples/digits/model.onnx", "--input", "examples/digits/seven.npy"]
    assert "digit: i64[1]\n  [7]\n" in output_of(venv / "bin/pumice", *words, cwd=folder)


def prefix_in(venv):
    return Path(output_of(venv / "bin/python", "-c", "import pumice; print(pumice.get_prefix())").strip())


def test_the_wheel_runs_the_readme_and_builds_the_native_examples(wheel, tmp_path):
    check_the_readme(wheel[1], tmp_path)
    check_the_examples(prefix_in(wheel[1]), tmp_path / "build")


def test_the_wheel_is_small_and_needs_only_numpy_and_the_runtimes(wheel, pip):
    file, venv = wheel
    print(file.name, file.stat().st_size)
    assert file.stat().st_size < 10_000_000
    wanted = {"pumice/py.typed", "pumice/_native.pyi", "pumice/include/pumice/pumice.h", "jax_plugins/pumice.py"}
    assert wanted <= set(zipfile.ZipFile(file).namelist())
    assert {line.split("==")[0] for line in pip(venv, "freeze").replace(" @ ", "==").splitlines()} == {
        "numpy",
        "pumice",
    }

    prefix = prefix_in(venv)
    (bindings,), library = prefix.glob("_native*.so"), prefix / "lib/libpumice.so"
    for binary in (bindings, library, prefix / "bin/pumice"):
        dynamic = output_of("readelf", "--dynamic", binary)
        for name in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
            assert re.fullmatch(RUNTIMES, name) or any(prefix.glob(f"lib/**/{name}"))
        assert all(re.fullmatch(r"(:?\$ORIGIN[^:]*)+", path) for path in re.findall(r"PATH.*\[(.*)\]", dynamic))
    for binary, own in ((library, r"((typeinfo|vtable).* for )?pumice(::|_).*"), (bindings, "PyInit__native")):
        exported = output_of("nm", "-DC", "--defined-only", "--format=just-symbols", binary).splitlines()
        assert [name for name in exported if not re.fullmatch(own, name)] == []


@pytest.mark.parametrize("wheel", [sys.executable], indirect=True)
@pytest.mark.parametrize("first", ["pumice", "the other"])
@pytest.mark.parametrize(
    ("packages", "other", "use"),
    [
        ("frameworks", "torch", "torch.ones(2).sum()"),
        ("frameworks", "onnxruntime", "len(onnxruntime.InferenceSession(model).get_outputs())"),
        ("xla", "tensorflow", "tensorflow.reduce_sum([1, 1])"),
        ("xla", "jax", "jax.numpy.ones(2).sum()"),
    ],
)
def test_it_imports_in_either_order_with_a_framework(wheel, first, packages, other, use, tmp_path):
    (tmp_path / "pumice").symlink_to(prefix_in(wheel[1]))
    script = f"""if True:
        import {f"pumice, {other}" if first == "pumice" else f"{other}, pumice"}, numpy
        model = "{ROOT}/examples/digits/model.onnx"
        print(int({use}), pumice.load(model).run(numpy.load("{ROOT}/examples/digits/seven.npy"))["digit"])"""
    assert output_of(need(packages) / "bin/python", "-c", script, cwd=tmp_path) == "2 [7]\n"


@pytest.mark.parametrize("source", ["sdist", "repository"])
def test_pip_builds_it_from_source(source, pip, sdist, tmp_path):
    venv = new_venv(tmp_path / "venv")
    pip(venv, "install", "--no-cache-dir", sdist if source == "sdist" else f"git+{ROOT.as_uri()}")
    check_the_readme(venv, tmp_path)
