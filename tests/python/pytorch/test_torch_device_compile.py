"""torch.compile of code that runs on the device "pumice"."""

import copy

import pytest
import torch
from networks import assert_matches
from torch import nn

import pumice

pytestmark = pytest.mark.devices("cpu")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(it, marks=pytest.mark.slow) for it in [{"backend": "pumice"}, {"mode": "reduce-overhead"}])],
)
def test_each_graph_is_one_call(options, lazy, grown):
    network = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16))
    moved, x, gradient = copy.deepcopy(network).to(lazy), torch.randn(4, 8), torch.randn(4, 16)
    compiled = torch.compile(moved, **options)
    for _ in range(2):
        moved.zero_grad()
        grown.reset()
        y = compiled(x.to(lazy))
        assert grown["traced_ops"] == 1
        y.backward(gradient.to(lazy))
    assert grown["traced_ops"] == 2
    network(x).backward(gradient)
    assert_matches(
        [y, *(it.grad for it in moved.parameters())], [network(x), *(it.grad for it in network.parameters())]
    )
    assert grown["fallbacks"] == {}


def test_graphs_on_the_cpu_still_go_to_inductor(lazy, monkeypatch):
    import torch._inductor.compile_fx

    seen = []
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", lambda graph, *_, **__: seen.append(graph) or graph)
    torch.compile(lambda x: x + 1)(torch.ones(2))
    assert len(seen) == 1


def test_dynamic_shapes_and_floats_stop_compiling(lazy, grown):
    def function(x, factor):
        return (x.flatten()[1:] * factor).sum() + x.shape[0], x.t()[1:]

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for rows in range(3, 12):
        x = torch.randn(rows, 20)
        assert_matches(compiled(x.to(lazy), rows / 4), function(x, rows / 4))
    assert grown["compilations"] <= 4


def test_a_cache_is_updated_in_place_and_a_bad_index_leaves_it_whole(lazy, grown):
    @torch.compile(fullgraph=True)
    def step(cache, position, row):
        cache.index_copy_(0, position, row)
        position += 1
        return cache.sum(0)

    cache, position = torch.zeros(3, 1 << 16, dtype=torch.float16).to(lazy), torch.tensor([0]).to(lazy)
    row, places = torch.ones(1, 1 << 16, dtype=torch.float16).to(lazy), []
    for count in (1, 2, 3):
        assert step(cache, position, row)[0].item() == count
        places.append(address_of(cache))
    assert len(set(places)) == 1
    with pytest.raises(pumice.InputError, match=r"^index_copy: "):
        step(cache, position, row * 2)
        pumice.torch.mark_step()
    assert (cache.cpu().eq(1).all(), position.item()) == (True, 3)


def address_of(tensor):
    """Of its memory on the device "cpu"."""
    from pumice.torch._device import storage

    return torch.frombuffer(storage.read(tensor).array.view(), dtype=torch.uint8).data_ptr()


@pytest.mark.slow
def test_operators_that_run_by_themselves_and_random_numbers(lazy, grown):
    def function(x):
        return nn.functional.dropout(x[x > 0] * 2, 1e-9).cpu().sum(), torch.rand(50, device=x.device)

    compiled, x = torch.compile(function, fullgraph=True), torch.randn(70)
    (total, first), (_, second) = compiled(x.to(lazy)), compiled(x.to(lazy))
    assert total.is_cpu
    assert_matches(total, function(x)[0])
    assert not torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_generate_with_a_static_cache(lazy, grown):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=90, num_hidden_layers=2, initializer_range=0.3, **sizes)).eval()
    prompt, options = torch.randint(3, 90, (1, 6)), {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    expected = network.generate(prompt, **options)
    network.to(lazy).forward = torch.compile(network.forward, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        grown.reset()
        assert network.generate(prompt.to(lazy), cache_implementation="static", **options).tolist() == expected.tolist()
    assert (grown["compilations"], grown["fallbacks"]) == (0, {})


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("name", ["images", "text"])
def test_a_compiled_model_trains_as_on_the_cpu(name, lazy, grown):
    import test_torch_training as training

    network, draw, loss_of = getattr(training, name)()
    batches = [draw() if name == "images" else draw(length) for length in (12, 9, 14, 10, 11)]
    expected = list(training.steps(network, batches, loss_of, "sgd", "cpu"))
    losses = list(training.steps(network, batches, torch.compile(loss_of), "sgd", lazy))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert grown["fallbacks"] == {}


@pytest.mark.slow
def test_autocast_and_a_compiled_optimizer(lazy):
    def train(device, wrap):
        torch.manual_seed(0)
        layer, x = nn.Linear(6, 5).to(device), torch.randn(4, 6).to(device)
        optimizer = torch.optim.AdamW(layer.parameters(), 0.01)
        forward, step = wrap(lambda: layer(x).relu()), wrap(optimizer.step)
        for _ in range(3):
            with torch.autocast(x.device.type, torch.bfloat16):
                y = forward()
            y.float().square().sum().backward()
            step()
        return y, layer.weight

    assert_matches(train(lazy, torch.compile), train("cpu", lambda it: it), tolerance=2e-2)


def test_dynamo_leaves_the_kernels_alone_at_a_graph_break(lazy):
    compiled_from = set()

    def note_files(graph, _):
        compiled_from.update(node.meta["stack_trace"] for node in graph.graph.nodes if node.meta.get("stack_trace"))
        return graph

    def function(x):
        return (x * 2).nonzero().sum() + len(x.tolist())

    torch.compiler.reset()
    assert torch.compile(function, backend=note_files)(torch.tensor([1.0, 0, 3], device=lazy)).item() == 5
    assert compiled_from
    assert not any("_device/" in trace or "_tensors.py" in trace for trace in compiled_from)
