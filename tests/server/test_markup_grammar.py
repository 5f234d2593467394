import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, Field

from pronk_server.markup import lark, limits
from pronk_server.markup.expected import Expected, Tool
from pronk_server.markup.grammar import SchemaError, reply_grammar
from pronk_server.markup.strings import FORMATS
from pronk_server.markup.syntax import SYNTAXES
from tests.server.markup import (
    FIND,
    INTEGER,
    NULL,
    STRING,
    TOOLS,
    array,
    parse,
    record,
    spell,
    strict_record,
    vocabulary,
)

WALKS = int(os.environ.get("PRONK_TEST_WALKS", 2))

SHORT = {"type": "string", "maxLength": 3}
BIG = {"type": "integer", "minimum": 100, "maximum": 999}
CAT = strict_record(kind={"const": "cat"}, tag={"type": "string", "minLength": 2, "maxLength": 4})
DOG = strict_record(kind={"const": "dog"}, tag=BIG)
TREE = strict_record(name=SHORT, children=array({"$ref": "#/$defs/tree"}, maxItems=1))
SCHEMAS = {
    "none": record(),
    "anything": {"type": "object"},
    "generated": strict_record(
        a={"anyOf": [{"not": {}}, SHORT]},
        b={"type": "object", "propertyNames": STRING, "additionalProperties": BIG},
        c=SHORT | {"format": "path"},
        d=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        e={"type": "number", "minimum": 5e-324, "maximum": 1.797e308},
        f=STRING | {"maxLength": 2**53 - 1},
    )
    | {"$schema": "http://json-schema.org/schema#"},
    "scalars": strict_record(s=STRING, i=INTEGER, n={"type": "number"}, b={"type": "boolean"}, z=NULL),
    "optional": record(["b"], a=SHORT, b=BIG, ab=STRING, never=False, impossible=SHORT | {"minLength": 5}),
    "unions": strict_record(
        a={"type": ["string", "null"]},
        b={"anyOf": [SHORT, BIG]},
        c={"anyOf": [SHORT, array(INTEGER, maxItems=2), strict_record(x=BIG)]},
        d={"anyOf": [array(SHORT, maxItems=2), NULL]},
    ),
    "enums": strict_record(
        a={"enum": ["1", "null", "a<b", "a", "", "é\n"]},
        b={"enum": [1, 2.5, None, True, "x"]},
        c={"const": "42"},
        d={"enum": ["a", "abcd"], "maxLength": 2},
        e={"enum": ["ab", "b", "c"], "pattern": "^a|c"},
    ),
    "strings": strict_record(
        a={"type": "string", "pattern": r"^[a-c/]\d{2}$|^x$"},
        b={"type": "string", "pattern": "4", "maxLength": 3},
        c={"type": "string", "format": "ipv4"},
        d={"type": "string", "minLength": 10, "maxLength": 5000},
    ),
    "lists": strict_record(
        a=array(array(BIG, maxItems=2), minItems=1, maxItems=2),
        b={"type": "array", "prefixItems": [SHORT, BIG], "minItems": 1, "items": False},
        c=array(STRING),
    ),
    "maps": record(["m", "extra"], m={"type": "object", "additionalProperties": BIG}, u={"maxLength": 1}),
    "references": strict_record(tree={"$ref": "#/$defs/tree"}, pet={"oneOf": [CAT, DOG]}) | {"$defs": {"tree": TREE}},
    "union_at_top": {"anyOf": [CAT, DOG]},
    "open_beside_typed": strict_record(a={"anyOf": [{"type": "object"}, {"additionalProperties": BIG}]}),
    "intersection": {"allOf": [record(["a"], a=INTEGER), strict_record(a=BIG, b=SHORT)]},
    "awkward_keys": strict_record(invoke=SHORT, tool_call=strict_record(invoke=SHORT, item=BIG), input=strict_record()),
}
CONTENT = strict_record(text=STRING)

families = pytest.mark.parametrize("family", SYNTAXES)
tokenizers = pytest.mark.parametrize("added", [True, False], ids=["added-tokens", "markers-as-text"])


def walks(family, added, expected, count=WALKS):
    words, rng = vocabulary(family, added), np.random.default_rng(0)
    matcher = words.matcher(expected)
    texts = [text for _ in range(count) if (text := words.walk(matcher, rng)) is not None]
    assert texts
    return [(text, parse(family, expected, [text])) for text in texts]


