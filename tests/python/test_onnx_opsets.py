"""The oldest and the newest opsets, where ONNX's own suite is silent and ONNX Runtime does not run them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

import pumice
from test_onnx_contrib import ON_DEVICES
from test_onnx_operators import MATRIX, SIZES, build, random_inputs

X = np.float32([[[[-1, 2], [3, -4]]]])
FIRST_OPSET = {
    'y = Cast <to = "INT32"> (x)': X.astype(np.int32),
    "y = Concat(x, x)": np.concatenate([X, X], 1),
    "y = GlobalLpPool <p = 1.5> (x)": (abs(X) ** 1.5).sum(keepdims=True) ** (1 / 1.5),
    "y = LpPool <p = 1.0, kernel_shape = [1, 2]> (x)": abs(X).sum(3, keepdims=True),
    "y = Pad <paddings = [0, 0, 1, 0, 0, 0, 0, 2]> (x)": np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)]),
    "y = Reshape <shape = [0, -1]> (x)": X.reshape(1, 4),
    "y = Selu(x)": 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X)),
    "rest, y = Split <axis = 3> (x, sizes)": X[..., 1:],
    "y = Tile(x, three, three)": np.tile(X, 3),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("body", FIRST_OPSET)
def test_what_opset_1_spelled_another_way(device, body):
    model = pumice.load(build("float[1,1,2,2] x", body, 1, sizes=[1.0, 1.0], three=3.0).SerializeToString(), device)
    np.testing.assert_allclose(model.run(X)["y"], FIRST_OPSET[body], 2e-6, strict=True)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("opset", "first"), [(28, 4 / 46), (29, 0.08)])
def test_the_hamming_window_has_its_opset_s_coefficients(device, opset, first):
    model = pumice.load(build("int64 n", "y = HammingWindow(n)", opset).SerializeToString(), device)
    np.testing.assert_allclose(model.run(np.int64(8))["y"][0], first, 1e-6)


def compare_with_the_reference(model, device, atol=1e-5):
    loaded = pumice.load(model.SerializeToString(), device)
    for sizes in (*SIZES, {"n": 1, "m": 1}, {"n": 70, "m": 3}):
        inputs = random_inputs(model, sizes)
        wanted = ReferenceEvaluator(model).run(None, inputs)
        for (name, actual), expected in zip(loaded.run(inputs).items(), wanted, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, err_msg=f"{name}, {sizes}", strict=True)


def round_trip(attributes, radix, word=2):
    body = (
        f"c = Mod(x, radix) y = Pack <{attributes}, output_type = {word}> (c) "
        f"s = Shape(x) m = Gather(s, one) y1 = Unpack <{attributes}> (y, m)"
    )
    return build("uint8[m,n] x", body, 29, radix=np.uint8(radix), one=1)


OPEN_SIZES = {
    "causal_convolution": build(
        "float[2,3,n] x, float[2,3,6] p",
        'y, y1 = CausalConvWithState <dilation = 2, activation = "silu"> (x, w, b, p)',
        29,
        w=(3, 1, 4),
        b=(3,),
    ),
    "linear_attention": build(
        "float[2,n,8] q, float[2,n,8] u, float[2,n,12] v, float[2,n,4] g, float[2,4,4,3] p",
        "k = LpNormalization(u) b = Sigmoid(g) d = Log(b) "
        "y, y1, y2 = LinearAttention <q_num_heads = 2, kv_num_heads = 2, v_num_heads = 4> (q, k, v, p, d, b)",
        29,
    ),
    "grouped_matmul": build("float[n,5] x, int64[n,m] i", "y = GroupedMatMul(x, w, i, b)", 29, w=(7, 5, 3), b=(7, 3)),
    "grouped_matmul_of_quantised_weights": build(
        "float[n,32] x, int64[n,m] i",
        "w = DequantizeLinear <axis = 0> (c, s) y = GroupedMatMul(x, w, i)",
        29,
        c=np.random.default_rng(0).integers(-9, 9, (4, 32, 16), np.int8),
        s=(4,),
    ),
    "log_cum_sum_exp": build(
        MATRIX, "a = Mul(x, wide) y = LogCumSumExp(a) y1 = LogCumSumExp <axis = 1> (x)", 29, wide=200.0
    ),
    "gemm_of_a_batch": build("float[m,4,n] x", "y = Gemm <transA = 1> (x, w, b)", 29, w=(4, 3), b=(3,)),
    "scatter_mean": build(
        "int32[n,2] u, int64[n,1] i",
        'v = Neg(u) y = ScatterND <reduction = "mean"> (d, i, v)',
        29,
        d=np.int32([[5, -5]] * 5),
    ),
    "scatter_to_the_whole": build(
        "float[n,2] u, int64[n,0] i", 'y = ScatterND <reduction = "add"> (d, i, u)', 29, d=(2,)
    ),
    "bits_1": round_trip("bits = 1", 2, 12),
    "bits_4": round_trip("bits = 4", 16),
    "bits_7": round_trip("bits = 7", 128, 12),
    "groups_of_32_bits": round_trip("radix = 3, group_size = 20", 3),
    "groups_of_62_bits": round_trip("radix = 3, group_size = 39", 3, 12),
}


@ON_DEVICES
@pytest.mark.parametrize("name", OPEN_SIZES)
def test_a_new_operator_with_open_sizes(device, name):
    compare_with_the_reference(OPEN_SIZES[name], device)


@ON_DEVICES
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in GGUF_FORMATS if not name.startswith(("gguf:iq1", "gguf:iq2", "gguf:iq3"))]
)
def test_a_block_format_of_gguf(device, name, is_constant):
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    payload = np.random.default_rng(0).integers(0, 256, 24 * size, np.uint8)
    body = f'y = DequantizePacked <format = "{name}", shape = [4, 3, {2 * elements}]> (x)'
    model = build("", body, 29, x=payload) if is_constant else build(f"uint8[{payload.size}] x", body, 29)
    inputs = {} if is_constant else {"x": payload}
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, inputs)
    actual = pumice.load(model.SerializeToString(), device).run(inputs)["y"]
    # A device may fuse a product with the sum after it, and flush subnormal numbers.
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-36, strict=True)
