import json
import os
import random
import sys
import time
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pronk_server.markup.expected import Expected, Tool
from pronk_server.markup.parser import ReplyParser
from pronk_server.markup.syntax import SYNTAXES
from tests.server.markup import (
    FIND,
    INTEGER,
    NULL,
    STRING,
    TOOLS,
    array,
    parse,
    parse_cut_everywhere,
    record,
    spell,
    strict_record,
)

MODELS = Path(__file__).parents[3] / "shared" / "models"
AUTO, THINKING = Expected(tools=TOOLS), Expected(thinking=True, tools=TOOLS)

families = pytest.mark.parametrize("family", SYNTAXES)


def read(family, expected, text):
    return parse_cut_everywhere(family, expected, spell(family, text)).decoded()


def written(family, *calls):
    """Calls whose arguments are strings, as the family writes them."""
    objects = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    if family == "granite":
        return f"<|tool_call|>[{', '.join(objects)}]"
    if family == "plain":
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
    block, call, argument = {
        "glm": ("{}", "<tool_call>{}{}</tool_call>", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>"),
        "minimax": ("§<tool_call>\n{}§</tool_call>", '§<invoke name="{}">{}§</invoke>\n', "§<{0}>{1}§</{0}>"),
        "deepseek": (
            "\n\n<§tool_calls>\n{}</§tool_calls>",
            '<§invoke name="{}">\n{}</§invoke>\n',
            '<§parameter name="{0}" string="true">{1}</§parameter>\n',
        ),
    }[family]
    texts = (call.format(name, "".join(argument.format(*pair) for pair in pairs.items())) for name, pairs in calls)
    return spell(family, block.format("".join(texts)))


@pytest.mark.parametrize(
    ("family", "thinking", "text", "reasoning", "content"),
    [
        ("glm", True, "a</think>Hi", "a", "Hi"),
        ("glm", True, " a \n</think>\n Hi\n", " a \n", "\n Hi\n"),
        ("glm", True, "<think>a</think>Hi</think>", "a", "Hi"),
        ("glm", True, "I use <tool_call> tags here</think>Hi", "I use  tags here", "Hi"),
        ("minimax", False, "</mm:think>Hi", "", "Hi"),
        ("minimax", True, "a</mm:think>Hi", "a", "Hi"),
        ("minimax", False, "<mm:think>a</mm:think>Hi [1] ]<", "a", "Hi [1] ]<"),
        ("minimax", False, "Hi", "", "Hi"),
        ("deepseek", True, "a < b</think>b > a\n\n", "a < b", "b > a\n\n"),
        ("deepseek", True, "never closed </th", "never closed </th", ""),
        ("granite", False, " <think>a</think> <tool>", "", " <think>a</think> <tool>"),
        ("granite", False, "<|tool_call|> I cannot.", "", " I cannot."),
        ("plain", False, "\n<think>\na\n</think>\n\n Hi <think></think>", "a", " Hi <think></think>"),
        ("plain", True, "a</think>Hi", "a", "Hi"),
        ("plain", False, " \n", "", " \n"),
    ],
)
def test_reasoning_is_told_from_content(family, thinking, text, reasoning, content):
    assert read(family, Expected(thinking, TOOLS), text) == (reasoning, content, [])


def test_the_parser_says_whether_it_is_inside_the_reasoning():
    parser = ReplyParser(SYNTAXES["minimax"], AUTO)
    states = []
    for piece in ("<mm:think>", "a", "</mm:", "think>", "Hi"):
        parser.feed(piece)
        states.append(parser.reasoning)

    assert states == [True, True, True, False, False]


@families
@pytest.mark.parametrize(
    "value",
    ["ls <a >b", "42", "null", "", " \n", '["a"]', '"\\ é\t😀\n', "</think></arg_value>, </tool_call>. </invoke>]<"],
)
def test_a_string_arrives_exactly_as_written(family, value):
    calls = [("shell", {"command": value}), ("get_all", {})]

    assert read(family, AUTO, "Sure. " + written(family, *calls)) == ("", "Sure. ", calls)


@families
def test_a_long_string_streams_as_it_is_written(family):
    tool = Tool("write", record(text={"anyOf": [STRING, NULL]}))
    before, after = written(family, ("write", {"text": "first line|"})).split("line|")
    parser = ReplyParser(SYNTAXES[family], Expected(tools=(tool,)))

    assert parser.feed(before) == [("call", "write"), ("arguments", '{"text": "first ')]
    assert parser.feed("second") == [("arguments", "second")]
    assert parser.feed(after) + parser.finish() == [("arguments", '"}')]


@pytest.mark.parametrize("family", ["glm", "minimax", "deepseek", "plain"])
def test_a_call_ends_reasoning_that_was_not_closed(family):
    text = f"Hm.{written(family, ('get', {}))}{SYNTAXES[family].think[1]}"

    assert read(family, THINKING, text) == ("Hm.", "", [("get", {})])


@families
def test_calls_that_are_not_allowed_leave_no_markup(family):
    calls = written(family, ("find", {"sku": "a"}), ("get", {}))

    assert read(family, Expected(tools=TOOLS, parallel=False), calls) == ("", "", [("find", {"sku": "a"})])
    assert read(family, Expected(), "No." + calls) == ("", "No." + calls if family == "plain" else "No.", [])
    assert read(family, Expected(declared=True), "No." + calls) == ("", "No.", [])


@families
def test_a_name_that_was_not_declared_is_reported_for_the_client_to_refuse(family):
    assert read(family, Expected(tools=(FIND,)), written(family, ("fin", {"a": "b"})))[2] == [("fin", {"a": "b"})]


INVOKE = '<§invoke name="find">\n<§parameter name="max" string="false">3</§parameter>\n</§invoke>\n'
JSON_CALL = '{"name": "find", "arguments": {"max": 3}}'


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("deepseek", f"\n\n{INVOKE}"),
        ("deepseek", f"{INVOKE}</§tool_calls>"),
        ("deepseek", f"<§toolcalls>\n{INVOKE}</§toolcalls>"),
        ("deepseek", f"<§tool>{INVOKE}</§tool>\n"),
        ("deepseek", f"§tool_calls\n{INVOKE}</§tool_calls"),
        ("deepseek", INVOKE.replace(' string="false"', "")),
        ("deepseek", INVOKE.replace("false", "true")),
        ("deepseek", INVOKE.replace("</§invoke>", "</§tool_calls>")),
        ("deepseek", INVOKE.replace("</§parameter>\n", "")),
        ("deepseek", INVOKE.replace("</§invoke>", "")),
        ("deepseek", INVOKE.replace("max", "arguments").replace("3", '{"max": 3}')),
        ("glm", "<tool_call>find\n<arg_key>max</arg_key>\n<arg_value> 3</arg_value>\n</tool_call>\n"),
        ("glm", "\n<tool_call> find<arg_key>max</arg_key><arg_value>3</tool_call>"),
        ("glm", "<tool_call>find<arg_key>max</arg_key><arg_value>3</arg_value>"),
        ("minimax", '§<invoke name="find">\n§<max>3§</max>\n§</invoke>'),
        ("minimax", '§<tool_call§<invoke name="find">§<max>3§</invoke>§'),
        ("granite", f"<tool_call>[{JSON_CALL}]"),
        ("granite", f"<|tool_call|> {JSON_CALL}}}\n"),
        ("granite", '<|tool_call|>[{"arguments": {"max": "3"}, "id": [{}], "name": "find"}]'),
        ("plain", f"<tool_call>{JSON_CALL[:-2]}</tool_call>"),
        ("plain", "<tool_call>{'name': 'find', parameters: {max: 3,},}"),
        ("plain", '<tool_call>{"name": "find", "arguments": "{\\"max\\": 3}"}</tool_call>'),
    ],
)
def test_a_garbled_call_is_recovered(family, text):
    assert read(family, AUTO, text) == ("", "", [("find", {"max": 3})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("glm", '<tool_call>find<arg_key>tags</arg_key><arg_value>["a\n\\d</arg_value></tool_call>'),
        ("deepseek", '<§invoke name="find"><§parameter name="tags" string="false">["a\n\\d</§parameter></§invoke>'),
        ("plain", '<tool_call>{"name": "find", "arguments": {"tags": ["a\n\\d</tool_call>'),
    ],
)
def test_broken_json_is_mended(family, text):
    assert read(family, AUTO, text) == ("", "", [("find", {"tags": ["a\n\\d"]})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/code"}, "42", "42"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "true", "true"),
        ({"type": "number"}, "-1.5e3", -1500),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "42", "42"),
        ({"anyOf": [STRING, INTEGER]}, "12345678", 12345678),
        ({"anyOf": [STRING, INTEGER]}, "12345678 apples", "12345678 apples"),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"anyOf": [STRING, INTEGER]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"not": {}}, STRING]}, "42", "42"),
        (INTEGER, "NaN", "NaN"),
        (array(INTEGER), "[1, 2]", [1, 2]),
        ({"$ref": "#/properties/a"}, "word", "word"),
    ],
)
@pytest.mark.parametrize("family", ["glm", "minimax"])
def test_the_schema_decides_what_bare_text_means(family, schema, text, value):
    tool = Tool("f", record(a=schema) | {"$defs": {"code": STRING}})

    assert read(family, Expected(tools=(tool,)), written(family, ("f", {"a": text})))[2] == [("f", {"a": value})]


