"""What a configuration's `auto`s become once its data is known, and the summary that says so."""

import json
import math
from typing import Any

from data.values import counted
from model.formats.source import checkpoint_of
from model.formats.stored import StoredModel
from train.config.schema import Config
from train.config.updates import Updates, size_key, stated_rows
from train.inputs.prepare import Inputs
from train.inputs.records import PASSED_RECORDS
from train.inputs.settings import cache_folder
from train.inputs.trained_parts import target_names
from train.plan.hardware import Hardware
from train.workload import Workload

EVALUATIONS_IN_A_RUN, FEWEST_UPDATES_BETWEEN = 5, 50
EVALUATIONS_TO_CHOOSE_FROM = 10
CHEAP_SHARE, FREE_SECONDS = 0.1, 10  # evaluations are cheap within this share of the training, or this time in all
USUAL_UTILISATION, SAVED_BYTES_A_SECOND = 0.4, 1e9
SAMPLING_COST = 4  # of a sampled token, against one that is only read
WARMUP_SHARE = 0.03


def _rule_for_long_examples(inputs: Inputs) -> str:
    """The rule for long examples that the data has settled.

    Auto stays only where it both split text and dropped conversations, which no other value does.
    """
    if not inputs.corpus.has_split:
        return "drop"
    return "auto" if inputs.corpus.has_dropped else "split"


def _cheap_evaluations(inputs: Inputs, workload: Workload, updates: Updates, hardware: Hardware, answered: int) -> int:
    """How many evaluations add little to the run, by a rough estimate. Each may also save a best checkpoint."""
    token_seconds = 2 * inputs.architecture.active_parameters / (USUAL_UTILISATION * hardware.flops)  # forward alone
    trained = 3 * token_seconds * inputs.rows.tokens * updates.ends[-1] / inputs.rows.per_epoch
    held_out = inputs.eval_rows.tokens if inputs.eval_rows else 0
    saved_bytes = 12 * sum(spec.size for spec in workload.masters.values())
    each = token_seconds * (held_out + SAMPLING_COST * answered) + saved_bytes / SAVED_BYTES_A_SECOND
    return int(min(EVALUATIONS_TO_CHOOSE_FROM, max(FREE_SECONDS, CHEAP_SHARE * trained) / each))


def resolve(
    inputs: Inputs,
    updates: Updates,
    workload: Workload,
    other_model: StoredModel | None,
    hardware: Hardware,
    answers: tuple[int, int] | None,
) -> Config:
    """The configuration with each `auto` as the value that it becomes.

    `answers` is how many an evaluation scores, and their limit in tokens.
    """
    config, adapter = inputs.config, workload.adapter
    between = max(FEWEST_UPDATES_BETWEEN, math.ceil(updates.steps / EVALUATIONS_IN_A_RUN))
    if count := _cheap_evaluations(inputs, workload, updates, hardware, math.prod(answers or [0])):
        between = min(between, math.ceil(updates.steps / count))
    if config.eval.patience or config.export.checkpoint == "best":
        between = math.ceil(updates.steps / EVALUATIONS_TO_CHOOSE_FROM)
    automatic = {
        "cache": str(cache_folder(config)),
        "model.compute_dtype": hardware.chip.fastest_dtype,
        "data.too_long": "auto" if config.data.train == PASSED_RECORDS else _rule_for_long_examples(inputs),
        "optimizer.learning_rate": config.traits.default_rate(inputs.architecture.parameters, adapter is not None),
        "optimizer.warmup_steps": math.ceil(WARMUP_SHARE * updates.steps),
        "run.eval_every": between if inputs.eval_rows else "never",
        "run.epochs": updates.epochs if config.run.is_open else "auto",
        f"{config.objective}.labels": list(inputs.architecture.labels),
        **config.traits.automatic,
        "eval.max_new_tokens": answers[1] if answers else "auto",
        "lora.alpha": adapter and adapter.alpha,
        "export.formats": ["hf", "adapter"] if adapter else ["hf"],
    }
    settings = config.flat()
    chosen = {name: value for name, value in automatic.items() if settings.get(name) == "auto" != value}
    pinned: dict[str, Any] = {
        "model.source": inputs.stored and inputs.stored.pinned,
        "data.max_length": config.max_length,
    }
    if config.traits.other_model_key:
        pinned[config.traits.other_model_key] = other_model and other_model.pinned
    if not config.traits.prompts:
        pinned["batch.global_rows"] = updates.global_rows
    if isinstance(share := config.optimizer.warmup_steps, float):
        pinned["optimizer.warmup_steps"] = math.ceil(round(share * updates.steps, 6))
    if adapter and config.lora and config.lora.init:
        pinned |= {"lora.init": str(checkpoint)} if (checkpoint := checkpoint_of(config.lora.init)) else {}
        pinned |= {"lora.layers": adapter.layers} if adapter.layers else {}
        pinned |= {"lora.rank": adapter.rank, "lora.targets": target_names(adapter, inputs.architecture)}
    return config.replace(chosen | pinned)


