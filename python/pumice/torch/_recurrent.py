"""ATen's recurrent layers and packed sequences, as a few operators however long the sequence is.

The device has these as its kernels, and tracing puts them in the place of `torch.lstm` and its kin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from pumice.torch import _tensors
from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten

_CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _needs_plain_operators(x: Tensor) -> bool:
    """Ours have no rules for torch.func or forward-mode differentiation."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transformed or x.dtype not in _tensors.NATIVE or any(size == 0 for size in x.shape)


def _advance(cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    biases = weights[2:4] if len(weights) > 3 else (None, None)
    given, recalled = linear(x, weights[0], biases[0]), linear(states[0], weights[1], biases[1])
    if cell == "lstm":
        admit, forget, candidate, show = (given + recalled).chunk(4, -1)
        memory = forget.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * memory.tanh()
        return [linear(hidden, weights[-1]) if len(weights) % 2 else hidden, memory]
    if cell == "gru":
        reset, update, _ = (given + recalled).sigmoid().chunk(3, -1)
        candidate = (given.chunk(3, -1)[2] + reset * recalled.chunk(3, -1)[2]).tanh()
        return [(1 - update) * candidate + update * states[0]]
    return [getattr(given + recalled, cell)()]


def _step_by_step(
    cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], is_live: Tensor | None
) -> list[Tensor]:
    """The layer from ATen's operators, which have derivatives of any order."""
    count, by_direction = len(weights) // len(states[0]), []
    for direction in range(len(states[0])):
        now, outputs = [it[direction] for it in states], {}
        for step in reversed(range(len(x))) if direction else range(len(x)):
            new = _advance(cell, x[step], now, weights[direction * count : (direction + 1) * count])
            outputs[step] = new[0]
            if is_live is not None:
                outputs[step] = new[0].where(is_live[step, :, None], 0)
                new = [it.where(is_live[step, :, None], old) for it, old in zip(new, now, strict=True)]
            now = new
        by_direction.append([torch.stack([outputs[step] for step in range(len(x))]), *now])
    output, *last = zip(*by_direction, strict=True)
    return [torch.cat(output, 2), *map(torch.stack, last)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: str, is_live: Tensor | None, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        count = 2 if cell == "lstm" else 1
        results = torch.ops.pumice.recurrent_layer.default(cell, x, rest[:count], rest[count:], is_live, True)
        ctx.cell, ctx.state_count, ctx.input_count = cell, count, 1 + len(rest)
        # The user may change the output in place, as `ReLU(inplace=True)` does. A copy costs the device nothing.
        ctx.save_for_backward(is_live, x, *rest, results[0], *results[1 + count :])
        return results[0].clone(), *results[1 : 1 + count]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        is_live, *tensors = ctx.saved_tensors
        inputs, (output, *saved) = tensors[: ctx.input_count], tensors[ctx.input_count :]
        if not torch.is_grad_enabled():
            layer = ctx.cell, inputs[0], inputs[1 : 1 + ctx.state_count], inputs[1 + ctx.state_count :], is_live
            return None, None, *torch.ops.pumice.recurrent_layer_backward.default(*layer, output, saved, gradients)
        # Views keep apart the gradients of one tensor that is passed twice.
        x, *rest = inputs = [it.view_as(it) for it in inputs]
        results = _step_by_step(ctx.cell, x, rest[: ctx.state_count], rest[ctx.state_count :], is_live)
        found = iter(torch.autograd.grad(results, [it for it in inputs if it.requires_grad], gradients, True, True))
        return None, None, *(next(found) if it.requires_grad else None for it in inputs)


def _check(cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    if x.dim() != 3 or any(it.dim() != 3 for it in states) or len(states) != (2 if cell == "lstm" else 1):
        raise RuntimeError(f"the input {[*x.shape]} and states {[[*it.shape] for it in states]} do not suit a {cell}")
    if x.shape[0] == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    directions, size, hidden = states[0].shape[0], states[0].shape[2], states[-1].shape[2]
    count, sums = len(weights) // directions, _GATES[cell] * hidden
    of_weights = [(sums, x.shape[2]), (sums, size), *[(sums,)] * (2 * (count > 3)), *[(size, hidden)] * (count % 2)]
    of_states = [(directions, x.shape[1], size if count % 2 else hidden), (directions, x.shape[1], hidden)]
    for kind, tensors, shapes in (("state", states, of_states), ("weight", weights, of_weights * directions)):
        for tensor, shape in zip(tensors, shapes, strict=False):
            if tensor.shape != shape:
                raise RuntimeError(f"for the input {[*x.shape]}, a {kind} must be {[*shape]}, not {[*tensor.shape]}")
            if tensor.dtype is not x.dtype:
                raise RuntimeError(f"the input is {x.dtype}, but a {kind} of the layer is {tensor.dtype}")


def _run_layer(
    cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], is_live: Tensor | None = None
) -> Sequence[Tensor]:
    if torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        x, states, weights = x.to(dtype), [it.to(dtype) for it in states], [it.to(dtype) for it in weights]
    _check(cell, x, states, weights)
    if _needs_plain_operators(x):
        return _step_by_step(cell, x, states, weights, is_live)
    trains = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    if trains and any(it.requires_grad for it in (x, *states, *weights)):
        return _Layer.apply(cell, is_live, x, *states, *weights)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.pumice.recurrent_layer.default(cell, x, states, weights, is_live, False)


def _run_layers(
    cell: str,
    x: Tensor,
    is_live: Tensor | None,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    trains: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else initial
    directions, count, last = 1 + is_bidirectional, len(weights) // layers, []
    if any(it.shape[0] != layers * directions for it in states) or count // directions // 2 != 1 + has_biases:
        raise RuntimeError(f"the states or the weights are not those of {layers} layers of {directions} directions")
    for layer in range(layers):
        if layer and trains and dropout:
            x = torch.dropout(x, dropout, True)
        own = states if layers == 1 else [it.narrow(0, layer * directions, directions) for it in states]
        x, *final = _run_layer(cell, x, own, weights[layer * count : (layer + 1) * count], is_live)
        last.append(final)
    return x, *(parts[0] if layers == 1 else torch.cat(parts) for parts in zip(*last, strict=True))


def _on_padded(cell: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *rest, batch_first = arguments
    output, *last = _run_layers(cell, x.transpose(0, 1) if batch_first else x, None, *rest)
    return output.transpose(0, 1) if batch_first else output, *last


def _on_packed(cell: str, data: Tensor, batch_sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, _ = aten._pad_packed_sequence(_row_numbers(len(data)), batch_sizes, False, -1, -1)
    output, *last = _run_layers(cell, _take_rows(data, rows), (rows >= 0).to(data.device), *rest)
    return _take_rows(output.flatten(0, 1), _inverted(rows, len(data))), *last


def _one_step(cell: str, x: Tensor, initial: Tensor | Sequence[Tensor], *given: Tensor | None) -> Any:
    weights = [it for it in given if it is not None]
    if len(weights) == 3:  # it has only one of the biases, and they differ in a GRU
        weights = [torch.zeros_like(weights[2]) if it is None else it for it in (*given, None)[:4]]
    states = [it[None] for it in ([initial] if isinstance(initial, Tensor) else initial)]
    _, *last = _run_layer(cell, x[None], states, weights)
    # Unlike a view of one of a function's several results, a copy may be changed in place.
    return last[0][0].clone() if len(last) == 1 else tuple(it[0].clone() for it in last)


def _row_numbers(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu")


def _inverted(rows: Tensor, count: int) -> Tensor:
    """For each of `count` rows, its place in `rows`, or -1."""
    places = rows.new_full([count + 1], -1)
    places[rows.flatten()] = _row_numbers(rows.numel())
    return places[:count]


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.count = rows, len(x)
        return torch.ops.pumice.take_rows.default(x, rows.to(x.device))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _take_rows(gradient.flatten(0, ctx.rows.dim() - 1), _inverted(ctx.rows, ctx.count)), None


def _take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`rows` are on the host, and distinct but for -1, which stands for zeros."""
    if _needs_plain_operators(x):
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[rows]
    return _TakeRows.apply(x, rows)


# ATen's own two copy a block for each length that occurs, so no two batches would share a graph. Here they move the
# rows' numbers, on the CPU, and the device gathers by those.


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if x.dim() < 2 or x.numel() == 0:
        raise RuntimeError("Cannot pack empty tensors.")
    numbers = _row_numbers(x.shape[0] * x.shape[1]).view(x.shape[:2])
    rows, batch_sizes = aten._pack_padded_sequence(numbers, lengths, batch_first)
    return _take_rows(x.flatten(0, 1), rows), batch_sizes


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, length: int) -> tuple[Tensor, Tensor]:
    rows, lengths = aten._pad_packed_sequence(_row_numbers(len(data)), batch_sizes, batch_first, -1, length)
    padded = _take_rows(data, rows)
    if padding != 0:
        padded = padded.masked_fill((rows < 0).view(*rows.shape, *[1] * (data.dim() - 1)).to(data.device), padding)
    return padded, lengths


def layer_decompositions() -> dict[Any, Callable[..., Any]]:
    return {operator_named(f"{name}.input"): functools.partial(_on_padded, cell) for name, cell in _CELLS.items()}


def kernels() -> dict[Any, Callable[..., Any]]:
    """They take the place of ATen's both above autograd and below it."""
    return {
        **layer_decompositions(),
        **{operator_named(f"{name}.data"): functools.partial(_on_packed, cell) for name, cell in _CELLS.items()},
        aten.lstm_cell.default: functools.partial(_one_step, "lstm"),
        aten.gru_cell.default: functools.partial(_one_step, "gru"),
        aten._pack_padded_sequence.default: _pack,
        aten._pad_packed_sequence.default: _pad,
    }


_CELL_OF_FUNCTION = {getattr(torch, name): cell for name, cell in _CELLS.items()}


class LayersAsLoops(TorchFunctionMode):
    """For tracing, which would unroll a layer, and so fix its length."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in _CELL_OF_FUNCTION and len(args) == 9 and isinstance(args[3], bool):  # not a packed sequence
            return _on_padded(_CELL_OF_FUNCTION[function], *args)
        return function(*args, **(kwargs or {}))
