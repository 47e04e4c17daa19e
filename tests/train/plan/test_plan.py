import dataclasses
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.collectives import bytes_received
from benchmarks.plan_table import faults
from model import platforms
from model.sampling.choice import Sampling
from model.sampling.programs import Programs
from model.sharding import MeshShape
from tests.model.families.support import in_ci, slow
from tests.model.support import mesh_of
from tests.train.support import environment
from train import api
from train.answers.live_weights import LiveWeights
from train.answers.sampler import Sampler
from train.config.load import SHIPPED, load_config
from train.config.schema import ParallelConfig
from train.config.updates import rows_from_data
from train.inputs.architecture import stated_architecture
from train.inputs.trained_parts import stated_adapter, workload_for
from train.methods import loss_of
from train.plan import flags, planner
from train.plan.chips import CHIPS, GIB
from train.plan.planner import make_plan, refusal
from train.plan.sampling import Demand, plan_sampling
from train.plan.sampling_time import Answers, sampling_seconds
from train.plan.search import host_bytes_needed
from train.plan.targets import named_hardware
from train.step import TrainStep


def inspected(target):
    """In a process of its own, without the flags that make tiny models compile quickly."""
    code = (
        f"import json, benchmarks.plan_table as table; print(json.dumps(table.inspect('llama3_8b.yaml', '{target}')))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment(optimised=True)))


def estimated(target, name="llama3_8b.yaml", rows_per_chip=32, **overrides):
    config, hardware = load_config(name, overrides), named_hardware(target)
    architecture = stated_architecture(config)
    workload = workload_for(
        config, architecture, stated_adapter(config, architecture), hardware.chip.fastest_dtype, loss_of(config)
    )
    return workload, make_plan(workload, config.parallel, hardware, rows_per_chip * hardware.chips, None)


@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("*8b*.yaml")))
def test_the_8b_recipes_state_the_real_model(name):
    assert estimated("v6e-8", name)[0].architecture.parameters == 8_030_261_248


def test_what_the_user_sets_is_kept():
    layout = estimated("v6e-8", **{"parallel.mesh.tensor": 2, "parallel.remat": "full", "parallel.micro_rows": 3})[
        1
    ].chosen.layout
    assert (layout.mesh.tensor, layout.remat, layout.micro_rows) == (2, "full", 3)


@pytest.mark.parametrize(
    ("target", "length", "is_cut"), [("h100-8", 8192, False), ("h100-8", 131072, True), ("h100-32", 524288, True)]
)
def test_rows_are_cut_only_when_they_are_long(target, length, is_cut):
    plan = estimated(target, rows_per_chip=1, **{"batch.length": length})[1]
    assert plan.fits and (plan.chosen.layout.mesh.context > 1) == is_cut


def test_long_rows_that_train_can_be_evaluated():
    workload, trained = estimated("v6e-1", "llama3_8b_lora.yaml", 1, **{"batch.length": 49152})
    frozen, parallel = dataclasses.replace(workload, trains=False), ParallelConfig(remat="none", offload="none")
    assert trained.fits and make_plan(frozen, parallel, trained.hardware, 1, None).fits


@pytest.mark.parametrize(
    ("length", "devices", "rows"), [(8192, 256, 256), (40000, 8, 8), (131072, 8, 2), (524288, 32, 2), (2**20, 4, 1)]
)
def test_an_unstated_update_needs_no_long_row_for_each_device(length, devices, rows):
    assert rows_from_data(100, length, devices, 2048, 0) == rows


def test_spare_memory_is_spent_on_speed():
    assert estimated("v5p-64")[1].chosen.layout.remat == "none"


@pytest.mark.parametrize("target", ["v6e-16x2", "h100-16"])
def test_only_the_data_axis_crosses_slow_links_when_memory_allows(target):
    assert estimated(target)[1].chosen.layout.mesh.data % 2 == 0


def test_fsdp_crosses_slow_links_when_it_must():
    _, plan = estimated("a100_40gb-32", "llama3_70b.yaml")
    assert plan.fits and plan.chosen.layout.mesh.fsdp * plan.chosen.layout.mesh.tensor > 8


