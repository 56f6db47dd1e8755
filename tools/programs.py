"""Running test programs, and summing up how they ended."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tools.workspace import ROOT

CPP_TESTS = sorted(f"{folder.name}_test" for folder in (ROOT / "tests/cpp").iterdir() if folder.is_dir())


def failure_of(command: Sequence[str | Path], environment: Mapping[str, str]) -> str | None:
    """Runs a program in the project's root. If it fails, gives its name and its status or signal."""
    status = subprocess.call(command, env=environment, cwd=ROOT)
    ending = signal.Signals(-status).name if status < 0 else f"status {status}"
    return f"{command[0]} ({ending})" if status else None


def conclude(failures: Iterable[str | None]) -> None:
    if failed := ", ".join(filter(None, failures)):
        sys.exit(f"dev: failed: {failed}")
