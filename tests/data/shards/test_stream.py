"""What training reads from shards, against what it reads from the token cache."""

import datetime
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.errors import DataError
from data.rows.cache import TARGET
from data.rows.loader import load
from data.shards.store import Folder, encode_rows
from tests.data.shards.support import documents, epoch, opened, sequences, write_corpus
from tests.data.support import quick
from tests.train.support import column, metrics, results, write_lines


@pytest.mark.parametrize("changes", [[], ["batch.packing=false"], ["data.shuffle=false"], ["data.train={chats}"]])
def test_an_epoch_has_the_sequences_of_the_token_cache(changes, pretraining, inputs, command, monkeypatch):
    monkeypatch.setattr("data.shards.write.SHARD_BYTES", 6000)
    changes = [each.format(chats=inputs / "train.jsonl") for each in changes]
    cached = opened(pretraining, *changes)
    command("prepare", "--config", pretraining, *changes)
    streamed = opened(pretraining, *changes)
    assert type(streamed.rows).__name__ == "RowStream"
    assert sequences(streamed.rows) == sequences(streamed.rows, 10**6) == sequences(cached.rows)
    assert (epoch(streamed.rows) == epoch(streamed.rows, 1)) == ("data.shuffle=false" in changes)
    assert streamed.corpus.summary()[1:] == cached.corpus.summary()
    assert streamed.corpus.train.length_counts.tolist() == cached.corpus.train.length_counts.tolist()
    for name in ("special_ids", "stop_ids", "systems", "has_split", "has_dropped"):
        assert getattr(streamed.corpus, name) == getattr(cached.corpus, name)


def test_each_document_of_a_row_is_its_own_segment(pretraining, command):
    command("prepare", "--config", pretraining)
    inputs = opened(pretraining)
    [batch] = load(inputs.rows, [np.arange(inputs.rows.per_epoch)])
    follows_an_end = (batch.tokens[:, :-1] == inputs.tokenizer.eos_id) & (batch.segments[:, 1:] > 0)
    assert follows_an_end.sum() > 30
    assert (np.diff(batch.segments)[follows_an_end] == 1).all()
    assert not batch.positions[:, 1:][follows_an_end].any() and not batch.targets[:, 1:][follows_an_end].any()


def test_the_next_seed_is_not_the_next_epoch(pretraining, command):
    command("prepare", "--config", pretraining)
    assert epoch(opened(pretraining, "seed=1").rows) not in [epoch(opened(pretraining).rows, n) for n in (0, 1)]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("unit", ["examples", "tokens"])
def test_weights_are_shares_of_examples_or_of_tokens(unit, sharded, pretraining, command, tmp_path):
    short = write_corpus(tmp_path / "short", 1, 400, letters="xyz", longest=20)
    sources = [{"path": str(tmp_path / "corpus"), "weight": 3}, {"path": short, "weight": 1}]
    changes = [f"data.train={json.dumps(sources)}", f"data.mix_by={unit}"]
    if sharded:
        command("prepare", "--config", pretraining, *changes)
    inputs, drawn = opened(pretraining, *changes), Counter()
    seen = sequences(inputs.rows)
    for (ids, _), times in seen.items():
        drawn[chr(ids[0]) in "xyz"] += times * (len(ids) if unit == "tokens" else 1)
    assert drawn[True] / drawn.total() == pytest.approx(0.25, abs=0.005)
    assert len({ids for ids, _ in seen if chr(ids[0]) == "x"}) == 400
    assert any(line.startswith(short) and ("25." in line or "24.9%" in line) for line in inputs.corpus.summary())


@pytest.mark.parametrize("sharded", [False, True])
def test_a_run_stops_at_its_budget_of_tokens(sharded, pretraining, command, tmp_path):
    if sharded:
        command("prepare", "--config", pretraining)
    command("--config", pretraining, "run.steps=null", "run.tokens=5k")
    assert sum(column(metrics(tmp_path / "run"), "tokens")) == pytest.approx(5000, abs=4 * 96)
    assert "not both" in command("--config", pretraining, "run.tokens=20k", status=2).err
    assert "such as 500M" in command("--config", pretraining, "run.tokens=many", status=2).err


