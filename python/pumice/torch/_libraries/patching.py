"""Changing another package's module, whether it has been imported yet or not."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

Adapter: TypeAlias = Callable[[Any], None]

_logger = logging.getLogger("pumice")


def _adapt(adapter: Adapter, module: ModuleType) -> None:
    try:
        adapter(module)
    except (AttributeError, ImportError, KeyError) as error:  # the library must go on working, on other devices
        _logger.warning('this version of %s cannot be told of the device "pumice": %r', module.__name__, error)


class _AdaptingLoader:
    def __init__(self, loader: Any, adapter: Adapter) -> None:
        self._loader = loader
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(self._adapter, module)


class _Finder:
    def __init__(self, adapters: Mapping[str, Adapter]) -> None:
        self._adapters = adapters

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._adapters:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _AdaptingLoader(spec.loader, self._adapters[name])  # type: ignore[assignment]
        return spec


def when_imported(adapters: Mapping[str, Adapter]) -> None:
    """Calls each adapter with the module of its name: now, or at the end of that module's import."""
    imported = [name for name in adapters if sys.modules.get(name)]
    sys.meta_path.insert(0, _Finder(adapters))
    for name in imported:
        _adapt(adapters[name], sys.modules[name])


def rebind(replacements: Mapping[Any, Any]) -> None:
    """Replaces these objects in every module that has them, as after `from somewhere import it`."""
    by_identity = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module would load at any other look
            names.update({name: by_identity[id(it)] for name, it in list(names.items()) if id(it) in by_identity})


def around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method by the decorated function, which gets the original before its other arguments."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return replace
