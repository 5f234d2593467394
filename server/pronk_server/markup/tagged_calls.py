"""Reads calls whose arguments are written as tags around unescaped text."""

import re
from typing import Literal, NamedTuple

from pronk_server.markup.events import Output
from pronk_server.markup.json_reader import JsonReader, is_followed
from pronk_server.markup.scanner import SPACE, Reading, Scanner, Sink, ignore, markers
from pronk_server.markup.shapes import Shape, properties
from pronk_server.markup.syntax import SLOT, Syntax, Tags
from pronk_server.markup.values import (
    BRACKETS,
    Element,
    Value,
    element_json,
    json_kind,
    leaf_kinds,
    omitted,
    quote,
)

NAME = re.compile(r'[^\s<>"]*')
CALL_TAGS = ("invoke", "tool_call", "tool_calls")

_WRAPPERS = ("arguments", "input")  # keys under which a model may put all its arguments
_INVOKE = re.compile(r"""\s*invoke\s+name\s*=\s*["']?([^\s"']+)["']?\s*""")
_MAX_DEPTH = 64  # of nested tags; deeper ones are dropped


class _Tag(NamedTuple):
    kind: Literal["call", "key", "close", "end", "other"]  # "close" ends a value, and "end" a call
    name: str = ""
    string: bool | None = None  # whether the value is a string, if the tag says


_END = _Tag("end")


def _closes(tag: _Tag, key: str) -> bool:
    # An argument may have the name of one of the call's own tags.
    return tag.kind == "close" or (tag.kind == "end" and tag.name == key)


