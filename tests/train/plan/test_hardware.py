"""The machines that `podtune plan` knows or is told of, and how long it expects a run to take there."""

import json
from types import SimpleNamespace

import pytest

from tests.train.support import metrics, write_config
from train import api
from train.errors import ConfigError
from train.inputs import duration
from train.plan import targets
from train.plan.chips import CHIPS, GIB
from train.plan.hardware import present_hardware, sizes
from train.plan.kernels import kernels_for
from train.plan.targets import named_hardware

CARD = "name: rtx6000\nchips: 4\nchips_per_host: 2\n"
CARD += "tflops: 364\nmemory_gib: 48\nmemory_gbs: 960\ncompute_capability: 8.9\n"


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(targets, "installed_cuda_extra", lambda: None)


def present(kind, capability="9.0", platform="gpu"):
    device = SimpleNamespace(
        platform=platform,
        device_kind=kind,
        compute_capability=capability,
        process_index=0,
        client=SimpleNamespace(process_index=lambda: 0),
        memory_stats=lambda: {"bytes_limit": 10 * GIB},
    )
    return present_hardware([device], 64 * GIB)


@pytest.mark.parametrize(
    ("kind", "name"),
    {
        "NVIDIA B200": "b200",
        "NVIDIA GH200 480GB": "gh200",
        "NVIDIA GH200 144G HBM3e": "gh200_144gb",
        "NVIDIA H200": "h200",
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100_pcie",
        "NVIDIA H100 NVL": "h100_nvl",
        "NVIDIA H800": "h800",
        "NVIDIA A100-SXM4-80GB": "a100",
        "NVIDIA A100 80GB PCIe": "a100_pcie",
        "NVIDIA A100-PCIE-40GB": "a100_40gb_pcie",
        "NVIDIA L40S": "l40s",
        "NVIDIA L4": "l4",
        "NVIDIA A10": "a10",
        "NVIDIA A10G": "a10g",
        "NVIDIA GeForce RTX 3090": "rtx3090",
        "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA GeForce RTX 5090": "rtx5090",
        "Tesla T4": "t4",
        "TPU v5 lite": "v5e",
        "TPU v5": "v5p",
        "TPU7x": "tpu7x",
    }.items(),
)
def test_a_device_is_planned_as_what_it_is_with_the_memory_that_it_has(kind, name):
    hardware = present(kind, platform=CHIPS[name].platform)
    assert (hardware.chip.name, hardware.rated, hardware.chip.memory_gib) == (name, True, 10)


@pytest.mark.parametrize(
    ("kind", "capability", "kernel", "dtype"),
    [
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "8.9", "flash", "bfloat16"),
        ("NVIDIA RTX A6000", "8.6", "flash", "bfloat16"),
        ("Tesla V100-SXM2-16GB", "7.0", "blockwise", "float32"),
        ("AMD Instinct MI300X", "gfx942", "blockwise", "bfloat16"),
    ],
)
def test_an_unknown_card_gets_the_kernel_of_its_generation_and_no_rating(kind, capability, kernel, dtype):
    hardware = present(kind, capability)
    assert (hardware.rated, hardware.chip.fastest_dtype) == (False, dtype)
    assert kernels_for(dtype, hardware.chip)[0] == kernel


def test_every_machine_is_found_by_its_name():
    for machine in (machine for chip in CHIPS.values() for machine in sizes(chip)):
        assert named_hardware(machine.name) == machine
    assert named_hardware("H100-PCIe-4") == named_hardware("h100_pcie-4")
    assert named_hardware("h100_pcie-4").fast_gbs < named_hardware("h100-4").fast_gbs / 5


def test_a_tpu7x_slice_is_named_after_its_devices_of_which_a_chip_has_two():
    hardware = named_hardware("tpu7x-128")
    assert (hardware.chips, hardware.shape, hardware.chips_per_host) == (128, (4, 4, 4), 8)


def test_a_t4_computes_in_float32_and_is_warned_off_bfloat16(command, no_compiler):
    arguments = ("plan", "--config", "llama3_8b_qlora.yaml", "--target", "t4-1")
    assert "no bfloat16" in command(*arguments).err
    printed = command(*arguments, "model.compute_dtype=auto")
    assert "in float32" in printed.out and "no bfloat16" not in printed.err


def test_a_file_describes_any_other_chip(command, no_compiler, tmp_path):
    (file := tmp_path / "card.yaml").write_text(CARD)
    facts = json.loads(command("plan", "--config", "llama3_8b_lora.yaml", "--target", file, "--json").out)
    assert (facts["target"], facts["limit_gib"], facts["attention"]) == ("rtx6000-4", 44.16, "flash")
    assert named_hardware(str(file)).groups == 2
    file.write_bytes(b"\xef\xbb\xbf" + CARD.replace("\n", "\r\n").encode())
    assert named_hardware(str(file)).name == "rtx6000-4"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_gib", "memory_gb", "unknown key memory_gb. Did you mean memory_g"),
        ("tflops: 364\n", "", "tflops is required"),
        ("48", "48 GB", "memory_gib is '48 GB'"),
        ("compute_capability: 8.9\n", "", "compute_capability, such as 8.9"),
        ("8.9", "89", "compute_capability is 89"),
        ("chips: 4", "chips: 3", "whole hosts"),
    ],
)
def test_a_mistake_in_that_file_is_named(old, new, message, tmp_path):
    (file := tmp_path / "card.yaml").write_text(CARD.replace(old, new))
    with pytest.raises(ConfigError, match=message):
        named_hardware(str(file))


def test_without_the_compiler_a_gpu_is_estimated_and_says_so(command, no_compiler, tmp_path):
    arguments = ("plan", "--config", "llama3_8b.yaml", "--target", "h100-8")
    printed = command(*arguments, "--json")
    facts = json.loads(printed.out)
    assert (facts["fits"], facts["programs"], facts["attention"]) == (True, {}, "flash")
    assert facts["memory_gib"] < facts["limit_gib"]
    assert "estimated, not compiled" in printed.err
    assert "cuda extra" in command(*arguments, "--dump", tmp_path, status=2).err


def test_the_duration_counts_the_updates_that_training_takes(command, config, no_compiler, monkeypatch, tmp_path):
    file = write_config(tmp_path / "config.yaml", config | {"cache": str(tmp_path / "cache")})

    def planned(*overrides):
        printed = command("plan", "--config", file, "--target", "t4-1", "--json", *overrides)
        return json.loads(printed.out), printed.err

    monkeypatch.setattr(duration, "MOST_TOKENISED_BYTES", 100)
    facts, said = planned()
    assert (facts["steps"], facts["estimated_seconds"]) == (None, None) and "podtune preview" in said
    api.train(file)
    facts, said = planned()
    assert facts["steps"] == len(metrics(config["output"])) and "Duration, estimated" in said
    long, longer = (planned(f"run.epochs={epochs}")[0]["estimated_seconds"] for epochs in (1000, 3000))
    assert longer == pytest.approx(3 * long, rel=0.02)


def test_a_stated_number_of_updates_needs_no_data_or_tokenizer(command, no_compiler):
    arguments = ("--target", "h100-8", "--json", "data.train=gs://bucket/chats.jsonl", "run.steps=1000")
    facts = json.loads(command("plan", "--config", "llama3_8b.yaml", *arguments).out)
    tokens = 1000 * 256 * 896
    assert facts["estimated_seconds"] == pytest.approx(tokens / facts["estimated_tokens_per_second"], rel=1e-3)
