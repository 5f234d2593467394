import json

import pytest

from pronk_engine import SamplingParams
from pronk_server.sampling import SamplingDefaults
from tests.server.client import CHAT, HELLO
from tests.server.scripted import EOS, logprob_of, scripted

MIXED = "Grüße, 世界! 🦌🦌 done"


def test_a_reply_has_the_text_and_the_usage(client, engine, tokenizer):
    reply = client.chat()

    ((prompt, sampling),) = engine.submitted
    assert tokenizer.decode(prompt).endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert sampling == SamplingParams()
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi there, friend")
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "scripted", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 5)
    assert reply.usage.total_tokens == len(prompt) + 5
    assert reply.usage.prompt_tokens_details.cached_tokens == len(prompt) // 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0
    assert reply.id != client.chat().id


def test_a_stream_follows_the_rules(client, engine, encode):
    engine.script = encode(MIXED)

    chunks = client.chunks(CHAT, messages=HELLO)

    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice["delta"] for choice in choices]
    assert len(chunks) == len(choices) == len(engine.script) + 2
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(chunks[0]["id"], "chat.completion.chunk")}
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + ["stop"]
    assert "".join(delta.get("content", "") for delta in deltas) == MIXED
    assert all(delta.get("content") != "" for delta in deltas[1:])
    assert not any("usage" in chunk for chunk in chunks)


def test_the_sdk_stream_helper_rebuilds_the_reply(client, engine, encode):
    engine.script = encode(MIXED)
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2}

    with client.sdk.chat.completions.stream(model="scripted", messages=HELLO, **fields) as stream:
        streamed = stream.get_final_completion()

    for ours, whole in zip(streamed.choices, client.chat(**fields).choices, strict=True):
        assert (ours.index, ours.message.role, ours.message.content) == (whole.index, "assistant", MIXED)
        assert ours.logprobs.content == whole.logprobs.content


def test_usage_comes_in_its_own_chunk_and_on_every_chunk_if_asked(client, engine):
    *chunks, last = client.chunks(CHAT, messages=HELLO, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)

    chunks = client.chunks(CHAT, messages=HELLO, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1, 2, 3, 4, 5, 5]


def test_only_comments_come_before_the_first_token(client, engine, monkeypatch):
    monkeypatch.setattr("pronk_server.generation.HEARTBEAT_SECONDS", 0.01)
    engine.hold_after = 0

    with client.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines)[0] for _ in range(3)] == [":"] * 3
        engine.hold_after = 1
        events = (json.loads(line.removeprefix("data: ")) for line in lines if not line.startswith(":"))
        deltas = [next(events)["choices"][0]["delta"] for _ in range(2)]

    assert deltas == [{"role": "assistant", "content": ""}, {"content": "Hi"}]


def test_every_sampling_field_reaches_the_engine(client, engine):
    shared = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "seed": 11,
        "min_tokens": 2,
        "presence_penalty": 0.25,
        "frequency_penalty": -0.5,
        "repetition_penalty": 1.25,
        "ignore_eos": True,
        "logit_bias": {17: -3.0},
        "stop_token_ids": (9,),
    }
    client.chat(max_completion_tokens=3, max_tokens=9, logprobs=True, top_logprobs=4, extra_body=shared)

    assert engine.submitted[0][1] == SamplingParams(max_tokens=3, logprobs=4, **shared)


def test_nulls_and_fields_without_effect_are_as_if_absent(client, engine):
    nulls = dict.fromkeys(["temperature", "stop", "n", "max_tokens", "logprobs", "tools", "stream", "seed", "model"])
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "priority": -3, "top_k": -1}
    ignored = {"user": "u", "store": True, "metadata": {"a": "b"}, "not_a_field": [1]}

    for extra in ({}, nulls, idle, ignored):
        assert client.http.post(CHAT, json={"messages": HELLO} | extra).status_code == 200

    assert engine.submitted == [engine.submitted[0]] * 4


def test_text_parts_and_the_developer_role_mean_the_same_as_plain_messages(client, engine):
    client.chat([{"role": "system", "content": "Be\nbrief"}, *HELLO])
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    client.chat([{"role": "developer", "content": parts}, *HELLO])

    assert engine.submitted[0] == engine.submitted[1]