class TaggedCalls:
    def __init__(self, syntax: Syntax, tags: Tags, scanner: Scanner, output: Output, enforced: bool) -> None:
        self._syntax, self._tags, self._scanner, self._output, self._enforced = syntax, tags, scanner, output, enforced
        self._key_open = tags.key.partition(SLOT)[0]
        # A prefix is never ordinary text, so it ends a value at once. Other markers may be part of a value, and end
        # it only if more markup follows.
        self._any_tag = markers(*tags.prefixes or (*syntax.openers, *syntax.strays))
        self._sequels = markers(*syntax.openers, self._key_open, syntax.block[1])
        ends = () if enforced else tags.prefixes or (tags.end,)
        self._json = JsonReader(scanner, ends, None if tags.prefixes else self._sequels)

    def read(self, opener: str) -> Reading[None]:
        """Reads the tag that `opener` starts, and the call that it starts, if any. Calls need no outer wrapper."""
        tag = yield from self._tag(opener)
        while tag.kind == "call":
            tag = yield from self._call(tag.name)

    def _call(self, name: str) -> Reading[_Tag]:
        """Returns the tag that ended the call."""
        shape, write = self._output.call(name), self._output.arguments
        keys: set[str] = set()
        write("{")
        tag = yield from self._next_tag(ignore)
        while tag.kind not in ("call", "end"):
            if tag.kind != "key":
                tag = yield from self._next_tag(ignore)
            elif not keys and self._is_wrapper(tag.name, shape):
                if (yield from self._unwrap(tag.name)):
                    keys.add(tag.name)
                tag = yield from self._next_tag(ignore)
            else:
                write(f"{', ' if keys else ''}{quote(tag.name)}: ")
                keys.add(tag.name)
                read = self._element if self._tags.nested else self._value
                tag = yield from read(tag, shape.member(tag.name))
        for key in omitted(shape, shape.of("object")) if self._tags.nested else ():
            if key not in keys:
                write(f"{', ' if keys else ''}{quote(key)}: null")
                keys.add(key)
        write("}")
        return tag

    def _is_wrapper(self, key: str, shape: Shape) -> bool:
        if key not in _WRAPPERS or self._enforced or self._tags.nested:
            return False
        declared = [name for option in shape.of("object") for name in properties(option)]
        return bool(declared) and key not in declared

    def _unwrap(self, key: str) -> Reading[bool]:
        """Writes the members of the object that comes next as arguments. Returns whether there were any."""
        parts: list[str] = []
        yield from self._text(parts.append)
        text = "".join(parts)
        members = text.strip()[1:-1].strip() if json_kind(text) == "object" else f"{quote(key)}: {quote(text)}"
        self._output.arguments(members)
        return bool(members)

    def _value(self, tag: _Tag, shape: Shape) -> Reading[_Tag]:
        """Reads a string or JSON. Returns the next tag."""
        kinds = frozenset({"string"}) if tag.string and "string" in shape.kinds else shape.kinds
        gap = yield from self._scanner.run(SPACE)
        first = yield from self._scanner.peek()
        if first in BRACKETS and "string" in kinds:
            # A string may start with a bracket too, except under a grammar.
            is_json = BRACKETS[first] in kinds and (tag.string is False or (self._enforced and not gap))
        else:
            is_json = first in BRACKETS or (first == '"' and tag.string is False)
        if is_json:
            yield from self._json.value(shape.part() if self._enforced else shape, self._output.arguments)
        else:
            self._scanner.unread(gap)
            strings = frozenset() if tag.string is False and len(kinds) > 1 else shape.strings
            value = Value(kinds, strings, self._output.arguments)
            yield from self._text(value.write)
            value.close()
        return (yield from self._next_tag(ignore))

    def _text(self, sink: Sink) -> Reading[None]:
        """Reads a value's text, up to the tag that ends it."""
        ends = markers(*self._tags.prefixes or (self._tags.end, self._syntax.block[1]))
        while (found := (yield from self._scanner.until(ends, sink))) and not self._tags.prefixes:
            if (yield from is_followed(self._scanner, self._sequels if found == self._tags.end else markers())):
                break
            sink(found)
        self._scanner.unread(found)

    def _element(self, tag: _Tag, shape: Shape) -> Reading[_Tag]:
        """Reads text or nested tags. Returns the first tag that is not part of them."""
        gap = yield from self._scanner.run(SPACE)
        opener = yield from self._scanner.take(self._any_tag)
        self._scanner.unread(gap + opener)
        if opener:
            element, after = yield from self._tree(tag.name)
            self._output.arguments(element_json(element, shape))
            return after
        value = Value(leaf_kinds(shape, nested=True), shape.strings, self._output.arguments)
        after = yield from self._next_tag(value.write)
        value.close()
        return _Tag("other") if _closes(after, tag.name) else after

    def _tree(self, key: str) -> Reading[tuple[Element, _Tag]]:
        stack: list[tuple[str, list[tuple[str, Element]]]] = [(key, [])]
        while True:
            parts: list[str] = []
            tag = yield from self._next_tag(parts.append)
            if tag.kind == "key" and len(stack) < _MAX_DEPTH:
                stack.append((tag.name, []))
                continue
            is_close = _closes(tag, stack[-1][0])
            while is_close or tag.kind in ("call", "end"):
                name, children = stack.pop()
                element: Element = children or "".join(parts)
                if not stack:
                    return element, _Tag("other") if is_close else tag
                stack[-1][1].append((name, element))
                if is_close:
                    break

    def _next_tag(self, sink: Sink) -> Reading[_Tag]:
        marker = yield from self._scanner.until(self._any_tag, sink)
        return (yield from self._tag(marker)) if marker else _END

    def _tag(self, marker: str) -> Reading[_Tag]:
        return self._prefixed_tag(marker) if self._tags.prefixes else self._fixed_tag(marker)

    def _prefixed_tag(self, prefix: str) -> Reading[_Tag]:
        parts = ["/"] if prefix.startswith("</") else []
        last = yield from self._scanner.until(markers(">", "\n", *self._tags.prefixes), parts.append)
        if last in self._tags.prefixes:
            self._scanner.unread(last)
        inside = "".join(parts)
        if inside.startswith("/"):
            return _Tag("end" if inside[1:] in CALL_TAGS else "close", inside[1:])
        if last and (call := _INVOKE.fullmatch(inside)):
            return _Tag("call", call[1])
        if last and (key := re.fullmatch(self._tags.key_pattern, inside)):
            return _Tag("key", key["key"], {"true": True, "false": False}.get(key.groupdict().get("string", "")))
        return _Tag("other")

    def _fixed_tag(self, marker: str) -> Reading[_Tag]:
        if marker == self._key_open:
            parts: list[str] = []
            after = yield from self._scanner.until(self._any_tag, parts.append)
            while after and not self._tags.key.endswith(after):
                if after in self._syntax.block:
                    self._scanner.unread(after)
                    return _Tag("other")
                after = yield from self._scanner.until(self._any_tag, ignore)
            return _Tag("key", "".join(parts).strip("\n")) if after else _END
        if marker not in self._syntax.openers:
            return _END if marker == self._syntax.block[1] else _Tag("other")
        gap = yield from self._scanner.run(SPACE)
        name = yield from self._scanner.run(NAME)
        # Prose that merely mentions the opener goes on with more words, or stops after one that names no tool.
        followed = name and (yield from is_followed(self._scanner, self._sequels))
        if followed and (self._output.declares(name) or not gap or (yield from self._scanner.peek()) == "<"):
            return _Tag("call", name)
        self._scanner.unread(gap + name)
        return _END
