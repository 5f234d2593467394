"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import LLMatcher

from pronk_server.markup.shapes import Node
from pronk_server.markup.syntax import SLOT

ANYTHING = "/(?s:.*)/"
# Enough for a new line of indented JSON, and little enough that a model which loops on blanks is moved on.
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"
# Where only one text can follow, llguidance would tokenize it and allow just that token. That fails if the text runs
# into a special token, or happens to spell one, as an argument named "filename" may.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LOCATION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")


def literal(text: str) -> str:
    return json.dumps(text)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_value(schema: Node) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}}, allow_nan=False)


class Lark:
    """A grammar's rules and terminals so far. Methods return expressions to use in further rules."""

    def __init__(self, special: Mapping[str, int], markers: Iterable[str]) -> None:
        markers = tuple(markers)
        self.special = {token: id for token, id in special.items() if token and any(token in m for m in markers)}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._tokens = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: dict[str, str] = {}
        self._checked: set[str] = set()

    def text(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items()), ""])

    def check(self, expression: str) -> None:
        """Raises ValueError with llguidance's reason if it cannot compile `expression`."""
        if expression in self._checked:
            return
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
        if failed:
            # The lines after the first quote the grammar, which the client never wrote.
            raise ValueError(_LOCATION.sub("", messages[0].split("\n")[0]))
        self._checked.add(expression)

    def name(self, prefix: str = "rule") -> str:
        """Reserves a name, to be defined later."""
        name = f"{prefix}_{len(self._bodies)}"
        self._bodies[name] = '""'  # stays so, unused, if the schema that needed it is given up
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = self.name(prefix)
            self.define(name, body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def without(self, strings: Iterable[str]) -> str:
        """Any text that holds none of `strings`."""
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} {either(map(literal, strings))} {ANYTHING})")

    def markup(self, template: str, slot: str = "", after: str = "") -> str:
        """A piece of a syntax, with the terminal `slot` in its slot, following the terminal `after`.

        The lexer is greedy and never backs up, so it would take the start of a marker for more of the text before it.
        All that lies between special tokens is therefore one terminal.
        """
        parts = []
        for index, piece in enumerate(self._tokens.split(template)):
            if index % 2:
                parts.append(f"<[{self.special[piece]}]>")
                continue
            left, found, right = piece.partition(SLOT)
            run = [after if index == 0 else "", left and literal(left), found and slot, right and literal(right)]
            if any(run):
                parts.append(self.terminal(" ".join(filter(None, run))))
        return " ".join(parts)
