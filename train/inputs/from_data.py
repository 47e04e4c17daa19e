"""The settings that the data decides: the length of a row, and the template's switch for thinking."""

import math
from collections.abc import Sequence
from typing import Any

from data.prepare import Prepared
from data.rows.source import Listing
from data.rows.survey import agreed_variables
from data.rows.tally import DataStats
from data.settings import DataSettings
from data.text.tokenizer import Tokenizer
from model.architecture import Architecture
from train.config.schema import Config
from train.config.updates import stated_rows
from train.errors import ConfigError

LENGTH_STEP = 512  # so that a row divides among devices and into a kernel's blocks


def first_length(config: Config, architecture: Architecture) -> dict[str, Any]:
    """What `batch.length: auto` is before the data is known."""
    if config.batch.length != "auto":
        return {}
    length = max(min(config.length, architecture.max_positions), config.data.max_length or 0)
    if config.traits.samples and config.traits.max_new_tokens >= length:
        raise ConfigError(
            f"{config.objective}.max_new_tokens is {config.traits.max_new_tokens:,}, which leaves "
            "no room for a prompt "
            f"in the model's context of {length:,}. Lower it."
        )
    return {"batch.length": length}


def longer_length(tallies: Sequence[DataStats], length: int, architecture: Architecture) -> int:
    """The length that the data asks for.

    It keeps 99% of each source's target tokens, and all of them where that takes at most twice the length.
    A classifier's keeps every example.
    """
    needed = max([length, *(each.limit_for_99_percent() or 0 for each in tallies)])
    longest = max([length, *(size for each in tallies for size in (*each.too_long, *each.cut_targets))])
    wanted = longest if longest <= 2 * needed or architecture.labels else needed
    if wanted == length:
        return length
    return max(length, min(math.ceil(wanted / LENGTH_STEP) * LENGTH_STEP, architecture.max_positions))


def shorter_length(config: Config, settings: DataSettings, sources: Sequence[Prepared]) -> int:
    """The length for data so small that whole rows would give it too few updates. It still holds every example."""
    lengths, method = [each.entry.lengths for each in sources], config.traits
    tokens = sum(int(each.sum()) for each in lengths[: len(settings.train)])
    is_whole = not any(x.too_long or x.split or x.truncated for x in (each.entry.tally for each in sources))
    if stated_rows(config.batch, 1) or tokens >= method.fewest_updates * config.length or not is_whole:
        return config.length
    longest = max(int(each.max(initial=0)) for each in lengths)
    return min(config.length, max(method.shortest_length, math.ceil(longest / LENGTH_STEP) * LENGTH_STEP))


def template_choice(
    config: Config, listings: Sequence[Listing], settings: DataSettings, tokenizer: Tokenizer
) -> dict[str, Any]:
    """The template variables that the data needs, so that the export is prompted as it was trained."""
    given = config.tokenizer.template_vars
    needed = (
        {}
        if settings.is_lenient or settings.pooled
        else agreed_variables([(x.source, x.files) for x in listings], settings, tokenizer)
    )
    for name in needed.keys() & given.keys():
        raise ConfigError(
            f"tokenizer.template_vars sets {name}, under which the template prompts for another kind "
            "of answer than the "
            f"data's. Remove it, or set it to {str(needed[name]).lower()}."
        )
    return {"tokenizer.template_vars": given | needed} if needed else {}
