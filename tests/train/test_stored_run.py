"""A run that version 1 of the formats stored. Never write the sample again: later versions must open it as it is."""

import shutil
from pathlib import Path

import pytest

from tests.formats.support import read_json
from tests.train.support import column
from train import api


@pytest.mark.parametrize("file", ["config.yaml", "run/config.yaml"])
def test_it_resumes_as_the_unbroken_run_went_on(file, visible_devices, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy"))
    lines = api.train(file, {"run.steps": 5, "export.formats": ["hf"], "cache": "auto"})
    said = capsys.readouterr().err
    assert "Resuming after update 2" in said
    assert "Scoring 4 rows" in said  # of 10; the others' scores are stored
    assert "before:" in said
    assert column(lines, "loss") == pytest.approx(read_json(Path("unbroken_losses.json")), abs=1e-5)