def test_a_run_needs_no_corpus_and_resumes_exactly(pretraining, command, stop_at, tmp_path):
    shared = ["--config", pretraining, f"shards={tmp_path / 'shards'}", "data.eval=0.1", "log.samples=1"]
    command("prepare", *shared)
    shutil.rmtree(tmp_path / "corpus")
    command(*shared, f"output={tmp_path / 'unbroken'}")
    stop_at(3)
    command(*shared, status=75)
    moved = f"shards={(tmp_path / 'shards').rename(tmp_path / 'moved')}"
    assert "Resuming after update 3" in command(*shared, moved).err
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    scores = json.loads(command("eval", *shared, moved, f"model.source={tmp_path / 'run'}", "--json").out)
    assert scores["eval_loss"] == pytest.approx(metrics(tmp_path / "run")[-1]["eval_loss"], rel=1e-5)
    assert "Example 3" in command("preview", *shared, moved).out


def test_a_held_out_fraction_has_no_copy_in_training(pretraining, command, tmp_path):
    for name in ("a", "b"):
        write_lines(tmp_path / f"corpus/{name}.jsonl", documents(400, 9, longest=90))
    whole = sequences(opened(pretraining).rows)
    command("prepare", "--config", pretraining, "data.eval=0.2")
    inputs = opened(pretraining, "data.eval=0.2")
    trained, held = sequences(inputs.rows), sequences(inputs.eval_rows)
    assert trained + held == whole and held.total() / whole.total() == pytest.approx(0.2, abs=0.05)
    assert not {each for each in trained & held if len(each[0]) > 9}  # the ends of split documents may be alike


def test_held_out_files_are_compared_with_the_corpus_as_it_is_prepared(pretraining, command, tmp_path):
    held = write_lines(tmp_path / "held.jsonl", [*documents(3, 2), *documents(4, 77)])
    said = command("prepare", "--config", pretraining, f"data.eval={held}").err
    assert "the copies of 3 examples of data.eval are left out" in said
    write_lines(held, documents(4, 78))
    assert "this data.eval" in command("--config", pretraining, f"data.eval={held}", status=2).err


def test_a_template_keeps_the_date_of_its_shards(pretraining, inputs, command, tmp_path, monkeypatch):
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    (tmp_path / "dated.jinja").write_text(template + "{{ 'assistant: ' * add_generation_prompt }}")
    changes = [f"tokenizer.chat_template={tmp_path / 'dated.jinja'}", f"data.train={inputs / 'train.jsonl'}"]
    past = type("Past", (datetime.date,), {"today": staticmethod(lambda: datetime.date(1999, 1, 1))})
    with monkeypatch.context() as patch:
        patch.setattr("train.commands.prepare.datetime", type("Module", (), {"date": past}))
        command("prepare", "--config", pretraining, *changes)
    assert "1999user: " in command("preview", "--config", pretraining, *changes).out


words = st.lists(st.tuples(st.integers(0, 2**30 - 1), st.booleans()), min_size=1, max_size=4)


@quick
@given(rows=st.lists(st.lists(words, min_size=1, max_size=3), min_size=1, max_size=3), bit=st.integers(0, 10**6))
def test_a_row_comes_back_as_written_or_its_damage_is_named(rows, bit, tmp_path):
    folder = Folder(str(tmp_path))
    stored = [[np.array([token | int(TARGET) * flag for token, flag in each], "u4") for each in row] for row in rows]
    content = bytearray(encode_rows(stored, len(rows), 12))
    folder.write("rows", content)
    for number, row in enumerate(rows):
        assert [list(zip(*each, strict=True)) for each in folder.read_row("rows", number, 12)] == row
    place = bit // 8 % len(content)
    content[place] ^= 1 << bit % 8
    for damaged in (content, content[:place]):
        folder.write("rows", damaged)
        with pytest.raises(DataError, match="rows is damaged"):
            folder.read_row("rows", place // 56, 12)


def test_shards_of_version_1_give_the_rows_that_they_gave(monkeypatch, tmp_path):
    """Never write the sample again: later versions must read it as it is."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy"))
    inputs, expected = opened("config.yaml"), json.loads(Path("expected.json").read_text())
    rows = [[inputs.tokenizer.decode(ids) for ids, _ in row] for row in inputs.rows.read(range(12))]
    assert {"rows": rows, "fingerprint": inputs.corpus.fingerprint, "order": inputs.rows.version} == expected
