"""Language models from folders and GGUF files, against transformers."""

import functools
import json
import random

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import pumice
from checkpoints import gguf_contents, random_tensors, tiny_config, write_folder, write_gguf

GPUS = ("vulkan", "swiftshader", "opencl", "plain")
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 1.5, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.0, 2.0, 3.5, 6.0]}

# These can be said in both formats.
CONFIGS = {
    "llama": tiny_config(tie_word_embeddings=True),
    "llama-biases": tiny_config(attention_bias=True, mlp_bias=True, head_dim=24, num_key_value_heads=4),
    "llama-linear": tiny_config(rope_scaling={"type": "linear", "factor": 3.0}, rope_theta=500.0),
    "llama-llama3": tiny_config(rope_scaling=LLAMA3, rope_theta=500.0),
    "mistral-window": tiny_config("mistral", sliding_window=5),
    "qwen2-yarn": tiny_config("qwen2", rope_scaling={"type": "yarn", **ORIGINAL}),
    "qwen3": tiny_config("qwen3", head_dim=32),
    "qwen3-moe": tiny_config("qwen3_moe"),
    "gemma3": tiny_config("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma3-capped": tiny_config("gemma3_text", final_logit_softcapping=2.0, num_key_value_heads=1),
    "phi3-window": tiny_config("phi3", sliding_window=6, pad_token_id=0),
    **{
        f"phi3-longrope-{original}": tiny_config(
            "phi3",
            rope_scaling=LONGROPE,
            partial_rotary_factor=0.5,
            original_max_position_embeddings=original,
            pad_token_id=0,
        )
        for original in (8, 12, 32)  # which the prompt passes, a later step passes, and none does
    },
}
YARN = {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False, **ORIGINAL}
FOLDER_CONFIGS = CONFIGS | {
    "llama-gelu-yarn": tiny_config(hidden_act="gelu", rope_scaling=YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
    "qwen2-window": tiny_config("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "qwen3-unused-window": tiny_config("qwen3", sliding_window=4, max_window_layers=0),
    "qwen3-moe-mixed": tiny_config("qwen3_moe", norm_topk_prob=False, mlp_only_layers=[0], num_experts=12),
    "gemma3-scaled": tiny_config("gemma3_text", query_pre_attn_scalar=7, rope_local_base_freq=100.0),
}
CASES = [*(("folder", name) for name in FOLDER_CONFIGS), *(("gguf", name) for name in CONFIGS)]

# A prompt, single steps, and then several tokens after those.
CALLS = np.split(np.random.default_rng(0).integers(0, 96, (2, 17)), [11, 12, 13, 14], axis=1)


def logits_of(model, calls=CALLS):
    return np.stack([model.run({"input_ids": ids})["logits"] for ids in calls])


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_logits(model, calls=CALLS):
    cache = transformers.DynamicCache(config=model.config)
    return np.stack([model(torch.tensor(ids), past_key_values=cache).logits[:, -1].numpy() for ids in calls])


def error_of(actual, expected):
    """The worst relative error of any one sequence's logits."""
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A case's folder, and transformers' logits for it."""

    @functools.cache
    def prepare(name, dtype=np.float32):
        config = FOLDER_CONFIGS[name]
        folder = write_folder(tmp_path_factory.mktemp(name), config, random_tensors(config, dtype))
        return folder, reference_logits(reference_model(folder))

    return prepare


def sampled(cases):
    """Every case on the CPU, and a seeded one on each Vulkan driver. The rest, and PoCL's, are left to --all."""
    sample = set(zip(GPUS[:2], random.Random(2).sample(cases, 2), strict=True))
    return [
        pytest.param(device, *case, marks=() if device == "cpu" or (device, case) in sample else pytest.mark.slow)
        for device in ("cpu", *GPUS)
        for case in cases
    ]


@pytest.mark.parametrize(("device", "form", "name"), sampled(CASES), indirect=["device"])
def test_logits_match_transformers(device, form, name, prepared, tmp_path):
    path, expected = prepared(name)
    if form == "gguf":
        path = write_gguf(tmp_path / "model.gguf", *gguf_contents(CONFIGS[name]))
    model = pumice.load(path, device)
    assert error_of(logits_of(model), expected) < 2e-5
    assert model.stats()["cpu_fallbacks"] == []


@pytest.mark.parametrize("name", ["llama-llama3", "qwen2-window", "qwen3-moe", "gemma3", "phi3-longrope-8"])
@pytest.mark.parametrize("original_format", [True, False])
def test_a_folder_that_transformers_saves_matches(name, original_format, prepared, tmp_path):
    folder, expected = prepared(name)
    reference_model(folder).save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=original_format)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert error_of(logits_of(pumice.load(tmp_path, "cpu")), expected) < 2e-5


@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_model_of_a_gemma_that_sees_images_matches(original_format, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3"] | {"initializer_range": 0.2},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path, save_original_format=original_format)
    assert error_of(logits_of(pumice.load(tmp_path, "cpu")), reference_logits(whole)) < 2e-5


@pytest.mark.devices("cpu", *(pytest.param(gpu, marks=pytest.mark.slow) for gpu in GPUS))
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", np.float16), ("gemma3", ml_dtypes.bfloat16), ("qwen3-moe", ml_dtypes.bfloat16)]
)
def test_weights_of_16_bits_match(device, name, dtype, prepared):
    folder, expected = prepared(name, dtype)
    narrow, wide = pumice.load(folder, device), pumice.load(folder, device, precision="f32")
    assert error_of(logits_of(narrow), expected) < 5e-3
    assert error_of(logits_of(wide), expected) < 2e-5
    assert [model.state["past.0.key"].dtype for model in (narrow, wide)] == [np.float16, np.float32]


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_activations_beyond_the_range_of_f16_are_kept(device, tmp_path):
    config = CONFIGS["gemma3"]
    tensors = random_tensors(config)
    for layer in ("model.layers.0", "model.layers.1"):
        tensors[f"{layer}.mlp.down_proj.weight"] *= 1e5
        tensors[f"{layer}.post_feedforward_layernorm.weight"] *= 1e6
    folder = write_folder(tmp_path, config, {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()})
    assert error_of(logits_of(pumice.load(folder, device)), reference_logits(reference_model(folder))) < 5e-3


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@torch.no_grad()
def test_angles_are_accurate_at_long_positions(device, tmp_path):
    """A first layer's keys depend on nothing but their tokens and positions, so the past may be zeros."""
    config, past = tiny_config(num_hidden_layers=1, rope_theta=5e5), 120_000
    model = pumice.load(write_folder(tmp_path, config), device)
    for part in ("key", "value"):
        model.state[f"past.0.{part}"] = np.zeros((1, 2, past, 16), np.float32)
    model.run({"input_ids": CALLS[1][:1]})
    reference = reference_model(tmp_path)(torch.tensor(CALLS[1][:1]), position_ids=torch.tensor([[past]]))
    expected = reference.past_key_values.layers[0].keys.numpy()
    np.testing.assert_allclose(model.state["past.0.key"].numpy()[:, :, past:], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_smollm2_matches_transformers(device):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = np.array([tokenizer.encode("The quick brown fox jumps over the lazy dog, and then it runs far away.")])
    calls = np.split(ids, range(10, ids.shape[1]), axis=1)
    expected = reference_logits(reference_model(folder), calls)
    for options, bound in [({"precision": "f32"}, 1e-4), ({}, 5e-3), ({"quantize": "q8"}, 0.1)]:
        assert error_of(logits_of(pumice.load(folder, device, **options), calls), expected) < bound
