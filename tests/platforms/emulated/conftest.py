"""The programs of another platform, under Wine or QEMU. `./dev windows` and `./dev arm` build them."""

from pathlib import Path

import pytest

from emulators import emulator_for


def pytest_ignore_collect(collection_path, config):
    is_windows = config.getoption("--platform").startswith("windows")
    return collection_path.name == ("test_arm.py" if is_windows else "test_windows.py") or None


@pytest.fixture(scope="session")
def emulator(pytestconfig):
    with emulator_for(pytestconfig.getoption("--platform")) as emulator:
        yield emulator


@pytest.fixture(scope="session")
def built(pytestconfig):
    return Path(pytestconfig.getoption("--built")).resolve()


@pytest.fixture(scope="session")
def run(emulator, built):
    def run(program, *words, **options):
        (file,) = built.glob(f"[bt]*/{program}{emulator.suffix}")
        return emulator.run(file, *words, **options)

    return run
