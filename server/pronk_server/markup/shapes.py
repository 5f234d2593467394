"""What a JSON schema lets a value be, with its references and unions worked out."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

Node: TypeAlias = dict[str, Any]

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
INEXACT = "x-inexact"  # marks an option that allows more than its schema does

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
_CONSTRAINTS = {"type", "enum", INEXACT}.union(*_KEYWORDS.values())
# References and intersections can multiply without end, and parsing shares its thread with every other stream.
_MAX_STEPS = 100_000
_MAX_OPTIONS = 1024
_MAX_DEPTH = 32


def kind_of(value: object) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def resolve(root: Node, reference: object) -> Any:
    """What a `$ref` points to. Raises ValueError unless that is a part of `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise ValueError(f"$ref must point into the same schema, as '#/$defs/name' does, but is {reference!r}")
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step)] if isinstance(node, list) else node[step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"$ref {reference!r} points to nothing") from None
    return node


def properties(option: Node) -> Node:
    return found if isinstance(found := option.get("properties"), dict) else {}


def required(option: Node) -> list[str]:
    return [key for key in _list(option.get("required")) if isinstance(key, str)]


def forbids_all(node: Node) -> bool:
    """Whether `node` is `false`, as zod spells it."""
    return node.get("not") in ({}, True)


def items(option: Node) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(option.get("items"), list):  # as drafts before 2020 spell it
        return option["items"], option.get("additionalItems", True)
    return _list(option.get("prefixItems")), option.get("items", True)


class Shape:
    """The union of some parts of one schema. Never raises: what it cannot follow, it takes to allow anything."""

    def __init__(self, document: "_Document", options: list[Node]) -> None:
        self._document = document
        self.untyped = bool(options) and not any(map(_kinds, options))
        # Each has one type, and only the keywords that bear on that type.
        self.options = [single for option in options for single in _by_kind(option)]
        self.kinds = frozenset(option["type"] for option in self.options)

    @cached_property
    def strings(self) -> frozenset[str]:
        """The strings that the schema lists by name."""
        return frozenset(value for option in self.of("string") for value in option.get("enum", ()))

    def of(self, kind: str) -> list[Node]:
        return [option for option in self.options if option["type"] == kind]

    def part(self, *nodes: Any) -> "Shape":
        """The shape of other parts of the same schema; the same object for the same parts."""
        return self._document.shape(nodes or (True,))

    def member(self, key: str | None, among: Iterable[Node] | None = None) -> "Shape":
        """The shape of an object's value. None stands for any key that is not declared."""
        nodes = []
        for option in self.of("object") if among is None else among:
            if key is not None and key in properties(option):
                nodes.append(properties(option)[key])
            elif isinstance(rest := option.get("additionalProperties"), dict) and "patternProperties" not in option:
                nodes.append(rest)
        return self.part(*nodes)

    def item(self, index: int) -> "Shape":
        return self.part(
            *(first[index] if index < len(first) else rest for first, rest in map(items, self.of("array")))
        )


class _Document:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._steps = 0
        # The nodes are kept beside their shape so that their ids are not reused.
        self._shapes: dict[tuple[int, ...], tuple[tuple[Any, ...], Shape]] = {}

    def shape(self, nodes: tuple[Any, ...]) -> Shape:
        key = tuple(map(id, nodes))
        if key not in self._shapes:
            try:
                options = [option for node in nodes for option in self._options(node, 0)]
                self._spend(sum(map(_size, options)), options=len(options))
            except (ValueError, RecursionError):
                options = [{INEXACT: True}]
            self._shapes[key] = nodes, Shape(self, options)
        return self._shapes[key][1]

    def _options(self, node: Any, depth: int) -> list[Node]:
        """`node` as a union of schemas that have no references or unions at their top."""
        self._spend(5, depth=depth)
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if forbids_all(node):
            return []
        own = {key: node[key] for key in node.keys() & _CONSTRAINTS}
        factors = [self._options(part, depth + 1) for part in _list(node.get("allOf"))]
        if "const" in node:
            factors.append([{"enum": [node["const"]]}])
        if "$ref" in node:
            factors.append(self._options(resolve(self._root, node["$ref"]), depth + 1))
        for union in filter(None, (_list(node.get("anyOf")), _list(node.get("oneOf")))):
            factors.append([option for part in union for option in self._options(part, depth + 1)])
        options = [own]
        for factor in factors:
            steps = len(factor) * sum(map(_size, options)) + len(options) * sum(map(_size, factor))
            self._spend(steps, options=len(options) * len(factor))
            options = [_both(left, right) for left in options for right in factor]
        return options

    def _spend(self, steps: int, depth: int = 0, options: int = 0) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH or options > _MAX_OPTIONS:
            raise ValueError("too complex")


def shape_of(schema: Node) -> Shape:
    return _Document(schema).shape((schema,))


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _size(option: Node) -> int:
    return 1 + sum(len(value) for value in option.values() if isinstance(value, list | dict))


def _named_kinds(option: Node) -> list[str]:
    named = _list(option["type"]) or [option["type"]]
    return [kind for kind in KINDS if kind in named or (kind == "integer" and "number" in named)]


def _kinds(option: Node) -> list[str]:
    """The types that `option` names or hints at."""
    if "type" in option:
        return _named_kinds(option) or ["none"]
    if "enum" in option:
        return list(KINDS)
    hints = {"properties": "object", "items": "array", "prefixItems": "array"}
    return list(dict.fromkeys(kind for keyword, kind in hints.items() if keyword in option))


def _by_kind(option: Node) -> Iterable[Node]:
    kinds = _kinds(option) or KINDS
    for kind in kinds:
        single = {key: option[key] for key in (*_KEYWORDS.get(kind, ()), INEXACT) if key in option} | {"type": kind}
        if "enum" in option:
            if values := [value for value in _list(option["enum"]) if kind_of(value) == kind]:
                yield single | {"enum": values}
        elif kind in KINDS and not (kind == "integer" and "number" in kinds):
            yield single


def _both(left: Node, right: Node) -> Node:
    """The intersection of two options."""
    if not left or not right:
        return left or right
    both = left | right
    for key in left.keys() & right.keys():
        if key == "type":
            both[key] = [kind for kind in _named_kinds(left) if kind in _named_kinds(right)]
        elif key == "enum":
            allowed = set(map(repr, _list(right[key])))
            both[key] = [value for value in _list(left[key]) if repr(value) in allowed]
        elif key == "required":
            both[key] = required(left) + required(right)
        elif key != "properties" and left[key] != right[key]:
            both[INEXACT] = True
    if "properties" in both:
        both["properties"] = {
            key: {
                "allOf": [properties(side).get(key, side.get("additionalProperties", True)) for side in (left, right)]
            }
            for key in properties(left) | properties(right)
        }
    if "prefixItems" in both and any("items" in side and "prefixItems" not in side for side in (left, right)):
        both[INEXACT] = True
    return both


ANY = shape_of({})
