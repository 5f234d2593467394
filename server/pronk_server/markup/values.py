"""Turns values that were written without quotes into JSON, with the types that their schema asks for."""

import json
import re
from json.encoder import encode_basestring
from typing import TypeAlias

from pronk_server.markup.scanner import Sink
from pronk_server.markup.shapes import Node, Shape, kind_of, properties, required

# The inside of a nested tag: its text, or its children by key.
Element: TypeAlias = str | list[tuple[str, "Element"]]

ITEM = "item"  # the key of a list's entries
EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}  # what an empty tag means: the first that fits
BRACKETS = {"[": "array", "{": "object"}

quote = encode_basestring  # a string as JSON, with no more escapes than it needs

_PYTHON = {"True": "true", "False": "false", "None": "null"}
_HEAD = 6  # more characters than any of JSON's words has
_NUMERIC = re.compile(r"[-+.eE0-9]*")


def json_kind(text: str) -> str | None:
    """The type of the JSON that `text` is, if it is JSON."""
    try:
        # Only types matter here, and Python refuses to convert very long integers.
        return kind_of(json.loads(text, parse_int=lambda _: 0, parse_constant=int))
    except (ValueError, RecursionError):
        return None


def typed(text: str, kinds: frozenset[str]) -> str:
    """`text` as the JSON that it spells if `kinds` allows that, and otherwise as a string."""
    if "string" not in kinds:
        spelled = _PYTHON.get(text.strip(), text.strip(" \t\r\n"))
        return spelled if json_kind(spelled) else quote(text)
    kind = json_kind(text) if len(kinds) > 1 and text == text.strip() else None
    fits = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    return text if fits else quote(text)


def leaf_kinds(shape: Shape, nested: bool) -> frozenset[str]:
    """The types that bare text may stand for."""
    if nested and "string" in shape.kinds:
        return frozenset({"string"}) if shape.untyped else shape.kinds - {"array", "object"}
    return shape.kinds


class Value:
    """Writes one value as JSON: piece by piece once it can only be a string, and otherwise when it is whole."""

    def __init__(self, kinds: frozenset[str], strings: frozenset[str], sink: Sink) -> None:
        self._kinds, self._strings, self._sink = kinds, strings, sink
        self._held: list[str] = []
        self._undecided = "string" in kinds
        self._streaming = False

    def write(self, text: str) -> None:
        if self._streaming:
            self._sink(quote(text)[1:-1])
            return
        self._held.append(text)
        if self._undecided and len(held := "".join(self._held)) >= _HEAD:
            self._undecided = False
            numeric = _NUMERIC.fullmatch(held[:_HEAD]) and not self._kinds.isdisjoint(("integer", "number"))
            if not numeric and BRACKETS.get(held[0]) not in self._kinds:
                self._streaming = True
                self._sink(quote(held)[:-1])

    def close(self) -> None:
        text = "".join(self._held)
        self._sink('"' if self._streaming else quote(text) if text in self._strings else typed(text, self._kinds))


def omitted(shape: Shape, options: list[Node]) -> list[str]:
    """The required keys that may be null, which a family with nested tags writes by leaving them out."""
    if len(options) != 1:
        return []
    members = {key: shape.member(key, options) for key in required(options[0])}
    return [key for key, member in members.items() if "null" in member.kinds and not member.untyped]


def element_json(element: Element, shape: Shape) -> str:
    if isinstance(element, str):
        if element in shape.strings:
            return quote(element)
        if element.strip() or "string" in shape.kinds:
            return typed(element, leaf_kinds(shape, nested=True))
        kind = next((kind for kind in EMPTY if kind in shape.kinds), "string")
        return _object_json([], shape) if kind == "object" else EMPTY[kind]
    if "array" in shape.kinds and not shape.untyped and ("object" not in shape.kinds or element[0][0] == ITEM):
        return f"[{', '.join(element_json(child, shape.item(at)) for at, (_, child) in enumerate(element))}]"
    return _object_json(element, shape)


def _object_json(children: list[tuple[str, Element]], shape: Shape) -> str:
    options = shape.of("object")
    if len(options) > 1:
        options = [option for option in options if _may_be(children, shape, option)] or options
    by_key: dict[str, list[Element]] = {}
    for key, child in children:
        by_key.setdefault(key, []).append(child)
    members = {key: _repeated_json(found, shape.member(key, options)) for key, found in by_key.items()}
    members |= {key: "null" for key in omitted(shape, options) if key not in members}
    return "{" + ", ".join(f"{quote(key)}: {value}" for key, value in members.items()) + "}"


def _may_be(children: list[tuple[str, Element]], shape: Shape, option: Node) -> bool:
    """Tells the objects of a union apart by their keys and their constant strings."""
    for key, child in children:
        if key not in properties(option):
            if option.get("additionalProperties") is False:
                return False
            continue
        member = shape.member(key, [option])
        constant = member.kinds == {"string"} and all("enum" in choice for choice in member.options)
        if constant and not (isinstance(child, str) and child in member.strings):
            return False
    return True


def _repeated_json(elements: list[Element], shape: Shape) -> str:
    """A key that comes several times makes a list, unless the schema has no place for one."""
    if len(elements) > 1 and shape.untyped:
        return f"[{', '.join(element_json(element, shape) for element in elements)}]"
    if len(elements) > 1 and shape.kinds == {"array"} and all(isinstance(text, str) and text for text in elements):
        return element_json([(ITEM, element) for element in elements], shape)
    return element_json(elements[-1], shape)
