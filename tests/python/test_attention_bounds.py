"""Attention's windows, lengths, shared heads, soft cap and sinks against NumPy, with no mask stored for a bound."""

import re

import numpy as np
import pytest

import pumice
from graphs import draw, with_options
from test_onnx_operators import build
from test_weak_devices import VULKAN_MINIMUM

HEADS, SHARED_HEADS, HEAD_SIZE = 4, 2, 16
SLOW_GPUS = [pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "swiftshader", "opencl")]


def attend(q, k, v, is_seen, softcap=0, bias=0, sinks=None, fill=-np.inf):
    """In f64, for [batch, heads, length, head size]. A query that sees no key gives NaN."""
    k, v = (np.repeat(x.astype("f8"), q.shape[1] // x.shape[1], 1) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = q @ k.mT / np.sqrt(q.shape[-1])
        scores = np.where(is_seen, (np.tanh(scores / softcap) * softcap if softcap else scores) + bias, fill)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - largest)
        sunk = 0 if sinks is None else np.exp(sinks[:, None, None] - largest)
        return weights / (weights.sum(-1, keepdims=True) + sunk) @ v


def operands(queries, keys, dtype="f4"):
    shapes = {"q": (2, HEADS, queries, HEAD_SIZE)} | dict.fromkeys("kv", (2, SHARED_HEADS, keys, HEAD_SIZE))
    return {name: x.astype(dtype) for name, x in draw(shapes, 0).items()}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 0, 4e-3 if actual.dtype == np.float16 else 4e-6)


def score_operands(model, feed):
    """The types of what the one attention kernel reads for each query and key."""
    (work,) = (node["work"] for node in model.profile(feed, runs=1).nodes if node["work"].startswith("attention"))
    return [dtype for dtype, keys in re.findall(r" (\w+)\[\d+,\d+,(\d+)\]", work)[3:] if keys != "1"]


# ONNX's Attention: its attributes, its further inputs, and which keys `j` the query at position `p` sees.
OPERATORS = {
    "causal": ("is_causal = 1", "", lambda p, j, **_: j <= p),
    "a window": ("left_window_size = 20, right_window_size = 3", "", lambda p, j, **_: (p - 20 <= j) & (j <= p + 3)),
    "a window with one end": ("left_window_size = 0", "", lambda p, j, **_: p <= j),
    "the widest window": (
        "left_window_size = 2147483646, right_window_size = 2147483646",
        ", , , , lengths",
        lambda j, lengths, **_: j < lengths,
    ),
    "lengths": ("softcap = 0.0", ", , , , lengths", lambda j, lengths, **_: j < lengths),
    "a capped window that ends at each length": (
        "is_causal = 1, left_window_size = 40, softcap = 1.5",
        ", , , , lengths",
        lambda p, j, lengths, **_: (p - 40 <= j) & (j <= p) & (j < lengths),
    ),
    "causal with a mask": ("is_causal = 1", ", mask", lambda p, j, mask, **_: (j <= p) & mask),
    "causal with a bias": ("is_causal = 1", ", bias", lambda p, j, **_: j <= p),
}


