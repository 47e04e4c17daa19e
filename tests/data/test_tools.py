import itertools
import json

import pytest

from data.errors import DataError
from tests.data.support import (
    TIME,
    TOOL_CHAT,
    TOOLS,
    WEATHER,
    assistant,
    call,
    calling,
    chat,
    plain,
    published,
    reply,
    texts,
    told,
    tool,
    trained,
    user,
    with_template,
)


def test_calls_and_answers_are_targets_and_replies_are_not(build, letters):
    assert trained(build([chat(*TOOL_CHAT, tools=TOOLS)]), letters) == [
        [
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich <b>"}}\n</tool_call><|im_end|>',
            "Yes.<|im_end|>",
        ]
    ]


def test_spellings_of_one_call_give_the_same_ids(build):
    turns = [
        calling(TIME),
        calling(call("time", '{"zone":2}')),
        assistant(None, tool_calls=[TIME["function"]]),
        {"role": "assistant", "function_call": TIME["function"]},
        {"from": "function_call", "value": json.dumps(TIME["function"])},
        calling({"name": "time", "args": {"zone": 2}}),
    ]
    records = [chat(user("Q"), turn, tools=TOOLS) for turn in turns]
    records.append(chat(user("Q"), turns[0], tools=json.dumps([each["function"] for each in TOOLS])))
    first, *rest = plain(build(records))
    assert rest == [first] * 6


def test_one_observation_may_list_the_results_of_parallel_calls(build):
    asked = [user("Q"), calling(WEATHER, TIME)]
    listed, apart = chat(*asked, reply('["wet", {"hour": 12}]')), chat(*asked, reply("wet"), reply({"hour": 12}))
    assert plain(build([listed])) == plain(build([apart]))


@pytest.mark.parametrize("result", [[{"type": "file", "name": "a.py"}], [{"type": "text", "text": "Hi", "x": 3}]])
def test_results_that_have_a_type_are_not_content_parts(result, build, letters):
    assert json.dumps(result) in texts(build([chat(user("Q"), calling(TIME), reply(result))]), letters)[0]


def test_a_tools_name_in_the_prose_does_not_stand_for_its_call(build, tmp_path):
    calls_apart = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{{ m.tool_calls if m.tool_calls }}{% endfor %}"
    )
    record = chat(user("Q"), assistant("I check the weather", tool_calls=[WEATHER]))
    with pytest.raises(DataError, match="does not write a call"):
        build([record], with_template(tmp_path, calls_apart))


def test_no_calls_is_the_same_as_no_key(build):
    first, *rest = plain(
        build([chat(user("Q"), assistant("A", **more)) for more in ({}, {"tool_calls": []}, {"tool_calls": None})])
    )
    assert rest == [first] * 2


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_replies_in_any_order_follow_their_calls(key, build, letters):
    calls = calling(*(call(name, {}, id=name) for name in "abcd"))
    orders = itertools.permutations(reply(name.upper(), **{key: name}) for name in "abcd")
    [text] = set(texts(build([chat(user("Q"), calls, *order, assistant("Z")) for order in orders]), letters))
    assert [letter for letter in text if letter.isupper()] == list("QABCDZ")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat(user("Q"), reply("R"), assistant("A")), "no call comes before"),
        (chat(user("Q"), calling(TIME), assistant("A")), "call has no reply"),
        (chat(user("Q"), calling(TIME), reply("R"), reply("R")), "reply has no call"),
        (chat(user("Q"), calling(TIME | {"id": "1"}), reply("R", tool_call_id="2")), "names '2'"),
        (chat(user("Q"), calling(call("time", "{zone: 2}"))), "arguments of 'time' is not valid JSON"),
        (chat(user("Q"), calling({"name": "time", "Arguments": {"zone": 2}})), "'Arguments' but no arguments"),
        (chat(user("Q"), calling(call("", {}))), "call has no name"),
        (chat(user("Q"), assistant("A"), tools=[{"description": "x"}]), "tool has no name"),
        (chat(user("Q", tool_calls=[TIME]), assistant("A")), "only the assistant"),
    ],
)
def test_bad_tool_use_names_its_line(record, cause, build):
    with pytest.raises(DataError, match=f"jsonl:2: .*{cause}"):
        build([chat(*TOOL_CHAT), record])


@pytest.mark.parametrize(
    ("tools", "cause"), [([tool("weather", city="str")], "invalid JSON Schema"), (TOOLS[1:], "not offered")]
)
def test_check_tools(tools, cause, build):
    assert cause in told(build([chat(*TOOL_CHAT[:2], TOOL_CHAT[2] | {"weight": 0}, *TOOL_CHAT[3:], tools=tools)]))[0]
    with pytest.raises(DataError, match=f"jsonl:1: .*{cause}"):
        build([chat(*TOOL_CHAT, tools=tools)], check_tools="strict")


@pytest.mark.parametrize("name", ["llama3", "smollm2"])
def test_a_template_that_ignores_tools_is_an_error_that_cannot_be_skipped(name, build, tmp_path):
    with pytest.raises(DataError, match=r"does not render this example's tools.*llama3 or chatml"):
        build([chat(*TOOL_CHAT, tools=TOOLS)], with_template(tmp_path, published(name)), on_error="skip")


def test_a_second_call_is_never_lost(build, tmp_path):
    first_only = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls[0] if m.tool_calls }}</s>{% endfor %}"
    )
    with pytest.raises(DataError, match=r"jsonl:1: a turn has 2 tool calls"):
        build([chat(user("Q"), calling(WEATHER, TIME))], with_template(tmp_path, first_only))
