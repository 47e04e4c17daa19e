"""A kernel that cannot be compiled, or is wrong, gives way to a slower one. The errors are those that chips raise."""

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.error_handling import MosaicError
from jax._src.pallas.triton.lowering import LoweringError
from jax.extend.core import Primitive
from jax.interpreters import mlir

from model import attention, decoding, grouped
from model.delta_rule import states
from model.kernels import Kernels
from tests.model.families.support import in_ci, save
from tests.model.formats.support import IDS
from tests.train.plan.test_plan import estimated
from tests.train.support import column, write_config
from train import api
from train.errors import TrainingError
from train.plan import kernels
from train.plan.chips import CHIPS
from train.plan.kernels import KernelFailure, lacks_memory, with_fallback

VMEM = jax.errors.JaxRuntimeError(
    "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating on stack for %splash_mha_dkv.1. "
    "Scoped allocation with size 18.50M and limit 16.00M exceeded scoped vmem limit by 2.50M."
)
SMEM = jax.errors.JaxRuntimeError(
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space smem. Used 1.10M of 1.00M."
)
SHARED = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 262144")
HBM = jax.errors.JaxRuntimeError(
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 40G of 31G.\n"
    "Largest program allocations in memory space vmem:"
)
MOSAIC = MosaicError("INTERNAL: Mosaic failed to compile TPU kernel: unsupported shape cast")
CRASH = jax.errors.JaxRuntimeError("INTERNAL: CUDA error: : CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access")


def refused(error, x):
    """`x`, unless it is lowered: as a kernel that is traced, and that the compiler then refuses."""

    def lower(*_):
        raise error

    primitive = Primitive("refused")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower)
    return x + primitive.bind(jax.lax.stop_gradient(x))


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


def refusing_attention(error, length=None):
    """At any length, or only at that one."""

    def kernel(q, *rest):
        return attention.dense.reference(refused(error, q) if length in (None, q.shape[1]) else q, *rest)

    return kernel


@pytest.fixture(scope="module")
def expected(settings, tmp_path_factory):
    return column(api.train(settings, {"output": str(tmp_path_factory.mktemp("plain")), "run.steps": 2}), "loss")


@pytest.mark.parametrize(
    ("error", "length"), [(MOSAIC, None), (VMEM, 96), *in_ci((LoweringError("Exception while lowering eqn"), 96))]
)
def test_a_run_goes_on_without_a_kernel_that_the_compiler_refuses(error, length, config, expected, monkeypatch, capsys):
    """In the start-up check, or only at the run's own length."""
    monkeypatch.setitem(attention.KERNELS, "splash", refusing_attention(error, length))
    lines = api.train(config, {"run.steps": 2, "parallel.attention": "splash"})
    np.testing.assert_allclose(column(lines, "loss"), expected, rtol=1e-5)
    (warning,) = [each for each in warnings(capsys) if "splash kernel" in each]
    assert str(error)[:60] in warning and "blockwise is used" in warning
    assert ("A program with" in warning) == bool(length)


def test_only_a_lack_of_the_chips_main_memory_is_a_matter_of_layout():
    assert [lacks_memory(error) for error in (HBM, VMEM, SMEM, SHARED, MOSAIC)] == [True, False, False, False, False]


def test_an_error_in_the_users_objective_is_not_blamed_on_a_kernel(config, monkeypatch, capsys):
    monkeypatch.setitem(attention.KERNELS, "splash", refusing_attention(MOSAIC, length=1))
    with pytest.raises(ZeroDivisionError):
        api.train(config, {"parallel.attention": "splash"}, objective=lambda log_probs, batch: 1 / 0)
    assert not [each for each in warnings(capsys) if "kernel" in each]


def test_a_crash_names_the_setting_that_avoids_the_kernel(config, command, monkeypatch, tmp_path):
    monkeypatch.setitem(attention.KERNELS, "flash", refusing_attention(CRASH))
    file = write_config(tmp_path / "config.yaml", config)
    said = command("--config", file, "parallel.attention=flash", status=1).err
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in said and "parallel.attention=cudnn" in said
    with pytest.raises(TrainingError, match="generate and load take it as attention"):
        api.load(config["model"]["source"], attention="flash")


def attempts(first, jobs, failures, dtype="bfloat16"):
    """The kernels that are tried on an H100. A failure of None is a whole program's."""
    tried, left = [], list(failures)

    def attempt(chosen):
        tried.append(chosen)
        if left:
            raise KernelFailure(left.pop(0), "is wrong") from MOSAIC

    with_fallback(first, jobs, dtype, CHIPS["h100"], attempt)
    return tried


FLASH = Kernels("flash", "cudnn_unpacked", "triton", "triton", "triton")


