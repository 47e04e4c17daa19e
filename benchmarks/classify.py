"""How well and how fast `classify.yaml` learns Banking77's intents from 20 rows each, with nothing tuned.

    python -m benchmarks.classify FOLDER [few] [every] [speed]

FOLDER holds banking77_train.csv. The defaults were chosen on other rows than these seeds draw.
"""

import csv
import random
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean

from tests.train.support import column, metrics, podtune, write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
TRAINED_ROWS, SEEDS, TIMED_EPOCHS = 20, (11, 12, 13), 2


def draw(data: Path, seed: int, intents: int, held_out_rows: int) -> tuple[list[dict], list[dict]]:
    by_intent = defaultdict(list)
    with (data / "banking77_train.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            by_intent[row["category"]].append({"text": row["text"], "label": row["category"]})
    chance, trained, held_out = random.Random(seed), [], []
    for intent in chance.sample(sorted(by_intent), intents):
        rows = chance.sample(by_intent[intent], len(by_intent[intent]))
        trained += rows[:TRAINED_ROWS]
        held_out += rows[TRAINED_ROWS:][:held_out_rows]
    return trained, held_out


def train(folder: Path, trained: list[dict], held_out: list[dict], *changes: str) -> tuple[list[dict], float]:
    """The run's metrics, and the seconds that the whole command took."""
    folder.mkdir(exist_ok=True)
    files = [f"data.train={write_lines(folder / 'train.jsonl', trained)}"]
    files += [f"data.eval={write_lines(folder / 'eval.jsonl', held_out) if held_out else 'null'}"]
    started = time.perf_counter()
    podtune("--config", "classify.yaml", f"output={folder / 'run'}", *files, *changes, timeout=1800)
    return metrics(folder / "run"), time.perf_counter() - started


def score(title: str, folder: Path, trained: list[dict], held_out: list[dict]) -> None:
    lines, seconds = train(folder, trained, held_out)
    last = lines[-1]
    print(
        f"{title}: {last['eval_accuracy']:.1%} of {last['eval_examples']} right, macro F1 {last['eval_macro_f1']:.3f}, "
        f"calibration error {last['eval_calibration_error']:.3f}; {last['step']} updates, {seconds:.0f} s in all",
        flush=True,
    )


def few(data: Path, folder: Path) -> None:
    for seed in SEEDS:
        score(f"8 intents, seed {seed}", folder / str(seed), *draw(data, seed, 8, 30))


def every(data: Path, folder: Path) -> None:
    score("77 intents", folder, *draw(data, SEEDS[0], 77, 8))


def transformers_seconds(folder: Path, trained: list[dict], batch: int, order: str, dtype: str) -> list[float]:
    """The seconds of each update of transformers' Trainer, with the same adapters and padding to a batch's longest."""
    import peft
    import transformers

    ended = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ended.append(time.perf_counter())

    labels = sorted({row["label"] for row in trained})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, dtype=dtype, num_labels=len(labels), pad_token_id=tokenizer.pad_token_id
    )
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=TIMED_EPOCHS,
        per_device_train_batch_size=batch,
        train_sampling_strategy=order,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [dict(tokenizer(row["text"])) | {"label": labels.index(row["label"])} for row in trained]
    transformers.Trainer(
        peft.get_peft_model(model, adapters),
        settings,
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[Clock()],
    ).train()
    return [later - earlier for earlier, later in pairwise(ended)]


def speed(data: Path, folder: Path) -> None:
    """Each side's first update is left out, since ours compiles in it."""
    trained, _ = draw(data, SEEDS[0], 8, 0)
    lines, _ = train(folder, trained, [], f"run.epochs={TIMED_EPOCHS}", "export.formats=[]")
    seconds = column(lines, "seconds")
    batch = TIMED_EPOCHS * len(trained) / len(seconds)
    print(f"podtune: {batch / mean(seconds[1:]):.1f} examples a second, {batch:.1f} to an update")
    for order, dtype in [("random", "float32"), ("group_by_length", "float32"), ("group_by_length", "bfloat16")]:
        theirs = transformers_seconds(folder / order, trained, round(batch), order, dtype)
        print(f"transformers, {order}, {dtype}: {TIMED_EPOCHS * len(trained) / (len(theirs) + 1) / mean(theirs):.1f}")


if __name__ == "__main__":
    for part in (speed, few, every):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(sys.argv[1]), Path(scratch))
