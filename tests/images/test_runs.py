"""Runs on images: every method, layouts, resuming, and what is exported and shown."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from etils import epath

import podtune
from tests.buckets import on_stores
from tests.images.support import chat, picture, processor_of, their_inputs, their_log_probs
from tests.model.families.support import in_ci, in_transformers
from tests.train.conftest import command, stop_at  # noqa: F401
from tests.train.support import Hosts, column, metrics, results, write_config, write_lines


@pytest.fixture
def records(tmp_path):
    """Three with an image each and one with two, and then text alone."""
    for number in range(5):
        picture(number, 20 + 9 * number, 40 - 5 * number).save(tmp_path / f"{number}.png")
    images = [["0.png"], ["1.png"], ["2.png"], ["3.png", "4.png"], [], []]
    return [
        {"prompt": f"Say {'it' if each else n}.", "completion": f"It is {n}.", "images": each}
        for n, each in enumerate(images)
    ]


@pytest.fixture
def run(settings, records, tmp_path):
    def run(family="idefics3", **sections):
        files = {
            "train": write_lines(tmp_path / "train.jsonl", records[1:]),
            "eval": write_lines(tmp_path / "eval.jsonl", records[:1]),
        }
        return settings(family, data=files, run={"steps": 3}, optimizer={"learning_rate": 3e-3}) | sections

    return run


def held_out_chat(tmp_path):
    from PIL import Image

    return chat(Image.open(tmp_path / "0.png"), "Say it.", answer="It is 0.")


@pytest.mark.parametrize(
    ("family", "lora"),
    [("idefics3", {"rank": 4}), *in_ci(("qwen3_vl", None), ("gemma3", {"rank": 4, "quantize": "int8"}))],
)
def test_transformers_gives_the_held_out_loss_from_the_export(family, lora, run, tmp_path, command):  # noqa: F811
    config = run(family, lora=lora, images={"max_tokens": 16}, log={"samples": 1})
    lines, output = podtune.train(config, {"export.checkpoint": "last"}), tmp_path / "run"
    processor, messages = processor_of(output / "hf"), held_out_chat(tmp_path)
    models = [in_transformers(output / "hf")]
    if lora and "quantize" not in lora:
        models.append(
            peft.PeftModel.from_pretrained(in_transformers(Path(config["model"]["source"])), output / "adapter")
        )
        assert torch.equal(
            *(their_inputs(x, messages)["input_ids"] for x in (processor, processor_of(output / "adapter")))
        )
    for model in models:
        assert -their_log_probs(model, processor, messages).mean().item() == pytest.approx(
            lines[-1]["eval_loss"], abs=1e-4
        )
    assert podtune.evaluate(output)["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], abs=1e-4)
    assert (output / "report.html").read_text().count(
        '<img src="data:image/jpeg'
    ) == 1 + 4  # a sample's, and the suspects'

    asked = ["generate", output, "--json", "--temperature=0", "--max-new-tokens=5", "--dtype=float32"]
    answer = json.loads(command(*asked, "--image", tmp_path / "0.png", "--prompt", "Say it.").out)["ids"]
    inputs = their_inputs(processor, messages[:1])
    image_id = models[0].config.image_token_id
    theirs = models[0].generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=[image_id])
    assert answer == theirs[0, inputs["input_ids"].shape[1] :].tolist()
    assert json.loads(command(*asked, "--input", tmp_path / "eval.jsonl").out)["ids"] == answer


def test_a_run_resumes_exactly_unless_an_image_has_changed(run, tmp_path):
    podtune.train(run(), {"output": tmp_path / "whole"})
    podtune.train(run(), callbacks=[lambda line: line["step"] == 1])
    original = (tmp_path / "2.png").read_bytes()
    picture(8, 38, 30).save(tmp_path / "2.png")
    with pytest.raises(Exception, match="the data is not what the run started with"):
        podtune.train(run())
    (tmp_path / "2.png").write_bytes(original)
    podtune.train(run())
    assert column(metrics(tmp_path / "run"), "loss") == column(metrics(tmp_path / "whole"), "loss")


def test_preview_shows_each_image_and_shards_refuse_them(run, tmp_path, command):  # noqa: F811
    file = write_config(tmp_path / "config.yaml", run())
    shown = command("preview", "--config", file).out
    assert f"Image {tmp_path / '1.png'}: 29 x 35, 20 tokens from token" in shown and "<image>" in shown
    example = json.loads(command("preview", "--config", file, "--json").out.splitlines()[2])
    assert len(example["images"]) == 2 and max(example["ids"]) < 288
    said = command("prepare", "--config", file, status=2).err
    assert "which shards cannot hold" in said and f"Move {tmp_path / 'run/shards'} away" in said


@pytest.mark.ci
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_layout_changes_no_loss(family, run, tmp_path, request):
    """Some shards have no image, and others have no row."""
    config = run(family, batch={"length": 128, "global_rows": 3}, eval={"scores": ["exact_match"], "max_new_tokens": 4})
    podtune.train(config)
    expected = results(tmp_path / "run")
    request.getfixturevalue("eight_devices")
    meshes = {
        "rows": {"data": 2, "fsdp": 4, "tensor": 1, "context": 1},
        "tokens": {"fsdp": 2, "tensor": 2, "context": 2},
    }
    for name, mesh in meshes.items():
        podtune.train(config, {"output": tmp_path / name, "parallel.mesh": mesh})
    file = write_config(tmp_path / "config.yaml", config | {"output": str(tmp_path / "hosts")})
    Hosts(2, tmp_path, "--config", file).finish()
    for other in (*meshes, "hosts"):
        for name in ("loss", "eval_loss", "grad_norm"):
            np.testing.assert_allclose(column(results(tmp_path / other), name), column(expected, name), rtol=1e-5)
        assert (tmp_path / other / "answers/3.jsonl").read_text() == (tmp_path / "run/answers/3.jsonl").read_text()


@pytest.mark.ci
def test_dpo_compares_both_answers_after_the_image(run, records, tmp_path):
    pairs = [
        {"prompt": x["prompt"], "chosen": x["completion"], "rejected": "No.", "images": x["images"]} for x in records
    ]
    config = run(objective="dpo", export={"dtype": "float32", "checkpoint": "last"})
    lines = podtune.train(
        config,
        data=[x | {"images": [str(tmp_path / name) for name in x["images"]]} for x in pairs[1:]],
        eval_data=[pairs[0] | {"images": str(tmp_path / "0.png")}],
    )
    processor, chosen = processor_of(tmp_path / "run/hf"), held_out_chat(tmp_path)
    margins = [
        their_log_probs(model, processor, chosen).sum()
        - their_log_probs(model, processor, [chosen[0], chosen[1] | {"content": "No."}]).sum()
        for model in map(in_transformers, (tmp_path / "run/hf", Path(config["model"]["source"])))
    ]
    expected = -torch.nn.functional.logsigmoid(0.1 * (margins[0] - margins[1])).item()
    assert lines[-1]["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.ci
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_grpo_trains_on_what_it_sampled_whether_or_not_answers_share_their_prompt(family, run, tmp_path, monkeypatch):
    prompts = []

    def first_id(completion_ids, **given):
        prompts.extend(given["prompts"])
        return [float(each[0]) for each in completion_ids]

    config = run(
        family,
        objective="grpo",
        grpo={"prompts": 4, "group": 3, "max_new_tokens": 5},
        batch={"length": 256},
        run={"steps": 2},
    )
    shared = podtune.train(config, rewards=[first_id])
    assert "<image>Say it." in json.dumps(prompts)
    monkeypatch.setattr("train.step.can_share_prefix", lambda *_: False)
    apart = podtune.train(config, {"output": tmp_path / "apart"}, rewards=[first_id])
    assert min(column(shared, "grad_norm")) > 0
    np.testing.assert_allclose(column(shared, "grad_norm"), column(apart, "grad_norm"), rtol=1e-4)


@pytest.mark.ci
def test_a_classifier_of_images_gives_transformers_probabilities(settings, records, tmp_path, command):  # noqa: F811
    (tmp_path / "labels.csv").write_text("image,label\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(5)))
    data = {"train": str(tmp_path / "labels.csv"), "eval": 0.4}
    podtune.train(settings("gemma3", objective="classify", data=data, lora={"rank": 4}, run={"steps": 3}))
    asked = ["generate", tmp_path / "run", "--json", "--dtype=float32"]
    found = json.loads(command(*asked, "--image", tmp_path / "0.png").out)
    assert json.loads(command(*asked, "--input", data["train"]).out.splitlines()[0])["label"] == found["label"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "run/hf", attn_implementation="eager"
    )
    processor, image = processor_of(tmp_path / "run/hf"), held_out_chat(tmp_path)[0]["content"][0]["image"]
    inputs = processor(text=[processor.apply_chat_template(chat(image))], images=[[image]], return_tensors="pt")
    expected = model(**inputs).logits.softmax(-1)[0].tolist()
    assert list(found["probabilities"].values()) == pytest.approx(expected, abs=1e-4) and abs(expected[0] - 0.5) > 1e-3
    assert "<img src" in (tmp_path / "run/report.html").read_text()


@pytest.mark.ci
@on_stores("gs", "s3")
def test_a_classifier_of_images_with_qlora_resumes_in_a_bucket(bucket, settings, records, tmp_path, command, stop_at):  # noqa: F811
    (tmp_path / "labels.csv").write_text("image,label\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(5)))
    for file in [tmp_path / "labels.csv", *tmp_path.glob("*.png")]:
        (epath.Path(bucket) / "data" / file.name).write_bytes(file.read_bytes())
    lora, data = {"rank": 4, "quantize": "nf4"}, {"train": str(tmp_path / "labels.csv"), "eval": 0.4}
    config = settings("gemma3", objective="classify", data=data, lora=lora, run={"steps": 3})
    expected = podtune.train(config)

    in_the_bucket = {"output": f"{bucket}/run", "data.train": f"{bucket}/data/labels.csv"}
    stop_at(2)
    with pytest.raises(podtune.Interrupted):
        podtune.train(config, in_the_bucket)
    found = podtune.train(config, in_the_bucket)
    for name in ("loss", "eval_loss", "eval_accuracy"):
        assert column(found, name) == column(expected, name) != []
    here, there = (
        command("generate", f"{folder}/run", "--json", "--dtype=float32", "--input", table).out
        for folder, table in ((tmp_path, data["train"]), (bucket, in_the_bucket["data.train"]))
    )
    assert there == here and len(here.splitlines()) == 5
