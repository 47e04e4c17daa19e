"""Each family that sees, against transformers: its tokens, pixels, log-probabilities, gradients and answers."""

import numpy as np
import pytest
import torch

import podtune
from model.formats.source import open_model
from model.vision.tower import fill_slot
from tests.images.support import FAMILIES, chat, picture, processor_of, their_inputs, their_log_probs
from tests.model.families.support import in_ci, in_transformers
from train.answers.requests import rendered
from train.inputs.images import vision_of
from train.serving.model import ServedModel

EVERY_FAMILY = [
    "idefics3",
    *in_ci("qwen3_5", "qwen3_vl", "gemma3", "gemma4 small", "gemma4 large"),
    *in_ci("qwen3_5_moe", mark=pytest.mark.slow),
]
CHATS = [
    chat("No image here.", answer="None."),
    chat(picture(1), " What is this? ", answer="One picture."),
    chat("Compare", picture(2, 20, 61), "with", picture(3, 9, 9), picture(1), answer="Three."),
    [*chat(picture(4, 50, 50), answer="First."), *chat("And this?", picture(5, 64, 17), answer="Second.")],
]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_the_processors(family, seeing_model):
    folder, chance = seeing_model(family), np.random.default_rng(0)
    tokenizer, processor = ServedModel(str(folder)).tokenizer, processor_of(folder)
    tower = vision_of(open_model(str(folder))).tower
    for seed, size in enumerate([(16, 16), (1, 1), (190, 2), *chance.integers(2, 120, (25, 2)).tolist()]):
        if size[1] in (1, 3):  # transformers takes such a side for the channels
            continue
        messages = chat("Look: ", picture(seed, *size), "\n\nWell?")
        [ours], theirs = rendered([messages], None, tokenizer), their_inputs(processor, messages)
        assert tokenizer.images.plain_ids(ours.ids).tolist() == theirs["input_ids"][0].tolist()
        tiles = tokenizer.images.pixels(list(tokenizer.images.images)[-1])
        if "qwen" in family:
            patches = fill_slot(tower, tiles, tiles[0].size // 3 // 64).pixels_PX.reshape(-1, 3, 16).transpose(0, 2, 1)
            found, expected = patches, theirs["pixel_values"].reshape(-1, 3, 2, 16)[:, :, 0].permute(0, 2, 1)
        elif "gemma4" in family:
            found = tiles[0].reshape(len(tiles[0]) // 4, 4, -1, 4, 3).swapaxes(1, 2).reshape(-1, 16, 3)
            expected = 2 * theirs["pixel_values"][0, : len(found)].reshape(-1, 16, 3) - 1
        else:
            found, expected = np.stack(tiles), theirs["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1)
        np.testing.assert_allclose(found * tower.pixel_scale + tower.pixel_shift, expected, atol=1e-5)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_packed_rows_give_transformers_log_probs_gradients_and_answers(family, seeing_model, settings):
    model, processor = in_transformers(seeing_model(family)), processor_of(seeing_model(family))
    trainer = podtune.Trainer(settings(family, data={"loss_on": "last"}, batch={"length": 512}))
    records = [{"messages": each} for each in CHATS]
    expected = [their_log_probs(model, processor, each) for each in CHATS]
    before_any_image = trainer.log_probs(records[:1])[0]
    assert trainer.learner.train_step.shapes.batch.images is None
    found = trainer.log_probs(records)
    for ours, theirs in zip([before_any_image, *found], [expected[0], *expected], strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)

    changed = trainer.log_probs(
        [records[0], {"messages": chat(picture(9), " What is this? ", answer="One picture.")}, *records[2:]]
    )
    assert [np.array_equal(*each) for each in zip(found, changed, strict=True)] == [True, False, True, True]

    prompts, image_id = [each[:-1] for each in CHATS], trainer.run.inputs.vision.tower.token_id
    answers = trainer.sample([*prompts, prompts[1]], max_new_tokens=8, temperature=0, log_probs=True)
    for prompt, answer in zip([*prompts, prompts[1]], answers, strict=True):
        inputs = their_inputs(processor, prompt)
        ids = model.generate(**inputs, max_new_tokens=len(answer["ids"]), do_sample=False, suppress_tokens=[image_id])
        assert answer["ids"] == ids[0, inputs["input_ids"].shape[1] :].tolist()
    for answer, again in zip(answers, trainer.log_probs([each["record"] for each in answers]), strict=True):
        np.testing.assert_allclose(answer["log_probs"], again, atol=1e-4)

    trainer.forward_backward(records)
    gradient = np.asarray(trainer.learner.grad_acc["embedding"])[0]
    (-torch.cat(expected).sum()).backward()
    theirs = model.get_input_embeddings().weight.grad
    np.testing.assert_allclose(gradient[: len(theirs)], theirs, atol=1e-4 * theirs.abs().max().item())
    of_decoder = [
        x.grad
        for name, x in model.named_parameters()
        if x.grad is not None and not any(word in name for word in ("vision", "visual", "connector", "projector"))
    ]
    norm = torch.cat([each.ravel() for each in of_decoder]).norm().item() / sum(map(len, expected))
    assert trainer.optim_step(1e-3)["grad_norm"] == pytest.approx(norm, rel=1e-4)
