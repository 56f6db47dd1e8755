"""Recurrent layers are one loop each, and match PyTorch's CPU."""

import copy
import functools
import gc

import pytest
import torch
from networks import assert_matches
from torch import nn
from torch.nn.utils import rnn

import pumice
from pumice.torch._device.session import session

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.filterwarnings("ignore:LSTM with projections")]
on_a_gpu_too = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))

LAYERS = {
    "lstm": functools.partial(nn.LSTM, 3, 4),
    "projected": functools.partial(nn.LSTM, 3, 6, 2, bidirectional=True, proj_size=4, batch_first=True),
    "projected without biases": functools.partial(nn.LSTM, 3, 6, bias=False, proj_size=2),
    "gru": functools.partial(nn.GRU, 3, 4, 2, bidirectional=True),
    "gru without biases": functools.partial(nn.GRU, 3, 4, bias=False, batch_first=True),
    "tanh": functools.partial(nn.RNN, 3, 4, bidirectional=True),
    "relu": functools.partial(nn.RNN, 3, 4, 2, nonlinearity="relu"),
}


def initial_states(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.randn(count, batch, layer.proj_size or layer.hidden_size)
    return [hidden, torch.randn(count, batch, layer.hidden_size)] if isinstance(layer, nn.LSTM) else [hidden]


def results_and_gradients(layer, device, x, states, lengths=None):
    layer = copy.deepcopy(layer).to(device)
    x, *states = inputs = [it.to(device, copy=True).requires_grad_() for it in (x, *states)]
    if lengths is not None:
        x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, last = layer(x, (tuple(states) if len(states) == 2 else states[0]) if states else None)
    if lengths is not None:
        output, _ = rnn.pad_packed_sequence(output, layer.batch_first, padding_value=0.5, total_length=9)
    results = [output, *(last if isinstance(last, tuple) else [last])]
    sum((it + 0.3).square().sum() for it in results).backward()
    return results, [it.grad for it in (*inputs, *layer.parameters())]


@on_a_gpu_too
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name, is_packed, lazy, grown):
    layer = LAYERS[name]()
    arguments = torch.randn(5, 5, 3), initial_states(layer, 5), [2, 5, 1, 4, 2] if is_packed else None
    assert_matches(results_and_gradients(layer, lazy, *arguments), results_and_gradients(layer, "cpu", *arguments))
    assert grown["fallbacks"] == {}


@on_a_gpu_too
@pytest.mark.parametrize("shape", [(1, 2, 3), (75, 1, 3), (4, 11, 3), (6, 3), (2, 0, 3)])
def test_one_step_many_steps_and_any_batch(shape, lazy):
    layer, x = nn.LSTM(3, 4), torch.randn(shape)
    assert_matches(results_and_gradients(layer, lazy, x, []), results_and_gradients(layer, "cpu", x, []))


@on_a_gpu_too
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("has_bias", [True, False])
def test_cells(kind, has_bias, lazy, grown):
    def run(cell, x):
        state = cell(x[1], cell(x[0]))
        (state[0] + state[1] if kind is nn.LSTMCell else state).square().sum().backward()
        return state, [weight.grad for weight in cell.parameters()]

    cell, x = kind(3, 4, has_bias), torch.randn(2, 2, 3)
    assert_matches(run(copy.deepcopy(cell).to(lazy), x.to(lazy)), run(cell, x))
    assert grown["fallbacks"] == {}


@on_a_gpu_too
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", ["projected", "gru"])
def test_autocast(name, dtype, tolerance, lazy):
    layer, x = LAYERS[name](), torch.randn(6, 6, 3)
    with torch.autocast("pumice", dtype):
        results, gradients = results_and_gradients(layer, lazy, x, [])
    assert {it.dtype for it in results} == {dtype}
    expected = results_and_gradients(layer, "cpu", x, [])
    for ours, theirs in zip(results + gradients, expected[0] + expected[1], strict=True):
        assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()


def test_f64_keeps_its_precision(lazy):
    layer, x = nn.GRU(3, 4).double(), torch.randn(4, 2, 3).double()
    assert_matches(results_and_gradients(layer, lazy, x, []), results_and_gradients(layer, "cpu", x, []), 1e-12)


def test_dropout_comes_between_layers_and_only_in_training(lazy):
    layer, x = nn.LSTM(3, 4, 2, dropout=1.0), torch.randn(4, 2, 3)
    for trains in (True, False):
        layer.train(trains)
        assert_matches(results_and_gradients(layer, lazy, x, []), results_and_gradients(layer, "cpu", x, []))


def test_inference_mode_and_changing_the_output_in_place(lazy):
    def gradient(layer, x):
        layer(x)[0].relu_().sum().backward()
        with torch.inference_mode():
            return layer.weight_hh_l0.grad, layer(x)

    layer, x = nn.RNN(3, 4), torch.randn(4, 2, 3)
    assert_matches(gradient(copy.deepcopy(layer).to(lazy), x.to(lazy)), gradient(layer, x))


@pytest.mark.parametrize("name", ["projected without biases", "gru without biases", "tanh"])
def test_second_derivatives(name, lazy):
    def penalised(layer, x):
        output = layer(rnn.pack_padded_sequence(x.requires_grad_(), [2, 1], layer.batch_first))[0].data
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    layer, x = LAYERS[name](), torch.randn(2, 2, 3)
    assert_matches(penalised(copy.deepcopy(layer).to(lazy), x.to(lazy)), penalised(layer, x))


