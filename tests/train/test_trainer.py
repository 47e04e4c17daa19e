"""`Trainer`, as a loop of the user's drives it."""

import gc
import json
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import podtune
from tests.emulators import free_port
from tests.model.formats.support import read_all
from tests.model.support import distance
from tests.train import oracles
from tests.train.support import chats, column, environment, metrics, write_config, write_lines

RECORDS = list(chats(12))
UPDATES = [RECORDS[start : start + 4] for start in (0, 4, 8)]
IN_ORDER = {"data.shuffle": False, "batch.packing": False, "run.steps": 3}  # so that `train` takes those updates
WEIGHTED = [record | {"weight": number / 2} for number, record in enumerate(RECORDS[:5])]


def z_terms(logits, labels):
    return {"z": jax.nn.logsumexp(logits, axis=-1) ** 2}


def weighted_with_z(log_probs, batch):
    weights = batch.columns["weight"] * batch.targets
    return {"loss": (weights * (0.1 * batch.columns["z"] - log_probs)).sum(), "count": weights.sum()}


def weighted(log_probs, batch):
    weights = batch.columns.get("weight", 1) * batch.targets
    return {"loss": -(weights * log_probs).sum(), "count": weights.sum()}


def take(trainer, updates, parts=1):
    lines = []
    for records in updates:
        for part in range(parts):
            trainer.forward_backward(records[part::parts])
        lines.append(trainer.optim_step())
    return lines


def assert_same_lines(found, expected):
    for name in ("step", "tokens", "target_tokens", "learning_rate"):
        assert column(found, name) == column(expected, name)
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=1e-5)


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    """What `train` makes of UPDATES."""
    output = tmp_path_factory.mktemp("trained") / "run"
    podtune.train(settings, IN_ORDER | {"output": output}, data=RECORDS)
    return output


@pytest.fixture(scope="module")
def frozen(settings, tmp_path_factory):
    """A trainer that tests step only at a rate of 0, so that it stays the starting model."""
    return podtune.Trainer(settings, {"output": tmp_path_factory.mktemp("frozen") / "run"})


def measured(trainer, *calls):
    for call in calls:
        trainer.forward_backward(*call)
    line = trainer.optim_step(0)
    return line["loss"], line["grad_norm"]


def test_a_loop_gives_the_losses_and_the_model_of_train_and_resumes(config, trained, tmp_path):
    del config["data"]
    first = podtune.Trainer(config, {"run.steps": 3})
    take(first, UPDATES[:2], parts=3)
    assert not (tmp_path / "run").exists()
    first.save()
    take(first, UPDATES[:1])  # this update is never saved

    second = podtune.Trainer(config, {"run.steps": 3})
    assert second.step == 2
    take(second, UPDATES[2:])
    second.export()
    assert_same_lines(metrics(tmp_path / "run"), metrics(trained))
    assert distance(read_all(tmp_path / "run/hf"), read_all(trained / "hf")) < 1e-5
    assert "Target tokens" not in (tmp_path / "run/hf/README.md").read_text()

    with pytest.raises(podtune.ConfigError, match="Another run has changed"):
        first.save()
    with pytest.raises(podtune.ConfigError, match="The schedule has ended after 3 updates"):
        second.optim_step()
    with pytest.raises(podtune.ConfigError, match="only such a loop can go on"):
        podtune.train(config, data=RECORDS)


def test_it_goes_on_from_a_run_of_train_and_keeps_the_model_that_that_finished_with(config, trained, tmp_path):
    podtune.train(config, IN_ORDER | {"run.steps": 1, "optimizer.schedule": "constant"}, data=RECORDS)
    finished = read_all(tmp_path / "run/hf")
    trainer = podtune.Trainer(config, IN_ORDER | {"optimizer.schedule": "constant"})
    assert take(trainer, UPDATES[1:2])[0]["loss"] == pytest.approx(metrics(trained)[1]["loss"], rel=1e-5)
    trainer.export()
    assert column(metrics(tmp_path / "run"), "step") == [1, 2]
    (kept,) = (tmp_path / "run/finished").glob("1-*/hf")
    assert distance(read_all(kept), finished) == 0 < distance(read_all(tmp_path / "run/hf"), finished)


def test_a_resume_may_read_records_otherwise_and_a_rollback_holds(config, tmp_path):
    trainer = podtune.Trainer(config)
    for records in UPDATES:
        trainer.forward_backward(records)
        trainer.optim_step(metrics={"reward": np.float32(0.5)})
        trainer.save()
    trainer.optim_step(ends_update=False)
    with pytest.raises(podtune.ConfigError, match="has not ended"):
        trainer.save()
    podtune.Trainer(config, {"run.resume": 1}).export()
    trainer = podtune.Trainer(config, {"data.too_long": "drop"})
    assert trainer.step == 1 and column(metrics(tmp_path / "run"), "reward") == [0.5]
    assert take(trainer, [[RECORDS[0], {"prompt": "a" * 99, "response": "b"}]])[0]["dropped"] == 1


