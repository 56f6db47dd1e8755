"""Builds, lints and tests the Java binding.

The JDK and Maven come from conda-forge. Maven's plugins and JUnit come from Debian, whose packages unpack into a Maven
repository, so Maven itself stays offline.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tools.debian import Apt, run
from tools.programs import conclude, failure_of
from tools.workspace import BUILD, ROOT, build, call, environment_with, installed, need, turn_at

_PROJECT = ROOT / "java"
# This release has the versions that pom.xml names, but for Surefire's.
_DEBIAN_RELEASE = "trixie"
_DEBIAN_SUREFIRE = "2.22.3"
_DEBIAN_PACKAGES = (
    *(f"libmaven-{name}-plugin-java" for name in ("compiler", "jar", "javadoc", "resources")),
    *("junit5", "libsurefire-java"),
)
# These programs end long before the JVM's optimising compiler would pay off.
_SHORT_RUN = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def _jdk(package_set: str = "java") -> Path:
    return need(package_set) / "lib/jvm"


def _install_plugins(root: Path) -> None:
    print(f"Installing Maven's plugins into {root}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        folder = Path(name)
        apt = Apt.of_debian(folder, [("deb", _DEBIAN_RELEASE)])
        apt.get("install", "--download-only", "--yes", "--no-install-recommends", *_DEBIAN_PACKAGES)
        for package in folder.glob("archives/*_all.deb"):
            run("dpkg-deb", "--extract", package, "root", folder=folder)
        shutil.move(folder / "root", root)


def _maven_package(properties: Mapping[str, str | Path]) -> list[str | Path]:
    repository = installed("maven-plugins", _install_plugins) / "usr/share/maven-repo"
    properties = {"maven.repo.local": repository, "surefire.version": _DEBIAN_SUREFIRE, **properties}
    return [
        *("env", f"JAVA_HOME={_jdk()}", f"MAVEN_OPTS={' '.join(_SHORT_RUN)}", "LC_ALL=C.UTF-8"),
        *(need("java") / "bin/mvn", "--batch-mode", "--offline", "--file", _PROJECT, "package"),
        *(f"-D{name}={value}" for name, value in properties.items()),
    ]


def cmake_options() -> list[str]:
    """What switches the Java parts on, for this machine or any other."""
    return ["-DPUMICE_BUILD_JAVA=ON", f"-DJAVA_HOME={_jdk()}"]


def build_jar(natives: Mapping[str, Path], out: Path, licenses: Path | None = None) -> Path:
    """Builds the jar and its Javadoc into the folder `out`, and gives the jar.

    `natives` gives each platform's folder, which has its two libraries among whatever else. `licenses` has those of the
    libraries inside them.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        staged, target = Path(name, "native"), Path(name, "target")
        for platform, folder in natives.items():
            pattern = {"linux": "lib{}.so", "macos": "lib{}.dylib", "windows": "{}.dll"}[platform.split("-")[0]]
            (staged / platform).mkdir(parents=True)
            for library in ("pumice", "pumice_jni"):
                shutil.copy(folder / pattern.format(library), staged / platform)
        properties: dict[str, str | Path] = {"pumice.natives": staged, "pumice.target": target}
        if licenses:
            properties["pumice.licenses"] = licenses.resolve()
        call(*_maven_package({**properties, "maven.test.skip": "true"}), "--quiet")
        jars = [Path(shutil.copy(jar, out)) for jar in target.glob("*.jar")]
    return next(jar for jar in jars if not jar.stem.endswith("-javadoc"))


def _lint() -> list[str | None]:
    sources = sorted(file for folder in (_PROJECT / "src", ROOT / "examples") for file in folder.rglob("*.java"))

    def failure(linter: str, properties: list[str], *arguments: str) -> str | None:
        jar = need("java-linters") / "libexec" / linter / f"{linter}.jar"
        java: list[str | Path] = [_jdk("java-linters") / "bin/java", *_SHORT_RUN, *properties]
        return failure_of([*java, "-jar", jar, *arguments, *sources], os.environ) and linter

    google = "-Dorg.checkstyle.google"
    rules = [f"{google}.severity=error", f"{google}.suppressionfilter.config={_PROJECT}/checkstyle-suppressions.xml"]
    return [
        failure("google-java-format", [], "--dry-run", "--set-exit-if-changed"),
        failure("checkstyle", rules, "-c", "/google_checks.xml"),
    ]


def check(*arguments: str) -> None:
    parser = argparse.ArgumentParser(
        "./dev java", description="Other arguments go to Maven, such as -Dtest=TensorTest."
    )
    parser.add_argument("--all", action="store_true", help="add OpenCL, and 200 exits of a JVM on each device")
    parser.add_argument("--device", metavar="URI", help="test on this device alone")
    options, rest = parser.parse_known_args(arguments)

    # CMake's cache keeps these options, so the one build then serves every command.
    build("build.ninja", quiet=True)
    with turn_at(BUILD):
        if "PUMICE_BUILD_JAVA:BOOL=ON" not in (BUILD / "CMakeCache.txt").read_text():
            call(need("tools") / "bin/cmake", "--log-level=WARNING", *cmake_options(), BUILD)
    build("pumice_cli", "pumice_jni", quiet=True)

    devices = options.device or ("cpu,vulkan://0,opencl://0" if options.all else "cpu,vulkan://0")
    properties = {"pumice.target": BUILD / "java/target", "pumice.devices": devices}
    if options.all:
        properties["pumice.exits"] = "200"
    tests = failure_of([*_maven_package(properties), *rest], environment_with("testing")) and "mvn"
    conclude([tests, *([] if rest else _lint())])
