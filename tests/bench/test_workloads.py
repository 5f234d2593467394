"""What the server is sent."""

import json
from collections import Counter
from pathlib import Path

import pytest

from pronk_server.app import App
from tests.bench.mock import prompt_tokens, words
from tests.server.scripted import scripted, serving

LINES = [
    {"messages": [{"role": "user", "content": "Grüße\u2028an alle"}], "max_tokens": 4, "model": "other"},
    {"prompt": [5, 6, 7], "stream": False},
    {"prompt": "Once upon a time", "temperature": 0},
]


def as_lines(lines, newline="\n"):
    return "".join(json.dumps(line, ensure_ascii=False) + newline for line in lines)


def test_a_mix_has_exact_lengths_and_shares_and_figures_for_each(bench, mock):
    run = bench("--mode token-ids --prompt-tokens 1024:90%,32K:10% --output-tokens 3 --rate 500 --requests 20")

    assert Counter(len(body["prompt"]) for body in mock.bodies) == {1024: 18, 32768: 2}
    assert all(body["ignore_eos"] and body["max_tokens"] == 3 for body in mock.bodies)
    classes = [(each["length_class"], each["requests"], each["prompt_tokens"]["p50"]) for each in run.point["classes"]]
    assert classes == [(1024, 18, 1024), (32768, 2, 32768)]
    long = [request["ttft_ms"] for request in run.point["requests"] if request["prompt_tokens"] == 32768]
    assert run.point["classes"][1]["ttft_ms"]["max"] == max(long)


def test_a_seed_repeats_arrivals_and_lengths(bench):
    def drawn(seed):
        run = bench(f"--prompt-tokens 30:1,60:1 --output-tokens 1:1,3:1 --rate 500 --requests 20 --seed {seed}")
        return [run.each(field) for field in ("scheduled_s", "length_class", "output_tokens")]

    first, again, other = drawn(1), drawn(1), drawn(2)
    assert first == again
    assert all(mine != theirs for mine, theirs in zip(first, other, strict=True))


@pytest.mark.parametrize("mode", ["chat", "text", "token-ids"])
def test_prompts_begin_alike_only_if_asked(mode, bench, mock):
    def beginnings(flags):
        mock.bodies.clear()
        for _ in range(2):
            bench(f"--mode {mode} --prompt-tokens 40 --output-tokens 1 --concurrency 1,2 --requests 6 {flags}")
        return Counter(tuple((body["prompt"] if mode == "token-ids" else words(body))[:8]) for body in mock.bodies)

    assert list(beginnings("").values()) == [1] * 24
    assert list(beginnings("--prompt-seed 7").values()) == [2] * 12
    assert list(beginnings("--shared-prefix 20").values()) == [6] * 4


@pytest.mark.parametrize("mode", ["chat", "text"])
@pytest.mark.parametrize("prefix", [0, 100])
def test_text_is_fitted_to_the_servers_own_count(mode, prefix, bench, mock):
    shared = f"--shared-prefix {prefix}" if prefix else ""
    run = bench(f"--mode {mode} --prompt-tokens 501 --output-tokens 1 --requests 2 {shared}")
    assert run.each("prompt_tokens") == list(map(prompt_tokens, mock.bodies))
    assert run.each("prompt_tokens") == pytest.approx([501 + prefix] * 2, abs=3)


def test_the_first_use_of_each_prefix_has_nothing_to_reuse(bench, mock):
    run = bench("--mode token-ids --shared-prefix 37 --prefixes 3 --prompt-tokens 9 --output-tokens 1 --requests 20")
    prefixes = [tuple(body["prompt"][:37]) for body in mock.bodies]
    assert len(set(prefixes)) == 3
    assert run.each("reusable_tokens") == [37 * (each in prefixes[:index]) for index, each in enumerate(prefixes)]


def test_a_chats_next_turn_holds_the_reply_and_waits_for_the_think_time(bench, mock):
    run = bench("--turns 3 --turn-tokens 10 --think-time 0.05 --prompt-tokens 31 --output-tokens 3 --requests 1")

    first, second, third = (body["messages"] for body in mock.bodies)
    assert second[:2] == [*first, {"role": "assistant", "content": " w0 w1 w2"}]
    assert third[:3] == second and len(third[-1]["content"].split()) == 5
    assert run.each("scheduled_s")[1] >= run.each("scheduled_s")[0] + run.each("latency_ms")[0] / 1000 + 0.049


