"""GGUF's block types stay packed, and every kernel that reads them agrees with the `gguf` package's dequantiser."""

import numpy as np
import onnx
import pytest

import pumice
from graphs import with_options
from module_files import Parts, nodes_in

gguf = pytest.importorskip("gguf")
from bench.random_gguf import BLOCK_TYPES, random_blocks  # noqa: E402

K = 512
PROJECTION = "y = MatMul(x, t)", "t = Transpose(w)"
# A temporary, which f16 precision narrows for the matrix hardware.
NARROWED = "r = Mul(x, x) y = MatMul(r, t)", "t = Transpose(w)"
EXPERTS = "y = MatMul(x, t)", "g = Gather(w, ids) t = Transpose<perm = [0, 2, 1]>(g)"


def weights(block_type, *shape):
    blocks = random_blocks(np.random.default_rng(1), block_type, int(np.prod(shape[:-1])), shape[-1])
    return blocks, gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[block_type]).reshape(shape)


@pytest.fixture
def load(tmp_path):
    """Saves a graph as a module, and loads that with blocks in place of the weight `w`, and its gathers clamped."""

    def load_with(body, feed, block_type, blocks, elements, device, **options):
        kinds = {"float32": "float", "int32": "int32"}
        inputs = ", ".join(f"{kinds[x.dtype.name]}{list(x.shape)} {name}" for name, x in feed.items())
        text = f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (y) {{ {" ".join(reversed(body))} }}'
        source = onnx.parser.parse_model(text)
        source.graph.initializer.append(onnx.numpy_helper.from_array(elements, "w"))
        pumice.load(onnx.shape_inference.infer_shapes(source).SerializeToString(), "cpu").save(tmp_path / "m.pumice")
        parts = Parts((tmp_path / "m.pumice").read_bytes())
        [graph] = parts.graphs()
        for node in nodes_in(graph):
            if node["op"] == "gather":
                node["bounds"] = "clamped"
            if block_type and node["op"] == "constant" and node["value"]["shape"] == list(elements.shape):
                parts.data += bytes(-len(parts.data) % 64)
                section = {"offset": len(parts.data), "bytes": blocks.size}
                parts.data += blocks.tobytes()
                codes = {"dtype": "u8", "shape": [blocks.size], "data": section}
                value = {"code": "u8", "shape": elements.shape, "codes": codes, "scaling": None, "dtype": "f32"}
                node.update(op="dequantize", value=value | {"block_type": block_type.lower()})
        parts.replace_graph(parts.cases()[0], graph)
        return pumice.load(parts.sealed(), device, **options)

    return load_with


def sample(*usual):
    """The default run takes the types that have each feature between them."""
    return [name if name in usual else pytest.param(name, marks=pytest.mark.slow) for name in BLOCK_TYPES]


def activations(*shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def assert_near(result, expected, error):
    """Each row's error is small beside a usual row."""
    worst, usual = np.linalg.norm(result - expected, axis=-1).max(), np.linalg.norm(expected, axis=-1).mean()
    assert worst <= error * usual


def launches(model, feed):
    return " ".join(each["name"] for step in model.profile(feed, runs=1).nodes for each in step["launches"])


@pytest.mark.parametrize("block_type", sample("Q3_K", "Q5_K", "IQ4_XS"))
def test_a_matmul_sees_each_element(block_type, device, load):
    blocks, elements = weights(block_type, 48, K)
    feed = {"x": np.eye(K, dtype=np.float32)}
    model = load(PROJECTION, feed, block_type, blocks, elements, device, precision="f32")
    np.testing.assert_allclose(model.run(feed)["y"], elements.T, rtol=0, atol=3e-7 * np.abs(elements).max())
    assert model.stats()["weight_bytes"] <= 1.2 * blocks.size


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("block_type", BLOCK_TYPES)
def test_rows_are_gathered_from_blocks_and_other_readers_get_them_expanded(block_type, device, load):
    blocks, elements = weights(block_type, 48, K)
    feed = {"ids": np.array([[47, 0], [5, 5]], np.int32)}
    model = load(["y = Gather(w, ids)"], feed, block_type, blocks, elements, device)
    np.testing.assert_array_equal(model.run(feed)["y"], elements[feed["ids"]])
    assert model.stats()["weight_bytes"] <= 1.2 * blocks.size
    feed = {"x": np.zeros((1, K), np.float32)}
    model = load(["y = Add(w, x)"], feed, block_type, blocks, elements, device)
    np.testing.assert_allclose(model.run(feed)["y"], elements, rtol=0, atol=2e-7 * np.abs(elements).max())


@pytest.mark.parametrize(("precision", "error"), [("f32", 2e-6), (None, 1.2e-2)], ids=["floats", "bytes"])
@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=pytest.mark.slow), 40])
@pytest.mark.parametrize("block_type", sample("Q2_K"))
def test_products(block_type, rows, precision, error, device, load):
    blocks, elements = weights(block_type, 70, 5 * K)
    feed = {"x": activations(rows, 5 * K)}
    model = load(PROJECTION, feed, block_type, blocks, elements, device, precision=precision)
    assert_near(model.run(feed)["y"], feed["x"].astype(np.float64) @ elements.T, error)


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("block_type", sample("Q4_K", "Q6_K"))
def test_dot_products_of_bytes(block_type, rows, device, load):
    blocks, elements = weights(block_type, 70, 5 * K)
    feed = {"x": activations(rows, 5 * K)}
    uri = with_options(device, "architecture=intel-xe&checked=1")
    model = load(PROJECTION, feed, block_type, blocks, elements, uri)
    assert_near(model.run(feed)["y"], feed["x"] @ elements.T, 1.2e-2)
    assert "bytes" in launches(model, feed)


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("block_type", sample("Q4_0", "Q5_K", "Q6_K"))
def test_fragments_are_decoded_in_f16(block_type, device, load):
    blocks, elements = weights(block_type, 70, K)
    feed = {"x": activations(20, K)}
    model = load(NARROWED, feed, block_type, blocks, elements, with_options(device, "checked=1"), precision="f16")
    assert_near(model.run(feed)["y"], feed["x"] ** 2 @ elements.T, 1.5e-3)
    assert "registers" in launches(model, feed)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("block_type", [None, "Q4_K", pytest.param("Q5_0", marks=pytest.mark.slow)])
def test_only_the_chosen_experts_are_read(block_type, rows, device, load):
    blocks, elements = weights(block_type or "Q8_0", 6, 24, K)
    feed = {"x": activations(5, rows, K), "ids": np.array([4, 0, 4, 99, -3], np.int32)}
    model = load(EXPERTS, feed, block_type, blocks, elements, device)
    expected = feed["x"] @ elements[[4, 0, 4, 5, 0]].swapaxes(1, 2)
    assert_near(model.run(feed)["y"], expected, 2e-2 if block_type else 4e-6)
    assert model.stats()["weight_bytes"] <= 1.4 * (blocks.size if block_type else elements.nbytes)
    assert [step["work"].split()[0] for step in model.profile(feed, runs=1).nodes] == ["matmul"]