def test_fsdp_crosses_hosts_rather_than_offload():
    _, plan = estimated("h200-16", "llama3_70b.yaml")
    assert plan.fits and (plan.chosen.layout.offload, plan.chosen.layout.mesh.data) == ("none", 1)


def test_offloaded_activations_are_not_taken_to_move_for_free():
    settings = {"parallel.micro_rows": 8, "parallel.remat": "none", "parallel.mesh.fsdp": 8}
    kept, moved = (
        estimated("h100-8", **settings, **{"parallel.offload": what})[1].chosen.estimate
        for what in ("none", "activations")
    )
    assert moved.seconds - kept.seconds == pytest.approx(4 * 2 * moved.host_bytes / 16e9)  # 4 micro-batches, both ways


@pytest.mark.parametrize(
    ("target", "name", "settings", "published"),
    [
        ("v6e-8", "llama3_8b.yaml", {"batch.length": 8192}, 7139),  # MaxText
        ("h100-1", "llama3_8b_lora.yaml", {"batch.length": 4096}, 12473),  # NeMo Automodel
        ("h100-8", "llama3_8b.yaml", {"batch.length": 8192, "model.matmul_dtype": "float8"}, 14451),  # Megatron-Bridge
        ("b200-8", "llama3_8b.yaml", {"batch.length": 8192, "model.matmul_dtype": "float8"}, 30624),  # the same
    ],
)
def test_no_estimate_promises_more_than_others_have_measured(target, name, settings, published):
    """In tokens a second on each chip."""
    workload, plan = estimated(target, name, **settings)
    assert 0.55 * published < 32 * workload.length / plan.chosen.estimate.seconds <= 1.05 * published


def test_generation_is_estimated_below_tensorrt_llms():
    """It measured 15,220 tokens a second in float8, with 1,000 tokens in and out."""
    workload, plan = estimated("h100-1")
    specs, demand = workload.architecture.weights, Demand(3000, 2000, 3000 * 1000)
    sampling = plan_sampling(workload.architecture, specs, "bfloat16", plan.hardware, demand)
    seconds = sampling_seconds(workload, sampling, plan.hardware, Answers(3000, 1, 1000, 1000, 1000))
    assert 0.3 * 15220 < 3000 * 1000 / seconds <= 15220


def test_the_host_must_hold_a_saves_copy_and_a_pool_that_has_doubled():
    workload, plan = estimated("h100-8")
    assert host_bytes_needed(plan.chosen, plan.hardware) == pytest.approx(12 * 8.03e9 / 8, rel=0.01)
    small = dataclasses.replace(plan.hardware, chip=dataclasses.replace(plan.hardware.chip, host_gib=10))
    too_small = make_plan(workload, ParallelConfig(), small, 256, None)
    assert not too_small.fits and "to offload and save" in refusal(workload, ParallelConfig(), too_small)
    offloaded = estimated("h100-8", **{"parallel.offload": "optimizer", "parallel.mesh.fsdp": 8})[1]
    assert host_bytes_needed(offloaded.chosen, plan.hardware) == 16 * GIB  # for 11.2


def test_a_plans_speed_and_duration_include_sampling_and_say_how_far_to_trust_them(monkeypatch, command):
    monkeypatch.setattr("train.commands.plan.forecast.compile_only_devices", lambda _: None)
    arguments = ["plan", "--config", "llama3_8b_lora.yaml", "--target", "a100-1", "--json", "objective=grpo"]
    settings = ["grpo.max_new_tokens=1024", "data.max_length=2048", "run.steps=10"]
    printed = command(*arguments, *settings)
    facts = json.loads(printed.out)
    update, sampling = facts["estimated_seconds"] / 10, facts["sampling"]["estimated_seconds"]
    assert 1024 * 15e9 / 2039e9 < sampling < update  # each step reads the weights
    assert facts["estimated_tokens_per_second"] == pytest.approx(facts["global_rows"] * 2048 / update, rel=0.01)
    again = json.loads(command(*arguments, *settings, "grpo.iterations=4").out)["estimated_seconds"] / 10
    assert 4 < (again - sampling) / (update - sampling) < 5
    assert "and their sampling" in printed.err and "another chip (h100)" in facts["trust"] in printed.err


