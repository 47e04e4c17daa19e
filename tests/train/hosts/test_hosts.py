"""Real processes on loopback, with CPU collectives."""

import re
import shutil
import signal
import time

import pytest
from etils import epath

from benchmarks.soak import soak
from data.storage.files import file_names
from model.formats.orbax import complete_steps
from tests.buckets import on_stores
from tests.train.support import Hosts, assert_close_runs, chats, column, metrics, write_config, write_lines
from train.errors import ConfigError
from train.hosts.launch import launch_settings

STEPS = 60


@pytest.fixture(scope="module")
def arguments(settings, inputs, tmp_path_factory):
    """Five rows an update and three to evaluate, so that some hosts have none."""
    file = write_config(tmp_path_factory.mktemp("hosts") / "config.yaml", settings)
    changes = [f"data.eval={inputs / 'eval.jsonl'}", "batch.global_rows=5", f"run.steps={STEPS}", "run.save_every=7"]
    return [
        "--config",
        file,
        *changes,
        "run.eval_every=20",
        "parallel.mesh={data: 1, tensor: 1}",
        "optimizer.learning_rate=3e-4",
    ]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one host")
    Hosts(1, folder, *arguments, "output=run").finish()
    return folder / "run"


def reached(output, step):
    return lambda: len(column(metrics(output), "loss")) >= step


@pytest.mark.ci
def test_a_run_survives_a_kill_on_two_hosts_a_signal_on_one_and_ends_on_four(arguments, unbroken, tmp_path):
    with Hosts(2, tmp_path, *arguments, "output=run") as hosts:
        hosts.until(reached(tmp_path / "run", 17))
        hosts.processes[1].kill()
        assert hosts.statuses(120) == [75, -signal.SIGKILL]
        assert "Run the same command again" in hosts.said()
    with Hosts(1, tmp_path, *arguments, "output=run") as hosts:
        hosts.until(lambda: "Resuming" in hosts.said())
        hosts.until(reached(tmp_path / "run", 30))
        hosts.processes[0].terminate()
        assert hosts.statuses() == [75]
    hosts = Hosts(4, tmp_path, *arguments, "output=run").finish()
    assert re.search(r"Resuming after update [345]\d\.", hosts.said())
    assert "Model:" not in hosts.said(3)
    assert_close_runs(tmp_path / "run", unbroken)


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)])
def test_any_number_of_hosts_gives_the_same_run(count, arguments, unbroken, tmp_path):
    Hosts(count, tmp_path, *arguments, "output=run", "log.samples=2").finish()
    assert_close_runs(tmp_path / "run", unbroken)


@pytest.mark.ci
def test_ctrl_c_on_one_host_saves_on_all_and_fresh_hosts_resume_from_the_bucket(
    arguments, unbroken, inputs, bucket, tmp_path
):
    for file in [*(inputs / "base").iterdir(), inputs / "train.jsonl"]:
        (epath.Path(bucket) / file.relative_to(inputs)).write_bytes(file.read_bytes())
    remote = [
        f"output={bucket}/run",
        f"model.source={bucket}/base",
        f"data.train={bucket}/train.jsonl",
        "run.save_every=never",
    ]
    with Hosts(2, tmp_path, *arguments, *remote, "cache=first") as hosts:
        hosts.until(lambda: "step 1/" in hosts.said())
        hosts.processes[1].send_signal(signal.SIGINT)
        assert hosts.statuses() == [75, 75], hosts.said()
    for file in (epath.Path(bucket) / "base").glob("*.safetensors"):
        file.unlink()
    hosts = Hosts(2, tmp_path, *arguments, *remote, "cache=second", JAX_DEBUG_LOG_MODULES="jax._src.compiler").finish()
    assert "Resuming after update" in hosts.said()
    assert "cache hit for 'jit__accumulate'" in hosts.said()
    assert_close_runs(f"{bucket}/run", unbroken)


@pytest.mark.ci
@on_stores("s3")
def test_two_hosts_are_killed_during_a_save_and_one_resumes_from_the_bucket(
    arguments, unbroken, inputs, bucket, tmp_path
):
    for file in [*(inputs / "base").iterdir(), inputs / "train.jsonl"]:
        (epath.Path(bucket) / file.relative_to(inputs)).write_bytes(file.read_bytes())
    remote = [f"output={bucket}/run", f"model.source={bucket}/base", f"data.train={bucket}/train.jsonl"]
    remote += ["run.save_every=20"]
    with Hosts(2, tmp_path, *arguments, *remote, "cache=first") as hosts:
        hosts.until(lambda: time.sleep(0.1) or epath.Path(bucket, "run/checkpoints/40/weights").exists())
    assert hosts.statuses() == [-signal.SIGKILL] * 2
    assert complete_steps(epath.Path(bucket, "run/checkpoints")) == [20]
    assert "Resuming after update 20." in Hosts(1, tmp_path, *arguments, *remote, "cache=second").finish().said()
    assert_close_runs(f"{bucket}/run", unbroken)
    assert file_names(epath.Path(bucket, "run/checkpoints")) == ["20", "40", "60"]


