"""Answers to questions, over several turns where they call tools."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from data.errors import DataError
from data.questions import Question
from data.sources.asking import prompt_ids
from data.text.messages import Message
from data.text.tokenizer import Tokenizer
from model.sampling.answers import empty_answers
from train import console
from train.answers.reply import Reply
from train.answers.sampler import Sampler
from train.answers.tools import ToolResult, Tools, tool_reply
from train.hosts.cluster import Cluster
from train.hosts.watchdog import waived
from train.step import Arrays


@dataclass(frozen=True)
class Rollouts:
    tokenizer: Tokenizer
    cluster: Cluster
    tools: Tools = ()

    def answer(
        self,
        sampler: Sampler,
        weights: Arrays,
        questions: Sequence[Question],
        limit: int,
        tick: Callable[[], None],
        seed: int = 0,
    ) -> list[Reply]:
        """`limit` is for all the turns of an answer together, the tools' too."""
        answers = empty_answers([each.ids for each in questions], [limit] * len(questions), seed)
        left = replies = [Reply(*each, self.tokenizer) for each in zip(questions, answers, strict=True)]
        with console.working("answering") as status:

            def show() -> None:
                status.count(answer.is_done for answer in answers)
                tick()

            while left:
                sampler.extend(weights, [reply.answer for reply in left], show)
                left = (
                    self._after_tools(left, self.tokenizer.added.keys() & sampler.programs.stop_ids)
                    if self.tools
                    else []
                )
        return replies

    def _after_tools(self, replies: list[Reply], stop_ids: Set[int]) -> list[Reply]:
        """Those that go on. Only the first host calls the tools."""
        calling = [reply for reply in replies if reply.answer.stopped and "tool_calls" in reply.message]
        calls = [reply.message["tool_calls"] for reply in calling]
        with waived():
            shared = self.cluster.on_main(
                lambda: [[tool_reply(self.tools, x, self.tokenizer) for x in each] for each in calls]
            )
        for reply, own in zip(calling, shared, strict=True):
            results = [ToolResult(*each) for each in own]
            reply.add_tool_turns(results, self._ids_after(reply, [each.message for each in results], stop_ids))
        return [reply for reply in calling if not reply.answer.is_done]

    def _ids_after(self, reply: Reply, results: list[Message], stop_ids: Set[int]) -> list[int] | None:
        """What the template writes from the calling turn's stop token to the next answer. None if it refuses them."""
        question = reply.question
        before = [*question.messages, *reply.turns]
        try:
            asked, whole = (
                prompt_ids(self.tokenizer, messages, question.tools, question.variables)
                for messages in (before, [*before, reply.message, *results])
            )
        except DataError:  # such as two calls at once, under a template that takes one
            return None
        stops = [index for index, token in enumerate(whole) if token in stop_ids][sum(x in stop_ids for x in asked) :]
        return whole[stops[0] + 1 :] if stops else None
