"""Bounds a schema before llguidance sees it.

llguidance recurses through references and along an object's keys, and a stack that overflows kills the process. A
schema within these limits compiles on 2 MiB, a quarter of the usual stack.
"""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pronk_server.markup.shapes import Node, properties, required, resolve

MAX_DEPTH = 400  # schemas within schemas, where a reference holds its target
MAX_TARGETS = 1000  # of references
MAX_PROPERTIES = 2000  # of one object, which takes quadratic time to compile
MAX_ALL_PROPERTIES = 6000  # since an intersection can join them in one object
MAX_ENUM_VALUES = 10_000  # in all
MAX_BRANCHES = 1000  # of one list of schemas; a oneOf's are compared in pairs
MAX_SCHEMAS = 50_000  # in all, which is llguidance's own limit
WIDE = 256  # the properties of a wider object count for each reference to it, since each may compile it anew

COMBINING = ("anyOf", "oneOf", "allOf")
PARTS = (*COMBINING, "additionalProperties", "items", "prefixItems", "additionalItems")
MAPS = ("properties", "patternProperties")

_LEVELS = "levels of nesting, counted through references"


def check_limits(root: Node) -> None:
    """Raises ValueError, naming the limit. Definitions that nothing refers to do not count."""
    tally = _Tally(root)
    tally.follow(root, 0)
    try:
        TopologicalSorter(tally.same_value).prepare()
    except CycleError:  # which llguidance may compile, and then allow no token at all
        raise ValueError("a $ref leads back to itself, with no object or array on the way") from None


class _Tally:
    """Goes through a schema once.

    How deep llguidance goes among targets that lead to each other depends on where it starts, so such a group, found by
    Tarjan's algorithm, counts as if each member were nested in the last.
    """

    def __init__(self, root: Node) -> None:
        self.same_value: dict[int, list[int]] = {}  # by id, the schemas that each one applies to its own value
        self._root = root
        self._schemas = self._properties = self._values = 0
        self._open: list[tuple[int, int, int]] = []  # each target's id, its own depth, and that of the groups below it
        self._places: dict[int, int] = {}  # in `_open`
        self._depths: dict[int, int] = {}  # of the targets whose group is complete

    def follow(self, target: Any, above: int) -> int:
        """Returns the first place in `_open` that `target` leads to."""
        _at_most(MAX_TARGETS, len(self._places), "targets of references")
        place = first = self._places[id(target)] = len(self._open)
        self._open.append((id(target), 0, 0))
        others: list[Any] = []
        own, below = self._read(target, above + 1, others) - above, 0
        for other in others:
            if id(other) not in self._places:
                first = min(first, self.follow(other, above + own))
            elif isinstance(other, dict) and len(properties(other)) > WIDE:
                self._count_keys(len(properties(other)))
            if id(other) in self._depths:
                below = max(below, self._depths[id(other)])
            else:
                first = min(first, self._places[id(other)])
        self._open[place] = id(target), own, below
        if first == place:
            ids, owns, belows = zip(*self._open[place:], strict=True)
            del self._open[place:]
            self._depths |= dict.fromkeys(ids, sum(owns) + max(belows))
            _at_most(MAX_DEPTH, self._depths[id(target)], _LEVELS)
        return first

    def _read(self, node: Any, level: int, targets: list[Any]) -> int:
        """Counts `node` and its parts, adds what they refer to to `targets`, and returns the deepest level."""
        self._schemas += 1
        _at_most(MAX_SCHEMAS, self._schemas, "schemas in all")
        _at_most(MAX_DEPTH, level, _LEVELS)
        if not isinstance(node, dict):
            return level
        self._count_keys(len({*properties(node), *required(node)}))
        self._count_values([node["const"]] if "const" in node else [])
        self._count_values(node.get("enum"))
        same = self.same_value[id(node)] = []
        if "$ref" in node:
            targets.append(resolve(self._root, node["$ref"]))
            same.append(id(targets[-1]))
            if node.keys() & {"type", "properties", "required"} and isinstance(targets[-1], dict):
                self._count_keys(len(properties(targets[-1])))  # llguidance merges these into a copy of the target
        deepest = level
        for keyword, part in _parts(node):
            deepest = max(deepest, self._read(part, level + 1, targets))
            if keyword in COMBINING:
                same.append(id(part))
        return deepest

    def _count_keys(self, count: int) -> None:
        self._properties += count
        _at_most(MAX_PROPERTIES, count, "properties in one object")
        _at_most(MAX_ALL_PROPERTIES, self._properties, "properties in all")

    def _count_values(self, values: Any) -> None:
        """llguidance makes a schema of each constant, and of each value within one."""
        if isinstance(values, dict):
            self._count_keys(len(values))
            values = list(values.values())
        if isinstance(values, list):
            self._values += len(values)
            _at_most(MAX_ENUM_VALUES, self._values, "enum values in all")
            for value in values:
                self._count_values(value)


def _parts(node: Node) -> Iterator[tuple[str, Any]]:
    for keyword, value in node.items():
        if keyword in MAPS and isinstance(value, dict):
            yield from ((keyword, part) for part in value.values())
        elif keyword in PARTS:
            parts = value if isinstance(value, list) else [value]
            _at_most(MAX_BRANCHES, len(parts), f"schemas in one {keyword}")
            yield from ((keyword, part) for part in parts)


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it may have at most {limit} {what}")
