"""Installs the project's package sets from conda-forge, each into a folder of its own.

`./dev` runs this file for whichever set a command needs, and CMake runs it for the C++ libraries when they are
not installed. Installing needs py-rattler; everything else here needs only the standard library.
"""

from __future__ import annotations

import asyncio
import os
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PackageSet:
    packages: tuple[str, ...]
    # Wanted only for the files inside them, so their dependencies are left out.
    files_only: tuple[str, ...] = ()
    from_pypi: tuple[str, ...] = ()
    # conda's name for the system that they are for, if that is not this one.
    platform: str | None = None


_PYTHON = ("python 3.12.*", "numpy 2.*")
_TESTING = (
    *_PYTHON,
    "pytest",
    "pytest-xdist",
    "ml_dtypes",
    "onnxruntime 1.24.* *cpu*",
    "huggingface_hub",
    "tokenizers >=0.23.1,<1",
    "pillow",
    *("fastapi-core", "uvicorn", "jinja2", "openai", "safetensors", "pyyaml"),
)
_TORCH = ("pytorch 2.10.* cpu*", "torchvision 0.25.* cpu*", "transformers 5.*", "scikit-learn")
_ONNX = ("onnx==1.24.*",)  # conda-forge's is older, and its tests hold answers that ONNX has since corrected
_FOR_TESTING = (*_ONNX, "gguf")
# PyTorch's exporter and operator database, the libraries that train on the device, and an example import these.
_FOR_TORCH_TESTS = (*_FOR_TESTING, "onnxscript", "expecttest", "accelerate", "diffusers", "peft", "lightning")
_XLA = ("tensorflow 2.19.* cpu*", "jax 0.10.*", "jaxlib 0.10.* cpu*")
# Libraries that run on JAX's devices. Keras is among them, and here has no TensorFlow to fall back on.
_JAX_USERS = ("--no-compile", "diffrax", "equinox", "flax", "keras", "numpyro", "optax", "pytest", "pytest-xdist")
# Libraries that are written for ONNX Runtime, which must not come with them. So pip installs no dependencies, and the
# ones that have dependencies of their own come from conda-forge.
_ORT_USERS = (
    *("faster-whisper==1.2.*", "fastembed==0.10.*", "kokoro-onnx==0.6.*", "magika==1.0.*", "nudenet==3.4.*"),
    *("optimum==2.1.*", "optimum-onnx==0.1.*", "piper-tts==1.8.*", "rapidocr==3.10.*", "rembg==2.0.*"),
    "rapidocr-onnxruntime==1.4.*",
)
_FOR_ORT_USERS = (
    *("pytorch 2.10.* cpu*", "attrs", "click", "huggingface_hub 0.*", "joblib", "jsonschema", "ml_dtypes", "numba"),
    *("omegaconf", "pillow", "pooch", "protobuf", "regex", "safetensors", "scipy"),
)
_FOR_ORT_USERS_FROM_PYPI = (
    *(*_ONNX, "av", "colorlog", "ctranslate2", "dlinfo", "espeakng-loader", "imageio", "lazy-loader", "loguru", "mmh3"),
    *("opencv-python-headless", "pathvalidate", "phonemizer", "py-rust-stemmers", "pyclipper", "pymatting"),
    *("scikit-image", "shapely", "six", "tifffile", "tokenizers==0.22.*", "transformers==4.57.*"),
)

# What the packages for other systems may ask of them.
_OLDEST_SYSTEMS = {"__glibc": "2.28", "__linux": "4.18", "__osx": "14", "__unix": "0", "__win": "10"}

