"""The benchmark's figures that need no peer, and its chart."""

from xml.etree import ElementTree

import numpy as np
import pytest

from bench import bandwidth, chart, loading
from small_models import DIGITS, SEVEN


def test_the_chart_has_a_bar_in_proportion_for_each_right_result():
    def result(milliseconds, status="ok"):
        return {"status": status, "milliseconds": milliseconds}

    results = {
        "a": {"pumice": result(1), "peer": result(4)},
        "b": {"pumice": result(3), "peer": result(1, "wrong")},
        "gemm-x2": {"pumice": result(9)},
    }
    picture = ElementTree.fromstring(chart.draw({"device_name": "<A & B>", "precision": "f16", "results": results}))
    *_, ours, theirs, alone = (float(bar.get("width")) for bar in picture.findall("{*}rect"))
    assert (4 * ours, alone) == (theirs, theirs)
    title, *words = (text.text for text in picture.findall("{*}text"))
    assert title.startswith("<A & B>, f16")
    assert words == ["Pumice", "peer", "a", "1", "4", "b", "3"]


def test_each_bandwidth_kernel_is_checked_and_set_beside_a_copy():
    rates = bandwidth.measure("cpu", "f32", 1 << 17)
    copy = rates["copy, Pumice"]["GB/s"]
    assert len(rates) >= 7
    assert rates["silu"]["GB/s"] / copy == pytest.approx(
        rates["silu"]["% of copy"] / rates["copy, Pumice"]["% of copy"]
    )


@pytest.mark.devices("vulkan")
def test_memory_beyond_the_weights(device):
    figures = loading.measure_memory(DIGITS, {"images": np.load(SEVEN)}, device)
    assert figures["weights MB"] == pytest.approx(figures["file MB"], rel=0.2)
    assert 0 < figures["peak MB beyond them"] <= figures["reserved MB beyond them"]
