"""Loops whose iterations the host counts. A GPU does those in pairs, and then the odd one that may be left."""

import numpy as np
import pytest

import pumice
from graphs import reference
from test_onnx_ml import always_on_a_gpu
from test_onnx_operators import build

pytestmark = always_on_a_gpu

# From the carried values a and b, and the step's input e, each makes the next ones and the step's output.
BODIES = {
    "swapped": "a1 = Identity(b) b1 = Identity(a) out = Add(a, e)",
    "each from the other": "s = Add(a, b) a1 = Tanh(s) d = Sub(a, a1) b1 = Mul(d, e) out = Identity(b1)",
    "one stays": "s = Mul(a, b) t = Add(s, e) a1 = Tanh(t) b1 = Identity(b) out = Identity(a)",
    "one value twice": "s = Sub(a, b) t = Add(s, e) a1 = Cos(t) b1 = Identity(a1) out = Neg(b)",
    "whole rows": "s = Add(a, e) a1 = Softmax(s) c = CumSum(a1, one) b1 = Softmax(c) out = Add(b, b1)",
    "a cell": "p = MatMul(e, w) q = MatMul(a, w) s = Add(p, q) a1 = Tanh(s) b1 = Add(b, a1) out = Sigmoid(a1)",
}


def scanning(name, steps, rows):
    value = f"float[{rows},8]"
    body = f"g ({value} a, {value} b, {value} e) => ({value} a1, {value} b1, {value} out) {{ {BODIES[name]} }}"
    inputs = f"{value} x, {value} z, float[{steps},{rows},8] es"
    scan = f"y, y1, y2 = Scan <num_scan_inputs = 1, body = {body}> (x, z, es)"
    return build(inputs, scan, one=1, w=(8, 8)).SerializeToString()


def check_scan(model, source, steps, rows):
    random = np.random.default_rng(steps)
    shapes = {"x": (rows, 8), "z": (rows, 8), "es": (steps, rows, 8)}
    feed = {name: random.standard_normal(shape, "f") for name, shape in shapes.items()}
    for (name, actual), expected in zip(model.run(feed).items(), reference(source, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=f"{name}, {steps}", strict=True)


# Values of an open size may be large, and so are updated in place where they can be.
@pytest.mark.parametrize("rows", [3, "n"])
@pytest.mark.parametrize("name", BODIES)
def test_any_number_of_steps(device, name, rows):
    source = scanning(name, "t", rows)
    model = pumice.load(source, device)
    for steps in (1, 2, 5, 6):
        check_scan(model, source, steps, 3)


@pytest.mark.parametrize("steps", [100, 101])
@pytest.mark.parametrize("name", ["swapped", "each from the other"])
def test_a_known_number_of_steps(device, name, steps):
    source = scanning(name, steps, 3)
    check_scan(pumice.load(source, device), source, steps, 3)


def test_a_stack_of_few_steps_is_written_once(device):
    """JAX fills it by an update for each step, which unrolling turns into concatenations."""
    row, stack, index = "tensor<1x4xf32>", "tensor<6x4xf32>", "tensor<i32>"
    text = f"""func.func @main(%x: {row}) -> {stack} {{
      %empty = stablehlo.constant dense<0.0> : {stack}
      %zero = stablehlo.constant dense<0> : {index}
      %one = stablehlo.constant dense<1> : {index}
      %end = stablehlo.constant dense<5> : {index}
      %0:3 = stablehlo.while(%i = %zero, %h = %x, %hs = %empty) : {index}, {row}, {stack}
      cond {{
        %more = stablehlo.compare LT, %i, %end : ({index}, {index}) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      }} do {{
        %twice = stablehlo.add %h, %h : {row}
        %all = stablehlo.dynamic_update_slice %hs, %twice, %i, %zero : ({stack}, {row}, {index}, {index}) -> {stack}
        %next = stablehlo.add %i, %one : {index}
        stablehlo.return %next, %twice, %all : {index}, {row}, {stack}
      }}
      return %0#2 : {stack}
    }}"""
    model, x = pumice.load(text.encode(), device), np.float32([[1, -2, 3, 5]])
    np.testing.assert_array_equal(model(x), np.float32([[2], [4], [8], [16], [32], [0]]) * x, strict=True)
    assert model._dump().count("= concat") == 1
