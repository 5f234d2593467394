"""The grammar of arguments that are written as tags.

Text without quotes is ambiguous: `42` may be a number or a string. The parser settles that from every alternative of
the schema at once. So each value here has two shapes: its `own`, which it must satisfy, and the one that it is `read`
with. A spelling that would be read as something else is left out.
"""

from pronk_server.markup.lark import ANYTHING, Lark, either, json_value, literal
from pronk_server.markup.schemas import standalone
from pronk_server.markup.shapes import INEXACT, Node, Shape, items, properties, required, shape_of
from pronk_server.markup.strings import string_constraints
from pronk_server.markup.syntax import Tags
from pronk_server.markup.tagged_calls import CALL_TAGS
from pronk_server.markup.values import EMPTY, ITEM, leaf_kinds, omitted, quote, typed

# Each value repeats the definitions that it refers to, so a small schema can make a vast grammar.
_MAX_WRITTEN = 2_000_000
_MAX_KEYS = 256  # of one object; llguidance gives up, while decoding, on a choice among too many
_FREE_KEY = r'/[^\x00-\x1f<>"\/]{1,64}/'
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
# What the parser takes for each type, where a string is allowed too.
_LOOKALIKES = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": _NUMBER,
    "number": _NUMBER,
    "array": f'"[" {ANYTHING}',
    "object": f'"{{" {ANYTHING}',
}
_SCALARS = {
    "null": '"null"',
    "boolean": '("true" | "false")',
    "integer": r"/-?(0|[1-9][0-9]{0,39})/",
    "number": r"/-?(0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?/",
}


