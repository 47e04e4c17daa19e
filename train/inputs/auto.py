"""What a configuration's `auto`s become once its data is known, and the summary that says so."""

import math
from typing import Any

from data.values import counted
from model.formats.source import checkpoint_of
from model.formats.stored import StoredModel
from model.lora import Adapter
from train.config.schema import Config
from train.config.updates import Updates, stated_rows, updates_for
from train.inputs.prepare import Inputs, cache_folder
from train.inputs.trained_parts import target_names
from train.plan.hardware import Hardware
from train.workload import Workload

EVALUATIONS_IN_A_RUN, FEWEST_UPDATES_BETWEEN = 5, 50
EVALUATIONS_TO_CHOOSE_FROM = 10
WARMUP_SHARE = 0.03


def _rule_for_long_examples(inputs: Inputs) -> str:
    """Auto stays only where it both split text and dropped conversations, which no other value does."""
    if not inputs.corpus.has_split:
        return "drop"
    return "auto" if inputs.corpus.has_dropped else "split"


def resolve(
    config: Config, inputs: Inputs, adapter: Adapter | None, reference: StoredModel | None, hardware: Hardware
) -> tuple[Config, Updates, dict[str, Any]]:
    """The resolved configuration, its updates, and the values that were chosen."""
    updates = updates_for(config, inputs.rows, hardware.chips)
    between = max(FEWEST_UPDATES_BETWEEN, math.ceil(updates.steps / EVALUATIONS_IN_A_RUN))
    if config.eval.patience or config.export.checkpoint == "best":
        between = math.ceil(updates.steps / EVALUATIONS_TO_CHOOSE_FROM)
    automatic = {
        "cache": str(cache_folder(config)),
        "model.compute_dtype": hardware.chip.fastest_dtype,
        "data.too_long": _rule_for_long_examples(inputs),
        "optimizer.learning_rate": config.method.lora_learning_rate if adapter else config.method.learning_rate,
        "optimizer.warmup_steps": math.ceil(WARMUP_SHARE * updates.steps),
        "run.eval_every": between if inputs.eval_rows else "never",
        "lora.alpha": adapter and adapter.alpha,
        "export.formats": ["hf", "adapter"] if adapter else ["hf"],
    }
    settings = config.flat()
    chosen = {name: value for name, value in automatic.items() if settings.get(name) == "auto"}
    pinned: dict[str, Any] = {
        "model.source": inputs.stored and inputs.stored.pinned,
        config.other_model_key: reference and reference.pinned,
        "data.max_length": config.max_length,
        "batch.global_rows": updates.global_rows,
    }
    if config.objective == "grpo":  # its size is grpo.prompts
        del pinned["batch.global_rows"]
    if isinstance(share := config.optimizer.warmup_steps, float):
        pinned["optimizer.warmup_steps"] = math.ceil(round(share * updates.steps, 6))
    if adapter and config.lora and config.lora.init:
        pinned |= {"lora.init": str(checkpoint)} if (checkpoint := checkpoint_of(config.lora.init)) else {}
        pinned |= {"lora.layers": adapter.layers} if adapter.layers else {}
        pinned |= {"lora.rank": adapter.rank, "lora.targets": target_names(adapter, inputs.architecture)}
    return config.replace(chosen | pinned), updates, chosen


def summary(
    config: Config,
    inputs: Inputs,
    workload: Workload,
    updates: Updates,
    chosen: dict[str, Any],
    hardware: Hardware,
    hosts: int,
) -> list[str]:
    model = f"{config.model.source or 'random weights'}, {inputs.architecture.parameters:,} parameters"
    if lora := config.lora:
        model += f", frozen{f' in {lora.quantize}' * bool(lora.quantize)} under adapters of rank {lora.rank}"
    if config.model.freeze:
        model += f", {sum(spec.size for spec in workload.trained.values()):,} of them trained"
    size_key = "grpo.prompts" if config.objective == "grpo" else "batch.global_rows"
    epochs = updates.ends[-1] / inputs.rows.per_epoch
    tokens = round(epochs * inputs.rows.tokens)
    size = f"{config.batch.global_rows} x {config.row_length:,} tokens ({inputs.rows.efficiency:.0%} full)"
    size += f"; about {tokens:,} tokens"
    if config.method.samples:
        answers = f"{counted(config.group, 'answer')} of up to {config.sampling.max_new_tokens:,} tokens"
        size = f"{counted(updates.usual_rows, 'prompt')} with {answers} each"
    if workload.teacher:
        model += f", taught by {config.distill.teacher}, of {workload.teacher.architecture.parameters:,}"
    warnings = [*inputs.corpus.warnings(), *inputs.warnings, updates.too_few(config.run, size_key)]
    if config.objective == "grpo" and stated_rows(config.batch, 1):
        warnings.append("The size of an update in `batch` has no effect, since GRPO's is grpo.prompts x grpo.group.")
    if inputs.architecture.tied_head and len({"embedding", "head"} & set(config.model.freeze)) == 1:
        warnings.append("This model's head is its embedding, so model.freeze freezes both.")
    return [
        f"Model: {model}, computing in {workload.precision}",
        f"Devices: {hardware.name}" + (f" on {hosts} hosts" if hosts > 1 else ""),
        *(f"Data: {line}" for line in inputs.corpus.summary()),
        f"Run: {counted(updates.steps, 'step')} of {size}; epochs: {epochs:.3g}",
        f"Chosen: {', '.join(f'{name}={value}' for name, value in chosen.items()) or 'nothing was left on auto'}",
        *(f"Warning: {warning}" for warning in warnings if warning),
    ]
