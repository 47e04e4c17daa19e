"""`llama3_8b.yaml` as it is shipped, with SmolLM2 as its model and GSM8K as its data, against a PyTorch loop.

An update is 32 packed rows of 896 tokens, computed in bfloat16. PyTorch takes one example at a time, in float32.
"""

import datetime

import numpy as np
import pytest
import torch

from tests.train import oracles
from tests.train.support import column, metrics, podtune
from tests.train.test_parity import SMOL, gsm8k
from train.config.load import load_config
from train.inputs.prepare import open_source, prepare_inputs

ROWS = 32
# The recipe's default rate under its cosine schedule, for a run of three updates.
RATES = [2e-5, 2e-5, 1e-5]


def settings_for(source, shared, output, steps):
    return {
        "output": str(output),
        "model.source": str(source),
        "model.architecture": None,
        "data.train": str(shared / "data/gsm8k_train.jsonl"),
        "run.steps": steps,
        "log.samples": 0,
    }


def examples_of_each_update(settings, shared):
    """podtune says only which examples share an update. Their ids and targets are transformers'."""
    config = load_config("llama3_8b.yaml", settings)
    rows = prepare_inputs(config, *open_source(config), datetime.date.today(), publish=True).rows
    by_prefix = {
        tuple(ids[:end].tolist()): (ids, start, end) for ids, start, end in oracles.chat_examples(SMOL, gsm8k(shared))
    }
    for step in range(settings["run.steps"]):
        packed = rows.read(range(step * ROWS, (step + 1) * ROWS))
        yield [by_prefix[tuple(ids[: targets.nonzero()[0][-1] + 1].tolist())] for row in packed for ids, targets in row]


def in_pytorch(settings, shared):
    model, lines = oracles.load(settings["model.source"]), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for rate, examples in zip(RATES, examples_of_each_update(settings, shared), strict=False):
        count, loss = sum(end - start for _, start, end in examples), 0
        for example in examples:
            part = oracles.summed_loss(model, *example) / count
            part.backward()
            loss += part.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        lines.append({"loss": loss, "grad_norm": norm, "target_tokens": count})
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return lines


def assert_within_two_percent(ours, theirs):
    assert column(ours, "target_tokens") == column(theirs, "target_tokens")
    assert min(column(ours, "tokens")) > 0.99 * ROWS * 896
    for name in ("loss", "grad_norm"):
        print(name, column(ours, name), column(theirs, name))
        np.testing.assert_allclose(column(ours, name), column(theirs, name), rtol=0.02)


@pytest.mark.slow
def test_the_recipe_on_the_whole_model(shared, tmp_path):
    settings = settings_for(SMOL, shared, tmp_path / "run", steps=3)
    overrides = (f"{name}={'null' if value is None else value}" for name, value in settings.items())
    podtune("--config", "llama3_8b.yaml", *overrides, timeout=7200)
    assert_within_two_percent(metrics(tmp_path / "run"), in_pytorch(settings, shared))
