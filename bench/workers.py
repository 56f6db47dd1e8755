"""Work in processes of its own, so that it runs side by side and one crash or hang loses one result."""

from __future__ import annotations

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class _Waiting:
    """What a worker says when it waits for its turn."""


class Failure(Exception):
    pass


def _serve(pipe: Connection, work: Callable[..., Any], takes_turn: bool) -> None:
    def wait_for_turn() -> None:
        pipe.send(_Waiting())
        pipe.recv()

    try:
        pipe.send(work(wait_for_turn) if takes_turn else work())
    except Exception as error:
        pipe.send(Failure(f"{type(error).__name__}: {error}"))


class Worker:
    """Starts `work` at once. With `takes_turn`, it is passed a function that returns when `result` is called."""

    def __init__(self, work: Callable[..., Any], timeout: float, *, takes_turn: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, work, takes_turn))
        self._process.start()
        far_end.close()
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._messages: list[Any] = []

    def settle(self) -> None:
        """Returns once the worker is idle: waiting for its turn, or gone."""
        if self._messages:
            return
        try:
            answered = self._pipe.poll(max(self._deadline - time.monotonic(), 0))
            message = self._pipe.recv() if answered else Failure(f"no answer in {self._timeout:g} s")
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode or 0
            message = Failure(signal.strsignal(-status) if status < 0 else f"exited with status {status}")
        self._messages.append(message)
        if not isinstance(message, _Waiting):
            self.stop()

    def result(self) -> Any:
        """Gives the worker its turn, and returns what its work did. Raises Failure."""
        self.settle()
        if isinstance(self._messages[0], _Waiting):
            self._messages.clear()
            self._deadline = time.monotonic() + self._timeout
            if self._process.is_alive():
                self._pipe.send(None)
            self.settle()
        if isinstance(self._messages[0], Failure):
            raise self._messages[0]
        return self._messages[0]

    def stop(self) -> None:
        # An orderly exit takes PyTorch seconds, and there is nothing to save.
        self._process.kill()
        self._process.join()