def test_the_models_defaults_fill_what_the_request_leaves_out(app, client, tokenizer, tmp_path):
    config = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 50}
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"eos_token_id": [2], "min_p": None}))

    with scripted(app, tokenizer, SamplingDefaults.read(tmp_path)) as engine:
        client.chat()
        client.chat(temperature=0, max_tokens=70, extra_body={"top_k": 0})

    assert [sampling for _, sampling in engine.submitted] == [
        SamplingParams(max_tokens=50, temperature=0.6, top_p=0.95, top_k=20, repetition_penalty=1.1),
        SamplingParams(max_tokens=70, temperature=0, repetition_penalty=1.1),
    ]


def test_the_tokenizers_end_of_turn_stops_a_reply_though_the_configs_name_another(app, client, tokenizer):
    with scripted(app, tokenizer, eos_token_ids=(0,)) as engine:
        client.chat(extra_body={"stop_token_ids": [9]})
        client.chat(extra_body={"ignore_eos": True})

    assert [sampling.stop_token_ids for _, sampling in engine.submitted] == [(9, EOS), ()]


def test_a_body_may_start_with_a_byte_order_mark(client, engine):
    body = json.dumps({"messages": [{"role": "user", "content": MIXED}]}, ensure_ascii=False)

    for encoding in ("utf-8", "utf-8-sig"):
        assert client.http.post(CHAT, content=body.encode(encoding)).status_code == 200

    assert engine.submitted[0] == engine.submitted[1]


def test_samples_get_seeds_that_differ_and_repeat(client, engine):
    reply = client.chat(n=3, seed=-5)
    client.chat(n=3, seed=-5)
    client.chat(n=3, seed=-4)

    seeds = [sampling.seed for _, sampling in engine.submitted]
    assert seeds[:3] == seeds[3:6]
    assert len(set(seeds)) == 6
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(engine.submitted[0][0]), 15)


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "tokens"),
    [
        ({"stop": "e, fr"}, "Hi ther", "stop", 4),
        ({"stop": [",", "here"]}, "Hi t", "stop", 2),
        ({"stop": "friendly"}, "Hi there, friend", "stop", 5),
        ({"stop": ", foe", "max_tokens": 3}, "Hi there,", "length", 3),
        ({"stop": ",", "max_tokens": 3}, "Hi there", "stop", 3),
        ({"stop": "i", "min_tokens": 2}, "Hi there, fr", "stop", 4),
        ({"stop_token_ids": [28]}, "Hi there", "stop", 3),
        ({"max_tokens": 0}, "", "length", 0),
    ],
)
def test_a_reply_ends_the_same_way_streamed_or_not(client, engine, fields, text, finish_reason, tokens):
    reply = client.chat(extra_body=fields)
    choices = [chunk.choices[0] for chunk in client.chat(stream=True, extra_body=fields)]

    assert reply.choices[0].message.content == "".join(choice.delta.content or "" for choice in choices) == text
    assert reply.choices[0].finish_reason == choices[-1].finish_reason == finish_reason
    assert reply.usage.completion_tokens == tokens


def test_a_stop_string_ends_the_engines_work(client, engine):
    engine.hold_after = 3

    assert client.chat(stop=",").choices[0].message.content == "Hi there"
    assert client.load() == (0, 0, 0)


def test_logprobs_give_each_tokens_true_bytes(client, engine, encode):
    engine.script = encode(MIXED)

    *content, end = client.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content

    assert b"".join(bytes(entry.bytes) for entry in content).decode() == MIXED
    assert [entry.logprob for entry in content] == [logprob_of(token) for token in engine.script]
    assert [rival.logprob for rival in content[0].top_logprobs] == [-0.5, -1.5, -2.5]
    assert end.token == "<|im_end|>"


def test_token_ids_are_returned_if_asked(client, engine):
    reply = client.chat(extra_body={"return_token_ids": True})
    chunks = client.chunks(CHAT, messages=HELLO, return_token_ids=True)

    assert reply.prompt_token_ids == chunks[0]["prompt_token_ids"] == engine.submitted[0][0]
    assert not any("prompt_token_ids" in chunk for chunk in chunks[1:])
    assert reply.choices[0].token_ids == [*engine.script, EOS]
    assert [chunk["choices"][0]["token_ids"] for chunk in chunks[1:]] == [[token] for token in [*engine.script, EOS]]
