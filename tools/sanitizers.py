"""`./dev sanitize` and `./dev fuzz`: the C++ tests under sanitizers, and the importer under libFuzzer."""

from __future__ import annotations

import shutil
import sys

from tools.programs import CPP_TESTS, conclude, failure_of
from tools.workspace import build_variant, environment_with, need

# For each kind: what to build with, the programs, and the tests to run of them.
_KINDS = {
    "address": ("address,undefined", CPP_TESTS, "*"),
    "thread": ("thread", ["base_test", "hal_test", "runtime_test"], "*Thread*"),
}
_OPTIONS = {
    # g++ 12's leak checker crashes on the thread-local storage of libraries that are loaded late.
    "ASAN_OPTIONS": "intercept_tls_get_addr=0:allocator_may_return_null=1:detect_stack_use_after_return=1",
    "LSAN_OPTIONS": "suppressions=tests/sanitizers/leaks.txt:print_suppressions=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "suppressions=tests/sanitizers/races.txt:die_after_fork=0",
}


def _cmake_options(sanitizers: str) -> list[str]:
    return ["-DCMAKE_BUILD_TYPE=None", f"-DPUMICE_SANITIZE={sanitizers}"]


def sanitize(*kinds: str) -> None:
    if not set(kinds) <= set(_KINDS):
        sys.exit(f"dev: the sanitizers are {' and '.join(_KINDS)}")
    environment = {**_OPTIONS, **environment_with("testing")}
    failures = []
    for kind in kinds or _KINDS:
        sanitizers, programs, tests = _KINDS[kind]
        folder = build_variant(kind, _cmake_options(sanitizers), programs)
        options = ["--gtest_brief=1", f"--gtest_filter={tests}"]
        failures += [failure_of([folder / "tests" / program, *options], environment) for program in programs]
    conclude(failures)


def fuzz(seconds: str = "600") -> None:
    """Starts from the small models of the onnx package's tests, and keeps what it learns for the next run."""
    clang = need("fuzzing") / "bin"
    options = [f"-DCMAKE_C_COMPILER={clang / 'clang'}", f"-DCMAKE_CXX_COMPILER={clang / 'clang++'}"]
    folder = build_variant("fuzz", [*options, *_cmake_options("address,undefined,fuzzer-no-link")], ["onnx_fuzzer"])
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for model in need("testing").glob("lib/python3.12/site-packages/onnx/backend/test/data/*/*/model.onnx"):
        shutil.copy(model, corpus / model.parent.name)
    limits = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=60", "-rss_limit_mb=4096"]
    command = [folder / "tests/onnx_fuzzer", *limits, f"-artifact_prefix={folder}/", corpus]
    conclude([failure_of(command, environment_with("testing"))])
