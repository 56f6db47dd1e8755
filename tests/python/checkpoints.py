"""Tiny language models with random weights, as folders and as GGUF files. As a script, it writes seeds for a fuzzer."""

import json
import struct
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

GGUF_NAMES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "phi3")


def tiny_config(model_type="llama", **changes):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    rest = {"max_position_embeddings": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": model_type == "gemma3_text"}
    own = {
        "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
        "gemma3_text": {"query_pre_attn_scalar": 16, "sliding_window": 4, "sliding_window_pattern": 2},
    }
    return {"model_type": model_type} | sizes | heads | rest | own.get(model_type, {}) | changes


def random_tensors(config, dtype=np.float32):
    """Under transformers' names, and scaled so that each affects the logits."""
    kind, hidden, head = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head

    def mlp(name, width):
        halves = {"gate_up": 2 * width} if kind == "phi3" else {"gate": width, "up": width}
        shapes = {part: (rows, hidden) for part, rows in halves.items()} | {"down": (hidden, width)}
        return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}

    inputs = {"qkv": queries + 2 * keys} if kind == "phi3" else {"q": queries, "k": keys, "v": keys}
    layer = {f"self_attn.{part}_proj.weight": (rows, hidden) for part, rows in inputs.items()}
    layer["self_attn.o_proj.weight"] = (hidden, queries)
    if kind == "qwen2" or config.get("attention_bias"):
        layer |= {f"self_attn.{part}_proj.bias": (rows,) for part, rows in inputs.items()}
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        layer |= {f"self_attn.{part}_norm.weight": (head,) for part in "qk"}
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if kind == "gemma3_text" else [])]
    layer |= {f"{part}_layernorm.weight": (hidden,) for part in norms}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        own = mlp("mlp", config["intermediate_size"])
        if kind == "qwen3_moe" and index not in config.get("mlp_only_layers", ()):
            own = {"mlp.gate.weight": (config["num_experts"], hidden)}
            for expert in range(config["num_experts"]):
                own |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        if config.get("attention_bias"):
            own["self_attn.o_proj.bias"] = (hidden,)
        if config.get("mlp_bias"):
            own |= {name.replace("weight", "bias"): shape[:1] for name, shape in own.items() if name.startswith("mlp")}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in (layer | own).items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)

    random = np.random.default_rng(0)

    def fill(name, shape):
        centre = "norm" in name and kind != "gemma3_text"
        return random.normal(centre, shape[1] ** -0.5 if len(shape) == 2 else 0.3, shape).astype(dtype)

    return {name: fill(name, shape) for name, shape in shapes.items()}


def write_folder(folder, config, tensors=None, shards=1):
    tensors = random_tensors(config) if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_fixed_logits(folder, logits):
    """A model that gives these logits, whatever its tokens are."""
    config = tiny_config(vocab_size=len(logits), num_hidden_layers=1, max_position_embeddings=256, rms_norm_eps=1e-12)
    tensors = {name: np.zeros_like(tensor) for name, tensor in random_tensors(config).items()}
    tensors["model.embed_tokens.weight"][:] = tensors["model.norm.weight"][:] = 1
    tensors["lm_head.weight"][:, 0] = logits
    return write_folder(folder, config, tensors)


def _rope_entries(config):
    """The keys and tensors that stand for `rope_scaling`."""
    rope, base = config.get("rope_scaling") or {}, config.get("rope_theta", 1e4)
    size = int(config["head_dim"] * config.get("partial_rotary_factor", 1))
    kind = rope.get("rope_type", rope.get("type"))
    original = config.get("original_max_position_embeddings", rope.get("original_max_position_embeddings"))
    keys, tensors = {"rope.freq_base": base, "rope.dimension_count": size}, {}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original
    if kind == "llama3":
        turns = original * base ** -(np.arange(0, size, 2) / size) / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = 1 / ((1 - kept) / rope["factor"] + kept)
    if kind == "longrope":
        extension = config["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(extension) / np.log(original)))
        tensors = {f"rope_factors_{part}.weight": np.array(rope[f"{part}_factor"]) for part in ("long", "short")}
    return keys, tensors


def gguf_contents(config, tensors=None):
    """The architecture's name, its keys and the tensors, by the conventions of llama.cpp's converter."""
    tensors = dict(random_tensors(config) if tensors is None else tensors)
    kind = config["model_type"]
    name = GGUF_NAMES.get(kind, kind)
    meanings = {
        "num_hidden_layers": "block_count",
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
        "sliding_window": "attention.sliding_window",
        "sliding_window_pattern": "attention.sliding_window_pattern",
        "final_logit_softcapping": "final_logit_softcapping",
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
    }
    keys, converted = _rope_entries({"rope_theta": 1e6 if name == "gemma3" else 1e4} | config)
    keys |= {key: config[setting] for setting, key in meanings.items() if config.get(setting) is not None}

    for first in [key for key in tensors if ".experts.0." in key]:
        parts = [tensors.pop(first.replace("experts.0", f"experts.{i}")) for i in range(config["num_experts"])]
        tensors[first.replace("experts.0", "experts")] = np.stack(parts)
    architecture = next(number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for key, tensor in tensors.items():
        stored = tensor + 1 if name == "gemma3" and key.endswith("norm.weight") else tensor
        if name == "llama" and ("q_proj" in key or "k_proj" in key):
            halves = tensor.reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(tensor.shape)
        converted[names.get_name(key, try_suffixes=(".weight", ".bias"))] = stored
    return name, keys, converted


def write_gguf(path, name, keys, tensors, matrices="F32", alignment=None, **options):
    """`options` are GGUFWriter's. Gives the path, or that of the first split."""
    writer = gguf.GGUFWriter(path, name, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        adders.get(type(value), writer.add_array)(key if key.startswith("tokenizer.") else f"{name}.{key}", value)
    for key, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[matrices if tensor.ndim > 1 and "gate_inp" not in key else "F32"]
        writer.add_tensor(key, gguf.quantize(tensor.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_seeds(reader, corpus):
    """A seed for the reader of folders is the length of config.json, that file, and model.safetensors."""
    sizes = {"vocab_size": 2, "hidden_size": 4, "intermediate_size": 2, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    original = {"factor": 4.0, "original_max_position_embeddings": 16}
    scalings = {
        "llama": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **original},
        "qwen2": {"rope_type": "yarn", **original},
        "gemma3_text": {"rope_type": "linear", "factor": 8.0},
        "phi3": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0], **original},
    }
    for kind in MODEL_TYPES:
        config = tiny_config(kind, **sizes, rope_scaling=scalings.get(kind), moe_intermediate_size=2)
        if kind != "qwen3_moe":
            del config["moe_intermediate_size"]
        if reader == "gguf":
            write_gguf(corpus / kind, *gguf_contents(config))
            continue
        with tempfile.TemporaryDirectory() as name:
            folder = write_folder(Path(name), config, random_tensors(config, np.float16))
            text, weights = (folder / "config.json").read_bytes(), (folder / "model.safetensors").read_bytes()
            (corpus / kind).write_bytes(struct.pack("<H", len(text)) + text + weights)
    if reader == "gguf":
        name, keys, tensors = gguf_contents(
            tiny_config(**sizes | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16})
        )
        write_gguf(corpus / "blocks", name, keys | {"tokenizer.ggml.tokens": ["a", "b"]}, tensors, "Q4_0")


if __name__ == "__main__":
    write_seeds(sys.argv[1], Path(sys.argv[2]))
