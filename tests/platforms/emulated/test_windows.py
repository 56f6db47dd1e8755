"""What is particular to Windows."""

import os
from pathlib import Path

import pytest

import matrix
from small_models import DIGITS, SEVEN
from test_any_system import assert_tests_ran
from tools.workspace import need

SCENARIOS = [
    *(name for name in matrix.IN_BOTH if "fork" not in name),
    *("exit_from_another_thread", "exit_process_beside_a_busy_thread", "plugin"),
]


@pytest.fixture
def vulkan():
    if "DISPLAY" not in os.environ:
        pytest.skip("Wine reaches Vulkan only through a display, such as that of xvfb-run")
    return "vulkan://0"


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(gpu, marks=pytest.mark.slow) for gpu in ("vulkan", "opencl"))]
)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_process_ends_cleanly(run, built, scenario, device, request):
    program = ["exit_plugin_host", "libexit_plugin.dll"] if scenario == "plugin" else ["exit_scenarios", scenario]
    uri = {"cpu": "cpu://0?threads=3", "opencl": "opencl://0"}.get(device) or request.getfixturevalue("vulkan")
    assert run(*program, built / "tests/models/echo.onnx", uri, status=matrix.STATUS, timeout=60) == "done\n"


@pytest.mark.slow
def test_the_conformance_suite_passes_on_vulkan(run, emulator, vulkan):
    tools = need("spirv-tools-windows")
    variables = {"WINEPATH": f"{emulator.path(tools)};{emulator.path(tools / 'Library/bin')}"}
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
