"""Operators for one layer of an LSTM, a GRU or an RNN over a whole sequence, and their lowerings to one loop each.

ATen has these only as composites, which repeat their work for each step. `pumice.torch._recurrent` calls ours instead.

    x        [steps, batch, features]
    states   the hidden state and then an LSTM's memory, each [directions, batch, size]
    weights  as nn.LSTM lists them. For each direction: those of x and of the hidden state, perhaps the biases of both,
             and perhaps a projection
    is_live  bool [steps, batch], for packed sequences

The layer gives its output and its last states, and then, if it `saves`, what its backward pass needs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pumice import _graph
from pumice._graph import Cell, Value
from pumice._native import DType
from pumice.torch._lowering.table import Site, lowers

_LAYER = "str cell, Tensor x, Tensor[] states, Tensor[] weights, Tensor? is_live"
_library = torch.library.Library("pumice", "FRAGMENT")
_library.define(f"recurrent_layer({_LAYER}, bool saves) -> Tensor[]")
_library.define(f"recurrent_layer_backward({_LAYER}, Tensor output, Tensor[] saved, Tensor[] gradients) -> Tensor[]")
_library.define("take_rows(Tensor x, Tensor rows) -> Tensor")


def _layer_shapes(
    cell: str, x: Tensor, states: list[Tensor], weights: list[Tensor], is_live: Tensor | None, saves: bool
) -> list[Tensor]:
    directions, batch, size = states[0].shape
    results = [x.new_empty(x.shape[0], batch, directions * size), *(x.new_empty(it.shape) for it in states)]
    if saves and cell in ("lstm", "gru"):
        wide, sums = torch.promote_types(x.dtype, torch.float32), weights[0].shape[0]
        saved = [(sums, wide), (states[-1].shape[2], wide)] if cell == "lstm" else [(sums, x.dtype), (sums, wide)]
        results += [x.new_empty(x.shape[0], directions, batch, width, dtype=dtype) for width, dtype in saved]
    return results


def _gradient_shapes(cell: str, x: Tensor, states: list[Tensor], weights: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(it.shape) for it in (x, *states, *weights)]


def _rows_shape(x: Tensor, rows: Tensor) -> Tensor:
    return x.new_empty(*rows.shape, *x.shape[1:])


torch.library.register_fake("pumice::recurrent_layer", _layer_shapes, lib=_library)
torch.library.register_fake("pumice::recurrent_layer_backward", _gradient_shapes, lib=_library)
torch.library.register_fake("pumice::take_rows", _rows_shape, lib=_library)


def _stack(parts: Sequence[Value]) -> Value:
    return _graph.concat([part.along(1, part.rank + 1) for part in parts], 0)


def _unstack(x: Value) -> list[Value]:
    return [x.narrow(0, place, 1).without([0]) for place in range(x.shape[0])]


def _side_by_side(sequences: Sequence[Value]) -> Value:
    """[steps, batch, size] for each direction -> [steps, directions, batch, size], with the second reversed."""
    return _stack([_graph.reverse(x, 0) if place else x for place, x in enumerate(sequences)]).move(0, 1)


def _apart(x: Value) -> list[Value]:
    return [_graph.reverse(part, 0) if place else part for place, part in enumerate(_unstack(x.move(1, 0)))]


def _for_all_steps(x: Value, weights: Value) -> Value:
    """[steps, directions, batch, K] times [directions, K, N], as one GEMM."""
    steps, _, batch, _ = x.shape
    return (x.move(1, 0).replace_axes(1, 3, [steps * batch]) @ weights).replace_axes(1, 2, [steps, batch]).move(0, 1)


class _Layer:
    """A layer's arguments, with its directions stacked so that they share each kernel."""

    def __init__(self, x: Value, states: list[Value], weights: list[Value], is_live: Value | None) -> None:
        self.directions = int(states[0].shape[0])
        count = len(weights) // self.directions
        stacked = [_stack(weights[place::count]) for place in range(count)]
        self.has_biases = count > 3
        no_bias = x.builder.full(stacked[0].shape[:2], 0, x.dtype)
        self.input_bias, bias = (it.replace_axes(1, 1, [1]) for it in (stacked[2:4] if count > 3 else [no_bias] * 2))
        self.input_weights = stacked[0]
        self.weights = [stacked[1].move(1, 2), bias, *([stacked[-1].move(1, 2)] if count % 2 else [])]
        self.x = _side_by_side([x] * self.directions)
        self.is_live = None if is_live is None else _side_by_side([is_live.along(0, 3)] * self.directions)

    def by_direction(self, output: Value) -> Value:
        return _side_by_side(_graph.split_evenly(output, 2, self.directions))


@lowers("pumice::recurrent_layer")
def recurrent_layer(
    site: Site, cell: str, x: Value, states: list[Value], weights: list[Value], is_live: Value | None, saves: bool
) -> list[Value]:
    layer = _Layer(x, states, weights, is_live)
    inputs = _for_all_steps(layer.x, layer.input_weights.move(1, 2)) + layer.input_bias
    outputs, last, saved = _graph.recurrent_layer(Cell[cell], layer.weights, layer.is_live, inputs, states, saves)
    return [_graph.concat(_apart(outputs), 2), *last, *saved]


@lowers("pumice::recurrent_layer_backward")
def recurrent_layer_backward(
    site: Site,
    cell: str,
    x: Value,
    states: list[Value],
    weights: list[Value],
    is_live: Value | None,
    output: Value,
    saved: list[Value],
    gradients: list[Value],
) -> list[Value]:
    """From the gradients of the output and the last states, those of x, the states and the weights."""
    layer = _Layer(x, states, weights, is_live)
    outputs, of_outputs = layer.by_direction(output), layer.by_direction(gradients[0])
    of_inputs, of_states, (of_hidden_weights, of_bias, *of_projection) = _graph.recurrent_layer_gradients(
        Cell[cell], layer.weights, layer.is_live, states, outputs, saved, of_outputs, gradients[1:]
    )
    of_x, *from_reverse = _apart(_for_all_steps(of_inputs, layer.input_weights))
    of_weights = [_graph.sum_outer_products(of_inputs, layer.x), of_hidden_weights.move(1, 2)]
    if layer.has_biases:
        of_input_bias = of_inputs.widen().sum([0, 2]).without([0]) if cell == "gru" else of_bias
        of_weights += [of_input_bias.without([1]), of_bias.without([1])]
    of_weights += [it.move(1, 2) for it in of_projection]
    in_order = [part for direction in zip(*map(_unstack, of_weights), strict=True) for part in direction]
    return [sum(from_reverse, of_x), *of_states, *in_order]


@lowers("pumice::take_rows")
def take_rows(site: Site, x: Value, rows: Value) -> Value:
    """A row of -1 is zeros. No other is out of range, so unlike `index_select` this leaves nothing to check."""
    taken = _graph.clamped_gather(x, rows.to(DType.i32).maximum(0), 0)
    return (rows >= 0).along(0, taken.rank).select(taken, 0)
