"""The hosts of a run: finding each other, agreeing, and noticing a signal or a stall."""

import contextlib
import itertools
import json
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from train import console
from train.errors import INPUT_ERRORS, RUN_AGAIN, ConfigError, Interrupted

HEARTBEAT_SECONDS = 60  # a killed host ends the others within about this time
PARTING_SECONDS = 5
RESUME = "Run the same command again to resume."
_DAY_MS = 24 * 3600 * 1000


def launch_settings(
    environment: Mapping[str, str], coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None for a single machine, which never probes the network."""

    def number(name: str) -> int:
        return int(environment.get(name) or 0)

    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"--coordinator {coordinator} is not HOST:PORT, such as node0:8476.")
    if number("SLURM_STEP_NUM_TASKS") > 1 and process_id is None:
        settings: dict[str, Any] = {"cluster_detection_method": "slurm", "coordinator_address": coordinator}
        if number("SLURM_STEP_NUM_TASKS") == number("SLURM_STEP_NUM_NODES") and number("SLURM_GPUS_ON_NODE"):
            settings["local_device_ids"] = list(range(number("SLURM_GPUS_ON_NODE")))  # JAX would take only one
        return settings
    for prefix in ("OMPI_COMM_WORLD", "PMI"):
        if number(f"{prefix}_SIZE") > 1 and process_id is None:
            coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
            if not coordinator and "OMPI_MCA_orte_hnp_uri" in environment:
                return {"cluster_detection_method": "ompi"}
            if not coordinator:
                raise ConfigError(
                    "This MPI does not name its first host. Give rank 0's as --coordinator HOST:PORT, "
                    "or in JAX_COORDINATOR_ADDRESS."
                )
            local_rank = environment.get("OMPI_COMM_WORLD_LOCAL_RANK") or environment.get("MPI_LOCALRANKID")
            explicit = _explicit(coordinator, number(f"{prefix}_SIZE"), number(f"{prefix}_RANK"))
            shares_host = max(number("OMPI_COMM_WORLD_LOCAL_SIZE"), number("MPI_LOCALNRANKS")) > 1
            return explicit | {"local_device_ids": [int(local_rank)] if local_rank and shares_host else None}
    if (coordinator, processes, process_id) != (None, None, None):
        return _explicit(coordinator, processes, process_id)
    if tpu_hosts := environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES"):
        return {} if "," in tpu_hosts or number("MEGASCALE_NUM_SLICES") > 1 else None
    # JAX sets this variable when it finds TPU chips. A TPU VM's neighbours are known only to its metadata server.
    if "TPU_ML_PLATFORM" in environment and "TPU_SKIP_MDS_QUERY" not in environment:
        return {}
    if "KUBERNETES_SERVICE_HOST" in environment and "JOB_COMPLETION_INDEX" in environment:
        return {}
    return None


def _explicit(coordinator: str | None, processes: int | None, process_id: int | None) -> dict[str, Any]:
    if coordinator is None or processes is None or process_id is None:
        raise ConfigError("--coordinator, --processes and --process-id go together. Give all three, or none.")
    if not 0 <= process_id < processes:
        raise ConfigError(f"--process-id {process_id} must be from 0 to one less than --processes {processes}.")
    return {
        "cluster_detection_method": "deactivate",
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if coordinator.startswith(("localhost:", "127.0.0.1:")) else None,
        "num_processes": processes,
        "process_id": process_id,
    }


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if (settings := launch_settings(os.environ, coordinator, processes, process_id)) is None:
        return
    # JAX's preemption service would take SIGTERM for itself, and it ignores Ctrl-C.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **settings)
    except ValueError as error:
        raise ConfigError(
            f"The other hosts cannot be found: {error} Give --coordinator, --processes and --process-id; "
            "or, on Kubernetes, install podtune's k8s extra."
        ) from None


def leave(status: int, message: str) -> NoReturn:
    """Exit at once, from any thread. An orderly exit would wait for hosts that may never answer."""
    console.say(message, on_every_host=True)
    os._exit(status)


def is_lost_host(error: BaseException) -> bool:
    """XLA has no type for it: a collective or a barrier fails with one of its transport's messages."""
    signs = (
        r"gloo|remote process exited|connection (closed|reset)|socket closed|UNAVAILABLE:|DEADLINE_EXCEEDED:|heartbeat"
    )
    return re.search(signs, str(error), re.IGNORECASE) is not None


def part(status: int) -> NoReturn:
    """Exit after a failure. Hosts that fail together leave in order, or JAX would abort the later ones."""
    threading.Timer(PARTING_SECONDS, os._exit, [status]).start()
    with contextlib.suppress(RuntimeError):
        jax.distributed.shutdown()
    os._exit(status)


class Cluster:
    _exchanges = itertools.count()

    def __init__(self) -> None:
        self.size, self.index = jax.process_count(), jax.process_index()
        self.is_first = self.index == 0
        self.signalled = False
        if not self.is_first:
            console.silence()

    def share(self, value: Any) -> list[Any]:
        """Every host's value, however long the slowest takes. A device collective might time out."""
        if self.size == 1:
            return [value]
        store, exchange = ocp.multihost.get_jax_distributed_client(), f"podtune/{next(self._exchanges)}"
        store.key_value_set(f"{exchange}/{self.index}", json.dumps(value))
        store.wait_at_barrier(exchange, _DAY_MS)
        found = {int(key.rpartition("/")[2]): text for key, text in store.key_value_dir_get(exchange)}
        return [json.loads(found[host]) for host in range(self.size)]

    def any(self, *flags: bool) -> list[bool]:
        """Each flag, raised if any host raised it. It is quick enough to follow every update."""
        return list(flags) if self.size == 1 else multihost_utils.process_allgather(np.array(flags)).any(0).tolist()

    def require_same(self, facts: dict[str, Any]) -> None:
        first, *others = self.share(facts)
        for host, theirs in enumerate(others, 1):
            if differing := [name for name in first if theirs.get(name) != first[name]]:
                raise ConfigError(
                    f"Hosts 0 and {host} differ in: {', '.join(differing)}. "
                    "Every host must run the same command on the same files."
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A stage that all hosts leave together. Bad input on one of them is raised on all."""
        problem = None
        try:
            yield
        except INPUT_ERRORS as error:
            if self.size == 1:
                raise
            problem = str(error)
        problems = self.share(problem)
        for host, message in enumerate(problems):
            if message:
                raise ConfigError(message if host == 0 else f"On host {host}: {message}")

    def stop_if_signalled(self) -> None:
        if any(self.share(self.signalled)):
            raise Interrupted(f"Interrupted. {RESUME}")

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C only raise `signalled`. A second Ctrl-C exits without saving."""

        def note(number: int, _frame: Any) -> None:
            if self.signalled and number == signal.SIGINT:
                os._exit(RUN_AGAIN)
            self.signalled = True

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def watching(self, timeout: float) -> Iterator["Watchdog"]:
        watchdog = Watchdog(timeout)
        if self.size > 1:  # alone, there is no host to wait for, and an update may take as long as it takes
            threading.Thread(target=watchdog.watch, daemon=True).start()
        try:
            yield watchdog
        finally:
            watchdog.done.set()


class Watchdog:
    """Heartbeats find a host that died, but never one that hangs."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.done = timeout, threading.Event()
        self.progress()

    def progress(self) -> None:
        self._deadline = time.monotonic() + self.timeout

    def watch(self) -> None:
        while not self.done.wait(max(0, self._deadline - time.monotonic())):
            if time.monotonic() >= self._deadline:
                leave(
                    RUN_AGAIN,
                    f"No progress for {self.timeout:g} s (run.stall_timeout): a host has stalled, or a save is slow. "
                    + RESUME,
                )
