"""Held-out data: what is also trained on is counted, and a fraction's split stays with its run."""

import json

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
    said = build([{"text": text} for text in trained], eval=evaluation, max_length=5).warnings()
    count = sum(text in trained for text in held)
    expected = [f"Training includes {count} of the {len(held)} held-out"] * bool(count)
    assert [warning.partition(" example")[0] for warning in said] == expected


def test_a_fraction_that_repeats_training_examples_and_a_file_on_both_sides_are_named(build, write, tmp_path):  # noqa: F811
    [warning] = build([{"text": "same"}] * 20, eval=0.25).warnings()
    assert warning.startswith("Training includes 5 of the 5 held-out examples")
    write([{"text": "one"}], "folder/a.jsonl")
    held = write([{"text": "two"}, {"text": "three"}], "folder/b.jsonl")
    first, second = build(tmp_path / "folder", eval=(Source(held),)).warnings()
    assert first == f"data.train includes 1 file of data.eval, first {held}."
    assert second.startswith("Training includes 2 of the 2 ")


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
