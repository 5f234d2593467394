"""Keys, origins, and the limits on bodies and on the queue."""

import json
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai
import pytest

from pronk_server import nesting, openapi
from pronk_server.app import App
from pronk_server.edge import MAX_BODY_BYTES
from pronk_server.errors import ApiError
from pronk_server.nesting import MAX_BRACKETS, MAX_COMMAS, MAX_DEPTH, MAX_KEYS, check_nesting
from pronk_server.options import ServerOptions
from tests.server.client import CHAT, COMPLETIONS, HELLO, eventually
from tests.server.scripted import scripted, serving

KEY, ORIGIN = "first-secret", "https://pages.example"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
PREFLIGHT = {
    "Origin": ORIGIN,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-lang",
}


@pytest.fixture(scope="module")
def app():
    """Has every guard on."""
    keys = KEY, "sécond secret"
    return App(
        ServerOptions(api_keys=keys, allowed_origins=(ORIGIN,), max_num_queued_reqs=6, max_num_queued_tokens=1000)
    )


@contextmanager
def sent(client, route, body, headers=AUTHORIZED):
    """A connection with a request on it. Leaving hangs up."""
    with closing(HTTPConnection(client.http.base_url.netloc.decode(), timeout=30)) as connection:
        connection.request("POST", route, body and json.dumps(body), headers)
        yield connection


def post(client, route, **fields):
    return client.http.post(route, json=fields, headers=AUTHORIZED)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def test_every_path_but_two_needs_the_key(client, engine):
    paths = {*openapi.document([])["paths"], "/", "/v1/absent", "/health/", "/healthz", "/metrics/x", "/v1/health"}

    for path in paths - {"/health", "/metrics"}:
        for method in ("GET", "POST", "OPTIONS"):
            response = client.http.request(method, path, params={"next": "/health"})
            assert refusal(response) == (401, "invalid_api_key"), (method, path)
            assert response.headers["www-authenticate"] == "Bearer"
            assert response.headers["x-request-id"]
    assert [client.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"Bearer {KEY}", 200),
        (f"bearer  {KEY}", 200),
        ("Bearer sécond secret", 200),
        (f"Bearer {KEY[:-1]}", 401),
        (f"Bearer {KEY}s", 401),
        (f"Bearer {KEY.upper()}", 401),
        (f"Basic {KEY}", 401),
        (KEY, 401),
        ("Bearer", 401),
        ("", 401),
    ],
)
def test_only_a_whole_bearer_key_is_taken(client, engine, header, status):
    assert client.http.get("/v1/models", headers={"Authorization": header.encode()}).status_code == status


def test_the_sdk_is_served_with_the_key_and_no_key_is_logged(client, engine, caplog):
    caplog.set_level(logging.DEBUG, "pronk_server")

    with pytest.raises(openai.AuthenticationError) as caught:
        client.chat(extra_headers={"Authorization": "Bearer wrong-secret"})

    assert client.chat(extra_headers=AUTHORIZED).choices[0].message.content == "Hi there, friend"
    assert "secret" not in caplog.text + str(caught.value) + repr(ServerOptions(api_keys=(KEY,)))


@pytest.mark.parametrize(("headers", "status"), [({}, 401), (AUTHORIZED, 413)])
def test_a_refusal_does_not_wait_for_the_body(client, engine, headers, status):
    with sent(client, CHAT, None, headers | {"Content-Length": str(MAX_BODY_BYTES + 1)}) as connection:
        assert connection.getresponse().status == status


def test_a_body_of_no_stated_length_has_the_same_limit(client, engine):
    pieces = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))

    assert client.http.post(CHAT, content=pieces, headers=AUTHORIZED).status_code == 413


def test_a_preflight_needs_no_key_and_a_page_can_read_its_401(client, engine):
    preflight = client.http.options(CHAT, headers=PREFLIGHT)
    refused = client.http.post(CHAT, headers=PREFLIGHT)

    assert (preflight.status_code, refused.status_code) == (200, 401)
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    assert {each.headers["access-control-allow-origin"] for each in (preflight, refused)} == {ORIGIN}


def test_other_origins_and_by_default_all_get_no_cors_headers(client, engine):
    other = PREFLIGHT | AUTHORIZED | {"Origin": "https://other.example"}
    with serving(App()) as plain:
        for server, headers in ((client, other), (plain, PREFLIGHT)):
            for method in ("OPTIONS", "POST"):
                assert "access-control-allow-origin" not in server.http.request(method, CHAT, headers=headers).headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens_sent", [0, 2])
