"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import LLMatcher

from pronk_server.markup.shapes import Node
from pronk_server.markup.syntax import SLOT

ANYTHING = "/(?s:.*)/"
# Not only UTF-8. llguidance sees at once that its complement is empty. It would prove that of ANYTHING's by trying each
# length that the text may have, and run out of fuel while decoding a string whose maxLength is 50.
_ANY_BYTES = r"~/[^\s\S]/"
# Enough for a new line of indented JSON, and little enough that a model which loops on blanks is moved on.
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"
# Where only one text can follow, llguidance would tokenize it and allow just that token. That fails if the text runs
# into a special token, or happens to spell one, as an argument named "filename" may.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LOCATION = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_BAD_REGEX = re.compile(r"regex parse error:\n\s*(.*)\n(?s:.*?)^error: (.*)", re.MULTILINE)
_ADVICE = re.compile(r"[;,]? (either )?increase limits\..*")
_MAX_CHECKS = 600  # of one schema's parts, each of which takes over a millisecond


def literal(text: str) -> str:
    return json.dumps(text)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_value(schema: Node) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}}, allow_nan=False)


def _reason(message: str) -> str:
    """llguidance's message without the grammar, which the client never wrote, or options, which it cannot set."""
    reason = _LOCATION.sub("", message.split("\n")[0])
    if "coerce_one_of" in reason:
        return "the branches of a oneOf may overlap; use anyOf, or give it a discriminator"
    if found := _BAD_REGEX.search(message):
        return f"the pattern {found[1][:100]!r} cannot be used: {found[2]}"
    return _ADVICE.sub("", reason)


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
        self._checks = 0

    def text(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items()), ""])

    def begin_schema(self) -> None:
        self._checks = 0

    def check(self, expression: str) -> None:
        """Raises ValueError with llguidance's reason if it cannot compile `expression`."""
        if expression in self._checked:
            return
        self._checks += 1
        if self._checks > _MAX_CHECKS:
            raise ValueError(f"it may have at most {_MAX_CHECKS} differently constrained values for this model")
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
        if failed:
            raise ValueError(_reason(messages[0]))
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
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} {either(map(literal, strings))} {_ANY_BYTES})")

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
