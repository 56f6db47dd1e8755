"""Draws the suite's results as an SVG chart: python -m bench.chart results.json docs/performance.svg

Each model has a bar for each engine, as long as its time over that of the model's slowest engine shown.
"""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

_TITLES = {
    "pumice": "Pumice",
    "torch-compile": "torch.compile + CUDA graph",
    "torch-graph": "PyTorch + CUDA graph",
    "torch-eager": "PyTorch eager",
    "ort-webgpu": "ONNX Runtime WebGPU",
    "ort-cpu": "ONNX Runtime CPU",
    "iree": "IREE",
}
_COLOURS = ("#d55e00", "#0072b2", "#56b4e9", "#999999", "#009e73", "#cc79a7", "#e69f00", "#333333")
_WIDTH, _MARGIN, _LEFT, _LONGEST = 760, 16, 130, 530
_BAR, _GAP, _LINE, _LEGEND_COLUMNS = 14, 12, 20, 3


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{attributes}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{length:.1f}" height="{_BAR - 2}" fill="{colour}"/>'


def draw(summary: dict[str, Any], engines: list[str] | None = None) -> str:
    """`summary` is what the suite's --json writes. Results that failed their check are left out."""
    rows = {
        case: {engine: result["milliseconds"] for engine, result in row.items() if result["status"] == "ok"}
        for case, row in summary["results"].items()
        if not case.startswith("gemm")
    }
    timed = dict.fromkeys(engine for row in rows.values() for engine in row)
    shown = [engine for engine in engines or timed if engine in timed]
    colours = {engine: _COLOURS[place % len(_COLOURS)] for place, engine in enumerate(shown)}

    title = f"{summary['device_name']}, {summary['precision']}: milliseconds from host to host (shorter is faster)"
    parts = [_text(_MARGIN, _MARGIN + 10, title, ' font-size="14" font-weight="bold"')]
    y = _MARGIN + _LINE + 4
    for place, engine in enumerate(shown):
        x = _MARGIN + place % _LEGEND_COLUMNS * (_WIDTH // _LEGEND_COLUMNS)
        y += _LINE if place and place % _LEGEND_COLUMNS == 0 else 0
        parts += [_bar(x, y, _BAR, colours[engine]), _text(x + _LINE, y + 10, _TITLES.get(engine, engine))]
    y += _LINE
    for case, row in rows.items():
        times = {engine: row[engine] for engine in shown if engine in row}
        if not times:
            continue
        y += _GAP
        parts.append(_text(_LEFT - 8, y + len(times) * _BAR / 2 + 3, case, ' text-anchor="end"'))
        for engine, milliseconds in times.items():
            length = _LONGEST * milliseconds / max(times.values())
            figure = f"{milliseconds:.3g}" if milliseconds < 100 else f"{milliseconds:.0f}"
            parts += [_bar(_LEFT, y, length, colours[engine]), _text(round(_LEFT + length + 5), y + 10, figure)]
            y += _BAR
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222222">'
    return "\n".join([header, f'<rect {size} fill="#ffffff"/>', *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from the suite's --json")
    parser.add_argument("chart", type=Path)
    parser.add_argument("--engines", type=lambda text: text.split(","), help="those to show, in order; by default all")
    arguments = parser.parse_args()
    arguments.chart.write_text(draw(json.loads(arguments.results.read_text()), arguments.engines), encoding="utf-8")


if __name__ == "__main__":
    main()
