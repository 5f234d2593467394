"""The body of a chat request and its limits. A body that has been decoded is also consistent."""

import re
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec
from msgspec import Meta, Struct

from pronk_server.errors import ApiError
from pronk_server.markup.expected import Expected, Tool
from pronk_server.schema import GenerationBody, TopCount

MAX_MESSAGES = 2**16
MAX_TOOLS = 2048
MAX_TOOL_NAME_LENGTH = 256
TOOL_NAME_CHARACTERS = "A-Za-z0-9_.:/-"  # none of them has a meaning in any model's call syntax
MAX_TOOL_BYTES = 2**18  # one function, as compact JSON
MAX_ALL_TOOLS_BYTES = 2**22
MAX_JSON_DEPTH = 64  # of a schema, a call's arguments or a template's variable
MAX_JSON_VALUES = 2**19  # in all of those together

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_TOOL_NAME = re.compile(f"[{TOOL_NAME_CHARACTERS}]{{1,{MAX_TOOL_NAME_LENGTH}}}")


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # some clients send back the object that they parsed


class ToolCall(Struct):
    id: str
    type: str | None = None
    function: CalledFunction | None = None


class Message(Struct):
    """Any of the SDK's messages."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    audio: dict[str, Any] | None = None
    function_call: dict[str, Any] | None = None


class Function(TypedDict, total=False):
    """A dictionary, so that the prompt has its keys in the client's order."""

    name: Required[str]
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None


class DeclaredTool(Struct):
    type: str | None = None
    function: Function | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[DeclaredTool], Meta(max_length=MAX_TOOLS)]


