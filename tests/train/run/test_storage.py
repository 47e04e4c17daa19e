"""What a checkpoint costs a bucket, and what a failing bucket or disk costs a run."""

import collections
import errno
import math
import os

import jax
import orbax.checkpoint as ocp
import psutil
import pytest
from etils import epath

from data.storage.files import files_within
from model.formats import chunks, orbax, stored
from model.kernels import Kernels
from model.sharding import MESH_AXES, MeshShape
from model.weights import random_weight
from tests.buckets import on_stores, order_fault, retry_briefly
from tests.model.formats.support import assert_identical, read_all, tiny
from tests.model.support import mesh_of
from tests.train.run.test_damage import quietly
from tests.train.support import results, write_config
from train import api
from train.checkpoints import array_writer
from train.checkpoints.checkpoint import Checkpoints, Progress
from train.config.load import load_config
from train.hosts.cluster import Cluster
from train.inputs.architecture import stated_architecture
from train.inputs.trained_parts import workload_for
from train.objectives import Loss
from train.shapes import ParamState
from train.step import TrainStep
from train.workload import Layout


def objects_of(masters):
    """With each array's zarr.json."""
    layouts = map(array_writer.metadata, jax.tree.leaves(masters))
    grids = (zip(each["shape"], each["chunk_grid"]["configuration"]["chunk_shape"], strict=True) for each in layouts)
    return sum(1 + math.prod(math.ceil(size / part) for size, part in grid) for grid in grids)


def abstract_step(config, architecture, shape):
    mesh = jax.sharding.AbstractMesh(MeshShape(*shape).grid, MESH_AXES)
    return TrainStep(
        workload_for(config, architecture, None, "bfloat16", Loss()),
        Layout(MeshShape(*shape), 1, "full", "none", Kernels("splash"), 8),
        mesh,
    )


@pytest.mark.parametrize("mesh", [(1, 256, 1), (1, 32, 8), (4, 64, 1)])
def test_70b_on_256_chips_is_under_40000_objects(mesh):
    config = load_config("llama3_70b.yaml", {})
    print(count := objects_of(abstract_step(config, stated_architecture(config), mesh).shapes.masters))
    assert count < 20_000


