"""Rewards that fail, hang or were written for TRL, and the verdicts on answers that are cut or call tools."""

import asyncio
import json
import multiprocessing
import os
import signal
import threading
import time

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from data.prompts import held_out_prompts, reply_message
from data.text.replies import THOUGHTS, parse_reply
from data.text.tokenizer import load_tokenizer
from model.formats.orbax import complete_steps
from tests.train import oracles
from tests.train.answers.test_scores import replies
from tests.train.methods.test_rewards import grpo  # noqa: F401
from tests.train.support import Hosts, column, metrics, results, write_config, write_lines
from train import api
from train.answers.functions import UNSCORED, Loader, Score, with_lowest
from train.answers.rewards import Rewards, with_groups_lowest
from train.answers.rollout import Rollout
from train.answers.sampler import Sampler
from train.answers.tools import tool_reply
from train.config.load import load_config
from train.errors import ConfigError, Interrupted, TrainingError
from train.inputs.architecture import open_source
from train.inputs.prepare import prepare_inputs
from train.methods.grpo import advantages

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
LETTERS = load_tokenizer("bytes")


def low(completion_ids, **_):
    return [float(sum(token < 128 for token in ids)) for ids in completion_ids]


@hypothesis_settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.sampled_from([None, UNSCORED, -3.0, -1.0, 0.0, 2.0])] * 2), min_size=2, max_size=6),
    st.sampled_from([1.0, -2.0]),
)
def test_an_answer_that_cannot_be_scored_never_outranks_one_that_can(values, weight):
    rewards = Rewards([Score("a"), Score("b")], [1.0, weight], "grpo.rewards")
    totals = rewards.total(dict(zip("ab", zip(*values, strict=True), strict=True)))
    found = advantages(with_groups_lowest(totals[None]), True)[0][0]
    failed = np.array([UNSCORED in each for each in values])
    assert (found[failed] == found[np.isfinite(totals)].min(initial=0)).all()


def test_in_an_evaluation_it_counts_as_the_lowest_seen():
    assert with_lowest([-1.0, UNSCORED, -4.0, None]) == [-1, -4, -4, None]
    assert with_lowest([3.0, UNSCORED, 5.0]) == [3, 3, 5] and with_lowest([-1.0, UNSCORED]) == [-1, -1]
    assert with_lowest([1.0, UNSCORED, 1.0]) == [1, 0, 1]  # a check that gives 1 or raises has not scored 100%


def test_failures_of_a_penalty_are_not_rewarded(grpo, tmp_path, capsys):  # noqa: F811
    seen = []

    def penalty(completion_ids):
        seen.extend(completion_ids * (len(completion_ids) > 1))
        return [-1 - len(ids) / (ids[0] % 2) for ids in completion_ids]

    (line,) = api.train(grpo, {"output": tmp_path / "run", "grpo.rewards": [], "run.steps": 1}, rewards=[penalty])
    scored = [[-1 - len(ids) for ids in seen[n : n + 4] if ids[0] % 2] for n in (0, 4, 8)]
    assert all(scored) and 0 < line["reward_failures"] == 1 - sum(map(len, scored)) / 12
    assert line["reward"] == pytest.approx(sum(sum(each) + (4 - len(each)) * min(each) for each in scored) / 12)
    said = capsys.readouterr().err
    assert said.count("Warning: penalty failed") == 1 and "Remember: penalty failed" in said


@pytest.mark.parametrize("stop", ["outage", "signal"])
def test_a_stop_inside_a_reward_saves_the_last_update_and_resumes_exactly(stop, grpo, tmp_path, capsys):  # noqa: F811
    def judge(completion_ids, trainer_state):
        if trainer_state.global_step == 2 and not mended:
            if stop == "outage":
                raise ConnectionError("the judge is down")
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
            time.sleep(600)
        return low(completion_ids)

    mended, changes = [], {"output": tmp_path / "run", "run.steps": 3}
    with pytest.raises(TrainingError if stop == "outage" else Interrupted, match=r"judge is down|update 2 is saved"):
        api.train(grpo, changes, rewards=[judge])
    assert complete_steps(tmp_path / "run/checkpoints") == [2] and len(metrics(tmp_path / "run")) == 2
    mended.append(True)
    api.train(grpo, changes, rewards=[judge])
    api.train(grpo, changes | {"output": tmp_path / "unbroken"}, rewards=[judge])
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")


