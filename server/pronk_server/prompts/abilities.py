"""What a template does with each part of a request, found by rendering samples and looking for their words."""

import re
from typing import NamedTuple

from pronk_server.errors import ApiError
from pronk_server.prompts.template import Template, Turn, Variables

_WORD, _RESULT = "pronkprobe", "pronkresult"
_ID = "call00001"  # some templates insist on nine letters and digits
_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello."}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _WORD, "description": "Looks up", "parameters": _PARAMETERS}}]
_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"description": _WORD}}}
_CALL = {"id": _ID, "type": "function", "function": {"name": "find", "arguments": {"city": _WORD}}}


class Abilities(NamedTuple):
    system: bool  # shows a leading system message
    later_system: bool
    names: bool
    reasoning: bool
    tools: bool  # lists them, and teaches the family's way to call them
    instruction: bool  # teaches it even beside the client's system message
    calls: bool  # shows earlier calls in the family's syntax, and their results
    response_format: bool
    own_ending: bool  # the prompt ends in the template's words, not the user's


def probe(template: Template, variables: Variables, call_start: str) -> Abilities:
    def render(*turns: Turn, **more: object) -> str:
        try:
            return template(list(turns), variables | {"add_generation_prompt": True} | more)
        except ApiError:
            return ""

    def has_calls(text: str) -> bool:
        return _WORD in text and re.search(call_start, text) is not None

    marked = {"content": _WORD}
    result = {"role": "tool", "tool_call_id": _ID, "content": _RESULT}
    history = render(_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, result)
    instruction = has_calls(render(_SYSTEM, _USER, tools=_TOOLS))
    return Abilities(
        system=_WORD in render(_SYSTEM | marked, _USER),
        later_system=_WORD in render(_SYSTEM, _USER, _REPLY, _SYSTEM | marked, _USER),
        names=_WORD in render(_USER | {"name": _WORD}),
        # Many templates keep only the reasoning since the user last spoke.
        reasoning=_WORD in render(_USER, _REPLY | {"reasoning_content": _WORD}, add_generation_prompt=False),
        tools=instruction or has_calls(render(_USER, tools=_TOOLS)),
        instruction=instruction,
        calls=has_calls(history) and _RESULT in history,
        response_format=_WORD in render(_USER, response_format=_FORMAT),
        own_ending=not render(_USER | marked).rstrip().endswith(_WORD),
    )
