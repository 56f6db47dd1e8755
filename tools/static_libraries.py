"""Builds the compiled libraries that Pumice uses from their sources, as static libraries for any platform.

Packages are linked with these, so that they bring no other shared library along. As a program, this builds them for the
system that it runs on: `python -m tools.static_libraries SOURCES PREFIX [CMAKE OPTIONS]`.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.debian import Apt, run

_RECIPES = Path(__file__).resolve().parent.parent / "cmake/libraries"

# For each library, Debian's source package and release, and its folder there. Debian's patches mend known security
# faults. It has no package of miniz, but that of libchdr holds miniz's release as it is.
_FROM_DEBIAN = {
    "googletest": ("googletest", "bookworm", "."),
    "jpeg": ("libjpeg-turbo", "bookworm", "."),
    "miniz": ("libchdr", "forky", "deps/miniz-*"),
    "png": ("libpng1.6", "bookworm", "."),
    "sndfile": ("libsndfile", "bookworm", "."),
    "zlib": ("zlib", "bookworm", "."),
}

# The libraries that have a build of their own, and the parts of them to leave out.
_LEFT_OUT = {
    "jpeg": ("ENABLE_SHARED", "WITH_SIMD", "WITH_TURBOJPEG"),
    "sndfile": ("BUILD_EXAMPLES", "BUILD_PROGRAMS", "BUILD_TESTING", "ENABLE_EXTERNAL_LIBS", "ENABLE_MPEG"),
}


def _gather_licenses(sources: Path, others: Mapping[str, Path]) -> None:
    for library in [folder for folder in sources.iterdir() if folder.name != "googletest"]:
        (notices := sources / "licenses" / library.name).mkdir(parents=True)
        for pattern in ("COPYING", "LICENSE*", "README.ijg"):
            for file in library.glob(pattern):
                shutil.copy(file, notices)
    for name, texts in others.items():
        shutil.copytree(texts, sources / "licenses" / name, dirs_exist_ok=True)


def fetch(folder: Path, python: Path, protobuf_version: str, other_licenses: Mapping[str, Path]) -> None:
    """Makes `folder`, whole or not at all, with a folder of sources for each library, and one of all licences."""
    print(f"Fetching the sources of libraries into {folder}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        sources = scratch / "sources"
        sources.mkdir()
        apt = Apt.of_debian(scratch, sorted({("deb-src", release) for _, release, _ in _FROM_DEBIAN.values()}))
        for library, (package, release, inside) in _FROM_DEBIAN.items():
            apt.get("source", f"{package}/{release}")
            next(scratch.glob(f"{package}-*/{inside}".removesuffix("/."))).rename(sources / library)
        run(python, "-m", "pip", "download", "--no-deps", "--no-binary=protobuf", protobuf_version, folder=scratch)
        with tarfile.open(next(scratch.glob("protobuf-*.tar.gz"))) as archive:
            archive.extractall(scratch / "protobuf", filter="data")
        next(scratch.glob("protobuf/*")).rename(sources / "protobuf")
        _gather_licenses(sources, other_licenses)
        sources.rename(folder)


def build(sources: Path, prefix: Path, options: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Installs them into `prefix`, whose last file is the one that `is_built` looks for."""
    print(f"Building static libraries into {prefix}", file=sys.stderr)
    options = [
        *("-GNinja", "--no-warn-unused-cli", "--log-level=ERROR", "-DCMAKE_POLICY_VERSION_MINIMUM=3.5"),
        *("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_C_FLAGS_RELEASE=-O1 -DNDEBUG -ffunction-sections -fdata-sections -w"),
        *(
            "-DCMAKE_POSITION_INDEPENDENT_CODE=ON",
            "-DCMAKE_C_VISIBILITY_PRESET=hidden",
            "-DCMAKE_INSTALL_LIBDIR:PATH=lib",
        ),
        *(f"-DCMAKE_INSTALL_PREFIX={prefix}", *options),
    ]
    projects = {sources / name: [f"-D{part}=OFF" for part in parts] for name, parts in _LEFT_OUT.items()}
    for project, own_options in {**projects, _RECIPES: [f"-DSOURCES={sources.as_posix()}"]}.items():
        with tempfile.TemporaryDirectory() as folder:
            for step in (["-S", project, "-B", folder, *options, *own_options], ["--build", folder, "-t", "install"]):
                result = subprocess.run(["cmake", *map(str, step)], env=environment, capture_output=True, text=True)
                if result.returncode != 0:
                    sys.exit(result.stdout + result.stderr)
    shutil.copytree(sources / "licenses", prefix / "licenses", dirs_exist_ok=True)
    (prefix / ".built").touch()


def is_built(prefix: Path) -> bool:
    return (prefix / ".built").exists()


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
