"""A process's share of its machine: GPUs, memory, and the extra that suits the driver. No GPU is involved."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import psutil
import pytest

from tests.emulators import free_port
from tests.train.support import environment
from train.errors import ConfigError
from train.hosts import process
from train.hosts.launch import gpu_share
from train.hosts.machine import cuda_remedy, extra_for_accelerator, memory_limits, memory_share, nvidia_driver

MIB = 2**20


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("seen", "shares"),
    [
        ("abcd efgh", [[0, 1, 2, 3]] * 2),
        ("a b c d", [[0]] * 4),
        ("abcd abcd", [[0, 1], [2, 3]]),
        ("ab cd ab cd", [[0], [0], [1], [1]]),
        ("ab ba", [[0], [0]]),
        ("ab ab c", [[0], [1], [0]]),
        (" ", [[], []]),
    ],
)
def test_every_gpu_gets_one_process(seen, shares):
    seen = [list(gpus) for gpus in seen.split(" ")]
    assert [gpu_share(seen, rank) for rank in range(len(seen))] == shares


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        ("abcd abcd abcd", "3 processes.* 4 cannot be divided"),
        ("a a", "1 cannot be divided"),
        ("ab bc", "only part"),
        ("ab c", "process 1 has 1 and process 0 has 2"),
        ("ab ", "process 1 has 0"),
    ],
)
def test_gpus_that_cannot_be_shared_out_are_refused_on_every_process(seen, message):
    seen = [list(gpus) for gpus in seen.split(" ")]
    for rank in range(len(seen)):
        with pytest.raises(ConfigError, match=message):
            gpu_share(seen, rank)


STAND_IN_DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = strlen(getenv("GPUS")); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[15] = getenv("GPUS")[device]; return 0; }
"""
JOIN = """
import json, os, sys, jax
from train.hosts import cluster
from train.hosts import process
process.configure_process()
cluster.join(sys.argv[1], None, None)
gpus = jax.config.read("jax_cuda_visible_devices")
jax.config.update("jax_platforms", "cpu")
print(json.dumps([gpus, process.start_devices()[1] / 2**30, os.environ[process.PINNED_LIMIT]]))
"""


@pytest.mark.ci
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the stand-in driver is compiled")
@pytest.mark.parametrize(("seen", "taken"), [(["a", "b"], ["0", "0"]), (["abcd", "abcd"], ["0,1", "2,3"])])
def test_slurm_tasks_share_the_gpus_and_the_memory_of_their_node(seen, taken, tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=STAND_IN_DRIVER, text=True, check=True)
    address = f"127.0.0.1:{free_port()}"
    job = environment(JAX_PLATFORMS="", LD_LIBRARY_PATH=str(tmp_path), JAX_COORDINATOR_BIND_ADDRESS=address)
    job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    job.pop(process.PINNED_LIMIT, None)
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", JOIN, address],
            env=job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "GPUS": gpus},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, gpus in enumerate(seen)
    ]
    try:
        found = [json.loads(task.communicate(timeout=120)[0].splitlines()[-1]) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    half = min(memory_limits().values()) / 2**31
    pinned = max(1, int(0.9 * half / len(taken[0].split(","))))  # XLA applies the limit to each GPU
    assert found == [[gpus, pytest.approx(half), str(pinned)] for gpus in taken]


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/job/step/task", {"job/memory.max": 64 * MIB, "job/step/memory.max": 99 * MIB, "memory.max": "max\n"}),
        ("0::/", {"memory.max": 64 * MIB}),
        ("4:memory:/job/task\n0::/", {"memory/job/memory.limit_in_bytes": 64 * MIB}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 64 * MIB}),
    ],
)
def test_the_tightest_cgroup_above_a_process_limits_it(cgroup, files, tmp_path):
    assert list(memory_limits(tmp_path).values()) == [psutil.virtual_memory().total]
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert min(memory_limits(write_files(tmp_path, {"proc/self/cgroup": cgroup})).values()) == 64 * MIB


def test_a_limit_is_split_only_among_the_processes_under_it():
    job, containers = [{"a": 800, "job": 200}] * 2, [{"b": 800, "one": 300}, {"b": 800, "other": 500}]
    everyone = [*job, *containers, {"c": 800}]
    assert [memory_share(own, everyone) for own in everyone] == [100, 100, 300, 400, 800]


@pytest.mark.parametrize(
    ("module", "driver", "extra"),
    [("x86_64 Kernel Module", "535.216.03", "cuda12"), ("Open Kernel Module for x86_64", "580.95.05", "cuda")],
)
def test_the_driver_chooses_the_extra(module, driver, extra, tmp_path):
    version = f"NVRM version: NVIDIA UNIX {module}  {driver}  Release Build\nGCC version:  gcc version 12.3.0"
    write_files(tmp_path, {"dev/nvidiactl": "", "proc/driver/nvidia/version": version})
    assert (nvidia_driver(tmp_path), extra_for_accelerator(tmp_path)) == (driver, extra)


@pytest.mark.parametrize(
    ("driver", "installed", "advice"),
    [
        ("550.54", "cuda", r"needs 580.*'\.\[cuda12\]'.*new environment"),
        ("550.54", None, r"'\.\[cuda12\]'"),
        ("580.95", None, r"'\.\[cuda\]'"),
        ("470.82", "cuda12", "too old.*525"),
        ("580.95", "cuda12", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_missing_gpu_is_explained_by_the_driver_and_the_extra(driver, installed, advice):
    assert re.search(f"{driver}.*{advice}", cuda_remedy(driver, installed))


@pytest.mark.parametrize(("platform", "processes", "cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 4, True)])
def test_only_several_gpu_processes_go_without_the_compilation_cache(platform, processes, cached, monkeypatch):
    monkeypatch.setattr(process, "_devices", lambda: [SimpleNamespace(platform=platform)])
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    try:
        process.start_devices()
        assert jax.config.jax_enable_compilation_cache == cached
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
