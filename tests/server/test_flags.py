"""The flags of `pronk serve`, and those carried over from `vllm serve`, without a real engine."""

import json
import logging
import shlex
import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from pronk_engine import EngineConfig, StartupError
from pronk_engine.runner.device import Device
from pronk_engine.runner.loading import load_model
from pronk_server import cli, lifecycle, loading
from pronk_server.app import App
from pronk_server.options import ServerOptions
from tests.server.client import CHAT, HELLO, SMOLLM2, Client, eventually
from tests.server.scripted import ScriptedEngine, scripted

TEMPLATE = "{{ greeting }}\n{% for message in messages %}{{ message.content }}\n{% endfor %}é"


@pytest.fixture
def serve(monkeypatch, caplog):
    """Runs a command line up to the point of loading, and gives what it would load, or its complaint."""
    for package in ("pronk_server", "pronk_engine"):
        caplog.set_level(logging.INFO, package)  # so that the levels are put back afterwards

    def serve(line, **environment):
        started = SimpleNamespace(config=None, options=None)
        monkeypatch.setattr(
            lifecycle, "run", lambda config, options, _: vars(started).update(config=config, options=options)
        )
        environment = {"PRONK_API_KEY": None, "VLLM_API_KEY": None} | environment
        arguments = ["serve", *shlex.split(line), "--port", "0"]
        result = CliRunner().invoke(cli.main, arguments, env=environment, catch_exceptions=False)
        assert (result.exit_code == 0) == (started.config is not None)
        started.output = result.output
        return started

    return serve


@pytest.fixture
def load(serve, app, monkeypatch):
    """Goes on to load the tokenizer and the defaults, and serves them from a scripted engine."""
    monkeypatch.setattr(loading, "Engine", lambda config, progress: closing(ScriptedEngine()))

    def load(line):
        started = serve(line)
        app.service = loading.load_service(started.config, started.options, stack)
        return app.service

    with ExitStack() as stack:
        yield load
        app.service = None


def test_no_flags_give_the_defaults(serve, caplog):
    started = serve("a/b")

    assert (started.config, started.options) == (EngineConfig("a/b"), ServerOptions())
    assert not caplog.messages


def test_a_command_line_for_vllm_is_carried_over(serve):
    started = serve(
        "a/b --served-model-name one two --api_key k1 k2 --api-key=k3 -tp 2 -dp 1 --pipeline-parallel-size 1 "
        "--max_model_len=32K --max-num-batched-tokens 1.5k --no_enable_prefix_caching --kv-cache-dtype fp8_e4m3 "
        "--seed 7 --revision v1_0 --download-dir my_models --shutdown-timeout 0 --generation-config vllm "
        "--max-num-queued-reqs 8 --max-num-queued-tokens 1M --block-size 128 --enable-expert-parallel "
        "--disable-custom-all-reduce "
        """--allowed-origins '["https://A.example:8443"]' --default-chat-template-kwargs '{"a_b": false}'"""
    )

    assert started.config == EngineConfig(
        "a/b",
        tensor_parallel_size=2,
        max_model_len=32768,
        max_num_batched_tokens=1500,
        enable_prefix_caching=False,
        kv_cache_dtype="fp8",
        seed=7,
        revision="v1_0",
        download_dir="my_models",
        block_size=128,
        enable_expert_parallel=True,
        disable_custom_all_reduce=True,
    )
    assert started.options == ServerOptions(
        names=("one", "two"),
        api_keys=("k1", "k2", "k3"),
        allowed_origins=("https://a.example:8443",),
        shutdown_timeout=0,
        max_num_queued_reqs=8,
        max_num_queued_tokens=2**20,
        template_kwargs={"a_b": False},
        generation_config="vllm",
    )


def test_the_model_may_follow_its_flags(serve):
    started = serve("--served-model-name one --served-model-name two a/b")

    assert (started.config.model, started.options.names) == ("a/b", ("one", "two"))


