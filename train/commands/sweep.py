"""`podtune sweep`: several settings, as ordinary runs in folders of `output`, and which of them did best.

It keeps no state of its own. What it decides follows from the runs' folders, so the same command resumes.
"""

import gc
import itertools
import json
import logging
import re
import shlex
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from data.storage.files import file_names
from train.checkpoints.best import gain, is_clearly_worse
from train.commands.compare import PastRun, open_past_run, show_comparison
from train.commands.train import train
from train.config.schema import Config
from train.console import is_silent, say
from train.errors import ConfigError, TrainingError
from train.hosts.cluster import Cluster
from train.inputs.architecture import open_source
from train.inputs.settings import output_folder
from train.run.advice import late_fall, twice_as_long
from train.run.custom import Custom
from train.run.metrics import as_json as json_text
from train.run.metrics import read_metrics
from train.run.record import FILE, load_for_its_output, read_record
from train.run.reuse import RATE, SAME_LENGTH_KEYS, Reuse

log = logging.getLogger(__name__)

MOST_RUNS, LONGEST_NAME = 64, 100
RATE_FACTOR = 3  # between the rates that are tried by default
# A run is a clear loser once it has this many evaluations after an update, and under this share of the leader's gain.
FEWEST_EVALUATIONS, LOSING_SHARE = 3, 0.5
DEFINE_THE_MEASURE = ("output", "eval", "data.eval", "run.eval_every")
DECIDE_THE_SPLIT = ("data", "seed", "batch.length", "tokenizer")  # where data.eval is a fraction
DEFINE_THE_LOSS = ("objective", "tokenizer", "data.loss_on")
AFTER_TRAINING = ("export",)
Curve = dict[int, float]  # a held-out metric, by step


class Trial(NamedTuple):
    settings: dict[str, Any]  # those that vary
    config: Config


def _is_within(name: str, keys: Sequence[str]) -> bool:
    return any(name == key or name.startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)


def _check_ranges(config: Config, ranges: Mapping[str, Any]) -> None:
    if config.data.eval is None or config.run.eval_every == "never":
        raise ConfigError("A sweep compares evaluations. Set data.eval to a file, or to a fraction such as 0.05.")
    if FILE in file_names(output := output_folder(config)):
        raise ConfigError(f"output: {output} is a run. Name another folder, which will hold the sweep's runs.")
    for name, values in ranges.items():
        if not isinstance(values, list) or not values or (len(ranges) == 1 and len(values) == 1):
            raise ConfigError(f"--vary takes a list of values with commas between them, as in --vary '{name}=[A,B]'.")
        if _is_within(name, DEFINE_THE_MEASURE):
            raise ConfigError(f"--vary {name}: a sweep's runs must share that, to be compared. Vary something else.")
        if _is_within(name, AFTER_TRAINING):
            raise ConfigError(
                f"--vary {name} would train the same model twice. Run the best one again with each value."
            )
        if isinstance(config.data.eval, float) and _is_within(name, DECIDE_THE_SPLIT):
            raise ConfigError(f"--vary {name} changes which examples a fraction holds out. Name a file as data.eval.")
        is_in_loss = _is_within(name, (*DEFINE_THE_LOSS, config.objective))
        if is_in_loss and config.best_metric == "eval_loss":
            raise ConfigError(f"--vary {name} changes what the loss means. Name another measure as eval.best.")


def default_rates(config: Config) -> list[float]:
    """The rate that the run would have alone, then a higher and a lower one."""
    rate = config.optimizer.learning_rate
    if rate == "auto":
        rate = config.traits.default_rate(open_source(config)[1].parameters, config.lora is not None)
    return [float(rate), *(float(f"{float(rate) * factor:.2g}") for factor in (RATE_FACTOR, 1 / RATE_FACTOR))]


