"""Matmuls with quantised weights, and exact matmuls of bytes, at sizes that take their kernels through the edges."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import pumice
from graphs import reference

RANDOM = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def scales(*shape, dtype=np.float32):
    return RANDOM.uniform(0.01, 0.03, shape).astype(dtype)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def node(operator, inputs, output="y", **attributes):
    domain, _, name = operator.rpartition(".")
    return helper.make_node(name, inputs.split(","), [output], domain=domain, **attributes)


class Case:
    """The tensor `x`, and any others that `fed` names, are inputs. The rest are constants."""

    def __init__(self, *nodes, fed="x", **tensors):
        self.feed = {name: np.asarray(tensors.pop(name)) for name in fed.split(",")}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
        ]
        constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in tensors.items() if x is not None]
        for each in nodes:
            each.input[:] = ["" if tensors.get(name, name) is None else name for name in each.input]
        graph = helper.make_graph(nodes, "case", inputs, [helper.make_empty_tensor_value_info("y")], constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        self.constant_bytes = sum(len(constant.raw_data) for constant in constants)

    def run(self, device, **options):
        model = pumice.load(self.model, device, **options)
        [result] = model.run(self.feed).values()
        assert model.stats()["cpu_fallbacks"] == []
        return result, model.stats()


def assert_close(result, expected, bound):
    assert result.shape == expected.shape
    assert np.linalg.norm(result.astype(np.float64) - expected) <= bound * np.linalg.norm(expected.astype(np.float64))


def n_bits(rows, k, outputs, bits=4, block=32, zeros=None, bias=False, groups=False, dtype=np.float32):
    count = -(-k // block)
    zero_points = {
        None: None,
        "packed": codes(np.uint8, outputs, -(-count * bits // 8)),
        "float": RANDOM.uniform(0, 2**bits, (outputs, count)).astype(dtype),
    }[zeros]
    return Case(
        node("com.microsoft.MatMulNBits", "x,w,s,z,g,b", K=k, N=outputs, bits=bits, block_size=block),
        x=floats(*rows, k, dtype=dtype),
        w=codes(np.uint8, outputs, count, block * bits // 8),
        s=scales(outputs, count, dtype=dtype),
        z=zero_points,
        g=RANDOM.permutation(np.arange(k, dtype=np.int32) // block) if groups else None,
        b=floats(outputs, dtype=dtype) if bias else None,
    )


def dequantized(consumer, x, w, s, z=None, **attributes):
    return Case(node("DequantizeLinear", "w,s,z", "v", **attributes), consumer, x=x, w=w, s=s, z=z)


MATMUL = node("MatMul", "x,v")
PADDED_CONV = node("Conv", "x,v", pads=[1, 1, 1, 1])
PACKED = {
    "4 bits, one row": n_bits((1,), 256, 200),
    "4 bits, two rows and zero points": n_bits((2,), 160, 144, zeros="packed", bias=True),
    "4 bits, a batch": n_bits((2, 19), 1280, 136, block=128, zeros="packed"),
    "4 bits, a ragged K": n_bits((5,), 203, 130, block=16, zeros="float"),
    "4 bits, one row of a ragged K": n_bits((1,), 203, 130, block=64),
    "8 bits, one row": n_bits((1,), 192, 130, bits=8, zeros="packed"),
    "8 bits": n_bits((9,), 192, 130, bits=8, block=64),
    "2 bits, one row": n_bits((1,), 256, 130, bits=2),
    "2 bits": n_bits((7,), 256, 130, bits=2, block=64),
    "a scale for the tensor": dequantized(MATMUL, floats(6, 250), codes(np.uint8, 250, 130), scales(), np.uint8(120)),
    "a scale for each output": dequantized(
        MATMUL, floats(1, 250), codes(np.int8, 250, 130), scales(130), codes(np.int8, 130)
    ),
    "blocks, transposed": dequantized(
        node("Gemm", "x,v", transB=1), floats(3, 96), codes(np.int8, 130, 96), scales(130, 3), block_size=32
    ),
    "a filter": dequantized(PADDED_CONV, floats(1, 16, 13, 14), codes(np.int8, 48, 16, 3, 3), scales(48), axis=0),
    "a filter in groups": dequantized(
        node("Conv", "x,v", group=2), floats(2, 20, 5, 6), codes(np.uint8, 64, 10, 3, 3), scales(), np.uint8(7)
    ),
}
EXPANDED = {
    "reordered groups": n_bits((3,), 96, 24, zeros="float", groups=True),
    "few codes": n_bits((3,), 16, 5, block=16),
    "a scale for each row": dequantized(MATMUL, floats(4, 40), codes(np.int8, 40, 30), scales(40), axis=0),
    "short blocks": dequantized(MATMUL, floats(4, 40), codes(np.int8, 40, 30), scales(7, 30), axis=0, block_size=6),
    "the left operand": dequantized(node("MatMul", "v,x"), floats(30, 4), codes(np.int8, 40, 30), scales()),
    "a depthwise filter": dequantized(
        node("Conv", "x,v", group=32), floats(1, 32, 6, 6), codes(np.int8, 32, 1, 3, 3), scales(32), axis=0
    ),
}


@pytest.mark.parametrize("name", PACKED)
def test_matmuls_decode_weights_that_stay_packed(device, name):
    case = PACKED[name]
    result, stats = case.run(device)
    assert_close(result, reference(case.model, case.feed)[0], 2e-6)
    assert stats["weight_bytes"] < 1.6 * case.constant_bytes


@pytest.mark.parametrize("name", EXPANDED)
@pytest.mark.devices("cpu", "vulkan")
def test_other_quantised_weights_are_expanded(device, name):
    case = EXPANDED[name]
    assert_close(case.run(device)[0], reference(case.model, case.feed)[0], 2e-6)


HALVES = [n_bits((rows,), 256, 130, zeros="packed", dtype=np.float16) for rows in (1, 20)]


@pytest.mark.parametrize("case", HALVES, ids=["one row", "many"])
def test_a_16_bit_model_keeps_its_weights_packed(device, case):
    result, stats = case.run(device)
    assert result.dtype == np.float16
    assert_close(result, reference(case.model, case.feed)[0], 1.5e-3)
    assert stats["weight_bytes"] < 1.6 * case.constant_bytes


def matmul_integer(x, w, x_zero=None, w_zero=None, fed="x"):
    return Case(node("MatMulInteger", "x,w,p,q"), fed=fed, x=x, w=w, p=x_zero, q=w_zero)


def conv_integer(x, w, x_zero=None, w_zero=None, **attributes):
    return Case(node("ConvInteger", "x,w,p,q", **attributes), x=x, w=w, p=x_zero, q=w_zero)


U8, I8 = np.uint8, np.int8
EXACT = {
    "plain": matmul_integer(codes(U8, 32, 64), codes(I8, 64, 128)),
    "one row": matmul_integer(codes(U8, 1, 72), codes(I8, 72, 70), U8(3), fed="x,p"),
    "7-bit weights": matmul_integer(codes(U8, 13, 72), codes(I8, 72, 70) // 2),
    "ragged, with zero points": matmul_integer(codes(I8, 2, 9, 37), codes(U8, 37, 23), I8(-5), codes(U8, 23)),
    "sums beyond 2^24": matmul_integer(codes(U8, 7, 2500) | 224, codes(I8, 2500, 20) & 127 | 96),
    "extremes": matmul_integer(np.full((3, 1100), 255, U8), np.full((1100, 66), -128, I8)),
    "two activations": matmul_integer(codes(U8, 3, 10, 18), codes(U8, 3, 18, 11), U8(100), U8(31), fed="x,w,p,q"),
    "a vector": matmul_integer(codes(U8, 20), codes(I8, 2, 20, 9), U8(1)),
    "convolution": conv_integer(codes(U8, 2, 16, 7, 8), codes(I8, 24, 16, 3, 3), U8(9), pads=[1, 1, 1, 1]),
    "pointwise convolution": conv_integer(codes(U8, 1, 32, 6, 6), codes(I8, 70, 32, 1, 1), strides=[2, 2]),
    "convolution in ragged groups": conv_integer(
        codes(U8, 1, 10, 9), codes(U8, 6, 5, 3), U8(200), U8(77), group=2, dilations=[2], pads=[2, 1]
    ),
    "depthwise convolution": conv_integer(codes(U8, 1, 8, 6, 6), codes(I8, 8, 1, 3, 3), U8(9), group=8, pads=[1] * 4),
}


def exact_result(case):
    return ReferenceEvaluator(onnx.load_from_string(case.model)).run(None, case.feed)[0]


@pytest.mark.parametrize("name", EXACT)
def test_matmuls_of_bytes_are_exact(device, name):
    np.testing.assert_array_equal(EXACT[name].run(device)[0], exact_result(EXACT[name]), strict=True)


def gathered(w, s, z, indices, **attributes):
    gather = node("com.microsoft.GatherBlockQuantized", "w,x,s,z", **attributes)
    return Case(gather, x=np.array(indices), w=w, s=s, z=z)


TABLES = {
    "4 bits": gathered(codes(U8, 100, 48), scales(100, 3), None, [[3, 99], [0, -2]], block_size=32),
    "zero points": gathered(codes(U8, 100, 64), scales(100, 4), codes(U8, 100, 2), [5, 7, 5], block_size=32),
    "8 bits": gathered(codes(U8, 100, 64), scales(100, 4), codes(U8, 100, 4), [98], block_size=16, bits=8),
    "dequantised first": dequantized(node("Gather", "v,x"), [[4, -1]], codes(I8, 100, 64), scales(100), axis=0),
    "blocks along the gathered axis": dequantized(
        node("Gather", "v,x"), [33, -1, 0], codes(I8, 100, 64), scales(4, 64), codes(I8, 4, 64), axis=0, block_size=32
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_quantised_table_stays_packed(device, name):
    case = TABLES[name]
    result, stats = case.run(device)
    assert_close(result, reference(case.model, case.feed)[0], 1e-7)
    assert stats["weight_bytes"] < 1.2 * case.constant_bytes


@pytest.mark.parametrize("isa", ["baseline", "neon-dot", "neon-i8mm", "avx2", "avx2-vnni", "avx512", "avx512-vnni"])
def test_each_instruction_set_multiplies_quantised_numbers(isa):
    for case in EXACT.values():
        np.testing.assert_array_equal(case.run(f"cpu://?isa={isa}")[0], exact_result(case))
    for case in PACKED.values():
        assert_close(case.run(f"cpu://?isa={isa}")[0], reference(case.model, case.feed)[0], 2e-6)


NARROWED = {
    "one row": Case(MATMUL, x=floats(1, 250), v=floats(250, 140)),
    "a matmul": Case(node("MatMul", "x,v", "p"), node("Relu", "p"), x=floats(23, 1100), v=floats(1100, 140)),
    "an odd K": Case(MATMUL, x=floats(8, 251), v=floats(251, 140)),
    "a convolution": Case(node("Conv", "x,v", strides=[2, 2]), x=floats(1, 24, 9, 9), v=floats(48, 24, 3, 3)),
}


@pytest.mark.parametrize("name", NARROWED)
def test_bf16_precision_halves_weights_where_the_processor_has_it(name):
    case = NARROWED[name]
    [expected] = reference(case.model, case.feed)
    result, stats = case.run("cpu", precision="bf16")
    assert_close(result, expected, 4e-3)
    assert (stats["weight_bytes"] < 0.6 * case.constant_bytes) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    assert_close(case.run("cpu://?isa=avx2", precision="bf16")[0], expected, 2e-6)
