"""A run as one frozen value: its folder's past, its opened inputs, and its configuration with no `auto` left."""

import dataclasses
import datetime
import itertools
import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from data.prepare import Corpus
from data.questions import SEARCHED, Questions, labels_of
from data.rows.packing import Rows
from data.settings import LENIENT_REVISION, REVISION
from model.architecture import Architecture
from model.formats import hf
from model.formats.files import file_names
from model.formats.orbax import complete_steps
from model.formats.stored import StoredModel
from model.lora import Adapter
from train.answers.functions import Loader, Score
from train.answers.reply import Reply
from train.answers.rewards import Rewards, load_rewards
from train.answers.scoring import Scoring, prepare_scoring, with_rewards
from train.answers.tools import Tools, tool_schemas
from train.config.schema import Config, OptimizerConfig
from train.config.updates import Updates, trained_rows
from train.console import ABOUT_THE_MODEL
from train.errors import ConfigError
from train.inputs import fingerprints
from train.inputs.auto import resolve, summary, warnings_for
from train.inputs.from_data import first_length
from train.inputs.prepare import Inputs, open_reference, open_source, prepare_inputs, stated_architecture
from train.inputs.sources import refuse_merged_adapter, replaced_sources
from train.inputs.starting_model import TOKEN_RULE, named_tokens
from train.inputs.trained_parts import stated_adapter, warn_of_skipped_experts, workload_for
from train.objectives import Objective
from train.optimizer import MakeOptimizer
from train.output.best import check_evaluation
from train.output.metrics import check_wandb
from train.output.resume import Record, fixed_settings, read_record, refuse_changes, with_settings
from train.output.retention import USED_BY, is_in_use
from train.plan.allocation import Allocation
from train.plan.planner import check_might_fit
from train.workload import Workload

log = logging.getLogger(__name__)

RARE_LABEL = 0.25
MOST_ALONE = 1 / 3  # of KTO's updates may have a single example, as an epoch's last can
Callback = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Custom:
    """What the Python API can add to a configuration."""

    objective: Objective | None = None
    optimizer: MakeOptimizer | None = None
    callbacks: Sequence[Callback] = ()
    scores: Sequence[str | Callable[..., Any]] = ()
    rewards: Sequence[str | Callable[..., Any]] = ()
    tools: Tools = ()

    def functions(self, config: Config) -> tuple[list[Score], Rewards | None]:
        """The scores and the rewards, the configuration's among them."""
        if self.tools and config.objective != "grpo":
            raise ConfigError("tools are for objective: grpo.")
        if self.objective and config.objective not in ("sft", "dpo"):
            raise ConfigError(f"A custom objective cannot replace that of {config.objective}. Set objective: sft.")
        loader = Loader()
        return loader.scores("eval.scores", [*config.eval.scores, *self.scores]), load_rewards(
            config, self.rewards, loader
        )

    def workload(self, config: Config, architecture: Architecture, adapter: Adapter | None, dtype: str) -> Workload:
        stated = workload_for(config, architecture, adapter, dtype)
        return dataclasses.replace(
            stated, objective=self.objective or stated.objective, custom_optimizer=self.optimizer
        )


@dataclass(frozen=True)
class Run:
    output: epath.Path
    config: Config  # only `parallel` is still to be resolved, by the planner
    custom: Custom
    inputs: Inputs
    reference: StoredModel | None
    scoring: Scoring | None
    rewards: Rewards | None
    prompts: Questions | None  # of a method that samples
    labels: list[np.ndarray]  # KTO's, of the training and the held-out examples
    updates: Updates
    record: Record
    saved: list[int]  # the steps that have a checkpoint
    summary: list[str]
    warnings: list[str]
    has_past: bool  # a checkpoint or an export

    @property
    def usual_rows(self) -> int:
        """That an update trains on."""
        return trained_rows(self.config, self.updates.usual_rows, self.inputs.rows.tokens / self.inputs.rows.per_epoch)

    @property
    def rolls_back(self) -> bool:
        """Only once: the same command, run again after a preemption, must not undo its own work."""
        return self.config.run.resume not in ("auto", self.record.rolled_back_to)

    @property
    def done(self) -> int:
        """The step to resume from."""
        return int(self.config.run.resume) if self.rolls_back else max(self.saved, default=0)


def holds_a_model(output: epath.Path) -> bool:
    return bool(complete_steps(output / "checkpoints") or {"hf", "adapter"} & set(file_names(output)))


