"""Exports the suite's models, checks each engine's outputs, and times Pumice beside its installed peers.

Times are medians from host memory to host memory, every engine starting from the same ordinary arrays. Engines load
and compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pumice
from bench import exports, report
from bench.engines import PEERS, PUMICE
from bench.jobs import Engine, Setting
from bench.measure import Result, measure
from bench.suite import CASES, Case, Precision, filter_name
from bench.workers import Failure, Worker

_CORES = len(os.sched_getaffinity(0))
# A fast GEMM is the same library call with or without a graph or a compiler.
_GEMM_ENGINES = ("pumice", "torch-eager", "ort-cpu", "ort-webgpu")


def _names(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)}: not among {', '.join(choices)}")
        return names

    return parse


def _parse_arguments() -> argparse.Namespace:
    models = list(dict.fromkeys(map(filter_name, CASES)))
    peers = [*(peer.name for peer in PEERS), "none"]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add(
        "--models",
        type=_names(models),
        help=f"some of {','.join(models)}; the default leaves out the heavy ones, and on a CPU the batches and gemm",
    )
    add("--peers", type=_names(peers), help=f"some of {','.join(peers)}; the default is all that suit the device")
    add("--device", help="Pumice's device URI; by default the best GPU, or else the CPU")
    add("--precision", choices=("f16", "f32"), help="by default f16 on a GPU and f32 on the CPU")
    add("--threads", type=int, default=_CORES, help="for every engine on the CPU (default: %(default)s)")
    add("--runs", type=int, default=50, help="the least number of timed runs (default: %(default)s)")
    add("--timeout", type=float, default=600, help="seconds for one export, load or timing (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    return parser.parse_args()


def _setting(arguments: argparse.Namespace) -> tuple[Setting, str]:
    device = pumice.get_device(arguments.device) if arguments.device else pumice.get_first_device()
    uri, threads, on_gpu = arguments.device or device.uri, arguments.threads, device.info["type"] != "cpu"
    if not on_gpu:
        options = {"threads": [threads], **parse_qs(urlsplit(uri).query)}
        threads = int(options["threads"][0])
        uri = "cpu://?" + "&".join(f"{key}={values[0]}" for key, values in options.items())
    precision: Precision = arguments.precision or ("f16" if on_gpu else "f32")
    return Setting(uri, on_gpu, precision, threads, arguments.runs), device.name


def _engines(names: list[str] | None, setting: Setting) -> list[Engine]:
    suited = [peer.name for peer in PEERS if (peer.on_gpu if setting.on_gpu else peer.on_cpu)]
    return [PUMICE, *(peer for peer in PEERS if peer.name in (names or suited) and peer.is_installed)]


def _make_files(pairs: list[tuple[Case, Engine]], setting: Setting, timeout: float) -> dict[Path, str]:
    """Makes the exports and references that are not there yet. Returns why, for each that could not be made."""
    recipes: dict[Path, Callable[[], None]] = {}
    for case, engine in pairs:
        recipes[exports.reference_path(case)] = partial(exports.write_reference, case)
        if engine.reads_onnx(case):
            precision = engine.precision(setting)
            recipes[exports.model_path(case, precision)] = partial(exports.write_model, case, precision)
    missing = [path for path in recipes if not path.exists()]
    if missing:
        print(f"Making {len(missing)} exports and references in {missing[0].parent}", flush=True)
    faults = {}

    def make(path: Path) -> None:
        try:
            Worker(recipes[path], timeout).result()
        except Failure as failure:
            faults[path] = f"making {path.name}: {failure}"

    with ThreadPoolExecutor(_CORES) as pool:
        list(pool.map(make, sorted(missing, key=lambda path: path.suffix != ".onnx")))  # the longest first
    return faults


def _measure_all(
    pairs: list[tuple[Case, Engine]], setting: Setting, timeout: float
) -> Iterator[tuple[Case, Engine, Result]]:
    def start(case: Case, engine: Engine) -> Worker:
        return Worker(partial(measure, engine, case, setting), timeout, takes_turn=True)

    # PyTorch needs no export, so it compiles meanwhile.
    workers = {(case, engine): start(case, engine) for case, engine in pairs if not engine.reads_onnx(case)}
    faults = _make_files(pairs, setting, timeout)
    workers |= {(case, engine): start(case, engine) for case, engine in pairs if engine.reads_onnx(case)}
    for worker in workers.values():
        worker.settle()
    for case, engine in pairs:
        try:
            result = workers[case, engine].result()
        except Failure as failure:
            needed = [exports.reference_path(case)]
            needed += [exports.model_path(case, engine.precision(setting))] if engine.reads_onnx(case) else []
            result = Result("failed", next((faults[path] for path in needed if path in faults), str(failure)))
        yield case, engine, result


def _run(arguments: argparse.Namespace) -> bool:
    """Whether Pumice was right on every case."""
    setting, device_name = _setting(arguments)
    engines = _engines(arguments.peers, setting)
    cases = [case for case in CASES if not case.is_heavy and (setting.on_gpu or not case.needs_gpu)]
    if arguments.models:
        cases = [case for case in CASES if filter_name(case) in arguments.models]
    print(f"{device_name} ({setting.device}), {setting.precision}", flush=True)
    exports.drop_stale()
    results: report.Results = {}
    for first in range(0, len(cases), _CORES):  # a model for each core at a time, to bound the memory in use
        pairs = [(case, engine) for case in cases[first : first + _CORES] for engine in engines if engine.runs(case)]
        pairs = [(case, engine) for case, engine in pairs if not case.is_gemm or engine.name in _GEMM_ENGINES]
        for case, engine, result in _measure_all(pairs, setting, arguments.timeout):
            results.setdefault(case.name, {})[engine.name] = result
            print(report.progress_line(case.name, engine.name, result), flush=True)
            if arguments.json:
                summary = {"device_name": device_name, **asdict(setting), **report.as_json(results)}
                arguments.json.write_text(json.dumps(summary, indent=2) + "\n")
    print(f"\n{report.table(results)}")
    return all(row[PUMICE.name].status == "ok" for row in results.values())


def main() -> None:
    arguments = _parse_arguments()
    os.environ.setdefault("PUMICE_CACHE_MB", "0")  # so that no stored winner of tuning replaces a default
    # Each torch.compile would otherwise start a process for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        sys.exit(0 if _run(arguments) else 1)
    except pumice.Error as error:
        sys.exit(f"bench: {error}")
    finally:
        for process in multiprocessing.active_children():
            process.kill()


if __name__ == "__main__":
    main()