def test_a_loops_metrics_cannot_replace_the_updates_own(frozen):
    for name in ("step", "loss", "grad_norm", "balance_loss", "skipped"):
        with pytest.raises(podtune.ConfigError, match=f"cannot set {name}"):
            frozen.optim_step(metrics={name: 0})


def test_a_dropped_trainer_frees_its_weights_without_the_garbage_collector(config):
    """The commands seldom collect garbage, and the next run of a sweep needs the chips' memory."""
    trainer = podtune.Trainer(config)
    trainer.sample(["Hello"], max_new_tokens=2)
    weights = [weakref.ref(each) for each in trainer.learner.weights.values()]
    gc.disable()
    try:
        del trainer
        assert weights and all(each() is None for each in weights)
    finally:
        gc.enable()


def test_a_reason_to_skip_is_logged_only_for_an_update_with_nothing_to_train_on(frozen, capsys):
    line = frozen.optim_step(0, skip_reason="equal rewards")
    assert (line["skipped"], line["loss"]) == ("equal rewards", 0) and "skipped" not in capsys.readouterr().err
    frozen.forward_backward(RECORDS)
    line = frozen.optim_step(0, skip_reason="equal rewards")
    assert "skipped" not in line and line["loss"] > 0


def test_an_update_with_one_step_that_is_not_finite_says_that_the_others_were_taken(config, capsys):
    def broken(log_probs, batch):
        return {"loss": log_probs.sum() * jnp.nan, "count": batch.weights.sum()}

    trainer = podtune.Trainer(config, {"optimizer.schedule": "constant"})
    before = trainer.log_probs(RECORDS[:1])[0]
    trainer.forward_backward(UPDATES[0])
    trainer.optim_step(ends_update=False)
    trainer.forward_backward(UPDATES[1], broken)
    line = trainer.optim_step()
    assert line["skipped_steps"] == 1 and "skipped" not in line
    assert "left out 1 of its 2 steps" in capsys.readouterr().err
    after = trainer.log_probs(RECORDS[:1])[0]
    assert np.isfinite(after).all() and after.sum() > before.sum()


@hypothesis_settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=6, max_size=6))
def test_no_split_among_calls_and_objectives_changes_an_update(frozen, places):
    calls = {}
    for record, place in zip(RECORDS, places, strict=False):
        calls.setdefault(place, []).append(record | {"weight": 1})
    split = [(records, weighted if is_weighted else None) for (_, is_weighted), records in calls.items()]
    assert measured(frozen, *split) == pytest.approx(measured(frozen, (RECORDS[:6],)), rel=1e-5)


def check_against_pytorch(config, inputs, folder, changes):
    trainer = podtune.Trainer(config, changes | {"optimizer.clip_norm": None}, optimizer=optax.sgd)
    trainer.forward_backward(WEIGHTED, weighted_with_z, z_terms)
    line = trainer.optim_step(1.0)
    trainer.export()

    model, loss, count = oracles.load(inputs / "base"), 0, 0
    examples = oracles.chat_examples(inputs / "base", [each["messages"] for each in WEIGHTED])
    for record, (ids, start, end) in zip(WEIGHTED, examples, strict=True):
        logits = model(ids[None, :end]).logits[0, start - 1 : -1]
        plain = torch.nn.functional.cross_entropy(logits, ids[start:end], reduction="sum")
        loss = loss + record["weight"] * (plain + 0.1 * logits.logsumexp(-1).square().sum())
        count += record["weight"] * (end - start)
    (loss / count).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    model.save_pretrained(folder / "theirs")
    assert line["loss"] == pytest.approx(loss.item() / count, rel=2e-6)
    start = {name: np.float32(each) for name, each in read_all(inputs / "base").items()}
    assert distance(read_all(folder / "run/hf"), read_all(folder / "theirs"), start) < 2e-5


def test_a_weighted_loss_with_a_z_loss_has_pytorchs_value_and_gradient(config, inputs, tmp_path):
    check_against_pytorch(config, inputs, tmp_path, {})


@pytest.mark.ci
def test_on_eight_devices_both_hold(config, inputs, trained, eight_devices, tmp_path):
    mesh = {"parallel.mesh": {"data": 2, "fsdp": 2, "tensor": 2}}
    check_against_pytorch(config, inputs, tmp_path, mesh)
    trainer = podtune.Trainer(config, mesh | {"output": tmp_path / "plain", "run.steps": 3})
    assert_same_lines(take(trainer, UPDATES, parts=2), metrics(trained))


