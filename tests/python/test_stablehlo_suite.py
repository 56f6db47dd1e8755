"""The benchmark suite's models, written as StableHLO and read back in."""

import numpy as np
import pytest

import pumice
from bench import exports, suite


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "vit", "bert", "minilm", "whisper"])
def test_a_model_reads_back_with_the_same_results(name):
    case = next(case for case in suite.CASES if case.name == name)
    path = exports.model_path(case, "f32")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        exports.write_model(case, "f32")
    model = pumice.load(path, "cpu")
    read_back = pumice.load(model._mlir().encode(), "cpu")
    expected, got = (each.run(case.inputs("f32"))["output"] for each in (model, read_back))
    assert np.linalg.norm(got - expected) < 1e-5 * np.linalg.norm(expected)
    assert read_back._dump().count("= attention") == model._dump().count("= attention")