def test_pronk_without_a_tokenizer_gets_its_own_ids_back_and_its_timings_are_kept(bench):
    app = App()
    with serving(app) as client, scripted(app, None, simulate_tp=4) as engine:
        engine.script = [70, 71, 72, 73]
        flags = "--shared-prefix 20 --prompt-tokens 10 --turn-tokens 6 --output-tokens 4 --turns 3 --requests 1"
        run = bench(f"--mode token-ids {flags}", client.http.base_url)
        refused = bench("--requests 1", client.http.base_url)

    first, second, third = (prompt for prompt, _ in engine.submitted[1:])
    assert (second[:-6], third[:-6]) == (first + engine.script, second + engine.script)
    assert run.each("prompt_tokens") == run.each("asked_prompt_tokens") == [30, 40, 50]
    assert run.each("reusable_tokens") == [0, 33, 43]
    assert run.each("cached_tokens") == [15, 20, 25]  # the scripted engine claims half
    assert run.point["summary"]["missed_tokens"]["max"] == 18
    for request in run.point["requests"]:
        assert len(request["gaps_ms"]) == 3
        assert request["timings"].pop("modelled_link_ms") == 250
        assert 0 < sum(request["timings"].values()) <= request["ttft_ms"]
    assert refused.code == 1 and "has no tokenizer" in refused.output


def test_extra_fields_are_added_and_a_null_removes_one(bench, mock):
    bench("""--requests 1 --output-tokens 1 --model big --extra-body '{"priority": -1, "ignore_eos": null}'""")
    [body] = mock.bodies
    assert (body["model"], body["priority"], "ignore_eos" in body) == ("big", -1, False)


def test_short_replies_and_missing_usage_are_pointed_out(bench, mock):
    mock.usage, mock.most_tokens = False, 3
    run = bench("--requests 2 --output-tokens 9")
    assert (run.each("output_tokens"), run.each("prompt_tokens")) == ([3, 3], [None, None])
    assert "2 replies had no usage" in run.output and "2 replies were shorter than asked" in run.output


@pytest.mark.parametrize(
    "saved",
    [
        as_lines(LINES),
        "\ufeff" + as_lines(LINES, "\r\n \r\n"),
        "\n" + as_lines(LINES).rstrip(),
        as_lines(LINES).replace('"max_tokens": 4', '"max_tokens": 4.0, "prompt": null'),
        as_lines({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": line} for line in LINES),
    ],
    ids=["clean", "windows", "no last newline", "pandas", "batch"],
)
def test_a_file_is_sent_as_written_however_it_was_saved(saved, bench, mock):
    Path("in.jsonl").write_bytes(saved.encode())
    run = bench("--file in.jsonl")

    streamed = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}
    assert mock.bodies == [line | streamed for line in LINES]
    assert [request.path for request in mock.requests] == ["/v1/chat/completions", *["/v1/completions"] * 2]
    assert run.each("output_tokens") == [4, 3, 3]


def test_a_sweep_goes_on_through_the_file_and_says_when_it_repeats(bench, mock):
    Path("in.jsonl").write_text(as_lines({"prompt": each, "max_completion_tokens": 9} for each in "abc"))
    run = bench("--file in.jsonl --concurrency 1,1 --requests 2 --output-tokens 5")

    assert [(body["prompt"], body["max_tokens"]) for body in mock.bodies] == [(each, 5) for each in "abca"]
    assert "max_completion_tokens" not in mock.bodies[0]
    assert ["1 requests repeated" in str(point["warnings"]) for point in run.result["points"]] == [False, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "truncated"),
        (b"[1]", "Expected `object`"),
        (b'{"text": "a"}', "either `messages` or `prompt`"),
        (b'{"messages": "a"}', "$.messages"),
        (b'{"prompt": ["a", "b"]}', "$.prompt[0]"),
        (b'{"prompt": "a", "n": 2}', "$.n"),
        (b'{"prompt": "a", "max_tokens": "many"}', "$.max_tokens"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' * 100000, "recursion"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_its_number(line, message, bench, mock):
    Path("in.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line)
    run = bench("--file in.jsonl")
    assert (run.code, mock.bodies) == (1, [])
    assert "in.jsonl, line 3: " in run.output and message in run.output
