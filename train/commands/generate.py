"""`podtune generate`: answers to prompts, or a chat."""

import contextlib
import datetime
import functools
import json
import logging
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from data.errors import DataError
from data.prompts import Prompt, read_prompts
from data.settings import Source
from data.sources.asking import prompt_ids
from data.text.tokenizer import Tokenizer
from model.decoder import Decoder
from model.formats import runs
from model.formats.provenance import read_provenance
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.pretrained import load_decoder
from model.sampling import extend
from model.sampling.answers import Answer, empty_answers
from model.sampling.cache import CacheSize
from model.sampling.choice import Sampling
from model.sampling.programs import Programs
from model.sharding import MeshShape, make_mesh
from train import console
from train.answers.requests import GREEDY_SAMPLES, check_request, result_of
from train.cache import cache_at
from train.config.load import read_settings
from train.config.schema import Config, DataConfig
from train.errors import ConfigError
from train.hosts.process import cache_programs
from train.inputs.settings import data_sources, tokenizer_for
from train.inputs.stop_tokens import stop_ids, tokenizer_of
from train.plan.chips import GIB
from train.plan.kernels import Trials, best_kernels
from train.plan.runtime import start_runtime
from train.plan.samplers import working_programs
from train.plan.sampling import Demand, SamplingPlan, demand_of, plan_sampling
from train.run.record import SYSTEM_FILE

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 4096  # of prompt and answer together, where the model states none
STREAMED_STEPS = 2
FIRST_ROOM = 512  # for new tokens. The few answers that outgrow a cache go on in a longer one.


def _runs_system(stored: StoredModel) -> str | None:
    """The one that all of its run's conversations had. The model's own files never hold it."""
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
        return tokenizer
    tokenizer = tokenizer_for(config.replace({"data.system": system} if system else {}), stored, datetime.date.today())
    if tokenizer.rows_needed(rows := stored.architecture.vocab_size) > rows:
        raise ConfigError(f"The tokenizer of --config has more tokens than {source}. Leave --config out.")
    return tokenizer


