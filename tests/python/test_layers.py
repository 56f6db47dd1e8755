"""No layer includes one above it, by the table in the manual, and no Python module imports itself in a circle."""

import ast
import graphlib
import re

import pytest

from small_models import ROOT


def reach_of_layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    reach = {}
    for names, uses in re.findall(r"^\| (`.*?) \|.*\|(.*)\|$", table, re.MULTILINE):
        below = list(reach) if uses.strip() == "all above" else re.findall(r"\w+", uses)
        for name in re.findall(r"\w+", names):
            reach[name] = {name}.union(*(reach[layer] for layer in below))
    return reach


@pytest.mark.parametrize("layer", sorted(folder.name for folder in (ROOT / "src").iterdir() if folder.is_dir()))
def test_a_layer_includes_only_those_that_it_uses(layer):
    allowed = {*reach_of_layers()[layer], "pumice"}
    for file in (ROOT / "src" / layer).rglob("*.?pp"):
        assert set(re.findall(r'#include "(\w+)/', file.read_text())) <= allowed, file


def imported_by(file, modules):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


@pytest.mark.parametrize("package", ["python/pumice", "bench", "tools"])
def test_a_package_has_no_import_cycle(package):
    folder = ROOT / package
    modules = {
        ".".join(file.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in [*folder.rglob("*.py"), *folder.rglob("*.pyi")]
    }
    imports = {name: set(imported_by(file, modules)) & set(modules) for name, file in modules.items()}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()
