"""Reasoning and tool calls on the wire, from a scripted engine that writes as GLM does."""

import json
import threading

import pytest
from transformers import AutoTokenizer

from pronk_engine.grammar import THREADS, compilers
from pronk_server.tokenizer import Tokenizer
from tests.server.client import CHAT, HELLO, SMOLLM2
from tests.server.scripted import scripted

TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<think>"
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
]
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "mode": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("write", "write_all")]
NEWLINE = 198
POEM = 'Roses are red,\n<b>violets</b> are "blue". ' * 3


def call(name, **arguments):
    tags = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{tags}</tool_call>"


@pytest.fixture(scope="module")
def glm_tokenizer(tmp_path_factory):
    """Its markers are special tokens, which a reply's text would otherwise leave out."""
    pretrained, folder = AutoTokenizer.from_pretrained(SMOLLM2), tmp_path_factory.mktemp("tokenizer")
    pretrained.add_tokens(MARKERS, special_tokens=True)
    pretrained.save_pretrained(folder)
    return Tokenizer.load(folder, TEMPLATE)


@pytest.fixture
def say(app, glm_tokenizer):
    with scripted(app, glm_tokenizer, family="glm", vocab_size=49200) as engine:

        def say(text):
            engine.script = glm_tokenizer.encode(text, add_special_tokens=False)
            return engine

        yield say


def summary(choice):
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()]
    return choice.message.reasoning, choice.message.content or None, calls, choice.finish_reason


def test_the_stream_helper_gathers_what_an_unstreamed_reply_holds(client, say):
    say(f"Two files.</think>Writing.{call('write_all', text=POEM, mode=6)}{call('write', text=42)}{call('write')}")
    calls = [("write_all", {"text": POEM, "mode": 6}), ("write", {"text": "42"}), ("write", {})]

    whole = client.chat(tools=TOOLS, n=2)
    with client.sdk.chat.completions.stream(model=client.model, messages=HELLO, tools=TOOLS, n=2) as stream:
        gathered = stream.get_final_completion()

    for reply in whole, gathered:
        assert list(map(summary, reply.choices)) == [("Two files.", "Writing.", calls, "tool_calls")] * 2
        assert reply.choices[0].message.reasoning_content == "Two files."
        assert len({each.id for choice in reply.choices for each in choice.message.tool_calls}) == 6


def test_a_call_opens_with_its_whole_name_and_then_streams_its_text(client, say):
    say(f"</think>{call('write_all', text=POEM)}")

    *chunks, last = (chunk["choices"][0] for chunk in client.chunks(CHAT, messages=HELLO, tools=TOOLS))

    first, *later = (each for chunk in chunks for each in chunk["delta"].get("tool_calls", ()))
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "write_all")
    assert len(later) > 30
    assert all(each == {"index": 0, "function": {"arguments": each["function"]["arguments"]}} for each in later)
    assert not any("content" in chunk["delta"] for chunk in [*chunks[1:], last])
    assert [chunk["finish_reason"] for chunk in [*chunks, last]] == [None] * len(chunks) + ["tool_calls"]


def test_reasoning_tokens_are_counted_with_their_closing_tag(client, say):
    say("one two three</think>Hi")

    streamed = client.chunks(CHAT, messages=HELLO, stream_options={"include_usage": True})[-1]["usage"]
    whole = client.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})

    assert summary(whole.choices[0]) == ("one two three", "Hi", [], "stop")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    assert streamed["completion_tokens_details"] == {"reasoning_tokens": 4}


def test_tool_choice_none_gives_text_alone(client, say):
    say(f"</think>Sure.{call('write', text='a')}")

    assert summary(client.chat(tools=TOOLS, tool_choice="none").choices[0]) == (None, "Sure.", [], "stop")


def test_parallel_calls_can_be_turned_off(client, say):
    say(f"</think>{call('write')}{call('write_all')}")

    [choice] = client.chat(tools=TOOLS, parallel_tool_calls=False).choices

    assert summary(choice) == (None, None, [("write", {})], "tool_calls")
    assert choice.message.content is None


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ({"max_tokens": 15}, "length"),
        ({"stop": "violets"}, "stop"),
        ({"extra_body": {"stop_token_ids": [NEWLINE]}}, "stop"),
    ],
)
def test_a_call_that_is_cut_short_cannot_be_mistaken_for_a_whole_one(client, say, limit, reason):
    say(f"</think>{call('write', text=POEM)}")

    [choice] = client.chat(tools=TOOLS, **limit).choices

    assert choice.finish_reason == reason
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)


def test_a_response_schema_is_shown_to_the_model(client, say, glm_tokenizer):
    engine = say("</think>1")
    wanted = {"name": "n", "description": "A count", "schema": {"type": "integer", "description": "of legs"}}

    client.chat([*HELLO, {"role": "assistant"}, *HELLO], response_format={"type": "json_schema", "json_schema": wanted})

    prompt = glm_tokenizer.decode(engine.submitted[0][0])
    assert "A count" in prompt
    assert json.dumps(wanted["schema"]) in prompt


def test_slow_schemas_hold_up_no_other_request(client, say):
    say("</think>Hi")
    released = threading.Event()
    for _ in range(THREADS):
        compilers().submit(released.wait, 60)
    waiting = [client.begin(CHAT, messages=HELLO, response_format={"type": "json_object"}) for _ in range(40)]

    assert client.chat(tools=TOOLS, timeout=30).choices[0].message.content == "Hi"

    released.set()
    for connection in waiting:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_only_requests_that_ask_for_a_guarantee_get_a_grammar(client, say):
    engine = say("</think>{}")
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

    for fields in {}, {"tools": TOOLS}, {"tools": strict}, {"tools": TOOLS, "tool_choice": "required"}:
        client.chat(**fields)

    assert [sampling.grammar is not None for _, sampling in engine.submitted] == [False, False, True, True]


@pytest.mark.parametrize(
    "schema", [{"type": "array", "uniqueItems": True}, {"$ref": "#/$defs/absent"}, {"type": "string", "pattern": "("}]
)
def test_a_schema_that_cannot_be_enforced_gets_a_400_and_no_stream(client, say, schema):
    engine, schema = say(""), {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    asked = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}},
    }

    for field, value in asked.items():
        response = client.http.post(CHAT, json={"messages": HELLO, "stream": True, field: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert engine.submitted == []
