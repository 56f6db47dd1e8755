"""The benchmark's own checks and arithmetic."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

from bench import exports, report
from bench.jobs import Engine, Prepared, Setting
from bench.measure import Result, measure
from bench.suite import Case
from bench.workers import Failure, Worker

CASE = Case("double", "double", lambda random: {"x": random.standard_normal(100)})
EXPECTED = 2 * CASE.inputs("f32")["x"]


@pytest.mark.parametrize(
    ("run", "status"),
    [
        (lambda inputs: 2 * inputs["x"], "ok"),
        (lambda inputs: 2.001 * inputs["x"], "wrong"),
        (lambda inputs: 2 * inputs["x"][None], "wrong"),
        (lambda inputs: np.nan * inputs["x"], "wrong"),
        (lambda _: EXPECTED, "wrong"),
    ],
    ids=["right", "slightly off", "another shape", "NaN", "deaf to its input"],
)
def test_only_a_right_engine_passes_the_check(tmp_path, monkeypatch, run, status):
    np.save(tmp_path / "reference.npy", EXPECTED)
    monkeypatch.setattr(exports, "reference_path", lambda _: tmp_path / "reference.npy")
    engine = Engine("fake", lambda _: Prepared({"run": run}, "1"), "numpy", on_cpu=True)
    assert measure(engine, CASE, Setting("cpu", False, "f32", threads=1, runs=3), lambda: None).status == status


def test_ratios_leave_out_wrong_results_and_the_gemm_rate_leaves_out_transfers():
    times = {"a": (1, 2), "b": (8, 1), "c": (1, 100), "gemm-x2": (4, 3.5), "gemm-x18": (12, 7.5)}
    results = {
        case: {"pumice": Result("wrong" if case == "c" else "ok", "", ours), "peer": Result("ok", "", theirs)}
        for case, (ours, theirs) in times.items()
    }
    summary = report.as_json(results)
    assert summary["ratios"] == {"peer": {"a": 0.5, "b": 8}}
    assert summary["geometric_means"] == pytest.approx({"peer": 2})
    assert summary["gemm_tflops"] == pytest.approx({"pumice": 274.9, "peer": 549.8}, abs=0.1)
    assert "1.000 wrong" in report.table(results)


@pytest.mark.parametrize(
    ("work", "timeout", "cause"),
    [
        (partial(int, "x"), 60, "ValueError"),
        (partial(os._exit, 3), 60, "status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), 60, "Killed"),
        (partial(time.sleep, 60), 0.1, "no answer"),
    ],
)
def test_a_worker_that_fails_costs_only_its_own_result(work, timeout, cause):
    with pytest.raises(Failure, match=cause):
        Worker(work, timeout).result()


@pytest.mark.slow
def test_one_command_exports_checks_and_times(tmp_path):
    line = f"-m bench --device cpu --models mobilenetv2 --runs 3 --json {tmp_path}/results.json"
    subprocess.run([sys.executable, *line.split()], check=True)
    results = json.loads((tmp_path / "results.json").read_text())["results"]["mobilenetv2"]
    assert {engine: result["status"] for engine, result in results.items()} == dict.fromkeys(
        ["pumice", "torch-eager", "ort-cpu"], "ok"
    )
