"""Answers to prompts, over several turns where they call tools or an environment."""

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from data.errors import DataError
from data.prompts import Prompt
from data.sources.asking import prompt_ids
from data.text.messages import Message
from data.text.tokenizer import Tokenizer
from model.sampling.choice import Sampling
from model.sampling.completions import empty_completions
from train import console
from train.answers.environments import Environments, Outcome, OwnThread, concurrently, methods_of
from train.answers.functions import Value, as_value
from train.answers.rollout import Rollout
from train.answers.sampler import Sampler
from train.answers.tools import ToolResult, Tools, tool_reply
from train.answers.user_code import awaited, printing_to_stderr
from train.errors import TrainingError
from train.hosts.cluster import Cluster
from train.hosts.watchdog import waived

log = logging.getLogger(__name__)

Threads = dict[int, OwnThread]  # by the id of each answer's rollout, on the first host alone


def _own_reward(environment: Any) -> dict[str, Value]:
    if not hasattr(environment, "get_reward"):
        return {}
    return {type(environment).__name__: as_value(awaited(environment.get_reward()))}


@dataclass
class RolloutWorker:
    tokenizer: Tokenizer
    cluster: Cluster
    tools: Tools = ()
    environments: Environments | None = None
    timeout_seconds: float = 60  # of an environment's calls for one answer
    max_length: int = sys.maxsize  # of a prompt that an environment has added to, with its answer
    _has_warned: bool = False

    def roll_out(
        self,
        sampler: Sampler,
        sampling: Sampling,
        prompts: Sequence[Prompt],
        limit: int,
        tick: Callable[[], None],
        seed: int = 0,
    ) -> list[Rollout]:
        """Sample an answer to each prompt. `limit` is for all the turns of an answer together, the tools' too."""
        threads = [OwnThread() for _ in prompts] if self.environments and self.cluster.is_main else []
        rollouts = self._begin(prompts, limit, seed, threads)
        thread_of = dict(zip(map(id, rollouts), threads, strict=False))
        stop_ids, left = self.tokenizer.added.keys() & sampler.stop_ids, rollouts
        with console.working("answering") as status:

            def show() -> None:
                status.count(rollout.completion.is_done for rollout in rollouts)
                tick()

            while left:
                sampler.extend(sampling, [rollout.completion for rollout in left], show)
                left = self._after_tools(left, stop_ids, thread_of) if self.tools or self.environments else []
        if self.environments:
            self._end(rollouts, thread_of)
        return rollouts

    def _on_main(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Only the first host calls the user's code."""
        with waived():
            return self.cluster.on_main(work)

    def _begin(self, prompts: Sequence[Prompt], limit: int, seed: int, threads: list[OwnThread]) -> list[Rollout]:
        """Empty answers, each with its own environment if there are any."""
        if not (environments := self.environments):
            answers = empty_completions([each.ids for each in prompts], [limit] * len(prompts), seed)
            return [Rollout(*each, self.tokenizer) for each in zip(prompts, answers, strict=True)]
        schemas = [list(environments.schemas[environments.name_for(each)]) for each in prompts]
        objects: list[Any] = [None] * len(prompts)

        def start_all() -> list[tuple[str, str | None]]:
            calls = (functools.partial(environments.start, each) for each in prompts)
            outcomes = concurrently(zip(threads, calls, strict=True), self.timeout_seconds)
            objects[:] = [each.value and each.value[0] for each in outcomes]
            return [(each.value[1] if each.value else "", each.failure) for each in outcomes]

        started = zip(prompts, schemas, self._on_main(start_all), strict=True)
        observed, failures = zip(
            *(self._observed(prompt, tools, *each) for prompt, tools, each in started), strict=True
        )
        limits = [
            1 if failure else min(limit, self.max_length - len(each.ids))
            for each, failure in zip(observed, failures, strict=True)
        ]
        answers = empty_completions([each.ids for each in observed], limits, seed)
        return [
            Rollout(prompt, answer, self.tokenizer, environment=own, failure=failure, has_begun=not failure)
            for prompt, answer, own, failure in zip(observed, answers, objects, failures, strict=True)
        ]

    def _observed(
        self, prompt: Prompt, tools: list[Any], observation: str, failure: str | None
    ) -> tuple[Prompt, str | None]:
        """The prompt with its environment's tools and first observation, or as it was with what went wrong."""
        if failure:
            return prompt, failure
        *before, last = prompt.messages
        messages = [*before, last | {"content": last["content"] + self.tokenizer.defused(observation)}]
        try:
            ids = prompt_ids(self.tokenizer, messages, tools or prompt.tools, prompt.variables)
        except DataError as error:
            return prompt, f"what reset returned cannot be put in the prompt: {error}"
        if len(ids) >= self.max_length:
            return prompt, f"with what reset returned, the prompt has {len(ids):,} tokens. Raise batch.length"
        return dataclasses.replace(prompt, ids=ids, messages=messages, tools=tools or prompt.tools), None

    def _replies(self, rollout: Rollout) -> list[ToolResult]:
        tools = [*self.tools, *(methods_of(rollout.environment) if self.environments else ())]
        return [tool_reply(tools, call, self.tokenizer) for call in rollout.message["tool_calls"]]

    def _after_tools(self, rollouts: list[Rollout], stop_ids: Set[int], thread_of: Threads) -> list[Rollout]:
        """Makes each answer's calls, and returns the answers that go on."""
        calling = [x for x in rollouts if x.completion.stopped and not x.failure and "tool_calls" in x.message]

        def call_all() -> list[Outcome]:
            if self.environments:
                calls = ((thread_of[id(each)], functools.partial(self._replies, each)) for each in calling)
                return concurrently(calls, self.timeout_seconds)
            with printing_to_stderr():  # plain functions may share their state, so they are called one at a time
                return [Outcome(self._replies(each)) for each in calling]

        for rollout, (replies, failure) in zip(calling, self._on_main(call_all), strict=True):
            rollout.failure = failure
            if not failure:
                results = [ToolResult(*each) for each in replies]
                rollout.add_tool_turns(results, self._ids_after(rollout, [x.message for x in results], stop_ids))
        return [rollout for rollout in calling if not rollout.completion.is_done]

    def _end(self, rollouts: list[Rollout], thread_of: Threads) -> None:
        """Takes each environment's reward, and stops the run if none of them worked."""
        working = [rollout for rollout in rollouts if not rollout.failure]
        calls = ((thread_of[id(each)], functools.partial(_own_reward, each.environment)) for each in working)
        for rollout, (reward, failure) in zip(
            working, self._on_main(lambda: concurrently(calls, self.timeout_seconds)), strict=True
        ):
            rollout.known_scores, rollout.failure = reward or {}, failure
        if failed := [rollout for rollout in rollouts if rollout.failure]:
            said = f"The environment failed for {len(failed):,} of {len(rollouts):,} answers. "
            said += f"The first is of {failed[0].prompt.place}: {failed[0].failure}"
            if len(failed) == len(rollouts):
                raise TrainingError(f"{said}\nMend that, and run the same command again.")
            if not self._has_warned:
                log.warning("%s", said, extra=console.ABOUT_THE_MODEL)
            self._has_warned = True

    def _ids_after(self, rollout: Rollout, results: list[Message], stop_ids: Set[int]) -> list[int] | None:
        """What the template writes from the calling turn's stop token to the next answer. None if it refuses them."""
        prompt = rollout.prompt
        before = [*prompt.messages, *rollout.turns]
        try:
            asked, whole = (
                prompt_ids(self.tokenizer, messages, prompt.tools, prompt.variables)
                for messages in (before, [*before, rollout.message, *results])
            )
        except DataError:  # such as two calls at once, under a template that takes one
            return None
        stops = [index for index, token in enumerate(whole) if token in stop_ids][sum(x in stop_ids for x in asked) :]
        return whole[stops[0] + 1 :] if stops else None
