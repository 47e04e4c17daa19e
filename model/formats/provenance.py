"""Where a model came from, for its card. It travels with the tokenizer's files, and holds no path."""

import logging
import re
from collections.abc import Mapping
from typing import Any, Literal

from etils import epath
from pydantic import BaseModel, ConfigDict, Field

from model.formats import runs
from model.formats.hub import HUB_ID

log = logging.getLogger(__name__)

FILE = "provenance.json"
IN_HUB_CACHE = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/\w+$", re.ASCII)
# A list of what is shown, so that a later key which names a file cannot get into a published card.
SETTINGS = {
    "model": "compute_dtype rounding freeze",
    "data": "max_length loss_on",
    "batch": "length global_rows packing",
    "optimizer": "name learning_rate schedule final_share warmup_steps weight_decay b1 b2 eps clip_norm",
    "lora": "rank alpha targets layers dropout also_train quantize",
    "dpo": "beta loss sft_weight gamma",
    "kto": "beta",
    "distill": "answers beta temperature max_new_tokens quantize",
    "grpo": "prompts group max_new_tokens temperature beta iterations loss scale_rewards",
}
METHOD_SECTIONS = ("dpo", "kto", "distill", "grpo")
LONGEST_LINEAGE = 32


class Counts(BaseModel):
    examples: int
    tokens: int
    targets: int  # 0 where the model trains on its own answers


class Provenance(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    base_model: str | None = Field(default=None, pattern=r"^\w[\w.-]*/\w[\w.-]*$")  # its ancestor on the Hub
    run: str | None = None  # the name of the run that trained it
    step: int | None = None
    settings: dict[str, Any] = {}
    data: dict[str, Counts] = {}
    scores: dict[int, dict[str, float]] = {}  # on held-out data, by step
    reasoning: bool | None = None  # whether its trained answers had any, if that is known
    needs_system_prompt: bool = False  # all of its conversations had one that the chat template lacks

    def as_file(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()


def shown_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, from a resolved configuration in JSON's types."""
    shown = {name: config.get(name) for name in ("objective", "seed")}
    for section, names in SETTINGS.items():
        if isinstance(values := config.get(section), dict) and (
            section not in METHOD_SECTIONS or section == shown["objective"]
        ):
            shown |= {f"{section}.{name}": values.get(name) for name in names.split()}
    return {name: value for name, value in shown.items() if value not in (None, [])}


def read_provenance(pinned: str) -> Provenance:
    """Of a `StoredModel.pinned`. It never fails, since no model should be lost for the sake of its card."""
    known = _stored(pinned) or Provenance(base_model=base_model_of(pinned))
    if not (run := runs.run_of(pinned)):
        return known
    step = int(epath.Path(pinned).name)
    found = {
        "run": known.run or run.name,
        "step": step,
        "settings": known.settings or shown_settings(runs.recorded(run, "resolved")),
        "scores": runs.held_out_scores(run, step),
    }
    return known.model_copy(update=found)


def base_model_of(pinned: str) -> str | None:
    """The Hub id of this model, or of the one that its line of runs began with."""
    for _ in range(LONGEST_LINEAGE):
        if on_hub := HUB_ID.fullmatch(pinned):
            return on_hub["repository"]
        if cached := IN_HUB_CACHE.search(pinned):
            return f"{cached[1]}/{cached[2]}"
        if known := _stored(pinned):
            return known.base_model
        # The first release wrote no such file, but its runs name their source.
        path = epath.Path(pinned)
        run = path.parent if path.name == "hf" else runs.run_of(pinned)
        if not (run and (pinned := str(runs.recorded(run, "resolved", "model").get("source") or ""))):
            break
    return None


def _stored(pinned: str) -> Provenance | None:
    for path in () if HUB_ID.fullmatch(pinned) else (epath.Path(pinned, FILE), epath.Path(pinned, "model", FILE)):
        try:
            return Provenance.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError):
            log.warning("%s is damaged, unreadable or from a newer podtune, so the model card says less.", path)
    return None
