import datetime
import json
import keyword
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.text.replies import parse_reply
from data.text.template import Template, builtin_template
from tests.data.support import assistant, call, json_values, published, quick, user

PIECES = ["<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>", "<think>", "</think>", "```"]
PIECES += [
    "<|thought_start|>",
    "<|thought_end|>",
    "<|python_tag|>",
    '{"name": "f", "parameters": ',
    "f(a=",
    *("<function=f>", "<parameter=a>", "<arg_key>", "<|tool_call>call:f", '<|"|>', "[TOOL_CALLS]", "<function_calls>"),
    *"{}[]()\"'\\,1",
]
markup = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12).map("".join)
names = st.sampled_from(keyword.kwlist) | st.text("abé_.-1", min_size=1, max_size=6)
calls = st.builds(call, names, st.dictionaries(names, json_values | markup, max_size=3))


def python(source):
    return f"<|tool_call_start|>\n```python\n{source}\n```\n<|tool_call_end|>\n"


def functions(message):
    found = [each["function"] for each in message.get("tool_calls", ())]
    return [call(function["name"], json.loads(function["arguments"])) for function in found]


@pytest.mark.parametrize("name", ["chatml", "qwen3", "llama3_1", "minicpm3"])
def test_any_rendered_call_is_parsed_back(name, request):
    if name == "minicpm3":
        source = (request.getfixturevalue("shared") / "spec/minicpm3.chat_template.jinja").read_text()
    else:
        source = builtin_template(name, adds_bos=False) if name == "chatml" else published(name)
    template = Template(source, {}, datetime.date.today())
    prompt = template.render([user("Q")], [], generation_prompt=True)
    is_bare = name == "llama3_1"
    key = "thought" if name == "minicpm3" else "reasoning_content"

    @quick
    @given(st.lists(calls, min_size=1, max_size=1 if is_bare else 3), st.booleans(), st.booleans())
    def check(made, speaks, thinks):
        message = assistant("Wait." * (speaks and not is_bare), **{key: "Hm."} if thinks and not is_bare else {})
        text = template.render([user("Q"), message | {"tool_calls": made}], []).removeprefix(prompt)
        parsed = parse_reply(text[: text.rindex("<|")])
        assert functions(parsed) == made
        assert parsed == message | {"tool_calls": parsed["tool_calls"]}

    check()


@pytest.mark.parametrize(
    ("name", "stop", "thinks"),
    [
        ("qwen3_5_think", "<|im_end|>", True),
        ("gemma4", "<|tool_response>", True),
        ("glm4moe", "<|observation|>", True),
        ("glm4_7", "<|observation|>", True),
        ("mistral_medium_3_5", "</s>", True),
        ("olmo3_instruct", "</s>", False),
    ],
)
def test_the_calls_and_thoughts_of_each_family_are_parsed_back(name, stop, thinks):
    """Some forms do not quote strings, so these spell no other value."""
    variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
    template = Template(published(name), variables, datetime.date.today())
    prompt = template.render([user("Q")], [], generation_prompt=True)
    words, keys = st.text('ab é,:"{}', max_size=6).map("w{}.".format), st.text("ab_", min_size=1, max_size=3)
    plain = words | st.integers(-9, 9) | st.booleans() | st.just(2.5)
    arguments = st.dictionaries(keys, plain | st.lists(plain, max_size=2) | st.dictionaries(keys, plain), max_size=3)

    @quick
    @given(st.lists(st.builds(call, st.just("get_time"), arguments), min_size=1, max_size=3))
    def check(made):
        message = assistant("", **{"reasoning_content": "Hm."} if thinks else {})
        text = template.render([user("Q"), message | {"tool_calls": made}], []).removeprefix(prompt)
        parsed = parse_reply(text.partition(stop)[0].partition("<|im_end|>")[0])
        assert functions(parsed) == made
        assert parsed == message | {"tool_calls": parsed["tool_calls"]}

    check()


@pytest.mark.parametrize("made", [[], [call("get_time", {"zone": "é", "hours": [1, None]})]])
def test_the_channels_of_gpt_oss_are_parsed_back(made):
    template = Template(published("gptoss"), {}, datetime.date.today())
    prompt = template.render([user("Q")], [], generation_prompt=True)
    message = assistant("" if made else "Yes.", thinking="Hm.") | ({"tool_calls": made} if made else {})
    text = template.render([user("Q"), message], []).removeprefix(prompt)
    parsed = parse_reply(text[: text.rindex("<|")])
    assert (parsed["content"], parsed["reasoning_content"], functions(parsed)) == (message["content"], "Hm.", made)


@quick
@given(names, st.dictionaries(names, json_values | markup, max_size=3), st.sampled_from([repr, json.dumps]))
def test_values_may_be_spelled_as_python_or_json(name, arguments, spell):
    source = f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"
    assert functions(parse_reply(python(source))) == [call(name, arguments)]


def test_the_message_has_openais_form():
    assert parse_reply("<|thought_start|>\nHm.\n<|thought_end|>\n" + python("a.b(from=(1, 2,))") + "Wait.") == {
        "role": "assistant",
        "content": "Wait.",
        "thought": "Hm.",
        "tool_calls": [call("a.b", '{"from": [1, 2]}', id="call00000")],
    }


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_reasoning_may_have_been_opened_by_the_prompt(opening):
    assert parse_reply(f"{opening}Hm.\n</think>\n\nYes.") == assistant("Yes.", reasoning_content="Hm.")


@pytest.mark.parametrize(
    "text",
    [
        " Just words.\n",
        '{"name": "Ada", "born": 1815}',
        '{"name": "f", "parameters": {}} is how to call it',
        '<tool_call>{"name": "f", "arguments": {"a": </tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        "<tool_call>[]</tool_call>",
        *map(python, ["", "f(1)", "f(a=b)", "f(a=9**9**9)", "f(a=print('run'))", "f(a=f'{1}')", "f(a=1e999)"]),
    ],
)
def test_what_does_not_parse_stays_content(text):
    assert parse_reply(text) == assistant(text)


@quick
@given(markup)
def test_any_text_gives_a_message_that_json_can_hold(text):
    message = parse_reply(text)
    assert json.loads(json.dumps(message, allow_nan=False)) == message
    assert len(message["content"]) <= len(text)


STARTS = [
    "<tool_call>",
    "<|tool_call_start|>f(a='",
    "<tool_call><function=f><parameter=a>",
    '<|tool_call>call:f{a:<|"|>',
]


@pytest.mark.parametrize("start", ["", "<|tool_call_start|>", "<|tool_call_start|>f(a=", *STARTS])
@pytest.mark.parametrize("piece", ["[", "1", " ", "a", "'", '"""\\', '<tool_call>"', *STARTS[1:]])
def test_a_long_repetition_is_read_quickly(start, piece):
    text, began = start + piece * 30_000, time.process_time()
    assert parse_reply(text) == assistant(text)
    assert time.process_time() - began < 1
