"""Seeded random graphs with dynamic sizes, on every driver and with passes on and off, against ONNX's own evaluator.

Each node is evaluated at several sizes as it is drawn, which both steers the drawing and gives the reference.
"""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_node, make_tensor_value_info, np_dtype_to_tensor_dtype
from onnx.reference import ReferenceEvaluator

import pumice
from graphs import is_emulated, with_options
from module_files import assert_serves, is_stored_as_graphs, outcome

OPSET = 21
CALLS = ({"n": 5, "m": 7}, {"n": 1, "m": 2}, {"n": 34, "m": 1})
FIXED = (1, 2, 3, 4, 8, 12)
FAR = 2**40


class Drawing:
    """Every step is continuous in the input, so that no rounding can tip a result."""

    RANKS = (2, 5)

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        shape = [self.pick(FIXED) for _ in range(self.random.integers(*self.RANKS))]
        for name in "mn"[self.random.integers(2) :]:
            shape[self.random.integers(len(shape))] = name
        self.input = make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        self.calls = [{"x": self.normal([sizes.get(size, size) for size in shape])} for sizes in CALLS]
        self.drawn = ["x"]

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def normal(self, shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def name_of(self, operand):
        """What is not a name becomes a weight."""
        if isinstance(operand, str):
            return operand
        name, array = f"c{len(self.weights)}", np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        self.weights.append(onnx.numpy_helper.from_array(array, name))
        for values in self.calls:
            values[name] = array
        return name

    def add(self, operator, *operands, outputs=1, **attributes):
        inputs = [self.name_of(operand) for operand in operands]
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(make_node(operator, inputs, names, **attributes))
        evaluator = ReferenceEvaluator(self.nodes[-1], opsets={"": OPSET})
        for values in self.calls:
            values.update(zip(names, self.evaluate(evaluator, {name: values[name] for name in inputs}), strict=True))
        self.drawn += [name for name in names if self.may_follow(name)]
        return names[0]

    def evaluate(self, evaluator, feed):
        return map(np.asarray, evaluator.run(None, feed))

    def may_follow(self, name):
        """Whether later nodes may be drawn from this value."""
        return self.dtype(name) == np.float32

    def dtype(self, name):
        return self.calls[0][name].dtype

    def shapes(self, name):
        return [values[name].shape for values in self.calls]

    def shape(self, name):
        """With -1 on dynamic axes."""
        return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*self.shapes(name), strict=True)]

    def axis(self, x):
        return int(self.random.integers(len(self.shape(x))))

    def shortest(self, x, axis):
        return min(shape[axis] for shape in self.shapes(x))

    def partner(self, x, fits):
        alike = [name for name in self.drawn if self.dtype(name) == self.dtype(x)]
        return self.pick([name for name in alike if all(map(fits, self.shapes(x), self.shapes(name)))])

    def broadcast_partner(self, x):
        def broadcasts(a, b):
            pairs = list(zip(a[::-1], b[::-1], strict=False))
            return all(p == q or 1 in (p, q) for p, q in pairs) and np.prod(np.broadcast_shapes(a, b)) < 20000

        return self.partner(x, lambda a, b: a == b or broadcasts(a, b))

    def unary(self, x):
        self.add(self.pick(["Tanh", "Neg", "Sin", "Abs", "Relu", "Sigmoid", "Erf", "HardSigmoid", "Softsign"]), x)

    def binary(self, x):
        self.add(self.pick(["Add", "Sub", "Mul", "Max", "Min"]), x, self.broadcast_partner(x))

    def choose(self, x):
        other = self.broadcast_partner(x)
        self.add("Where", self.add("Less", x, other), other, x)

    def bias(self, x):
        self.add(self.pick(["Add", "Mul"]), x, self.normal([self.pick([1, max(size, 1)]) for size in self.shape(x)]))

    def positions(self, x):
        """Shape arithmetic, and integers that need all of their 64 bits."""
        count = self.add("Gather", self.add("Shape", x), -1)
        hashes = self.add("Mod", self.add("Mul", self.add("Range", 0, count, 1), -(FAR + 12345)), 5)
        self.add("Add", x, self.add("Cast", hashes, to=onnx.TensorProto.FLOAT))

    def expand(self, x):
        self.add("Expand", x, self.add("Shape", self.broadcast_partner(x)))

    def tile(self, x):
        self.add("Tile", x, 1 + np.eye(len(self.shape(x)), dtype=np.int64)[self.axis(x)])

    def transpose(self, x):
        self.add("Transpose", x, perm=self.random.permutation(len(self.shape(x))).tolist())

    def reshape(self, x):
        rest, shape = int(np.gcd.reduce([np.prod(shape) for shape in self.shapes(x)])), [-1]
        for _ in range(self.random.integers(1, 4)):
            size = self.pick([size for size in FIXED if rest % size == 0])
            shape.insert(self.random.integers(len(shape) + 1), size)
            rest //= size
        self.add("Reshape", x, shape)

    def slice(self, x):
        start, end, step = self.pick([(0, FAR, 2), (-1, -FAR, -1), (-1, FAR, 1), (0, 2, 1), (-3, FAR, 1)])
        self.add("Slice", x, [start], [end], [self.axis(x)], [step])

    def split(self, x):
        axis = self.axis(x)
        if all(shape[axis] % 2 == 0 for shape in self.shapes(x)):
            self.add("Split", x, outputs=2, axis=axis, num_outputs=2)

    def concat(self, x):
        axis = self.axis(x)
        other = self.partner(x, lambda a, b: len(a) == len(b) and a[:axis] + a[axis + 1 :] == b[:axis] + b[axis + 1 :])
        self.add("Concat", x, other, axis=axis)

    def pad(self, x):
        self.add(
            "Pad", x, self.random.choice([0, 0, 1, 2], 2 * len(self.shape(x))), mode=self.pick(["constant", "edge"])
        )

    def gather(self, x):
        axis = self.axis(x)
        extent = self.shortest(x, axis)
        self.add("Gather", x, self.random.integers(-extent, extent, self.pick([(3,), (2, 2), (4,)])), axis=axis)

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep = len(axes) == len(self.shape(x)) or self.random.random() < 0.7
        self.add(self.pick(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"]), x, axes, keepdims=int(keep))

    def running_sum(self, x):
        self.add("CumSum", x, self.axis(x), reverse=self.pick([0, 1]))

    def largest(self, x):
        axis = self.axis(x)
        self.add("TopK", x, [min(2, self.shortest(x, axis))], outputs=2, axis=axis)

    def softmax(self, x):
        self.add(self.pick(["Softmax", "LogSoftmax"]), self.add("Tanh", x), axis=self.axis(x))

    def norm(self, x):
        self.add("LayerNormalization", x, self.normal([max(self.shape(x)[-1], 1)]), epsilon=0.5)

    def swapped(self, x):
        rank = len(self.shape(x))
        return self.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])

    def matmul(self, x):
        shape = self.shape(x)
        if shape[-1] > 0:
            self.add("MatMul", x, self.normal([shape[-1], self.pick(FIXED)]) / np.float32(shape[-1] ** 0.5))
        elif len(shape) > 1 and all(shape[-2] <= 64 for shape in self.shapes(x)):
            self.add("MatMul", x, self.swapped(x))

    def attend(self, x):
        if len(self.shape(x)) > 1 and all(max(shape[-2:]) <= 64 for shape in self.shapes(x)):
            keys = self.add("Tanh", x)
            scores = self.add("Mul", self.add("MatMul", keys, self.swapped(keys)), 0.25)
            self.add("MatMul", self.add("Softmax", scores), x)
            del self.drawn[-4:-1]  # so that nothing else uses the scores, which would keep them from fusing

    def window(self, x):
        spatial = len(self.shape(x)) - 2
        sizes = [self.pick([1, 3]) for _ in range(spatial)]
        strides = [self.pick([1, 1, 2]) for _ in range(spatial)]
        return {"kernel_shape": sizes, "strides": strides, "pads": [size // 2 for size in 2 * sizes]}

    def convolve(self, x):
        shape = self.shape(x)
        if len(shape) in (3, 4) and shape[1] > 0:
            window, groups = self.window(x), self.pick([1, 1, shape[1]])
            weights = self.normal(
                [groups * self.pick(FIXED[: 6 if groups == 1 else 2]), shape[1] // groups, *window["kernel_shape"]]
            )
            self.add(
                "Conv",
                x,
                weights / np.float32(weights[0].size ** 0.5),
                self.normal(len(weights)),
                group=groups,
                **window,
            )

    def pool(self, x):
        if len(self.shape(x)) in (3, 4) and all(np.prod(shape) < 600 for shape in self.shapes(x)):  # slow to evaluate
            self.add("AveragePool", x, count_include_pad=self.pick([0, 1]), **self.window(x))

    def kinds(self):
        kinds = [self.unary, self.choose, self.bias, self.positions, self.expand, self.tile, self.slice, self.split]
        kinds += [self.concat, self.pad, self.gather, self.running_sum, self.largest, self.softmax, self.norm]
        kinds += [self.attend, self.pool]
        return kinds + 2 * [self.transpose, self.reshape, self.reduce, self.matmul, self.convolve] + 4 * [self.binary]

    def model(self, steps):
        for _ in range(steps):
            modest = [
                x for x in self.drawn if all(np.prod(shape) < 6000 and len(shape) < 6 for shape in self.shapes(x))
            ]
            self.pick(self.kinds())(self.pick(modest[-3:] or ["x"]))
        used = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.drawn if name not in used or self.random.random() < 0.05]
        declared = [make_tensor_value_info(name, np_dtype_to_tensor_dtype(self.dtype(name)), None) for name in outputs]
        graph = onnx.helper.make_graph(self.nodes, "drawn", [self.input], declared, self.weights)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)]).SerializeToString()

    def assert_matches(self, result, name, values):
        scale = max(np.abs(values[name]).max() for name in self.drawn)
        np.testing.assert_allclose(result, values[name], rtol=1e-4, atol=2e-5 * scale, strict=True, err_msg=name)

    def may_fall_back(self, name):
        return False


