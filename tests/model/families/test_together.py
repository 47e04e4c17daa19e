"""Features used together: each run, on eight devices and stopped once, must equal the same run on one."""

import numpy as np
import pytest

from tests.model.families.support import IDS, in_ci, in_transformers, save, slow
from tests.model.formats.support import logits, read_all
from tests.model.support import distance
from tests.train.support import chats, column, pairs
from train import api
from train.errors import Interrupted

REWARD = "def low_ids(completion_ids, **_): return [sum(x < 128 for x in ids) for ids in completion_ids]"
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair in pairs(8)
    for side in ("chosen", "rejected")
]
RECORDS = {"dpo": list(pairs(12)), "kto": LABELLED}
OBJECTIVES = {
    "grpo": {"grpo": {"rewards": ["reward.py:low_ids"], "prompts": 2, "group": 4, "max_new_tokens": 6, "beta": 0.1}},
    "distill": {"distill": {"teacher": "teacher", "max_new_tokens": 6, "quantize": "int8"}},
    "dpo": {"batch.length": 192},
}
LORA, QLORA = {"lora.rank": 2}, {"lora.rank": 2, "lora.quantize": "nf4"}
MUON, ADAFACTOR = {"optimizer.name": "muon"}, {"optimizer.name": "adafactor", "optimizer.eps": 1e-8}
SCORES = {"eval": {"scores": ["exact_match"], "max_new_tokens": 4}, "export.checkpoint": "best", "log.samples": 1}
CASES = [
    *in_ci(("qwen3 moe", "grpo", LORA, {"expert": 2, "context": 2, "fsdp": 2}, "none")),
    *slow(
        ("qwen3.5", "sft", MUON | SCORES, {"context": 2, "fsdp": 4}, "all"),
        ("qwen3.5 moe", "grpo", {"moe.balance": 0.1}, {"expert": 4, "tensor": 2}, "optimizer"),
        ("gemma4 small", "distill", QLORA, {"context": 2, "data": 4}, "activations"),
        ("gpt-oss", "dpo", QLORA | MUON, {"context": 4, "expert": 2}, "none"),
        ("gemma3", "kto", ADAFACTOR | {"model.freeze": "0"}, {"context": 8}, "optimizer"),
        ("phi3", "grpo", LORA | {"grpo.iterations": 2}, {"context": 2, "tensor": 2, "data": 2}, "all"),
        ("mixtral", "distill", MUON | {"moe.balance": 0.1}, {"expert": 2, "fsdp": 4}, "optimizer"),
    ),
]


@pytest.mark.parametrize(("family", "objective", "features", "mesh", "offload"), CASES)
def test_together(family, objective, features, mesh, offload, config, tmp_path, monkeypatch, request, stop_at):
    monkeypatch.chdir(tmp_path)
    save(family, tmp_path / "base")
    save("qwen3.5 moe", tmp_path / "teacher")
    (tmp_path / "reward.py").write_text(REWARD)
    records = RECORDS.get(objective, list(chats(24)))
    changes = {"objective": objective, "model.source": "base", "run.steps": 3, "optimizer.learning_rate": 5e-4}
    changes |= {"optimizer.eps": 1e-4}  # or Adam would turn a gradient that is only rounding into a whole step
    changes |= OBJECTIVES.get(objective, {}) | features | ({"batch.global_rows": None} if objective == "grpo" else {})

    def run(output, layout):
        return api.train(config, changes | layout | {"output": output}, data=records[4:], eval_data=records[:4])

    expected = run("alone", {})
    request.getfixturevalue("eight_devices")
    layout = {"parallel": {"mesh": mesh, "offload": offload, "remat": "full"}}
    stop_at(2)
    with pytest.raises(Interrupted):
        run("sharded", layout)
    found = run("sharded", layout)

    assert min(column(expected, "grad_norm")) > 0
    for name in ("tokens", "loss", "grad_norm", "reward", "eval_loss", "eval_reward", "eval_exact_match"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=2e-4, atol=1e-5, err_msg=name)
    assert distance(read_all("sharded/hf"), read_all("alone/hf")) < 1e-4
    before, after = (logits(in_transformers(tmp_path / folder), IDS) for folder in ("base", "sharded/hf"))
    assert np.abs(after - before).max() > 1e-3


@pytest.mark.ci
def test_a_users_loop_trains_a_mixture_as_train_does(config, tmp_path, request):
    save("qwen3 moe", tmp_path / "base")
    records = list(chats(8))
    changes = {"model.source": tmp_path / "base", "moe.balance": 0.1, "run.steps": 2, "optimizer.eps": 1e-4}
    expected = api.train(config, changes | {"data.shuffle": False, "batch.packing": False}, data=records)

    request.getfixturevalue("eight_devices")
    layout = {"output": tmp_path / "own", "parallel.mesh": {"expert": 2, "fsdp": 4}}
    trainer, found = api.Trainer(config, changes | layout), []
    for update in (records[:4], records[4:]):
        trainer.forward_backward(update[:1])
        trainer.forward_backward(update[1:])
        found.append(trainer.optim_step())
    for name in ("loss", "balance_loss", "grad_norm", "expert_load"):
        np.testing.assert_allclose(column(found, name), column(expected, name), rtol=2e-5, err_msg=name)
    trainer.export()
    assert distance(read_all(tmp_path / "own/hf"), read_all(tmp_path / "run/hf")) < 1e-4
