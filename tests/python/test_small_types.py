"""The element types of eight bits or fewer, against the package ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import pumice
from small_models import command
from test_quantized_operators import Case, assert_close, floats, node, scales

FLOATS = ["float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
INTEGERS = ["int2", "int4", "uint2", "uint4"]


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_code(name):
    info = ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo
    return np.arange(2 ** info(getattr(ml_dtypes, name)).bits, dtype=np.uint8).view(getattr(ml_dtypes, name))


def typed(case, dtype):
    """The model of a case, with the type of its output declared."""
    model = helper.ModelProto.FromString(case.model)
    model.graph.output[0].type.tensor_type.elem_type = element_type(dtype)
    return model.SerializeToString()


def cast(x, dtype, device, **attributes):
    model = typed(Case(node("Cast", "x", to=element_type(dtype), **attributes), x=x), dtype)
    result = pumice.load(model, device).run(x)["y"]
    assert result.dtype == dtype
    return result.astype(np.float32)


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "float8_e8m0fnu"])
@pytest.mark.devices("cpu", "vulkan")
def test_every_code_has_its_number(device, name):
    x = every_code(name)
    np.testing.assert_array_equal(cast(x, np.float32, device), x.astype(np.float32))


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.devices("cpu", "vulkan")
def test_floats_round_to_nearest_on_both_sides_of_every_tie(device, name, saturate):
    dtype = getattr(ml_dtypes, name)
    numbers = every_code(name).astype(np.float32)
    numbers = np.unique(numbers[np.isfinite(numbers)])
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = numbers[-1] * np.float32([1.03, 1.04, 1.07, 1.08, 2, -2, 1e30, np.inf, -np.inf])
    x = np.concatenate([numbers, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    expected = (x.clip(numbers[0], numbers[-1]) if saturate else x).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(cast(x, dtype, device, saturate=saturate), expected)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, [1, 2, 2, 2**-127, 2**127, np.nan]),
        ({"round_mode": "down"}, [1, 1, 1, 2**-127, 2**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [1, 1, 2, np.nan, np.nan, np.nan]),
    ],
)
@pytest.mark.devices("cpu", "vulkan")
def test_powers_of_two_round_as_asked(device, attributes, expected):
    x = np.float32([1, 1.25, 1.5, 0, np.inf, np.nan])
    np.testing.assert_array_equal(cast(x, ml_dtypes.float8_e8m0fnu, device, **attributes), np.float32(expected))


@pytest.mark.parametrize("name", INTEGERS)
def test_weights_of_small_integers_stay_packed(device, name):
    w, x, s = np.random.default_rng(0).choice(every_code(name), (256, 131)), floats(3, 256), scales(8, 131)
    z = np.random.default_rng(1).choice(every_code(name), s.shape)
    case = Case(
        node("DequantizeLinear", "w,s,z", "v", axis=0, block_size=32), node("MatMul", "x,v"), x=x, w=w, s=s, z=z
    )
    result, stats = case.run(device)
    assert_close(result, x @ ((w.astype(np.float64) - z.astype(np.float64).repeat(32, 0)) * s.repeat(32, 0)), 2e-6)
    assert stats["weight_bytes"] < 1.3 * case.constant_bytes


@pytest.mark.devices("cpu", "vulkan")
def test_a_type_survives_being_moved(device):
    """The zero point tells QuantizeLinear where to saturate."""
    constant = node("Constant", "", "all", value=numpy_helper.from_array(np.array([1, -3, 2], ml_dtypes.int4)))
    del constant.input[:]
    nodes = constant, node("Gather", "all,i", "z"), node("QuantizeLinear", "x,s,z", "q")
    case = Case(*nodes, node("DequantizeLinear", "q,s,z"), fed="x,i", x=np.float32([-99, 1, 99]), i=1, s=np.float32(1))
    assert case.run(device)[0].tolist() == [-5, 1, 10]


def test_arithmetic_on_a_small_type_is_refused():
    with pytest.raises(pumice.ModelError, match="add does not take i4"):
        Case(node("Add", "x,x"), x=every_code("int4")).run("cpu")


def test_numbers_are_converted_on_the_way_in_and_out(tmp_path):
    model = tmp_path / "model.onnx"
    case = Case(node("Cast", "x", to=TensorProto.FLOAT8E5M2), x=np.zeros(3, ml_dtypes.int4))
    model.write_bytes(typed(case, ml_dtypes.float8_e5m2))
    assert pumice.load(model, "cpu").run([-8, 0, 7])["y"].astype(float).tolist() == [-8, 0, 7]
    with pytest.raises(pumice.InputError, match="8 is out of range for i4, which holds -8 to 7"):
        pumice.load(model, "cpu").run([8, 0, 0])

    np.save(tmp_path / "x.npy", [-8, 0, 7])
    command("run", model, "--device", "cpu", "--input", f"x={tmp_path}/x.npy", "--output", tmp_path / "y.npz")
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [-8, 0, 7]
