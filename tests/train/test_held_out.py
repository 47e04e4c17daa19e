"""Held-out data: what is also trained on is counted, and a fraction's split stays with its run."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.settings import Source
from tests.data.conftest import build, letters, write  # noqa: F401
from tests.data.support import quick
from tests.train.support import chats, metrics, write_lines
from train import api

texts = st.lists(st.text("ab", min_size=1, max_size=14), min_size=1, max_size=12)


@quick
@given(trained=texts, held=texts)
def test_repeated_records_are_counted_whole_however_they_are_split(trained, held, build, write):  # noqa: F811
    evaluation = (Source(write([{"text": text} for text in held])),)
    corpus = build([{"text": text} for text in [*trained, "other"]], eval=evaluation, max_length=5)
    count = sum(text in held for text in trained)
    assert re.findall(r"(\d+) left out of training", corpus.summary()[0]) == [str(count)] * bool(count)


def test_a_run_that_began_with_copies_on_both_sides_keeps_them_and_is_warned(build):  # noqa: F811
    corpus = build([{"text": "same"}] * 20, eval=0.25, revision=3)
    assert len(corpus.train) == 15 and corpus.warnings()[0].startswith("This run began with 15 examples both")


@quick
@given(kinds=st.lists(st.sampled_from(["good", "good", "long", "empty", "bad"])), is_pairs=st.booleans())
def test_the_kept_records_are_those_that_were_held_out(kinds, is_pairs, build):  # noqa: F811
    def record(number, kind):
        answer = {"good": f"n{number}", "long": "x" * 200, "empty": "", "bad": {"no": 1}}[kind]
        return {"prompt": "p", "chosen": answer, "rejected": "r"} if is_pairs else {"prompt": "p", "response": answer}

    records = [record(*each) for each in enumerate(["good", *kinds, "good"])]
    settings = {"pairs": is_pairs, "max_length": 60, "on_error": "skip", "max_dropped": 1}
    corpus = build(records, eval=0.4, **settings)
    again = build([record for _, record in corpus.held_out_records()[0]], **settings)
    assert [ids.tolist() for ids, _ in again.train] == [ids.tolist() for ids, _ in corpus.eval]


def test_eval_scores_the_runs_own_split_after_its_data_has_changed(config, tmp_path, capsys):
    records = list(chats(30))
    changes = {"data.train": write_lines(tmp_path / "data.jsonl", records), "data.eval": 0.2, "run.steps": 2}
    api.train(config, changes)
    kept = [json.loads(line) for line in (tmp_path / "run/held_out/source_1.jsonl").read_text().splitlines()]
    assert len(kept) == 6 and all(record in records for record in kept)
    logged, changes["model.source"] = metrics(tmp_path / "run")[-1]["eval_loss"], str(tmp_path / "run")
    for change in (
        lambda path: None,
        lambda path: write_lines(path, [*chats(9, seed=5), *records]),
        type(tmp_path).unlink,
    ):
        change(tmp_path / "data.jsonl")
        assert api.evaluate(config, changes)["eval_loss"] == pytest.approx(logged, rel=1e-5)
    said = capsys.readouterr().err
    assert "its own copy is used" in said and "Training includes" not in said
