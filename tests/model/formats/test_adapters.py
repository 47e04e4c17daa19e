"""LoRA checkpoints as merged models, and PEFT's folders in both directions, with PEFT as the judge."""

import dataclasses
import shutil

import numpy as np
import pytest

from model.errors import ModelError
from model.formats import peft as our_peft
from model.formats import stored
from model.formats.fingerprint import fingerprint
from model.formats.peft_reader import open_adapter
from model.formats.source import open_model
from model.lora import PROJECTIONS, Adapter
from model.ops.quantize import round_trip
from tests.model.formats.support import (
    IDS,
    TINY,
    assert_identical,
    edit_json,
    edit_tensors,
    in_transformers,
    logits,
    read_all,
    stored_tensors,
    tiny,
    write_checkpoint,
    write_model,
)
from train.convert import convert

PLAIN = Adapter(rank=4, alpha=6)
ROWS = (int(IDS[0, 5]), 3, int(IDS[0, 1]))
TIED = tiny(tied_head=True)


def read_adapter(source, architecture=TINY):
    opened = open_adapter(str(source), architecture)
    return opened.adapter, {name: opened.read(name) for name in opened.specs}


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    """A folder with base/, a LoRA run/ on it, and the run's adapter/."""
    folder = tmp_path_factory.mktemp("lora")
    write_model(folder / "base")
    write_checkpoint(folder / "run", adapter=PLAIN, base=folder / "base")
    convert(str(folder / "run"), str(folder / "adapter"), to="peft")
    return folder


