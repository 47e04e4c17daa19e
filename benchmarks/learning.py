"""What SmolLM2-135M and its instruct model learn from public data, and what quantising costs.

    python -m benchmarks.learning FOLDER [gsm8k] [tools] [quantize] [eight_bits] [stopping]

FOLDER holds gsm8k_train.jsonl, glaive_toolcall_en_demo.json and alpaca_en_demo.json.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.workloads import SMOL
from data.prompt_files import read_prompts
from data.text.tokenizer import load_tokenizer
from tests.train.support import column, podtune, write_config, write_lines
from train import api
from train.hosts import machine
from train.serving.generator import TextGenerator
from train.serving.model import ServedModel

HELD_OUT_PROBLEMS, HELD_OUT_CALLS, HELD_OUT_ANSWERS = 16, 32, 32
SHORT_CHARACTERS = 300


def problems(data: Path) -> list[dict]:
    return [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text().splitlines()]


def config(output: Path, **batch) -> dict:
    return {"output": str(output), "model": {"source": SMOL}, "batch": batch, "log": {"samples": 0}}


def gsm8k(data: Path, folder: Path) -> None:
    from tests.train import oracles

    held_out, rest = problems(data)[:HELD_OUT_PROBLEMS], problems(data)[HELD_OUT_PROBLEMS:]
    changes = {"run.steps": 28, "run.eval_every": 28, "optimizer.learning_rate": 1e-4, "export.dtype": "float32"}
    lines = api.train(config(folder, length=896, global_rows=2), changes, data=rest, eval_data=held_out)
    chats = [
        [{"role": "user", "content": each["question"]}, {"role": "assistant", "content": each["answer"]}]
        for each in held_out
    ]
    theirs = oracles.mean_loss(oracles.load(folder / "hf"), list(oracles.chat_examples(folder / "hf", chats)))
    tokens, (before, after) = sum(column(lines, "tokens")), column(lines, "eval_loss")
    print(f"GSM8K: {tokens:,} tokens at {tokens / sum(column(lines, 'seconds')):.0f} a second.")
    print(f"Held-out loss {before:.6f} before and {after:.6f} after; transformers computes {theirs:.6f}.")


def tools(data: Path, folder: Path) -> None:
    """A prompt is a held-out conversation up to its first call. Chats with no call are left out, to save time."""
    chats = json.loads((data / "glaive_toolcall_en_demo.json").read_text())
    first_calls = [(chat, [turn["from"] for turn in chat["conversations"]]) for chat in chats]
    calling = [
        chat | {"conversations": chat["conversations"][: roles.index("function_call") + 1]}
        for chat, roles in first_calls
        if "function_call" in roles
    ]
    held_out = calling[:HELD_OUT_CALLS]
    questions = {chat["conversations"][0]["value"] for chat in held_out}
    rest = [chat for chat in calling[HELD_OUT_CALLS:] if chat["conversations"][0]["value"] not in questions]
    changes = {"output": folder / "run", "data.eval": None, "batch.global_rows": 1, "log.samples": 0}
    lines = api.train("tool_use.yaml", changes | {"run.epochs": 1}, data=rest)
    print(f"Tools: {len(rest)} conversations, {sum(column(lines, 'tokens')):,} tokens, {len(lines)} updates.")
    prompts = read_prompts(write_lines(folder / "held_out.jsonl", held_out), load_tokenizer(str(folder / "run/hf")))
    wanted = [json.loads(chat["conversations"][-1]["value"])["name"] for chat in held_out]
    for moment, source in (("before", SMOL), ("after", str(folder / "run/hf"))):
        answers = TextGenerator(ServedModel(source), max_new_tokens=96, temperature=0).answer(
            [each.content for each in prompts]
        )
        called = [[call["function"]["name"] for call in answer["message"].get("tool_calls", [])] for answer in answers]
        right = sum(names == [name] for names, name in zip(called, wanted, strict=True))
        print(f"{moment}: {right} of {len(wanted)} answers are a well-formed call to the right tool.", flush=True)


def quantize(data: Path, folder: Path) -> None:
    """A new adapter changes nothing, so the loss before training is that of the frozen model."""
    for kind in (None, "int8", "nf4"):
        changes = {"lora": {"quantize": kind}, "run.steps": 1, "export.formats": []}
        held_out = problems(data)[:HELD_OUT_PROBLEMS]
        lines = api.train(
            config(folder / str(kind), length=512, global_rows=1), changes, data=held_out, eval_data=held_out
        )
        print(f"Frozen in {kind or 'bfloat16'}: held-out loss {lines[0]['eval_loss']:.4f}", flush=True)


def eight_bits(data: Path, folder: Path) -> None:
    """What 50 updates gain on held-out problems. Every run is evaluated in bfloat16."""
    held_out, rest = problems(data)[:HELD_OUT_ANSWERS], problems(data)[HELD_OUT_ANSWERS:]
    changes = {"run.steps": 50, "run.eval_every": 50, "optimizer.learning_rate": 1e-4, "export.formats": []}
    for kind in (None, "float8", "int8"):
        settings = config(folder / str(kind), length=512, global_rows=1)
        precision = {"model.compute_dtype": "bfloat16", "model.matmul_dtype": kind}
        lines = api.train(settings, changes | precision, data=rest, eval_data=held_out)
        before, after = column(lines, "eval_loss")
        print(f"{kind or 'bfloat16'}: held-out loss {before:.4f} to {after:.4f}, a gain of {before - after:.4f}")


def stopping(data: Path, folder: Path) -> float:
    """The base model becomes a chat model with the default LoRA. Each row holds one short example."""
    from tests.train import oracles

    chats = [
        [
            {"role": "user", "content": f"{each['instruction']}\n{each['input']}".strip()},
            {"role": "assistant", "content": each["output"]},
        ]
        for each in json.loads((data / "alpaca_en_demo.json").read_text())
        if len(each["instruction"] + each["input"] + each["output"]) < SHORT_CHARACTERS
    ]
    held_out, rest = chats[:HELD_OUT_ANSWERS], chats[HELD_OUT_ANSWERS:][:48]
    settings = config(folder / "run", length=96, global_rows=2, packing=False) | {
        "model": {"source": SMOL.removesuffix("-Instruct")},
        "tokenizer": {"chat_template": "chatml"},
        "data": {"train": write_lines(folder / "train.jsonl", ({"messages": chat} for chat in rest))},
        "lora": {},
        "run": {"steps": 24},
    }
    podtune("--config", write_config(folder / "config.yaml", settings))
    model = oracles.load(folder / "run/hf").requires_grad_(False)
    examples = list(oracles.chat_examples(folder / "run/hf", held_out))
    stops = [(-oracles.summed_loss(model, ids, end - 1, end)).exp().item() for ids, _, end in examples]
    print(f"After {len(stops)} held-out answers, the stop token's median probability is {median(stops):.3g}.")
    print(f"Held-out loss: {oracles.mean_loss(model, examples):.3f}")
    return median(stops)


if __name__ == "__main__":
    machine.restart_with_huge_pages()
    for part in (gsm8k, tools, quantize, eight_bits, stopping):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(sys.argv[1]), Path(scratch))
