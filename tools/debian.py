"""Fetches Debian's packages into a folder. It needs no root, and nothing outside that folder changes."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path


class UnavailableError(Exception):
    """This system's packages lack what is wanted, or they are out of reach."""


def run(*command: str | Path, folder: Path) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise UnavailableError(f"cannot run {command[0]}: {error.strerror}") from error
    if result.returncode != 0:
        raise UnavailableError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


class Apt:
    """apt with lists of its own in `folder`. Given `sources`, it uses those alone, as on an empty system."""

    def __init__(self, folder: Path, sources: str | None = None) -> None:
        if shutil.which("apt-get") is None:
            raise UnavailableError("this system has no apt")
        self._folder = folder
        for name in ("lists/partial", "archives/partial", "nothing"):
            (folder / name).mkdir(parents=True)
        settings = {"Dir::State::Lists": folder / "lists", "Dir::Cache": folder, "Acquire::Languages": "none"}
        if sources is not None:
            (folder / "sources.list").write_text(sources)
            (folder / "status").touch()
            settings |= {
                "Dir::Etc::SourceList": folder / "sources.list",
                "Dir::Etc::SourceParts": folder / "nothing",
                "Dir::Etc::PreferencesParts": folder / "nothing",
                "Dir::State::Status": folder / "status",
                "Dir::State::Extended_States": folder / "extended_states",
                "Debug::NoLocking": "true",
            }
        (folder / "apt.conf").write_text(
            "".join(f'{name} "{value}";\n' for name, value in settings.items())
            # The system's hooks would update the system's files.
            + "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))
        )

    def get(self, *arguments: str) -> str:
        """Runs apt-get. What it downloads lands in the folder, or in `archives` there."""
        return run("apt-get", "--quiet", "--config-file", self._folder / "apt.conf", *arguments, folder=self._folder)
