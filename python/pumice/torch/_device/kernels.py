"""The device's own kernels: memory, copies, and the operators whose sizes depend on data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice._lazy import Viewer
from pumice.torch import _tensors
from pumice.torch._device import choice, complex_tensors, storage
from pumice.torch._device.dispatch import KERNELS, assign, kernel, recorder_for
from pumice.torch._device.fallback import is_on_device
from pumice.torch._device.session import session
from pumice.torch._device.values import Layout
from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten

for _name in [
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Storage",
    "is_set_to",
]:
    KERNELS[operator_named(_name)] = functools.partial(operator_named(_name).redispatch, storage.ON_CPU)

# Nearly every view comes down to one of the next three, for which PyTorch's own kernels take thrice as long to reach.
_viewer = Viewer(torch._C._dynamo.guards._reinterpret_tensor, Tensor.is_inference, torch.is_inference_mode_enabled)


@kernel("view")
def view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    made = _viewer.view(tensor, shape)
    return aten.view.default.redispatch(storage.ON_CPU, tensor, shape) if made is None else made


@kernel("as_strided _reshape_alias")
def as_strided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    made = _viewer.as_strided(tensor, shape, strides, offset)
    return aten.as_strided.default.redispatch(storage.ON_CPU, tensor, shape, strides, offset) if made is None else made


@functools.lru_cache(maxsize=1 << 12)
def _layout(shape: tuple[int, ...], dtype: torch.dtype, memory_format: torch.memory_format | None) -> Layout:
    return Layout(dtype, shape, torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format).stride())


def _require_ours(device: torch.device | None) -> None:
    if device is not None and device.index and device.index != choice.local_rank():
        raise RuntimeError(f"there is no device {device}; pumice.torch.enable_device() chooses what pumice:0 is")


@kernel("empty.memory_format")
def empty(shape: Sequence[int], dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    _require_ours(device)
    return storage.allocate(_layout(tuple(shape), dtype or torch.get_default_dtype(), memory_format))


@kernel("empty_strided")
def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    _require_ours(device)
    return storage.allocate(Layout(dtype or torch.get_default_dtype(), tuple(shape), tuple(strides)))


@kernel("resize_")
def resize(tensor: Tensor, shape: Sequence[int], memory_format: Any = None) -> Tensor:
    return storage.resize(tensor, shape, memory_format and _layout(tuple(shape), tensor.dtype, memory_format).strides)


@kernel("set_.source_Storage_storage_offset")
def set_storage(tensor: Tensor, source: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    source = getattr(source, "_untyped_storage", source)
    if source.device != storage.DEVICE:
        raise RuntimeError(f"a tensor on {storage.DEVICE} cannot take a storage on {source.device}")
    return storage.place(tensor, source, offset, shape, strides or _tensors.dense_strides(shape))


@kernel("set_.source_Tensor set_")
def set_tensor(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    source = tensor.new_empty(0) if source is None else source
    return set_storage(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype in _tensors.NATIVE and not tensor.is_neg()


@kernel("copy_")
def copy(destination: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if is_on_device(source) and is_on_device(destination) and _is_plain(source) and _is_plain(destination):
        assign(
            destination, storage.read(source if source.shape == destination.shape else source.expand_as(destination))
        )
        return destination
    source = source if isinstance(source, Tensor) else torch.tensor(source, dtype=destination.dtype, device="cpu")
    if not is_on_device(destination):
        return destination.copy_(storage.to_host(source))
    if complex_tensors.can_copy(destination, source):
        return complex_tensors.copy(destination, source)
    host = storage.to_host(source) if is_on_device(source) else source
    if (
        host.shape != destination.shape
        or host.dtype is not destination.dtype
        or not (_is_plain(destination) and host.is_cpu)
    ):
        converted = torch.empty(destination.shape, dtype=destination.dtype, device="cpu")
        torch._C._set_conj(converted, destination.is_conj())
        torch._C._set_neg(converted, destination.is_neg())
        converted.copy_(host)
        torch._C._set_conj(converted, False)
        torch._C._set_neg(converted, False)
        host = converted
    assign(destination, session.upload(host))
    return destination


_cast = recorder_for(aten._to_copy.default)


@kernel("_to_copy")
def to_copy(tensor: Tensor, non_blocking: bool = False, pin_memory: Any = None, **options: Any) -> Tensor:
    """PyTorch's own would ask for pinned memory. Autocast casts every weight and gradient, so that has a short way."""
    if (
        options.get("device") in (None, storage.DEVICE)
        and options.get("layout") in (None, torch.strided)
        and options.get("memory_format") in (None, torch.preserve_format)
        and (dtype := options.get("dtype")) in _tensors.NATIVE
        and dtype is not tensor.dtype
        and is_on_device(tensor)
        and _is_plain(tensor)
    ):
        return _cast(tensor, dtype=dtype)
    return torch.empty_like(tensor, **options).copy_(tensor)


