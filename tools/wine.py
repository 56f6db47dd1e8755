"""Wine, unpacked from the system's own packages into the checkout, and the environment in which it runs programs."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.debian import Apt, unpack
from tools.workspace import environment_with, installed

_LIBRARIES = "usr/lib/x86_64-linux-gnu"


def _install(root: Path) -> None:
    print(f"Installing Wine into {root}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        folder = Path(name)
        # Its other dependencies are for sound, cameras and the like.
        Apt.of_this_system(folder).get("download", "wine64", "libwine", "libz-mingw-w64", "libunwind8")
        files = folder / "root"
        unpack(folder, files)
        # The package's own script would put zlib where Wine's DLLs find it, before and after the prefix is made.
        for place in (files / _LIBRARIES / "wine/x86_64-windows", files / "prefix/drive_c/windows/system32"):
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(files / "usr/x86_64-w64-mingw32/lib/zlib1.dll", place)
        files.rename(root)


@contextlib.contextmanager
def session() -> Iterator[dict[str, str]]:
    """Gives an environment with the software drivers in reach, in which `wine64 PROGRAM` runs a Windows program."""
    root = installed("wine", _install)
    programs, environment = root / "usr/lib/wine", environment_with("testing")
    server = programs / "wineserver64"
    environment |= {
        "PATH": os.pathsep.join([environment["PATH"], str(programs)]),
        "LD_LIBRARY_PATH": os.pathsep.join([environment["LD_LIBRARY_PATH"], str(root / _LIBRARIES)]),
        "LC_ALL": "C.UTF-8",  # in which Wine reads the names of files
        "WINEDEBUG": "-all",
        # Without these, it offers no download, writes no menus, and waits in no window after a crash.
        # Without WMI, Python names the system in an older way, and so avoids a function that Wine 8 lacks.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,wbemprox=d",
        "WINEPREFIX": str(root / "prefix"),
        "WINESERVER": str(server),
    }

    # A server that a program started would keep that program's pipes open, and end and start again all the time.
    def silently(*command: str | Path) -> None:
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    silently(server, "--persistent")
    try:
        silently(programs / "wine64", "winecfg", "-v", "win10")
        yield environment
    finally:
        silently(server, "--kill")
