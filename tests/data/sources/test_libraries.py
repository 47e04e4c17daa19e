"""What `datasets`, pandas, Polars and Arrow write or hold gives what the same records give as JSON Lines."""

import datetime
import shutil

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from data.errors import DataError
from data.sources.memory import json_lines
from tests.data.sources.support import SAMPLES, sample
from tests.data.support import assistant, call, calling, chat, plain, texts, told, user

TWO_TOOLS = sample("two_tools.jsonl")
NULL = chat(user('Say "hi"\n'), calling(call("f", {"a": None})))
MIXED = [*sample("anthropic_blocks.jsonl"), NULL]


@pytest.mark.parametrize("form", ["parquet", "folder", "memory"])
def test_a_column_of_mixed_types_gives_its_values(form, build, write, tmp_path):
    records = [*MIXED[:1], chat(user('Say "hi"\n'), assistant([{"type": "text", "text": "é"}]))], MIXED
    for number, each in enumerate(records):
        held, path = datasets.Dataset.from_list(each, on_mixed_types="use_json"), tmp_path / f"{number}.{form}"
        assert "arrow.json" in str(held.data.schema.field("messages").type)
        if form == "memory":
            path = write(json_lines(held))
        else:
            held.to_parquet(path) if form == "parquet" else held.save_to_disk(path)
        assert plain(build(path)) == plain(build(each))


TABLES = {
    "datasets": datasets.Dataset.from_list,
    "streamed": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(),
    "pandas": pd.DataFrame,
    "pandas from Arrow": lambda records: pa.Table.from_pylist(records).to_pandas(integer_object_nulls=True),
    "pandas on Arrow": lambda records: pa.Table.from_pylist(records).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.Table.from_pylist,
    "generator": iter,
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_in_memory_adds_no_nulls(name, build, write, letters):
    corpus = build(write(json_lines(TABLES[name](TWO_TOOLS))))
    assert plain(corpus) == plain(build(TWO_TOOLS))
    assert '"arguments": {"port": "Hull"}}' in texts(corpus, letters)[0]


def test_the_nulls_of_a_table_that_was_saved_as_json_are_removed_and_counted(build):
    corpus = build(SAMPLES / "two_tools_with_nulls.jsonl")
    assert plain(corpus) == plain(build(TWO_TOOLS))
    assert told(corpus)[0].startswith("2 examples with null keys")


def test_a_null_that_is_meant_stays(build, letters):
    assert '{"a": null}' in texts(build([NULL]), letters)[0]


def test_a_frame_may_have_gaps_and_dates(build, write):
    records = [{"prompt": "Q", "response": "A", "system": "S"}, {"prompt": "Q", "response": "B"}]
    frame = pd.DataFrame(records).assign(day=[datetime.datetime(2024, 1, 2), None])
    corpus = build(write(json_lines(frame)))
    assert plain(corpus) == plain(build(records)) and "'day' (1 example)" in told(corpus)[0]
    with pytest.raises(DataError, match="a name of its own"):
        json_lines(frame.rename(columns={"day": "prompt"}))
    with pytest.raises(DataError, match=r"Record 1 .*bytes"):
        json_lines(frame.assign(image=b"x"))


@pytest.mark.parametrize("location", ["", "/*.arrow"])
def test_a_saved_data_set_is_read_without_what_map_left(location, build, letters, tmp_path):
    datasets.Dataset.from_dict({"text": list("abc")}).save_to_disk(tmp_path / "set", num_shards=2)
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"text": "mapped"})
    corpus = build(f"{tmp_path}/set{location}")
    assert texts(corpus, letters) == [f"{letter}<|endoftext|>" for letter in "abc"]
    assert "left out 1 file that state.json does not list" in told(corpus)[0]
    (tmp_path / "set/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"00001-of-00002\.arrow is missing"):
        build(tmp_path / "set")


def test_the_api_takes_a_frame_and_keeps_it_in_the_cache(tmp_path, capsys):
    from train import api

    frame = pd.DataFrame({"prompt": ["Is Hull open?"], "response": ["Yes."]})
    api.preview("tiny.yaml", {"cache": tmp_path / "cache", "data.eval": None}, data=frame)
    assert "Is Hull open?" in capsys.readouterr().out
    [stored] = (tmp_path / "cache/records").iterdir()
    assert stored.read_text() == '{"prompt": "Is Hull open?", "response": "Yes."}\n'


@pytest.mark.ci
def test_a_run_on_records_resumes_with_another_cache(tmp_path, visible_devices):
    from train import api

    records, settings = [{"prompt": "Q", "response": "A"}], {"output": tmp_path / "run", "data.eval": None}
    api.train("tiny.yaml", settings | {"run.steps": 1, "cache": tmp_path / "first"}, data=records)
    shutil.rmtree(tmp_path / "first")
    lines = api.train("tiny.yaml", settings | {"run.steps": 2, "cache": tmp_path / "second"}, data=records)
    assert lines[-1]["step"] == 2
