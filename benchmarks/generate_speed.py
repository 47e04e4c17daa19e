"""Generation by podtune, transformers and llama.cpp, from SmolLM2 on GSM8K's questions, with up to 128 new tokens.

    python -m benchmarks.generate_speed gsm8k_train.jsonl [--gguf SMOLLM2.gguf]

Speed is the answers' tokens over the wall time, which includes reading the prompts but not loading or compiling.
llama.cpp's `llama-batched-bench` reads and writes as many tokens, in sequences of equal length.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.workloads import SMOL
from data.prompts import Prompt
from data.sources.asking import prompt_ids
from train.hosts import machine, process
from train.plan.chips import cpu_dtype
from train.serving.generator import TextGenerator
from train.serving.model import ServedModel

NEW_TOKENS = 128
CASES = {"64x1": (64, 1), "8x8": (8, 8), "1x1": (1, 1)}  # prompts, and samples of each. One sample is greedy.


def with_transformers(model, prompts, samples):
    import torch

    width, stop = max(map(len, prompts)), model.generation_config.eos_token_id
    ids = torch.tensor([[stop] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {}
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, **sampling)[:, width:].tolist()
    return [row[: row.index(stop) + 1] if stop in row else row for row in rows]


def llama_cpp_speed(gguf, prompts, answers):
    """It can share one prompt among all sequences, so several samples are measured one prompt at a time."""
    samples = len(answers) // len(prompts)
    sizes = {"-npp": sum(map(len, prompts)) // len(prompts), "-ntg": sum(map(len, answers)) // len(answers)}
    sizes |= {"-npl": samples if samples > 1 else len(prompts), "-c": 2**15, "-t": os.cpu_count()}
    command = ["llama-batched-bench", "-m", gguf, *(str(x) for pair in sizes.items() for x in pair)]
    printed = subprocess.run([*command, "--output-format", "jsonl", *["-pps"] * (samples > 1)], capture_output=True)
    found = json.loads(next(line for line in printed.stdout.splitlines() if line.startswith(b"{")))
    return found["pl"] * found["tg"] / found["t"]


def compare(name, questions, args):
    import transformers

    (count, samples), speeds, answers = CASES[name], {side: [] for side in args.sides}, {}
    settings = {"temperature": float(samples > 1), "samples": samples, "seed": 0, "dtype": args.dtype}
    generator = TextGenerator(ServedModel(SMOL), max_new_tokens=NEW_TOKENS, **settings)
    prompts = [prompt_ids(generator.tokenizer, [{"role": "user", "content": text}]) for text in questions[:count]]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=args.peer_dtype)
    sides = {
        "podtune": lambda: [answer["ids"] for answer in generator.answer(list(map(Prompt, prompts)))],
        "transformers": lambda: with_transformers(model, prompts, samples),
    }
    generator.prepare(prompts)
    for _ in range(args.repeats):
        for side, found in speeds.items():
            started, answers[side] = time.perf_counter(), sides[side]()
            found.append(sum(map(len, answers[side])) / (time.perf_counter() - started))
    shown = [
        f"{side} {statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for side, each in speeds.items()
    ]
    if args.gguf:
        shown.append(f"llama.cpp {llama_cpp_speed(args.gguf, prompts, answers[args.sides[0]]):.1f}")
    if samples == 1 and len(answers) == 2:
        shown.append(f"{sum(a == b for a, b in zip(*answers.values(), strict=True))} of {count} answers are equal")
    print(f"{name}, tokens/s: {'; '.join(shown)}", flush=True)


if __name__ == "__main__":
    machine.restart_with_huge_pages()
    process.configure_process()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--gguf")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+", default=["podtune", "transformers"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default=cpu_dtype())
    parser.add_argument("--peer-dtype", default=cpu_dtype())
    arguments = parser.parse_args()
    asked = [json.loads(line)["question"] for line in arguments.data.read_text().splitlines()]
    for case in arguments.cases:
        compare(case, asked, arguments)
