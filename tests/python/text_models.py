"""Tiny chat models as folders: with random weights, or with weights that recite a script."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file
from tokenizers import decoders, models, pre_tokenizers

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("i", "n"), ("Ġ", "Ġ"), ("<", "|"), ("|", ">")]
_WIDTH, _HEADS = 32, 2
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTERS = dict(
    zip(_PRINTABLE + sorted({*range(256)} - {*_PRINTABLE}), [*_PRINTABLE, *range(256, 324)], strict=True)
)


def spelled(data):
    return "".join(chr(_CHARACTERS[byte]) for byte in data)


def byte_level_tokenizer(more_tokens=()):
    tokens = [*CONTROL, *spelled(range(256)), *map("".join, MERGES), *map(spelled, more_tokens)]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def write_tokenizer(folder, tokenizer=None, **settings):
    folder.mkdir(exist_ok=True)
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": TEMPLATE} | settings)
    return folder


def _random_weights(vocabulary_size):
    random = np.random.default_rng(0)
    projections = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}_proj": (_WIDTH, _WIDTH) for name in projections}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights |= {name: random.normal(0, 1, (vocabulary_size, _WIDTH)) for name in ("model.embed_tokens", "lm_head")}
    weights["lm_head"][: len(CONTROL)] = 0  # so that no answer ends by chance
    norms = "model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"
    return weights | dict.fromkeys(norms, np.ones(_WIDTH))


def _reciting_weights(vocabulary_size, script, last):
    """The layer adds nothing. A token's embedding says where in the script it stands, and the head names the next."""
    weights = {name: weight * (weight.ndim == 1) for name, weight in _random_weights(vocabulary_size).items()}
    places = np.zeros(vocabulary_size, int)
    places[script] = range(1, len(script) + 1)
    weights["model.embed_tokens"] = np.eye(_WIDTH)[places]
    weights["lm_head"][[*script, last], range(len(script) + 1)] = 10
    return weights


def write_model(folder, script=None, *, loops=False, context=256, tokenizer=None, generation=None, **settings):
    """A script is a list of different tokens, as bytes or as ids. With `loops`, it never ends."""
    tokenizer = tokenizer or byte_level_tokenizer(script or ())
    write_tokenizer(folder, tokenizer, **settings)
    size = tokenizer.get_vocab_size()
    if script is None:
        weights = _random_weights(size)
    else:
        ids = [token if isinstance(token, int) else tokenizer.token_to_id(spelled(token)) for token in script]
        weights = _reciting_weights(size, ids, ids[0] if loops else 2)
    save_file({f"{name}.weight": x.astype(np.float32) for name, x in weights.items()}, folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": size, "num_hidden_layers": 1}
    config |= {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "max_position_embeddings": context}
    config |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    write_json(folder / "config.json", config | {"tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2})
    if generation is not None:
        write_json(folder / "generation_config.json", generation)
    return folder


def sentence_piece_keys(**keys):
    """The metadata of a GGUF file with a small vocabulary of SentencePiece's kind."""
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -1, "ab": -2, "▁a": -3, "▁abc": -4, "▁▁": -8, "▁▁▁": -8}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "<b>", "<end_of_turn>"]
    types = [2, 3, 3, *[6] * 256, *[1] * len(pieces), 4, 4]
    scores = [float(pieces.get(token, 0)) for token in tokens]
    keys = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def user(text):
    return [{"role": "user", "content": text}]