@pytest.mark.parametrize("family", ["glm", "minimax", "deepseek", "plain"])  # Granite's arguments are plain's
@tokenizers
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_whatever_the_masks_allow_is_read_as_a_valid_call(family, added, schema):
    expected = Expected(tools=(Tool("f", schema, strict=True),), must_call=True, parallel=False)
    for text, reply in walks(family, added, expected):
        _, content, [(name, arguments)] = reply.decoded()
        assert (content, name) == ("", "f"), text
        assert jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(arguments), (
            text,
            arguments,
        )


@families
@tokenizers
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("mode", ["required", "auto", "json", "json_or_calls"])
def test_whatever_the_masks_allow_is_a_reply_that_the_request_allows(family, added, thinking, mode):
    tools = () if mode == "json" else tuple(tool._replace(strict=tool is FIND) for tool in TOOLS)
    schema = CONTENT if "json" in mode else None
    expected = Expected(thinking and bool(SYNTAXES[family].think), tools, mode == "required", content_schema=schema)
    for text, reply in walks(family, added, expected):
        _, content, calls = reply.decoded()
        for name, arguments in calls:
            jsonschema.validate(arguments, next(tool.parameters for tool in tools if tool.name == name))
        if mode == "auto":
            assert not any(marker in content for marker in SYNTAXES[family].markers), text
        elif calls or mode == "required":
            assert calls and not content, text
        else:
            assert text.endswith(content)
            jsonschema.validate(json.loads(content), CONTENT)


CALLS = {
    "glm": "<tool_call>find<arg_key>sku</arg_key><arg_value>007</arg_value><arg_key>tags</arg_key>"
    '<arg_value>["a", "b"]</arg_value></tool_call><tool_call>get_all</tool_call>',
    "minimax": '§<tool_call>\n§<invoke name="find">§<sku>007§</sku>§<tags>§<item>a§</item>§<item>b§</item>§</tags>'
    '§</invoke>\n§<invoke name="get_all">§</invoke>\n§</tool_call>',
    "deepseek": '\n\n<§tool_calls>\n<§invoke name="find">\n<§parameter name="sku" string="true">007</§parameter>\n'
    '<§parameter name="tags" string="false">["a", "b"]</§parameter>\n</§invoke>\n'
    '<§invoke name="get_all">\n\n</§invoke>\n</§tool_calls>',
    "granite": '<|tool_call|>[{"name": "find", "arguments": {"sku": "007", "tags": ["a", "b"]}}, '
    '{"name": "get_all", "arguments": {}}]',
    "plain": '<tool_call>\n{"name": "find", "arguments": {"sku": "007", "tags": ["a", "b"]}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>',
}


@families
@tokenizers
def test_calls_are_enforced_in_the_familys_own_syntax(family, added):
    accepts, calls = vocabulary(family, added).accepts, spell(family, CALLS[family])
    required = Expected(tools=TOOLS, must_call=True)
    auto = Expected(tools=tuple(tool._replace(strict=True) for tool in TOOLS))

    assert accepts(required, calls)
    assert not accepts(required, "Good morning")
    assert not accepts(required, "Sure. " + calls)
    assert not accepts(required, calls.replace("sku", "undeclared"))
    assert not accepts(Expected(tools=TOOLS, must_call=True, parallel=False), calls)
    assert not accepts(Expected(tools=(FIND,), must_call=True), calls)
    assert all(accepts(auto, text) for text in ("Is a < b?\n", calls, "Is a < b?" + calls))
    assert not accepts(auto, "Sure. " + calls.replace("get_all", "get_none"))


@tokenizers
@pytest.mark.parametrize("family", ["glm", "minimax", "deepseek", "plain"])
def test_reasoning_is_free_and_comes_first(family, added):
    accepts, closer = vocabulary(family, added).accepts, SYNTAXES[family].think[1]
    json_reply, call = Expected(True, content_schema=CONTENT), Expected(True, TOOLS, must_call=True)

    assert accepts(json_reply, f'Is a < b?\n{closer}{{"text": "a"}}')
    assert not accepts(json_reply, '{"text": "a"}')
    assert not accepts(json_reply, f"{closer}a")
    assert accepts(call, f"Hm.{closer}" + spell(family, CALLS[family]))
    assert accepts(call, "Hm." + spell(family, CALLS[family]))


