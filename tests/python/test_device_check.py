"""The probe of a new driver, and `pumice check` with no model: on sound devices, and on one that miscompiles."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from small_models import ROOT, command

VULKAN = pytest.mark.devices("vulkan")
FAULTY_LOADER = {"PUMICE_VULKAN_LOADER": str(ROOT / "build/tests/libfaulty_loader.so")}
# What the loader gets wrong, the fast path that uses it, and a family of kernels that does.
FAULTS = [
    ("shuffles", "subgroups", "rows"),
    pytest.param("matrices", "cooperative matrices", "convolution", marks=pytest.mark.slow),
    pytest.param("mixed dots", "u8 by i8 dot products", "gemm", marks=pytest.mark.slow),
]
OPEN_AND_RUN = """
    import logging, sys, numpy as np, onnx.parser, pumice
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    device = pumice.get_device(sys.argv[1])
    assert device.memory_stats()["peak_bytes"] == 0
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[9,500] x) => (float[9,500] y) { y = Softmax(x) }'
    y = pumice.load(onnx.parser.parse_model(text).SerializeToString(), device).run(np.random.rand(9, 500))["y"]
    print("right" if np.allclose(y.sum(1), 1) else "wrong")
"""


def check(device, *words, **variables):
    words = ["pumice", "check", "--device", device, *words]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, timeout=900, check=False)


def test_a_sound_device_passes_the_probe_and_a_family(device):
    result = check(device, "--reference", "cpu://?fusion=0", "--only", "pool", "--json", PUMICE_PROBE="1")
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert (report["agrees"], report["switched_off"], report["rates"]) == (True, [], [])
    assert [(case["family"], case["agrees"]) for case in report["cases"]] == [("pool", True)] * 2
    assert ("ranges of a grid" in report["fast_paths"]) == (device != "cpu")


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_a_sound_device_passes_the_whole_check(device):
    result = check(device, "--reference", "cpu://?fusion=0", "--json", PUMICE_PROBE="1")
    report = json.loads(result.stdout)
    assert [case for case in report["cases"] if not case["agrees"]] == []
    assert result.returncode == 0
    assert [rate["name"] for rate in report["rates"]] == ["f32 GEMM", "f16 GEMM", "i8 GEMM", "Reading memory"]
    assert all(rate["rate"] > 0 for rate in report["rates"])


def test_the_report_for_people_and_wrong_usage():
    assert "compared nothing" in command("check", "--device", "cpu", "--only", "pool")
    report = command("check", "--device", "cpu", "--reference", "cpu://?isa=baseline&fusion=0", "--only", "types")
    lines = [line.split() for line in report.splitlines()]
    assert lines[1][:2] == ["Device", "cpu://0"]
    assert lines[-2:] == [["Family", "Cases", "Failed"], ["types", "23", "0"]]
    assert "there are types, elementwise" in command("check", "--device", "cpu", "--only", "typos", status=1)
    assert "requires model" in command("check", "--precision", "f16", status=2)
    assert "excludes" in command("check", "m.onnx", "--only", "types", status=2)
    assert "the name is empty" in command("check", "", status=2)


@VULKAN
@pytest.mark.parametrize(("fault", "fast_path", "family"), FAULTS)
def test_the_check_finds_a_planted_fault_and_the_probe_avoids_it(device, fault, fast_path, family):
    device += "?cooperative_matrix=0" if fault == "mixed dots" else ""
    unprobed = check(device, "--only", family, MISCOMPILE=fault, **FAULTY_LOADER)
    assert unprobed.returncode == 1
    assert "cases fail" in unprobed.stderr
    assert f"\n{family}, " in unprobed.stdout
    assert "Kernels: " in unprobed.stdout

    probed = check(device, "--only", family, "--json", MISCOMPILE=fault, PUMICE_PROBE="1", **FAULTY_LOADER)
    report = json.loads(probed.stdout)
    assert (probed.returncode, report["agrees"], report["switched_off"]) == (1, False, [fast_path])
    assert fast_path not in report["fast_paths"]
    assert all(case["agrees"] for case in report["cases"])


@VULKAN
def test_what_the_probe_found_is_remembered(device, tmp_path):
    def open_and_run(fault, shaders):
        (tmp_path / shaders).mkdir()
        cache = {"PUMICE_CACHE_DIR": str(tmp_path / "cache"), "PUMICE_CACHE_MB": "", "PUMICE_PROBE": "1"}
        variables = FAULTY_LOADER | cache | {"MISCOMPILE": fault, "PUMICE_DUMP_SHADERS": str(tmp_path / shaders)}
        words = [sys.executable, "-c", textwrap.dedent(OPEN_AND_RUN), device]
        output = subprocess.check_output(words, env=os.environ | variables, text=True, timeout=300)
        return output.splitlines(), len(os.listdir(tmp_path / shaders))

    (warning, verdict), shaders = open_and_run("shuffles", "first")
    assert (warning.endswith("switched off: subgroups"), verdict) == (True, "right")
    assert shaders > 1
    assert open_and_run("", "second") == ([warning, "right"], 1)  # the model's own kernel, and no trial
