"""Pumice beside the other CPU engines: whole models, int8, peak rate, scaling, loading, memory and the cost of a call.

Every figure comes from a fresh process.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import exports, report
from bench.cpu_peers import CPU_PEERS
from bench.engines import PEERS, PUMICE
from bench.jobs import Engine, Setting
from bench.measure import Result, measure
from bench.suite import CASES, Case, Inputs
from bench.workers import Failure, Worker

_ENGINES = ("pumice", "onnxruntime")
_MODELS = ("resnet50", "mobilenetv2", "vit", "bert", "minilm", "whisper")
_GEMM_SIZE = 1024
_PEAK_ROUNDS = 10_000_000
_ROUNDS = 3
_SECONDS = 16
_TIMEOUT = 600
_VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
_SENTENCES = 120
_FIRST_SENTENCES = 8
_SHORTEST_SENTENCE = 5


def _load(engine: str, model: Path | bytes, threads: int) -> Callable[[Inputs], Any]:
    module = importlib.import_module(engine)
    if engine == "pumice":
        return module.load(model, f"cpu://?threads={threads}").run
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return partial(module.InferenceSession(model, options, ["CPUExecutionProvider"]).run, None)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _warm_seconds(engine: str, model: Path | bytes, inputs: Inputs, threads: int, runs: int) -> float:
    work = partial(_load(engine, model, threads), inputs)
    return statistics.median([_seconds(work) for _ in range(runs + runs // 5)][runs // 5 :])


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _load_costs(engine: str, case: Case, threads: int) -> tuple[float, float]:
    """The seconds from the file to the first result, and the process's peak resident bytes after a few more."""
    importlib.import_module(engine)
    path, inputs = exports.model_path(case, "f32"), case.inputs("f32")
    start = time.perf_counter()
    run = _load(engine, path, threads)
    run(inputs)
    seconds = time.perf_counter() - start
    for _ in range(3):
        run(inputs)
    return seconds, _peak_resident_bytes()


def _speech_costs(engine: str, voice: Path, threads: int) -> tuple[float, float, float, float]:
    """The seconds to load, for the first sentences and for all, and the peak resident bytes."""
    importlib.import_module(engine)
    random = np.random.default_rng(0)
    sentences = []
    for phonemes in random.permutation(_SENTENCES) + _SHORTEST_SENTENCE:
        ids = np.zeros((1, 2 * phonemes + 1), np.int64)  # Piper puts a pause around each phoneme
        ids[0, 1::2] = random.integers(14, 38, phonemes)
        without_noise = np.array([0, 1, 0], np.float32)  # so that each engine makes audio of the same length
        sentences.append({"input": ids, "input_lengths": np.array([ids.size]), "scales": without_noise})
    start = time.perf_counter()
    run = _load(engine, voice, threads)
    loading = time.perf_counter() - start
    times = [_seconds(partial(run, sentence)) for sentence in sentences]
    return loading, sum(times[:_FIRST_SENTENCES]), sum(times), _peak_resident_bytes()


def _in_turns(*works: Callable[[], Any]) -> list[Any]:
    """The median of each work's results. They take turns, so that a slow spell of the machine falls on all."""
    return list(np.median([[Worker(work, _TIMEOUT).result() for work in works] for _ in range(_ROUNDS)], axis=0))


