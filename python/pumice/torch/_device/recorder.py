"""Records a call of an operator that the table lowers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pumice import _lazy
from pumice.torch import _tensors
from pumice.torch._device import indices, storage
from pumice.torch._device.fallback import is_on_device, mixed_devices, run_on_cpu
from pumice.torch._device.layouts import META_KERNELS, in_memory_format
from pumice.torch._device.session import session
from pumice.torch._device.values import NUMBER, TENSOR, Lazy, Signature
from pumice.torch._lowering import Trait, bind, can_lower, takes_numbers, traits
from pumice.torch._strides import Extent

aten = torch.ops.aten

# A batched matmul may be a part of attention, which must stay in one graph to be fused.
_ANCHORS = (aten.mm.default, aten.addmm.default, aten.convolution.default, aten.convolution_backward.default)


class Recorder(_lazy.Recorder):
    """The device's kernel for one operator. A call like one that it has seen before runs none of these methods."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._schema = operator._schema.arguments
        returns = operator._schema.returns
        pairs = zip(self._schema, takes_numbers(operator), strict=True)
        super().__init__(
            session,
            [(argument.name, argument.default_value, takes_number) for argument, takes_number in pairs],
            torch.get_default_dtype,
            gives_list=len(returns) > 1 or "List" in str(returns[0].type),
            is_random=Trait.RANDOM in traits(operator),
            checks_indices=Trait.CHECKS_INDICES in traits(operator),
            prefers_constants=operator is aten.pow.Tensor_Scalar,
            is_anchor=operator in _ANCHORS,
        )

    def upload(self, tensor: torch.Tensor) -> Lazy:
        return session.upload(tensor)

    def draw_key(self) -> Lazy:
        key = Lazy(torch.int32, (4,))
        key.host = _tensors.random_keys(1)[0]
        return key

    def note_indices(self, arguments: list[Any], result: Lazy) -> None:
        indices.note(self._operator, arguments, result)

    def fall_back(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for argument in bind(self._operator, args, kwargs):
            if isinstance(argument, torch.Tensor) and not (is_on_device(argument) or argument.is_cpu):
                raise mixed_devices(self._operator, argument)
        return run_on_cpu(self._operator, args, kwargs)

    def infer(self, given: list[Any], are_passed: list[bool], prefers_constants: bool) -> Signature | None:
        """Asks PyTorch for the results' layouts. A call that it refuses is left to the CPU, which says why."""
        dtypes: set[torch.dtype] = set()

        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                dtypes.add(value.dtype)
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return torch.device("meta") if isinstance(value, torch.device) else value

        arguments = pytree.tree_map(stand_in, given)
        if not dtypes <= _tensors.NATIVE.keys():
            return None
        try:
            args, kwargs = self._unbind(arguments)
            made = META_KERNELS.get(self._operator, self._operator)(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
            return None
        results = list(made) if isinstance(made, list | tuple) else [made]
        if not can_lower(self._operator, arguments, results):
            return None

        forms = [
            NUMBER if is_passed else _template(value, _is_size(argument.real_type))
            for argument, value, is_passed in zip(self._schema, arguments, are_passed, strict=True)
        ]
        dtypes.update(result.dtype for result in results if result is not None)
        has_fraction = any(form is NUMBER and type(value) is float for form, value in zip(forms, given, strict=True))
        formatted = [None if it is None else in_memory_format(self._operator, arguments, it) for it in results]
        layouts = [None if result is None else storage.dense_layout(result) for result in formatted]
        return Signature(self._operator, forms, layouts, _number_dtype(dtypes, has_fraction), prefers_constants)

    def _unbind(self, arguments: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Keywords that have their defaults are left out, since the schema gives some of those as bare integers."""
        pairs = list(zip(self._schema, arguments, strict=True))
        kwargs = {it.name: value for it, value in pairs if it.kwarg_only and value is not it.default_value}
        return [value for it, value in pairs if not it.kwarg_only], kwargs


def _template(value: Any, is_size: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_template(item, is_size) for item in value]
    return TENSOR if isinstance(value, torch.Tensor) else Extent(value) if is_size and value is not None else value


def _is_size(kind: Any) -> bool:
    return kind.kind() == "SymIntType" or any(map(_is_size, kind.containedTypes()))


def _number_dtype(dtypes: set[torch.dtype], has_fraction: bool) -> torch.dtype:
    if torch.float64 in dtypes:
        return torch.float64
    if any(dtype.is_floating_point for dtype in dtypes):
        return torch.float32
    return (
        torch.float64 if has_fraction and torch.bool not in dtypes else torch.float32 if has_fraction else torch.int64
    )
