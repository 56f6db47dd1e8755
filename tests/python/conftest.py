"""What all tests share: the devices, and the checks on every Vulkan call and shader."""

import functools
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import pumice

# The software GPUs, by the names that tests use: the driver, how the device's name starts, and options for its URI.
GPUS = {
    "vulkan": ("vulkan", "llvmpipe", ""),
    "plain": ("vulkan", "llvmpipe", "?cooperative_matrix=0&subgroups=0"),
    "swiftshader": ("vulkan", "SwiftShader", ""),
    "opencl": ("opencl", "cpu-", ""),
}
DEVICES = ("cpu", "vulkan", "swiftshader", "opencl", pytest.param("plain", marks=pytest.mark.slow))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --all")
    config.addinivalue_line("markers", f"devices(*names): gives the `device` fixture some of {('cpu', *GPUS)}")
    folder = tempfile.TemporaryDirectory(prefix="pumice-shaders-")
    config.add_cleanup(folder.cleanup)
    if not config.getoption("--no-validation"):
        os.environ["PUMICE_VULKAN_VALIDATE"] = "1"
        os.environ["PUMICE_DUMP_SHADERS"] = folder.name
    # No test may depend on what another left. Those of the disk cache switch it on, in folders of their own.
    os.environ["PUMICE_CACHE_DIR"] = str(Path(folder.name) / "cache")
    os.environ["PUMICE_CACHE_MB"] = "0"
    # With no cache each process would probe, and could switch off the very fault that a test should find.
    os.environ["PUMICE_PROBE"] = "0"


def pytest_generate_tests(metafunc):
    given = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    parametrized = {name for names in given for name in ([names] if isinstance(names, str) else names)}
    if "device" in metafunc.fixturenames and "device" not in parametrized:
        marker = metafunc.definition.get_closest_marker("devices")
        metafunc.parametrize("device", marker.args if marker else DEVICES, indirect=True)


@functools.cache
def software_uri(driver, product):
    for info in pumice.get_driver(driver).query_available_devices():
        if info["type"] == "software" and info["name"].startswith(product):
            return info["uri"]
    if product == "SwiftShader" and not os.environ.get("CI"):
        pytest.skip("SwiftShader is missing")
    pytest.fail(f"the {driver} device {product}... is missing; `./dev test` and `./dev exec` put it in reach")


@pytest.fixture
def device(request):
    """The URI of each test device in turn."""
    if uri := request.config.getoption("--device"):
        return uri
    if request.param == "cpu":
        return "cpu"
    driver, product, options = GPUS[request.param]
    return software_uri(driver, product) + options


class ValidationMessages(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        if record.getMessage().startswith("Vulkan validation: "):
            self.messages.append(record.getMessage())


@pytest.fixture(scope="session")
def validation_messages():
    handler = ValidationMessages()
    logging.getLogger("pumice").addHandler(handler)
    return handler.messages


@pytest.fixture(scope="session")
def checked_shaders():
    return set()


@pytest.fixture(autouse=True)
def vulkan_is_used_rightly(validation_messages, checked_shaders, pytestconfig):
    """Fails a test that drew a message from the validation layer, or made a shader that spirv-val refuses."""
    yield
    if pytestconfig.getoption("--no-validation"):
        return
    pumice._native.flush_messages()
    faults = validation_messages.copy()
    validation_messages.clear()
    folder = Path(os.environ["PUMICE_DUMP_SHADERS"])
    for name in sorted({name for name in os.listdir(folder) if name.endswith(".spv")} - checked_shaders):
        checked_shaders.add(name)
        command = ["spirv-val", "--target-env", "vulkan1.1", folder / name]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            faults.append(f"spirv-val refuses {name}: {result.stdout}{result.stderr}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
