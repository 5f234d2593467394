"""Reads calls that are written as `{"name": ..., "arguments": {...}}`, alone or in a list."""

import re

from pronk_server.markup.events import Output
from pronk_server.markup.json_reader import JsonReader
from pronk_server.markup.scanner import Reading, Scanner, Sink, ignore, markers
from pronk_server.markup.shapes import ANY, Shape
from pronk_server.markup.syntax import Syntax
from pronk_server.markup.values import json_kind

_BEFORE = re.compile(r"[\s\[]*")
_BETWEEN = re.compile(r"[\s,}\]]*")  # small models miscount their brackets
_ARGUMENTS = ("arguments", "parameters")


class JsonCalls:
    def __init__(self, syntax: Syntax, scanner: Scanner, output: Output, enforced: bool) -> None:
        self._scanner, self._output, self._enforced = scanner, output, enforced
        self._json = JsonReader(scanner, () if enforced else syntax.strays, markers(*syntax.openers))

    def read(self, opener: str) -> Reading[None]:
        """Reads what follows an opener, if that is calls."""
        gap = yield from self._scanner.run(_BEFORE)
        while (first := (yield from self._scanner.peek())) == "{":
            self._scanner.skip()
            yield from self._call()
            gap = yield from self._scanner.run(_BETWEEN)
            gap = gap[len(gap.rstrip()) :]
        if first:
            self._scanner.unread(gap)

    def _call(self) -> Reading[None]:
        shape: Shape | None = None  # known once the name is
        early: list[str] = []  # arguments that came before the name
        has_arguments = False
        while (yield from self._json.has_more()):
            key = yield from self._json.key()
            if key == "name" and shape is None and (yield from self._scanner.peek()) in ('"', "'"):
                if name := (yield from self._json.text()):
                    shape = self._output.call(name)
                    if early:
                        self._replay("".join(early), shape)
            elif key in _ARGUMENTS and not has_arguments:
                has_arguments = True
                yield from self._arguments(shape or ANY, self._output.arguments if shape else early.append)
            else:
                yield from self._json.value(ANY, ignore)
        if shape and not has_arguments:
            self._output.arguments("{}")

    def _arguments(self, shape: Shape, sink: Sink) -> Reading[None]:
        first = yield from self._scanner.peek()
        if first == "{":
            # What a grammar has checked needs no types mended.
            yield from self._json.value(ANY if self._enforced else shape, sink)
        elif first == '"':  # as OpenAI's API carries them
            text = yield from self._json.text()
            sink(text.strip() if json_kind(text) == "object" else "{}")
        else:
            yield from self._json.value(ANY, ignore)
            sink("{}")

    def _replay(self, arguments: str, shape: Shape) -> None:
        """Reads arguments again, now that their types are known."""
        scanner = Scanner()
        scanner.add(arguments)
        scanner.end(cut=False)
        next(JsonReader(scanner, (), markers()).value(shape, self._output.arguments), None)
