"""Records a call of an operator that the table lowers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pumice.torch import _strides, _tensors
from pumice.torch._device import indices, storage
from pumice.torch._device.fallback import mixed_devices, run_on_cpu
from pumice.torch._device.layers import META_KERNELS
from pumice.torch._device.session import session
from pumice.torch._device.values import NUMBER, TENSOR, Layout, Lazy, Signature
from pumice.torch._lowering import Trait, bind, can_lower, takes_numbers, traits
from pumice.torch._strides import Extent

aten = torch.ops.aten

_MAX_SIGNATURES = 1 << 12
# Larger numbers are masks, which the attention pass wants to see.
_MAX_PASSED_NUMBER = 1e18


def _is_passable(number: Any) -> bool:
    return (
        type(number) in (int, float)
        and abs(number) < _MAX_PASSED_NUMBER
        and (number != 0 or math.copysign(1, number) > 0)
    )


def _holds_scores(value: Lazy) -> bool:
    """Whether it is a batched matmul, or a view of one."""
    while value.call and value.call.signature.form.operator is _strides.read:
        value = value.call.inputs[0]
    return value.call is not None and value.call.signature.form.operator is aten.bmm.default


class Recorder:
    """The device's kernel for one operator."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._schema = operator._schema.arguments
        self._is_random = Trait.RANDOM in traits(operator)
        self._checks_indices = Trait.CHECKS_INDICES in traits(operator)
        self._gives_list = len(operator._schema.returns) > 1 or "List" in str(operator._schema.returns[0].type)
        self._takes_number = takes_numbers(operator)
        self._lists_integers = [str(argument.type) == "List[int]" for argument in self._schema]
        self._defaults = [argument.default_value for argument in self._schema]
        self._signatures: dict[tuple[Any, ...], Signature | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorded = self.record(args, kwargs)
        if recorded is None:
            return run_on_cpu(self._operator, args, kwargs)
        tensors = [layout and storage.allocate(layout, value) for layout, value in zip(*recorded, strict=True)]
        return tuple(tensors) if self._gives_list else tensors[0]

    def record(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Layout | None], list[Lazy | None]] | None:
        """Gives nothing if this use of the operator cannot be lowered."""
        arguments = bind(self._operator, args, kwargs)
        inputs: list[Lazy] = []
        numbers: list[float] = []
        described = []
        for place, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                described.append(self._describe_tensor(argument, inputs, may_be_on_host=False))
            elif argument is None:
                described.append(None)
            elif self._lists_integers[place] and type(argument) is list:
                described.append(tuple(argument))
            elif self._passes(place, argument):
                numbers.append(argument)
                described.append(type(argument))
            else:
                described.append(self._describe(argument, inputs))
        prefers_constants = bool(numbers and inputs) and (
            self._operator is aten.pow.Tensor_Scalar or _holds_scores(inputs[0])
        )
        key = (*described, prefers_constants, torch.get_default_dtype())
        try:
            signature = self._signatures[key]
        except KeyError:
            if len(self._signatures) >= _MAX_SIGNATURES:
                self._signatures.clear()
            signature = self._signatures[key] = self._infer(args, kwargs, described, prefers_constants)
        if signature is None:
            return None
        if self._is_random:
            inputs.append(session.upload(_tensors.random_keys(1)[0]))
        results = session.record(signature, inputs, numbers)
        if self._checks_indices and results[0]:
            indices.note(self._operator, results[0])
        return signature.layouts, results

    def _passes(self, place: int, argument: Any) -> bool:
        """Whether it is a number that travels with each call, so that another one compiles nothing."""
        is_default = type(argument) is int and argument == self._defaults[place]
        return self._takes_number[place] and not is_default and _is_passable(argument)

    def _describe_tensor(self, tensor: torch.Tensor, inputs: list[Lazy], may_be_on_host: bool) -> Any:
        layout = tensor.dtype, tensor.shape, tensor.stride()
        if tensor.device == storage.DEVICE:
            inputs.append(storage.read_as(tensor, layout))
        elif tensor.is_cpu and (may_be_on_host or tensor.dim() == 0):
            inputs.append(session.upload(tensor))
        else:
            raise mixed_devices(self._operator, tensor)
        return layout

    def _describe(self, argument: Any, inputs: list[Lazy]) -> Any:
        if isinstance(argument, torch.Tensor):
            return self._describe_tensor(argument, inputs, may_be_on_host=self._checks_indices)
        if isinstance(argument, list | tuple):
            return tuple([self._describe(item, inputs) for item in argument])
        if isinstance(argument, torch.Generator):
            return "a generator"
        return repr(argument) if type(argument) in (bool, float) else argument

    def _infer(
        self, args: Sequence[Any], kwargs: dict[str, Any], described: list[Any], prefers_constants: bool
    ) -> Signature | None:
        """Asks PyTorch for the results' layouts. A call that it refuses is left to the CPU, which says why."""

        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return torch.device("meta") if isinstance(value, torch.device) else value

        args, kwargs = pytree.tree_map(stand_in, (args, kwargs))
        try:
            made = META_KERNELS.get(self._operator, self._operator)(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
            return None
        results = list(made) if isinstance(made, list | tuple) else [made]
        arguments = bind(self._operator, args, kwargs)
        if not can_lower(self._operator, arguments, results):
            return None

        def template(value: Any, is_size: bool) -> Any:
            if isinstance(value, list | tuple):
                return [template(item, is_size) for item in value]
            return (
                TENSOR if isinstance(value, torch.Tensor) else Extent(value) if is_size and value is not None else value
            )

        forms = [
            NUMBER if description in (int, float) else template(value, _is_size(argument.real_type))
            for argument, value, description in zip(self._schema, arguments, described, strict=True)
        ]
        dtypes = {x.dtype for x in pytree.tree_leaves((arguments, results)) if isinstance(x, torch.Tensor)}
        layouts = [None if result is None else storage.dense_layout(result) for result in results]
        return Signature(self._operator, forms, layouts, _number_dtype(dtypes, float in described), prefers_constants)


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
