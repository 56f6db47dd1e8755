"""Tuning, and the disk cache that keeps its winners and the pipelines."""

import json
import logging
import os
import subprocess
import sys

import pytest

import pumice
from graphs import Graph, assert_matches, reference
from small_models import command

# Two alike row steps, and a map that has no choice.
SOFTMAXES = Graph(
    "a = Softmax(x) b = Transpose<perm=[1,0]>(a) c = MatMul(b, x) y = Softmax(c) y2 = Neg(x)", {"x": (48, 48)}
)
ROWS = Graph("y = Softmax(x)", {"x": ("rows", 96)})
GPUS = pytest.mark.devices("vulkan", "opencl")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PUMICE_CACHE_MB")
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.rglob("*.pumice-cache"))


def kernels(model, feed):
    return [[launch["name"] for launch in node["launches"]] for node in model.profile(feed, runs=1).nodes]


def load_and_check(device, caplog):
    """Returns how many kernels came from the cache, and how many there are."""
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "pumice"):
        model, feed = pumice.load(ROWS.model({"rows": 5}), device), ROWS.feed(rows=5)
    assert_matches(model.run(feed), reference(ROWS.model(), feed))
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    return caplog.text.count("came from the disk cache"), model.stats()["kernels_compiled"]


@pytest.mark.devices("vulkan", "plain", "opencl")
def test_every_candidate_is_checked_and_timed(device, caplog):
    source, feed = ROWS.model({"rows": 37}), ROWS.feed(rows=37)
    with caplog.at_level(logging.INFO, "pumice"):
        model = pumice.load(source, device, tune=3 if "opencl" in device else True)
    assert "Tuned 1 of 1 steps" in caplog.text
    [step] = model.tuning()
    assert (step["node"], step["work"], step["occurrences"]) == ("y", "rows [37,96]", 1)
    assert len({tuple(candidate["launches"]) for candidate in step["candidates"]}) == len(step["candidates"]) >= 3
    assert {candidate["verdict"] for candidate in step["candidates"]} == {"right"}
    times = [candidate["ms"] for candidate in step["candidates"]]
    assert 0 < 0.98 * times[step["winner"]] <= min(times)
    assert_matches(model.run(feed), reference(source, feed))

    for tune in (False, True):  # a later load uses the winner, and measures nothing
        later = pumice.load(source, device, tune=tune)
        assert kernels(later, feed) == kernels(model, feed) == [step["candidates"][step["winner"]]["launches"]]
        assert later.tuning() == []


@pytest.mark.devices("vulkan")
def test_open_sizes_are_tuned_by_the_call_that_gives_them(device, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_MB", "0")
    model = pumice.load(ROWS.model(), device, tune=2)
    assert model.tuning() == []
    for rows in (200, 199):
        feed = ROWS.feed(rows=rows)
        assert_matches(model.run(feed), reference(ROWS.model(), feed))
    assert [(step["work"], len(step["candidates"])) for step in model.tuning()] == [("rows [200,96]", 2)]


@pytest.mark.devices("vulkan")
def test_the_command_times_all_steps_each_time(device, tmp_path):
    (tmp_path / "m.onnx").write_bytes(SOFTMAXES.model())
    words = ("tune", tmp_path / "m.onnx", "--device", device, "--candidates", "2")
    assert "tuned" in command(*words).splitlines()[-1]
    steps = {step["node"]: step for step in json.loads(command(*words, "--json"))}
    assert (steps["a"]["occurrences"], len(steps["a"]["candidates"])) == (2, 2)
    assert steps["c"]["work"].startswith("matmul f32[1,48,48]")
    assert all(candidate["verdict"] == "right" for step in steps.values() for candidate in step["candidates"])


def test_the_cpu_has_nothing_to_tune_or_keep(cache):
    assert pumice.load(SOFTMAXES.model(), "cpu", tune=True).tuning() == []
    assert not cache.exists()
    for bad in (-1, "yes", 1.5):
        with pytest.raises(pumice.InputError, match="tune takes a count"):
            pumice.load(SOFTMAXES.model(), "cpu", tune=bad)


@GPUS
def test_pipelines_come_back_and_damage_only_costs_time(device, cache, caplog):
    assert load_and_check(device, caplog) == (0, 1)
    assert load_and_check(device, caplog) == (1, 1)
    [entry] = entries(cache)
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), whole + b"more"):
        entry.write_bytes(damaged)
        assert load_and_check(device, caplog) == (0, 1)
    assert load_and_check(device, caplog) == (1, 1)
    entry.unlink()
    os.mkfifo(entry)  # which would block whoever opened it
    assert load_and_check(device, caplog) == (0, 1)


@pytest.mark.devices("vulkan")
def test_a_cache_that_cannot_be_written_only_costs_time(device, cache, caplog):
    cache.write_text("a file, and no folder")
    assert load_and_check(device, caplog) == load_and_check(device, caplog) == (0, 1)
    assert len(pumice.load(ROWS.model({"rows": 5}), device, tune=2).tuning()) == 1
    assert cache.read_text() == "a file, and no folder"


@pytest.mark.devices("vulkan")
def test_the_oldest_entries_go_and_nothing_else(device, cache, caplog, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_MB", "1")
    (cache / "pipelines").mkdir(parents=True)
    files = [cache / "pipelines" / name for name in ("notes.txt", *(f"{i}.pumice-cache" for i in range(5)))]
    for age, file in enumerate(files):
        file.write_bytes(bytes(400_000))
        os.utime(file, (age, age))
    load_and_check(device, caplog)
    assert [file.exists() for file in files] == [True, False, False, False, True, True]
    assert load_and_check(device, caplog) == (1, 1)


@pytest.mark.devices("vulkan")
def test_where_the_cache_is(device, tmp_path, caplog, monkeypatch):
    monkeypatch.delenv("PUMICE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, folder in (("", ".cache/pumice"), (str(tmp_path / "xdg"), "xdg/pumice")):
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        load_and_check(device, caplog)
        assert len(entries(tmp_path / folder)) == 1
    monkeypatch.setenv("PUMICE_CACHE_MB", "0")
    assert load_and_check(device, caplog) == (0, 1)
    monkeypatch.setenv("PUMICE_CACHE_MB", "lots")
    with pytest.raises(pumice.InputError, match="PUMICE_CACHE_MB"):
        pumice.load(ROWS.model(), device)


@pytest.mark.devices("vulkan")
def test_processes_share_one_cache(device, cache, tmp_path, caplog):
    (tmp_path / "m.onnx").write_bytes(ROWS.model({"rows": 5}))
    line = [sys.executable, "-m", "pumice", "tune", tmp_path / "m.onnx", "--device", device, "--candidates", "1"]
    processes = [subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert load_and_check(device, caplog) == (1, 1)
    assert len(entries(cache / "pipelines")) == 1
