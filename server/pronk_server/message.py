"""An assistant's message, put together from what the reply parser finds in a choice's text."""

import secrets
from collections.abc import Iterable

from pronk_server.choice import Delta
from pronk_server.job import Json
from pronk_server.markup.parser import Event, ReplyParser


class Message:
    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._calls = 0
        self.reasoning_tokens = 0

    def part(self, delta: Delta) -> Json:
        """What a token adds to the message, as a stream's `delta`."""
        return self._fields(self._read(delta))

    def whole(self, deltas: Iterable[Delta]) -> Json:
        fields = self._fields(event for delta in deltas for event in self._read(delta))
        for call in fields.get("tool_calls", ()):
            del call["index"]
        absent = dict.fromkeys(("refusal", "reasoning", "reasoning_content"))
        return {"role": "assistant", "content": None if self._calls else ""} | absent | fields

    def finish_reason(self, delta: Delta) -> str | None:
        """A reply that was cut short says so, calls or not: the last of them may be incomplete."""
        return "tool_calls" if self._calls and not delta.cut else delta.finish_reason

    def _read(self, delta: Delta) -> list[Event]:
        parser = self._parser
        was_reasoning = parser.reasoning
        events = parser.feed(delta.text)
        self.reasoning_tokens += delta.token is not None and (was_reasoning or parser.reasoning)
        return events + parser.finish(delta.cut) if delta.finish_reason else events

    def _fields(self, events: Iterable[Event]) -> Json:
        texts: dict[str, list[str]] = {}
        calls: list[tuple[Json, list[str]]] = []
        for kind, text in events:
            if kind == "call":
                call: Json = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": {"name": text}}
                calls.append(({"index": self._calls} | call, []))
                self._calls += 1
            elif kind == "arguments":
                if not calls:
                    calls.append(({"index": self._calls - 1, "function": {}}, []))
                calls[-1][1].append(text)
            elif text:
                texts.setdefault(kind, []).append(text)
        fields: Json = {kind: "".join(pieces) for kind, pieces in texts.items()}
        if "reasoning" in fields:
            fields["reasoning_content"] = fields["reasoning"]
        for call, pieces in calls:
            call["function"]["arguments"] = "".join(pieces)
            fields.setdefault("tool_calls", []).append(call)
        return fields
