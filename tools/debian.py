"""Fetches Debian's packages into a folder. It needs no root, and nothing outside that folder changes."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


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


def _mirror(folder: Path) -> str:
    """Where Debian's packages are: as the user says, or else where this system gets those of its own release."""
    if chosen := os.environ.get("PUMICE_DEBIAN_MIRROR"):
        return chosen
    system = platform.freedesktop_os_release()
    if system["ID"] == "debian":
        query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        for address in run("apt-get", *query, f"Release: {system.get('VERSION_CODENAME')}", folder=folder).split():
            return address
    raise UnavailableError("install debian-archive-keyring, and set PUMICE_DEBIAN_MIRROR to a mirror of Debian")


def unpack(packages: Path, root: Path) -> None:
    for package in packages.glob("*.deb"):
        run("dpkg-deb", "--extract", package, root, folder=packages)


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

    @staticmethod
    def of_this_system(folder: Path) -> Apt:
        """With fresh lists of the system's own sources."""
        apt = Apt(folder)
        with contextlib.suppress(UnavailableError):  # a source that fails may not be the one needed
            apt.get("update")
        return apt

    @staticmethod
    def of_debian(folder: Path, suites: Iterable[tuple[str, str]]) -> Apt:
        """With fresh lists of Debian's own `suites`, each such as ("deb-src", "trixie")."""
        mirror = _mirror(folder)
        apt = Apt(folder, "".join(f"{kind} [signed-by={_KEYRING}] {mirror} {suite} main\n" for kind, suite in suites))
        apt.get("update")
        return apt

    def get(self, *arguments: str) -> str:
        """Runs apt-get. What it downloads lands in the folder, or in `archives` there."""
        return run("apt-get", "--quiet", "--config-file", self._folder / "apt.conf", *arguments, folder=self._folder)
