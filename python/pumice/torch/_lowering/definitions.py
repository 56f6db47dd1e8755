"""Decompositions that PyTorch lacks. They are written on tensors, and so need no meta kernel of their operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pumice.torch._lowering.table import Lowering, operator_named

aten = torch.ops.aten

DEFINITIONS: dict[Any, Callable[..., Any]] = {}
"""For a case that it does not cover, one gives NotImplemented."""
_SUM, _MEAN, _MAX = range(3)  # the modes of EmbeddingBag; for a loss too, 1 is the mean
_BAD_LENGTHS = "segment_reduce: the lengths must not be negative, and must add up to the size of the axis"


def defines(names: str) -> Callable[[Lowering], Lowering]:
    def register(definition: Lowering) -> Lowering:
        DEFINITIONS.update(dict.fromkeys(map(operator_named, names.split()), definition))
        return definition

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _positions(count: int, like: Tensor) -> Tensor:
    return torch.ops.prims.iota(count, start=0, step=1, dtype=torch.int64, device=like.device, requires_grad=False)


@defines("_weight_norm_interface_backward")
def weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    axes = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    shape = [1 if axis in axes else size for axis, size in enumerate(v.shape)]
    gradient, norms = _wide(gradient), norms.reshape(shape)
    direction = _wide(v) / norms
    along = (gradient * direction).sum(axes, keepdim=True) if axes else gradient * direction
    return (g.reshape(shape) / norms * (gradient - direction * along)).to(v.dtype), along.reshape(g.shape).to(g.dtype)


def _per_sample(gradient: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """The gradient of each term of a margin loss, which is a mean over the classes. The scores are a matrix."""
    return gradient.reshape(-1, 1) / (scores.numel() if reduction == _MEAN else scores.shape[1])


@defines("multi_margin_loss_backward")
def multi_margin_loss_backward(
    gradient: Tensor, x: Tensor, labels: Tensor, p: int, margin: float, weights: Any = None, reduction: int = _MEAN
) -> Tensor:
    scores, labels = torch.atleast_2d(x), labels.reshape(-1, 1)
    is_label = labels == _positions(scores.shape[1], x)
    excess = margin - torch.where(is_label, scores, 0).sum(1, keepdim=True) + scores
    slopes = torch.where((excess > 0) & ~is_label, 1 if p == 1 else 2 * excess, 0)
    slopes = slopes if weights is None else slopes * aten._unsafe_index(weights, [labels])
    slopes = torch.where(is_label, -slopes.sum(1, keepdim=True), slopes)
    return (slopes * _per_sample(gradient, scores, reduction)).reshape(x.shape)


@defines("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    gradient: Tensor, x: Tensor, labels: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """Each row of labels ends at its first -1."""
    scores, labels, is_other = torch.atleast_2d(x, labels, is_target == 0)
    is_listed, labels = (labels < 0).cumsum(1) == 0, labels.clamp(0, scores.shape[1] - 1)
    is_close = scores.gather(1, labels)[:, :, None] - scores[:, None] < 1
    counted = is_close & is_listed[:, :, None] & is_other[:, None]
    slopes = counted.sum(1).scatter_add(1, labels, -counted.sum(2))
    return (slopes * _per_sample(gradient, scores, reduction)).reshape(x.shape)


@defines("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if index.dtype is not torch.int64 or source.dtype is not x.dtype or index.numel() != source.numel():
        return NotImplemented
    if index.numel() == 0:
        return x.clone()
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


def _row_pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each two rows, whether the first comes first, and their place among the pairs in which it does."""
    index = _positions(x.shape[0], x)
    first, second = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    return index[:, None] < index, first * (2 * x.shape[0] - first - 3) // 2 + second - 1


