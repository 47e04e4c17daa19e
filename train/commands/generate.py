"""`podtune generate`: answers to prompts, a chat, or a classifier's labels."""

import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

import jax

from data.errors import DataError
from data.prompt_files import InputLine, read_inputs, read_prompts
from data.prompts import Prompt
from data.rows.batch import Example
from data.sources.asking import prompt_ids
from data.sources.images import chat_of, marked
from train import console
from train.config.load import sample_path
from train.config.schema import Config
from train.errors import ConfigError
from train.serving.classifier import ServedClassifier
from train.serving.generator import TextGenerator
from train.serving.model import ServedModel

log = logging.getLogger(__name__)


def _out(text: str, end: str = "\n") -> None:
    if not console.is_silent():
        print(text, end=end, flush=True)


def _stream(generator: TextGenerator, prompt: Prompt) -> dict[str, Any]:
    shown = 0

    def show(ids: list[int]) -> None:
        nonlocal shown
        text = generator.text(ids).rstrip("\ufffd")  # a character may still lack some of its bytes
        _out(console.inert(text[shown:]), end="")
        shown = max(shown, len(text))

    (answer,) = generator.answer([prompt], show)
    _out("")
    return answer


def _print_answers(generator: TextGenerator, prompts: Sequence[InputLine[Prompt]], as_json: bool) -> list[Any]:
    """Print the answers. A bad prompt keeps its place, so that the lines still match the file's examples."""
    good, samples = [each for _, each in prompts if isinstance(each, Prompt)], generator.samples
    if len(prompts) == samples == 1 and not as_json:
        return [_stream(generator, good[0])]
    found = iter(answers := generator.answer(good))
    for number, (line, prompt) in enumerate(prompts, 1):
        for sample in range(1, samples + 1):
            answer: Any = next(found) if isinstance(prompt, Prompt) else {"error": str(prompt)}
            label = f"{number}.{sample}" if samples > 1 else number
            if as_json:
                _out(json.dumps(answer | {"line": line} if line else answer))
            elif "ids" in answer:
                _out(f"[{label}] {console.inert(generator.text(answer['ids']))}")
    return answers


def _show_answers(
    generator: TextGenerator, prompt: str | None, images: list[str], file: str | None, as_json: bool
) -> None:
    if file is not None:

        def check(ids: list[int]) -> None:
            try:
                generator.limit(ids)
            except ConfigError as error:
                raise DataError(str(error)) from None

        _print_answers(
            generator, read_prompts(file, generator.tokenizer, generator.served.data_sources(), check), as_json
        )
        return
    if prompt is None and (generator.samples > 1 or jax.process_count() > 1):
        raise ConfigError("A chat has one sample and one host. Give --prompt or --input.")
    if prompt is None:
        console.say("Type a message and press Enter. Ctrl-D ends the chat.")
    messages: list[dict[str, Any]] = []
    for text in filter(None, map(str.strip, sys.stdin)) if prompt is None else [prompt]:
        if images and not messages:  # a chat's images go with its first message
            messages += marked(generator.tokenizer.images, chat_of(prompt=text, images=images)).messages
        else:
            generator.tokenizer.images.check_has_no_tag(text)
            messages.append({"role": "user", "content": text})
        answer, *_ = _print_answers(
            generator, [InputLine(None, Prompt(prompt_ids(generator.tokenizer, messages)))], as_json
        )
        messages.append({"role": "assistant", "content": generator.text(answer["ids"])})


def _print_labels(classifier: ServedClassifier, inputs: Sequence[InputLine[Example]], as_json: bool) -> None:
    found = iter(classifier.results([each for _, each in inputs if isinstance(each, Example)]))
    for line, example in inputs:
        result: Any = next(found) if isinstance(example, Example) else {"error": str(example)}
        if as_json:
            _out(json.dumps(result | {"line": line} if line else result))
        elif "error" not in result:
            label = result.get("label")
            shown = f"{result['score']:.4f}" if label is None else f"{label} ({result['probabilities'][label]:.1%})"
            _out(console.inert(f"[{line}] {shown}" if line else shown))


def _show_labels(
    classifier: ServedClassifier, prompt: str | None, images: list[str], file: str | None, as_json: bool
) -> None:
    if file is not None:
        inputs = read_inputs(file, "classes", classifier.data_sources(), classifier.images, classifier.example)
        _print_labels(classifier, inputs, as_json)
    elif images:
        _print_labels(
            classifier, [InputLine(None, classifier.example(chat_of(prompt=prompt or "", images=images)))], as_json
        )
    elif prompt is not None:
        _print_labels(classifier, [InputLine(None, classifier.example(prompt))], as_json)
    else:
        raise ConfigError("This model is a classifier, which cannot chat. Give --prompt or --input.")


def generate(
    source: str,
    prompt: str | None,
    file: str | None,
    as_json: bool,
    system: str | None,
    config: Config | None,
    images: list[str],
    **options: Any,
) -> None:
    if prompt is not None and file is not None:
        raise ConfigError("Give --prompt or --input, not both.")
    if images and file is not None:
        raise ConfigError("--image goes with --prompt. For --input, put the images in a column of the file.")
    file = file and sample_path(file)
    served = ServedModel(source, system, config)
    if served.stored.architecture.labels:
        _show_labels(ServedClassifier(served, **options), prompt, images, file, as_json)
    else:
        _show_answers(TextGenerator(served, **options), prompt, images, file, as_json)
