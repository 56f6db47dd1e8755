"""Runs the server's requests on a model: a place and a thread for each, from its arrival to its last token."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable

from pumice._errors import InputError
from pumice.text._model import LanguageModel
from pumice.text._protocol import ApiError, Request
from pumice.text._stream import TextStream
from pumice.text._tokenizer import PromptTooLongError


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLongError) else None)
    logging.getLogger("pumice").error("a request failed", exc_info=error)
    return ApiError(500, f"{type(error).__name__}: {error}")


class Answer:
    """Carries a stream's text from its thread to the event loop.

    The thread never waits for the client, so one that reads slowly keeps no place for longer than a quick one.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # The stream once it has started, then its text, and last None. An error may come in place of any of them.
        self._events: asyncio.Queue[TextStream | str | ApiError | None] = asyncio.Queue()
        self._stream: TextStream | None = None
        self._is_cancelled = False

    def produce(self, start: Callable[[], TextStream], release: Callable[[Answer], None]) -> None:
        """Runs in the request's own thread. The place is free before the client learns of the end."""
        ending = None
        try:
            with start() as stream:
                self._stream = stream
                if self._is_cancelled:
                    stream.close()
                self._send(stream)
                for text in stream:
                    self._send(text)
            if stream.finish_reason == "cancelled":  # of which a client hears only if it is not the cause
                ending = ApiError(503, "the server is shutting down")
        except Exception as error:
            ending = _api_error(error)
        self._loop.call_soon_threadsafe(release, self)
        self._send(ending)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._stream is not None:
            self._stream.close()

    async def started(self) -> TextStream:
        event = await self._receive()
        assert isinstance(event, TextStream)
        return event

    async def texts(self) -> AsyncIterator[str]:
        while isinstance(event := await self._receive(), str):
            yield event

    def _send(self, event: TextStream | str | ApiError | None) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _receive(self) -> TextStream | str | None:
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event


class Service:
    """Only the event loop calls it."""

    def __init__(self, model: LanguageModel, queue: int) -> None:
        self._model = model
        self._places = model.generator.max_streams + queue
        self._answers: set[Answer] = set()

    def submit(self, request: Request) -> Answer:
        if len(self._answers) >= self._places:
            raise ApiError(429, f"the server is busy with its limit of {self._places} requests", "queue_full")
        answer = Answer()
        threading.Thread(target=answer.produce, args=(lambda: self._start(request), self._answers.remove)).start()
        self._answers.add(answer)
        return answer

    def cancel_all(self) -> None:
        for answer in self._answers:
            answer.cancel()

    def _start(self, request: Request) -> TextStream:
        context, asked = self._model.generator.context, request.asked_tokens() or 0
        if asked >= context:
            raise PromptTooLongError(f"the {asked} tokens asked for leave no room in the context of {context}")
        stream = self._model.stream(request.prompt_for_model(), **request.options())
        if stream.prompt_tokens + asked > context:
            stream.close()
            raise PromptTooLongError(
                f"the prompt's {stream.prompt_tokens} tokens and the {asked} asked for exceed the context of {context}"
            )
        return stream