def check_operator(name, device, sizes, dtype="f4", is_fused=True):
    attributes, further, sees = OPERATORS[name]
    real = {"f2": "float16", "f4": "float", "f8": "double"}[dtype]
    inputs = f"{real}[2,4,n,16] q, {real}[2,2,m,16] k, {real}[2,2,m,16] v"
    inputs += f", bool[2,1,n,m] mask, {real}[n,m] bias, int64[2] lengths"
    source = build(inputs, f"y = Attention <{attributes}> (q, k, v{further})", 25)
    model = pumice.load(source.SerializeToString(), device)
    for queries, keys in sizes:
        feed = operands(queries, keys, dtype)
        random = np.random.default_rng(1)
        mask, bias = random.random((2, 1, queries, keys)) < 0.7, random.normal(size=(queries, keys)).astype(dtype)
        lengths = np.array([keys - 2, 3]).reshape(2, 1, 1, 1)
        p = np.arange(queries)[:, None] + (lengths - queries if "lengths" in further else 0)
        is_seen = np.broadcast_to(sees(p=p, j=np.arange(keys), lengths=lengths, mask=mask), mask.shape)
        softcap = 1.5 if "1.5" in attributes else 0
        expected = attend(*feed.values(), is_seen, softcap, bias if "bias" in further else 0)

        # What is hidden has no effect, even if it is no number.
        feed["k"][np.broadcast_to(~is_seen.any(2), feed["k"].shape[:3])] = np.nan
        in_bounds = np.broadcast_to(sees(p=p, j=np.arange(keys), lengths=lengths, mask=True), mask.shape)
        feed["v"][np.broadcast_to(~in_bounds.any(2), feed["v"].shape[:3])] = [np.nan, np.inf] * (HEAD_SIZE // 2)
        bias[~is_seen.any((0, 1))] = np.nan
        feed |= {"mask": mask, "bias": bias, "lengths": lengths.ravel()}
        assert_close(model.run(feed)["y"], np.where(is_seen.any(-1, keepdims=True), expected, 0))
    assert ("= attention" in model._dump()) == is_fused
    if is_fused:
        assert score_operands(model, feed) == {", mask": ["bool"], ", bias": ["f32"]}.get(further, [])


@pytest.mark.devices("cpu", SLOW_GPUS[0])
@pytest.mark.parametrize("name", OPERATORS)
def test_each_bound_hides_its_keys(name, device):
    check_operator(name, device, [(1, 70), (2, 9), (70, 150)])


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", OPERATORS)
def test_each_bound_on_cooperative_matrices(name, device):
    check_operator(name, device, [(1, 70), (70, 150)], "f2")


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(("options", "dtype"), [("attention=0", "f4"), ("", "f8")])
def test_the_spelled_out_form_means_the_same(name, options, dtype, device):
    check_operator(name, with_options(device, options), [(5, 30)], dtype, is_fused=False)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(("heads", "shared_heads"), [("h", "g"), ("h", 2), (4, "g"), ("h", 1)])
def test_the_numbers_of_heads_may_be_open(heads, shared_heads, device):
    inputs = f"float[b,{heads},n,16] q, float[b,{shared_heads},m,16] k, float[b,{shared_heads},m,16] v"
    model = pumice.load(build(inputs, "y = Attention <is_causal = 1> (q, k, v)", 25).SerializeToString(), device)
    feed = {name: x[:, :1] if shared_heads == 1 and name != "q" else x for name, x in operands(5, 9).items()}
    assert_close(model.run(feed)["y"], attend(*feed.values(), np.tri(5, 9, dtype=bool)))


def check_non_finite_values(device, queries, dtype):
    """A NaN or an infinity among a key's values reaches the queries that see the key, and no others."""
    real = {"f2": "float16", "f4": "float"}[dtype]
    inputs = f"{real}[2,4,{queries},16] q, {real}[2,2,150,16] k, {real}[2,2,150,16] v, int64[2] lengths"
    source = build(inputs, "y = Attention <is_causal = 1, left_window_size = 90> (q, k, v, , , , lengths)", 25)
    feed, lengths = operands(queries, 150, dtype), np.array([150, 150])
    behind = 150 - queries + np.arange(queries)[:, None] - np.arange(150)
    is_seen = (behind >= 0) & (behind <= 90)
    expected = attend(*feed.values(), is_seen)
    for column, key in enumerate([0, 7, 31, 32, 58, 59, 64, 100, 148, 149]):
        feed["v"][1, 0, key, column] = expected[1, :2, is_seen[:, key], column] = (np.nan, np.inf, -np.inf)[column % 3]
    assert_close(pumice.load(source.SerializeToString(), device).run(feed | {"lengths": lengths})["y"], expected)


@pytest.mark.devices("cpu", "vulkan", *SLOW_GPUS[1:])
@pytest.mark.parametrize(("queries", "dtype"), [(2, "f4"), (150, "f4"), (150, "f2")])
def test_values_that_are_not_finite_reach_only_the_queries_that_see_them(queries, dtype, device):
    check_non_finite_values(device, queries, dtype)


# What each key adds to its scores. Lazy rescaling has to notice a later score that is far above the earlier ones.
TRENDS = {
    "level": lambda key: 0 * key,
    "rising": lambda key: key / 4,
    "a late spike": lambda key: 30.0 * (key == 500),
    "too low to be exact at first": lambda key: np.where(key < 300, -4000.0, 0),
    "huge": lambda key: 0 * key + 2000.0,
}


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("is_causal", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_scores_may_rise_along_the_keys(is_causal, device):
    inputs = "float16[2,4,40,16] q, float16[2,2,700,16] k, float16[2,2,700,16] v, int64[2] lengths"
    source = build(inputs, f"y = Attention <is_causal = {is_causal}> (q, k, v, , , , lengths)", 25)
    model, feed = pumice.load(source.SerializeToString(), device), operands(40, 700, "f2")
    is_seen = np.tri(40, 700, 660, bool) | (not is_causal)
    feed["q"][..., 0] = np.where(np.arange(40) == 21, 4, 0)  # so that one query objects for all
    for trend in TRENDS.values():
        feed["k"][..., 0] = trend(np.arange(700))
        assert_close(model.run(feed | {"lengths": np.array([700, 700])})["y"], attend(*feed.values(), is_seen))


def check_grouped(device, queries, keys, dtype="f4"):
    """GroupQueryAttention with all that kernels must evaluate: offsets, a window, a cap, a bias and sinks."""
    real = {"f2": "float16", "f4": "float"}[dtype]
    source = build(
        f"{real}[2,n,64] q, {real}[2,n,32] k, {real}[2,n,32] v, {real}[2,2,m,16] past_k, {real}[2,2,m,16] past_v,"
        f" int32[2] last, {real}[1,4,n,m] bias, {real}[4] sinks",
        "y, present_k, present_v = com.microsoft.GroupQueryAttention"
        " <num_heads = 4, kv_num_heads = 2, local_window_size = 25, softcap = 2.0>"
        " (q, k, v, past_k, past_v, last, total, , , , bias, sinks)",
        total=np.int32(keys),
    )
    q, k, v = operands(queries, keys, dtype).values()
    bias, sinks = draw({"bias": (1, HEADS, queries, keys)}, 1)["bias"].astype(dtype), np.array([-np.inf, -1, 2, 90])
    last = np.array([keys - 1, queries + 1], np.int32)
    p = last[:, None] + 1 - queries + np.arange(queries)

    def merged(x):
        return x.swapaxes(1, 2).reshape(2, queries, -1)

    recent_k, recent_v = (merged(np.take_along_axis(x, p[:, None, :, None], 2)) for x in (k, v))
    feed = {"q": merged(q), "k": recent_k, "v": recent_v, "past_k": k, "past_v": v, "last": last, "bias": bias}
    feed["sinks"] = sinks.astype(dtype)
    behind = p[:, None, :, None] - np.arange(keys)
    model = pumice.load(source.SerializeToString(), device)
    assert_close(model.run(feed)["y"], merged(attend(q, k, v, (behind >= 0) & (behind < 25), 2, bias, sinks)))
    assert score_operands(model, feed) == ["f32"]


@pytest.mark.devices("cpu", "vulkan", *SLOW_GPUS[1:])
@pytest.mark.parametrize(("queries", "keys", "dtype"), [(1, 70, "f4"), (20, 150, "f4"), (20, 70, "f2")])
def test_each_kernel_takes_a_window_a_cap_and_sinks(queries, keys, dtype, device):
    check_grouped(device, queries, keys, dtype)


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (20, 45)])
@pytest.mark.parametrize("options", [VULKAN_MINIMUM, "checked=1", "cores=64", "fragment_layout=0"])
def test_a_window_a_cap_and_sinks_on_other_kinds_of_gpu(options, queries, keys, device):
    check_grouped(with_options(device, options), queries, keys, "f2")


