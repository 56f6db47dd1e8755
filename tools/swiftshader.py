"""Installs SwiftShader, the weakest Vulkan device that the tests run on.

conda-forge has no build of it, but Debian's Chromium brings one. The system's own apt configuration finds that package.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

from tools.debian import Apt, UnavailableError, run

_PACKAGE = "chromium-common"
_LIBRARY = "libvk_swiftshader.so"


def _download(folder: Path) -> Path:
    Apt.of_this_system(folder).get("download", _PACKAGE)
    run("dpkg-deb", "--extract", next(folder.glob("*.deb")), "files", folder=folder)
    for library in folder.glob(f"files/**/{_LIBRARY}"):
        return library
    raise UnavailableError(f"this system's {_PACKAGE} has no {_LIBRARY}")


def install(manifest: Path) -> None:
    """Puts the driver beside `manifest`, and then writes that file, which names it to the Vulkan loader."""
    print(f"Installing SwiftShader into {manifest.parent}", file=sys.stderr)
    manifest.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=manifest.parent) as folder:
        _download(Path(folder)).replace(manifest.with_name(_LIBRARY))
    driver = {"library_path": f"./{_LIBRARY}", "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
