"""OpenAI's messages in the form that templates read, whatever the model."""

import math
from itertools import groupby
from typing import Any

import msgspec

from pronk_server.chat_schema import Message, ToolCall
from pronk_server.prompts.budget import JsonBudget, too_deep
from pronk_server.prompts.template import Turn, paragraphs


def turns_of(messages: list[Message], budget: JsonBudget) -> list[Turn]:
    """Results come in the order of their calls, since a prompt has no ids to match them by."""
    given = (_turn(message, f"messages[{index}]", budget) for index, message in enumerate(messages))
    turns: list[Turn] = []
    places: dict[str, int] = {}  # of the latest calls, by id
    for role, group in groupby(given, lambda turn: turn["role"]):
        run = list(group)
        if role == "assistant":
            latest = (call for turn in run for call in turn.get("tool_calls", ()))
            places = {call["id"]: place for place, call in enumerate(latest)}
        elif role == "tool":
            run.sort(key=lambda turn: places.get(turn["tool_call_id"], math.inf))
        turns += run
    return turns


def _turn(message: Message, param: str, budget: JsonBudget) -> Turn:
    content = message.content or ""
    if isinstance(content, list):
        content = "\n".join(getattr(part, part.type) for part in content)
    # Open models' templates know OpenAI's developer by its older name.
    role = "system" if message.role == "developer" else message.role
    turn: Turn = {"role": role, "content": paragraphs(content, message.refusal or "")}
    if message.name:
        turn["name"] = message.name
    if role == "tool":
        turn["tool_call_id"] = message.tool_call_id
    if reasoning := message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = reasoning
    if message.tool_calls:
        turn["tool_calls"] = [
            _call(call, f"{param}.tool_calls[{index}].function.arguments", budget)
            for index, call in enumerate(message.tool_calls)
        ]
    return turn


def _call(call: ToolCall, param: str, budget: JsonBudget) -> dict[str, Any]:
    assert call.function is not None
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments, param)
    budget.spend(arguments, param)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _parse_arguments(text: str, param: str) -> dict[str, Any]:
    try:
        arguments: dict[str, Any] | None = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any] | None)
    except msgspec.DecodeError:
        # Agents send back a call that the token limit cut short. To refuse it would end their conversation for good.
        return {"arguments": text}
    except RecursionError:
        raise too_deep(param) from None
    return arguments or {}
