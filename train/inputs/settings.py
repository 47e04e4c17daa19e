"""A configuration in the terms of the packages that do the work: folders, a tokenizer and data settings."""

import datetime
import hashlib
import os
from pathlib import Path
from typing import Any

from etils import epath

from data.settings import DataSettings, Source
from data.shards.store import Packing
from data.storage.addresses import is_remote
from data.text.template import BUILTIN_TOKENS
from data.text.tokenizer import Tokenizer, load_tokenizer
from model.errors import ModelError
from model.formats.source import checkpoint_of, tokenizer_folder
from model.formats.stored import StoredModel
from train.cache import cache_at
from train.config.load import sample_path
from train.config.schema import Config, DataConfig, SourceConfig
from train.console import show_count
from train.inputs.images import give_images


def cache_folder(config: Config) -> Path:
    return cache_at(config.cache)


def programs_folder(config: Config) -> Path:
    """The folder of compiled programs.

    A run in a bucket uploads its programs, so it keeps them apart from those of this machine's other runs.
    """
    folder = cache_folder(config) / "programs"
    return folder / hashlib.sha256(config.output.encode()).hexdigest()[:16] if is_remote(config.output) else folder


def output_folder(config: Config) -> epath.Path:
    return epath.Path(config.output if is_remote(config.output) else Path(config.output).expanduser().absolute())


def shards_folder(config: Config) -> str:
    return os.path.expanduser(config.shards) if config.shards else str(output_folder(config) / "shards")


def remote_cache(config: Config) -> epath.Path | None:
    """The cache in a run's bucket, where hosts that replace preempted ones find what the last ones prepared."""
    return output_folder(config) / "cache" if is_remote(config.output) else None


def _sources(given: str | list[str | SourceConfig], data: DataConfig) -> tuple[Source, ...]:
    listed = [
        SourceConfig(path=each) if isinstance(each, str) else each
        for each in ([given] if isinstance(given, str) else given)
    ]
    return tuple(
        Source(
            sample_path(each.path),
            each.weight,
            dict[Any, str](data.fields | each.fields),
            dict[Any, str]((data.format if each.format is None else each.format) or {}),
            data.documents if each.documents is None else each.documents,
            frozenset(name.strip().lower() for name in data.ignore),
        )
        for each in listed
    )


def data_sources(data: DataConfig) -> tuple[Source, ...]:
    named = (given for given in (data.train, data.eval) if isinstance(given, str | list))
    return tuple(source for given in named for source in _sources(given, data))


def data_paths(config: Config) -> list[str]:
    return [source.path for source in data_sources(config.data)]


def tokenizer_for(config: Config, stored: StoredModel | None, date: datetime.date) -> Tokenizer:
    if (source := config.tokenizer.source) is None:
        assert stored, "the configuration requires one of the two"
        source = stored.folder
    elif source != "bytes":
        source = tokenizer_folder(source)
    options = config.tokenizer.model_dump(exclude={"source"})
    options["chat_template"] = locate_template(config.tokenizer.chat_template)
    tokenizer = load_tokenizer(source, date=date, system=config.data.system, **options)
    give_images(tokenizer, stored, config.images.max_tokens)
    if config.traits.is_classifier:
        tokenizer.for_classifier(
            stored.generation.get("pad_token_id") if stored and stored.architecture.labels else None
        )
    return tokenizer


def data_settings(config: Config, revision: int | None = None, tools: tuple[Any, ...] = ()) -> DataSettings:
    data = config.data
    return DataSettings(
        train=_sources(data.train, data),
        eval=data.eval if isinstance(data.eval, float | None) else _sources(data.eval, data),
        max_length=config.max_length,
        pairs=config.traits.pairs,
        labelled=config.traits.use == "labelled",
        pooled=config.traits.is_classifier,
        labels=config.traits.labels,
        answer_room=config.traits.max_new_tokens,
        tools=tools,
        seed=config.seed,
        revision=revision,
        progress=lambda records: show_count(f"{records:,} examples read"),
        **data.model_dump(include={"too_long", "loss_on", "on_error", "check_tools", "max_dropped", "mix_by"}),
    )


def packing_of(config: Config) -> Packing:
    return Packing(config.row_length, config.batch.packing and not config.traits.samples, config.data.shuffle)


def locate_template(choice: str | None) -> str | None:
    """The tokenizer's folder for a Hub id, a model or a run. A template's name or file stays as it is."""
    if not choice or choice in BUILTIN_TOKENS or choice.endswith(".jinja") or "{" in choice:
        return choice
    try:
        return tokenizer_folder(choice) if "/" in choice or checkpoint_of(choice) else choice
    except ModelError as error:
        raise type(error)(f"tokenizer.chat_template: {error}") from None
