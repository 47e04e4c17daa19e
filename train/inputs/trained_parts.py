"""Which weights a configuration trains: its adapter, or all but those that it freezes."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from model.architecture import Architecture
from model.formats.peft import TABLE_MODULES, modules_for, plain_module, short_name
from model.formats.peft_reader import open_adapter
from model.lora import PROJECTIONS, SMALL_LINEARS, TABLES, Adapter
from model.specs import plain_name
from train.config.schema import Config
from train.config.values import FREEZABLE, layer_ranges
from train.errors import ConfigError
from train.inputs.classifier import classifier_workloads
from train.inputs.other_model import with_teacher
from train.inputs.prepare import Inputs
from train.objectives import Loss
from train.workload import Workload

log = logging.getLogger(__name__)

USUAL_ALPHA = 32.0
TABLE_NAMES = {spelling: name for name in TABLES for spelling in (name, TABLE_MODULES[name])}


def _layers(key: str, given: Sequence[Any], architecture: Architecture) -> tuple[int, ...]:
    spans = [span for each in given for span in layer_ranges(each)]
    if (last := max((span[-1] for span in spans), default=0)) >= architecture.layers:
        raise ConfigError(f"{key} names layer {last}, but the model's are 0 to {architecture.layers - 1}.")
    return tuple(sorted({layer for span in spans for layer in span}))


def _spellings(architecture: Architecture) -> dict[str, list[str]]:
    """For each projection, PEFT's name and ours. `query` is attention's, of any shape, and never a delta net's."""
    modules = modules_for(architecture)

    def of(name: str) -> list[str]:
        if architecture.weights[name].experts:
            return [name, "experts"]
        return [
            short_name(modules[name]),
            plain_name(name) if name.startswith(("global_", "wide_", "shared_")) else name,
        ]

    return {name: of(name) for name in architecture.projections}


def _targets(given: Sequence[str], architecture: Architecture) -> tuple[str, ...]:
    spellings, chosen = _spellings(architecture), set()
    for each in given:
        if not (found := {name for name in spellings if plain_module(each) in spellings[name]}):
            known = dict.fromkeys("experts" if "experts" in names else names[0] for names in spellings.values())
            raise ConfigError(f"lora.targets names {each}, which this model lacks. It has {', '.join(known)}.")
        chosen |= found
    for name in sorted(chosen):
        if not chosen.issuperset(group := architecture.published_with(name)):
            raise ConfigError(
                f"lora.targets names only some of {', '.join(group)}, which this model has as one tensor. "
                f"Name {spellings[name][0]}."
            )
    return tuple(name for name in spellings if name in chosen)


def target_names(adapter: Adapter, architecture: Architecture) -> list[str]:
    """The adapter's targets, as `lora.targets` would state them."""
    spellings = _spellings(architecture)
    return list(dict.fromkeys(name if name in PROJECTIONS else spellings[name][0] for name in adapter.targets))


def stated_adapter(config: Config, architecture: Architecture) -> Adapter | None:
    """The adapter as far as the configuration tells. The weights and the data may add token rows."""
    if not (lora := config.lora):
        return None
    targets = architecture.projections if lora.targets == "all" else _targets(lora.targets, architecture)
    tables = {TABLE_NAMES[name] for name in lora.also_train if name in TABLE_NAMES}
    if architecture.labels:  # its head is always trained whole
        also_train = (*sorted(tables - {"head"}), "score")
    else:
        also_train = ("embedding",) if tables and architecture.tied_head else tuple(sorted(tables))
    alpha = USUAL_ALPHA if lora.alpha == "auto" else lora.alpha
    layers = () if lora.layers == "all" else _layers("lora.layers", [lora.layers], architecture)
    some_layers = layers if 0 < len(layers) < architecture.layers else None
    stated = Adapter(lora.rank, alpha, targets, lora.dropout, also_train, (), lora.quantize, some_layers)
    if not any(name.endswith("_lora_b") for name in stated.weights(architecture)):
        raise ConfigError("No layer in lora.layers has any of lora.targets. Change one of them.")
    if lora.init is None:
        return stated
    earlier = open_adapter(lora.init, architecture).adapter
    # One that adapts only the embedding or head gets new adapters on the stated projections.
    adapted = tuple(name for name in architecture.projections if name in earlier.targets)
    earlier = dataclasses.replace(earlier, targets=adapted or targets)
    for name in sorted({"rank", "alpha", "targets", "layers"} & lora.model_fields_set):
        if getattr(lora, name) != "auto" and getattr(stated, name) != getattr(earlier, name):
            raise ConfigError(
                f"lora.{name} is {getattr(lora, name)}, but the adapter {lora.init} has "
                f"{getattr(earlier, name) or 'all'}. Leave the key out to take the adapter's."
            )
    also_train = tuple(name for name in TABLES + SMALL_LINEARS if name in (*also_train, *earlier.also_train))
    return dataclasses.replace(earlier, dropout=lora.dropout, also_train=also_train, quantize=lora.quantize)


