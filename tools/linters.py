"""`./dev lint`: clang-format, clang-tidy, ruff, mypy and actionlint."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.workspace import BUILD, CORES, PACKAGES, ROOT, build, need, sources_in

_SOURCE_FOLDERS = (".github", "bench", "cmake", "examples", "include", "python", "src", "tests", "tools")
# One empty file for each clean run of clang-tidy, named by the digest of all that the run read.
_PASSED = PACKAGES / "clang-tidy-passed"
# The compile commands, less the precompiled header, which only the compiler that made it can read.
_COMMANDS = BUILD / "clang-tidy"


def _passes(linter: str, *arguments: str | Path) -> bool:
    command = [need("linters") / "bin" / linter, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


@functools.cache
def _digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _ninja(*arguments: str) -> str:
    return subprocess.check_output([need("tools") / "bin/ninja", "-C", BUILD, *arguments], text=True)


def _object_of(entry: dict[str, str]) -> str:
    return str((BUILD / entry["output"]).relative_to(BUILD))


def _tidy(entry: dict[str, str]) -> bool:
    """Checks the source files of a compile command, unless they have passed with the same inputs."""
    listing = _ninja("-t", "deps", _object_of(entry)).splitlines()
    inputs = [(BUILD / line.strip()).resolve() for line in listing if line.startswith(" ")]
    inputs += [ROOT / ".clang-tidy", need("linters") / ".installed"]
    key = "\n".join([entry["command"].replace(str(ROOT), ""), *map(_digest_of, inputs)])
    stamp = _PASSED / hashlib.sha256(key.encode()).hexdigest()
    if not stamp.exists() and _passes("clang-tidy", "--quiet", "-p", _COMMANDS, entry["file"]):
        stamp.touch()
    return stamp.exists()


def _clang_tidy(files: list[Path]) -> bool:
    build("build.ninja", quiet=True)
    commands = re.sub(r"-include \S*cmake_pch\.hxx", "", (BUILD / "compile_commands.json").read_text())
    _COMMANDS.mkdir(exist_ok=True)
    (_COMMANDS / "compile_commands.json").write_text(commands)
    entries = [entry for entry in json.loads(commands) if set(files) & set(sources_in(Path(entry["file"])))]
    if entries:
        build(*map(_object_of, entries), quiet=True)  # the compiler says which headers each file reads
    _PASSED.mkdir(exist_ok=True)
    with ThreadPoolExecutor(CORES) as pool:
        return all(list(pool.map(_tidy, entries)))


def lint(*paths: str) -> None:
    roots = [Path(path).resolve(strict=True) for path in paths] or [ROOT / name for name in (*_SOURCE_FOLDERS, "dev")]
    files = sorted({file for root in roots for file in (root, *root.rglob("*")) if file.is_file()})
    cpp = [file for file in files if file.suffix in (".cpp", ".hpp", ".h")]
    python = [file for file in files if file.suffix in (".py", ".pyi") or file == ROOT / "dev"]
    results = {}
    if python:
        results["ruff format"] = _passes("ruff", "format", "--diff", *python)
        results["ruff check"] = _passes("ruff", "check", *python)
        results["mypy"] = _passes("mypy")
    if cpp:
        results["clang-format"] = _passes("clang-format", "--dry-run", "--Werror", *cpp)
        results["clang-tidy"] = _clang_tidy(cpp)
    if workflows := [file for file in files if file.parent == ROOT / ".github/workflows"]:
        results["actionlint"] = _passes("actionlint", *workflows)
    if failed := [name for name, passed in results.items() if not passed]:
        sys.exit(f"dev: failed: {', '.join(failed)}")
    print(f"{len(cpp)} C++ and {len(python)} Python files are clean")
