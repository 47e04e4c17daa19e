"""From a configuration to its model, tokenizer and data. Nothing here starts an accelerator or loads weights."""

import dataclasses
import datetime
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from data.prepare import Corpus, list_sources, prepare_evaluation, tokenise
from data.rows.loader import RowSource
from data.rows.packing import Rows
from data.settings import DataSettings
from data.shards.corpus import ShardedCorpus
from data.shards.store import PREPARED, Folder, Started
from data.shards.stream import RowStream, ShardedExamples
from data.text.tokenizer import Tokenizer
from data.values import brief
from model.architecture import Architecture
from model.formats.stored import StoredModel
from train import cache
from train.config.load import SHIPPED
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.from_data import first_length, longer_length, shorter_length, template_choice
from train.inputs.images import ImageEncoder, Vision, vision_of
from train.inputs.settings import cache_folder, data_settings, packing_of, remote_cache, shards_folder, tokenizer_for
from train.inputs.shards import shard_rules
from train.inputs.stop_tokens import stop_ids


@dataclass(frozen=True)
class Inputs:
    config: Config  # with what the data has decided
    stored: StoredModel | None
    architecture: Architecture  # the stored one, with room for every token of the tokenizer
    tokenizer: Tokenizer
    corpus: Corpus | ShardedCorpus
    rows: RowSource
    eval_rows: RowSource | None
    warnings: list[str]
    notes: list[str]
    vision: Vision | None = None  # if the data has images

    def with_vision(self) -> "Inputs":
        return dataclasses.replace(self, vision=vision_of(self.stored, self.config.images.max_tokens))

    def image_encoder(self, dtype: str) -> ImageEncoder | None:
        return self.vision.encoder(self.tokenizer.images, dtype) if self.vision else None

    @property
    def shared_system(self) -> str | None:
        """The system prompt of every training conversation, if it is found only in the data. No export holds it."""
        systems = self.corpus.systems
        system = next(iter(systems)) if len(systems) == 1 else None
        return None if system == self.tokenizer.defaults.system else system

    @property
    def is_weighted(self) -> bool:
        """Whether any example or turn has a weight other than 1."""
        return self.corpus.train.is_weighted or bool(self.corpus.eval and self.corpus.eval.is_weighted)

    @property
    def example_tokens(self) -> float:
        """The mean length of a training example."""
        return self.corpus.train.tokens / len(self.corpus.train)

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        """The model's generation settings, stopping also on what it was trained to end its turns with."""
        own = self.stored.generation if self.stored else {}
        tokens = {"bos_token_id": self.tokenizer.bos_id, "pad_token_id": self.tokenizer.pad_id}
        if self.architecture.labels:  # it reads the last token that is not this one
            own = own | {"pad_token_id": self.tokenizer.pad_id}
        stops = stop_ids(self.tokenizer, [*own.get("eos_token_id", [self.tokenizer.eos_id]), *self.corpus.stop_ids])
        return {name: token for name, token in tokens.items() if token is not None} | own | {"eos_token_id": stops}


def _started_shards(config: Config) -> Started | None:
    started = None if config.traits.use != "answers" else Folder(shards_folder(config)).load(PREPARED, Started)
    if config.shards and not started:
        raise ConfigError(f"shards: {config.shards} holds none. Run `podtune prepare` with this configuration.")
    return started


