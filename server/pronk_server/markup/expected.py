"""What a request allows its reply to be."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON schema, or empty if the tool takes no arguments
    strict: bool = False


@dataclass(frozen=True)
class Expected:
    thinking: bool = False  # the prompt ends inside the reasoning
    tools: tuple[Tool, ...] = ()  # those that may be called: one if it was named, and none under `tool_choice: none`
    must_call: bool = False
    parallel: bool = True  # otherwise one call at the most
    content_schema: dict[str, Any] | None = None  # if the content must be JSON
    declared: bool = False  # the request has tools, even if none may be called

    @property
    def enforced(self) -> bool:
        """Whether a grammar holds the reply to all this while it is decoded."""
        return self.content_schema is not None or any(self.must_call or tool.strict for tool in self.tools)
