"""Chooses how the device runs each operator."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pumice.torch._device import indices, storage
from pumice.torch._device.fallback import is_on_device, mixed_devices, run_on_cpu
from pumice.torch._device.layouts import in_memory_format
from pumice.torch._device.recorder import Recorder
from pumice.torch._device.session import session
from pumice.torch._lowering import LOWERINGS, bind, decompositions
from pumice.torch._lowering.pairs import is_complex
from pumice.torch._lowering.table import Lowering, operator_named

aten = torch.ops.aten

Kernel = Callable[..., Any]
KERNELS: dict[Any, Kernel] = {}
"""Those that are written for the device."""
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
_NUMBER_TYPES = frozenset([bool, int, float, complex])


def kernel(names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        KERNELS.update(dict.fromkeys(map(operator_named, names.split()), function))
        return function

    return register


recorder_for = functools.cache(Recorder)


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.operators: list[Any] = []


_decomposing = _Decomposing()


def _decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    # Some decompositions rightly call their own operator once more, on simpler arguments.
    if _decomposing.operators.count(operator) > 1:
        return run_on_cpu(operator, args, kwargs)
    _decomposing.operators.append(operator)
    try:
        with indices.Blame(operator):
            results = decompositions()[operator](*args, **kwargs)
    finally:
        _decomposing.operators.pop()
    if results is NotImplemented:
        return run_on_cpu(operator, args, kwargs)

    def own(result: Any) -> Any:  # it may be a view of an argument, which the operator's result is not
        if not is_on_device(result):
            return result
        if result.is_complex():
            return result.clone()
        return storage.allocate(storage.dense_layout(in_memory_format(operator, args, result)), storage.read(result))

    return type(results)(map(own, results)) if type(results) in (list, tuple) else own(results)


def _functional_kernel(operator: Any) -> Kernel | None:
    if operator in KERNELS:
        return KERNELS[operator]
    if operator in LOWERINGS:
        return indices.checked_on_host(operator, recorder_for(operator))
    if operator in decompositions() and not operator._schema.is_mutable and not operator.is_view:
        return indices.checked_on_host(operator, functools.partial(_decompose, operator))
    return None


def _inputs_of(operator: Any) -> list[tuple[str, str]]:
    arguments = [argument for argument in operator._schema.arguments if not argument.is_out]
    is_factory = any(argument.name == "layout" for argument in arguments)
    return [(it.name, str(it.type)) for it in arguments if not (is_factory and it.name in _OPTIONS)]


def _functional_twins(operator: Any) -> list[Any]:
    """The overloads that return what this one writes."""
    name = operator._schema.name.partition("::")[2]
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packets = [getattr(aten, it) for it in (name, f"{name}_functional") if hasattr(aten, it)]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [twin for twin in overloads if not twin._schema.is_mutable and _inputs_of(twin) == _inputs_of(operator)]


def assign(destination: torch.Tensor, value: Any) -> None:
    if session.try_to_replace(destination, value):
        return
    if 0 in destination.stride() and any(
        n > 1 and not s for n, s in zip(destination.shape, destination.stride(), strict=True)
    ):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    storage.write(destination, storage.convert(value, destination.dtype, tuple(destination.shape)))


class _Writer:
    """Runs an in-place or out= operator as its functional twin and a write."""

    def __init__(self, operator: Any, twin: Any, functional: Kernel) -> None:
        self._operator = operator
        self._functional = functional
        self._outs = [argument.name for argument in operator._schema.arguments if argument.is_out]
        self._positional = sum(not argument.kwarg_only for argument in operator._schema.arguments)
        self._is_factory = any(argument.name == "layout" for argument in twin._schema.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        destinations, given, options = args[:1], args, kwargs
        if self._outs:
            destinations = tuple(kwargs[name] for name in self._outs)
            options = {name: value for name, value in kwargs.items() if name not in self._outs}
        if len(args) < self._positional:
            given = tuple(bind(self._operator, args, kwargs)[: self._positional])
        if self._is_factory:
            options = options | {"dtype": destinations[0].dtype, "device": storage.DEVICE}
        write: Kernel = assign
        results = None if destinations[0].is_complex() else self._compute(given, options)
        if results and len(destinations) == 1 and session.try_to_replace(destinations[0], results[0]):
            return destinations[0]
        if results is None and is_complex([*given, *destinations]):  # these results are tensors, not values
            made = self._functional(*given, **options)
            results, write = list(made) if isinstance(made, list | tuple) else [made], KERNELS[aten.copy_.default]
        if results is None:
            return run_on_cpu(self._operator, args, kwargs)
        for destination, value in zip(destinations, results, strict=True):
            if destination.device != storage.DEVICE:
                raise mixed_devices(self._operator, destination)
            if value.dtype is not destination.dtype and not torch.can_cast(value.dtype, destination.dtype):
                raise RuntimeError(
                    f"result type {value.dtype} can't be cast to the desired output type {destination.dtype}"
                )
            if destination.shape != value.shape:
                if not self._outs:
                    raise RuntimeError(f"{self._operator} gives the shape {[*value.shape]}, not {[*destination.shape]}")
                storage.resize(destination, value.shape)
            write(destination, value)
        return destinations[0] if len(destinations) == 1 else destinations

    def _compute(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        if isinstance(self._functional, Recorder):
            recorded = self._functional.record(args, kwargs)
            return recorded and recorded[1]
        made = self._functional(*args, **kwargs)
        tensors = made if isinstance(made, list | tuple) else [made]
        return [storage.read(x) if is_on_device(x) else session.upload(x) for x in tensors]


def _choose(operator: Any) -> Kernel:
    if functional := _functional_kernel(operator):
        return functional
    written = [argument for argument in operator._schema.arguments if argument.alias_info]
    is_plain = all(str(it.type) == "Tensor" and (it.is_out or it.name == "self") for it in written)
    if operator.namespace == "aten" and operator._schema.is_mutable and is_plain:
        for twin in _functional_twins(operator):
            if functional := _functional_kernel(twin):
                return _Writer(operator, twin, functional)
    return lambda *args, **kwargs: run_on_cpu(operator, args, kwargs)


def _wrap_numbers(args: Sequence[Any], places: list[int]) -> list[Any]:
    given = [place for place in places if place < len(args)]
    numbers = [place for place in given if type(args[place]) in _NUMBER_TYPES]
    beside = next(args[place] for place in reversed(given) if place not in numbers)
    return [
        torch.tensor(it, dtype=torch.result_type(beside, it), device="cpu") if place in numbers else it
        for place, it in enumerate(args)
    ]


@functools.cache
def kernel_for(operator: Any) -> Kernel:
    chosen = _choose(operator)
    places = [place for place, argument in enumerate(operator._schema.arguments) if str(argument.type) == "Tensor"]
    if len(places) < 2 or torch._C._should_allow_numbers_as_tensors(operator._schema.name.partition("::")[2]):
        return chosen

    # A number that PyTorch has wrapped as a tensor arrives as a number, which most operators would not take back.
    def with_numbers_wrapped(*args: Any, **kwargs: Any) -> Any:
        for place in places:
            if place < len(args) and type(args[place]) in _NUMBER_TYPES:
                return chosen(*_wrap_numbers(args, places), **kwargs)
        return chosen(*args, **kwargs)

    return with_numbers_wrapped
