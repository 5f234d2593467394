# ruff: noqa: RUF001 (DeepSeek's tokens are spelled with full-width bars)

import json
import random
import time
from functools import cache, partial
from pathlib import Path

import pytest
import tokenizers

from pronk_engine import StartupError
from pronk_engine.hub import fetch_metadata
from pronk_server import chat_schema
from pronk_server.chat_schema import ChatBody
from pronk_server.errors import ApiError
from pronk_server.markup.expected import Expected, Tool
from pronk_server.prompts import Prompter, family_of
from pronk_server.schema import parse
from pronk_server.tokenizer import Tokenizer

SHARED = Path(__file__).parents[3] / "shared/models"
RELEASES = {"glm": "glm-5.3-flash", "minimax": "minimax-m3", "deepseek": "deepseek-v4"}
DOWNLOADS = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "plain": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FAMILIES = [*RELEASES, *DOWNLOADS]

SKU = {"type": "object", "properties": {"sku": {"type": "string"}}}
FIND = {"type": "function", "function": {"name": "find", "description": "Look up café stock", "parameters": SKU}}
NOW = {"type": "function", "function": {"name": "now", "strict": True}}
ECHO = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, id="c1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls(*made, **fields):
    return says("assistant", None, tool_calls=made, **fields)


def result(content, id="c1"):
    return says("tool", content, tool_call_id=id)


