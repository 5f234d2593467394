"""The thinking switches. Clients use the name that they know, and each template reads one of the names."""

from typing import NamedTuple, Self, get_args

from pronk_server.chat_schema import Effort
from pronk_server.errors import ApiError
from pronk_server.prompts.families import Family
from pronk_server.prompts.template import Variables

_FLAGS = ("enable_thinking", "thinking")
# `thinking` and `chat` are DeepSeek's words, and the others MiniMax's.
_MODES = {
    "enabled": "enabled",
    "disabled": "disabled",
    "adaptive": "adaptive",
    "thinking": "enabled",
    "chat": "disabled",
}
SWITCHES = (*_FLAGS, "thinking_mode", "reasoning_effort")


class Switches(NamedTuple):
    """None leaves the choice to the template."""

    mode: str | None = None
    effort: str | None = None

    @classmethod
    def read(cls, variables: Variables) -> Self:
        """Where switches disagree, off wins."""
        effort = _one_of(variables, "reasoning_effort", get_args(Effort))
        modes = {_MODES.get(_one_of(variables, "thinking_mode", tuple(_MODES)) or "")}
        for name in _FLAGS:
            if (flag := variables.get(name)) is not None:
                if not isinstance(flag, bool):
                    raise _invalid(name, "true or false")
                modes.add("enabled" if flag else "disabled")
        if "disabled" in modes or effort == "none":
            return cls("disabled", effort or "none")
        if "adaptive" in modes:
            return cls("adaptive", effort)
        return cls("enabled" if "enabled" in modes or effort else None, effort)

    def over(self, defaults: "Switches") -> "Switches":
        if self.mode is None:
            return defaults
        return Switches(self.mode, self.effort or (None if defaults.effort == "none" else defaults.effort))

    def variables(self, family: Family) -> Variables:
        variables: Variables = {"thinking_mode": self.mode} if self.mode else {}
        if self.mode in ("enabled", "disabled"):
            variables |= dict.fromkeys(_FLAGS, self.mode == "enabled")
        if self.effort:
            variables["reasoning_effort"] = family.nearest_effort.get(self.effort, self.effort)
        return variables


def _one_of(variables: Variables, name: str, allowed: tuple[str, ...]) -> str | None:
    value: str | None = variables.get(name)
    if value is not None and value not in allowed:
        raise _invalid(name, f"one of {', '.join(allowed)}")
    return value


def _invalid(name: str, wanted: str) -> ApiError:
    return ApiError(f"`chat_template_kwargs.{name}` must be {wanted}.", f"chat_template_kwargs.{name}")
