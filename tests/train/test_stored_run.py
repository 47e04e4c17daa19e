"""A run in each version of the formats. Never write a sample again: later versions must open it as it is."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.model.formats.support import read_json, stored_tensors
from tests.train.support import column
from train import api


@pytest.mark.ci
@pytest.mark.parametrize(("version", "unscored"), [("version_1", 4), ("version_2", 6)])
@pytest.mark.parametrize("file", ["config.yaml", "run/config.yaml"])
def test_it_resumes_as_the_unbroken_run_went_on(
    file, version, unscored, visible_devices, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path / "copy"))
    lines = api.train(file, {"run.steps": 5, "export.formats": ["hf"], "cache": "auto"})
    said = capsys.readouterr().err
    assert "Resuming after update 2" in said
    assert f"Scoring {unscored} rows" in said  # of 10; the others' scores are stored
    assert "before:" in said
    assert column(lines, "loss") == pytest.approx(read_json(Path("unbroken_losses.json")), abs=1e-5)


def test_a_checkpoint_of_version_2_is_exported_with_the_same_offsets_and_facts(tmp_path):
    api.convert(Path(__file__).with_name("version_2") / "run", tmp_path / "hf", to="hf", dtype="bfloat16")
    tensors = stored_tensors(tmp_path / "hf")
    values = b"".join(tensors[name].astype("float32").tobytes() for name in sorted(tensors))
    assert hashlib.sha256(values).hexdigest()[:16] == "e94bc0f77bd56513"
    assert "| training | 10 | 960 | 170 |" in (tmp_path / "hf/README.md").read_text()


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(
            path, id=f"{path.parent.name}/{path.name}", marks=[] if path.name.startswith("full") else pytest.mark.ci
        )
        for path in sorted(Path(__file__).parent.glob("version_*/*.tar.xz"))
    ],
)
def test_each_kind_of_run_resumes_with_its_own_losses(sample, visible_devices, tmp_path, monkeypatch, capsys):
    """Each was stopped after update 2. Some have data that today's rules would refuse or split otherwise."""
    with tarfile.open(sample) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    api.train("config.yaml", {"cache": "auto"})
    assert "already finished" in capsys.readouterr().err
    lines = api.train("config.yaml", {"run.steps": 5, "cache": "auto"})
    assert "Resuming after update 2" in capsys.readouterr().err
    unbroken = read_json(Path("unbroken.json"))
    for name in ("loss", "grad_norm", "reward"):
        assert column(lines, name) == pytest.approx(column(unbroken, name), rel=1e-4, abs=1e-6)
    assert column(lines, "eval_loss")[-1:] == pytest.approx(column(unbroken, "eval_loss"), rel=1e-4)
