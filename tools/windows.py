"""`./dev windows`: checks that the library's sources compile for Windows, with MinGW. Nothing is linked or run.

It takes each folder as the build unites it. With `--apart` it takes each file alone, which is slower, and also finds an
#include that only a file's neighbours supply.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.programs import conclude, failure_of
from tools.workspace import BUILD, CORES, ROOT, build, need, sources_in

_SOURCES = ROOT / "src"
_NOT_THE_LIBRARY = ("cli", "python")


def _commands(*, apart: bool) -> dict[tuple[Path, ...], list[str]]:
    """For each unit of a Windows build, the definitions and folders that the build here gives it or its twin."""
    commands = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        files = sources_in(Path(entry["file"]))
        if _SOURCES not in files[0].parents or files[0].relative_to(_SOURCES).parts[0] in _NOT_THE_LIBRARY:
            continue
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        twins = [
            file.parent.with_name("windows") / file.name if file.parent.name == "posix" else file for file in files
        ]
        for unit in [(twin,) for twin in twins] if apart else [tuple(twins)]:
            commands[unit] = [word for word in words if word.startswith(("-D", "-I", "-isystem"))]
    return commands


def check(*arguments: str) -> None:
    paths = [argument for argument in arguments if argument != "--apart"]
    build("src/formats/generated/onnx-ml.upb.h", quiet=True)
    compiler = [
        str(need("mingw") / "bin/x86_64-w64-mingw32-g++"),
        "-std=c++20",
        "-Werror=narrowing",
        "-Werror=overflow",
    ]
    commands = _commands(apart="--apart" in arguments)

    # Most of the time would go on reading the same library headers.
    header = BUILD / "windows/common.hpp"
    header.parent.mkdir(exist_ok=True)
    shutil.copy(BUILD / "src/base/CMakeFiles/pumice_base.dir/cmake_pch.hxx", header)
    common = next(options for unit, options in commands.items() if _SOURCES / "base/log.cpp" in unit)
    conclude([failure_of([*compiler, *common, "-w", "-c", header], os.environ)])

    def failure_in(unit: tuple[Path, ...]) -> str | None:
        *neighbours, last = unit
        included = [word for file in (header, *neighbours) for word in ("-include", str(file))]
        command: list[str | Path] = [*compiler, *commands[unit], "-fsyntax-only", *included, last]
        return failure_of(command, os.environ) and str((last.parent if neighbours else last).relative_to(ROOT))

    roots = [Path(path).resolve() for path in paths] or [_SOURCES]
    units = [unit for unit in commands if any(root in (file, *file.parents) for root in roots for file in unit)]
    with ThreadPoolExecutor(CORES) as pool:
        conclude(list(pool.map(failure_in, units)))
    print(f"{sum(map(len, units))} files compile for Windows")
