"""The systems that Pumice is packaged for, and how a Linux machine builds for each."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tools import manylinux, static_libraries
from tools.workspace import PACKAGES, build_variant, call, installed, need, turn_at

MACOS_VERSION = "14.0"

# The conda packages whose code becomes part of Pumice's, and whose licences therefore go with it.
_ALSO_INSIDE = (
    *("cli11", "fast_float", "fmt", "libhwy", "libvulkan-headers", "miniz", "nanobind", "nlohmann_json", "onnx"),
    *("opencl-headers", "spirv-headers", "unordered_dense", "vulkan-memory-allocator", "xxhash"),
    *("mingw-w64-ucrt-x86_64-crt-git", "mingw-w64-ucrt-x86_64-winpthreads-git"),
)


@dataclass(frozen=True)
class Platform:
    name: str
    wheel_tag: str
    system: str
    processor: str
    # CMake's variables for the compilers. Asking for them installs what they name.
    compilers: Callable[[], Mapping[str, str | Path]]

    def toolchain(self) -> list[str]:
        variables = {"SYSTEM_NAME": self.system, "SYSTEM_PROCESSOR": self.processor, **self.compilers()}
        return [f"-DCMAKE_{name}={value}" for name, value in variables.items()]

    def libraries(self) -> Path:
        """The folder of its static libraries, built first if they have to be."""
        prefix, options = PACKAGES / "static" / self.name, self.toolchain()
        if not static_libraries.is_built(prefix):
            sources, path = library_sources(), f"{need('tools')}/bin{os.pathsep}{os.environ['PATH']}"
            with turn_at(prefix):
                static_libraries.build(sources, prefix, options, {**os.environ, "PATH": path})
        return prefix

    def options(self) -> list[str]:
        """CMake's options for building Pumice. The libraries that are only headers are the same for every system."""
        return [*self.toolchain(), f"-DCMAKE_PREFIX_PATH={self.libraries()};{need('libraries')}"]

    def build_tests(self, targets: list[str]) -> Path:
        """Only the CPU kernels are optimised, which is the quickest to build."""
        return build_variant(
            self.name, [*self.options(), "-DPUMICE_QUICK_BUILD=ON", "-DCMAKE_BUILD_TYPE=None"], targets
        )


def _fetch_sources(folder: Path) -> None:
    files = [file for name in ("libraries", "bindings", "mingw") for file in need(name).glob("conda-meta/*.json")]
    records = {record["name"]: record for file in files if (record := json.loads(file.read_text()))}
    licenses = {name: Path(records[name]["extracted_package_dir"], "info/licenses") for name in _ALSO_INSIDE}
    # Generated code and the decoder must be of one release, which Python's package holds too.
    protobuf = f"protobuf=={records['libprotobuf']['version']}"
    static_libraries.fetch(folder, need("testing") / "bin/python", protobuf, licenses)


def library_sources() -> Path:
    return installed("sources", _fetch_sources)


def _gcc(tools: str) -> dict[str, str | Path]:
    return {"C_COMPILER": f"{tools}gcc", "CXX_COMPILER": f"{tools}g++", "STRIP": f"{tools}strip"}


def _manylinux(processor: str) -> dict[str, str | Path]:
    tools = f"{need(f'gcc-{processor}')}/bin/{processor}-conda-linux-gnu-"
    linking = manylinux.link_options(tools, PACKAGES / "old-runtime" / processor)
    return _gcc(tools) | {f"{kind}_LINKER_FLAGS": linking for kind in ("EXE", "MODULE", "SHARED")}


def _mingw() -> dict[str, str | Path]:
    tools = f"{need('mingw')}/bin/x86_64-w64-mingw32-"
    return _gcc(tools) | {"RC_COMPILER": f"{tools}windres"}


def _assemble_macos_sdk(sdk: Path) -> None:
    """Apple's own may be used only on a Mac, so this one is made of the open parts that Pumice needs."""
    tools = need("clang-macos")
    zig = next(tools.glob("lib/python3.12/site-packages/ziglang/lib/libc"))
    partial = sdk.with_name(f"partial-{sdk.name}")
    shutil.copytree(zig / "include/any-macos-any", partial / "usr/include", dirs_exist_ok=True)
    libraries = partial / "usr/lib"
    libraries.mkdir(exist_ok=True)
    for name in ("System", "dl", "m", "pthread"):
        shutil.copy(zig / "darwin/libSystem.tbd", libraries / f"lib{name}.tbd")
    # The headers mark what each release of macOS has, so this stands for the system's C++ library.
    shutil.copy(need("python-macos-arm64") / "lib/libc++.1.dylib", libraries / "libc++.dylib")
    call(tools / "bin/llvm-install-name-tool", "-id", "/usr/lib/libc++.1.dylib", libraries / "libc++.dylib")
    partial.rename(sdk)


def _clang_for_macos() -> dict[str, str | Path]:
    tools = need("clang-macos") / "bin"
    linking = f"-fuse-ld=lld --ld-path={tools}/ld64.lld"
    return {
        "C_COMPILER": tools / "clang-22",
        "CXX_COMPILER": tools / "clang++-22",
        **{f"{language}_COMPILER_TARGET": "arm64-apple-macos" for language in ("C", "CXX")},
        "OSX_SYSROOT": installed("macos-sdk", _assemble_macos_sdk),
        "OSX_DEPLOYMENT_TARGET": MACOS_VERSION,
        **{name.upper(): tools / f"llvm-{name}" for name in ("ar", "ranlib", "strip")},
        "INSTALL_NAME_TOOL": tools / "llvm-install-name-tool",
        **{f"{kind}_LINKER_FLAGS": linking for kind in ("EXE", "MODULE", "SHARED")},
    }


LINUX_X86_64 = Platform("linux-x86_64", "manylinux_2_28_x86_64", "Linux", "x86_64", lambda: _manylinux("x86_64"))
LINUX_AARCH64 = Platform("linux-aarch64", "manylinux_2_28_aarch64", "Linux", "aarch64", lambda: _manylinux("aarch64"))
WINDOWS = Platform("windows-x86_64", "win_amd64", "Windows", "AMD64", _mingw)
MACOS = Platform("macos-arm64", f"macosx_{MACOS_VERSION.replace('.', '_')}_arm64", "Darwin", "arm64", _clang_for_macos)
PLATFORMS = {platform.name: platform for platform in (LINUX_X86_64, LINUX_AARCH64, WINDOWS, MACOS)}
