"""Models that are loaded to be measured, not trained, and the scores that a reference model gives to pairs."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from model.formats.stored import StoredModel
from model.fresh_tokens import FreshTokens
from model.lora import NOTHING_TRAINED, Adapter
from model.weights import Adapted, Reader
from train.config.schema import Config
from train.console import show_count
from train.errors import Interrupted
from train.feeds.stored import MicroBatches, one_pass
from train.hosts.cluster import RESUME, Cluster
from train.inputs.prepare import Inputs
from train.inputs.starting_model import TOKEN_RULE, stored_dtype, with_fresh_tokens
from train.inputs.trained_parts import workload_for
from train.learner import Evaluator, frozen_weights
from train.output.references import References
from train.plan.allocation import Allocation
from train.plan.planner import Plan

SAVE_SECONDS = 300


def frozen_model(
    config: Config,
    inputs: Inputs,
    stored: StoredModel | None,
    allocation: Allocation,
    rows: int,
    adapter: Adapter = NOTHING_TRAINED,
    earlier: tuple[Adapter, Reader] | None = None,
    token_rule: int | None = TOKEN_RULE,
) -> tuple[Evaluator, Plan]:
    """`earlier` is the stored adapter that gives `adapter` its weights.

    With a `token_rule`, tokens that the model never trained get the rows that a run would start them from.
    """
    architecture, dtype, read, seeds = inputs.architecture, "float32", None, dict[str, int]()
    if stored:
        stored.fetch()
        vocab_size = max(stored.architecture.vocab_size, min(inputs.tokenizer.size, architecture.vocab_size))
        architecture, dtype = dataclasses.replace(stored.architecture, vocab_size=vocab_size), stored_dtype(stored)
        if token_rule:
            grown = with_fresh_tokens(config, inputs, stored, token_rule)
        else:
            grown = FreshTokens(stored.read, stored.architecture, (), config.seed)
        read, seeds = Adapted(grown.read, architecture, adapter, config.seed, earlier).read, dict(stored.dither_seeds)
    # These bear only on training, and a reference may have fewer layers than those named.
    plain = config.replace({"model.freeze": [], "model.matmul_dtype": None})
    workload = workload_for(plain, architecture, adapter, allocation.hardware.chip.fastest_dtype)
    workload = dataclasses.replace(workload, evaluates=True, trains=False, holds_reference=False, stored_dtype=dtype)
    plan = allocation.plan(workload, config.parallel.model_copy(update={"remat": "none", "offload": "none"}), rows)
    assert plan.step
    return Evaluator(plan.step, plan.compiled, frozen_weights(plan.step, read, workload.specs, seeds)), plan


def reference_model(
    config: Config, inputs: Inputs, reference: StoredModel, allocation: Allocation, rows: int, token_rule: int
) -> Evaluator:
    """Quantised as the trained model is, so that it fits where that does, and equals it if they have one source."""
    adapter = dataclasses.replace(NOTHING_TRAINED, quantize=config.lora.quantize if config.lora else None)
    return frozen_model(
        config, inputs, reference, allocation, rows, adapter, None, token_rule if token_rule >= 3 else None
    )[0]


def score(known: References, model: Evaluator, span: range, progress: Callable[[], None]) -> None:
    numbers = MicroBatches(np.array([span.start, span.stop]), model.step, of_all_hosts=True)[0]
    for rows, (_, sums_BL, _) in zip(numbers, model.forward(one_pass(known.rows, model.step, span=span)), strict=True):
        for row, sums_L in zip(rows[rows >= 0], sums_BL[rows >= 0], strict=True):
            members = known.rows.members(int(row))
            known.values[members] = sums_L[: 2 * len(members)].reshape(-1, 2)
        progress()


def score_together(
    cluster: Cluster,
    model: Evaluator,
    wanted: dict[References, range],
    save: Callable[[], None],
    progress: Callable[[], None],
) -> None:
    """This can take hours, so what is known is saved now and then, and when a signal comes."""
    size, saved_at = 16 * model.step.batch.tokens.shape[0], time.monotonic()
    parts = [(each, rows[start : start + size]) for each, rows in wanted.items() for start in range(0, len(rows), size)]
    with cluster.deferring_signals():
        for number, (each, rows) in enumerate(parts, 1):
            score(each, model, rows, progress)
            show_count(f"{number / len(parts):.0%} done")
            (stop,) = cluster.any(cluster.signalled)
            if cluster.is_first and (stop or number == len(parts) or time.monotonic() > saved_at + SAVE_SECONDS):
                save()
                saved_at = time.monotonic()
            if stop:
                raise Interrupted(f"Interrupted. {RESUME}")
