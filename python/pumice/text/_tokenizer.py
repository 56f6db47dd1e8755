"""Text to token ids and token ids to bytes, on top of the `tokenizers` package."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import tokenizers
from tokenizers import normalizers

from pumice._errors import InputError, UnsupportedError

# `tokenizers` finds control tokens in the raw text, and normalises what lies between them afterwards. So a mark that
# the normaliser deletes keeps a spelling from being found, and leaves no other trace. The marks are made of
# noncharacters, which Unicode keeps for such uses. Text that has the first of them gets it back from the second mark.
_ESCAPE = "\ufdd0"
_BREAK = _ESCAPE + "\ufdd1"
_ESCAPE_ITSELF = _ESCAPE + "\ufdd2"

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from 256 on.
_UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Few texts have more characters to a token, so few are encoded twice in the search for one that is too long.
_USUAL_CHARACTERS_PER_TOKEN = 8
# A text that is cut in a word may end in more tokens than the whole word has.
_TOKENS_AT_A_CUT = 256


class PromptTooLongError(InputError):
    """A prompt leaves no room for an answer in the model's context."""


class Tokenizer:
    """A model's tokenizer. Its special tokens are the control tokens, which structure a prompt and are never shown.

    Args:
        backend: Becomes this object's own.
        opening: What a prompt starts with: the BOS token, or nothing.
    """

    def __init__(self, backend: tokenizers.Tokenizer, opening: Sequence[int]) -> None:
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
        self._decoders = {part.get("type") for part in decoder.get("decoders", [decoder])}
        if unsupported := self._decoders & {"BPEDecoder", "CTC", "Sequence"}:  # a token's text depends on the next one
            raise UnsupportedError(f"the tokenizer's decoder {unsupported.pop()} is not supported")
        backend.no_truncation()
        backend.no_padding()
        unescape = [normalizers.Replace(_BREAK, ""), normalizers.Replace(_ESCAPE_ITSELF, _ESCAPE)]
        backend.normalizer = normalizers.Sequence([*unescape, backend.normalizer] if backend.normalizer else unescape)
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.control_tokens = {token.content: number for number, token in self._added.items() if token.special}
        self.opening = list(opening)

    def encode(self, prompt: str, limit: int | None = None) -> list[int]:
        """The ids of a raw prompt, in which the spelling of a control token is that token."""
        return self.opened(self.encode_escaped(prompt.replace(_ESCAPE, _ESCAPE_ITSELF), limit))

    def opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def escape(self, text: str) -> str:
        """Marks a part of a prompt so that `encode_escaped` finds no control token in it."""
        text = text.replace(_ESCAPE, _ESCAPE_ITSELF)
        for spelling in self.control_tokens:
            while len(spelling) > 1 and spelling in text:  # again, where two of its occurrences overlap
                text = text.replace(spelling, spelling[0] + _BREAK + spelling[1:])
        return text

    def encode_escaped(self, text: str, limit: int | None = None) -> list[int]:
        """A text of far more tokens than `limit` is refused in the time that its start takes."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: it holds {text[error.start]!a}") from None
        if limit is not None:
            length = (limit + _TOKENS_AT_A_CUT) * _USUAL_CHARACTERS_PER_TOKEN
            while length < len(text):
                if len(self._ids_of(text[:length])) > limit + _TOKENS_AT_A_CUT:
                    raise PromptTooLongError(f"the prompt has more tokens than the context of {limit} holds")
                length *= 2
        return self._ids_of(text)

    def _ids_of(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=False)[0].ids

    def bytes_of(self, token: int, *, is_first: bool = False) -> bytes:
        """What a token adds to the text, which may be a part of a character.

        SentencePiece puts a space before a text, so there the first token gives less than it would later.
        """
        added = self._added.get(token)
        spelling = self._backend.id_to_token(token)
        if spelling is None or (added is not None and added.special):  # a model may have more rows than tokens
            return b""
        if "ByteLevel" in self._decoders:
            if added is None and all(character in _BYTE_OF_CHARACTER for character in spelling):
                return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
            return spelling.encode()
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        first = self._backend.decode([token])
        return (first if is_first else self._backend.decode([token, token]).removeprefix(first)).encode()
