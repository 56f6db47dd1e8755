"""The installed library, found by CMake and by pkg-config, with the examples that are built on it under ASan."""

import os
import shlex
import subprocess

import pytest

from small_models import DIGITS, ROOT
from test_c_api import write_models

EXAMPLES = ROOT / "examples/native"
TOOLS = ROOT / ".dev/tools/bin"
ANSWER = r"7, with probability 0.9"
ASAN = "-fsanitize=address -Wall -Wextra -Werror -Wno-missing-field-initializers"


def output_of(*words, **options):
    """Runs with no path to Pumice in the environment, and allows nothing on standard error."""
    environment = {
        "PATH": f"{TOOLS}:{os.defpath}:/usr/local/bin",
        "PUMICE_DEFAULT_DEVICE": "cpu",
        **options.pop("env", {}),
    }
    result = subprocess.run([*map(str, words)], env=environment, capture_output=True, text=True, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def check_the_examples(prefix, folder):
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={ASAN}", f"-DCMAKE_CXX_FLAGS={ASAN}"]
    output_of("cmake", "-S", EXAMPLES, "-B", folder, "-G", "Ninja", *flags)
    output_of("cmake", "--build", folder)
    assert output_of(folder / "embedded", cwd="/").startswith(ANSWER)
    output_of(prefix / "bin/pumice", "compile", DIGITS, "-o", folder / "digits.pumice")
    for program in ("classify_c", "classify_cpp"):
        assert output_of(folder / program, folder / "digits.pumice").startswith(ANSWER)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_cmake_builds_the_examples_and_they_exit_clean(prefix, tmp_path):
    check_the_examples(prefix, tmp_path)


def test_pkg_config_builds_the_tests_of_the_c_interface_and_they_exit_clean(prefix, tmp_path):
    (folder,) = prefix.glob("lib*/pkgconfig")
    flags = output_of("pkg-config", "--cflags", "--libs", "pumice", env={"PKG_CONFIG_PATH": str(folder)})
    output_of("cc", *ASAN.split(), ROOT / "tests/c/c_api_test.c", *shlex.split(flags), "-pthread", cwd=tmp_path)
    write_models(tmp_path)
    # ASan finds the C++ runtime only if that is loaded with it, and no GPU driver's own leaks are to count.
    alone = {"PUMICE_VULKAN_LOADER": "none", "PUMICE_OPENCL_LOADER": "none"}
    version = output_of("pkg-config", "--modversion", "pumice", env={"PKG_CONFIG_PATH": str(folder)})
    assert output_of("./a.out", "cpu", cwd=tmp_path, env=alone) == version
