"""Distillation, KTO and the further preference losses, against TRL's definitions."""

import datetime
import functools
from types import SimpleNamespace

import datasets
import numpy as np
import optax
import pytest
import torch

from data.columns import labels_of
from data.prompts import held_out_prompts
from data.text.tokenizer import load_tokenizer
from tests.model.formats.support import tiny, write_model
from tests.train import oracles
from tests.train.support import chats, column, pairs
from train import api
from train.errors import ConfigError
from train.inputs.architecture import open_source
from train.inputs.prepare import prepare_inputs

ONE_UPDATE = {"run.steps": 1, "batch.global_rows": 6, "batch.packing": False, "data.shuffle": False}
ONE_UPDATE |= {"optimizer": oracles.plain_sgd(0.1)}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another shape and family, and with rows that only pad its vocabulary."""
    folder = tmp_path_factory.mktemp("teacher") / "model"
    shape = tiny(layers=1, hidden_size=64, qk_norm=True, tied_head=True, vocab_size=1100)
    write_model(folder, shape, seed=3, tokenizer=load_tokenizer("bytes"))
    return folder


def assert_same_update(line, loss, model, config, tmp_path):
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    oracles.assert_same_change(tmp_path / "run/hf", model, config["model"]["source"], tmp_path / "theirs")


def answer_logits(model, conversations, source):
    for ids, start, end in oracles.chat_examples(source, conversations):
        yield model(ids[None, :end]).logits[0, start - 1 : -1], ids[start:end]


@pytest.mark.parametrize(
    ("beta", "mesh"),
    [(0.3, {"data": 2, "fsdp": 2, "tensor": 2}), *(pytest.param(x, "auto", marks=pytest.mark.ci) for x in (0.0, 1.0))],
)
def test_the_divergence_and_its_gradient_equal_trls(beta, mesh, config, teacher, tmp_path, request):
    from trl.experimental.gkd import GKDTrainer

    if mesh != "auto":
        request.getfixturevalue("eight_devices")
    settings = {"teacher": str(teacher), "answers": "data", "beta": beta, "temperature": 1.5}
    changes = ONE_UPDATE | {"objective": "distill", "distill": settings, "parallel.mesh": mesh}
    (line,) = api.train(config, changes, data=list(chats(6)), optimizer=optax.sgd)
    source, conversations = config["model"]["source"], [chat["messages"] for chat in chats(6)]
    model = oracles.load(source)
    own, taught = (
        torch.cat([logits for logits, _ in answer_logits(each, conversations, source)])
        for each in (model, oracles.load(teacher))
    )
    loss = GKDTrainer.generalized_jsd_loss(own, taught[:, : own.shape[1]].detach(), None, beta, 1.5)
    assert_same_update(line, loss, model, config, tmp_path)


@pytest.mark.ci
def test_a_student_learns_on_its_own_answers_from_a_quantised_teacher(config, teacher, tmp_path, capsys):
    settings = {"teacher": str(teacher), "max_new_tokens": 8, "quantize": "int8"}
    changes = {"objective": "distill", "distill": settings, "data.eval": 0.2, "run.steps": 6, "log.samples": 1}
    lines = api.train(config, changes)
    before, *_, after = column(lines, "eval_loss")
    assert after < 0.9 * before and min(column(lines, "answer_tokens")) > 4
    assert api.evaluate(config, changes | {"model.source": tmp_path / "run"})["eval_loss"] == pytest.approx(
        after, abs=1e-5
    )


def test_a_student_with_no_room_to_answer_any_held_out_prompt_is_refused(config, teacher):
    changes = {"objective": "distill", "distill": {"teacher": str(teacher), "max_new_tokens": 8}, "data.max_dropped": 1}
    with pytest.raises(api.DataError, match="lower max_new_tokens, whose 8 count"):
        api.train(config, changes, eval_data=[{"prompt": "a" * 999}])


def test_a_teacher_with_another_tokenizer_is_refused(config, teacher, tmp_path):
    write_model(tmp_path / "other", tiny(vocab_size=300), tokenizer=load_tokenizer("bytes"))
    (file := tmp_path / "other/tokenizer.json").write_text(file.read_text().replace("<|im_start|>", "<|start|>"))
    with pytest.raises(ConfigError, match="has other ids than the model"):
        api.train(config, {"objective": "distill", "distill": {"teacher": str(tmp_path / "other"), "answers": "data"}})
    stated = {"layers": 2, "hidden_size": 64, "heads": 4, "kv_heads": 2, "mlp_size": 48, "vocab_size": 1100}
    with pytest.raises(ConfigError, match="architecture gives layers as 2"):
        api.train(
            config,
            {"objective": "distill", "distill": {"teacher": str(teacher), "answers": "data", "architecture": stated}},
        )


@pytest.mark.parametrize("name", ["simpo", pytest.param("orpo", marks=pytest.mark.ci)])
def test_losses_without_a_reference_equal_trls(name, config, tmp_path, capsys):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    changes = ONE_UPDATE | {"objective": "dpo", "data.max_length": 48, "dpo": {"loss": name, "beta": 2.0}}
    (line,) = api.train(config, changes, data=list(pairs(6)), optimizer=optax.sgd)
    assert "reference" not in capsys.readouterr().err.replace("attention reference", "")
    model, means = oracles.load(source := config["model"]["source"]), []
    for side in ("chosen", "rejected"):
        found = answer_logits(model, [pair["prompt"] + pair[side] for pair in pairs(6)], source)
        means.append(torch.stack([-torch.nn.functional.cross_entropy(*each) for each in found]))
    trainer = SimpleNamespace(
        beta=2.0, simpo_gamma=0.5, alpha=0, label_smoothing=0, loss_type=name, accelerator=SimpleNamespace(device="cpu")
    )
    losses = (
        CPOTrainer.cpo_loss(trainer, *means)[0]
        if name == "simpo"
        else -means[0] - ORPOTrainer.odds_ratio_loss(trainer, *means)[0]
    )
    assert_same_update(line, losses.mean(), model, config, tmp_path)


def trained_by(trainer, arguments, source, records):
    class InOrder(trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer, model = oracles.trl_tokenizer(source), oracles.load(source)
    as_text = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    texts = datasets.Dataset.from_list([record | {"prompt": as_text(record["prompt"])} for record in records])
    found = InOrder(model, oracles.load(source), arguments, train_dataset=texts, processing_class=tokenizer)
    found.train()
    return model, found.state.log_history[:-1]


@pytest.mark.ci
def test_ipo_with_an_sft_term_equals_trls_with_one_pair_at_a_time(config, tmp_path):
    import trl

    changes = ONE_UPDATE | {"objective": "dpo", "data.max_length": 48, "run.steps": 2, "batch.global_rows": 3}
    changes |= {"dpo": {"loss": "ipo", "beta": 0.5, "sft_weight": 0.3}}
    lines = api.train(config, changes, data=list(pairs(6)), optimizer=optax.sgd)
    settings = {"gradient_accumulation_steps": 3, "loss_type": ["ipo", "sft"], "loss_weights": [1, 0.3], "beta": 0.5}
    arguments = trl.DPOConfig(**oracles.trl_settings(tmp_path, 1), max_steps=2, learning_rate=0.1, **settings)
    records = [pair | {side: pair[side][0]["content"] for side in ("chosen", "rejected")} for pair in pairs(6)]
    model, theirs = trained_by(trl.DPOTrainer, arguments, config["model"]["source"], records)
    np.testing.assert_allclose(column(lines, "loss"), column(theirs, "loss"), atol=1e-4, rtol=0)
    oracles.assert_same_change(tmp_path / "run/hf", model, config["model"]["source"], tmp_path / "theirs")


LABELLED = [
    {"prompt": chat["messages"][:1], "completion": chat["messages"][1]["content"], "label": number % 3 > 0}
    for number, chat in enumerate(chats(18))
]


@pytest.mark.ci
def test_kto_equals_trls_whose_batch_is_the_update(config, tmp_path, monkeypatch):
    import trl

    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **_: self)
    changes = ONE_UPDATE | {"objective": "kto", "run.steps": 3, "kto.beta": 0.2, "export.checkpoint": "last"}
    held_out = [each | {"completion": each["completion"] + "!"} for each in LABELLED[:7]]
    lines = api.train(config, changes, data=LABELLED, eval_data=held_out, optimizer=optax.sgd)
    arguments = trl.KTOConfig(**oracles.trl_settings(tmp_path, 6), max_steps=3, learning_rate=0.1, beta=0.2)
    model, theirs = trained_by(trl.KTOTrainer, arguments, config["model"]["source"], LABELLED)
    for name in ("grad_norm", "kl", "loss"):
        np.testing.assert_allclose(column(lines, name), column(theirs, name), atol=1e-4, rtol=0)
    oracles.assert_same_change(tmp_path / "run/hf", model, config["model"]["source"], tmp_path / "theirs")
    assert max(column(lines, "kl")) > 0.1 and column(lines, "eval_loss")[0] == pytest.approx(0.5)


def test_kto_reads_numbers_as_labels_and_expects_only_good_answers(config):
    records = [
        {"prompt": "Q", "completion": word, "Liked": liked} for word, liked in [("a", "1"), ("b", 0), ("c", 1.0)]
    ]
    given = api.runs._config(
        config, {"objective": "kto", "data.fields": {"label": "liked"}}, [x | {"prompt": "R"} for x in records], records
    )
    inputs = prepare_inputs(given, *open_source(given), datetime.date.today(), publish=False)
    assert labels_of(inputs.corpus.trained_parts, inputs.corpus.settings).tolist() == [True, False, True]
    assert [each.expected["content"] for each in held_out_prompts(inputs.corpus, inputs.tokenizer, 9)] == ["a", "c"]


def test_kto_names_an_example_without_a_label(config):
    with pytest.raises(api.DataError, match=r":2: this objective needs a label column"):
        api.preview(config, {"objective": "kto"}, data=[LABELLED[0], LABELLED[1] | {"label": "maybe"}])
