"""What XLA's GPU compiler makes of the programs. It needs the cuda extra, but no GPU, and nothing here is run."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks.collectives import shapes
from benchmarks.gpu_schedule import schedule
from benchmarks.plan_table import GRPO, LEAST
from tests.model.families.support import slow
from tests.train.plan.test_plan import estimated
from tests.train.support import environment, podtune
from train.hosts.machine import installed_cuda_extra
from train.plan.sampling import Demand, plan_sampling
from train.plan.sampling_time import step_seconds

pytestmark = [pytest.mark.ci, pytest.mark.skipif(not installed_cuda_extra(), reason="the cuda extra is not installed")]
TWO_LAYERS = ["model.architecture.layers=2", "parallel.micro_rows=1", "parallel.offload=none"]
INSPECT = """
import json, sys, benchmarks.plan_table as table
print(json.dumps(table.inspect(*sys.argv[1:])))
"""


def microseconds(facts):
    """For a token on one chip, by the compiled schedule."""
    return 1e3 * facts["schedule"]["accumulate"]["ms"] / facts["micro_tokens_per_chip"]


def estimated_microseconds(facts):
    return 1e6 * facts["chips"] / facts["estimated_tokens_per_second"]


def decoded(*arguments):
    command = [sys.executable, "-m", "benchmarks.decode_program", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment(optimised=True)))


def inspected(recipe, target, overrides=""):
    """In a process of its own, without the flags that make tiny models compile quickly."""
    command = [sys.executable, "-c", INSPECT, recipe, target, overrides]
    facts = json.loads(subprocess.check_output(command, env=environment(optimised=True)))
    assert (facts["fits"], facts["compilations"], facts["faults"], facts["offload"]) == (True, 1, [], "none")
    assert "kernel for" not in facts["said"]
    assert facts["estimated_memory_gib"] == pytest.approx(facts["memory_gib"], rel=0.15)
    if target.startswith("h100-"):
        assert estimated_microseconds(facts) >= microseconds(facts)
    return facts


def dumped(folder, target, *overrides, recipe="llama3_8b.yaml"):
    arguments = ["plan", "--config", recipe, "--target", target, "--dump", folder, "--json", *overrides]
    done = podtune(*arguments)
    assert "by the compiler" in done.stderr and "Traceback" not in done.stderr and "kernel for" not in done.stderr
    return json.loads(done.stdout), (folder / "accumulate.txt").read_text()


def calls(text, target):
    return [line for line in text.splitlines() if f'custom_call_target="{target}"' in line]


def test_the_8b_recipe_fits_eight_h100s_and_hides_its_transfers():
    facts = inspected("llama3_8b.yaml", "h100-8")
    text = facts["accumulate"]
    assert (facts["attention"], facts["remat"], facts["micro_tokens_per_chip"]) == ("flash", "none", 14336)
    assert len(re.findall(r'custom_call_target="[^"]*triton', text)) == 3 * 32  # one forward and two backward kernels
    assert len(re.findall(r" while\((?!.*known_trip_count)", text)) == 1  # the head's, which runs once
    assert not [shape for _, shape in shapes(text) if shape[:3] == (32, 16, 896)]  # no stack of saved activations

    counts = facts["schedule"]["accumulate"]
    assert microseconds(facts) <= 75 and counts["launches"] <= 3200 and counts["waits"] <= 8 and counts["copy_ms"] <= 9
    assert facts["bytes_per_token"] * 14336 == pytest.approx((2 + 2 + 4) * 6.98e9 * 7 / 8, rel=0.15)

    # The matmuls between each transfer's start and its end: a whole layer's, but at the two ends of the model.
    matmuls, started, covered = 0, {}, []
    for line in text.partition("\nENTRY ")[2].splitlines():
        matmuls += "__cublas" in line
        if start := re.match(r"\s*%(\S+) = .*14336.* (all-gather|reduce-scatter)-start\(", line):
            started[start[1]] = matmuls
            assert start[2] == "all-gather" or "bf16" not in line.partition("-start(")[0]
        elif (done := re.search(r"-done\(%([^)]+)\)", line)) and done[1] in started:
            covered.append(matmuls - started[done[1]])
    assert len(covered) >= 3 * 31 and min(covered[3:-2]) >= 5


@pytest.mark.slow
@pytest.mark.parametrize(("target", "length"), [("h100-8", 131072), ("h100-32", 524288)])
def test_long_rows_fit_with_nothing_else_set(target, length):
    assert inspected("llama3_8b.yaml", target, f"batch.length={length}")["mesh"]["context"] == 8


def test_two_of_each_projections_three_matmuls_are_cublas_float8_ones(tmp_path):
    # With a single row, XLA would merge some of the matmuls.
    layout = ["parallel.mesh={fsdp: 8}", "parallel.micro_rows=16", "parallel.remat=none"]
    _, text = dumped(tmp_path, "h100-8", TWO_LAYERS[0], *layout, "model.matmul_dtype=float8")
    assert len(matmuls := calls(text, "__cublas$lt$matmul$f8")) == 2 * 7 * 2
    assert all('"HIGHEST","HIGHEST"' in line for line in matmuls)  # at the default, cuBLASLt's sums are less exact


def test_lora_reads_its_frozen_weights_in_place():
    facts = inspected("llama3_8b_lora.yaml", "h100-1")
    counts = schedule(facts["accumulate"], turns=7)  # as many of the head's chunks as the 8B recipe has
    assert 1e3 * counts["ms"] / facts["micro_tokens_per_chip"] <= 58
    assert counts["launches"] <= 4000 and counts["copy_ms"] <= 2  # to copy the weights once would take 10


def test_frozen_experts_are_not_copied(tmp_path):
    _, text = dumped(tmp_path, "h100-1", *TWO_LAYERS, recipe="gpt_oss_20b_lora.yaml")
    made = re.findall(r"= bf16\[(?:1,)?(?:184320|92160|32,5760|32,2880),2880\]\S* ([a-z-]+)\(", text)
    assert made and set(made) <= {"parameter", "bitcast", "get-tuple-element"}


def test_a_delta_nets_state_passes_in_one_kernel():
    facts = inspected("qwen3_5_9b.yaml", "h100-1", "model.architecture.layers=4 parallel.micro_rows=1 lora.rank=8")
    assert facts["schedule"]["accumulate"]["launches"] <= 4 * 400


def test_rows_of_one_example_are_trained_by_cudnn_with_no_mask(tmp_path):
    _, text = dumped(tmp_path, "h100-1", *TWO_LAYERS, "batch.packing=false", "parallel.remat=none")
    assert len(calls(text, "__cudnn$fmhaSoftmax")) == len(calls(text, "__cudnn$fmhaSoftmaxBackward")) == 2
    assert "896,896]" not in text.replace('"dimensions"', "") and not re.search(r'target="[^"]*triton', text)


def test_qlora_needs_no_more_than_torchtunes():
    assert inspected("llama3_8b_qlora.yaml", "l4-1", LEAST)["memory_gib"] <= 7.4


def test_lora_on_long_rows_fits_one_h100():
    assert inspected("llama3_8b_lora.yaml", "h100-1", "batch.length=32768")["attention"] == "flash"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gemma3_4b.yaml", "qwen3_5_9b.yaml"])
@pytest.mark.parametrize(("target", "overrides"), [("h100-8", ""), ("l4-1", "lora.quantize=nf4 batch.length=2048")])
def test_the_recipes_with_layers_of_several_kinds_fit(recipe, target, overrides):
    assert inspected(recipe, target, overrides)["attention"] == "flash"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target", "overrides"),
    [
        ("qwen3_30b_a3b.yaml", "h200-8", ""),
        ("qwen3_30b_a3b.yaml", "h100-1", "lora.quantize=nf4"),
        ("gpt_oss_20b_lora.yaml", "h100-1", ""),
    ],
)
def test_the_mixtures_fit(recipe, target, overrides):
    assert inspected(recipe, target, overrides)["attention"] == "flash"


def test_what_is_offloaded_leaves_the_card(tmp_path):
    sizes = ["model.architecture.layers=6", "model.architecture.vocab_size=1024", "parallel.micro_rows=16"]
    facts, _ = dumped(tmp_path, "h100-1", *sizes, "parallel.remat=none", "parallel.offload=all")
    accumulate, saved = facts["programs"]["accumulate"], 6 * 14336 * (4 * 4096 + 2 * 1024 + 2 * 14336) * 2
    assert accumulate["temporaries"] < saved / 2 and accumulate["other_resident"] < 1 << 20


@pytest.mark.parametrize(("remat", "passes"), [("keep_context", 1), pytest.param("full", 2, marks=pytest.mark.slow)])
def test_cudnn_runs_forward_as_remat_says_and_gives_its_mask_no_gradient(remat, passes, tmp_path):
    facts, text = dumped(tmp_path, "a100-1", *TWO_LAYERS, "parallel.attention=cudnn", f"parallel.remat={remat}")
    assert len(calls(text, "__cudnn$fmhaScaleBiasSoftmax")) == 2 * passes
    results = [line.partition(" custom-call(")[0] for line in calls(text, "__cudnn$fmhaScaleBiasSoftmaxBackward")]
    assert len(results) == 2 and not any("896,896" in result for result in results)
    assert facts["programs"]["accumulate"]["workspace"] >= 896 * 32 * 128 * 4
    assert {file.stem for file in tmp_path.iterdir()} == facts["programs"].keys() == {"accumulate", "reduce", "apply"}


@pytest.mark.parametrize(
    ("target", "dtype", "head_dim", "kernel"),
    [
        ("rtx5090-1", "bfloat16", 256, "flash"),
        ("t4-1", "auto", 128, "blockwise"),
        ("l4-1", "bfloat16", 512, "flash"),
        pytest.param("h100-1", "bfloat16", 256, "flash", marks=pytest.mark.slow),
        pytest.param("b200-2", "bfloat16", 128, "flash", marks=pytest.mark.slow),
        *(pytest.param("a10-1", "float32", size, "flash", marks=pytest.mark.slow) for size in (64, 128, 256)),
        pytest.param("rtx3090-1", "bfloat16", 80, "flash", marks=pytest.mark.slow),
    ],
)
def test_each_generation_compiles_its_kernel(target, dtype, head_dim, kernel, tmp_path):
    """Triton refuses a kernel whose tiles exceed the card's shared memory."""
    sizes = [f"model.architecture.head_dim={head_dim}", "model.architecture.vocab_size=1024"]
    sizes += ["model.architecture.attention_softcap=50"] * (head_dim == 256)
    facts, text = dumped(tmp_path, target, *TWO_LAYERS, *sizes, f"model.compute_dtype={dtype}")
    assert facts["attention"] == kernel
    assert ("bf16" in text) == (dtype == "bfloat16")


