"""Recording an operator that PyTorch does not know of."""

from __future__ import annotations

from typing import Any

from pumice.torch._device import storage
from pumice.torch._device.dispatch import recorder_for
from pumice.torch._lowering.table import OwnOperator


def record_own(operator: OwnOperator, *args: Any, **kwargs: Any) -> list[Any] | None:
    """Its results, or nothing if this use cannot be lowered. The CPU has no such operator to fall back on."""
    recorded = recorder_for(operator).record(args, kwargs)
    if recorded is None:
        return None
    return [layout and storage.allocate(layout, value) for layout, value in zip(*recorded, strict=True)]
