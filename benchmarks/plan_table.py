"""The table of docs/performance.md: recipes against hardware, compiled with the cuda or the tpu extra.

    python -m benchmarks.plan_table [gpu | tpu | ROW NUMBER ...]

A GPU row takes about a minute, and a TPU row several.
"""

import contextlib
import io
import math
import sys
import time

import jax

from benchmarks.collectives import bytes_received, shapes
from benchmarks.gpu_schedule import schedule
from model.sharding import VOCAB_AXES
from train.commands.plan.forecast import plan_for
from train.commands.plan.report import plan_facts
from train.config.load import load_config, parse_overrides
from train.console import printing_warnings
from train.plan.targets import named_hardware

LEAST = "parallel.micro_rows=1 parallel.remat=full parallel.offload=none"
GRPO = "objective=grpo grpo.prompts=8 grpo.max_new_tokens=1024 batch.length=2048 data.max_length=2048"
CASES = [
    ("llama3_8b.yaml", "v6e-8", ""),
    ("llama3_8b.yaml", "v6e-8", LEAST),
    ("llama3_8b.yaml", "v5e-8", ""),
    ("llama3_8b.yaml", "v6e-8", "batch.length=8192"),
    ("llama3_8b.yaml", "v6e-32", "batch.length=32768"),
    ("llama3_8b.yaml", "v6e-256", ""),
    ("llama3_70b.yaml", "v5p-64", ""),
    ("llama3_8b_lora.yaml", "v6e-1", ""),
    ("llama3_8b_qlora.yaml", "v5e-1", LEAST),
    ("llama3_8b.yaml", "h100-8", ""),
    ("llama3_8b.yaml", "h100-8", "batch.length=8192"),
    ("llama3_8b.yaml", "h100-16", ""),
    ("llama3_8b.yaml", "b200-8", ""),
    ("llama3_8b.yaml", "a100-8", ""),
    ("llama3_8b.yaml", "l40s-8", ""),
    ("llama3_8b.yaml", "h100-2", ""),
    ("llama3_70b.yaml", "h200-16", ""),
    ("llama3_8b_lora.yaml", "h100-1", ""),
    ("llama3_8b_lora.yaml", "h100-1", "batch.length=32768"),
    ("llama3_8b_lora.yaml", "rtx4090-1", ""),
    ("llama3_8b_dpo.yaml", "h100-1", ""),
    ("llama3_8b_qlora.yaml", "rtx5090-1", ""),
    ("llama3_8b_qlora.yaml", "l4-1", ""),
    ("llama3_8b_qlora.yaml", "l4-1", LEAST),
    ("llama3_8b_qlora.yaml", "t4-1", "model.compute_dtype=auto"),
    ("gemma3_4b.yaml", "h100-8", ""),
    ("gemma3_4b.yaml", "l4-1", "lora.quantize=nf4 batch.length=2048"),
    ("qwen3_5_9b.yaml", "h100-8", ""),
    ("qwen3_5_9b.yaml", "l4-1", "lora.quantize=nf4 batch.length=2048"),
    ("qwen3_30b_a3b.yaml", "h200-8", ""),
    ("qwen3_30b_a3b.yaml", "h100-1", "lora.quantize=nf4"),
    ("gpt_oss_20b_lora.yaml", "h100-1", ""),
    ("llama3_8b_lora.yaml", "h100-1", GRPO),
    ("llama3_8b.yaml", "h100-8", GRPO),
    ("llama3_8b.yaml", "h100-8", "batch.length=131072"),
    ("llama3_8b.yaml", "h100-32", "batch.length=524288"),
    ("llama3_8b_lora.yaml", "h100-1", "batch.length=131072"),
    ("qwen3_5_9b.yaml", "h100-8", "batch.length=131072"),
    ("llama3_8b.yaml", "h100-8", "model.matmul_dtype=float8"),
    ("llama3_8b.yaml", "a100-8", "model.matmul_dtype=int8"),
]


