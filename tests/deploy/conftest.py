import logging
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from pronk_server import cli, lifecycle
from tests.deploy import dockerfile


@pytest.fixture
def start(monkeypatch, caplog):
    """Gives an image's entry point a container's arguments, and returns what the real CLI would then run."""
    for package in ("pronk_server", "pronk_engine"):
        caplog.set_level(logging.INFO, package)  # so that the levels are put back afterwards

    def start(target, arguments, environment):
        started = SimpleNamespace(options=None)
        note = vars(started).update
        monkeypatch.setattr(lifecycle, "run", lambda config, options, _: note(config=config, options=options))
        monkeypatch.setattr(cli, "run_headless", lambda config, _: note(config=config))
        entry = dockerfile.command(target, "ENTRYPOINT")
        words = [*entry[entry.index("pronk") + 1 :], *arguments, "--host=127.0.0.1", "--port=0"]
        environment = {"PRONK_API_KEY": None, "VLLM_API_KEY": None} | environment
        result = CliRunner().invoke(cli.main, words, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started

    return start