PETS = [strict_record(kind={"const": "cat"}, tag=STRING), strict_record(kind={"const": "dog"}, tag=INTEGER)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, "42", "42"),
        ({}, "§<b>1§</b>§<c>2§</c>§<b>3§</b>", {"b": ["1", "3"], "c": "2"}),
        (array(STRING), "", []),
        (record(), "", {}),
        (array({"type": ["integer", "null"]}), "\n§<item>1§</item>\n§<item>§</item>\n", [1, None]),
        (record(b=array(INTEGER)), "§<b>1§</b>§<b>2§</b>", {"b": [1, 2]}),
        ({"oneOf": PETS}, "§<tag>7§</tag>§<kind>cat§</kind>", {"kind": "cat", "tag": "7"}),
        ({"oneOf": PETS}, "§<tag>7§</tag>§<kind>dog§</kind>", {"kind": "dog", "tag": 7}),
    ],
)
def test_nested_tags_become_lists_and_objects(schema, text, value):
    expected = Expected(tools=(Tool("f", record(a=schema)),))

    assert read("minimax", expected, written("minimax", ("f", {"a": text})))[2] == [("f", {"a": value})]


@families
@pytest.mark.parametrize("tools", [(), TOOLS])
def test_json_content_may_hold_markers(family, tools):
    syntax = SYNTAXES[family]
    content = json.dumps({"text": " ".join(syntax.markers)}, ensure_ascii=False)
    expected = Expected(bool(syntax.think), tools, content_schema={"type": "object"})

    assert read(family, expected, "".join(syntax.think[1:]) + content) == ("", content, [])