def test_a_model_opens_its_own_reasoning_only_if_it_has_the_token():
    expected = Expected(content_schema={"type": "object"})

    for text in ("<mm:think>Hm.</mm:think>{}", "</mm:think>{}", "{}"):
        assert vocabulary("minimax", True).accepts(expected, text)
    assert vocabulary("plain", True).accepts(expected, "<think>\nHm.\n</think>\n\n{}")
    assert not vocabulary("plain", False).accepts(expected, "<think>\nHm.\n</think>\n\n{}")
    assert not vocabulary("deepseek", True).accepts(expected, "<think>Hm.</think>{}")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:01.5+01:00", "24:00:00Z"),
        ("date-time", "2025-12-31T08:00:00Z", "2025-11-31T08:00:00Z"),
        ("duration", "P1DT2H", "P"),
        ("hostname", "a-b.example", "-a"),
        ("email", "a.b+c@d.example", "a@"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://a.example/b?c=%20#d", "a b"),
    ],
)
def test_formats_hold_for_strings_without_quotes(name, good, bad):
    assert name in FORMATS
    expected = Expected(tools=(Tool("f", strict_record(a={"type": "string", "format": name}), True),), must_call=True)
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>{}</arg_value></tool_call>"

    assert vocabulary("glm", True).accepts(expected, call.format(good))
    assert not vocabulary("glm", True).accepts(expected, call.format(bad))


def test_a_required_value_that_may_be_null_is_left_out_as_minimax_does():
    tool = Tool("f", strict_record(a={"type": ["string", "null"]}, b=INTEGER), strict=True)
    expected = Expected(tools=(tool,), must_call=True)
    text = spell("minimax", '§<tool_call>\n§<invoke name="f">§<b>1§</b>§</invoke>\n§</tool_call>')

    assert vocabulary("minimax", True).accepts(expected, text)
    assert parse("minimax", expected, [text]).decoded()[2] == [("f", {"a": None, "b": 1})]


@families
def test_nothing_to_enforce_needs_no_grammar(family):
    assert reply_grammar(SYNTAXES[family], Expected(thinking=True, tools=TOOLS), {}) is None


def test_whitespace_is_bounded_whatever_the_schema_asks_of_llguidance():
    expected = Expected(content_schema=CONTENT | {"x-guidance": {"whitespace_pattern": r"\s+"}})
    accepts = vocabulary("plain", False).accepts

    assert accepts(expected, '{"text":"a"}') and accepts(expected, '{\n    "text": "a"\n}')
    assert not accepts(expected, '{"text":' + " " * 30 + '"a"}')
    assert not accepts(expected, '{\n\n"text": "a"}')


def deep(levels):
    schema = STRING
    for _ in range(levels):
        schema = record(a=schema)
    return schema


BAD_SCHEMAS = {
    "unknown_type": record(a={"type": "text"}),
    "malformed": {"type": "object", "properties": 3},
    "unsupported": record(a=array(STRING, uniqueItems=True)),
    "asks_for_leniency": record(a=array(STRING, uniqueItems=True)) | {"x-guidance": {"lenient": True}},
    "overlapping_one_of": record(a={"oneOf": [STRING, SHORT]}),
    "one_of_open_objects": {"oneOf": [record(["a"], a=STRING), record(b=STRING)]},
    "union_with_itself": {"anyOf": [{"$ref": "#"}]},
    "lookahead": record(a={"type": "string", "pattern": "(?=a)"}),
    "unsatisfiable": record(["a"], a=False),
    "dangling_reference": record(a={"$ref": "#/$defs/a"}),
    "outside_reference": record(a={"$ref": "urn:example:other"}),
    "circular_reference": record(["a"], a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"$ref": "#/$defs/a"}}},
    "not_a_number": record(a={"type": "number", "minimum": float("nan")}),
    "too_deep": deep(2000),
}


