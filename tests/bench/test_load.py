"""Loops, failures and secrets, through the command."""

import asyncio
import base64
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web

from pronk_server.bench.client import Client
from tests.bench.mock import begin, event, refusal

SMALL = "--prompt-tokens 41 --output-tokens 3"


def test_known_delays_are_measured(bench, mock):
    mock.first_token_s, mock.gap_s = 0.08, 0.02
    started = time.perf_counter()
    run = bench(f"{SMALL} --requests 2 --ttft-slo-ms 70")

    assert run.code == 0
    assert 0.24 <= run.point["elapsed_s"] <= time.perf_counter() - started
    for request in run.point["requests"]:
        assert request["ttft_ms"] >= 80
        assert 120 <= request["ttft_ms"] + sum(request["gaps_ms"]) <= request["latency_ms"] + 0.01
        assert request["tpot_ms"] == pytest.approx(sum(request["gaps_ms"]) / 2, abs=0.01)
    assert run.point["summary"]["goodput_per_s"] == 0


def test_a_closed_loop_keeps_so_many_open_and_no_more(bench, mock):
    mock.gather = 512
    run = bench(f"{SMALL} --concurrency 512 --requests 600")
    assert (mock.most_open, run.point["summary"]["outcomes"]) == (512, {"ok": 600})


def test_a_closed_loop_starts_nothing_after_its_duration(bench):
    run = bench(f"{SMALL} --concurrency 2 --duration 0.3")
    assert run.point["elapsed_s"] >= 0.3
    assert sum(moment > 0.3 for moment in run.each("scheduled_s")) <= 2  # those whose clock was read just in time


def test_an_open_loop_does_not_wait_for_replies(bench, mock):
    mock.gather = 30
    assert bench(f"{SMALL} --rate 300 --duration 0.1").point["summary"]["outcomes"] == {"ok": 30}


def test_a_late_client_counts_its_delay_and_says_so(bench, monkeypatch):
    send = Client.send

    async def slow_send(self, request, scheduled):
        time.sleep(0.03)
        return await send(self, request, scheduled)

    monkeypatch.setattr(Client, "send", slow_send)
    run = bench(f"{SMALL} --rate 1000 --requests 10")
    assert run.each("ttft_ms")[-1] >= run.each("send_lag_ms")[-1] >= 280
    assert "The client was a bottleneck" in run.output


def test_each_kind_of_failure_is_counted_and_none_is_retried(bench, mock):
    async def fault(number, request):
        kind = mock.bodies[number]["prompt"]
        if kind in ("429", "500", "503"):
            return refusal(int(kind), f"No: {kind}", **{"Retry-After": "2"})
        if kind == "moved":
            return web.Response(status=307, headers={"Location": f"{mock.url}/v1/completions"})
        if kind in ("whole", "fine"):
            return web.json_response({"choices": []}) if kind == "whole" else None
        response = await begin(request)
        await response.write(event({"choices": [{"text": "a"}]}))
        if kind == "event":
            await response.write(event({"error": {"message": "The engine failed"}}))
        else:
            request.transport.close()
        return response

    mock.fault = fault
    kinds = ["503", "429", "500", "moved", "whole", "event", "cut", "fine"]
    Path("in.jsonl").write_text("\n".join(json.dumps({"prompt": kind}) for kind in kinds))
    run = bench("--file in.jsonl --rate 500")

    failures = ["rejected"] * 2 + ["http_error"] * 2 + ["stream_error"] * 2 + ["connection_error"]
    assert run.each("outcome") == [*failures, "ok"]
    assert len(mock.bodies) == 8
    assert (run.each("status")[0], run.each("retry_after")[0], run.each("error")[0]) == (503, "2", "No: 503")
    assert (run.point["summary"]["met_share"], run.point["summary"]["admitted_met_share"]) == (1 / 8, 1 / 6)
    assert run.each("error")[5] == "The engine failed"
    assert "rejected (503): No: 503" in run.output and "stream_error, such as: " in run.output
    assert run.point["elapsed_s"] >= 8 / 500


def test_a_run_with_no_success_is_saved_and_fails(bench, mock, pronk):
    mock.fault = lambda *_: asyncio.Event().wait()
    Path("in.jsonl").write_text('{"prompt": "a"}')
    run = bench("--file in.jsonl --timeout 0.1 --rate 100,200")
    assert [point["summary"]["outcomes"] for point in run.result["points"]] == [{"timeout": 1}] * 2
    assert (run.code, pronk("report result.json").code) == (1, 0)


