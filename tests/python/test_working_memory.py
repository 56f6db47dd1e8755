"""Models take their working memory from their device's pool, and keep none of it."""

import numpy as np
import pytest

import pumice
from graphs import Graph, with_options
from small_models import model_bytes

pytestmark = pytest.mark.devices("cpu", "vulkan")

TOTAL = Graph("a = Softmax<axis=0>(x) b = Softmax(a) s = Mul(a, b) y = ReduceSum(s)", {"x": ("n", 64)})
KIB = 1024


def held(device):
    return device.memory_stats()["live_bytes"], device.memory_stats()["reserved_bytes"]


def test_after_a_trim_an_idle_model_holds_only_its_weights_and_state(device):
    graph = """sum (float[n, 16] x, float[1, 16] total) => (float[n, 16] y, float[1, 16] next) <int64[1] axes = {0}> {
        y = Softmax<axis = 0>(x)
        column = ReduceSum(y, axes)
        next = Add(total, column)
    }"""
    device = pumice.get_device(device, cache=False)
    model = pumice.load(model_bytes(graph), device, state={"next": "total"})
    for rows in (100, 7, 1000):
        model.run(np.ones((rows, 16), np.float32))
        model(np.ones((rows, 16), np.float32)).wait()
    device.trim()
    assert device.memory_stats()["live_bytes"] == model.stats()["weight_bytes"] + 16 * 4
    np.testing.assert_allclose(model.state["total"], np.full((1, 16), 6), rtol=1e-4)
    del model
    device.trim()
    assert held(device) == (0, 0)


def test_sizes_that_data_decides_share_one_arena():
    graph = """frames (int64[1] count, float[8, 8, 3] w) => (float[1, 8, ?] y) <int64[2] lead = {1, 8}> {
        shape = Concat<axis = 0>(lead, count)
        first = ReduceMax(w)
        x = Expand(first, shape)
        a = Conv<pads = [1, 1]>(x, w)
        b = Conv<pads = [1, 1]>(a, w)
        y = Add(a, b)
    }"""
    device = pumice.get_device("cpu://?threads=1", cache=False)
    model, reserved = pumice.load(model_bytes(graph), device), []
    for count in range(20_000, 2_000, -500):
        model.run([count], np.ones((8, 8, 3), np.float32))
        reserved.append(device.memory_stats()["reserved_bytes"])
    assert 600 * KIB < reserved[0] <= max(reserved) < 1.5 * reserved[0]
    device.trim()
    assert held(device)[1] == model.stats()["weight_bytes"]


def test_models_share_an_arena_which_goes_with_them():
    device = pumice.get_device("cpu", cache=False)
    models = [pumice.load(TOTAL.model(), device) for _ in range(4)]
    for rows, model in zip((100, 2000, 500, 4000), models, strict=True):
        model.run(TOTAL.feed(n=rows))
    assert held(device) == (0, model.stats()["arena_bytes"])
    del models, model
    assert held(device) == (0, 0)


@pytest.mark.devices("vulkan")
def test_one_models_idle_memory_never_makes_another_run_out(device):
    feed = TOTAL.feed(n=2048)
    alone = pumice.load(TOTAL.model(), pumice.get_device(device, cache=False))
    expected = alone.run(feed)["y"]
    limit = alone.stats()["arena_bytes"] + 4 * KIB
    device = pumice.get_device(with_options(device, f"max_memory_bytes={limit}"), cache=False)
    first, second = (pumice.load(TOTAL.model(), device) for _ in range(2))
    for model in (first, second, first):
        assert model.run(feed)["y"] == expected
    large = pumice.asarray(np.zeros(limit - 4 * KIB, np.uint8), device)
    del large
    assert second.run(feed)["y"] == expected
    weights = Graph("y = MatMul(x, w)", {"x": (1, 64)}, {"w": (64, limit // 64 // 8)})
    pumice.load(weights.model(), device).run(weights.feed())


def test_two_open_sizes_soon_need_no_more_recordings():
    model = pumice.load(Graph("y = Softmax(x)", {"x": ("batch", "length", 4)}).model(), "cpu")
    sizes = [(batch, length) for batch in range(1, 9) for length in range(1, 129, 3)]
    counts = []
    for _ in range(2):
        for size in sizes:
            model.run(np.ones((*size, 4), np.float32))
        counts.append(model.stats()["recordings"])
    assert 64 < counts[0] == counts[1]


def test_max_dims_reserves_the_working_memory_at_load(device):
    device = pumice.get_device(device, cache=False)
    model = pumice.load(TOTAL.model(), device, max_dims={"n": 100})
    peak = device.memory_stats()["peak_bytes"]
    for rows in (1, 100, 40):
        model.run(TOTAL.feed(n=rows))
    assert device.memory_stats()["peak_bytes"] <= peak + 4  # on the CPU, the result is an array on the device


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("options", ["", "max_binding_bytes=4096", "fast_upload=0&fast_readback=0", "checked=1"])
def test_arrays_that_are_shorter_than_their_bucket_are_used_where_they_lie(options, device):
    graph = Graph("y = Add(a, b)", {"a": ("n", 5), "b": ("n", 5)})
    model = pumice.load(graph.model(), with_options(device, options), max_dims={"n": 512})
    for rows in (257, 512, 300):
        a, b = graph.feed(n=rows).values()
        np.testing.assert_array_equal(model(model(pumice.asarray(a, model.device), b), b), a + b + b)