class TaggedArguments:
    def __init__(self, lark: Lark, tags: Tags, closer: str, schema: Node) -> None:
        """`schema` is standalone, and llguidance has compiled it: its keywords are known, and its `oneOf`s disjoint."""
        self._lark, self._tags, self._schema = lark, tags, schema
        self._reserved = tags.prefixes or (tags.end, closer)
        self._text = lark.without(self._reserved)
        self._nested: dict[tuple[Shape, Shape, int], str] = {}
        self._written = 0

    def expression(self) -> str:
        """Raises ValueError if the schema cannot be enforced."""
        shape = shape_of(self._schema)
        objects = [self._members(option, shape, shape, may_be_empty=True) for option in shape.of("object")]
        if not objects:
            raise ValueError("no object satisfies the schema")
        return either(objects)

    def _members(self, option: Node, own: Shape, read: Shape, may_be_empty: bool) -> str:
        if unsupported := sorted(option.keys() & {"enum", "patternProperties", "minProperties", "maxProperties"}):
            raise ValueError(f"{unsupported[0]} on an object is not supported in this model's syntax for calls")
        if len(properties(option)) > _MAX_KEYS:
            raise ValueError(f"an object may have at most {_MAX_KEYS} properties in this model's syntax for calls")
        _check_exact(option)
        rest, needed = option.get("additionalProperties", True), set(required(option))
        if self._tags.nested:
            needed -= set(omitted(read, read.of("object")))
        members: list[tuple[str, str]] = []  # each with its Lark quantifier
        for key in dict.fromkeys([*properties(option), *required(option)]):
            self._check_key(key, read)
            element = self._element(literal(key), own.part(properties(option).get(key, rest)), read.member(key))
            if element:
                members.append((element, "" if key in needed else "?"))
            elif key in required(option):
                raise ValueError(f"no value of {key!r} can be written in this model's syntax for calls")
        taken = [key for rival in read.of("object") for key in (*properties(rival), *required(rival))]
        taken += [*CALL_TAGS, ITEM] if self._tags.nested else []
        free_key = f"{_FREE_KEY} & {self._text}" + (f" & ~{either(map(literal, taken))}" if taken else "")
        if rest is not False and (
            element := self._element(self._lark.terminal(free_key), own.part(rest), read.member(None))
        ):
            members.append((element, "*"))
        if not may_be_empty and all(quantifier for _, quantifier in members):
            if not members:
                raise ValueError("an empty object cannot be told from the other types that are allowed beside it")
            members[0] = members[0][0], "+" if members[0][1] == "*" else ""
        return " ".join(element + quantifier for element, quantifier in members) or '""'

    def _check_key(self, key: str, read: Shape) -> None:
        unreadable = not key or key[0] == "/" or any(mark in key for mark in (*'<>"\n', *self._reserved))
        if unreadable or (key == ITEM and self._tags.nested and "array" in read.kinds and not read.untyped):
            raise ValueError(f"the key {key!r} cannot be written in this model's syntax for calls")

    def _element(self, key: str, own: Shape, read: Shape) -> str:
        """A rule for a key and its value, or "" if no value is possible."""
        lark, tags = self._lark, self._tags
        if own is own.part():  # anything will do, but another object of a union may say how this key is read
            own = read
        if not tags.string_key and any(typed(text, read.kinds) != quote(text) for text in read.strings - own.strings):
            raise ValueError("a string in an enum cannot be told from another type that is allowed beside it")
        self._spend(200 * len(own.options))
        opening = lark.markup(tags.key, key)
        choices = []
        for option in (*own.options, *read.options):
            _check_exact(option)
        for index, option in enumerate(own.options):
            kind = option["type"]
            if kind not in read.kinds and not (kind == "integer" and "number" in read.kinds):
                continue  # would be read as another type
            if tags.nested and own.untyped and kind not in ("string", "object"):
                continue  # would be read as a string
            if kind == "string":
                if text := self._string(option, read):
                    choices.append(
                        f"{lark.markup(tags.string_key or tags.key, key)} {lark.markup(tags.end, key, after=text)}"
                    )
            elif tags.nested and kind in ("array", "object"):
                choices.append(f"{opening} {self._container(own, read, index)} {lark.markup(tags.end, key)}")
            elif len(option) == 1 and kind in _SCALARS:
                choices.append(f"{opening} {lark.markup(tags.end, key, after=_SCALARS[kind])}")
            elif self._is_possible(option):
                value = lark.rule(self._json(option))
                choices.append(f"{opening} {value} {lark.markup(tags.end, key)}")
        return lark.rule(" | ".join(choices)) if choices else ""

    def _string(self, option: Node, read: Shape) -> str:
        """A terminal for the strings that satisfy `option` and are read as strings, or "" if there are none."""
        rivals = frozenset() if self._tags.string_key else leaf_kinds(read, self._tags.nested) - {"string"}
        text = self._text
        if "enum" in option:
            brackets = tuple(bracket for bracket, kind in (("[", "array"), ("{", "object")) if kind in rivals)
            values = [
                value
                for value in option["enum"]
                if not value.startswith(brackets)
                and not any(marker in value for marker in self._reserved)
                and option.get("minLength", 0) <= len(value) <= option.get("maxLength", len(value))
            ]
            if not values:
                return ""
            text, rivals = self._lark.terminal(either(map(literal, values))), frozenset()
            option = {key: option[key] for key in ("type", "pattern", "format") if key in option} | {"enum": values}
        constraints = string_constraints(option)
        if constraints and not self._is_possible(option):
            return ""
        if constraints:
            self._lark.check(f"TEXT\nTEXT: {' & '.join(constraints)}")
        if rivals:
            constraints.append(f"~{either(sorted({_LOOKALIKES[kind] for kind in rivals}))}")
        return self._lark.terminal(" & ".join([text, *constraints]))

    def _json(self, option: Node) -> str:
        value = json_value(standalone(option, self._schema))
        self._spend(len(value))
        return value

    def _spend(self, characters: int) -> None:
        self._written += characters
        if self._written > _MAX_WRITTEN:
            raise ValueError("it is too large for this model's syntax for calls")

    def _is_possible(self, option: Node) -> bool:
        """An optional value may be one that nothing satisfies; its key must not be offered."""
        try:
            self._lark.check(self._json(option))
        except ValueError as error:
            if "unsatisfiable" not in str(error).lower():
                raise
            return False
        return True

    def _container(self, own: Shape, read: Shape, index: int) -> str:
        """The rule for the tags within one of `own`'s options, which is named first since it may hold itself."""
        if (own, read, index) not in self._nested:
            name = self._nested[own, read, index] = self._lark.name()
            option = own.options[index]
            may_be_empty = option["type"] == next(kind for kind in EMPTY if kind in read.kinds)
            inside = self._members if option["type"] == "object" else self._items
            self._lark.define(name, inside(option, own, read, may_be_empty))
        return self._nested[own, read, index]

    def _items(self, option: Node, own: Shape, read: Shape, may_be_empty: bool) -> str:
        if "enum" in option:
            raise ValueError("enum on an array is not supported in this model's syntax for calls")
        first, rest = items(option)
        fewest = max(int(option.get("minItems", 0)), 0 if may_be_empty else 1)
        most = int(option["maxItems"]) if "maxItems" in option else None
        # From this position on, all items are alike, however they are read.
        alike = max(len(items(rival)[0]) for rival in (option, *read.of("array")))
        entries = []
        for index in range(alike + 1 if most is None else min(alike + 1, most)):
            entry = self._element(
                literal(ITEM), own.part(first[index] if index < len(first) else rest), read.item(index)
            )
            if not entry:
                most = index
                break
            entries.append(entry)
        if most is not None and most < fewest:
            raise ValueError("an array cannot be written in this model's syntax for calls")
        tail = '""'
        if len(entries) > alike:
            tail = f"{entries.pop()}{{{max(fewest - alike, 0)},{'' if most is None else most - alike}}}"
        for index in reversed(range(len(entries))):
            tail = self._lark.rule(f"{entries[index]} {tail}") + ("" if index < fewest else "?")
        return tail


def _check_exact(option: Node) -> None:
    if INEXACT in option:
        raise ValueError("the schema's references or intersections are too complex for this model's syntax for calls")
