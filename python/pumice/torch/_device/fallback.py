"""Runs an operator that cannot be lowered on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pumice._errors import UnsupportedError
from pumice.torch._counters import counters
from pumice.torch._device import storage
from pumice.torch._device.session import session
from pumice.torch._lowering import bind

# Statistics that these change although their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")

ALTERNATIVES: dict[Any, Callable[..., Any]] = {}
"""Kernels that are tried first, for the uses of an operator that cannot be recorded as they are."""


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device == storage.DEVICE


def mixed_devices(operator: Any, stranger: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {operator} got {storage.DEVICE} and {stranger.device}"
    )


def run_on_cpu(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if operator in ALTERNATIVES and (results := ALTERNATIVES[operator](*args, **kwargs)) is not NotImplemented:
        return results
    if operator.is_view:
        raise UnsupportedError(f'the device "pumice" does not have the view {operator}')
    copies: dict[int, torch.Tensor] = {}

    def to_host(value: Any) -> Any:
        if is_on_device(value):
            if id(value) not in copies:
                copies[id(value)] = storage.to_host(value).clone()
            return copies[id(value)]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    arguments = list(zip(operator._schema.arguments, bind(operator, args, kwargs), strict=True))
    for argument, value in arguments:
        for tensor in pytree.tree_leaves(value) if "Optional[Tensor]]" not in str(argument.type) else ():
            is_stranger = isinstance(tensor, torch.Tensor) and not is_on_device(tensor) and tensor.dim() > 0
            if is_stranger and not argument.name.endswith("lengths"):
                raise mixed_devices(operator, tensor)
    host_args, host_kwargs = pytree.tree_map(to_host, (args, kwargs))
    results = operator(*host_args, **host_kwargs)
    counters.count_fallback(operator)

    originals = {}
    for argument, value in arguments:
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES:
            for tensor in filter(is_on_device, pytree.tree_leaves(value)):
                copy = copies[id(tensor)]
                storage.write(storage.resize(tensor, copy.shape), session.upload(copy))
                originals[id(copy)] = tensor

    def to_device(result: torch.Tensor) -> torch.Tensor:
        if result.layout is not torch.strided:
            raise UnsupportedError(f'{operator} gives a sparse tensor, which the device "pumice" does not have')
        return originals[id(result)] if id(result) in originals else storage.from_host(result)

    return pytree.tree_map_only(torch.Tensor, to_device, results)
