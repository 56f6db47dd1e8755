"""Products leave out the rows that a later slice drops, and the results stay the same."""

import re

import numpy as np
import pytest

import pumice
from graphs import Graph, check

WEIGHTS = {"w": (8, 8), "v": (8, 8), "b": (8,), "zero": 0, "last": -1, "one": [1], "two": [2], "four": [4]}
HEADS = "{0}1 = MatMul(x, {1}) {0}2 = Reshape({0}1, split) {0} = Transpose <perm = [0, 2, {2}]> ({0}2)"
LAYER = f"""
    {HEADS.format("q", "w", "1, 3")} {HEADS.format("k", "v", "3, 1")} {HEADS.format("u", "m", "1, 3")}
    p = MatMul(q, k) s = Add(p, mask) a = Softmax(s) o = MatMul(a, u) t = Transpose <perm = [0, 2, 1, 3]> (o)
    h = Reshape(t, merge) r = Add(h, x) n = LayerNormalization(r, b) f = MatMul(n, w) g = Add(f, n)"""


def on_tokens(body, shape=(3, 6, 8), **inputs):
    weights = {**WEIGHTS, "m": (8, 8), "split": [0, 0, 2, 4], "merge": [0, 0, 8]}
    used = {name: weight for name, weight in weights.items() if re.search(rf"[( ]{name}[,)]", body)}
    return Graph(body, {"x": shape, **inputs}, used)


# Each case: the graph, and the rows of its products. Open sizes are 3 and 6.
CASES = {
    "the first token": (on_tokens("p = MatMul(x, w) a = Add(p, b) y = Gather <axis = 1> (a, zero)"), [3]),
    "the last token of any length": (
        on_tokens("p = MatMul(x, w) q = MatMul(p, v) y = Gather <axis = 1> (q, last)", ("batch", "length", 8)),
        [3, 3],
    ),
    "a range of tokens": (on_tokens("p = MatMul(x, w) s = Softmax(p) y = Slice(s, two, four, one)"), [6]),
    "a range of rows": (on_tokens("p = MatMul(x, w) y = Slice(p, one, four)", (6, 8)), [3]),
    "a transformer's layer": (
        on_tokens(f"{LAYER} y = Gather <axis = 1> (g, last)", ("batch", "length", 8), mask=("length", "length")),
        [3, 3, 18, 18],
    ),
    "a mask for all queries": (
        on_tokens(f"{LAYER} y = Gather <axis = 1> (g, zero)", mask=(3, 1, 1, 6)),
        [3, 3, 18, 18],
    ),
    "a product that is also a result": (on_tokens("y2 = MatMul(x, w) y = Gather <axis = 1> (y2, zero)"), [18]),
    "two different tokens": (
        on_tokens("p = MatMul(x, w) y = Gather <axis = 1> (p, zero) y2 = Gather <axis = 1> (p, last)"),
        [18],
    ),
    "a softmax over the tokens": (
        on_tokens("p = MatMul(x, w) s = Softmax <axis = 1> (p) q = MatMul(s, v) y = Gather <axis = 1> (q, zero)"),
        [3, 18],
    ),
    "a product that is both sides of another": (
        on_tokens("p = MatMul(x, w) q = MatMul(p, p) y = Slice(q, one, four)", (8, 8)),
        [3, 8],
    ),
    "columns": (on_tokens("p = MatMul(x, w) y = Slice(p, one, four, two)"), [18]),
}


@pytest.mark.parametrize("name", CASES)
def test_results_stay_the_same(name, device):
    check(CASES[name][0], device, batch=3, length=6)


@pytest.mark.parametrize("name", CASES)
def test_products_have_only_the_rows_that_are_used(name):
    graph, rows = CASES[name]
    steps = pumice.load(graph.model(), "cpu").profile(graph.feed(batch=3, length=6), runs=1).nodes
    shapes = [re.match(r"matmul f32\[(\d+),(\d+),", step["work"]) for step in steps]
    assert sorted(int(shape[1]) * int(shape[2]) for shape in shapes if shape) == rows


def test_a_token_that_is_not_there_is_still_an_error():
    graph = Graph("p = MatMul(x, w) y = Gather <axis = 1> (p, i)", {"x": (2, "length", 8)}, {"w": (8, 8), "i": 4})
    model = pumice.load(graph.model(), "cpu")
    assert model.run(graph.feed(length=5))["y"].shape == (2, 8)
    with pytest.raises(pumice.Error, match="out of range"):
        model.run(x=np.ones((2, 4, 8), np.float32))
