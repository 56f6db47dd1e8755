"""The format of module files: those of earlier releases open, and damaged ones get a clear error."""

import random
import re

import numpy as np
import pytest

import pumice
from module_files import Parts, nodes_in, objects_in
from small_models import ARITHMETIC, ROOT, A, B

STORED = ROOT / "tests/modules/version-1"
EVERYTHING = (STORED / "primitives.pumice").read_bytes()
VERSION_1 = ["primitives", "attention", "onnx", "functions"]


def assert_gives_stored_results(model, path):
    """Each array there is named "CALL FUNCTION in|out NAME"."""
    calls = {}
    for key, array in np.load(path).items():
        call, function, role, tensor = key.split()
        calls.setdefault((call, function), {"in": {}, "out": {}})[role][tensor] = array
    assert calls
    for (_, function), arrays in calls.items():
        results = model.functions[function].run(arrays["in"])
        for tensor, expected in arrays["out"].items():
            np.testing.assert_allclose(results[tensor], expected, rtol=1e-5, atol=1e-5, err_msg=tensor, strict=True)


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("*/*.pumice")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
@pytest.mark.devices("cpu", "vulkan")
def test_a_stored_file_gives_the_results_that_are_stored_beside_it(path, device):
    """Never write these files again."""
    assert_gives_stored_results(pumice.load(path, device), path.with_suffix(".npz"))


@pytest.mark.parametrize("name", VERSION_1)
def test_a_file_of_version_1_loses_nothing_when_it_is_saved_again(name, tmp_path):
    pumice.load(STORED / f"{name}.pumice", "cpu").save(tmp_path / "m.pumice")
    assert len(Parts((tmp_path / "m.pumice").read_bytes()).cases()) >= len(
        Parts((STORED / f"{name}.pumice").read_bytes()).cases()
    )
    assert_gives_stored_results(pumice.load(tmp_path / "m.pumice", "cpu"), STORED / f"{name}.npz")


def test_a_file_of_version_1_can_be_saved_with_an_input_fixed(tmp_path):
    stored = np.load(STORED / "attention.npz")
    feed = {key.split()[3]: stored[key] for key in stored if key.startswith("0 main in")}
    name, value = feed.popitem()
    model = pumice.load(STORED / "attention.pumice", "cpu", weights={name: value})
    model.save(tmp_path / "m.pumice")
    np.testing.assert_equal(dict(pumice.load(tmp_path / "m.pumice", "cpu").run(feed)), dict(model.run(feed)))


def test_a_file_of_version_1_keeps_its_nesting():
    result = pumice.load(STORED / "functions.pumice", "cpu").peek({"scale": [np.float32(2)]})
    assert {name: array.numpy().tolist() for name, array in result.items()} == {"scaled": [2, 4]}


def documented(heading):
    text = (ROOT / "docs/module-format.md").read_text().split(f"## {heading}\n")[1].split("\n#")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)}


def test_the_specification_has_the_names_that_the_code_has():
    """Files store these names, so one that changes in the code must still be read."""
    graph, base = ROOT / "src/graph", ROOT / "src/base"
    assert documented("Primitives") == set(re.findall(r'kName = "(\w+)"', (graph / "primitives.hpp").read_text()))
    assert documented("Scalar functions") == set(re.findall(r'\{"(\w+)", ', (graph / "scalar_op.cpp").read_text()))
    assert documented("Element types") == set(re.findall(r'\{"(\w+)", ', (base / "dtype.cpp").read_text()))


def test_the_stored_files_use_every_primitive_and_scalar_function():
    nodes = nodes_in([Parts(path.read_bytes()).graphs() for path in STORED.parent.glob("*/*.pumice")])
    assert {node["op"] for node in nodes} == documented("Primitives") - {"callback"}  # which cannot be saved
    assert {node["function"] for node in nodes if "function" in node} == documented("Scalar functions")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "m.pumice"
    pumice.load(ARITHMETIC, "cpu").save(path)
    return path.read_bytes()


def refusal(file):
    with pytest.raises(pumice.ModelError) as error:
        pumice.load(bytes(file), "cpu")
    return str(error.value)


def test_a_change_of_any_byte_is_noticed(small):
    for place in range(8, len(small)):
        damaged = bytearray(small)
        damaged[place] ^= 1 << place % 8
        assert "it is damaged" in refusal(damaged), place


