"""The benchmark suite's models, written as StableHLO and read back in."""

import numpy as np
import pytest

import pumice
from bench import exports, suite

# The heavy models come from PyTorch alone, and their exports to ONNX would take many gigabytes.
ONNX_CASES = [case for case in suite.CASES if not case.is_gemm and not case.is_heavy]


def inputs_of(case):
    inputs = case.inputs("f32")
    if case.is_decode:
        inputs |= {"attention_mask": np.ones((1, suite.CACHED_TOKENS + 1), np.int64), **suite.initial_cache("f32")}
    return inputs


@pytest.mark.slow
@pytest.mark.parametrize("case", ONNX_CASES, ids=lambda case: case.name)
def test_a_model_reads_back_with_the_same_results(case):
    path = exports.model_path(case, "f32")
    if not path.exists():
        exports.write_model(case, "f32")
    inputs = inputs_of(case)
    model = pumice.load(path, "cpu")
    read_back = pumice.load(model._mlir([inputs[info.name].shape for info in model.inputs]).encode(), "cpu")
    expected, got = model.run(inputs), read_back.run(inputs)
    assert list(got) == list(expected)
    for name in expected:
        assert np.linalg.norm(got[name] - expected[name]) < 1e-5 * np.linalg.norm(expected[name]), name
    assert read_back._dump().count("= attention") == model._dump().count("= attention")
