"""Connectionist temporal classification (Graves et al., 2006): its loss and its gradient, each as one loop over time.

A target of n labels has 2n + 1 states: its labels, with a blank before, between and after them. A path stays in its
state, goes to the next, or skips a blank between labels that differ. All probabilities are logarithms.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from pumice import _graph
from pumice._graph import Builder, Combine, Value
from pumice.torch._builder import Size, constant
from pumice.torch._lowering.reductions import log_add_exp
from pumice.torch._lowering.table import Site, Trait, lowers


def sequence_table(target_shape: Sequence[Size], frames: Sequence[int], labels: Sequence[int]) -> torch.Tensor:
    """Three rows: each sequence's number of frames, its number of labels, and where those start among all targets."""
    steps = labels if len(target_shape) == 1 else [int(target_shape[1])] * len(labels)
    return torch.tensor([frames, labels, [0, *itertools.accumulate(steps)][:-1]], dtype=torch.int32, device="cpu")


def _shifted(x: Value, by: int) -> Value:
    """Each state gets the value of the one that is `by` before it."""
    source = x.builder.iota(x.shape[-1]) - by
    return ((source >= 0) & (source < x.shape[-1])).select(_graph.clamped_gather(x, source, -1), -math.inf)


class _Lattice:
    """Values are [batch, states], or [frames, batch, states]."""

    def __init__(self, scores: Value, targets: Value, table: Value, longest: Size, blank: int) -> None:
        builder, (_, batch, classes) = scores.builder, scores.shape
        self.frames, labels, starts = (table.narrow(0, row, 1).reshape([batch, 1]) for row in range(3))
        state = builder.iota(2 * longest + 1).along(1, 2)
        self.is_first, self.is_last = state < 2, (state <= 2 * labels) & (state >= 2 * labels - 1)
        self.is_state = state <= 2 * labels
        given = _graph.clamped_gather(targets.flat().pad(0, 0, 1), starts + state / 2, 0)
        wanted = (state.rem(2).equals(1) & self.is_state).select(given, blank)
        self.classes = _graph.gather(builder.iota(classes), (wanted < 0).select(classes, wanted), 0)
        two_before = _graph.clamped_gather(self.classes, state.flat() - 2, 1)
        self.may_skip_to = (state.rem(2).equals(1) & ~self.classes.equals(two_before)).to(scores.dtype).log()
        places = builder.iota(batch).along(0, 2) * classes + self.classes
        self.emissions = self.is_state.select(
            _graph.clamped_gather(scores.replace_axes(1, 3, [batch * classes]), places, 1), -math.inf
        )

    def arrivals(self, direction: int) -> Value:
        """The paths that reach each frame and state from the start (1) or the end (-1), without its own score."""
        steps, nothing = self.emissions.shape[0], self.emissions.like(-math.inf).broadcast_to(self.classes.shape)
        opening = (self.is_first if direction > 0 else self.is_last).select(0, nothing)
        opening_frame = self.frames * 0 if direction > 0 else self.frames - 1
        skips = self.may_skip_to if direction > 0 else _shifted(self.may_skip_to, -2)

        def turn(_: Builder, values: list[Value]) -> list[Value]:
            step, before, emissions, opening, opening_frame, skips = values
            frame = step if direction > 0 else step.like(steps - 1) - step
            moved = log_add_exp(before, _shifted(before, direction), _shifted(before, 2 * direction) + skips)
            arriving = frame.equals(opening_frame).select(opening, moved)
            return [arriving + _graph.clamped_gather(emissions, frame, 0), arriving]

        fixed = [self.emissions, opening, opening_frame, skips]
        stacked = _graph.repeat(nothing.builder, steps, [nothing], fixed, turn)[1]
        return stacked if direction > 0 else _graph.reverse(stacked, 0)


def loss(site: Site, scores: Value, targets: Value, table: Value, longest: Size, blank: int) -> tuple[Value, Value]:
    """Each sequence's loss, and the forward variables as [batch, frames, states]."""
    lattice = _Lattice(scores.widen(), targets, table, longest, blank)
    alphas = (lattice.arrivals(1) + lattice.emissions).move(0, 1)
    rows = alphas.replace_axes(0, 2, [alphas.shape[0] * alphas.shape[1]])
    last_rows = site.builder.iota(alphas.shape[0]) * alphas.shape[1] + lattice.frames.flat() - 1
    # With no frames, only the empty target is possible.
    unmoved = lattice.is_last.positions(1).equals(0).to(alphas.dtype).log()
    ends = (lattice.frames > 0).select(_graph.clamped_gather(rows, last_rows, 0), unmoved)
    return -_graph.log_sum_exp(lattice.is_last.select(ends, -math.inf), [1]).flat(), alphas


def loss_backward(
    site: Site,
    gradient: Value,
    scores: Value,
    targets: Value,
    table: Value,
    losses: Value,
    alphas: Value,
    blank: int,
    zeroes_infinity: bool,
) -> Value:
    """As in PyTorch, this is the gradient by the logits, which passing through log_softmax leaves as it is."""
    scores, losses = scores.widen(), losses.widen().along(0, 2)
    lattice = _Lattice(scores, targets, table, alphas.shape[2] // 2, blank)
    # Dividing by each frame's own total, and not by the sequence's, cancels most of the loops' rounding errors.
    visits = _graph.softmax(alphas.widen().move(0, 1) + lattice.arrivals(-1), [2])
    zeros = site.builder.full(scores.shape, 0, scores.dtype)
    by_class = _graph.scatter_along(zeros, lattice.classes, lattice.is_state.select(visits, 0), 2, Combine.add)
    result = (scores.exp() - by_class) * gradient.widen().along(0, 2)
    result = losses.equals(math.inf).select(0 if zeroes_infinity else math.nan, result)
    return (scores.positions(0) < lattice.frames).select(result, 0)


@lowers("_ctc_loss", Trait.CHECKS_INDICES)
def loss_for_fixed_lengths(
    site: Site, scores: Value, targets: Value, frames: Sequence[int], labels: Sequence[int], blank: int, _: bool
) -> tuple[Value, Value]:
    table = constant(site.builder, sequence_table(targets.shape, frames, labels))
    return loss(site, scores, targets, table, max(labels), blank)


@lowers("_ctc_loss_backward")
def loss_backward_for_fixed_lengths(
    site: Site, gradient: Value, scores: Value, targets: Value, frames: Sequence[int], labels: Sequence[int], *rest: Any
) -> Value:
    table = constant(site.builder, sequence_table(targets.shape, frames, labels))
    return loss_backward(site, gradient, scores, targets, table, *rest)
