"""The sample answers and the reference's scores, neither of which may cost a run."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath
from gcsfs.retry import HttpError

from tests.model.formats.support import read_json
from tests.train.support import chats
from train import api
from train.answers import samples
from train.answers.sampler import Sampler
from train.errors import Interrupted
from train.methods import reference_scores as references

RELEASED = Path(__file__).parent.with_name("version_1") / "run" / references.FILE
BUSY = HttpError({"code": 503, "message": "Busy"})
SHORT = list(chats(2))
LONG = [{"prompt": "a", "response": "A" * samples.NEW_TOKENS}]


def fail(*_):
    raise BUSY


@pytest.mark.ci
@pytest.mark.parametrize(
    ("held_out", "stopping", "warns"),
    [
        (SHORT, [], True),
        (LONG + SHORT, [], True),
        (SHORT, [1], False),
        (LONG, [], False),
        ([{"text": "ab"}], [], False),
    ],
    ids=["none stops", "one is long", "one stops", "long answers", "plain text"],
)
def test_answers_that_never_stop_are_warned_of(held_out, stopping, warns, config, monkeypatch, capsys):
    def extend(self, sampling, answers, progress):
        for index, answer in enumerate(answers):
            answer.ids = [self.stop_ids[0]] if index in stopping else [ord("A")] * answer.limit

    monkeypatch.setattr(Sampler, "extend", extend)
    api.train(config, {"log.samples": 2, "run.steps": 1}, eval_data=held_out)
    assert capsys.readouterr().err.count("No sample answer stopped") == warns


@pytest.mark.ci
@pytest.mark.parametrize("content", [b'{"version": 1, "samples": [{"pro', b'{"samples": [3]}', b"\xff", None])
def test_damaged_or_unwritable_samples_do_not_block_the_export(content, config, tmp_path, stop_at, monkeypatch, capsys):
    changes, run = {"log.samples": 2, "run.steps": 2}, tmp_path / "run"
    stop_at(1)
    with pytest.raises(Interrupted):
        api.train(config, changes, eval_data=SHORT)
    assert "damaged" not in capsys.readouterr().err
    if content:
        (run / samples.FILE).write_bytes(content)
    else:
        monkeypatch.setattr(samples, "write_whole", fail)
    api.train(config, changes, eval_data=SHORT)
    assert "damaged" in capsys.readouterr().err
    assert (run / "hf/config.json").exists()
    assert ("after" in read_json(run / samples.FILE)["samples"][0]) == bool(content)


def scores(fingerprint, values=None):
    return SimpleNamespace(rows=SimpleNamespace(examples=SimpleNamespace(fingerprint=fingerprint)), values=values)


def damaged_copies(content):
    random = np.random.default_rng(0)
    for place, byte in enumerate(content):
        yield content[:place]
        yield content[:place] + bytes([byte ^ 1 << random.integers(8)]) + content[place + 1 :]


@pytest.mark.ci
def test_any_damage_to_the_references_is_named(tmp_path, caplog):
    output, values = epath.Path(tmp_path), np.arange(6, dtype=np.float32).reshape(3, 2)
    references.write_references(output, [scores("data", values)], "model")
    content, found = (output / references.FILE).read_bytes(), scores("data")
    np.testing.assert_array_equal(np.load(io.BytesIO(content))["data"], values)
    caplog.set_level("INFO", references.__name__)
    for count, damaged in enumerate(damaged_copies(content), 1):
        (output / references.FILE).write_bytes(damaged)
        assert not references.read_references(output, [found], "model")
        assert found.values is None
        assert len(caplog.messages) == count and "reference.npz is damaged" in caplog.messages[-1]
    (output / references.FILE).write_bytes(content)
    references.read_references(output, [found], "model")
    np.testing.assert_array_equal(found.values, values)


def test_damage_to_the_first_releases_references_never_gives_wrong_scores(tmp_path):
    name, values = next((name, values) for name, values in np.load(RELEASED).items() if values.ndim == 2)
    for damaged in damaged_copies(RELEASED.read_bytes()):
        (tmp_path / references.FILE).write_bytes(damaged)
        references.read_references(epath.Path(tmp_path), [found := scores(name)], None)
        assert found.values is None or found.values.tobytes() == values.tobytes()


def test_an_unreachable_bucket_is_not_damage_to_the_references(tmp_path, monkeypatch):
    monkeypatch.setattr(type(epath.Path(tmp_path)), "read_bytes", fail)
    with pytest.raises(HttpError):
        references.read_references(epath.Path(tmp_path), [], None)
