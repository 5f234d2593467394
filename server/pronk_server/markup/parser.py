"""Splits a reply into reasoning, content and calls while it is being written."""

import re

from pronk_server.markup.events import Event, Output
from pronk_server.markup.expected import Expected
from pronk_server.markup.json_calls import JsonCalls
from pronk_server.markup.scanner import SPACE, Markers, Reading, Scanner, markers
from pronk_server.markup.syntax import Syntax
from pronk_server.markup.tagged_calls import TaggedCalls

__all__ = ["Event", "ReplyParser"]

_NEWLINES = re.compile(r"\n*")


class ReplyParser:
    """The events, once joined, do not depend on where the text was cut. No text makes it raise."""

    def __init__(self, syntax: Syntax, expected: Expected) -> None:
        self._scanner, self._output = Scanner(), Output(expected, expected.thinking and bool(syntax.think))
        self._reading = _Reply(syntax, expected, self._scanner, self._output).read()

    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        return self._output.reasoning

    def feed(self, text: str) -> list[Event]:
        passing = self._scanner.passing
        if passing and text and not passing[0].initial.search(text):
            passing[1](text)
        else:
            self._scanner.add(text)
            next(self._reading, None)
        return self._output.drain()

    def finish(self, cut: bool = False) -> list[Event]:
        """Ends the reply. `cut` says that a limit ended it, and not the model.

        A call that the model left open is closed. One that was cut stays invalid JSON, so that no client runs half a
        command.
        """
        if cut:
            self._output.abandon_calls()
        self._scanner.end(cut)
        next(self._reading, None)
        return self._output.drain()


class _Reply:
    def __init__(self, syntax: Syntax, expected: Expected, scanner: Scanner, output: Output) -> None:
        self._syntax, self._expected, self._scanner, self._output = syntax, expected, scanner, output
        self._calls = (
            TaggedCalls(syntax, syntax.tags, scanner, output, expected.enforced)
            if syntax.tags
            else JsonCalls(syntax, scanner, output, expected.enforced)
        )
        self._call_markers: tuple[str, ...] = ()
        if syntax.native or expected.tools or expected.declared:
            leads = [syntax.lead[at:] for at in range(len(syntax.lead) + 1)]
            self._call_markers = (*(lead + opener for lead in leads for opener in syntax.openers), *syntax.strays)

    def read(self) -> Reading[None]:
        syntax, scanner = self._syntax, self._scanner
        stray_think = syntax.think if syntax.native else ()
        if syntax.think:
            yield from self._open_reasoning()
        if self._output.reasoning:
            closers = (*syntax.think[1:], *(f"\n{closer}" for closer in syntax.think[1:] if syntax.padded))
            yield from self._skip_padding()
            if (yield from self._text(markers(*closers, *stray_think, *self._call_markers))):
                yield from self._skip_padding()
            else:  # a call ended the reasoning, whose closer may yet come
                stray_think = syntax.think
        wanted = markers(*stray_think, *self._call_markers)
        if self._expected.content_schema is not None and not self._output.calls:
            gap = yield from scanner.run(SPACE)
            marker = yield from scanner.take(wanted)
            scanner.unread(gap + marker)
            if not marker:  # JSON, whose strings may hold anything
                wanted = markers()
        yield from self._text(wanted)

    def _open_reasoning(self) -> Reading[None]:
        opener, closer = self._syntax.think
        gap = yield from self._scanner.run(SPACE)
        marker = yield from self._scanner.take(markers(opener, closer) if self._syntax.native else markers(opener))
        if marker:
            self._output.reasoning = marker == opener
        else:
            self._scanner.unread(gap)

    def _skip_padding(self) -> Reading[None]:
        if self._syntax.padded:
            yield from self._scanner.run(_NEWLINES)

    def _text(self, wanted: Markers) -> Reading[bool]:
        """Reads text and calls until the reasoning or the reply ends. Returns whether the reasoning's closer came."""
        scanner, output = self._scanner, self._output
        was_reasoning, after_markup = output.reasoning, output.calls > 0
        while output.reasoning == was_reasoning:
            # Whitespace with markup on both sides, or between markup and an end of the reply, is not text.
            gap = yield from scanner.run(SPACE)
            marker = yield from scanner.take(wanted, likely=after_markup)
            if not marker:
                if gap and (not after_markup or (yield from scanner.peek())):
                    output.text(gap)
                marker = yield from scanner.until(wanted, output.text)
            if not marker:
                break
            marker, after_markup = marker.lstrip(), True
            if marker in self._syntax.openers:
                yield from self._calls.read(marker)
            elif was_reasoning and marker in self._syntax.think[1:]:
                output.reasoning = False
                return True
        return False
