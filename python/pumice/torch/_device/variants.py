"""The device's kernels for operators that are slight variants of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.torch._device.dispatch import kernel

aten = torch.ops.aten


@kernel("_batch_norm_with_update")
def batch_norm_with_update(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: float) -> Any:
    """Its last result is working memory, which only cuDNN has."""
    return *aten.native_batch_norm(x, weight, bias, mean, variance, True, *rest), x.new_empty(0, dtype=torch.uint8)


@kernel("rrelu_with_noise")
def randomized_leaky_relu(
    x: Tensor, slopes: Tensor, low: float = 1 / 8, high: float = 1 / 3, is_training: bool = False, generator: Any = None
) -> Tensor:
    if not is_training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * slopes.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


@kernel("rrelu_with_noise_")
def randomized_leaky_relu_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(randomized_leaky_relu(x, *args))


@kernel("_efficientzerotensor")
def known_zeros(shape: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(shape, **options)