def warn_of_skipped_experts(config: Config, architecture: Architecture) -> None:
    """Warn if `lora.targets` leaves out the routed experts.

    The usual list of targets, written for a dense model, names only a mixture's shared and dense MLPs.
    """
    if architecture.mixture and config.lora and config.lora.targets != "all":
        targets = set(map(plain_name, _targets(config.lora.targets, architecture)))
        if {"gate", "up", "down"} <= targets and "gate_up" not in targets:
            log.warning("lora.targets names the MLPs but not the routed experts. To adapt those too, add experts.")


def _frozen_weights(config: Config, architecture: Architecture) -> frozenset[str]:
    named = set(config.model.freeze) & set(FREEZABLE)
    if "router" in named and not architecture.mixture:
        raise ConfigError("model.freeze names router, but this model is no mixture of experts. Remove it.")
    if architecture.tied_head and "head" in named:
        named.add("embedding")
    if "embedding" in config.model.freeze:
        named.add("layer_embedding")
    specs = architecture.weights.items()
    named |= {name for name, _ in specs if name.startswith("router") and "router" in named}
    return frozenset(name for name, spec in specs if name in named or (spec.role == "norm" and "norms" in named))


def workload_for(
    config: Config,
    architecture: Architecture,
    adapter: Adapter | None,
    auto_dtype: str,
    loss: Loss,
    more_scores: Sequence[Any] = (),
) -> Workload:
    method = config.traits
    layers = [each for each in config.model.freeze if each not in FREEZABLE]
    workload = Workload(
        architecture,
        auto_dtype if config.model.compute_dtype == "auto" else config.model.compute_dtype,
        config.row_length,
        config.optimizer,
        loss,
        adapter,
        seed=config.seed,
        dither_seed=config.dither_seed,
        evaluates=method.scores_reference
        or method.holds_reference
        or method.is_rewarded
        or config.data.eval is not None,
        frozen_weights=_frozen_weights(config, architecture),
        frozen_layers=_layers("model.freeze", layers, architecture),
        balance=config.moe.balance,
        has_groups=method.group > 1,
        holds_reference=method.holds_reference,
        temperature=method.temperature,
        matmul_dtype=config.model.matmul_dtype,
        # Other methods put both sides of a pair in one row, or pack their rows themselves.
        is_packed=config.batch.packing or method.use != "answers",
    )
    if method.teacher:
        workload = with_teacher(config, workload)
    named = [*config.eval.scores, *(getattr(each, "name", each) for each in method.rewards or ()), *more_scores]
    workload = dataclasses.replace(workload, classifiers=classifier_workloads(named, workload))
    if config.moe.balance and not architecture.mixture:
        raise ConfigError("moe.balance is set, but this model is no mixture of experts. Remove it.")
    if adapter and adapter.dropout and any(spec.experts for spec in workload.masters.values()):
        raise ConfigError(
            "lora.dropout cannot be applied to experts, as in PEFT. Remove it, or name other lora.targets."
        )
    if not adapter and not workload.trained:
        raise ConfigError("model.freeze leaves nothing to train. Remove something from it.")
    return workload


def seeing(workload: Workload, inputs: Inputs) -> Workload:
    """The workload with the model's tower, if the data has images."""
    if not inputs.vision:
        return workload
    if workload.teacher or workload.classifiers:
        raise ConfigError(
            "The data has images, which cannot be given to a teacher or to a classifier that scores answers."
        )
    share = min(1.0, inputs.tokenizer.images.tokens / max(1, inputs.corpus.train.tokens))
    return dataclasses.replace(workload, tower=inputs.vision.tower, image_share=share)