@pytest.mark.ci
def test_a_stalled_host_ends_the_others(arguments, tmp_path):
    with Hosts(2, tmp_path, *arguments, "output=run", "run.stall_timeout=15s", "run.steps=100000") as hosts:
        hosts.until(reached(tmp_path / "run", 2))
        hosts.processes[1].send_signal(signal.SIGSTOP)
        assert hosts.processes[0].wait(30) == 75
        assert "run.stall_timeout" in hosts.said()


@pytest.mark.slow
def test_a_killed_coordinator_ends_the_others(arguments, tmp_path):
    with Hosts(2, tmp_path, *arguments, "output=run", "run.steps=100000") as hosts:
        hosts.until(reached(tmp_path / "run", 2))
        hosts.processes[0].kill()
        assert hosts.processes[1].wait(120) != 0


@pytest.mark.slow
def test_a_slow_host_is_waited_for_at_the_end(arguments, tmp_path):
    with Hosts(2, tmp_path, *arguments, "output=run") as hosts:
        hosts.until(lambda: (tmp_path / f"run/checkpoints/{STEPS}").exists())
        hosts.processes[1].send_signal(signal.SIGSTOP)
        time.sleep(10)
        hosts.processes[1].send_signal(signal.SIGCONT)
        assert hosts.statuses() == [0, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param("disk", "shared storage", marks=pytest.mark.ci),
        pytest.param("setting", "differ in: seed", marks=pytest.mark.slow),
        pytest.param("data", "differ in: data", marks=pytest.mark.slow),
        pytest.param("row", "On host 1: ", marks=pytest.mark.slow),
    ],
)
def test_hosts_that_disagree_all_say_so_before_compiling(fault, message, arguments, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    folders[0].mkdir()
    write_lines(folders[0] / "own.jsonl", chats(20))
    shutil.copytree(*folders)
    if fault in ("data", "row"):
        write_lines(folders[1] / "own.jsonl", [*chats(20), *(chats(1) if fault == "data" else [{"messages": 3}])])
    output = "run" if fault == "disk" else tmp_path / "run"
    each = {1: ["seed=1"]} if fault == "setting" else None
    with Hosts(
        2, tmp_path, *arguments, f"output={output}", "data.train=own.jsonl", each=each, folders=folders
    ) as hosts:
        assert hosts.statuses() == [2, 2], hosts.said()
        assert message in hosts.said(0) and message in hosts.said(1)
        assert "Compiling" not in hosts.said()


@pytest.mark.parametrize(
    ("variables", "method"),
    [
        ({}, "alone"),
        ({"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1"}, "alone"),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "alone"),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ML_PLATFORM": "JAX"}, "alone"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_WORKER_HOSTNAMES": "a"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "slurm"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "x"}, "ompi"),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "0"}, None),
    ],
)
def test_only_an_environment_that_names_several_hosts_starts_a_cluster(variables, method):
    found = launch_settings(variables, None, None, None)
    assert ("alone" if found is None else found.get("cluster_detection_method")) == method


def test_mpi_gives_the_ranks_and_the_user_the_coordinator():
    variables = {"PMI_SIZE": "4", "PMI_RANK": "3"}
    found = launch_settings(variables, "127.0.0.1:9", None, None)
    assert (found["num_processes"], found["process_id"]) == (4, 3)
    with pytest.raises(ConfigError, match="--coordinator"):
        launch_settings(variables, None, None, None)
    assert launch_settings(variables | {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:9"}, None, None, None) == found


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:", ":9", "127.0.0.1:70000"])
def test_a_coordinator_needs_a_host_and_a_port(address):
    with pytest.raises(ConfigError, match="is not HOST:PORT"):
        launch_settings({}, address, 2, 0)


@pytest.mark.slow
def test_a_few_kills_at_random_moments_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    assert soak(3, 0, tmp_path, {"disk": str(tmp_path)}, ["full"]).total() >= 3
