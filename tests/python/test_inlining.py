"""Steps that a GPU merges around its matrix-vector products."""

import pytest

from graphs import Graph, check

NORM = "s = Mul(x, x) m = ReduceMean(s, last) r = Sqrt(m) d = Div(x, r) n = Mul(d, gain)"
ROTATED = """
    p = MatMul(n, v) h = Reshape(p, heads) a, b = Split <axis = -1, num_outputs = 2> (h) minus = Neg(b)
    turned = Concat <axis = -1> (minus, a) c = Mul(h, cos) t = Mul(turned, sin) y = Add(c, t)"""
GATED = "g = MatMul(n, v) e = Sigmoid(g) u = MatMul(n, w) y = Mul(e, u)"


def layer(body, rows=1):
    weights = {"gain": (72,), "v": (72, 48), "w": (72, 48), "cos": (16,), "sin": (16,), "last": [-1], "heads": [-1, 16]}
    return Graph(f"{NORM} {body}", {"x": (rows, 72)}, weights)


CASES = {
    "a norm before a product": (layer("y = MatMul(n, v)"), 1),
    "a norm before a few rows": (layer("y = MatMul(n, v)", 3), 1),
    "a norm before two products": (layer("y = MatMul(n, v) y2 = MatMul(n, w)"), 2),
    "a norm that is a result too": (layer("y = MatMul(n, v) y2 = Neg(n)"), 2),
    "a gated layer": (layer(GATED), 1),
    "a gated layer of two rows": (layer(GATED, 2), 2),
    "a gate that is a result too": (layer(GATED + " y2 = Neg(e)"), 2),
    "a rotation after a product": (layer(ROTATED), 1),
    "a rotation of many rows": (layer(ROTATED, 20), 3),
    "products of different rows": (layer("g = MatMul(x, v) u = MatMul(n, w) y = Mul(g, u)"), 2),
}


@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize("name", CASES)
def test_small_steps_share_a_kernel(name, precision, device):
    graph, dispatches = CASES[name]
    stats = check(graph, device, precision)
    assert device == "cpu" or stats["dispatches"] == dispatches
