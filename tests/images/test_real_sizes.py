"""SmolVLM's real weights, and two large models compiled for chips that are not here."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import transformers

from benchmarks.images import LARGE, MODEL, traced_tower, without_weights
from model import platforms
from tests.images.support import chat, picture, their_inputs, their_log_probs
from tests.model.support import mesh_of
from tests.train.plan.test_plan import estimated
from tests.train.support import environment
from train.answers.requests import rendered
from train.config.schema import ParallelConfig
from train.hosts.machine import installed_cuda_extra
from train.plan.planner import make_plan
from train.serving.model import ServedModel
from train.step import TrainStep

pytestmark = pytest.mark.ci


def test_smolvlm_is_given_the_tokens_and_pixels_of_its_own_processor():
    tokenizer, processor = ServedModel(MODEL).tokenizer, transformers.AutoProcessor.from_pretrained(MODEL)
    for seed, size in enumerate([(640, 480), (301, 1003), (100, 100), (2500, 700)]):
        image = picture(seed, *size)
        messages = chat(image, "What is it?") if seed % 2 else chat("What is this?", image)
        [ours], theirs = rendered([messages], None, tokenizer), their_inputs(processor, messages)
        assert tokenizer.images.plain_ids(ours.ids).tolist() == theirs["input_ids"][0].tolist()
        tiles = np.stack(tokenizer.images.pixels(list(tokenizer.images.images)[-1]))
        np.testing.assert_allclose(tiles / 127.5 - 1, theirs["pixel_values"][0].permute(0, 2, 3, 1), atol=1e-6)


def test_smolvlm_gives_transformers_log_probs(tmp_path):
    (image := picture(0, 600, 250)).save(tmp_path / "picture.png")
    config = {
        "output": str(tmp_path / "run"),
        "model": {"source": MODEL, "compute_dtype": "float32"},
        "images": {"max_tokens": 256},
    }
    answer = "A blur of soft colours, under some grain."
    record = {"messages": chat("picture", "Describe it.", answer=answer)}
    record["messages"][0]["content"][0] = {"type": "image", "path": str(tmp_path / "picture.png")}
    config |= {"lora": {}, "batch": {"length": 256}}
    code = f"import podtune; print(podtune.Trainer({config}).log_probs([{record}])[0].tolist())"
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment(optimised=True)))
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32").requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 1024})
    expected = their_log_probs(model, processor, chat(image, "Describe it.", answer=answer))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("recipe", LARGE)
def test_large_models_lower_for_a_tpu(recipe, tmp_path, monkeypatch, eight_devices):
    monkeypatch.setattr(platforms, "target", lambda: "tpu")
    tower, traced = traced_tower(without_weights(recipe, tmp_path))
    workload, plan = estimated("v6e-8", recipe, **{"lora.rank": 16})
    workload = dataclasses.replace(workload, tower=tower)
    layout = make_plan(workload, ParallelConfig(), plan.hardware, 64, None).chosen.layout
    accumulate = TrainStep(workload, layout, mesh_of(*layout.mesh)).programs()["accumulate"]
    texts = [
        each.lower(lowering_platforms=("tpu",)).as_text()
        for each in (traced, accumulate.jitted.trace(*accumulate.arguments))
    ]
    assert all(f"x{tower.feature_size}xbf16>" in text for text in texts)
    assert ("splash" in texts[1]) != tower.is_bidirectional


@pytest.mark.slow
@pytest.mark.skipif(not installed_cuda_extra(), reason="the cuda extra is not installed")
@pytest.mark.parametrize("recipe", LARGE)
def test_large_models_fit_one_h100_with_lora(recipe, tmp_path):
    call = f"benchmarks.images.on_an_h100({recipe!r}, pathlib.Path({str(tmp_path)!r}))"
    code = f"import json, pathlib, benchmarks.images; print(json.dumps({call}))"
    facts = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment(optimised=True)))
    assert facts["fits"] and facts["estimated_memory_gib"] == pytest.approx(facts["memory_gib"], rel=0.15)
    assert facts["tower_bytes"] <= facts["estimated_tower_bytes"]