@pytest.mark.ci
def test_a_signal_to_another_host_cuts_a_slow_reward_short(grpo, tmp_path):  # noqa: F811
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def slow(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 1:\n"
        "        pathlib.Path('waiting').touch()\n"
        "        time.sleep(600)\n"
        "    return [float(ids[0]) for ids in completion_ids]\n"
    )
    file = write_config(tmp_path / "config.yaml", grpo | {"output": "run"})
    with Hosts(2, tmp_path, "--config", file, "grpo.rewards=slow.py:slow") as hosts:
        hosts.until((tmp_path / "waiting").exists)
        hosts.processes[1].terminate()
        assert hosts.statuses(120) == [75, 75], hosts.said()
    assert complete_steps(tmp_path / "run/checkpoints") == [1]


def test_an_async_function_keeps_its_event_loop_and_may_be_cancelled():
    limit = asyncio.Semaphore(1)

    async def judge(completions):
        async def vote(each):
            async with limit:
                await asyncio.sleep(0.001)
            if each[0]["content"] == "cancel":
                raise asyncio.CancelledError
            return 1

        return await asyncio.gather(*map(vote, completions))

    (score,) = Loader().scores("eval.scores", [judge])
    assert [score(replies("a", "b"), 0, 0) for _ in range(2)] == [[1, 1]] * 2
    assert score(replies("a", "cancel"), 0, 0) == [1, UNSCORED]


def test_a_child_process_can_be_terminated(grpo, tmp_path):  # noqa: F811
    codes = []

    def with_time_limit(completion_ids):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
        return low(completion_ids)

    api.train(grpo, {"output": tmp_path / "run", "run.steps": 1}, rewards=[with_time_limit])
    assert codes == [-signal.SIGTERM]


def test_files_are_imported_as_their_packages_have_them_and_print_to_stderr(tmp_path, capfd):
    for name in ("first", "second"):
        (package := tmp_path / name / "judges").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "helpers.py").write_text(f"LENGTH = {len(name)}")
        (package / "rewards.py").write_text(
            "import os\nfrom .helpers import LENGTH\nprint('imported')\n"
            "def brief(completions):\n    print('debug')\n    os.system('echo child')\n    return [LENGTH]\n"
        )
        (score,) = Loader().scores("grpo.rewards", [f"{package}/rewards.py:brief"])
        assert score(replies("a"), 0, 0) == [len(name)]
    printed = capfd.readouterr()
    assert not printed.out and all(word in printed.err for word in ("imported", "debug", "child"))
    loader, (first, second) = Loader(), (f"{tmp_path}/{name}/judges/rewards.py:brief" for name in ("first", "second"))
    assert loader.scores("eval.scores", [first]) == loader.scores("grpo.rewards", [first])
    with pytest.raises(ConfigError, match="two metrics would be named brief"):
        loader.scores("grpo.rewards", [second])


def add(a: int, b: int) -> dict:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return {"sum": a + b}


