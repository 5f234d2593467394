"""Turns a model's name into a folder of its files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from pronk_engine.errors import StartupError
from pronk_engine.presets import PRESETS, is_preset

OnProgress = Callable[[str, int, int], None]

_METADATA = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "chat_template*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
]
_WEIGHTS = ["*.safetensors", "*.safetensors.index.json"]
# Subfolders and `consolidated` files hold the same weights again, in other layouts.
_DUPLICATES = ["*/*", "consolidated*"]


def fetch_metadata(model: str, revision: str | None = None, download_dir: str | None = None) -> Path | None:
    """The folder with the model's config, tokenizer and chat template, or None for a preset."""
    if is_preset(model):
        return None
    return _fetch(model, revision, download_dir, _METADATA, lambda stage, done, total: None)


def fetch_weights(
    model: str, progress: OnProgress, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """The same folder, with the safetensors files too. A download reports (stage, MiB done, MiB in all)."""
    folder = _fetch(model, revision, download_dir, _METADATA + _WEIGHTS, progress)
    if not any(folder.glob("*.safetensors")):
        raise StartupError(f"{model} has no *.safetensors files, and Pronk reads no other weight format.")
    return folder


def _fetch(
    model: str, revision: str | None, download_dir: str | None, patterns: list[str], progress: OnProgress
) -> Path:
    if model.startswith(("/", ".", "~")) or Path(model).exists():
        folder = Path(model).expanduser()
        if not folder.is_dir():
            raise StartupError(f"There is no folder {model}.")
        return folder
    cache = None if download_dir is None else _cache_folder(download_dir)
    try:
        return Path(
            snapshot_download(
                model,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=_DUPLICATES,
                tqdm_class=_bar(progress),
            )
        )
    except RevisionNotFoundError as error:
        raise StartupError(f"--revision {revision!r} is no branch, tag or commit of {model}.") from error
    except HFValidationError as error:
        raise StartupError(f"{model!r} is not a folder, a hub id or a preset ({', '.join(PRESETS)}).") from error
    except GatedRepoError as error:
        raise StartupError(
            f"{model} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN to that account's token."
        ) from error
    except RepositoryNotFoundError as error:
        raise StartupError(
            f"{model} is not a folder, and the Hugging Face Hub has no such model. If it is private, set HF_TOKEN."
        ) from error
    except Exception as error:  # The client lets through its transport's errors, whose types vary by version.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(f"{model} is not a folder, is not cached, and could not be downloaded: {reason}") from error


def _cache_folder(download_dir: str) -> Path:
    folder = Path(download_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"--download-dir {download_dir} cannot be made a folder: {error.strerror}.") from error
    return folder


def _bar(progress: OnProgress) -> type[tqdm]:
    """A progress bar class, the hub client's only hook, that draws nothing and reports the bytes written."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.counts_bytes = kwargs.get("name") == "huggingface_hub.snapshot_download"
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.counts_bytes:
                progress("Downloading weights (MiB)", int(self.n) >> 20, int(self.total) >> 20)

    return Bar