# How models spell the mask `seen` from the positions `i` and `j`, what it means, and whether a mask has to stay.
TRIANGLE = np.tril(np.ones((1, 1, 40, 40), bool))
MASKS = {
    "compared positions": ("seen = LessOrEqual(j, i)", lambda i, j, **_: j <= i, False),
    "hidden where greater": ("h = Greater(j, i) seen = Not(h)", lambda i, j, **_: j <= i, False),
    "with no diagonal": ("seen = Less(j, i)", lambda i, j, **_: j < i, False),
    "after a past": ("p = Add(i, past) seen = GreaterOrEqual(p, j)", lambda i, j, past, **_: j <= i + past, False),
    "a window": (
        "d = Sub(i, j) a = GreaterOrEqual(d, zero) b = Less(d, three) seen = And(a, b)",
        lambda i, j, **_: (j <= i) & (i - j < 3),
        False,
    ),
    "a triangle of ones": ("o = Expand(yes, nm) seen = Trilu <upper = 0> (o)", lambda i, j, **_: j <= i, False),
    "a stored triangle": ("seen = Slice(triangle, starts, ends, axes)", lambda i, j, past, **_: j <= i + past, False),
    "a stored triangle of floats": (
        "s = Slice(reals, starts, ends, axes) h = Equal(s, nought) seen = Not(h)",
        lambda i, j, past, **_: j <= i + past,
        False,
    ),
    "causal and padded": ("c = LessOrEqual(j, i) seen = And(c, real)", lambda i, j, real, **_: (j <= i) & real, True),
    "causal or padded": ("c = LessOrEqual(j, i) seen = Or(c, real)", lambda i, j, real, **_: (j <= i) | real, True),
    "a triangle with a hole": (
        "seen = Slice(holed, starts, ends, axes)",
        lambda i, j, past, **_: (j <= i + past) & ((i + past != 17) | (j != 2)),
        True,
    ),
    "every other diagonal": ("d = Add(i, i) seen = LessOrEqual(j, d)", lambda i, j, **_: j <= 2 * i, True),
    "the other diagonal": ("d = Add(i, j) seen = Less(three, d)", lambda i, j, **_: i + j > 3, True),
}