@families
def test_a_reply_cut_by_its_limit_holds_no_markup_and_no_call_that_looks_whole(family):
    arguments = {"command": "rm -r /tmp/a", "sku": "b"}
    text = "Sure." + written(family, ("get_all", arguments))
    for end in range(len(text)):
        _, content, calls = parse(family, AUTO, text[:end], cut=True)
        assert parse(family, AUTO, [text[:end]], cut=True) == ("", content, calls)
        assert text.startswith(content) and len(content.strip()) <= len("Sure.\n\n<t")
        for name, partial in calls:
            assert name == "get_all" and json.dumps(arguments).startswith(partial)


def random_value(rng, depth):
    """A value and a schema for it."""
    kind = rng.choice(["string", "string", "integer", "number", "boolean"] + ["array", "object"] * depth)
    if kind == "array":
        value, schema = random_value(rng, depth - 1)
        return [value] * rng.randrange(3), array(schema)
    if kind == "object":
        return random_object(rng, depth - 1)
    words = ["42", "true", "null", " ", "\n", "<", ">", "</", '"', "\\", "[", "{", "é", "]<]", "<think>", "a"]
    text = "".join(rng.choices(words, k=rng.randrange(5)))
    value = {"string": text, "integer": rng.randint(-9, 999), "number": rng.random(), "boolean": rng.random() < 0.5}
    return value[kind], {"type": kind}