def _from_files(
    config: Config,
    architecture: Architecture,
    make_tokenizer: Callable[[Config], Tokenizer],
    make_settings: Callable[[Config], DataSettings],
    chooses_template: bool,
    **options: Any,
) -> tuple[Config, Tokenizer, Corpus]:
    is_open = config.batch.length == "auto" and not config.data.max_length
    config = config.replace(first_length(config, architecture))
    tokenizer, settings, remote = make_tokenizer(config), make_settings(config), remote_cache(config)
    listings, folders = list_sources(settings), (cache_folder(config) / "tokens", remote and remote / "tokens")
    if chooses_template and (chosen := template_choice(config, listings[: len(settings.train)], settings, tokenizer)):
        config = config.replace(chosen)
        tokenizer = make_tokenizer(config)
    sources = tokenise(listings, settings, tokenizer, *folders, **options)
    length = longer_length([each.entry.tally for each in sources], config.length, architecture)
    if length == config.length:
        length = shorter_length(config, settings, sources)
    if is_open and length != config.length:
        config = config.replace({"batch.length": length})
        settings = make_settings(config)
        sources = tokenise(listings, settings, tokenizer, *folders, **options)
    return config, tokenizer, Corpus(settings, tokenizer, sources)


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
    prompts_grow: bool = False,
    is_in_use: Callable[[str], bool] = lambda column: False,
    measures_only: bool = False,
    chooses_template: bool = True,
) -> Inputs:
    """Load the tokenizer, and turn the data into rows.

    `revision` is that of a run that has begun. `is_in_use` says whether a score or a reward reads a column.
    """

    def make_settings(config: Config) -> DataSettings:
        settings = data_settings(config, revision, tools)
        return dataclasses.replace(
            settings,
            is_in_use=lambda column: is_in_use(column) or column.strip().lower() in config.traits.columns,
            measures_only=measures_only,
            prompts_grow=prompts_grow,
            inherited_labels=stored.architecture.labels if stored else (),
        )

    corpus: Corpus | ShardedCorpus
    rows: RowSource
    if started := _started_shards(config) if reads_shards else None:
        root, is_lenient = Folder(shards_folder(config)), make_settings(config).is_lenient
        config, settings, tokenizer = shard_rules(root, config, stored, architecture, started, prepares=False)
        settings = dataclasses.replace(settings, is_in_use=is_in_use)
        evaluation = prepare_evaluation(settings, tokenizer, cache_folder(config) / "tokens")
        corpus = ShardedCorpus(root, settings, tokenizer, packing_of(config), evaluation)
        rows = corpus.rows
        if corpus.may_train_on_held_out and not is_lenient:
            raise ConfigError(
                f"The shards in {root.location} are from an earlier podtune, and may hold the examples of data.eval. "
                "Name another folder as shards, and run `podtune prepare`."
            )
    else:
        make_tokenizer = functools.partial(tokenizer_for, stored=stored, date=date)
        config, tokenizer, corpus = _from_files(
            config,
            architecture,
            make_tokenizer,
            make_settings,
            chooses_template,
            publish=publish,
            most_bytes=most_bytes,
        )
        rows = Rows(corpus.train, **packing_of(config)._asdict(), seed=config.seed)
    cache.trim(cache_folder(config))
    data, settings = config.data, corpus.settings
    eval_rows: RowSource | None = None
    if isinstance(corpus.eval, ShardedExamples):
        eval_rows = RowStream(corpus.eval, None, shuffle=False, seed=0)
    elif corpus.eval:
        eval_rows = Rows(corpus.eval, length=config.row_length, packing=True, shuffle=False, seed=0)

    notes, warnings = _of_the_system_prompt(data.system, tokenizer.defaults.system, corpus.systems)
    if data.mix_by == "tokens" and len(settings.train) > 1 and not any(each.weight for each in settings.train):
        warnings.append("data.mix_by has no effect, since no source in data.train has a weight.")
    if any(each.path.startswith(str(SHIPPED)) for each in settings.train):
        notes.append("this is sample data, only good for trying things out. Name your own with data.train=PATH.")
    if (longest := max(corpus.train.longest, corpus.eval.longest if corpus.eval else 0)) > architecture.max_positions:
        warnings.append(
            f"An example has {longest:,} tokens, more than the model's context of {architecture.max_positions:,}. "
            "Lower data.max_length, unless you mean to extend the context."
        )
    if corpus.labels:
        architecture = dataclasses.replace(architecture, labels=corpus.labels)
    if stored and stored.architecture.labels and (new := set(architecture.labels) - set(stored.architecture.labels)):
        notes.append(
            f"the starting classifier lacks {len(new):,} of the labels, whose rows of the head start from zeros."
        )
    needed = max(tokenizer.rows_needed(architecture.vocab_size), corpus.last_special_id + 1)
    if (lacking := needed - architecture.vocab_size) > 0:
        if architecture.layer_embedding_size:
            raise ConfigError(
                f"The tokenizer has {lacking:,} more tokens than the model, whose per-layer embedding cannot grow. "
                "Use the model's own tokenizer and template."
            )
        notes.append(f"the tokenizer has {lacking:,} more tokens than the model, whose vocabulary grows to hold them.")
        architecture = dataclasses.replace(architecture, vocab_size=tokenizer.size)
    inputs = Inputs(config, stored, architecture, tokenizer, corpus, rows, eval_rows, warnings, notes)
    return inputs.with_vision() if tokenizer.images.images else inputs


def _of_the_system_prompt(given: str | None, default: str | None, seen: set[str | None]) -> tuple[list[str], list[str]]:
    """Notes and warnings about the system prompt. `seen` are those of the training conversations."""
    shared = next(iter(seen)) if len(seen) == 1 else None
    if given is not None and not seen:
        return [], ["data.system has no effect on training, since no training example is a conversation."]
    if given is not None and shared not in (None, default):
        return [], ["data.system has no effect on training, since every conversation has another."]
    if given is None and shared not in (None, default):
        note = (
            "all conversations have one system prompt, which the export's callers must send. data.system builds one in."
        )
        return [note], []
    if given is None and default is not None and seen:
        return [f"conversations with no system prompt get the model's, {brief(default)}. data.system replaces it."], []
    return [], []
