"""`pronk serve` as users run it, on the CPU, with real weights."""

import functools
import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from pronk_engine.hub import fetch_metadata
from tests.engine.checkpoints import load_reference, reference_logprobs, tiny_minimax, write_checkpoint, write_fp8_twin
from tests.server.client import CHAT, COMPLETIONS, HELLO, SMOLLM2, eventually
from tests.server.markup import vocabulary
from tests.server.process import GRANITE, all_ended, begun_stream, pronk_serve
from tests.server.test_agents import WEATHER, user

CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Green."},
        {"role": "user", "content": "Why is grass that colour?"},
    ],
]
REPLY_TOKENS = 12


@functools.cache
def transformers_replies(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    replies = []
    for messages in CONVERSATIONS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=REPLY_TOKENS, do_sample=False)
        replies.append(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
    return replies


def greedy_replies(server):
    def ask(messages):
        return server.chat(messages, temperature=0, max_tokens=REPLY_TOKENS).choices[0].message.content

    with ThreadPoolExecutor() as pool:
        return list(pool.map(ask, CONVERSATIONS))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """SmolLM2's config, shrunk, for dummy weights. It has no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    config = json.loads((fetch_metadata(SMOLLM2) / "config.json").read_text())
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    (folder / "config.json").write_text(
        json.dumps(config | sizes | {"vocab_size": 100_000, "tie_word_embeddings": False})
    )
    return folder


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with pronk_serve(tmp_path_factory.mktemp("smollm2"), SMOLLM2, "--max-num-seqs", "4") as server:
            yield server.wait_until_ready()

    def test_greedy_text_equals_transformers_streamed_or_not(self, server):
        expected = transformers_replies(SMOLLM2)
        stream = server.chat(CONVERSATIONS[1], temperature=0, max_tokens=REPLY_TOKENS, stream=True)

        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected[1]
        assert greedy_replies(server) == expected
        assert "Paris" in expected[0]

    @pytest.mark.parametrize("max_tokens", [0, 1])
    def test_echoed_logprobs_equal_transformers(self, server, encode, max_tokens):
        prompts = [encode("The springbok leaps into the air. " * 40), encode("One, two"), encode("One")]
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

        reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)

        for prompt, choice in zip(prompts, reply.choices, strict=True):
            with torch.no_grad():
                logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
            tokens = prompt[1:] + [logprobs[-1].argmax().item()] * max_tokens
            expected = [logprobs[position, token].item() for position, token in enumerate(tokens)]
            likeliest = logprobs.amax(-1)[: len(tokens)].tolist()
            assert choice.logprobs.token_logprobs[0] is None
            assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
            assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(likeliest, abs=1e-3)

    def test_a_seed_repeats_its_samples_and_they_differ(self, server):
        first, second = (
            [choice.text for choice in server.complete("Once upon a time", seed=7, n=3, max_tokens=8).choices]
            for _ in range(2)
        )

        assert first == second
        assert len(set(first)) > 1

    def test_a_repeated_prompt_is_cached_and_timed(self, server):
        first, second = (server.complete(list(range(100, 400)), max_tokens=1) for _ in range(2))

        assert first.usage.prompt_tokens_details.cached_tokens == 0
        assert 0 < second.usage.prompt_tokens_details.cached_tokens < 300
        ttft = first.timings.pop("ttft_ms")
        assert min(first.timings.values()) > 0
        assert sum(first.timings.values()) == pytest.approx(ttft)

    def test_a_short_prompt_overtakes_one_of_4000_tokens(self, server):
        with server.begin(COMPLETIONS, prompt=list(range(4000)), max_tokens=1):
            assert eventually(lambda: server.load()[0] == 1)

            server.complete("Hello", max_tokens=1)

            assert server.load()[0] == 1
        assert eventually(lambda: server.load() == (0, 0, 0))

    @pytest.mark.parametrize("stream", [False, True])
    def test_hang_ups_bring_the_gauges_to_zero(self, server, stream):
        connections = [server.begin(CHAT, messages=HELLO, ignore_eos=True, stream=stream) for _ in range(6)]
        assert eventually(lambda: server.load()[:2] == (4, 2))

        for connection in connections:
            connection.close()

        assert eventually(lambda: server.load() == (0, 0, 0), seconds=30)


@pytest.mark.slow
def test_granite_equals_transformers_and_calls_a_tool_of_its_own_accord(tmp_path):
    messages, asked = user("What is the weather in Paris?"), {"tools": [WEATHER], "temperature": 0, "max_tokens": 32}

    with pronk_serve(tmp_path, GRANITE, "--max-model-len", "384", "--max-num-seqs", "2") as server:
        replies = greedy_replies(server.wait_until_ready())
        [first] = server.chat(messages, **asked).choices
        [call] = first.message.tool_calls
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        second = server.chat(messages, **asked)

    assert replies == transformers_replies(GRANITE)
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 100


@pytest.mark.slow
@pytest.mark.parametrize(("model", "ranks"), [(SMOLLM2, 3), (GRANITE, 2)])
def test_several_ranks_give_transformers_greedy_text(tmp_path, model, ranks):
    expected = transformers_replies(model)

    with pronk_serve(tmp_path, model, "--dtype", "float32", "-tp", str(ranks), "--max-model-len", "512") as server:
        assert greedy_replies(server.wait_until_ready()) == expected


def test_a_simulated_rank_starts_serves_token_ids_and_stops_cleanly(tmp_path, tiny_model):
    flags = "--load-format dummy --simulate-tp 2 --served-model-name tiny --num-gpu-blocks-override 9"
    with pronk_serve(tmp_path, tiny_model, *flags.split(), "--max-model-len", "64") as server:
        assert server.http.get("/health").status_code == 503
        server.wait_until_ready()
        chunks = server.chunks(COMPLETIONS, model="tiny", prompt=[5, 6], ignore_eos=True, return_token_ids=True)

        assert [len(chunk["choices"][0]["token_ids"]) for chunk in chunks] == [1] * 16
        assert chunks[-1]["timings"]["modelled_link_ms"] > 0
        assert server.metric("vllm:cache_config_info", model_name="tiny", num_gpu_blocks="9") == 1
        children = psutil.Process(server.process.pid).children()

    assert server.process.returncode == 0
    assert all_ended(children)
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_a_request_that_cannot_meet_the_slo_is_refused_and_leaves_nothing(tmp_path, tiny_model):
    with pronk_serve(tmp_path, tiny_model, "--load-format", "dummy", "--ttft-slo-ms", "1") as server:
        response = server.wait_until_ready().http.post(COMPLETIONS, json={"prompt": [5] * 8000, "stream": True})

        assert (response.status_code, response.json()["error"]["code"]) == (503, "ttft_slo")
        assert int(response.headers["retry-after"]) >= 1 and server.load() == (0, 0, 0)


@pytest.mark.slow
def test_a_borrowed_tokenizer_serves_chat_until_the_engine_dies(tmp_path, tiny_model):
    with pronk_serve(tmp_path, tiny_model, "--load-format", "dummy", "--tokenizer", SMOLLM2) as server:
        server.wait_until_ready()
        unknown = server.chat(max_tokens=3, logit_bias={"99999": 100})
        assert (unknown.choices[0].message.content, unknown.usage.completion_tokens) == ("", 3)

        children = psutil.Process(server.process.pid).children()
        with server.http.stream("POST", CHAT, json={"messages": HELLO, "ignore_eos": True, "stream": True}) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            children[-1].kill()
            assert eventually(lambda: server.http.get("/health").status_code == 503)
            *_, last = lines

        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "engine_failed"
        assert server.process.wait(60) == 1
        assert all_ended(children)
        assert server.log.read_text().splitlines()[-1].startswith("error: The engine failed: ")


@pytest.mark.slow
def test_an_mxfp8_minimax_on_two_ranks_equals_transformers(tmp_path):
    encoder = vocabulary("minimax", True).encoder
    raw = tiny_minimax(layers=2, vocab_size=encoder.get_vocab_size(), eos_token_id=0)
    plain = write_checkpoint(tmp_path / "plain", raw)
    folder = write_fp8_twin(plain, tmp_path / "mxfp8")
    PreTrainedTokenizerFast(tokenizer_object=encoder, eos_token="<eos>").save_pretrained(folder)
    prompt = "The springbok leaps into the air. " * 4

    with pronk_serve(tmp_path, folder, "--tensor-parallel-size", "2") as server:
        reply = server.wait_until_ready().complete(prompt, echo=True, logprobs=0, max_tokens=1, temperature=0)

    model, tokens = load_reference(plain), encoder.encode(prompt).ids
    tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    expected = reference_logprobs(model, tokens).tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_a_signal_refuses_new_work_while_streams_finish_and_a_second_ends_the_rest(tmp_path, tiny_model):
    flags = "--load-format", "dummy", "--shutdown-timeout", "200"
    with pronk_serve(tmp_path, tiny_model, *flags) as server, ThreadPoolExecutor() as pool:
        children = psutil.Process(server.wait_until_ready().process.pid).children()
        body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}
        whole, stream = (pool.submit(server.http.post, COMPLETIONS, json=body | {"stream": s}) for s in (False, True))
        assert eventually(lambda: server.load()[0] == 2)

        with begun_stream(server, 100) as events:
            for process in (server.process, *children):  # as systemd does
                process.terminate()
            assert eventually(lambda: "Stopping" in server.log.read_text())
            for refused in (server.http.post(COMPLETIONS, json=body), server.http.get("/health")):
                assert (refused.status_code, refused.json()["error"]["code"]) == (503, "draining")
                assert (refused.headers["retry-after"], refused.headers["connection"]) == ("1", "close")
            assert list(events)[99:] == ["[DONE]"]
        assert server.load()[0] == 2
        server.process.terminate()

        assert (whole.result().status_code, whole.result().json()["error"]["type"]) == (500, "server_error")
        assert stream.result().text.endswith(f"data: {whole.result().text}\n\n")
        assert server.process.wait(60) == 0
    assert all_ended(children)
    assert "Traceback" not in server.log.read_text()


def failure_of(model, *flags):
    command = [sys.executable, "-m", "pronk_server", "serve", str(model), "--device", "cpu", "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    *progress, message = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert all(" INFO " in line for line in progress), result.stderr
    assert message.startswith("error: ")
    return message


def test_a_port_in_use_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])

        assert f"127.0.0.1:{port}: Address already in use" in failure_of(tmp_path / "absent", "--port", port)


def test_flags_that_conflict_are_reported_before_the_model_is_looked_at(tmp_path):
    assert "--load-format must be dummy" in failure_of(tmp_path / "absent", "--simulate-tp", "2")


def test_an_unknown_architecture_is_one_message(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}))

    assert "gpt2" in failure_of(tmp_path, "--load-format", "dummy").lower()


@pytest.mark.slow
def test_a_rank_count_that_does_not_divide_is_one_message():
    assert re.search(r"\b9\b.*\b2\b|\b2\b.*\b9\b", failure_of(SMOLLM2, "-tp", "2"))


@pytest.mark.slow
def test_a_missing_or_broken_tokenizer_is_one_message(tmp_path, tiny_model):
    assert "has no tokenizer.json" in failure_of(SMOLLM2, "--tokenizer", str(tiny_model))

    shutil.copy(tiny_model / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": 1}')
    assert "Cannot load the tokenizer" in failure_of(tmp_path, "--load-format", "dummy")


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "pronk_server", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi"}
