"""Makes a client's JSON schema fit to hand to llguidance."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pronk_server.markup.limits import COMBINING, MAPS, PARTS, check_limits
from pronk_server.markup.shapes import Node, Shape, forbids_all, kind_of, properties, required, resolve, shape_of
from pronk_server.markup.strings import FORMATS

# Without $schema llguidance reads the keywords of every draft, and has no unknown dialect to look for.
_DROPPED = ("x-guidance", "$defs", "definitions", "$id", "$schema", "discriminator", "contentSchema")
_NOTES = ("title", "description", "default", "examples")
_OUTWARD = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
# llguidance spells a bound out digit by digit, from an int64, and a length as a regex's 32-bit count.
_LARGEST, _SMALLEST, _LONGEST = 9 * 10**18, 1e-30, 2**31 - 1


def prepared(schema: Node) -> Node:
    """A client's whole schema, standalone. Raises ValueError if it is beyond a limit."""
    check_limits(schema)
    result = standalone(schema, schema)
    check_limits(result)  # which may hold several copies of a definition
    return result


def standalone(node: Node, root: Node) -> Node:
    """`node`, a part of `root`, in terms that llguidance knows and with just the definitions that it needs.

    Raises ValueError for a reference to anything outside `root`.
    """
    names: dict[tuple[int, str | None], str] = {}
    targets: list[Any] = []
    shape = cache(lambda: shape_of(root))
    rebased = False

    def refer(reference: object, tag: str | None) -> str:
        target = resolve(root, reference)
        if (id(target), tag) not in names:
            names[id(target), tag] = f"#/$defs/{len(targets)}"
            targets.append(target if tag is None else _tagged(target, tag))
        return names[id(target), tag]

    def rewrite(part: Node) -> Node:
        nonlocal rebased
        rebased |= part is not root and not str(part.get("$id", "#")).startswith("#")
        kept = _plain(part)
        if "$ref" in part:
            kept["$ref"] = refer(part["$ref"], part.tag if isinstance(part, _Branch) else None)
        tag: Any = part["discriminator"].get("propertyName") if isinstance(part.get("discriminator"), dict) else None
        branches: Any = kept.get("oneOf")
        discriminated = isinstance(tag, str) and isinstance(branches, list) and "anyOf" not in kept
        if discriminated and _told_apart(branches, tag, shape()):
            kept["anyOf"] = [_tagged(branch, tag) for branch in kept.pop("oneOf")]
        return kept

    result: Node = _rewritten(node, rewrite)
    # `targets` grows as it is read.
    if definitions := {str(index): _rewritten(target, rewrite) for index, target in enumerate(targets)}:
        if rebased:
            raise ValueError("$ref is not supported in a schema that has an $id below its top")
        result["$defs"] = definitions
    return result


def closed(schema: Node, strict: bool) -> Node:
    """A standalone schema whose objects take no undeclared keys, if they declare some and say nothing of others."""
    combined = False

    def close(part: Node) -> Node:
        nonlocal combined
        several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
        combined |= several or ("properties" in part and any(keyword in part for keyword in ("$ref", *COMBINING)))
        says = any(keyword in part for keyword in ("additionalProperties", "patternProperties", "minProperties"))
        free_form = not properties(part) and part is not schema and not strict
        if "properties" not in part or says or free_form or not properties(part).keys() >= set(required(part)):
            return part
        return part | {"additionalProperties": False}

    result = _rewritten_whole(schema, close)
    # Where several schemas declare one object's keys, closing each would forbid the keys of the others.
    return schema if combined else result


def loosened(schema: Node, gives_up: Callable[[str, Any], bool]) -> Node:
    """A standalone schema without the keywords that `gives_up` picks, given each with its value."""

    def loosen(part: Node) -> Node:
        kept = {key: value for key, value in part.items() if not gives_up(key, value)}
        if "oneOf" in part and "oneOf" not in kept:
            kept.setdefault("anyOf", part["oneOf"])
        if "patternProperties" in part and "patternProperties" not in kept:
            kept["additionalProperties"] = True
        return kept

    return _rewritten_whole(schema, loosen)


def _plain(part: Node) -> Node:
    """`part` without what constrains nothing, and with its ranges narrowed to what llguidance can write."""
    if forbids_all(part):
        return {"allOf": [False]}
    kept = {key: value for key, value in part.items() if key not in _DROPPED and key not in _NOTES}
    if kept.get("propertyNames") in (True, {}, {"type": "string"}):
        del kept["propertyNames"]
    if str(kept.get("format")) not in FORMATS:  # an annotation, says the specification
        kept.pop("format", None)
    if isinstance(kept.get("maxLength"), int):
        kept["maxLength"] = min(kept["maxLength"], _LONGEST)
    for key, sign in _OUTWARD.items():
        if kind_of(kept.get(key)) in ("integer", "number"):
            reach = sign * kept[key]
            kept[key] = sign * (-_SMALLEST if -_SMALLEST < reach < 0 else min(reach, _LARGEST))
    return kept


def _told_apart(branches: list[Any], tag: str, shape: Shape) -> bool:
    """Whether the branches are objects that list the values of `tag`, and no two list the same."""
    owners: dict[str | float, int] = {}
    for index, branch in enumerate(branches):
        for option in shape.part(branch).options:
            for choice in shape.part(properties(option).get(tag, True)).options:
                values = choice.get("enum", [None])
                if not all(isinstance(v, str | int | float) and owners.setdefault(v, index) == index for v in values):
                    return False
    return True


class _Branch(Node):
    """A reference to a copy of its target in which `tag` is required.

    llguidance would merge a `required` beside the reference into the target, which it cannot do for a recursive one.
    """

    tag: str


def _tagged(branch: Any, tag: str) -> Any:
    if not isinstance(branch, dict):
        return branch
    if "$ref" not in branch:
        return branch | {"type": "object", "required": list(dict.fromkeys([*required(branch), tag]))}
    reference = _Branch(branch)
    reference.tag = tag
    return reference


def _rewritten_whole(schema: Node, rewrite: Callable[[Node], Node]) -> Node:
    result: Node = _rewritten(schema, rewrite)
    if "$defs" in schema:
        result["$defs"] = {name: _rewritten(part, rewrite) for name, part in schema["$defs"].items()}
    return result


def _rewritten(node: Any, rewrite: Callable[[Node], Node]) -> Any:
    """A copy of `node` with `rewrite` applied to it and to every schema within it."""
    if isinstance(node, list):
        return [_rewritten(part, rewrite) for part in node]
    if not isinstance(node, dict):
        return node
    result = dict(rewrite(node))
    for key, value in result.items():
        if key in PARTS:
            result[key] = _rewritten(value, rewrite)
        elif key in MAPS and isinstance(value, dict):
            result[key] = {name: _rewritten(part, rewrite) for name, part in value.items()}
    return result
