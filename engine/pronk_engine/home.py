"""Stands in for the account and the home folder that a container's user id may lack."""

import getpass
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def provide_home() -> None:
    """Sets variables that torch and the hub client read as they are imported. Those that the user set are kept."""
    try:
        getpass.getuser()  # before 2.13, torch fails to import its compiler without a name
    except (KeyError, OSError):
        os.environ["USER"] = f"uid{os.getuid()}"
    home = Path(os.path.expanduser("~"))
    if "TRITON_CACHE_DIR" not in os.environ and not _writable(Path(os.getenv("TRITON_HOME", home), ".triton/cache")):
        _move("TRITON_CACHE_DIR", "triton", "compiled kernels")
    models = Path(os.getenv("XDG_CACHE_HOME", home / ".cache"), "huggingface")
    # Models that are already downloaded may be mounted read-only.
    if "HF_HOME" not in os.environ and not os.path.isdir(models) and not _writable(models):
        _move("HF_HOME", "huggingface", "downloads")


def _writable(folder: Path) -> bool:
    """Whether files could be made in it, once it is made itself. With no home at all, the path starts with a `~`."""
    return folder.is_absolute() and os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK)


def _move(variable: str, name: str, contents: str) -> None:
    with suppress(OSError):  # then whatever first needs the cache says that it cannot be written
        spare = Path(tempfile.gettempdir(), f"pronk-cache-{os.getuid()}")  # the same after a restart
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():  # Triton runs what it finds there
            os.environ[variable] = str(spare / name)
            logger.warning("With no writable home, %s go to %s. Set %s to keep them.", contents, spare / name, variable)
