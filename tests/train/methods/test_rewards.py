"""GRPO, against TRL on the same answers."""

import json

import datasets
import numpy as np
import optax
import pytest
import transformers

from data.text.tokenizer import load_tokenizer
from tests.model.formats.support import read_all
from tests.train import oracles
from tests.train.support import Hosts, chats, column, metrics, results, write_config, write_lines
from train import api
from train.answers.sampler import Sampler
from train.answers.tools import tool_schemas
from train.errors import ConfigError, Interrupted
from train.learner import Learner
from train.methods.grpo import advantages

PROMPTS = [{"prompt": chat["messages"][:1], "size": number} for number, chat in enumerate(chats(12))]
REWARDS = """
def low_ids(completion_ids, size, **_):
    counts = [sum(x < 128 for x in ids) if ids[0] % 5 else None for ids in completion_ids]
    return [count if n else 1 for count, n in zip(counts, size)]

def short(completion_ids, size, **_):
    return [None if ids[0] % 2 or n == 0 else 1 / len(ids) for ids, n in zip(completion_ids, size)]
"""
exec(REWARDS, FUNCTIONS := {})


@pytest.fixture(scope="module")
def grpo(settings, inputs, tmp_path_factory):
    """A sixth of this model's tokens end an answer, so the lengths vary."""
    folder = tmp_path_factory.mktemp("grpo")
    api.convert(inputs / "base", folder / "base", to="hf")
    (folder / "base/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(0, 256, 6))}))
    (folder / "rewards.py").write_text(REWARDS)
    rewards = [f"{folder}/rewards.py:low_ids", {"name": f"{folder}/rewards.py:short", "weight": 2}]
    return settings | {
        "objective": "grpo",
        "model": settings["model"] | {"source": str(folder / "base")},
        "data": {"train": write_lines(folder / "prompts.jsonl", PROMPTS), "shuffle": False},
        "batch": {"length": 96},
        "grpo": {"rewards": rewards, "prompts": 3, "group": 4, "max_new_tokens": 8},
    }


def in_trl(source, answers, folder, **settings):
    import trl

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return answers, None, None

    arguments = trl.GRPOConfig(
        **oracles.trl_settings(folder, 12),
        num_generations=4,
        max_completion_length=8,
        shuffle_dataset=False,
        reward_weights=[1, 2],
        **settings,
    )
    model, rewards = oracles.load(source), [FUNCTIONS["low_ids"], FUNCTIONS["short"]]
    trainer = Trainer(
        model,
        rewards,
        arguments,
        datasets.Dataset.from_list(PROMPTS[:3]),
        processing_class=oracles.trl_tokenizer(source),
    )
    trainer.train()
    return model, trainer.state.log_history[:-1]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        *(
            pytest.param(ours | {"iterations": 3}, theirs | {"num_iterations": 3}, marks=pytest.mark.ci, id=str(ours))
            for ours, theirs in [
                ({"beta": 0.3, "temperature": 0.8},) * 2,
                ({"loss": "grpo"}, {"loss_type": "grpo"}),
                ({"loss": "dr_grpo", "scale_rewards": False}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
                ({"loss": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
                (
                    {"loss": "gspo"},
                    {
                        "loss_type": "grpo",
                        "importance_sampling_level": "sequence",
                        "epsilon": 3e-4,
                        "epsilon_high": 4e-4,
                    },
                ),
            ]
        ),
    ],
)
def test_losses_and_gradients_equal_trls(ours, theirs, grpo, tmp_path):
    answers, source = [], grpo["model"]["source"]

    def noting(completion_ids):
        answers.extend(completion_ids)
        return [None] * len(completion_ids)

    changes = {
        "output": tmp_path / "run",
        "run.steps": 1,
        "optimizer": oracles.plain_sgd(0.5),
        "grpo": grpo["grpo"] | ours,
    }
    (line,) = api.train(grpo, changes, optimizer=optax.sgd, rewards=[noting])
    model, lines = in_trl(source, answers, tmp_path, max_steps=ours.get("iterations", 1), learning_rate=0.5, **theirs)
    assert (line["reward"], line["reward_low_ids"]) == pytest.approx(
        (lines[0]["reward"], lines[0]["rewards/low_ids/mean"])
    )
    assert line["loss"] == pytest.approx(np.mean(column(lines, "loss")), abs=1e-4)
    assert line["grad_norm"] == pytest.approx(np.mean(column(lines, "grad_norm")), rel=1e-3)
    oracles.assert_same_change(tmp_path / "run/hf", model, source, tmp_path / "theirs")
    assert (line["clipped"] > 0) == bool(ours) and len(set(map(len, answers))) > 2
    assert line["flat_groups"] == pytest.approx(1 / 3) and line["answer_tokens"] == np.mean([*map(len, answers)])
    if not ours:
        assert line["entropy"] == pytest.approx(lines[0]["entropy"], abs=1e-4)
        assert line["target_tokens"] <= sum(map(len, answers[4:]))  # the flat group was left out


@pytest.mark.ci
def test_every_update_has_all_columns_and_the_held_out_reward_is_the_sum(grpo, tmp_path):
    def reward(size, rare):
        return [100 + (each is not None) for each in rare]

    records, changes = [*PROMPTS[:5], PROMPTS[5] | {"rare": 1}], {"output": tmp_path / "run", "grpo.rewards": []}
    held_out = [PROMPTS[6], PROMPTS[7] | {"rare": 1}]
    lines = api.train(
        grpo,
        changes | {"run.eval_every": 2},
        data=records,
        eval_data=held_out,
        rewards=[reward, lambda size: [10] * len(size)],
    )
    assert column(lines, "reward") == pytest.approx([110, 110 + 1 / 3]) and column(lines, "eval_reward") == [110.5] * 2
    with pytest.raises(api.TrainingError, match="No answer of the last 4 updates has a reward"):
        api.train(grpo, changes | {"output": tmp_path / "other"}, rewards=[lambda size: [None] * len(size)])


def test_equal_rewards_give_no_advantage_whatever_their_rounding():
    found, spreads = advantages(np.array([[0.1] * 3, [np.nan, 1, np.nan], [np.nan] * 3, [1, np.nan, 3]]), True)
    assert not found[:3].any() and spreads.tolist() == [0, 0, 0, 2**0.5]
    np.testing.assert_allclose(found[3], np.array([-1, 0, 1]) / (2**0.5 + 1e-4))


@pytest.fixture(scope="module")
def longer(grpo):
    return grpo | {
        "data": grpo["data"] | {"eval": 0.25, "shuffle": True},
        "grpo": grpo["grpo"] | {"beta": 0.01},
        "run": {"steps": 8, "save_every": 2},
        "optimizer": {"learning_rate": 1e-2},
    }


@pytest.fixture(scope="module")
def run(longer, tmp_path_factory):
    api.train(longer, {"output": (output := tmp_path_factory.mktemp("rewarded") / "run")})
    return output


def assert_same_answers_and_losses(output, run):
    for name in ("reward", "answer_tokens", "target_tokens", "eval_reward"):
        assert column(metrics(output), name) == column(metrics(run), name)
    np.testing.assert_allclose(column(metrics(output), "loss"), column(metrics(run), "loss"), atol=1e-5)


def test_a_run_resumes_exactly_and_explains_itself(run, longer, tmp_path, stop_at, command):
    stop_at(3)
    with pytest.raises(Interrupted):
        api.train(longer, {"output": tmp_path / "run"})
    api.train(longer, {"output": tmp_path / "run"})
    assert results(tmp_path / "run") == results(run)
    np.testing.assert_equal(read_all(tmp_path / "run/hf"), read_all(run / "hf"))
    assert column(metrics(run), "kl")[0] == 0 < column(metrics(run), "kl")[-1]
    for expected in (
        "The best and the worst answer",
        "Update 8",
        "Entropy",
        "groups with equal rewards",
        "Best, update",
    ):
        assert expected in (run / "report.html").read_text()
    found = json.loads(command("eval", "--config", run / "config.yaml", f"model.source={run}", "--json").out)
    assert found["eval_reward"] == metrics(run)[-1]["eval_reward"]
    with pytest.raises(ConfigError, match="list of rewards is not what"):
        api.train(longer, {"output": run}, rewards=[lambda **_: []])


@pytest.mark.ci
def test_sharing_a_groups_prompt_changes_nothing(run, longer, tmp_path):
    """Rows of 48 tokens hold only some of a group."""
    api.train(
        longer,
        {"output": tmp_path / "run", "parallel.attention": "blockwise", "parallel.micro_rows": 3, "batch.length": 48},
    )
    assert_same_answers_and_losses(tmp_path / "run", run)
    np.testing.assert_allclose(*(column(metrics(each), "grad_norm") for each in (tmp_path / "run", run)), rtol=1e-4)
    assert sum(column(metrics(tmp_path / "run"), "tokens")) < 0.6 * sum(column(metrics(run), "tokens"))


@pytest.mark.ci
def test_eight_devices_give_the_same_answers_and_losses(run, longer, eight_devices, tmp_path):
    api.train(longer, {"output": tmp_path / "run", "parallel.mesh": {"data": 2, "fsdp": 2, "tensor": 2}})
    assert_same_answers_and_losses(tmp_path / "run", run)


@pytest.mark.slow
def test_two_hosts_that_are_killed_give_the_same_answers_and_losses(run, longer, tmp_path):
    arguments = [
        "--config",
        write_config(tmp_path / "config.yaml", longer | {"output": "run"}),
        "parallel.mesh={fsdp: 2}",
    ]
    with Hosts(2, tmp_path, *arguments) as hosts:
        hosts.until(lambda: 5 in column(metrics(tmp_path / "run"), "step"))
    (tmp_path / "run/.claim").unlink()  # or the next start would wait to see that it is stale
    assert "Resuming" in Hosts(2, tmp_path, *arguments).finish().said()
    assert_same_answers_and_losses(tmp_path / "run", run)


@pytest.mark.ci
def test_flat_and_cut_answers_are_warned_of_and_cost_no_backward_pass(grpo, inputs, tmp_path, capsys):
    changes = {
        "output": tmp_path / "run",
        "model.source": inputs / "base",
        "grpo.rewards": "exact_match",
        "run.steps": 2,
    }
    lines = api.train(grpo, changes, data=list(chats(6)))
    said = capsys.readouterr().err
    assert "Most answers are cut at grpo.max_new_tokens" in said and "No answer has yet differed" in said
    assert column(lines, "tokens") == [0, 0] and column(lines, "skipped") == ["equal rewards"] * 2
    np.testing.assert_equal(read_all(tmp_path / "run/hf"), read_all(inputs / "base"))


@pytest.mark.parametrize(
    ("record", "data"),
    [
        ({"question": "Q", "answer": 1.5}, {}),
        ({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "1.5"}]}, {}),
        ({"instruction": "Q", "Input": "1.5"}, {"fields": {"prompt": "instruction", "response": "input"}}),
        ({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}], "answer": 1.5}, {}),
        ({"a": "Q", "b": 5}, {"format": {"prompt": "{a}", "response": "1.{b}"}}),
    ],
)
def test_preview_tries_the_rewards_on_a_supervised_files_answers(record, data, grpo, tmp_path, capsys):
    def same(completions, answer, **_):
        return [each[0]["content"] == str(wanted) for each, wanted in zip(completions, answer, strict=True)]

    api.preview(
        grpo | {"data": data}, {"output": tmp_path, "grpo.rewards": "number_match"}, data=[record], rewards=[same]
    )
    printed = capsys.readouterr()
    assert "user\nQ<|im_end|>\n<|im_start|>assistant\n\n" in printed.out
    assert printed.err.count("0 for 'I do not know.', 1 for the data's answers") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grpo.rewards": []}, "needs grpo.rewards"),
        ({"grpo.rewards": "number_match"}, "nothing to compare with"),
        ({"grpo.max_new_tokens": 96}, "below batch.length"),
        ({"run.tokens": "1M"}, "run.steps or run.epochs"),
        ({"grpo.iterations": 2, "lora.dropout": 0.1}, "but not both"),
        ({"objective": "sft"}, "objective: grpo, since grpo is set"),
    ],
)
def test_mistakes_are_refused(changes, message, grpo, tmp_path):
    with pytest.raises(ConfigError, match=message):
        api.train(grpo, {"output": tmp_path / "run"} | changes)


