"""What a parser reports."""

from itertools import groupby
from typing import Literal, NamedTuple

from pronk_server.markup.expected import Expected
from pronk_server.markup.shapes import ANY, Shape, shape_of

Kind = Literal["reasoning", "content", "call", "arguments"]


class Event(NamedTuple):
    kind: Kind
    text: str  # for a call, its whole name; for arguments, a piece of the latest call's JSON


class Output:
    """Collects events, leaving out the calls that the request does not allow."""

    def __init__(self, expected: Expected, reasoning: bool) -> None:
        self.events: list[Event] = []
        self.reasoning = reasoning
        self.calls = 0
        self._expected = expected
        self._schemas = {tool.name: tool.parameters for tool in expected.tools}
        self._shapes: dict[str, Shape] = {}
        self._open = True
        self._reporting = False

    def text(self, text: str) -> None:
        self.events.append(Event("reasoning" if self.reasoning else "content", text))

    def declares(self, name: str) -> bool:
        return name in self._schemas

    def call(self, name: str) -> Shape:
        """Starts a call, and returns the shape of its arguments.

        An undeclared name is reported like any other: a client can tell the model of its mistake only if it sees it.
        """
        self._reporting = self._open and bool(self._schemas) and (self._expected.parallel or not self.calls)
        if self._reporting:
            self.events.append(Event("call", name))
            self.calls += 1
            self.reasoning = False
        if name in self._schemas and name not in self._shapes:
            self._shapes[name] = shape_of(self._schemas[name])
        return self._shapes.get(name, ANY)

    def arguments(self, text: str) -> None:
        if self._reporting and text:
            self.events.append(Event("arguments", text))

    def abandon_calls(self) -> None:
        self._open = self._reporting = False

    def drain(self) -> list[Event]:
        """The events since the last time, with neighbouring pieces joined."""
        events, self.events = self.events, []
        if len(events) < 2:
            return events
        joined: list[Event] = []
        for kind, group in groupby(events, key=lambda event: event.kind):
            texts = [event.text for event in group]
            joined += [Event(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        return joined
