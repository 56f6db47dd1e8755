"""Decoders with their caches as state: Llama, GPT-2 and Whisper, tiny by default and pretrained with --all.

To make the tiny exports again: ./dev exec python tests/python/test_generation.py
"""

import gzip
import itertools
import json
import subprocess
import sys
import tempfile
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import pumice
from architectures import TINY, tiny
from bench.onnx_decoders import CACHE, export, exported_model, greedy_tokens
from graphs import draw

BOTH = pytest.mark.devices("cpu", "vulkan")


class HostCache:
    """A decoder on ONNX Runtime, called as a Pumice model with state is."""

    def __init__(self, source):
        self.session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        self.reset_state()

    def reset_state(self):
        past = [port for port in self.session.get_inputs() if port.name.startswith("past")]
        self.cache = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past}

    def __call__(self, **inputs):
        logits, *present = self.session.run(None, {name: np.asarray(x) for name, x in inputs.items()} | self.cache)
        for port, value in zip(self.session.get_outputs()[1:], present, strict=True):
            if value.size and port.name.startswith("present"):
                self.cache[port.name.replace("present", "past_key_values")] = value
        return pumice.asarray(logits, "cpu")


def assert_generates_as_onnx_runtime(source, device, prompt):
    def generate(model):
        return list(itertools.islice(greedy_tokens(model, prompt), 32))

    model, expected = pumice.load(source, device, state=CACHE), generate(HostCache(source))
    clones = [model.clone(), model.clone()]
    assert len(set(expected)) > 4
    assert generate(model) == expected
    assert model.stats()["cpu_fallbacks"] == []
    assert model.stats()["recordings"] <= 3  # the prompt, and then every token, perhaps in a first and a later form
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate, clones)) == [expected, expected]
    return model


@BOTH
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tiny_decoder_gives_the_tokens_of_onnx_runtime(name, device):
    assert_generates_as_onnx_runtime(tiny(name), device, [3, 1, 4, 1, 5])


@BOTH
@pytest.mark.slow
@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_pretrained_decoder_gives_the_tokens_of_onnx_runtime(repository, device):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(repository).encode("Pumice floats on water because")
    assert_generates_as_onnx_runtime(exported_model(repository), device, prompt)


def merged_decoder():
    """As optimum merges them: the branch that uses the cache returns empty caches for the encoder."""
    attend = """t = Transpose <perm = [0, 1, 3, 2]> ({0}) s = MatMul(x, t) p = Softmax(s) heard = MatMul(p, {0})
                mean = ReduceMean(own, axes) y = Add(heard, mean)"""
    results = "(float[1,1,?,8] y, float[1,1,?,8] own, float[?,1,?,8] cross)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        g (float[1,1,n,8] x, float[1,1,m,8] encoded, bool[1] use_cache_branch,
           float[1,1,p,8] "past_key_values.own", float[1,1,m_out,8] "past_key_values.cross")
            => (float[1,1,n,8] logits, float[1,1,?,8] "present.own", float[?,1,?,8] "present.cross") {{
          logits, "present.own", "present.cross" = If (use_cache_branch) <
            then_branch = later () => {results} {{
              own = Concat <axis = 2> ("past_key_values.own", x) cross = Identity(nothing)
              {attend.format('"past_key_values.cross"')} }},
            else_branch = first () => {results} {{
              own = Identity(x) cross = MatMul(encoded, w) {attend.format("cross")} }} >
        }}""")
    weights = draw({"w": (8, 8), "nothing": (0, 1, 1, 8), "axes": [2]}, 0)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def test_a_merged_decoder_keeps_the_cache_that_it_returns_empty(device):
    model, reference, stats = pumice.load(merged_decoder(), device, state=CACHE), HostCache(merged_decoder()), []
    for step in range(8):
        feed = draw({"x": (1, 1, 1 if step else 3, 8), "encoded": (1, 1, 6, 8), "use_cache_branch": [step > 0]}, step)
        np.testing.assert_allclose(model(**feed), reference(**feed), rtol=1e-4, atol=1e-5)
        stats.append(model.stats())
    assert stats[2] == stats[-1]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A Piper voice, on ONNX Runtime, says "The stone floats on the river"."""
    voice = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    settings = json.loads(Path(hf_hub_download(voice[0], f"{voice[1]}.json")).read_text(encoding="utf-8"))
    numbers = settings["phoneme_id_map"]
    phonemes = "^ðə stˈoʊn flˈoʊts ɔnðə ɹˈɪvɚ.$"  # noqa: RUF001
    ids = [number for phoneme in phonemes for number in numbers[phoneme] + numbers["_"]]
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1.1, 0])}
    [sound] = onnxruntime.InferenceSession(hf_hub_download(*voice)).run(None, feed)
    path = tmp_path_factory.mktemp("speech") / "stone.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, settings["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())
    return path


@BOTH
@pytest.mark.slow
def test_whisper_gives_the_transcript_of_onnx_runtime(device, recording):
    from examples import transcribe

    [features] = transcribe.read_features(recording)
    prompt = transcribe.WhisperTokenizerFast.from_pretrained(transcribe.REPOSITORY).convert_tokens_to_ids(
        transcribe.PROMPT
    )
    paths = [
        hf_hub_download(transcribe.REPOSITORY, f"onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    ]
    [heard] = onnxruntime.InferenceSession(paths[0]).run(["last_hidden_state"], {"input_features": features})
    expected = transcribe.decode(HostCache(paths[1]), heard, prompt)
    encoder, decoder = transcribe.load_models(device)
    assert len(expected) >= 6
    assert transcribe.decode(decoder, encoder(features), prompt) == expected
    assert encoder.stats()["cpu_fallbacks"] == decoder.stats()["cpu_fallbacks"] == []


@pytest.mark.slow
def test_the_transcriber_writes_down_what_is_said(recording):
    text = subprocess.check_output([sys.executable, "-m", "examples.transcribe", recording], text=True)
    assert "stone floats on the river" in text.lower()


if __name__ == "__main__":
    import torch
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.5, "bos_token_id": 0, "eos_token_id": 0}
    llama = transformers.LlamaConfig(**sizes, intermediate_size=24, num_key_value_heads=1)
    for config in (llama, transformers.GPT2Config(**sizes, n_inner=24, tie_word_embeddings=False)):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            export(transformers.AutoModelForCausalLM.from_config(config).eval(), Path(folder, "model.onnx"))
            exported = onnx.load(Path(folder, "model.onnx"))
        graph = exported.graph
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
            part.ClearField("metadata_props")  # stack traces, with the paths of the machine
        (TINY / f"{config.model_type}.onnx.gz").write_bytes(gzip.compress(exported.SerializeToString(), mtime=0))
