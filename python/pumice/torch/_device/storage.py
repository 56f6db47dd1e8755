"""Tensors on the device, and reading and writing their values.

They are PyTorch's own tensors, with sizes, strides and a storage that has no memory but a Cell. So views, `.data` and
autograd alias exactly as on any device, and only a read or a write has to work out what a view means.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pumice._graph import Value
from pumice._lazy import Cell, cell_at, cell_of
from pumice.torch import _strides, _tensors
from pumice.torch._builder import Size
from pumice.torch._device.runs import Overwritten
from pumice.torch._device.session import session
from pumice.torch._device.values import TENSOR, Layout, Lazy, Signature
from pumice.torch._lowering import Site
from pumice.torch._strides import Extent

DEVICE = torch.device("pumice", 0)
# The CPU's kernels for views touch no elements, and so serve any device.
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# A view of a storage up to this size is read by fetching the storage, which compiles nothing.
_FETCHED_WHOLE_BYTES = 1 << 20

_set_storage = functools.partial(torch.ops.aten.set_.source_Storage_storage_offset.redispatch, ON_CPU)

allocate = session.allocate
read = session.read


def dense_layout(like: torch.Tensor) -> Layout:
    shape = tuple(like.shape)
    order = _tensors.memory_order(like.stride(), shape) if _tensors.is_dense(like.stride(), shape) else None
    return Layout(like.dtype, shape, like.stride() if order is not None else _tensors.dense_strides(shape))


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """A cell holds a complex tensor as this view of it."""
    return torch.ops.aten.view_as_real.default.redispatch(ON_CPU, tensor) if tensor.is_complex() else tensor


def as_complex(pairs: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.view_as_complex.default.redispatch(ON_CPU, pairs)


def from_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return as_complex(from_host(as_reals(tensor.resolve_conj())))
    return allocate(dense_layout(tensor), session.upload(tensor))


def _flat(dtype: torch.dtype, nbytes: int) -> Layout:
    return Layout(dtype, (nbytes // dtype.itemsize,), (1,))


def _zeros(site: Site, shape: Sequence[Size]) -> Value:
    return site.builder.full(shape, 0, site.dtype)


def _reinterpret(site: Site, x: Value) -> Value:
    return x.bitcast(site.dtype)


def _convert(site: Site, x: Value, shape: Sequence[Size]) -> Value:
    return x.to(site.dtype).broadcast_to(shape)


def _derive(signature: Signature, *inputs: Lazy) -> Lazy:
    (value,) = session.record(signature, inputs)
    assert value is not None
    return value


@functools.lru_cache(maxsize=1 << 12)
def _shaping(function: Any, operands: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Signature:
    return Signature(function, [*[TENSOR] * operands, [*map(Extent, shape)]], [Layout(dtype, tuple(shape), ())])


@functools.lru_cache(maxsize=1 << 14)
def _viewing(base: Layout, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, writes: bool) -> Signature:
    if writes and len(base.shape) == 1 and _tensors.is_dense(strides, shape):
        return Signature(Overwritten, [TENSOR, TENSOR, Extent(offset), _tensors.memory_order(strides, shape)], [base])
    view = _strides.view_of(base.shape, base.strides, shape, strides, offset)
    if writes:
        return Signature(_strides.write, [TENSOR, TENSOR, view], [base])
    return Signature(_strides.read, [TENSOR, view], [Layout(base.dtype, tuple(shape), ())])


def convert(value: Lazy, dtype: torch.dtype, shape: tuple[int, ...]) -> Lazy:
    """Casts and broadcasts."""
    return (
        value if (value.dtype, value.shape) == (dtype, shape) else _derive(_shaping(_convert, 1, dtype, shape), value)
    )


def _layout_in(cell: Cell) -> Layout | None:
    return Layout(*layout) if (layout := cell.layout) else None


def _contents(cell: Cell, dtype: torch.dtype) -> tuple[Lazy, Layout]:
    """All that the cell holds, as elements of `dtype`."""
    value, layout = cell.value, _layout_in(cell)
    if value is None or layout is None:
        layout = _flat(dtype, cell.nbytes)
        return _derive(_shaping(_zeros, 0, dtype, layout.shape)), layout
    if layout.dtype is dtype:
        return value, layout
    if layout.dtype.itemsize == dtype.itemsize and {layout.dtype, dtype} <= _tensors.NATIVE.keys() - {torch.bool}:
        layout = layout._replace(dtype=dtype)
        return _derive(Signature(_reinterpret, [TENSOR], [layout]), value), layout
    layout = _flat(dtype, cell.nbytes)
    return session.upload(_on_host(cell, layout, 0)), layout


def _read_slowly(tensor: torch.Tensor) -> Lazy:
    """For a tensor that is empty, has never been written, or is not of the type that its cell holds."""
    cell, dtype, shape, strides = cell_of(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride()
    if dtype not in _tensors.NATIVE:
        return session.upload(to_host(tensor))
    if cell.value is None or 0 in shape:
        return _derive(_shaping(_zeros, 0, dtype, shape))
    base, layout = _contents(cell, dtype)
    return _derive(_viewing(layout, shape, strides, tensor.storage_offset(), False), base)


session.read_slowly = _read_slowly
session.view_signature = lambda base, shape, strides, offset: _viewing(Layout(*base), shape, strides, offset, False)


def write(tensor: torch.Tensor, value: Lazy) -> None:
    """`value` has the tensor's type and shape."""
    if session.try_to_replace(tensor, value):
        return
    cell, layout = cell_of(tensor), Layout(value.dtype, value.shape, tensor.stride())
    if 0 in layout.shape:
        return
    offset = tensor.storage_offset()
    if layout.dtype in _tensors.NATIVE and cell.nbytes % layout.dtype.itemsize == 0:
        base, whole = _contents(cell, layout.dtype)
        session.store(cell, _derive(_viewing(whole, layout.shape, layout.strides, offset, True), base, value), whole)
    else:
        everything = _on_host(cell, _flat(torch.uint8, cell.nbytes), 0).clone()
        _over(everything, layout, offset).copy_(session.download(value))
        session.store(cell, session.upload(everything), _flat(torch.uint8, cell.nbytes))


