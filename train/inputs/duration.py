"""The updates that a run would take, where `podtune plan` can know them without a download or a long wait."""

import datetime
import math
import os

from huggingface_hub import try_to_load_from_cache

from data.storage.addresses import is_remote
from model.formats.hub import HUB_ID
from train.config.schema import Config
from train.config.updates import MOST_UPDATES, Updates, rows_from_data, stated_size, updates_for
from train.errors import INPUT_ERRORS, ConfigError
from train.inputs.architecture import open_source
from train.inputs.prepare import Inputs, prepare_inputs
from train.inputs.settings import data_paths, shards_folder

MOST_TOKENISED_BYTES = 10 << 20  # a few seconds' work. Larger data is used only if it is in the token cache.


def _is_at_hand(source: str | None) -> bool:
    if source in (None, "bytes") or os.path.exists(os.path.expanduser(source)):
        return True
    match = HUB_ID.fullmatch(source)
    return bool(match and try_to_load_from_cache(match["repository"], "config.json", revision=match["revision"]))


def inputs_at_hand(config: Config) -> Inputs | str:
    """The run's data, or why it is not read."""
    shards = shards_folder(config)
    if is_remote(config.shards or "") or (any(map(is_remote, data_paths(config))) and not os.path.isdir(shards)):
        return "the data is not on this machine. Set run.steps and batch.global_rows to see it."
    if not (_is_at_hand(config.model.source) and _is_at_hand(config.tokenizer.source)):
        return "the tokenizer is not on this machine. Run `podtune preview` first."
    try:
        return prepare_inputs(
            config,
            *open_source(config),
            datetime.date.today(),
            publish=False,
            most_bytes=MOST_TOKENISED_BYTES,
            reads_shards=not is_remote(shards),
            is_in_use=lambda column: True,  # that takes the scores, and a plan runs none of the user's code
        )
    except INPUT_ERRORS as error:  # a plan needs no data, so this is no reason to refuse one
        return str(error).partition("\n")[0]


def known_updates(config: Config, inputs: Inputs | str, chips: int) -> Updates | str:
    """The updates, or why they are unknown. Without the data, the rows of a token budget are taken to be full."""
    size, tokens, method = stated_size(config, chips), config.run.tokens, config.traits
    try:
        if not isinstance(inputs, str):
            return updates_for(inputs.config, inputs.rows, inputs.example_tokens, chips)
        if config.run.steps and size:
            return Updates(size, MOST_UPDATES**2, config.run)
        if not config.batch.packing:  # how full a row is then depends wholly on the data
            return inputs
        if tokens:
            rows = math.ceil(tokens / config.row_length)
            size = size or rows_from_data(rows, config.row_length, chips, method.fewest_tokens, method.fewest_updates)
            return Updates(size, rows, config.run, tokens)
    except ConfigError as error:
        return str(error)
    return inputs if method.samples else f"{inputs} A budget such as run.tokens=500M needs no data."
