"""What a run's exports scored when they were read back, for its summary, its report and its cards."""

import logging

from pydantic import BaseModel

from data.storage.files import write_whole
from data.storage.integrity import file_checksum
from model.formats.hf.card import export_scores
from train.checkpoints.best import CLEAR_GAP, gain
from train.console import say
from train.run.advice import how_to_run
from train.run.finished import OWES_SCORES
from train.run.state import Run

log = logging.getLogger(__name__)

# An export has lost much of what was learned if it is worse than the trained model by this share of the run's gain.
MUCH = 0.1
FINER = {"q4_0": "q8_0", "q8_0": "bf16", "bfloat16": "float32", "float16": "float32"}


class ExportScores(BaseModel):
    metric: str
    before: float | None  # before training
    trained: float
    exports: dict[str, float] = {}  # by the folder's name
    precisions: dict[str, str] = {}

    @property
    def title(self) -> str:
        return f"Held-out {self.metric.removeprefix('eval_')}"

    def table(self) -> list[list[str]]:
        rows = ([f"{name}/", self.precisions[name], f"{value:.4f}"] for name, value in self.exports.items())
        return [["Model", "Precision", self.title], ["As trained", "", f"{self.trained:.4f}"], *rows]

    def lost_share(self, name: str) -> float:
        """How much of the run's gain an export has lost, or 0 where there is too little of either to tell."""
        learned = 0 if self.before is None else gain(self.metric, self.trained, self.before)
        lost = gain(self.metric, self.trained, self.exports[name])
        return lost / learned if learned > CLEAR_GAP and lost > CLEAR_GAP else 0


def recorded_table(run: Run) -> list[list[str]]:
    scores = (run.record.exported or {}).get("scores")
    return ExportScores.model_validate(scores).table() if scores else []


def _better_settings(run: Run, name: str, precision: str) -> dict[str, str]:
    lora = run.config.lora
    if name != "adapter" and lora and lora.quantize and run.config.export.merge_into == "original":
        return {"export.merge_into": "trained"}
    return {"export.gguf" if name == "gguf" else "export.dtype": FINER[precision]} if precision in FINER else {}


def _say(run: Run, scores: ExportScores) -> None:
    shown = (f"{value:.4f} from {name}/ in {scores.precisions[name]}" for name, value in scores.exports.items())
    say(f"{scores.title}: {scores.trained:.4f} as trained, {', '.join(shown)}.")
    for name, precision in scores.precisions.items():
        if (share := scores.lost_share(name)) > MUCH and (better := _better_settings(run, name, precision)):
            log.warning(
                "%s/ in %s loses %s of what the run learned. To export a better one, with no more training:\n  %s",
                name,
                precision,
                f"{share:.0%}" if share < 1 else "all",
                how_to_run(run, better),
            )


def publish(run: Run, scores: ExportScores | None) -> Run:
    """Say any scores, and add them to the cards. The run's record then has them, and owes none."""
    exported = {name: value for name, value in (run.record.exported or {}).items() if name != OWES_SCORES}
    checksums = dict(run.record.exported_files)
    if scores and scores.exports:
        _say(run, scores)
        exported["scores"] = scores.model_dump()
        for name in scores.exports:
            card = run.output / name / "README.md"
            write_whole(card, card.read_bytes() + export_scores(scores.table()).encode())
            checksums[f"{name}/README.md"] = file_checksum(card)
    run = run.with_record(exported=exported, exported_files=checksums)
    run.record.write(run.output)
    return run