@pytest.mark.ci
def test_tools_reply_over_several_turns_and_their_replies_are_not_trained(grpo, tmp_path, monkeypatch):
    called, seen, trained, tokenizer = [], [], [], load_tokenizer("bytes")

    def add(a: int, b: int) -> int:
        """Adds."""
        called.append((a, b))
        return a + b

    def turn(name):
        return f'<tool_call>\n{{"name": "{name}", "arguments": {{"a": 1, "b": 2}}}}\n</tool_call><|im_end|>'

    scripts, turns = [[turn("add"), turn("print"), "3<|im_end|>"], ["4<|im_end|>"]], {}

    def scripted(self, sampling, answers, progress):
        for number, answer in enumerate(answers):
            answer.ids += tokenizer.encode(next(turns.setdefault(id(answer), iter(scripts[number]))))
            answer.stopped, answer.entropies = True, [1.0]

    def right(completions):
        seen.extend(completions)
        return [each[-1]["content"] == "3" for each in completions]

    accumulate = Learner.accumulate
    monkeypatch.setattr(Sampler, "extend", scripted)
    monkeypatch.setattr(
        Learner, "accumulate", lambda self, *given: trained.append(given[0]) or accumulate(self, *given)
    )
    settings = {"rewards": [], "prompts": 1, "group": 2, "max_new_tokens": 400}
    changes = {
        "output": tmp_path / "run",
        "run.steps": 1,
        "batch.length": 1024,
        "grpo": settings,
    }
    api.train(grpo, changes, rewards=[right], tools=[add])
    assert (metrics(tmp_path / "run")[0]["tool_calls"], metrics(tmp_path / "run")[0]["tool_failures"]) == (1, 0.5)
    assert called == [(1, 2)] and [each["role"] for each in seen[0]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert seen[0][1]["content"] == "3" and "Tool print not found" in seen[0][3]["content"]

    (batch,), theirs = trained, transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    is_preferred = batch.targets & (batch.columns["advantage"] > 0)
    assert tokenizer.decode(batch.tokens[is_preferred]) == "".join(scripts[0])
    schema = {"name": "add", "description": "Adds.", "parameters": tool_schemas([add])[0]["function"]["parameters"]}
    # A reward function sees an error in TRL's spelling, and the model reads it as JSON.
    seen[0][3]["content"] = '{"error": "LookupError: Tool print not found."}'
    whole = theirs.apply_chat_template(
        PROMPTS[0]["prompt"] + seen[0], tools=[{"type": "function", "function": schema}], tokenize=False
    )
    micro, row, place = np.argwhere(is_preferred)[0]
    is_own = batch.segments[micro, row] == batch.segments[micro, row, place]
    assert tokenizer.decode(batch.tokens[micro, row, is_own]) == whole.strip()
