"""T5-small, DETR and a Piper voice against their references, and tiny models of the same architectures."""

import functools
import json
import re

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import architectures
import pumice
from graphs import reference

pytestmark = [pytest.mark.devices("cpu", "vulkan"), pytest.mark.filterwarnings("ignore")]

DETR = "facebook/detr-resnet-50"
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def assert_close(model, feed, expected, bound=1e-4):
    for actual, wanted in zip(model.run(feed).values(), map(np.asarray, expected), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert np.linalg.norm(actual - wanted) < bound * np.linalg.norm(wanted)
    assert model.stats()["cpu_fallbacks"] == []


def t5_feed(random, length):
    tokens = random.integers(2, 40, (2, length))
    return {"tokens": tokens, "mask": (np.arange(length) < [[length], [4]]).astype(np.int64), "prefix": tokens[:, 3:]}


FEEDS = {
    "t5": t5_feed,
    "detr": lambda random, size: {"pixels": random.standard_normal((1, 3, 4 * size, 3 * size + 1), np.float32)},
    "vits": lambda random, length: {"phonemes": random.integers(1, 38, (1, length))},
}


@pytest.mark.parametrize("name", FEEDS)
@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_a_tiny_model_matches_onnx_runtime(device, name):
    exported, random = architectures.tiny(name), np.random.default_rng(0)
    model, compilations = pumice.load(exported, device), []
    for size in (13, 17, 19, 23) if device == "cpu" else (13,):
        feed = FEEDS[name](random, size)
        assert_close(model, feed, reference(exported, feed))
        compilations.append(model.stats()["specializations"])
    assert len(set(compilations[2:])) <= 1


@functools.cache
def t5_small():
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval()
    return model, architectures.export_t5(model)


def resnet_name(timm_name):
    """What transformers' own ResNet calls a weight."""
    kinds = {
        "conv": "convolution",
        "bn": "normalization",
        "downsample.0": "convolution",
        "downsample.1": "normalization",
    }
    stage, block, kind, number, field = re.fullmatch(
        rf"(?:layer(\d)\.(\d)\.)?({'|'.join(kinds)})(\d?)\.(\w+)", timm_name
    ).groups()
    if not stage:
        return f"embedder.embedder.{kinds[kind]}.{field}"
    part = f"layer.{int(number) - 1}" if number else "shortcut"
    return f"encoder.stages.{int(stage) - 1}.layers.{block}.{part}.{kinds[kind]}.{field}"


@functools.cache
def detr():
    """The hub's backbone is timm's ResNet-50, whose weights fit that of transformers."""
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = DetrForObjectDetection.from_pretrained(DETR, config=config).eval()
    prefix = "model.backbone.conv_encoder.model."
    stored = load_file(hf_hub_download(DETR, "model.safetensors")).items()
    weights = {resnet_name(name.removeprefix(prefix)): x for name, x in stored if name.startswith(prefix)}
    model.model.backbone.model.load_state_dict(weights)
    return model, architectures.export_detr(model)


@pytest.mark.slow
def test_t5_small_translates_as_transformers_does(device):
    import torch
    from transformers import AutoTokenizer

    source, exported = t5_small()
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokens = np.array([tokenizer("translate English to German: The house is wonderful.").input_ids])
    expected = source.generate(torch.tensor(tokens), max_new_tokens=12, do_sample=False)[0].tolist()

    model, feed = pumice.load(exported, device), {"tokens": tokens, "mask": np.ones_like(tokens), "prefix": [[0]]}
    while len(feed["prefix"][0]) < len(expected):
        feed["prefix"][0].append(int(model.run(feed)["logits"][0, -1].argmax()))
    assert feed["prefix"][0] == expected
    assert tokenizer.decode(expected, skip_special_tokens=True) == "Das Haus ist wunderbar."
    with torch.no_grad():
        assert_close(model, feed, architectures.t5_logits(source, *map(torch.tensor, feed.values())).values())


@pytest.mark.slow
def test_detr_finds_what_transformers_does(device):
    import torch
    from sklearn.datasets import load_sample_image

    source, exported = detr()
    model = pumice.load(exported, device)
    for name, step in (("china.jpg", 2), ("flower.jpg", 3)):
        image = (load_sample_image(name)[::step, ::step] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        pixels = image.transpose(2, 0, 1)[None].astype(np.float32)
        with torch.no_grad():
            assert_close(
                model, {"pixels": pixels}, architectures.detr_detections(source, torch.tensor(pixels)).values()
            )


@pytest.mark.slow
def test_a_piper_voice_says_what_onnx_runtime_does(device):
    path = hf_hub_download(*PIPER)
    with open(hf_hub_download(PIPER[0], f"{PIPER[1]}.json"), encoding="utf-8") as file:
        numbers = json.load(file)["phoneme_id_map"]

    def feed_for(phonemes, noise):
        ids = [number for phoneme in f"^{phonemes}$" for number in numbers[phoneme] + numbers["_"]]
        return {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.float32([noise, 1, noise]),
        }

    model, compilations = pumice.load(path, device), []
    for phonemes in ("ðə stoʊn", "ðə stoʊn floʊts", "ðə stoʊn floʊts wɛl", "stoʊnz floʊt"):
        feed = feed_for(phonemes, 0)
        assert_close(model, feed, reference(path, feed), 1e-3)
        compilations.append(model.stats()["specializations"])
    assert compilations[2] == compilations[3]
    first, second = (model.run(feed_for("ðə stoʊn", 0.667))["output"] for _ in range(2))
    assert 0.01 < first.std() < 0.5
    assert not np.array_equal(first, second)
