"""The backend tests that come with the `onnx` package. As a script, it writes their models to a folder."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

DATA = Path(DATA_DIR)


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    data_sets: list  # of (inputs, outputs)
    rtol: float
    atol: float

    @property
    def is_plain(self):
        """Whether all inputs and outputs are tensors of NumPy's own real types."""
        graph = self.model.graph
        codes = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
        return all(0 < code <= onnx.TensorProto.UINT64 and code != onnx.TensorProto.STRING for code in codes)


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


NODES = node_cases()
SUITES = {"node": NODES, "simple": model_cases()}
CASES = {f"{suite}/{name}": cases[name] for suite, cases in SUITES.items() for name in sorted(cases)}

if __name__ == "__main__":
    for name, case in CASES.items():
        (Path(sys.argv[1]) / name.replace("/", "-")).write_bytes(case.model.SerializeToString())
