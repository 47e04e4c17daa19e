"""GRPO with an environment for each answer."""

import asyncio
import sqlite3
import threading

import pytest

from data.text.tokenizer import load_tokenizer
from tests.train.support import column, results
from train import api
from train.answers.environments import Environments, OwnThread, concurrently
from train.answers.sampler import Sampler
from train.errors import ConfigError, Interrupted, TrainingError

LETTERS = load_tokenizer("bytes")
GRPO = {"objective": "grpo", "batch": {"length": 1024}, "grpo": {"prompts": 1, "group": 4, "max_new_tokens": 320}}


class Counter:
    """In the form that TRL documents."""

    def reset(self, **kwargs) -> str | None:
        self.count, self.target = 0, kwargs.get("target", 2)
        return f" Reach {self.target}."

    def add(self, amount: int) -> int:
        """
        Adds to the counter.

        Args:
            amount: What to add.

        Returns:
            The new count.
        """
        self.count += amount
        return self.count

    def get_reward(self) -> float:
        return -abs(self.target - self.count)


def call(name, amount):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"amount": {amount}}}}}\n</tool_call><|im_end|>'


@pytest.fixture
def script(monkeypatch):
    """Makes the model's turns those of `turns(answer, place in the first call)`, and returns the prompts."""

    def script(turns):
        scripts, prompts = {}, []

        def scripted(self, sampling, answers, progress):
            for number, answer in enumerate(answers):
                if not answer.ids:
                    scripts[id(answer)] = iter(turns(answer, number))
                    prompts.append(LETTERS.decode(answer.prompt))
                answer.ids += LETTERS.encode(next(scripts[id(answer)], "Done<|im_end|>"))
                answer.stopped, answer.entropies = True, [1.0]

        monkeypatch.setattr(Sampler, "extend", scripted)
        return prompts

    return script


def test_calls_are_concurrent_and_one_that_hangs_or_fails_costs_no_other():
    together, never = threading.Barrier(3), threading.Event()
    outcomes = concurrently([(OwnThread(), x) for x in [together.wait] * 3 + [never.wait, lambda: 1 / 0]], 1)
    never.set()
    assert sorted(each.value for each in outcomes[:3]) == [0, 1, 2]
    assert "did not return" in outcomes[3].failure and outcomes[4].failure.startswith("ZeroDivisionError")


def test_an_environment_stays_in_one_thread_which_then_ends(config, script):
    threads = []

    class Stored(Counter):
        def reset(self):
            self.database = sqlite3.connect(":memory:")
            threads.append(threading.current_thread())

        def add(self, amount: int) -> int:
            """Adds."""
            return self.database.execute("select ?", [amount]).fetchone()[0]

        def get_reward(self):
            return self.add(1)

    script(lambda *_: [call("add", 1)])
    [line] = api.train(config, GRPO | {"run.steps": 1}, environment=Stored)
    assert (line["environment_failures"], line["tool_failures"], line["reward"], len(set(threads))) == (0, 0, 1, 4)
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_preview_tries_an_environment(config, capsys):
    api.preview(config, GRPO, data=[{"prompt": "Count.", "target": 7}], environment=Counter)
    assert "adds ' Reach 7.'" in capsys.readouterr().err

    class Needy(Counter):
        def reset(self, goal):
            pass

    with pytest.raises(ConfigError, match=r"reset failed.*goal"):
        api.preview(config, GRPO, data=[{"prompt": "Count."}], environment=Needy)


def test_what_is_no_environment_is_refused():
    with pytest.raises(ConfigError, match="has no method reset"):
        Environments(dict)
    with pytest.raises(ConfigError, match="a function of no arguments"):
        Environments(Counter())


