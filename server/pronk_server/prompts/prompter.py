"""Renders chat requests for one model. Safe to use from several threads."""

import secrets
from typing import Any, NamedTuple

import msgspec

from pronk_engine import StartupError
from pronk_server.chat_schema import ChatBody
from pronk_server.errors import ApiError
from pronk_server.markup.syntax import SYNTAXES
from pronk_server.prompts import rewriting
from pronk_server.prompts.abilities import probe
from pronk_server.prompts.budget import JsonBudget
from pronk_server.prompts.families import FAMILIES
from pronk_server.prompts.switches import SWITCHES, Switches
from pronk_server.prompts.template import Template, Turn, Variables, paragraphs, to_json
from pronk_server.prompts.turns import turns_of
from pronk_server.schema import ResponseFormat
from pronk_server.tokenizer import Tokenizer


class Prompt(NamedTuple):
    text: str
    thinking: bool  # it ends inside the reasoning


class Prompter:
    def __init__(self, tokenizer: Tokenizer, family: str, default_kwargs: dict[str, Any] | None = None) -> None:
        self._family = FAMILIES[family]
        self.syntax = SYNTAXES[family]  # of the replies that its prompts ask for
        self._think_tags = self.syntax.think or SYNTAXES["plain"].think
        ours = None if tokenizer.has_template else self._family.template
        self._template: Template = ours or tokenizer.apply_template
        self._reserved = tokenizer.reserved_variables
        try:
            self._defaults = self._own_variables(default_kwargs or {})
            self._default_switches = Switches.read(default_kwargs or {})
        except ApiError as error:
            raise StartupError(f"Invalid --default-chat-template-kwargs: {error}") from None
        thinking = Switches("enabled").variables(self._family)
        self._can = probe(self._template, self._defaults | thinking, self._family.call_start)

    def render(self, body: ChatBody) -> Prompt:
        budget = JsonBudget()
        variables = self._variables(body, budget)
        turns = turns_of(body.messages, budget)
        if not self._can.response_format and (description := _describe(body.response_format)):
            rewriting.add_to_system(turns, description)
        if tools := _tools(body, budget):
            variables |= self._offer(tools, turns)
        if body.continue_final_message:
            return self._continue(body, turns, variables)
        opens_turn = body.add_generation_prompt is not False
        text = self._template(self._fit(turns), variables | {"add_generation_prompt": opens_turn})
        # Any message may quote the tag, so it counts only where the template itself wrote it.
        return Prompt(text, opens_turn and self._can.own_ending and text.rstrip().endswith(self._think_tags[0]))

    def _variables(self, body: ChatBody, budget: JsonBudget) -> Variables:
        kwargs = body.chat_template_kwargs or {}
        budget.spend(kwargs, "chat_template_kwargs")
        effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        switches = Switches.read(kwargs | effort).over(self._default_switches)
        variables = self._defaults | self._own_variables(kwargs) | switches.variables(self._family)
        if wanted := body.json_format:
            variables["response_format"] = {"type": wanted.type}
            if wanted.json_schema:
                budget.spend(wanted.json_schema.schema, "response_format.json_schema.schema")
                variables["response_format"]["json_schema"] = _present(msgspec.structs.asdict(wanted.json_schema))
        return variables

    def _own_variables(self, kwargs: Variables) -> Variables:
        """Those that reach the template as they are."""
        variables = {name: value for name, value in _present(kwargs).items() if name not in SWITCHES}
        if reserved := sorted(self._reserved.intersection(variables)):
            raise ApiError(f"`chat_template_kwargs` may not set `{reserved[0]}`.", "chat_template_kwargs")
        return variables

    def _offer(self, tools: list[dict[str, Any]], turns: list[Turn]) -> Variables:
        """Whatever the template would not say of the tools goes into the system message."""
        if not self._can.tools:
            rewriting.add_to_system(turns, self._family.spelling.describe(tools))
            return {}
        if not self._can.instruction and turns[0]["role"] == "system":
            rewriting.add_to_system(turns, self._family.spelling.instruction)
        return {"tools": tools}

    def _fit(self, turns: list[Turn]) -> list[Turn]:
        if self._can.reasoning:
            rewriting.separate_reasoning(turns, self._think_tags)
        else:
            rewriting.spell_reasoning(turns)
        if not self._can.names:
            rewriting.spell_names(turns)
        if not self._can.calls:
            rewriting.spell_calls(turns, self._family.spelling)
        if not self._can.later_system:
            rewriting.gather_system(turns, keep_first=self._can.system)
        if not self._family.result_ids:
            for turn in turns:
                turn.pop("tool_call_id", None)
        rewriting.join_moved(turns)
        return turns

    def _continue(self, body: ChatBody, turns: list[Turn], variables: Variables) -> Prompt:
        """Marks the end of the last message, and cuts the prompt there. One with no content ends in its reasoning."""
        last = turns[-1]
        if last["role"] == "tool" or "tool_calls" in last:
            raise ApiError("`continue_final_message` cannot continue a call or a result.", "continue_final_message")
        mark = secrets.token_hex()
        in_reasoning = body.messages[-1].content is None and "reasoning_content" in last
        last["reasoning_content" if in_reasoning else "content"] += mark
        turns = self._fit(turns)
        text, found, _ = self._template(turns, variables | {"add_generation_prompt": False}).partition(mark)
        if not found:
            message = "`continue_final_message` has nothing to continue: the chat template leaves that text out."
            raise ApiError(message, "continue_final_message")
        return Prompt(text, mark in turns[-1].get("reasoning_content", ""))


def _describe(wanted: ResponseFormat | None) -> str:
    """A grammar gives the reply its shape, but the model needs to know what the keys mean."""
    if not (wanted and wanted.type == "json_schema" and (given := wanted.json_schema)):
        return ""
    return paragraphs(given.description or "", f"Reply in JSON, by this schema: {to_json(given.schema)}")


def _tools(body: ChatBody, budget: JsonBudget) -> list[dict[str, Any]]:
    """Naming one tool leaves the others in the prompt, so that its cached prefix stays the same."""
    functions = body.declared()
    for index, function in enumerate(functions):
        budget.spend(function.get("parameters"), f"tools[{index}].function.parameters")
    if body.tool_choice == "none":
        return []
    return [{"type": "function", "function": _present(dict(function))} for function in functions]


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