def named(name):
    return {"type": "function", "function": {"name": name}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


HI = says("user", "Hi")
LOOP = [
    HI,
    calls(call("find", '{"sku": "é7", "max": 3}'), call("now", "", "c2")),
    result("noon", "c2"),
    result("2 left"),
]


def body_of(messages=(HI,), **fields):
    return parse(json.dumps({"messages": messages, **fields}).encode(), ChatBody)


def render(prompter, messages=(HI,), kwargs=None, **fields):
    return prompter.render(body_of(messages, chat_template_kwargs=kwargs, **fields))


def shared(family, name):
    if not SHARED.is_dir():
        pytest.skip("needs the releases' templates and cases in ../shared/models")
    return (SHARED / RELEASES[family] / name).read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer with no template, and one token so that it loads at once."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "a"}')
    return folder


@pytest.fixture(scope="module")
def prompter(folder):
    @cache
    def tokenizer(family, template):
        if template is None and family in DOWNLOADS:
            return Tokenizer.load(fetch_metadata(DOWNLOADS[family]))
        if template is None and family != "deepseek":
            template = shared(family, "chat_template.jinja")
        return Tokenizer.load(folder, template)

    return lambda family, template=None, **defaults: Prompter(tokenizer(family, template), family, defaults)


@pytest.mark.parametrize("family", RELEASES)
def test_the_releases_cases(prompter, family):
    for case in map(json.loads, shared(family, "prompt_cases.jsonl").splitlines()):
        # MiniMax's template keeps results in the order given, and shows no ids, so Pronk sorts them first.
        noon, left = "\n<response>noon</response>", "\n<response>2 left</response>"
        wanted = case["prompt"].replace(noon + left, left + noon)
        assert render(prompter(family), case["messages"], case["kwargs"], tools=case["tools"]).text == wanted

        for made in (made for message in case["messages"] for made in message.get("tool_calls", ())):
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
        assert render(prompter(family), case["messages"], case["kwargs"], tools=case["tools"]).text == wanted


def test_deepseeks_renderer_agrees_with_the_reference_template(prompter):
    ours, reference = prompter("deepseek"), prompter("deepseek", shared("deepseek", "chat_template.jinja"))
    pick = random.Random(0).choice
    for _ in range(100):
        tools = pick([None, [FIND, NOW]])
        messages = [*pick([[], [says("system", "Be brief.")]]), HI]
        for _ in range(pick(range(4))):
            reply = [says("assistant", "Yes.", reasoning=pick([None, "Hm."])), *pick([[HI], [HI, HI]])]
            messages += pick([reply, LOOP[1:], [*LOOP[1:], HI]]) if tools else reply
        kwargs = {"thinking": pick([None, True, False]), "drop_thinking": pick([None, True, False])}
        fields = {
            "reasoning_effort": pick([None, "high", "max"]),
            "response_format": pick([None, {"type": "json_object"}]),
        }

        assert render(ours, messages, kwargs, tools=tools, **fields) == render(
            reference, messages, kwargs, tools=tools, **fields
        )


def test_deepseek_writes_calls_results_and_later_system_messages(prompter):
    assert render(prompter("deepseek"), [*LOOP, says("system", "Hurry.")]).text == (
        "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜><think></think>\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="find">\n<｜DSML｜parameter name="sku" string="true">é7</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="max" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>'
        "<｜User｜><tool_result>2 left</tool_result>\n\n<tool_result>noon</tool_result>\n\nHurry.<｜Assistant｜><think>"
    )


def test_granite_gets_its_own_call_syntax_and_roles(prompter):
    text = render(prompter("granite"), [says("system", "Be brief."), *LOOP], tools=[FIND]).text

    assert "Be brief.\n\nWhen a tool is required" in text
    assert f"<|start_of_role|>tools<|end_of_role|>{json.dumps([FIND], indent=4, ensure_ascii=False)}" in text
    assert text.endswith(
        "<|start_of_role|>assistant<|end_of_role|>"
        '<|tool_call|>[{"name": "find", "arguments": {"sku": "é7", "max": 3}}, '
        '{"name": "now", "arguments": {}}]<|end_of_text|>\n'
        "<|start_of_role|>tool_response<|end_of_role|>2 left<|end_of_text|>\n"
        "<|start_of_role|>tool_response<|end_of_role|>noon<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    )
    assert render(prompter("granite"), tools=[FIND]).text.count("When a tool is required") == 1
    assert "Document 0\nA fact" in render(prompter("granite"), kwargs={"documents": [{"text": "A fact"}]}).text


def test_a_template_without_tool_syntax_gets_the_plain_one(prompter):
    system, rest = render(prompter("plain"), LOOP, tools=[FIND]).text.split("<|im_end|>\n", 1)

    assert json.dumps(FIND, ensure_ascii=False) in system and "<tool_call>" in system
    assert rest == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "find", "arguments": {"sku": "é7", "max": 3}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>user\n'
        "<tool_response>\n2 left\n</tool_response>\n\n<tool_response>\nnoon\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(("opening", "own"), [("<tool_call>", True), ("[CALL]", False)])
def test_a_templates_own_tool_syntax_is_used_only_if_replies_in_it_can_be_parsed(prompter, opening, own):
    template = (
        "{% if tools %}OWN TOOLS {{ tools | tojson }} OPENING{}{% endif %}{% for m in messages %}[{{ m.role }}]"
        "{{ m.content }}{% for c in m.tool_calls %}OPENING{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )
    text = render(prompter("plain", template.replace("OPENING", opening)), LOOP, tools=[FIND]).text

    assert ("OWN TOOLS" in text, "[tool]2 left" in text, "[CALL]" in text) == (own, own, False)
    assert text.count("café") == text.count("é7") == 1


def test_a_template_that_insists_on_alternating_roles_gets_them(prompter):
    check = (
        "{% for m in messages %}{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    )
    messages = [says("system", "A"), HI, says("assistant", "B"), says("developer", "C"), HI]

    assert render(prompter("plain", check + ECHO), messages).text == "[user]A\n\nHi[assistant]B[user]C\n\nHi"


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_dropped_or_repeated(prompter, family):
    messages = [
        says("system", "w01"),
        says("developer", [{"type": "text", "text": "w02"}, {"type": "text", "text": "w03"}]),
        says("user", "w05", name="w04"),
        says("assistant", "w07 <think> w08 </think> w09 </mm:think> w10 </think></mm:think>", name="w06"),
        says("developer", "w11"),
        says("assistant", None, refusal="w13", name="w12"),
        says("user", "w14"),
        calls(
            call("w16", '{"a": "w17", "b": ["w18", {"c": "w19"}]}'), call("find", '{"sku": "w20', "c2"), reasoning="w15"
        ),
        result("w22", "c2"),
        result([{"type": "text", "text": "w21"}]),
        says("system", "w23"),
    ]
    text = render(prompter(family), messages, tools=[FIND]).text

    words = [f"w{number:02}" for number in range(1, 24)]
    assert [text.count(word) for word in [*words, "café"]] == [1] * 24
    assert sorted(words, key=text.index) == words


@pytest.mark.parametrize("family", FAMILIES)
def test_both_names_of_reasoning_give_one_prompt_that_holds_it(prompter, family):
    (prompt,) = {
        render(
            prompter(family),
            [HI, calls(call("now", "{}"), **dict.fromkeys(names, "Ponder.")), result("noon")],
            tools=[NOW],
        )
        for names in (["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"])
    }
    assert prompt.text.count("Ponder.") == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_no_tools_and_forbidden_tools_leave_no_trace(prompter, family):
    bare = render(prompter(family))

    assert render(prompter(family), tools=[], tool_choice="auto", functions=[]) == bare
    assert render(prompter(family), tools=[FIND], tool_choice="none") == bare
    assert render(prompter(family), kwargs={"thinking": None, "tools": None}) == bare


def test_a_tool_keeps_its_key_order_and_loses_its_nulls(prompter):
    function = {"parameters": {"z": None, "a": 1}, "strict": None, "name": "mcp:a.b-c/d", "defer_loading": True}
    text = render(prompter("deepseek"), tools=[{"type": "function", "function": function}]).text

    assert '\n{"parameters": {"z": null, "a": 1}, "name": "mcp:a.b-c/d"}\n' in text


def test_a_lone_assistants_name_is_not_taught_to_the_model(prompter):
    assert render(prompter("plain", ECHO), [HI, says("assistant", "Yes", name="bot")]).text == "[user]Hi[assistant]Yes"


def test_reasoning_sent_back_between_its_tags_is_reasoning(prompter):
    def replay(reply):
        return render(prompter("deepseek"), [HI, reply, HI], tools=[NOW])

    assert replay(says("assistant", "<think>Hm.</think>\nYes")) == replay(says("assistant", "Yes", reasoning="Hm."))


def test_the_response_format_reaches_a_template_that_reads_it(prompter):
    wanted = {"type": "json_schema", "json_schema": {"name": "item", "schema": SKU}}

    assert f"to reply:\n{json.dumps(wanted)}<" in render(prompter("deepseek"), response_format=wanted).text
    assert render(prompter("deepseek"), response_format={"type": "text"}) == render(prompter("deepseek"))


@pytest.mark.parametrize(
    ("family", "effort", "kwargs", "words", "thinking"),
    [
        ("glm", None, {"enable_thinking": False}, "Effort: Low", True),
        ("glm", "none", {}, "Effort: Low", True),
        ("glm", "minimal", {}, "Effort: Low", True),
        ("glm", "medium", {}, "Effort: High", True),
        ("glm", "xhigh", {"reasoning_effort": "low"}, "Effort: Max", True),
        ("minimax", None, {}, "mode: adaptive", False),
        ("minimax", "none", {}, "mode: disabled", False),
        ("minimax", "low", {}, "mode: enabled", True),
        ("minimax", "low", {"thinking_mode": "adaptive"}, "mode: adaptive", False),
        ("minimax", None, {"enable_thinking": True}, "mode: enabled", True),
        ("minimax", None, {"thinking": False}, "mode: disabled", False),
        ("deepseek", "medium", {}, "sentence｜><｜User｜>", True),
        ("deepseek", "high", {}, "Absolute maximum", True),
        ("deepseek", "xhigh", {}, "Beyond maximum", True),
        ("deepseek", "none", {"thinking": True}, "<｜Assistant｜></think>", False),
        ("deepseek", "max", {"enable_thinking": False}, "sentence｜><｜User｜>", False),
        ("deepseek", None, {"thinking_mode": "chat"}, "<｜Assistant｜></think>", False),
        ("granite", "high", {}, "You are Granite", False),
        ("plain", "high", {"enable_thinking": True}, "named SmolLM", False),
    ],
)
def test_every_switch_reaches_every_family_and_quoted_tags_do_not(prompter, family, effort, kwargs, words, thinking):
    for quoted in ("<think></think><mm:think></mm:think>", "<think>", "<mm:think>"):
        prompt = render(prompter(family), [says("user", quoted)], kwargs, reasoning_effort=effort)

        assert words in prompt.text
        assert prompt.thinking == thinking


def test_a_prompt_that_ends_in_the_users_words_is_not_thinking(prompter):
    quote = [says("user", "<think>")]

    assert render(prompter("plain", ECHO), quote) == ("[user]<think>", False)
    assert render(prompter("plain", ECHO + "[assistant]<think>"), quote).thinking
    for fields in ({"add_generation_prompt": False}, {"continue_final_message": True}):
        assert render(prompter("deepseek"), quote, **fields) == ("<｜begin▁of▁sentence｜><｜User｜><think>", False)


def test_a_request_overrides_the_default_switches_under_any_name(prompter):
    off = prompter("deepseek", thinking=False, effort_table="preview")
    glm = prompter("glm", "{{ reasoning_effort }}", reasoning_effort="high")

    assert not render(off).thinking
    assert render(off, kwargs={"enable_thinking": True}).thinking
    assert "Absolute maximum" in render(off, reasoning_effort="max").text
    assert [render(glm, kwargs={"thinking": on}).text for on in (None, True, False)] == ["high", "high", "low"]


@pytest.mark.parametrize("defaults", [{"thinking": "yes"}, {"chat_template": "a"}])
def test_bad_defaults_stop_the_start(prompter, defaults):
    with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
        prompter("deepseek", **defaults)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_final_message_can_be_continued(prompter, family):
    def continued(reply):
        return render(prompter(family), [HI, reply], continue_final_message=True)

    content, reasoning = continued(says("assistant", "It is ")), continued(says("assistant", None, reasoning="Let me"))

    assert (content.text[-6:], content.thinking) == ("It is ", False)
    assert (reasoning.text[-6:], reasoning.thinking) == ("Let me", family in RELEASES)
    if family == "deepseek":
        assert continued(says("assistant", "<think>Let me")) == reasoning


def test_tool_choice_resolves_to_what_the_reply_may_be():
    find, now = Tool("find", SKU), Tool("now", {}, strict=True)

    def expected(choice, **fields):
        return body_of(tools=[FIND, NOW], tool_choice=choice, **fields).expected(False, None)

    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("now"), named("now")]}}

    assert body_of(tools=[]).expected(True, SKU) == Expected(thinking=True, content_schema=SKU)
    declared = partial(Expected, declared=True)
    assert expected("none") == declared()
    assert expected(None) == expected("auto") == declared(tools=(find, now))
    assert expected("required", parallel_tool_calls=False) == declared(
        tools=(find, now), must_call=True, parallel=False
    )
    assert expected(named("find")) == declared(tools=(find,), must_call=True, parallel=False)
    assert expected(allowed("auto")) == declared(tools=(now,))
    assert expected(allowed("required")) == declared(tools=(now,), must_call=True)


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


ARGUMENTS = "messages[0].tool_calls[0].function.arguments"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"function_call": "auto"}, "function_call"),
        ({"messages": [says("function", "a", name="f")]}, "messages[0].role"),
        ({"messages": [says("assistant", None, function_call={"name": "f"})]}, "messages[0].function_call"),
        ({"messages": [says("assistant", None, audio={"id": "a"})]}, "messages[0].audio"),
        ({"messages": [says("user", None, tool_calls=[])]}, "messages[0].content"),
        ({"messages": [says("user", [{"type": "file", "file": {}}])]}, "messages[0].content[0]"),
        ({"messages": [says("user", "a", reasoning="b")]}, "messages[0].reasoning"),
        ({"messages": [says("assistant", "a", reasoning="b", reasoning_content="c")]}, "messages[0].reasoning"),
        ({"messages": [says("tool", "a")]}, "messages[0].tool_call_id"),
        ({"messages": [calls({"id": "a", "type": "custom"})]}, "messages[0].tool_calls[0].type"),
        ({"messages": [calls({"id": "a"})]}, "messages[0].tool_calls[0].function"),
        ({"messages": [calls(call("f", nested(100)))]}, ARGUMENTS),
        ({"messages": [calls(call("f", '{"a":' * 10_000))]}, ARGUMENTS),
        ({"messages": [calls(call("f", {"a": [0] * chat_schema.MAX_JSON_VALUES}))]}, ARGUMENTS),
        ({"messages": [HI] * (chat_schema.MAX_MESSAGES + 1)}, "messages"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "f"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [tool("")]}, "tools[0].function.name"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name"),
        ({"tools": [tool("a" * 257)]}, "tools[0].function.name"),
        ({"tools": [tool(), tool()]}, "tools[1].function.name"),
        ({"tools": [tool(parameters=[])]}, "tools[0].function.parameters"),
        ({"tools": [tool(parameters=nested(100))]}, "tools[0].function.parameters"),
        ({"tools": [tool(description="a" * chat_schema.MAX_TOOL_BYTES)]}, "tools[0].function"),
        ({"tools": [tool(f"f{index}", description="a" * 2**17) for index in range(33)]}, "tools"),
        ({"tools": [tool(f"f{index}") for index in range(chat_schema.MAX_TOOLS + 1)]}, "tools"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tool_choice": "any", "tools": [FIND]}, "tool_choice"),
        ({"tool_choice": named("now"), "tools": [FIND]}, "tool_choice"),
        ({"tool_choice": {"type": "custom"}, "tools": [FIND]}, "tool_choice.type"),
        ({"tool_choice": {"type": "allowed_tools"}, "tools": [FIND]}, "tool_choice.allowed_tools"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"kwargs": {"reasoning_effort": []}}, "chat_template_kwargs.reasoning_effort"),
        ({"kwargs": {"thinking_mode": {}}}, "chat_template_kwargs.thinking_mode"),
        ({"kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking"),
        ({"kwargs": {"effort_table": []}}, "chat_template_kwargs.effort_table"),
        ({"kwargs": {"tools": [1]}}, "chat_template_kwargs"),
        ({"kwargs": {"eos_token": "a"}}, "chat_template_kwargs"),
        ({"kwargs": {"response_format": nested(100)}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"continue_final_message": True, "messages": LOOP[:2]}, "continue_final_message"),
    ],
)
def test_a_refusal_names_the_field(prompter, fields, param):
    with pytest.raises(ApiError) as refusal:
        render(prompter("deepseek"), **fields)

    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert param.split(".")[0] in str(refusal.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_messages_in_any_order_render_or_get_a_400(prompter, family):
    pool = [*LOOP, says("system", ""), says("assistant", "<think>"), says("user", []), result("{}", "lost")]
    pool += [calls(call("", text)) for text in ("null", "[1]", '{"items": 1e999}', '{"a": "\\ud800"}', '{"items": 1}')]
    chance, subject = random.Random(0), prompter(family)
    for _ in range(150):
        messages = chance.choices(pool, k=chance.randint(1, 5))
        fields = {"tools": chance.choice([[], [NOW]]), "continue_final_message": chance.random() < 0.3}
        try:
            render(subject, messages, **fields).text.encode()
        except ApiError as error:
            assert error.status == 400


@pytest.mark.parametrize("family", FAMILIES)
def test_thousands_of_calls_and_hundreds_of_tools_render_quickly(prompter, family):
    ids = [str(index) for index in range(2000)]
    messages = [HI, calls(*(call("f", "{}", id) for id in ids)), *(result("a", id) for id in reversed(ids))]
    subject, body = prompter(family), body_of(messages, tools=[tool(id, parameters=SKU) for id in ids[:500]])

    start = time.process_time()
    subject.render(body)

    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ({"model_type": "glm5_next"}, "glm"),
        ({"model_type": "minimax_m3_vl"}, "minimax"),
        ({"architectures": ["MiniMaxM3SparseForCausalLM"]}, "minimax"),
        ({"model_type": "deepseek_ref"}, "deepseek"),
        ({"model_type": "granitemoe"}, "granite"),
        ({"model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"]}, "plain"),
        ({"model_type": "llama", "architectures": None}, "plain"),
        ([], "plain"),
    ],
)
def test_the_family_comes_from_the_config(tmp_path, config, family):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")

    assert family_of(tmp_path, "some/model") == family


def test_a_preset_has_a_family_without_any_files():
    assert (family_of(None, "glm-5.3-flash"), family_of(None, "other")) == ("glm", "plain")


def test_a_given_template_replaces_the_checkpoints():
    tokenizer = Tokenizer.load(fetch_metadata(DOWNLOADS["plain"]), "\N{BYTE ORDER MARK}" + ECHO)

    assert render(Prompter(tokenizer, "plain")).text == "[user]Hi"


@pytest.mark.parametrize("template", ["{% fro m in messages %}", "{{ messages | nonsense }}", " "])
def test_a_broken_template_stops_the_start(folder, template):
    with pytest.raises(StartupError, match="--chat-template"):
        Tokenizer.load(folder, template)
