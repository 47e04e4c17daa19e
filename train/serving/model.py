"""A stored model with what its run knows of how to prompt it."""

import contextlib
import datetime
import logging
import os
from dataclasses import replace
from pathlib import Path

from data.settings import Source
from data.text.tokenizer import Tokenizer
from model.formats import runs
from model.formats.source import open_model
from model.formats.stored import StoredModel
from train.cache import cache_at
from train.config.load import read_settings
from train.config.schema import Config, DataConfig
from train.errors import ConfigError
from train.history import read_provenance
from train.image_encoder import ImageEncoder
from train.inputs.images import give_images, vision_of
from train.inputs.settings import data_sources, tokenizer_for
from train.inputs.stop_tokens import tokenizer_of
from train.run.record import SYSTEM_FILE

log = logging.getLogger(__name__)


def _runs_system(stored: StoredModel) -> str | None:
    """The system prompt that all of its run's conversations had. The model's own files never hold it."""
    if (run := runs.run_around(stored.pinned)) and (run / SYSTEM_FILE).exists():
        try:
            return (run / SYSTEM_FILE).read_bytes().decode()
        except (OSError, ValueError) as error:
            raise ConfigError(f"The run's system prompt cannot be read ({error}). Give one with --system.") from None
    if read_provenance(stored.pinned).needs_system_prompt:
        log.warning("This model was trained with a system prompt that it does not hold. Give it with --system.")
    return None


def _tokenizer(stored: StoredModel, source: str, system: str | None, config: Config | None) -> Tokenizer:
    if not config:
        if not (tokenizer := tokenizer_of(stored.folder, _runs_system(stored) if system is None else system)):
            raise ConfigError(
                f"{source} has no tokenizer that podtune reads. Put its tokenizer.json beside the weights."
            )
        give_images(tokenizer, stored, None)
        return tokenizer
    tokenizer = tokenizer_for(config.replace({"data.system": system} if system else {}), stored, datetime.date.today())
    if tokenizer.rows_needed(rows := stored.architecture.vocab_size) > rows:
        raise ConfigError(f"The tokenizer of --config has more tokens than {source}. Leave --config out.")
    return tokenizer


class ServedModel:
    """A model that is opened to answer prompts. `config`, if any, takes the place of the run's own."""

    def __init__(self, source: str, system: str | None = None, config: Config | None = None) -> None:
        if not isinstance(system, str | None):
            raise ConfigError(f"system must be text, not {type(system).__name__}.")
        self.stored, self._config = open_model(source), config
        self.tokenizer = _tokenizer(self.stored, source, system, config)

    def image_encoder(self, dtype: str) -> ImageEncoder | None:
        """Its tower, if any prompt so far has had an image."""
        if not (library := self.tokenizer.images).images:
            return None
        vision = vision_of(self.stored, self._config.images.max_tokens if self._config else None)
        # A published limit may be far above any image here, and the tower's slot follows it.
        return ImageEncoder(replace(vision.tower, tile_tokens=library.largest_tile), self.stored, library, dtype)

    def cache(self) -> Path:
        """The configuration's cache folder. A run's is used only if it is on this machine."""
        if self._config:
            return cache_at(self._config.cache)
        if run := runs.run_around(self.stored.pinned):
            with contextlib.suppress(ConfigError, OSError):
                folder = os.path.expanduser(str(read_settings(str(run / "config.yaml")).get("cache")))
                if os.path.isdir(folder):
                    return cache_at(folder)
        return cache_at()

    def data_sources(self) -> tuple[Source, ...]:
        """The configuration's sources, which say how columns become a prompt."""
        data = self._config.data if self._config else None
        if not data and (run := runs.run_around(self.stored.pinned)):
            with contextlib.suppress(ValueError):  # `recorded` has warned of any damage
                data = DataConfig.model_validate(runs.recorded(run, "resolved", "data"))
        return data_sources(data) if data else ()
