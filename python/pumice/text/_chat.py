"""`pumice chat`: a conversation on standard input and output."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pumice._errors import InputError
from pumice.text._model import LanguageModel, Message
from pumice.text._terminal import printable, tell
from pumice.text._tokenizer import PromptTooLongError

_FENCE = '"""'
_HELP = f"Ctrl-C stops an answer, /clear starts afresh and /exit leaves. Put several lines between two of {_FENCE}."
# Old turns give way until this share of the context is free for the answer.
_ANSWER_SHARE = 0.25


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # questions and answers, in turn
        # A model that cannot chat, or a wrong option, is reported before anything is typed.
        model.stream([*self._opening, {"role": "user", "content": ""}], **options).close()

    def clear(self) -> None:
        self._turns.clear()

    def answer(self, text: str) -> None:
        """Prints the answer as it comes. What was said before a Ctrl-C stays in the conversation."""
        question = {"role": "user", "content": text}
        self._make_room(question)
        parts = []
        with self._model.stream([*self._opening, *self._turns, question], **self._options) as stream:
            with contextlib.suppress(KeyboardInterrupt):
                for part in stream:
                    parts.append(part)
                    print(printable(part), end="", flush=True)
            print(flush=True)
        if stream.finish_reason == "length":
            is_full = stream.prompt_tokens + len(stream.tokens) >= self._model.generator.context
            tell("[The context is full]" if is_full else f"[Cut off after {len(stream.tokens)} tokens]")
        self._turns += [question, {"role": "assistant", "content": "".join(parts)}]

    def _make_room(self, question: Message) -> None:
        context = self._model.generator.context
        room = min(self._options.get("max_tokens") or context, int(context * _ANSWER_SHARE))
        self._model.encode([*self._opening, question])  # if it is too long by itself, nothing is forgotten

        def fits() -> bool:
            try:
                return len(self._model.encode([*self._opening, *self._turns, question])) + room <= context
            except PromptTooLongError:
                return False

        dropped = 0
        while self._turns and not fits():
            del self._turns[:2]
            dropped += 2
        if dropped:
            tell(f"[The oldest {dropped} messages are forgotten, to stay within the context of {context} tokens]")


def _lines(prompt: str) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield input(prompt)
    if prompt:
        print()


def _messages(*, shows_prompts: bool) -> Iterator[str]:
    for line in _lines("> " if shows_prompts else ""):
        if line.strip() == _FENCE:
            block = []
            for inner in _lines(". " if shows_prompts else ""):
                if inner.strip() == _FENCE:
                    break
                block.append(inner)
            yield "\n".join(block)
        elif line.strip():
            yield line


def chat(model: LanguageModel, system: str | None, options: Mapping[str, Any]) -> None:
    conversation = Conversation(model, system, options)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines by itself
            import readline  # noqa: F401
        tell(f"Running on {model.generator.device.uri}. {_HELP}")
    for message in _messages(shows_prompts=is_interactive and sys.stdout.isatty()):
        if message.strip() == "/exit":
            return
        if message.strip() == "/clear":
            conversation.clear()
            continue
        try:
            conversation.answer(message)
        except KeyboardInterrupt:  # it came just before or after the answer
            continue
        except InputError as error:
            if not is_interactive:
                raise
            tell(f"InputError: {error}")