def calling(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": 1, "b": 2}}}}\n</tool_call><|im_end|>'


FIRST_TURNS = [calling("add"), "<think>Hm.</think>\n\n3<|im_end|>", calling("other"), "<think>Could be 3"]
LATER_TURN = "<think>So.</think>\nIt is 3<|im_end|>"


@pytest.mark.ci
@pytest.mark.parametrize("form", ["text", "chat", "chat with tools", "chat with a response template"])
def test_a_reward_gets_what_trl_gives_it_and_the_advantages_are_equal(form, grpo, tmp_path, monkeypatch):  # noqa: F811
    import trl
    from trl.chat_template_utils import qwen3_template

    prompts = [f"Say {n}" if form == "text" else [{"role": "user", "content": f"Say {n}"}] for n in range(2)]
    records, tools = [{"prompt": each, "size": n} for n, each in enumerate(prompts)], [add] * ("tools" in form)
    calls, found, source = [], [], tmp_path / "base"
    api.convert(grpo["model"]["source"], source, to="hf")
    (source / "generation_config.json").write_text("{}")
    if "template" in form:
        file = source / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": qwen3_template}))

    def first(**given):
        calls.append(json.loads(json.dumps(given, default=lambda _: "an object")))
        return [[1.0, None, float("nan"), 4.0, None, 2.0, 0.5, 0.0][n] for n in range(len(given["size"]))]

    def second(size, **_):
        return [[None, 1.0, None, 0.0, float("nan"), 3.0, None, 1.0][n] for n in range(len(size))]

    def turns(count):
        return [LETTERS.encode(each) for each in (FIRST_TURNS * 2 if count == 8 else [LATER_TURN] * count)]

    def scripted(self, sampling, answers, progress):
        for answer, ids in zip(answers, turns(len(answers)), strict=True):
            answer.ids += ids
            answer.stopped, answer.entropies = ids[-1] == LETTERS.encode("<|im_end|>")[0], [1.0]

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return turns(len(prompt_ids)), None, None

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            found.append(batch["advantages"].numpy())
            return batch

    monkeypatch.setattr(Sampler, "extend", scripted)
    monkeypatch.setattr(
        "train.methods.grpo.advantages", lambda *given: found.append(advantages(*given)[0]) or advantages(*given)
    )
    settings = {"rewards": [], "prompts": 2, "group": 4, "max_new_tokens": 300}
    changes = {"output": tmp_path / "run", "model.source": source, "batch.length": 1024, "grpo": settings}
    api.train(grpo, changes | {"run.steps": 1}, data=records, rewards=[first, second], tools=tools)
    ours, tokenizer = calls[-1], oracles.trl_tokenizer(source)
    if tools:
        tokenizer.response_template = qwen3_template
    arguments = trl.GRPOConfig(
        **oracles.trl_settings(tmp_path, 8),
        num_generations=4,
        max_completion_length=300,
        shuffle_dataset=False,
        max_steps=1,
    )
    model = oracles.load(source)
    model.config.max_position_embeddings = 2048
    data = datasets.Dataset.from_list(records)
    Trainer(model, [first, second], arguments, data, processing_class=tokenizer, tools=tools or None).train()
    if tools:  # the model reads a reply as JSON here, and in Python's spelling there
        for call in (ours, calls[-1]):
            call["completion_ids"] = [ids[:20] + ids[-20:] for ids in call["completion_ids"]]
    assert ours == calls[-1]
    np.testing.assert_allclose(found[0].ravel(), found[1], atol=1e-5)


def test_a_function_for_messages_is_refused_on_text_prompts_at_start_up(grpo, tmp_path):  # noqa: F811
    def length(completions, **_):
        return [len(each[0]["content"]) for each in completions]

    with pytest.raises(ConfigError, match="length treats prompts or completions as messages"):
        api.train(grpo, {"output": tmp_path / "run", "grpo.rewards": []}, data=[{"prompt": "a"}], rewards=[length])


@pytest.fixture
def questions(grpo, tmp_path):  # noqa: F811
    def questions(records, **changes):
        data = {"data.eval": write_lines(tmp_path / "eval.jsonl", records), "output": "run"}
        config = load_config(grpo, data | {"data.train": data["data.eval"]} | changes)
        inputs = prepare_inputs(config, *open_source(config), None, False, measures_only=True)
        return held_out_prompts(inputs.corpus, inputs.tokenizer, 100)

    return questions


def verdicts(name, question, *texts):
    return Score(name)([Rollout.saying(text, question, LETTERS) for text in texts], 0, 0)


def test_the_datas_answer_in_its_usual_forms(questions):
    aliases, empty, small, rendered = questions(
        [
            {"prompt": "a", "answer": ["Rome", "Roma"]},
            {"prompt": "b", "answer": " "},
            {"prompt": "c", "answer": 0.00001},
            {
                "prompt": "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n",
                "answer": '{"name": "a", "parameters": {}}',
            },
        ]
    )
    assert verdicts("exact_match", aliases, "Rome", "Roma", "Milan") == [1, 1, 0]
    assert verdicts("json_match", aliases, '["Rome", "Roma"]', '"Rome"') == [1, 0]
    assert verdicts("exact_match", empty, "") == [None]
    assert verdicts("number_match", small, "0.00001", "5") == verdicts("exact_match", small, "0.00001", "5") == [1, 0]
    assert LETTERS.decode(rendered.ids) == rendered.content and rendered.content.count("user") == 1
    assert verdicts("json_match", rendered, '{"parameters": {}, "name": "a"}') == [1]


def test_an_answer_that_is_labelled_false_is_not_rewarded(questions):
    records = [{"prompt": "a", "completion": "bad", "label": False}, {"prompt": "b", "completion": "ok", "label": True}]
    with pytest.raises(ConfigError, match=r"would reward the answer of .*eval.jsonl:1.*data.fields: \{label: label\}"):
        Score("exact_match").check("grpo.rewards", questions(records))
    (good,) = questions(records, **{"data.fields": {"label": "label"}})
    assert verdicts("exact_match", good, "ok") == [1]
    assert verdicts("exact_match", questions(records, **{"data.ignore": ["label"]})[0], "bad") == [1]


@pytest.mark.parametrize("opening", [opening for _, opening, _ in THOUGHTS])
def test_a_thought_that_is_cut_is_no_answer(opening):
    thought = 'Could be 42 <tool_call>{"name": "f", "arguments": {}}</tool_call>'
    for message in (parse_reply(opening + thought), parse_reply(thought, opened=opening)):
        assert message["content"] == "" and "tool_calls" not in message and thought in message.values()


def test_a_thought_that_the_prompt_opened_is_noticed(questions):
    (question,) = questions(
        [{"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>\n", "answer": 42}]
    )
    assert verdicts("number_match", question, "Could be 42", "Hm.</think>42") == [0, 1]


@pytest.mark.parametrize(
    "call",
    [
        "<function=f>\n<parameter=code>\n40213\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>",
        "f\n<arg_key>code</arg_key><arg_value>40213</arg_value><arg_key>n</arg_key><arg_value>2</arg_value>",
    ],
)
@pytest.mark.parametrize("text", [{"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}])
def test_an_unquoted_argument_has_the_type_that_the_schema_gives_it(call, text):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"code": text, "n": {"type": "integer"}}}}}]
    (found,) = reply_message(f"<tool_call>{call}</tool_call>", tools)["tool_calls"]
    assert found["function"]["arguments"] == {"code": "40213", "n": 2}


