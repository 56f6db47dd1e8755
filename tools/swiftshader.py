"""Installs SwiftShader, the weakest Vulkan device that the tests run on.

conda-forge has no build of it, but Debian's Chromium brings one. The system's own apt configuration finds that package,
with lists of its own in the checkout, so nothing needs root and nothing outside the checkout changes.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_PACKAGE = "chromium-common"
_LIBRARY = "libvk_swiftshader.so"


class UnavailableError(Exception):
    """This system's packages have no SwiftShader, or they are out of reach."""


def _run(*command: str | Path, folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise UnavailableError(f"{command[0]} failed: {result.stderr.strip()}")


def _download(folder: Path) -> Path:
    (folder / "lists/partial").mkdir(parents=True)
    settings = folder / "apt.conf"
    settings.write_text(
        f'Dir::State::Lists "{folder}/lists";\n'
        f'Dir::Cache "{folder}";\n'
        # The system's hooks would update the system's files.
        + "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))
    )
    apt = ["apt-get", "--quiet", "--config-file", str(settings)]
    subprocess.run([*apt, "update"], capture_output=True, check=False)  # a source that fails may not be the one needed
    _run(*apt, "download", _PACKAGE, folder=folder)
    _run("dpkg-deb", "--extract", next(folder.glob("*.deb")), "files", folder=folder)
    for library in folder.glob(f"files/**/{_LIBRARY}"):
        return library
    raise UnavailableError(f"this system's {_PACKAGE} has no {_LIBRARY}")


def install(manifest: Path) -> None:
    """Puts the driver beside `manifest`, and then writes that file, which names it to the Vulkan loader."""
    if shutil.which("apt-get") is None:
        raise UnavailableError("this system has no apt")
    print(f"Installing SwiftShader into {manifest.parent}", file=sys.stderr)
    manifest.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=manifest.parent) as folder:
        _download(Path(folder)).replace(manifest.with_name(_LIBRARY))
    driver = {"library_path": f"./{_LIBRARY}", "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
