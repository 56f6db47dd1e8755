"""A boolean mask selects scores: what it hides has no effect, and the graph still runs as one attention kernel."""

import numpy as np
import pytest

import pumice
from graphs import Graph, with_options
from test_numerics import LOWEST, exactly, softmax
from test_weak_devices import VULKAN_MINIMUM

# How the scores `m` come from the products `p`, in ONNX and in NumPy. Only `seen` hides the keys that are not numbers.
SPELLINGS = {
    "minus infinity": ("m = Where(seen, p, never)", lambda p, seen, **_: np.where(seen, p, -np.inf)),
    "hidden where true": ("n = Not(seen) m = Where(n, lowest, p)", lambda p, seen, **_: np.where(seen, p, LOWEST)),
    "a fill that still counts": (
        "h = Where(seen, p, small) m = Mul(h, small)",
        lambda p, seen, **_: np.where(seen, p, -2) * -2,
    ),
    "a bias before": (
        "b = Add(p, bias) m = Where(seen, b, small)",
        lambda p, seen, bias, **_: np.where(seen, p + bias, -2),
    ),
    "a bias after": (
        "h = Where(seen, p, small) m = Add(h, bias)",
        lambda p, seen, bias, **_: np.where(seen, p, -2) + bias,
    ),
    "two masks": (
        "h = Where(seen, p, never) m = Where(other, h, never)",
        lambda p, seen, other, **_: np.where(seen & other, p, -np.inf),
    ),
    "two masks with different fills": (
        "h = Where(seen, p, never) m = Where(other, h, small)",
        lambda p, seen, other, **_: np.where(other, np.where(seen, p, -np.inf), -2),
    ),
    "an added mask hides no NaN": (
        "h = Where(seen, zero, never) m = Add(p, h)",
        lambda p, seen, **_: p + np.where(seen, 0, -np.inf),
    ),
}
NUMBERS = {"never": -np.inf, "lowest": LOWEST, "small": -2.0, "zero": 0.0}


def check(spelling, device, precision, queries, keys):
    body, scores = SPELLINGS[spelling]
    random = np.random.default_rng(0)
    q, k, v = (random.integers(-8, 8, (2, rows, 16)).astype(np.float32) / 8 for rows in (queries, keys, keys))
    seen, other = random.random((2, 2, queries, keys)) < 0.7
    k[:, 3], k[:, -1, 0], seen[..., [3, -1]], seen[1, 0] = np.nan, np.inf, False, False
    extras = {"seen": seen, "other": other[:, :1], "bias": random.normal(size=(queries, keys)).astype(np.float32)}
    inputs = {"q": q, "k": k, "v": v} | {name: x for name, x in extras.items() if name in body}
    graph = Graph(  # The extra steps make the operands temporaries, which f16 precision narrows.
        f"a = Neg(q) c = Neg(k) t = Transpose <perm = [0, 2, 1]> (c) p = MatMul(a, t) {body} w = Softmax(m)"
        " y = MatMul(w, v)",
        inputs,
        {name: number for name, number in NUMBERS.items() if name in body},
    )
    model = pumice.load(graph.model(), device, precision=precision)
    expected = exactly(lambda q, k, v: softmax(scores(q @ k.mT, **extras)) @ v, q, k, v)
    np.testing.assert_allclose(model.run(inputs)["y"], expected, 0, 2e-3 if precision else 2e-6)
    assert "\n  attention" in model._dump()


@pytest.mark.devices("cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "opencl")))
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_keeps_its_meaning(spelling, queries, device):
    check(spelling, device, None, queries, 150)


@pytest.mark.parametrize(("precision", "queries", "keys"), [(None, 1, 70), (None, 9, 37), ("f16", 20, 64)])
def test_each_kernel_takes_a_mask_and_a_bias(precision, queries, keys, device):
    check("a bias after", device, precision, queries, keys)


@pytest.mark.slow
@pytest.mark.devices("vulkan", "opencl")
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("options", [VULKAN_MINIMUM, "checked=1", "cores=64"])
def test_a_mask_and_a_bias_on_other_kinds_of_gpu(options, queries, device):
    check("a bias after", with_options(device, options), "f16", queries, 45)