def _model_line(config: Config, inputs: Inputs, workload: Workload) -> str:
    model = f"{config.model.source or 'random weights'}, {inputs.architecture.parameters:,} parameters"
    if lora := config.lora:
        frozen = f"frozen in {lora.quantize}" if lora.quantize else "frozen"
        model += f", {frozen} under adapters of rank {lora.rank}"
    if config.model.freeze:
        model += f", {sum(spec.size for spec in workload.trained.values()):,} of them trained"
    if workload.teacher:
        model += f", taught by {config.traits.other_model}, of {workload.teacher.architecture.parameters:,}"
    if (
        inputs.architecture.tied_head
        and not inputs.architecture.labels
        and len({"embedding", "head"} & set(config.model.freeze)) == 1
    ):
        model += " (its head is its embedding, so both are frozen)"
    return f"Model: {model}, computing in {workload.precision}"


def _run_line(config: Config, inputs: Inputs, updates: Updates | None) -> str:
    rate = f"peak rate: {config.optimizer.learning_rate:g}"
    if not updates:
        schedule = f"over {counted(config.run.steps, 'step')}" if config.run.steps else "held, as run.steps is not set"
        return f"Run: rows of {config.row_length:,} tokens; {rate}, {schedule}"
    epochs = updates.ends[-1] / inputs.rows.per_epoch
    if config.traits.samples:
        answers = f"{counted(config.traits.group, 'answer')} of up to {config.traits.max_new_tokens:,} tokens"
        size = f"{counted(updates.usual_rows, 'prompt')} with {answers} each"
    else:
        size = f"{config.batch.global_rows} x {config.row_length:,} tokens ({inputs.rows.efficiency:.0%} full)"
        size += f"; about {round(epochs * inputs.rows.tokens):,} tokens"
    return f"Run: {counted(updates.steps, 'step')} of {size}; epochs: {epochs:.3g}; {rate}"


def summary(
    config: Config,
    inputs: Inputs,
    workload: Workload,
    updates: Updates | None,
    hardware: Hardware,
    hosts: int,
) -> list[str]:
    """The lines that a run prints as it starts. `updates` is None where it reads no data."""
    data = [*inputs.corpus.summary(), *inputs.notes] if updates else inputs.notes
    if variables := config.tokenizer.template_vars:  # they may have been chosen to fit the data
        data = [*data, f"the template's variables are {json.dumps(variables)}"]
    return [
        _model_line(config, inputs, workload),
        f"Devices: {hardware.name}" + (f" on {hosts} hosts" if hosts > 1 else ""),
        *(f"Data: {line}" for line in data),
        _run_line(config, inputs, updates),
    ]


def warnings_for(config: Config, inputs: Inputs, updates: Updates) -> list[str]:
    warnings = [*inputs.corpus.warnings(), *inputs.warnings, updates.too_few(config.run, size_key(config))]
    if config.traits.prompts and stated_rows(config.batch, 1):
        warnings.append(f"The size of an update in `batch` has no effect, since {size_key(config)} decides it.")
    return [each for each in warnings if each]