def spelled_out(
    mask,
    fill,
    queries="n",
    keys="m",
    scores="u = Identity(x)",
    result="y = Identity(r)",
    masking="z = Where(seen, u, fill)",
):
    holed = TRIANGLE.copy()
    holed[..., 17, 2] = False
    source = build(
        f"float[2,4,{queries},16] q, float[2,4,{keys},16] k, float[2,4,{keys},16] v, bool[2,1,1,{keys}] real",
        "n1 = Shape <start = 2, end = 3> (q) m1 = Shape <start = 2, end = 3> (k) n = Squeeze(n1) m = Squeeze(m1)"
        " past1 = Sub(m1, n1) past = Squeeze(past1) nm = Concat <axis = 0> (n1, m1)"
        " starts = Concat <axis = 0> (past1, zero1) ends = Concat <axis = 0> (m1, m1)"
        f" rows = Range(zero, n, one) i = Unsqueeze(rows, one1) j = Range(zero, m, one) {mask}"
        f" t = Transpose <perm = [0, 1, 3, 2]> (k) g = MatMul(q, t) x = Mul(g, scale) {scores}"
        f" {masking} w = Softmax(z) r = MatMul(w, v) {result}",
        **{"zero": 0, "one": 1, "three": 3, "zero1": [0], "one1": [1], "two1": [2], "back": [-2], "far": [99]},
        **{"axes": [2, 3], "yes": True, "triangle": TRIANGLE, "holed": holed, "reals": TRIANGLE.astype("f4")},
        **{"nought": 0.0, "scale": 0.25, "cap": 1.5, "fill": fill},
    )
    return source.SerializeToString()


def spelled_feed(queries, keys):
    feed = draw({"q": (2, 4, queries, 16), "k": (2, 4, keys, 16), "v": (2, 4, keys, 16)}, 0)
    feed["k"][0, 0, -1] = np.nan
    return feed | {"real": np.random.default_rng(0).random((2, 1, 1, keys)) < 0.7}


@pytest.mark.devices("cpu", SLOW_GPUS[0])
@pytest.mark.parametrize(("fill", "sizes"), [(-np.inf, ("n", "m")), (-2.0, (9, 20))], ids=["open", "fixed"])
@pytest.mark.parametrize("name", MASKS)
def test_a_spelled_out_causal_mask_becomes_a_bound(name, fill, sizes, device):
    mask, sees, needs_mask = MASKS[name]
    model, feed = pumice.load(spelled_out(mask, fill, *sizes), device), spelled_feed(9, 20)
    if np.isfinite(fill):  # then hidden keys have a weight, and their values count
        feed["v"][1, 1, -1, 0] = np.nan
    is_seen = sees(i=np.arange(9)[:, None], j=np.arange(20), past=11, real=feed["real"])
    assert_close(model.run(feed)["y"], attend(feed["q"], feed["k"], feed["v"], is_seen, fill=fill))
    assert score_operands(model, feed) == (["bool"] if needs_mask else [])