def _one_node(operator: str, shape: tuple[int, ...], **weights: Any) -> tuple[bytes, Inputs]:
    from onnx import TensorProto, helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph([helper.make_node(operator, ["x", *weights], ["y"])], operator, [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return model.SerializeToString(), {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def _alternate(works: Sequence[Callable[[], Any]], calls: int, seconds: float) -> NDArray[np.float64]:
    """The seconds of a call, by round and by work. A shared host's speed moves within a second, so turns are short."""
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        rounds.append([statistics.median(_seconds(work) for _ in range(calls)) for work in works])
    return np.array(rounds[len(rounds) // 10 :])


def _beside_peak(engine: str, library: Path, threads: int) -> NDArray[np.float64]:
    """Operations a second, by round: of a product, and of every thread working from registers."""
    shape = (_GEMM_SIZE, _GEMM_SIZE)
    model, inputs = _one_node("MatMul", shape, w=np.random.default_rng(1).standard_normal(shape, np.float32))
    work = ctypes.CDLL(str(library)).multiply_and_add
    work.restype, work.argtypes = ctypes.c_double, [ctypes.c_long]
    with ThreadPoolExecutor(threads) as pool:

        def spell() -> float:
            return float(sum(pool.map(work, [_PEAK_ROUNDS] * threads)))

        times = _alternate([partial(_load(engine, model, threads), inputs), spell], 5, _SECONDS)
        return np.array([2 * _GEMM_SIZE**3, spell()]) / times


def _by_threads(case: Case, threads: int) -> NDArray[np.float64]:
    runs = [_load("pumice", exports.model_path(case, "f32"), count) for count in (1, threads)]
    return _alternate([partial(run, case.inputs("f32")) for run in runs], 3, _SECONDS)


def _by_engine(threads: int) -> NDArray[np.float64]:
    model, inputs = _one_node("Relu", (1, 8))
    return _alternate([partial(_load(engine, model, threads), inputs) for engine in _ENGINES], 1000, _SECONDS / 4)


def _exported(name: str) -> Case:
    case = next(case for case in CASES if case.name == name)
    if not exports.model_path(case, "f32").exists():
        Worker(partial(exports.write_model, case, "f32"), _TIMEOUT).result()
    if not exports.reference_path(case).exists():
        Worker(partial(exports.write_reference, case), _TIMEOUT).result()
    return case


def _measured(engine: Engine, case: Case, setting: Setting) -> Result:
    try:
        result: Result = Worker(partial(measure, engine, case, setting), _TIMEOUT, takes_turn=True).result()
    except Failure as failure:
        return Result("failed", str(failure))
    return result


def _middle(results: Sequence[Result]) -> Result:
    """The one with the median time, unless any has a fault."""
    faults = [result for result in results if result.status != "ok"]
    return faults[0] if faults else sorted(results, key=lambda result: result.milliseconds or 0)[len(results) // 2]


def _models(threads: int) -> Iterator[str]:
    peers = [*(peer for peer in PEERS if peer.name == "ort-cpu"), *CPU_PEERS]
    yield from (f"{peer.name} is not installed" for peer in peers if not peer.is_installed)
    setting = Setting(f"cpu://?threads={threads}", on_gpu=False, precision="f32", threads=threads, runs=20)
    engines = [PUMICE, *(peer for peer in peers if peer.is_installed)]
    results: report.Results = {}
    for case in map(_exported, _MODELS):
        rounds = [{engine.name: _measured(engine, case, setting) for engine in engines} for _ in range(_ROUNDS)]
        row = results[case.name] = {name: _middle([each[name] for each in rounds]) for name in rounds[0]}
        yield from (report.progress_line(case.name, name, result) for name, result in row.items())
        if right := [result for name, result in row.items() if name != PUMICE.name and result.status == "ok"]:
            row["fastest peer"] = min(right, key=lambda result: result.milliseconds or 0)
    yield report.table(results)


def _quantize(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, per_channel=True, reduce_range=True)  # as the hub's export was made


def _error(engine: str, model: Path, case: Case) -> float:
    outputs, reference = _load(engine, model, 1)(case.inputs("f32")), np.load(exports.reference_path(case))
    return float(np.linalg.norm(outputs["output" if engine == "pumice" else 0] - reference) / np.linalg.norm(reference))


def _int8(threads: int) -> Iterator[str]:
    case = _exported("minilm")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "int8.onnx"
        Worker(partial(_quantize, exports.model_path(case, "f32"), model), _TIMEOUT).result()
        times = _in_turns(*(partial(_warm_seconds, name, model, case.inputs("f32"), threads, 100) for name in _ENGINES))
        for engine, seconds in zip(_ENGINES, times, strict=True):
            error = Worker(partial(_error, engine, model, case), _TIMEOUT).result()
            size = f"{model.stat().st_size / 1e6:.0f} MB"
            yield f"MiniLM in int8 ({size}), {engine}: {seconds * 1e3:.2f} ms, {error:.1e} from the result in f32"


def _gemm(threads: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder) / "fma_peak.so", Path(__file__).with_name("fma_peak.c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        rates = [Worker(partial(_beside_peak, engine, library, threads), _TIMEOUT).result() for engine in _ENGINES]
    # Only Pumice's turns count for the peak, as ONNX Runtime's threads spin on into it.
    (ours, peak), (theirs, _) = (np.median(each, axis=0) / 1e9 for each in rates)
    yield f"GEMM {_GEMM_SIZE}^3: {ours:.0f} GFLOP/s, {ours / peak:.1%} of {peak:.0f} (ONNX Runtime {theirs:.0f})"


def _scaling(threads: int) -> Iterator[str]:
    for case in map(_exported, ("resnet50", "bert")):
        one, many = np.median(Worker(partial(_by_threads, case, threads), _TIMEOUT).result(), axis=0)
        yield f"{case.name}: {one * 1e3:.1f} ms on 1 thread, {many * 1e3:.1f} ms on {threads}: {one / many:.2f} times"


def _loading(threads: int) -> Iterator[str]:
    for case in map(_exported, _MODELS):
        ours, theirs = _in_turns(*(partial(_load_costs, engine, case, threads) for engine in _ENGINES))
        yield (
            f"{case.name:12} first result {ours[0] * 1e3:4.0f} ms (ONNX Runtime {theirs[0] * 1e3:4.0f}), "
            f"peak {ours[1] / 2**20:4.0f} MiB ({theirs[1] / 2**20:4.0f})"
        )


def _speech(threads: int) -> Iterator[str]:
    from huggingface_hub import hf_hub_download

    voice = Path(hf_hub_download(*_VOICE))
    costs = _in_turns(*(partial(_speech_costs, engine, voice, threads) for engine in _ENGINES))
    for engine, (loading, first, whole, peak) in zip(_ENGINES, costs, strict=True):
        yield (
            f"Piper, {engine}: loads in {loading:.2f} s, {_FIRST_SENTENCES} sentences in {first:.2f} s, "
            f"{_SENTENCES} in {whole:.1f} s, peak {peak / 2**20:.0f} MiB"
        )


def _call(threads: int) -> Iterator[str]:
    ours, theirs = np.median(Worker(partial(_by_engine, threads), _TIMEOUT).result(), axis=0)
    yield f"one call of one node: {ours * 1e6:.2f} us (ONNX Runtime {theirs * 1e6:.2f})"


def main() -> None:
    parts = {
        "models": _models,
        "int8": _int8,
        "gemm": _gemm,
        "scaling": _scaling,
        "loading": _loading,
        "speech": _speech,
        "call": _call,
    }
    parser = argparse.ArgumentParser(prog="./dev exec python -m bench.cpu", description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    arguments = parser.parse_args()
    exports.drop_stale()
    for name in arguments.only:
        for line in parts[name](arguments.threads):
            print(line, flush=True)


if __name__ == "__main__":
    main()
