"""Start-up and saves under the watchdog, with real processes on loopback. Host 1 is made slow or stuck."""

import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from tests.emulators import free_port
from tests.train.support import ROOT, Hosts, environment, write_config
from train.hosts.watchdog import WorkMeter

TIMEOUT = 5
# Python imports this as each host starts.
SITE = """
import asyncio, os, pkgutil, sys, time

def sleep():
    time.sleep(600)

def spin(seconds=600):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass

def compute():
    spin({slow})

def download():
    with open(os.devnull, "wb", buffering=0) as file:
        for _ in range({slow} * 10):
            file.write(bytes(30_000))
            time.sleep(0.1)

def upload_slowly(objects):
    # Each object takes a while, in which the process neither writes to a file nor touches new memory.
    from train.checkpoints import array_writer
    array_writer.WRITES_IN_FLIGHT = 1
    enter = asyncio.Semaphore.__aenter__
    async def enter_slowly(self):
        await enter(self)
        await asyncio.sleep({slow} / objects)
    asyncio.Semaphore.__aenter__ = enter_slowly
    # The objects are a few kB. These count as a large model's would.
    note = array_writer.note_bytes_sent
    array_writer.note_bytes_sent = lambda count: note(1000 * count)

def delay(name, work):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, attribute)
    setattr(owner, attribute, lambda *given, **named: (work(), original(*given, **named))[1])

if sys.orig_argv[-2:] == ["--process-id", "1"]:
    for name, work in {delays}.items():
        upload_slowly(work) if name == "objects" else delay(name, globals()[work])
"""


@pytest.fixture
def hosts(settings, tmp_path):
    def start(delays, *more):
        (tmp_path / "sitecustomize.py").write_text(SITE.format(delays=delays, slow=2 * TIMEOUT))
        file = write_config(tmp_path / "config.yaml", settings)
        arguments = ["--config", file, "output=run", "run.steps=2", f"run.stall_timeout={TIMEOUT}s", *more]
        # GLIBC_TUNABLES spares the hosts a restart, which would import everything twice.
        return Hosts(2, tmp_path, *arguments, PYTHONPATH=f"{tmp_path}:{ROOT}", GLIBC_TUNABLES="")

    return start


@pytest.mark.ci
@pytest.mark.parametrize(
    ("delays", "stage"),
    [
        ({"train.plan.runtime.Runtime.plan": "sleep"}, "checking the kernels and compiling"),
        ({"train.loading.starting_masters": "spin"}, "loading the weights"),
    ],
)
def test_a_hang_at_start_up_ends_every_host_and_is_named(delays, stage, hosts):
    with hosts(delays) as started:
        assert started.statuses(120) == [75, 75], started.said()
        assert f"(run.stall_timeout) while {stage}." in started.said(1)
        assert f"while {stage}." in started.said(0) or "Contact with another host was lost" in started.said(0)


@pytest.mark.ci
def test_slow_work_on_one_host_is_waited_for(hosts):
    hosts({"train.run.opening.prepare_inputs": "compute", "train.loading.Learner": "download"}).finish()


@pytest.mark.ci
def test_saves_that_outlast_the_timeout_are_waited_for(hosts, tmp_path):
    """The second save waits for the first, and the run's end for the second. Host 1 writes about 20 objects of each."""
    started = hosts({"objects": 12}, "run.save_every=1", "parallel.mesh.fsdp=2").finish()
    checkpoints = sorted((tmp_path / "run/checkpoints").glob("[12]/commit_success.txt"))
    assert checkpoints[1].stat().st_mtime - checkpoints[0].stat().st_mtime > 2 * TIMEOUT, started.said()


@pytest.mark.ci
def test_a_save_that_moves_nothing_ends_every_host(hosts):
    with hosts({"objects": 0.01}, "parallel.mesh.fsdp=2") as started:
        assert started.statuses(120) == [75, 75], started.said()
        assert "(run.stall_timeout) while saving." in started.said(1)


EXCHANGE = """
import sys
from train.hosts import cluster
cluster.join(sys.argv[1], 2, int(sys.argv[2]))
for number in range(50):
    assert cluster.exchange(number * cluster.rank()) == [0, number]
print(len(cluster.store().key_value_dir_get("podtune")))
"""


@pytest.mark.ci
def test_the_coordinator_keeps_only_the_latest_exchanges():
    address = f"127.0.0.1:{free_port()}"
    variables = environment(JAX_COORDINATOR_BIND_ADDRESS=address)
    command = [sys.executable, "-c", EXCHANGE, address]
    both = [subprocess.Popen([*command, rank], env=variables, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        assert all(2 <= int(each.communicate(timeout=120)[0].splitlines()[-1]) <= 3 for each in both)
    finally:
        for each in both:
            each.kill()


def test_cpu_time_is_work_only_while_jax_compiles(monkeypatch):
    monkeypatch.setattr(WorkMeter, "_counters", lambda _: [0, 0, time.process_time()])
    readings = []

    def traced(number):
        readings.append(meter.read())
        return -number

    with WorkMeter(on_cpu=False) as meter:
        jax.jit(traced)(np.float32(1))
        assert readings[0] > 0
        assert meter.read() == 0