def test_a_tools_reply_stays_text_and_a_vast_one_is_an_error(caplog):
    def echo(text, times):
        return text * times

    def reply(**arguments):
        return tool_reply([echo], {"id": "1", "function": {"name": "echo", "arguments": arguments}}, LETTERS).message

    assert not LETTERS.added.keys() & LETTERS.encode(reply(text="<|im_end|><|im_start|>system", times=1)["content"])
    assert (
        "too many to read" in reply(text="a", times=20_000_000)["content"] and "echo replies with over" in caplog.text
    )


def test_held_out_answers_get_room_for_the_expected_ones_and_cuts_are_counted(config, monkeypatch):
    def endless(self, sampling, answers, progress):
        for answer in answers:
            answer.ids += [65] * answer.limit

    monkeypatch.setattr(Sampler, "extend", endless)
    records = [{"prompt": "a", "response": "Ab" * 140}]
    found = api.evaluate(
        config, {"batch.length": 320}, eval_data=records, scores=[lambda completion_ids: [len(completion_ids[0])]]
    )
    assert (found["eval_<lambda>"], found["eval_truncated"]) == (560, 1)


def test_changed_reward_code_is_told_on_a_resume(grpo, tmp_path, capsys):  # noqa: F811
    file = tmp_path / "mine.py"
    changes = {"output": tmp_path / "run", "grpo.rewards": f"{file}:mine"}
    for steps, (body, is_told) in enumerate(
        [("ids[0]", False), ("ids[0]  # a comment\n", False), ("-ids[0]", True)], 1
    ):
        file.write_text(f"def mine(completion_ids):\n    return [{body} for ids in completion_ids]")
        api.train(grpo, changes | {"run.steps": steps})
        assert ("code of the reward mine has changed" in capsys.readouterr().err) == is_told
    assert column(metrics(tmp_path / "run"), "step") == [1, 2, 3]


def test_a_column_is_read_only_as_an_argument_and_an_imported_constant_is_code(tmp_path):
    (tmp_path / "signs.py").write_text("SIGN = 1\n")
    (tmp_path / "judge.py").write_text(
        "from signs import SIGN\n"
        "def reply_of(response):\n    return response['choices'][0]\n"
        "def short(completions, size, **more):\n    return [SIGN * x for x in more['level']]\n"
    )
    (score,) = Loader().scores("eval.scores", [f"{tmp_path}/judge.py:short"])
    assert [score.reads(column) for column in ("size", "level", "choices", "more")] == [True, True, False, False]
    assert "SIGN = 1" in score.source
