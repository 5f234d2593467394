"""What an operator sees: health, hang-ups, timings, logs and metrics."""

import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from msgspec.structs import replace

from pronk_engine import Logprobs
from pronk_server.app import App
from tests.server.client import CHAT, COMPLETIONS, HELLO, eventually
from tests.server.scripted import scripted, serving

LONG_NAME = "x" * 2**14  # is in every chunk, so that a few hundred fill the sockets' buffers
PARTS = {
    "tokenize_ms": "pronk:request_tokenize_time_seconds",
    "queue_ms": "vllm:request_queue_time_seconds",
    "prefill_ms": "vllm:request_prefill_time_seconds",
    "deliver_ms": "pronk:request_deliver_time_seconds",
}


def test_everything_is_503_until_the_model_is_loaded(client):
    for response in (client.http.get("/health"), client.http.post(CHAT, json={"messages": HELLO})):
        assert (response.status_code, response.json()["error"]["code"]) == (503, "starting")
        assert response.headers["retry-after"]


def test_the_small_routes(client, engine):
    (model,) = client.sdk.models.list()
    tokenized = client.http.post("/tokenize", json={"prompt": "Hi there, friend"}).json()

    assert client.http.get("/health").status_code == 200
    assert (model.id, model.object, model.owned_by, model.max_model_len) == ("scripted", "model", "pronk", 8192)
    assert model.root == "some/model"
    assert tokenized == {"tokens": engine.script, "count": 4, "max_model_len": 8192}
    assert client.http.post("/detokenize", json={"tokens": engine.script}).json() == {"prompt": "Hi there, friend"}


def test_an_engine_failure_reaches_open_requests_and_health(client, engine):
    engine.hold_after = 1
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(client.http.post, CHAT, json={"messages": HELLO})
        stream = client.chat(stream=True)
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Hi"]
        assert eventually(lambda: engine.stats.running == 2)

        engine.fail("Rank 1 died.")

        with pytest.raises(openai.APIError, match="Rank 1 died"):
            next(stream)
        assert (whole.result().status_code, whole.result().json()["error"]["type"]) == (503, "server_error")
    assert client.http.get("/health").status_code == 503


def test_a_fault_in_the_server_ends_a_stream_with_an_error_event(client, engine, monkeypatch, caplog):
    engine.hold_after = 1
    stream = client.complete(stream=True)
    next(stream)
    monkeypatch.setattr("pronk_server.choice.Choice.advance", lambda *_: 1 / 0)
    engine.hold_after = 2

    with pytest.raises(openai.APIError, match="Its log has the cause"):
        next(stream)
    assert "ZeroDivisionError" in caplog.text
    assert client.load() == (0, 0, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_sent", [0, 2])
def test_hanging_up_aborts_running_and_queued_requests(client, engine, caplog, stream, tokens_sent):
    caplog.set_level(logging.INFO, "pronk_server")
    engine.hold_after = tokens_sent
    connections = [client.begin(CHAT, messages=HELLO, stream=stream, n=2) for _ in range(3)]
    assert eventually(lambda: client.load() == (4, 2, 0.2))

    for connection in connections:
        connection.close()

    assert eventually(lambda: client.load() == (0, 0, 0))
    assert eventually(lambda: caplog.text.count(" aborted: ") == 3)
    assert {record.levelno for record in caplog.records} == {logging.INFO}


def test_a_stream_that_is_not_read_is_cut_off_and_one_that_only_pauses_is_whole(app, client, engine, monkeypatch):
    monkeypatch.setattr("pronk_server.generation.MOST_UNSENT", 1000)
    engine.script, engine.tokens_a_step, app.service.name = [5] * 1000, 4, LONG_NAME
    body = {"prompt": [5], "max_tokens": 1000, "stream": True}
    with (
        client.http.stream("POST", COMPLETIONS, json=body | {"n": 3}) as unread,
        client.http.stream("POST", COMPLETIONS, json=body) as paused,
    ):
        assert eventually(lambda: len(engine.submitted) == 4 and client.load() == (0, 0, 0))
        assert client.complete(max_tokens=1).usage.completion_tokens == 1
        (*cut, error), (*whole, done) = (each.read().strip().split(b"\n\n") for each in (unread, paused))

    assert b'"code":"slow_client"' in error and len(cut) < 2000
    assert (sum(event.startswith(b"data:") for event in whole), done) == (1000, b"data: [DONE]")


def test_a_connection_that_takes_nothing_is_dropped_and_gives_up_its_place(monkeypatch):
    monkeypatch.setattr("pronk_server.lifecycle.UNREAD_SECONDS", 1)
    app = App()
    with serving(app) as client, scripted(app, None) as engine:
        engine.script, engine.tokens_a_step, engine.hold_after, app.service.name = [5] * 1001, 100, 1000, LONG_NAME
        with client.begin(COMPLETIONS, prompt=[5], max_tokens=2000, stream=True):
            assert eventually(lambda: engine.submitted)

            assert eventually(lambda: not app.busy and client.load() == (0, 0, 0), seconds=30)


@pytest.mark.parametrize("route", [COMPLETIONS, "/tokenize"])
def test_health_answers_while_a_prompt_is_tokenized(client, engine, tokenizer, monkeypatch, route):
    begun, answered = threading.Event(), threading.Event()

    def slow_encode(text, add_special_tokens):
        begun.set()
        assert answered.wait(60)
        return [5]

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.http.post, route, json={"prompt": "a"})
        assert begun.wait(60)
        assert client.http.get("/health").status_code == 200
        answered.set()
        assert slow.result().status_code == 200