def folder_name(settings: Mapping[str, Any]) -> str:
    """A name that shows the settings. Where it cannot show them whole, a checksum tells runs apart."""
    exact = "__".join(f"{name.removeprefix('optimizer.')}-{value}" for name, value in settings.items())
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", exact)[:LONGEST_NAME]
    return plain if plain == exact else f"{plain}_{zlib.crc32(exact.encode()):08x}"


def _trials(
    file: str, overrides: Mapping[str, Any], ranges: Mapping[str, list[Any]], output: epath.Path
) -> list[Trial]:
    """Every run's configuration, so that a wrong value is refused before the first one trains."""
    combinations = list(itertools.islice(itertools.product(*ranges.values()), MOST_RUNS + 1))
    by_name = {folder_name(x): x for x in (dict(zip(ranges, values, strict=True)) for values in combinations)}
    if len(combinations) > MOST_RUNS or len(by_name) < 2:
        raise ConfigError(f"A sweep has 2 to {MOST_RUNS} runs, one for each combination of the values in --vary.")
    return [
        Trial(settings, load_for_its_output(file, {**overrides, **settings, "output": str(output / name)}))
        for name, settings in by_name.items()
    ]


def _curve(lines: Sequence[Mapping[str, Any]], metric: str) -> Curve:
    return {line["step"]: line[metric] for line in lines if line.get(metric) is not None}


def is_losing(metric: str, curve: Curve, leader: Curve) -> bool:
    """Whether a run's latest evaluation is far behind the leader's at the same step."""
    step = max(curve, default=0)
    if len(curve) <= FEWEST_EVALUATIONS or not {0, step} <= leader.keys() or step == max(leader):
        return False
    own, leading = (gain(metric, each[step], leader[0]) for each in (curve, leader))
    return leading > 0 and own < LOSING_SHARE * leading and is_clearly_worse(metric, curve[step], leader[step])


def _best(metric: str, curve: Curve) -> float:
    """How good a run's best evaluation is. Higher is better."""
    return max((gain(metric, value, 0) for step, value in curve.items() if step), default=-float("inf"))


def _stored(trial: Trial, cluster: Cluster) -> tuple[Curve, bool]:
    """A run's curve so far, and whether it has exported. Only the first host need see the folders."""
    output, found = output_folder(trial.config), (list[Any](), False)
    with cluster.together():
        if cluster.is_main and (record := read_record(output)):
            found = list(_curve(read_metrics(output), trial.config.best_metric).items()), bool(record.exported)
    points, has_exported = cluster.all_gather_object(found)[0]
    return dict(points), has_exported


def _run(trial: Trial, leader: Curve, reuse: Reuse, cluster: Cluster) -> Curve:
    """Trains one run until it ends or is clearly losing, and returns its curve."""
    metric, (curve, has_exported) = trial.config.best_metric, _stored(trial, cluster)

    def has_lost(line: dict[str, Any]) -> bool:
        if line.get(metric) is None:
            return False
        curve[line["step"]] = line[metric]
        if lost := is_losing(metric, {step: x for step, x in curve.items() if step <= line["step"]}, leader):
            say(f"This run stops early: {metric} is {line[metric]:.4g}, and the best's was {leader[line['step']]:.4g}.")
        return lost

    if has_exported and is_losing(metric, curve, leader):
        say("This run was stopped early, since it was far behind.")
        return curve
    try:
        train(trial.config, Custom(callbacks=[has_lost], is_in_sweep=True), reuse)
    except TrainingError as error:  # a rate that is far too high is a result too
        log.warning("%s failed: %s", trial.config.output, error)
    gc.collect()  # the run's arrays are in reference cycles, and the next one needs their memory
    return _stored(trial, cluster)[0]


def _beyond_the_edge(values: Sequence[Any], best: Any) -> Any:
    """The next value to try, if the best of some positive numbers is the least or the greatest."""
    if not all(type(each) in (int, float) and each > 0 for each in values) or len(ordered := sorted(set(values))) < 2:
        return None
    if best not in (ordered[0], ordered[-1]):
        return None
    beyond = best * best / (ordered[1] if best == ordered[0] else ordered[-2])
    beyond = round(beyond) if all(isinstance(each, int) for each in values) else float(f"{beyond:.2g}")
    return beyond if beyond > 0 and beyond not in values else None


