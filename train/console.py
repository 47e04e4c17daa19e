"""What a person reads. It goes to standard error, from the first host alone."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_silent = False


def silence() -> None:
    global _silent
    _silent = True


def is_silent() -> bool:
    return _silent


def inert(text: str) -> str:
    """Text from users' files and from models must not drive the terminal."""
    return _CONTROLS.sub(lambda match: repr(match.group())[1:-1], text)


def say(text: str, *, on_every_host: bool = False) -> None:
    if on_every_host or not _silent:
        print(inert(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")
