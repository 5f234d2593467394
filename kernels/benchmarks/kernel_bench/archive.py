"""Where the peers' archives lie, and how they are unpacked."""

import fcntl
import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[3] / ".peers"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def archive_path(family: str, python: str) -> Path:
    return FOLDER / f"{family}-python{python}.tar.xz"


def unpack(archive: Path) -> Path:
    """The folder that holds the archive's contents. Only the first caller, of any process, does the work."""
    cache = Path(tempfile.gettempdir(), f"pronk-peers-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    # Code is imported from here, and anyone can make a folder of this name.
    if cache.lstat().st_uid != os.getuid():
        raise PermissionError(f"{cache} belongs to another user")
    tree = cache / hashlib.sha256(archive.read_bytes()).hexdigest()[:16]
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            partial = cache / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            with tarfile.open(archive) as contents:
                contents.extractall(partial, filter="data")
            partial.rename(tree)
    return tree
