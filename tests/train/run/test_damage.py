"""Whatever one byte or cut does to a run's folder or token cache, a command gives the right result or names it."""

import contextlib
import io
import json
import os
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from model.errors import ModelError
from model.formats import chunks
from tests.model.formats.support import assert_identical, edit_json, read_all
from tests.train.support import pairs, results, write_config, write_lines
from train import api
from train.cli import run_command
from train.errors import ConfigError


def flip(path, place=0.5, bits=0x40):
    content = bytearray(path.read_bytes())
    content[int(place * (len(content) - 1))] ^= bits
    path.write_bytes(content)


def quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as said:
        status = run_command(list(map(str, arguments)))
    return status, printed.getvalue(), said.getvalue()


class Scene:
    """A run of four updates, which `resume` extends to six."""

    def __init__(self, folder, config):
        self.live, self.whole, self.run = folder / "live", folder / "whole", folder / "live/run"
        config |= {"output": str(self.run), "cache": str(self.live / "cache"), "run": {"save_every": 2, "steps": 4}}
        self.file = write_config(folder / "config.yaml", config)
        assert quietly("--config", self.file)[0] == 0
        shutil.copytree(self.live, self.whole, ignore=shutil.ignore_patterns("programs"))
        self.is_whole = False
        every = (
            path.relative_to(self.whole) for path in self.whole.rglob("*") if path.is_file() and path.stat().st_size
        )
        self.files = sorted(every)
        self.expected = {name: command()[1] for name, command in self.commands().items()}

    def _folder(self, outcome, folder):
        return outcome, outcome[0] or {path.name: path.read_bytes() for path in folder.iterdir()}

    def commands(self):
        """Each gives its outcome and its result."""

        def convert():
            outcome = quietly("convert", self.run, self.live / "hf", "--to", "hf", "--overwrite")
            return self._folder(outcome, self.live / "hf")

        def printing(*arguments):
            return lambda: (outcome := quietly(*arguments, "--json"), outcome[1])

        def training(steps):
            def train():
                outcome, exported = self._folder(quietly("--config", self.file, f"run.steps={steps}"), self.run / "hf")
                return outcome, outcome[0] or (exported, results(self.run))

            return train

        return {
            "convert": convert,
            "generate": printing("generate", self.run, "--prompt", "abc", "--max-new-tokens", 3, "--dtype", "float32"),
            "eval": printing("eval", "--config", self.file, f"model.source={self.run}"),
            "finished": training(4),
            "resume": training(6),
        }

    def check(self, file, place, bits, names=None):
        """No bits cut the file at that place."""
        for folder in () if self.is_whole else ("run", "cache/tokens"):
            shutil.rmtree(self.live / folder)
            shutil.copytree(self.whole / folder, self.live / folder)
        self.is_whole = False
        if bits:
            flip(self.live / file, place, bits)
        else:
            os.truncate(self.live / file, int(place * ((self.live / file).stat().st_size - 1)))
        for name, command in self.commands().items():
            if names is None or name in names:
                (status, _, said), result = command()
                assert "Traceback" not in said and status in (0, 2), (name, file, said)
                # A command that goes on may only differ in a side file, or by starting from an earlier checkpoint.
                assert result == self.expected[name] or "damaged" in said, (name, file, said)
                if status == 0 and name != "finished" and "Resuming after update 2" not in said:
                    assert result == self.expected[name], (name, file, said)
        if names == ["convert"]:  # which changes nothing
            shutil.copy(self.whole / file, self.live / file)
            self.is_whole = True


@pytest.fixture(scope="module", params=["full", "lora dpo"])
def scene(request, settings, inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    config = settings | {"data": settings["data"] | {"eval": str(inputs / "eval.jsonl")}, "log": {"samples": 1}}
    if request.param != "full":
        data = {"train": write_lines(folder / "pairs.jsonl", pairs(20)), "eval": 0.2}
        config |= {"data": data, "objective": "dpo", "lora": {"rank": 2, "targets": ["up"]}}
    with pytest.MonkeyPatch.context() as patch:
        # The tables are then stored as a large model's weights are, and the others as a small one's.
        patch.setattr(chunks, "SMALL_ARRAY_BYTES", 20_000)
        patch.setattr(chunks, "CHUNK_BYTES", 8192)
        yield Scene(folder, config)


def seeded(examples):
    return hypothesis.settings(max_examples=examples, derandomize=True, deadline=None, phases=["generate"])


def damage_to(files):
    """Arrays are most of the files, so a kind of file is drawn first."""
    kinds = {}
    for file in files:
        kinds.setdefault("array" if file.name.isdecimal() else file.name.partition(".out.")[0], []).append(file)
    file = st.sampled_from(list(kinds.values())).flatmap(st.sampled_from)
    return st.tuples(
        file, st.integers(0, 10**6).map(lambda n: n * 0.618034 % 1), st.sampled_from([1, 2, 0, 0x40, 0xFF])
    )


@pytest.mark.slow
@seeded(int(os.environ.get("PODTUNE_DAMAGE_EXAMPLES", 8)))
@hypothesis.given(st.data())
def test_every_command_gives_the_undamaged_result_or_names_the_damage(scene, data):
    scene.check(*data.draw(damage_to(scene.files)))


@seeded(40)
@hypothesis.given(st.data())
def test_a_conversion_gives_the_undamaged_result_or_names_the_damage(scene, data):
    read = [file for file in scene.files if file.parts[1:3] == ("checkpoints", "4") and "optimizer" not in file.parts]
    scene.check(*data.draw(damage_to(read)), names=["convert"])


def test_a_checkpoint_of_version_1_is_verified_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent.with_name("version_1"), tmp_path / "copy"))
    api.convert("run", "whole", to="hf")
    flip(next(path for path in Path("run/checkpoints/2/weights").glob("*/c/0/0/0")), 0.1)
    with pytest.raises(ModelError, match="damaged"):
        api.convert("run", "flipped", to="hf")


