"""Memory stays flat over many runs and loads, and many threads get the serial results."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pumice
from small_models import model_bytes

# Two open sizes, and weights. The numbers are small integers, so every device's sums are exact.
SCORES = model_bytes("""
    scores (float[batch, length, 4] x) => (float[batch, length, 1] y)
        <float[4, 4] w = {1, 0, 2, 0, 0, 1, 0, -1, 3, 0, 1, 0, 0, -2, 0, 1}, int64[1] last = {2}> {
        product = MatMul(x, w)
        positive = Relu(product)
        y = ReduceSum(positive, last)
    }""")
W = np.array([[1, 0, 2, 0], [0, 1, 0, -1], [3, 0, 1, 0], [0, -2, 0, 1]], np.float32)


def random_input(random, batches=4, lengths=40):
    shape = (random.integers(1, batches + 1), random.integers(1, lengths + 1), 4)
    return random.integers(-9, 9, shape).astype(np.float32)


def check_run(model, x, waits):
    y = model.run(x)["y"] if waits else model(pumice.asarray(x, model.device)).numpy()
    assert np.array_equal(y, np.maximum(x @ W, 0).sum(2, keepdims=True))


def resident_bytes(device):
    device.trim()
    pumice.get_device("cpu").trim()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth_over(rounds, step, device):
    """How much resident memory `rounds` steps add, once a fifth as many have filled the caches."""
    for number in range(rounds // 5):
        step(number)
    before = resident_bytes(device)
    for number in range(rounds):
        step(number)
    return resident_bytes(device) - before


def after_runs(runs, device):
    """The growth of resident memory, once it is checked that no buffer is left."""
    own_device, random = pumice.get_device(device, cache=False), np.random.default_rng(0)
    on_the_host = pumice.get_device("cpu").memory_stats()["live_buffers"]
    models = [pumice.load(SCORES, own_device)]
    growth = growth_over(runs, lambda number: check_run(models[0], random_input(random), number % 2), own_device)
    models.clear()
    assert own_device.memory_stats()["live_buffers"] == 0
    assert pumice.get_device("cpu").memory_stats()["live_buffers"] <= on_the_host
    return growth


def after_loads(cycles, device):
    own_device, x = pumice.get_device(device, cache=False), np.ones((2, 5, 4), np.float32)
    growth = growth_over(cycles, lambda number: check_run(pumice.load(SCORES, own_device), x, number % 2), own_device)
    assert own_device.memory_stats()["live_buffers"] == 0
    return growth


# These are too short for a driver's compiler and its threads to settle, so resident memory says nothing yet.
@pytest.mark.parametrize(("work", "count"), [(after_runs, 1000), (after_loads, 10)])
def test_no_buffer_is_left(work, count, device):
    work(count, device)


@pytest.mark.slow
@pytest.mark.parametrize(("work", "count"), [(after_runs, 10_000), (after_loads, 200)])
def test_resident_memory_is_flat(work, count, device, record_property):
    growth = work(count, device)
    record_property("growth", growth)
    assert growth < 2 << 20


def test_eight_threads_get_the_serial_results(device):
    model, random = pumice.load(SCORES, device), np.random.default_rng(1)
    inputs = [random_input(random) * np.float32(0.37) for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda x: model.run(x)["y"], inputs))
    for x, y in zip(inputs, together, strict=True):
        np.testing.assert_array_equal(y, model.run(x)["y"])
