"""Reads the conventions from a Hugging Face folder, as transformers does."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from pumice._errors import ModelError
from pumice.text._conventions import Conventions, blaming, looks_like_control, warn_of_unused
from pumice.text._tokenizer import Tokenizer

FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("special_tokens_map.json", "tokenizer_config.json", "tokenizer.json"),
)
_NEUTRAL_SETTINGS = {
    "num_beams": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "stop_strings": None,
}
_TRANSFORMERS_TOP_K = 50


def _read_text(path: Path) -> str:
    with blaming(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    """An empty dictionary stands for a file that is not there."""
    with blaming(path):
        return {**json.loads(_read_text(path))} if path.exists() else {}


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_text(path)
    template = settings.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {name: settings.get(name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")}
    return {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items() if token}


def _backend(path: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if not path.exists():
        raise ModelError(f"{path} is missing; transformers writes it when it saves a tokenizer")
    with blaming(path):
        backend = tokenizers.Tokenizer.from_str(_read_text(path))
    # The settings may add tokens that the tokenizer's own file lacks. Each takes the next free id.
    known = backend.get_added_tokens_decoder()
    for number, token in sorted((int(key), token) for key, token in settings.get("added_tokens_decoder", {}).items()):
        if number not in known:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    # A control token is looked for before the normaliser runs, or it could not be escaped.
    named = _named_tokens(settings).values()
    for token in backend.get_added_tokens_decoder().values():
        is_control = token.special or token.content in named or looks_like_control(token.content)
        if is_control and (token.normalized or not token.special):
            stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            backend.add_tokens([tokenizers.AddedToken(token.content, special=True, normalized=False, **stripping)])
    return backend


def _opening(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> list[int]:
    bos = backend.token_to_id(_named_tokens(settings).get("bos_token", ""))
    if settings.get("add_bos_token") is not None and bos is not None:
        return [bos] if settings["add_bos_token"] else []
    backend.no_padding()
    sample = backend.encode("a")
    return sample.ids[: len([*itertools.takewhile(bool, sample.special_tokens_mask)])]


def _sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    warn_of_unused(generation, _NEUTRAL_SETTINGS)
    sampling = {name: generation.get(name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
    sampling["max_tokens"] = generation.get("max_new_tokens")
    if generation.get("do_sample"):
        sampling["top_k"] = generation.get("top_k", _TRANSFORMERS_TOP_K)
    else:
        sampling |= {"temperature": 0.0, "top_k": generation.get("top_k")}
    return {name: value for name, value in sampling.items() if value is not None}


def read(folder: Path) -> Conventions:
    with blaming(folder):
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        backend, named = _backend(folder / "tokenizer.json", settings), _named_tokens(settings)
        config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json") or config.get("text_config", {}) | config
        ends = generation.get("eos_token_id", config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), backend.token_to_id(named.get("eos_token", ""))]
        return Conventions(
            Tokenizer(backend, _opening(backend, settings)),
            _chat_template(folder, settings),
            named_tokens=named,
            opens_conversations=False,
            end_tokens=frozenset(int(number) for number in ends if number is not None),
            sampling=_sampling(generation),
        )
