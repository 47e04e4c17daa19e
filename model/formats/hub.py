"""Files from the Hugging Face Hub, through its local cache."""

import re
import sys
from dataclasses import dataclass

from etils import epath

from model.errors import ModelError

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "bpe.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Its folder in the cache is named after the commit."""

    repository: str
    folder: epath.Path

    @property
    def pinned(self) -> str:
        return f"{self.repository}@{self.folder.name}"

    def download(self, names: list[str]) -> None:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            _download(self.repository, self.folder.name, missing, quiet=False)


def open_snapshot(source: str) -> Snapshot:
    """Downloads the configuration and tokenizer of `owner/name` or `owner/name@revision`."""
    if not (match := HUB_ID.fullmatch(source)):
        raise ModelError(f"{source} does not exist. Name a folder, or a Hub id such as owner/name.")
    folder = _download(match["repository"], match["revision"], SMALL_FILES, quiet=True)
    return Snapshot(match["repository"], folder)


def _download(repository: str, revision: str | None, patterns: list[str], *, quiet: bool) -> epath.Path:
    # Slow to import, and folders do without it.
    from huggingface_hub import errors, snapshot_download, utils

    instead = "Or name a folder that holds the model."
    log_in = "run `hf auth login` or set HF_TOKEN"
    if hides := (quiet or not sys.stderr.isatty()) and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        return epath.Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, then {log_in}. {instead}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no branch, tag or commit {revision}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repository} is neither a folder here nor a model that the Hub shows you. Check the spelling. "
            f"If it is private or gated, get access, then {log_in}. {instead}"
        ) from error
    except Exception as error:  # its HTTP library, which changes between versions, has errors of its own
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"{repository} is not a folder here, and could not be downloaded: {reason}\n"
            f"Check the spelling and the network. If it is gated, ask for access at "
            f"https://huggingface.co/{repository}, then {log_in}. {instead}"
        ) from error
    finally:
        if hides:
            utils.enable_progress_bars()
