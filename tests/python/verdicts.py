"""A pytest plugin: the failures expected on each driver, and workers that have to end as cleanly as their tests."""

import contextlib
import ctypes
import fnmatch
import signal
from pathlib import Path

import pytest
import tomllib

import pumice

HERE = Path(__file__).parent
WORKERS = pytest.StashKey[dict]()

# Before pytest takes over standard error, and before Python's faulthandler, which passes a signal on to it.
with contextlib.suppress(OSError):  # not built, in a run of a few targets
    ctypes.CDLL(HERE.parents[1] / "build/tests/libcrash_stack.so")


def pytest_addoption(parser):
    parser.addini("expected_failures", "the list for each driver", default=str(HERE / "expected_failures.toml"))


def pytest_configure(config):
    config.stash[WORKERS] = {}


def pytest_collection_modifyitems(config, items):
    expected = tomllib.loads((config.rootpath / config.getini("expected_failures")).read_text())
    for item in items:
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        name = f"{item.path.name}::{item.name}"
        for pattern, reason in expected.get(device, {}).items():
            if not reason:
                raise pytest.UsageError(f"the expected failure {pattern} on {device} has no reason")
            if fnmatch.fnmatchcase(name, pattern.replace("[", "[[]")):
                # Only a refusal can be expected. A wrong answer, or a message from the validation layer, still fails.
                item.add_marker(pytest.mark.xfail(reason=reason, raises=pumice.UnsupportedError, strict=True))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.config.stash[WORKERS][node.gateway.id] = node.gateway._io.popen


def bad_endings(config):
    """xdist takes no notice of what a worker does once its last test is reported."""
    endings = []
    for name, process in config.stash[WORKERS].items():
        if status := process.wait():
            ending = signal.Signals(-status).name if status < 0 else f"status {status}"
            hint = " (as one does that takes 10 s to exit)" if status == -signal.SIGKILL else ""
            endings.append(f"worker {name} ended with {ending}{hint}")
    return endings


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if bad_endings(session.config) and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for ending in bad_endings(config):
        terminalreporter.write_line(f"FAILED: {ending}; any stack that it left is above", red=True, bold=True)