def test_one_kernel_gives_way_at_a_time_until_all_are_plain():
    tried = attempts(FLASH, ["unpacked_attention", "experts", "attention"], [None] * 4 + ["attention"])
    assert tried[2] == Kernels("flash", None, "looped", "triton", "triton")
    assert tried[3:] == [Kernels(name, decoding="dense") for name in ("cudnn", "blockwise", "reference")]


def test_a_sampler_gives_up_only_kernels_that_it_runs_and_then_shows_the_error():
    assert attempts(FLASH, ["decoding", "experts"], [None])[1] == FLASH._replace(decoding="dense")
    with pytest.raises(MosaicError):
        attempts(FLASH, ["decoding", "experts"], [None] * 3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_user_who_chose_cudnn_never_gets_our_own_kernels_back(dtype):
    assert attempts(Kernels("cudnn"), [], ["attention"], dtype)[1].attention == "blockwise"


def test_a_program_that_fails_on_another_host_fails_here_too():
    with pytest.raises(KernelFailure, match="ptxas"), kernels.compiling(kernels.Trials(lambda own: [own, "ptxas"])):
        pass


@pytest.mark.parametrize("fault", ["refused", *in_ci("wrong", "refused in the program")])
def test_generate_answers_the_same_without_its_kernel(fault, settings, monkeypatch, capsys):
    def faulty(how, q, k, v, slots, last):
        is_refused = fault == "refused" or (fault != "wrong" and k.shape[2] < decoding.CHECKED_LENGTH)
        return decoding.mosaic.attend(
            how, refused(VMEM, q) if is_refused else q, k, v, slots, last - (fault == "wrong")
        )

    monkeypatch.setitem(decoding.KERNELS, "mosaic", faulty)
    source, how = settings["model"]["source"], {"max_new_tokens": 5, "temperature": 1, "seed": 0, "dtype": "float32"}
    assert api.generate(source, ["rain"], attention="splash", **how) == api.generate(source, ["rain"], **how)
    (warning,) = warnings(capsys)
    assert ("differs from the reference" if fault == "wrong" else "memory space vmem") in warning


@pytest.mark.ci
def test_a_loaded_model_keeps_the_kernels_that_work(visible_devices, tmp_path, monkeypatch, capsys):
    save("qwen3.5 moe", tmp_path)
    monkeypatch.setitem(states.KERNELS, "triton", lambda *given: [x / 2 for x in states.KERNELS["looped"](*given)])
    monkeypatch.setattr(grouped.triton, "product", lambda x, *_: refused(MOSAIC, x))
    model = api.load(tmp_path, attention="flash")
    assert model.execution.kernels == Kernels("flash", decoding="triton") and len(warnings(capsys)) == 2
    np.testing.assert_allclose(model(IDS), api.load(tmp_path)(IDS), atol=1e-4)


def test_an_unknown_kernel_is_refused_with_the_choices(settings, command):
    assert "auto, splash" in command("generate", settings["model"]["source"], "--attention", "fast", status=2).err


@pytest.mark.parametrize(
    ("target", "name", "settings", "is_used"),
    [
        ("h100-8", "llama3_8b.yaml", {}, True),
        ("h100-8", "gemma3_4b.yaml", {}, True),
        ("a100-8", "gemma3_4b.yaml", {}, False),  # heads of 256
        ("h100-1", "gpt_oss_20b_lora.yaml", {}, False),  # sinks
        ("h100-1", "llama3_8b_dpo.yaml", {}, False),  # a row holds a pair
        ("h100-8", "llama3_8b.yaml", {"batch.packing": True}, False),
        ("h100-8", "llama3_8b.yaml", {"parallel.attention": "flash"}, False),
        ("v6e-8", "llama3_8b.yaml", {}, False),
    ],
)
def test_cudnn_takes_rows_of_one_example_where_it_can(target, name, settings, is_used):
    layout = estimated(target, name, **{"batch.packing": False} | settings)[1].chosen.layout
    assert bool(layout.kernels.unpacked_attention) == ("cuDNN" in str(layout)) == is_used


def test_the_experts_are_tried_at_the_tile_that_training_takes(monkeypatch):
    tried = []
    monkeypatch.setattr(kernels, "kernel_problem", lambda *_: None)
    monkeypatch.setattr(kernels, "grouped_problem", lambda *given: tried.append(given[:3]))
    architecture = estimated("h200-8", "qwen3_30b_a3b.yaml")[0].architecture
    kernels.Trials().of_rows(Kernels("flash", experts="triton"), architecture, "bfloat16", length=512, tokens=8192)
    assert tried == [(("triton", 128), 2048, 1536), (("triton", 128), 768, 2048)]
