"""Runs a model's chat template in Jinja's sandbox, with what transformers gives one."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from pumice._errors import Error, InputError, ModelError

# A template comes with a download, and the sandbox by itself lets it run for ever.
_MOST_SECONDS = 5
_MOST_REPEATS = 1 << 20
_deadline: ContextVar[float] = ContextVar("deadline")


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise ModelError(f"the chat template has run for {_MOST_SECONDS} seconds")


def _timed(context: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what a model is trained on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        # Jinja runs a filter of constants as it compiles, unless the filter takes the context.
        self.filters.update(tojson=_to_json, timed=jinja2.pass_context(_timed))
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))

    def call(self, /, *arguments: Any, **options: Any) -> Any:
        _check_time()
        return super().call(*arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(side) if isinstance(side, int | float) else len(side) for side in (left, right)]
        is_repetition = not all(isinstance(side, int | float) for side in (left, right))
        if (is_repetition or operator == "**") and sizes[0] * sizes[1] > _MOST_REPEATS:
            raise ModelError(f"the chat template makes a huge value with {operator}")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "timed", [], [], None, None, lineno=loop.lineno)
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template is not valid: {error}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        _deadline.set(time.thread_time() + _MOST_SECONDS)
        try:
            return self._template.render(variables)
        except Error:
            raise
        except jinja2.sandbox.SecurityError as error:
            raise ModelError(f"the chat template does what no template may: {error}") from error
        except Exception as error:
            raise InputError(f"the model's chat template fails on these messages: {error}") from error
