"""The checkout's own tools and build folder, each set up when it is first needed."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tools import environments, swiftshader
from tools.debian import UnavailableError

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ROOT / ".dev"
BUILD = ROOT / "build"
CORES = len(os.sched_getaffinity(0))


def call(*command: str | Path, environment: dict[str, str] | None = None) -> None:
    """Runs a step of the set-up, and ends the program if it fails. Standard output is left to the user's command."""
    if status := subprocess.call([str(word) for word in command], env=environment, stdout=sys.stderr):
        sys.exit(status)


@contextlib.contextmanager
def turn_at(folder: Path) -> Iterator[None]:
    """Makes commands that run at once take turns at changing `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _installer() -> Path:
    folder = PACKAGES / "installer"
    if not (folder / "rattler").exists():
        python: str | Path = sys.executable
        if importlib.util.find_spec("pip") is None:
            call(python, "-m", "venv", PACKAGES / "pip")
            python = PACKAGES / "pip/bin/python"
        quiet = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}
        call(python, "-m", "pip", "install", "--quiet", "--target", folder, "py-rattler==0.30.*", environment=quiet)
    return folder


def need(name: str) -> Path:
    """The folder of a package set, installed first if it has to be."""
    prefix = PACKAGES / name
    if not environments.is_current(name, prefix):
        with turn_at(PACKAGES):
            environment = {**os.environ, "PYTHONPATH": str(_installer())}
            call(sys.executable, environments.__file__, name, prefix, environment=environment)
    return prefix


def _swiftshader() -> list[Path]:
    """SwiftShader's manifest, if it can be had. Without one its tests are skipped, and under CI they fail."""
    if own := os.environ.get("PUMICE_SWIFTSHADER"):
        return [Path(own).resolve()]
    manifest = PACKAGES / "swiftshader/vk_swiftshader_icd.json"
    try:
        if not manifest.exists():
            with turn_at(PACKAGES):
                swiftshader.install(manifest)
    except UnavailableError as error:
        advice = "To test on it, set PUMICE_SWIFTSHADER to a vk_swiftshader_icd.json, such as Chrome's."
        print(f"dev: SwiftShader is not installed: {error}\n{advice}", file=sys.stderr)
        return []
    return [manifest]


def installed(name: str, install: Callable[[Path], None]) -> Path:
    """A folder beside the package sets, which `install` first makes if it has to, whole or not at all."""
    folder = PACKAGES / name
    try:
        with turn_at(PACKAGES / f"turn-at-{name}"):
            if not folder.exists():
                install(folder)
    except UnavailableError as error:
        sys.exit(f"dev: cannot install {name}: {error}")
    return folder


def _configure(*, command_only: bool) -> None:
    tools = need("tools") / "bin"
    options = [f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", "-DPUMICE_QUICK_BUILD=ON"]
    # The command alone needs no Python packages. Once they are there, one configuration serves every command.
    if command_only and not (PACKAGES / "bindings").exists():
        options += [f"-DCMAKE_PREFIX_PATH={need('libraries')}", "-DPUMICE_BUILD_PYTHON=OFF", "-DPUMICE_BUILD_TESTS=OFF"]
    else:
        bindings = need("bindings")
        options += [f"-DCMAKE_PREFIX_PATH={need('libraries')};{bindings}", f"-DPython_EXECUTABLE={bindings}/bin/python"]
        options += ["-DPUMICE_BUILD_PYTHON=ON", "-DPUMICE_BUILD_TESTS=ON"]
    stamp = BUILD / ".configured"
    if not stamp.exists() or stamp.read_text() != repr(options):
        call(tools / "cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", "--log-level=WARNING", *options)
        stamp.write_text(repr(options))


def build(*targets: str, quiet: bool = False) -> None:
    """Builds `targets`, or everything. With `quiet`, a terminal shows progress and anything else only faults."""
    with turn_at(BUILD):
        _configure(command_only=targets == ("pumice_cli",))
        ninja = [str(need("tools") / "bin/ninja"), "-C", str(BUILD), f"-j{CORES}", *targets]
        if not quiet or (sys.stderr.isatty() and not (BUILD / "bin/pumice").exists()):
            call(*ninja)
            return
        result = subprocess.run([*ninja, "--quiet"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if result.returncode != 0:
            sys.exit(result.stdout.decode(errors="replace"))


def sources_in(unit: Path) -> list[Path]:
    """The source files that one compile command covers: its own, or those that its unity file includes."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'^#include "(.+)"', unit.read_text(), re.MULTILINE)]


def build_variant(name: str, options: list[str], targets: list[str]) -> Path:
    """Builds C++ tests in a folder of their own, with CMake options such as a sanitizer's, and gives that folder."""
    folder, tools = BUILD / name, need("tools") / "bin"
    prefixes = f"-DCMAKE_PREFIX_PATH={need('libraries')};{need('bindings')}"
    options = [f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", prefixes, "-DPUMICE_BUILD_TESTS=ON", *options]
    with turn_at(folder):
        call(tools / "cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *options)
        call(tools / "ninja", "-C", folder, f"-j{CORES}", *targets)
    return folder


def _links(name: str, files: Iterable[Path]) -> Path:
    """A folder that puts only `files` in reach, and not their neighbours."""
    folder = PACKAGES / name
    folder.mkdir(exist_ok=True)
    for file in files:
        with contextlib.suppress(FileExistsError):
            (folder / file.name).symlink_to(os.path.relpath(file.parent.resolve() / file.name, folder.resolve()))
    return folder


def environment_with(python_set: str) -> dict[str, str]:
    """The environment in which the built package, a set of Python packages and the software drivers are in reach."""
    drivers, opencl = need("drivers"), need("opencl")
    # lavapipe needs a newer C++ runtime than the system may have.
    libraries = ("libvulkan.so.1", "libstdc++.so.6", "libgcc_s.so.1", "libVkLayer_khronos_validation.so")
    links = _links("driver-links", [*(drivers / "lib" / name for name in libraries), opencl / "lib/libOpenCL.so.1"])
    environment = dict(os.environ)
    for variable, folders in {
        "PATH": (BUILD / "bin", need(python_set) / "bin", drivers / "bin"),
        "PYTHONPATH": (BUILD / "python", ROOT),
        "LD_LIBRARY_PATH": (links,),
        "VK_ADD_DRIVER_FILES": (drivers / "share/vulkan/icd.d", *_swiftshader()),
        "VK_ADD_LAYER_PATH": (drivers / "share/vulkan/explicit_layer.d",),
    }.items():
        environment[variable] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(variable)]))
    environment.setdefault("VK_LOADER_DEVICE_SELECT", "0x10005:0x0")  # lavapipe, to be listed before SwiftShader
    # The OpenCL loader reads a single folder, so that must list the machine's own drivers too.
    vendors = [file for root in (opencl, Path("/")) for file in root.glob("etc/OpenCL/vendors/*.icd")]
    environment.setdefault("OCL_ICD_VENDORS", str(_links("opencl-vendors", vendors)))
    environment.setdefault("POCL_CACHE_DIR", str(PACKAGES / "pocl-cache"))
    # conda-forge's TensorFlow 2.19 aborts when it takes the fingerprint of a model that it saves.
    environment.setdefault("TF_FLAG_SAVED_MODEL_FINGERPRINTING", "0")
    environment["PYTHONNOUSERSITE"] = "1"
    environment.setdefault("HF_HOME", str(PACKAGES / "huggingface"))
    return environment
