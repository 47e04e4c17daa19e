"""The training settings of an Eole config.json, as podtune's. What cannot be carried over is listed."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from model.formats.eole import NAMES, compute_dtype
from model.formats.settings import Settings
from model.lora import PROJECTIONS

# By dotted key: the value, and a comment on it.
Entries = dict[str, tuple[Any, str]]

# Eole's key under `training`: ours, and its type.
RENAMED = {
    "adam_beta1": ("optimizer.b1", NonNegativeFloat),
    "adam_beta2": ("optimizer.b2", NonNegativeFloat),
    "adam_eps": ("optimizer.eps", PositiveFloat),
    "weight_decay": ("optimizer.weight_decay", NonNegativeFloat),
}
# The same, for counts that Eole turns off with 0 or -1.
COUNTS = {
    "train_steps": "run.steps",
    "save_checkpoint_steps": "run.save_every",
    "valid_steps": "run.eval_every",
    "keep_checkpoint": "run.keep",
}
# With Eole's defaults, which are not ours.
LORA_KEYS = {"rank": (PositiveInt, 2), "alpha": (PositiveInt, 1), "dropout": (NonNegativeFloat, 0.0)}
SCHEDULES = {"none": "constant", "cosine": "cosine"}
# Read with the model and its tokenizer, or mere bookkeeping.
ELSEWHERE = (
    *("model", "inference", "share_vocab", "src_vocab", "tgt_vocab", "src_vocab_size", "tgt_vocab_size"),
    *("bos_token", "eos_token", "unk_token", "decoder_start_token", "transforms_configs.huggingface_tokenize"),
    *(f"transforms_configs.onmt_tokenize.{key}" for key in ("src_subword_model", "src_subword_type")),
    "transforms_configs.onmt_tokenize.mapped_tokens",
)
TRANSFORMS = ("onmt_tokenize", "huggingface_tokenize", "sentencepiece", "filtertoolong")
REASONS = {
    "pad_token": "padding is masked by position, so no token is reserved",
    "left_pad": "rows are packed, and padded on the right",
    "freeze_word_vecs_dec": "every weight is trained",
    "vocab_size_multiple": "the vocabulary is padded inside only",
    "skip_empty_level": "empty examples are skipped and counted",
    "gpt2_pretok": "text is split as the model's original tokenizer splits it",
    "valid_batch_size": "the planner chooses, and it cannot change the result",
    "batch_size_multiple": "rows have a fixed length",
    "normalization": "the loss is always divided by the update's count of target tokens",
    "compute_dtype": "only bfloat16 and float32 are offered",
    "optim": "the optimizer is always AdamW",
    "weight_decay": "Adam adds it to the gradient, which AdamW does not",
    "decay_method": "the schedule is cosine, linear or constant",
    "warmup_steps": "Eole ignores it too without a decay_method",
    "learning_rate": "it means something else with that optimizer or schedule",
    "src_seq_length": "an example must fit in a row",
    "tgt_seq_length": "one limit covers the whole example",
    "path_tgt": "give prompts and responses in one JSON Lines or CSV file",
    "model_path": "see output",
    "train_from": "see model.source",
}


class EoleRecipe:
    def __init__(self, config: Settings, max_positions: int) -> None:
        self._config = config
        self._training = config.section("training")
        self._used = set(ELSEWHERE)
        self.entries: Entries = {}
        if (seed := config.get("seed", int, -1)) >= 0:
            self.entries["seed"] = (seed, "")
        self._used.add("seed")
        self._read_data()
        self._read_batch(max_positions)
        self._read_optimizer()
        self._read_lora()

    @property
    def unused(self) -> list[str]:
        """A line for each setting that is on and has no counterpart."""
        left = dict(self._leaves(self._config.values, ""))
        for key, value in self._leaves(self._config.section("model").values, "model."):
            if key.rpartition(".")[2] in REASONS:
                left[key] = value
        left["transforms"] = [name for name in left.get("transforms") or [] if name not in TRANSFORMS]
        return [
            f"{json.dumps(key)[1:-1]} = {json.dumps(value):.60}: "
            + REASONS.get(key.rpartition(".")[2], "podtune has no such setting")
            for key, value in left.items()
            if value
        ]

    def _leaves(self, values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if prefix + key in self._used:
                continue
            if isinstance(value, dict):
                yield from self._leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    def _carry(self, ours: str, value: Any, *theirs: str) -> None:
        self.entries[ours] = (value, "from " + " and ".join(key.rpartition(".")[2] for key in theirs))
        self._used.update(theirs)

    def _read_data(self) -> None:
        corpora = self._config.section("data")
        sources = []
        for name in corpora.values:
            corpus = corpora.section(name)
            if corpus.values.get("path_tgt") or not (path := corpus.get("path_src", str, None)):
                continue
            self._used.update((f"data.{name}.path_src", f"data.{name}.weight"))
            if name == "valid":
                self.entries["data.eval"] = (path, "")
            else:
                sources.append({"path": path, "weight": corpus.get("weight", PositiveInt, 1)})
        if sources:
            self.entries["data.train"] = (sources if len(sources) > 1 else sources[0]["path"], "")

    def _read_batch(self, max_positions: int) -> None:
        training = self._training
        limits = self._config.section("transforms_configs").section("filtertoolong")
        filtered = "filtertoolong" in self._config.get("transforms", list[str], [])
        limit = limits.get("src_seq_length", PositiveInt, 192) if filtered else None
        if size := training.get("batch_size", PositiveInt, None):
            sized_by = ("training.batch_size", "training.batch_type")
            if training.get("batch_type", str, "sents") == "tokens":
                self._carry("batch.length", size, *sized_by)
                self.entries["batch.rows_per_device"] = (1, "")
            else:
                self._carry("batch.rows_per_device", size, *sized_by)
                self.entries["batch.packing"] = (False, "a row is one example")
        if limit:
            length = self.entries.setdefault("batch.length", (min(limit, max_positions), ""))[0]
            self.entries["data.max_length"] = (min(limit, length), "from filtertoolong")
            self.entries["data.too_long"] = ("drop", "")
            for key in ("src_seq_length", "tgt_seq_length"):
                if limits.values.get(key) == min(limit, length):
                    self._used.add(f"transforms_configs.filtertoolong.{key}")

        if counts := training.get("accum_count", list[PositiveInt], []):
            steps = training.get("accum_steps", list[NonNegativeInt], [0])
            if len(steps) != len(counts):
                raise training.error("accum_count and accum_steps must have the same length.")
            schedule = {0: counts[0]} | dict(zip(steps, counts, strict=True))
            value = schedule if len(schedule) > 1 else counts[0]
            self._carry("batch.accumulation", value, "training.accum_count", "training.accum_steps")
        if training.values.get("normalization") == "tokens":
            self._used.add("training.normalization")
        if (dtype := compute_dtype(self._config)) in ("bfloat16", "float32"):
            self._carry("model.compute_dtype", dtype, "training.compute_dtype")

    def _read_lora(self) -> None:
        layers = self._training.get("lora_layers", list[str], [])
        if not layers:
            return
        ours = {NAMES[name].split(".")[-2]: name for name in PROJECTIONS}
        if unknown := [layer for layer in layers if layer not in ours]:
            raise self._training.error(f"lora_layers has {unknown[0]}, which is not one of {', '.join(ours)}.")
        self._carry("lora.targets", [ours[layer] for layer in layers], "training.lora_layers")
        for key, (kind, default) in LORA_KEYS.items():
            self._carry(f"lora.{key}", self._training.get(f"lora_{key}", kind, default), f"training.lora_{key}")

    def _read_optimizer(self) -> None:
        training = self._training
        is_adam = (optim := training.get("optim", str, "sgd")) in ("adam", "adamw", "fusedadam")
        if is_adam:
            self._used.add("training.optim")
        schedule = SCHEDULES.get(training.get("decay_method", str, "none"))
        if schedule and is_adam and (rate := training.get("learning_rate", PositiveFloat, None)):
            self._carry("optimizer.learning_rate", rate, "training.learning_rate")
            self._carry("optimizer.schedule", schedule, "training.decay_method")
            if schedule == "constant":
                self.entries["optimizer.warmup_steps"] = (0, "Eole warms up only with a decay_method")
        if schedule == "cosine" or (schedule is None and "warmup_steps" in training.values):
            warmup = training.get("warmup_steps", NonNegativeInt, 4000)
            self._carry("optimizer.warmup_steps", warmup, "training.warmup_steps")
        for theirs, (ours, kind) in RENAMED.items():
            is_same = theirs != "weight_decay" or optim != "adam"
            if is_same and (value := training.get(theirs, kind, None)) is not None:
                self._carry(ours, value, f"training.{theirs}")
        if (norm := training.get("max_grad_norm", NonNegativeFloat, None)) is not None:
            self._carry("optimizer.clip_norm", norm or None, "training.max_grad_norm")
        for theirs, ours in COUNTS.items():
            if (count := training.get(theirs, int, 0)) > 0:
                self._carry(ours, count, f"training.{theirs}")