class ToolChoice(DeclaredTool):
    allowed_tools: AllowedTools | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[DeclaredTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    functions: list[Any] | None = None
    function_call: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.functions:
            raise _deprecated("functions", "`tools`")
        if self.function_call is not None:
            raise _deprecated("function_call", "`tool_choice`")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise ApiError(message, "continue_final_message")
        for index, each in enumerate(self.messages):
            _check_message(each, f"messages[{index}]")
        _check_functions(self.declared())
        self._callable()

    @property
    def has_schemas(self) -> bool:
        strict = any(function.get("strict") for function in self.declared())
        return super().has_schemas or strict or self.tool_choice not in (None, "auto", "none")

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self.chat_template_kwargs

    def declared(self) -> list[Function]:
        return [_function_of(tool, f"tools[{index}]") for index, tool in enumerate(self.tools or ())]

    def expected(self, thinking: bool, content_schema: dict[str, Any] | None) -> Expected:
        functions, must_call = self._callable()
        tools = tuple(Tool(each["name"], each.get("parameters") or {}, bool(each.get("strict"))) for each in functions)
        named = isinstance(self.tool_choice, ToolChoice) and self.tool_choice.type != "allowed_tools"
        # OpenAI calls a named function exactly once.
        parallel = self.parallel_tool_calls is not False and not named
        return Expected(thinking, tools, must_call, parallel, content_schema, declared=bool(self.tools))

    def _callable(self) -> tuple[list[Function], bool]:
        """The functions that `tool_choice` leaves, and whether one of them must be called."""
        choice, declared = self.tool_choice, self.declared()
        if not isinstance(choice, ToolChoice):
            functions, must_call = [] if choice == "none" else declared, choice == "required"
        elif choice.type != "allowed_tools":
            functions, must_call = _pick(declared, {"tool_choice": choice}), True
        elif allowed := choice.allowed_tools:
            chosen = {f"tool_choice.allowed_tools.tools[{index}]": tool for index, tool in enumerate(allowed.tools)}
            functions, must_call = _pick(declared, chosen), allowed.mode == "required"
        else:
            raise _required("tool_choice.allowed_tools")
        if must_call and not functions:
            raise ApiError("`tool_choice` requires a call, but there are no tools to call.", "tool_choice")
        return functions, must_call


def _check_message(message: Message, param: str) -> None:
    if message.role == "function":
        raise ApiError(
            f"The role `function` of `{param}` is deprecated and not supported. Use `tool`.", f"{param}.role"
        )
    if message.function_call is not None:
        raise _deprecated(f"{param}.function_call", "`tool_calls`")
    if message.audio is not None:
        raise ApiError(f"This model reads text only, but `{param}` has audio.", f"{param}.audio")
    given = [field for field in ("tool_calls", "reasoning", "reasoning_content", "refusal") if getattr(message, field)]
    if given and message.role != "assistant":
        raise ApiError(f"`{param}.{given[0]}` belongs on an assistant's message.", f"{param}.{given[0]}")
    if message.content is None and message.role != "assistant":  # some clients keep an empty reply as null
        raise _required(f"{param}.content")
    if message.role == "tool" and message.tool_call_id is None:
        raise _required(f"{param}.tool_call_id")
    if message.reasoning and message.reasoning_content and message.reasoning != message.reasoning_content:
        raise ApiError(f"`{param}.reasoning` differs from `reasoning_content`, its other name.", f"{param}.reasoning")
    for index, part in enumerate(message.content if isinstance(message.content, list) else ()):
        _check_part(part, f"{param}.content[{index}]")
    for index, call in enumerate(message.tool_calls or ()):
        _check_type(call.type, f"{param}.tool_calls[{index}]")
        if call.function is None:
            raise _required(f"{param}.tool_calls[{index}].function")


def _check_part(part: ContentPart, param: str) -> None:
    if part.type not in ("text", "refusal"):
        message = f"This model reads text only, not images, audio or files, but `{param}` is a `{part.type:.50}` part."
        raise ApiError(message, param)
    if getattr(part, part.type) is None:
        raise _required(f"{param}.{part.type}")


def _check_functions(functions: list[Function]) -> None:
    names: set[str] = set()
    total = 0
    for index, function in enumerate(functions):
        param, name = f"tools[{index}].function", function["name"]
        if not _TOOL_NAME.fullmatch(name):
            message = f"`{param}.name` must be 1 to {MAX_TOOL_NAME_LENGTH} of the characters {TOOL_NAME_CHARACTERS}."
            raise ApiError(message, f"{param}.name")
        if name in names:
            raise ApiError(f"`{param}.name` repeats the name `{name}`.", f"{param}.name")
        names.add(name)
        if (size := len(msgspec.json.encode(function))) > MAX_TOOL_BYTES:
            raise ApiError(f"`{param}` is {size} bytes of JSON, over the limit of {MAX_TOOL_BYTES}.", param)
        total += size
    if total > MAX_ALL_TOOLS_BYTES:
        raise ApiError(f"`tools` is {total} bytes of JSON, over the limit of {MAX_ALL_TOOLS_BYTES}.", "tools")


def _pick(declared: list[Function], chosen: dict[str, DeclaredTool]) -> list[Function]:
    """`chosen` is keyed by where each tool stands in the request."""
    by_name = {function["name"]: function for function in declared}
    picked = {}
    for param, tool in chosen.items():
        name = _function_of(tool, param)["name"]
        if name not in by_name:
            raise ApiError(f"`{param}` names the function `{name:.200}`, which is not in `tools`.", "tool_choice")
        picked[name] = by_name[name]
    return list(picked.values())


def _function_of(tool: DeclaredTool, param: str) -> Function:
    _check_type(tool.type, param)
    if tool.function is None:
        raise _required(f"{param}.function")
    return tool.function


def _check_type(kind: str | None, param: str) -> None:
    if kind not in (None, "function"):
        raise ApiError(f"Only function tools are supported, but `{param}.type` is `{kind:.50}`.", f"{param}.type")


def _required(param: str) -> ApiError:
    return ApiError(f"`{param}` is required.", param)


def _deprecated(param: str, successor: str) -> ApiError:
    return ApiError(f"`{param}` is deprecated and not supported. Use {successor}.", param)