def test_xla_schedules_for_the_memory_that_the_plan_leaves():
    (share,) = flags.scheduler_budget(CHIPS["h100"], 10 * GIB, 60 * GIB).values()
    assert share / 100 * (0.8 * 79.6 - 10) == pytest.approx(60, rel=0.01)
    assert not flags.scheduler_budget(CHIPS["v6e"], 10 * GIB, 20 * GIB)


@pytest.mark.parametrize(
    ("target", "advice"), [("v6e-1", r"is v6e-4\. .*try LoRA"), ("v5e-1", r"is v5e-\d+\. .*try QLoRA")]
)
def test_a_misfit_names_a_larger_slice_and_a_lighter_method(target, advice):
    workload, plan = estimated(target)
    assert not plan.fits
    assert re.search(advice, refusal(workload, ParallelConfig(), plan))


def test_the_next_layout_is_tried_when_the_compiler_finds_more_than_the_estimate(monkeypatch):
    workload, first = estimated("v6e-8")
    monkeypatch.setattr(
        planner,
        "_compile",
        lambda _, chosen, hardware, *__: planner.Plan(hardware, chosen, chosen.estimate.memory_bytes + 5 * GIB),
    )
    plan = make_plan(workload, ParallelConfig(), first.hardware, 256, [])
    assert plan.fits and plan.chosen.estimate.memory_bytes < first.memory_bytes


def test_memory_counts_what_stays_on_the_chip_between_programs(eight_devices, config):
    facts = api.plan(config, {"parallel.mesh": MeshShape(fsdp=8)._asdict()})
    accumulate, state = facts["programs"]["accumulate"], facts["programs"]["apply"]["arguments"]
    assert accumulate["other_resident"] == pytest.approx(state / 2, rel=0.01)  # the two moments, of four arrays
    assert accumulate["unaliased_outputs"] < 1000


def test_options_that_the_user_set_or_the_compiler_lacks_are_left_out(monkeypatch):
    monkeypatch.setitem(
        flags.OPTIONS, "v6e", {"xla_cpu_enable_fast_math": False, "xla_cpu_enable_fast_min_max": False, "xla_gone": 1}
    )
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_cpu_enable_fast_math=true")
    assert flags.compiler_options(CHIPS["v6e"], "bfloat16", mesh_of()) == {"xla_cpu_enable_fast_min_max": False}


def test_collectives_are_counted_through_loops():
    import jax
    from jax.sharding import PartitionSpec as P

    def gathers(x):
        return jax.lax.map(lambda part: jax.lax.all_gather(part, "fsdp").sum(), x)

    program = jax.jit(
        jax.shard_map(gathers, mesh=mesh_of(fsdp=4), in_specs=P(None, "fsdp"), out_specs=P(), check_vma=False)
    )
    assert bytes_received(program.lower(jax.numpy.ones((5, 400))).compile().as_text(), 1) == 5 * 300 * 4


@pytest.mark.parametrize(
    ("shape", "fault"),
    [
        ("f32[114688,16128]", "logits"),
        ("bf16[16,32,896,896]", "attention matrix"),
        ("bf16[32,14336,4096]", "unsharded"),
    ],
)
def test_the_search_for_forbidden_arrays_finds_them(shape, fault):
    workload, plan = estimated("v6e-8", **{"parallel.micro_rows": 16, "parallel.mesh.fsdp": 8})
    (found,) = faults(
        f"{shape} f32[4096,16128] bf16[1,14336,4096]", SimpleNamespace(workload=workload, layout=plan.chosen.layout)
    )
    assert found.startswith(fault)


