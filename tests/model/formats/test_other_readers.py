"""Exports in transformers 4 and in Eole. Each is installed in a folder of its own, and borrows our torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data.text.tokenizer import load_tokenizer
from model.formats.source import open_model
from tests.data.support import sentencepiece_model
from tests.model.formats.support import (
    FAMILIES,
    IDS,
    assert_identical,
    in_transformers,
    logits,
    read_all,
    read_json,
    save_family,
    tiny,
    write_large_vocabulary,
    write_model,
)
from tests.model.support import decoder_of
from train.convert import convert

pytestmark = pytest.mark.ci

TRANSFORMERS_4 = "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2"
EOLE = (
    "eole==0.6.4 colorama configargparse fastapi lxml pillow portalocker pyahocorasick pyonmttok rapidfuzz sacrebleu "
    "six starlette tabulate torch-optimi uvicorn waitress"
)
TEXT = "Zürich in 2024!\n\nx  y"
CHAT = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Rain."}]


def run_outside(packages, script, work, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", tmp_path / "packages", *packages.split()], check=True)
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("outside") / script],
        input=json.dumps(work, default=str),
        env=os.environ | {"PYTHONPATH": str(tmp_path / "packages"), "USE_FLAX": "0"},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(result.stdout)


def next_token_log_probs(logits_BLV):
    log_probs_BLV = logits_BLV - np.logaddexp.reduce(logits_BLV, axis=-1, keepdims=True)
    return np.take_along_axis(log_probs_BLV[:, :-1], IDS[:, 1:, None], axis=-1)[..., 0]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """By family: a folder that transformers 5 saved, with a tokenizer, and the model's logits."""
    found = {}
    for family in FAMILIES:
        folder = tmp_path_factory.mktemp("original")
        found[family] = folder, logits(save_family(family, folder))
        load_tokenizer("bytes").save(folder)
    return found


def test_transformers_4_and_5_read_an_export_alike(originals, tmp_path):
    from transformers import AutoTokenizer

    for family, (folder, _) in originals.items():
        convert(str(folder), str(tmp_path / family), to="hf")
    work = [(tmp_path / family, IDS.tolist(), CHAT) for family in originals]
    results = run_outside(TRANSFORMERS_4, "in_transformers_4.py", work, tmp_path)
    for (family, (_, expected)), old in zip(originals.items(), results, strict=True):
        np.testing.assert_allclose(old["logits"], expected, atol=1e-5, rtol=0, err_msg=family)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / family)
        assert old["chat"] == tokenizer.apply_chat_template(CHAT)["input_ids"]
        assert old["text"] == tokenizer.encode(TEXT) == load_tokenizer("bytes").encode(TEXT)
        assert old["stop_ids"] == in_transformers(tmp_path / family).generation_config.eos_token_id


def test_transformers_4_keeps_our_defaults_our_sentencepiece_ids_and_its_regex(tmp_path):
    from transformers import AutoTokenizer

    lines = (Path(__file__).parents[3] / "LICENSE").read_text().splitlines()
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(lines))
    tokenizers = {}
    for name, settings in {"first": {}, "always": {"legacy": True}, "never": {"add_prefix_space": False}}.items():
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizers[name] = load_tokenizer(str(tmp_path), chat_template="chatml", system="Be brief.")
        write_model(tmp_path / name, tiny(vocab_size=602), tokenizer=tokenizers[name])
    folders = [write_large_vocabulary(tmp_path), *(tmp_path / name for name in tokenizers)]
    large, *results = run_outside(TRANSFORMERS_4, "in_transformers_4.py", [(x, [[1]], CHAT) for x in folders], tmp_path)
    assert not large["doubts_the_regex"]
    for (name, ours), old in zip(tokenizers.items(), results, strict=True):
        new = AutoTokenizer.from_pretrained(tmp_path / name)
        assert old["text"] == new.encode(TEXT) == [ours.bos_id, *ours.encode(TEXT)]
        text = ours.template(has_tools=False).render([{"role": "system", "content": "Be brief."}, *CHAT], [])
        assert old["chat"] == new.apply_chat_template(CHAT)["input_ids"] == ours.encode(text)


def test_eole_runs_our_folders_and_we_read_its_own(originals, tmp_path):
    expected = {}
    for family in originals.keys() - {"qwen2.5"}:  # Eole has no YaRN
        convert(str(originals[family][0]), str(tmp_path / family), to="eole")
        expected[family] = next_token_log_probs(originals[family][1])
    # transformers has none of these, so Eole is compared with our own decoder.
    for name, switches in {
        "interleaved": {"rope_interleaved": True, "qkv_bias": True},
        "parallel": {"parallel_residual": True},
        "shared": {"parallel_residual": True, "shared_norm": True},
    }.items():
        arrays = write_model(tmp_path / name, tiny(**switches), to="eole", tokenizer=load_tokenizer("bytes"))
        expected[name] = next_token_log_probs(np.asarray(decoder_of(tiny(**switches), arrays)(IDS)))
    sources = {family: tmp_path / f"{family}.hf" for family in ("llama3.1", "smollm2", "mistral", "qwen2", "qwen3")}
    for family, source in sources.items():
        convert(str(originals[family][0]), str(source), to="hf")

    work = {
        "convert": [(source, source.with_suffix(".theirs")) for source in sources.values()],
        "run": [(tmp_path / name, IDS.tolist(), TEXT) for name in expected],
    }
    for name, found in zip(expected, run_outside(EOLE, "in_eole.py", work, tmp_path), strict=True):
        np.testing.assert_allclose(
            next_token_log_probs(found["logits"]), expected[name], atol=1e-4, rtol=0, err_msg=name
        )
        assert (found["text"], found["answers"]) == (load_tokenizer("bytes").encode(TEXT), 1)
    for source, theirs in work["convert"]:
        convert(str(theirs), str(back := source.with_suffix(".back")), to="hf")
        assert open_model(str(back)).architecture == open_model(str(source)).architecture
        assert_identical(read_all(back), read_all(source))
        assert load_tokenizer(str(back)).encode(TEXT) == load_tokenizer("bytes").encode(TEXT)
        assert read_json(back / "tokenizer_config.json")["chat_template"] == load_tokenizer("bytes").chat_template
