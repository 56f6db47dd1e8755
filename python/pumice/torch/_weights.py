"""Notices when a weight on the host changes.

A tensor's version counter misses writes through `.data`, and reading every weight at every call would take longer
than the model. So a weight's storage is marked as copy-on-write, with no second owner. Whatever next asks to write to
it clears the mark, and copies nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from pumice import _native
from pumice.torch import _tensors

_is_marked = torch._C._is_cow_tensor
_SAMPLED_ELEMENTS = 64


class _Contents:
    """Stands for what a storage held when it was marked."""

    def __init__(self, is_marked: bool) -> None:
        self.is_marked = is_marked
        self.uploads: dict[Any, tuple[Any, _native.Array]] = {}


_contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
_markings = 0


def _contents_of(tensor: torch.Tensor) -> _Contents:
    global _markings
    contents = _contents.get(tensor.untyped_storage())
    if contents is None or (contents.is_marked and not _is_marked(tensor)):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # the memory is not PyTorch's own: a mapped file, or an array of NumPy's
            contents = _Contents(is_marked=False)
        else:
            contents = _Contents(is_marked=True)
        _contents[tensor.untyped_storage()] = contents
        _markings += 1
    return contents


def _fingerprint(tensor: torch.Tensor) -> tuple[int, bytes]:
    """For a tensor that cannot be marked."""
    flat = _tensors.elements(tensor).reshape(-1)
    return 0 if tensor.is_inference() else tensor._version, flat[:: flat.size // _SAMPLED_ELEMENTS | 1].tobytes()


def on_device(tensor: torch.Tensor, device: _native.Device) -> _native.Array:
    """The weight, which is uploaded again only if it has changed."""
    contents = _contents_of(tensor)
    place = (device.address, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    fingerprint = None if contents.is_marked else _fingerprint(tensor)
    if place not in contents.uploads or contents.uploads[place][0] != fingerprint:
        contents.uploads[place] = fingerprint, _tensors.upload(_tensors.snapshot(tensor), device)
    return contents.uploads[place][1]


class Watch:
    """Remembers some weights as they are now."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._contents = [*map(_contents_of, tensors)]
        self._places = self._places_of(tensors)
        self._fingerprints = {i: _fingerprint(tensors[i]) for i, it in enumerate(self._contents) if not it.is_marked}
        self._marks = [contents.is_marked for contents in self._contents]
        self._markings = _markings

    @staticmethod
    def _places_of(tensors: Sequence[torch.Tensor]) -> tuple[list[Any], list[int]]:
        return [*map(torch.Tensor.untyped_storage, tensors)], [*map(torch.Tensor.storage_offset, tensors)]

    def finds_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        if [*map(_is_marked, tensors)] != self._marks or self._places_of(tensors) != self._places:
            return False
        if self._markings != _markings:  # another graph may have seen a change first, and marked the weight again
            if [*map(_contents_of, tensors)] != self._contents:
                return False
            self._markings = _markings
        return all(_fingerprint(tensors[i]) == fingerprint for i, fingerprint in self._fingerprints.items())
