"""The standard backend interface, by itself and under ONNX's own test runner."""

import unittest

import numpy as np
import onnx
import onnx.backend.test
import pytest

import pumice
from pumice import onnx_backend
from small_models import ARITHMETIC, A, B, model_bytes


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}], ids=["list", "tuple", "mapping"])
def test_results_go_by_position_and_by_name(inputs):
    results = onnx_backend.prepare(onnx.load_from_string(ARITHMETIC)).run(inputs)
    np.testing.assert_array_equal(results[0], A / B)
    np.testing.assert_array_equal(results["difference"], A - B)


def test_a_node_runs_alone_with_the_meaning_of_its_opset(device):
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [A, np.float32(4)], device).y, np.minimum(A, 4))
    node = onnx.helper.make_node("Clip", ["x"], ["y"], min=3.0)
    np.testing.assert_array_equal(onnx_backend.run_node(node, {"x": A}, device, opset_version=6).y, np.maximum(A, 3))


def test_it_says_what_it_supports():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")
    assert not onnx_backend.supports_device("abacus")
    assert onnx_backend.is_compatible(ARITHMETIC)
    assert not onnx_backend.is_compatible(model_bytes("g (float[1] x) => (float[1] y) { y = com.example.Magic(x) }"))
    with pytest.raises(pumice.DeviceError, match="no GPU"):
        onnx_backend.prepare(ARITHMETIC, "CUDA:99")


@pytest.mark.filterwarnings("ignore")
def test_onnx_s_runner_accepts_the_module():
    cases = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, ["test_abs_cpu", "test_top_k_cpu", "test_nonzero_example_cpu"])).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])