@pytest.fixture
def adapter_folder(plain_run, tmp_path):
    return shutil.copytree(plain_run / "adapter", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("architecture", "changes", "added_tokens"),
    [
        pytest.param(TINY, {}, 0, id="all projections"),
        pytest.param(tiny(rope_interleaved=True), {"targets": ("query", "key"), "alpha": 2.5}, 0, id="interleaved"),
        pytest.param(TINY, {"token_ids": ROWS}, 0, id="rows"),
        pytest.param(TIED, {"token_ids": ROWS}, 0, id="tied rows"),
        pytest.param(TINY, {"also_train": ("head",), "token_ids": ROWS}, 0, id="head and rows"),
        pytest.param(TIED, {"also_train": ("embedding",)}, 0, id="tied table"),
        pytest.param(TINY, {"token_ids": (265, 3, 264)}, 2, id="added tokens"),
    ],
)
def test_peft_runs_our_adapter_as_the_merged_model(architecture, changes, added_tokens, tmp_path, monkeypatch):
    import peft

    monkeypatch.setattr(stored, "BLOCK_ELEMENTS", 1000)
    adapter = dataclasses.replace(PLAIN, **changes)
    grown = dataclasses.replace(architecture, vocab_size=architecture.vocab_size + added_tokens)
    write_model(tmp_path / "base", architecture, to="eole")
    trained = write_checkpoint(tmp_path / "run", grown, adapter=adapter, base=tmp_path / "base")
    for source, dest, to in [("base", "base_hf", "hf"), ("run", "merged", "hf"), ("run", "adapter", "peft")]:
        convert(str(tmp_path / source), str(tmp_path / dest), to=to)

    base = in_transformers(tmp_path / "base_hf")
    base.resize_token_embeddings(grown.vocab_size, mean_resizing=False)
    ids = np.append(IDS, [[grown.vocab_size - 1]], axis=1)
    before = logits(base, ids)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    merged = logits(in_transformers(tmp_path / "merged"), ids)
    np.testing.assert_allclose(logits(theirs, ids), merged, atol=1e-4, rtol=0)
    assert np.abs(merged - before).max() > 0.1
    wanted = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    assert stored_tensors(tmp_path / "adapter").keys() == wanted.keys()
    assert open_model(str(tmp_path / "merged")).architecture.tied_head == architecture.tied_head
    for source in ("adapter", "run"):
        found, arrays = read_adapter(tmp_path / source, grown)
        assert found == adapter
        assert_identical(arrays, trained)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (TINY, {"target_modules": "all-linear", "use_rslora": True}),
        (TINY, {"target_modules": r".*\.(k|down)_proj", "modules_to_save": ["embed_tokens", "lm_head"]}),
        (TINY, {"trainable_token_indices": {"embed_tokens": list(ROWS), "lm_head": list(ROWS)}}),
        (TIED, {"trainable_token_indices": list(ROWS)}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TINY, {"target_modules": ["q_proj", "lm_head"]}),
        (TINY, {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_rslora": True}),
        (TINY, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        (TIED, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_that_peft_saved_keeps_its_logits_through_us(architecture, settings, tmp_path):
    import peft
    import torch

    write_model(tmp_path / "base", architecture)
    theirs = peft.get_peft_model(in_transformers(tmp_path / "base"), peft.LoraConfig(r=4, lora_alpha=3, **settings))
    for weight in filter(lambda weight: weight.requires_grad, theirs.parameters()):
        torch.nn.init.normal_(weight, std=0.2)
    theirs.save_pretrained(tmp_path / "adapter")

    adapter, arrays = read_adapter(tmp_path / "adapter", architecture)
    write_checkpoint(tmp_path / "run", architecture, adapter=adapter, base=tmp_path / "base", arrays=arrays)
    convert(str(tmp_path / "run"), str(tmp_path / "merged"), to="hf")
    np.testing.assert_allclose(logits(in_transformers(tmp_path / "merged")), logits(theirs), atol=1e-4, rtol=0)


def save_table_lora(folder, architecture, targets, **options):
    import peft

    arrays = write_model(folder / "base", architecture)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(in_transformers(folder / "base"), config)
    theirs.save_pretrained(folder / "adapter", **options)
    return arrays, theirs


def test_a_lora_on_the_head_that_was_saved_without_it_is_added_to_the_bases(tmp_path):
    arrays, theirs = save_table_lora(tmp_path, TINY, ["lm_head"], save_embedding_layers=False)
    opened = open_adapter(str(tmp_path / "adapter"), TINY, lambda name, index: arrays[name][index])
    expected = theirs.merge_and_unload().lm_head.weight.detach().numpy()
    np.testing.assert_allclose(opened.read("head", (slice(5, 90), slice(3, 9))), expected[5:90, 3:9], atol=1e-6)


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_a_lora_that_unties_the_head_is_refused_by_name(targets, tmp_path):
    save_table_lora(tmp_path, TIED, targets)
    with pytest.raises(ModelError, match=f"LoRA on {' and '.join(targets)} unties"):
        read_adapter(tmp_path / "adapter", TIED)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_merges_into_what_it_trained_against_unless_told_otherwise(kind, tmp_path):
    base = write_model(tmp_path / "base", dtype="bfloat16")
    adapter = dataclasses.replace(PLAIN, targets=("down",), quantize=kind)
    trained = write_checkpoint(tmp_path / "run", adapter=adapter, base=tmp_path / "base")
    change = 1.5 * trained["down_lora_b"] @ trained["down_lora_a"]
    convert(str(tmp_path / "run"), str(tmp_path / "original"), to="hf", merge_into="original")
    merged, original = read_all(tmp_path / "run"), read_all(tmp_path / "original")
    for name in PROJECTIONS:
        added = change if name == "down" else 0
        np.testing.assert_allclose(merged[name], round_trip(base[name], kind) + added, atol=1e-6)
        np.testing.assert_allclose(original[name], base[name].astype(np.float32) + added, atol=1e-6)
    assert np.array_equal(merged["embedding"], base["embedding"])

    model = open_model(str(tmp_path / "run"))
    model.fetch()
    index = (slice(1, 2), slice(3, 9), slice(5, 30))  # cuts through the blocks that share a scale
    np.testing.assert_allclose(model.read("down", index), merged["down"][index], atol=1e-6)


def test_a_lora_run_can_be_the_base_of_another(plain_run, tmp_path):
    trained = write_checkpoint(tmp_path / "run", step=2, adapter=PLAIN, base=plain_run / "run")
    expected = read_all(plain_run / "run")["up"] + 1.5 * trained["up_lora_b"] @ trained["up_lora_a"]
    np.testing.assert_allclose(read_all(tmp_path / "run")["up"], expected, atol=1e-6)


def test_a_base_that_is_gone_or_changed_is_named_and_the_adapter_still_exports(tmp_path):
    write_model(tmp_path / "base")
    trained = write_checkpoint(tmp_path / "run", adapter=PLAIN, base=tmp_path / "base")
    with pytest.raises(ModelError, match="an adapter's base"):
        convert(str(tmp_path / "run"), str(tmp_path / "base"), to="hf", overwrite=True)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(ModelError, match=r"(?s)base does not exist.*set `base` in .*model\.json"):
        read_all(tmp_path / "run")
    for _ in range(2):
        convert(str(tmp_path / "run"), str(tmp_path / "adapter"), to="peft", overwrite=True)
    assert_identical(read_adapter(tmp_path / "adapter")[1], trained)
    write_model(tmp_path / "base", seed=1)
    with pytest.raises(ModelError, match="base is no longer the model"):
        read_all(tmp_path / "run")


def test_an_added_token_without_a_trained_line_is_an_error(plain_run, tmp_path):
    adapter = dataclasses.replace(PLAIN, token_ids=(264,))
    write_checkpoint(tmp_path, tiny(vocab_size=266), adapter=adapter, base=plain_run / "base")
    with pytest.raises(ModelError, match="token 265 is in neither"):
        read_all(tmp_path)


def test_a_fingerprint_follows_the_model_and_not_its_format(plain_run, tmp_path):
    convert(str(plain_run / "base"), str(tmp_path / "copy"), to="eole", max_positions=999)
    write_model(tmp_path / "theta", tiny(rope_theta=5e5))
    sources = (plain_run / "base", tmp_path / "copy", tmp_path / "theta", plain_run / "run")
    base, copy, theta, tuned = (fingerprint(open_model(str(source))) for source in sources)
    assert base == copy
    assert len({base, theta, tuned}) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"rank_pattern": {"q_proj": 8}}, "Misshapen"),
        ({"rank_pattern": {"(": 8}}, "no regular expression"),
        ({"layer_replication": [[0, 1]]}, "repeated layers"),
        ({"layers_to_transform": [2]}, "has 2 layers"),
        ({"bias": "all"}, "bias is all"),
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa"}, "pissa, which changes the base"),
        ({"trainable_token_indices": [1]}, "same tokens for embed_tokens and lm_head"),
        ({"modules_to_save": ["lm_head"]}, "Missing: base_model.model.lm_head.weight"),
        ({"target_modules": ["q_proj"]}, "Extra: .*k_proj"),
        ({"r": 8}, r"Misshapen: .*lora_A.weight is \[4, 32\] instead of \[8, 32\]"),
        ({"r": None}, "adapter_config.json: r is missing"),
    ],
)
def test_an_adapter_that_we_cannot_express_is_refused_by_name(changes, message, adapter_folder):
    edit_json(adapter_folder / our_peft.CONFIG, **changes)
    with pytest.raises(ModelError, match=message):
        read_adapter(adapter_folder)


def test_an_adapter_cannot_untie_the_head(adapter_folder):
    edit_json(adapter_folder / our_peft.CONFIG, modules_to_save=["embed_tokens"])
    edit_tensors(adapter_folder, {"base_model.model.model.embed_tokens.weight": np.ones((264, 32), np.float32)})
    with pytest.raises(ModelError, match="unties"):
        read_adapter(adapter_folder, TIED)


def test_a_pickled_adapter_is_refused(adapter_folder):
    (adapter_folder / our_peft.WEIGHTS).rename(adapter_folder / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"pickled adapter_model\.bin.*save_pretrained"):
        read_adapter(adapter_folder)


def test_adapters_and_whole_models_are_not_mistaken_for_each_other(plain_run, tmp_path):
    with pytest.raises(ModelError, match="is an adapter, not a whole model"):
        open_model(str(plain_run / "adapter"))
    with pytest.raises(ModelError, match="is a whole model, not an adapter"):
        read_adapter(plain_run / "base")
    with pytest.raises(ModelError, match="Only a LoRA run"):
        convert(str(plain_run / "base"), str(tmp_path / "out"), to="peft")
    with pytest.raises(ModelError, match="another architecture"):
        read_adapter(plain_run / "run", tiny(layers=3))
