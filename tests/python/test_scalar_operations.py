"""Each scalar operation and type over edge values, with each operand both variable and constant.

Drivers simplify arithmetic on constants, and that is where they go wrong. Integers are checked against Python's own,
and floats against NumPy's f64.
"""

import math
import operator
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import pumice
from graphs import is_emulated

BOOL = np.dtype(bool)
FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = (*FLOATS, *INTEGERS)


def edges(dtype):
    """Only f16 has subnormals here, since GPUs may flush the others."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        least = info.smallest_subnormal if dtype == np.float16 else info.smallest_normal
        plain = [0.0, -0.0, 1, -1, 2, 0.5, -2.5, 3, 7, -21, 0.1, 100]
        return np.array([*plain, least, info.max, info.min, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    plain = [0, 1, -1, 2, -2, 5, -5, 7, -21, info.bits - 1, info.bits, 2 ** (info.bits // 2), 2 ** (info.bits // 2) + 1]
    return wrapped([*plain, info.max, info.max // 2 + 1, -info.max, -info.max - 1], dtype)


def wrapped(numbers, dtype):
    return np.array([int(n) % 2**64 for n in numbers], np.uint64).astype(dtype)


def quotient(a, b):
    return int(Fraction(a, b)) if b else 0


COMPARISONS = {"Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le}
SUMS = {"Neg": operator.neg, "Abs": abs, "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
OF_BOOLS = {"Not": operator.not_, "And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Equal": operator.eq}
OF_INTEGERS = {
    **SUMS,
    **COMPARISONS,
    "Div": quotient,
    "Mod": lambda a, b: a % b if b else 0,
    "Mod fmod": lambda a, b: a - quotient(a, b) * b if b else 0,
    "Min": min,
    "Max": max,
    "BitwiseNot": operator.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "BitShift LEFT": lambda a, b: a << (b if 0 <= b < 64 else 64),
    "BitShift RIGHT": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
OF_FLOATS = {
    **SUMS,
    **COMPARISONS,
    **{name: getattr(np, name.lower()) for name in ("Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos")},
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Div": np.divide,
    "Mod fmod": np.fmod,
    "Min": np.minimum,
    "Max": np.maximum,
    "Pow": np.power,
    "atan2": np.arctan2,
}
UNARY = {"Neg", "Abs", "Not", "BitwiseNot", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf"}
ATTRIBUTES = {"Mod fmod": {"fmod": 1}, **{f"BitShift {way}": {"direction": way} for way in ("LEFT", "RIGHT")}}

# The relative error that a function may have in f32, as in test_numerics.py. All else is exact.
ERRORS = {"Sqrt": 3e-7, "Exp": 2e-5, "Log": 2e-6, "Pow": 2e-5}
ERRORS |= dict.fromkeys(("Sin", "Cos", "Tanh", "Erf", "atan2"), 1e-6)


def expected_of(name, operands):
    dtype = operands[0].dtype
    if dtype in FLOATS:
        with np.errstate(all="ignore"):
            result = np.asarray(OF_FLOATS[name](*(x.astype(np.float64) for x in operands)))
            return result if result.dtype == BOOL else result.astype(dtype)
    columns = (x.ravel().tolist() for x in np.broadcast_arrays(*operands))
    results = list(map((OF_BOOLS if dtype == BOOL else OF_INTEGERS)[name], *columns))
    return wrapped(results, BOOL if name in COMPARISONS else dtype)


def onnx_model(nodes, inputs, constants):
    """Each node is (operator, operands, attributes), and gives an output."""
    graph = helper.make_graph(
        [helper.make_node(kind, names, [f"y{i}"], **more) for i, (kind, names, more) in enumerate(nodes)],
        "sweep",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(f"y{i}") for i in range(len(nodes))],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 26)]).SerializeToString()


def stablehlo_model(name, calls, inputs, constants):
    """For the one operation that ONNX lacks."""
    element = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}[inputs["x"].dtype.name]
    types = {key: f"tensor<{len(inputs.get(key, inputs['x']))}x{element}>" for key in (*inputs, *constants)}
    bits = {key: f"0x{x.view(f'u{x.itemsize}'):0{2 * x.itemsize}X}" for key, x in constants.items()}
    lines = [f"%{key} = stablehlo.constant dense<{bits[key]}> : {types[key]}" for key in constants]
    lines += [f"%y{i} = stablehlo.{name} %{a}, %{b} : {types[a]}" for i, (a, b) in enumerate(calls)]
    results = ", ".join(types[a] for a, _ in calls)
    lines.append(f"return {', '.join(f'%y{i}' for i in range(len(calls)))} : {results}")
    parameters = ", ".join(f"%{key}: {types[key]}" for key in inputs)
    return "\n".join([f"func.func @main({parameters}) -> ({results}) {{", *lines, "}"]).encode()


def differences(result, expected, error=0.0, has_signed_zeros=True):
    assert (result.dtype, result.size) == (expected.dtype, expected.size)
    if expected.dtype not in FLOATS:
        return result.ravel() != expected.ravel()
    info = ml_dtypes.finfo(expected.dtype)
    y, wanted = (x.ravel().astype(np.float64) for x in (result, expected))
    relative = error and (max(error, float(info.eps)) if info.bits < 64 else 4 * float(info.eps))
    flushed = float(info.smallest_normal) if expected.dtype != np.float16 else error and float(info.smallest_subnormal)
    with np.errstate(all="ignore"):
        is_near = np.isclose(y, wanted, relative, 0, equal_nan=True) | (np.maximum(abs(y), abs(wanted)) <= flushed)
    return ~is_near | (has_signed_zeros & (wanted == 0) & (np.signbit(y) != np.signbit(wanted)))


def faults_in(results, calls, tensors, expected, **allowances):
    faults = []
    for result, call in zip(results, calls, strict=True):
        operands = [x.ravel() for x in np.broadcast_arrays(*(tensors[name] for name in call))]
        wanted = expected(operands)
        for i in np.flatnonzero(differences(result, wanted, **allowances)):
            given = ", ".join(
                f"{'constant ' * name.startswith('c')}{x[i]}" for name, x in zip(call, operands, strict=True)
            )
            faults.append(f"({given}) gives {result.flat[i]}, not {wanted[i]}")
    return faults


def constants_for(dtype, device):
    """A software GPU takes long over each kernel, and so gets zero and two others."""
    values = edges(dtype)
    others = range(1, len(values))
    chosen = random.Random(dtype.name).sample(others, min(2, len(others))) if is_emulated(device) else others
    return {f"c{i}": values[i] for i in (0, *chosen)}


def outputs_of(source, device, inputs):
    results = pumice.load(source, device).run(*inputs.values())
    return list(results.values())


def cases(pairs, always):
    """Outside --all, a GPU runs those that have been seen to go wrong."""
    return [
        pytest.param(
            *pair,
            device,
            id=f"{pair[0]}-{pair[1]}-{device}",
            marks=() if device == "cpu" or tuple(map(str, pair)) in always else pytest.mark.slow,
        )
        for pair in pairs
        for device in ("cpu", "vulkan", "swiftshader", "opencl")
    ]


OPERATIONS = [
    (name, dtype)
    for table, dtypes in ((OF_BOOLS, [BOOL]), (OF_INTEGERS, INTEGERS), (OF_FLOATS, FLOATS))
    for name in table
    for dtype in dtypes
]


@pytest.mark.parametrize(
    ("name", "dtype", "device"),
    cases(OPERATIONS, {("Div", "float32"), ("Mul", "float32"), ("Mod", "int64")}),
    indirect=["device"],
)
def test_operation(name, dtype, device):
    inputs, constants = {"x": edges(dtype)}, constants_for(dtype, device)
    if name in UNARY:
        calls = [("x",), *((c,) for c in constants)]
    else:
        inputs["a"], inputs["b"] = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
        calls = [("a", "b"), ("x", "x"), *(call for c in constants for call in (("x", c), (c, "x")))]
    if name == "atan2":
        source = stablehlo_model(name, calls, inputs, constants)
    else:
        source = onnx_model([(name.split()[0], call, ATTRIBUTES.get(name, {})) for call in calls], inputs, constants)
    faults = faults_in(
        outputs_of(source, device, inputs),
        calls,
        inputs | constants,
        lambda operands: expected_of(name, operands),
        error=ERRORS.get(name, 0.0),
        has_signed_zeros=name not in ("Min", "Max"),  # C leaves open which of two zeros these give
    )
    assert not faults, "\n".join(faults[:12])


@pytest.mark.parametrize(
    ("name", "dtype", "device"), cases([("Where", dtype) for dtype in (*NUMBERS, BOOL)], set()), indirect=["device"]
)
def test_selection(name, dtype, device):
    x, constants = np.repeat(edges(dtype), 2), constants_for(dtype, device)
    inputs = {"if": np.arange(x.size) % 2 == 0, "x": x, "z": x[::-1].copy()}
    calls = [("if", "x", "z"), *(call for c in constants for call in (("if", "x", c), ("if", c, "x"), ("if", c, "c0")))]
    source = onnx_model([(name, call, {}) for call in calls], inputs, constants)
    faults = faults_in(outputs_of(source, device, inputs), calls, inputs | constants, lambda x: np.where(*x))
    assert not faults, "\n".join(faults[:12])


def nearest(number, dtype):
    """Rounds an exact number once."""
    if number == 0 or not math.isfinite(number):
        return number
    info = ml_dtypes.finfo(dtype)
    exponent = (abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]) - 1
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(Fraction(number)) / step) * step
    return math.copysign(math.inf if size > float(info.max) else float(size), number)


def converted(x, dtype):
    numbers = (x.astype(np.float64) if x.dtype in FLOATS else x).tolist()
    if dtype == BOOL:
        return np.array([n != 0 for n in numbers])
    if dtype in FLOATS:
        return np.array([nearest(n, dtype) for n in numbers], np.float64).astype(dtype)
    info = np.iinfo(dtype)
    if x.dtype in FLOATS:
        numbers = [0 if math.isnan(n) else min(max(n, info.min), info.max) for n in numbers]
    return wrapped(numbers, dtype)


def cast_edges(dtype):
    """The edges, the ends of each integer type, and both sides of ties for each float type."""
    if dtype == BOOL:
        return edges(dtype)
    ends = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
    ties = [(2**bits + odd) * 2**shift for bits in (8, 11, 24, 53) for odd in (1, 3) for shift in (0, 5, 20, 38, 54)]
    if dtype in INTEGERS:
        numbers = wrapped([sign * (n + step) for n in ends + ties for step in (-1, 0, 1) for sign in (1, -1)], dtype)
    else:
        plain = np.array([*ends, *ties, 65520, 2.0**-25, 3 * 2.0**-25], np.float64)
        with np.errstate(over="ignore"):
            numbers = np.outer(plain, [1, -1, 1 + 2**-40, 1 - 2**-40, -1 - 2**-40]).ravel().astype(dtype)
    return np.concatenate([edges(dtype), numbers])


@pytest.mark.parametrize(
    ("name", "dtype", "device"),
    cases([("Cast", dtype) for dtype in (*NUMBERS, BOOL)], {("Cast", "float64"), ("Cast", "uint32")}),
    indirect=["device"],
)
def test_conversions(name, dtype, device):
    x, targets = cast_edges(dtype), (*NUMBERS, BOOL)
    nodes = [(name, [operand], {"to": helper.np_dtype_to_tensor_dtype(to)}) for to in targets for operand in "xc"]
    results = iter(outputs_of(onnx_model(nodes, {"x": x}, {"c": x}), device, {"x": x}))
    faults = [
        f"to {to}: {fault}"
        for to in targets
        for fault in faults_in(
            [next(results), next(results)], ["x", "c"], {"x": x, "c": x}, lambda x, to=to: converted(x[0], to)
        )
    ]
    assert not faults, "\n".join(faults[:12])


@pytest.mark.parametrize(
    ("name", "dtype", "device"), cases([("BitCast", dtype) for dtype in NUMBERS], set()), indirect=["device"]
)
def test_reinterpretation(name, dtype, device):
    """The bits are those of numbers in every type, as a NaN may change its payload."""
    targets = [to for to in NUMBERS if to.itemsize == dtype.itemsize]
    x = np.concatenate([edges(to).view(dtype) for to in targets])
    with np.errstate(invalid="ignore"):
        x = x[~np.any([np.isnan(x.view(to)) for to in targets], 0)]
    nodes = [(name, ["x"], {"to": helper.np_dtype_to_tensor_dtype(to)}) for to in targets]
    for to, result in zip(targets, outputs_of(onnx_model(nodes, {"x": x}, {}), device, {"x": x}), strict=True):
        assert (result.dtype, result.tobytes()) == (to, x.tobytes())
