import pytest

from tests.data.shards.support import write_corpus
from tests.train.conftest import command, config, inputs, settings, stop_at  # noqa: F401
from tests.train.support import write_config


@pytest.fixture
def pretraining(config, tmp_path):  # noqa: F811
    """A configuration file whose data is six files of documents."""
    data = {"train": write_corpus(tmp_path / "corpus", files=6, each=20)}
    return write_config(tmp_path / "config.yaml", config | {"data": data, "run": config["run"] | {"steps": 6}})
