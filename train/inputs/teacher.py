"""The frozen model that distillation learns from."""

import dataclasses

from data.text.tokenizer import Tokenizer
from model.architecture import Architecture
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.lora import NOTHING_TRAINED
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.architecture import build_architecture
from train.inputs.stop_tokens import tokenizer_of
from train.workload import Workload


def teacher_workload(config: Config, student: Workload) -> Workload:
    """Rows of its vocabulary past the student's are left out. They only pad it, since the tokenizers are the same."""
    settings, size = config.distill, student.architecture.vocab_size
    stored = None if settings.architecture else open_model(str(settings.teacher))
    architecture = stored.architecture if stored else build_architecture(settings.architecture or {})
    if architecture.vocab_size < size:
        raise ConfigError(
            f"distill.teacher has {architecture.vocab_size:,} tokens and the model {size:,}. "
            "Name a teacher with the same tokenizer."
        )
    return Workload(
        dataclasses.replace(architecture, vocab_size=size),
        student.dtype,
        student.length,
        student.optimizer,
        student.objective,
        dataclasses.replace(NOTHING_TRAINED, quantize=settings.quantize),
        stored.dtype if stored else "bfloat16",
        trains=False,
        temperature=student.temperature,
    )


def open_teacher(config: Config, tokenizer: Tokenizer) -> StoredModel:
    teacher, stated = open_model(str(config.distill.teacher)), config.distill.architecture
    if stated and (expected := build_architecture(stated)) != teacher.architecture:
        fields = (each.name for each in dataclasses.fields(Architecture))
        name = next(name for name in fields if getattr(expected, name) != getattr(teacher.architecture, name))
        raise ConfigError(
            f"distill.architecture gives {name} as {getattr(expected, name)}, but {config.distill.teacher} has "
            f"{getattr(teacher.architecture, name)}. Correct it, or set distill.architecture=null."
        )
    theirs = own.backend.get_vocab() if (own := tokenizer_of(teacher.folder)) else None
    if theirs and (
        odd := [token for token, index in tokenizer.backend.get_vocab().items() if theirs.get(token) != index]
    ):
        raise ConfigError(
            f"distill.teacher has other ids than the model for {len(odd):,} tokens, such as {min(odd)!r}. "
            "Name a teacher with the same tokenizer."
        )
    return teacher
