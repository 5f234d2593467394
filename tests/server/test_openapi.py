"""The server's OpenAPI document, and what schemathesis makes of it."""

import os
import subprocess
import sys

import msgspec
import pytest

from pronk_server.app import App
from pronk_server.chat_schema import ChatBody
from pronk_server.options import ServerOptions
from tests.server.client import CHAT

AUTHORIZED = {"Authorization": "Bearer key"}
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
EXAMPLES = os.environ.get("PRONK_FUZZ_EXAMPLES", "25")  # for each route; raise it for a longer search


@pytest.fixture(scope="module")
def app():
    return App(ServerOptions(api_keys=("key",)))


def test_the_document_has_the_fields_the_keys_and_the_errors_that_the_server_has(client, engine):
    document = client.http.get("/openapi.json", headers=AUTHORIZED).json()

    fields = document["components"]["schemas"]["ChatBody"]["properties"]
    assert fields.keys() == {field.encode_name for field in msgspec.structs.fields(ChatBody)}
    assert fields["model"]["enum"] == ["scripted", None]
    assert "Envelope" in str(document["paths"][CHAT]["post"]["responses"]["400"])
    for path, item in document["paths"].items():
        ((method, operation),) = item.items()
        example = operation["requestBody"]["content"]["application/json"]["example"] if method == "post" else None
        assert client.http.request(method, path, json=example, headers=AUTHORIZED).status_code == 200
        assert (client.http.request(method, path, json=example).status_code == 401) == bool(operation["security"])


def test_schemathesis_finds_no_server_error(client, engine, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(client.http.base_url.join("/openapi.json"))]
    command += ["--header", "Authorization: Bearer key", "--checks", CHECKS, "--max-redirects", "0"]
    command += ["--phases", "examples,fuzzing", "--seed", "1", "--max-examples", EXAMPLES]
    command += ["--suppress-health-check", "all"]  # those time the generator, and fail on a busy machine
    direct = os.environ | {"no_proxy": "127.0.0.1"}

    result = subprocess.run(command, cwd=tmp_path, env=direct, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert len(engine.submitted) > 2, "Only the examples got as far as the engine."