def _over(host: torch.Tensor, layout: Layout, offset: int) -> torch.Tensor:
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(host.untyped_storage(), offset, *layout[1:])


def _on_host(cell: Cell, layout: Layout, offset: int) -> torch.Tensor:
    value, whole = cell.value, _layout_in(cell)
    if value is None or whole is None:
        return torch.zeros(layout.shape, dtype=layout.dtype, device="cpu")
    order = _tensors.memory_order(whole.strides, whole.shape)
    return _over(session.download(value).permute(order).contiguous(), layout, offset)


def is_at_hand(tensor: torch.Tensor) -> bool:
    """Whether it is on the device, and `to_host` would neither run nor wait for anything."""
    value = cell_of(tensor).value if tensor.device == DEVICE else None
    return value is not None and value.host is not None


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The result may be shared, and must not be changed."""
    cell = cell_of(tensor)
    is_small_part = cell.nbytes > max(_FETCHED_WHOLE_BYTES, 4 * tensor.nbytes)
    is_plain = cell.value and cell.value.dtype is tensor.dtype and tensor.dtype in _tensors.NATIVE
    if is_small_part and is_plain and not is_at_hand(tensor):
        host = session.download(read(tensor)).detach()
    else:
        host = _on_host(cell, Layout(tensor.dtype, tensor.shape, tensor.stride()), tensor.storage_offset())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def place(
    tensor: torch.Tensor, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """Makes the tensor a view of the storage, which grows if it must."""
    cell, needed = cell_at(storage.data_ptr()), _tensors.bytes_spanned(tensor.dtype, shape, strides, offset)
    assert cell is not None
    if needed > cell.nbytes:
        if cell.nbytes and cell.layout:
            kept = _on_host(cell, _flat(torch.uint8, cell.nbytes), 0)
            grown = torch.nn.functional.pad(kept, (0, needed - cell.nbytes)).view(tensor.dtype)
            session.store(cell, session.upload(grown), _flat(tensor.dtype, needed))
        else:
            cell.restore(None, None)
        cell.nbytes = needed
    if needed > storage.nbytes():
        storage = cell.tensor(_flat(torch.uint8, cell.nbytes)).untyped_storage()
    return _set_storage(tensor, storage, offset, shape, strides)


def resize(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int] | None = None) -> torch.Tensor:
    if tensor.shape == tuple(shape) and strides is None:
        return tensor
    strides = _tensors.dense_strides(shape) if strides is None else strides
    return place(tensor, tensor.untyped_storage(), tensor.storage_offset(), shape, strides)
