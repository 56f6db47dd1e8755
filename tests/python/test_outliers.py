"""A convolution's result depends only on its own window, within rounding, whatever lies beside that."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pumice
from graphs import Graph

HEIGHT, WIDTH = 14, 19


def convolve(x, w):
    windows = sliding_window_view(np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2))
    with np.errstate(invalid="ignore"):
        return np.tensordot(w.astype(float), windows, ([1, 2, 3], [0, 3, 4]))[None]


def check(model, x, w):
    found, expected = model.run(x)["y"], convolve(x, w)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    bound = 1e-5 * convolve(np.abs(x), np.abs(w))
    assert (np.abs(found[finite] - expected[finite]) <= bound[finite]).all()


def load(w):
    graph = Graph("y = Conv<pads = [1, 1, 1, 1]>(x, w)", {"x": (1, w.shape[1], HEIGHT, WIDTH)}, {"w": w})
    return pumice.load(graph.model(), "cpu")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


# The last filter is so large that Winograd's method transforms it as it is used.
@pytest.mark.parametrize(("outputs", "channels"), [(16, 16), (80, 48), (144, 128)])
def test_one_outlier_spoils_only_the_windows_that_hold_it(outputs, channels):
    w = normal(outputs, channels, 3, 3) / 16
    model = load(w)
    places = [(slice(None), 5, 6), (3, 0, 0), (channels - 1, HEIGHT - 1, WIDTH - 1), (7, 8, 3)]
    for index, value in enumerate([30, 300, -9999, 1e9, 1e20, 1e38, np.inf, np.nan]):
        x = normal(1, channels, HEIGHT, WIDTH)
        x[0][places[index % len(places)]] = value
        check(model, x, w)


def test_faint_and_empty_regions_keep_their_own_precision():
    x, w = normal(1, 16, HEIGHT, WIDTH), normal(16, 16, 3, 3)
    x[..., :6] *= 1e-6
    x[..., 9:, :] = 0
    check(load(w), x, w)


def test_a_channel_of_large_values_and_small_weights_hides_no_outlier():
    x, w = normal(1, 16, HEIGHT, WIDTH), normal(16, 16, 3, 3)
    x[:, 0] *= 1e7
    w[:, 0] *= 1e-7
    x[0, 1, 5, 6] = 1e7
    check(load(w), x, w)


def test_an_infinite_weight_gives_what_plain_sums_do():
    x, w = normal(1, 16, HEIGHT, WIDTH), normal(16, 16, 3, 3)
    w[2, 3, 1, 1] = np.inf
    check(load(w), x, w)


@pytest.mark.parametrize("device", ["cpu", "cpu://?isa=baseline"])
@pytest.mark.parametrize("ending", ["Relu", "Tanh"])
def test_squares_of_both_kinds_are_finished_alike(ending, device):
    body = f"c = Conv<pads = [1, 0, 1, 2]>(x, w, b) s = Add(c, x) y = {ending}(s)"
    graph = Graph(body, {"x": (2, 80, HEIGHT, WIDTH)}, {"w": normal(80, 80, 3, 3) / 27, "b": (80,)})
    feed = graph.feed()
    feed["x"][:, 0, ::6, ::11] = np.nan
    found = pumice.load(graph.model(), device).run(feed)["y"]
    expected = pumice.load(graph.model(), "cpu://?winograd=0").run(feed)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
