"""The layouts of results, where PyTorch's kernels for the meta device do not give the CPU's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

META_KERNELS: dict[Any, Callable[..., Any]] = {}
