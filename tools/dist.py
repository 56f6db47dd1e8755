"""`./dev dist`: builds every package on this machine, into `dist/`, and then checks them."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

from tools import java
from tools.platforms import LINUX_X86_64, PLATFORMS, WINDOWS, Platform
from tools.programs import conclude, failure_of
from tools.workspace import BUILD, CORES, ROOT, build, call, environment_with, need

DIST = ROOT / "dist"
_WORK = BUILD / "dist"


def _python(*arguments: str | Path) -> None:
    path = os.pathsep.join([str(need("tools") / "bin"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES)}
    call(need("packaging") / "bin/python", "-m", *arguments, environment=environment)


def _python_options(platform: Platform) -> list[str]:
    """Points CMake at the headers of the platform's own Python, though it runs this machine's."""
    if platform is LINUX_X86_64:
        return []
    python = need(f"python-{platform.name}")
    if platform is not WINDOWS:
        return [f"-DPython_INCLUDE_DIR={python}/include/python3.12"]
    libraries = {"LIBRARY": "python312.lib", "SABI_LIBRARY": "python3.lib"}
    return [
        f"-DPython_INCLUDE_DIR={python}/include",
        *(f"-DPython_{n}={python}/libs/{f}" for n, f in libraries.items()),
    ]


def _wheel(platform: Platform) -> None:
    # -O2 is the level at which the CPU kernels are tuned and timed.
    options = [*platform.options(), *_python_options(platform), *java.cmake_options()]
    options += ["-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG", f"-DPUMICE_LICENSES={platform.libraries()}/licenses"]
    settings = [f"-Ccmake.define.{option.removeprefix('-D')}" for option in options]
    settings += [f"-Cbuild-dir={_WORK / platform.name}", f"-Cwheel.tags=cp312-abi3-{platform.wheel_tag}"]
    _python("build", "--wheel", "--no-isolation", "--skip-dependency-check", "--outdir", DIST, *settings, ROOT)


def _archive(platform: Platform, version: str) -> Path:
    """Packs the command, the library and the headers of the wheel's build. Gives the folder of its libraries."""
    tree = _WORK / "trees" / f"pumice-{version}-{platform.name}"
    shutil.rmtree(tree, ignore_errors=True)
    parts = ("--component", "Unspecified", "--strip")
    call(need("tools") / "bin/cmake", "--install", _WORK / platform.name, "--prefix", tree, *parts)
    shutil.make_archive(str(DIST / tree.name), "zip" if platform is WINDOWS else "gztar", tree.parent, tree.name)
    return tree / ("bin" if platform is WINDOWS else "lib")


def _version() -> str:
    return (ROOT / "CMakeLists.txt").read_text().split("project(Pumice VERSION ")[1].split()[0]


def make(*arguments: str) -> None:
    parser = argparse.ArgumentParser("./dev dist", description="The jar gets the libraries of the platforms built.")
    parser.add_argument(
        "--platforms", nargs="+", choices=PLATFORMS, default=list(PLATFORMS), metavar="|".join(PLATFORMS)
    )
    parser.add_argument("--all", action="store_true", help="also run ONNX's node tests on the wheel, under Wine")
    options = parser.parse_args(arguments)
    platforms = [PLATFORMS[name] for name in options.platforms]

    shutil.rmtree(DIST, ignore_errors=True)
    _python("build", "--sdist", "--no-isolation", "--skip-dependency-check", "--outdir", DIST, ROOT)
    natives = {}
    for platform in platforms:
        _wheel(platform)
        natives[platform.name] = _archive(platform, _version())
    java.build_jar(natives, DIST, platforms[0].libraries() / "licenses")

    build("pumice_cli", "pumice_python", quiet=True)
    pytest = ["pytest", "tests/platforms/test_dist.py", *(["--all"] if options.all else [])]
    conclude([failure_of(pytest, environment_with("testing"))])