@pytest.fixture
def as_a_large_model(monkeypatch):
    for name, size in {"SMALL_ARRAY_BYTES": 10_000, "OBJECT_BYTES": 40_000, "CHUNK_BYTES": 1024}.items():
        monkeypatch.setattr(chunks, name, size)


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_counted_objects_are_written_and_orbax_reads_them(
    in_bucket, as_a_large_model, eight_devices, config, tmp_path, request
):
    output = epath.Path(request.getfixturevalue("bucket") if in_bucket else tmp_path / "run")
    changes = {"output": str(output), "parallel.mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "run.steps": 1}
    api.train(config, changes)
    written = [name for name in files_within(output / "checkpoints/1") if "/c/" in name or "zarr.json" in name]
    assert len(written) == objects_of(abstract_step(load_config(config, {}), tiny(), (2, 2, 2)).shapes.masters)
    restored = ocp.PyTreeCheckpointHandler(use_zarr3=True).restore(output / "checkpoints/1/weights")
    exported = read_all(output / "hf")
    assert_identical({name: restored[name][: len(values)] for name, values in exported.items()}, exported)
    assert api.train(config, changes | {"parallel.mesh": {"data": 1, "fsdp": 8, "tensor": 1}, "run.steps": 2})


@pytest.mark.parametrize("layers", [2, 16], ids=["layers of many blocks", "many small layers"])
def test_an_export_reads_the_weights_once(layers, visible_devices, tmp_path, monkeypatch):
    architecture = tiny(layers=layers, hidden_size=256, mlp_size=4096 // layers * 2, vocab_size=1024)
    if layers == 2:  # a block is then an eighth of a layer, and 28 chunks, as in a 70B model
        monkeypatch.setattr(stored, "BLOCK_ELEMENTS", 140_000)
        monkeypatch.setattr(chunks, "SMALL_ARRAY_BYTES", 1 << 20)
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 20_000)
    weights = {name: random_weight(name, x, mesh_of(), "float32", 0) for name, x in architecture.weights.items()}
    orbax.describe(epath.Path(tmp_path / "files"), architecture, {}, "bfloat16")
    checkpoints = Checkpoints(epath.Path(tmp_path / "run"), 1, Cluster())
    checkpoints.save(
        {name: ParamState(x, {"mu": x}) for name, x in weights.items()}, Progress(step=1), tmp_path / "files"
    )
    checkpoints.wait()
    checkpoints.close()
    api.convert(tmp_path / "run", tmp_path / "imports", to="hf")
    before = psutil.Process().io_counters().read_chars
    api.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    print(share := (psutil.Process().io_counters().read_chars - before) / (4 * architecture.parameters))
    assert 1 <= share <= 1.2


class Resumption:
    """Restores a checkpoint, saves two, prunes and exports, in a bucket."""

    def __init__(self, config, bucket, folder):
        self.bucket, self.output = epath.Path(bucket), epath.Path(bucket) / "run"
        small = {"lora": {"rank": 2, "targets": ["up"]}, "run": {"steps": 3, "save_every": 1, "keep": 2}}
        small |= {"optimizer": {"learning_rate": 3e-3, "schedule": "constant", "warmup_steps": 0}}
        self.file = write_config(folder / "config.yaml", config | small | {"output": str(self.output)})
        assert quietly("--config", self.file, "run.steps=1", "export.formats=[]")[0] == 0
        self.start = {name: (self.output / name).read_bytes() for name in files_within(self.output)}
        order_fault(self.bucket)
        assert quietly("--config", self.file)[0] == 0
        self.requests, self.expected = order_fault(self.bucket), self.outcome()

    def outcome(self):
        exports = {
            name: (self.output / name).read_bytes()
            for name in files_within(self.output)
            if name.endswith(".safetensors")
        }
        # An export that was whole when the fault came is kept, before it is written again.
        for name in [name for name in exports if name.startswith("finished/")]:
            assert exports.pop(name) == exports[name.split("/", 2)[2]]
        assert len(exports) == 2
        return results(self.output), exports

    def check(self, status, first, count, **options):
        self.output.rmtree()
        for name, content in self.start.items():
            (self.output / name).write_bytes(content)
        order_fault(self.bucket, status, first, count, **options)
        ending, _, said = quietly("--config", self.file)
        failed = [request for request, fails in order_fault(self.bucket) if fails][:1]
        assert failed or "kind" not in options
        is_refused_at_once = status in (400, 403) and ending == 2 and "cannot be written" in said
        assert ending in (0, 75) or is_refused_at_once, (failed, said)
        (self.output / ".claim").unlink(missing_ok=True)  # its holder is this process, which lives on
        again, _, said_again = quietly("--config", self.file)
        assert again == 0 and "Resuming after update" in said + said_again, (failed, said, said_again)
        assert not [name for name in files_within(self.output / "checkpoints") if "damaged" in name], (failed, said)
        assert self.outcome() == self.expected, (failed, said, said_again)
        return ending


@pytest.fixture
def resumption(config, bucket, tmp_path, monkeypatch):
    retry_briefly(monkeypatch)
    yield Resumption(config, bucket, tmp_path)
    order_fault(bucket)


@pytest.mark.slow
def test_a_bucket_that_refuses_during_a_save_costs_nothing(resumption):
    assert resumption.check(403, int(0.6 * len(resumption.requests)), 10**6) == 75


@pytest.mark.slow
@on_stores("gs", "s3")
def test_a_failing_bucket_costs_nothing(resumption):
    total = len(resumption.requests)
    assert {resumption.check(status, total // 3, 1) for status in (429, 503)} == {0}  # retried
    assert {resumption.check(502, first, 10**6) for first in (0, 12)} == {75}
    assert {resumption.check(403, int(share * total), 10**6) for share in (0.1, 0.3, 0.9)} == {75}


@pytest.mark.slow
@on_stores("gs", "s3")
def test_requests_to_a_bucket_may_fail_in_turn(resumption):
    """Neither library retries a 403, and three in a row get past gcsfs's other ways to ask.

    There are about 950 requests, at 15 s each. PODTUNE_FAULT_STRIDE=1 fails every one, and 50+3 each 50th from the 3rd.
    """
    stride, _, start = os.environ.get("PODTUNE_FAULT_STRIDE", "100").partition("+")
    endings = [
        resumption.check(403, first, 3) for first in range(len(resumption.requests))[int(start or 0) :: int(stride)]
    ]
    print({ending: endings.count(ending) for ending in set(endings)}, "of", len(resumption.requests))
    assert 75 in endings


@pytest.mark.ci
@on_stores("s3")
def test_a_token_that_expires_while_arrays_are_read_or_written_costs_nothing(resumption):
    """S3 answers 400, which tensorstore reports as it does bytes that make no sense."""
    assert [resumption.check(400, 3, 10**6, kind=kind) for kind in ("GET array", "PUT array")] == [75, 75]


@pytest.mark.slow
@on_stores("s3")
@pytest.mark.parametrize("status", [500, 403])
def test_each_kind_of_request_to_s3_may_fail(status, resumption):
    kinds = collections.Counter(request.partition(" /")[0] for request, _ in resumption.requests)
    assert kinds.keys() >= {"HEAD", "GET", "PUT", "GET list-type", "POST delete", "GET array", "PUT array"}
    endings = {kind: resumption.check(status, count // 2, 10**6, kind=kind) for kind, count in kinds.items()}
    print(endings)
    assert endings["PUT array"] == endings["GET list-type"] == 75
    assert resumption.check(status, kinds["PUT"] // 2, 10**6, kind="PUT", late=1) == 75


@pytest.mark.slow
def test_a_bucket_that_hides_a_checkpoints_folder_from_orbax_is_tried_again(
    config, bucket, tmp_path, monkeypatch, command
):
    is_dir = type(epath.Path(bucket)).is_dir
    monkeypatch.setattr(type(epath.Path(bucket)), "is_dir", lambda path: path.name != "1" and is_dir(path))
    file = write_config(tmp_path / "config.yaml", config | {"output": bucket})
    assert "Path is not a directory" in command("--config", file, "run.steps=1", status=75).err


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_failed_prune_or_curve_is_a_warning(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(type(epath.Path(tmp_path)), "rmtree", failing(errno.EIO))
    monkeypatch.setattr("train.run.metrics.Events.log", failing(errno.ENOSPC))
    api.train(config, {"run.steps": 3, "run.save_every": 1, "run.keep": 1})
    said = capsys.readouterr().err
    assert "could not be removed" in said and said.count("gets no more curves") == 1 and "Finished" in said
    monkeypatch.undo()
    api.train(config, {"run.steps": 4, "run.save_every": 1, "run.keep": 1})
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["3", "4"]  # it finished with each


@pytest.mark.parametrize("writer", ["train.run.lock.write_whole", "data.rows.source.write_entry"])
def test_a_disk_that_is_full_at_start_up_is_a_passing_fault(writer, config, tmp_path, monkeypatch, command):
    monkeypatch.setattr(writer, failing(errno.ENOSPC))
    file = write_config(tmp_path / "config.yaml", config | {"cache": str(tmp_path / "cache")})
    assert "No space left" in command("--config", file, status=75).err


def test_a_mount_that_cannot_rename_folders_is_refused_at_once(config, tmp_path, monkeypatch, command):
    monkeypatch.setattr(os, "rename", failing(errno.EMFILE))
    said = command("--config", write_config(tmp_path / "config.yaml", config), status=2).err
    assert "gs:// address" in said and "Compiling" not in said
