"""`./dev windows`: checks that the library's sources compile for Windows, with MinGW. Nothing is linked or run.

Each file is compiled alone, so this also finds an #include that a unity build would not miss.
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


def _commands() -> dict[Path, list[str]]:
    """For each source of a Windows build, the definitions and folders that the build here gives it or its twin."""
    commands = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        for file in sources_in(Path(entry["file"])):
            if _SOURCES not in file.parents or file.relative_to(_SOURCES).parts[0] in _NOT_THE_LIBRARY:
                continue
            words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
            twin = file.parent.with_name("windows") / file.name if file.parent.name == "posix" else file
            commands[twin] = [word for word in words if word.startswith(("-D", "-I", "-isystem"))]
    return commands


def check(*paths: str) -> None:
    build("src/formats/generated/onnx-ml.upb.h", quiet=True)
    compiler = [
        str(need("mingw") / "bin/x86_64-w64-mingw32-g++"),
        "-std=c++20",
        "-Werror=narrowing",
        "-Werror=overflow",
    ]
    commands = _commands()

    # Most of the time would go on reading the same library headers.
    header = BUILD / "windows/common.hpp"
    header.parent.mkdir(exist_ok=True)
    shutil.copy(BUILD / "src/base/CMakeFiles/pumice_base.dir/cmake_pch.hxx", header)
    conclude([failure_of([*compiler, *commands[_SOURCES / "base/log.cpp"], "-w", "-c", header], os.environ)])

    def failure_in(file: Path) -> str | None:
        command: list[str | Path] = [*compiler, *commands[file], "-fsyntax-only", "-include", header, file]
        return failure_of(command, os.environ) and str(file.relative_to(ROOT))

    roots = [Path(path).resolve() for path in paths] or [_SOURCES]
    files = [file for file in commands if any(root in (file, *file.parents) for root in roots)]
    with ThreadPoolExecutor(CORES) as pool:
        conclude(list(pool.map(failure_in, files)))
    print(f"{len(files)} files compile for Windows")
