"""Tools and structured output through the `openai` SDK, against real servers."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.engine.checkpoints import load_reference, reference_logprobs, tiny_glm, write_checkpoint
from tests.engine.in_process import InProcess
from tests.server.client import SMOLLM2
from tests.server.process import pronk_serve


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


class Trip(pydantic.BaseModel):
    start: Place
    days: int = pydantic.Field(ge=1, le=9)


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool("get_weather", "Get the current weather in a city", city={"type": "string"})
LIGHT = tool("set_light", "Switch the light", on={"type": "boolean"})


def user(text):
    return [{"role": "user", "content": text}]


class TestSmolLM2:
    """Its template has no syntax for tools."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with pronk_serve(tmp_path_factory.mktemp("smollm2"), SMOLLM2, "--max-model-len", "1024") as server:
            yield server.wait_until_ready()

    def test_parse_gives_a_pydantic_model(self, server):
        reply = server.sdk.chat.completions.parse(
            model=SMOLLM2, messages=user("Plan a trip from Rome."), response_format=Trip, n=2, seed=0, max_tokens=100
        )

        assert [(type(each.message.parsed), each.finish_reason) for each in reply.choices] == [(Trip, "stop")] * 2

    def test_json_on_both_routes(self, server):
        asked = {"temperature": 0, "max_tokens": 60}
        numbers = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], 2.5]}}}

        chat = server.chat(user('Repeat this: {"a": 1}'), response_format={"type": "json_object"}, **asked)
        text = server.complete("Poem:", extra_body={"response_format": numbers}, **asked)

        assert isinstance(json.loads(chat.choices[0].message.content), dict)
        assert json.loads(text.choices[0].text) in ([1], 2.5)

    def test_a_required_call_answers_even_a_greeting(self, server):
        [choice] = server.chat(
            user("Good morning"), tools=[LIGHT], tool_choice="required", parallel_tool_calls=False, temperature=0
        ).choices

        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "set_light")
        assert json.loads(call.function.arguments) in ({"on": True}, {"on": False})

    def test_the_stream_helper_parses_a_named_strict_call(self, server):
        asked = {"tools": [WEATHER, openai.pydantic_function_tool(Place)], "temperature": 0}
        named = {"type": "function", "function": {"name": "Place"}}

        with server.sdk.chat.completions.stream(
            model=SMOLLM2, messages=user("What is the weather?"), tool_choice=named, **asked
        ) as stream:
            [call] = stream.get_final_completion().choices[0].message.tool_calls

        assert isinstance(call.function.parsed_arguments, Place)


class TestHybrid:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        raw = tiny_glm(layers=4, vocab_size=49152, eos_token_id=[2], max_position_embeddings=4096)
        return write_checkpoint(tmp_path_factory.mktemp("glm"), raw)

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder, tmp_path_factory):
        with pronk_serve(tmp_path_factory.mktemp("log"), folder, "--tokenizer", SMOLLM2) as server:
            yield server.wait_until_ready()

    def test_thirty_turns_from_the_prefix_cache_score_as_a_cold_run_does(self, server, folder):
        messages = user("Blink.")
        asked = {"tools": [LIGHT], "logprobs": True, "max_tokens": 3, "extra_body": {"return_token_ids": True}}

        with ThreadPoolExecutor(1) as other:
            for turn in range(30):
                call = {"id": str(turn), "function": {"name": "set_light", "arguments": json.dumps({"on": turn % 2})}}
                messages += [{"role": "assistant", "tool_calls": [call]}]
                messages += [{"role": "tool", "tool_call_id": str(turn), "content": "ok"}]
                beside = other.submit(server.complete, [turn] * 20, max_tokens=4)
                reply = server.chat(messages, seed=turn, **asked)
                beside.result()

        tokens = reply.prompt_token_ids + reply.choices[0].token_ids
        got = torch.tensor([entry.logprob for entry in reply.choices[0].logprobs.content])
        [cold] = InProcess(folder, enable_prefix_caching=False).generate([tokens], 1, prompt_logprobs=0)
        assert reply.usage.prompt_tokens_details.cached_tokens > 0.9 * len(tokens)
        for want in torch.tensor(cold.logprobs[:-1]), reference_logprobs(load_reference(folder), tokens):
            assert (got - want[-len(got) :]).abs().max() < 1e-3

    @pytest.mark.parametrize("length", [300, 1500])
    def test_a_shared_start_is_reused(self, server, length):
        prompts = [list(range(length, 2 * length)) + [tail] * 40 for tail in range(3)]

        *_, last = [server.complete(prompt, max_tokens=1) for prompt in prompts]

        assert length - 16 < last.usage.prompt_tokens_details.cached_tokens <= length
