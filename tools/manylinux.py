"""Lets a new g++ link programs that run with the C++ library of g++ 8, the oldest that manylinux_2_28 allows.

Whatever that library has is taken from the system's copy, and only what is newer is linked statically. A process then
still has one set of streams and of exceptions in flight, which `-static-libstdc++` would not give it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from tools.debian import run

_NEWEST = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}
_GLUE = Path(__file__).resolve().parent.parent / "cmake/libraries/old_runtime.cpp"
# A row of `readelf --dyn-syms`, for a symbol that is defined and has a numbered version.
_SYMBOL = re.compile(r"(\d+) (FUNC|OBJECT|TLS) +\w+ +\w+ +\d+ (\w+)@@?(([A-Z]+)_([\d.]+))$", re.MULTILINE)
_SECTIONS = {"FUNC": (".text", "function"), "OBJECT": (".data", "object"), "TLS": (".section .tbss", "tls_object")}


def _write_stub(table: str, folder: Path) -> None:
    """Writes the assembly and the version script of a library that has the old symbols, and nothing behind them."""
    rows = [
        (number, name, version, kind, size)
        for size, kind, name, version, family, digits in _SYMBOL.findall(table)
        if (number := tuple(map(int, digits.split(".")))) <= _NEWEST.get(family, ())
    ]
    newest = {name: rest for _, name, *rest in sorted(rows)}
    lines, names_of = [], defaultdict(list)
    for name, (version, kind, size) in newest.items():
        section, type_name = _SECTIONS[kind]
        lines += [section, ".balign 16", f".globl {name}", f".type {name}, %{type_name}", f".size {name}, {size}"]
        lines += [f"{name}: .zero 16"]
        names_of[version].append(name)
    (folder / "stub.s").write_text("\n".join([*lines, '.section .note.GNU-stack, ""', ""]))
    (folder / "stub.map").write_text("".join(f"{key} {{ {'; '.join(names)}; }};\n" for key, names in names_of.items()))


def link_options(tool_prefix: str, folder: Path) -> str:
    """The options for the g++ whose tools' paths start with `tool_prefix`. What they name is made in `folder`."""
    compiler, script = f"{tool_prefix}g++", folder / "libstdc++.so"
    folder.mkdir(parents=True, exist_ok=True)
    library = Path(run(compiler, "-print-file-name=libstdc++.so", folder=folder).strip())
    if not script.exists():
        _write_stub(run(f"{tool_prefix}readelf", "--dyn-syms", "--wide", library, folder=folder), folder)
        linking = ("-shared", "-nostdlib", "-Wl,-soname=libstdc++.so.6,--version-script=stub.map")
        run(compiler, *linking, "stub.s", "-o", "stub.so", folder=folder)
        run(compiler, "-c", "-O1", "-fPIC", "-fvisibility=hidden", _GLUE, "-o", "glue.o", folder=folder)
        # conda's g++ has settings that put its own folder on every program's search path. These are GCC's own.
        (folder / "specs").write_text(run(compiler, "-dumpspecs", folder=folder))
        # libgcc's archive has the conversions of f16, which an old libgcc_s.so lacks.
        script.write_text(f'INPUT("{folder}/glue.o" "{folder}/stub.so" -l:libstdc++.a -lgcc)\n')
    # To link a C program with Pumice's library, the linker must find the libraries that that one needs.
    return f"-L{folder} -specs={folder}/specs -Wl,-rpath-link,{library.parent}"
