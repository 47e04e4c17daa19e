"""Measure the data pipeline on GSM8K written as chats. Each measurement runs in a fresh process.

    python benchmarks/data_speed.py GSM8K.jsonl [--parts trl,scale,loader] [--megabytes 1000]

`trl` needs transformers and trl. `scale` needs about 2.5 times `--megabytes` of temporary disk.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 896
COMPARED_MEGABYTES = 10


def write_chats(gsm8k: Path, path: Path, megabytes: float) -> None:
    """Chats of one to three exchanges, numbered so that no two are the same."""
    pairs = itertools.cycle([json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()])
    size = 0
    with path.open("w", encoding="utf-8") as stream:
        for number in itertools.count():
            messages = []
            for pair in itertools.islice(pairs, 1 + number % 3):
                messages.append({"role": "user", "content": f"Problem {number}. {pair['question']}"})
                messages.append({"role": "assistant", "content": pair["answer"]})
            size += stream.write(json.dumps({"messages": messages}) + "\n")
            if size >= megabytes * 1e6:
                return


def clocks() -> tuple[float, float]:
    """Wall time, and the processor time of all threads and finished children, which other load hardly moves."""
    return time.perf_counter(), sum(os.times()[:4])


def since(start: tuple[float, float]) -> dict[str, float]:
    wall, processor = clocks()
    return {"seconds": round(wall - start[0], 2), "cpu_seconds": round(processor - start[1], 2)}


def prepare_rows(model: str, path: Path, cache: Path, length: int) -> Any:
    from data.prepare import Corpus, list_sources, tokenise
    from data.rows.packing import Rows
    from data.settings import DataSettings, Source
    from data.text.tokenizer import load_tokenizer

    settings, tokenizer = DataSettings((Source(str(path)),), max_length=length), load_tokenizer(model)
    corpus = Corpus(settings, tokenizer, tokenise(list_sources(settings), settings, tokenizer, cache))
    return Rows(corpus.train, length=length, packing=True, shuffle=True, seed=0)


def ours(model: str, path: Path, cache: Path) -> dict[str, float]:
    """From before the imports until the first packed row is known."""
    start = clocks()
    rows = prepare_rows(model, path, cache, 2048)
    rows.members(0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return since(start) | {"peak_gib": round(peak, 2), "tokens": rows.tokens}


def trl(model: str, path: Path, cache: Path, processes: int | None) -> dict[str, float]:
    """Reading, tokenising and packing, with the imports and the model left out of the time."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    tokenizer = AutoTokenizer.from_pretrained(model)
    options = SFTConfig(
        str(cache),
        max_length=2048,
        packing=True,
        assistant_only_loss=True,
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    start = clocks()
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
    SFTTrainer(network, options, train_dataset=dataset, processing_class=tokenizer)
    return since(start)


def loader(model: str, path: Path, cache: Path) -> dict[str, float]:
    import numpy as np

    from data.rows.loader import load

    rows = prepare_rows(model, path, cache, LENGTH)
    requests = list(np.arange(32 * 1000).reshape(-1, 32))
    start = time.perf_counter()
    tokens = sum(int(np.count_nonzero(batch.segments)) for batch in load(rows, requests))
    rate = tokens / (time.perf_counter() - start)
    return {"tokens_per_second": round(rate), "packing_efficiency": round(rows.efficiency, 5)}


def report(name: str, measure: Callable[..., dict[str, float]], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(json.dumps({"measured": name, **pool.submit(measure, *arguments).result()}), flush=True)


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--parts", default="trl,scale,loader")
    parser.add_argument("--megabytes", type=float, default=1000)
    options = parser.parse_args()
    parts = options.parts.split(",")
    model = snapshot_download(MODEL, allow_patterns=["*.json"])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        chats = folder / "chats.jsonl"
        if "loader" in parts:
            report(f"loader, GSM8K in rows of {LENGTH}", loader, model, options.gsm8k, folder)
        if "trl" in parts:
            write_chats(options.gsm8k, chats, COMPARED_MEGABYTES)
            report(f"podtune, {COMPARED_MEGABYTES} MB", ours, model, chats, folder / "compared")
            report(f"TRL, {COMPARED_MEGABYTES} MB", trl, model, chats, folder / "one", None)
            cores = multiprocessing.cpu_count()
            report(f"TRL on {cores} processes", trl, model, chats, folder / "all", cores)
        if "scale" in parts:
            for megabytes in (options.megabytes / 10, options.megabytes):
                write_chats(options.gsm8k, chats, megabytes)
                report(f"podtune, {megabytes:g} MB", ours, model, chats, folder / "scale")
            report("the same from the cache", ours, model, chats, folder / "scale")


if __name__ == "__main__":
    main()
