"""Seeded random graphs of views, arithmetic and reductions, with a dynamic size, against NumPy.

Each graph is drawn together with its values at two sizes, so NumPy both steers the drawing and gives the reference.
"""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node, make_tensor_value_info

import pumice

SIZES = (5, 7)  # primes that no fixed size shares, so an axis is dynamic exactly if it differs between the two
FIXED = (1, 2, 3, 4, 8, 12)
FAR = 2**40


class Drawing:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.values = [], [], {}
        shape = [self.pick(FIXED) for _ in range(self.random.integers(2, 5))]
        shape[self.random.integers(len(shape))] = "n"
        self.input = make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        self.values["x"] = [self.normal([n if size == "n" else size for size in shape]) for n in SIZES]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def constant(self, array):
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, operator, inputs, function, **attributes):
        """`function` takes the values of those inputs that are not constants."""
        name = f"v{len(self.nodes)}"
        self.nodes.append(make_node(operator, inputs, [name], **attributes))
        operands = [self.values[given] for given in inputs if given in self.values]
        self.values[name] = [np.asarray(function(*values)) for values in zip(*operands, strict=True)]
        return name

    def shape(self, name):
        """With -1 on dynamic axes."""
        return [a if a == b else -1 for a, b in zip(*(value.shape for value in self.values[name]), strict=True)]

    def axis(self, x):
        return int(self.random.integers(len(self.shape(x))))

    def partner(self, x, fits):
        pairs = {name: zip(self.values[x], values, strict=True) for name, values in self.values.items()}
        return self.pick([name for name, both in pairs.items() if all(fits(a.shape, b.shape) for a, b in both)])

    def unary(self, x):
        operator, function = self.pick([("Tanh", np.tanh), ("Neg", np.negative), ("Sin", np.sin), ("Abs", np.abs)])
        self.add(operator, [x], function)

    def binary(self, x):
        def broadcasts(a, b):
            return all(p == q or 1 in (p, q) for p, q in zip(a[::-1], b[::-1], strict=False))

        operator, function = self.pick(
            [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Max", np.maximum)]
        )
        self.add(operator, [x, self.partner(x, broadcasts)], function)

    def bias(self, x):
        bias = self.normal([self.pick([1, max(size, 1)]) for size in self.shape(x)])
        self.add("Add", [x, self.constant(bias)], lambda a: a + bias)

    def transpose(self, x):
        order = self.random.permutation(len(self.shape(x))).tolist()
        self.add("Transpose", [x], lambda a: a.transpose(order), perm=order)

    def reshape(self, x):
        rest, shape = int(np.gcd(*(value.size for value in self.values[x]))), [-1]
        for _ in range(self.random.integers(1, 4)):
            size = self.pick([size for size in FIXED if rest % size == 0])
            shape.insert(self.random.integers(len(shape) + 1), size)
            rest //= size
        self.add("Reshape", [x, self.constant(shape)], lambda a: a.reshape(shape))

    def slice(self, x):
        axis = self.axis(x)
        start, end, step = self.pick([(0, FAR, 2), (-1, -FAR, -1), (-1, FAR, 1), (0, 2, 1), (-3, FAR, 1)])
        cut = (slice(None),) * axis + (slice(start, end, step),)
        self.add("Slice", [x, *(self.constant([n]) for n in (start, end, axis, step))], lambda a: a[cut])

    def concat(self, x):
        axis = self.axis(x)
        other = self.partner(x, lambda a, b: len(a) == len(b) and a[:axis] + a[axis + 1 :] == b[:axis] + b[axis + 1 :])
        self.add("Concat", [x, other], lambda a, b: np.concatenate([a, b], axis), axis=axis)

    def pad(self, x):
        pads = self.random.choice([0, 0, 1, 2], (len(self.shape(x)), 2))
        self.add("Pad", [x, self.constant(pads.T.ravel())], lambda a: np.pad(a, pads))

    def gather(self, x):
        axis = self.axis(x)
        extent = self.values[x][0].shape[axis]
        indices = self.random.integers(-extent, extent, self.pick([(3,), (2, 2), (4,)]))
        self.add("Gather", [x, self.constant(indices)], lambda a: np.take(a, indices, axis), axis=axis)

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep = len(axes) == len(self.shape(x)) or self.random.random() < 0.7
        operator, function = self.pick([("ReduceMean", np.mean), ("ReduceMax", np.max)])
        self.add(
            operator, [x, self.constant(axes)], lambda a: function(a, tuple(axes), keepdims=keep), keepdims=int(keep)
        )

    def softmax(self, x):
        axis = self.axis(x)
        bounded = self.add("Tanh", [x], np.tanh)
        self.add("Softmax", [bounded], lambda a: np.exp(a) / np.exp(a).sum(axis, keepdims=True), axis=axis)

    def matmul(self, x):
        shape = self.shape(x)
        if shape[-1] > 0:
            weights = self.normal([shape[-1], self.pick(FIXED)]) / np.float32(shape[-1] ** 0.5)
            self.add("MatMul", [x, self.constant(weights)], lambda a: a @ weights)
        elif len(shape) > 1:
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            self.add("MatMul", [x, self.add("Transpose", [x], lambda a: a.transpose(order), perm=order)], np.matmul)

    def convolve(self, x):
        shape = self.shape(x)
        if len(shape) in (3, 4) and shape[1] > 0:
            weights = self.normal([self.pick(FIXED), shape[1]]) / np.float32(shape[1] ** 0.5)
            filters = self.constant(weights.reshape(weights.shape + (1,) * (len(shape) - 2)))
            self.add("Conv", [x, filters], lambda a: np.einsum("oc,nc...->no...", weights, a))

    def model(self, steps):
        kinds = [self.unary, self.bias, self.slice, self.concat, self.pad, self.gather, self.softmax, self.convolve]
        kinds += 2 * [self.transpose, self.reshape, self.reduce, self.matmul] + 4 * [self.binary]
        for _ in range(steps):
            modest = [name for name, (_, large) in self.values.items() if large.size < 4000 and large.ndim < 6]
            self.pick(kinds)(self.pick(modest[-3:] or ["x"]))
        used = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.values if name not in used or self.random.random() < 0.05]
        declared = [make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = onnx.helper.make_graph(self.nodes, "drawn", [self.input], declared, self.weights)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)]).SerializeToString()


def check(seed, device):
    drawing = Drawing(seed)
    model = pumice.load(drawing.model(steps=18), device=device)
    for run in range(len(SIZES)):
        scale = max(np.abs(values[run]).max() for values in drawing.values.values())
        for name, result in model.run({"x": drawing.values["x"][run]}).items():
            wanted = drawing.values[name][run]
            np.testing.assert_allclose(
                result, wanted, rtol=1e-4, atol=2e-5 * scale, strict=True, err_msg=f"seed {seed}"
            )


@pytest.mark.devices("cpu", "vulkan", "opencl")
def test_a_sample(device):
    for seed in range({"cpu": 400, "vulkan": 30, "opencl": 8}[device.split(":")[0]]):
        check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1400, 100))
def test_many(first, device):
    for seed in range(first, first + 100):
        check(seed, device)
