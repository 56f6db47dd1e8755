"""Generating tokens from a language model, for any number of streams at once."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Iterable
from typing import Any, Literal

from pumice import _messages, _native
from pumice._device import Device, device_of, open_device
from pumice._errors import InputError, ModelError
from pumice._loading import quantization_named
from pumice._model import precision_named
from pumice._records import GeneratorStats


def _integer(value: Any, name: str) -> int:
    """Beyond 63 bits, every count means the same as the greatest: no limit, or too much."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} takes an integer, not {value!r}")
    return max(-(2**63), min(int(value), 2**63 - 1))


def _optional_integer(value: Any, name: str) -> int | None:
    return None if value is None else _integer(value, name)


def _real(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} takes a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise InputError(f"{name} is too large") from None


def _seed(value: Any) -> int | None:
    if value is None:
        return None
    _integer(value, "seed")
    return int(value) % 2**64


def _token_ids(tokens: Iterable[int], name: str) -> list[int]:
    if isinstance(tokens, str):
        raise InputError(f"{name} takes token ids, not text; pumice.text has the tokenizer")
    try:
        ids = [operator.index(token) for token in tokens]
    except TypeError as error:
        raise InputError(f"{name} takes a flat sequence of token ids: {error}") from None
    if ids and max(max(ids), -min(ids)) >= 2**31:
        raise InputError(f"{name} has a token that is beyond any vocabulary")
    return ids


class TokenStream:
    """An iterator over the tokens that follow one prompt. Any thread may use it at any time."""

    def __init__(self, handle: _native.TokenStream) -> None:
        self._handle = handle

    def __iter__(self) -> TokenStream:
        return self

    def __next__(self) -> int:
        token = self._handle.next()
        if token is None:
            raise StopIteration
        return token

    @property
    def finish_reason(self) -> Literal["stop", "length", "cancelled"] | None:
        """None while there may be more to read, and after an error."""
        return self._handle.finish_reason()

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were found in the cache. It is known with the first token."""
        return self._handle.cached_tokens()

    def close(self) -> None:
        """Frees its place, and drops the tokens that were not read. Dropping the stream does the same."""
        self._handle.close()

    def __enter__(self) -> TokenStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Generator:
    """A language model with its cache of keys and values. Streams share steps, whichever threads read them.

    Args:
        path: A GGUF file, or a folder with config.json and safetensors.
        device: A URI or a Device. By default, `get_first_device()`.
        quantize: Packs a float checkpoint as it loads.
        precision: As for `pumice.load`.
        context: The most tokens in a stream, with its prompt. By default the model's own limit, or less where memory
            is short.
        max_streams: How many streams share a step, at most 256. Further ones wait their turn.
        cache_tokens: How many tokens' keys and values are kept, for all streams together. By default, memory decides.
        gpu_layers: How many layers run on the device. The rest run on the CPU. By default, as many as fit.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Device | str | None = None,
        *,
        quantize: Literal["q4", "q8"] | None = None,
        precision: Literal["f16", "bf16", "f32"] | None = None,
        context: int | None = None,
        max_streams: int = 32,
        cache_tokens: int | None = None,
        gpu_layers: int | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a generator is loaded from a path, not from a {type(path).__name__}")
        encoded = os.fsencode(path)
        if b"\0" in encoded:
            raise ModelError(f"the path {encoded[:80]!r} holds a null character")
        _messages.follow_logger_level()
        self._handle = _native.load_generator(
            encoded,
            None if device is None else open_device(device),
            precision_named(precision),
            quantization_named(quantize),
            _optional_integer(context, "context"),
            _integer(max_streams, "max_streams"),
            _optional_integer(cache_tokens, "cache_tokens"),
            _optional_integer(gpu_layers, "gpu_layers"),
        )

    @property
    def device(self) -> Device:
        return device_of(self._handle.device())

    @property
    def context(self) -> int:
        return self._handle.context()

    @property
    def vocabulary_size(self) -> int:
        return self._handle.vocabulary_size()

    @property
    def max_streams(self) -> int:
        return self._handle.max_streams()

    def start(
        self,
        prompt_ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int] = (),
    ) -> TokenStream:
        """Checks the arguments and returns at once. The work is done as streams are read.

        Args:
            prompt_ids: At least one token, and fewer than the context.
            max_tokens: By default, until the context is full.
            temperature: With 0, each token is the first of the likeliest.
            top_k: Keeps so many of the likeliest tokens, or with 0 all.
            top_p: Of those, keeps the likeliest until they have this much probability.
            min_p: Keeps the tokens that have this share of the likeliest one's probability.
            repetition_penalty: Divides the positive logits of the stream's tokens so far, and multiplies the rest.
            seed: By default, a new one for each stream.
            stop_tokens: Any of these ends the stream, and is not yielded.
        """
        return TokenStream(
            self._handle.start(
                _token_ids(prompt_ids, "prompt_ids"),
                _optional_integer(max_tokens, "max_tokens"),
                _real(repetition_penalty, "repetition_penalty"),
                _real(temperature, "temperature"),
                _integer(top_k, "top_k"),
                _real(top_p, "top_p"),
                _real(min_p, "min_p"),
                _seed(seed),
                _token_ids(stop_tokens, "stop_tokens"),
            )
        )

    def warm_up(self) -> None:
        """Compiles now all that any mix of streams can need, so that no later step has to."""
        self._handle.warm_up()

    def stats(self) -> GeneratorStats:
        return self._handle.stats()

    def __repr__(self) -> str:
        return f"<pumice.Generator on {self.device.uri}, with a context of {self.context}>"
