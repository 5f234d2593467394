"""The arithmetic, on clocks that the tests set."""

import json
import math
import random
import statistics

import numpy as np
import pytest

from pronk_server.bench import draws
from pronk_server.bench.cautions import cautions
from pronk_server.bench.charts import Axis
from pronk_server.bench.result import ClientLoad, Record, Search, Targets
from pronk_server.bench.search import next_rate
from pronk_server.bench.stream import ReplyStream, StreamError
from pronk_server.bench.summary import spread, summarize
from tests.bench.mock import event


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def text(piece, finish_reason=None):
    return event({"choices": [{"text": piece, "finish_reason": finish_reason}]})


def usage(tokens):
    return event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": tokens}})


def read(*arrivals):
    """Each is a time in milliseconds and what came then."""
    stream, record = ReplyStream(), Record(conversation=0)
    for ms, received in arrivals:
        stream.feed(received, 100 + ms / 1000)
    reply = stream.end(200)
    stream.fill(record, 100)
    return record, reply


def test_comments_and_a_chats_opening_are_not_tokens():
    record, reply = read(
        (1, b": waiting\n\n"),
        (2, delta(role="assistant", content="")),
        (3, delta(content="")),
        (50, delta(reasoning_content="hm")),
        (60, delta(content="")),
        (80, delta(content="Hi")),
        (90, delta("stop")),
        (95, usage(3)),
    )
    assert (record.ttft_ms, record.gaps_ms, record.tpot_ms, reply.text) == (50, [10, 20], 15, "Hi")


def test_a_model_without_a_tokenizer_has_a_token_in_every_empty_chunk():
    record, _ = read((40, text("")), (44, text("")), (50, text("", "length")), (51, usage(3)))
    assert (record.ttft_ms, record.gaps_ms, record.tpot_ms) == (40, [4, 6], 5)
    record, _ = read((40, text("", "length")), (41, usage(1)))
    assert (record.ttft_ms, record.gaps_ms, record.tpot_ms) == (40, [], None)


def test_the_time_per_token_counts_tokens_and_not_chunks():
    record, _ = read((10, text("a")), (50, text("b c d e", "length")), (51, usage(5)))
    assert (record.gaps_ms, record.tpot_ms, record.output_tokens) == ([40], 10, 5)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_events_may_be_cut_anywhere(newline):
    chunk = json.dumps({"choices": [{"text": "é\u2028"}], "timings": {"prompt_ms": 3}}, indent=1, ensure_ascii=False)
    lines = ["event: message", *(f"data:{line}" for line in chunk.split("\n")), "", "data: [DONE]"]
    record, reply = read(*((7, bytes([byte])) for byte in newline.join(lines).encode()))
    assert (reply.text, record.output_tokens, record.timings) == ("é\u2028", 1, None)


@pytest.mark.parametrize(
    ("received", "message"),
    [
        (text("a"), "neither a finish_reason nor"),
        (b"data: [DONE]\n\n", "no token"),
        (text("a") + event({"error": {"message": "The engine failed"}}), "^The engine failed$"),
        (b"data: <html>\n\n", "cannot be read"),
    ],
)
def test_a_broken_stream_is_no_success(received, message):
    with pytest.raises(StreamError, match=message):
        read((1, received))


def test_percentiles_agree_with_the_standard_library():
    rng = random.Random(0)
    values = [rng.lognormvariate(3, 1) for _ in range(333)]
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    found = spread([*values, None])
    expected = [statistics.fmean(values), cuts[49], cuts[89], cuts[98], max(values)]
    assert [found.mean, found.p50, found.p90, found.p99, found.max] == pytest.approx(expected, abs=1e-3)


def test_goodput_counts_only_the_replies_that_met_every_target():
    timed = [(100, 10), (100, None), (101, 5), (50, 11)]
    records = [
        Record(conversation=0, outcome="ok", ttft_ms=ttft, tpot_ms=tpot, output_tokens=4) for ttft, tpot in timed
    ]
    records += [Record(conversation=0, outcome="rejected")] * 3
    records += [Record(conversation=0, outcome=each, ttft_ms=1, output_tokens=9) for each in ("timeout", "cancelled")]

    summary = summarize(records, 2.0, Targets(ttft_ms=100, tpot_ms=10))

    assert (summary.requests, summary.requests_per_s, summary.output_tokens_per_s) == (9, 2, 8)
    assert (summary.goodput_per_s, summary.met_share, summary.admitted_met_share) == (1, 2 / 8, 2 / 5)
    assert summary.ttft_ms.p50 == 100


@pytest.mark.parametrize(
    ("cpu_share", "lag_ms", "ttft_ms", "warned"),
    [(0.2, 1, 10, False), (0.95, 1, 10, True), (0.2, 30, 100, True), (0.2, 30, 5000, False)],
)
def test_a_busy_or_late_client_is_named(cpu_share, lag_ms, ttft_ms, warned):
    records = [Record(conversation=0, outcome="ok", ttft_ms=ttft_ms, prompt_tokens=1)]
    found = cautions(records, summarize(records, 1, Targets()), ClientLoad(cpu_share, spread([lag_ms]), None))
    assert any("client was a bottleneck" in each for each in found) == warned


def test_the_gaps_between_arrivals_are_exponential():
    gaps = np.diff(draws.arrivals(seed=3, rate=50, count=20000))
    for seconds in 0.005, 0.02, 0.06:
        assert np.mean(gaps > seconds) == pytest.approx(math.exp(-50 * seconds), abs=0.01)


@pytest.mark.parametrize("start", [1, 17.3, 200])
def test_a_search_ends_within_five_percent_of_the_limit(start):
    search, rate = Search(attainment=0.99), start
    while rate:
        rate = next_rate(search, rate, met_share=1 if rate <= 17.3 else 0.98)
    assert 17.3 / 1.05 <= search.best_rate <= 17.3 < search.failed_rate


@pytest.mark.parametrize("values", [[], [0], [5], [10, 10], [0.3, 0.6], [0.001, 7e6], [31, 2900]])
def test_an_axis_holds_its_values(values):
    for axis in Axis.linear("", values), Axis.logarithmic("", values):
        assert 2 <= len(axis.ticks) <= 12
        assert all(0 <= axis.share(value) <= 1 + 1e-9 for value in values)
