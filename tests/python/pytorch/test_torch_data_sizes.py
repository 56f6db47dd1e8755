"""Sizes that data decides, in exported programs and under torch.compile."""

import pytest
import torch
from networks import Calling, as_tensors, assert_matches
from torch.export import Dim

import pumice
from module_files import without_frameworks

pytestmark = pytest.mark.devices("cpu")


def assign(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    y[x[:, 0] > 0] = x[0]
    return y, x.index_put([x > 1], x[x > 1], accumulate=True)


def select(x):
    chosen = x[x > 0]
    return chosen[:3], chosen[-2:], chosen[chosen > 1], chosen.sum(), chosen.shape[0] + 1, x * (0.5 * chosen.shape[0])


def items(x):
    count, signed = (x > 0).sum().item(), x[0, 0].long().item()
    return torch.arange(count), x.flatten()[:count], x.new_ones(count, 2), x[:, :signed], x * signed * x[0, 1].item()


def repeat(x):
    counts = x[:, 0].relu().long()
    return x.repeat_interleave(counts, 0), counts.bincount(), counts.bincount(x[:, 1], 2)


def unique(x):
    options = {"return_inverse": True, "return_counts": True}
    return x.unique(**options), (x > 0).unique(dim=0, **options), x.unique_consecutive(**options), x[x > 0].unique()


FUNCTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), torch.where(x > 0), x.masked_select(x[0] > 0), x[:, x[0] > 0]),
    "assign": assign,
    "select": select,
    "items": items,
    "repeat": repeat,
    "unique": unique,
}


def samples():
    """With some elements above 0, none and all."""
    return [torch.randint(low, high, (rows, 3)).float() for rows, low, high in [(7, -2, 4), (5, -2, 0), (30, 1, 3)]]


def exported(function, device):
    return pumice.torch.export(Calling(function), (torch.ones(4, 3),), None, [({0: Dim("rows")},)], device)


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_export_and_its_module_serve_any_data(name, device, tmp_path):
    model = exported(FUNCTIONS[name], device)
    model.save(tmp_path / "m.pumice")
    for run in (model, pumice.load(tmp_path / "m.pumice", device)):
        for x in samples():
            expected = torch.utils._pytree.tree_map(torch.as_tensor, FUNCTIONS[name](x))
            assert_matches(as_tensors(run(x)), expected)
        assert run.stats()["specializations"] <= 2  # the second makes no guesses about data


def test_an_empty_input_selects_nothing(device, tmp_path):
    def function(x):
        chosen, counts = x[x > 0], x[:, 0].relu().long()
        return x.masked_scatter(x > 0, -chosen), torch.searchsorted(chosen.sort()[0], x), x.repeat_interleave(counts, 0)

    model = exported(function, device)
    model.save(tmp_path / "m.pumice")
    for run in (model, pumice.load(tmp_path / "m.pumice", device)):
        for x in (torch.ones(0, 3), *samples()):
            assert_matches(as_tensors(run(x)), function(x))


def test_a_module_needs_no_framework(device, tmp_path):
    exported(lambda x: (x[x > 0] * 2, x.relu().nonzero()), device).save(tmp_path / "m.pumice")
    calls = "[model([[0, 1, -1], [3, 0, 0]]), model([[0, -1, 0]] * 9)]"
    assert without_frameworks(tmp_path / "m.pumice", calls) == [[[2, 6], [[0, 1], [1, 0]]], [[], []]]


def test_each_nan_is_unique_and_counts_are_integers_however_the_program_was_exported(device):
    def function(x):
        distinct, counts = x.unique(return_counts=True)
        return distinct, counts * 2, counts.float() / 4

    x = torch.tensor([[1, torch.nan, 1], [torch.nan, -0.0, 0]])
    assert_matches(as_tensors(pumice.load(torch.export.export(Calling(function), (x,)), device)(x)), function(x))


def greatest_positive(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] > 0)
    return chosen.max()


def checked_beside_an_empty_result(x):
    torch._assert_async((x < 5).all(), "small")
    return x[x < 0]


# Each has an input that it serves, and one that it must refuse.
REFUSALS = {
    "a check on a size": (greatest_positive, [[0, 2, 1]], [[0, 0, -1]]),
    "a check on values": (checked_beside_an_empty_result, [[0, -2, 1]], [[0, 7, 1]]),
    "a negative size": (lambda x: x.new_ones(x[0, 0].long().item()), [[2, 0, 0]], [[-1, 0, 0]]),
    "negative repeats": (lambda x: x[0].repeat_interleave(x[0].long()), [[2, 0, 1]], [[2, -1, 1]]),
    "a wrong total": (lambda x: x[0].repeat_interleave(x[0].long(), output_size=3), [[2, 0, 1]], [[1, 0, 1]]),
    "an index": (lambda x: x[0].select(0, x[0, 0].long().item()), [[-2, 5, 6]], [[3, 5, 6]]),
    "parts that do not add up": (lambda x: x[0].split(x[0].long().tolist()), [[2, 0, 1]], [[2, 1, 1]]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.slow] * (i > 1)) for i, it in enumerate(REFUSALS)]
)
def test_data_that_pytorch_refuses_is_refused(name, device):
    function, *inputs = REFUSALS[name]
    model, (good, bad) = exported(function, device), (torch.tensor(it, dtype=torch.float32) for it in inputs)
    assert_matches(as_tensors(model(good)), function(good))
    with pytest.raises(pumice.InputError):
        as_tensors(model(bad))


@pytest.mark.parametrize("name", ["nonzero", *(pytest.param(it, marks=pytest.mark.slow) for it in [*FUNCTIONS][1:])])
def test_compile_uses_the_same_lowerings(name, compiled, grown):
    run = compiled(FUNCTIONS[name], fullgraph=True, dynamic=True)
    for x in samples():
        assert_matches(run(x), FUNCTIONS[name](x))
    assert not [it for it in grown["fallbacks"] if "slice" not in it]


@pytest.mark.slow
def test_gradients_pass_through_a_mask(compiled, grown):
    run = compiled(lambda x: x[x > 0].square().sum(), fullgraph=True, dynamic=True)
    for x in samples():
        run(x.requires_grad_()).backward()
        assert_matches(x.grad, 2 * x.relu())
    assert grown["fallbacks"] == {}
