"""Tells a `.keras` file by its name, with no need to import TensorFlow."""

from __future__ import annotations

import os
from pathlib import Path


def as_keras_path(source: object) -> Path | None:
    path = Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
    return path if path and path.suffix.lower() == ".keras" and "\0" not in str(path) else None