def _notes(ranges: Mapping[str, list[Any]], best: Trial) -> list[str]:
    notes = [f"The best by {best.config.best_metric} is {best.config.output}."]
    for name, values in ranges.items():
        if name != "seed" and (beyond := _beyond_the_edge(values, best.settings[name])):
            try:
                best.config.replace({name: beyond})
            except (ConfigError, ValueError):  # the edge is that of the setting itself
                continue
            wider = shlex.quote(f"{name}={json.dumps([*values, beyond], separators=(',', ':'))}")
            notes.append(
                f"Its {name} is at the edge of those that were tried, so one beyond may be better. "
                f"Run the sweep again with --vary {wider} in place of its list, which trains only what is new."
            )
    return notes


def _fate(run: PastRun, best: PastRun) -> str:
    if not run.record.exported:
        return " (failed)"
    metric = run.config.best_metric
    is_comparable = run.config.run == best.config.run and run.config.batch == best.config.batch
    stopped = is_comparable and max(_curve(run.lines, metric), default=0) < max(_curve(best.lines, metric))
    return " (stopped early)" if stopped else ""


def _show(trials: Sequence[Trial], notes: list[str], output: epath.Path, as_json: bool) -> None:
    runs: list[PastRun] = [open_past_run(str(output_folder(each.config))) for each in trials]
    values = (" ".join(map(str, each.settings.values())) for each in trials)  # the folders' names are too wide
    named = [run._replace(name=name + _fate(run, runs[0])) for run, name in zip(runs, values, strict=True)]
    if late_fall(losses := _curve(runs[0].lines, "eval_loss"), max(losses, default=0)):
        [(key, value)] = twice_as_long(runs[0].config.run).items()
        notes = [*notes, f"Its held-out loss was still falling. To go on, run the sweep again with {key}={value}."]
    show_comparison(named, notes, output / "sweep.html", prints=not as_json)
    if as_json:
        results = (
            json.loads(json_text({"run": run.name, "settings": trial.settings, **run.results()}))
            for run, trial in zip(runs, trials, strict=True)
        )
        print(json.dumps(list(results)))
        for note in notes:
            say(note)
    say(f"Their curves are in {output / 'sweep.html'}.")


def sweep(file: str, overrides: Mapping[str, Any], ranges: Mapping[str, Any], as_json: bool) -> None:
    config, cluster, reuse = load_for_its_output(file, overrides), Cluster(), Reuse()
    _check_ranges(config, ranges)
    ranges = ranges or {RATE: default_rates(config)}
    output, metric = output_folder(config), config.best_metric
    trials, curves = _trials(file, overrides, ranges, output), list[Curve]()
    for number, trial in enumerate(trials, 1):
        say(f"\nRun {number} of {len(trials)}: {', '.join(f'{name}={x}' for name, x in trial.settings.items())}")
        # Two runs are compared step by step only if a step is the same amount of training in both.
        sizes = {name: x for name, x in trial.settings.items() if not _is_within(name, SAME_LENGTH_KEYS)}
        rivals = [curve for each, curve in zip(trials, curves, strict=False) if sizes.items() <= each.settings.items()]
        curves.append(_run(trial, max(rivals, key=lambda curve: _best(metric, curve), default={}), reuse, cluster))
    ranked = sorted(zip(trials, curves, strict=True), key=lambda pair: -_best(metric, pair[1]))
    if not any(ranked[0][1]):
        raise TrainingError(f"No run of the sweep has a value of {metric} after an update. The warnings say why.")
    if not is_silent():
        _show([trial for trial, _ in ranked], _notes(ranges, ranked[0][0]), output, as_json)
