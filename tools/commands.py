"""The commands of `./dev`."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from tools import linters
from tools.workspace import BUILD, CORES, ROOT, build, environment_with


def _become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"dev: cannot run {command[0]}: {error.strerror}")


def run(*arguments: str) -> None:
    build("pumice_cli", quiet=True)
    _become([str(BUILD / "bin/pumice"), "run", *arguments], os.environ)


def execute(*command: str) -> None:
    build("pumice_cli", "pumice_python", quiet=True)
    _become(list(command or ["bash"]), environment_with("frameworks"))


def bench(*arguments: str) -> None:
    execute("python", "-m", "bench", *arguments)


def test(*arguments: str) -> None:
    build()
    environment = environment_with("frameworks" if "--all" in arguments else "testing")
    commands = []
    if set(arguments) <= {"--all"}:
        layers = sorted(folder.name for folder in (ROOT / "tests/cpp").iterdir() if folder.is_dir())
        commands = [[str(BUILD / "tests" / f"{layer}_test"), "--gtest_brief=1"] for layer in layers]
    commands.append(["pytest", f"--numprocesses={min(CORES, 8)}", *arguments])
    failed = [command[0] for command in commands if subprocess.call(command, env=environment, cwd=ROOT) != 0]
    if failed:
        sys.exit(f"dev: failed: {', '.join(failed)}")


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "test": test,
    "lint": linters.lint,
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
