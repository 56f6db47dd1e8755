"""Operators with symbolic sizes, older opsets and cases that ONNX's own suite leaves out, against ONNX Runtime."""

import re

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import pumice
from small_models import ROOT

# The values of the dimensions n and m, in turn.
SIZES = ({"n": 5, "m": 7}, {"n": 8, "m": 6}, {"n": 19, "m": 4})


def build(inputs, body, opset=20, functions="", **constants):
    """The outputs are the names that start with y. A tuple stands for random floats of that shape."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = parse_model(f"{header} g ({inputs}) => () {{ {body} }} {functions}")
    names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    generator = np.random.default_rng(1)
    for name, value in constants.items():
        array = generator.normal(0, 0.5, value) if isinstance(value, tuple) else np.array(value)
        is_plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(numpy_helper.from_array(array.astype("f4") if is_plain_float else array, name))
    return model


def random_inputs(model, sizes):
    """Floats are normal, bytes take every value, and other integers are 0 to 3."""
    generator = np.random.default_rng(sizes["n"])
    inputs = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [sizes[size.dim_param] if size.dim_param else size.dim_value for size in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        high = {TensorProto.BOOL: 2, TensorProto.UINT8: 256}.get(tensor.elem_type, 4)
        values = generator.normal(size=shape) if dtype.kind == "f" else generator.integers(high, size=shape)
        inputs[info.name] = np.asarray(values).astype(dtype)
    return inputs


def compare(model, device, equivalent=None):
    """With ONNX Runtime's answer for the model, or for an equivalent one."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    reference = onnxruntime.InferenceSession((equivalent or model).SerializeToString(), options)
    loaded = pumice.load(model.SerializeToString(), device)
    for sizes in SIZES:
        inputs = random_inputs(model, sizes)
        for (name, actual), expected in zip(loaded.run(inputs).items(), reference.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, err_msg=f"{name}, {sizes}", strict=True)
    return loaded


def resize(attributes, *, scales=None, opset=19):
    if scales:
        return build("float[1,2,n,m] x", f"y = Resize <{attributes}> (x, , s)", opset, s=[1.0, 1.0, *scales])
    body = f"s = Shape(like) y = Resize <{attributes}> (x, , , s)"
    return build("float[1,2,n,m] x, float[1,2,m,n] like", body, opset)


def einsum(equation, *shapes):
    names = "abc"[: len(shapes)]
    inputs = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, names, strict=True))
    return build(inputs, f'y = Einsum <equation = "{equation}"> ({", ".join(names)})')


IMAGE = "float[2,4,n,m] x"
MATRIX = "float[n,m] x"
TOKENS = "float[2,n,8] x"
END = 2**63 - 1
MODE = "coordinate_transformation_mode"
DIMENSIONS = "shape = Shape(x) n, m = Split <num_outputs = 2> (shape)"

