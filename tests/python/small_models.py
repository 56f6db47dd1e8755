"""Small models for the tests of the interfaces, and a way to call the command."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/model.onnx"
SEVEN = ROOT / "examples/digits/seven.npy"


def model_bytes(graph):
    header = '<ir_version: 10, opset_import: ["" : 20, "com.example" : 1]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


def identity(dtype, shape=None, input_name="x", output_name="y"):
    """With no shape, it takes any rank."""
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (onnx.helper.make_tensor_value_info(name, element, shape) for name in (input_name, output_name))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", [x.name], [y.name])], "identity", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 20)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


# The outputs are out of alphabetical order, and neither operator is commutative.
ARITHMETIC = model_bytes("""
    arithmetic (float[rows, 3] a, float[rows, 3] b) => (float[rows, 3] quotient, float[rows, 3] difference) {
        quotient = Div(a, b)
        difference = Sub(a, b)
    }""")
A = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
B = np.array([[2, 4, 8], [1, 2, 4]], np.float32)


def command(*arguments, status=0, **options):
    """Runs `pumice`. A run that succeeds says nothing on standard error, which covers Vulkan's validation too."""
    result = subprocess.run(["pumice", *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == status, result.stderr
    assert (result.stderr if status == 0 else result.stdout) == ""
    return result.stdout if status == 0 else result.stderr
