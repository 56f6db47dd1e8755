"""Arguments and results that nest dicts, lists and tuples, and their way to and from a model's flat names."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pumice._errors import InputError, ModelError, UnsupportedError

Pairs = list[tuple[str, Any]]


@dataclass(frozen=True)
class Tree:
    """The form of one nested value."""

    kind: Literal["tensor", "constant", "dict", "list", "tuple"]
    value: Any = None
    """A tensor's flat name, or the constant."""
    keys: tuple[Any, ...] = ()
    """Of a dict or a named tuple."""
    children: tuple[Tree, ...] = ()
    record: Callable[..., Any] | None = field(default=None, compare=False)
    """The source's own class, which takes the children as keywords. It is not stored."""

    def names(self) -> Iterator[str]:
        if self.kind == "tensor":
            yield self.value
        for child in self.children:
            yield from child.names()

    def flatten(self, given: Any, path: str, pairs: Pairs) -> None:
        """Appends the tensors of `given` by name. Raises InputError, with the path, where it has another form."""
        if self.kind == "tensor":
            pairs.append((self.value, given))
        elif self.kind == "constant":
            if given is not self.value and not (isinstance(given, _PLAIN) and given == self.value):
                raise InputError(f'input "{path}" was fixed at {self.value!r} when compiling, but is {_kind_of(given)}')
        else:
            items = self._entries(given, path) if self.kind == "dict" else self._items(given, path)
            for label, child, item in zip(self.keys or range(len(items)), self.children, items, strict=True):
                child.flatten(item, f"{path}.{label}" if path else str(label), pairs)

    def build(self, tensors: Mapping[str, Any]) -> Any:
        """The nested value. A tensor that `tensors` lacks, as a dropped output, is None."""
        if self.kind in ("tensor", "constant"):
            return tensors.get(self.value) if self.kind == "tensor" else self.value
        items = [child.build(tensors) for child in self.children]
        if self.record:
            return self.record(**dict(zip(self.keys, items, strict=True)))
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        return items if self.kind == "list" else _named_tuple(self.keys)(*items) if self.keys else tuple(items)

    def _entries(self, given: Any, path: str) -> list[Any]:
        entries = _entries_of(given)
        if entries is None:
            raise InputError(f'input "{path}" is {_kind_of(given)}, but must be a dict of {self._listed(path)}')
        if len(entries) != len(self.keys) or not all(key in entries for key in self.keys):
            prefix = f"{path}." if path else ""
            for key in entries:
                if key not in self.keys:
                    raise InputError(f'the model has no input "{prefix}{key}"; it takes {self._listed(path)} there')
            missing = next(key for key in self.keys if key not in entries)
            raise InputError(f'input "{prefix}{missing}" is missing; the model takes {self._listed(path)} there')
        return [entries[key] for key in self.keys]

    def _items(self, given: Any, path: str) -> Sequence[Any]:
        if not isinstance(given, list | tuple) or len(given) != len(self.children):
            raise InputError(f'input "{path}" is {_kind_of(given)}, but must be a {self.kind} of {self._listed(path)}')
        return given

    def _listed(self, path: str) -> str:
        labels = self.keys or range(len(self.children))
        return ", ".join(f'"{path}.{label}"' if path else f'"{label}"' for label in labels) or "nothing"


_PLAIN = (type(None), bool, int, float, str)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Callable[..., Any]:
    return collections.namedtuple("Result", fields, rename=True)


def _entries_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {member.name: getattr(value, member.name) for member in dataclasses.fields(value)}
    return None


def _kind_of(value: Any) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "an array" if hasattr(value, "shape") else f"a {type(value).__name__}"


def describe(example: Any, is_tensor: Callable[[Any], bool], taken: set[str], path: str = "") -> tuple[Tree, Pairs]:
    """The form of `example`, and its tensors by name.

    A name is a path such as "batch.frames.0", made unlike those in `taken`, which it joins. With no `path`, a dict's
    keys stand alone, and all else starts with "output".
    """
    pairs: Pairs = []

    def visit(value: Any, path: str) -> Tree:
        if is_tensor(value):
            name = path or "output"
            while name in taken:
                name += "_"
            taken.add(name)
            pairs.append((name, value))
            return Tree("tensor", name)
        if (entries := _entries_of(value)) is not None:
            children = tuple(visit(item, f"{path}.{key}" if path else str(key)) for key, item in entries.items())
            return Tree(
                "dict", None, tuple(entries), children, type(value) if dataclasses.is_dataclass(value) else None
            )
        if isinstance(value, list | tuple):
            fields = getattr(value, "_fields", ())
            labelled = zip(fields or range(len(value)), value, strict=True)
            children = tuple(visit(item, f"{path or 'output'}.{label}") for label, item in labelled)
            kind: Literal["list", "tuple"] = "list" if isinstance(value, list) else "tuple"
            return Tree(kind, None, fields, children, type(value) if fields else None)
        if not isinstance(value, _PLAIN):
            raise UnsupportedError(f'"{path or "output"}" is a {type(value).__name__}, which no model takes or gives')
        return Tree("constant", value)

    return visit(example, path), pairs


@dataclass(frozen=True)
class Nesting:
    """How a function's source is called, and what it returns."""

    parameters: Tree
    """A dict by the parameters' names."""
    positional: int
    """How many of those, from the first, may be given by position."""
    results: Tree
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """By parameter: numbers, text, None, and lists and dicts of these."""

    def bind(self, positions: tuple[Any, ...], keywords: Mapping[str, Any]) -> Pairs:
        """A call's tensors by their flat names."""
        names = self.parameters.keys
        if len(positions) == 1 and not keywords and isinstance(given := positions[0], Mapping):
            # One mapping stands for all the inputs, unless it can be the first argument.
            first = self.parameters.children[0] if self.positional else None
            if first is None or first.kind != "dict" or not any(key in given for key in first.keys):
                if given.keys() == set(self.parameters.names()) and given.keys() != set(names):
                    return list(given.items())
                if first is None or first.kind == "tensor" or given.keys() & set(names):
                    positions, keywords = (), given
        if len(positions) > self.positional:
            listed = ", ".join(f'"{name}"' for name in names[: self.positional]) or "none"
            raise InputError(f"{len(positions)} inputs were given, but the model takes {self.positional}: {listed}")
        arguments = dict(zip(names, positions, strict=False))
        if repeated := arguments.keys() & keywords.keys():
            raise InputError(f'input "{min(repeated)}" is given twice')
        pairs: Pairs = []
        self.parameters.flatten({**self.defaults, **arguments, **keywords}, "", pairs)
        return pairs

    def to_json(self) -> str:
        def plain(tree: Tree) -> list[Any]:
            return [tree.kind, tree.value, tree.keys, [plain(child) for child in tree.children]]

        return json.dumps([plain(self.parameters), self.positional, plain(self.results), dict(self.defaults)])

    @staticmethod
    def from_json(text: str | bytes) -> Nesting:
        def tree(kind: Any, value: Any, keys: list[Any], children: list[Any]) -> Tree:
            hashable = tuple(tuple(key) if isinstance(key, list) else key for key in keys)
            return Tree(kind, value, hashable, tuple(tree(*child) for child in children))

        try:
            parameters, positional, results, defaults = json.loads(text)
            return Nesting(tree(*parameters), int(positional), tree(*results), dict(defaults))
        except (ValueError, TypeError, RecursionError) as error:
            raise ModelError(f"the nesting of the model's arguments is damaged: {error}") from None
