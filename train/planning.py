"""`podtune plan`: what a run would do on a machine, present or not."""

import dataclasses
import importlib.util
import json
import os
from typing import Any

import jax
from jax.experimental import topologies

from train.cluster import Cluster
from train.config import Config
from train.console import say
from train.devices import checked_attention, start_devices
from train.errors import ConfigError
from train.job import open_source
from train.plan.cost import model_flops
from train.plan.hardware import GIB, Hardware, named_hardware
from train.plan.planner import Plan, make_plan, refusal
from train.plan.search import MARGIN, candidates, kernel_for
from train.recipe import Recipe, recipe_for
from train.start import stated_adapter
from train.updates import as_schedule, stated_rows

ASSUMED_TOKENS_PER_CHIP = 16384  # in an update whose size would come from the data


def target_devices(hardware: Hardware) -> list[Any] | None:
    """Devices that can be compiled for but not run on. Only libtpu offers them."""
    if hardware.chip.platform != "tpu" or not importlib.util.find_spec("libtpu"):
        return None
    # Told nothing, libtpu asks a cloud's metadata server what it runs on, and takes a machine-wide lock.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ.update(TPU_ACCELERATOR_TYPE="v6e-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    options: dict[str, Any] = {"num_slices": hardware.groups} if hardware.groups > 1 else {}
    if hardware.group_chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if hardware.chip.name in ("v4", "v5p"):
        options["chip_config_name"] = "megacore"
    name = f"{hardware.chip.name}:{'x'.join(map(str, hardware.shape))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def plan_for(config: Config, target: str | None) -> tuple[Recipe, int, Plan]:
    hardware = named_hardware(target) if target else start_devices()
    # A whole architecture is enough: a gated model can be planned before access to it is granted.
    stored, architecture = open_source(config, only_if_needed=True)
    recipe = recipe_for(config, architecture, stated_adapter(config, architecture), hardware.chip.platform)
    recipe = dataclasses.replace(recipe, stored_dtype=stored.dtype) if stored else recipe
    stated = stated_rows(config.batch, hardware.chips)
    rows = max(as_schedule(stated or max(1, ASSUMED_TOKENS_PER_CHIP // recipe.length) * hardware.chips).values())
    parallel = config.parallel
    if not target:
        parallel = parallel.model_copy(update={"attention": checked_attention(recipe, parallel, hardware, Cluster())})
    elif parallel.attention not in ("auto", "blockwise", "reference", kernel_for(recipe, hardware)):
        raise ConfigError(
            f"parallel.attention: {parallel.attention} does not run on {target} in {recipe.dtype}. Set it to auto."
        )
    return (
        recipe,
        rows,
        make_plan(recipe, parallel, hardware, rows, target_devices(hardware) if target else jax.devices()),
    )


def plan_facts(recipe: Recipe, rows: int, plan: Plan) -> dict[str, Any]:
    layout, estimate = plan.chosen
    tokens_per_second = rows * recipe.length / estimate.seconds
    return {
        "fits": plan.fits,
        "memory_gib": round(plan.memory_bytes / GIB, 3),
        "limit_gib": round(plan.hardware.chip.memory_gib, 3),
        "host_memory_gib": round(estimate.host_bytes * plan.hardware.chips_per_host / GIB, 3),
        **layout.settings(),
        "micro_tokens_per_chip": layout.micro_rows * recipe.length // layout.mesh.tensor,
        "programs": plan.programs,
        "target": plan.hardware.name,
        "parameters": recipe.architecture.parameters,
        "global_rows": rows,
        "estimated_memory_gib": round(estimate.memory_bytes / GIB, 3),
        "estimated_tokens_per_second": round(tokens_per_second),
        "estimated_mfu": round(tokens_per_second * model_flops(recipe) / plan.hardware.flops, 3),
        "bound": estimate.bound,
    }


def _explanation(config: Config, recipe: Recipe, rows: int, plan: Plan) -> list[str]:
    facts, (layout, estimate) = plan_facts(recipe, rows, plan), plan.chosen
    method = "by the compiler" if plan.programs else "estimated, not compiled"
    assumed = "" if stated_rows(config.batch, 1) else " (assumed: training takes the size from the data)"
    lines = [
        f"{'Fits' if plan.fits else 'Does not fit'} on {plan.hardware.name}: {facts['memory_gib']:.1f} of "
        f"{facts['limit_gib']:.1f} GiB a chip, {method}. {MARGIN:.0%} is kept free.",
        f"Model: {facts['parameters']:,} parameters in {recipe.dtype}",
        f"Update: {rows:,} rows of {recipe.length:,} tokens{assumed}",
        f"Layout: {layout}; {facts['micro_tokens_per_chip']:,} tokens a chip at once",
        "Memory, estimated:",
        *(f"  {size / GIB:7.2f} GiB  {use}" for use, size in estimate.memory.items() if size),
    ]
    if estimate.host_bytes:
        lines.append(f"  {facts['host_memory_gib']:7.2f} GiB  more in each host's memory")
    if not plan.fits:
        return [*lines, refusal(recipe, config.parallel, plan)]
    options = candidates(recipe, config.parallel, plan.hardware, rows)
    best = min(options, key=lambda option: option.estimate.seconds)
    why = f"Why: of {len(options):,} layouts it is the fastest that fits"
    if best.estimate.seconds < 0.97 * estimate.seconds:
        why += (
            f". {best.layout} would take {1 - best.estimate.seconds / estimate.seconds:.0%} less time, "
            f"but {best.estimate.memory_bytes / GIB:.1f} GiB"
        )
    speed = (
        f"Speed, estimated: {facts['estimated_tokens_per_second']:,} tokens/s, {facts['estimated_mfu']:.0%} of the "
        f"chips' peak, bound by {estimate.bound}."
    )
    return [*lines, f"{why}.", *([speed] if plan.hardware.rated else [])]


def show_plan(config: Config, target: str | None, as_json: bool) -> None:
    if target:  # chips that are present may be busy, and are not needed
        jax.config.update("jax_platforms", "cpu")
    recipe, rows, plan = plan_for(config, target)
    explanation = "\n".join(_explanation(config, recipe, rows, plan))
    if as_json:
        say(explanation)
    print(json.dumps(plan_facts(recipe, rows, plan)) if as_json else explanation)
