"""A generator of tokens, joined with the model's conventions for text."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from pumice import Device, Generator
from pumice._errors import InputError
from pumice.text import _folder, _gguf, _hub
from pumice.text._conventions import Conventions
from pumice.text._stream import TextStream
from pumice.text._template import ChatTemplate
from pumice.text._tokenizer import PromptTooLongError

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


def _is_conversation(prompt: Prompt) -> bool:
    if isinstance(prompt, str):
        return False
    if not isinstance(prompt, list | tuple):
        raise InputError(f"a prompt is a str, or a list of messages or of token ids, not a {type(prompt).__name__}")
    return not all(isinstance(item, int | np.integer) for item in prompt)


def _with_plain_content(message: Message) -> Message:
    """Content may come as a list of parts, which few templates read."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and "content" in message):
        raise InputError(f'a message is like {{"role": "user", "content": "Hello"}}, but one is {message!r:.80}')
    content = message["content"]
    if isinstance(content, str):
        return message
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    raise InputError(f'a message\'s content is a str or a list of parts of the type "text", not {content!r:.80}')


def _checked_stops(stop: str | Sequence[str] | None) -> Sequence[str]:
    stops = (stop,) if isinstance(stop, str) else stop or ()
    if not (isinstance(stops, list | tuple) and all(isinstance(text, str) and text for text in stops)):
        raise InputError(f"stop is a string that is not empty, or a list of those, but is {stop!r:.80}")
    return tuple(stops)


class LanguageModel:
    """What `load` gives. Calls from several threads share the generator's steps.

    Attributes:
        generator: The model by token, with its `context`, `device` and `stats()`.
    """

    def __init__(self, generator: Generator, conventions: Conventions) -> None:
        self.generator = generator
        self._conventions = conventions
        self._tokenizer = conventions.tokenizer
        self._stop_tokens = [token for token in conventions.stop_tokens if 0 <= token < generator.vocabulary_size]

    def encode(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """The ids that the model reads for a prompt, which must leave room in the context for an answer."""
        context = self.generator.context
        if _is_conversation(prompt):
            ids = self._encode_conversation(cast(Sequence[Message], prompt), template_variables or {})
        elif isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, context)
        else:
            ids = [int(token) for token in cast(Sequence[int], prompt)]
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) >= context:
            raise PromptTooLongError(f"the prompt's {len(ids)} tokens leave no room in the context of {context}")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, without the control tokens."""
        shown = [token for token in ids if self._tokenizer.bytes_of(token)]
        parts = (self._tokenizer.bytes_of(token, is_first=index == 0) for index, token in enumerate(shown))
        return b"".join(parts).decode(errors="replace")

    def stream(
        self,
        prompt_or_messages: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        *,
        template_variables: Mapping[str, Any] | None = None,
    ) -> TextStream:
        """Starts an answer, whose text comes as it is generated. None stands for the model's own default.

        Args:
            prompt_or_messages: Messages, which go through the chat template. Or a text or token ids, to be continued.
            max_tokens: The most tokens to generate. The answer also ends when the context is full.
            temperature: 0 always takes the likeliest token.
            top_p: Samples from the fewest likeliest tokens whose probabilities add up to this.
            top_k: Samples from this many of the likeliest tokens. 0 sets no limit.
            min_p: Leaves out tokens whose probability is under this share of the likeliest one's.
            repetition_penalty: Above 1, makes tokens that have occurred less likely.
            seed: Makes sampling repeatable.
            stop: Strings that end the answer, and are not part of it.
            template_variables: Further variables for the chat template, such as Qwen3's `enable_thinking`.
        """
        stops = _checked_stops(stop)
        ids = self.encode(prompt_or_messages, template_variables=template_variables)
        given = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
        given |= {"repetition_penalty": repetition_penalty, "seed": seed}
        options = {**self._conventions.sampling, **{name: value for name, value in given.items() if value is not None}}
        source = self.generator.start(ids, stop_tokens=self._stop_tokens, **options)
        starts_a_text = _is_conversation(prompt_or_messages) or ids == self._tokenizer.opening
        return TextStream(source, self._tokenizer, stops, len(ids), starts_a_text)

    def generate(
        self,
        prompt_or_messages: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        *,
        template_variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The whole of what `stream` gives."""
        options = max_tokens, temperature, top_p, top_k, min_p, repetition_penalty, seed, stop
        with self.stream(prompt_or_messages, *options, template_variables=template_variables) as stream:
            return "".join(stream)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        """Made at its first use, so that a model whose template is faulty can still continue a text."""
        if not self._conventions.chat_template:
            raise InputError("the model has no chat template, so it takes a text to continue and no messages")
        return ChatTemplate(self._conventions.chat_template)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [*map(self._escaped, value)] if isinstance(value, list | tuple) else value

    def _encode_conversation(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        context = self.generator.context
        if len(messages) >= context:
            raise PromptTooLongError(f"{len(messages)} messages leave no room in the context of {context} tokens")
        own = {"messages": self._escaped([*map(_with_plain_content, messages)]), "add_generation_prompt": True}
        own |= self._conventions.named_tokens
        if taken := sorted(own.keys() & variables.keys()):
            raise InputError(f"the template's variable {taken[0]!r} cannot be set")
        text = self._template.render({"tools": None, "documents": None, **self._escaped(variables), **own})
        ids = self._tokenizer.encode_escaped(text, context)
        return self._tokenizer.opened(ids) if self._conventions.opens_conversations else ids


def load(
    source: str | os.PathLike[str],
    device: Device | str | None = None,
    quantize: Literal["q4", "q8"] | None = None,
    context: int | None = None,
    *,
    precision: Literal["f16", "bf16", "f32"] | None = None,
    max_streams: int = 32,
    cache_tokens: int | None = None,
    gpu_layers: int | None = None,
) -> LanguageModel:
    """Loads a language model with its tokenizer. All options are those of `pumice.Generator`.

    Args:
        source: A GGUF file, a folder with config.json and safetensors, or a name on the Hugging Face Hub:
            "owner/name", or for one of several GGUF files "owner/name:Q4_K_M" or "owner/name:file.gguf".
    """
    path = _hub.locate(source)
    with ThreadPoolExecutor(1) as beside:  # a large vocabulary takes about as long to load as the weights do
        conventions = beside.submit(_folder.read if path.is_dir() else _gguf.read, path)
        generator = Generator(
            path,
            device,
            quantize=quantize,
            precision=precision,
            context=context,
            max_streams=max_streams,
            cache_tokens=cache_tokens,
            gpu_layers=gpu_layers,
        )
        return LanguageModel(generator, conventions.result())
