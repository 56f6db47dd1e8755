"""DLPack for the device's tensors. No other library can address its memory, so they get a copy on the host."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from pumice.torch._device.fallback import is_on_device
from pumice.torch._libraries.patching import rebind

_HOST = (dlpack.DLDeviceType.kDLCPU, 0)


def register() -> None:
    export, locate, to_capsule, take = Tensor.__dlpack__, Tensor.__dlpack_device__, dlpack.to_dlpack, dlpack.from_dlpack

    @functools.wraps(export)
    def export_copy(tensor: Tensor, **options: Any) -> Any:
        if not is_on_device(tensor):
            return export(tensor, **options)
        if options.pop("copy", None) is False:
            raise BufferError('a tensor on the device "pumice" can be exported only as a copy')
        return export(tensor.cpu().requires_grad_(tensor.requires_grad), **options)

    @functools.wraps(take)
    def take_without_copy(source: Any, **options: Any) -> Tensor:
        """Within PyTorch, a tensor stays on the device and shares its memory, as on any other."""
        if not is_on_device(source) or torch.device(options.get("device") or "pumice").type != "pumice":
            return take(source, **options)
        if source.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        return source.clone() if options.get("copy") else source.detach()

    def to_dlpack(data: Tensor, *args: Any, **options: Any) -> Any:
        return to_capsule(data.cpu() if is_on_device(data) else data, *args, **options)

    Tensor.__dlpack__ = export_copy
    Tensor.__dlpack_device__ = lambda tensor: _HOST if is_on_device(tensor) else locate(tensor)
    rebind({take: take_without_copy, to_capsule: to_dlpack})
