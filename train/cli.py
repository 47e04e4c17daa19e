"""The entry point: it runs a command, and turns its outcome into a message and an exit status."""

import atexit
import os
import sys
import traceback
from typing import NoReturn

from data.storage.integrity import reason
from model.errors import is_crash
from train import console
from train.commands.app import app
from train.errors import (
    BAD_INPUT,
    CRASH_REMEDY,
    INPUT_ERRORS,
    RUN_AGAIN,
    Interrupted,
    TrainingError,
    is_transient,
)
from train.hosts import signals
from train.hosts.machine import collect_garbage_seldom, restart_with_huge_pages


def _has_peers() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _spelled_out(arguments: list[str]) -> list[str]:
    first = arguments[0] if arguments else "--help"
    has_no_command = (first.startswith("-") or "=" in first) and first not in ("-h", "--help", "--version")
    return ["train", *arguments] if has_no_command else arguments or [first]


def _outcome(error: BaseException) -> tuple[int, str]:
    """The exit status and the message."""
    if isinstance(error, Interrupted):
        return RUN_AGAIN, str(error)
    if signals.received:  # a library has made some other error of it
        return RUN_AGAIN, signals.MESSAGE
    if is_transient(error):
        return (
            RUN_AGAIN,
            f"Error: {str(error) or reason(error)}\nThis may pass, and nothing is lost. Run the same command again.",
        )
    if isinstance(error, (*INPUT_ERRORS, TrainingError, OSError)):
        return BAD_INPUT if isinstance(error, INPUT_ERRORS) else 1, f"Error: {error}"
    if is_crash(error):
        return 1, f"Error: {str(error)[:300]}\n{CRASH_REMEDY}"
    if isinstance(error, ImportError):
        remedy = "Install podtune into a new environment, where pip chooses versions that do."
        return 1, f"Error: the installed packages do not fit together ({error}). {remedy}"
    if _has_peers():
        from train.hosts.cluster import RESUME, is_lost_host

        if is_lost_host(error):
            return RUN_AGAIN, f"{str(error)[:300]}\nContact with another host was lost. {RESUME}"
    return 1, "".join(traceback.format_exception(error))


def run_command(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        with console.printing_warnings():
            signals.release()
            app(_spelled_out(arguments), prog_name="podtune")
    except SystemExit as stop:
        signals.ignore()
        return int(stop.code or 0)
    except (Exception, Interrupted) as error:
        signals.ignore()
        status, message = _outcome(error)
    console.say(message, on_every_host=True)
    return status


def _exit_before_teardown(statuses: list[int]) -> None:
    """After a signal, exit without tearing the libraries down.

    JAX gives up waiting for a compilation, whose thread goes on. It would crash once XLA's globals were destroyed.
    """
    if signals.received and statuses:
        sys.stdout.flush()
        os._exit(statuses[0])


def main() -> NoReturn:
    statuses: list[int] = []  # it gets the command's, once that has ended
    atexit.register(_exit_before_teardown, statuses)  # first, so that it runs after the libraries' own handlers
    signals.hold()
    if _spelled_out(sys.argv[1:])[0] in ("train", "sweep", "check", "generate"):
        restart_with_huge_pages()
    collect_garbage_seldom()
    signals.listen()
    status = run_command(sys.argv[1:])
    statuses.append(status)
    if status and _has_peers():
        from train.hosts.cluster import shutdown

        shutdown(status)
    sys.exit(status)
