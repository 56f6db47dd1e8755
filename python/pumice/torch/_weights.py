"""Notices when a weight on the host changes.

A tensor's version counter misses writes through `.data`, and reading every weight at every call would take longer
than the model. So a weight's storage is marked as copy-on-write, with no second owner. Whatever next asks to write to
it clears the mark, and copies nothing.

A mark misses writes through a pointer that was taken before it was set, and memory that is not PyTorch's own takes no
mark. Such weights are hashed, whole, at every call.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from pumice import _native
from pumice.torch import _tensors

_is_marked = torch._C._is_cow_tensor


class _Mark:
    """Stands for what a storage held when it was marked."""


_marks: weakref.WeakKeyDictionary[Any, _Mark] = weakref.WeakKeyDictionary()
_foreign: weakref.WeakSet[Any] = weakref.WeakSet()
"""Storages in a mapped file, in shared memory, or in an array of NumPy's."""
_uploads: weakref.WeakKeyDictionary[Any, dict[Any, tuple[object, _native.Array]]] = weakref.WeakKeyDictionary()
_markings = 0


def _may_be_lent(tensor: torch.Tensor) -> bool:
    """Whether NumPy or DLPack may have a pointer to its memory. Each keeps a tensor alive for as long as it has one."""
    owners = [tensor] if tensor._base is None else [tensor, tensor._base]
    if torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > len(owners) + 1:  # Python's object is the one
        return True
    # DLPack holds the very tensor that it is given, if that needs no gradient. So does a view hold its base.
    return any(not it.requires_grad and it._use_count() > expected for expected, it in enumerate(owners, 1))


def _mark_of(tensor: torch.Tensor) -> _Mark | None:
    """Marks the storage anew if it has been written to. Gives nothing if a mark could miss a write."""
    global _markings
    storage = tensor.untyped_storage()
    if _is_marked(tensor) and storage in _marks:
        return _marks[storage]
    if storage in _foreign or _may_be_lent(tensor):
        return None
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        _foreign.add(storage)
        return None
    _marks[storage] = _Mark()
    _markings += 1
    return _marks[storage]


def _fingerprint(tensors: Sequence[torch.Tensor]) -> tuple[int, int]:
    regions = [(it.data_ptr(), _tensors.bytes_spanned(it.dtype, it.shape, it.stride())) for it in tensors]
    return _native.fingerprint(regions)


def on_device(tensor: torch.Tensor, device: _native.Device) -> _native.Array:
    """The weight, which is uploaded again only if it has changed."""
    contents = _mark_of(tensor) or _fingerprint([tensor])
    uploads = _uploads.setdefault(tensor.untyped_storage(), {})
    place = (device.address, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    if place not in uploads or uploads[place][0] != contents:
        uploads[place] = contents, _tensors.upload(_tensors.snapshot(tensor), device)
    return uploads[place][1]


class Watch:
    """Remembers some weights as they are now."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = self._places_of(tensors)
        self._remember(tensors)

    @staticmethod
    def _places_of(tensors: Sequence[torch.Tensor]) -> tuple[list[Any], list[int]]:
        return [*map(torch.Tensor.untyped_storage, tensors)], [*map(torch.Tensor.storage_offset, tensors)]

    def _remember(self, tensors: Sequence[torch.Tensor]) -> None:
        self._marks = [*map(_mark_of, tensors)]
        self._markings = _markings
        self._marked = [place for place, mark in enumerate(self._marks) if mark]
        self._hashed = [place for place, mark in enumerate(self._marks) if not mark]
        self._fingerprint = _fingerprint([tensors[place] for place in self._hashed])

    def finds_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        marked = [tensors[place] for place in self._marked] if self._hashed else tensors
        if not all(map(_is_marked, marked)) or self._places_of(tensors) != self._places:
            return False
        if self._markings != _markings:  # another graph may have seen a change first, and marked the weight again
            if any(_mark_of(tensors[place]) is not self._marks[place] for place in self._marked):
                return False
            self._markings = _markings
        if not self._hashed:
            return True
        hashed = [tensors[place] for place in self._hashed]
        if _fingerprint(hashed) != self._fingerprint:
            return False
        if any(map(_mark_of, hashed)):  # what shared its memory has gone
            self._remember(tensors)
        return True
