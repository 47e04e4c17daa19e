"""Greedy answers to a few held-out prompts, before a run and after it."""

import itertools
import json
import logging
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from pydantic import BaseModel

from data.images.marks import is_image
from data.storage.files import write_whole
from data.text.tokenizer import Tokenizer
from model.sampling.completions import Completion, empty_completions
from train.console import say
from train.inputs.prepare import Inputs

log = logging.getLogger(__name__)

FILE, VERSION = "samples.json", 1
NEW_TOKENS, LONGEST_PROMPT, TEXT_PROMPT = 64, 448, 16  # together they keep the key/value cache small
EXAMPLES_SEARCHED = 1000
PARTS = ("prompt", "before", "after", "expected")
SHOWN_CHARACTERS = 100


class SamplePrompt(NamedTuple):
    prompt: list[int]
    expected: list[int]
    is_chat: bool


class StoredSamples(BaseModel):
    samples: list[dict[str, str]]


def _questions(inputs: Inputs, count: int) -> list[SamplePrompt]:
    """The ids before an example's first answer, and that answer. A plain text is cut after its opening."""
    found: list[SamplePrompt] = []
    examples, has_answers = inputs.corpus.eval, not inputs.corpus.settings.answer_room
    for (ids, targets), *_ in itertools.islice(examples.in_order(), EXAMPLES_SEARCHED) if examples else ():
        is_chat = bool(targets.argmax() > 1) or not has_answers
        start = int(targets.argmax()) if is_chat else min(TEXT_PROMPT, len(ids) - 1)
        end = start + int(np.append(targets[start:], False).argmin())
        if len(found) == count:
            break
        if start - is_image(ids[:start]).sum() <= LONGEST_PROMPT:
            answer = ids[start:end].tolist() if has_answers else []
            found.append(SamplePrompt(ids[:start].tolist(), answer, is_chat and has_answers))
    return found


def read_samples(output: epath.Path) -> list[dict[str, str]]:
    try:
        return StoredSamples.model_validate_json((output / FILE).read_bytes()).samples
    except FileNotFoundError:
        return []
    except Exception:  # storage clients have errors of their own, and no sample is worth a run's export
        log.warning("%s is damaged or out of reach, so its answers are left out.", output / FILE)
        return []


def empty_samples(inputs: Inputs, count: int) -> list[Completion]:
    prompts = [each.prompt for each in _questions(inputs, count)]
    return empty_completions(prompts, [NEW_TOKENS] * len(prompts))


def without_markup(tokenizer: Tokenizer, stored: str) -> str:
    """A stored prompt or answer as a person reads it, without the chat template's special tokens."""
    return tokenizer.plain_text(tokenizer.encode(stored))


def _say_samples(tokenizer: Tokenizer, samples: list[dict[str, str]]) -> None:
    for number, sample in enumerate(samples, 1):
        say(f"Sample {number}:")
        for name in filter(sample.__contains__, PARTS):
            text = " ⏎ ".join(filter(None, without_markup(tokenizer, sample[name]).splitlines()))
            if len(text) > SHOWN_CHARACTERS and name == "prompt":  # its question is at its end
                text = f"… {text[-SHOWN_CHARACTERS:].split(' ', 1)[-1]}"
            elif len(text) > SHOWN_CHARACTERS:
                text = f"{text[:SHOWN_CHARACTERS].rsplit(' ', 1)[0]} …"
            say(f"  {name + ':':<10}{text}")


def write_samples(inputs: Inputs, answered: list[Completion], moment: str, output: epath.Path) -> None:
    """Write the answers to the sample prompts. `moment` is before or after."""
    questions, answers = _questions(inputs, len(answered)), [each.ids for each in answered]
    decode, stop_ids = inputs.tokenizer.decode, inputs.generation["eos_token_id"]
    earlier = {each.get("prompt"): each for each in read_samples(output)} if moment == "after" else {}
    samples: list[dict[str, Any]] = [
        earlier.get(decode(prompt), {})
        | {"prompt": decode(prompt), "expected": decode(expected), moment: decode(answer)}
        for (prompt, expected, _), answer in zip(questions, answers, strict=True)
    ]
    try:
        write_whole(
            output / FILE, json.dumps({"version": VERSION, "samples": samples}, indent=2), inputs.corpus.is_private
        )
    except Exception as error:
        log.warning("%s could not be written (%s), so it may be missing or damaged.", output / FILE, error)
    if moment == "after":
        _say_samples(inputs.tokenizer, samples)
    should_stop = any(
        is_chat and 2 * len(expected) <= NEW_TOKENS and expected[-1] in stop_ids for _, expected, is_chat in questions
    )
    if moment == "after" and should_stop and not any(answer[-1] in stop_ids for answer in answers):
        log.warning(
            "No sample answer stopped within %d tokens, though an expected one does in half that. "
            "The model may not have learned "
            "to end its turn: train for longer, and with LoRA name the end-of-turn token in lora.also_train.",
            NEW_TOKENS,
        )
