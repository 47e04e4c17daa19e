import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from model import attention, sharding
from model.architecture import Architecture
from model.kernels import Kernels
from model.ops import eight_bit
from tests.model.families.support import in_ci, slow
from tests.train.support import podtune
from train.commands.check import kernels, speed, updates
from train.plan.hardware import present_hardware
from train.plan.targets import named_hardware


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(speed, "ONE_BILLION", Architecture(2, 64, 4, 2, 128, 512))
    monkeypatch.setattr(updates, "SMALL", Architecture(2, 64, 2, 2, 64, 300))
    monkeypatch.setattr(updates.UpdateChecks, "variants", lambda _: {"fsdp": {"mesh": sharding.MeshShape(4, 2)}})


def outcomes(printed):
    return {each["name"]: each["passed"] for each in json.loads(printed.out)["checks"]}


@pytest.mark.ci
def test_a_kernel_that_leaks_and_a_scatter_that_does_not_add_fail_and_the_rest_is_still_checked(
    small, eight_devices, command, monkeypatch
):
    def leaky(q, k, v, segments, *settings):
        return attention.dense.reference(q, k, v, jnp.minimum(segments, 1), *settings)

    monkeypatch.setitem(attention.KERNELS, "blockwise", leaky)
    monkeypatch.setattr("jax.lax.psum_scatter", lambda x, *_, **__: x[0])
    monkeypatch.setattr(updates.UpdateChecks, "variants", lambda _: {"plain": {}})
    monkeypatch.setattr(updates.UpdateChecks, "sample", lambda *_: "left out")
    monkeypatch.setattr(speed, "measure", lambda *_: 1 / 0)
    printed = command("check", "--json", status=1)
    failed = ["attention: blockwise", "collectives", "updates: plain", "training"]
    assert [name for name, passed in outcomes(printed).items() if not passed] == failed
    assert "differs from the reference" in printed.err and "ZeroDivisionError" in printed.err


@pytest.mark.ci
def test_a_sound_machine_passes_and_gets_its_figures_beside_the_estimates(small, eight_devices, command):
    printed = command("check", "--json")
    report = json.loads(printed.out)
    assert report["passed"] and {"collectives", "updates: fsdp", "training"} <= outcomes(printed).keys()
    assert {"decoding: looped", "sampling: LoRA", "sampling: delta net", "save and restore"} <= outcomes(printed).keys()
    assert report["machine"]["target"] == "cpu-8" and report["machine"]["jax"]
    for name in ("tokens_per_second", "estimated_tokens_per_second", "peak_memory_gib", "estimated_memory_gib"):
        assert report["training"][name] > 0


@pytest.mark.parametrize("dtype", [*in_ci("float8"), *slow("int8")])
def test_eight_bits_pass_unless_their_scales_are_wrong(dtype, small, visible_devices, monkeypatch):
    small_model = updates.UpdateChecks(present_hardware(jax.devices(), 1 << 30), "bfloat16", Kernels())
    assert "of bfloat16's, and a projection at" in small_model.in_eight_bits(dtype)
    quantised = eight_bit.quantised
    monkeypatch.setattr(eight_bit, "quantised", lambda *given: (quantised(*given)[0], quantised(*given)[1][::-1]))
    with pytest.raises(kernels.Mismatch, match="differs from bfloat16's"):
        small_model.in_eight_bits(dtype)


@pytest.mark.ci
def test_sampling_fails_if_it_forgets_the_adapters_scale(small, visible_devices, monkeypatch):
    small_model = updates.UpdateChecks(present_hardware(jax.devices(), 1 << 30), "float32", Kernels())
    monkeypatch.setattr("model.sampling.layers.dataclasses", SimpleNamespace(replace=lambda adapter, **_: adapter))
    with pytest.raises(kernels.Mismatch, match="log-probability differs"):
        small_model.sample("LoRA")


@pytest.mark.parametrize(("target", "layers"), [("h100-8", 16), ("v5e-1", 16), ("t4-1", 8)])
def test_a_chip_trains_as_many_layers_as_it_can_hold(target, layers):
    dtype = "float32" if target == "t4-1" else "bfloat16"
    assert speed._workload(named_hardware(target), dtype)[0].architecture.layers == layers


@pytest.mark.slow
def test_the_whole_command_needs_no_network():
    printed = podtune("check", devices=4, HF_HUB_OFFLINE="1").stdout
    assert (
        "FAILED" not in printed
        and "offloaded optimizer" in printed
        and "data beside fsdp" in printed
        and "checks passed" in printed
    )