@pytest.mark.parametrize("family", ["glm", "minimax", "plain"])
@pytest.mark.parametrize("schema", BAD_SCHEMAS.values(), ids=BAD_SCHEMAS)
def test_a_bad_schema_is_refused_unless_its_tool_is_not_strict(family, schema):
    syntax = SYNTAXES[family]

    with pytest.raises(SchemaError, match="the tool 'f'"):
        reply_grammar(syntax, Expected(tools=(FIND, Tool("f", schema, strict=True))), {})
    with pytest.raises(SchemaError, match="the response format"):
        reply_grammar(syntax, Expected(content_schema=schema), {})
    for _, reply in walks(family, True, Expected(tools=(Tool("f", schema),), must_call=True, parallel=False), 2):
        [(name, arguments)] = reply.decoded()[2]
        assert name == "f" and isinstance(arguments, dict)


def test_what_tags_cannot_enforce_is_refused_and_not_loosened():
    schema = record(a=array(STRING), b=record(c=STRING) | {"patternProperties": {"^x": INTEGER}})
    strict = Expected(tools=(Tool("f", schema, strict=True),))

    vocabulary("glm", True).matcher(strict)  # whose nested values are JSON
    with pytest.raises(SchemaError, match="patternProperties"):
        vocabulary("minimax", True).matcher(strict)
    vocabulary("minimax", True).matcher(Expected(tools=(Tool("f", schema),), must_call=True))


def test_an_object_too_wide_to_decode_is_refused_beforehand():
    def expected(width):
        schema = record(**{f"key{index}": {"type": ["string", "null"]} for index in range(width)})
        return Expected(tools=(Tool("f", schema, strict=True),), must_call=True, parallel=False)

    assert walks("glm", True, expected(256))
    with pytest.raises(SchemaError, match="at most 256 properties"):
        vocabulary("glm", True).matcher(expected(257))


def calling(schema, strict=False):
    return Expected(tools=(Tool("f", schema, strict),), must_call=True, parallel=False)


def takes(schema, arguments, strict=False):
    text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    return vocabulary("plain", True).accepts(calling(schema, strict), text)


def test_no_parameters_means_no_arguments_and_an_empty_object_within_is_a_map():
    assert takes({}, {}) and not takes({}, {"a": 1}) and not takes({}, {"a": 1}, strict=True)
    assert not takes(record(), {"a": 1})
    assert takes(record(headers=record()), {"headers": {"a": 1}})


def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced():
    schema = record(
        ["a", "b"],
        a=array(BIG, uniqueItems=True, maxItems=2),
        b=STRING | {"pattern": "^x$"},
        c=SHORT | {"pattern": "(?=a)"},
        d={"oneOf": [SHORT, SHORT]},
    )
    good = {"a": [100, 100], "b": "x", "c": "z", "d": "z"}

    assert takes(schema, good)
    assert not any(takes(schema, good | bad) for bad in ({"a": [1]}, {"b": "y"}, {"c": "long"}, {"d": 1}))
    for family in ("glm", "minimax", "deepseek", "plain"):
        for _, reply in walks(family, True, calling(schema | {"minProperties": 1})):
            assert reply.decoded()[2][0][1]["b"] == "x"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Fork(BaseModel):
    kind: Literal["fork"] = "fork"
    child: Annotated["Leaf | Fork", Field(discriminator="kind")]


def test_a_discriminator_makes_its_tag_required_even_in_a_recursive_model():
    schema = Fork.model_json_schema()

    assert takes(schema, {"child": {"kind": "fork", "child": {"kind": "leaf"}}}, strict=True)
    assert not takes(schema, {"child": {}}, strict=True)
    for family in ("glm", "minimax"):
        for _, reply in walks(family, True, calling(schema, strict=True)):
            Fork.model_validate(reply.decoded()[2][0][1])


def test_a_tuple_is_enforced_as_older_drafts_spell_it():
    schema = record(a=array([BIG, SHORT], maxItems=2)) | {"$schema": "http://json-schema.org/draft-07/schema#"}

    assert takes(schema, {"a": [100, "a"]}, strict=True) and not takes(schema, {"a": ["a"]}, strict=True)


def link(index):
    return {"$ref": f"#/$defs/{index}"}


def chain(length, wrap):
    return link(0) | {"$defs": {str(i): wrap(link(i + 1)) for i in range(length)} | {str(length): STRING}}


def wide(count, prefix="p"):
    return record(**{f"{prefix}{index}": {} for index in range(count)})


