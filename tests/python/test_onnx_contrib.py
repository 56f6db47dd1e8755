"""ONNX Runtime's own operators and ONNX's former experiments, against ONNX Runtime or what they stand for."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
from test_onnx_operators import IMAGE, MATRIX, SIZES, TOKENS, build, compare, random_inputs

ON_DEVICES = pytest.mark.devices(
    "cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "swiftshader", "opencl"))
)
RANDOM = np.random.default_rng(0)
MS = "com.microsoft"


def codes(*shape, dtype=np.uint8, most=255):
    """ONNX Runtime's products of bytes saturate on some CPUs, unless the weights are small."""
    return RANDOM.integers(-most if dtype == np.int8 else 0, most, shape, dtype, endpoint=True)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.03, shape).astype(np.float32)


def fused_conv(activation, parameters=""):
    attributes = (
        f'activation = "{activation}", pads = [1, 1, 1, 1]{parameters and ", activation_params = "}{parameters}'
    )
    body = f"y = {MS}.FusedConv <{attributes}> (x, w, b) y1 = {MS}.FusedConv <{attributes}> (x, w, , x)"
    return build(IMAGE, body, w=(4, 4, 3, 3), b=(4,))


def fused_gemm(activation, parameters=""):
    attributes = f'activation = "{activation}", transB = 1, alpha = 0.5{parameters}'
    return build("float[n,6] x", f"y = {MS}.FusedGemm <{attributes}> (x, w, b)", w=(3, 6), b=(3,))


def crop_and_resize(mode):
    boxes = [[0.0, 0, 1, 1], [0.11, 0.93, 0.72, 0.21], [-0.23, 0.3, 0.61, 1.27]]
    attributes = f'mode = "{mode}", extrapolation_value = 3.0'
    body = f"y = {MS}.CropAndResize <{attributes}> (x, r, i, s) y1 = {MS}.CropAndResize <{attributes}> (x, r, i, t)"
    return build(IMAGE, body, r=boxes, i=np.int32([1, 0, 1]), s=np.int32([4, 2]), t=np.int32([1, 2]))


def quantized_lstm(direction, dtype, *per_channel):
    count = 2 if direction == "bidirectional" else 1
    return build(
        "float[n,3,5] x",
        f'y, y1, y2 = {MS}.DynamicQuantizeLSTM <hidden_size = 8, direction = "{direction}"> '
        "(x, w, r, b, , h, , , s, z, t, z)",
        w=codes(count, 5, 32, dtype=dtype, most=60),
        r=codes(count, 8, 32, dtype=dtype, most=60),
        b=(count, 64),
        h=(count, 3, 8),
        s=scales(count, *per_channel),
        t=scales(count, *per_channel) / 2,
        z=np.full((count, *per_channel), 30 if dtype == np.uint8 else 0, dtype),
    )


def bnb4(kind):
    body = f"y = {MS}.MatMulBnb4 <K = 7, N = 9, block_size = 16, quant_type = {kind}> (x, w, s)"
    return build("float[2,n,7] x", body, w=codes(32), s=scales(4) * 50)


ROUTED = "float[n,32] x, float[n,6] g"
SWIGLU = (
    'activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = 1.5, activation_alpha = 1.702, activation_beta = 1.0'
)


def experts(attributes):
    width = 32 if "swiglu" in attributes else 16
    first, last = (RANDOM.normal(0, 0.2, shape).astype("f") for shape in [(6, width, 32), (6, 32, 16)])
    return build(ROUTED, f"y = {MS}.MoE <{attributes}> (x, g, v, a, w, b)", v=first, w=last, a=(6, width), b=(6, 32))