class Responder:
    """A model that answers. Its weights are loaded at the first answer, after the prompts are known to be good."""

    def __init__(
        self,
        source: str,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        dtype: str = "auto",
        seed: int | None = None,
        system: str | None = None,
        samples: int = 1,
        log_probs: bool = False,
        config: Config | None = None,
        attention: str = "auto",
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise ConfigError(f"--dtype must be bfloat16 or float32, not {dtype}.")
        check_request(temperature, top_p, samples)
        if not isinstance(system, str | None):
            raise ConfigError(f"system must be text, not {type(system).__name__}.")
        self.stored, self.samples, self._config = open_model(source), samples, config
        self._gives_log_probs = log_probs
        self.tokenizer = _tokenizer(self.stored, source, system, config)
        own = {name: value for name, value in self.stored.generation.items() if value is not None}
        self.stop_ids = stop_ids(self.tokenizer, [*own["eos_token_id"], self.tokenizer.eos_id])
        self._new_tokens = max_new_tokens or own.get("max_new_tokens")
        self._length = min(own.get("max_length", DEFAULT_LENGTH), self.stored.architecture.max_positions)
        self._sampling = Sampling.of_model(own, temperature, top_p)
        if samples > 1 and not self._sampling.temperature:
            log.warning(GREEDY_SAMPLES)
        runtime = start_runtime()
        self._hardware = runtime.hardware
        self._seed = runtime.cluster.all_gather_object(secrets.randbits(63) if seed is None else int(seed))[0]
        self._dtype = self._hardware.chip.fastest_dtype if dtype == "auto" else dtype
        self._kernels = best_kernels(attention, self._dtype, self._hardware.chip)
        self._trials = Trials(runtime.cluster.all_gather_object)
        self._model = functools.lru_cache(1)(self._load)
        self._programs = functools.lru_cache(1)(self._compile)
        self._plan(Demand(1, 1, 1))

    def _plan(self, demand: Demand) -> SamplingPlan:
        architecture = self.stored.architecture
        if plan := plan_sampling(architecture, architecture.weights, self._dtype, self._hardware, demand):
            return plan
        size = f"{architecture.parameters * np.dtype(self._dtype).itemsize / GIB:.1f} GiB in {self._dtype}"
        cache = f" and a cache of {demand.length:,} tokens" if demand.length > 1 else ""
        raise ConfigError(f"This model needs {size}{cache}, more than {self._hardware.name} has. Use a larger machine.")

    def _cache(self) -> str:
        """That of --config, or else the one that the model's run named, if it is on this machine."""
        if self._config:
            return self._config.cache
        run = runs.run_around(self.stored.pinned)
        with contextlib.suppress(ConfigError, OSError):
            if run and os.path.isdir(
                folder := os.path.expanduser(str(read_settings(str(run / "config.yaml")).get("cache")))
            ):
                return folder
        return "auto"

    def _load(self, mesh: MeshShape) -> Decoder:
        self._model.cache_clear()  # a longer cache may need the weights split further, and both copies need not fit
        cache_programs(cache_at(self._cache()) / "programs")
        self.stored.fetch()
        with console.working("loading the weights"):
            return load_decoder(
                self.stored, self._dtype, make_mesh(mesh, jax.devices()), self._kernels, only_samples=True
            )

    def _compile(self, mesh: MeshShape, size: CacheSize) -> Programs:
        model = self._model(mesh)
        with console.working("compiling"):
            programs = working_programs(model, size, self._sampling, self.stop_ids, self._hardware.chip, self._trials)
            programs.compile()
        return programs

    def limit(self, prompt: Sequence[int]) -> int:
        if (limit := self._new_tokens or self._length - len(prompt)) < 1:
            raise ConfigError(
                f"A prompt of {len(prompt):,} tokens leaves no room in the model's length of {self._length:,}. "
                "Shorten it, or give --max-new-tokens."
            )
        return limit

    def data_sources(self) -> tuple[Source, ...]:
        """Those of --config, or else of the run that made the model. They say how columns become a prompt."""
        data = self._config.data if self._config else None
        if not data and (run := runs.run_around(self.stored.pinned)):
            with contextlib.suppress(ValueError):  # `recorded` has warned of any damage
                data = DataConfig.model_validate(runs.recorded(run, "resolved", "data"))
        return data_sources(data) if data else ()

    def _empty_answers(self, prompts: list[list[int]]) -> list[Answer]:
        repeated = [prompt for prompt in prompts for _ in range(self.samples)]
        return empty_answers(repeated, list(map(self.limit, repeated)), self._seed)

    def _ready_for(self, answers: list[Answer]) -> tuple[Programs, Decoder]:
        wanted = demand_of(answers)
        room = 1 << max(answer.length + max(FIRST_ROOM, len(answer.ids)) for answer in answers).bit_length()
        # For one answer it is a power of two, so that a chat seldom needs new programs.
        length = 1 << (wanted.length - 1).bit_length() if len(answers) == 1 else wanted.length
        plan = self._plan(wanted._replace(length=min(room, length)))
        return self._programs(plan.mesh, plan.size), self._model(plan.mesh)

    def prepare(self, prompts: list[list[int]]) -> None:
        """Load and compile ahead of answering these."""
        self._ready_for(self._empty_answers(prompts))

    def answer(self, prompts: list[Prompt], show: Callable[[list[int]], None] | None = None) -> list[dict[str, Any]]:
        """`ids`, `message` and any `log_probs` for each sample of each prompt. `show` sees the first answer grow."""
        answers = self._empty_answers([each.ids for each in prompts])
        while left := [answer for answer in answers if not answer.is_done]:
            programs, model = self._ready_for(left)
            if show:
                extend(programs, model, left, lambda: show(answers[0].ids), steps=STREAMED_STEPS)
            else:
                with console.working("answering") as status:
                    extend(programs, model, left, lambda: status.count(answer.is_done for answer in answers))
        return [
            result_of(each, prompts[number // self.samples], self.tokenizer, self.stop_ids, self._gives_log_probs)
            for number, each in enumerate(answers)
        ]

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(token for token in ids if token not in self.stop_ids)


def _out(text: str, end: str = "\n") -> None:
    if not console.is_silent():
        print(text, end=end, flush=True)


def _stream(responder: Responder, prompt: Prompt) -> dict[str, Any]:
    shown = 0

    def show(ids: list[int]) -> None:
        nonlocal shown
        text = responder.text(ids).rstrip("\ufffd")  # a character may still lack some of its bytes
        _out(console.inert(text[shown:]), end="")
        shown = max(shown, len(text))

    (answer,) = responder.answer([prompt], show)
    _out("")
    return answer


def _print_answers(responder: Responder, prompts: Sequence[Prompt | DataError], as_json: bool) -> list[Any]:
    """A bad prompt keeps its place, so that the lines still match the file's examples."""
    good, samples = [each for each in prompts if isinstance(each, Prompt)], responder.samples
    if len(prompts) == samples == 1 and not as_json:
        return [_stream(responder, good[0])]
    found = iter(answers := responder.answer(good))
    for number, prompt in enumerate(prompts, 1):
        for sample in range(1, samples + 1):
            answer: Any = next(found) if isinstance(prompt, Prompt) else {"error": str(prompt)}
            label = f"{number}.{sample}" if samples > 1 else number
            if as_json:
                _out(json.dumps(answer))
            elif "ids" in answer:
                _out(f"[{label}] {console.inert(responder.text(answer['ids']))}")
    return answers


def show_answers(responder: Responder, prompt: str | None, file: str | None, as_json: bool) -> None:
    if prompt is not None and file is not None:
        raise ConfigError("Give --prompt or --input, not both.")
    if file is not None:

        def check(ids: list[int]) -> None:
            try:
                responder.limit(ids)
            except ConfigError as error:
                raise DataError(str(error)) from None

        _print_answers(responder, read_prompts(file, responder.tokenizer, responder.data_sources(), check), as_json)
        return
    if prompt is None and (responder.samples > 1 or jax.process_count() > 1):
        raise ConfigError("A chat has one sample and one host. Give --prompt or --input.")
    if prompt is None:
        console.say("Type a message and press Enter. Ctrl-D ends the chat.")
    messages: list[dict[str, Any]] = []
    for text in filter(None, map(str.strip, sys.stdin)) if prompt is None else [prompt]:
        messages.append({"role": "user", "content": text})
        answer, *_ = _print_answers(responder, [Prompt(prompt_ids(responder.tokenizer, messages))], as_json)
        messages.append({"role": "assistant", "content": responder.text(answer["ids"])})
