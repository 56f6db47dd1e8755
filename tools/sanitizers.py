"""`./dev sanitize` and `./dev fuzz`: the C++ tests under sanitizers, and the readers of models under libFuzzer."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from tools.programs import CPP_TESTS, conclude, failure_of
from tools.workspace import ROOT, build_variant, call, environment_with, need

# For each kind: what to build with, the programs, and the tests to run of them.
_KINDS = {
    "address": ("address", CPP_TESTS, "*"),
    "undefined": ("undefined", CPP_TESTS, "*"),
    "thread": ("thread", ["base_test", "hal_test", "model_test"], "*Thread*"),
}
_READERS = ("onnx", "stablehlo", "module", "gguf", "safetensors")
_OPTIONS = {
    # g++ 12's leak checker crashes on the thread-local storage of libraries that are loaded late.
    "ASAN_OPTIONS": "intercept_tls_get_addr=0:allocator_may_return_null=1:detect_stack_use_after_return=1",
    "LSAN_OPTIONS": "suppressions=tests/sanitizers/leaks.txt:print_suppressions=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "suppressions=tests/sanitizers/races.txt:die_after_fork=0",
}


def _cmake_options(sanitizers: str) -> list[str]:
    return ["-DCMAKE_BUILD_TYPE=None", f"-DPUMICE_SANITIZE={sanitizers}"]


def sanitize(*arguments: str) -> None:
    kinds = [argument for argument in arguments if argument != "--build-only"]
    if not set(kinds) <= set(_KINDS):
        sys.exit(f"dev: the sanitizers are {', '.join(_KINDS)}")
    environment = {**_OPTIONS, **environment_with("testing")}
    failures = []
    for kind in kinds or _KINDS:
        sanitizers, programs, tests = _KINDS[kind]
        folder = build_variant(kind, _cmake_options(sanitizers), programs)
        if "--build-only" in arguments:
            continue
        options = ["--gtest_brief=1", f"--gtest_filter={tests}"]
        failures += [failure_of([folder / "tests" / program, *options], environment) for program in programs]
    conclude(failures)


def _seed(reader: str, corpus: Path) -> None:
    if reader == "module":
        for file in ROOT.glob("tests/modules/*/*.pumice"):
            shutil.copy(file, corpus / f"{file.parent.name}-{file.name}")
        return
    if reader in ("gguf", "safetensors"):
        call(need("testing") / "bin/python", ROOT / "tests/python/checkpoints.py", reader, corpus)
        return
    if reader == "stablehlo":
        call(need("xla") / "bin/python", ROOT / "tests/fuzz/stablehlo_seeds.py", corpus)
        return
    call(need("testing") / "bin/python", ROOT / "tests/python/onnx_cases.py", corpus)


def fuzz(seconds: str = "600", *readers: str) -> None:
    """Starts from the small models of the tests, and keeps what it learns for the next run."""
    if not set(readers) <= set(_READERS):
        sys.exit(f"dev: the readers are {', '.join(_READERS)}")
    clang = need("fuzzing") / "bin"
    options = [f"-DCMAKE_C_COMPILER={clang / 'clang'}", f"-DCMAKE_CXX_COMPILER={clang / 'clang++'}"]
    options += _cmake_options("address,undefined,fuzzer-no-link")
    failures = []
    for reader in readers or _READERS:
        folder = build_variant("fuzz", options, [f"{reader}_fuzzer"])
        corpus = folder / f"{reader}-corpus"
        corpus.mkdir(exist_ok=True)
        _seed(reader, corpus)
        longest = {"module": 1 << 17, "gguf": 1 << 14, "safetensors": 1 << 14}.get(reader, 4096)
        limits = [f"-max_total_time={seconds}", f"-max_len={longest}", "-timeout=60", "-rss_limit_mb=4096"]
        command: list[str | Path] = [folder / f"tests/{reader}_fuzzer", *limits, f"-artifact_prefix={folder}/", corpus]
        failures.append(failure_of(command, environment_with("testing")))
    conclude(failures)
