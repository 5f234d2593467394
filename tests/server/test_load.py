"""What protects the time to first token: the queue's default bound, deadlines, and the order of prompts."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import openai
import pytest

from pronk_server.app import App
from pronk_server.options import ServerOptions
from tests.server.client import COMPLETIONS, eventually
from tests.server.scripted import scripted, serving


@pytest.fixture(scope="module")
def app():
    return App(ServerOptions(ttft_slo_ms=2000))


def refusals(client, code):
    return client.metric("pronk:request_refused_total", code=code)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_would_be_late_gets_a_503_and_no_stream(client, engine, stream):
    engine.late, before = 2.3, refusals(client, "ttft_slo")
    with pytest.raises(openai.InternalServerError, match="--ttft-slo-ms") as caught:
        client.chat(stream=stream)

    error = caught.value
    assert (error.status_code, error.code, error.response.headers["retry-after"]) == (503, "ttft_slo", "3")
    assert refusals(client, "ttft_slo") == before + 1


def test_the_engine_is_told_the_priority_and_a_deadline_from_arrival(client, engine):
    before = time.monotonic()
    chunks = list(client.chat(stream=True, extra_body={"priority": -3}))

    ((priority, deadline),) = engine.urgencies
    assert priority == -3 and before + 2 < deadline < time.monotonic() + 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi there, friend"


def test_by_default_the_queue_is_bounded_and_takes_a_burst():
    app = App()
    with serving(app) as client, scripted(app, None) as engine, ExitStack() as stack:
        engine.hold_after = 0
        for _ in range(120):
            stack.enter_context(client.begin(COMPLETIONS, prompt=[5]))
        assert eventually(lambda: sum(client.load()[:2]) == 120)
        with ThreadPoolExecutor(20) as pool:
            burst = as_completed([pool.submit(client.http.post, COMPLETIONS, json={"prompt": [5]}) for _ in range(20)])
            excess = [next(burst).result().status_code for _ in range(12)]
            engine.hold_after = None

            assert excess == [503] * 12 and [each.result().status_code for each in burst] == [200] * 8
        assert refusals(client, "queue_full") == 12
        assert eventually(lambda: client.load()[:2] == (0, 0))
        assert client.http.post(COMPLETIONS, json={"prompt": [[5]] * 300}).status_code == 200