def random_object(rng, depth):
    members = {key: random_value(rng, depth) for key in rng.sample(["a", "name", "item", "x y"], rng.randrange(4))}
    return {key: pair[0] for key, pair in members.items()}, record(**{key: pair[1] for key, pair in members.items()})


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs the models' chat templates in ../shared/models")
@pytest.mark.parametrize(
    ("family", "folder", "stop"),
    [
        ("glm", "glm-5.3-flash", ""),
        ("minimax", "minimax-m3", "[e~[\n"),
        ("deepseek", "deepseek-v4", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_what_a_real_template_writes_is_read_back(family, folder, stop):
    template, rng = (MODELS / folder / "chat_template.jinja").read_text(), random.Random(0)
    question = [{"role": "user", "content": "Hi"}]
    [prompt], _ = render_jinja_template([question], chat_template=template, add_generation_prompt=True)
    for round in range(40):
        drawn = {f"f{index}": random_object(rng, 2) for index in range(rng.randrange(3))}
        reasoning, content = rng.choice(["", "a < b\n"]), rng.choice(["", "b > a"])
        calls = [{"function": {"name": name, "arguments": arguments}} for name, (arguments, _) in drawn.items()]
        answer = {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls}
        [whole], _ = render_jinja_template([[*question, answer]], chat_template=template)
        assert whole.startswith(prompt)
        text = whole[len(prompt) :].removesuffix(stop)
        expected = Expected(family != "minimax", tuple(Tool(name, schema) for name, (_, schema) in drawn.items()))

        reply = parse_cut_everywhere(family, expected, text) if round < 4 else parse(family, expected, text)

        assert reply.decoded() == (reasoning, content, [(name, arguments) for name, (arguments, _) in drawn.items()])


@families
def test_any_text_gives_the_same_valid_reply_however_it_is_cut(family):
    rng, markers = random.Random(0), SYNTAXES[family].markers
    sound = written(family, ("find", {"sku": "a", "tags": "[1]", "max": "2"}), ("get", {"input": "{}"}))
    scraps = [*markers, *markers, *"{}[]\"'\\,:<>/ \n", "\\u12", "\\ud800", "1", "null", "item", "\xa0", "\x1f"]
    odd = Tool("find", {"properties": {"sku": {"type": [[]], "enum": 3}, "tags": {"items": [{"$ref": 1}]}, "max": 4}})
    for _ in range(int(os.environ.get("PRONK_TEST_GARBLES", 200))):
        text = sound
        for _ in range(rng.randrange(1, 8)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 12]) :]
        tools = rng.choice([(), TOOLS, TOOLS, (odd,)])
        expected = Expected(rng.random() < 0.3, tools, rng.random() < 0.3, rng.random() < 0.8)
        cut = rng.random() < 0.2

        reply = parse(family, expected, [text], cut)

        assert parse(family, expected, text, cut) == reply, text
        json.dumps(reply, ensure_ascii=False).encode()
        assert cut or all(isinstance(arguments, dict) for _, arguments in reply.decoded()[2]), text


@families
@pytest.mark.parametrize("unit", ["word ", " ", "<", "1", "[", "§<a>", "</arg_value> x", "<tool_call>"])
def test_parsing_time_is_linear(family, unit):
    unit = spell(family, unit)
    before, after = written(family, ("f", {"a": "@"})).split("@")

    def seconds(count):
        pieces = [*[unit] * count, before, *[unit] * count, after]
        start = time.thread_time()
        parse(family, AUTO, pieces)
        return time.thread_time() - start

    # Sixteen times the text would take 256 times as long if it were rescanned.
    assert any(seconds(1280) < 64 * seconds(80) for _ in range(3))


@families
def test_nesting_deeper_than_pythons_stack_is_harmless(family):
    depth = sys.getrecursionlimit() * 2
    before, after = written(family, ("find", {"tags": "@"})).replace('"@"', "@").split("@")
    nested = spell(family, "§<item>" * depth) if family == "minimax" else "[" * depth

    [(_, arguments)] = parse(family, AUTO, [before, nested, after]).calls

    assert arguments.count("[") == arguments.count("]") and arguments.endswith("}")


def test_a_schema_that_multiplies_without_end_is_taken_to_allow_anything():
    definitions = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 9} for level in range(12)}
    tool = Tool("f", record(a={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {"d12": INTEGER}})

    assert parse("glm", Expected(tools=(tool,)), [written("glm", ("f", {"a": "1"}))]).calls == (("f", '{"a": 1}'),)