def test_a_file_that_is_cut_short_or_too_long_is_refused(small, tmp_path):
    for size in range(8, len(small), 7):
        assert "it is cut short" in refusal(small[:size]), size
    assert "1 bytes follow its end" in refusal(small + b"\n")
    for contents in (b"", b"\0" + small[1:]):
        (tmp_path / "m.pumice").write_bytes(contents)
        with pytest.raises(pumice.ModelError, match=r'm\.pumice" as a module: it does not start as one'):
            pumice.load(tmp_path / "m.pumice")


def test_a_newer_file_asks_for_a_newer_release(small):
    parts = Parts(small)
    assert parts.version == 2
    parts.version = 3
    assert "format version 3, and needs a newer Pumice" in refusal(parts.sealed())


@pytest.mark.parametrize("hints", [5, [{"device": "unheard of", "winners": [[1, 2, 3, 4, 5]]}], [{"winners": [[-1]]}]])
def test_tuning_results_that_are_of_no_use_are_dropped(small, hints):
    parts = Parts(small)
    parts.manifest["tuning"] = hints
    assert pumice.load(parts.sealed(), "cpu").run(A, B)["quotient"].tolist() == (A / B).tolist()


def test_a_graph_cannot_leave_its_bounds_by_lacking_a_guard(tmp_path):
    parts = Parts(EVERYTHING)
    for case, graph in zip(parts.cases(), parts.graphs(), strict=True):
        for node in nodes_in(graph):
            for axis in node.get("ranges", []):
                axis["start"] = 5 if isinstance(axis["count"], dict) else axis["start"]
        parts.replace_graph(case, graph)
    stored = np.load(STORED / "primitives.npz")
    with pytest.raises((pumice.ModelError, pumice.InputError), match=r"leave"):
        pumice.load(parts.sealed(), "cpu").run(
            {key.split()[3]: stored[key] for key in stored if key.startswith("0 main in")}
        )


def test_a_parameter_cannot_be_stored_with_two_types(small):
    parts = Parts(small)
    for case, graph in zip(parts.cases(), parts.graphs(), strict=True):
        if graph["sizes"]:
            graph["sizes"].append({"op": "mul", "left": {"size": 0}, "right": {"size": 0}})
            graph["types"].append({"dtype": "f32", "shape": [{"size": len(graph["sizes"]) - 1}, 3]})
            graph["body"]["nodes"][0]["types"] = [len(graph["types"]) - 1]
            parts.replace_graph(case, graph)
    with pytest.raises((pumice.ModelError, pumice.InputError), match=r"out of order|is stored as"):
        pumice.load(parts.sealed(), "cpu").run(A, B)


def test_sizes_cannot_take_far_more_memory_than_their_file(small):
    parts = Parts(small)
    (case,), (graph,) = parts.cases(), parts.graphs()
    total = {"size": len(graph["sizes"])}
    graph["sizes"].append({"op": "symbol", "index": 0})
    for divisor in range(2, 3000):
        graph["sizes"].append({"op": "floor_div", "left": {"size": 0}, "right": divisor})
        graph["sizes"].append({"op": "add", "left": total, "right": {"size": len(graph["sizes"]) - 1}})
        total = {"size": len(graph["sizes"]) - 1}
    graph["guards"].append({"op": "at_most", "left": 0, "right": total})
    parts.replace_graph(case, graph)
    with pytest.raises(pumice.UnsupportedError, match="too long in all"):
        pumice.load(parts.sealed(), "cpu")


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    17,
    2**31,
    2**63,
    -(2**63),
    0.5,
    "",
    "add",
    "u8",
    [],
    [0],
    [[9999, 0]],
    {},
    {"size": 0},
]


@pytest.mark.parametrize("name", ["version-1/primitives", "version-2/sizes"])
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)])
def test_a_wrong_entry_under_a_right_checksum_loads_or_is_refused(seeds, name):
    refused, file = 0, (STORED.parent / f"{name}.pumice").read_bytes()
    for seed in seeds:
        draw, parts = random.Random(seed), Parts(file)
        case, graph = parts.cases()[-1], parts.graphs()[-1]
        in_graph = draw.random() < 0.8
        entry = draw.choice(list(objects_in(graph if in_graph else parts.manifest)))
        key = draw.choice(list(entry))
        if isinstance(entry[key], list) and entry[key] and draw.random() < 0.7:
            entry, key = entry[key], draw.randrange(len(entry[key]))
        entry[key] = draw.choice(ODD_VALUES)
        if in_graph:
            parts.replace_graph(case, graph)
        try:
            pumice.load(parts.sealed(), "cpu")
        except (pumice.ModelError, pumice.UnsupportedError, pumice.InputError):
            refused += 1
    assert refused > len(seeds) / 2
