"""The time from a file to its first result, in a new process, and the device memory that a model takes."""

from __future__ import annotations

import io
import logging
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pumice
from bench.suite import Inputs
from bench.workers import Worker

_NO_DRIVER_CACHE = {
    "__GL_SHADER_DISK_CACHE": "0",
    "CUDA_CACHE_DISABLE": "1",  # NVIDIA's OpenCL
    "MESA_SHADER_CACHE_DISABLE": "true",
    "POCL_KERNEL_CACHE": "0",
}
_TIMEOUT_SECONDS = 600


def _first_result(path: Path, inputs: Inputs, uri: str, environment: dict[str, str]) -> float:
    os.environ.update(environment)
    device = pumice.get_device(uri)
    start = time.perf_counter()
    model = pumice.load(path, device)
    model.run(inputs)
    return time.perf_counter() - start


def _logged_phases(*arguments: Any) -> str:
    text, logger = io.StringIO(), logging.getLogger("pumice")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler(text))
    seconds = _first_result(*arguments)
    phases = re.findall(r"^(.*) took (.*) ms$", text.getvalue(), re.MULTILINE)
    return ", ".join(f"{name} {ms}" for name, ms in [*phases, ("all, with the logging", f"{seconds * 1e3:.1f}")])


def show_phases(path: Path, inputs: Inputs, uri: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = partial(
            _logged_phases, path, inputs, uri, {"PUMICE_CACHE_DIR": folder, "PUMICE_CACHE_MB": "", **_NO_DRIVER_CACHE}
        )
        for name in ("cold", "warm"):
            print(f"{path.name}, {name}, in ms: {Worker(work, _TIMEOUT_SECONDS).result()}", flush=True)


def time_first_result(path: Path, inputs: Inputs, uri: str, repeats: int) -> dict[str, float]:
    """Medians in seconds, with the device already open and the file in the system's cache."""

    def take(folder: str, environment: dict[str, str]) -> float:
        cache = {"PUMICE_CACHE_DIR": folder, "PUMICE_CACHE_MB": ""}
        seconds: float = Worker(
            partial(_first_result, path, inputs, uri, cache | environment), _TIMEOUT_SECONDS
        ).result()
        return seconds

    path.read_bytes()
    cold, ours = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            cold.append(take(folder, _NO_DRIVER_CACHE))
            ours.append(take(folder, _NO_DRIVER_CACHE))
    with tempfile.TemporaryDirectory() as folder:
        _, *warm = (take(folder, {}) for _ in range(repeats + 1))
    times = {"cold s": cold, "warm s": warm, "warm s without the driver's cache": ours}
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure_memory(path: Path, inputs: Inputs, uri: str) -> dict[str, float]:
    """In MB, on a device that holds nothing else. What is reserved includes the allocator's slack."""
    device = pumice.get_device(uri, cache=False)
    model = pumice.load(path, device)
    for _ in range(3):
        model.run(inputs)
    device.trim()  # which frees the host memory that the upload went through
    weights, stats = model.stats()["weight_bytes"], device.memory_stats()
    return {
        "file MB": path.stat().st_size / 1e6,
        "weights MB": weights / 1e6,
        "peak MB beyond them": (stats["peak_bytes"] - weights) / 1e6,
        "reserved MB beyond them": (stats["reserved_bytes"] - weights) / 1e6,
    }
