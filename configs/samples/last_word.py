"""The reward of grpo.yaml."""

import re


def last_word(completions, answer, **_):
    """The share of what was said that is the right word, counted once."""
    said = [re.findall(r"[a-z]+", completion[0]["content"].lower()) for completion in completions]
    return [1 / len(words) if wanted in words else 0.0 for words, wanted in zip(said, answer, strict=True)]
