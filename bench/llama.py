"""Tokens a second of a Llama with random weights, beside llama.cpp on the same GGUF file.

Both have an f16 cache. Pumice's times include drawing each token, greedily, and llama.cpp's do not. A rate is the
median of five runs, after one that warms up.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pumice
from bench.random_gguf import MIXES, SHAPES, write_llama

_DECODED = 128  # tokens of each stream
_SHORT_PROMPT = 16
_REPEATS = 5
_START = "seconds to the first token"

Figures = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Workload:
    path: Path
    prompts: list[int]
    depths: list[int]  # how many tokens are cached when decoding starts
    streams: list[int]

    @property
    def context(self) -> int:
        return max(*self.prompts, *self.depths, 0) + 2 * _DECODED


def _seconds_to_first_line(command: Sequence[str | Path], environment: dict[str, str]) -> float:
    """The better of two new processes, after one that warms the caches."""

    def once() -> float:
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            if process.stdout is None or not process.stdout.readline():
                raise RuntimeError(f"{command[0]} gave no token")
            return time.perf_counter() - start

    return min([once() for _ in range(3)][1:])


class _Pumice:
    def __init__(self, work: Workload, uri: str) -> None:
        self.generator = pumice.Generator(
            work.path, uri, context=work.context, max_streams=max(work.streams, default=1)
        )
        self.generator.warm_up()
        self.random = np.random.default_rng(0)

    def start(self, prompt: int, tokens: int) -> pumice.TokenStream:
        """Every prompt is new, so that none is found in the cache."""
        ids = self.random.integers(self.generator.vocabulary_size, size=prompt)
        return self.generator.start(ids, max_tokens=tokens, temperature=0)

    def prompt_rate(self, length: int) -> float:
        def seconds() -> float:
            start = time.perf_counter()
            next(self.start(length, 1))
            return time.perf_counter() - start

        return length / statistics.median([seconds() for _ in range(1 + _REPEATS)][1:])

    def decode_rate(self, depth: int, count: int) -> float:
        def seconds() -> float:
            streams = [self.start(max(depth, 1), 1 + _DECODED) for _ in range(count)]
            for stream in streams:
                next(stream)
            start = time.perf_counter()
            if len(list(zip(*streams, strict=True))) != _DECODED:
                raise RuntimeError("the streams ended early")
            return time.perf_counter() - start

        return count * _DECODED / statistics.median([seconds() for _ in range(1 + _REPEATS)][1:])

    def slowest_step(self) -> float:
        """Over the median, for a stream whose cache grows while up to seven others with prompts of 100 come and go."""
        others: list[pumice.TokenStream] = []
        times = []
        for index, _ in enumerate(self.start(_SHORT_PROMPT, min(1500, self.generator.context - _SHORT_PROMPT))):
            times.append(time.perf_counter())
            if index % 300 in range(30, 170, 20):
                others.append(self.start(100, 150))
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        return max(gaps) / statistics.median(gaps)


def time_pumice(work: Workload, uri: str) -> Figures:
    script = f"""import sys, pumice
print(next(pumice.Generator(*sys.argv[1:]).start(range({_SHORT_PROMPT}), max_tokens=1, temperature=0)), flush=True)"""
    yield _START, _seconds_to_first_line([sys.executable, "-c", script, work.path, uri], dict(os.environ))
    start = time.perf_counter()
    own = _Pumice(work, uri)
    yield "seconds to load and warm up", time.perf_counter() - start
    yield from ((f"prompt of {length}", own.prompt_rate(length)) for length in work.prompts)
    yield from ((f"decoding at {depth}", own.decode_rate(depth, 1)) for depth in work.depths)
    yield from ((f"{count} streams", own.decode_rate(_SHORT_PROMPT, count)) for count in work.streams)
    if work.streams:
        yield "slowest step over a usual one", own.slowest_step()


def time_llama_cpp(work: Workload, folder: Path, options: list[str], environment: dict[str, str]) -> Figures:
    def rows(program: str, *arguments: str) -> list[dict[str, Any]]:
        command: list[str | Path] = [folder / program, "-m", work.path, *options, *arguments]
        report = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        return [json.loads(line) for line in report.splitlines() if line.startswith("{")]

    def listed(numbers: list[int]) -> str:
        return ",".join(map(str, numbers))

    first = ["-p", str(_SHORT_PROMPT), "-n", "0", "-r", "1", "--no-warmup", "-o", "jsonl"]
    yield _START, _seconds_to_first_line([folder / "llama-bench", "-m", work.path, *options, *first], environment)
    repeated = ["-r", str(_REPEATS), "-o", "jsonl"]
    for row in rows("llama-bench", "-p", listed(work.prompts), "-n", "0", *repeated):
        yield f"prompt of {row['n_prompt']}", statistics.median(row["samples_ts"])
    for row in rows("llama-bench", "-p", "0", "-n", str(_DECODED), "-d", listed(work.depths), *repeated):
        yield f"decoding at {row['n_depth']}", statistics.median(row["samples_ts"])
    if work.streams:  # each runs twice, and the second counts
        sizes = ["-npp", str(_SHORT_PROMPT), "-ntg", str(_DECODED), "-npl", listed(work.streams * 2)]
        context = str(max(work.streams) * 2 * _DECODED)
        for row in rows("llama-batched-bench", *sizes, "-c", context, "--output-format", "jsonl")[len(work.streams) :]:
            yield f"{row['pl']} streams", row["speed_tg"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.llama", description=__doc__)
    add = parser.add_argument
    add("--device", default="vulkan://0", help="Pumice's device URI, without options (default: %(default)s)")
    add("--shape", choices=SHAPES, default="1b", help="of Llama 3.2 1B or Llama 3 8B (default: %(default)s)")
    add("--type", choices=MIXES, default="Q4_0", help="of the weights (default: %(default)s)")
    add("--file", type=Path, help="a GGUF file to time instead")
    add("--prompts", type=int, nargs="+", default=[512, 4096])
    add("--depths", type=int, nargs="+", default=[0, 8192], help="the tokens that are cached when decoding starts")
    add("--streams", type=int, nargs="*", default=[8, 32])
    add("--threads", type=int, help="on the CPU, for both")
    add("--no-matrices", action="store_true", help="switch matrix hardware off, in both")
    add("--llama", type=Path, metavar="FOLDER", help="of llama.cpp's programs, built for that device")
    arguments = parser.parse_args()

    uri, options, environment = arguments.device, ["-fa", "1", "-ub", "2048"], dict(os.environ)
    if arguments.threads:
        uri, options = f"cpu://?threads={arguments.threads}", ["-t", str(arguments.threads)]
    if arguments.no_matrices:
        uri += "?cooperative_matrix=0"
        environment |= {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.file or Path(folder) / "llama.gguf"
        work = Workload(path, arguments.prompts, arguments.depths, arguments.streams)
        if not arguments.file:
            write_llama(path, SHAPES[arguments.shape], arguments.type, work.context)
        own: dict[str, float] = {}
        for name, figure in time_pumice(work, uri):
            own[name] = figure
            print(f"Pumice     {name:30}{figure:9.2f}", flush=True)
        for name, figure in time_llama_cpp(work, arguments.llama, options, environment) if arguments.llama else ():
            print(f"llama.cpp  {name:30}{figure:9.2f}   Pumice over it: {own[name] / figure:.2f}", flush=True)


if __name__ == "__main__":
    main()
