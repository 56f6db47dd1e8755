"""The CPU kernels' tests, cross-compiled for 64-bit Arm and run under QEMU."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from tools.programs import conclude, failure_of
from tools.workspace import BUILD, build_variant, call, need

_TRIPLE = "aarch64-linux-gnu"
_GOOGLETEST = Path("/usr/src/googletest")
_CROSS = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    f"-DCMAKE_C_COMPILER={_TRIPLE}-gcc",
    f"-DCMAKE_CXX_COMPILER={_TRIPLE}-g++",
]


def _googletest() -> Path:
    """Builds it for Arm, and gives the folder in which CMake finds it."""
    tools, folder = need("tools") / "bin", BUILD / "arm-googletest"
    options = [f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", f"-DCMAKE_INSTALL_PREFIX={folder}", "-DBUILD_GMOCK=OFF"]
    call(tools / "cmake", "-S", _GOOGLETEST, "-B", folder, "-GNinja", "--log-level=ERROR", *options, *_CROSS)
    call(tools / "ninja", "-C", folder, "install")
    return folder / "lib/cmake/GTest"


def test(*arguments: str) -> None:
    if not (shutil.which(f"{_TRIPLE}-g++") and shutil.which("qemu-aarch64") and _GOOGLETEST.exists()):
        sys.exit(f"dev: this needs Debian's or Ubuntu's packages g++-{_TRIPLE}, qemu-user and googletest")
    # Ahead of the newer GoogleTest that comes with the other libraries.
    os.environ["CPATH"] = str(_GOOGLETEST / "googletest/include")
    program = build_variant("arm", [*_CROSS, f"-DGTest_DIR={_googletest()}"], ["cpu_test"]) / "tests/cpu_test"
    emulator = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", f"/usr/{_TRIPLE}"]
    conclude([failure_of([*emulator, program, *arguments], os.environ)])


if __name__ == "__main__":
    test(*sys.argv[1:])
