"""What each checkpoint holds beside its arrays, which makes it a model source."""

from dataclasses import replace
from pathlib import Path

from etils import epath

from data.rows.survey import EXAMPLES_SEARCHED, has_reasoning
from model.formats import provenance
from model.formats.orbax import describe
from model.lora import Adapter, dither_seeds
from train.config.published import shown_settings
from train.inputs.fingerprints import EXPERT_FORM, UNTOUCHED
from train.run.state import Run

CHOSEN_BY_A_LOOP = (
    "objective",
    "batch.global_rows",
    *(f"optimizer.{name}" for name in ("learning_rate", "schedule", "final_share", "warmup_steps")),
)


def write_model_files(run: Run, adapter: Adapter | None, folder: Path) -> None:
    """Writes what each checkpoint holds beside its arrays, which makes it a model source."""
    inputs, settings = run.inputs, run.config.export
    original = inputs.vision.original if inputs.vision else inputs.stored.original if inputs.stored else None
    inputs.tokenizer.save(folder, eos_id=next(iter(inputs.corpus.stop_ids), None))
    (folder / provenance.FILE).write_bytes(_provenance(run).as_file())
    describe(
        epath.Path(folder),
        inputs.architecture,
        inputs.generation,
        settings.dtype,
        inputs.stored.family if inputs.stored else None,
        dither_seeds=dither_seeds(inputs.architecture, adapter, run.config.dither_seed),
        original=original and replace(original, separate_experts=EXPERT_FORM in run.record.weights),
        untouched_checksum=run.record.weights.get(UNTOUCHED),
        adapter=adapter,
        base=run.config.model.source,
        base_fingerprint=run.record.weights.get("model.source"),
        merge_into=settings.merge_into,
    )


def _provenance(run: Run) -> provenance.Provenance:
    """What holds for every checkpoint. The step and the scores are added when one is converted."""
    stored, corpus = run.inputs.stored, run.inputs.corpus
    known = provenance.Provenance(
        base_model=provenance.base_model_of(stored.pinned) if stored else None,
        run=run.output.name.encode(errors="replace").decode(),
        settings=shown_settings(run.config.model_dump(mode="json")),
    )
    if not run.reads_data:  # the user's loop has chosen the objective, the updates and perhaps their rates
        settings = {name: x for name, x in known.settings.items() if name not in CHOSEN_BY_A_LOOP}
        return known.model_copy(update={"settings": settings})
    room = corpus.settings.answer_room  # tokens that only hold the place of each prompt's answer
    return provenance.Provenance(
        **known.model_dump(exclude_unset=True),
        data={
            name: provenance.Counts(
                examples=len(each),
                tokens=each.tokens - room * len(each),
                targets=0 if room or corpus.settings.pooled else each.target_tokens,
            )
            for name, each in (("training", corpus.train), ("held out", corpus.eval))
            if each
        },
        reads_conversations=bool(corpus.systems and run.inputs.tokenizer.chat_template)
        if corpus.settings.pooled
        else None,
        reasoning=has_reasoning(corpus.train.spread(EXAMPLES_SEARCHED), run.inputs.tokenizer)
        if corpus.systems and not (run.config.traits.samples or corpus.settings.pooled)
        else None,
        needs_system_prompt=run.inputs.shared_system is not None,
    )