class ImageDrawing(Drawing):
    """Reshapes and norms between convolutions, through which channels have to stay last."""

    RANKS = (3, 5)

    def reshape_back(self, x):
        self.add("Reshape", x, self.add("Shape", self.partner(x, lambda a, b: np.prod(a) == np.prod(b))))

    def kinds(self):
        if len(self.nodes) == 0 and self.shape("x")[1] > 0:
            return [self.convolve]
        kinds = [self.convolve, self.transpose, self.unary, self.bias, self.choose, self.softmax, self.concat]
        return kinds + 2 * [self.reshape_back, self.reduce, self.binary] + 4 * [self.reshape]


class TypedDrawing(Drawing):
    """Every element type. Integers wrap, and floats hold small whole numbers, so that every result is exact."""

    FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
    INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
    SMALL = ("int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
    SMALL += ("float8_e5m2fnuz", "float8_e8m0fnu")

    def __init__(self, seed):
        super().__init__(seed)
        dtype = self.pick(self.types())
        self.input.type.tensor_type.elem_type = np_dtype_to_tensor_dtype(dtype)
        self.calls = [{"x": self.numbers(values["x"].shape, dtype)} for values in self.calls]

    def types(self):
        return (*self.FLOATS, *self.INTEGERS, np.dtype(bool))

    def numbers(self, shape, dtype):
        """Integers are of every length."""
        if dtype in self.FLOATS:
            return self.random.integers(-9, 10, shape).astype(dtype)
        bits = self.random.integers(-(2**63), 2**63, shape) >> self.random.choice([0, 31, 48, 60, 61], shape)
        return np.asarray(bits % 2 if dtype == np.bool_ else bits).astype(dtype)

    def evaluate(self, evaluator, feed):
        """Floats are summed in f64, where NumPy would round each partial sum."""
        floats = [x.dtype for x in feed.values() if x.dtype in self.FLOATS]
        if not floats or self.nodes[-1].op_type == "Cast":
            return super().evaluate(evaluator, feed)
        wide = {name: x.astype(np.float64) if x.dtype in self.FLOATS else x for name, x in feed.items()}
        with np.errstate(over="ignore"):
            return [y.astype(floats[0]) if y.dtype == np.float64 else y for y in super().evaluate(evaluator, wide)]

    def may_follow(self, name):
        return self.dtype(name) in self.types() and self.calls[0][name].ndim > 0

    def step(self, operator, *operands, **attributes):
        """A node whose result no other than the next may use."""
        name = self.add(operator, *operands, **attributes)
        self.drawn = [other for other in self.drawn if other != name]
        return name

    def number(self, value, x):
        return np.array(value, self.dtype(x))

    def compute(self, operator, x, *operands, **attributes):
        """Keeps floats to numbers that bf16 has."""
        if self.dtype(x) in self.FLOATS:
            result = self.step(operator, x, *operands, **attributes)
            self.add("Min", self.step("Max", result, self.number(-100, x)), self.number(100, x))
        elif self.dtype(x) in self.INTEGERS:
            self.add(operator, x, *operands, **attributes)

    def operand(self, x):
        if self.random.random() < 0.5:
            return self.broadcast_partner(x)
        return self.numbers(self.pick([[], [max(self.shape(x)[-1], 1)]]), self.dtype(x))

    def binary(self, x):
        if self.dtype(x) == np.bool_:
            self.add(self.pick(["And", "Or", "Xor"]), x, self.operand(x))
            return
        bitwise = ["BitwiseAnd", "BitwiseOr", "BitwiseXor"] if self.dtype(x) in self.INTEGERS else []
        self.compute(self.pick(["Add", "Sub", "Mul", "Max", "Min", *bitwise]), x, self.operand(x))

    def divide(self, x):
        divisor = self.pick([2, 3, 5, 7, 16, 100]) * self.pick([1, 1 if self.dtype(x).kind == "u" else -1])
        if self.dtype(x) in self.INTEGERS:
            operator, attributes = self.pick([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
            self.add(operator, x, self.number(divisor, x), **attributes)
        elif self.dtype(x) in self.FLOATS:
            self.add("Floor", self.step("Div", x, self.number(divisor, x)))

    def choose(self, x):
        other = self.name_of(self.operand(x))
        test = "Equal" if self.dtype(x) == np.bool_ else self.pick(["Less", "GreaterOrEqual", "Equal"])
        self.add("Where", self.step(test, x, other), other, x)

    def cast(self, x):
        dtype = self.pick(self.types())
        if self.dtype(x) in self.INTEGERS and dtype in self.FLOATS:
            x = self.step("Mod", x, self.number(101, x), fmod=1)
        elif self.dtype(x) in self.FLOATS and dtype.kind == "u":
            x = self.step("Abs", x)
        self.add("Cast", x, to=np_dtype_to_tensor_dtype(dtype))

    def through_a_small_type(self, x):
        """With 1s and 2s, or 0s and 1s where the type has no 2."""
        small = np.dtype(getattr(ml_dtypes, self.pick(self.SMALL)))
        ones = self.step("Cast", self.step("Cast", x, to=onnx.TensorProto.BOOL), to=onnx.TensorProto.FLOAT)
        numbers = self.step("Add", ones, 0.0 if small == ml_dtypes.int2 else 1.0)
        narrow = self.step("Cast", numbers, to=np_dtype_to_tensor_dtype(small))
        moved = self.step("Transpose", narrow, perm=self.random.permutation(len(self.shape(x))).tolist())
        self.add("Cast", moved, to=onnx.TensorProto.FLOAT)

    def reduce(self, x):
        self.compute(self.pick(["ReduceSum", "ReduceMax", "ReduceMin"]), x, [self.axis(x)])

    def running_sum(self, x):
        self.compute("CumSum", x, self.axis(x), reverse=self.pick([0, 1]))

    def place_of_largest(self, x):
        if self.dtype(x) != np.bool_:
            self.add(self.pick(["ArgMax", "ArgMin"]), x, axis=self.axis(x))

    def matmul(self, x):
        if (depth := self.shape(x)[-1]) > 0:
            self.compute("MatMul", x, self.numbers([depth, self.pick(FIXED)], self.dtype(x)))

    def kinds(self):
        kinds = [self.expand, self.tile, self.slice, self.split, self.concat, self.pad, self.gather, self.transpose]
        kinds += [self.reshape, self.choose, self.reduce, self.running_sum, self.place_of_largest, self.matmul]
        return [*kinds, self.through_a_small_type, *2 * [self.divide], *4 * [self.binary, self.cast]]

    def assert_matches(self, result, name, values):
        np.testing.assert_array_equal(result, values[name], strict=True, err_msg=name)

    def may_fall_back(self, name):
        """Not every GPU has f64, and kernels compute sizes in 32 bits, where a product of a shape may need 64."""
        sizes = set()
        for node in self.nodes:
            data = node.input[:1] if node.op_type == "Expand" else node.input
            if node.op_type == "Shape" or sizes & set(data):
                sizes.update(node.output)
        return name in sizes or any(x.dtype == np.float64 for x in self.calls[0].values())


def check(seeds, device, options, style=Drawing):
    for seed in seeds:
        print(f"{style.__name__}({seed})")  # which pytest shows after a failure of any kind
        drawing = style(seed)
        model = pumice.load(drawing.model(steps=14), device=with_options(device, options))
        for values in drawing.calls:
            for name, result in model.run({"x": values["x"]}).items():
                drawing.assert_matches(result, name, values)
        assert [name for name in model.stats()["cpu_fallbacks"] if not drawing.may_fall_back(name)] == []


def check_module(seed, path):
    """At sizes that the graph was not drawn for, so that slices are clamped, axes broadcast and tensors are empty."""
    drawing = (Drawing, ImageDrawing, TypedDrawing)[seed % 3](seed)
    print(f"{type(drawing).__name__}({seed})")
    source = pumice.load(drawing.model(steps=14), "cpu")
    source.save(path)
    assert is_stored_as_graphs(path)
    module = pumice.load(path, "cpu")
    declared = [size.dim_param or size.dim_value for size in drawing.input.type.tensor_type.shape.dim]
    lengths = [[0, 1, 2, 3, 5, 9] if isinstance(size, str) else [size] for size in declared]
    served = 0
    for shape in itertools.product(*lengths):
        x = drawing.numbers(shape, drawing.dtype("x")) if seed % 3 == 2 else drawing.normal(shape)
        if (expected := outcome(source, {"x": x})) is not None:
            served += 1
            assert_serves(module, {"x": x}, expected)
    return served


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(30, 1560, 30))])
def test_a_module_serves_every_size_that_its_source_does(first, tmp_path):
    assert sum(check_module(seed, tmp_path / "m.pumice") for seed in range(first, first + 30)) > 100