def faults(text: str, step) -> list[str]:
    """Arrays that must never exist. Sizes are matched by their axes, so that weights are not mistaken for them."""
    architecture, layout, length = step.workload.architecture, step.layout, step.workload.length
    vocab = architecture.weights["embedding"].padded_shape[0]
    model_chips, tokens = layout.mesh.size(VOCAB_AXES), layout.micro_tokens(length)
    whole = [sorted(spec.padded_shape) for spec in architecture.weights.values() if spec.is_matrix and model_chips > 1]
    found, mixture, hidden = set(), architecture.mixture, architecture.hidden_size
    of_experts = [(mixture.experts, 2 * mixture.expert_size, hidden)] if mixture else []
    for dtype, shape in set(shapes(text)):
        others = math.prod(shape) // (vocab // model_chips)
        if (
            vocab // model_chips in shape
            and others >= tokens * model_chips
            and shape[-2:] != (vocab // model_chips, architecture.hidden_size)
        ):
            found |= {f"logits {shape}"} if others != architecture.hidden_size else set()
        if mixture and shape[:1] == (mixture.experts,) and shape[-1] == hidden and shape not in of_experts:
            found |= {f"every expert on every token {shape}"} if math.prod(shape[1:-1]) >= tokens else set()
        # Quantised weights, or one row's activations, may be as wide as a row is long.
        if shape[-2:] == (length, length) and "f" in dtype and math.prod(shape[:-2]) > layout.micro_rows:
            found.add(f"attention matrix {shape}")
        if sorted(shape) in whole and max(shape) > architecture.hidden_size:
            found.add(f"unsharded weight {shape}")
    return sorted(found)


def inspect(name: str, target: str, overrides: str = "") -> dict:
    jax.config.update("jax_platforms", "cpu")
    started = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as said, printing_warnings():
        forecast = plan_for(load_config(name, parse_overrides(overrides.split())), target)
    plan = forecast.plan
    facts = plan_facts(forecast) | {"seconds": time.perf_counter() - started}
    facts |= {
        "said": said.getvalue(),
        "compilations": said.getvalue().count("Compiling for"),
        "chips": plan.hardware.chips,
    }
    if plan.compiled:
        text, tokens = plan.compiled["accumulate"].as_text(), facts["micro_tokens_per_chip"]
        facts["bytes_per_token"] = bytes_received(text, math.ceil(tokens / plan.train_step.layout.head_chunk)) / tokens
        facts["accumulate"] = text
        counts = {"accumulate": math.ceil(tokens / plan.train_step.layout.head_chunk), "decode": 1}
        facts["schedule"] = {
            name: schedule(plan.compiled[name].as_text(), turns)
            for name, turns in counts.items()
            if name in plan.compiled and plan.hardware.chip.platform == "gpu"
        }
        facts["faults"] = [
            fault for program in plan.compiled.values() for fault in faults(program.as_text(), plan.train_step)
        ]
    return facts


def table_row(name: str, target: str, overrides: str) -> str:
    facts = inspect(name, target, overrides)
    print({name: value for name, value in facts.items() if name != "accumulate"}, file=sys.stderr)
    sizes = list(facts["mesh"].items())
    mesh = " x ".join([*(str(size) for _, size in sizes[:3]), *(f"{axis} {size}" for axis, size in sizes[3:])])
    cells = [
        f"`{name}` {overrides.replace(LEAST, 'least memory')}".strip(),
        target,
        f"{mesh}, {facts['micro_rows']}, {facts['remat']}, {facts['offload']}",
        f"{facts['memory_gib']:.1f}" if facts["programs"] else "",
        f"{facts['estimated_memory_gib']:.1f}",
        f"{facts['limit_gib']:.1f}",
        f"{round(facts['estimated_tokens_per_second'] / facts['chips'], -1):,.0f}" if facts["fits"] else "does not fit",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "| Recipe | Target | Mesh, micro_rows, remat, offload | GiB, compiled "
        "| GiB, estimated | GiB a chip | Tokens/s a chip, estimated |"
    )
    print("|---" * 7 + "|")
    platforms = [named_hardware(target).chip.platform for _, target, _ in CASES]
    for number, (case, platform) in enumerate(zip(CASES, platforms, strict=True), 1):
        if not sys.argv[1:] or {str(number), platform} & set(sys.argv[1:]):
            print(table_row(*case), flush=True)
