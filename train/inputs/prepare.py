"""From a configuration to its model, tokenizer and data. Nothing here starts an accelerator or loads weights."""

import dataclasses
import datetime
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etils import epath

from data.prepare import Corpus, prepare, prepare_evaluation
from data.rows.loader import RowSource
from data.rows.packing import Rows
from data.settings import DataSettings, Source
from data.shards.corpus import ShardedCorpus
from data.shards.store import PREPARED, Folder, Packing, Started
from data.shards.stream import ShardedExamples, Stream
from data.text.tokenizer import Tokenizer, load_tokenizer
from data.values import brief
from model.architecture import Architecture
from model.formats.eole import EoleModel
from model.formats.source import open_model, tokenizer_folder
from model.formats.stored import StoredModel
from train.config.load import SHIPPED, sample_path
from train.config.schema import Config, DataConfig, SourceConfig
from train.errors import ConfigError
from train.inputs.architecture import build_architecture
from train.inputs.chat_template import locate_template
from train.inputs.stop_tokens import stop_ids
from train.inputs.teacher import open_teacher


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "podtune"


def cache_folder(config: Config) -> Path:
    folder = default_cache() if config.cache == "auto" else Path(config.cache).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cache: {folder} cannot be created ({error.strerror}). Name another folder.") from None
    return folder


def output_folder(config: Config) -> epath.Path:
    return epath.Path(config.output if "://" in config.output else Path(config.output).expanduser().absolute())


def shards_folder(config: Config) -> str:
    return os.path.expanduser(config.shards) if config.shards else str(output_folder(config) / "shards")


def remote_cache(config: Config) -> epath.Path | None:
    """Hosts that replace preempted ones find there what the last ones prepared."""
    return output_folder(config) / "cache" if "://" in config.output else None


def stated_architecture(config: Config) -> Architecture | None:
    """The architecture, if the configuration states enough of it."""
    required = {field.name for field in dataclasses.fields(Architecture) if field.default is dataclasses.MISSING}
    fields = config.model.architecture or {}
    return build_architecture(fields) if config.model.source is None or required <= fields.keys() else None


def open_source(config: Config, only_if_needed: bool = False) -> tuple[StoredModel | None, Architecture]:
    stated = stated_architecture(config)
    if stated and (config.model.source is None or only_if_needed):
        return None, stated
    stored, fields = open_model(str(config.model.source)), config.model.architecture or {}
    if isinstance(stored, EoleModel) and isinstance(fields.get("max_positions"), int):  # which Eole may not store
        stored = open_model(stored.pinned, max_positions=fields["max_positions"])
    expected = build_architecture(dataclasses.asdict(stored.architecture) | fields)
    if differences := [
        f"model.architecture.{name} is {getattr(expected, name)}, but {config.model.source} has {found}."
        for name in fields
        if (found := getattr(stored.architecture, name)) != getattr(expected, name)
    ]:
        raise ConfigError("\n".join([*differences, "Correct it, or set model.architecture=null."]))
    return stored, stored.architecture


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
        )
        for each in listed
    )


def data_sources(data: DataConfig) -> tuple[Source, ...]:
    named = (given for given in (data.train, data.eval) if isinstance(given, str | list))
    return tuple(source for given in named for source in _sources(given, data))


def data_paths(config: Config) -> list[str]:
    return [source.path for source in data_sources(config.data)]


@dataclass(frozen=True)
class Inputs:
    stored: StoredModel | None
    architecture: Architecture  # the stored one, with room for every token of the tokenizer
    tokenizer: Tokenizer
    corpus: Corpus | ShardedCorpus
    rows: RowSource
    eval_rows: RowSource | None
    warnings: list[str]
    system: str | None = None  # what the export gives to a conversation that has none

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        """The model's generation settings, stopping also on what it was trained to end its turns with."""
        own = self.stored.generation if self.stored else {}
        tokens = {"bos_token_id": self.tokenizer.bos_id, "pad_token_id": self.tokenizer.pad_id}
        stops = stop_ids(self.tokenizer, [*own.get("eos_token_id", [self.tokenizer.eos_id]), *self.corpus.stop_ids])
        return {name: token for name, token in tokens.items() if token is not None} | own | {"eos_token_id": stops}


def tokenizer_for(config: Config, stored: StoredModel | None, date: datetime.date) -> Tokenizer:
    if (source := config.tokenizer.source) is None:
        assert stored, "the configuration requires one of the two"
        source = stored.folder
    elif source != "bytes":
        source = tokenizer_folder(source)
    options = config.tokenizer.model_dump(exclude={"source"})
    options["chat_template"] = locate_template(config.tokenizer.chat_template)
    return load_tokenizer(source, date=date, system=config.data.system, **options)


def data_settings(config: Config, revision: int | None = None, tools: tuple[Any, ...] = ()) -> DataSettings:
    data = config.data
    return DataSettings(
        train=_sources(data.train, data),
        eval=data.eval if isinstance(data.eval, float | None) else _sources(data.eval, data),
        max_length=config.max_length,
        pairs=config.method.pairs,
        labelled=config.method.use == "labelled",
        answer_room=config.sampling.max_new_tokens * config.method.samples,
        tools=tools,
        seed=config.seed,
        revision=revision,
        **data.model_dump(include={"too_long", "loss_on", "on_error", "check_tools", "max_dropped", "mix_by"}),
    )


