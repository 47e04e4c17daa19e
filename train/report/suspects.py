"""The training examples that look wrong, judged by the losses that they had while the model learned.

Shapes: V visits, N examples.
"""

import numpy as np
from etils import epath

from data.places import Places
from data.prepare import Corpus
from data.text.example import Chat, Pair, Tokenized
from data.text.tokenizer import Tokenizer
from train.answers.changes import MOST_CHARACTERS, MOST_ROWS, Table, shown_prompt
from train.run.example_losses import ExampleLosses, read_losses

FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 6, 64  # visits that are close enough in time to have met about the same model
# An update is a spike if its loss passes the median of those before it by so many of their median deviations,
# and by this share.
SPIKE_HISTORY, SPIKE_DEVIATIONS, SPIKE_SHARE = 10, 8, 0.25
MOST_SPIKES, EXAMPLES_IN_A_SPIKE = 5, 3
SUSPECT = np.dtype(
    [*[(name, "<i8") for name in ("example", "file", "line", "visits")], ("loss", "<f8"), ("suspicion", "<f8")]
)


def _excess(losses_V: np.ndarray, steps_V: np.ndarray) -> np.ndarray:
    """Each loss less its neighbours' median. Otherwise the examples that came first would all look wrong.

    Neighbours are whole updates. There are few of them at first, while the loss falls steeply.
    """
    edges = [0]
    for end in np.flatnonzero(np.diff(steps_V)).tolist():
        wanted = min(max(edges[-1] // 4, FEWEST_NEIGHBOURS), MOST_NEIGHBOURS)
        if min(end + 1 - edges[-1], len(steps_V) - end - 1) >= wanted:
            edges.append(end + 1)
    return np.concatenate([block - np.median(block) for block in np.split(losses_V, edges[1:])])


def ranked(visits_V: np.ndarray) -> np.ndarray:
    """Each example once, the most suspect first.

    All of its visits count, since a model learns a wrong label too in the end, but later than the right ones. A wrong
    final answer hardly moves a long answer's mean loss, so its ending is judged apart.
    """
    examples_N, firsts_N, example_V, counts_N = np.unique_all(visits_V["example"])
    suspects_N = np.zeros(len(examples_N), SUSPECT)
    suspects_N["example"], suspects_N["visits"] = examples_N, counts_N
    suspects_N["file"], suspects_N["line"] = visits_V["file"][firsts_N], visits_V["line"][firsts_N]
    suspects_N["loss"] = np.bincount(example_V, visits_V["loss"]) / counts_N
    suspects_N["suspicion"] = -np.inf
    is_finite_V = np.isfinite(visits_V["loss"])
    for name in ("loss", "ending_loss") if is_finite_V.any() else ():
        finite = visits_V[is_finite_V]
        sums_N = np.bincount(example_V[is_finite_V], _excess(finite[name], finite["step"]), len(counts_N))
        if name == "loss" or visits_V[name].any():
            excess_N = sums_N / counts_N
            suspects_N["suspicion"] = np.maximum(suspects_N["suspicion"], excess_N / (excess_N.std() or 1))
    suspects_N["suspicion"][~np.isfinite(suspects_N["loss"])] = np.inf
    return suspects_N[np.argsort(-suspects_N["suspicion"], kind="stable")]


def mean_loss(visits_V: np.ndarray) -> float:
    return float(np.average(visits_V["loss"], weights=visits_V["count"]))


def spikes(visits_V: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """The highest spikes of the training loss, in order: each with the usual loss before it, and its visits."""
    updates = np.split(visits_V, np.flatnonzero(np.diff(visits_V["step"])) + 1)
    curve, found = np.array([mean_loss(each) for each in updates]), []
    for index in range(SPIKE_HISTORY, len(curve)):
        earlier = curve[index - SPIKE_HISTORY : index]
        usual = float(np.median(earlier))
        limit = max(SPIKE_DEVIATIONS * np.median(abs(earlier - usual)), SPIKE_SHARE * curve[0])
        if curve[index] - usual > limit:
            found.append((curve[index] - usual, index, usual))
    return [(usual, updates[index]) for _, index, usual in sorted(sorted(found)[-MOST_SPIKES:], key=lambda x: x[1])]


def _by_source(losses: ExampleLosses) -> Table:
    names, source_of_file = np.unique(losses.sources, return_inverse=True)
    source_V, rows = source_of_file[losses.visits["file"]], []
    for index, name in enumerate(names.tolist()):
        if len(own := losses.visits[source_V == index]):
            tenth = max(1, len(own) // 10)
            rows.append([name, f"{len(own):,}", f"{mean_loss(own[:tenth]):.4f}", f"{mean_loss(own[-tenth:]):.4f}"])
    return [
        ["Source", "Examples seen", "Loss of the first tenth of those", "Of the last tenth"],
        *(rows if len(rows) > 1 else ()),
    ]


def _text(example: Chat | Tokenized | Pair | str | None, tokenizer: Tokenizer) -> str:
    """An example for a reader. Like all of the report, it leaves out a system prompt."""
    if isinstance(example, Pair):
        return "\n\nRejected:\n".join(_text(side, tokenizer) for side in example)
    if isinstance(example, Tokenized):
        example = tokenizer.plain_text(example.ids)
    text, half = shown_prompt(example.messages if isinstance(example, Chat) else example or ""), MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def suspect_tables(output: epath.Path, corpus: object, tokenizer: Tokenizer) -> dict[str, Table]:
    """By title: each source's loss, the examples behind spikes, and the most suspect ones."""
    if not (isinstance(corpus, Corpus) and len((losses := read_losses(output)).visits)):
        return {}
    places = Places(corpus.trained_parts, corpus.settings)

    def shown(each: np.void) -> list[str]:
        record = places.record(each["example"])
        label = f"\n[{record.reader.label(record.columns)}]" if corpus.labels else ""
        return [record.place, f"{each['loss']:.4f}", _text(record.example(tokenizer.images), tokenizer) + label]

    behind = [
        [f"{each['step']:,}: {mean_loss(visits):.4f}, after about {usual:.4f}", *shown(each)]
        for usual, visits in spikes(losses.visits)
        for each in visits[np.argsort((usual - visits["loss"]) * visits["count"])[:EXAMPLES_IN_A_SPIKE]]
        if each["loss"] > usual
    ]
    return {
        "The training loss of each source": _by_source(losses),
        "The examples behind spikes in the loss": [["Update and its loss", "Where", "Loss", "Text"], *behind],
        "The most suspect training examples. For all of them: podtune inspect": [
            ["Suspicion", "Where", "Mean loss", "Text"],
            *([f"{each['suspicion']:.1f}", *shown(each)] for each in ranked(losses.visits)[:MOST_ROWS]),
        ],
    }
