"""The calls of the Python API that take a stored model."""

import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from model.decoder import Decoder
from model.errors import ModelError
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.kernels import Kernels
from model.pretrained import LiveModel, load_decoder, mesh_for
from train import convert as convert_command
from train.answers.requests import Prompts, rendered, whole_examples
from train.commands.init import starter_config
from train.hosts.cluster import exchange
from train.hosts.process import api_call
from train.plan.hardware import present_hardware
from train.plan.kernels import PLAIN_ATTENTION, Trials, best_kernels, with_fallback
from train.serving.classifier import ServedClassifier
from train.serving.generator import TextGenerator
from train.serving.model import ServedModel

convert = api_call(convert_command.convert)
init = api_call(starter_config)


TRIED_TOKENS = 2048  # the caller's rows are not known yet


@api_call
def generate(
    source: str | os.PathLike[str],
    prompts: Prompts,
    *,
    tools: list[dict[str, Any]] | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    dtype: str = "auto",
    seed: int | None = None,
    samples: int = 1,
    log_probs: bool = False,
    attention: str = "auto",
) -> list[dict[str, Any]]:
    """`ids`, `message` and any `log_probs` for each sample of each prompt: a user's text, or a list of messages.

    A classifier gives `label` and `probabilities` instead, and a reward model `score`.
    """
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    options |= {"dtype": dtype, "samples": samples, "log_probs": log_probs, "attention": attention}
    served = ServedModel(os.fspath(source), system)
    if served.stored.architecture.labels:
        classifier = ServedClassifier(served, **options)
        return classifier.results([classifier.example(each) for each in whole_examples(prompts, tools)])
    generator = TextGenerator(served, **options)
    return generator.answer(rendered(prompts, tools, generator.tokenizer))


@api_call
def load(
    source: str | os.PathLike[str],
    dtype: str = "float32",
    mesh: Mapping[str, int] | Mesh | None = None,
    attention: str = "auto",
) -> Decoder:
    """A Flax NNX module, for which `model(ids)` gives logits. `mesh` has sizes for the axes of `parallel.mesh`."""
    return load_model(open_model(os.fspath(source)), dtype, mesh_for(mesh), attention)


@api_call
def save(
    model: Decoder, dest: str | os.PathLike[str], to: str = "hf", *, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Write a model that `load` returned, with its source's tokenizer, as `convert` would."""
    convert_command.write_model(LiveModel(model), dest, to, dtype, overwrite)


def load_model(stored: StoredModel, dtype: str, mesh: Mesh, attention: str) -> Decoder:
    if dtype not in ("bfloat16", "float32"):
        raise ModelError(f"dtype must be bfloat16 or float32, not {dtype}.")
    chip = present_hardware(list(mesh.devices.flat), host_bytes=0).chip
    trials = Trials(exchange) if mesh.is_multi_process else Trials()

    def tried(kernels: Kernels) -> Kernels:
        if kernels.attention not in PLAIN_ATTENTION:
            trials.of_rows(kernels, stored.architecture, dtype, TRIED_TOKENS, TRIED_TOKENS)
        return kernels

    kernels = with_fallback(best_kernels(attention, dtype, chip), (), dtype, chip, tried)
    return load_decoder(stored, dtype, mesh, kernels)
