"""Builds a tokenizer, and reads the other conventions, from a GGUF file's metadata."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from pumice import _native
from pumice._errors import ModelError, UnsupportedError
from pumice.text._conventions import END_TOKENS, Conventions, blaming, looks_like_control, warn_of_unused
from pumice.text._tokenizer import Tokenizer

_SPACE = "▁"  # as SentencePiece spells it


class _TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class _PreTokenizer:
    """How a byte-level tokenizer cuts text into words. A file gives only a name for it."""

    # Each cuts further what the ones before it have cut.
    patterns: tuple[str, ...]
    # Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it.
    takes_whole_words: bool = False
    adds_bos: bool = False


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n]*|{_BLANKS}"


def _cased_words(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n/]*|{_BLANKS}"


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 olmo mpt": _PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r minerva-7b": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _PreTokenizer((_words(3),), takes_whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _PreTokenizer((_words(3),)),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": _PreTokenizer((_words(1),)),
        "tekken pixtral": _PreTokenizer((_cased_words(1),), takes_whole_words=True, adds_bos=True),
        "gpt-4o": _PreTokenizer((_cased_words(3, f"(?i:{_CONTRACTION})?"),)),
        "default": _PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "falcon": _PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "deepseek-coder": _PreTokenizer(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}

# Each argument's key under `general.sampling`, and llama.cpp's value for a file that has none.
_SAMPLING = {
    "temperature": ("temp", 0.8),
    "top_k": ("top_k", 40),
    "top_p": ("top_p", 0.95),
    "min_p": ("min_p", 0.05),
    "repetition_penalty": ("penalty_repeat", 1.0),
}


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _pre_tokenizer_of(keys: Mapping[str, Any]) -> _PreTokenizer:
    if "pre" not in keys:
        raise UnsupportedError("the file does not name its pre-tokenizer (tokenizer.ggml.pre); convert the model again")
    if keys["pre"] not in _PRE_TOKENIZERS:
        known = ", ".join(sorted(_PRE_TOKENIZERS))
        raise UnsupportedError(f"the pre-tokenizer {keys['pre']!r} is not supported; these are: {known}")
    return _PRE_TOKENIZERS[keys["pre"]]


def _byte_level(keys: Mapping[str, Any], ids: dict[str, int], words: _PreTokenizer) -> tokenizers.Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=words.takes_whole_words))
    if keys.get("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in words.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the best-scored token first.

    Among equals it takes the leftmost pair. That matters in runs of one character, which therefore grow from the left:
    the same happens when longer tokens, and longer left parts, come first.
    """
    return [
        (left, right)
        for token in sorted(scores, key=lambda token: (-scores[token], -len(token)))
        for cut in range(len(token) - 1, 0, -1)
        if (left := token[:cut]) in scores and (right := token[cut:]) in scores
    ]


def _sentence_piece(keys: Mapping[str, Any], ids: dict[str, int], types: Sequence[int]) -> tokenizers.Tokenizer:
    entries = zip(ids, keys["scores"], types, strict=True)
    merges = _merges_by_score({token: score for token, score, kind in entries if kind == _TokenType.NORMAL})
    unknown = keys["tokens"][types.index(_TokenType.UNKNOWN)] if _TokenType.UNKNOWN in types else None
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    normalizing = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        normalizing.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(normalizing), decoders.Sequence(decoding)
    return backend


def _added_tokens(tokens: Sequence[str], types: Sequence[int], is_phi3: bool) -> list[tokenizers.AddedToken]:
    """Those that are found in a text before it is cut into words."""
    added = []
    for token, kind in zip(tokens, types, strict=True):
        if kind in (_TokenType.CONTROL, _TokenType.UNKNOWN, _TokenType.USER_DEFINED) or token in END_TOKENS:
            is_control = kind != _TokenType.USER_DEFINED or looks_like_control(token)
            # Phi-3's tokens swallow the blanks after them, which GGUF has no key for.
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(tokenizers.AddedToken(token, special=is_control, normalized=False, rstrip=strips))
    return added


def _token_id(keys: Mapping[str, Any], role: str, default: int | None = None) -> int | None:
    number = keys.get(f"{role}_token_id", default)
    return number if number in range(len(keys["tokens"])) else None


def from_metadata(metadata: Mapping[str, Any]) -> Conventions:
    keys = _under("tokenizer.ggml.", metadata)
    model, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    if model not in ("gpt2", "llama"):
        raise UnsupportedError(f"the tokenizer {model!r} is not supported; 'gpt2' and 'llama' are")
    for setting in ("normalizer.lowercase", "normalizer.strip_accents", "suppress_tokens"):
        if keys.get(setting):
            raise UnsupportedError(f"tokenizer.ggml.{setting} is not supported")
    ids = {token or f"[EMPTY_{number}]": number for number, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise ModelError("the vocabulary has a token twice")
    types = keys.get("token_type") or [_TokenType.NORMAL] * len(tokens)

    if model == "gpt2":
        words = _pre_tokenizer_of(keys)
        backend, adds_bos, is_phi3 = _byte_level(keys, ids, words), words.adds_bos, False
        roles = {"bos": _token_id(keys, "bos"), "eos": _token_id(keys, "eos")}
    else:
        backend, adds_bos = _sentence_piece(keys, ids, types), True
        is_phi3 = metadata.get("general.architecture") == "phi3"
        roles = {"bos": _token_id(keys, "bos", 1), "eos": _token_id(keys, "eos", 2)}
    roles |= {"unk": _token_id(keys, "unknown"), "pad": _token_id(keys, "padding")}
    backend.add_tokens(_added_tokens(tokens, types, is_phi3))
    opening = [roles["bos"]] if roles["bos"] is not None and keys.get("add_bos_token", adds_bos) else []

    sampling = _under("general.sampling.", metadata)
    warn_of_unused(sampling, {"mirostat": 0, "xtc_probability": 0})
    return Conventions(
        Tokenizer(backend, opening),
        metadata.get("tokenizer.chat_template"),
        named_tokens={f"{role}_token": tokens[number] for role, number in roles.items() if number is not None},
        opens_conversations=True,  # llama.cpp does, and so some converters take the BOS out of the template
        end_tokens=frozenset(
            n for n in (roles["eos"], _token_id(keys, "eot"), _token_id(keys, "eom")) if n is not None
        ),
        sampling={name: sampling.get(key, default) for name, (key, default) in _SAMPLING.items()},
    )


def read(path: Path) -> Conventions:
    metadata = _native.read_gguf_metadata(path)
    with blaming(path):
        return from_metadata(metadata)
