"""Finding, naming, opening and sharing devices."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pumice

on_each_driver = pytest.mark.devices("cpu", "vulkan", "opencl")
on_each_gpu_driver = pytest.mark.devices("vulkan", "opencl")
on_vulkan = pytest.mark.devices("vulkan")

PRELUDE = """
import json, numpy, pumice

def error_of(function, *arguments):
    try:
        function(*arguments)
    except pumice.Error as error:
        return [type(error).__name__, getattr(error, "reason", None), str(error)]

def is_loaded(library):
    with open("/proc/self/maps") as maps:
        return library in maps.read()
"""


def in_new_process(expression, **variables):
    """The value of `expression` in a process with these environment variables."""
    environment = {name: value for name, value in os.environ.items() if name != "PUMICE_DEFAULT_DEVICE"} | variables
    command = [sys.executable, "-c", f"{PRELUDE}\nprint(json.dumps({expression}))"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def driver_of(uri):
    return pumice.get_driver(uri.split(":")[0])


def test_each_driver_lists_devices_that_open_by_their_uris():
    assert pumice.query_available_drivers() == ["cpu", "vulkan", "opencl"]
    for name in pumice.query_available_drivers():
        driver = pumice.get_driver(name)
        assert driver is pumice.get_driver(name)
        assert driver.name == name
        infos = driver.query_available_devices()
        assert [info["uri"] for info in infos] == [f"{name}://{index}" for index in range(max(len(infos), 1))]
        for index, info in enumerate(infos):
            assert set(info) == {"device_id", "name", "uri", "type", "vendor", "memory_bytes", "uuid"}
            assert info["device_id"] == index
            assert info["name"] and info["memory_bytes"] > 0
            assert pumice.get_device(info["uri"]).info == info


@pytest.mark.parametrize(
    "spellings",
    [
        ["cpu", "cpu://", "cpu://0", "cpu://00", "cpu://0?", "CPU", " cpu\n"],
        ["vulkan", "vulkan://", "vulkan://0", "Vulkan://0"],
        ["vulkan://?cores=3&subgroups=0", "vulkan://0?subgroups=0&cores=3", "vulkan://0?cores=3&subgroups=0&"],
    ],
)
def test_uris_that_mean_the_same_share_a_device(spellings):
    assert len({pumice.get_device(uri) for uri in spellings}) == 1


@on_vulkan
def test_a_uuid_names_a_device(device):
    uuid = pumice.get_device(device).info["uuid"]
    assert len({pumice.get_device(f"vulkan://{form}") for form in (uuid, uuid.upper(), uuid.replace("-", ""))}) == 1
    assert pumice.get_device(f"vulkan://{uuid}").info["uuid"] == uuid


@pytest.mark.parametrize("uri", ["cpu://?threads=1", "vulkan://?subgroups=0&cores=3"])
def test_options_make_another_device_whose_uri_finds_it_again(uri):
    opened = pumice.get_device(uri)
    assert opened is not pumice.get_device(driver_of(uri).name)
    assert pumice.get_device(opened.uri) is opened


@on_each_driver
def test_uncached_and_created_devices_stand_apart(device):
    shared, driver = pumice.get_device(device), driver_of(device)
    others = [
        pumice.get_device(device, cache=False),
        driver.create_device(shared.info["device_id"]),
        driver.create_device_by_uri(device),
    ]
    assert len({shared, *others}) == 4
    assert all(other.info == shared.info for other in others)
    assert pumice.get_device(device) is shared


@on_each_gpu_driver
def test_threads_that_race_to_open_a_device_share_one(device):
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(pumice.get_device, [f"{device}?cores=77"] * 6))) == 1


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("", "names no driver"),
        ("://0", "names no driver"),
        ("vulkan:0", 'only "://" may follow'),
        ("cpu?threads=1", 'only "://" may follow'),
        ("cpu\0", 'only "://" may follow'),
        ("vulkan://-1", "neither an index nor a UUID"),
        ("vulkan://first", "neither an index nor a UUID"),
        ("cpu://?threads", '"threads" is not key=value'),
        ("cpu://?threads=1&threads=2", '"threads" is given twice'),
        ("cpu://?thread=1", 'no option "thread"'),
        ("cpu://?threads=0", "whole number from 1"),
        ("vulkan://?threads=1", 'no option "threads"; it has cooperative_matrix, '),
        ("opencl://?cooperative_matrix=0", 'no option "cooperative_matrix"; it has .*max_binding_bytes, '),
        ("vulkan://?subgroups=off", 'subgroups must be a whole number from 0 to 1, but is "off"'),
    ],
)
def test_a_malformed_uri_says_what_is_wrong(uri, cause):
    with pytest.raises(pumice.InputError, match=cause):
        pumice.get_device(uri)


def test_a_driver_opens_only_its_own_uris():
    with pytest.raises(pumice.InputError, match="another driver"):
        pumice.get_driver("cpu").create_device_by_uri("vulkan://0")


@pytest.mark.parametrize(
    "request_it",
    [
        lambda: pumice.get_device("vulkan://99"),
        lambda: pumice.get_device("vulkan://" + "9" * 40),
        lambda: pumice.get_device("vulkan://00000000-0000-0000-0000-000000000000"),
        lambda: pumice.get_device("opencl://99"),
        lambda: pumice.get_device("cuda"),
        lambda: pumice.get_driver("cuda"),
        lambda: pumice.get_driver("vulkan").create_device(-1),
        lambda: pumice.get_first_device(["cuda", "vulkan://99"]),
    ],
)
def test_a_missing_device_lists_those_present(request_it):
    with pytest.raises(pumice.DeviceError, match=r"present are cpu://0 \(.*vulkan://\d \(llvmpipe") as caught:
        request_it()
    assert caught.value.reason == "missing"


@on_vulkan
def test_the_first_device_that_opens_is_taken(device):
    assert pumice.get_first_device(["cuda", "vulkan://99", device, "cpu"]) is pumice.get_device(device)
    with pytest.raises(pumice.InputError):
        pumice.get_first_device(["cpu", "vulkan:0"])


def test_the_default_is_the_first_hardware_gpu_or_else_the_cpu():
    infos = [info for name in ("vulkan", "opencl") for info in pumice.get_driver(name).query_available_devices()]
    types = ("discrete", "integrated", "virtual")
    expected = [info["uri"] for kind in types for info in infos if info["type"] == kind] + ["cpu://0"]
    assert in_new_process("pumice.get_first_device().uri", PUMICE_DEFAULT_DEVICE=" ") == expected[0]


@on_vulkan
def test_the_environment_chooses_the_default(device, monkeypatch):
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", f"vulkan://99, {device} ,cpu")
    assert pumice.get_first_device() is pumice.get_device(device)
    assert pumice.asarray([1.0]).device is pumice.get_device(device)
    monkeypatch.setenv("PUMICE_DEFAULT_DEVICE", "vulkan://99")
    with pytest.raises(pumice.DeviceError, match="PUMICE_DEFAULT_DEVICE"):
        pumice.get_first_device()


@pytest.mark.parametrize(("driver", "library"), [("vulkan", "libvulkan"), ("opencl", "libOpenCL")])
def test_asking_for_the_cpu_never_loads_a_gpu_driver(driver, library):
    steps = f"""[
        pumice.get_device("cpu").uri, pumice.get_first_device().uri, error_of(pumice.get_device, "cpu://1")[1],
        is_loaded("{library}"), pumice.get_driver("{driver}").name, is_loaded("{library}")]"""
    seen = in_new_process(steps, PUMICE_DEFAULT_DEVICE=f"cpu,{driver}")
    assert seen == ["cpu://0", "cpu://0", "missing", False, driver, True]


@pytest.mark.parametrize(
    ("driver", "variables", "cause"),
    [
        ("vulkan", {"PUMICE_VULKAN_LOADER": "no-such-loader.so"}, "the Vulkan loader is missing (no-such-loader.so"),
        ("vulkan", {"PUMICE_VULKAN_LOADER": "libm.so.6"}, "vkGetInstanceProcAddr"),
        ("vulkan", {"VK_DRIVER_FILES": "no-such-driver.json"}, "the Vulkan loader found no driver"),
        ("opencl", {"PUMICE_OPENCL_LOADER": "no-such-loader.so"}, "the OpenCL loader is missing (no-such-loader.so"),
        ("opencl", {"PUMICE_OPENCL_LOADER": "libm.so.6"}, "clGetPlatformIDs"),
        ("opencl", {"OCL_ICD_VENDORS": "no-such-driver.so"}, "the OpenCL loader found no driver"),
    ],
)
def test_without_one_driver_the_others_still_work(driver, variables, cause):
    steps = f"""[
        pumice.query_available_drivers(), pumice.asarray([1, 2]).numpy().tolist(),
        error_of(pumice.get_device, "{driver}")]"""
    *seen, (kind, reason, message) = in_new_process(steps, **variables)
    assert seen == [[name for name in ("cpu", "vulkan", "opencl") if name != driver], [1, 2]]
    assert (kind, reason) == ("DeviceError", "missing")
    assert cause in message
    assert "present are cpu://0" in message


@on_vulkan
@pytest.mark.parametrize(("options", "variable"), [("?validate=1", "0"), ("", "1")])
def test_validation_without_its_layer_is_an_error(device, options, variable, tmp_path):
    steps = f"error_of(pumice.get_device, '{device}{options}')"
    kind, _, message = in_new_process(steps, PUMICE_VULKAN_VALIDATE=variable, VK_LAYER_PATH=str(tmp_path))
    assert kind == "DeviceError"
    assert "VK_LAYER_KHRONOS_validation is missing" in message


@pytest.mark.parametrize("order", [("vulkan", "opencl"), ("opencl", "vulkan")])
def test_both_gpu_drivers_build_kernels_in_one_process(order):
    digits = Path(__file__).resolve().parents[2] / "examples/digits"
    image = f"numpy.load({str(digits / 'seven.npy')!r})"
    steps = f"[pumice.load({str(digits / 'model.onnx')!r}, name).run({image})['digit'].item() for name in {order}]"
    assert in_new_process(steps, POCL_KERNEL_CACHE="0", MESA_SHADER_CACHE_DISABLE="1") == [7, 7]


@on_each_driver
def test_memory_statistics_follow_arrays(device):
    opened = pumice.get_device(device, cache=False)
    arrays = [pumice.asarray(np.zeros(1000, np.float32), opened) for _ in range(3)]
    del arrays[0]
    stats = opened.memory_stats()
    assert (stats["live_buffers"], stats["live_bytes"], stats["peak_bytes"]) == (2, 8000, 12000)
    assert stats["live_bytes"] <= stats["reserved_bytes"] <= stats["budget_bytes"]
    arrays.clear()
    opened.trim()
    stats = opened.memory_stats()
    assert (stats["live_buffers"], stats["live_bytes"], stats["reserved_bytes"]) == (0, 0, 0)


@on_each_gpu_driver
def test_a_device_works_on_after_running_out_of_memory(device):
    small = pumice.get_device(f"{device}?max_memory_bytes=10000", cache=False)
    kept = pumice.asarray(np.arange(2000, dtype=np.int32), small)
    with pytest.raises(pumice.DeviceError, match="4000 bytes beside the 8000 in use") as caught:
        pumice.asarray(np.zeros(1000, np.float32), small)
    assert caught.value.reason == "out of memory"
    assert pumice.asarray(np.ones(5, np.int8), small).numpy().tolist() == [1] * 5
    np.testing.assert_array_equal(kept.numpy(), np.arange(2000))


@pytest.mark.parametrize("drivers", [("vulkan", "opencl"), ("opencl", "vulkan")], ids="-".join)
def test_a_device_whose_llvm_clashes_is_refused(drivers, tmp_path):
    """`./dev` keeps lavapipe's LLVM apart from PoCL's. This lavapipe has it as it was packaged."""
    packages = Path(__file__).parents[2] / ".dev"
    for file in (packages / "drivers/lib").glob("*.so*"):
        packaged = (packages / "cache/packages").glob(f"libllvm*/lib/{file.name}")
        (tmp_path / file.name).symlink_to(next(packaged, file))
    library = shutil.copy(tmp_path / "libvulkan_lvp.so", tmp_path / "lavapipe.so")  # it finds the others beside itself
    manifest = {"file_format_version": "1.0.1", "ICD": {"library_path": str(library), "api_version": "1.3.0"}}
    (tmp_path / "icd.json").write_text(json.dumps(manifest))
    first, second = in_new_process(
        f"[error_of(pumice.get_device, driver) for driver in {drivers}]",
        VK_DRIVER_FILES=str(tmp_path / "icd.json"),
        VK_ADD_DRIVER_FILES="",
        PUMICE_VULKAN_VALIDATE="0",
    )
    assert first is None
    assert second[:2] == ["DeviceError", "missing"] and "its LLVM clashes" in second[2]
