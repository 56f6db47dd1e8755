"""The checked mode, the switches of fast paths, and `pumice check`. Stray accesses are planted in tests/cpp/runtime."""

import json
import os
import subprocess

import pytest

from graphs import Graph
from small_models import DIGITS, SEVEN, command


def test_check_passes_a_sound_device(device):
    report = json.loads(command("check", DIGITS, "--input", SEVEN, "--device", device, "--json"))
    assert (report["agrees"], report["first_difference"]) == (True, None)
    assert [output["name"] for output in report["outputs"]] == ["digit", "probabilities"]


def failing_check(graph, folder, *options, **environment):
    (folder / "m.onnx").write_bytes(graph.model())
    words = ["pumice", "check", folder / "m.onnx", "--json", *options]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert result.returncode == 1, result.stderr
    report = json.loads(result.stdout)
    assert f'the results part at node "{report["first_difference"]["node"]}"' in result.stderr
    return report


@pytest.mark.devices("opencl")
def test_check_names_a_wrong_kernel(device, tmp_path):
    """PoCL is made to build `floor` as `ceil`, in the middle of a fused kernel that a skip connection passes by."""
    body = """[first] h = MatMul(x, w) [relu] r = Relu(h) [culprit] f = Floor(r) [sum] s = Add(f, h)
              [second] g = MatMul(s, w) [last] y = Tanh(g)"""
    graph = Graph(body, {"x": ("n", 8)}, {"w": (8, 8)})
    report = failing_check(graph, tmp_path, "--device", device, POCL_EXTRA_BUILD_FLAGS="-D_cl_floor=_cl_ceil")
    assert (report["first_difference"]["node"], report["first_difference"]["position"]) == ("culprit", 3)
    assert report["nodes"] == 6


@pytest.mark.devices("vulkan")
def test_check_names_the_node_that_f16_cannot_serve(device, tmp_path):
    body = "[first] h = MatMul(x, w) [grow] big = Mul(h, scale) [second] g = MatMul(big, w) [last] y = Neg(g)"
    graph = Graph(body, {"x": (4, 8)}, {"w": (8, 8), "scale": 1e7})
    assert failing_check(graph, tmp_path, "--device", device, "--precision=f16")["first_difference"]["node"] == "second"
