"""DeepSeek-V4's prompt format, for which its release has no template.

The fixed texts are DeepSeek's, and the model needs them to the letter. Its variables are `thinking`,
`reasoning_effort`, `drop_thinking`, `response_format`, and `effort_table`, which is "preview" for the undated releases.
"""

# ruff: noqa: RUF001 (the model's tokens are spelled with full-width bars)

from itertools import groupby, takewhile
from typing import Any

from pronk_server.errors import ApiError
from pronk_server.markup.syntax import DSML
from pronk_server.prompts.template import Turn, Variables, paragraphs, to_json

_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"

_THOROUGH = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_EXHAUSTIVE = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the "
    "problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying "
    "cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_EFFORT_TEXTS = {"release": {"high": _THOROUGH, "max": _EXHAUSTIVE}, "preview": {"max": _THOROUGH}}

_BEFORE_TOOLS = f"""

## Tools

You have access to a set of tools to help answer the user's question. \
You can invoke tools by writing a "<{DSML}tool_calls>" block like the following:

<{DSML}tool_calls>
<{DSML}invoke name="$TOOL_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$TOOL_NAME2">
...
</{DSML}invoke>
</{DSML}tool_calls>

String parameters should be specified as is and set `string="true"`. \
For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), \
you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
_AFTER_TOOLS = "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
_BEFORE_FORMAT = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"


def render(turns: list[Turn], variables: Variables) -> str:
    thinking = variables.get("thinking", True)
    system = [turn["content"] for turn in takewhile(lambda turn: turn["role"] == "system", turns)]
    pieces = [_BEGIN, _effort_text(variables) if thinking else "", paragraphs(*system)]
    if tools := variables.get("tools"):
        pieces += [_BEFORE_TOOLS, "\n".join(to_json(tool["function"]) for tool in tools), _AFTER_TOOLS]
    if response_format := variables.get("response_format"):
        pieces += [_BEFORE_FORMAT, to_json(response_format)]

    # Calls count as well as tools, so that `tool_choice: none` does not erase the reasoning that led to them.
    keep_reasoning = tools or not variables.get("drop_thinking", True) or any("tool_calls" in turn for turn in turns)
    # The format has no mark for a later system message, so that goes into the user's turn, as results do.
    sides = [list(side) for _, side in groupby(turns[len(system) :], lambda turn: turn["role"] == "assistant")]
    for side in sides:
        if side[0]["role"] == "assistant":
            pieces += (_reply(turn, bool(thinking and (keep_reasoning or side is sides[-1]))) for turn in side)
        else:
            pieces += [_USER, "\n\n".join(map(_input, side))]
    if variables["add_generation_prompt"]:
        pieces += [_ASSISTANT, "<think>" if thinking else "</think>"]
    return "".join(pieces)


def _effort_text(variables: Variables) -> str:
    table = variables.get("effort_table", "release")
    if not isinstance(table, str) or table not in _EFFORT_TEXTS:
        param = "chat_template_kwargs.effort_table"
        raise ApiError(f"`{param}` must be one of {', '.join(_EFFORT_TEXTS)}.", param)
    return _EFFORT_TEXTS[table].get(variables.get("reasoning_effort", "low"), "")


def _input(turn: Turn) -> str:
    content: str = turn["content"]
    return f"<tool_result>{content}</tool_result>" if turn["role"] == "tool" else content


def _reply(turn: Turn, with_reasoning: bool) -> str:
    reasoning = f"<think>{turn.get('reasoning_content', '')}" if with_reasoning else ""
    calls = "".join(_invoke(**call["function"]) for call in turn.get("tool_calls", ()))
    block = f"\n\n<{DSML}tool_calls>\n{calls}</{DSML}tool_calls>" if calls else ""
    return f"{_ASSISTANT}{reasoning}</think>{turn['content']}{block}{_END}"


def _invoke(name: str, arguments: dict[str, Any]) -> str:
    parameters = "\n".join(_parameter(key, value) for key, value in arguments.items())
    return f'<{DSML}invoke name="{name}">\n{parameters}\n</{DSML}invoke>\n'


def _parameter(name: str, value: object) -> str:
    is_string, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
    return f'<{DSML}parameter name="{name}" string="{is_string}">{text}</{DSML}parameter>'
