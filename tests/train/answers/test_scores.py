"""Scores of held-out answers, the best checkpoint, and the comparison of runs."""

import html
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import transformers
from etils import epath

from data.prompts import Prompt, reply_message
from data.text.tokenizer import load_tokenizer
from model.sampling.completions import Completion
from tests.model.formats.support import in_transformers, read_all, read_json
from tests.train import oracles
from tests.train.support import Hosts, chats, column, metrics, pairs, results, write_config, write_lines
from train import api
from train.answers.functions import UNSCORED, Loader
from train.answers.matches import MATCHES
from train.answers.rollout import Rollout
from train.answers.saved import read_answers
from train.checkpoints.best import Best
from train.errors import ConfigError, Interrupted
from train.run.record import read_record

HELD_OUT = [chat | {"size": index} for index, chat in enumerate(chats(7, 2))]
BY_STEP = {0: 0.99, 2: 0.3, 4: 0.9, 6: 0.5, 8: 0.8, 10: 0.1}
SCORES = f"""
def scripted(completions, trainer_state, **_):
    return [{BY_STEP}.get(trainer_state.global_step, 0)] * len(completions)

def capitals(completions, **_):
    return [sum(letter in "ABCDEFG" for letter in each[0]["content"]) / 8 for each in completions]
"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    ("name", "answer", "expected", "value"),
    [
        ("exact_match", "<think>Hm.</think>\n Paris\n", "Paris", True),
        ("exact_match", "paris", "Paris", False),
        ("exact_match", call("f", a=1), call("f", a=2), False),
        ("json_match", '```json\n{"b": [1.0], "a": null}\n```', '{"a":null,"b":[1]}', True),
        ("json_match", '{"a": true}', '{"a": 1}', False),
        ("json_match", '{"a": 1} and more', '{"a": 1}', False),
        ("json_match", "[" * 9999, "null", False),
        ("json_match", "{}", "No JSON", None),
        ("number_match", "3 of them cost $1,200.00.", "4*300=1200\n#### 1200", True),
        ("number_match", "#### 72\nThat was 2 steps.", "72", True),
        ("number_match", "#### Step 1\nIt is 72", "72", True),
        ("number_match", r"\boxed{-\frac{1}{2}}, in 2 steps", "-.5", True),
        ("number_match", "pages 3-5", "-5", False),
        ("number_match", "It is -$5", "−5", True),
        ("number_match", "1,2,3", "3", False),
        ("number_match", "9" * 9999, "1/0", False),
        ("number_match", "none", "0", False),
        ("number_match", "1", "one", None),
        ("tool_match", "Sure. " + call("g") + call("f", b=2, a=1), call("f", a=1, b=2) + call("g"), True),
        ("tool_match", call("f") + call("f"), call("f") + call("g"), False),
        ("tool_match", call("f", a="1"), call("f", a=1), False),
        ("tool_match", call("f"), "No tool is needed.", False),
        ("tool_match", "Hello.", "No tool is needed.", True),
    ],
)
def test_built_in_scores(name, answer, expected, value):
    assert MATCHES[name](reply_message(answer), reply_message(expected)) is value


def replies(*texts):
    questions = (
        Prompt([1], place=f"a.jsonl:{n}", messages=[{"role": "user"}], columns={"n": n})
        for n in range(1, len(texts) + 1)
    )
    tokenizer = load_tokenizer("bytes")
    answers = (Completion((1,), 99, None, tokenizer.encode(text)) for text in texts)
    return [Rollout(*each, tokenizer) for each in zip(questions, answers, strict=True)]


def parsed(completions, **_):
    return [json.loads(each[0]["content"]) for each in completions]


async def later(n, prompts):
    prompts.clear()
    return torch.tensor(n)


@pytest.mark.parametrize(
    ("function", "texts", "values", "warning"),
    [
        (parsed, ["0.5", "null", "true"], [0.5, None, 1], None),
        (later, ["", ""], [1, 2], None),
        (parsed, ["1", "{"], [1, UNSCORED], "1 of 2 answers, which rank with the lowest. The first is a.jsonl:2"),
        (parsed, ["NaN", "1", "-Infinity", "-1e308"], [None, 1, UNSCORED, UNSCORED], None),
        (parsed, ["1e200", "1"], [UNSCORED, 1], "a.jsonl:1, whose answer is '1e200': ValueError: it returned 1e+200"),
        (parsed, ['"1"', "[1]"], [None, None], "So it has no value"),
        (lambda **_: 1.0, ["a"], [None], "not a list with a number for each"),
        (lambda **_: [1.0], ["a", "b"], [1, 1], "failed on all answers together"),
    ],
)
def test_a_users_function_never_fails_the_run(function, texts, values, warning, caplog):
    assert Loader().scores("eval.scores", [function])[0].or_nothing(replies(*texts), 0, 0) == values
    assert warning in caplog.text if warning else not caplog.text


def test_trls_own_reward_functions_work_unchanged():
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    found = replies("<think>Hm.</think>Yes", "Yes")
    format_score, length_score = Loader().scores(
        "eval.scores", [think_format_reward, get_soft_overlong_punishment(5, 4)]
    )
    assert format_score(found, 0, 0) == [1, 0] and length_score(found, 0, 0) == [-1, -0.5]


@pytest.fixture(scope="module")
def scored(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    (folder / "scores.py").write_text(SCORES)
    scores = [f"{folder}/scores.py:scripted", f"{folder}/scores.py:capitals", "exact_match"]
    return settings | {
        "data": settings["data"] | {"eval": write_lines(folder / "eval.jsonl", HELD_OUT)},
        "run": {"steps": 10, "eval_every": 2, "keep": 1, "save_every": 3},
        "optimizer": {"learning_rate": 1e-2},
        "eval": {"scores": scores, "best": "scripted", "max_new_tokens": 8},
    }


@pytest.fixture(scope="module")
def run(scored, tmp_path_factory):
    api.train(scored, {"output": (output := tmp_path_factory.mktemp("best") / "run"), "export.checkpoint": "best"})
    return output


def at(run, step):
    return next(line for line in metrics(run) if line["step"] == step and "eval_loss" in line)


def assert_transformers_gives(line, folder, answers):
    model, tokenizer = in_transformers(folder), transformers.AutoTokenizer.from_pretrained(folder)
    texts, right = [], []
    for ids, start, end in oracles.chat_examples(folder, [chat["messages"] for chat in HELD_OUT]):
        made = model.generate(ids[None, :start], max_new_tokens=8, do_sample=False)[0, start:].tolist()
        texts.append(tokenizer.decode([x for x in made if x not in np.ravel(model.generation_config.eos_token_id)]))
        right += (model(ids[None]).logits[0, start - 1 : end - 1].argmax(-1) == ids[start:end]).tolist()
    assert [each.answer for each in answers] == texts
    assert line["eval_capitals"] == pytest.approx(sum(letter in "ABCDEFG" for letter in "".join(texts)) / 56)
    assert line["eval_token_accuracy"] == pytest.approx(np.mean(right)) and 0 < np.mean(right) < 1


def test_the_best_is_kept_and_exported_and_transformers_gives_its_scores(run, scored, command):
    assert column(metrics(run), "eval_scripted") == pytest.approx(list(BY_STEP.values()))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["10", "4"]
    assert_transformers_gives(at(run, 4), run / "hf", read_answers(epath.Path(run), 4))
    found = json.loads(command("eval", "--config", run / "config.yaml", f"model.source={run}", "--json").out)
    for name in ("eval_loss", "eval_capitals", "eval_token_accuracy"):
        assert found[name] == pytest.approx(at(run, 4)[name])
    assert (run / "answers/eval.jsonl").read_text().count("\n") == 7
    assert "already finished" in command("--config", run / "config.yaml").err


def test_a_resumed_run_keeps_its_best_and_its_patience(run, scored, tmp_path, stop_at, command, capsys):
    output, changes = tmp_path / "run", {"output": tmp_path / "run", "eval.patience": 2}
    for step in (4, 7):  # the first leaves the best evaluation to the resumed run
        stop_at(step)
        with pytest.raises(Interrupted):
            api.train(scored, changes)
    assert "At update" in (output / "report.html").read_text()
    api.train(scored, changes)
    assert "Stopped after update 8, as eval.patience ran out" in capsys.readouterr().err
    assert results(output) == results(run)[: len(results(output))]
    assert "already finished, after 8 updates" in command("--config", output / "config.yaml").err

    said = command("--config", output / "config.yaml", "eval.patience=null", "export.checkpoint=last").err
    assert "Held-out scripted: 0.99 before training, 0.1 after." in said
    assert "worse than update 4: eval_scripted is 0.1, and was 0.9" in said and results(output) == results(run)
    command(*shlex.split(said.partition("  podtune ")[2].partition("\n")[0]))
    np.testing.assert_equal(read_all(output / "best"), read_all(run / "hf"))
    command("--config", output / "config.yaml", "export.checkpoint=best")
    np.testing.assert_equal(read_all(output / "hf"), read_all(run / "hf"))

    said = command("--config", output / "config.yaml", "eval.best=eval_loss").err
    assert "The best model, of update 10 with eval_loss" in said
    shutil.rmtree(output / "checkpoints/10")
    only_copy = read_all(output / "hf")
    command("--config", output / "config.yaml", "export.dtype=bfloat16")
    np.testing.assert_equal(read_all(next(output.glob("finished/10-*/hf"))), only_copy)


def test_a_tie_goes_to_the_lower_loss_and_a_missing_value_costs_no_patience():
    best = Best(metric="eval_right")
    for step, (value, loss) in enumerate([(1, 9), (0, 5), (0, 4), (None, 1), (0, 4.5)]):
        best = best.after({"step": step, "eval_right": value, "eval_loss": loss})
    assert (best.step, best.waited) == (2, 2)


@pytest.mark.ci
def test_only_files_that_the_given_configuration_names_are_imported(run, scored, tmp_path):
    shutil.copytree(run, output := epath.Path(tmp_path / "run"))
    (output / "answers/2024.jsonl").write_text("{}")
    (tmp_path / "other.py").write_text("raise ValueError")
    record = read_record(output)
    record.resolved["eval"] = {"scores": [f"{tmp_path}/other.py:f"]}
    record.write(output)
    api.train(scored, {"output": output})
    assert (output / "answers/2024.jsonl").exists()


@pytest.mark.ci
def test_two_hosts_that_are_killed_export_the_same_best(run, scored, tmp_path):
    file = write_config(tmp_path / "config.yaml", scored | {"output": "run", "export": {"checkpoint": "best"}})
    arguments = ["--config", file, "parallel.mesh={fsdp: 2}", "export.dtype=float32"]
    with Hosts(2, tmp_path, *arguments) as hosts:
        hosts.until(lambda: 7 in column(metrics(tmp_path / "run"), "step"))
    (tmp_path / "run/.claim").unlink()  # or the next start would wait to see that it is stale
    Hosts(2, tmp_path, *arguments).finish()
    assert read_json(tmp_path / "run/run.json")["exported"]["step"] == 4
    assert column(metrics(tmp_path / "run"), "eval_capitals") == column(metrics(run), "eval_capitals")
    assert_transformers_gives(at(run, 4), tmp_path / "run/hf", read_answers(epath.Path(tmp_path / "run"), 4))


@pytest.mark.ci
@pytest.mark.parametrize("changes", [{"lora": {"rank": 2}}, {"model.compute_dtype": "bfloat16"}], ids=str)
def test_sampling_on_eight_devices_answers_as_generate_does_from_the_checkpoint(
    changes, scored, eight_devices, tmp_path
):
    layout = {"output": tmp_path / "run", "run.steps": 2, "parallel.mesh": {"data": 2, "fsdp": 4}}
    api.train(scored, layout | changes)
    dtype, prompts = changes.get("model.compute_dtype", "float32"), [chat["messages"][:1] for chat in HELD_OUT]
    expected = api.generate(tmp_path / "run", prompts, max_new_tokens=8, dtype=dtype)
    assert [x.answer for x in read_answers(epath.Path(tmp_path / "run"), 2)] == [
        x["message"]["content"] for x in expected
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval.scores": "exact"}, "Did you mean exact_match"),
        ({"eval.scores": "absent.py:f"}, "there is no file"),
        ({"eval.scores": "exact_match, Exact_Match"}, "two metrics would be named exact_match"),
        ({"eval.scores": "json_match", "eval.best": "loss"}, "json_match has nothing to compare with"),
        ({"eval.scores": "tool_match", "eval.best": "loss"}, "tool_match has nothing to compare with"),
        ({"eval.best": "accuracy"}, "Name one of eval_loss, eval_token_accuracy, eval_scripted"),
        ({"data.eval": None}, "eval.scores needs held-out data"),
        ({"run.eval_every": "never"}, "needs evaluations"),
        ({}, "missing a required argument: 'solution'.*columns, which are messages, size"),
    ],
)
def test_mistakes_are_refused_before_anything_is_compiled(changes, message, scored, tmp_path, capsys):
    with pytest.raises(ConfigError, match=message):
        api.train(scored, {"output": tmp_path / "run"} | changes, scores=[lambda solution, **_: solution])
    assert "Compiling" not in capsys.readouterr().err


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["fraction", "pairs", "raw", "tools"])
def test_functions_get_the_prompts_and_columns_of_held_out_records(kind, config, tmp_path):
    seen = []

    def noting(prompts, completions, size, **_):
        seen[:] = zip(prompts, completions, size, strict=True)
        return size

    records, changes = list(chats(12)), {"data.eval": 0.5, "eval.prompts": 4, "eval.max_new_tokens": 2}
    if kind == "pairs":
        records, changes = list(pairs(12)), changes | {"objective": "dpo"}
    elif kind == "raw":
        changes["tokenizer.chat_template"] = "raw"
    elif kind == "tools":
        calling = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
        turns, tools = [calling, {"role": "tool", "content": "1"}], [{"name": "f", "parameters": {"type": "object"}}]
        records = [{"messages": [x["messages"][0], *turns, x["messages"][1]], "tools": tools} for x in records]
        changes["batch.length"] = 1024
    changes["data.train"] = write_lines(tmp_path / "data.jsonl", [x | {"size": n} for n, x in enumerate(records)])
    found = api.evaluate(config, changes, scores=[noting, *["tool_match"] * (kind == "tools")])
    assert len(seen) == 4 and found["eval_noting"] == np.mean([size for *_, size in seen])
    assert found.get("eval_tool_match") == (0 if kind == "tools" else None)
    for prompt, completion, size in seen:
        asked = list(chats(12))[size]["messages"][0]
        assert prompt == (asked["content"] if kind == "raw" else [asked])
        assert isinstance(completion, str) if kind == "raw" else completion[0]["role"] == "assistant"


def test_the_report_marks_the_best_and_shows_the_answers_that_changed(run):
    page = html.unescape((run / "report.html").read_text())
    for expected in (
        "Best, update 4",
        'class="best"',
        "Wall time: 0:",
        "Became worse by scripted: 7",
        "token_accuracy",
    ):
        assert expected in page
    assert f"<td>{HELD_OUT[0]['messages'][0]['content']}</td>" in page and "<|im_start|>" not in page


def test_compare_shows_what_differs(run, scored, command, tmp_path):
    other = tmp_path / "<b>"
    api.train(scored, {"output": other, "run.steps": 2, "optimizer.learning_rate": 1e-3})
    found = json.loads(command("compare", run, other, "--json", "--html", tmp_path / "page.html").out)
    differing = {"optimizer.learning_rate": [0.01, 0.001], "run.steps": [10, 2], "export.checkpoint": ["best", "auto"]}
    assert found["settings"] == differing
    assert found["results"]["eval_loss"] == [at(run, 10)["eval_loss"], at(other, 2)["eval_loss"]]
    assert found["results"]["eval_scripted_at_best"] == pytest.approx([0.9, 0.3])
    page = (tmp_path / "page.html").read_text()
    assert "Became worse by scripted: 7" in page and "polyline" in page and "<b>" not in page
    assert max(map(len, command("compare", run, other).out.splitlines())) <= 80
    assert "is not a run" in command("compare", run, run / "hf", status=2).err


def test_compare_opens_the_runs_of_earlier_releases(command):
    runs = [epath.Path(__file__).parent.with_name(f"version_{number}") / "run" for number in (1, 2)]
    found = json.loads(command("compare", *runs, "--json").out)
    assert found["results"]["updates"] == [metrics(run)[-1]["step"] for run in runs]


def test_version_1_of_the_answers_opens(tmp_path):
    (tmp_path / "answers").mkdir()
    (tmp_path / "answers/3.jsonl").write_text(
        '{"version": 1, "example": "a.csv:2", "prompt": [{"role": "user", "content": "Q"}], "answer": "A", '
        '"message": {"role": "assistant", "content": "A"}, '
        '"stopped": true, "expected": {"role": "assistant", "content": "B"}, "scores": {"exact_match": 0.0}}\n'
    )
    (answer,) = read_answers(epath.Path(tmp_path), 3)
    assert (answer.answer, answer.expected["content"], answer.scores) == ("A", "B", {"exact_match": 0})
