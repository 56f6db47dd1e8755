"""Published architectures, unchanged, through torch.compile and on the device."""

import functools

import networks
import pytest
import torch
from networks import assert_matches, moved

pytestmark = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))

MODELS = [
    pytest.param(functools.partial(networks.vision, "resnet18"), id="resnet18", marks=pytest.mark.slow),
    pytest.param(functools.partial(networks.vision, "mobilenet_v2"), id="mobilenetv2", marks=pytest.mark.slow),
    pytest.param(networks.bert, id="bert"),
    pytest.param(networks.vit, id="vit", marks=pytest.mark.slow),
]


def tensors_of(results):
    return results if torch.is_tensor(results) else results.to_tuple()


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("way", ["compile", "device"])
def test_a_model_matches_eager(make, way, compiled, lazy, grown):
    network, inputs = make()
    with torch.no_grad():
        expected = tensors_of(network(**inputs))
        results = compiled(network)(**inputs) if way == "compile" else network.to(lazy)(**moved(inputs, lazy))
    assert_matches(tensors_of(results), expected)
    assert grown["compilations"] > 0
    assert grown["fallbacks"] == {}


@pytest.mark.parametrize("way", [pytest.param("compile", marks=pytest.mark.slow), "device"])
def test_gpt2_generates_the_same_tokens(way, compiled, lazy, grown):
    network, prompt = networks.gpt2(), networks.sentences(5, count=2)
    options = {"max_new_tokens": 20, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    prompt["attention_mask"] = prompt["attention_mask"].flip(1)
    expected = network.generate(**prompt, **options)
    if way == "compile":
        network.forward = compiled(network.forward)
    else:
        network, prompt = network.to(lazy), moved(prompt, lazy)
        assert network.lm_head.weight is network.transformer.wte.weight
    results = network.generate(**prompt, **options)
    assert len(expected.sequences.unique()) > 8
    assert_matches((results.sequences, results.logits), (expected.sequences, expected.logits))
    assert grown["fallbacks"] == {}
    assert 0 < grown["compilations"] < 20