@pytest.mark.parametrize(
    ("name", "target", "overrides"),
    [
        ("llama3_8b.yaml", "v6e-8", {}),
        ("llama3_8b.yaml", "v5e-8", {"parallel.offload": "all", "batch.length": 1408}),
        ("llama3_8b_qlora.yaml", "v5e-1", {}),
        pytest.param("qwen3_30b_a3b.yaml", "v5p-16", {"parallel.mesh.expert": 2}, marks=pytest.mark.ci),
        pytest.param("gpt_oss_20b_lora.yaml", "v6e-4", {}, marks=pytest.mark.slow),
        pytest.param("gemma3_4b.yaml", "v6e-8", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_9b.yaml", "v5p-8", {}, marks=pytest.mark.ci),
        ("llama3_8b.yaml", "v5p-16", {"batch.length": 131072, "model.matmul_dtype": "int8"}),
        pytest.param("llama3_8b.yaml", "tpu7x-8", {"model.matmul_dtype": "float8"}, marks=pytest.mark.slow),
    ],
)
def test_the_recipes_lower_for_a_tpu_with_its_kernel(name, target, overrides, monkeypatch):
    """As far as a TPU's programs get without libtpu. On this mesh of CPUs the kernel would be interpreted."""
    monkeypatch.setattr(platforms, "target", lambda: "tpu")
    workload, plan = estimated(target, name, **overrides)
    layout = plan.chosen.layout
    texts = [
        program.jitted.trace(*program.arguments).lower(lowering_platforms=("tpu",)).as_text()
        for program in TrainStep(workload, layout, mesh_of(*layout.mesh)).programs().values()
    ]
    assert any("tpu_custom_call" in text and "splash" in text for text in texts)
    assert any("@gmm" in text for text in texts) == bool(workload.architecture.mixture)
    codes = {"int8": "i8", "float8": "f8E4M3FN"}.get(workload.matmul_dtype)
    assert not codes or any(re.search(rf"dot_general.*x{codes}>, .*x{codes}>", text) for text in texts)


@pytest.mark.parametrize(
    "name", [*in_ci("llama3_8b_lora.yaml", "gpt_oss_20b_lora.yaml"), *slow("qwen3_5_9b.yaml", "gemma3_4b.yaml")]
)
def test_grpo_and_its_sampler_lower_for_a_tpu(name, monkeypatch):
    monkeypatch.setattr(platforms, "target", lambda: "tpu")
    monkeypatch.setattr(Programs, "widest", lambda _: {})  # this mesh of CPUs cannot compile them
    settings = {"objective": "grpo", "grpo": {"beta": 0.1}, "lora.rank": 16, "parallel": {"mesh": {"fsdp": 8}}}
    workload, plan = estimated("v6e-8", name, **settings)
    step = plan.train_step = TrainStep(workload, plan.chosen.layout, mesh_of(*plan.chosen.layout.mesh))
    _, sampling, programs = Sampler(LiveWeights(workload, plan), [0]).plan(Sampling(1.0), Demand(64, 2048, 8192))
    traced = [program.jitted.trace(*program.arguments) for program in step.programs().values()]
    traced += [programs.traced("prefill", 8), programs.traced("decode", sampling.size.slots)]
    accumulate, *_, prefill, decode = [each.lower(lowering_platforms=("tpu",)).as_text() for each in traced]
    assert "splash" in accumulate and all('kernel_name = "decoding"' in text for text in (prefill, decode))
    assert sampling.mesh.fsdp == 1 and (sampling.mesh == MeshShape(tensor=8) or "llama" not in name)
    assert not re.search(r"all_gather.*x14336x", decode)  # no weight is gathered for a token


@pytest.mark.ci
def test_the_8b_recipe_compiles_for_a_v6e_8_and_fits():
    pytest.importorskip("libtpu")
    facts = inspected("v6e-8")
    assert (facts["fits"], facts["offload"], facts["attention"], facts["compilations"]) == (True, "none", "splash", 1)
    assert facts["micro_tokens_per_chip"] >= 3584
    assert facts["estimated_memory_gib"] == pytest.approx(facts["memory_gib"], rel=0.15)
    assert facts["faults"] == []
