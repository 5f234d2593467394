import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from pronk_server.cli import main
from tests.bench.mock import mock_server


class Run(NamedTuple):
    code: int
    output: str
    result: dict | None

    @property
    def point(self):
        [point] = self.result["points"]
        return point

    def each(self, field):
        return [request[field] for request in self.point["requests"]]


@pytest.fixture
def mock():
    with mock_server() as mock:
        yield mock


@pytest.fixture
def pronk(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in "PRONK_API_KEY", "OPENAI_API_KEY":
        monkeypatch.delenv(name, raising=False)

    def run(line):
        outcome = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        return Run(outcome.exit_code, outcome.output, None)

    return run


@pytest.fixture
def bench(pronk, mock):
    def run(flags, url=mock.url):
        path = Path("result.json")
        path.unlink(missing_ok=True)
        done = pronk(f"bench {url} -o {path} {flags}")
        return done._replace(result=json.loads(path.read_text()) if path.exists() else None)

    return run
