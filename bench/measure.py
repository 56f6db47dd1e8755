"""Checks and times one engine on one case."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bench import exports
from bench.jobs import Engine, Job, Prepared, Run, Setting, Unavailable
from bench.suite import DECODED_TOKENS, TOLERANCES, Case, Inputs

# Long enough for a GPU's clock to rise, and for a median that one disturbance does not move.
_WARM_UP_SECONDS = 0.2
_LEAST_SECONDS = 0.3


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "wrong", "unchecked", "failed", "unavailable"]
    note: str = ""
    milliseconds: float | None = None
    runs: int = 0
    error: float | None = None  # relative L2, against the reference
    other_input_error: float | None = None  # the same for another input's output, which has to fail the check
    version: str = ""
    way: str = ""
    details: Any = None


def _relative_error(output: NDArray[Any], reference: NDArray[Any]) -> float | None:
    """None where the two cannot be compared at all."""
    if output.shape != reference.shape or not np.isfinite(output).all():
        return None
    # Not np.linalg.norm, whose BLAS threads would spin on through the next timing.
    return float(np.sqrt(np.square(output.astype(np.float64) - reference).sum() / np.square(reference).sum()))


def _seconds_of(
    run: Run, rewind: Callable[[], None], inputs: Inputs, least_runs: int, least_seconds: float
) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + least_seconds
    while len(times) < least_runs or time.perf_counter() < end:
        if len(times) % DECODED_TOKENS == 0:
            rewind()
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    rewind()
    return times


def _check_and_time(
    prepared: Prepared, run: Run, inputs: Inputs, other_inputs: Inputs, case: Case, setting: Setting
) -> Result:
    reference = np.load(exports.reference_path(case)).astype(np.float64)
    prepared.rewind()
    other_error = _relative_error(run(other_inputs), reference)
    _seconds_of(run, prepared.rewind, inputs, setting.runs // 10, _WARM_UP_SECONDS)
    times = _seconds_of(run, prepared.rewind, inputs, setting.runs, _LEAST_SECONDS)
    error = _relative_error(run(inputs), reference)
    result = Result("ok", "", statistics.median(times) * 1e3, len(times), error, other_error)
    tolerance = TOLERANCES[setting.precision]
    if error is None or other_error is None:
        return replace(result, status="wrong", note="the output is not finite, or has the wrong shape")
    if error >= tolerance:
        return replace(result, status="wrong", note=f"the error is {error:.1e}, and the bound {tolerance:.0e}")
    if other_error < tolerance:
        return replace(result, status="wrong", note="another input's output passes the check too")
    return result


def measure(engine: Engine, case: Case, setting: Setting, wait_for_turn: Callable[[], None]) -> Result:
    setting = replace(setting, precision=case.precision or engine.precision(setting))
    job = Job(case, setting, functools.cache(wait_for_turn))
    inputs, other_inputs = (case.inputs(setting.precision, seed) for seed in (0, 1))
    try:
        prepared = engine.prepare(job)
    except Unavailable as reason:
        return Result("unavailable", str(reason))
    job.wait_for_turn()
    gc.disable()
    results = [
        replace(_check_and_time(prepared, run, inputs, other_inputs, case, setting), way=way)
        for way, run in prepared.ways.items()
    ]
    best = min(results, key=lambda result: (result.status != "ok", result.milliseconds))
    if not prepared.can_be_checked:
        best = replace(best, status="unchecked", note="it ran with other weights")
    return replace(best, version=prepared.version, details=prepared.details())