@pytest.mark.parametrize(
    ("fields", "on_the_loop"),
    [
        ({"prompt": [5] * 13_312}, True),
        ({"prompt": [5] * 100_000}, False),
        ({"prompt": [[5], [6]]}, False),
        ({"prompt": [5], "n": 2}, False),
        ({"prompt": [5], "echo": True}, False),
    ],
)
def test_only_one_short_prompt_of_ids_is_checked_on_the_event_loop(app, client, monkeypatch, fields, on_the_loop):
    threads = []
    with scripted(app, None, max_model_len=2**17) as engine:
        check = engine.check
        monkeypatch.setattr(engine, "check", lambda *args: threads.append(threading.current_thread()) or check(*args))

        assert client.http.post(COMPLETIONS, json=fields).status_code == 200

    assert (threads[0].name == "http") == on_the_loop


def test_a_streams_headers_do_not_wait_for_its_first_token(client, engine):
    engine.hold_after = 0

    with client.http.stream("POST", COMPLETIONS, json={"prompt": [5], "stream": True}, timeout=5) as response:
        assert response.status_code == 200
        assert len(engine.submitted) == 1


def test_the_parts_of_the_ttft_sum_to_it_in_replies_and_histograms(client, engine):
    *chunks, finishing, usage = client.chunks(CHAT, messages=HELLO, stream_options={"include_usage": True})
    both = finishing["timings"], client.complete().timings

    assert not any("timings" in chunk for chunk in (*chunks, usage))
    for timings in both:
        assert timings.keys() == {"ttft_ms", *PARTS}
        assert min(timings.values()) >= 0
        assert sum(timings[part] for part in PARTS) == pytest.approx(timings["ttft_ms"])
    for part, name in (PARTS | {"ttft_ms": "vllm:time_to_first_token_seconds"}).items():
        assert client.metric(f"{name}_sum") == pytest.approx(sum(timings[part] for timings in both) / 1e3)


def test_modelled_link_time_stands_apart(app, client):
    with scripted(app, None, simulate_tp=4):
        timings = client.complete([5]).timings

    assert timings["modelled_link_ms"] == 250
    assert sum(timings[part] for part in PARTS) == pytest.approx(timings["ttft_ms"])


def test_a_request_logs_one_line_with_its_id_and_without_its_prompt(client, engine, caplog):
    caplog.set_level(logging.INFO, "pronk_server")

    response = client.http.post(COMPLETIONS, json={"prompt": "a secret"}, headers={"X-Request-Id": "%s [b]7"})

    (line,) = caplog.messages
    assert response.headers["x-request-id"] == "%s [b]7"
    assert line.startswith("Request '%s [b]7' finished: prompt_tokens=2 ")
    assert all(f"{name}={value:.1f}" in line for name, value in response.json()["timings"].items())
    assert "secret" not in line


def test_a_missing_or_unprintable_request_id_is_replaced(client, engine):
    headers = {}, {}, {"X-Request-Id": b"\xe9t\xe9"}, {"X-Request-Id": "x" * 257}

    ids = {client.http.get("/health", headers=each).headers["x-request-id"] for each in headers}

    assert [len(each) for each in ids] == [32] * 4


def test_the_metrics_have_vllms_names_and_labels(client, engine):
    client.complete([5, 6, 7], n=2)
    client.complete([5], max_tokens=2)

    expected = {
        "prompt_tokens_total": 4,
        "generation_tokens_total": 12,
        "inter_token_latency_seconds_count": 9,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "num_preemptions_total": 3,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 16,
        "kv_cache_usage_perc": 0,
        "gpu_cache_usage_perc": 0,
    }
    assert {name: client.metric(f"vllm:{name}") for name in expected} == expected
    assert client.metric("vllm:request_success_total", finished_reason="stop") == 2
    assert client.metric("vllm:request_success_total", finished_reason="length") == 1
    assert client.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="100") == 1
    assert {(each.labels["model_name"], each.labels["engine"]) for each in client.samples()} == {("scripted", "0")}


def test_drafts_are_counted_under_vllms_names(client, engine):
    name = "vllm:spec_decode_num_{}_total".format
    assert name("drafts") not in {each.name for each in client.samples()}
    engine.capacity = replace(engine.capacity, drafts=2)
    assert client.metric(name("accepted_tokens_per_pos"), position="1") == 0

    engine.draft_counts = {"draft_checks": 5, "draft_tokens": 9, "accepted_tokens": 6, "accepted_by_position": (4, 2)}

    assert [client.metric(name(each)) for each in ("drafts", "draft_tokens", "accepted_tokens")] == [5, 9, 6]
    assert [client.metric(name("accepted_tokens_per_pos"), position=each) for each in "01"] == [4, 2]


@pytest.mark.parametrize("stop", [None, "ere,"])
def test_tokens_that_come_together_give_the_same_stream(client, engine, stop):
    def stream():
        chunks = client.complete(stream=True, logprobs=1, stop=stop, stream_options={"include_usage": True})
        return [(chunk.choices, chunk.usage) for chunk in chunks]

    singly = stream()
    engine.tokens_a_step = 4

    assert stream() == singly
    tokens = singly[-1][1].completion_tokens
    assert tokens == (3 if stop else 5)
    assert client.metric("vllm:generation_tokens_total") == 2 * tokens
    assert client.metric("vllm:inter_token_latency_seconds_count") == 2 * (tokens - 1)


def test_a_token_that_cannot_be_sampled_has_a_logprob_that_json_can_hold(client, engine, monkeypatch):
    monkeypatch.setattr("tests.server.scripted.score", lambda token, rivals: Logprobs(-math.inf, []))

    assert client.complete(logprobs=0, max_tokens=1).choices[0].logprobs.token_logprobs == [-9999]