RECURRENT = "float[n,3,4] x, int32[3] i"
LENGTHS = "lengths = Add(i, one)"
SYMBOLIC = {
    "reshape_copies_and_infers": build(TOKENS, "y = Reshape(x, s) y1 = Flatten <axis = 2> (x)", s=[0, -1, 4]),
    "shape_arithmetic": build(
        MATRIX, f"{DIMENSIONS} s = Concat <axis = 0> (m, one, n) y = Reshape(x, s) y1 = Size(x)", one=[1]
    ),
    "expand_with_minus_ones": build(
        "float[n,1] x, float[m] z",
        "m = Shape(z) s = Concat <axis = 0> (minus, m) e = Equal(s, minus) t = Where(e, one, s) y = Expand(x, t)",
        minus=[-1],
        one=[1],
    ),
    "padded_to_whole_windows": build(
        "float[n] x",
        "n = Shape(x) r = Mod(n, k) d = Sub(k, r) e = Mod(d, k) p = Concat <axis = 0> (zero, e) "
        'a = Pad <mode = "edge"> (x, p) t = Shape(a) q = Div(t, k) s = Concat <axis = 0> (q, k) y = Reshape(a, s) '
        "c = Equal(s, minus) u = Where(c, k, s) y1 = Expand(k, u)",
        k=[4],
        zero=[0],
        minus=-1,
    ),
    "range_of_a_size": build(
        MATRIX,
        "n = Size(x) y = Range(one, n, three) f = Cast <to = 1> (n) y1 = Range(zero, f, step)",
        one=1,
        three=3,
        zero=0.0,
        step=2.0,
    ),
    "slices_from_both_ends": build(
        MATRIX,
        "y = Slice(x, a, b) y1 = Slice(x, c, d, , e)",
        a=[1, -3],
        b=[END, -1],
        c=[-1, 1],
        d=[-END, 100],
        e=[-2, 3],
    ),
    "slice_of_a_table": build(
        "float[n,3] x", "n = Shape <end = 1> (x) t = Slice(table, zero, n) y = Add(x, t)", table=(32, 3), zero=[0]
    ),
    "sliding_window": build(MATRIX, "y = Slice(x, a, b)", a=[-12], b=[END]),
    "squeeze_all": build("float[n,1,m] x", "y = Squeeze(x)"),
    "tile_and_split": build(MATRIX, "t = Tile(x, r) y, y1 = Split <axis = 1, num_outputs = 2> (t)", r=[2, 3]),
    **{
        f"pad_{mode}": build(MATRIX, f'y = Pad <mode = "{mode}"> (x, p)', p=[2, 0, 1, 3])
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    "pad_that_crops": build(MATRIX, "y = Pad(x, p, v)", p=[-1, 2, 1, -2], v=1.5),
    "triangles": build(MATRIX, "y = Trilu <upper = 0> (x, k) y1 = EyeLike <k = 1> (x)", k=-1),
    "gather_elements": build("float[n,m] x, int64[3,m] i", "j = Sub(i, two) y = GatherElements(x, j)", two=2),
    "gather_nd": build("float[n,m,4,2] x, int64[n,3,2] i", "y = GatherND <batch_dims = 1> (x, i)"),
    "one_hot": build("int64[n] i", "y = OneHot <axis = 0> (i, d, v)", d=3, v=[0.5, 2.0]),
    "cumulative_sums": build(
        "float[n,m] x, int64[n,40] i",
        "y = CumSum <exclusive = 1, reverse = 1> (x, zero) y1 = CumSum(i, one)",
        zero=0,
        one=1,
    ),
    "top_k_with_ties": build(
        "int64[n,m] i", "y, y1 = TopK <axis = 0> (i, k) y2, y3 = TopK <largest = 0> (i, k)", k=[3]
    ),
    "arg_max_with_ties": build(
        "int32[n,m] i", "y = ArgMax <axis = 1> (i) y1 = ArgMin <select_last_index = 1, keepdims = 0> (i)"
    ),
    "integer_power": build(
        "int32[n,m] a, int64[m] b", "c = Sub(a, two) y = Pow(c, b) y1 = Pow(c, five)", two=np.int32(2), five=5
    ),
    "reductions": build(
        IMAGE, "y = ReduceMean(x, a) y1 = ReduceLogSumExp <keepdims = 0> (x, a) y2 = GlobalAveragePool(x)", a=[1, -1]
    ),
    "softmax_before_13": build(IMAGE, "y = Softmax <axis = 2> (x) y1 = LogSoftmax(x) y2 = Hardmax <axis = 2> (x)", 11),
    "clip_6": build(MATRIX, "y = Clip <min = -0.5> (x) y1 = Slice <starts = [1], ends = [-1], axes = [1]> (x)", 9),
    "norms": build(
        IMAGE,
        "y = InstanceNormalization(x, s, b) y1 = GroupNormalization <num_groups = 2> (x, s, b) "
        "y2 = LRN <size = 3, alpha = 0.5> (x)",
        21,
        s=(4,),
        b=(4,),
    ),
    "layer_norms": build(
        TOKENS,
        "y = LayerNormalization(x, s, b) y1 = RMSNormalization(x, s) y2 = SimplifiedLayerNormalization(x, s)",
        23,
        s=(8,),
        b=(8,),
    ),
    "conv_same": build(
        IMAGE, 'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3], group = 2> (x, w, b)', w=(6, 2, 3, 4), b=(6,)
    ),
    "conv_transpose": build(
        IMAGE,
        "y = ConvTranspose <strides = [2, 3], pads = [1, 0, 2, 1], output_padding = [1, 2], group = 2> (x, w, b)",
        w=(4, 3, 3, 2),
        b=(6,),
    ),
    "conv_transpose_dilated": build(
        "float[2,4,n] x", "y = ConvTranspose <strides = [4], dilations = [3], pads = [2, 1]> (x, w)", w=(4, 3, 4)
    ),
    "conv_integer": build(
        "uint8[1,4,n,m] x",
        "y = ConvInteger <pads = [1, 1, 0, 1], group = 2> (x, w, z)",
        w=np.arange(96, dtype="u1").reshape(4, 2, 3, 4),
        z=np.uint8(7),
    ),
    "max_pool_ceil": build(
        IMAGE, "y, y1 = MaxPool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 1, 0], ceil_mode = 1> (x)"
    ),
    **{
        f"average_pool_{flag}": build(
            IMAGE,
            "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
            f"ceil_mode = 1, count_include_pad = {flag}> (x)",
        )
        for flag in (0, 1)
    },
    "pixel_shuffle": build(
        IMAGE, 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x) y1 = SpaceToDepth <blocksize = 2> (y)'
    ),
    "resize_nearest_whole": resize(f'{MODE} = "asymmetric", nearest_mode = "floor"', scales=[2, 3]),
    "resize_nearest_inexact_scales": resize(f'{MODE} = "asymmetric", nearest_mode = "floor"', scales=[0.7, 1.5]),
    "resize_nearest_to_sizes": resize(f'{MODE} = "asymmetric", nearest_mode = "floor"'),
    "resize_linear_by_scales": resize('mode = "linear"', scales=[1.7, 0.5]),
    "resize_linear_corners": resize(f'mode = "linear", {MODE} = "align_corners"'),
    "resize_corners_to_a_fractional_size": resize(f'mode = "linear", {MODE} = "align_corners"', scales=[0.6, 1.7]),
    "resize_cubic": resize(f'mode = "cubic", {MODE} = "pytorch_half_pixel", exclude_outside = 1'),
    "resize_10": build(IMAGE, 'y = Resize(x, s) y1 = Resize <mode = "linear"> (x, s)', 10, s=[1, 1, 0.6, 2.5]),
    "upsample_7": build(IMAGE, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]> (x)', 7),
    **{
        f"grid_sample_{padding}": build(
            f"{IMAGE}, float[2,m,3,2] grid", f'y = GridSample <padding_mode = "{padding}"> (x, grid)'
        )
        for padding in ("zeros", "border", "reflection")
    },
    "einsum_attention": einsum("bqhd,bkhd->bhqk", "2,n,3,4", "2,m,3,4"),
    "einsum_three_operands": einsum("ij,jk,kl", "n,m", "m,3", "3,2"),
    "einsum_broadcast": einsum("...ij,...j->i...", "2,1,n,m", "1,3,m"),
    "einsum_sums_and_diagonals": einsum("iji,kl->lj", "3,n,3", "m,2"),
    "attention_with_a_past": build(
        "float[2,4,n,8] q, float[2,2,n,8] k, float[2,2,n,8] v, float[2,2,m,8] p",
        "y, y1, y2 = Attention <is_causal = 1> (q, k, v, , p, p)",
        23,
    ),
    "contrib_attention": build(
        f"{TOKENS}, int32[2,n] i",
        "mask = Min(i, one) y = com.microsoft.Attention <num_heads = 2> (x, w, b, mask) "
        "y1 = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b)",
        w=(8, 24),
        b=(24,),
        one=np.int32(1),
    ),
    "contrib_attention_with_nothing_but_padding": build(
        f"{TOKENS}, int32[2,n] i",
        "mask = Div(i, three) y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b, mask) "
        "y1 = com.microsoft.Attention <num_heads = 2, mask_filter_value = -2.0> (x, w, b, mask)",
        w=np.full((8, 24), 0.01, "f4") * np.repeat(np.float32([0, 1, 9]), 8),  # so that -10000 rounds no score away
        b=np.zeros(24, "f4"),
        three=np.int32(3),
    ),
    "contrib_multi_head_attention": build(
        f"{TOKENS}, float[2,m,8] k, float[1,2,n,m] bias",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, k, k, b, , bias)",
        b=(24,),
    ),
    "contrib_rotary_embedding": build(
        f"{TOKENS}, int64[2,n] i, int64[1] j",
        "y = com.microsoft.RotaryEmbedding(x, i, c, s) "
        "y1 = com.microsoft.RotaryEmbedding <interleaved = 1> (x, j, c, s)",
        c=(32, 2),
        s=(32, 2),
    ),
    "contrib_skip_norms": build(
        f"{TOKENS}, float[2,n,8] z",
        "y, , , y1 = com.microsoft.SkipLayerNormalization(x, z, s, b, c) "
        "y2 = com.microsoft.SkipSimplifiedLayerNormalization(x, z, s, c)",
        s=(8,),
        b=(8,),
        c=(8,),
    ),
    "contrib_embedding": build(
        "int32[2,n] i, int32[2,n] j",
        "y, count = com.microsoft.EmbedLayerNormalization(i, j, w, p, t, s, b)",
        w=(4, 8),
        p=(32, 8),
        t=(4, 8),
        s=(8,),
        b=(8,),
    ),
    "contrib_gelus": build(
        TOKENS,
        "y = com.microsoft.Gelu(x) y1 = com.microsoft.BiasGelu(x, b) y2 = com.microsoft.FastGelu(x, b) "
        "y3 = com.microsoft.QuickGelu(x)",
        b=(8,),
    ),
    "contrib_fused_matmul": build(TOKENS, "y = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (x, x)"),
    "matmul_integer_is_exact": build("uint8[n,1024] x", "y = MatMulInteger(x, w)", w=np.full((1024, 3), 255, "u1")),
    "short_time_fourier_transform": build("float[2,n,1] x", "y = STFT(x, step, w)", step=2, w=(4,)),
    "sequence_of_parts": build(
        TOKENS,
        "s = SplitToSequence <axis = 2> (x, k) y = SequenceAt(s, i) y1 = ConcatFromSequence <axis = 0> (s)",
        k=4,
        i=-1,
    ),
    "function_attributes": build(
        MATRIX,
        "a = local.leak <slope = 0.5> (x) y = local.leak(a)",
        functions='<domain: "local", opset_import: ["": 20]> leak <slope: float = 0.25> (p) => (q) '
        "{ q = LeakyRelu <alpha: float = @slope> (p) }",
    ),
    "if_on_data": build(
        MATRIX,
        "s = ReduceSum <keepdims = 0> (x) c = Less(s, zero) shape = Shape(x) y = If(c) "
        "<then_branch = t () => (float[n,m] r) { r = Expand(w, shape) }, else_branch = e () => (float[n,m] r) "
        "{ r = Relu(x) }>",
        zero=0.0,
        w=(1,),
    ),
    "loop_until_data_says": build(
        MATRIX,
        "y = Loop(limit, go, x) <body = b (int64 i, bool c, float[n,m] v) => (bool more, float[n,m] r) "
        "{ r = Add(v, x) top = ReduceMax <keepdims = 0> (r) more = Less(top, ten) }>",
        limit=50,
        go=True,
        ten=10.0,
    ),
    "loop_over_rows": build(
        MATRIX,
        "s = Shape(x) n = Gather(s, zero) row = Gather(x, zero) y = Loop(n, , row) "
        "<body = b (int64 i, bool c, float[m] v) => (bool more, float[m] r) { e = Gather(x, i) r = Max(v, e) "
        "more = Identity(c) }>",
        zero=0,
    ),
    "lstm_both_ways": build(
        RECURRENT,
        f'{LENGTHS} y, y1, y2 = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, b, lengths, h, c, p)',
        w=(2, 8, 4),
        r=(2, 8, 2),
        b=(2, 16),
        h=(2, 3, 2),
        c=(2, 3, 2),
        p=(2, 6),
        one=np.int32(1),
    ),
    "gru_reversed": build(
        RECURRENT,
        f"{LENGTHS} "
        'y, y1 = GRU <hidden_size = 2, direction = "reverse", linear_before_reset = 1, clip = 0.8> '
        "(x, w, r, b, lengths)",
        w=(1, 6, 4),
        r=(1, 6, 2),
        b=(1, 12),
        one=np.int32(1),
    ),
    "rnn_activation": build(
        "float[n,3,4] x",
        'y = RNN <hidden_size = 2, activations = ["LeakyRelu"], activation_alpha = [0.3]> (x, w, r)',
        w=(1, 2, 4),
        r=(1, 2, 2),
    ),
    "scatter_at_known_rows": build(
        MATRIX,
        'u = Slice(x, zero, three) y = ScatterND <reduction = "add"> (x, i, u)',
        zero=[0],
        three=[3],
        i=[[-1], [1], [1]],
    ),
    "scatter_known_elements": build("float[n,2] x", "y = ScatterElements(x, i, u)", i=[[0, -1], [3, 2]], u=(2, 2)),
    "scan_backwards": build(
        MATRIX,
        "row = Gather(x, zero) "
        "y, y1 = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1], "
        "body = b (float[m] s, float[m] e) => (float[m] t, float[m] o) { t = Add(s, e) o = Neg(t) }> (row, x)",
        zero=0,
    ),
}

