"""What the commands show on a terminal."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator

# A terminal obeys control characters, so those from a model or its files are shown as their codes.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_VISIBLE[ord("\r")] = ""


def printable(text: str) -> str:
    return text.translate(_VISIBLE)


def tell(text: str) -> None:
    """Everything but the model's answers goes to standard error."""
    print(printable(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Names an activity and, on a terminal, counts its seconds."""
    if not sys.stderr.isatty():
        tell(activity)
        yield
        return
    is_done = threading.Event()

    def count() -> None:
        for seconds in itertools.count():
            line = printable(f"{activity}: {seconds} s")
            print(line, end="\r", file=sys.stderr, flush=True)
            if is_done.wait(1):
                print(" " * len(line), end="\r", file=sys.stderr, flush=True)
                return

    counter = threading.Thread(target=count)
    counter.start()
    try:
        yield
    finally:
        is_done.set()
        counter.join()
