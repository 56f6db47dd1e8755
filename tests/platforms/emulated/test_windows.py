"""What is particular to Windows."""

import os
import shutil
from pathlib import Path

import pytest

import matrix
from small_models import DIGITS, SEVEN
from test_any_system import assert_tests_ran

SCENARIOS = [
    *(name for name in matrix.IN_BOTH if "fork" not in name),
    *("exit_from_another_thread", "exit_process_beside_a_busy_thread", "plugin"),
]


@pytest.fixture
def vulkan():
    if "DISPLAY" not in os.environ:
        pytest.skip("Wine reaches Vulkan only through a display, such as that of xvfb-run")
    return "vulkan://0"


@pytest.fixture
def assembler(emulator, tmp_path):
    """A folder whose `spirv-as` has this machine's do the work. Wine cannot wait for a Linux program."""
    script = tmp_path / "assemble.sh"
    script.write_text(f"""#!/bin/sh
        for file in "$WINEPREFIX"/drive_c/users/*/Temp/pumice-*.spv; do
            "{shutil.which("spirv-as")}" --target-env vulkan1.1 "$file" -o "$file"
        done
        touch {tmp_path}/done""")
    script.chmod(0o700)
    done = emulator.path(tmp_path / "done")
    lines = ["@echo off", f"start /unix {script}", ":wait", f"if not exist {done} goto wait", f"del {done}", ""]
    (tmp_path / "spirv-as.bat").write_text("\n".join(lines), newline="\r\n")
    return tmp_path


# OpenCL is left out: Wine ends threads with a signal, whose handler PoCL replaces.
@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_process_ends_cleanly(run, built, scenario, device, request):
    program = ["exit_plugin_host", "libexit_plugin.dll"] if scenario == "plugin" else ["exit_scenarios", scenario]
    uri = request.getfixturevalue("vulkan") if device == "vulkan" else "cpu://0?threads=3"
    assert run(*program, built / "tests/models/echo.onnx", uri, status=matrix.STATUS, timeout=60) == "done\n"


@pytest.mark.slow
def test_the_conformance_suite_passes_on_vulkan(run, emulator, vulkan, assembler):
    variables = {"WINEPATH": emulator.path(assembler)}
    assert_tests_ran(run("hal_test", "--gtest_brief=1", "--gtest_filter=*Conformance*/vulkan*", variables=variables))


@pytest.mark.slow
def test_the_conformance_suite_passes_on_opencl(run):
    assert_tests_ran(run("hal_test", "--gtest_brief=1", "--gtest_filter=*Conformance*/opencl*"))


@pytest.mark.slow
def test_pipelines_are_kept_in_the_users_own_folder(run, emulator, vulkan, tmp_path):
    variables = {"PUMICE_CACHE_DIR": emulator.path(tmp_path / "Zoë")}
    assert "[7]" in run("pumice", "run", DIGITS, "--input", SEVEN, "--device", vulkan, variables=variables)
    assert list(tmp_path.glob("Zoë/*/*.pumice-cache"))
    run("pumice", "run", DIGITS, "--input", SEVEN, "--device", vulkan)
    prefix = emulator.environment["WINEPREFIX"]
    assert list(Path(prefix).glob("drive_c/users/*/AppData/Local/pumice/*/*.pumice-cache"))