def test_torch_func(lazy):
    def derivatives(layer, x):
        return torch.func.grad(lambda x: layer(x)[0].sum())(x), torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))

    layer, x = nn.GRU(3, 4), torch.randn(2, 2, 3)
    assert_matches(derivatives(copy.deepcopy(layer).to(lazy), x.to(lazy)), derivatives(layer, x))


def test_mistakes_raise_at_once(lazy):
    cell, zeros = nn.GRUCell(3, 4).to(lazy), functools.partial(torch.zeros, device=lazy)
    for arguments, message in [
        ((zeros(2, 5),), r"must be \[12, 5\], not \[12, 3\]"),
        ((zeros(2, 3), zeros(1, 4)), r"must be \[1, 2, 4\], not \[1, 1, 4\]"),
        ((zeros(2, 3).half(),), "the input is torch.float16"),
        ((torch.zeros(2, 3),), "same device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            cell(*arguments)
    with pytest.raises(RuntimeError, match="sequence length"):
        nn.GRU(3, 4).to(lazy)(zeros(0, 2, 3))


@pytest.mark.devices("cpu", "vulkan")
def test_an_iteration_is_a_matmul_a_map_and_a_count(lazy, device):
    with torch.no_grad():
        nn.LSTM(8, 8, bidirectional=True).to(lazy)(torch.ones(20, 2, 8, device=lazy))[0].cpu()
    iterations = 1 if device.startswith("cpu") else 2  # of the body, as it is planned
    (loop,) = session.dump().split(f"repeat {20 // iterations} times")[1:]
    assert loop.count("\n  step ") == 3 * iterations


@pytest.mark.parametrize("is_packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_over_200_lengths_compilations_and_memory_stop_growing(is_packed, lazy, grown):
    layer = nn.LSTM(3, 4).to(lazy)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def train(lengths):
        grown.reset()
        for length in lengths:
            x = torch.randn(length, 2, 3).to(lazy)
            output = layer(rnn.pack_padded_sequence(x, [length, length // 3]) if is_packed else x)[0]
            optimizer.zero_grad()
            (output[0] if is_packed else output).square().mean().backward()
            optimizer.step()
        del x, output
        gc.collect()
        return grown["compilations"], grown["traced_ops"], session.device.memory_stats()["live_bytes"]

    first, second = train(range(219, 19, -2)), train(range(20, 220, 2))
    assert first[0] < 10
    assert second == (0, first[1], first[2])


class Tagger(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer = LAYERS[name]()

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("name", ["projected", pytest.param("gru", marks=pytest.mark.slow)])
def test_an_export_keeps_its_length_open(name, device, tmp_path):
    network, open_sizes = Tagger(name), {0: torch.export.Dim("first"), 1: torch.export.Dim("second")}
    model = pumice.torch.export(network, (torch.randn(4, 5, 3),), dynamic_shapes=[open_sizes], device=device)
    model.save(tmp_path / "tagger.pumice")
    for it in (model, pumice.load(tmp_path / "tagger.pumice", device)):
        for shape in [(7, 2, 3), (2, 30, 3), (1, 1, 3)]:
            x = torch.randn(shape)
            results = torch.utils._pytree.tree_map(lambda array: torch.tensor(array.numpy()), it(x))
            assert_matches(results, network(x))


@pytest.mark.slow
def test_a_program_that_pytorch_exported_has_a_loop(device):
    network, x = Tagger("gru"), torch.randn(20, 2, 3)
    model = pumice.load(torch.export.export(network, (x,)), device)
    assert_matches(torch.tensor(model(x)[0].numpy()), network(x)[0])
    assert model._dump().count("repeat 20 times") == 2


@pytest.mark.slow
def test_torch_compile(compiled, grown):
    network, x = Tagger("projected"), torch.randn(2, 6, 3)
    twin = copy.deepcopy(network)
    with torch._dynamo.config.patch(allow_rnn=True):
        outputs = [it(x)[0] for it in (compiled(network, fullgraph=True), twin)]
    sum(it.square().sum() for it in outputs).backward()
    assert_matches(*outputs)
    assert_matches(*([weight.grad for weight in it.parameters()] for it in (network, twin)))
    assert grown["fallbacks"] == {}
    assert grown["traced_ops"] < 100


@pytest.mark.slow
@pytest.mark.parametrize("traces_layers", [False, True])
def test_torch_compile_on_the_device_keeps_the_length_open(traces_layers, lazy, grown):
    torch.compiler.reset()
    network = Tagger("lstm")
    ours = copy.deepcopy(network).to(lazy)
    compiled = torch.compile(lambda x: ours(x * 2)[0].sum(0), backend="pumice", dynamic=True)
    with torch._dynamo.config.patch(allow_rnn=traces_layers):
        for length in range(5, 10):
            grown.reset()
            x = torch.randn(length, 2, 3)
            results = compiled(x.to(lazy)), network(x * 2)[0].sum(0)
            gradients = [
                torch.autograd.grad(result.square().sum(), [*it.parameters()])
                for result, it in zip(results, (ours, network), strict=True)
            ]
            assert_matches(*zip(results, gradients, strict=True))
    assert (grown["compilations"], grown["fallbacks"]) == (0, {})