def reads_column(scores: list[Score], rewards: Rewards | None) -> Callable[[str], bool]:
    return lambda column: any(score.reads(column) for score in with_rewards(scores, rewards))


def open_run(
    given: Config,
    custom: Custom,
    output: epath.Path,
    allocation: Allocation,
    today: datetime.date,
    lasting: dict[str, str],
) -> Run:
    """Everything that can be checked without the weights is checked here, the cheapest first.

    `lasting` has the paths that a new run reads in place of other runs' exports.
    """
    record, saved, has_past = read_record(output), complete_steps(output / "checkpoints"), holds_a_model(output)
    if record and has_past:
        given = record.with_its_defaults(given)
        refuse_changes(output, record.changes(given))
        # The token cache is keyed on the rule as it was given.
        config = with_settings(given, record.resolved).replace({"data.too_long": record.given["data"]["too_long"]})
        config = config.replace(replaced_sources(config, record.weights))
    else:  # with nothing to lose, the settings may change
        refuse_merged_adapter(given)
        config = given.replace(lasting)
        record = Record(given=fixed_settings(given), resolved={}, date=today, revision=REVISION, token_rule=TOKEN_RULE)
    check_wandb(config.log.wandb)
    scores, rewards = custom.functions(given)  # never a file that only the run's folder names
    reward_names = [score.name for score in rewards.scores] if rewards else []
    check_evaluation(config, [score.name for score in scores], reward_names)
    hardware = allocation.hardware

    def fitting(architecture: Architecture) -> Workload:
        adapter = stated_adapter(config, architecture)
        workload = custom.workload(
            config.replace(first_length(config, architecture)), architecture, adapter, hardware.chip.fastest_dtype
        )
        check_might_fit(workload, config.parallel, hardware)
        return workload

    # An adapter to continue may need the vocabulary as the tokenizer grows it, so it cannot be checked yet.
    checks_early = not (config.lora and config.lora.init)
    if (stated := stated_architecture(config)) and checks_early:
        fitting(stated)
    stored, architecture = open_source(config, is_resumed=has_past)
    warn_of_skipped_experts(config, architecture)
    if config.export.formats:
        hf.config_for(
            architecture, original=stored.original if stored else None
        )  # refuses a model that could not be exported
    if checks_early and not stated:
        fitting(architecture)
    inputs = prepare_inputs(
        config,
        stored,
        architecture,
        record.date,
        allocation.cluster.is_first,
        record.revision,
        tools=tool_schemas(custom.tools),
        is_in_use=reads_column(scores, rewards),
    )
    as_opened, config = config, inputs.config
    workload = fitting(inputs.architecture)
    _warn_of_unused_settings(workload)
    named_tokens(config, inputs)
    reference, scoring = open_reference(config, inputs), prepare_scoring(config, scores, rewards, inputs)
    prompts = training_prompts(config, inputs, rewards)
    if prompts and allocation.cluster.is_first and not has_past:
        _check_on_text(with_rewards(scores, rewards), prompts, inputs)
    labels = training_labels(config, inputs)

    contents = fingerprints.of_contents(inputs, custom.objective, custom.optimizer, workload)
    contents |= (
        {"data's further columns": prompts.fingerprint, "list of rewards": reward_names} if rewards and prompts else {}
    )
    contents |= {"data's labels": [zlib.crc32(each.tobytes()) for each in labels]} if labels else {}
    behaviour = fingerprints.of_behaviour(custom.objective, custom.optimizer, workload)
    if has_past and record.contents:
        _refuse_other_contents(output, record, contents, behaviour)
    answers = (len(scoring.questions), scoring.limit) if scoring else None
    config, updates, chosen = resolve(as_opened, inputs, workload, reference, hardware, answers)
    if labels and not has_past:
        _check_kto_updates(inputs, updates)
    code = {score.name: zlib.crc32(score.source.encode()) for score in rewards.scores} if rewards else {}
    warnings = warnings_for(config, inputs, updates) + [
        f"The code of the reward {name} has changed since this run began. If you did not mean that, stop and undo it."
        for name in code
        if record.reward_code.get(name, code[name]) != code[name]
    ]
    record = record.model_copy(
        update={"resolved": fixed_settings(config), "contents": contents, "behaviour": behaviour, "reward_code": code}
    )
    lines = summary(config, inputs, workload, updates, chosen, hardware, allocation.cluster.size)
    run = Run(
        output,
        config,
        custom,
        inputs,
        reference,
        scoring,
        rewards,
        prompts,
        labels,
        updates,
        record,
        saved,
        lines,
        warnings,
        has_past,
    )
    _check_resume_point(run)
    return run


