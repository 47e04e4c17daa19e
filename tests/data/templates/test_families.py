"""Templates that do not simply write each message between a header and a closing token."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.errors import DataError
from data.sources.asking import prompt_ids
from tests.data.support import (
    TIME,
    TOOL_CHAT,
    TOOLS,
    WEATHER,
    assistant,
    calling,
    chat,
    drafted,
    published,
    quick,
    reply,
    system,
    thinks,
    user,
    with_template,
)
from train.inputs.stop_tokens import stop_ids

HARBOUR = [system("Answer as a harbour master."), user("Is the ferry late?"), assistant("Yes, by an hour.")]
TWO_EXCHANGES = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


def own(name):
    return (Path(__file__).parent / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture
def mistral(tmp_path):
    return with_template(tmp_path, own("last_question"))


@pytest.mark.parametrize("loss_on", ["assistant", "all"])
def test_mistrals_system_prompt_joins_the_question_as_at_inference(loss_on, mistral):
    found, prompt = drafted(mistral, HARBOUR, loss_on=loss_on), prompt_ids(mistral, HARBOUR[:2])
    assert found.text == "<s>[INST]Answer as a harbour master.\n\nIs the ferry late?[/INST]Yes, by an hour.</s>"
    assert found.ids[: len(prompt)] == prompt
    assert found.runs == [found.text if loss_on == "all" else "Yes, by an hour.</s>"]
    assert not found.notes


def test_mistrals_earlier_answers_lack_the_system_prompt_and_so_are_trained_apart(mistral):
    messages = [system("S"), *TWO_EXCHANGES]
    found = drafted(mistral, messages)
    assert found.text == "<s>[INST]Q1[/INST]A1</s>[INST]S\n\nQ2[/INST]A2</s>"
    assert found.runs == ["A1</s>", "A2</s>"] and "one at a time" in str(found.notes)
    for remedy in ({"loss_on": "last"}, {"masked": [2]}):
        found = drafted(mistral, messages, **remedy)
        assert (found.runs, found.notes) == (["A2</s>"], {})


def test_a_joined_system_prompt_is_proved_for_each_example(tmp_path):
    shortened = own("last_question").replace("messages[0].content", "messages[0].content[:12]")
    with pytest.raises(DataError, match="leaves out the system prompt"):
        drafted(with_template(tmp_path, shortened), HARBOUR)


def test_a_message_that_vanishes_is_noted_when_every_token_is_trained(tmp_path):
    template = "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    found = drafted(with_template(tmp_path, template), HARBOUR, loss_on="all")
    assert found.notes == {"a message that the template leaves out": "message 1 (system)"}


def test_calls_get_ids_of_nine_characters_where_the_template_demands_them(mistral):
    calls = calling(WEATHER, TIME | {"id": "call00000"}, TIME | {"id": "call_7"})
    replies = [reply("1"), reply("2", tool_call_id="call00000"), reply("3", tool_call_id="call_7")]
    found = drafted(mistral, [system("S"), user("Q"), calls, *replies, assistant("A")], TOOLS)
    ids = ["call00001", "call00000", "call00002"]
    written = [each["function"] | {"id": made} for each, made in zip([WEATHER, TIME, TIME], ids, strict=True)]
    assert found.runs == [f"[TOOL_CALLS]{''.join(json.dumps(w, ensure_ascii=False) for w in written)}</s>", "A</s>"]
    assert all(f'{{"content": {number}, "call_id": "{made}"}}' in found.text for number, made in enumerate(ids, 1))
    assert "[/AVAILABLE_TOOLS][INST]S\n\nQ[/INST]" in found.text


def test_a_template_that_needs_tools_is_probed_with_tools(tmp_path):
    found = drafted(with_template(tmp_path, own("tools_only")), TOOL_CHAT, TOOLS)
    call = json.dumps(WEATHER["function"], ensure_ascii=False)
    assert found.runs == [f"<tool_call>{call}</tool_call><|im_end|>", "Yes.<|im_end|>"]


def test_gpt_oss_trains_its_channels_and_never_stops_after_reasoning(tmp_path):
    tokenizer = with_template(tmp_path, published("gptoss"))
    analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    found = drafted(tokenizer, [*TWO_EXCHANGES[:3], thinks(assistant("A2"), "Hm.")])
    assert found.runs == ["<|channel|>final<|message|>A1<|end|>", f"{analysis}<|channel|>final<|message|>A2<|return|>"]
    assert found.stops == ["<|return|>"]
    found = drafted(tokenizer, [user("Q"), thinks(calling(TIME), "Hm.")], TOOLS)
    assert found.runs == [f'{analysis} to=functions.time<|channel|>commentary json<|message|>{{"zone": 2}}<|call|>']
    assert found.stops == ["<|call|>"]
    found = drafted(tokenizer, [user("Q"), assistant("A1"), thinks(assistant(""), "Hm.")], masked=[1])
    assert found.runs == [f"{analysis}<|channel|>final<|message|><|return|>"]


def test_glm_ends_a_turn_with_the_next_roles_token_and_the_export_stops_there(build, tmp_path):
    tokenizer = with_template(tmp_path, published("glm4_7"), template_vars={"enable_thinking": False})
    found = drafted(tokenizer, [*TWO_EXCHANGES[:2], system("S"), *TWO_EXCHANGES[2:]])
    assert found.runs == ["A1<|system|>", "A2<|user|>"]
    assert drafted(tokenizer, TWO_EXCHANGES[:3]).text.endswith("Q2")
    corpus = build([chat(*TOOL_CHAT, tools=TOOLS), chat(*TOOL_CHAT[:3], tools=TOOLS)], tokenizer)
    assert [tokenizer.token(stop) for stop in corpus.stop_ids] == ["<|observation|>", "<|user|>"]
    assert [tokenizer.token(stop) for stop in stop_ids(tokenizer, [])] == ["<|user|>", "</s>"]
    with pytest.raises(DataError, match="does not keep message 2 in a turn of its own"):
        drafted(tokenizer, [user("Q"), assistant("A1"), assistant("A2"), user("Q"), assistant("A3")])


def test_gemma4_writes_the_text_beside_a_call_after_the_reply(tmp_path):
    tokenizer = with_template(tmp_path, published("gemma4_v5"))
    messages = [user("Q"), assistant("I look.", tool_calls=[TIME]), reply("noon"), assistant("Noon.")]
    call = "<|tool_call>call:time{zone:2}<tool_call|><|tool_response>"
    found = drafted(tokenizer, messages, TOOLS)
    assert (found.runs, found.stops) == ([call, "I look.Noon.<turn|>"], ["<|tool_response>", "<turn|>"])
    assert list(found.notes) == ["text beside a call, which the template writes after the tool's reply"]
    assert drafted(tokenizer, messages, TOOLS, masked=[1]).runs == ["Noon.<turn|>"]
    assert drafted(tokenizer, messages[:3], TOOLS, loss_on="last").runs == [call, "I look.<turn|>"]


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "gemma4_v5", "qwen3_instruct_2507", "glm4moe"])
@pytest.mark.parametrize("results", [("wet", ""), ("", ""), ("", "noon")], ids=str)
def test_an_empty_reply_among_several_changes_no_target(name, results, tmp_path):
    tokenizer = with_template(tmp_path, published(name))

    def trained(first, second):
        calls = assistant("I look.", tool_calls=[WEATHER, TIME])
        return drafted(tokenizer, [user("Q"), calls, reply(first), reply(second), assistant("A")], TOOLS).runs

    assert trained(*results) == trained("wet", "noon")


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "gemma4_v5", "last_question", "tools_only"])
def test_whatever_the_messages_spell_only_the_assistants_words_are_trained(name, tmp_path):
    tokenizer = with_template(tmp_path, own(name) if name in ("last_question", "tools_only") else published(name))
    edges = ["<|end|>", "<|start|>assistant", "<|user|>", "<|assistant|>", "<|observation|>", "<turn|>", "</s>"]
    edges += ["<|turn>model\n", "<|tool_response>", "[/INST]", "<|im_end|>", "<|im_start|>assistant\n", " ", "\n"]
    noise = st.lists(st.sampled_from(edges), max_size=3).map("".join)

    @quick
    @given(st.lists(st.tuples(noise, st.booleans()), min_size=1, max_size=3), st.booleans())
    def check(exchanges, has_system):
        messages = [system("Ж")] * has_system
        for spelled, calls in exchanges:
            used = [calling(TIME), reply(f"Ж{spelled}Ж")] * calls
            messages += [user(f"Ж{spelled}Ж"), *used, assistant(f"Ю{spelled}Ю")]
        runs = drafted(tokenizer, messages, TOOLS).runs
        assert len(runs) == sum(message["role"] == "assistant" for message in messages)
        assert ("".join(runs).count("Ю"), "".join(runs).count("Ж")) == (2 * len(exchanges), 0)

    check()
