"""The frozen model that a method names beside the trained one: a reference, or a teacher."""

import dataclasses
from collections.abc import Sequence

from data.text.tokenizer import Tokenizer
from model.architecture import Architecture
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.lora import EMPTY_ADAPTER
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.architecture import build_architecture
from train.inputs.prepare import Inputs
from train.inputs.stop_tokens import stop_ids, tokenizer_of
from train.objectives import Loss
from train.workload import Workload


def with_teacher(config: Config, student: Workload) -> Workload:
    """The student's workload with its teacher.

    Only the rows that both vocabularies have are compared. The rest only pad, since the tokenizers are the same.
    """
    settings, size = config.traits.teacher, student.architecture.vocab_size
    assert settings
    stored = None if settings.architecture else open_model(str(settings.teacher))
    architecture = stored.architecture if stored else build_architecture(settings.architecture or {})
    teacher = Workload(
        dataclasses.replace(architecture, vocab_size=size),
        student.dtype,
        student.length,
        student.optimizer,
        Loss(),
        dataclasses.replace(EMPTY_ADAPTER, quantize=settings.quantize),
        stored.dtype if stored else "bfloat16",
        trains=False,
        temperature=student.temperature,
    )
    tokens = architecture.vocab_size if architecture.vocab_size < size else None
    return dataclasses.replace(student, teacher=teacher, teacher_vocab_size=tokens, divergence_beta=settings.beta)


def check_stop_tokens(config: Config, teacher: StoredModel, tokenizer: Tokenizer, students: Sequence[int]) -> None:
    """Refuse a teacher that never writes one of the `students` stop tokens: it would teach never to stop."""
    own = tokenizer_of(teacher.folder)
    teachers = stop_ids(own, teacher.generation["eos_token_id"]) if own else teacher.generation["eos_token_id"]
    if teachers and students and not set(teachers) & set(students):
        theirs, ours = (" or ".join(map(tokenizer.token, ids[:3])) for ids in (teachers, students))
        raise ConfigError(
            f"{config.objective}.teacher ends an answer with {theirs}, and the model with {ours}, so it would "
            "learn never to stop. "
            f"Set tokenizer.chat_template={config.traits.other_model}, or name a teacher with the model's template."
        )


def open_teacher(config: Config, tokenizer: Tokenizer) -> StoredModel:
    assert config.traits.teacher
    teacher, stated = open_model(str(config.traits.other_model)), config.traits.teacher.architecture
    if stated and (expected := build_architecture(stated)) != teacher.architecture:
        fields = (each.name for each in dataclasses.fields(Architecture))
        name = next(name for name in fields if getattr(expected, name) != getattr(teacher.architecture, name))
        raise ConfigError(
            f"{config.objective}.architecture gives {name} as {getattr(expected, name)}, but "
            f"{config.traits.other_model} has "
            f"{getattr(teacher.architecture, name)}. Correct it, or set {config.objective}.architecture=null."
        )
    if tokenizer.rows_needed(rows := teacher.architecture.vocab_size) > rows:
        raise ConfigError(
            f"{config.objective}.teacher has {rows:,} tokens and the model's tokenizer {tokenizer.size:,}. "
            "Name a teacher with the same tokenizer."
        )
    theirs = own.backend.get_vocab() if (own := tokenizer_of(teacher.folder)) else None
    if theirs and (
        odd := [token for token, index in tokenizer.backend.get_vocab().items() if theirs.get(token) != index]
    ):
        raise ConfigError(
            f"{config.objective}.teacher has other ids than the model for {len(odd):,} tokens, such as {min(odd)!r}. "
            "Name a teacher with the same tokenizer."
        )
    return teacher


def open_other_model(config: Config, inputs: Inputs) -> StoredModel | None:
    """The reference or the teacher that the method names, if any."""
    method, corpus = config.traits, inputs.corpus
    if method.other_model is None:
        return None
    if open_model(method.other_model).architecture.labels:
        raise ConfigError(f"{method.other_model_key} is a classifier. Name a language model.")
    if method.teacher:
        teacher = open_teacher(config, inputs.tokenizer)
        if not corpus.settings.is_lenient and (method.samples or corpus.systems):  # a plain text need not stop
            stops = inputs.generation["eos_token_id"] if method.samples else corpus.stop_ids
            check_stop_tokens(config, teacher, inputs.tokenizer, stops)
        return teacher
    reference = open_model(method.other_model)
    sizes = (inputs.architecture.vocab_size, inputs.stored and inputs.stored.architecture.vocab_size)
    if reference.architecture.vocab_size not in sizes:
        raise ConfigError(
            f"{method.other_model_key} has {reference.architecture.vocab_size:,} tokens and the model {sizes[0]:,}. "
            "Name a model with the same tokenizer."
        )
    return reference
