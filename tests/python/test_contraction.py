"""Which arithmetic a driver may fuse and regroup where forbidding that is slow, and that no result depends on it."""

from collections import Counter

import numpy as np
import pytest

import pumice
from graphs import Graph, check, reference, with_options
from small_models import command
from test_kernels import MATRIX_CASES, ROW_CASES, attention, matmul, reduction
from test_quantized_operators import PACKED, RANDOM, assert_close, floats

pytestmark = pytest.mark.devices("vulkan")

OP_DECORATE, NO_CONTRACTION = 71, 42
ARITHMETIC = {129: "add", 131: "subtract", 133: "multiply"}


@pytest.fixture
def relaxed(device):
    return with_options(device, "relaxed_sums=1")


def instructions(path):
    words = np.fromfile(path, np.uint32)[5:].tolist()
    start = 0
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        yield opcode, words[start + 1 : start + length]
        start += length


@pytest.fixture
def count_arithmetic(tmp_path_factory):
    """Counts a model's float operations by kind: those that are decorated NoContraction, and those that are not."""

    def count(model, uri):
        folder = tmp_path_factory.mktemp("contraction")
        (folder / "m.onnx").write_bytes(model)
        command("compile", folder / "m.onnx", "--emit", "spirv", "--device", uri, "-o", folder / "shaders")
        strict, free = Counter(), Counter()
        for shader in (folder / "shaders").iterdir():
            code = list(instructions(shader))
            decorated = {words[0] for opcode, words in code if opcode == OP_DECORATE and words[1] == NO_CONTRACTION}
            for opcode, words in code:
                if opcode in ARITHMETIC:
                    (strict if words[1] in decorated else free)[ARITHMETIC[opcode]] += 1
        return strict, free

    return count


SUMS = {
    "a split K": matmul((9, 9000), (9000, 12)).model(),
    "a mat-vec": matmul((1, 200), (200, 50)).model(),
    "a mat-vec of 4 bits": PACKED["4 bits, one row"].model,
    "a GEMM of 4 bits": PACKED["4 bits, a batch"].model,
    "a convolution of bytes": PACKED["a filter"].model,
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_of_products_are_decorated_unless_that_is_slow(name, device, count_arithmetic):
    strict, free = count_arithmetic(SUMS[name], with_options(device, "relaxed_sums=1&cores=64"))
    assert free
    assert not strict
    strict, free = count_arithmetic(SUMS[name], with_options(device, "relaxed_sums=0&cores=64"))
    assert strict
    assert not free


def test_attention_keeps_only_its_distances_from_the_maximum(relaxed, count_arithmetic):
    strict, free = count_arithmetic(attention(1, 70, 300, 64, mask=(1, 1, 300)).model(), relaxed)
    assert (set(strict), set(free)) == ({"subtract"}, {"add", "multiply"})


@pytest.mark.parametrize(("columns", "kept"), [(4, set()), (2048, {"add"})], ids=["one lane", "many lanes"])
def test_a_reduction_keeps_only_the_additions_across_its_lanes(columns, kept, relaxed, count_arithmetic):
    strict, free = count_arithmetic(reduction("ReduceSum", (700, columns), [1]).model(), relaxed)
    assert (set(strict), set(free)) == (kept, {"add"})


@pytest.mark.parametrize(
    "body", ["p = Mul(a, b) y = Add(p, a)", "y = Div(a, b)", "h = Cast <to = 10> (a) y = Sub(h, h)"]
)
def test_arithmetic_of_the_model_is_always_decorated(body, relaxed, count_arithmetic):
    strict, free = count_arithmetic(Graph(body, {"a": (64,), "b": (64,)}).model(), relaxed)
    assert strict
    assert not free


def run(graph, uri):
    return pumice.load(graph.model(), uri).run(graph.feed())["y"]


@pytest.mark.parametrize("total", ["s = MatMul(x, ones)", "s = ReduceSum(x, axes)"])
def test_a_model_can_round_a_sum_by_adding_a_large_number(total, relaxed):
    x = (RANDOM.integers(-999, 999, (3, 64)) / 16).astype(np.float32)
    weights = {"ones": np.ones((64, 1), np.float32), "axes": [1], "large": np.float32(3 << 22)}
    y = run(Graph(f"{total} t = Add(s, large) y = Sub(t, large)", {"x": x}, weights), relaxed)
    np.testing.assert_array_equal(y, np.round(x.sum(1, keepdims=True)))


def test_every_column_sees_the_same_total(relaxed):
    body = "s = ReduceSum(x, axes) z = Sub(x, x) y = Add(z, s)"
    y = run(Graph(body, {"x": floats(40, 1000)}, {"axes": [1]}), relaxed)
    np.testing.assert_array_equal(y, np.broadcast_to(y[:, :1], y.shape))


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_with_huge_scores_picks_the_best_key(queries, relaxed):
    """The rounding error of such a score would overflow the exponential, if it were left in the distance."""
    graph = attention(2, queries, 50, 24)
    graph.inputs.update(a=floats(2, queries, 24) * 1e6, b=floats(2, 50, 24) * 1e6)
    q, k, v = (np.maximum(graph.feed()[name], 0).astype(np.float64) for name in "abc")
    best = (q @ k.transpose(0, 2, 1)).argmax(-1)
    np.testing.assert_allclose(run(graph, relaxed), np.take_along_axis(v, best[..., None], 1), 1e-6)


@pytest.mark.parametrize("name", PACKED)
def test_codes_are_decoded_in_integers(name, relaxed):
    case = PACKED[name]
    assert_close(case.run(relaxed)[0], reference(case.model, case.feed)[0], 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MATRIX_CASES, *ROW_CASES])
def test_kernels_with_relaxed_sums(name, relaxed):
    check((MATRIX_CASES | ROW_CASES)[name], relaxed)
