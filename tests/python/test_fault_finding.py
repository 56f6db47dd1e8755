"""The checked mode, the switches of fast paths, and `pumice check`. tests/cpp/model plants bad accesses."""

import json
import os
import subprocess

import numpy as np
import pytest

import pumice
from graphs import Graph, assert_matches, check, is_emulated, reference, with_options
from small_models import DIGITS, SEVEN, command
from test_kernels import DEEPLY_TILED, DYNAMIC_CASES, MATRIX_CASES, ROW_CASES, attention, matmul, second_conv

CASES = MATRIX_CASES | ROW_CASES | {f"dynamic {name}": graph for name, graph in DYNAMIC_CASES.items()}
QUICK = ("matmul of odd sizes", "attention of odd sizes", "dynamic convolution", "sum of integers")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES])
def test_sound_kernels_report_no_violation(name, device):
    check(CASES[name], with_options(device, "checked=1"), n=9)


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", CASES)
def test_sound_kernels_for_real_gpus_report_no_violation(name, device):
    check(CASES[name], with_options(device, "checked=1&cores=64"), "f16", n=9)


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("sizes", DEEPLY_TILED, ids=str)
def test_split_k_matmuls_report_no_violation(sizes, device):
    rows, columns, k, cores = sizes
    check(matmul((rows, k), (k, columns)), with_options(device, f"checked=1&cores={cores}"), "f16")


@pytest.mark.devices("cpu", "vulkan")
def test_an_index_out_of_range_is_still_the_callers_fault(device):
    graph = Graph("y = Gather(x, i)", {"x": (4,), "i": np.array([4])})
    with pytest.raises(pumice.InputError, match="out of range"):
        pumice.load(graph.model(), device=with_options(device, "checked=1")).run(graph.feed())


# Each switch, and a graph that it matters to.
SWITCHES = {
    "passes": Graph("n = Neg(w) y = MatMul(x, n)", {"x": (3, 9)}, {"w": (9, 9)}),
    "attention": attention(1, 9, 9, 8),
    "fusion": Graph("y = Softmax(x)", {"x": (3, 9)}),
    "packing": matmul((4, 9), (9, 33)),
    "winograd": second_conv((1, 4, 28, 28), 64, (64, 64, 3, 3), "pads = [1, 1, 1, 1]"),
    "split_k": matmul((9, 9000), (9000, 12)),
}


@pytest.mark.parametrize(
    ("switch", "device"),
    [(s, d) for s in SWITCHES for d in ("cpu", "vulkan") if (s, d) not in {("winograd", "vulkan"), ("split_k", "cpu")}],
    indirect=["device"],
)
def test_a_switch_changes_the_plan_and_not_the_results(switch, device):
    graph = SWITCHES[switch]
    device = device if device == "cpu" else with_options(device, "cores=64")
    models = [pumice.load(graph.model(), device=with_options(device, f"{switch}={on}")) for on in (1, 0)]
    assert_matches(models[1].run(graph.feed()), reference(graph.model(), graph.feed()))
    assert len({(model.stats()["dispatches"], model.stats()["weight_bytes"]) for model in models}) == 2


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
    first = report["first_difference"]
    assert (f'the results part at node "{first["node"]}"' if first else "no node can be named") in result.stderr
    return report


@pytest.fixture
def floor_as_ceil(device):
    """The environment in which PoCL builds `floor` as `ceil`."""
    if not is_emulated(device):
        pytest.skip("only PoCL can be made to go wrong")
    return {"POCL_EXTRA_BUILD_FLAGS": "-D_cl_floor=_cl_ceil"}


@pytest.mark.devices("opencl")
def test_check_names_a_wrong_kernel(device, floor_as_ceil, tmp_path):
    """The fault is in the middle of a fused kernel that a skip connection passes by."""
    body = """[first] h = MatMul(x, w) [relu] r = Relu(h) [culprit] f = Floor(r) [sum] s = Add(f, h)
              [second] g = MatMul(s, w) [last] y = Tanh(g)"""
    graph = Graph(body, {"x": ("n", 8)}, {"w": (8, 8)})
    report = failing_check(graph, tmp_path, "--device", device, **floor_as_ceil)
    assert (report["first_difference"]["node"], report["first_difference"]["position"]) == ("culprit", 3)
    assert report["first_difference"]["nodes"] == 6


@pytest.mark.devices("opencl")
def test_check_compares_the_outputs_of_a_model_whose_data_decides_its_sizes(device, floor_as_ceil, tmp_path):
    graph = Graph("f = Floor(x) y = NonZero(f)", {"x": (100,)})
    report = failing_check(graph, tmp_path, "--device", device, **floor_as_ceil)
    assert (report["agrees"], report["first_difference"]) == (False, None)


@pytest.mark.devices("vulkan")
def test_check_names_the_node_that_f16_cannot_serve(device, tmp_path):
    body = "[first] h = MatMul(x, w) [grow] big = Mul(h, scale) [second] g = MatMul(big, w) [last] y = Neg(g)"
    graph = Graph(body, {"x": (4, 8)}, {"w": (8, 8), "scale": 1e7})
    assert failing_check(graph, tmp_path, "--device", device, "--precision=f16")["first_difference"]["node"] == "second"