COMPILED_FOR_EACH_SIZE = {
    "resize_antialiased": resize('mode = "linear", antialias = 1'),
    "if_that_changes_rank": build(
        MATRIX,
        f"{DIMENSIONS} c = Equal(n, five) y = If(c) <then_branch = t () => (float[] r) {{ r = Unsqueeze(x, zero) }}, "
        "else_branch = e () => (float[] r) { r = Identity(x) }>",
        five=[5],
        zero=[0],
    ),
    "loop_that_grows": build(
        MATRIX,
        "s = Shape(x) n = Gather(s, one) y, y1 = Loop(n, go, x) "
        "<body = b (int64 i, bool c, float[?,m] v) => (bool more, float[?,m] r, int64 j) "
        "{ r = Concat <axis = 0> (v, x) more = Identity(c) j = Identity(i) }>",
        one=1,
        go=True,
    ),
}


@pytest.mark.devices("cpu", "vulkan", "swiftshader", pytest.param("opencl", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_compilation_serves_every_size(device, name):
    assert compare(SYMBOLIC[name], device).stats()["specializations"] == 1


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", COMPILED_FOR_EACH_SIZE)
def test_what_needs_exact_sizes_is_compiled_for_them(device, name):
    compare(COMPILED_FOR_EACH_SIZE[name], device)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("length", [0, 1, 2, 3, 40])
def test_a_slice_is_clamped_where_its_assumption_fails(device, length):
    bounds = [(3, END, 1), (-3, END, 1), (0, 3, 1), (1, -2, 1), (2, -END, -1), (-1, 1, -2)]
    x = np.arange(length, dtype=np.float32)
    for start, end, step in bounds:
        model = build("float[n] x", "y = Slice(x, a, b, , c)", a=[start], b=[end], c=[step])
        np.testing.assert_array_equal(pumice.load(model.SerializeToString(), device).run(x)["y"], x[start:end:step])


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_computed_end_before_the_start_leaves_nothing(device, step):
    body = (
        "n = Shape(x) t = Sub(c, n) end = Mod(t, two) y = Slice(x, start, end, , step) "
        "a = Squeeze(start) b = Squeeze(end) s = Squeeze(step) y1 = Range(a, b, s)"
    )
    source = build("float[n] x", body, c=[-12], two=[2], start=[4], step=[step])
    model = pumice.load(source.SerializeToString(), device)
    for length in (1, 6, 7):
        assert [y.shape for y in model.run(np.zeros(length, np.float32)).values()] == [(0,), (0,)]


def phase_of(source, shape):
    """The atan2 of the parts of `z`, as PyTorch's exporters spell it."""
    body = (
        f"z = {source} re = Gather <axis = -1> (z, first) im = Gather <axis = -1> (z, second) q = Div(im, re) "
        "a = Atan(q) pi = CastLike(wide_pi, a) up = Add(a, pi) down = Sub(a, pi) above = Greater(im, zero) "
        "left = Less(re, zero) turned = Where(above, up, down) y = Where(left, turned, a)"
    )
    numbers = {"first": 0, "second": 1, "zero": 0.0, "wide_pi": np.array(np.pi), "hop": 5, "frame": 20, "root": 4.5}
    return build(f"float{list(shape)} x", body, 17, **numbers)


def level_signal(length):
    """Its first and last bins are negative. The second of the batch is silent."""
    x = np.random.default_rng(0).normal(-2, 0.1, length) + np.arange(length) % 2
    return np.float32([x, np.zeros(length)])[..., None]


def frame_phases(x):
    return np.angle(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x[..., 0], 20, 1)[:, ::5]))


