"""Tools, calls and results as ordinary text, for templates that leave them out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pronk_server.prompts.template import paragraphs, to_json


class Spelling(NamedTuple):
    instruction: str  # tells the model how to call
    calls: Callable[[list[dict[str, Any]]], str]  # of objects with `name` and `arguments`
    result_role: str
    result: str  # a format string

    def describe(self, tools: list[dict[str, Any]]) -> str:
        listing = "\n".join(map(to_json, tools))
        return paragraphs(f"You can use these tools:\n<tools>\n{listing}\n</tools>", self.instruction)


PLAIN = Spelling(
    instruction="To use a tool, reply with one such block for each call:\n"
    '<tool_call>\n{"name": <the name of the tool>, "arguments": <a JSON object>}\n</tool_call>',
    calls=lambda calls: "\n".join(f"<tool_call>\n{to_json(call)}\n</tool_call>" for call in calls),
    result_role="user",
    result="<tool_response>\n{}\n</tool_response>",
)

GRANITE = Spelling(
    # The words of Granite's default system message, which a client's own message replaces.
    instruction="When a tool is required to answer the user's query, "
    "respond with <|tool_call|> followed by a JSON list of tools used.",
    calls=lambda calls: f"<|tool_call|>{to_json(calls)}",
    result_role="tool_response",
    result="{}",
)
