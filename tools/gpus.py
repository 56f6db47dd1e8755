"""`./dev gpus`: builds kernels with the real compilers of GPUs that are not there, and checks how well they fit.

It fails if a kernel that a model would use spills registers, leaves an AMD GPU under two waves a SIMD unit, or takes
a second or more to compile. Nothing is run.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tools import mesa
from tools.workspace import CORES, ROOT, build, environment_with, installed, need

_MOST_SECONDS = 1.0
# By the word that a kernel's name has for it.
_PATHS = {"cooperative": "matrices", "plain": "f32", "halves": "f16", "bytes": "int8"}
_SHORT_FORM = ("bert/f16", "resnet50-stem/f32", "decode-4bit/f16", "attention-128/f16", "bert/int8")


@dataclass(frozen=True)
class Driver:
    name: str
    shim: str
    variable: str | None  # which tells the shim what GPU to be, if it can be several
    registers: str  # the statistic that counts them
    words_per_register: float = 1
    occupancy: str | None = None
    least_occupancy: int = 0


_INTEL = Driver("intel", "intel", "INTEL_STUB_GPU_PLATFORM", "Max live registers")
_AMD = Driver("radeon", "amdgpu", "AMDGPU_GPU_ID", "VGPRs", occupancy="Subgroups per SIMD", least_occupancy=2)
GPUS = {
    "iris-xe": (_INTEL, "tgl"),
    "arc-a770": (_INTEL, "dg2"),
    "battlemage": (replace(_INTEL, words_per_register=0.5), "bmg"),
    "vega": (_AMD, "renoir"),
    "rdna2": (_AMD, "navi21"),
    "rdna3": (_AMD, "navi31"),
    "rdna4": (_AMD, "gfx1201"),
    "m1": (Driver("asahi", "asahi", None, "GPRs", 0.5, "Threads"), ""),
    "adreno-740": (Driver("freedreno", "freedreno", "FD_GPU_ID", "Registers used", 4, "Max Waves Per Core"), "740"),
    "nvk": (Driver("nouveau", "nouveau", "NOUVEAU_CHIPSET", "Number of GPRs", occupancy="Max warps/SM"), "0x172"),
}


@dataclass(frozen=True)
class Kernel:
    case: str
    name: str
    registers: int
    spills: int
    occupancy: int | None
    seconds: float
    gave_way: bool
    reported: Mapping[str, float]

    def __str__(self) -> str:
        figures = f"{self.registers:4} registers {self.spills:4} spills {self.occupancy or '-':>4} resident"
        return f"{self.case:26}{figures} {self.seconds:5.2f} s  {self.name}{' (gave way)' * self.gave_way}"


@dataclass
class Report:
    gpu: str
    kernels: list[Kernel] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def add(self, case: Mapping[str, Any]) -> None:
        driver = GPUS[self.gpu][0]
        if not case["kernels"] or case["on_cpu"]:
            self.faults.append(f"{case['name']} did not get its kernels")
        for built in case["kernels"]:
            reported = built["reported"]
            registers = round(reported[driver.registers] * driver.words_per_register)
            occupancy = int(reported[driver.occupancy]) if driver.occupancy else None
            kernel = Kernel(case["name"], registers=registers, occupancy=occupancy, **built)
            self.kernels.append(kernel)
            fits = kernel.spills <= case["allowed_spills"] and (occupancy or 0) >= driver.least_occupancy
            if kernel.seconds >= _MOST_SECONDS or not (fits or kernel.gave_way):
                self.faults.append(str(kernel))

    def summary(self) -> str:
        used = [kernel for kernel in self.kernels if not kernel.gave_way]
        words = {word for kernel in used for word in kernel.name.split()}
        return _row(
            self.gpu,
            ", ".join(path for word, path in _PATHS.items() if word in words),
            len(used),
            max((kernel.registers for kernel in used), default=0),
            sum(kernel.spills > 0 for kernel in used),
            max((kernel.spills for kernel in used), default=0),
            len(self.kernels) - len(used),
            min((kernel.occupancy for kernel in used if kernel.occupancy), default="-"),
            f"{max((kernel.seconds for kernel in self.kernels), default=0):.2f} s",
        )


def _row(gpu: str, path: str, *cells: object) -> str:
    return f"{gpu:12}{path:25}" + "".join(f"{cell!s:>11}" for cell in cells)


def _survey(options: argparse.Namespace, environment: Mapping[str, str], gpu: str) -> Report:
    driver, model = GPUS[gpu]
    python = [
        *mesa.launcher(installed("mesa", mesa.install), driver.name, driver.shim),
        str(need("testing") / "bin/python"),
    ]
    environment = {**environment, "PUMICE_CACHE_MB": "0", "OPENBLAS_NUM_THREADS": "1"}
    environment["PUMICE_PROBE"] = "0"  # a simulated GPU runs nothing
    if driver.variable:
        environment[driver.variable] = model
    report, done, left = Report(gpu), 0, 1
    while left:
        worker = [*python, "-m", "tools.gpu_worker", options.device, str(options.candidates), str(done), *options.cases]
        result = subprocess.run(worker, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
        for case in map(json.loads, result.stdout.splitlines()):
            report.add(case)
            done, left = done + 1, case["left"]
        if result.returncode != 0:
            report.faults.append(
                f"it ended with status {result.returncode} after {done} cases: {result.stderr[-2000:]}"
            )
            break
    return report


def _lines(report: Report, verbosity: int) -> Iterator[str]:
    yield report.summary()
    for kernel in report.kernels:
        if verbosity or kernel.gave_way:
            yield f"    {kernel}"
        if verbosity > 1:
            yield f"        {kernel.reported}"
    yield from (f"  ! {fault}" for fault in report.faults)


def survey(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    parser = argparse.ArgumentParser("./dev gpus", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="such as bert, bert/f16 or 'attention-*'")
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--short", dest="is_short", action="store_true", help="only a few cases, as in CI")
    parser.add_argument("--candidates", type=int, default=0, metavar="N", help="also build each step's N best kernels")
    parser.add_argument("--device", default="vulkan://?probe=0", metavar="URI", help="for other options than probe=0")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="list every kernel; twice, all its figures")
    options = parser.parse_args(arguments)
    if options.is_short:
        options.cases = _SHORT_FORM
    installed("mesa", mesa.install)

    print(_row("GPU", "path", "kernels", "registers", "that spill", "spills", "gave way", "occupancy", "compile"))
    failed = []
    with ThreadPoolExecutor(CORES) as pool:
        for report in pool.map(partial(_survey, options, environment), options.gpus):
            print(*_lines(report, options.verbose), sep="\n", flush=True)
            failed += [report.gpu] * bool(report.faults)
    if failed:
        sys.exit(f"dev: kernels break the limits of {', '.join(failed)}")


def check(*arguments: str) -> None:
    build("pumice_python", quiet=True)
    survey(arguments, environment_with("testing"))
