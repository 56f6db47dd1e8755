"""The device's kernels for torchvision. The dispatcher takes them by name, so it may be imported at any time."""

from __future__ import annotations

import torch
from torch import Tensor

from pumice.torch._device.fallback import run_on_cpu
from pumice.torch._device.own_operators import record_own
from pumice.torch._lowering import boxes
from pumice.torch._lowering.table import OwnOperator

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _padded_nms(corners: Tensor, scores: Tensor, overlap: float) -> tuple[Tensor, Tensor]:
    if scores.dim() != 1 or corners.shape != (len(scores), 4) or not scores.is_floating_point():
        raise RuntimeError("the boxes do not suit the scores")
    return scores.new_empty((), dtype=torch.int64), scores.new_empty(scores.shape, dtype=torch.int64)


_NMS = OwnOperator(
    "pumice::nms(Tensor boxes, Tensor scores, float overlap) -> (Tensor, Tensor)", _padded_nms, boxes.padded_nms
)


def _nms(corners: Tensor, scores: Tensor, overlap: float) -> Tensor:
    if (results := record_own(_NMS, corners, scores, overlap)) is None:
        return run_on_cpu(torch.ops.torchvision.nms.default, (corners, scores, overlap), {})
    count, kept = results
    return kept[: int(count)].clone()


def _autocast_roi_align(x: Tensor, regions: Tensor, *rest: object) -> Tensor:
    """16 bits are too few for coordinates, so both operands are widened, as on CUDA."""
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return torch.ops.torchvision.roi_align(x.to(wide), regions.to(wide), *rest).to(x.dtype)


def library() -> torch.library.Library:
    kernels = torch.library.Library("torchvision", "IMPL")
    kernels.impl("nms", _nms, "PrivateUse1")
    kernels.impl("roi_align", _autocast_roi_align, "AutocastPrivateUse1")
    return kernels
