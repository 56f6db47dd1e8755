"""What the runtime does around kernels: compiling again when it must, faults, fallbacks, and calls in flight."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pumice
from graphs import Graph, assert_matches, reference, with_options

pytestmark = pytest.mark.devices("cpu", "vulkan")

PROJECTED_SUM = Graph("s = Add(a, b) y = MatMul(s, w)", {"a": ("n", 64), "b": ("n", 64)}, {"w": (64, 64)})
LOOKUP = Graph("y = Gather(table, i)", {"i": np.array([1, 2])}, {"table": (4, 8)})


def ones(*shape):
    return np.ones(shape, np.float32)


def test_calls_that_break_an_assumption_are_compiled_again_on_the_same_weights(device):
    model = pumice.load(PROJECTED_SUM.model(), device=device)
    weight_bytes = model.stats()["weight_bytes"]
    for rows_a, rows_b in [(3, 3), (3, 1), (0, 0), (9, 9), (3, 1)]:
        feed = {"a": ones(rows_a, 64), "b": ones(rows_b, 64)}
        assert_matches(model.run(feed), reference(PROJECTED_SUM.model(), feed))
    assert model.stats()["specializations"] == 4  # by name, by size, exactly, and empty
    assert model.stats()["weight_bytes"] == weight_bytes


def test_sizes_that_do_not_fit_are_named(device):
    model = pumice.load(PROJECTED_SUM.model(), device=device)
    with pytest.raises(pumice.InputError, match=r"do not fit.*Add.*\[3,64\] and \[2,64\] do not broadcast"):
        model.run({"a": ones(3, 64), "b": ones(2, 64)})


@pytest.mark.parametrize("head", ["s = Identity(a)", "q = SequenceConstruct(a) s = ConcatFromSequence<axis=0>(q)"])
def test_the_input_at_fault_is_named_first(head):
    graph = Graph(f"{head} t = Add(s, b) y = Add(t, c)", {"a": ("n",), "b": ("n",), "c": ("n",)})
    model = pumice.load(graph.model(), "cpu")
    with pytest.raises(pumice.InputError, match=r'^input "a" is f32\[2\], but its dimension "n" is 3 in "b"'):
        model.run(ones(2), ones(3), ones(3))
    with pytest.raises(pumice.InputError, match=r'^input "c" is f32\[2\]'):
        model.run(ones(3), ones(3), ones(2))
    model = pumice.load(Graph(f"{head} y = Add(s, b)", {"b": (3,), "a": ("n",)}).model(), "cpu")
    with pytest.raises(pumice.InputError, match=r'^input "a" is f32\[2\], so the inputs do not fit'):
        model.run(ones(3), ones(2))


def test_a_warm_call_records_nothing(device):
    model = pumice.load(PROJECTED_SUM.model(), device=device)
    for rows in (30, 25, 32, 30):
        model.run(PROJECTED_SUM.feed(n=rows))
    assert model.stats()["recordings"] == 1


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_is_an_error_and_the_model_goes_on(index, device):
    model = pumice.load(LOOKUP.model(), device=device)
    with pytest.raises(pumice.InputError, match=r"index is out of range for axis 0 of f32\[4,8\]"):
        model.run({"i": [0, index]})
    assert_matches(model.run(LOOKUP.feed()), reference(LOOKUP.model(), LOOKUP.feed()))


def test_a_fault_follows_the_arrays_that_it_spoiled(device):
    lookup = pumice.load(LOOKUP.model(), device=device)
    negate = pumice.load(Graph("y = Neg(x)", {"x": (2, 8)}).model(), device=device)
    spoiled, *sound = [negate(lookup(i=[0, index])) for index in (9, 1, 2, 3)]
    with pytest.raises(pumice.InputError, match="out of range"):
        spoiled.numpy()
    for index, array in enumerate(sound, 1):
        np.testing.assert_array_equal(array.numpy(), -lookup.run({"i": [0, index]})["y"])


def test_threads_get_the_serial_results(device):
    model = pumice.load(PROJECTED_SUM.model(), device=device)
    feeds = [PROJECTED_SUM.feed(n=1 + call % 9) for call in range(100)]
    with ThreadPoolExecutor(8) as pool:
        for feed, results in zip(feeds, list(pool.map(model.run, feeds)), strict=True):
            np.testing.assert_array_equal(results["y"], model.run(feed)["y"])


@pytest.mark.devices("vulkan")
def test_results_that_are_made_on_the_device_reach_the_host(device):
    graph = Graph("y = MatMul(x, w) y2 = Transpose(y)", {"x": ("n", 64)}, {"w": (64, 64)})
    direct, staged = (pumice.load(graph.model(), with_options(device, option)) for option in ("", "fast_readback=0"))
    for rows in (32, 29, 31):
        feed = graph.feed(n=rows)
        assert_matches(staged.run(feed), reference(graph.model(), feed))
    direct.run(feed)
    if pumice.get_device(device).info["type"] != "discrete":  # where they are staged in any case
        assert staged.stats()["arena_bytes"] - direct.stats()["arena_bytes"] == 2 * 32 * 64 * 4  # y and y2


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("options", ["", "fast_upload=0"])
def test_a_step_that_the_gpu_cannot_run_goes_to_the_cpu_and_is_reported(options, device):
    body = "a = MatMul(x, w) d = Cast <to = 11> (a) s = Softmax(d) f = Cast <to = 1> (s) y = MatMul(f, w)"
    graph = Graph(body, {"x": (3, 8)}, {"w": (8, 8)})
    model = pumice.load(graph.model(), with_options(device, options))
    assert_matches(model.run(graph.feed()), reference(graph.model(), graph.feed()))
    assert len(model.stats()["cpu_fallbacks"]) == 1
