import json
import shutil

import openai
import pytest

from pronk_engine.hub import fetch_metadata
from pronk_server.edge import MAX_BODY_BYTES
from pronk_server.tokenizer import Tokenizer
from tests.server.client import CHAT, COMPLETIONS, HELLO, SMOLLM2
from tests.server.scripted import scripted

TOOL = {"type": "function", "function": {"name": "f"}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    (error,) = response.json().values()
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 1000
    return error


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -0.1),
        ("temperature", "hot"),
        ("temperature", 10**400),
        ("top_p", 1.5),
        ("top_k", 10**30),
        ("min_p", 2),
        ("n", 0),
        ("n", 129),
        ("n", True),
        ("seed", 1.5),
        ("max_tokens", -1),
        ("max_completion_tokens", 10**30),
        ("min_tokens", 10**6),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("repetition_penalty", 1e-300),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {"49152": 1}),
        ("stop", ""),
        ("stop", "x" * 1025),
        ("stop", ["x"] * 257),
        ("stop_token_ids", [49152]),
        ("priority", "high"),
        ("priority", 2**63),
        ("stream", "yes"),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 2**18}}}),
        ("guided_json", {"type": "object"}),
        ("guided_json", {}),
        ("structured_outputs", {"regex": "a"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named_on_both_routes(client, engine, field, value):
    for route, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})):
        error = error_of(client.http.post(route, json=body | {"stream": True, field: value}))
        assert error["param"] == field
        assert field in error["message"]
    assert engine.submitted == []


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "x" * 5000, "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].tool_call_id"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "messages[0].tool_calls[0].id"),
        (CHAT, {"messages": [{"role": "user", "content": "", "reasoning": "a"}]}, "messages[0].reasoning"),
        (CHAT, {"messages": HELLO, "tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": HELLO, "reasoning_effort": "utmost"}, "reasoning_effort"),
        (
            CHAT,
            {"messages": HELLO, "response_format": {"type": "json_object"}, "continue_final_message": True},
            "continue_final_message",
        ),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"messages": []}}, "messages"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [[1], [49152]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of"),
        ("/tokenize", {"prompt": 1}, "prompt"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens[0]"),
    ],
)
def test_a_bad_request_names_its_cause_and_runs_no_part(client, engine, route, body, param):
    assert error_of(client.http.post(route, json=body))["param"] == param
    assert engine.submitted == []


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a \\udc00 and more"}', "surrogate"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "seed"),
        (b'{"prompt": "a", "metadata": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"prompt": [' + b"[]," * 2**20 + b"[]]}", "brackets"),
    ],
    ids=range(10),
)
def test_a_malformed_body_is_a_400(client, engine, raw, cause):
    assert cause in error_of(client.http.post(COMPLETIONS, content=raw))["message"]


@pytest.mark.parametrize(
    ("route", "body", "param", "number"),
    [
        (COMPLETIONS, {"prompt": [5] * 9000}, "prompt", "9000"),
        (COMPLETIONS, {"prompt": [5] * 8000, "max_tokens": 200}, "max_tokens", "8200"),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 8190}, "max_completion_tokens", "8190"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 9000}]}, "messages", "has 90"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 4_000_000}]}, "messages", "at least"),
    ],
    ids=range(5),
)
def test_too_long_a_request_gets_both_numbers_and_no_stream(client, engine, route, body, param, number):
    error = error_of(client.http.post(route, json=body | {"stream": True}))

    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert "maximum context length is 8192" in error["message"]
    assert number in error["message"]


def test_a_million_token_prompt_is_within_the_limits(app, client):
    with scripted(app, None, vocab_size=154_880, max_model_len=2**20):
        assert (
            client.http.post(COMPLETIONS, json={"prompt": [150_000] * 10**6}).json()["usage"]["prompt_tokens"] == 10**6
        )


def test_too_large_a_body_is_a_413(client, engine):
    assert "32 MiB" in error_of(client.http.post(CHAT, content=b" " * (MAX_BODY_BYTES + 1)), 413)["message"]
    assert client.http.get("/health").status_code == 200


def test_unknown_routes_methods_and_models_use_the_envelope(client, engine):
    assert "/v1/responses" in error_of(client.http.post("/v1/responses", json={}), 404)["message"]
    assert "GET" in error_of(client.http.get(CHAT), 405)["message"]
    with pytest.raises(openai.NotFoundError, match="scripted") as caught:
        client.sdk.chat.completions.create(model="other", messages=HELLO)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def tokenizer_with(folder, **config):
    source = fetch_metadata(SMOLLM2)
    shutil.copy(source / "tokenizer.json", folder)
    original = json.loads((source / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(original | config))
    return Tokenizer.load(folder)


def test_a_template_gets_its_variables_and_its_exceptions_are_400s(app, client, tmp_path):
    template = "{% if mood == 'bad' %}{{ raise_exception('Not today') }}{% endif %}{{ 6 // parts }}"
    tokenizer = tokenizer_with(tmp_path, chat_template=template)

    def post(**variables):
        return client.http.post(CHAT, json={"messages": HELLO, "chat_template_kwargs": variables})

    with scripted(app, tokenizer) as engine:
        assert post(parts=2).status_code == 200
        assert tokenizer.decode(engine.submitted[0][0]) == "3"
        assert "Not today" in error_of(post(mood="bad"))["message"]
        assert "zero" in error_of(post(parts=0))["message"]


def test_a_base_model_refuses_chat_and_its_own_code_never_runs(app, client, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    tokenizer = tokenizer_with(tmp_path, chat_template=None, auto_map={"AutoTokenizer": [None, "custom.Custom"]})

    with scripted(app, tokenizer):
        assert "no chat template" in error_of(client.http.post(CHAT, json={"messages": HELLO}))["message"]
    assert not (tmp_path / "ran").exists()
