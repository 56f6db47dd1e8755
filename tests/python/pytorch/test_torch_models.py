"""Published architectures, unchanged, through torch.compile and on the device."""

import functools

import networks
import numpy as np
import pytest
import torch
from networks import assert_matches, moved

import pumice.torch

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


@pytest.mark.parametrize("implementation", ["sdpa", pytest.param("eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_padded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_causal_mask_of_transformers_becomes_a_bound(implementation, is_padded, device):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(
        num_hidden_layers=1, vocab_size=50, use_cache=False, attn_implementation=implementation, **sizes
    )
    network, inputs = LlamaModel(config).eval(), {"input_ids": torch.randint(50, (2, 300)), "return_dict": False}
    if is_padded:
        inputs["attention_mask"] = (torch.arange(300) >= torch.tensor([[0], [40]])).long()
    with torch.no_grad():
        model = pumice.torch.export(network, (), inputs, device=device)
        assert_matches(torch.tensor(np.asarray(model(**inputs)[0])), network(**inputs)[0])
    assert "keys_after=0" in model._dump()
