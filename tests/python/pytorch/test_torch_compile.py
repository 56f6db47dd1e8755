"""The back end of torch.compile."""

import copy
import functools
import subprocess
import sys

import networks
import numpy as np
import pytest
import torch
from networks import assert_matches, unlowered
from torch import nn
from torch.utils.checkpoint import checkpoint

import pumice

pytestmark = pytest.mark.devices("cpu")


@pytest.mark.slow
def test_it_is_found_by_name_and_registers_no_device(device):
    script = """if True:
        import torch
        assert torch.compile(torch.sin, backend="pumice", options={"device": "cpu"})(torch.zeros(2)).tolist() == [0, 0]
        import pumice
        pumice.torch.export(torch.nn.ReLU(), (torch.zeros(2),), device="cpu")
        assert pumice.torch.metrics()["compilations"] == 1
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.devices("cpu", "vulkan")
def test_one_compilation_serves_every_size(compiled, grown):
    def function(x, shift):
        rows = x.reshape(x.shape[0] * x.shape[1], 4)[1:] + torch.arange(x.shape[0] * x.shape[1] - 1)[:, None]
        return rows.softmax(0) * shift, x.shape[1] * 2

    run = compiled(function, dynamic=True)
    for shape, shift in [((3, 5, 4), 7), ((2, 9, 4), 3), ((6, 2, 4), 100)]:
        x = torch.randn(shape)
        assert_matches(run(x, shift), function(x, shift))
    assert grown["compilations"] == 1
    assert_matches(run(x, -3), function(x, -3))


def test_numbers_that_are_no_sizes_are_compiled_for(compiled):
    def function(x):
        return x.new_full((2,), x[0].item()), x.new_full((2,), (x[1] > 0).item()), x[1:] + x.long()[0].item()

    run = compiled(function, fullgraph=True)
    for x in torch.tensor([[2.5, 1], [-3.25, -1], [0, 1], [2.5, 1]]):
        assert_matches(run(x), function(x))


@pytest.mark.devices("vulkan")
def test_a_result_that_is_made_on_the_device_reaches_the_host(device):
    x = torch.randn(40, 8)
    run = torch.compile(lambda x: x @ x.T, backend="pumice", options={"device": device + "?fast_readback=0"})
    assert_matches(run(x), x @ x.T)


def test_graph_breaks_and_operators_without_a_lowering(compiled, grown):
    def function(x):
        y = unlowered(x.t() * 2).t().exp()
        return y + 1 if y.sum() > 0 else y - 1

    x = torch.rand(3, 4) + 1
    for _ in range(2):
        assert_matches(compiled(function)(x), function(x))
    assert grown["fallbacks"] == {"tests.unlowered.default": 2}


def test_mutated_inputs_and_buffers_and_gradients(compiled):
    network = nn.Sequential(nn.ReLU(inplace=True), networks.small_cnn())
    twin = copy.deepcopy(network)
    optimizers = [torch.optim.SGD(it.parameters(), 0.1) for it in (network, twin)]
    for _ in range(3):
        x = torch.randn(4, 3, 12, 12)
        inputs = [x.clone(), x.clone()]
        for run, given, optimizer in zip([compiled(network), twin], inputs, optimizers, strict=True):
            optimizer.zero_grad()
            run(given).square().mean().backward()
            optimizer.step()
        assert_matches(inputs[0], x.relu())
        assert_matches(network.state_dict(), twin.state_dict())


CHANGES = {
    "in place": lambda layer: layer.weight[1, 2].add_(1),
    "through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "through numpy": lambda layer: layer.weight.detach().numpy().__setitem__((1, 2), 5),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(3, 4)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(3, 4))),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(4, 3).state_dict()),
}


@pytest.mark.parametrize("memory", ["own", "numpy"])
def test_weights_are_uploaded_once_and_changes_are_seen(memory, compiled, monkeypatch, grown):
    uploads, upload = [], pumice._native.upload
    monkeypatch.setattr(pumice._native, "upload", lambda *arguments: uploads.append(1) or upload(*arguments))
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    if memory == "numpy":
        layer.weight = nn.Parameter(torch.from_numpy(np.ones((3, 4), np.float32)))
    run, other = compiled(layer), compiled(lambda x: layer(x) * 2)
    with torch.no_grad():
        for change in [lambda _: None, *CHANGES.values()]:
            change(layer)
            assert_matches(other(x), layer(x) * 2)
            assert_matches(run(x), layer(x))
            before = len(uploads)
            assert_matches(run(x), layer(x))
            assert len(uploads) == before
    assert grown["compilations"] == 4  # each with constants, and then with operands


def mapped(values, path):
    values.numpy().tofile(path)
    return torch.from_file(str(path), size=values.numel()).view(values.shape)


# Each gives a weight, and then a way to write to it that is taken before the first call.
MEMORIES = {
    "numpy view": (lambda values, _: values, lambda weight: weight.detach().numpy()),
    "dlpack": (lambda values, _: values, lambda weight: np.from_dlpack(weight.detach())),
    "dlpack of the weight itself": (
        lambda values, _: values,
        lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    ),
    "from numpy": (lambda values, _: torch.from_numpy(values.numpy()), lambda weight: weight.data),
    "shared": (lambda values, _: values.share_memory_(), lambda weight: weight.data),
    "mapped": (mapped, lambda weight: weight.data),
    "mapped, with gaps": (lambda values, path: mapped(values, path)[:, ::2], lambda weight: weight.data),
}


@pytest.mark.parametrize("has_gradients", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("memory", MEMORIES)
def test_the_smallest_write_is_seen_in_any_memory(memory, has_gradients, compiled, tmp_path):
    place, open_up = MEMORIES[memory]
    table = nn.Embedding.from_pretrained(place(torch.randn(70_000, 8), tmp_path / "weights"), freeze=False)
    writable, rows = open_up(table.weight), torch.tensor([5, 69_999])
    run = compiled(lambda scale: table(rows) * scale)
    with torch.set_grad_enabled(has_gradients):
        for row in (69_999, 5, 69_999, 5):
            assert_matches(run(torch.ones(1, requires_grad=True)), table(rows), tolerance=0)
            writable[row, -1] += 1


@pytest.mark.parametrize("has_gradients", [False, True])
def test_only_weights_that_share_their_memory_are_read_at_each_call(has_gradients, compiled, monkeypatch):
    read, fingerprint = [], pumice._native.fingerprint
    monkeypatch.setattr(pumice._native, "fingerprint", lambda parts: read.extend(parts) or fingerprint(parts))
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    run, view = compiled(layer), layer.bias.detach().numpy()

    def bytes_read():
        run(x)
        read.clear()
        run(x)
        return sum(size for _, size in read)

    with torch.set_grad_enabled(has_gradients):
        assert bytes_read() == view.nbytes
        del view
        assert bytes_read() == 0


@pytest.mark.devices("vulkan")
def test_a_run_that_started_with_old_weights_is_thrown_away(compiled):
    layers, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(16))), torch.randn(2, 4)
    layers.register_buffer("order", torch.tensor([3, 2, 1, 0]))
    run = compiled(lambda x, places: layers(x)[:, layers.order[places]])
    places = torch.tensor([0, 2])
    with torch.no_grad():
        for _ in range(2):
            assert_matches(run(x, places), layers(x)[:, [3, 1]])
        with pytest.raises(pumice.InputError, match="out of range"):
            run(x, places + 2)
        layers[-1].bias.data += 1
        assert_matches(run(x, places), layers(x)[:, [3, 1]])


def test_inference_keeps_aliases_mutations_and_the_gradient_mode(compiled):
    x = torch.arange(6.0)
    view, doubled = compiled(lambda x: (x[1::2], x * 2))(x)
    assert view._base is x
    assert_matches(doubled, x * 2)

    assert compiled(lambda x: x.add_(1).sum())(x) == 21
    assert x.tolist() == [1, 2, 3, 4, 5, 6]

    def switch_off(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiled(switch_off)(x)
        assert not torch.is_grad_enabled()


def test_a_broadcast_result_can_be_viewed_as_in_eager_mode(compiled):
    x = torch.rand(3, 4)
    assert_matches(compiled(lambda x: (x + 1).expand(2, 5, 3, 4))(x).view(10, 12), (x + 1).view(12).expand(10, 12))


NOT_DENSE = {
    "columns": lambda y: y[1:, 1::2],
    "broadcast": lambda y: y.expand(2, *y.shape),
    "windows": lambda y: y.unfold(1, 3, 1),
    "part of a split": lambda y: y.split(2, 1)[1],
    "strides of a part": lambda y: y[1:].as_strided((2, 2), (3, 1)),
    "complex": lambda y: torch.view_as_complex(y[:, 2:4]),
    "without a lowering": lambda y: y[:, 2:4].view(torch.int64),
    "scatter by strides": lambda y: torch.as_strided_scatter(y[1:], y[:2, :2] * 7, (2, 2), (3, 1), 13),
    "no view": lambda y: torch.empty_strided((4, 6), (12, 2)).copy_(y),
}


@pytest.mark.filterwarnings("ignore:Pumice has no lowering")
@pytest.mark.parametrize(
    "mode", ["inference", *(pytest.param(it, marks=pytest.mark.slow) for it in ("dynamic", "training"))]
)
@pytest.mark.parametrize("name", NOT_DENSE)
def test_results_have_the_strides_of_eager_mode(name, mode, compiled):
    def function(x):
        return NOT_DENSE[name](x * 2), NOT_DENSE[name](x)

    x = torch.rand(8, 6)[2:6].requires_grad_(mode == "training")
    ours, theirs = compiled(function, dynamic=mode == "dynamic")(x), function(x)
    assert_matches(ours, theirs)
    assert [it.stride() for it in ours] == [it.stride() for it in theirs]


SHARED = {
    "a base and its slice": lambda y: (y, y[1:, 2:]),
    "views that overlap": lambda y: (y.t()[1:], y.view(-1)[3:], y.detach()),
    "parts of a split": lambda y: (*y.split(2, 1), y[-1]),
    "a view that is also used": lambda y: (y, part := y[:, 1], part * 2),
    "after an operator without a lowering": lambda y: (y, unlowered(y), y[0]),
    "copies": lambda y: (y, y.clone(), y.t().reshape(-1)),
}


@pytest.mark.filterwarnings("ignore:Pumice has no lowering")
@pytest.mark.parametrize("mode", ["inference", "dynamic", "training"])
@pytest.mark.parametrize("name", SHARED)
def test_results_share_memory_as_in_eager_mode(name, mode, compiled, grown):
    def function(x, weight):
        return weight.sin(), *SHARED[name](x + 1)

    arguments = torch.rand(3, 4), torch.rand(2, requires_grad=mode == "training")
    ours, theirs = compiled(function, dynamic=mode == "dynamic")(*arguments), function(*arguments)
    for written in zip(ours[1:], theirs[1:], strict=True):
        for result in written:
            result.mul_(2)
        assert_matches(ours, theirs)
    assert set(grown["fallbacks"]) <= {"tests.unlowered.default"}


@pytest.mark.filterwarnings("ignore:Pumice has no lowering")
@pytest.mark.parametrize("operator", [torch.sin, unlowered])
def test_inference_inside_a_graph_records_no_gradient(operator, compiled):
    def function(x):
        with torch.no_grad():
            return operator(x)

    x = torch.rand(3, requires_grad=True)
    result = compiled(function)(x)
    assert not result.requires_grad
    assert_matches(result, function(x))


def test_random_numbers_follow_the_seed(compiled):
    run = compiled(lambda x: nn.functional.dropout(x, 0.25) + torch.rand_like(x))
    x = torch.full((4000,), 3.0)
    first, second = (torch.manual_seed(1) and run(x) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, run(x))
    assert (first < 1).float().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pumice has no lowering")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_checkpointing_replays_dropout(where, is_reentrant, compiled):
    def block(x):
        return nn.functional.dropout(nn.functional.dropout(x.abs(), 0.25), 0.5) * x

    checkpointed = functools.partial(checkpoint, use_reentrant=is_reentrant)
    x = torch.ones(256, requires_grad=True)
    y = checkpointed(compiled(block), x) if where == "around" else compiled(lambda x: checkpointed(block, x))(x)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 128
    assert_matches(x.grad, 2 * y)


def test_a_label_out_of_range_names_the_loss(compiled):
    with pytest.raises(pumice.InputError, match=r"cross_entropy.*out of range"):
        compiled(lambda x, y: nn.functional.cross_entropy(x, y))(torch.randn(2, 3), torch.tensor([0, 3]))


def test_an_index_out_of_range_and_an_unknown_option_are_errors(compiled):
    with pytest.raises(pumice.InputError, match="out of range"):
        compiled(nn.Embedding(4, 2))(torch.tensor([1, -1]))
    with pytest.raises(Exception, match="not 'devise'"):
        torch.compile(torch.cos, backend="pumice", options={"devise": "cpu"})(torch.ones(2))
