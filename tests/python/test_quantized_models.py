"""Models as ONNX Runtime's quantisers write them, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import pumice
from graphs import Graph, reference
from test_hub_models import MINILM, minilm_path, tokens_of

ENCODER = Graph(
    """e = Gather(table, ids) n = LayerNormalization(e, gain, shift)
    q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)
    t = Transpose <perm = [0, 2, 1]> (k) p = MatMul(q, t) s = Mul(p, small) w = Softmax(s) a = MatMul(w, v)
    r = Add(a, n) u = MatMul(r, up) b = Add(u, bias) g = Gelu(b) y = MatMul(g, down)""",
    {"ids": np.random.default_rng(0).integers(0, 50, (2, 11))},
    {"table": (50, 64), "gain": (64,), "shift": (64,), "small": 1e-3, "up": (64, 96), "bias": (96,), "down": (96, 64)}
    | dict.fromkeys(("wq", "wk", "wv"), (64, 64)),
)
CLASSIFIER = Graph(
    """a = Conv <pads = [1, 1, 1, 1]> (x, wa, ba) r = Relu(a) m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
    b = Conv <pads = [1, 1, 1, 1]> (m, wb, bb) s = Sigmoid(b) gated = Mul(s, m) c = Add(gated, m)
    d = Conv <group = 16, pads = [1, 1, 1, 1]> (c, wd) l = LeakyRelu(d) j = Concat <axis = 1> (l, c)
    p = AveragePool <kernel_shape = [2, 2]> (j) g = GlobalAveragePool(p) f = Flatten(g)
    y = Gemm <transB = 1> (f, wg, bg) flat = Reshape(m, rows) y2 = Softmax(flat)""",
    {"x": (2, 3, 12, 12)},
    {"wa": (16, 3, 3, 3), "ba": (16,), "wb": (16, 16, 3, 3), "bb": (16,), "wd": (16, 1, 3, 3)}
    | {"wg": (40, 32), "bg": (40,), "rows": [-1, 6]},
)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def dynamically(**options):
    return lambda source, target, _: quantization.quantize_dynamic(source, target, **options)


def statically(**options):
    return lambda source, target, feed: quantization.quantize_static(source, target, Samples(feed), **options)


# ONNX Runtime's own sums of unsigned times signed bytes saturate on some processors, unless weights have 7 bits.
FORMS = {
    "dynamic": (dynamically(per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul", "Gather"]), ENCODER),
    "dynamic convolutions": (dynamically(weight_type=QuantType.QUInt8), CLASSIFIER),
    "qdq": (statically(quant_format=QuantFormat.QDQ), ENCODER),
    "qdq convolutions": (statically(quant_format=QuantFormat.QDQ, per_channel=True), CLASSIFIER),
    "operators": (
        statically(quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8, reduce_range=True),
        ENCODER,
    ),
    "operators, convolutions": (
        statically(
            quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8, per_channel=True, reduce_range=True
        ),
        CLASSIFIER,
    ),
}


def assert_as_close_as_quantisation_allows(result, expected, unquantized, share):
    """A last bit can tip a rounding, so the distance is a share of what quantising changed in the first place."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.linalg.norm(result - expected) <= share * np.linalg.norm(expected - unquantized)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.devices("cpu", "vulkan")
def test_each_form_of_quantisation_matches_onnx_runtime(device, form, tmp_path):
    quantize, graph = FORMS[form]
    source, target, feed = tmp_path / "source.onnx", tmp_path / "target.onnx", graph.feed()
    source.write_bytes(graph.model())
    quantize(source, target, feed)
    model = pumice.load(target, device)
    for results in zip(model.run(feed).values(), reference(target, feed), reference(source, feed), strict=True):
        assert_as_close_as_quantisation_allows(*results, share=0.2)
    assert model.stats()["cpu_fallbacks"] == []
    assert model.stats()["weight_bytes"] < 0.7 * source.stat().st_size


def quantize_to_4_bits(model):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    return quantizer.model.model.SerializeToString()


def with_n_bits(model):
    """What the quantiser above does to products, without the packages that it needs."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            continue
        name = node.input.pop()
        matrix = onnx.numpy_helper.to_array(weights[name])
        depth, outputs = matrix.shape
        blocks = matrix.T.reshape(outputs, -1, 32)
        scales = np.abs(blocks).max(-1) / 7
        codes = (np.rint(blocks / scales[..., None]) + 8).astype(np.uint8)
        weights[name].CopyFrom(onnx.numpy_helper.from_array(codes[..., ::2] | codes[..., 1::2] << 4, name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}_scales"))
        inputs, sizes = [node.input[0], name, f"{name}_scales"], {"K": depth, "N": outputs, "block_size": 32}
        node.CopyFrom(onnx.helper.make_node("MatMulNBits", inputs, node.output, domain="com.microsoft", **sizes))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model.SerializeToString()


def test_a_small_model_with_4_bit_weights_matches_onnx_runtime(device):
    quantized, feed = with_n_bits(onnx.load_from_string(ENCODER.model())), ENCODER.feed()
    model = pumice.load(quantized, device)
    [expected] = reference(quantized, feed)
    assert np.linalg.norm(model.run(feed)["y"] - expected) < 1e-5 * np.linalg.norm(expected)
    assert model.stats()["cpu_fallbacks"] == []


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_minilm_in_int8_matches_onnx_runtime(device):
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    model = pumice.load(path, device)
    for texts in (["Pumice floats."], ["A short one.", ("Two parts,", "so that both token types are in use here.")]):
        feed = tokens_of(texts)
        results = *model.run(feed).values(), *reference(path, feed), *reference(minilm_path(), feed)
        assert_as_close_as_quantisation_allows(*results, share=0.6)
    assert model.stats()["cpu_fallbacks"] == []
    assert model.stats()["weight_bytes"] < 24e6


@pytest.fixture(scope="module")
def gpt2_in_4_bits():
    from bench.onnx_decoders import exported_model

    source = exported_model("openai-community/gpt2")
    path = source.with_name("model_q4.onnx")
    if not path.exists():
        path.write_bytes(quantize_to_4_bits(with_plain_products(onnx.load(source))))
    return path


def with_plain_products(model):
    """The quantiser leaves out Gemm, which is what GPT-2's layers are exported as."""
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Gemm":
            product = f"{node.output[0]}_product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], product))
            nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output))
        else:
            nodes.append(node)
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_gpt2_in_4_bits_gives_the_tokens_of_onnx_runtime(device, gpt2_in_4_bits):
    from bench.onnx_decoders import CACHE, greedy_tokens
    from test_generation import HostCache

    prompt = [464, 5373, 286, 262, 17516, 318]
    model = pumice.load(gpt2_in_4_bits, device, state=CACHE)
    tokens = list(itertools.islice(greedy_tokens(model, prompt), 32))
    assert tokens == list(itertools.islice(greedy_tokens(HostCache(gpt2_in_4_bits), prompt), 32))
    assert len(set(tokens)) > 8
    assert model.stats()["cpu_fallbacks"] == []
    assert model.stats()["weight_bytes"] < 1.1 * gpt2_in_4_bits.stat().st_size