SETS = {
    "libraries": PackageSet(
        (
            "libvulkan-headers 1.4.341.*",
            "spirv-headers 1.4.341.*",
            "vulkan-memory-allocator 3.3.*",
            "opencl-headers 2025.*",
            "libhwy 1.3.*",
            "libprotobuf-static 6.33.*",
            "fmt 12.*",
            "cli11 2.6.*",
            "nlohmann_json 3.12.*",
            "xxhash 0.8.*",
            "unordered_dense 4.8.*",
            "fast_float 8.*",
            "miniz 3.1.*",
            "libjpeg-turbo 3.*",
            "libpng 1.6.*",
            "zlib 1.*",
            "libsndfile 1.2.*",
        ),
        files_only=("onnx 1.21.*",),
    ),
    "tools": PackageSet(("cmake >=3.25", "ninja")),
    "bindings": PackageSet(("python 3.12.*", "nanobind 2.12.*", "gtest 1.17.*")),
    "drivers": PackageSet(
        ("mesa-lavapipe 26.2.*", "libvulkan-loader 1.4.*", "vulkan-validation-layers 1.4.341.*", "spirv-tools")
    ),
    # Apart from the other drivers: beside lavapipe's LLVM, the solver falls back to a PoCL that is years old.
    "opencl": PackageSet(("pocl-cpu 7.*", "ocl-icd 2.*")),
    "mingw": PackageSet(("gxx_impl_win-64 14.*",)),
    "gcc-x86_64": PackageSet(("gxx_impl_linux-64 14.*", "sysroot_linux-64 2.28.*")),
    "gcc-aarch64": PackageSet(("gxx_impl_linux-aarch64 14.*", "sysroot_linux-aarch64 2.28.*")),
    # Zig is wanted for the C headers of macOS, and the list of its system library's symbols.
    "clang-macos": PackageSet(
        ("clang-22", "lld 22.*", "llvm-tools 22.*", "libcxx-headers 22.*", "python 3.12.*"),
        from_pypi=("--no-compile", "ziglang==0.15.2"),
    ),
    # The oldest C++ runtime that manylinux_2_28 allows, for the packages to be run with.
    "oldest-runtime": PackageSet(("libstdcxx-ng 8.*", "libgcc-ng 8.*")),
    "qemu": PackageSet(("qemu-execve-aarch64",)),
    "python-linux-aarch64": PackageSet(("python 3.12.*",), platform="linux-aarch64"),
    "python-macos-arm64": PackageSet(("python 3.12.*", "libcxx 22.*"), platform="osx-arm64"),
    "python-windows-x86_64": PackageSet(("python 3.12.*",), platform="win-64"),
    "packaging": PackageSet(
        ("python 3.12.*",),
        from_pypi=("abi3audit", "auditwheel>=6.4", "build", "nanobind==2.12.*", "scikit-build-core", "wheel"),
    ),
    "testing": PackageSet(_TESTING, from_pypi=_FOR_TESTING),
    "frameworks": PackageSet((*_TESTING, *_TORCH), from_pypi=_FOR_TORCH_TESTS),
    # The tests keep these apart from PyTorch, so that neither has to be imported beside the other.
    "xla": PackageSet((*_TESTING, *_XLA), from_pypi=_FOR_TESTING),
    "everything": PackageSet((*_TESTING, *_TORCH, *_XLA), from_pypi=_FOR_TORCH_TESTS),
    "jax-0.10": PackageSet(("python 3.12.*",), from_pypi=(*_JAX_USERS, *_ONNX, "jax==0.10.*", "jaxlib==0.10.*")),
    "jax-0.11": PackageSet(("python 3.12.*",), from_pypi=(*_JAX_USERS, *_ONNX, "jax==0.11.*", "jaxlib==0.11.*")),
    "ort-users": PackageSet(
        (*_PYTHON, *_FOR_ORT_USERS), from_pypi=("--no-deps", "--no-compile", *_ORT_USERS, *_FOR_ORT_USERS_FROM_PYPI)
    ),
    # The converters are plain Python, and conda-forge's would bring its own ONNX.
    "classical": PackageSet(
        (*_TESTING, "scikit-learn", "py-xgboost * cpu*", "lightgbm * cpu*", "protobuf"),
        from_pypi=("--no-compile", *_ONNX, "skl2onnx==1.20.*", "onnxmltools==1.16.*"),
    ),
    "java": PackageSet(("openjdk 17.*", "maven 3.9.*")),
    "java-linters": PackageSet(("checkstyle 13.*", "google-java-format 1.35.*")),  # which need a newer Java
    "fuzzing": PackageSet(("clangxx 22.*", "compiler-rt 22.*")),
    # clang-22 has the built-in headers that clang-tidy needs. From 22 on, that skips system headers, and is far faster.
    "linters": PackageSet(
        (*_PYTHON, "clang-format 22.*", "clang-tools 22.*", "clang-22", "ruff", "mypy", "actionlint")
    ),
}


