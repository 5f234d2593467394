"""How each family spells its reasoning and its calls."""

from dataclasses import dataclass

SLOT = "{}"  # in a template, the place of a tool's name or an argument's key


@dataclass(frozen=True)
class Tags:
    """Arguments written as tags around unescaped text, where other families write one JSON object."""

    key: str  # template of what precedes a value
    end: str  # template of what follows it
    string_key: str = ""  # stands for `key` before a string, if the family tells strings from JSON
    prefixes: tuple[str, ...] = ()  # every tag starts with one of these, and no ordinary text does
    key_pattern: str = ""  # reads the tag that precedes a value, from after its prefix to before its ">"
    nested: bool = False  # lists and objects are tags within tags, and not JSON


@dataclass(frozen=True)
class Syntax:
    """Calls are written as `lead block[0] call (separator call)* block[1]`, each as `call[0] arguments call[1]`."""

    block: tuple[str, str]
    call: tuple[str, str]
    openers: tuple[str, ...]  # what may start calls, as the model really writes it
    strays: tuple[str, ...] = ()  # other markers, which mean nothing outside a call
    lead: str = ""
    separator: str = ""
    tags: Tags | None = None
    think: tuple[str, ...] = ()  # the markers that open and close reasoning
    chooses_to_think: bool = False  # the model may open its reasoning itself
    padded: bool = False  # newlines beside the think markers belong to them
    native: bool = True  # otherwise the markers are a convention, and ordinary text wherever they are not expected

    @property
    def markers(self) -> tuple[str, ...]:
        templates = [*self.block, *self.call]
        if self.tags:
            templates += [self.tags.key, self.tags.end]
        whole = [part.strip() for template in templates for part in template.split(SLOT) if "<" in part]
        return tuple(dict.fromkeys([*self.think, *self.openers, *self.strays, *whole]))


_THINK = ("<think>", "</think>")
_JSON_CALL = ('{"name": "{}", "arguments": ', "}")
DSML = "\uff5cDSML\uff5c"
_MINIMAX = "]<]minimax[>["

SYNTAXES = {
    "glm": Syntax(
        block=("<tool_call>", "</tool_call>"),
        separator="</tool_call><tool_call>",
        call=("{}", ""),
        tags=Tags(key="<arg_key>{}</arg_key><arg_value>", end="</arg_value>"),
        openers=("<tool_call>",),
        strays=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        think=_THINK,
    ),
    "minimax": Syntax(
        block=(f"{_MINIMAX}<tool_call>\n", f"{_MINIMAX}</tool_call>"),
        call=(f'{_MINIMAX}<invoke name="{SLOT}">', f"{_MINIMAX}</invoke>\n"),
        tags=Tags(
            key=f"{_MINIMAX}<{SLOT}>",
            end=f"{_MINIMAX}</{SLOT}>",
            prefixes=(f"{_MINIMAX}<",),
            key_pattern=r"(?P<key>[^/].*)",
            nested=True,
        ),
        openers=(f"{_MINIMAX}<",),
        strays=(_MINIMAX,),
        think=("<mm:think>", "</mm:think>"),
        chooses_to_think=True,
    ),
    "deepseek": Syntax(
        lead="\n\n",
        block=(f"<{DSML}tool_calls>\n", f"</{DSML}tool_calls>"),
        call=(f'<{DSML}invoke name="{SLOT}">\n', f"</{DSML}invoke>\n"),
        tags=Tags(
            key=f'<{DSML}parameter name="{SLOT}" string="false">',
            string_key=f'<{DSML}parameter name="{SLOT}" string="true">',
            end=f"</{DSML}parameter>\n",
            prefixes=(f"<{DSML}", f"</{DSML}", DSML),
            key_pattern=r'parameter\s+name="(?P<key>[^"]*)"(?:\s+string="(?P<string>true|false)")?.*',
        ),
        openers=(f"<{DSML}", f"</{DSML}", DSML),
        think=_THINK,
    ),
    "granite": Syntax(
        block=("<|tool_call|>[", "]"),
        separator=", ",
        call=_JSON_CALL,
        openers=("<|tool_call|>", "<tool_call>"),
        strays=("</tool_call>",),
    ),
    "plain": Syntax(
        lead="\n",
        block=("<tool_call>\n", "\n</tool_call>"),
        separator="\n</tool_call>\n<tool_call>\n",
        call=_JSON_CALL,
        openers=("<tool_call>",),
        strays=("</tool_call>",),
        think=_THINK,
        chooses_to_think=True,
        padded=True,
        native=False,
    ),
}