# No path from the top is deep unless it turns back up the tree, as llguidance's may if it starts elsewhere.
TANGLE = {str(i): record(up=link(i // 2), a=link(2 * i % 256), b=link((2 * i + 1) % 256)) for i in range(256)}
REFUSALS = {
    "objects": (chain(1000, lambda inner: record(["a"], a=inner)), "400 levels"),
    "unions": (chain(3000, lambda inner: {"anyOf": [inner, NULL]}), "400 levels"),
    "references": (chain(3000, lambda inner: inner), "400 levels"),
    "tangle": (link(0) | {"$defs": TANGLE}, "400 levels"),
    "targets": (
        record(**{str(i): link(i) for i in range(1001)}) | {"$defs": {str(i): {} for i in range(1001)}},
        "1000 targets",
    ),
    "properties": (wide(30_000), "2000 properties in one"),
    "required": ({"required": list(wide(30_000)["properties"])}, "2000 properties in one"),
    "constant": ({"const": wide(30_000)["properties"]}, "2000 properties in one"),
    "intersection": ({"allOf": [wide(2000, prefix) for prefix in "abcd"]}, "6000 properties in all"),
    "copies": ({"anyOf": [link(0)] * 20, "$defs": {"0": wide(2000)}}, "6000 properties in all"),
    "merges": ({"anyOf": [link(0) | {"type": "object"}] * 99, "$defs": {"0": wide(99)}}, "6000 properties in all"),
    "enum": ({"enum": list(range(10_001))}, "10000 enum values"),
    "branches": ({"oneOf": [{"const": i} for i in range(1001)]}, "1000 schemas in one oneOf"),
    "circle": ({"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
    "pattern": (record(a=STRING | {"pattern": "[a"}), "unclosed character class$"),
    "overlap": (record(a={"oneOf": [CAT, CAT], "discriminator": {"propertyName": "kind"}}), "may overlap; use anyOf"),
}


@pytest.mark.parametrize(("schema", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_is_quick_and_gives_its_reason(schema, reason):
    start = time.thread_time()
    for expected in (Expected(content_schema=schema), calling(schema, strict=True)):
        with pytest.raises(SchemaError, match=reason):
            reply_grammar(SYNTAXES["glm"], expected, {})

    assert time.thread_time() - start < 1


ON_A_SMALL_STACK = """
import json, sys, threading
from concurrent.futures import ThreadPoolExecutor
from pronk_server.markup.expected import Expected
from tests.server.markup import vocabulary

def start(schema):
    matcher = vocabulary("plain", False).matcher(Expected(content_schema=schema))
    matcher.compute_bitmask()
    assert not matcher.is_error(), matcher.get_error()

threading.stack_size(2 << 20)
list(ThreadPoolExecutor(1).map(start, json.load(sys.stdin)))
"""


@pytest.mark.slow
def test_schemas_at_the_limits_compile_on_a_quarter_of_the_usual_stack():
    links = limits.MAX_DEPTH - 2
    schemas = [
        chain(links, lambda inner: inner | {"type": "string", "enum": ["a"]}),
        chain(links // 2, lambda inner: record(["a"], a=inner)),
        chain(links // 2, lambda inner: {"anyOf": [inner, NULL]}),
        {"allOf": [wide(limits.MAX_ALL_PROPERTIES // 3, prefix) for prefix in "abc"]},
        {"enum": list(range(limits.MAX_ENUM_VALUES))},
    ]

    # In a process of its own, which an overflow would kill.
    command = [sys.executable, "-c", ON_A_SMALL_STACK]
    subprocess.run(command, input=json.dumps(schemas), text=True, check=True, cwd=Path(__file__).parents[2])


def test_tags_do_not_compile_each_value_of_a_large_schema(monkeypatch):
    codes = record(["a"], a={"enum": [f"v{index}" for index in range(3000)], "maxLength": 4})
    ranges = record(**{f"p{i}": {"anyOf": [BIG | {"maximum": i * 30 + j} for j in range(30)]} for i in range(30)})
    monkeypatch.setattr(lark, "LLMatcher", Mock(wraps=lark.LLMatcher))
    compilations = lark.LLMatcher.validate_grammar_with_warnings

    for _, reply in walks("glm", True, calling(codes, strict=True)):
        jsonschema.validate(reply.decoded()[2][0][1], codes)
    assert compilations.call_count < 10
    with pytest.raises(SchemaError, match="600 differently constrained"):
        reply_grammar(SYNTAXES["glm"], calling(ranges, strict=True), {})
    assert 600 <= compilations.call_count < 610