@pytest.mark.ci
def test_no_program_holds_the_logits_of_a_micro_batch(config):
    length, vocabulary = 8192, 32768
    shape = {"layers": 1, "hidden_size": 8, "heads": 1, "kv_heads": 1, "mlp_size": 8, "vocab_size": vocabulary}
    config |= {"model": {"architecture": shape, "compute_dtype": "float32"}, "tokenizer": {"source": "bytes"}}
    trainer = podtune.Trainer(config, {"batch.length": length, "parallel.attention": "auto"})
    trainer.forward_backward(WEIGHTED, weighted_with_z, z_terms)
    memory = trainer.learner._loss_programs.compiled["accumulate"].memory_analysis()
    assert memory.temp_size_in_bytes < 4 * length * vocabulary / 2
    assert np.isfinite(trainer.optim_step()["loss"])


def test_columns_are_on_an_examples_tokens_or_on_its_targets_in_train_too(frozen, config, tmp_path):
    def by_token(log_probs, batch):
        sums = {"loss": -(batch.columns["each"] * log_probs).sum(), "count": batch.targets.sum()}
        return sums | {"on_all": batch.columns["whole"].sum()}

    log_probs = frozen.log_probs(RECORDS[:4])
    records = [
        x | {"each": list(range(len(found))), "Whole": "2"} for x, found in zip(RECORDS, log_probs, strict=False)
    ]
    frozen.forward_backward(records, by_token)
    file = write_lines(tmp_path / "data.jsonl", records)
    (of_train,) = podtune.train(config, {"data.train": file, "run.steps": 1}, objective=by_token)
    for line in (frozen.optim_step(0), of_train):
        expected = -sum(each @ np.arange(len(each)) for each in log_probs) / line["target_tokens"]
        assert line["loss"] == pytest.approx(expected, rel=1e-5)
        assert line["on_all"] == pytest.approx(2 * line["tokens"] / line["target_tokens"])

    write_lines(file, [each | {"Whole": 3} for each in records])
    with pytest.raises(podtune.ConfigError, match="numeric columns is not what the run started with"):
        podtune.train(config, {"data.train": file, "run.steps": 2}, objective=by_token)


def test_log_probs_are_those_of_transformers(frozen, inputs):
    model = oracles.load(inputs / "base")
    found = frozen.log_probs([*RECORDS[:3], {"text": ""}])
    examples = oracles.chat_examples(inputs / "base", [each["messages"] for each in RECORDS[:3]])
    for ours, (ids, start, end) in zip(found[:3], examples, strict=True):
        theirs = model(ids[None]).logits[0].log_softmax(-1)[range(start - 1, end - 1), ids[start:end]]
        np.testing.assert_allclose(ours, theirs.detach(), atol=2e-5)
    assert found[3].shape == (0,) and frozen.log_probs([]) == []


def test_samples_are_those_of_generate_and_a_loop_over_them_compiles_and_writes_nothing(config, inputs, tmp_path):
    def reinforce(log_probs, batch):
        return {"loss": -(batch.columns["advantage"] * log_probs).sum(), "count": batch.targets.sum()}

    def update(prompts):
        answers = trainer.sample(prompts, samples=2, max_new_tokens=5, temperature=1.0, log_probs=True)
        records = [each["record"] | {"advantage": number % 2 - 0.5} for number, each in enumerate(answers)]
        for found, answer in zip(trainer.log_probs(records), answers, strict=True):
            np.testing.assert_allclose(found, answer["log_probs"], atol=2e-5)
        trainer.forward_backward(records, reinforce)
        assert trainer.optim_step()["grad_norm"] > 0

    trainer, options = podtune.Trainer(config), {"samples": 2, "max_new_tokens": 5, "temperature": 1.0}
    ours = trainer.sample(["a", "bc"], **options, seed=7)
    theirs = podtune.generate(inputs / "base", ["a", "bc"], **options, seed=7, dtype="float32")
    assert [{"ids": each["ids"], "message": each["message"]} for each in ours] == theirs
    assert trainer.sample(["a"], **options) != trainer.sample(["a"], **options)

    update(["a", "bc"])
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        update(["a much longer prompt than before", "d"])
        update(["e"])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [name for name in events if "compile" in name] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("records", "functions", "message"),
    [
        (RECORDS[:1], [weighted], "records:1: the objective reads the column 'weight', which this record lacks"),
        ([WEIGHTED[0], RECORDS[0] | {"weight": "heavy"}], [weighted], "records:2: .* must be a finite number"),
        ([RECORDS[0] | {"weight": float("nan")}], [weighted], "'weight'"),
        ([RECORDS[0] | {"weight": [1]}], [weighted], "has 1 numbers, and the record 13 target tokens"),
        ([{"prompt": "a" * 99, "response": "b"}], [], "1 record would be dropped.*Raise batch.length"),
        ([{"question": "a", "passage": "b", "answer": "c"}], [], "the column 'passage' would not be trained on"),
        ([{"tokens": 3}], [], "records:1: the example has no known form"),
        (RECORDS[0], [], "not one record"),
        (RECORDS, ["cross_entropy"], "are functions"),
        ([{"input_ids": [5, 6, 7], "weights": [0, 0, 1]}], [], "name it loss_mask"),
        (RECORDS, [None, z_terms], "from_logits needs an objective"),
        (RECORDS, [lambda log_probs, batch: log_probs.mean()], "must return a dict of single numbers"),
        (RECORDS, [lambda x, batch: weighted(x, batch) | {"step": x.sum()}], "`step`, which names another metric"),
        (RECORDS, [weighted_with_z, lambda logits, labels: {"z": logits}], "one number for each row"),
    ],
)
def test_a_bad_call_is_refused_and_adds_nothing(records, functions, message, frozen):
    with pytest.raises((podtune.DataError, podtune.ConfigError, podtune.ModelError), match=message):
        frozen.forward_backward(records, *functions)
    assert frozen.optim_step(0)["skipped"] == "no targets"


