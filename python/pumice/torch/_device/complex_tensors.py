"""Complex tensors on the device. Their cells hold reals, and operators are recorded on their `view_as_real`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pumice.torch._device import storage
from pumice.torch._device.dispatch import KERNELS, assign, kernel
from pumice.torch._device.fallback import ALTERNATIVES, is_on_device, run_on_cpu
from pumice.torch._device.own_operators import record_own
from pumice.torch._lowering import LOWERINGS, bind
from pumice.torch._lowering.pairs import COMPLEX_LOWERINGS, gives_complex, is_complex, map_complex, on_pairs
from pumice.torch._lowering.table import operator_named
from pumice.torch._tensors import NATIVE

aten = torch.ops.aten

_COMPLEX_ONLY = [*map(operator_named, ["_conj_physical", "_fft_c2c", "_fft_c2r", "_fft_r2c", "complex", "polar"])]


def _pairs(z: Tensor) -> Tensor:
    """Matmuls are handed lazy conjugates, which other operators get resolved."""
    return storage.as_reals(storage.from_host(z) if z.is_cpu and z.dim() == 0 else z.resolve_conj())


def _record(operator: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(operator, args, kwargs)
    if operator not in _COMPLEX_ONLY and not is_complex(arguments):
        return NotImplemented
    results = record_own(on_pairs(operator, arguments), *map_complex(_pairs, args), **kwargs)
    if results is None:
        return NotImplemented
    (result,) = results
    return storage.as_complex(result) if gives_complex(operator, arguments) else result


for _operator in [*COMPLEX_LOWERINGS.keys() & LOWERINGS.keys(), *_COMPLEX_ONLY]:
    ALTERNATIVES[_operator] = functools.partial(_record, _operator)


def _record_or_fall_back(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return run_on_cpu(operator, args, kwargs)


KERNELS.update({operator: functools.partial(_record_or_fall_back, operator) for operator in _COMPLEX_ONLY})


def can_copy(destination: Tensor, source: Tensor) -> bool:
    """Whether `copy` serves. The destination is on the device."""
    is_lazy_or_complex = is_on_device(source) and (source.is_complex() or source.is_neg())
    has_pairs = all(x.dtype.to_real() in NATIVE for x in (destination, source))
    return (destination.is_complex() or is_lazy_or_complex) and has_pairs and not destination.is_neg()


def _stored(z: Tensor) -> Tensor:
    """What a lazy conjugate's memory holds."""
    return z.conj() if z.is_conj() else z


def copy(destination: Tensor, source: Tensor) -> Tensor:
    """PyTorch leaves it to this operator to resolve lazy conjugates and negations."""
    if not is_on_device(source):
        source = storage.from_host(source.to("cpu", destination.dtype).resolve_neg().expand(destination.shape))
    if source.is_neg():
        source = -source._neg_view()
    if source.is_complex() != destination.is_complex():
        source = _record(aten._to_copy.default, source, dtype=destination.dtype)
    if source.is_conj() != destination.is_conj():
        source = _record(aten._conj_physical.default, _stored(source))
    assign(storage.as_reals(_stored(destination)), storage.read(storage.as_reals(_stored(source))))
    return destination


@kernel("conj_physical.out")
def conjugate_into(z: Tensor, out: Tensor) -> Tensor:
    return storage.resize(out, z.shape).copy_(z.conj())


@kernel("conj_physical_")
def conjugate_in_place(z: Tensor) -> Tensor:
    return z.copy_(z.conj())
