"""The commands of `./dev`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from tools import dist, emulation, gpus, java, linters, sanitizers
from tools.programs import CPP_TESTS, conclude, failure_of
from tools.workspace import BUILD, CORES, build, call, environment_with, need

_JAX_TESTS = "tests/python/jax_device"
_JAX_SETS = ("jax-0.10", "jax-0.11")


def _become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"dev: cannot run {command[0]}: {error.strerror}")


def run(*arguments: str) -> None:
    build("pumice_cli", quiet=True)
    _become([str(BUILD / "bin/pumice"), "run", *arguments], os.environ)


def execute(*command: str, packages: str = "everything") -> None:
    build("pumice_cli", "pumice_python", quiet=True)
    _become(list(command or ["bash"]), environment_with(packages))


def install(folder: str = str(BUILD / "installed")) -> None:
    build("pumice_cli", quiet=True)
    call(need("tools") / "bin/cmake", "--install", BUILD, "--prefix", os.path.abspath(folder))


def bench(*arguments: str) -> None:
    execute("python", "-m", "bench", *arguments, packages="frameworks")


def test(*arguments: str) -> None:
    parser = argparse.ArgumentParser("./dev test", add_help=False, allow_abbrev=False)
    parser.add_argument("--device")
    options, rest = parser.parse_known_args(arguments)
    build()
    torch_tests, xla_tests = "tests/python/pytorch", "tests/python/xla"
    page = "tests/python/test_manual.py::test_the_snippets_run[{}.md]".format
    asked = " ".join(arguments)
    needs_torch = "--all" in arguments or torch_tests in asked
    packages = "xla" if xla_tests in asked else "frameworks" if needs_torch else "testing"
    environment = environment_with(_JAX_SETS[-1] if _JAX_TESTS in asked else packages)
    pytest = ["pytest", f"--numprocesses={min(CORES, 8)}", *arguments]
    if "--all" not in arguments:  # only the slow tests can need as long, so any other has hung
        pytest += ["--override-ini=faulthandler_timeout=600", "--override-ini=faulthandler_exit_on_timeout=true"]
    failures = []
    if set(rest) <= {"--all"}:
        native = {**environment, "LD_PRELOAD": "build/tests/libcrash_stack.so"}
        if options.device:
            native["PUMICE_TEST_DEVICES"] = options.device
        names = ["hal_test"] if options.device else CPP_TESTS
        failures = [failure_of([BUILD / "tests" / name, "--gtest_brief=1"], native) for name in names]
    if not arguments:
        failures.append(failure_of([*pytest, torch_tests, page("pytorch")], environment_with("frameworks")))
    if arguments == ("--all",):
        for check in (["sanitize", "undefined", "thread"], ["windows", "--all"], ["arm", "--all"]):
            failures.append(failure_of([sys.executable, "dev", *check], os.environ))
        failures.append(failure_of([*pytest, xla_tests, page("stablehlo"), page("jax")], environment_with("xla")))
        failures += [failure_of([*pytest, _JAX_TESTS], environment_with(name)) for name in _JAX_SETS]
        failures.append(failure_of([*pytest, "tests/python/test_classical_models.py"], environment_with("classical")))
    conclude([*failures, failure_of(pytest, environment)])


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "test": test,
    "lint": linters.lint,
    "sanitize": sanitizers.sanitize,
    "fuzz": sanitizers.fuzz,
    "windows": emulation.windows,
    "arm": emulation.arm,
    "dist": dist.make,
    "java": java.check,
    "gpus": gpus.check,
    "install": install,
    "bench": bench,
    "exec": execute,
    "build": build,
}


def main(usage: str) -> None:
    name, *arguments = sys.argv[1:] or [""]
    if name not in _COMMANDS:
        asked = name in ("-h", "--help", "help")
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    try:
        _COMMANDS[name](*arguments)
    except KeyboardInterrupt:
        sys.exit(130)
