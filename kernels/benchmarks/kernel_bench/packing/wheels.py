"""Fetches and opens wheels."""

import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def download(requirements: Sequence[str], python: str, folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={platform}" for platform in PLATFORMS)]
    if subprocess.run([*command, f"--dest={folder}", *requirements]).returncode:
        sys.exit(f"pip could not download the peers' wheels for Python {python}")


def find_wheel(folder: Path, name: str) -> Path:
    return next(folder.glob(f"{name}-*.whl"))


def named(member: str, package: str, patterns: Sequence[str]) -> bool:
    """Whether a file of a wheel matches one of `patterns` within `package`, or gives the wheel's version."""
    return member.endswith(".dist-info/METADATA") or any(fnmatch(member, f"{package}/{each}") for each in patterns)


def extract(wheel: Path, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
    with zipfile.ZipFile(wheel) as contents:
        contents.extractall(folder, filter(wanted, contents.namelist()))


def strip(folder: Path) -> None:
    # Symbols are much of a trimmed library. Without binutils the archive is only larger.
    if tool := shutil.which("strip"):
        subprocess.run([tool, *folder.rglob("*.so")], check=False)
