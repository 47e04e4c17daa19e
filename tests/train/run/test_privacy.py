"""Private text stays where the user put it."""

import os
import stat
import tempfile
import time
from pathlib import Path

import pytest
from etils import epath

from data.storage.files import file_names
from tests.buckets import on_stores
from tests.train.methods.test_rewards import grpo  # noqa: F401
from tests.train.support import chats, write_config, write_lines
from train import api, cache
from train.serving.model import ServedModel

SECRET = "The staff code is ZEBRA."


def holding(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_system_prompt_from_the_data_is_in_no_export_but_the_run_keeps_it(config, tmp_path):
    records = [{"messages": [{"role": "system", "content": SECRET}, *chat["messages"]]} for chat in chats(8)]
    api.train(config, {"run.steps": 1, "lora.rank": 2}, data=records)
    assert holding("ZEBRA", tmp_path / "run") == [tmp_path / "run/system.txt"]
    for export in ("hf", "adapter"):
        assert "Callers must send it" in (tmp_path / "run" / export / "README.md").read_text()
    assert [ServedModel(str(tmp_path / each)).tokenizer.defaults.system for each in ("run", "run/hf")] == [SECRET] * 2


def test_a_card_gets_no_text_or_paths(config, tmp_path):
    api.train(config, {"run.steps": 1, "data.system": SECRET, "tokenizer.template_vars": {"a": SECRET}})
    assert SECRET in (tmp_path / "run/hf/chat_template.jinja").read_text()
    card = (tmp_path / "run/hf/README.md").read_text()
    assert "ZEBRA" not in card and "train.jsonl" not in card


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_copies_are_no_more_open_than_their_source(mode, config, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        os.chmod(file := write_lines(Path(folder, "chats.jsonl"), [*chats(20), {"messages": 1}]), mode)
        changes = {
            "data": {"train": file, "eval": 0.2, "on_error": "skip"},
            "cache": tmp_path / "cache",
            "log.samples": 1,
        }
        api.train(config, changes | {"run.steps": 1, "eval": {"scores": "exact_match", "max_new_tokens": 2}})
    for name in ("held_out/source_1.jsonl", "report.html", "answers/1.jsonl", "samples.json", "skipped.txt"):
        assert bool((tmp_path / "run" / name).stat().st_mode & stat.S_IROTH) == (mode == 0o644), name
    api.preview(config, {"cache": tmp_path / "cache"}, data=chats(2))
    kept = [*tmp_path.glob("cache/*"), *tmp_path.glob("cache/records/*"), *tmp_path.glob("cache/tokens/*/*")]
    assert len(kept) > 7 and not any(each.stat().st_mode & 0o077 for each in kept)


def test_the_cache_has_a_limit_and_a_command(config, tmp_path, monkeypatch, command):
    config = config | {"cache": str(folder := tmp_path / "cache")}
    api.preview(config)
    (folder / "records/mine.jsonl").write_text("not podtune's")
    for number in range(3):
        (old := folder / f"records/{number:032}.jsonl").write_bytes(bytes(2**20))
        os.utime(old, (time.time() - 9999 + number,) * 2)
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(1.5 / 1024))
    api.preview(config)
    assert sorted(os.listdir(folder / "records")) == [f"{2:032}.jsonl", "mine.jsonl"]
    file = write_config(tmp_path / "config.yaml", config)
    assert "records: 1.0 MiB" in command("cache", "--config", file).out and os.listdir(folder / "tokens")
    command("cache", "--clear", "--config", file)
    assert [each.name for each in folder.rglob("*") if each.is_file()] == ["mine.jsonl"]


@pytest.mark.ci
def test_generate_uses_the_runs_cache(config, tmp_path):
    api.train(config, {"run.steps": 1, "cache": tmp_path / "cache"})
    before = len(os.listdir(tmp_path / "cache/programs"))
    api.generate(tmp_path / "run", ["a"], max_new_tokens=3, temperature=0.37)
    assert len(os.listdir(tmp_path / "cache/programs")) > before


@pytest.mark.ci
@on_stores("gs", pytest.param("s3", marks=pytest.mark.slow))
def test_a_run_in_a_bucket_uploads_only_its_own_programs_and_its_card_has_no_address(config, bucket):
    (cache.cache_at() / "programs/another-runs").write_text("A program")
    api.train(config, {"run.steps": 1, "output": bucket})
    assert "another-runs" not in file_names(epath.Path(bucket) / "cache/programs")
    api.train(config, {"run.steps": 2, "output": bucket})
    assert bucket[:5] not in (epath.Path(bucket) / "hf/README.md").read_text()
    (kept,) = file_names(epath.Path(bucket) / "finished")
    assert kept.startswith("1-") and "config.json" in file_names(epath.Path(bucket) / "finished" / kept / "hf")


def test_grpos_card_counts_only_the_prompts_tokens(grpo, tmp_path):  # noqa: F811
    api.train(
        grpo,
        {"output": tmp_path / "run", "run.steps": 1},
        data=[{"prompt": [{"role": "user", "content": "a"}], "size": 1}],
    )
    assert "| training | 1 | 20 |  |" in (tmp_path / "run/hf/README.md").read_text()