SPECTRA = {
    "short time": ("STFT(x, hop, , frame)", 60, frame_phases),
    "normalised": ("Div(s, root) s = STFT(x, hop, , frame)", 60, frame_phases),
    "whole": ("DFT <onesided = 1> (x)", 30, lambda x: np.angle(np.fft.rfft(x[..., 0]))),
    "in factors": ("DFT <onesided = 1> (x)", 2310, lambda x: np.angle(np.fft.rfft(x[..., 0]))),
}


@pytest.mark.devices(
    "cpu", "vulkan", *(pytest.param(name, marks=pytest.mark.slow) for name in ("swiftshader", "opencl"))
)
@pytest.mark.parametrize("name", SPECTRA)
def test_the_phase_of_a_real_bin_is_pytorch_s(device, name):
    source, length, phases = SPECTRA[name]
    x = level_signal(length)
    actual = pumice.load(phase_of(source, x.shape).SerializeToString(), device).run(x)["y"]
    expected = phases(x.astype(np.float64))
    np.testing.assert_allclose(actual[..., [0, -1]], abs(expected[..., [0, -1]]), atol=1e-6)
    np.testing.assert_allclose(actual, expected, atol=1e-2)


@pytest.mark.devices("cpu")
def test_the_same_spelling_on_any_other_tensor_means_what_it_says(device):
    x = np.float32([[-1, 0], [0, 0], [-1, 1]])
    actual = pumice.load(phase_of("Identity(x)", x.shape).SerializeToString(), device).run(x)["y"]
    np.testing.assert_allclose(actual, [-np.pi, np.nan, 0.75 * np.pi], 1e-6)


