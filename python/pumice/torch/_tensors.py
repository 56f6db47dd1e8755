"""PyTorch's element types and CPU tensors as the library's, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pumice import _native
from pumice._native import DType

NATIVE: dict[torch.dtype, DType] = {
    torch.bool: DType.bool,
    torch.bfloat16: DType.bf16,
    **{getattr(torch, f"int{bits}"): DType[f"i{bits}"] for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): DType[f"u{bits}"] for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): DType[f"f{bits}"] for bits in (16, 32, 64)},
}
TORCH: dict[DType, torch.dtype] = {native: dtype for dtype, native in NATIVE.items()}


class _Memory:
    """Tensor.numpy() has no bf16, and leaves a tensor unable to be resized."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tensor.shape,
            "typestr": f"<u{tensor.itemsize}",
            "data": (tensor.data_ptr(), False),
        }


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor._is_zerotensor())


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    """A graph holds a complex tensor as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def elements(tensor: torch.Tensor) -> NDArray[Any]:
    """The bits of each element in row-major order, in the tensor's own memory where it has them so."""
    if not _is_plain(tensor):
        tensor = snapshot(tensor)
    return np.asarray(_Memory(tensor)) if tensor.numel() else np.empty(tensor.shape, f"<u{tensor.itemsize}")


def as_input(tensor: torch.Tensor) -> tuple[int, Sequence[int]] | NDArray[Any]:
    """The same for a model's call, in less time. The caller keeps the tensor alive."""
    return (tensor.data_ptr(), tensor.shape) if _is_plain(tensor) else elements(tensor)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A row-major copy on the CPU."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def restrided(tensor: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A copy with these strides, in a storage that is otherwise zero."""
    count = bytes_spanned(tensor.dtype, tensor.shape, strides, offset) // tensor.itemsize
    result = tensor.new_zeros(count).as_strided_(tensor.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct] = tensor[distinct]
    return result


def upload(tensor: torch.Tensor, device: _native.Device) -> _native.Array:
    return _native.upload(elements(tensor), NATIVE[tensor.dtype], device)


def download(array: _native.Array, axes: Sequence[int] | None = None) -> torch.Tensor:
    """With `axes`, the result is permuted by them, though it is no view."""
    tensor = torch.empty(array.shape, dtype=TORCH[array.dtype], device="cpu")
    destination = elements(tensor)
    if axes is not None and any(axis != place for place, axis in enumerate(axes)):
        tensor.as_strided_([tensor.shape[axis] for axis in axes], [tensor.stride(axis) for axis in axes])
    array.copy_to(destination)  # last, as it may have to wait
    return tensor


def random_keys(count: int) -> torch.Tensor:
    """Four words for each random operator, from the CPU's generator.

    Gradient checkpointing and trainers save and restore that generator, but know nothing of any that is Pumice's own.
    """
    return torch.randint(-(2**31), 2**31, [count, 4], dtype=torch.int32, device="cpu")


def memory_order(strides: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The axes, outermost first. Those of size 1, and those that are broadcast, keep their places."""
    moves = [size != 1 and stride != 0 for size, stride in zip(shape, strides, strict=True)]
    moving = iter(sorted((axis for axis in range(len(shape)) if moves[axis]), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if moves[axis] else axis for axis in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def bytes_spanned(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> int:
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def is_dense(strides: Sequence[int], shape: Sequence[int]) -> bool:
    dense = dense_strides(shape, memory_order(strides, shape))
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))
