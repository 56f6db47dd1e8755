"""Makes `pumice.ort` the process's `onnxruntime`, both as a module and as an installed package."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings
from pathlib import Path

from pumice.ort._environment import VERSION
from pumice.ort._providers import has_gpu

_SEARCH_PATH = Path(__file__).with_name("_search_path")


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return _SEARCH_PATH / path


class _DistributionFinder(importlib.metadata.DistributionFinder):
    """Some libraries ask which package is installed, and take `onnxruntime-gpu` as the sign of a GPU."""

    def find_spec(self, *_arguments: object, **_keywords: object) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> list[importlib.metadata.Distribution]:
        name = ((context and context.name) or "").lower().replace("_", "-")
        return [_Distribution(name)] if name == "onnxruntime" or (name == "onnxruntime-gpu" and has_gpu()) else []


_FINDER = _DistributionFinder()


def install() -> None:
    """From here on, `import onnxruntime` gives `pumice.ort`, in this process and its `multiprocessing` workers."""
    ours, previous = sys.modules["pumice.ort"], sys.modules.get("onnxruntime")
    if previous is not ours and hasattr(previous, "InferenceSession"):
        warnings.warn(
            "ONNX Runtime is already imported, and the modules that imported it go on using it; "
            "call pumice.ort.install() before importing them",
            stacklevel=2,
        )
        for name in [name for name in sys.modules if name.startswith("onnxruntime.")]:
            del sys.modules[name]
    sys.modules["onnxruntime"] = ours
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if str(_SEARCH_PATH) not in sys.path:
        sys.path.insert(1, str(_SEARCH_PATH))  # programs look for their own folder in the first place