HUGE, TINY = 1e30, 1e-30
CORNERS = {  # each with its input and its result y
    "y1, y, y2 = DynamicQuantizeLinear(x)": ([0, 0], 1),
    "y = LpNormalization(x)": (
        [[3 * HUGE, 4 * HUGE], [3 * TINY, -4 * TINY], [0, 0]],
        [[0.6, 0.8], [0.6, -0.8], [0, 0]],
    ),
    "y = Pad(x, pads)": ([1, 2], [0]),
    "y = STFT(x, one)": ([[[1], [2]]], [[[[3, 0], [-1, 0]]]]),
    'y = Einsum <equation = "aA"> (x)': ([[1, 2]], [[1], [2]]),
}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("body", CORNERS)
def test_what_onnx_has_lately_settled(device, body):
    x, expected = map(np.float32, CORNERS[body])
    model = build(f"float{list(x.shape)} x", body, pads=[-4, 3], one=1)
    np.testing.assert_allclose(pumice.load(model.SerializeToString(), device).run(x)["y"], expected, 1e-6, strict=True)


EDGES = np.array([0, 1e-20, 1e-6, 0.01, 0.24, 0.26, 0.9, 1, 1.001, 3, 25, 89, 1e4, 1e30, np.inf, np.nan], np.float32)
FUNCTIONS = {
    "Acosh": np.arccosh,
    "Asinh": np.arcsinh,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.devices("cpu", "vulkan", "swiftshader", pytest.param("opencl", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_hold_from_tiny_to_huge(device, name):
    x = np.concatenate([EDGES, -EDGES])
    actual = pumice.load(build("float[n] x", f"y = {name}(x)").SerializeToString(), device).run(x)["y"]
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("length", [64, 70000])
def test_statistics_of_half_floats_do_not_overflow(device, length):
    x = np.random.default_rng(0).normal([[2000], [0]], [[1000], [0.01]], (2, length)).astype(np.float16)
    body = "y = LayerNormalization(x, s) y1 = RMSNormalization(x, s) y2 = ReduceMean(x, a) y3 = Softmax(x)"
    model = build(f"float16[2,{length}] x", body, 23, s=np.ones(length, np.float16), a=[1])
    wide = x.astype(np.float64)
    mean = wide.mean(1, keepdims=True)
    powers = np.exp(wide - wide.max(1, keepdims=True))
    expected = [
        (wide - mean) / np.sqrt(wide.var(1, keepdims=True) + 1e-5),
        wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5),
        mean,
        powers / powers.sum(1, keepdims=True),
    ]
    for actual, values in zip(pumice.load(model.SerializeToString(), device).run(x).values(), expected, strict=True):
        np.testing.assert_allclose(actual, values, rtol=2e-3, atol=1e-5)


@pytest.mark.devices("cpu", "vulkan", "swiftshader", pytest.param("opencl", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    ("operator", "indices"), [("GatherElements <axis = 1>", [[3], [0]]), ("GatherND", [[1, -4], [0, 0]])]
)
def test_an_index_cannot_reach_into_the_next_row(device, operator, indices):
    model = pumice.load(build("float[2,3] x, int64[2,k] i", f"y = {operator} (x, i)").SerializeToString(), device)
    with pytest.raises(pumice.InputError, match="out of range"):
        model.run(np.zeros((2, 3), np.float32), indices)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Pad <mode = "mirror"> (x, pads)', 'mode="mirror" is not supported'),
        ("y = Cast <to = 14> (x)", "the element type COMPLEX64 is not supported"),
        ("y = Cast <to = 27> (x)", "the element type FLOAT6E2M3 is not supported"),
        ("y = com.microsoft.MatMulNBits <weight_prepacked = 1> (x, pads, x)", "weight_prepacked is set"),
        ("y = com.microsoft.GroupQueryAttention <causal = 0> (x)", "causal=0 is not supported"),
        ("y = com.microsoft.GroupQueryAttention <sliding_window_cache = 1> (x)", "sliding_window_cache is not"),
        ('y = com.microsoft.GroupQueryAttention <k_quant_type = "PER_TENSOR"> (x)', 'k_quant_type="PER_TENSOR" is not'),
        (f"y = com.microsoft.GroupQueryAttention(x{', ' * 14}x)", "input 14 is given"),
    ],
)
def test_a_case_that_is_not_implemented_is_refused(body, message):
    with pytest.raises(pumice.UnsupportedError, match=rf'node "y" \(\w+\): .*{re.escape(message)}'):
        pumice.load(build("float[100] x", body, pads=[1, 1]).SerializeToString(), "cpu")


def test_an_operator_of_microsoft_s_has_onnx_runtime_s_attributes_and_no_others():
    schemas = {schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"}
    listed = re.findall(r"com\.microsoft\.(\w+)", (ROOT / "docs/operators.md").read_text())
    assert len(listed) > 25
    for name in set(listed) & set(schemas):  # a few are newer than the installed ONNX Runtime
        model = build("float[4] x", f"y = com.microsoft.{name} <novel = 1> (x)")
        with pytest.raises(pumice.ModelError, match='no attribute "novel"; it has') as refusal:
            pumice.load(model.SerializeToString(), "cpu")
        assert set(str(refusal.value).split("it has")[1].split()) >= set(schemas[name].attributes), name
