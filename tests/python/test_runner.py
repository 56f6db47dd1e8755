"""The guards of the test runner, each shown to work on a planted fault."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The exit handler is C's, which runs once the interpreter and its faulthandler are gone.
AT_EXIT = "libc = ctypes.CDLL(None); libc.on_exit(libc.{}, None)"


@pytest.fixture
def run(tmp_path):
    def run_pytest(body, *options, expected=""):
        (tmp_path / "pytest.ini").write_text("[pytest]\nexpected_failures = expected.toml")
        (tmp_path / "expected.toml").write_text(expected)
        (tmp_path / "test_planted.py").write_text(
            "import atexit, ctypes, os, pumice, pytest\n"
            f"@pytest.mark.parametrize('device', ['cpu', 'vulkan'])\ndef test_it(device):\n    {body}"
        )
        paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        environment = {**os.environ, "PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "verdicts", "-p", "xdist.plugin", "-rx", *options]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        return result.returncode, result.stdout + result.stderr

    return run_pytest


def test_a_clean_worker_passes(run):
    assert run("pass", "-n1")[0] == 0


@pytest.mark.parametrize(
    ("body", "signs"),
    [
        (AT_EXIT.format("strlen"), ["2 passed", "worker gw0 ended with SIGSEGV", "Native stack at SIGSEGV", "_main+"]),
        ("atexit.register(os._exit, 3)", ["2 passed", "worker gw0 ended with status 3"]),
        ("device == 'cpu' or os.abort()", ["worker gw0 ended with SIGABRT", "line 4 in test_it", "(abort+"]),
    ],
    ids=["crash_at_exit", "bad_status_at_exit", "crash_in_a_test"],
)
def test_a_worker_that_ends_badly_fails_the_run(run, body, signs):
    status, output = run(body, "-n1")
    assert status == 1
    assert [sign for sign in signs if sign not in output] == [], output


@pytest.mark.parametrize(
    ("body", "status", "sign"),
    [
        ("if device == 'vulkan': raise pumice.UnsupportedError", 0, "test_it[vulkan] - it is too weak"),
        ("raise pumice.UnsupportedError", 1, "1 failed, 1 xfailed"),
        ("pass", 1, "[XPASS(strict)] it is too weak"),
        ("assert device == 'cpu'", 1, "1 failed, 1 passed"),
    ],
    ids=["as_listed", "on_another_driver", "unexpected_pass", "wrong_answer"],
)
def test_only_the_listed_refusals_are_expected(run, body, status, sign):
    result = run(body, expected='[vulkan]\n"test_planted.py::test_it[*]" = "it is too weak"')
    assert result[0] == status and sign in result[1], result[1]
