"""The packages in dist/, which `./dev dist` builds before it runs this."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import pumice
from emulators import emulator_for
from small_models import DIGITS, ROOT, SEVEN
from test_packages import check_the_readme, new_venv, output_of
from tools.platforms import MACOS, PLATFORMS, WINDOWS
from tools.workspace import PACKAGES, need

DIST = ROOT / "dist"
LINUX = ["linux-x86_64", "linux-aarch64"]
README_EXAMPLE = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]


def built(pattern):
    return next(DIST.glob(pattern), None) or pytest.skip(f"{pattern} was not built")


def wheel_of(platform):
    return built(f"*-cp312-abi3-{PLATFORMS[platform].wheel_tag}.whl")


def unpacked(file, folder):
    shutil.unpack_archive(file, folder, **({"filter": "data"} if file.suffix == ".gz" else {"format": "zip"}))
    return folder


def binaries_of(platform, folder):
    starts = (b"\x7fELF", b"MZ", b"\xcf\xfa\xed\xfe")
    files = [file for file in unpacked(wheel_of(platform), folder).rglob("*") if file.is_file()]
    found = [file for file in files if file.read_bytes().startswith(starts)]
    assert len(found) == 4, "the library, the command, and the bindings of Python and Java"
    return found


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_wheel_is_small_and_on_the_stable_abi(platform):
    wheel = wheel_of(platform)
    assert wheel.stat().st_size < 10_000_000
    licenses = {name.split("/")[-2] for name in zipfile.ZipFile(wheel).namelist() if "/share/pumice/licenses/" in name}
    assert {"fmt", "protobuf", "sndfile"} <= licenses
    subprocess.run([need("packaging") / "bin/abi3audit", "--strict", wheel], check=True)


@pytest.mark.parametrize("platform", LINUX)
def test_auditwheel_accepts_a_linux_wheel(platform, tmp_path):
    report = json.loads(output_of(need("packaging") / "bin/auditwheel", "show", "--json", wheel_of(platform)))
    assert int(re.fullmatch(r"manylinux_2_(\d+)_.*", report["overall_tag"])[1]) <= 28
    for binary in binaries_of(platform, tmp_path):
        for path in re.findall(r"PATH.*\[(.*)\]", output_of("readelf", "--dynamic", binary)):
            assert re.fullmatch(r"(:?\$ORIGIN[^:]*)+", path)


def test_the_wheel_for_this_machine_runs_the_readme(tmp_path):
    wheel, venv = wheel_of("linux-x86_64"), new_venv(tmp_path / "venv")
    output_of(venv / "bin/python", "-m", "pip", "install", wheel)
    check_the_readme(venv, tmp_path)


def test_the_wheel_for_arm_runs_the_readme(tmp_path):
    wheel, tag = wheel_of("linux-aarch64"), PLATFORMS["linux-aarch64"].wheel_tag
    install = ["install", "--no-compile", "--only-binary=:all:", f"--platform={tag}", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", *install, wheel], check=True)
    with emulator_for("linux-aarch64") as emulator:
        python, variables = need("python-linux-aarch64") / "bin/python3.12", {"PYTHONPATH": str(tmp_path)}
        assert emulator.run(python, "-c", README_EXAMPLE, cwd=ROOT, variables=variables) == "[7]\n"


def test_the_macos_binaries_need_only_the_systems_symbols_and_pythons(tmp_path):
    tools = need("clang-macos") / "bin"
    python_api = "".join(file.read_text() for file in need(f"python-{MACOS.name}").glob("include/python3.12/**/*.h"))
    for binary in binaries_of(MACOS.name, tmp_path):
        libraries = set(re.findall(r"^\t(\S+)", output_of(tools / "llvm-otool", "-L", binary), re.MULTILINE))
        own = {"@rpath/libpumice.dylib", f"@rpath/{binary.name}"}
        assert libraries - own <= {"/usr/lib/libSystem.B.dylib", "/usr/lib/libc++.1.dylib"}
        undefined = output_of(tools / "llvm-nm", "-m", "--undefined-only", binary)
        unbound = [line for line in undefined.splitlines() if "(from lib" not in line]
        for line in unbound:
            name = re.search(r"external _(\w+)", line)[1]
            assert binary.name == "_native.abi3.so" and re.match("_?Py", name) and name in python_api
        commands = output_of(tools / "llvm-otool", "-l", binary)
        assert "LC_CODE_SIGNATURE" in commands, "Apple silicon runs nothing that is not signed"
        assert all(path.startswith("@loader_path") for path in re.findall(r"^ +path (\S+)", commands, re.MULTILINE))


def test_the_windows_binaries_need_only_the_systems_dlls_and_pythons(tmp_path):
    for binary in binaries_of(WINDOWS.name, tmp_path):
        headers = output_of(need("mingw") / "bin/x86_64-w64-mingw32-objdump", "-p", binary)
        for name in re.findall(r"DLL Name: (\S+)", headers):
            assert re.fullmatch(r"(api-ms-win-crt-.*|advapi32|kernel32|ntdll|pumice|python3)\.dll", name.lower())


@pytest.mark.parametrize("platform", [*LINUX, WINDOWS.name])
def test_the_command_of_an_archive_runs_from_any_folder_and_makes_a_jar(platform, tmp_path):
    (tree,) = unpacked(built(f"pumice-{pumice.__version__}-{platform}.*"), tmp_path / "à moi").iterdir()
    assert (tree / "include/pumice/pumice.h").exists()
    (command,) = (file for file in tree.glob("bin/pumice*") if file.suffix in ("", ".exe") and file.stem == "pumice")
    with emulator_for(platform) as emulator:
        assert "[7]" in emulator.run(command, "run", DIGITS, "--input", SEVEN, "--device", "cpu")
        emulator.run(command, "compile", DIGITS, "--emit", "jar", "--output", "digits.jar", cwd=tmp_path)
    names = zipfile.ZipFile(tmp_path / "digits.jar").namelist()
    assert {"org/pumice/models/digits.pumice", "META-INF/licenses/sndfile/COPYING"} <= set(names)
    assert sum(name.startswith(f"org/pumice/native/{platform}/") for name in names) == 2


def test_a_model_in_a_jar_runs_with_the_packaged_libraries(tmp_path):
    wheel_of("linux-x86_64")
    runtime, jar = built(f"pumice-{pumice.__version__}.jar"), tmp_path / "digits.jar"
    subprocess.run(["pumice", "compile", DIGITS, "--emit", "jar", "--runtime", runtime, "--output", jar], check=True)
    assert "[7]" in output_of(need("java") / "lib/jvm/bin/java", "-jar", jar, "--input", SEVEN)


def test_the_sdist_has_the_sources_and_no_build():
    with tarfile.open(built(f"pumice-{pumice.__version__}.tar.gz")) as sdist:
        folders = {name.split("/")[1] for name in sdist.getnames()}
    assert {"cmake", "include", "python", "src", "tools"} <= folders
    assert not {".dev", "build", "dist"} & folders


def test_the_jar_has_the_libraries_of_each_platform():
    names = zipfile.ZipFile(built(f"pumice-{pumice.__version__}.jar")).namelist()
    for platform in PLATFORMS.values():
        count = sum(bool(re.fullmatch(f"org/pumice/native/{platform.name}/.+", name)) for name in names)
        assert count == 2 * any(DIST.glob(f"*{platform.wheel_tag}.whl"))


@pytest.fixture(scope="module")
def windows_python(tmp_path_factory):
    """Runs the Python of a virtual environment, into which its own pip has installed the wheel."""
    wheel, wheels = wheel_of(WINDOWS.name), PACKAGES / "windows-wheels"
    wanted = ["numpy", "colorama", "ml_dtypes", "onnx==1.24.*", "pytest", "pytest-xdist"]
    download = ["download", "--quiet", "--only-binary=:all:", "--platform=win_amd64", "--dest", wheels]
    subprocess.run([sys.executable, "-m", "pip", *download, *wanted], check=True)
    venv, home = tmp_path_factory.mktemp("Zoë's venv"), need(f"python-{WINDOWS.name}")
    with emulator_for(WINDOWS.name) as emulator:
        emulator.environment |= {"WINEPATH": emulator.path(home / "Library/bin"), "PYTHONPATH": "", "PYTHONUTF8": "1"}
        # Python comes with Microsoft's own C runtime. Wine's lacks the complex functions that NumPy calls.
        emulator.environment["WINEDLLOVERRIDES"] += ";ucrtbase=n,b"
        emulator.run(home / "python.exe", "-m", "venv", emulator.path(venv))

        def run(program, *words, **options):
            return emulator.run(venv / f"Scripts/{program}.exe", *words, **options)

        install = ["install", "--no-compile", "--no-index", "--find-links", emulator.path(wheels)]
        run("python", "-m", "pip", *install, emulator.path(wheel), *wanted)
        yield run


def test_the_windows_wheel_runs_the_readme(windows_python):
    assert windows_python("python", "-c", README_EXAMPLE, cwd=ROOT) == "[7]\n"
    words = ["run", DIGITS.relative_to(ROOT), "--input", SEVEN.relative_to(ROOT)]
    assert "digit: i64[1]\n  [7]\n" in windows_python("pumice", *words, cwd=ROOT)


def test_on_windows_ctrl_c_stops_a_call_from_python(windows_python, tmp_path):
    from test_c_api import MODELS

    (tmp_path / "endless.onnx").write_bytes(MODELS["endless"])
    script = """if True:
        import signal, threading, numpy, pumice
        model = pumice.load("endless.onnx", "cpu")
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            model.run(numpy.ones((1, 3), "f"))
        except KeyboardInterrupt:
            print("stopped")"""
    assert windows_python("python", "-c", script, cwd=tmp_path, timeout=60) == "stopped\n"


@pytest.mark.slow
def test_the_windows_wheel_passes_onnxs_node_tests(windows_python):
    options = ["--all", "--device=cpu", "--no-validation", "-q", "-p", "no:cacheprovider"]
    report = windows_python(
        "python", "-m", "pytest", "tests/python/test_onnx_suite.py", *options, cwd=ROOT, timeout=3000
    )
    print(report[-300:])
    assert int(re.search(r"(\d+) passed", report)[1]) > 1900