def test_a_loss_that_is_not_finite_skips_the_update_whichever_call_had_it(frozen):
    def broken(log_probs, batch):
        return {"loss": jnp.nan + jax.lax.stop_gradient(log_probs.sum()), "count": batch.targets.sum()}

    frozen.forward_backward(RECORDS[:1], broken)
    frozen.forward_backward([RECORDS[1], {"text": ""}])
    line = frozen.optim_step(0)
    assert (line["skipped"], line["dropped"]) == ("non-finite", 1)


@pytest.mark.ci
def test_an_adapter_is_trained_as_train_would_and_resumes(config, tmp_path):
    changes = IN_ORDER | {"lora": {"rank": 2}}
    expected = podtune.train(config, changes | {"output": tmp_path / "train"}, data=RECORDS)
    for updates in (UPDATES[:1], UPDATES[1:]):
        trainer = podtune.Trainer(config, changes)
        take(trainer, updates)
        trainer.export()
    assert_same_lines(metrics(tmp_path / "run"), expected)
    assert (tmp_path / "run/adapter/adapter_config.json").exists()


SCRIPT = """
import json, sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
import podtune
for first in (0, 2):
    trainer = podtune.Trainer("config.yaml", {"run.steps": 3})
    for records in json.load(open("updates.json"))[first : first + 2]:
        trainer.forward_backward(records[:1])
        trainer.forward_backward(records[1:])
        trainer.optim_step()
    trainer.save()
print(json.dumps([trainer.sample(["a"], max_new_tokens=3)[0]["ids"], trainer.log_probs(records)[0].tolist()]))
trainer.export()
"""


@pytest.mark.ci
def test_two_processes_of_a_script_named_train_give_the_same(config, trained, tmp_path):
    write_config(tmp_path / "config.yaml", config)
    (tmp_path / "updates.json").write_text(json.dumps(UPDATES))
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", f"127.0.0.1:{free_port()}"]
    options = {"cwd": tmp_path, "env": environment(), "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*command, str(index)], **options) for index in range(2)]
    try:
        printed = [host.communicate(timeout=400)[0].splitlines()[-1:] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0] and printed[0] == printed[1] != []
    assert_same_lines(metrics(tmp_path / "run"), metrics(trained))
    assert distance(read_all(tmp_path / "run/hf"), read_all(trained / "hf")) < 1e-5


def test_hidden_states_and_their_gradient_are_those_of_transformers(inputs, eight_devices):
    ids = np.arange(30).reshape(3, 10)
    theirs = oracles.load(inputs / "base").model
    expected = theirs(torch.tensor(ids)).last_hidden_state
    expected[..., 0].sum().backward()
    model = podtune.load(inputs / "base", mesh={"fsdp": 2, "tensor": 2})
    np.testing.assert_allclose(model.hidden(ids), expected.detach(), atol=2e-5)
    gradient = nnx.grad(lambda model: model.hidden(ids)[..., 0].sum())(model)["embedding"]["weight"][...]
    np.testing.assert_allclose(np.asarray(gradient)[:30], theirs.embed_tokens.weight.grad[:30], rtol=1e-3, atol=1e-4)
