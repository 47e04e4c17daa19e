"""Several targets, ranked by what the same work would cost on each. Nothing is compiled, so that it takes seconds."""

import json
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from train.commands.plan.forecast import Forecast, Span, forecast_on
from train.commands.plan.job import read_job
from train.commands.plan.prices import Prices, chip_prices
from train.commands.plan.report import figure, machine_facts, plan_facts
from train.config.schema import Config
from train.console import duration, inert, say, working
from train.errors import ConfigError
from train.plan.hardware import Hardware
from train.plan.targets import named_hardware

COMPARED_TOKENS = 10**9  # where the run's own length is unknown


class Ranking(NamedTuple):
    fitting: list[Forecast]  # the best first
    misfits: list[dict[str, Any]]  # their facts
    notes: list[str]

    def facts(self) -> list[dict[str, Any]]:
        return [each | {"notes": self.notes} for each in [*map(plan_facts, self.fitting), *self.misfits]]


def _machines(targets: Sequence[str]) -> list[Hardware]:
    machines: dict[str, Hardware] = {}
    for machine in (named_hardware(target.strip()) for target in targets if target.strip()):
        if machines.setdefault(machine.name, machine) != machine:
            raise ConfigError(f"Two targets are both called {machine.name}. Give each file a name of its own.")
    if not machines:
        raise ConfigError("--target names no target. Write them as h100-8,p4d.24xlarge,v6e-8.")
    return list(machines.values())


def _with_equal_work(forecasts: list[Forecast]) -> list[Forecast]:
    """A set number of updates is more work where they are larger, so each is cut to the work of the smallest."""
    spans = [each.span for each in forecasts if isinstance(each.span, Span)]
    if not spans or len(spans) < len(forecasts) or not forecasts[0].config.run.steps:
        return forecasts
    rows = min(span.rows for span in spans)
    return [
        each._replace(span=Span(math.ceil(span.steps * rows / span.rows), rows))
        for each, span in zip(forecasts, spans, strict=True)
    ]


def _compared_seconds(forecasts: Sequence[Forecast]) -> list[float]:
    known = [each.seconds for each in forecasts if each.seconds is not None]
    return known if len(known) == len(forecasts) else [COMPARED_TOKENS / each.tokens_per_second for each in forecasts]


def _ordered(forecasts: list[Forecast]) -> list[Forecast]:
    def rank(pair: tuple[Forecast, float]) -> tuple[bool, float, float]:
        forecast, seconds = pair
        chip_hours = forecast.chip_hours_in(seconds)
        return forecast.price is None, chip_hours * (forecast.price or 0), chip_hours

    return [forecast for forecast, _ in sorted(zip(forecasts, _compared_seconds(forecasts), strict=True), key=rank)]


def _notes(forecasts: list[Forecast]) -> list[str]:
    config, notes = forecasts[0].config, []
    if reason := next((each.span for each in forecasts if isinstance(each.span, str)), None):
        notes.append(
            f"The targets are compared on {COMPARED_TOKENS:,} tokens. The run's own duration is unknown, as {reason}"
        )
    elif forecasts[0].assumes_full_rows:
        notes.append("The data was not read, so every row is taken to be full.")
    smallest, largest = (pick(forecasts, key=lambda each: each.size) for pick in (min, max))
    if smallest.size != largest.size:
        unit = "prompts" if config.traits.samples else "rows"
        work = "the same tokens"
        if config.run.steps and not reason:
            work = f"the tokens that run.steps={config.run.steps} takes on {smallest.plan.hardware.name}"
        notes.append(
            f"An update grows with the chips, from {smallest.size:,} {unit} on {smallest.plan.hardware.name} to "
            f"{largest.size:,} on {largest.plan.hardware.name}. To compare equal work, each is timed on {work}. Larger "
            "updates are then fewer, which changes what is learned. Set batch.global_rows to train alike on all."
        )
    unpriced = [each.plan.hardware for each in forecasts if each.price is None]
    if len(unpriced) == len(forecasts):
        notes.append(
            "They are ranked by chip-hours, which ignores what a chip costs. To rank them by cost, add a price for "
            f"each, such as --price {unpriced[0].chip.name}=2.50 for a chip-hour."
        )
    elif unpriced:
        notes.append(
            f"There is no price for {', '.join(each.name for each in unpriced)}. A target without one comes after "
            f"those that have one, by its chip-hours, and may be cheaper. Add --price {unpriced[0].chip.name}=N."
        )
    return [
        *notes,
        "Every figure is estimated, without start-up, evaluations or saves. Nothing was compiled, and podtune has "
        "never been timed on these chips, so budget for up to twice the time. Plan your choice alone, as "
        f"--target {forecasts[0].plan.hardware.name}, to have the compiler confirm that it fits.",
    ]


