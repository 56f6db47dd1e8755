"""The plugin declares PJRT's interface for itself. This holds that against the header that TensorFlow's package has."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
INCLUDE = Path(importlib.util.find_spec("tensorflow").origin).parent / "include"


def without_comments(path):
    return re.sub(r"//.*", "", path.read_text())


def fields_of(text):
    """The names of each structure's members, in order."""
    member = r"(?:\(\*(\w+)\)\([^)]*\)|(\w+)(?: = [^;]*)?);"
    structures = re.findall(r"^struct (\w+) \{(.*?)^\};", text, re.DOTALL | re.MULTILINE)
    return {name: ["".join(groups) for groups in re.findall(member, body)] for name, body in structures}


def assertions():
    ours, theirs = without_comments(ROOT / "src/pjrt/api.hpp"), without_comments(INCLUDE / "xla/pjrt/c/pjrt_c_api.h")
    our_fields, their_fields = fields_of(ours), fields_of(theirs)

    def same_fields(our_name, their_name, **renamed):
        for field in our_fields[our_name][1:]:
            yield f"offsetof({our_name}, {field}) == offsetof({their_name}, {renamed.get(field, field)})"
        yield f"sizeof({our_name}) <= sizeof({their_name})"

    yield "sizeof(Table) == sizeof(PJRT_Api) && kMinorVersion == PJRT_API_MINOR && kMajorVersion == PJRT_API_MAJOR"
    yield "offsetof(Table, minor_version) == offsetof(PJRT_Api, pjrt_api_version.minor_version)"
    for name in ("NamedValue", "Program", "ExecuteOptions"):
        yield from same_fields(name, f"PJRT_{name}")
    tiling = {name: f"tiled.{name}" for name in ("minor_to_major", "tile_dims", "num_tiles")}
    yield from same_fields("MemoryLayout", "PJRT_Buffer_MemoryLayout", **tiling)

    functions = {name[5:].replace("_", "").lower(): name for name in re.findall(r"FIELD\((PJRT_\w+)\);", theirs)}
    entries = re.findall(r"Entry<(.+)> (\w+) = nullptr", ours)
    entries += [(record, name) for name, record in re.findall(r"void \(\*(\w+)\)\((.+)\*\) = nullptr", ours)]
    assert len(entries) == ours[ours.index("struct Table") :].count("= nullptr")
    for record, entry in entries:
        function = functions[entry.replace("_", "")]
        arguments, fields = f"{function}_Args", their_fields[f"{function}_Args"]
        yield f"offsetof(Table, {entry}) == offsetof(PJRT_Api, {function})"
        if record.startswith("Query"):
            yield f"offsetof(decltype({record}()), answer) == offsetof({arguments}, {fields[3]})"
            yield f"offsetof({arguments}, {fields[3]}) + sizeof({record}().answer) == {arguments}_STRUCT_SIZE"
            if len(fields) == 5:
                yield f"std::is_pointer_v<decltype({arguments}::{fields[3]})>"
        elif record == "Header" or record.startswith("Action"):
            yield f"sizeof({record}) == {arguments}_STRUCT_SIZE"
        else:
            by_position = dict(zip(our_fields[record][1:], fields[2:], strict=False))
            yield from same_fields(record, arguments, **by_position if record in ("DeviceLookup", "BufferCopy") else {})

    prefixes = {"Code": "Error_Code_", "ElementType": "Buffer_Type_", "ValueType": "NamedValue_k"}
    for enumeration, prefix in {**prefixes, "LayoutType": "Buffer_MemoryLayout_Type_"}.items():
        cases = {case.replace("_", "").lower(): case for case in re.findall(rf"PJRT_{prefix}(\w+)", theirs)}
        for case in re.findall(r"\bk(\w+)", re.search(rf"class {enumeration} : int \{{(.*?)\}}", ours, re.DOTALL)[1]):
            yield f"int({enumeration}::k{case}) == PJRT_{prefix}{cases[case.lower()]}"


@pytest.mark.slow
def test_every_offset_and_number_is_that_of_the_specification():
    source = '#include "pjrt/api.hpp"\n#include "xla/pjrt/c/pjrt_c_api.h"\nusing namespace pumice::pjrt;\n'
    source += "using namespace api;\n" + "".join(f"static_assert({line});\n" for line in assertions())
    assert source.count("static_assert") > 300
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        "-fpermissive",
        "-w",
        f"-I{ROOT}/src",
        f"-I{INCLUDE}",
        "-xc++",
        "-",
    ]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
