"""Turns a stream of tokens into a stream of text."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pumice.text._tokenizer import Tokenizer

if TYPE_CHECKING:
    from pumice._generate import TokenStream


class StopFilter:
    """Lets text through up to the first stop string, and holds back whatever may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def feed(self, text: str, *, is_last: bool = False) -> str:
        text = self._held + text
        # The one that ends first wins, so the result does not depend on how the text was cut into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = len(text) if is_last else 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]


class TextStream:
    """An answer as it is generated: an iterator of strings, each of whole characters.

    Attributes:
        prompt_tokens: How many tokens the prompt has.
        tokens: The ids that have been generated so far, without a stop token.
    """

    def __init__(
        self, source: TokenStream, tokenizer: Tokenizer, stops: Sequence[str], prompt_tokens: int, starts_a_text: bool
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self._source = source
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._filter = StopFilter(stops)
        self._starts_a_text = starts_a_text
        self._has_ended = False

    @property
    def finish_reason(self) -> str | None:
        """Why it has ended: "stop" for a stop token or string, "length" or "cancelled"."""
        return "stop" if self._filter.has_stopped else self._source.finish_reason

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again."""
        return self._source.cached_tokens

    def close(self) -> None:
        """Ends it and frees its place in the batch. Any thread may call this."""
        self._source.close()

    def __enter__(self) -> TextStream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> TextStream:
        return self

    def __next__(self) -> str:
        while not self._has_ended:
            token = next(self._source, None)
            if token is None and self._source.finish_reason == "cancelled":
                break  # what is held back might still have become a character or a stop string
            text = self._filter.feed(self._decode(token), is_last=token is None)
            if token is None or self._filter.has_stopped:
                self._has_ended = True
                self.close()
            if text:
                return text
        raise StopIteration

    def _decode(self, token: int | None) -> str:
        if token is None:
            return self._decoder.decode(b"", final=True)
        is_first = self._starts_a_text and not self.tokens
        self.tokens.append(token)
        return self._decoder.decode(self._tokenizer.bytes_of(token, is_first=is_first))