def rank_targets(config: Config, targets: Sequence[str], prices: Prices) -> Ranking:
    machines = _machines(targets)
    priced = zip(machines, chip_prices(prices, machines), strict=True)
    job, fitting, misfits = read_job(config), [], []
    with working("estimating"):
        for machine, price in priced:
            try:
                forecast = forecast_on(job, machine, price, devices=None)
            except ConfigError as error:  # a setting that this machine cannot take may suit the others
                misfits.append({"fits": False, "reason": str(error), **machine_facts(machine, price, None)})
                continue
            if forecast.fits:
                fitting.append(forecast)
            else:
                misfits.append(plan_facts(forecast))
    if not fitting and len(reasons := {each["reason"] for each in misfits}) == 1 and "memory_gib" not in misfits[0]:
        raise ConfigError(reasons.pop())  # the fault is the configuration's
    fitting = _ordered(_with_equal_work(fitting))
    return Ranking(fitting, misfits, _notes(fitting) if fitting else ["No target fits, by estimate."])


def _table(forecasts: list[Forecast]) -> list[str]:
    headings = "Target|Chips|Cost|Duration|Chip-hours|A chip-hour|Tokens/s|GiB a chip|Links, GB/s|Network, GB/s"
    rows = [headings.split("|")]
    for forecast, seconds in zip(forecasts, _compared_seconds(forecasts), strict=True):
        hardware, facts, price = forecast.plan.hardware, plan_facts(forecast), forecast.price
        chip_hours = forecast.chip_hours_in(seconds)
        rows.append(
            [
                hardware.name,
                f"{hardware.rented_chips} {hardware.chip.name}",
                "-" if price is None else figure(chip_hours * price),
                duration(seconds),
                figure(chip_hours),
                "-" if price is None else figure(price),
                f"{facts['estimated_tokens_per_second']:,}",
                f"{facts['memory_gib']:.1f} of {facts['limit_gib']:.1f}",
                f"{hardware.fast_gbs:g}" if hardware.group_chips > 1 else "-",
                f"{hardware.chip.network_gbs:g}" if hardware.groups > 1 else "-",
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    aligned = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return ["  ".join(cells) for cells in zip(*aligned, strict=True)]


def show_ranking(config: Config, targets: Sequence[str], prices: Prices, as_json: bool) -> None:
    ranking = rank_targets(config, targets, prices)
    lines = _table(ranking.fitting) if ranking.fitting else []
    if any(each.plan.hardware.chips > 1 for each in ranking.fitting):
        lines.append(
            "The speeds assumed are a chip's, one way: links within a host or slice, the network between them."
        )
    paragraphs = [f"Does not fit on {each['target']}. {each['reason']}" for each in ranking.misfits] + ranking.notes
    wrapped = (textwrap.fill(each, 120, break_on_hyphens=False, break_long_words=False) for each in paragraphs)
    text = "\n\n".join(filter(None, ["\n".join(lines), *wrapped]))
    if as_json:
        say(text)
    print(json.dumps(ranking.facts()) if as_json else inert(text))
