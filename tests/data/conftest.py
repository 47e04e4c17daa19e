import itertools

import pytest

from data.settings import DataSettings, Source
from data.text.tokenizer import load_tokenizer
from tests.data.support import installed_file, json_lines, prepare


@pytest.fixture(scope="session")
def letters():
    """A token for each byte, and the ChatML template."""
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def meta_file():
    return installed_file("llama_models", "llama3/tokenizer.model")


@pytest.fixture(scope="session")
def meta(meta_file):
    return load_tokenizer(str(meta_file), chat_template="llama3")


@pytest.fixture(scope="session")
def hub():
    """Fetches a model's tokenizer files."""
    from huggingface_hub import snapshot_download

    return lambda name: snapshot_download(name, allow_patterns=["*token*.json", "config.json", "*.model"])


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or a list of records to a file, and returns its path."""
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / (name or f"data{next(numbers)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json_lines(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def build(write, letters, tmp_path):
    """Prepares a list of records, a path or a tuple of sources."""

    def build(data, tokenizer=letters, fields=None, format=None, documents=False, **settings):
        if not isinstance(data, tuple):
            path = write(data) if isinstance(data, list) else str(data)
            data = (Source(path, None, fields or {}, format or {}, documents),)
        return prepare(DataSettings(data, **{"max_length": 100_000, **settings}), tokenizer, tmp_path / "cache")

    return build