def test_8b_decodes_256_sequences_in_place_and_returns_only_tokens():
    facts = decoded("llama3_8b.yaml", "--sequences", 256, "--programs", "prefill", "copy", "decode")
    assert (facts["sequences"], facts["length"], facts["cache_gib"]) == (256, 1024, 32)
    assert facts["memory_gib"] == pytest.approx(facts["decode"]["total_gib"], rel=0.15)
    for program in (facts["prefill"], facts["copy"], facts["decode"]):
        assert program["in_place_gib"] == 32 and program["temporaries_gib"] < 0.6  # a layer's cache is 1 GiB
        assert program["other_output_bytes"] < 2**16 and not program["host_transfers"]


def test_a_step_of_decoding_8b_with_lora_launches_little_and_copies_nothing():
    counts = decoded("llama3_8b_lora.yaml", "--lora")["decode"]
    assert counts["launches"] <= 800 and counts["waits"] <= 4 and counts["copy_ms"] <= 0.5
    workload, plan = estimated("h100-1", "llama3_8b_lora.yaml")
    sampling = plan_sampling(workload.architecture, workload.specs, "bfloat16", plan.hardware, Demand(64, 1024, 64))
    assert 1e3 * step_seconds(workload, sampling, plan.hardware, sequences=64, position=1) >= counts["ms"]


