"""`podtune prepare`: write token shards, alone or as one of several machines."""

import datetime
import logging
import os
import re

from data.prepare import check_settings, prepare_evaluation
from data.shards.corpus import held_out_files
from data.shards.store import PREPARED, Folder, Started
from data.shards.write import Preparation
from model.formats.orbax import complete_steps
from train.config.schema import Config
from train.console import say
from train.errors import ConfigError
from train.inputs.architecture import open_source
from train.inputs.prepare import prepare_inputs
from train.inputs.settings import cache_folder, data_settings, output_folder, packing_of, shards_folder
from train.inputs.shards import shard_rules

log = logging.getLogger(__name__)


def parse_part(text: str) -> tuple[int, int]:
    """Parse `--part`. Schedulers count their tasks from 0 or from 1, so part N is part 0."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) > int(match[2]) or not int(match[2]):
        raise ConfigError(f"--part takes this machine's number and the number of machines, as in 3/8, not {text!r}.")
    return int(match[1]) % int(match[2]), int(match[2])


def prepare_shards(config: Config, part: int, parts: int) -> None:
    if config.traits.use != "answers":
        raise ConfigError(f"objective: {config.objective} cannot read shards. `podtune preview` tokenises its data.")
    root, settings = Folder(shards_folder(config), part), data_settings(config)
    check_settings(settings)
    if os.path.isfile(root.location):
        raise ConfigError(f"shards: {root.location} is a file. Name a folder.")
    earlier = root.load(PREPARED, Started)
    if not earlier and config.shards is None and complete_steps(output_folder(config) / "checkpoints"):
        raise ConfigError(
            f"The run in {config.output} began without shards, and could not resume with them. Name another output."
        )
    started = earlier or Started(date=datetime.date.today())
    stored, architecture = open_source(config, only_if_needed=config.tokenizer.source is not None)
    chosen, settings, tokenizer = shard_rules(root, config, stored, architecture, started, prepares=True)
    evaluation = held_out_files(prepare_evaluation(settings, tokenizer, cache_folder(config) / "tokens"))
    preparation = Preparation(root, settings, tokenizer, packing_of(chosen), evaluation)
    if not earlier:
        root.save(PREPARED, started)
    for line in preparation.work(part, parts):
        say(line)
    if waiting := preparation.finish():
        say(f"This part is done. Others have {waiting:,} more to do, and the last to finish writes the manifest.")
        return
    inputs = prepare_inputs(config, stored, architecture, started.date, False, settings.revision)
    for line in inputs.corpus.summary()[1:] + inputs.notes:
        say(f"Data: {line}")
    for warning in inputs.corpus.warnings() + inputs.warnings:
        log.warning("%s", warning)
    say(f"Finished. The shards are in {root.location}, where training with this configuration reads them.")
