"""Installs Mesa's Vulkan drivers with their `drm-shim` libraries, under which each opens a GPU that is not there.

Such a GPU reports its real limits, and its real compiler builds pipelines for it, but nothing is executed. The packages
are those of a newer Debian than the system need be, so they come with their own C library and dynamic linker.
"""

from __future__ import annotations

import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from tools.debian import Apt, UnavailableError, run, unpack

_RELEASE = "trixie"
_BACKPORTS = f"{_RELEASE}-backports"
_PACKAGES = ("mesa-vulkan-drivers", "mesa-drm-shim", "libvulkan1")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"

# Debian packages no shim for Intel's GPUs, so that one is compiled from these files in Mesa's `src`.
_SHIM_BUILD_PACKAGES = ("python3-mako", "python3-markupsafe", "libdrm-dev")
_SHIM_FOLDERS = ("include", "src/c11", "src/compiler", "src/drm-shim", "src/intel", "src/util")
_SHIM_GENERATORS = (
    ("intel_device_info_gen_h.py", "intel_device_info_gen.h"),
    ("gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"),
)
_SHIM_SOURCES = (
    *("intel/tools/intel_noop_drm_shim.c", "intel/dev/intel_device_info.c", "intel/dev/intel_wa.c"),
    *("intel/dev/i915/intel_device_info.c", "intel/dev/intel_debug.c", "c11/impl/threads_posix.c"),
    *("drm-shim/device.c", "drm-shim/drm_shim.c"),
    *(f"util/{name}.c" for name in ("anon_file", "futex", "hash_table", "log", "os_misc", "ralloc", "set")),
    *(f"util/{name}.c" for name in ("simple_mtx", "u_call_once", "u_debug", "u_process", "vma")),
)
_SHIM_DEFINITIONS = (
    *("_GNU_SOURCE", "NDEBUG", "HAVE_PTHREAD", "HAVE_STRUCT_TIMESPEC", "HAVE_ENDIAN_H", "HAVE_LINUX_FUTEX_H"),
    *("HAVE_MEMFD_CREATE", "HAVE_SECURE_GETENV", "HAVE_PROGRAM_INVOCATION_NAME", "HAVE_FUNC_ATTRIBUTE_VISIBILITY"),
    *("HAVE_FUNC_ATTRIBUTE_PACKED", "HAVE_SYSCONF", "MESA_DEBUG=0"),
)


def _build_intel_shim(apt: Apt, folder: Path, shim: Path) -> None:
    apt.get("download", *_SHIM_BUILD_PACKAGES)
    apt.get("source", "--download-only", f"mesa/{_BACKPORTS}")
    unpack(folder, folder)
    wanted = ["--wildcards", "--no-wildcards-match-slash", *(f"*/{name}" for name in _SHIM_FOLDERS)]
    run("tar", "-xf", next(folder.glob("mesa_*.orig.tar.?z")), "--strip-components=1", *wanted, folder=folder)
    python = ("env", f"PYTHONPATH={folder}/usr/lib/python3/dist-packages", sys.executable)
    for generator in _SHIM_GENERATORS:
        run(*python, *generator, folder=folder / "src/intel/dev")
    includes = (".", "intel", "../include", "../usr/include", "../usr/include/libdrm")
    options = [*(f"-I{name}" for name in includes), *(f"-D{name}" for name in _SHIM_DEFINITIONS)]
    # The linker drops the code for real devices, which would need much more of Mesa.
    options += ["-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-Wl,--gc-sections,-z,lazy", "-w"]
    run(os.environ.get("CC", "cc"), *options, *_SHIM_SOURCES, "-o", shim, folder=folder / "src")


def install(root: Path) -> None:
    """Makes the folder `root`, whole or not at all."""
    if platform.machine() != "x86_64":
        raise UnavailableError("Mesa's shims are set up for x86-64 only")
    print(f"Installing Mesa's drivers into {root}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        folder = Path(name)
        apt = Apt.of_debian(folder, [("deb", _RELEASE), ("deb", _BACKPORTS), ("deb-src", _BACKPORTS)])
        apt.get("install", "--download-only", "--yes", "--no-install-recommends", "-t", _BACKPORTS, *_PACKAGES)
        unpack(folder / "archives", folder / "root")
        _build_intel_shim(apt, folder, folder / "root" / _LIBRARIES / "libintel_noop_drm_shim.so")
        shutil.move(folder / "root", root)


def launcher(root: Path, driver: str, shim: str) -> list[str]:
    """The start of a command that runs a program, given by its path, with one driver and no other."""
    libraries = root / _LIBRARIES
    return [
        *("env", "-u", "VK_ADD_DRIVER_FILES", f"VK_DRIVER_FILES={root}/usr/share/vulkan/icd.d/{driver}_icd.json"),
        *("VK_LOADER_LAYERS_DISABLE=~all~", "MESA_SHADER_CACHE_DISABLE=1"),
        f"PUMICE_VULKAN_LOADER={libraries}/libvulkan.so.1",
        *(f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries)),
        # Intel's shim calls libdrm, but is not linked to it.
        *("--preload", f"{libraries}/lib{shim}_noop_drm_shim.so {libraries}/libdrm.so.2"),
    ]