def test_other_words_for_what_pronk_does(serve):
    config = serve("a/b --kv-cache-dtype bfloat16 --max-model-len -1").config

    assert config == EngineConfig("a/b", dtype="bfloat16")


def test_each_unneeded_flag_logs_one_line_and_changes_nothing(serve, caplog):
    line = (
        "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --tokenizer-mode deepseek_v4 "
        "--no-enable-chunked-prefill --enable-prompt-tokens-details --trust-remote-code"
    )

    started = serve(f"a/b {line}")

    assert (started.config, started.options) == (EngineConfig("a/b"), ServerOptions())
    assert [message.split()[0] for message in caplog.messages] == [word for word in line.split() if word[0] == "-"]


@pytest.mark.parametrize(
    "flags",
    [
        "--kv-transfer-config {}",
        "--data-parallel-size 2",
        "--pipeline-parallel-size 2",
        "--headless",
        "--node-rank 2 --nnodes 2 -tp 2",
        "--nnodes 2",
        "--master-addr http://head",
        "--step-timeout 0",
        "--block-size 0",
        "--kv-cache-dtype fp8_e5m2",
        "--kv-cache-dtype bfloat16 --dtype float32",
        "--seed -1",
        f"--seed {2**63}",
        "--revision ''",
        "--max-model-len 0",
        "--max-model-len 1.5",
        "--max-num-queued-tokens lots",
        "--max-num-queued-reqs 0",
        "--ttft-slo-ms 0",
        "--max-step-ms -5",
        "--scheduling-policy lifo",
        "--shutdown-timeout -1",
        "--api-key key ''",
        "--allowed-origins https://a.example",
        """--allowed-origins '["https://a.example/"]'""",
        "--default-chat-template-kwargs []",
        "--chat-template absent.jinja",
        "--chat-template .",
        "--chat-template ''",
    ],
)
def test_what_cannot_be_served_is_refused_by_name(serve, flags):
    started = serve(f"a/b {flags}")

    assert started.config is None
    assert flags.split()[0] in started.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "drafts", "backoff"),
    [
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""", 3, True),
        ("""--speculative_config='{"method": "glm5_next_mtp", "model": "a/b"}'""", 1, True),
        ("""-sc '{"method": "mtp", "num-speculative-tokens": 7, "backoff": false}'""", 7, False),
        ("--speculative-config.method mtp --speculative_config.num_speculative_tokens=2 -sc.backoff false", 2, False),
        ("--served-model-name one two --spec-method mtp --spec_tokens 4", 4, True),
    ],
)
def test_drafts_are_asked_for_as_in_vllm(serve, flags, drafts, backoff):
    config = serve(f"a/b {flags}").config

    assert config == EngineConfig("a/b", num_speculative_tokens=drafts, speculative_backoff=backoff)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-sc mtp", "JSON object"),
        ("-sc {}", 'needs a "method"'),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", '"mtp", not "ngram"'),
        ("--spec-method mtp --spec-model c/d", "separate draft model"),
        ("--spec-method mtp -sc.quantization fp8", "no key 'quantization'"),
        ("--spec-method mtp --spec-tokens 0", "1 or more"),
        ("--spec-method mtp --spec-tokens 8", "to 7, not 8"),
        ("--spec-method mtp --spec-tokens true", "num_speculative_tokens"),
        ("--spec-method mtp -sc.backoff no", "backoff"),
    ],
)
def test_drafts_that_cannot_be_served_are_refused_with_the_reason(serve, flags, reason):
    complaint = serve(f"a/b {flags}").output

    assert complaint.startswith("error: --speculative-config") and reason in complaint


def test_a_block_size_that_is_not_the_devices_is_refused_before_any_weights_are_read():
    cpu = Device(torch.device("cpu"), torch.float32, 0)

    with pytest.raises(StartupError, match="--block-size 32 is not supported: a page holds 16 tokens on the CPU"):
        load_model(EngineConfig("a/b", block_size=32), None, cpu, 0, "", None)


def test_keys_come_from_the_flag_or_else_the_environment(serve):
    both = {"PRONK_API_KEY": "two words\n", "VLLM_API_KEY": "theirs"}

    assert serve("a/b --api-key given", **both).options.api_keys == ("given",)
    assert serve("a/b", **both).options.api_keys == ("two words",)
    assert serve("a/b", VLLM_API_KEY="theirs").options.api_keys == ("theirs",)
    assert "VLLM_API_KEY is empty" in serve("a/b", VLLM_API_KEY="").output


@pytest.mark.parametrize("line", ["--api-key secret1 secret2 secret3 a/b", "a/b --api-key 'secret\n1'", "a/b --help"])
def test_no_complaint_quotes_a_key(line):
    result = CliRunner().invoke(cli.main, ["serve", *shlex.split(line)], env={"PRONK_API_KEY": "secret"})

    assert "--api-key" in result.output
    assert "secret" not in result.output


def test_a_template_is_the_same_inline_or_however_its_file_was_saved(serve, tmp_path):
    clean, windows, wide = (tmp_path / name for name in ("clean", "windows", "wide"))
    clean.write_text(TEMPLATE, "utf-8")
    windows.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    wide.write_text(TEMPLATE, "utf-16")

    for given in (clean, windows, TEMPLATE, windows.read_bytes().decode()):
        assert serve(f"a/b --chat-template '{given}'").options.chat_template == TEMPLATE
    assert serve(f"a/b --chat-template '{TEMPLATE * 100}'").options.chat_template == TEMPLATE * 100
    assert "UTF-8" in serve(f"a/b --chat-template {wide}").output


def test_names_a_template_its_variables_and_sampling_defaults_reach_requests(load, client, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))
    service = load(
        f"{SMOLLM2} --served-model-name one two --generation-config {tmp_path} --chat-template '{TEMPLATE}' "
        """--default-chat-template-kwargs '{"greeting": "Good day"}'"""
    )

    reply = client.http.post(CHAT, json={"model": "two", "messages": HELLO}).json()

    ((prompt, sampling),) = service.engine.submitted
    assert service.tokenizer.decode(prompt) == "Good day\nHello\né"
    assert (reply["model"], sampling.temperature) == ("one", 0.25)
    assert [model.id for model in client.sdk.models.list()] == ["one", "two"]


def test_the_models_sampling_defaults_can_be_set_aside(load, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.25}))

    assert load(f"{tmp_path}").defaults.temperature == 0.25
    assert load(f"{tmp_path} --generation-config vllm").defaults.temperature is None


@pytest.mark.parametrize(
    "flags",
    [
        "--generation-config absent",
        "--chat-template {{a}}",
        f"""--default-chat-template-kwargs '{{"tokenize": true}}' --tokenizer {SMOLLM2}""",
    ],
)
def test_a_flag_that_does_not_suit_the_model_is_refused_by_name(load, tmp_path, flags):
    with pytest.raises(StartupError, match=flags.split()[0]):
        load(f"{tmp_path} {flags}")


@pytest.mark.parametrize("grace", [0, 1])
def test_open_requests_get_the_shutdown_timeout(tokenizer, grace):
    app = App()
    with socket.create_server(("127.0.0.1", 0)) as listener, scripted(app, tokenizer) as engine, ExitStack() as stack:
        engine.hold_after = 0
        client = stack.enter_context(Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "scripted"))
        with lifecycle.serve_http(app, listener, lambda: engine.fail("Closed."), grace):
            stack.enter_context(client.begin(CHAT, messages=HELLO))
            assert eventually(lambda: engine.stats.running == 1)
            stopping = time.monotonic()

    assert grace <= time.monotonic() - stopping < grace + 5