def quantized_experts(bits, block=0, *, zero_points=False):
    def layer(name, outputs, inputs):
        blocks = [inputs // block] if block else []
        zeros = codes(6, outputs, blocks[0] * bits // 8) if block else codes(6, outputs * bits // 8)
        weights, factors = codes(6, outputs, inputs * bits // 8), scales(6, outputs, *blocks) * 16 / 2**bits
        return {name: weights, f"{name}s": factors, f"{name}b": (6, outputs)} | (
            {f"{name}z": zeros} if zero_points else {}
        )

    attributes = f"k = 2, expert_weight_bits = {bits}, {SWIGLU}" + (f", block_size = {block}" if block else "")
    body = f"y = {MS}.QMoE <{attributes}> (x, g, v, vs, vb, w, ws, wb{', , , , vz, wz' if zero_points else ''})"
    return build(ROUTED, body, **layer("v", 128, 32), **layer("w", 32, 64))


BYTE_SCALING = {"s": np.float32(0.02), "z": np.uint8(120)}
CASES = {
    "affine": build(MATRIX, "y = Affine <alpha = 2.0, beta = -1.0> (x) y1 = Scale <scale = 3.0> (x)", 7),
    "old_activations": build(
        MATRIX,
        "y = ScaledTanh <alpha = 2.0, beta = 0.3> (x) y1 = ParametricSoftplus <alpha = 0.5, beta = 3.0> (x)",
        7,
    ),
    "image_scaler": build(IMAGE, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)", 7),
    "crop": build(
        IMAGE, "y = Crop <border = [1, 2, 0, 1]> (x) y1 = Crop <border = [0, 1, 0, 0], scale = [2, 3]> (x)", 7
    ),
    "dynamic_slice": build(IMAGE, "y = DynamicSlice(x, s, e, a)", 9, s=[1, -3], e=[-1, 99], a=[2, 3]),
    "old_mean_variance_normalization": build(
        IMAGE,
        "y = MeanVarianceNormalization <across_channels = 1> (x) y1 = MeanVarianceNormalization(x) "
        "y2 = MeanVarianceNormalization <normalize_variance = 0> (x)",
        7,
    ),
    "conv_relu": fused_conv("Relu"),
    "conv_clip": fused_conv("Clip", "[-0.5, 1.0]"),
    "conv_leaky_relu": fused_conv("LeakyRelu", "[0.3]"),
    "conv_hard_sigmoid": fused_conv("HardSigmoid", "[0.3, 0.4]"),
    "gemm_tanh": fused_gemm("Tanh"),
    "gemm_selu": fused_gemm("Selu", ", activation_alpha = 1.5, activation_gamma = 0.7"),
    "gemm_scaled_tanh": fused_gemm("ScaledTanh", ", activation_alpha = 1.5, activation_beta = 0.7"),
    "transpose_matmul": build(MATRIX, f"y = {MS}.TransposeMatMul <transA = 1, alpha = 2.0> (x, x)"),
    "distances": build(
        "float[n,3] a, float[m,3] b",
        f'y = {MS}.CDist <metric = "euclidean"> (a, b) y1 = {MS}.CDist <metric = "sqeuclidean"> (a, b)',
    ),
    "inverse": build("float[n,3,3] x", f"a = Add(x, p) y = {MS}.Inverse(a)", p=9 * np.eye(3, dtype="f")[[1, 2, 0]]),
    "early_forms_of_standard_operators": build(
        MATRIX,
        f"y = {MS}.Trilu <upper = 0> (x) y2 = {MS}.GatherND(x, i) "
        f'y3 = {MS}.Pad <mode = "reflect"> (x, p) y4 = {MS}.Range(one, nine, one)',
        i=np.int32([[1, 2], [0, 3]]),
        p=[1, 0, 2, 3],
        one=1,
        nine=9,
    ),
    "expand_dims": build(f"{IMAGE}, int32 a", f"y = {MS}.ExpandDims(x, a)"),
    "unique": build("int64[n] i", f"x = Cast <to = 1> (i) y, y1, y2 = {MS}.Unique(x)"),
    "grid_sample": build(IMAGE, f'y = {MS}.GridSample <mode = "bilinear"> (x, g)', g=(2, 3, 5, 2)),
    "unfold": build(IMAGE, f"y = {MS}.UnfoldTensor <dim = 2, size = 3, step = 2> (x)"),
    "crop_and_resize": crop_and_resize("bilinear"),
    "crop_and_resize_nearest": crop_and_resize("nearest"),
    "dynamic_pads": build(
        IMAGE,
        f"y = {MS}.ConvTransposeWithDynamicPads <strides = [2, 2]> (x, w, p, b)",
        w=(4, 2, 3, 3),
        p=[1, 0, 0, 2],
        b=(2,),
    ),
    "matmul_of_16_bits": build("int16[n,5] x", f"y = {MS}.MatMulInteger16(x, w)", w=np.int16([[30000, -32768]] * 5)),
    "quantized_with_channels_last": build(
        "uint8[2,n,m,4] x",
        f"c = {MS}.QLinearConv <channels_last = 1, pads = [1, 0, 1, 0]> (x, s, z, w, s, o, t, z) "
        f"y = {MS}.NhwcMaxPool <kernel_shape = [2, 2]> (c)",
        w=codes(3, 4, 3, 2, dtype=np.int8, most=60),
        o=np.int8(0),
        t=np.float32(0.1237),
        **BYTE_SCALING,
    ),
    "quantized_attention": build(
        "uint8[2,n,8] x",
        f"y = {MS}.QAttention <num_heads = 2> (x, w, b, s, t, k, z)",
        w=codes(8, 24, dtype=np.int8, most=60),
        b=(24,),
        t=scales(24) / 4,
        k=np.int32([3, 5]),
        **BYTE_SCALING,
    ),
    "quantized_embedding": build(
        "int32[2,n] i",
        f"y, y1 = {MS}.QEmbedLayerNormalization(i, i, w, p, e, g, b, , s, t, s, t, s, z, z, o, o, z)",
        **{name: codes(rows, 8) for name, rows in [("w", 4), ("p", 19), ("e", 4)]},
        g=codes(8),
        b=codes(8),
        t=np.float32(0.01),
        o=np.uint8(7),
        **BYTE_SCALING,
    ),
    "quantized_lstm": quantized_lstm("forward", np.uint8),
    "quantized_lstm_by_channel": quantized_lstm("bidirectional", np.int8, 32),
    "fp4": bnb4(0),
    "nf4": bnb4(1),
    "experts_relu": experts('k = 1, activation_type = "relu"'),
    "experts_gelu": experts('k = 3, activation_type = "gelu"'),
    "experts_silu": experts('k = 6, activation_type = "silu"'),
    "experts_swiglu": experts(f"k = 2, normalize_routing_weights = 1, {SWIGLU}"),
    "experts_of_8_bits": quantized_experts(8),
    "experts_in_blocks": quantized_experts(4, 16),
    "experts_with_zero_points": quantized_experts(4, zero_points=True),
    "experts_in_blocks_with_zero_points": quantized_experts(8, 16, zero_points=True),
}


@ON_DEVICES
@pytest.mark.parametrize("name", CASES)
def test_it_gives_onnx_runtime_s_answer(device, name):
    compare(CASES[name], device)


@ON_DEVICES
def test_experts_of_4_bits_without_zero_points_are_centred_on_8(device):
    """ONNX Runtime is told the zero points, since without them its kernel for AVX-512 gives a wrong answer."""
    explicit = quantized_experts(4, zero_points=True)
    for zero_points in (tensor for tensor in explicit.graph.initializer if tensor.name in ("vz", "wz")):
        zero_points.raw_data = b"\x88" * len(zero_points.raw_data)
    model = copy.deepcopy(explicit)
    del model.graph.node[0].input[-2:]
    compare(model, device, explicit)


def run(model, device, inputs):
    return list(pumice.load(model.SerializeToString(), device).run(inputs).values())


TO_FIRST, TO_LAST = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
GROUP_NORM = "GroupNormalization <num_groups = 2>"
# ONNX Runtime has these only for GPUs, or in later releases.
# Each gives y, and is followed by what it stands for, which gives y1.
SPELLED_OUT = {
    "bias_add": build(TOKENS, f"y = {MS}.BiasAdd(x, b, x) y1 = Sum(x, b, x)", b=(8,)),
    "bias_split_gelu": build(
        TOKENS,
        f"y = {MS}.BiasSplitGelu(x, b) s = Add(x, b) l, r = Split <axis = 2, num_outputs = 2> (s) "
        "g = Gelu(r) y1 = Mul(l, g)",
        b=(8,),
    ),
    "gemm_fast_gelu": build(
        TOKENS, f"y = {MS}.GemmFastGelu(x, w, b) p = MatMul(x, w) y1 = {MS}.FastGelu(p, b)", w=(8, 3), b=(3,)
    ),
    "causal_convolution": build(
        "float[2,3,n] x",
        f"y = {MS}.CausalConvWithState <ndim = 1> (x, w) y1 = CausalConvWithState(x, w)",
        29,
        w=(3, 1, 4),
    ),
    "linear_attention": build(
        f"{TOKENS}, float[2,n,12] v",
        f'y = {MS}.LinearAttention <q_num_heads = 2, kv_num_heads = 4, update_rule = "linear"> (x, x, v) '
        'y1 = LinearAttention <q_num_heads = 2, kv_num_heads = 2, v_num_heads = 4, update_rule = "linear"> (x, x, v)',
        29,
    ),
    "nhwc_conv": build(
        "float[2,n,m,4] x",
        f"y = {MS}.NhwcConv(x, w) a = {TO_FIRST} (x) v = {TO_FIRST} (w) c = Conv(a, v) y1 = {TO_LAST} (c)",
        w=(5, 3, 2, 4),
    ),
    "group_norm": build(
        IMAGE,
        f"y = {MS}.GroupNorm <groups = 2, activation = 0, channels_last = 0> (x, g, b) y1 = {GROUP_NORM} (x, g, b)",
        21,
        g=(4,),
        b=(4,),
    ),
    "skip_group_norm": build(
        "float[2,n,m,4] x",
        f"y = {MS}.SkipGroupNorm <groups = 2, activation = 1> (x, g, b, k, g) u = Unsqueeze(k, axes) s = Sum(x, u, g) "
        f"a = {TO_FIRST} (s) n = {GROUP_NORM} (a, g, b) e = Sigmoid(n) p = Mul(n, e) y1 = {TO_LAST} (p)",
        21,
        g=(4,),
        b=(4,),
        k=(2, 4),
        axes=[1, 2],
    ),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_fused_operator_is_what_it_stands_for(device, name):
    fused, spelled_out = run(SPELLED_OUT[name], device, random_inputs(SPELLED_OUT[name], SIZES[0]))
    np.testing.assert_allclose(fused, spelled_out, rtol=1e-5, atol=1e-6, strict=True)


def softmax_weights(logits, best):
    return np.exp(logits[best]) / np.exp(logits).sum()


def sparse_mixer_weights(logits, best):
    weights, left = [], logits.copy()
    for expert in best:
        is_close = (logits[expert] - logits) / np.maximum(abs(logits), logits[expert]) <= 0.02
        weights.append(np.exp(logits[expert]) / np.exp(left[is_close]).sum())
        left[expert] = -np.inf
    return weights


@ON_DEVICES
@pytest.mark.parametrize(("mixer", "weigh"), [(0, softmax_weights), (1, sparse_mixer_weights)])
def test_experts_with_a_third_layer_as_in_mixtral_and_phi(device, mixer, weigh):
    gate, up, down = (RANDOM.normal(0, 0.2, shape).astype("f") for shape in [(6, 8, 32), (6, 8, 32), (6, 32, 8)])
    body = f'y = {MS}.MoE <k = 2, activation_type = "silu", use_sparse_mixer = {mixer}> (x, g, a, , c, , b)'
    x, logits = RANDOM.normal(size=(9, 32)).astype("f"), RANDOM.normal(3, 0.05, (9, 6)).astype("f")
    expected = np.zeros_like(x)
    for token, row in enumerate(x):
        best = np.argsort(-logits[token])[:2]
        for expert, weight in zip(best, weigh(logits[token], best), strict=True):
            hidden = gate[expert] @ row
            expected[token] += weight * down[expert] @ (hidden / (1 + np.exp(-hidden)) * (up[expert] @ row))
    (actual,) = run(build(ROUTED, body, a=gate, b=up, c=down), device, {"x": x, "g": logits})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@ON_DEVICES
def test_quantised_experts_stay_packed(device):
    weights = {"v": codes(16, 256, 64), "w": codes(16, 128, 64)}
    body = f"y = {MS}.QMoE <k = 2, {SWIGLU}> (x, g, v, s, , w, t)"
    model = build("float[n,128] x, float[n,16] g", body, s=scales(16, 256), t=scales(16, 128), **weights)
    loaded = pumice.load(model.SerializeToString(), device)
    loaded.run(random_inputs(model, SIZES[0]))
    assert loaded.stats()["weight_bytes"] < 1.5 * sum(array.nbytes for array in weights.values())


@pytest.mark.devices("cpu")
def test_the_domain_need_not_be_imported(device):
    model = build(MATRIX, f"y = {MS}.Gelu(x)")
    del model.opset_import[1:]
    compare(model, device)


@pytest.mark.devices("cpu")
def test_a_model_that_onnx_runtime_has_optimised(device, tmp_path):
    body = "c = Conv(x, w) r = Relu(c) y = GlobalMaxPool(r)"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(build(IMAGE, body, w=(8, 4, 3, 3)).SerializeToString(), options)
    optimised = onnx.load(options.optimized_model_filepath)
    assert "FusedConv" in {node.op_type for node in optimised.graph.node}
    compare(optimised, device)


def test_a_model_that_is_laid_out_for_one_cpu_is_refused_with_the_remedy():
    with pytest.raises(pumice.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        pumice.load(build(IMAGE, f"y = {MS}.nchwc.ReorderInput(x)").SerializeToString(), "cpu")
