"""A model's folder, after people have edited it."""

import json
import shutil

import pytest

from pronk_engine import StartupError
from pronk_engine.hub import fetch_metadata
from pronk_server.sampling import SamplingDefaults
from pronk_server.tokenizer import Tokenizer
from tests.server.client import HELLO, SMOLLM2


@pytest.fixture
def folder(tmp_path):
    for file in fetch_metadata(SMOLLM2).glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "generation_config.json").write_text('{\n"temperature": 0.6\n}')
    return tmp_path


def test_files_saved_on_windows_mean_the_same(folder, tokenizer):
    for file in folder.iterdir():
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")

    assert Tokenizer.load(folder).apply_template(HELLO, {}) == tokenizer.apply_template(HELLO, {})
    assert SamplingDefaults.read(folder) == SamplingDefaults(temperature=0.6)


@pytest.mark.parametrize(
    ("name", "load"), [("chat_template.jinja", Tokenizer.load), ("generation_config.json", SamplingDefaults.read)]
)
def test_a_file_that_is_not_utf8_is_named(folder, name, load):
    (folder / name).write_text((folder / name).read_text(), "utf-16")

    with pytest.raises(StartupError, match=f"{name}.*utf-8"):
        load(folder)


def test_malformed_json_is_named_with_its_line(folder):
    (folder / "tokenizer_config.json").write_text('{\n"eos_token": "a",}')

    with pytest.raises(StartupError, match=r"tokenizer_config\.json: .* line 2"):
        Tokenizer.load(folder)


def test_a_template_that_does_not_compile_stops_the_start(folder):
    (folder / "chat_template.jinja").write_text("Hello\n{% fro message in messages %}")

    with pytest.raises(StartupError, match=r"chat template .* line 2: .*'fro'"):
        Tokenizer.load(folder)


@pytest.mark.parametrize(("field", "value"), [("top_p", 95), ("repetition_penalty", 0), ("max_new_tokens", -1)])
def test_a_default_that_would_fail_every_request_stops_the_start(folder, field, value):
    (folder / "generation_config.json").write_text(json.dumps({field: value}))

    with pytest.raises(StartupError, match=f"generation_config.json.*{field}"):
        SamplingDefaults.read(folder)
