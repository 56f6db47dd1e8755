"""The layouts of results, for operators of the table that PyTorch has no meta kernel for."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pumice.torch._device.layouts import META_KERNELS
from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten

_HISTOGRAMS = """
    _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors histogram.bin_ct
    histogram.bins_tensor
"""


def _layouts_from_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel, run on zeros, checks the arguments and shows the results' shapes."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.zeros_like(x, device="cpu"), (args, kwargs))
    return pytree.tree_map_only(Tensor, lambda x: x.to("meta"), operator(*args, **kwargs))


def _like_floats(x: Tensor, *_: Any) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"{x.dtype} is no float")
    return x.new_empty(x.shape)


def _reflectors(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.mT.shape).mT, a.new_empty(*a.shape[:-2], min(a.shape[-2:]))


for _operator in map(operator_named, _HISTOGRAMS.split()):
    META_KERNELS[_operator] = functools.partial(_layouts_from_cpu, _operator)
META_KERNELS[aten._standard_gamma.default] = META_KERNELS[aten._sample_dirichlet.default] = _like_floats
META_KERNELS[aten.fractional_max_pool3d_backward.default] = lambda _, x, *_rest: _like_floats(x)
META_KERNELS[aten.geqrf.default] = _reflectors