def test_a_search_brackets_the_rate_at_which_refusals_begin(bench, mock):
    """Each rate sends a hundredth of itself, and the server takes ten at each."""

    async def refuse_beyond_ten(number, request):
        prefixes = [body["prompt"][:32] for body in mock.bodies[: number + 1]]  # each load has its own
        return refusal(503, "Full") if prefixes.count(prefixes[-1]) > 10 else None

    mock.fault = refuse_beyond_ten
    flags = "--mode token-ids --shared-prefix 32 --duration 0.01 --rate 300 --search --ttft-slo-ms 60000"
    run = bench(f"{SMALL} {flags}")
    assert [point["load"]["rate"] for point in run.result["points"]][:3] == [300, 600, 1200]
    assert 1000 <= run.result["search"]["best_rate"] <= 1050 <= run.result["search"]["failed_rate"] <= 1103


def test_a_search_for_a_target_out_of_reach_stops_at_one_request_a_load(bench):
    run = bench(f"{SMALL} --duration 0.01 --rate 400 --search --ttft-slo-ms 0.001")
    assert [point["load"]["rate"] for point in run.result["points"]] == [400, 200, 100]
    assert "At no rate" in run.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_the_result_and_no_model_library_was_loaded(number, mock, tmp_path):
    reached = threading.Event()

    async def hold_the_fourth(index, request):
        if index == 3:
            reached.set()
            await asyncio.Event().wait()

    mock.fault = hold_the_fourth
    command = [sys.executable, "-X", "importtime", "-m", "pronk_server", "bench", mock.url, *SMALL.split()]
    command += ["--concurrency", "1,2", "--requests", "9", "-o", tmp_path / "result.json"]
    command = ["env", "--default-signal", *command]  # the tests may run under nohup
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        assert reached.wait(120)
        process.send_signal(number)
        assert process.wait() == 128 + number

    [point] = json.loads((tmp_path / "result.json").read_text())["points"]
    assert (point["interrupted"], point["summary"]["outcomes"]) == (True, {"ok": 3, "cancelled": 1})
    imported = {line.split("|")[-1].strip() for line in (tmp_path / "log").read_text().splitlines()}
    assert imported & {"aiohttp", "torch", "transformers"} == {"aiohttp"}


@pytest.mark.parametrize("way", ["flag", "environment", "password", "query"])
def test_a_secret_reaches_the_server_and_nothing_else(way, bench, mock, pronk, monkeypatch):
    async def quote_it(number, request):
        return refusal(401, f"Wrong: {request.headers.get('Authorization')} {request.query_string}")

    mock.fault = quote_it
    basic = base64.b64encode(b"me:s3cret").decode()
    urls = {"password": mock.url.replace("//", "//me:s3cret@"), "query": f"{mock.url}/v1?key=s3cret"}
    if way == "environment":
        monkeypatch.setenv("PRONK_API_KEY", "s3cret\n")
    run = bench(f"{SMALL} --requests 1 {'--api-key s3cret' * (way == 'flag')}", urls.get(way, mock.url))
    shown = run.output + pronk("report result.json").output + json.dumps(run.result) + Path("report.html").read_text()

    [request] = mock.requests
    sent = {"password": f"Basic {basic}", "query": "s3cret"}.get(way, "Bearer s3cret")
    assert request.headers.get("Authorization", request.query.get("key")) == sent
    assert "Wrong:" in shown and "s3cret" not in shown and basic not in shown


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_any_usual_form_of_the_url_will_do(path, bench, mock):
    run = bench(f"{SMALL} --requests 1", mock.url.removeprefix("http://") + path)
    assert (run.code, run.result["url"]) == (0, f"{mock.url}/v1")


def test_an_unreachable_server_is_named(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        run = bench("", f"http://me:s3cret@{host}")
    assert (run.code, run.result) == (1, None)
    assert f"Cannot reach http://{host}/v1/models" in run.output and "s3cret" not in run.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1 --concurrency 1", "not both"),
        ("--requests 1 --duration 1", "not both"),
        ("--rate nan", "'nan' is not a number above 0"),
        ("--concurrency 1.5", "whole numbers"),
        ("--concurrency 8 --requests 4", "cannot keep 8 open"),
        ("--rate 100000 --duration 100", "over the limit of 1,000,000"),
        ("--prompt-tokens 1,024", "needs a weight"),
        ("--prompt-tokens 8:1,8:2", "a length twice"),
        ("--prompt-tokens 64K", "the server's limit is 40,000"),
        ("--search --rate 1", "--search needs"),
        ("--search --rate 1 --ttft-slo-ms 9 --requests 9", "--search takes --duration"),
        ("--prefixes 2", "--prefixes needs --shared-prefix"),
        ("--file in.jsonl --turns 2", "--turns shapes made-up prompts"),
        ("--file absent.jsonl", "absent.jsonl"),
        ("--extra-body [1]", "Expected a JSON object"),
        ("""--extra-body '{"stream": false}'""", "cannot change `stream`"),
        ("--mode token-ids --turns 2", "return_token_ids"),
        ("-o absent/result.json", "Cannot write"),
    ],
)
def test_bad_flags_stop_the_run_before_any_load(flags, message, bench, mock):
    run = bench(flags)
    assert run.code in (1, 2) and message in run.output
    assert (mock.bodies, run.result) == ([], None)
