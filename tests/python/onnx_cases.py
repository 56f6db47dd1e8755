"""The backend tests that come with the `onnx` package. As a script, it writes their models to a folder."""

import contextlib
import re
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

DATA = Path(DATA_DIR)
NEWEST_OPSET = 26
# These pass the checker in that opset, but test a meaning that came later.
LATER_MEANINGS = r"hammingwindow(_symmetric)?|scatter.*_mean.*"
# These hold GELU's tail to 0.1%, where 1 + erf(x) has cancelled. That takes an erf which is right to its last bit.
BEYOND_F32 = r"geglu(_approximate_none|_float16)?_expanded"


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    data_sets: list  # of (inputs, outputs)
    rtol: float
    atol: float

    @property
    def is_too_new(self):
        return any(not entry.domain and entry.version > NEWEST_OPSET for entry in self.model.opset_import)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def read_tensors(folder, prefix):
    paths = sorted(folder.glob(f"{prefix}_*.pb"), key=lambda path: int(path.stem.split("_")[-1]))
    return [as_array(onnx.load_tensor(path)) for path in paths]


def node_cases():
    with warnings.catch_warnings(action="ignore"):  # the package computes the outputs now, and some overflow on purpose
        tests = load_model_tests(kind="node")
    return {test.name.removeprefix("test_"): Case(test.model, test.data_sets, test.rtol, test.atol) for test in tests}


def model_cases():
    cases = {}
    for test in load_model_tests(kind="simple"):
        folder = Path(test.model_dir)
        data_sets = [(read_tensors(data, "input"), read_tensors(data, "output")) for data in folder.glob("test_data_*")]
        cases[test.name.removeprefix("test_")] = Case(onnx.load(folder / "model.onnx"), data_sets, test.rtol, test.atol)
    return cases


def backdated(cases):
    """Those of newer opsets that are also valid in the newest that Pumice loads, moved to that.

    The package tests only an operator's last version, so `Cast`, `Gemm` and others would otherwise have no tests.
    """
    moved = {}
    for name, case in cases.items():
        if not case.is_too_new or re.fullmatch(f"{LATER_MEANINGS}|{BEYOND_F32}", name):
            continue
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        next(entry for entry in model.opset_import if not entry.domain).version = NEWEST_OPSET
        with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(model, full_check=True)
            moved[name] = replace(case, model=model)
    return moved


NODES = node_cases()
SUITES = {
    "node": {name: case for name, case in NODES.items() if not case.is_too_new},
    "backdated": backdated(NODES),
    "simple": model_cases(),
}
CASES = {f"{suite}/{name}": cases[name] for suite, cases in SUITES.items() for name in sorted(cases)}

if __name__ == "__main__":
    for name, case in CASES.items():
        (Path(sys.argv[1]) / name.replace("/", "-")).write_bytes(case.model.SerializeToString())