def packing_of(config: Config) -> Packing:
    return Packing(config.row_length, config.batch.packing and not config.method.samples, config.data.shuffle)


def _started_shards(config: Config) -> Started | None:
    started = None if config.method.use != "answers" else Folder(shards_folder(config)).load(PREPARED, Started)
    if config.shards and not started:
        raise ConfigError(f"shards: {config.shards} holds none. Run `podtune prepare` with this configuration.")
    return started


def prepare_inputs(
    config: Config,
    stored: StoredModel | None,
    architecture: Architecture,
    date: datetime.date,
    publish: bool,
    revision: int | None = None,
    most_bytes: int | None = None,
    reads_shards: bool = True,
    tools: tuple[Any, ...] = (),
) -> Inputs:
    data, settings, cache = config.data, data_settings(config, revision, tools), cache_folder(config) / "tokens"
    started = _started_shards(config) if reads_shards else None
    tokenizer = tokenizer_for(config, stored, started.date if started else date)
    corpus: Corpus | ShardedCorpus
    rows: RowSource
    if started:
        evaluation = prepare_evaluation(settings, tokenizer, cache)
        corpus = ShardedCorpus(Folder(shards_folder(config)), settings, tokenizer, packing_of(config), evaluation)
        rows = corpus.rows
    else:
        remote = remote_cache(config)
        mirror = remote and remote / "tokens"
        corpus = prepare(settings, tokenizer, cache, mirror, publish=publish, most_bytes=most_bytes)
        rows = Rows(corpus.train, **packing_of(config)._asdict(), seed=config.seed)
    eval_rows: RowSource | None = None
    if isinstance(corpus.eval, ShardedExamples):
        eval_rows = Stream(corpus.eval, None, shuffle=False, seed=0)
    elif corpus.eval:
        eval_rows = Rows(corpus.eval, length=config.row_length, packing=True, shuffle=False, seed=0)

    system, warnings = _served_system(data.system, tokenizer.defaults.system, corpus.systems)
    if data.mix_by == "tokens" and len(settings.train) > 1 and not any(each.weight for each in settings.train):
        warnings.append("data.mix_by has no effect, since no source in data.train has a weight.")
    if any(each.path.startswith(str(SHIPPED)) for each in settings.train):
        warnings.append("This is sample data, only good for trying things out. Name your own with data.train=PATH.")
    if (longest := max(corpus.train.longest, corpus.eval.longest if corpus.eval else 0)) > architecture.max_positions:
        warnings.append(
            f"An example has {longest:,} tokens, more than the model's context of {architecture.max_positions:,}. "
            "Lower data.max_length, unless you mean to extend the context."
        )
    needed = max(tokenizer.rows_needed(architecture.vocab_size), corpus.last_special_id + 1)
    if (lacking := needed - architecture.vocab_size) > 0:
        if architecture.layer_embedding_size:
            raise ConfigError(
                f"The tokenizer has {lacking:,} more tokens than the model, whose per-layer embedding cannot grow. "
                "Use the model's own tokenizer and template."
            )
        warnings.append(
            f"The tokenizer has {lacking:,} more tokens than the model, whose vocabulary grows to hold them."
        )
        architecture = dataclasses.replace(architecture, vocab_size=tokenizer.size)
    return Inputs(stored, architecture, tokenizer, corpus, rows, eval_rows, warnings, system)


def _served_system(given: str | None, default: str | None, seen: set[str | None]) -> tuple[str | None, list[str]]:
    """The export's default system prompt, and warnings. `seen` are those of the training conversations."""
    shared = next(iter(seen)) if len(seen) == 1 else None
    if given is not None and not seen:
        return given, ["data.system has no effect on training, since no training example is a conversation."]
    if given is not None and shared not in (None, default):
        return given, [f"data.system has no effect on training, since every conversation has {brief(shared)}."]
    if given is None and shared not in (None, default):
        return shared, [
            f"Every training conversation has the system prompt {brief(shared)}, so the export makes it the default."
        ]
    if given is None and default is not None and seen:
        return default, [
            f"Conversations with no system prompt get the model's default, {brief(default)}. data.system replaces it."
        ]
    return default, []


def open_reference(config: Config, inputs: Inputs) -> StoredModel | None:
    """The other model that the method reads, if any: DPO's reference, or the teacher."""
    if config.distill.teacher:
        return open_teacher(config, inputs.tokenizer)
    if config.dpo.reference is None:
        return None
    reference = open_model(config.dpo.reference)
    sizes = (inputs.architecture.vocab_size, inputs.stored and inputs.stored.architecture.vocab_size)
    if reference.architecture.vocab_size not in sizes:
        raise ConfigError(
            f"dpo.reference has {reference.architecture.vocab_size:,} tokens and the model {sizes[0]:,}. "
            "Name a model with the same tokenizer."
        )
    return reference
