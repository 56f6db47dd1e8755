"""Profiles: their figures, their forms, and models with state and control flow."""

import csv
import io
import json
import statistics

import numpy as np
import onnx
import onnx.parser
import pytest

import pumice
from graphs import Graph
from small_models import command

LAYER = Graph(
    "[dense] a = MatMul(x, w) [rectify] b = Relu(a) [normalise] y = Softmax(b)", {"x": (8, 32)}, {"w": (32, 64)}
)
REPEAT = onnx.parser.parse_model(
    """<ir_version: 10, opset_import: ["" : 20]>
    g (int64 trips, bool up, float[4] total) => (float[4] next) {
      looped = Loop(trips, , total) <body = b (int64 i, bool go, float[4] t) => (bool more, float[4] u) {
        more = Identity(go)
        one = Constant<value = float {1}>()
        [count] u = Add(t, one)
      }>
      next = If(up) <then_branch = t () => (float[4] a) { [double] a = Add(looped, looped) },
                     else_branch = e () => (float[4] b) { [negate] b = Neg(looped) }>
    }"""
).SerializeToString()


def test_nodes_have_their_names_types_and_work(device):
    profile = pumice.load(LAYER.model(), device).profile(LAYER.feed(), runs=3)
    dense, softmax = profile.nodes
    assert [(node["name"], node["type"]) for node in profile.nodes] == [("dense", "MatMul"), ("normalise", "Softmax")]
    assert 2 * 8 * 32 * 64 <= dense["operations"] <= 2 * 8 * 32 * 64 + 2 * 8 * 64
    assert (dense["bytes_moved"], dense["memory_bytes"]) == (4 * (8 * 32 + 32 * 64 + 8 * 64), 4 * 8 * 64)
    for node in profile.nodes:
        assert node["times_called"] == 1
        assert node["first_ms"] > 0
        assert node["average_ms"] == pytest.approx(sum(launch["average_ms"] for launch in node["launches"]))
        assert node["gflops"] == pytest.approx(node["operations"] / node["average_ms"] / 1e6)
        assert node["gbps"] == pytest.approx(node["bytes_moved"] / node["average_ms"] / 1e6)
    assert softmax["cumulative_percent"] == pytest.approx(dense["percent"] + softmax["percent"]) == 100
    times = profile.runs["times_ms"]
    assert times[0] == pytest.approx(dense["first_ms"] + softmax["first_ms"])
    expected = [3, min(times), max(times), statistics.mean(times), statistics.pstdev(times)]
    assert [profile.runs[key] for key in ("count", "min_ms", "max_ms", "mean_ms", "deviation_ms")] == pytest.approx(
        expected
    )
    assert sorted((kind["type"], kind["count"]) for kind in profile.types) == [("MatMul", 1), ("Softmax", 1)]


def test_only_what_runs_is_counted_and_the_state_stays(device):
    model = pumice.load(REPEAT, device, state={"next": "total"})
    model.run(2, True)
    profile = model.profile([5, False], runs=2)
    calls = {node["name"]: node["times_called"] for node in profile.nodes}
    assert (calls["count"], calls["negate"], "double" in calls) == (5, 1, False)
    assert [event["name"] for event in json.loads(profile.to_trace())["traceEvents"]].count("count") == 5
    assert model.state["total"].numpy().tolist() == [4] * 4
    model.run(1, True)
    assert model.state["total"].numpy().tolist() == [10] * 4


def test_the_turns_of_an_unrolled_loop_share_their_rows():
    def profile_of(steps):
        graph = Graph("y = GRU<hidden_size=8>(x, w, r)", {"x": (steps, 1, 4)}, {"w": (1, 24, 4), "r": (1, 24, 8)})
        return pumice.load(graph.model(), "cpu").profile(graph.feed(), runs=2)

    short, long = profile_of(4), profile_of(8)
    assert len(long.nodes) == len(short.nodes)
    assert sum(node["times_called"] for node in long.nodes) == len(json.loads(long.to_trace())["traceEvents"]) - 1
    assert long.nodes[-1]["cumulative_percent"] == pytest.approx(100)


def test_every_run_sees_a_growing_state_at_its_present_length(device):
    text = """<ir_version: 10, opset_import: ["" : 20]> g (float[n,4] x, float[m,4] past) => (float y, float[?,4] all) {
      all = Concat<axis=0>(past, x)
      [sum] y = ReduceSum<keepdims=0>(all)
    }"""
    model = pumice.load(onnx.parser.parse_model(text).SerializeToString(), device, state={"all": "past"})
    model.run(np.ones((9, 4)))
    nodes = model.profile({"x": np.ones((1, 4))}, runs=4).nodes
    assert sum(node["operations"] for node in nodes if node["name"] == "sum") == 40
    assert model.run(np.ones((1, 4)))["y"] == 40


@pytest.mark.devices("vulkan")
def test_a_step_on_the_cpu_is_listed_as_such(device):
    graph = Graph("y = Exp(x)", {"x": np.ones(5)})
    [node] = pumice.load(graph.model(), device).profile(graph.feed(), runs=1).nodes
    assert node["launches"][0]["name"] == "map on the CPU"
    assert node["average_ms"] > 0


def test_names_stay_text_in_every_form():
    model = onnx.load_from_string(LAYER.model())
    name = model.graph.node[0].name = '=cmd("a,b")\n\x1b[2Jé'
    profile = pumice.load(model.SerializeToString(), "cpu").profile(LAYER.feed(), runs=1)
    assert profile.nodes[0]["name"] == json.loads(profile.to_trace())["traceEvents"][1]["name"] == name
    rows = list(csv.DictReader(io.StringIO(profile.to_csv(), newline="")))
    assert [row["name"] for row in rows] == [f"'{name}", "normalise"]
    assert float(rows[1]["average_ms"]) == profile.nodes[1]["average_ms"]
    assert "\x1b" not in str(profile)


def test_bad_arguments_are_refused():
    model = pumice.load(LAYER.model(), "cpu")
    with pytest.raises(pumice.InputError, match="runs"):
        model.profile(LAYER.feed(), runs=0)
    with pytest.raises(pumice.InputError, match='"x"'):
        model.profile({})


def test_the_command_prints_the_tables_and_writes_the_files(tmp_path):
    (tmp_path / "m.onnx").write_bytes(LAYER.model())
    words = ("profile", "m.onnx", "--device=cpu", "--runs=4")
    tables = command(*words, "--top=1", "--csv=p.csv", "--trace=p.json", cwd=tmp_path).split("\n\n")
    assert [(table.splitlines()[0], len(table.splitlines()) - 2) for table in tables[1:5]] == [
        ("Summary by node type", 2),
        ("Top by time", 1),
        ("Top by memory", 1),
        ("Run order", 2),
    ]
    assert "count=4 min=" in tables[0]
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 3
    _, first, second = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert (first["ph"], first["name"], first["ts"], second["ts"]) == ("X", "dense", 0, first["dur"])
    assert json.loads(command(*words, "--json", cwd=tmp_path))["runs"]["count"] == 4
