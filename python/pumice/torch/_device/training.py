"""The device's kernels for training: batch statistics, loss scaling and fused optimisers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice import _graph
from pumice._graph import Combine, Value
from pumice.torch._device import storage
from pumice.torch._device.dispatch import assign, kernel, recorder_for
from pumice.torch._device.fallback import is_on_device, mixed_devices, run_on_cpu
from pumice.torch._device.session import session
from pumice.torch._device.values import TENSOR, Layout, Signature
from pumice.torch._lowering import Site

aten = torch.ops.aten


@kernel("native_batch_norm _native_batch_norm_legit")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, is_training: bool, momentum: float, epsilon: float
) -> Any:
    if mean is None or variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, is_training, momentum, epsilon)
    if not is_training:
        result, *unused = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, 0.0, epsilon)
        return result, *(statistic.new_empty(0) for statistic in unused)
    arguments = x, weight, bias, mean, variance, True, momentum, epsilon
    recorded = recorder_for(aten._native_batch_norm_legit_functional.default).record(arguments, {})
    if recorded is None:
        return run_on_cpu(aten._native_batch_norm_legit.default, arguments, {})
    layouts, (*values, new_mean, new_variance) = recorded
    assign(mean, new_mean)
    assign(variance, new_variance)
    return tuple(layout and storage.allocate(layout, value) for layout, value in zip(layouts, values, strict=False))


def _lower_unscale(site: Site, found: Value, factor: Value, gradients: Sequence[Value]) -> list[Value]:
    wide = [gradient.widen() for gradient in gradients]
    flags = [(abs(x.flat()) < math.inf).select(0, found.like(1)).reduce(Combine.max, [0]) for x in wide if x.count != 0]
    flags = [found.flat(), *(flag.reshape([1]) for flag in flags)]
    is_found = _graph.concat(flags, 0).reduce(Combine.max, [0]).reshape(found.shape)
    return [is_found, *(x * x.like(factor.reshape([])) for x in wide)]


@functools.lru_cache(maxsize=64)
def _unscaling(results: tuple[tuple[torch.dtype, tuple[int, ...]], ...]) -> Signature:
    layouts = [Layout(dtype, shape, ()) for dtype, shape in results]
    return Signature(_lower_unscale, [TENSOR, TENSOR, [TENSOR] * (len(results) - 1)], layouts)


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: Sequence[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    written = [found, *gradients]
    for tensor in (inverse_scale, *written):
        if not is_on_device(tensor):
            raise mixed_devices(aten._amp_foreach_non_finite_check_and_unscale_.default, tensor)
    if found.numel() != 1 or inverse_scale.numel() != 1 or not all(it.is_floating_point() for it in written):
        raise RuntimeError("found_inf and inv_scale must have one element each, and all tensors must hold floats")
    values = [*map(storage.read, written)]
    signature = _unscaling(tuple([(value.dtype, value.shape) for value in values]))
    results = session.record(signature, [values[0], storage.read(inverse_scale), *values[1:]])
    for tensor, result in zip(written, results, strict=True):
        assign(tensor, result)


@kernel("_amp_update_scale_")
def update_scale(scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int) -> Tensor:
    has_failed, is_due, grown = found.reshape(()) != 0, streak + 1 == interval, scale * growth
    scale.copy_(torch.where(has_failed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    streak.copy_((streak + 1).masked_fill(has_failed | is_due, 0))
    session.flush()  # or the next step's graph would begin with this, and differ from the first step's
    return scale


def _adam(
    decouples: bool,
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    peaks: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    def update(state: Tensor, value: Tensor) -> Tensor:
        return state.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) != 0, state, value))

    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if grad_scale is not None:
            update(gradient, gradient / grad_scale.reshape(()))
        gradient = -gradient if maximize else gradient
        decayed = parameter * (1 - lr * weight_decay) if decouples else parameter
        if weight_decay and not decouples:
            gradient = gradient.add(parameter, alpha=weight_decay)
        mean = update(means[index], means[index].lerp(gradient, 1 - beta1))
        square = update(squares[index], (squares[index] * beta2).addcmul(gradient, gradient, value=1 - beta2))
        if amsgrad:
            square = update(peaks[index], peaks[index].maximum(square))
        # 1 - beta ** step would lose most of its digits in f32.
        first, second = (-(steps[index] * math.log(beta)).expm1() if beta else 1 for beta in (beta1, beta2))
        update(parameter, decayed - mean * (lr / first) / ((square / second).sqrt() + eps))


kernel("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
kernel("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))
