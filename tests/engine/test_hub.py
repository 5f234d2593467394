"""Downloads, from a small hub that the test serves on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from pronk_engine import Engine, EngineConfig, StartupError
from pronk_engine.hub import fetch_metadata, fetch_weights
from pronk_engine.presets import PRESETS

COMMIT, TAGGED = "c" * 40, "d" * 40  # of the main branch, and of the tag v1
METADATA = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
WEIGHTS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"}
OTHERS = {"consolidated.safetensors", "original/model.safetensors", "onnx/config.json", "pytorch_model.bin"}


def contents(name: str) -> bytes:
    return name.encode().ljust(2**20 if name.endswith(".safetensors") else 0)


def etag(name: str) -> str:
    return hashlib.sha1(name.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        files = sorted(METADATA | WEIGHTS | OTHERS)
        commit = TAGGED if path.endswith("/v1") or TAGGED in path else COMMIT
        if path.endswith("/v2"):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/acme/unknown" in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/acme/gated/resolve/" in path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path:
            name = path.partition(f"{commit}/")[2]
            self.reply(200, contents(name), {"ETag": f'"{etag(name)}"', "X-Repo-Commit": commit})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(contents(name)), "oid": etag(name)} for name in files]
            self.reply(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": "acme/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args) -> None:
        pass


@pytest.fixture
def disconnect(monkeypatch, tmp_path):
    """Serves the hub, with an empty cache, until the function that it yields is called."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    template = f"{constants.ENDPOINT}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def stop() -> None:
        server.shutdown()
        server.server_close()

    yield stop
    stop()


pytestmark = pytest.mark.usefixtures("disconnect")


def names(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def ignore(stage: str, done: int, total: int) -> None:
    pass


def test_metadata_comes_without_weights_and_weights_without_duplicates(capfd) -> None:
    reports = []

    assert names(fetch_metadata("acme/model")) == METADATA
    assert names(fetch_weights("acme/model", lambda *report: reports.append(report))) == METADATA | WEIGHTS
    assert max(reports) == ("Downloading weights (MiB)", 2, 2)
    assert capfd.readouterr() == ("", "")


def test_a_cached_model_needs_no_network(disconnect) -> None:
    folder = fetch_weights("acme/model", ignore)
    disconnect()

    assert fetch_metadata("acme/model") == fetch_weights("acme/model", ignore) == folder


def test_a_revision_goes_to_the_download_dir_and_is_found_there_offline(disconnect, tmp_path: Path) -> None:
    download_dir = tmp_path / "new" / "models"

    folder = fetch_weights("acme/model", ignore, "v1", str(download_dir))
    disconnect()

    assert (folder.name, names(folder)) == (TAGGED, METADATA | WEIGHTS)
    assert folder.is_relative_to(download_dir)
    assert fetch_metadata("acme/model", "v1", str(download_dir)) == folder
    assert not (tmp_path / "cache").exists()


def test_a_bad_revision_or_download_dir_is_named(tmp_path: Path) -> None:
    (tmp_path / "file").touch()

    with pytest.raises(StartupError, match="--revision 'v2' is no branch"):
        fetch_metadata("acme/model", "v2")
    with pytest.raises(StartupError, match=r"--download-dir .* cannot be made a folder"):
        fetch_metadata("acme/model", None, str(tmp_path / "file"))


def test_what_is_not_cached_needs_the_network(disconnect) -> None:
    fetch_metadata("acme/model")
    disconnect()

    with pytest.raises(StartupError, match="could not be downloaded"):
        fetch_metadata("acme/other")
    with pytest.raises(StartupError, match="acme/model"):
        fetch_weights("acme/model", ignore)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/unknown", "has no such model"),
        ("acme/gated", "is gated"),
        ("./missing", "There is no folder"),
        ("models/acme/missing", "not a folder, a hub id or a preset"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(model: str, message: str) -> None:
    with pytest.raises(StartupError, match=message) as caught:
        fetch_metadata(model)
    assert "\n" not in str(caught.value)


def test_a_folder_is_used_as_it_is(tmp_path: Path) -> None:
    assert fetch_metadata(str(tmp_path)) == tmp_path
    with pytest.raises(StartupError, match=r"no \*\.safetensors"):
        fetch_weights(str(tmp_path), ignore)

    (tmp_path / "model.safetensors").touch()
    assert fetch_weights(str(tmp_path), ignore) == tmp_path


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_has_no_files(preset: str) -> None:
    assert fetch_metadata(preset) is None
    with pytest.raises(StartupError, match="--load-format must be dummy for a preset"):
        Engine(EngineConfig(preset))
