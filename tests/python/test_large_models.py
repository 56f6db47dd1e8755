"""Loading needs memory in line with the model, however its weights are laid out."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

DEPTH = 2050  # not a multiple of any tile
# The peak of resident memory that loading and running add. The peak that getrusage gives is inherited through exec.
MEASURE = """
import pathlib, re, sys, numpy as np, pumice
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
before = peak()
model = pumice.load("model.onnx", "cpu://?threads=2")
np.savez("outputs.npz", **model.run(np.load("x.npy")))
print(peak() - before)
"""


@pytest.mark.parametrize("megabytes", [300, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("operator", "dtype"), [("MatMul", "float32"), ("MatMul", "float16"), ("Gemm", "float32"), ("Gather", "float32")]
)
def test_one_large_external_weight_is_not_in_memory_twice(tmp_path, operator, dtype, megabytes, record_property):
    width = (megabytes << 20) // DEPTH // np.dtype(dtype).itemsize
    shape = (DEPTH, width) if operator == "MatMul" else (width, DEPTH)
    pattern = np.random.default_rng(0).integers(-3, 4, sum(shape)).astype(dtype)
    weights = np.lib.stride_tricks.sliding_window_view(pattern, shape[1])[: shape[0]]  # each row is the last, shifted
    with (tmp_path / "weights").open("wb") as file:
        file.writelines(row.data for row in weights)
    picked = [0, 1000, DEPTH - 1]
    x = np.array([0, width // 2, width - 1]) if operator == "Gather" else np.eye(DEPTH, dtype=dtype)[picked]
    np.save(tmp_path / "x.npy", x)

    code = helper.np_dtype_to_tensor_dtype
    tensor = TensorProto(name="w", data_type=code(weights.dtype), dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="weights")
    options = {"transB": 1} if operator == "Gemm" else {}
    node = helper.make_node(operator, ["w", "x"] if operator == "Gather" else ["x", "w"], ["y"], **options)
    ports = [helper.make_tensor_value_info("x", code(x.dtype), x.shape)], [onnx.ValueInfoProto(name="y")]
    graph = helper.make_graph([node], "g", *ports, [tensor])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), tmp_path / "model.onnx")
    try:
        ratio = int(subprocess.check_output([sys.executable, "-c", MEASURE], cwd=tmp_path)) / weights.nbytes
    finally:
        (tmp_path / "weights").unlink()

    expected = weights[x] if operator == "Gather" else (weights.T if operator == "Gemm" else weights)[picked]
    np.testing.assert_array_equal(np.load(tmp_path / "outputs.npz")["y"], expected)
    record_property("ratio", ratio)
    assert ratio < 1.3