def training_prompts(config: Config, inputs: Inputs, rewards: Rewards | None) -> Questions | None:
    if not (config.method.samples and isinstance(inputs.corpus, Corpus)):
        return None
    prompts = Questions(inputs.corpus, inputs.tokenizer)
    for score in rewards.scores if rewards else ():
        score.check("grpo.rewards", prompts.spread(SEARCHED))
    return prompts


def _check_on_text(scores: list[Score], prompts: Questions, inputs: Inputs) -> None:
    reply = Reply.saying("I do not know.", prompts[0], inputs.tokenizer)
    for score in scores:
        score.check_on_text("grpo.rewards" if score.is_reward else "eval.scores", reply)


def _check_kto_updates(inputs: Inputs, updates: Updates) -> None:
    """KTO's baseline gives each prompt another example's answer. With its own, the loss would never move."""
    rows = inputs.rows
    assert isinstance(rows, Rows)
    ends = updates.ends[: SEARCHED + 1].tolist()
    alone = sum(end - start == 1 and len(rows.members(start)) == 1 for start, end in itertools.pairwise(ends))
    if alone > MOST_ALONE * (len(ends) - 1):
        raise ConfigError(
            f"objective: kto needs several examples in an update, and {alone:,} of the first "
            f"{len(ends) - 1:,} have one. "
            "Raise batch.global_rows."
        )


def training_labels(config: Config, inputs: Inputs) -> list[np.ndarray]:
    if not (config.objective == "kto" and isinstance(corpus := inputs.corpus, Corpus)):
        return []
    labels = [labels_of(parts, corpus.settings) for parts in (corpus.trained_parts, corpus.held_out_parts)]
    if min(good := labels[0].mean(), 1 - good) < RARE_LABEL:
        log.warning(
            "%.0f%% of the answers are labelled good. KTO learns best from about as many of each.",
            100 * good,
            extra=ABOUT_THE_MODEL,
        )
    return labels


def _warn_of_unused_settings(workload: Workload) -> None:
    unused = [] if any(each.is_elementwise for each in workload.optimizers.values()) else ["b1", "b2", "eps"]
    for name in unused + ["name", "weight_decay"] * bool(workload.custom_optimizer):
        if getattr(workload.optimizer, name) != getattr(OptimizerConfig(), name):
            log.warning("optimizer.%s has no effect, as no weight is trained by an optimiser that reads it.", name)


def _refuse_other_contents(
    output: epath.Path, record: Record, contents: dict[str, Any], behaviour: dict[str, Any]
) -> None:
    changed = [name for name, value in contents.items() if record.contents.get(name) != value]
    changed = changed or fingerprints.changed_behaviour(record.behaviour, behaviour)
    if changed == ["data"] and record.revision <= LENIENT_REVISION:
        log.warning(
            "If the files are the same, this podtune reads them more exactly than the one that began the run. "
            "Finish it with that version or its token cache, or go on with model.source=%s.",
            output,
        )
    refuse_changes(output, [f"the {name} is not what the run started with" for name in changed[:1]])


def _check_resume_point(run: Run) -> None:
    if run.rolls_back and run.done not in run.saved:
        kept = ", ".join(map(str, run.saved)) or "none"
        raise ConfigError(f"run.resume: {run.output} has no checkpoint {run.done}. It has: {kept}.")
    if run.rolls_back and (used := [n for n in run.saved if n > run.done and is_in_use(run.output / "checkpoints", n)]):
        marker = run.output / f"checkpoints/{used[0]}/{USED_BY}"
        raise ConfigError(
            f"run.resume: another run builds on checkpoint {used[0]}. To set it aside even so, delete {marker}."
        )
    if run.config.run.resume not in ("auto", run.done):
        log.info(
            "run.resume=%s was carried out before, so the run goes on from update %d. "
            "To roll back again, move the later checkpoints out of %s.",
            *(run.config.run.resume, run.done, run.output / "checkpoints"),
        )
    if run.done > run.updates.steps:
        raise ConfigError(
            f"{run.output} has {run.done} updates already, more than the {run.updates.steps} that run.steps, "
            "run.epochs or run.tokens asks for. Raise that, or roll back with run.resume=STEP."
        )
