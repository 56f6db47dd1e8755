"""Runs another system's programs on this one. Those for x86-64 Linux get the oldest C++ runtime that they allow."""

import contextlib
import re
import subprocess
from dataclasses import dataclass

from tools import wine
from tools.workspace import need


@dataclass
class Emulator:
    launcher: list
    environment: dict
    suffix: str = ""

    def run(self, *words, status=0, timeout=600, variables=None, **options):
        """Gives what the program printed. Wine's Python cannot use a terminal's or a file's descriptors, only pipes."""
        environment = {**self.environment, **(variables or {})}
        command = [*map(str, [*self.launcher, *words])]
        result = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=timeout, **options)
        output, errors = (text.decode().replace("\r\n", "\n") for text in (result.stdout, result.stderr))
        assert result.returncode == status, f"status {result.returncode}\n{output[-8000:]}{errors[-8000:]}"
        # Wine says this itself, of a thread that is ending just as its process does, and may be cut short.
        return output + re.sub(r"wine client error:\w+: (sendmsg: Bad file descriptor\n)?", "", errors)

    def path(self, path):
        """As the program would be told it."""
        return "Z:" + str(path).replace("/", "\\") if self.suffix else str(path)


@contextlib.contextmanager
def emulator_for(platform):
    if platform == "windows-x86_64":
        with wine.session() as environment:
            yield Emulator(["wine64"], environment, ".exe")
    elif platform == "linux-x86_64":
        yield Emulator([], {"LD_LIBRARY_PATH": str(need("oldest-runtime") / "lib")})
    else:
        system = need("gcc-aarch64") / "aarch64-conda-linux-gnu/sysroot"
        runtime = next(need("gcc-aarch64").glob("lib/gcc/*/*/libstdc++.so.6")).parent
        qemu = need("qemu") / "bin/qemu-execve-aarch64"
        # As variables, the settings also reach the programs that a program starts.
        settings = {"QEMU_EXECVE": qemu, "QEMU_LD_PREFIX": system, "QEMU_CPU": "max,sve=off,pauth=off"}
        yield Emulator([qemu, "-E", f"LD_LIBRARY_PATH={runtime}"], settings)
