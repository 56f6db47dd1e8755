"""`./dev windows` and `./dev arm`: build for another system, and run tests/platforms there, under Wine or QEMU."""

from __future__ import annotations

import os
import shutil

from tools.platforms import LINUX_AARCH64, WINDOWS, Platform
from tools.programs import CPP_TESTS, conclude, failure_of
from tools.workspace import build, environment_with

_QUICK_TARGETS = ["pumice_cli", "base_test", "c_api_test", "pjrt_test"]
_QUICK_TARGETS += ["exit_scenarios", "exit_plugin", "exit_plugin_host"]


def _test(platform: Platform, targets: list[str], arguments: tuple[str, ...]) -> None:
    build("pumice_cli", "pumice_python", quiet=True)  # the results are compared with this machine's
    folder = platform.build_tests([*targets, "test_models"])
    pytest = ["pytest", "tests/platforms/emulated", f"--platform={platform.name}", f"--built={folder}", *arguments]
    # Wine reaches Vulkan only through a display.
    if "--all" in arguments and platform is WINDOWS and "DISPLAY" not in os.environ and shutil.which("xvfb-run"):
        pytest = ["xvfb-run", "--auto-servernum", *pytest]
    conclude([failure_of(pytest, environment_with("frameworks" if "--all" in arguments else "testing"))])


def windows(*arguments: str) -> None:
    targets = [*_QUICK_TARGETS, *(CPP_TESTS if "--all" in arguments else [])]
    _test(WINDOWS, targets, arguments)


def arm(*arguments: str) -> None:
    targets = [*_QUICK_TARGETS, *(CPP_TESTS if "--all" in arguments else ["cpu_test"])]
    _test(LINUX_AARCH64, targets, arguments)
