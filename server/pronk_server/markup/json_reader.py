"""Copies a JSON value as it is written, mending it so that the copy is always valid."""

import json
import re
from dataclasses import dataclass

from pronk_server.markup.scanner import SPACE, Markers, Reading, Scanner, Sink, markers
from pronk_server.markup.shapes import Shape
from pronk_server.markup.values import json_kind, quote, typed

_FILLER = re.compile(r"[\s,:]*")
_WORD = re.compile(r"""[^\s,:{}\[\]"<]*""")
_HEX = "0123456789abcdefABCDEF"
_CLOSERS = {"{": "}", "[": "]"}


@dataclass
class _Container:
    closer: str
    shape: Shape
    length: int = 0


class JsonReader:
    def __init__(self, scanner: Scanner, ends: tuple[str, ...], sequels: Markers | None) -> None:
        """Any of `ends` ends a string that lacks its quote: if there are `sequels`, only before one or at the end."""
        self._scanner, self._ends, self._sequels = scanner, ends, sequels

    def value(self, shape: Shape, sink: Sink) -> Reading[None]:
        # A loop and not recursion, since the depth is the model's to choose.
        stack: list[_Container] = []
        while True:
            first = yield from self._scanner.peek()
            if first in _CLOSERS:
                self._scanner.skip()
                sink(first)
                stack.append(_Container(_CLOSERS[first], shape))
            else:
                yield from self._scalar(first, shape, sink)
            while stack and not (yield from self.has_more()):
                sink(stack.pop().closer)
            if not stack:
                return
            inner = stack[-1]
            sink(", " if inner.length else "")
            if inner.closer == "}":
                key = yield from self.key()
                sink(f"{quote(key)}: ")
                shape = inner.shape.member(key)
            else:
                shape = inner.shape.item(inner.length)
            inner.length += 1

    def has_more(self) -> Reading[bool]:
        """Moves to a container's next entry, or past its end. Markup ends it too."""
        yield from self._scanner.run(_FILLER)
        first = yield from self._scanner.peek()
        if first in ("}", "]"):
            self._scanner.skip()
        return first not in ("}", "]", "<", "")

    def key(self) -> Reading[str]:
        key = yield from self.text()
        yield from self._scanner.run(_FILLER)
        return key

    def text(self) -> Reading[str]:
        """Reads a string, or a word that lacks its quotes."""
        first = yield from self._scanner.peek()
        if first not in ('"', "'"):
            return (yield from self._scanner.run(_WORD))
        parts: list[str] = []
        yield from self._string(first, parts.append)
        text: str = json.loads("".join(parts))
        # An escape can spell half a surrogate pair, which no encoder would take.
        return text.encode(errors="replace").decode()

    def _scalar(self, first: str, shape: Shape, sink: Sink) -> Reading[None]:
        if first not in ('"', "'"):
            word = (yield from self._scanner.run(_WORD)) or "null"
            spelled = typed(word, frozenset())
            sink(typed(word, shape.kinds) if spelled != "null" and not shape.untyped else spelled)
        elif "string" in shape.kinds:
            yield from self._string(first, sink)
        else:
            text = yield from self.text()
            sink(text.strip() if json_kind(text) not in (None, "string") else quote(text))

    def _string(self, mark: str, sink: Sink) -> Reading[None]:
        def write(text: str) -> None:
            sink(quote(text)[1:-1])

        self._scanner.skip()
        sink('"')
        wanted = markers(mark, "\\", *self._ends)
        while (found := (yield from self._scanner.until(wanted, write))) not in (mark, ""):
            if found == "\\":
                sink((yield from self._escape()))
            elif self._sequels is None or (yield from is_followed(self._scanner, self._sequels)):
                self._scanner.unread(found)
                break
            else:
                write(found)
        sink('"')

    def _escape(self) -> Reading[str]:
        """Reads what follows a backslash. One that escapes nothing stands for itself."""
        letter = yield from self._scanner.peek()
        if not letter or letter not in "\"\\/bfnrtu'":
            return "\\\\"
        self._scanner.skip()
        if letter != "u":
            return "'" if letter == "'" else f"\\{letter}"
        digits = ""
        while len(digits) < 4 and (digit := (yield from self._scanner.peek())) and digit in _HEX:
            self._scanner.skip()
            digits += digit
        return f"\\u{digits}" if len(digits) == 4 else f"\\\\u{digits}"


def is_followed(scanner: Scanner, sequels: Markers) -> Reading[bool]:
    """Whether only whitespace comes before one of `sequels` or the end. Leaves all of it unread."""
    gap = yield from scanner.run(SPACE)
    sequel = yield from scanner.take(sequels, likely=True)
    followed = bool(sequel) or not (yield from scanner.peek())
    scanner.unread(gap + sequel)
    return followed
