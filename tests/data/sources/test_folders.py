import re

import pytest

from data.errors import DataError
from data.sources.files import File
from data.sources.folders import find_files
from tests.data.support import texts, told


def names(location, **options):
    files, notes, warnings = find_files(str(location), **options)
    return [file.path.partition("/set/")[2] for file in files], notes + warnings


def test_listing_reads_no_data_file(write, tmp_path, monkeypatch):
    monkeypatch.setattr(File, "open", pytest.fail)
    for name in ("a.arrow", "b.txt", "c.json"):
        write("", f"set/{name}")
    assert names(tmp_path / "set") == (["a.arrow", "b.txt", "c.json"], [])


def test_only_notices_are_left_out_and_doubtful_ones_are_counted(write, tmp_path):
    for name in ("licensed_drivers.txt", "LICENSE", "Licence.txt", "README.md", "license_plates.txt", "readme.json"):
        write("x", f"set/{name}")
    found, [warning] = names(tmp_path / "set")
    assert found == ["licensed_drivers.txt"]
    assert re.search("left out 2 files named like a README or a licence, first .*license_plates.txt", warning)


@pytest.mark.parametrize("location", ["set", "set/*"])
def test_linked_folders_are_read(location, write, tmp_path):
    for name in ("set/a.jsonl", "other/b.jsonl", "beside.jsonl"):
        write("", name)
    (tmp_path / "set/more").symlink_to(tmp_path / "other")
    (tmp_path / "other/again").symlink_to(tmp_path / "other")
    (tmp_path / "other/up").symlink_to(tmp_path)
    assert names(tmp_path / location)[0] == ["a.jsonl", "more/b.jsonl"]


def test_files_that_a_pattern_misses_behind_a_link_are_counted(write, tmp_path):
    for name in ("set/a/train.jsonl", "other/train.jsonl"):
        write("", name)
    (tmp_path / "set/b").symlink_to(tmp_path / "other")
    (tmp_path / "set/latest").symlink_to("a")
    [warning] = names(tmp_path / "set/*/train.jsonl")[1]
    assert "left out 1 file behind a link" in warning and "b/train.jsonl" in warning


def test_a_folder_with_two_names_is_read_once(write, tmp_path):
    write("", "set/v2/a.jsonl")
    for name in ("latest", "z"):
        (tmp_path / "set" / name).symlink_to("v2")
    assert names(tmp_path / "set")[0] == ["v2/a.jsonl"]


@pytest.mark.parametrize("held", ["test.jsonl", "data/validation-00000-of-00001.parquet", "dev/a.csv", "a_Test.json"])
def test_a_held_out_split_among_the_files_is_named(held, write, tmp_path):
    for name in (held, "train.jsonl", "latest_devices.jsonl"):
        write("", f"test/set/{name}")
    for location in ("test/set", "test/set/**"):
        files, [note] = names(tmp_path / location, role="train")
        assert files == ["latest_devices.jsonl", "train.jsonl"] and names(tmp_path / location, role="eval")[0] == [held]
        assert f"1 file of a test or validation split, first {tmp_path}/test/set/{held}" in note
    assert names(tmp_path / "test/set/*[ns].jsonl", role="train")[1] == []


def test_documents_are_whole_files(write, build, letters, tmp_path):
    for name in ("a.txt", "b.txt", "c.md", "src/test_d.py", "README.md", "e.png"):
        write(f"\ufeff{name}\r\n\r\n  end\r\n", f"set/{name}")
    write([{"text": "record"}], "set/f.jsonl")
    write("\n", "set/g.rst")
    corpus = build(tmp_path / "set", documents=True)
    whole = [f"{name}\n\n  end\n" for name in ("a.txt", "b.txt", "c.md", "src/test_d.py")]
    assert texts(corpus, letters) == [text + "<|endoftext|>" for text in [*whole[:3], "record", whole[3]]]
    assert "kept 5 of 6 examples; dropped 1 empty" in corpus.summary()[0]
    assert [re.search(r"left out 1 file .*/(.*)\.$", each)[1] for each in told(corpus)] == ["README.md", "e.png"]
    others, lines = told(build(tmp_path / "set"))
    assert re.search("left out 4 files.*data.documents: true", others)
    assert re.search("each line of its 2 .txt files is an example.*data.documents: true", lines)


def test_a_document_past_the_limit_is_refused_and_not_cut(write, build):
    with pytest.raises(DataError, match=r"a\.md:1: .*more than 8,000,000"):
        build(write(" " * 8_000_001 + "x", "a.md"), documents=True)


def test_a_workbook_beside_other_data_is_left_out(write, tmp_path):
    for name in ("a.xlsx", "~$a.xlsx"):
        write("", f"set/{name}")
    assert names(tmp_path / "set") == (["a.xlsx"], [])
    write("", "set/a.csv")
    found, [warning] = names(tmp_path / "set")
    assert found == ["a.csv"] and "left out 1 file in .xlsx" in warning


def test_what_looks_like_a_hub_id_gets_its_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="hf://datasets/openai/gsm8k"):
        find_files("openai/gsm8k")
    with pytest.raises(DataError) as error:
        find_files("sets/train.jsonl")
    assert "hf://" not in str(error.value)
