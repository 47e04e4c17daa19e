"""Runs on S3, against moto. test_storage.py has the faults during a run."""

import json
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from data.storage.files import file_names, file_system, write_whole
from model.formats import chunks, kept
from model.formats.orbax import complete_steps
from tests.buckets import on_stores, order_fault, retry_briefly
from tests.train.support import write_config
from train.checkpoints.checkpoint import Checkpoints, Progress
from train.errors import ConfigError, is_transient
from train.hosts.cluster import Cluster
from train.inputs.classifier import named_classifier
from train.run import lock
from train.shapes import ParamState

pytestmark = on_stores("s3")


@pytest.fixture
def output(bucket, monkeypatch):
    retry_briefly(monkeypatch)
    yield epath.Path(bucket)
    order_fault(bucket)


@pytest.mark.ci
def test_a_checkpoint_of_over_1000_objects_is_listed_and_pruned_whole(output, tmp_path, monkeypatch):
    def save(step, rows):
        masters = {"table": ParamState(jnp.arange(rows, dtype=jnp.float32), {})}
        checkpoints.save(masters, Progress(step=step), tmp_path)
        checkpoints.wait()
        return masters

    monkeypatch.setattr(chunks, "OBJECT_BYTES", 4)
    checkpoints = Checkpoints(output, 1, Cluster())
    masters = save(1, 1030)
    assert len(file_names(output / "checkpoints/1/weights/table/c")) == 1030
    assert not [request for request, _ in order_fault(output) if "copy" in request]  # as a commit by renaming would
    np.testing.assert_array_equal(checkpoints.restore(masters, [1])[0]["table"].weight, np.arange(1030))
    save(2, 2)
    checkpoints.close()
    assert complete_steps(output / "checkpoints") == [2]
    assert not file_system(output)[0].find(str(output / "checkpoints/1"))


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["HEAD", "GET", "GET list-type", "PUT", "POST delete"])
def test_two_runs_never_hold_one_lock_whichever_request_fails(kind, output, monkeypatch):
    """Each thread is a machine of its own. A request that fails is carried out, as if its reply were lost."""
    monkeypatch.setattr(lock, "_machine", lambda: threading.current_thread().name)
    monkeypatch.setattr(lock, "say", lambda _: None)
    monkeypatch.setattr(lock, "REFRESH_SECONDS", 0.2)
    monkeypatch.setattr(lock, "STALE_SECONDS", 5)
    holders, outcomes = [], []

    def start(folder):
        try:
            with lock.locked(folder):
                holders.append(True)
                time.sleep(0.5)
                outcomes.append(len(holders))
                holders.pop()
        except Exception as error:
            outcomes.append(0 if isinstance(error, ConfigError) or is_transient(error) else error)

    for first in (0, 2):
        order_fault(output, 403, first, 1, kind=kind, late=1)
        threads = [threading.Thread(target=start, args=[output / str(first)]) for _ in range(3)]
        for each in threads:
            each.start()
        for each in threads:
            each.join()
        assert any(fails for _, fails in order_fault(output))
    assert len(outcomes) == 6 and set(outcomes) == {0, 1}, outcomes


def test_a_process_does_not_wait_for_its_own_attempt_that_failed(output, monkeypatch):
    order_fault(output, 403, 0, 1, kind="POST delete")
    with pytest.raises(ConfigError), lock.locked(output):
        pass
    (output / lock.FILE).unlink()
    assert [name for name in file_names(output) if name.startswith(lock.INTENT)]
    monkeypatch.setattr(lock.random, "uniform", lambda *_: pytest.fail("It waits for itself."))
    with lock.locked(output) as owner:
        assert lock.read_lock(output)["owner"] == owner


def test_a_run_that_was_taken_over_leaves_the_others_lock(output):
    with lock.locked(output):
        write_whole(output / lock.FILE, json.dumps(lock.read_lock(output) | {"owner": "another"}))
    assert lock.read_lock(output)["owner"] == "another"


def test_a_bucket_that_cannot_be_used_is_refused_before_any_work(output, config, command, tmp_path):
    file = write_config(tmp_path / "config.yaml", config | {"output": str(output)})
    for setting in ("output", "shards", "data.train", "model.source"):
        said = command("--config", file, f"{setting}=s3://absent/folder", status=2).err
        assert "s3://absent/folder" in said and "no such bucket" in said and "Compiling" not in said
    assert "no such bucket" in command("check", "--folder", "s3://absent", status=2).err
    for kind, remedy in {"PUT": "may list, read, write and delete", "GET array": "export-credentials"}.items():
        order_fault(output, 403, 0, 10**6, kind=kind)
        assert remedy in command("--config", file, status=2).err


def test_an_export_with_other_weights_of_the_same_size_is_kept_apart(output):
    write_whole(output / "hf/config.json", "{}")
    copies = []
    for weights in ("first", "other"):
        write_whole(output / "hf/model.safetensors", weights)
        copies.append(kept.keep(output / "hf"))
    assert [(copy / "model.safetensors").read_text() for copy in copies] == ["first", "other"]


def test_a_score_may_name_a_classifier_in_a_bucket(bucket):
    assert named_classifier(f"{bucket}/judge") == (f"{bucket}/judge", None)
    assert named_classifier(f"{bucket}/mood:happy") == (f"{bucket}/mood", "happy")
