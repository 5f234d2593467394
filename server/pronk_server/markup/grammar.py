"""The grammar that holds a reply to what its request allows, in its family's own syntax."""

import re
from collections.abc import Mapping
from functools import partial

from pronk_server.markup.expected import Expected, Tool
from pronk_server.markup.lark import Lark, either, json_value, literal
from pronk_server.markup.schemas import closed, loosened, prepared
from pronk_server.markup.shapes import Node
from pronk_server.markup.strings import string_constraints
from pronk_server.markup.syntax import Syntax
from pronk_server.markup.tagged_calls import NAME
from pronk_server.markup.tagged_grammar import TaggedArguments

_NO_ARGUMENTS = {"type": "object", "properties": {}}
# A refusal may mention these in passing, and the parser types values by them.
_KEPT = {"type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "$ref", "$defs"}


class SchemaError(ValueError):
    """A schema that must be enforced and cannot be."""

    def __init__(self, tool: str | None, error: Exception) -> None:
        owner = "the response format" if tool is None else f"the tool {tool!r}"
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        super().__init__(f"The schema of {owner} is invalid or unsupported: {reason}")
        self.tool = tool


def reply_grammar(syntax: Syntax, expected: Expected, special: Mapping[str, int]) -> str | None:
    """A grammar for `LLMatcher`, or None if nothing needs enforcing.

    `special` has the ids of the tokens that llguidance does not match as text. Compiles each schema once to check it,
    so call it off the event loop. Raises SchemaError.
    """
    return _Grammar(syntax, expected, special).text() if expected.enforced else None


class _Grammar:
    def __init__(self, syntax: Syntax, expected: Expected, special: Mapping[str, int]) -> None:
        self._syntax, self._expected = syntax, expected
        self._lark = Lark(special, syntax.markers)
        # The parser goes by text, so a marker counts even when it is spelled in ordinary tokens.
        self._free = self._lark.without([*syntax.think, *syntax.openers, *syntax.strays])

    def text(self) -> str:
        syntax, expected, lark = self._syntax, self._expected, self._lark
        calls = self._calls() if expected.tools else ""
        after_text = self._block(calls, after=self._free) if calls else ""
        # The lead sets calls apart from text, so a model may skip it where there is none.
        at_once = f"{lark.markup(syntax.lead)}? {self._block(calls)}" if syntax.lead else self._block(calls)
        if calls and expected.must_call:
            answer = at_once
        elif expected.content_schema is not None:
            content = self._content(expected.content_schema)
            answer = either([content, at_once]) if calls else content
        else:
            answer = either([self._free, after_text])
        answer = lark.rule(answer)
        if not syntax.think:
            return lark.text(answer)

        opener, closer = syntax.think
        # A tokenizer without the token belongs to a model that would open its reasoning only by accident.
        chooses = syntax.chooses_to_think and opener in lark.special
        if not expected.thinking and not chooses:
            return lark.text(answer)
        padding = r"/\n{1,2}/?" if syntax.padded else ""
        ways = [f"{lark.markup(closer, after=self._free)} {padding} {answer}", after_text]  # a call ends it too
        reasoned = either(filter(None, ways))
        if expected.thinking:
            return lark.text(reasoned)
        declined = f"{lark.markup(closer)}? " if syntax.native else ""
        return lark.text(f"{lark.markup(opener)} {reasoned} | {declined}{answer}")

    def _content(self, schema: Node) -> str:
        self._lark.begin_schema()
        try:
            value = json_value(prepared(schema))
            self._lark.check(value)
        except (ValueError, RecursionError) as error:
            raise SchemaError(None, error) from None
        return self._lark.rule(value)

    def _block(self, calls: str, after: str = "") -> str:
        """The calls within their wrapper, following the terminal `after`."""
        syntax = self._syntax
        opening, closing = syntax.block
        openings = [opening]
        if after and not syntax.tags:
            # Free text cannot hold the other openers, so a model that starts one must be able to go on with it.
            openings = [opener + opening.removeprefix(syntax.openers[0]) for opener in syntax.openers]
        start = either(self._lark.markup(opening, after=after) for opening in openings)
        return f"{start} {calls} {self._lark.markup(closing)}"

    def _calls(self) -> str:
        call = self._lark.rule(" | ".join(self._call(tool) for tool in self._expected.tools))
        more = f"({self._lark.markup(self._syntax.separator)} {call})*" if self._expected.parallel else ""
        return self._lark.rule(f"{call} {more}")

    def _call(self, tool: Tool) -> str:
        syntax = self._syntax
        name = tool.name if syntax.tags else literal(tool.name)[1:-1]
        if not name or (syntax.tags and not NAME.fullmatch(name)):
            raise SchemaError(tool.name, ValueError("its name cannot be written in this model's syntax for calls"))
        self._lark.begin_schema()
        try:
            schema = _as_object(prepared(tool.parameters or _NO_ARGUMENTS))
            arguments = self._arguments(schema, strict=True) if tool.strict else self._loose_arguments(schema)
        except (ValueError, RecursionError) as error:
            if tool.strict:
                raise SchemaError(tool.name, error) from None
            self._lark.begin_schema()
            arguments = self._arguments({"type": "object"}, strict=False)
        return f"{self._lark.markup(syntax.call[0], literal(name))} {arguments} {self._lark.markup(syntax.call[1])}"

    def _loose_arguments(self, schema: Node) -> str:
        """Gives up the keywords that each refusal names, until the rest can be enforced."""
        while True:
            try:
                return self._arguments(schema, strict=False)
            except ValueError as error:
                looser = loosened(schema, partial(self._is_to_blame, set(re.findall(r"[$\w]+", str(error))) - _KEPT))
                if looser == schema:
                    raise
                schema = looser

    def _is_to_blame(self, named: set[str], keyword: str, value: object) -> bool:
        if keyword != "pattern" or keyword not in named:
            return keyword in named
        try:
            self._lark.check(json_value({"type": "string", "pattern": value}))
            if self._syntax.tags:
                string_constraints({"pattern": value})
        except ValueError:
            return True
        return False

    def _arguments(self, schema: Node, strict: bool) -> str:
        syntax = self._syntax
        if strict and '"oneOf"' in (given := json_value(schema)):  # closing may hide that its branches overlap
            self._lark.check(given)
        schema = closed(schema, strict)
        value = json_value(schema)
        self._lark.check(value)
        if not syntax.tags:
            return self._lark.rule(value)
        members = TaggedArguments(self._lark, syntax.tags, syntax.block[1], schema).expression()
        # A family that puts each argument on a line leaves the line blank if there are none.
        return self._lark.rule(f'{members} "\\n"?' if syntax.tags.end.endswith("\n") else members)


def _as_object(schema: Node) -> Node:
    named = schema.get("type", "object")
    if named != "object" and not (isinstance(named, list) and "object" in named):
        raise ValueError("a tool's parameters must be an object")
    return schema | {"type": "object"}
