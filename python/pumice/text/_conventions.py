"""What a model's files say about its text, whichever format they have."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pumice._errors import Error, ModelError
from pumice.text._tokenizer import Tokenizer

# Many files name only one of their model's ways to end, or name the end of a document and not that of a turn.
END_TOKENS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    )
)
_CONTROL_SPELLING = re.compile(r"<\|.+\|>|<｜.+｜>|<(start|end)_of_turn>")  # noqa: RUF001


@dataclass(frozen=True)
class Conventions:
    tokenizer: Tokenizer
    chat_template: str | None
    # What templates know as `bos_token`, `eos_token` and so on.
    named_tokens: Mapping[str, str]
    # Whether a conversation gets the tokenizer's opening even if its template does not write it.
    opens_conversations: bool
    end_tokens: frozenset[int]
    # Arguments of `Generator.start`.
    sampling: Mapping[str, Any]

    @property
    def stop_tokens(self) -> list[int]:
        known = (number for spelling, number in self.tokenizer.control_tokens.items() if spelling in END_TOKENS)
        return sorted({*self.end_tokens, *known})


def looks_like_control(spelling: str) -> bool:
    """Some models do not declare the added tokens that mark their turns as special."""
    return _CONTROL_SPELLING.fullmatch(spelling) is not None


def warn_of_unused(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    if unused := [name for name, value in neutral.items() if settings.get(name) not in (None, value, [])]:
        logging.getLogger("pumice").warning("The model's defaults for %s are not applied", ", ".join(unused))


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Makes any failure a ModelError that names the file. `tokenizers` has no exception class of its own."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except KeyError as error:
        raise ModelError(f"{path} has no {error}") from error
    except Exception as error:
        raise ModelError(f"cannot read the tokenizer and its settings from {path}: {error}") from error
