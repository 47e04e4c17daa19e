"""Model folders as people edit, name and mount them."""

import pwd

import pytest

from model.errors import ModelError
from model.formats.source import open_model
from tests.model.formats.support import assert_identical, edit_json, read_all, read_json, write_model
from train.commands.init import starter_config
from train.config.load import load_config
from train.convert import convert


def test_files_whose_owner_has_no_name_as_in_a_container(tmp_path, monkeypatch):
    arrays = write_model(tmp_path / "model")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert_identical(read_all(tmp_path / "model"), arrays)
    assert load_config("tiny.yaml", {}).output


@pytest.mark.parametrize("to", ["hf", "eole"])
def test_a_folder_named_like_a_pattern(to, tmp_path):
    arrays = write_model(tmp_path / "q[v2]", to=to)
    assert_identical(read_all(tmp_path / "q[v2]"), arrays)
    assert "RANDOM" not in starter_config(str(tmp_path / "q[v2]"))


def test_scaling_added_by_hand_keeps_the_theta_of_rope_parameters(tmp_path):
    write_model(tmp_path / "model")
    rope = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": {"type": "linear", "factor": 2},
    }
    edit_json(tmp_path / "model/config.json", rope_theta=None, **rope)
    architecture = open_model(str(tmp_path / "model")).architecture
    assert (architecture.rope_theta, architecture.rope_scaling.factor) == (1e6, 2)


def test_ids_that_name_no_token_are_not_exported(tmp_path):
    write_model(tmp_path / "model")
    edit_json(tmp_path / "model/generation_config.json", eos_token_id=[9999, -1, 256], pad_token_id=264, bos_token_id=0)
    convert(str(tmp_path / "model"), str(tmp_path / "out"), to="hf")
    config = read_json(tmp_path / "out/config.json")
    assert [config[f"{role}_token_id"] for role in ("bos", "eos", "pad")] == [0, 256, None]


def test_sampling_set_in_an_eole_folder_is_turned_on(tmp_path):
    write_model(tmp_path / "model", to="eole")
    edit_json(tmp_path / "model/config.json", inference={"top_p": 0.9})
    assert open_model(str(tmp_path / "model")).generation["do_sample"]


def test_an_adapter_beside_a_model_is_named(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "model/adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="both a model and an adapter"):
        open_model(str(tmp_path / "model"))