@pytest.mark.ci
def test_each_answer_has_its_own_state_and_a_failure_costs_that_answer_alone(config, script, capsys):
    never, seen = threading.Event(), []

    class Flaky(Counter):
        async def wait(self, amount: int) -> str:
            """Waits."""
            await asyncio.to_thread(never.wait, amount)
            return "woken"

        def get_reward(self):
            return super().get_reward() / (self.count != 9)

    def counts(environments, completions):
        seen.extend(
            (each.count, [turn["role"] for turn in turns])
            for each, turns in zip(environments, completions, strict=True)
        )
        return [0] * len(environments)

    turns = [[call("add", 1), call("wait", 0), call("add", 2)], [call("add", 1)], [call("wait", 60)], [call("add", 9)]]
    prompts = script(lambda _, number: turns[number])
    changes = GRPO | {"run.steps": 1, "run.environment_timeout": "2s"}
    [line] = api.train(config, changes, data=[{"prompt": "Count.", "target": 3}], environment=Flaky, rewards=[counts])
    never.set()
    assert (
        "Count. Reach 3.<|im_end|>" in prompts[0] and '"name": "add"' in prompts[0] and "get_reward" not in prompts[0]
    )
    assert seen == [(3, ["assistant", "tool"] * 3 + ["assistant"]), (1, ["assistant", "tool", "assistant"])]
    # The two that failed rank with the lower of 0 and -2.
    assert (line["reward_Flaky"], line["environment_failures"]) == (-1.5, 0.5) and line["grad_norm"] > 0
    assert "The environment failed for 2 of 4 answers" in capsys.readouterr().err


@pytest.mark.ci
def test_an_environment_that_always_fails_stops_the_run(config):
    class Broken(Counter):
        def reset(self):
            raise OSError("no server")

    with pytest.raises(TrainingError, match=r"(?s)4 of 4 answers.*OSError: no server"):
        api.train(config, GRPO | {"run.steps": 1}, environment=Broken)


@pytest.mark.ci
def test_several_environments_with_held_out_prompts_resume_exactly(config, script, tmp_path, stop_at):
    class Doubler(Counter):
        def double(self, amount: int) -> int:
            """Adds twice the amount."""
            return self.add(2 * amount)

    prompts = script(lambda answer, _: [call("add", answer.key[0] % 4), call("double", answer.key[1] % 2)])
    records = [{"prompt": f"Task {n}.", "target": n, "environment": ["one", "two"][n % 2]} for n in range(8)]
    options = {"data": records, "environment": {"one": Counter, "two": Doubler}}
    changes = GRPO | {"run.steps": 4, "data.eval": 0.25}
    lines = api.train(config, changes | {"output": tmp_path / "unbroken"}, **options)
    assert all(('"name": "double"' in each) == any(f"Reach {n}." in each for n in (1, 3, 5, 7)) for each in prompts)
    assert len(set(column(lines, "reward"))) > 1 and column(lines, "eval_reward")
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, changes, **options)
    api.train(config, changes, **options)
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")


@pytest.mark.ci
def test_trl_gives_the_same_environment_the_same_prompt_tools_and_rewards(config, inputs, script, tmp_path):
    """With no data, as TRL allows."""
    import trl
    from trl.chat_template_utils import qwen3_chat_template

    from tests.train import oracles

    turns = [[call("add", 1), call("add", 1)], [call("add", 5)], [], [call("add", 1)]]
    prompts = script(lambda _, number: turns[number])
    [line] = api.train(config, GRPO | {"run.steps": 1, "data": {}}, environment=Counter)

    tokenizer, asked = oracles.trl_tokenizer(inputs / "base"), []
    tokenizer.chat_template = qwen3_chat_template
    # The answers that go on are, in order, those that have made a call.
    rounds = iter(
        [[each[n] if n < len(each) else "Done<|im_end|>" for each in turns if n <= len(each)] for n in range(3)]
    )

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            asked.extend(map(tokenizer.decode, prompt_ids))
            return [tokenizer.encode(each) for each in next(rounds)], None, None

    settings = oracles.trl_settings(tmp_path / "trl", 4) | {"max_steps": 1}
    arguments = trl.GRPOConfig(**settings, num_generations=4, max_completion_length=400)
    model = oracles.load(inputs / "base")
    model.config.max_position_embeddings = 2048
    trainer = Trainer(model, args=arguments, processing_class=tokenizer, environment_factory=Counter)
    trainer.train()
    theirs = trainer.state.log_history[0]
    assert line["reward_Counter"] == theirs["rewards/Counter/mean"] == -1.5
    assert line["tool_calls"] == theirs["tools/call_frequency"] == 1
    assert all("user\n Reach 2.<|im_end|>" in each and '"name": "add"' in each for each in (prompts[0], asked[0]))
