import jax
import numpy as np
import pytest
import torch
import transformers

from model.formats.source import open_model
from model.pretrained import load_decoder
from model.sampling.choice import Sampling
from model.sampling.programs import Programs
from tests.model.formats.support import save_family
from tests.model.support import mesh_of, sampled

PROMPTS = [np.random.default_rng(size).integers(1, 256, size=size).tolist() for size in (1, 90, 17)]
WARM = Sampling(temperature=1.3, top_p=0.9, top_k=100, repetition_penalty=1.2)


def both(family, folder, mesh=(1, 1, 1)):
    theirs = save_family(family, folder)
    return load_decoder(open_model(str(folder)), "float32", mesh_of(*mesh)), theirs


def ids(answers):
    return [answer.ids for answer in answers]


@pytest.fixture
def calls(monkeypatch):
    """Each call of a program: its name and its inputs."""
    found, call = [], Programs.call

    def noting(self, name, model, cache, *inputs):
        found.append((name, *inputs))
        return call(self, name, model, cache, *inputs)

    monkeypatch.setattr(Programs, "call", noting)
    return found


@pytest.mark.parametrize(("family", "mesh", "penalty"), [("llama3.2", (1, 1, 1), 1.3), ("mistral", (2, 2, 2), 1.0)])
def test_greedy_answers_equal_transformers(family, mesh, penalty, tmp_path):
    """Mistral's window makes a slot a ring, which the longest sequence goes round."""
    ours, theirs = both(family, tmp_path, mesh)
    settings = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": 999, "repetition_penalty": penalty}
    expected = [theirs.generate(torch.tensor([x]), **settings)[0, len(x) :].tolist() for x in PROMPTS]
    stop_ids = [expected[0][3], expected[1][17]]
    ends = [next((place + 1 for place, token in enumerate(x) if token in stop_ids), 20) for x in expected]
    found = sampled(ours, [*PROMPTS, PROMPTS[2]], [20, 20, 20, 2], Sampling(repetition_penalty=penalty), stop_ids, 2)
    assert ids(found[:3]) == [whole[:end] for whole, end in zip(expected, ends, strict=True)]
    assert found[3].ids == found[2].ids[:2] and found[1].stopped


def test_draws_depend_on_neither_the_batch_nor_the_mesh_and_have_the_models_log_probabilities(tmp_path, calls):
    ours, theirs = both("llama3.2", tmp_path)
    prompts = [PROMPTS[1][:30] + PROMPTS[2][:extra] for extra in (1, 17, 5, 9) for _ in range(5)]
    limits = [3 + 7 * (index % 6) for index in range(len(prompts))]
    found = sampled(ours, prompts, limits, WARM, slots=20, seed=3)
    assert {now.known_B.size for name, now, *_ in calls if name == "decode"} == {20, 5}
    assert (
        sum((tokens.positions_BL >= 0).sum() for name, tokens, *_ in calls if name == "prefill") == 30 + 0 + 16 + 4 + 8
    )
    assert len({tuple(answer.ids[:3]) for answer in found}) == len(found)
    for answer in found:
        log_probs = theirs(torch.tensor([answer.known])).logits[0].log_softmax(-1)[len(answer.prompt) - 1 :]
        expected = log_probs[range(len(answer.ids)), answer.ids].tolist()
        np.testing.assert_allclose(answer.log_probs, expected, atol=1e-4, rtol=0)

    spread = load_decoder(open_model(str(tmp_path)), "float32", mesh_of(4, 1, 2))
    assert ids(sampled(spread, prompts[5:], limits[5:], WARM, slots=2, seed=3)) == ids(found[5:])
    assert ids(sampled(ours, prompts[:2], limits[:2], WARM, slots=1, seed=4)) != ids(found[:2])


def test_a_finished_sequence_gives_its_slot_to_a_waiting_one(tmp_path, calls):
    found = sampled(both("llama3.2", tmp_path)[0], [[9, 9], [1], [2], [3], [4]], [64, 16, 16, 16, 16], slots=2)
    assert [len(answer.ids) for answer in found] == [64, 16, 16, 16, 16]
    assert [name for name, *_ in calls].count("decode") == 4


@pytest.mark.parametrize("seed", range(8))
def test_draws_follow_the_distribution_of_transformers_processors(seed):
    random, count = np.random.default_rng(seed), 4000
    temperature, top_p, top_k = (0.6, 1, 1.7)[seed % 3], (1, 0.9, 0.5, 0.9)[seed % 4], 20 * (seed > 3)
    penalty, logits, so_far = 1 + seed % 2 / 3, 2 * random.standard_normal(600, "f"), random.integers(599, size=99)
    logits[-1] = 5  # an empty place of `so_far`, -1, must not count as this token
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or 600),
        transformers.TopPLogitsWarper(top_p),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor(so_far[None]), torch.tensor(logits[None]))
    expected = count * scores.softmax(-1)[0].numpy()
    inputs = np.tile(logits, (count, 1)), np.tile([*so_far, -1], (count, 1)), jax.random.split(jax.random.key(0), count)
    found = np.bincount(jax.jit(Sampling(temperature, top_p, top_k, penalty).choose)(*inputs), minlength=600)

    common = expected >= 10
    assert not found[expected == 0].any() and found[common].all()
    found, expected = (np.append(x[common], x[~common].sum()) for x in (found, expected))
    chi_squared, freedom = ((found - expected) ** 2 / expected.clip(1)).sum(), common.sum()
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5
