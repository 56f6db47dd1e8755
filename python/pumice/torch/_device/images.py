"""Convolutions work with the channels last. An image that goes from one graph to the next stays so."""

from __future__ import annotations

import functools

import torch

from pumice._graph import Value
from pumice._lazy import Cell, Tape
from pumice.torch._device.values import TENSOR, Layout, Signature
from pumice.torch._lowering import Site


def _moved(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return numbers[0], *numbers[2:], numbers[1]


def _channels_last(site: Site, x: Value) -> Value:
    return x.move(1, -1)


@functools.lru_cache(maxsize=1 << 10)
def _moving(dtype: torch.dtype, shape: tuple[int, ...]) -> Signature:
    return Signature(_channels_last, [TENSOR], [Layout(dtype, _moved(shape), ())])


def store_channels_last(tape: Tape, cell: Cell) -> None:
    """Tensors see no change: each becomes a permuted view of the cell's new value."""
    value, layout = cell.value, cell.layout
    if value is None or layout is None or layout[:2] != (value.dtype, value.shape):
        return
    dtype, shape, strides = layout
    (moved,) = tape.record(_moving(dtype, shape), [value])
    assert moved is not None
    moved.channels = value.channels
    cell.replace(value, moved, Layout(dtype, _moved(shape), _moved(strides)))
