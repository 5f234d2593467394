import json
import os

import jsonschema
import numpy as np
import pytest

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
    "anything": {},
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
    ),
    "strings": strict_record(
        a={"type": "string", "pattern": r"^[a-c/]\d{2}$|^x$"},
        b={"type": "string", "pattern": "4", "maxLength": 3},
        c={"type": "string", "format": "ipv4"},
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
    "unknown_format": record(a={"type": "string", "format": "colour"}),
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
