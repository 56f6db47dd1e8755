"""Modules and exported programs as models."""

import networks
import numpy as np
import pytest
import torch
from networks import Calling, as_tensors, assert_matches, unlowered
from torch import nn
from torch.export import Dim

import pumice
from module_files import without_frameworks

pytestmark = pytest.mark.devices("cpu")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, batch, times, *, shift):
        first, second = batch["pair"]
        return {"sum": self.layer(first + second) * times, "more": [batch["x"] + shift, None, (first, first.shape[0])]}


@pytest.mark.devices("cpu", "vulkan")
def test_nesting_is_kept(device):
    def draw():
        return ({"pair": (torch.randn(4, 3), torch.randn(4, 3)), "x": torch.randn(2)}, 3), {"shift": torch.randn(2)}

    module = Nested()
    model = pumice.torch.export(module, *draw(), device=device)
    assert [info.name for info in model.inputs] == ["batch.pair.0", "batch.pair.1", "batch.x", "shift"]
    args, kwargs = draw()
    assert_matches(as_tensors(model(*args, **kwargs)), module(*args, **kwargs))
    with pytest.raises(pumice.InputError, match="fixed at 3"):
        model(args[0], 4, **kwargs)


def test_mutated_buffers_are_state(device):
    module, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), torch.randn(4, 2, 5)
    model = pumice.load(torch.export.export(module, (x,)), device)
    for step in range(3):
        assert_matches(as_tensors(model(x + step)), module(x + step))
    assert_matches(as_tensors(dict(model.state)), dict(module.named_buffers()))
    model.reset_state()
    np.testing.assert_array_equal(model.state["1.running_var"], np.ones(3))


def test_dynamic_shapes_are_honoured(device):
    class Pairs(nn.Module):
        def forward(self, x, y):
            return x.view(-1, 2, 3).sum(1) + y.cumsum(0)

    rows = Dim("rows", max=50)
    model = pumice.torch.export(Pairs(), (torch.ones(8, 3), torch.ones(4, 3)), None, [{0: 2 * rows}, {0: rows}], device)
    assert model.inputs[1].shape == ("rows", 3)
    for count in (2, 7, 50):
        x, y = torch.randn(2 * count, 3), torch.randn(count, 3)
        assert_matches(as_tensors(model(x, y)), Pairs()(x, y))
    assert model.stats()["specializations"] == 1
    for lengths, complaint in [((102, 51), "up to 50"), ((6, 4), "does not fit")]:
        with pytest.raises(pumice.InputError, match=complaint):
            model(*(torch.ones(length, 3) for length in lengths))


# Each has lengths of x and y that it is exported with, others that take the same branch, and some that do not.
BRANCHES = {
    "even": (lambda n, m: n % 2 == 0, (4, 3), (8, 8), (5, 3)),
    "unequal": (lambda n, m: n != m, (4, 3), (2, 9), (6, 6)),
    "shorter": (lambda n, m: n < m, (3, 4), (8, 9), (6, 6)),
    "either": (lambda n, m: (n > 2 * m) | (m / n > 1.5), (9, 3), (2, 4), (6, 6)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_sizes_that_would_take_another_branch_are_refused(name, device):
    condition, *lengths = BRANCHES[name]
    exported, alike, other = ((torch.ones(n), torch.ones(m)) for n, m in lengths)
    module = Calling(lambda x, y: x + y.sum() if condition(x.shape[0], y.shape[0]) else x)
    model = pumice.torch.export(module, exported, None, [({0: Dim.AUTO},) * 2], device)
    assert_matches(as_tensors(model(*alike)), module(*alike))
    with pytest.raises(pumice.InputError, match="exported for sizes with"):
        model(*other)


@pytest.mark.parametrize(
    "check", [lambda x: torch._check(x.max().item() + 1 < 5), lambda x: torch._assert_async((x < 4).all(), "small")]
)
def test_assertions_are_kept(check, device):
    model = pumice.torch.export(Calling(lambda x: check(x) or x * 2), (torch.tensor([0, 1]),), device=device)
    assert model([3, 1]).numpy().tolist() == [6, 2]
    with pytest.raises(pumice.InputError, match="assertion"):
        model([1, 4]).wait()


def test_a_saved_model_keeps_its_nesting_state_and_open_sizes(device, tmp_path):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([[1.0, 2], [3, 4]]))
            self.register_buffer("total", torch.tensor([10.0, 20]))

        def forward(self, batch):
            y = batch["x"] @ self.weight
            self.total += y.sum(0)
            return {"y": y, "totals": (self.total * 1,)}

    shapes = [{"x": {0: Dim("rows")}}]
    pumice.torch.export(Tally(), ({"x": torch.ones(4, 2)},), None, shapes, device).save(tmp_path / "m.pumice")
    calls = "[model({'x': [[1, 0]]}), model({'x': [[0, 1], [1, 1], [0, 0]]})]"
    assert without_frameworks(tmp_path / "m.pumice", calls) == [
        {"y": [[1, 2]], "totals": [[11, 22]]},
        {"y": [[3, 4], [4, 6], [0, 0]], "totals": [[18, 32]]},
    ]


@pytest.mark.slow
def test_bert_keeps_its_attention_whole(device):
    network, inputs = networks.bert()
    shapes = dict.fromkeys(inputs, (Dim("batch"), Dim("length", max=512)))
    model = pumice.torch.export(network, (), inputs, shapes, device)
    inputs = networks.sentences(21, count=3)
    assert_matches(as_tensors(model(**inputs).pooler_output), network(**inputs).pooler_output)
    assert model.stats()["specializations"] == 1
    assert "attention" in model._dump()


def test_an_operator_without_a_lowering_is_named(device):
    with pytest.raises(pumice.UnsupportedError, match="unlowered"):
        pumice.torch.export(Calling(unlowered), (torch.ones(2),), device=device)
