"""The options, error messages and exit status of `pumice chat` and `pumice serve`."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pumice._errors import Error, InputError
from pumice.text import _hub
from pumice.text._chat import chat
from pumice.text._extra import needing_the_extra
from pumice.text._model import LanguageModel, load
from pumice.text._terminal import progress, tell

_FAILURE, _INTERRUPTED = 1, 130
_SAMPLING = {
    "max_tokens": (int, "The most tokens in an answer"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_p": (float, "Sample from the likeliest tokens whose probabilities add up to this"),
    "top_k": (int, "Sample from this many of the likeliest tokens"),
    "min_p": (float, "Leave out tokens under this share of the likeliest one's probability"),
    "repetition_penalty": (float, "Above 1, makes tokens that have occurred less likely"),
    "seed": (int, "Makes sampling repeatable"),
}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, but got {text}")
    return int(text)


def _port(text: str) -> int:
    if _count(text) >= 1 << 16:
        raise argparse.ArgumentTypeError(f"there is no port {text}")
    return int(text)


def _add_model_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="A GGUF file, a folder of safetensors, or owner/name[:TYPE] on Hugging Face")
    add("--device", metavar="URI", help="As `pumice devices` lists them; by default the best")
    add("--quantize", choices=("q4", "q8"), help="Pack float weights as they load")
    add("--precision", choices=("f16", "bf16", "f32"), help="As for pumice.load")
    add("--context", type=_count, metavar="N", help="The most tokens in a prompt and its answer")
    add("--gpu-layers", type=_count, metavar="N", help="Run the other layers on the CPU; by default as many as fit")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pumice")
    commands = parser.add_subparsers(dest="command", required=True)

    chatting = commands.add_parser("chat", description="Talk with a language model.", allow_abbrev=False)
    _add_model_options(chatting)
    chatting.add_argument("--system", metavar="TEXT", help="A system message to start with")
    sampling = chatting.add_argument_group("sampling, by default the model's own")
    for name, (kind, summary) in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=summary)

    serving = commands.add_parser("serve", description="Serve a language model with OpenAI's API.", allow_abbrev=False)
    _add_model_options(serving)
    add = serving.add_argument
    add("--host", default="127.0.0.1", help="Any but a loopback address needs a key (default: %(default)s)")
    add("--port", type=_port, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    key = os.environ.get("PUMICE_API_KEY") or None
    add("--api-key", default=key, metavar="KEY", help="What clients must send; by default $PUMICE_API_KEY")
    add("--name", help="What clients call the model; by default its name on Hugging Face, or its file's")
    add("--streams", type=_count, default=32, metavar="N", help="Requests that run together (default: %(default)s)")
    add("--queue", type=_count, default=96, metavar="N", help="Further ones that may wait (default: %(default)s)")
    add("--cache-tokens", type=_count, metavar="N", help="The size of the cache that all requests share")
    return parser


def _load(arguments: argparse.Namespace, max_streams: int, cache_tokens: int | None = None) -> LanguageModel:
    path = _hub.locate(arguments.model)  # a download shows its own progress
    options = {name: getattr(arguments, name) for name in ("device", "quantize", "context", "precision", "gpu_layers")}
    with progress("Loading the model"):
        return load(path, max_streams=max_streams, cache_tokens=cache_tokens, **options)


def _names_of_model(arguments: argparse.Namespace) -> list[str]:
    """The first is the one that is listed, which tells clients nothing of this machine's folders."""
    if arguments.name:
        return [arguments.name]
    if not os.path.exists(arguments.model):
        return [arguments.model]
    file = Path(os.path.abspath(arguments.model)).name
    return [file.removesuffix(".gguf"), file, arguments.model]


def _serve(arguments: argparse.Namespace) -> None:
    with needing_the_extra():
        from pumice.text import _server

    # A taken port or a missing key is reported before a long download.
    with _server.listen(arguments.host, arguments.port, arguments.api_key) as listener:
        model = _load(arguments, arguments.streams, arguments.cache_tokens)
        with progress("Preparing every batch size"):
            model.generator.warm_up()
        _server.serve(model, _names_of_model(arguments), listener, arguments.api_key, arguments.queue)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"{record.levelname.capitalize()}: {self.format(record)}")


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(words)
    # Windows gives pipes and files a code page, which cannot hold what models read and write.
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    logging.getLogger("pumice").addHandler(_Warnings(logging.WARNING))
    try:
        if arguments.command == "serve":
            _serve(arguments)
        else:
            chat(_load(arguments, 1), arguments.system, {name: getattr(arguments, name) for name in _SAMPLING})
    except Error as error:
        tell(f"{'InputError' if isinstance(error, InputError) else type(error).__name__}: {error}")
        return _FAILURE
    except BrokenPipeError:
        # Whoever read the answers has left. Python would complain as it flushes them once more at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILURE
    except KeyboardInterrupt:
        tell("")
        return _INTERRUPTED
    return 0