def is_current(name: str, prefix: Path) -> bool:
    stamp = prefix / ".installed"
    return stamp.exists() and stamp.read_text() == repr(SETS[name])


def _isolate(library: Path) -> None:
    """Makes a 64-bit ELF library use its own symbols, and share none by force.

    Otherwise lavapipe's LLVM and PoCL's, which is older, call into each other and crash. The dynamic linker shares the
    inline statics that GCC marks unique whatever their versions, and PoCL makes its own symbols global.
    """
    dynamic_section, symbol_section = 6, 11
    bind_now, symbolic = 24, 16  # the first repeats a flag, so its entry is free
    unique, weak = 10, 2
    data = bytearray(library.read_bytes())
    table, entry_bytes, sections = struct.unpack_from("<40xQ10xHH", data)
    for section in range(sections):
        kind, start, size, step = struct.unpack_from("<4xI16xQQ16xQ", data, table + section * entry_bytes)
        for entry in range(start, start + size, step) if kind in (dynamic_section, symbol_section) else ():
            if kind == dynamic_section and struct.unpack_from("<q", data, entry) == (bind_now,):
                data[entry] = symbolic
            elif kind == symbol_section and data[entry + 4] >> 4 == unique:
                data[entry + 4] = weak << 4 | data[entry + 4] & 15
    edited = library.with_name(f"new-{library.name}")  # the installed file is a hard link into the cache
    edited.write_bytes(data)
    edited.replace(library)


def _has_avx2() -> bool:
    return "avx2" in Path("/proc/cpuinfo").read_text().split()


async def install(name: str, prefix: Path) -> None:
    import rattler
    from rattler.package_streaming import download_and_extract

    wanted = SETS[name]
    cache = prefix.parent / "cache"
    gateway = rattler.Gateway(cache_dir=cache / "index")
    has_xla = set(_XLA) <= set(wanted.packages)
    # TensorFlow needs x86-64's third level, and the channel does not list every processor that has it by name.
    generic = rattler.VirtualPackageOverrides(archspec=rattler.Override.string("x86_64_v3"))
    machine = rattler.VirtualPackage.detect(generic if has_xla and _has_avx2() else None)
    packages = (*wanted.packages, "pip") if wanted.from_pypi else wanted.packages
    platform = rattler.Subdir(wanted.platform) if wanted.platform else rattler.Subdir.current()
    if wanted.platform:
        machine = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(feature), rattler.Version(version), rattler.BuildString("0")
            )
            for feature, version in _OLDEST_SYSTEMS.items()
        ]
    records = await rattler.solve(
        ["conda-forge"], packages, platforms=[platform, "noarch"], gateway=gateway, virtual_packages=machine
    )
    for spec in wanted.files_only:
        solved = await rattler.solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=machine)
        records += [record for record in solved if record.name.normalized == spec.split()[0]]
    if wanted.platform:  # only unpacked, since to fit them to their folder would take that system's own tools
        for record in records:
            await download_and_extract(rattler.Client(), record.url, prefix, record.sha256)
    else:
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)
    if wanted.from_pypi:
        pip = ["-I", "-m", "pip", "install", "--quiet", "--no-user", "--root-user-action=ignore"]
        subprocess.run([prefix / "bin/python", *pip, *wanted.from_pypi], check=True)
    if name == "drivers":
        for library in prefix.glob("lib/libLLVM.so.*"):
            _isolate(library)
    (prefix / ".installed").write_text(repr(wanted))


def main(name: str, folder: str) -> None:
    prefix = Path(folder).resolve()
    if not is_current(name, prefix):
        print(f"Installing the {name} packages into {prefix}", file=sys.stderr)
        asyncio.run(install(name, prefix))
        os._exit(0)  # rattler's threads now and then crash an interpreter that is shutting down


if __name__ == "__main__":
    main(*sys.argv[1:])
