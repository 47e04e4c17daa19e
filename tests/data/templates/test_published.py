"""Every template that TRL ships, against transformers. `pytest -s` prints the counts that the docs give."""

import collections
import os
import re

import jinja2
import pytest

from data.errors import DataError
from data.settings import LENIENT_REVISION
from tests.data.support import (
    TOOLS,
    assistant,
    call,
    calling,
    drafted,
    installed_file,
    published,
    reply,
    system,
    thinks,
    user,
    with_template,
)

EOS = {"cohere": "<|END_OF_TURN_TOKEN|>", "inkling": "<|content_model_end_sampling|>", "laguna": "</assistant>"}
# What ends a turn in one family or another.
STOPS = {
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_utterance>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|user|>", "<|observation|>", "<｜end▁of▁sentence｜>"),
    *EOS.values(),
}
TOKENS = [*STOPS, "<|assistant|>", "<|system|>", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]


def asks(word):
    """A call, and its reply."""
    identity = word.ljust(9, "x")
    answer = reply(f"Zz{word}reply", name="weather", tool_call_id=identity)
    return [calling(call("weather", {"city": f"Zz{word}"}, id=identity)), answer]


ASKED, ANSWER = user("Zzasked"), assistant("Zzanswer")
CHATS = {
    "plain": [ASKED, ANSWER],
    "system": [system("Zzrule"), ASKED, ANSWER],
    "multi-turn": [user("Zzfirst"), assistant("Zzearlier"), ASKED, ANSWER],
    "reasoning": [ASKED, thinks(ANSWER, "Zzthought")],
    "tool": [ASKED, *asks("one"), ANSWER],
    "two calls in turn": [ASKED, *asks("one"), *asks("two"), ANSWER],
    "reasoned call": [ASKED, thinks(asks("one")[0], "Zzthought")],
    "text beside a call": [ASKED, asks("one")[0] | {"content": "Zzbeside"}, asks("one")[1], ANSWER],
}


def words(value):
    return re.findall(r"Zz[a-z]+", str(value))


class Oracle:
    def __init__(self, tokenizer, source, variables):
        from transformers import PreTrainedTokenizerFast

        self.theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.roles)
        self.ours, self.source, self.variables = tokenizer, source, variables
        self.is_tagged = bool(re.search(r"\{%-?\s*endgeneration", source))

    def apply(self, messages, tools, **options):
        return self.theirs.apply_chat_template(
            messages, tools or None, chat_template=self.source, **self.variables, **options
        )

    def renders_in_full(self, messages, tools):
        try:
            text = self.apply(messages, tools, tokenize=False)
        except (jinja2.TemplateError, TypeError):
            return False
        return set(words(messages)) <= set(words(text)) and ("Gets weather." in text or not tools)

    def expected(self, messages, tools, text):
        """The ids, each one's target (None where either will do), and whether each turn follows its prompt."""
        whole = self.apply(messages, tools, return_assistant_tokens_mask=self.is_tagged)
        ids = whole["input_ids"]

        def place(word):
            return len(self.ours.encode(text[: text.index(word)]))

        if not STOPS & set(map(self.ours.token, ids[place(words(text)[-1]) :])):  # GLM leaves it to the next message
            ids = ids + self.ours.encode("<|observation|>" if "tool_calls" in messages[-1] else "<|user|>")
        tokens, targets, is_served = [self.ours.decode([token]) for token in ids], [False] * len(ids), True
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.apply(messages[:index], tools, add_generation_prompt=True)["input_ids"]
            start = len(os.path.commonprefix([prompt, ids]))  # noqa: RUF071
            is_followed = start == len(prompt)
            if tokens[start] == "<|turn>":  # a header that DiffusionGemma's prompt lacks, and TRL's tags leave out
                start += len(self.ours.encode("<|turn>model\n"))
            said = place(words(message.get("tool_calls") or message["content"])[-1])
            end = next(at for at in range(said, len(ids)) if tokens[at] in STOPS) + 1
            targets[start:end] = [True] * (end - start)
            if not is_followed:
                # The prompt and the text part ways inside a reasoning block, whose opening may be trained or not.
                is_served = False
                for opening in (at for at in range(start - 10, start) if tokens[at] in ("<think>", "<|channel>")):
                    targets[opening:start] = [None] * (start - opening)
            elif self.is_tagged:
                # Tags differ on the header and on what follows the stop, which a model never writes.
                first = start + tokens[start].isspace()
                targets[first:end] = map(bool, whole["assistant_masks"][first:end])
            if message["content"] and (late := place(message["content"])) > said:  # Gemma 4, after the reply
                end = late + len(message["content"])
                end += tokens[end] in STOPS
                targets[late:end] = [True] * (end - late)
        return ids, targets, is_served

    def judge(self, messages, tools):
        try:
            found = drafted(self.ours, messages, tools, self.variables, revision=LENIENT_REVISION)
        except DataError:
            return "refused"
        ids, targets, is_served = self.expected(messages, tools, found.text)
        if found.ids != ids or any(
            theirs not in (None, ours) for ours, theirs in zip(found.targets, targets, strict=True)
        ):
            return "wrong"
        is_warned = any("never gives" in kind for kind in found.notes)
        if is_served:
            return "wrongly warned of" if is_warned else "right"
        return "right, with a warning" if is_warned or "after the tool's reply" in str(found.notes) else "not warned of"


@pytest.mark.ci
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"enable_thinking": True}], ids=str)
def test_published_templates_get_the_right_targets_and_warnings(variables, tmp_path):
    names = sorted(path.stem for path in installed_file("trl", "chat_templates").glob("*.jinja"))
    names = [name for name in names if all(variable in published(name) for variable in variables)]
    counts, faults = collections.defaultdict(collections.Counter), []
    for name in names:
        eos = next((token for family, token in EOS.items() if name.startswith(family)), "</s>")
        oracle = Oracle(with_template(tmp_path, published(name), eos, tokens=TOKENS), published(name), variables)
        for kind, messages in CHATS.items():
            tools = TOOLS if "tool_calls" in str(messages) else []
            if oracle.renders_in_full(messages, tools):
                outcome = oracle.judge(messages, tools)
                counts[kind][outcome] += 1
                if not (outcome.startswith("right") or (outcome == "refused" and name.startswith("diffusion"))):
                    faults.append(f"{name}, {kind}: {outcome}")
    print(f"\n{len(names)} templates", *(f"{kind}: {dict(count)}" for kind, count in counts.items()), *faults, sep="\n")
    assert counts.keys() == CHATS.keys()
    assert not faults