LOWEST = float(np.finfo(np.float32).min)
CAUSAL, PADDED = "seen = LessOrEqual(j, i)", "c = LessOrEqual(j, i) seen = And(c, real)"
SELECTED = "bias = Where(seen, nought, fill)"
# Masks that are added to the scores, as transformers' are: how, what they hide, and what the kernel still has to read.
ADDED_MASKS = {
    "minus infinity": (CAUSAL, SELECTED, -np.inf, []),
    "the lowest number": (CAUSAL, SELECTED, LOWEST, []),
    "a product": (CAUSAL, "h = Not(seen) f = Cast <to = 1> (h) bias = Mul(fill, f)", LOWEST, []),
    "minus infinity, padded": (PADDED, SELECTED, -np.inf, ["bool"]),
    "the lowest number, padded": (PADDED, SELECTED, LOWEST, ["f32"]),
    "filled twice": (PADDED, "b = Where(c, nought, fill) bias = Where(real, b, fill)", LOWEST, ["f32"]),
}


@pytest.mark.devices("cpu", SLOW_GPUS[0])
@pytest.mark.parametrize("name", ADDED_MASKS)
def test_an_added_causal_mask_becomes_a_bound(name, device):
    """The first queries of a sequence that starts with padding see no key. A finite fill then weighs all alike."""
    mask, bias, fill, stored = ADDED_MASKS[name]
    source = spelled_out(f"{mask} {bias}", fill, keys="n", masking="z = Add(u, bias)")
    model, feed = pumice.load(source, device), spelled_feed(70, 70)
    feed["k"][0, 0, -1], feed["real"][:, 0, 0, :2] = 1, [[True], [False]]
    is_seen = np.tri(70, dtype=bool) & (feed["real"] if mask == PADDED else True)
    assert_close(model.run(feed)["y"], attend(feed["q"], feed["k"], feed["v"], is_seen, fill=fill))
    assert "keys_after=0" in model._dump()
    assert score_operands(model, feed) == stored


@pytest.mark.devices("cpu")
def test_a_spelled_out_soft_cap_joins_the_kernel(device):
    source = spelled_out("seen = LessOrEqual(j, i)", -np.inf, scores="e = Div(x, cap) f = Tanh(e) u = Mul(f, cap)")
    model, feed = pumice.load(source, device), spelled_feed(9, 20)
    assert_close(model.run(feed)["y"], attend(feed["q"], feed["k"], feed["v"], np.tri(9, 20, dtype=bool), 1.5))
    assert score_operands(model, feed) == []


@pytest.mark.devices("cpu")
def test_queries_that_a_slice_keeps_stay_at_their_positions(device):
    source = spelled_out("seen = LessOrEqual(j, i)", -np.inf, 9, 20, result="y = Slice(r, back, far, two1)")
    model, feed = pumice.load(source, device), spelled_feed(9, 20)
    expected = attend(feed["q"], feed["k"], feed["v"], np.tri(9, 20, dtype=bool))
    assert_close(model.run(feed)["y"], expected[:, :, -2:])
    assert re.search(r"= attention.* f32\[2,4,2,16\]", model._dump())


@pytest.mark.devices("cpu", SLOW_GPUS[0])
@pytest.mark.parametrize("queries", [1, 5])
def test_data_may_leave_no_keys_or_no_queries(queries, device):
    source = build(
        f"float[2,4,{queries},16] q, float[2,2,6,16] k, float[2,2,6,16] v, bool[6] keys, bool[{queries}] queries",
        "a = Compress <axis = 2> (k, keys) b = Compress <axis = 2> (v, keys) c = Compress <axis = 2> (q, queries)"
        " y = Attention <is_causal = 1> (q, a, b) y2 = Attention <is_causal = 1> (c, k, v)",
        25,
    )
    model, feed = pumice.load(source.SerializeToString(), device), operands(queries, 6)
    q, k, v = feed.values()
    for count in (3, 0, 2):
        y, y2 = model.run(feed | {"keys": np.arange(6) < count, "queries": np.arange(queries) < count}).values()
        is_seen = np.tri(queries, 6, dtype=bool)
        assert_close(y, attend(q, k[:, :, :count], v[:, :, :count], is_seen[:, :count]))
        assert_close(y2, attend(q[:, :, :count], k, v, is_seen[:count]))
