import numpy as np
import pytest

from data.errors import DataError
from data.rows.loader import assemble
from data.rows.packing import Rows
from data.text.tokenizer import load_tokenizer
from tests.data.support import assistant, plain, system, texts, told, trained, user

PROMPT = [system("S"), user("Q1"), assistant("A1"), user("Q2")]
WHOLE = {"chosen": [*PROMPT, assistant("yes")], "rejected": [*PROMPT, assistant("no")]}


def pair(chosen="yes", rejected="no", prompt="Q"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_every_form_gives_the_same_pair_and_trains_only_the_final_answer(build, letters):
    turns = [{"from": name, "value": text} for name, text in [("human", "Q1"), ("gpt", "A1"), ("human", "Q2")]]
    sides = {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}}
    records = [
        WHOLE,
        WHOLE | {"prompt": "Q1", "messages": WHOLE["chosen"]},
        pair(prompt=PROMPT),
        pair([assistant("yes")], [assistant("no")], PROMPT),
        {"conversations": turns, "system": "S", **sides},
        {"instruction": "Q2", "history": [["Q1", "A1"]], "system": "S", "chosen": "yes", "rejected": "no"},
    ]
    corpus = build(records, pairs=True)
    assert plain(corpus) == plain(corpus)[:2] * 6
    assert trained(corpus, letters)[:2] == [["yes<|im_end|>"], ["no<|im_end|>"]]


def test_fields_name_the_columns(build):
    fields = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    found = build([{"q": "Q", "good": "yes", "bad": "no"}], fields=fields, pairs=True)
    assert plain(found) == plain(build([pair()], pairs=True))


def test_two_texts_share_their_start_as_the_prompt(build, letters):
    corpus = build([{"chosen": "The sky is blue", "rejected": "The sky is green"}], pairs=True)
    assert trained(corpus, letters) == [["blue<|endoftext|>"], ["green<|endoftext|>"]]
    assert "no prompt but the text" in told(corpus)[0]


def test_sides_share_the_prompt_with_one_bos_and_end_in_one_stop(build, meta):
    (chosen, first), (rejected, second) = plain(build([pair("Yes it is", "Yes")], meta, pairs=True))
    start = first.index(True)
    assert chosen[:start] == rejected[:start] and chosen.count(128000) == 1
    for ids, targets in ((chosen, first), (rejected, second)):
        assert targets == [False] * start + [True] * (len(ids) - start)
        assert ids[start:].index(128009) == len(ids) - start - 1


def test_a_token_that_joins_prompt_and_answer_is_trained_on_both_sides(build, meta_file):
    tokenizer = load_tokenizer(str(meta_file), chat_template="raw")
    corpus = build([pair("two", "2", "It is ")], tokenizer, pairs=True)
    assert trained(corpus, tokenizer) == [[" two<|end_of_text|>"], [" 2<|end_of_text|>"]]


def test_the_limit_bounds_the_prompt_and_the_longer_answer(build):
    longest = build([pair()], pairs=True).train.longest
    corpus = build([pair(), pair("no", "yes!"), pair("", "no")], pairs=True, max_length=longest, max_dropped=1)
    assert corpus.train.lengths.tolist() == [2 * longest - 1, 2 * longest - 4]
    assert "1 longer than" in corpus.summary()[0]


def test_a_cut_leaves_two_different_answers_or_drops_the_pair(build, letters):
    records = [pair("yes", "n" * 200), pair("x" * 99 + "a", "x" * 99 + "b"), pair(prompt="Q" * 64)]
    corpus = build(records, pairs=True, max_length=64, too_long="truncate", max_dropped=1)
    assert trained(corpus, letters) == [["yes<|im_end|>"], ["n" * 44]]
    assert "dropped 2 longer than 64 tokens; 1 truncated" in corpus.summary()[0]


def test_pairs_stay_whole_when_held_out_and_packed(build, letters, monkeypatch):
    monkeypatch.setattr("data.rows.encode.BATCH_CHARACTERS", 1)
    corpus = build([pair("+" * (1 + n % 7), "-", f"{n:02}") for n in range(40)], pairs=True, eval=0.25)
    assert (len(corpus.train), len(corpus.eval)) == (30, 10)
    rows, prompts = Rows(corpus.train, length=200, packing=True, shuffle=True, seed=0), []
    for row in range(rows.per_epoch):
        tokens, segments, positions, *_ = assemble(rows, {}, np.array(row))
        assert segments.max() == 2 * len(rows.members(row))
        for k in range(1, len(rows.members(row)) + 1):
            chosen, rejected = (letters.decode(tokens[segments == side]) for side in (2 * k - 1, 2 * k))
            assert "+" in chosen and chosen.replace("+", "") == rejected.replace("-", "")
            assert positions[segments == 2 * k].tolist() == list(range(np.sum(segments == 2 * k)))
            prompts.append(rejected)
    assert sorted(prompts) == texts(corpus, letters)[1::2]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q", "completion": "A"}, "Set objective: sft"),
        ({"query": "Q", "chosen": "yes", "rejected": "no"}, "has no prompt"),
        (pair(rejected=None), "rejected must be text"),
        (pair(chosen=[]), "chosen must end with an assistant"),
        (WHOLE | {"rejected": [user("Other"), assistant("no")]}, "differ before their final answer"),
        (WHOLE | {"prompt": "Other"}, "another prompt"),
    ],
)
def test_a_bad_pair_names_its_line(record, cause, build):
    with pytest.raises(DataError, match=f"jsonl:2: .*{cause}"):
        build([pair(), record], pairs=True)


def test_supervised_training_names_both_remedies(build, letters):
    with pytest.raises(DataError, match=r"objective: dpo.*response: chosen"):
        build([pair()])
    assert trained(build([pair()], fields={"response": "chosen"}), letters) == [["yes<|im_end|>"]]


def test_pairs_cannot_be_split(build):
    with pytest.raises(DataError, match=r"remove data\.too_long: split"):
        build([pair()], pairs=True, too_long="split")


def test_public_pairs_load_as_they_are(shared, build, meta):
    corpus = build(shared / "data/dpo_en_demo.json", meta, pairs=True)
    assert len(corpus.train) == 300
    assert all(len(runs) == 1 and runs[0].endswith("<|eot_id|>") for runs in trained(corpus, meta))