OPTIONS = ["", "passes=0", "passes=0&fusion=0&packing=0", "checked=1"]


@pytest.mark.parametrize(
    ("device", "options"),
    [*itertools.product(["cpu", "vulkan", "swiftshader"], OPTIONS), ("opencl", "")],  # PoCL is slow to build kernels
    indirect=["device"],
)
def test_a_sample(options, device):
    count = {"cpu": 60, "vulkan": 2, "opencl": 1}[device.split(":")[0]]
    first = count * OPTIONS.index(options)
    check(range(first, first + count), device, options)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_reshapes_between_convolutions(count, device):
    check(range(count), device, "", ImageDrawing)


def test_a_sample_of_every_type(device):
    check(range({"cpu": 100, "vulkan": 3, "opencl": 1}[device.split(":")[0]]), device, "", TypedDrawing)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 3000, 25))
def test_many(first, device):
    """2,000 graphs in all, or one in 25 of them on a software GPU. Three parts in four have every type."""
    part = first // 50
    options = OPTIONS[part // 8 % 4] if part % 8 < 2 else ""
    style = TypedDrawing if part % 4 else Drawing
    check(range(first, first + (1 if is_emulated(device) else 25)), device, options, style)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("options", OPTIONS)
def test_many_more_of_floats(options, device):
    check(range(3000, 4000), device, options)