def test_a_base_that_changed_in_one_value_of_its_first_layer_is_refused(config, inputs, tmp_path):
    base = shutil.copytree(inputs / "base", tmp_path / "base")
    changes = {"model.source": base, "lora": {"rank": 2}, "run.steps": 1}
    api.train(config, changes)
    (shard,) = base.glob("*.safetensors")
    content, first = shard.read_bytes(), read_all(base)["up"][0, 0].tobytes()
    flip(shard, (content.index(first) + 0.5) / (len(content) - 1), 1)
    with pytest.raises(ModelError, match="no longer the model"):
        api.convert(tmp_path / "run", tmp_path / "merged", to="hf")
    with pytest.raises(ConfigError, match=r"model\.source are changed or damaged"):
        api.train(config, changes | {"run.steps": 2})


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "run"
    api.train(settings, SAVING | {"output": output})
    return output


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


SAVING = {"run.save_every": 2, "run.steps": 4}


def test_cut_side_files_cost_neither_the_export_nor_a_line(config, run, finished, capsys):
    shutil.rmtree(run / "hf")
    for name in ("metrics.jsonl", "checkpoints/4/model/model.json", "checkpoints/4/model/tokenizer.json"):
        os.truncate(run / name, 150)
    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    api.train(config, SAVING)
    assert "report.html could not be written" in capsys.readouterr().err
    assert results(run) == results(finished)
    assert_identical(read_all(run / "hf"), read_all(finished / "hf"))


def test_an_edited_step_is_damage(config, run, finished, capsys):
    shutil.rmtree(run / "hf")
    progress = run / "checkpoints/4/progress/progress.json"
    progress.write_text(json.dumps({k: v for k, v in json.loads(progress.read_text()).items() if k != "checksum"}))
    edit_json(progress, step=3, version=1)
    api.train(config, SAVING)
    assert "Checkpoint 4 is damaged" in capsys.readouterr().err
    assert results(run) == results(finished)


def test_a_finished_model_without_checkpoints_is_never_replaced(config, run, finished, capsys):
    shutil.rmtree(run / "checkpoints")
    api.train(config, SAVING)
    assert "already finished" in capsys.readouterr().err
    for change in ({"seed": 1}, {"run.steps": 5}, {"export.dtype": "float16"}):
        with pytest.raises(ConfigError, match="ame another output"):
            api.train(config, SAVING | change)
    assert results(run) == results(finished)
    assert_identical(read_all(run / "hf"), read_all(finished / "hf"))


def test_a_damaged_export_is_not_called_finished(config, run):
    flip(next(run.glob("hf/*.safetensors")))
    with pytest.raises(ConfigError, match="safetensors is damaged"):
        api.train(config, SAVING)


def test_a_copys_configuration_does_not_train_the_original(config, run, finished):
    with pytest.raises(ConfigError, match=f"add output={run}"):
        api.train(run / "config.yaml", {"run.steps": 5})
    assert results(finished)[-1]["step"] == 4


def test_a_checkpoint_that_another_run_builds_on_outlives_its_own_run(config, run, tmp_path):
    on_top = {"output": tmp_path / "lora", "model.source": run, "lora": {"rank": 2}}
    api.train(config, on_top | {"run.steps": 1})
    api.train(config, SAVING | {"run.steps": 8, "run.keep": 1})
    assert sorted(os.listdir(run / "checkpoints")) == ["4", "8"]
    assert api.train(config, on_top | {"run.steps": 2})[-1]["step"] == 2


def test_a_second_rollback_to_one_step_is_explained(config, run, capsys):
    for _ in range(2):
        api.train(config, SAVING | {"run.resume": 2})
    assert capsys.readouterr().err.count("run.resume=2 was carried out before") == 1


def test_weights_that_are_not_finite_are_an_error_and_their_loss_is_json(config, inputs, tmp_path, command):
    base = shutil.copytree(inputs / "base", tmp_path / "base")
    (shard,) = base.glob("*.safetensors")
    row = read_all(base)["up"][1, 0]
    shard.write_bytes(shard.read_bytes().replace(row.tobytes(), np.full_like(row, np.nan).tobytes()))
    file = write_config(tmp_path / "config.yaml", config)
    said = command("--config", file, f"model.source={base}", "run.steps=2", status=2).err
    assert "NaN or infinite values in up" in said and not (tmp_path / "run/hf").exists()
    printed = command("eval", "--config", file, f"model.source={base}", f"data.eval={inputs}/eval.jsonl", "--json")
    assert json.loads(printed.out)["eval_loss"] is None and "not finite" in printed.err


@pytest.mark.parametrize("held_out", [True, False])
def test_a_ruined_run_is_said_to_be_worse(held_out, config, inputs, tmp_path, capsys):
    changes = {"data.eval": inputs / "eval.jsonl" if held_out else None, "run.steps": 4}
    api.train(config, changes | {"output": tmp_path / "good"})
    assert "worse" not in capsys.readouterr().err
    api.train(config, changes | {"optimizer.learning_rate": 10})
    assert f"Warning: The {'exported model is' if held_out else 'model got'} worse" in capsys.readouterr().err