@pytest.mark.parametrize(
    "recipe", ["qwen3_5_9b.yaml", "gpt_oss_20b_lora.yaml", *slow("gemma3_4b.yaml", "qwen3_30b_a3b.yaml")]
)
def test_no_family_waits_or_copies_as_it_decodes(recipe):
    counts = decoded(recipe)["decode"]
    assert counts["waits"] <= 4 and counts["copy_ms"] <= 0.5


def test_a_plan_that_samples_writes_those_programs_too_and_a_small_card_compiles_them(tmp_path):
    facts, _ = dumped(tmp_path, "l4-1", *TWO_LAYERS, *GRPO.split(), "model.architecture.vocab_size=1024")
    assert facts["attention"] == "flash" and facts["sampling"]["compiled"]
    assert all(
        '"decoding' in (tmp_path / f"{name}.txt").read_text().replace("\\", "") for name in ("prefill", "decode")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "target"), [("llama3_8b_lora.yaml", "h100-1"), ("llama3_8b.yaml", "h100-8")])
def test_grpo_on_8b_fits_with_all_its_answers_at_once(recipe, target):
    sampling = inspected(recipe, target, GRPO)["sampling"]
    assert sampling["compiled"] and sampling["sequences"] == 64 and sampling["mesh"]["fsdp"] == 1


@pytest.mark.slow
def test_distilling_holds_neither_models_logits_and_the_plan_counts_the_teacher():
    shape = {"layers": 4, "hidden_size": 5120, "heads": 40, "kv_heads": 8, "mlp_size": 17408, "vocab_size": 128256}
    teacher = " ".join(f"distill.architecture.{name}={size}" for name, size in shape.items())
    method = "objective=distill distill.answers=data distill.teacher=not/downloaded"
    inspected("llama3_8b.yaml", "h100-2", f"model.architecture.layers=2 {method} {teacher}")
