"""No layer includes one above it, by the table in the manual."""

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