@defines("_pdist_forward")
def pair_distances(x: Tensor, p: float = 2) -> Tensor:
    if x.shape[0] < 2:
        return x.new_zeros(0)
    places = torch.nonzero_static(_row_pairs(x)[0].flatten(), size=x.shape[0] * (x.shape[0] - 1) // 2).flatten()
    return aten._unsafe_index(aten._cdist_forward(x, x, p, None).flatten(), [places])


@defines("_pdist_backward")
def pair_distances_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    """On the diagonal the rows are equal, so what is read there has no effect."""
    if x.shape[0] < 2:
        return torch.zeros_like(x)
    places = [_row_pairs(x)[1]]
    return aten._cdist_backward(aten._unsafe_index(gradient, places), x, x, p, aten._unsafe_index(distances, places))


@defines("segment_reduce")
def segment_reduce(
    x: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    identities = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}
    if offsets is None and lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        if not unsafe:
            torch._assert_async(((lengths >= 0) & (offsets[..., -1:] == x.shape[axis])).all(), _BAD_LENGTHS)
    if offsets is None or indices is not None or how not in identities or offsets.dim() != axis % x.dim() + 1:
        return NotImplemented
    axis, count = offsets.dim() - 1, offsets.shape[-1] - 1
    trailing = (..., *[None] * (x.dim() - offsets.dim()))
    # What lies before the first segment or after the last goes to a spare one at that end.
    places = _positions(x.shape[axis], x).expand(x.shape[: axis + 1]).contiguous()
    segments = torch.searchsorted(offsets.long().contiguous(), places, right=True)[trailing].expand(x.shape)
    shape = [*x.shape[:axis], count + 2, *x.shape[axis + 1 :]]
    start = x.new_full(shape, identities[how] if initial is None else initial)
    combination = {"mean": "sum", "max": "amax", "min": "amin"}.get(how, how)
    totals = start.scatter_reduce(axis, segments, x, combination).narrow(axis, 1, count)
    sizes = (offsets[..., 1:] - offsets[..., :-1])[trailing]
    return totals / sizes.clamp_min(0 if initial is None else 1) if how == "mean" else totals.contiguous()


@defines("embedding_renorm")
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return table.index_put([indices.flatten()], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@defines("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    """The bags; each index's bag, or -1 if it is left out; the bags' sizes; and the rows that maxima came from."""
    fits = weights is None or (mode == _SUM and weights.shape == indices.shape and weights.dtype is table.dtype)
    if not fits or (table.dim(), indices.dim(), offsets.dim()) != (2, 1, 1) or offsets.shape[0] < include_last_offset:
        return NotImplemented
    count, width, places = offsets.shape[0] - include_last_offset, table.shape[1], _positions(indices.shape[0], table)
    if count == 0 or indices.shape[0] == 0:
        nowhere = indices.new_full([count, width], -1)
        return table.new_zeros(count, width), torch.full_like(indices, -1), indices.new_zeros(count), nowhere
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    is_used = (bags < count) & (indices != padding)
    # Offsets that do not rise from 0, or that go beyond the indices, fail as an index out of range.
    targets = torch.where(
        (offsets[-1] > indices.shape[0]) | (offsets[1:] < offsets[:-1]).any(), -1, bags.clamp_max(count - 1)
    )
    sizes = indices.new_zeros(count).index_add(0, targets, is_used.to(indices.dtype))
    rows, winners = _wide(table.index_select(0, indices)), sizes.new_zeros(0)
    zeros = rows.new_zeros(count, width)
    if mode == _MAX:
        spread = targets[:, None].expand(-1, width)
        rows = torch.where(is_used[:, None], rows, -math.inf)
        best = zeros.scatter_reduce(0, spread, rows, "amax", include_self=False)
        is_best = is_used[:, None] & ~(rows < best.index_select(0, targets))
        last = indices.shape[0] - 1
        first = torch.full_like(zeros, last, dtype=torch.int64)
        first = first.scatter_reduce(0, spread, torch.where(is_best, places[:, None], last), "amin")
        has_any = sizes[:, None] > 0
        result, winners = torch.where(has_any, best, 0), torch.where(has_any, aten._unsafe_index(indices, [first]), -1)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        result = zeros.index_add(0, targets, torch.where(is_used[:, None], rows, 0))
        result = result / sizes.clamp_min(1)[:, None] if mode == _MEAN else result
    return result.to(table.dtype), torch.where(is_used, bags, -1).to(indices.dtype), sizes, winners


def _of_each_index(gradient: Tensor, bags: Tensor) -> Tensor:
    return torch.where(bags[:, None] >= 0, aten._unsafe_index(gradient, [bags]), 0)


@defines("_embedding_bag_backward")
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse:
        return NotImplemented
    terms = _wide(gradient)
    if mode == _MAX:
        zeros = terms.new_zeros(rows, terms.shape[1])
        return zeros.scatter_add(0, winners.clamp_min(0).long(), torch.where(winners >= 0, terms, 0)).to(gradient.dtype)
    terms = _of_each_index(terms / sizes.clamp_min(1)[:, None] if mode == _MEAN else terms, bags)
    terms = terms if weights is None else terms * weights[:, None]
    return aten.embedding_dense_backward(terms, indices, rows, padding, by_frequency).to(gradient.dtype)


@defines("_embedding_bag_per_sample_weights_backward")
def embedding_bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return (_of_each_index(gradient, bags) * table.index_select(0, indices)).sum(1)
