"""A stored model that is loaded only to answer."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from data.prompts import Prompt
from model.sampling.completions import Completion, empty_completions
from train import console
from train.answers.requests import requested_sampling, result_of
from train.answers.sampler import Sampler
from train.errors import ConfigError
from train.inputs.stop_tokens import stop_ids
from train.plan.runtime import start_runtime
from train.plan.sampling import Demand, demand_of
from train.serving.model import ServedModel
from train.serving.stored_weights import StoredWeights

DEFAULT_LENGTH = 4096  # of prompt and answer together, where the model states none
STREAMED_STEPS = 2
FIRST_ROOM = 512  # for new tokens. The few answers that outgrow a cache go on in a longer one.


class TextGenerator:
    """A model that answers. Its weights are loaded at the first answer, after the prompts are known to be good."""

    def __init__(
        self,
        served: ServedModel,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        dtype: str = "auto",
        seed: int | None = None,
        samples: int = 1,
        log_probs: bool = False,
        attention: str = "auto",
    ) -> None:
        if dtype not in ("auto", "bfloat16", "float32"):
            raise ConfigError(f"--dtype must be bfloat16 or float32, not {dtype}.")
        self.stored, self.tokenizer, self.served, self.samples = served.stored, served.tokenizer, served, samples
        self._gives_log_probs = log_probs
        own = {name: value for name, value in self.stored.generation.items() if value is not None}
        self.stop_ids = stop_ids(self.tokenizer, [*own["eos_token_id"], self.tokenizer.eos_id])
        self._new_tokens = max_new_tokens or own.get("max_new_tokens")
        self._length = min(own.get("max_length", DEFAULT_LENGTH), self.stored.architecture.max_positions)
        self._sampling = requested_sampling(own, temperature, top_p, None, samples)
        runtime = start_runtime()
        self._seed = runtime.cluster.all_gather_object(secrets.randbits(63) if seed is None else int(seed))[0]
        self._sampler = Sampler(StoredWeights(served, runtime, dtype, attention), self.stop_ids)
        self._sampler.weights.plan(Demand(1, 1, 1))  # so that a model that cannot fit is refused at once

    def limit(self, prompt: Sequence[int]) -> int:
        if (limit := self._new_tokens or self._length - len(prompt)) < 1:
            raise ConfigError(
                f"A prompt of {len(prompt):,} tokens leaves no room in the model's length of {self._length:,}. "
                "Shorten it, or give --max-new-tokens."
            )
        return limit

    def _empty_completions(self, prompts: list[list[int]]) -> list[Completion]:
        repeated = [prompt for prompt in prompts for _ in range(self.samples)]
        return empty_completions(repeated, list(map(self.limit, repeated)), self._seed)

    def _compile_for(self, answers: list[Completion]) -> None:
        wanted = demand_of(answers)
        room = 1 << max(answer.length + max(FIRST_ROOM, len(answer.ids)) for answer in answers).bit_length()
        # For one answer it is a power of two, so that a chat seldom needs new programs.
        length = 1 << (wanted.length - 1).bit_length() if len(answers) == 1 else wanted.length
        demand = wanted._replace(length=min(room, length))
        weights = self._sampler.weights
        weights.decoder(weights.plan(demand))  # loaded first, since a download shows its own progress
        with console.working("compiling"):
            self._sampler.plan(self._sampling, demand).programs.compile()

    def prepare(self, prompts: list[list[int]]) -> None:
        """Load and compile ahead of answering these."""
        self._compile_for(self._empty_completions(prompts))

    def answer(self, prompts: list[Prompt], show: Callable[[list[int]], None] | None = None) -> list[dict[str, Any]]:
        """`ids`, `message` and any `log_probs` for each sample of each prompt. `show` sees the first answer grow."""
        answers = self._empty_completions([each.ids for each in prompts])
        while left := [answer for answer in answers if not answer.is_done]:
            self._compile_for(left)
            if show:
                self._sampler.extend(self._sampling, left, lambda: show(answers[0].ids), STREAMED_STEPS)
            else:
                with console.working("answering") as status:
                    self._sampler.extend(self._sampling, left, lambda: status.count(each.is_done for each in answers))
        return [
            result_of(each, prompts[number // self.samples], self.tokenizer, self.stop_ids, self._gives_log_probs)
            for number, each in enumerate(answers)
        ]

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(token for token in ids if token not in self.stop_ids)
