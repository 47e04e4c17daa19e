"""Runs on images: what `images.yaml` learns, its speed beside TRL's, and what two large models need of an H100.

    python -m benchmarks.images [learning] [memory]

`memory` needs the cuda extra, and no GPU.
"""

import base64
import io
import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import jax
import numpy as np
from PIL import Image

from benchmarks.plan_table import inspect
from model.formats import hf
from model.formats.hf.tower_weights import tower_weights
from model.formats.source import open_model
from model.vision.tower import encode, fill_slot
from tests.train.support import column, metrics, podtune
from train.config.load import load_config, sample_path
from train.inputs.architecture import stated_architecture
from train.inputs.images import vision_of
from train.plan.targets import compile_only_devices, named_hardware

MODEL, TIMED_UPDATES = "HuggingFaceTB/SmolVLM-256M-Instruct", 3
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
# For each recipe: its wrapper, its tower and its processor. Qwen's tower is transformers' default one.
LARGE = {
    "qwen3_5_9b.yaml": (
        "qwen3_5",
        {"out_hidden_size": 4096},
        {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
    ),
    "gemma3_4b.yaml": (
        "gemma3",
        SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        {"size": {"height": 896, "width": 896}},
    ),
}


def shapes() -> list[dict]:
    records = map(json.loads, Path(sample_path("sample:shapes.jsonl")).read_text().splitlines())
    return [
        {
            "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Name it."}]}],
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": each["completion"]}]}],
            "images": [Image.open(io.BytesIO(base64.b64decode(each["image"].partition(",")[2]))).convert("RGB")],
        }
        for each in records
    ]


def their_score(run: Path, step: int) -> float:
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(run / "hf", dtype="float32")
    processor, records, right = transformers.AutoProcessor.from_pretrained(run / "hf"), shapes(), []
    for line in (run / f"answers/{step}.jsonl").read_text().splitlines():
        record = records[int(json.loads(line)["example"].rpartition(":")[2]) - 1]
        text = processor.apply_chat_template(record["prompt"], add_generation_prompt=True)
        inputs = processor(text=text, images=record["images"], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right.append(
            processor.decode(ids, skip_special_tokens=True).strip() == record["completion"][0]["content"][0]["text"]
        )
    return mean(right)


def trl_seconds(folder: Path, batch: int, dtype: str) -> float:
    """An update of SFTTrainer, with the same adapters on the decoder and the same size of image."""
    import datasets
    import peft
    import transformers
    import trl

    ended = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ended.append(time.perf_counter())

    settings = trl.SFTConfig(
        folder,
        max_steps=TIMED_UPDATES + 1,
        per_device_train_batch_size=batch,
        max_length=None,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype),
        settings,
        train_dataset=datasets.Dataset.from_list(shapes()),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": 512}),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"),
        callbacks=[Clock()],
    ).train()
    return mean(later - earlier for earlier, later in pairwise(ended))


def learning(folder: Path) -> None:
    started, run = time.perf_counter(), folder / "run"
    podtune("--config", "images.yaml", f"output={run}", f"cache={folder / 'cache'}", timeout=1800)
    lines, step = metrics(run), json.loads((run / "run.json").read_text())["exported"]["step"]
    scores = {line["step"]: line["eval_exact_match"] for line in lines if "eval_exact_match" in line}
    print(f"images.yaml took {time.perf_counter() - started:.0f} s. Held-out scores by update: {scores}", flush=True)
    print(f"From the export of update {step}, transformers scores {their_score(run, step):.4f}.", flush=True)
    seconds, examples = column(lines, "seconds"), len(shapes()) - lines[0]["eval_examples"]
    epochs = len(scores) - 1
    first = seconds[: len(seconds) // epochs]  # in which each image is encoded
    batch = round(examples / len(first))
    print(f"podtune: {examples / sum(first):.3f} examples a second in the first epoch", flush=True)
    print(f"podtune: {epochs * examples / sum(seconds):.3f} over all {epochs}", flush=True)
    for dtype in ("float32", "bfloat16"):
        print(f"TRL in {dtype}, {batch} to an update: {batch / trl_seconds(folder / 'trl', batch, dtype):.3f}")


def without_weights(recipe: str, folder: Path) -> Path:
    """A recipe's model in its multimodal wrapper, as far as `podtune plan` reads one."""
    wrapper, tower, processor = LARGE[recipe]
    text = hf.config_for(stated_architecture(load_config(recipe, {})))
    config = {"model_type": wrapper, "text_config": text, "vision_config": tower, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def traced_tower(folder: Path, sharding=None):
    """The tower of a folder without weights, traced for one slot. transformers gives its tensors' shapes."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = [
        SimpleNamespace(name=name, read=lambda shape=tuple(each.shape): np.zeros(shape, np.int8))
        for name, each in model.state_dict().items()
    ]
    tower = vision_of(open_model(str(folder)), 1024).tower
    arguments = (tower_weights(tower, tensors, "bfloat16"), fill_slot(tower, [], tower.tile_tokens))
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return tower, jax.jit(encode, static_argnums=0).trace(tower, *abstract)


def on_an_h100(recipe: str, folder: Path) -> dict:
    source = without_weights(recipe, folder)
    facts = inspect(recipe, "h100-1", f"model.source={source} lora.rank=16 images.max_tokens=1024")
    device = jax.sharding.SingleDeviceSharding(compile_only_devices(named_hardware("h100-1"))[0])
    tower, traced = traced_tower(source, device)
    compiled = traced.lower().compile().memory_analysis()
    return {name: facts[name] for name in ("fits", "memory_gib", "estimated_memory_gib", "attention", "remat")} | {
        "tokens_per_second": facts["estimated_tokens_per_second"],
        "tower_bytes": compiled.argument_size_in_bytes + compiled.temp_size_in_bytes,
        "estimated_tower_bytes": 2 * tower.parameters + tower.working_bytes,
    }


def memory(folder: Path) -> None:
    for recipe in LARGE:
        print(recipe, on_an_h100(recipe, folder), flush=True)


if __name__ == "__main__":
    for part in (learning, memory):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