@kernel("full")
def full(shape: Sequence[int], number: Any, **options: Any) -> Tensor:
    """A scalar such as GradScaler's is made on the host, so that the first step's graph is like the later ones."""
    _require_ours(options.get("device"))
    dtype = options.get("dtype")
    if shape or dtype not in (torch.float32, torch.int32) or not abs(number) < 2**60:
        return recorder_for(aten.full.default)(shape, number, **options)
    return storage.from_host(torch.full((), number, dtype=dtype, device="cpu"))


@kernel("fill_.Scalar zero_")
def fill(tensor: Tensor, number: Any = 0) -> Tensor:
    """Unlike other writes, a fill may go to elements that overlap."""
    filled = recorder_for(aten.full.default)(tensor.shape, number, dtype=tensor.dtype, device=storage.DEVICE)
    storage.write(storage.as_reals(tensor), storage.read(storage.as_reals(filled)))
    return tensor


@kernel("_local_scalar_dense")
def item(tensor: Tensor) -> Any:
    return storage.to_host(tensor).item()


@kernel("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@kernel("_assert_async _assert_async.msg")
def check(condition: Tensor, message: str = "an assertion on the device failed") -> None:
    if not condition:
        raise RuntimeError(message)


@kernel("record_stream")
def record_stream(tensor: Tensor, stream: object) -> None:
    """There is one stream."""


@kernel("_has_compatible_shallow_copy_type")
def can_exchange_data(a: Tensor, b: Tensor) -> bool:
    """Module.to() then keeps its parameters, and so their ties and their optimiser."""
    return all(
        x.layout is torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not x.is_meta
        for x in (a, b)
    )


@kernel("arange")
def arange_from_zero(end: Any, **options: Any) -> Tensor:
    return arange(0, end, **options)


@kernel("arange.start arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    _require_ours(device)
    if (
        not all(type(number) is int and abs(number) < 2**31 for number in (start, end, step))
        or (end - start) * step <= 0
    ):
        return storage.from_host(torch.arange(start, end, step, dtype=dtype, device="cpu"))
    options = {"start": start, "step": step, "dtype": torch.int64, "device": storage.DEVICE, "requires_grad": False}
    ramp = recorder_for(torch.ops.prims.iota.default)(len(range(start, end, step)), **options)
    return ramp if dtype in (None, torch.int64) else ramp.to(dtype)


@kernel("nonzero")
def nonzero(tensor: Tensor) -> Tensor:
    return torch.nonzero_static(tensor, size=int(tensor.count_nonzero()))


def _without_masks(tensor: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif index.shape != tensor.shape[len(plain) : len(plain) + index.dim()]:
            raise IndexError(f"the mask {[*index.shape]} does not match {[*tensor.shape]} at index {len(plain)}")
        else:
            plain += index.nonzero().unbind(1)
    return plain


@kernel("index.Tensor")
def index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return recorder_for(aten.index.Tensor)(tensor, _without_masks(tensor, indices))


@kernel("index_put")
def index_put(tensor: Tensor, indices: Sequence[Tensor | None], updates: Tensor, accumulates: bool = False) -> Tensor:
    plain = _without_masks if updates.numel() != 1 or sum(index is not None for index in indices) > 1 else None
    return recorder_for(aten.index_put.default)(
        tensor, plain(tensor, indices) if plain else indices, updates, accumulates
    )


@kernel("_index_put_impl_")
def index_put_in_place(
    tensor: Tensor, indices: Sequence[Tensor | None], updates: Tensor, accumulates: bool = False, *_: Any
) -> Tensor:
    return copy(tensor, index_put(tensor, indices, updates, accumulates))


@kernel("masked_select")
def masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_select: expected a mask of torch.bool, not of {mask.dtype}")
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return tensor.flatten()[mask.flatten()]


@kernel("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    if output_size is None and bool((repeats < 0).any()):
        raise RuntimeError("repeats can not be negative")
    size = int(repeats.sum()) if output_size is None else output_size
    return recorder_for(aten.repeat_interleave.Tensor)(repeats, output_size=size)


@kernel("convolution_overrideable")
def convolution(*args: Any) -> Tensor:
    return aten.convolution(*args)
