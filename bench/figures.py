"""Figures that need no peer: time to a first result, long graphs, device memory, open sizes, and bandwidth."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pumice
from bench import bandwidth, dynamic, exports, loading, long_graphs
from bench.suite import CASES, Case, Precision
from bench.workers import Failure, Worker

Rows = Iterator[tuple[str, dict[str, float]]]

_CASES = {case.name: case for case in CASES}
_MODELS = {
    "load": ("resnet50", "bert"),
    "memory": ("resnet50", "bert", "resnet50-b32", "bert-b32"),
    "dynamic": ("resnet50", "bert", "minilm", "resnet50-b32", "bert-b32"),
    "bandwidth": (),
    "nodes": (),
}
_EXPORT_SECONDS = 600


def _export(wanted: list[tuple[str, Case]], precision: Precision) -> None:
    exports.drop_stale()
    recipes: dict[Path, Callable[[], None]] = {}
    for figure, case in wanted:
        if figure == "dynamic":
            recipes[dynamic.model_path(case, precision)] = partial(dynamic.write_model, case, precision)
        else:
            recipes[exports.model_path(case, precision)] = partial(exports.write_model, case, precision)
    missing = [recipe for path, recipe in recipes.items() if not path.exists()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda recipe: Worker(recipe, _EXPORT_SECONDS).result(), missing))


def _measure(figure: str, cases: list[Case], arguments: argparse.Namespace) -> Rows:
    uri, precision = arguments.device, arguments.precision
    if figure == "bandwidth":
        yield from bandwidth.measure(uri, precision, arguments.megabytes << 20).items()
    if figure == "nodes":
        yield from long_graphs.measure(uri, arguments.repeats)
    for case in cases:
        path, inputs = exports.model_path(case, precision), case.inputs(precision)
        if figure == "load":
            if arguments.phases:
                loading.show_phases(path, inputs, uri)
            yield case.name, loading.time_first_result(path, inputs, uri, arguments.repeats)
        elif figure == "memory":
            yield case.name, loading.measure_memory(path, inputs, uri)
        else:
            yield case.name, dynamic.measure(case, precision, uri)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.figures", description=__doc__)
    add = parser.add_argument
    add("figures", nargs="+", choices=_MODELS)
    add("--device", help="Pumice's device URI; by default the best GPU, or else the CPU")
    add("--precision", choices=("f16", "f32"), default="f16")
    add("--models", nargs="+", choices=_MODELS["dynamic"], help="in place of each figure's own")
    add("--repeats", type=int, default=3, help="of each load (default: %(default)s)")
    add("--phases", action="store_true", help="also show where the time of a load goes")
    add("--megabytes", type=int, default=256, help="of each tensor, for bandwidth (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, as they come")
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    os.environ.setdefault("PUMICE_CACHE_MB", "0")  # so that no stored winner of tuning replaces a default
    device = pumice.get_device(arguments.device) if arguments.device else pumice.get_first_device()
    arguments.device = arguments.device or device.uri
    print(f"{device.name} ({arguments.device}), {arguments.precision}", flush=True)
    cases = {
        figure: [_CASES[name] for name in _MODELS[figure] and (arguments.models or _MODELS[figure])]
        for figure in arguments.figures
    }
    results: dict[str, dict[str, dict[str, float]]] = {}
    try:
        _export([(figure, case) for figure in cases for case in cases[figure]], arguments.precision)
        for figure in cases:
            for name, row in _measure(figure, cases[figure], arguments):
                cells = "  ".join(f"{title}: {value:.4g}" for title, value in row.items())
                print(f"{figure:10}{name:22}{cells}", flush=True)
                results.setdefault(figure, {})[name] = row
                if arguments.json:
                    arguments.json.write_text(json.dumps({"device_name": device.name, **results}, indent=2) + "\n")
    except (pumice.Error, Failure, ArithmeticError) as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
