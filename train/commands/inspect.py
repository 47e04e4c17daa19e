"""`podtune inspect`: a run's training examples, the most suspect first. It only reads the run's folder."""

import os

from etils import epath

from data.storage.addresses import check_address, is_remote
from data.storage.files import file_names
from model.errors import some_of
from model.formats.orbax import complete_steps
from train.console import inert, say
from train.errors import ConfigError
from train.report.suspects import ranked
from train.run.example_losses import FOLDER, read_losses
from train.run.metrics import as_json as json_text
from train.run.record import FILE

SHOWN = 20


def inspect_run(name: str, as_json: bool) -> None:
    check_address(name, ConfigError)
    folder = epath.Path(name if is_remote(name) else os.path.expanduser(name))
    names = file_names(folder)
    if "sweep.html" in names:
        runs = some_of(str(folder / each) for each in sorted(names) if (folder / each / FILE).exists())
        raise ConfigError(f"{name} is a sweep. Name one of its runs: {runs}.")
    if FILE not in names:
        raise ConfigError(f"{name} is not a run: it has no {FILE}. Name the folder that was its output.")
    if not complete_steps(folder / "checkpoints") and not file_names(folder / FOLDER):
        raise ConfigError(f"{name} has not reached its first checkpoint, with which the examples' losses are written.")
    losses = read_losses(folder)
    if not len(losses.visits):
        raise ConfigError(
            f"{name} has no losses of single examples. They are written with each checkpoint, but not by podtune 0.1, "
            "by a Trainer of your own, from shards, or by a method that makes its own batches."
        )
    suspects = ranked(losses.visits)
    if as_json:
        for each in suspects:
            found = {field: each[field].item() for field in ("line", "loss", "suspicion", "visits")}
            print(json_text({"file": losses.files[each["file"]], **found}))
        return
    print("suspicion  mean loss  example")
    for each in suspects[:SHOWN]:
        print(f"{each['suspicion']:9.1f}  {each['loss']:9.4f}  {inert(losses.files[each['file']])}:{each['line']}")
    say(
        f"These are the most suspect of the {len(suspects):,} examples that were trained on, and --json lists all. "
        "Suspicion is in standard deviations above the usual loss. A finished run's report.html shows their text."
    )
