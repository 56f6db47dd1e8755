"""Long work is cut into submits, and a long dispatch into ranges of its grid, with the same results."""

import logging

import numpy as np
import pytest

import pumice
from graphs import Graph, assert_matches, reference

pytestmark = pytest.mark.devices("vulkan", "swiftshader", "opencl")

# With two cores and a microsecond to fill, each submit has two workgroups, whatever the clock says.
SHORTEST = {"cores": 2, "submit_us": 1}
SOFTMAX = Graph("y = Softmax(x)", {"x": ("rows", 2048)})


@pytest.fixture(autouse=True)
def debug_messages(caplog):
    caplog.set_level(logging.DEBUG, "pumice")


def with_options(uri, options):
    uri += "" if "://" in uri else "://"
    return uri + ("&" if "?" in uri else "?") + "&".join(f"{key}={value}" for key, value in options.items())


def count_measured_submits(caplog, call):
    caplog.clear()
    result = call()
    return caplog.text.count("a submit of"), result


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        pytest.param(SOFTMAX, {"max_groups": 11}, id="a folded grid"),
        pytest.param(
            Graph("y = Conv<pads=[1,1,1,1]>(x, w)", {"x": (1, 8, 48, 48)}, {"w": (16, 8, 3, 3)}),
            {},
            id="convolution",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranges_give_the_bits_that_the_whole_grid_does(device, caplog, graph, options):
    source, feed = graph.model(), graph.feed(rows=75)
    whole = pumice.load(source, with_options(device, options | {"cores": 2, "submit_us": 10**9}))
    submits, expected = count_measured_submits(caplog, lambda: whole.run(feed))
    assert submits == 0
    assert_matches(expected, reference(source, feed))

    cut = pumice.load(source, with_options(device, options | SHORTEST))
    counts = []
    for call in (cut.run, cut.run, cut.run, lambda feed: {"y": cut(feed)}):
        submits, results = count_measured_submits(caplog, lambda call=call: call(feed))
        np.testing.assert_array_equal(results["y"], expected["y"])
        counts.append(submits)
    assert min(counts[:2]) > 3  # two runs are measured, and the rest replay what those found
    assert counts[2:] == [0, 0]
    assert cut.stats()["dispatches"] == whole.stats()["dispatches"]


@pytest.mark.devices("vulkan")
def test_profiles_and_tuning_keep_to_short_submits(device, caplog):
    source, feed = SOFTMAX.model({"rows": 40}), SOFTMAX.feed(rows=40)
    submits, model = count_measured_submits(caplog, lambda: pumice.load(source, with_options(device, SHORTEST), tune=2))
    assert submits > 20
    assert [candidate["verdict"] for candidate in model.tuning()[0]["candidates"]] == ["right", "right"]
    submits, profile = count_measured_submits(caplog, lambda: model.profile(feed, runs=1))
    assert submits > 6
    assert [(node["times_called"], len(node["launches"])) for node in profile.nodes] == [(1, 1)]
