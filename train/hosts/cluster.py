"""The hosts of a run: finding each other, agreeing, and noticing a signal."""

import contextlib
import itertools
import json
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX's public API gives no rank until the devices have started.
from jax.experimental import multihost_utils

from data.storage.integrity import reason
from train import console
from train.errors import RUN_AGAIN, ConfigError, Interrupted, TrainingError, TransientError, is_known, is_transient
from train.hosts import signals  # noqa: F401  It resets our handlers in a forked child.
from train.hosts.launch import gpu_share, launch_settings
from train.hosts.machine import visible_gpus

HEARTBEAT_SECONDS = 60  # a killed host ends the others within about this time
PARTING_SECONDS = 5
RESUME = "Run the same command again to resume."
_DAY_MS = 24 * 3600 * 1000
RELAY_SECONDS = 1
_SIGNALLED = "podtune/signalled"
_exchanges, _relays = itertools.count(), itertools.count()


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if (settings := launch_settings(os.environ, coordinator, processes, process_id)) is None:
        return
    # JAX's preemption service would take SIGTERM for itself, and it ignores Ctrl-C.
    jax.config.update("jax_enable_preemption_service", False)
    chosen_by_user = os.environ.get("JAX_LOCAL_DEVICE_IDS") or jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
    gpus = [] if chosen_by_user else visible_gpus()
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **settings)
    except ValueError as error:
        raise ConfigError(
            f"The other hosts cannot be found: {error} Give --coordinator, --processes and --process-id; "
            "or, on Kubernetes, install podtune's k8s extra."
        ) from None
    # Under Slurm and Open MPI, JAX has chosen the one GPU that is numbered as the local rank, whatever is visible.
    if own := gpu_share(exchange(gpus), rank()):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def has_peers() -> bool:
    return global_state.client is not None and global_state.num_processes > 1


def rank() -> int:
    """This process's rank. The coordinator's is 0. On a TPU pod it need not equal `jax.process_index()`."""
    return global_state.process_id


def store() -> Any:
    """The coordinator's key-value store."""
    return global_state.client


def exchange(value: Any) -> list[Any]:
    """Every process's value, by rank, however long the slowest takes. It works before the devices have started."""
    if not has_peers():
        return [value]
    number = next(_exchanges)
    name = f"podtune/{number}"
    store().key_value_set(f"{name}/{rank()}", json.dumps(value))
    store().wait_at_barrier(name, _DAY_MS)
    if number:  # every process has come this far, so all have read the exchange before
        store().key_value_delete(f"podtune/{number - 1}/{rank()}")
    found = {int(key.rpartition("/")[2]): text for key, text in store().key_value_dir_get(name)}
    return [json.loads(found[process]) for process in sorted(found)]


def leave(status: int, message: str) -> NoReturn:
    """Exit at once, from any thread. An orderly exit would wait for hosts that may never answer."""
    console.say(message, on_every_host=True)
    os._exit(status)


def is_lost_host(error: BaseException) -> bool:
    """Whether an error means that a host is lost.

    XLA has no type for it: a collective or a barrier fails with one of its transport's messages.
    """
    signs = (
        r"gloo|remote process exited|connection (closed|reset)|socket closed|UNAVAILABLE:|DEADLINE_EXCEEDED:|heartbeat"
    )
    return re.search(signs, str(error), re.IGNORECASE) is not None


def shutdown(status: int) -> NoReturn:
    """Exit after a failure. Hosts that fail together leave in order, or JAX would abort the later ones."""
    threading.Timer(PARTING_SECONDS, os._exit, [status]).start()
    with contextlib.suppress(RuntimeError):
        jax.distributed.shutdown()
    os._exit(status)


class Cluster:
    def __init__(self) -> None:
        self.size, self.index = jax.process_count(), jax.process_index()
        self.is_main = self.index == 0
        self.signalled = False
        self._may_interrupt = False  # a user's function is running
        if not self.is_main:
            console.silence()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every host's value, however long the slowest takes. A device collective might time out."""
        found = dict(exchange([self.index, value])) if self.size > 1 else {0: value}
        if len(found) < self.size:
            raise ConfigError("JAX sees several hosts that have not joined. Call jax.distributed.initialize() first.")
        return [found[host] for host in range(self.size)]

    def any(self, *flags: bool) -> list[bool]:
        """Each flag, raised if any host raised it. It is quick enough to follow every update."""
        return list(flags) if self.size == 1 else multihost_utils.process_allgather(np.array(flags)).any(0).tolist()

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.all_gather_object(facts)
        for host, theirs in enumerate(others, 1):
            if differing := [name for name in first if theirs.get(name) != first[name]]:
                raise ConfigError(
                    f"Hosts 0 and {host} differ in: {', '.join(differing)}. "
                    "Every host must run the same command on the same files."
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A stage that all hosts leave together. Bad input or failing storage on one of them is raised on all."""
        problem = None
        try:
            yield
        except Exception as error:
            if self.size == 1 or not is_known(error):
                raise
            problem = (str(error) or reason(error), is_transient(error), isinstance(error, TrainingError))
        problems = [(host, *each) for host, each in enumerate(self.all_gather_object(problem)) if each]
        for host, message, passes, is_of_training in problems:
            kind = TransientError if passes else TrainingError if is_of_training else ConfigError
            raise kind(message if host == 0 else f"On host {host}: {message}")

    def on_main(self, work: Callable[[], Any]) -> Any:
        """The result of the user's own code, on every host. A signal to any of them cuts it short on all."""
        result = None
        with self.together(), contextlib.suppress(Interrupted), self._relaying_signals():
            if self.is_main:
                try:
                    self._may_interrupt = True
                    result = None if self.signalled else [work()]
                finally:
                    self._may_interrupt = False
        if (result := self.all_gather_object(result)[0]) is None:
            raise Interrupted(f"Interrupted. {RESUME}")
        return result[0]

    @contextlib.contextmanager
    def _relaying_signals(self) -> Iterator[None]:
        """The other hosts wait in Python, where a signal reaches them, and pass one on to the first."""
        if self.size == 1:
            yield
            return
        ended, name = threading.Event(), f"podtune/user/{next(_relays)}"

        def is_set(key: str, milliseconds: int) -> bool:
            try:
                return bool(store().blocking_key_value_get(key, milliseconds))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
                return False

        def listen() -> None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                while not ended.wait(RELAY_SECONDS):
                    if is_set(_SIGNALLED, 100) and self._may_interrupt:
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                        return

        if self.is_main:
            threading.Thread(target=listen, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            if self.is_main:
                store().key_value_set(name, "done")
        while not (self.is_main or is_set(name, 1000 * RELAY_SECONDS)):
            if self.signalled:
                store().key_value_set(_SIGNALLED, "yes", allow_overwrite=True)

    def stop_if_signalled(self) -> None:
        if any(self.all_gather_object(self.signalled)):
            raise Interrupted(f"Interrupted. {RESUME}")

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Make SIGTERM and Ctrl-C only raise `signalled`. A second Ctrl-C exits without saving."""

        def note(number: int, _frame: Any) -> None:
            if self.signalled and number == signal.SIGINT:
                os._exit(RUN_AGAIN)
            self.signalled = True
            if self._may_interrupt:
                self._may_interrupt = False
                raise Interrupted(f"Interrupted. {RESUME}")

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
