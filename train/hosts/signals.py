"""SIGTERM and Ctrl-C outside the training loop, where they end the command at once."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from train.errors import Interrupted

ENDING = (signal.SIGTERM, signal.SIGINT)
REPEAT_SECONDS = 0.2
MESSAGE = "Interrupted. Run the same command again."
received = False


def _is_loading_code(frame: FrameType) -> bool:
    """Whether this is an import, or JAX loading a plugin. Either would print an exception, or make another of it."""
    return "importlib._bootstrap" in frame.f_code.co_filename or frame.f_code.co_name == "discover_pjrt_plugins"


def _interrupt(number: int, frame: Any) -> None:
    """Raise `Interrupted` on a signal.

    Python drops an exception that is raised in a garbage collector's callback, so it is repeated until one holds.
    """
    global received
    received = True
    signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS)
    handled = sys.exception()
    while handled and not isinstance(handled, Interrupted):
        handled = handled.__context__
    is_loading = any(_is_loading_code(each) for each, _ in traceback.walk_stack(frame))
    if not is_loading and (not handled or number == signal.SIGINT):  # only Ctrl-C cuts the cleaning up short
        raise Interrupted(MESSAGE)


def _report_unless_interrupted(unraisable: Any) -> None:
    if not isinstance(unraisable.exc_value, Interrupted):
        sys.__unraisablehook__(unraisable)


def _in_a_child() -> None:
    """Restore the default signal handlers in a forked child.

    A reward function may fork. Our handlers would keep the child from being terminated, and it from returning.
    """
    for number in (*ENDING, signal.SIGALRM):
        if getattr(signal.getsignal(number), "__module__", "").startswith("train."):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _after_forking()


_masks = threading.local()


def _before_forking() -> None:
    """Block the ending signals during a fork. Python discards a signal that reaches a child before it has started."""
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)


def _after_forking() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


os.register_at_fork(before=_before_forking, after_in_parent=_after_forking, after_in_child=_in_a_child)


def hold() -> None:
    """Make signals wait until `release`, even if this process is replaced by another meanwhile."""
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)


def listen() -> None:
    sys.unraisablehook = _report_unless_interrupted
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
    for number in ENDING:
        signal.signal(number, _interrupt)


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)


def ignore() -> None:
    """Undoes `listen`, once the command has its result."""
    if signal.getsignal(signal.SIGTERM) is _interrupt:
        for number in (*ENDING, signal.SIGALRM):
            signal.signal(number, signal.SIG_IGN)
