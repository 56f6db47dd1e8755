"""Turns results into ratios, a table and JSON."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from typing import Any

from bench.engines import PUMICE
from bench.measure import Result
from bench.suite import GEMM_CHAINS, GEMM_SIZE

Results = dict[str, dict[str, Result]]  # by case, then by engine

_CHAINS = [f"gemm-x{length}" for length in GEMM_CHAINS]


def _ratios(results: Results) -> dict[str, dict[str, float]]:
    """Pumice's time over each peer's, by peer and then by model. A wrong result of Pumice's has none."""
    ratios: dict[str, dict[str, float]] = {}
    for case, row in results.items():
        ours = row.get(PUMICE.name)
        if case in _CHAINS or ours is None or ours.status != "ok" or ours.milliseconds is None:
            continue
        for peer, theirs in row.items():
            if peer != PUMICE.name and theirs.milliseconds:
                ratios.setdefault(peer, {})[case] = ours.milliseconds / theirs.milliseconds
    return ratios


def _gemm_rates(results: Results) -> dict[str, float]:
    """TFLOP/s, from the time that the longer chain's further products add."""
    rates = {}
    short, long = (results.get(name, {}) for name in _CHAINS)
    operations = 2 * GEMM_SIZE**3 * (GEMM_CHAINS[1] - GEMM_CHAINS[0])
    for engine in short:
        pair = (short[engine], long.get(engine))
        times = [result.milliseconds for result in pair if result and result.status == "ok" and result.milliseconds]
        if len(times) == 2:
            rates[engine] = operations / (times[1] - times[0]) / 1e9
    return rates


def as_json(results: Results) -> dict[str, Any]:
    ratios = _ratios(results)
    return {
        "results": {case: {engine: asdict(result) for engine, result in row.items()} for case, row in results.items()},
        "ratios": ratios,
        "geometric_means": {peer: statistics.geometric_mean(row.values()) for peer, row in ratios.items()},
        "gemm_tflops": _gemm_rates(results),
    }


def progress_line(case: str, engine: str, result: Result) -> str:
    words = [f"{case:13} {engine:14}"]
    if result.milliseconds is not None:
        words.append(f"{result.milliseconds:9.3f} ms")
    if result.error is not None and result.other_input_error is not None:
        words.append(f"error {result.error:.1e} (another input: {result.other_input_error:.1e})")
    if result.details:
        words.append(f"{result.details['dispatches']} dispatches")
        if fallbacks := result.details["cpu_fallbacks"]:
            words.append(f"{len(fallbacks)} nodes on the CPU")
    if result.status != "ok":
        words.append(f"{result.status.upper()}: {result.note[:400]}")
    return "  ".join(words)


def _cell(result: Result | None, ratio: float | None) -> str:
    if result is None or result.status == "unavailable":
        return "-"
    if result.milliseconds is None:
        return result.status
    text = f"{result.milliseconds:.3f}" + (f" ({ratio:.2f})" if ratio else "")
    return text if result.status == "ok" else f"{text} {result.status}"


def table(results: Results) -> str:
    """In Markdown."""
    summary = as_json(results)
    ran = [engine for row in results.values() for engine, result in row.items() if result.status != "unavailable"]
    engines = list(dict.fromkeys(ran))
    rows = [
        [case, *(_cell(row.get(engine), summary["ratios"].get(engine, {}).get(case)) for engine in engines)]
        for case, row in results.items()
        if case not in _CHAINS
    ]
    for title, figures, form in (
        ("geometric mean", summary["geometric_means"], "({:.2f})"),
        (f"GEMM {GEMM_SIZE}^3, TFLOP/s", summary["gemm_tflops"], "{:.1f}"),
    ):
        if figures:
            rows.append([title, *(form.format(figures[engine]) if engine in figures else "" for engine in engines)])
    header = ["ms (Pumice's time over it)", *engines]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