def test_a_hang_up_aborts_and_frees_its_places_behind_every_guard(client, engine, stream, tokens_sent):
    engine.hold_after = tokens_sent
    with sent(client, CHAT, {"messages": HELLO, "n": 6, "stream": stream}, AUTHORIZED | {"Origin": ORIGIN}):
        assert eventually(lambda: client.load()[:2] == (4, 2))
        assert refusal(post(client, COMPLETIONS, prompt=[5])) == (503, "queue_full")

    assert eventually(lambda: client.load() == (0, 0, 0), seconds=5)
    engine.hold_after = None
    assert post(client, CHAT, messages=HELLO, n=6).status_code == 200


@pytest.mark.parametrize(
    ("fields", "admitted"),
    [({"prompt": "Hi"}, 6), ({"prompt": "Hi", "n": 3, "stream": True}, 2), ({"prompt": [[5] * 400]}, 3)],
    ids=["requests", "choices", "tokens"],
)
def test_the_excess_of_a_burst_gets_a_503_at_once(client, engine, fields, admitted):
    engine.hold_after = 0
    with ThreadPoolExecutor(20) as pool:
        burst = as_completed([pool.submit(post, client, COMPLETIONS, **fields) for _ in range(20)], timeout=30)
        try:
            excess = [next(burst).result() for _ in range(20 - admitted)]
        finally:
            engine.hold_after = None

        assert {(*refusal(each), each.headers["retry-after"]) for each in excess} == {(503, "queue_full", "1")}
        assert [each.result().status_code for each in burst] == [200] * admitted


def test_a_prompt_stops_counting_at_its_first_token(client, engine):
    engine.hold_after = 0
    with sent(client, COMPLETIONS, {"prompt": [5] * 2000}):
        assert eventually(lambda: client.load()[0] == 1)
        assert "--max-num-queued-tokens" in post(client, COMPLETIONS, prompt=[5]).text

        engine.hold_after = 1

        assert eventually(lambda: post(client, COMPLETIONS, prompt=[5], max_tokens=1).status_code == 200, seconds=5)


def test_a_request_that_is_refused_keeps_no_place_and_one_that_could_never_fit_is_a_400(client, engine):
    for fields in [{"n": 7}, {"n": 0}] * 6:
        assert post(client, CHAT, messages=HELLO, **fields).json()["error"]["param"] == "n"
    assert post(client, CHAT, messages=HELLO, n=6).status_code == 200


def test_an_offer_to_upgrade_to_http_2_is_ignored_and_the_body_is_read(client, engine):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}  # as Java's
    with sent(client, CHAT, {"messages": HELLO}, AUTHORIZED | offer) as connection:
        assert connection.getresponse().status == 200


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 0


def test_nesting_is_served_up_to_its_limit(client, engine):
    deepest = post(client, CHAT, messages=HELLO, metadata=nested(MAX_DEPTH - 1))
    too_deep = post(client, CHAT, messages=HELLO, metadata=nested(MAX_DEPTH))

    assert (deepest.status_code, too_deep.status_code) == (200, 400)
    assert "128 levels" in too_deep.text


@pytest.mark.parametrize(
    ("item", "limit", "name"),
    [("{}", MAX_BRACKETS, "brackets"), ('"a":1,', MAX_KEYS, "keys"), ("1,", MAX_COMMAS, "commas")],
)
def test_what_is_slow_to_decode_has_a_limit_outside_strings(item, limit, name):
    text = item * (limit + 1)

    check_nesting(json.dumps({"prompt": text}).encode())
    with pytest.raises(ApiError, match=f"{name} than the limit of {limit}"):
        check_nesting(text.encode())


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 7, 1000])
def test_depth_is_measured_exactly_wherever_a_slice_ends(monkeypatch, slice_bytes):
    monkeypatch.setattr(nesting, "_SLICE_BYTES", slice_bytes)
    draw = random.Random(slice_bytes)

    def text():
        return "".join(draw.choices('\\\\""[]{}\né', k=draw.randrange(6)))

    value = text()
    for depth in range(1, 30):
        value = draw.choice([[text(), [], value, text()], {text(): value}]) if depth > 1 else [value]
        raw = json.dumps(value, ensure_ascii=False).encode()
        monkeypatch.setattr(nesting, "MAX_DEPTH", depth)
        check_nesting(raw)
        monkeypatch.setattr(nesting, "MAX_DEPTH", depth - 1)
        with pytest.raises(ApiError, match="nested"):
            check_nesting(raw)


def test_health_answers_within_a_second_during_a_4_mb_prompt(app, client, tokenizer):
    messages = [{"role": "user", "content": "springbok " * 400_000}]
    with scripted(app, tokenizer, max_model_len=2**21), ThreadPoolExecutor() as pool:
        reply = pool.submit(post, client, CHAT, messages=messages)
        while not reply.done():
            assert client.http.get("/health", timeout=1).status_code == 200
            time.sleep(0.02)

        assert reply.result().json()["usage"]["prompt_tokens"] > 400_000
