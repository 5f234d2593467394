"""Makes a client's JSON schema fit to hand to llguidance."""

from collections.abc import Callable
from typing import Any

from pronk_server.markup.shapes import Node, properties, required, resolve

_MAPS = ("properties", "patternProperties")
_PARTS = ("additionalProperties", "items", "prefixItems", "additionalItems", "anyOf", "oneOf", "allOf")
_DROPPED = ("x-guidance", "$defs", "definitions", "$id", "$schema", "title", "description", "default", "examples")
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")


def standalone(node: Node, root: Node) -> Node:
    """`node`, a part of `root`, with just the definitions that it needs and none of llguidance's own options.

    Raises ValueError for a reference to anything outside `root`.
    """
    names: dict[str, str] = {}
    targets: list[Any] = []
    rebased = False

    def rewrite(part: Node) -> Node:
        nonlocal rebased
        rebased |= part is not root and not str(part.get("$id", "#")).startswith("#")
        kept = {key: value for key, value in part.items() if key not in _DROPPED}
        if "$ref" in part:
            target = resolve(root, part["$ref"])
            if part["$ref"] not in names:
                names[part["$ref"]] = f"#/$defs/{len(targets)}"
                targets.append(target)
                _check_not_circular(part, root)
            kept["$ref"] = names[part["$ref"]]
        return kept

    result: Node = _rewritten(node, rewrite)
    # `targets` grows as it is read.
    if definitions := {str(index): _rewritten(target, rewrite) for index, target in enumerate(targets)}:
        if rebased:
            raise ValueError("$ref is not supported in a schema that has an $id below its top")
        result["$defs"] = definitions
    if "$schema" in root:  # says which keywords are constraints
        result["$schema"] = root["$schema"]
    return result


def closed(schema: Node) -> Node:
    """A standalone schema whose objects take no undeclared keys, if they declare some and say nothing of others."""
    combined = False

    def close(part: Node) -> Node:
        nonlocal combined
        several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
        combined |= several or ("properties" in part and any(keyword in part for keyword in _COMBINING))
        says = any(keyword in part for keyword in ("additionalProperties", "patternProperties", "minProperties"))
        if "properties" not in part or says or not properties(part).keys() >= set(required(part)):
            return part
        return part | {"additionalProperties": False}

    result: Node = _rewritten(schema, close)
    if "$defs" in schema:
        result["$defs"] = {name: _rewritten(part, close) for name, part in schema["$defs"].items()}
    # Where several schemas declare one object's keys, closing each would forbid the keys of the others.
    return schema if combined else result


def _check_not_circular(node: Any, root: Node) -> None:
    """llguidance compiles references that lead only to each other, and then allows no token at all."""
    seen = set()
    while isinstance(node, dict) and "$ref" in node:
        if id(node) in seen:
            raise ValueError(f"$ref {node['$ref']!r} leads back to itself")
        seen.add(id(node))
        node = resolve(root, node["$ref"])


def _rewritten(node: Any, rewrite: Callable[[Node], Node]) -> Any:
    """A copy of `node` with `rewrite` applied to it and to every schema within it."""
    if isinstance(node, list):
        return [_rewritten(part, rewrite) for part in node]
    if not isinstance(node, dict):
        return node
    result = dict(rewrite(node))
    for key, value in result.items():
        if key in _PARTS:
            result[key] = _rewritten(value, rewrite)
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: _rewritten(part, rewrite) for name, part in value.items()}
    return result
