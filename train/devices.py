"""Starting this machine's devices, and planning and loading a model on them."""

import os
from pathlib import Path

import jax

from model.attention import kernel_problem
from train.cluster import Cluster
from train.config import ParallelConfig
from train.console import warn
from train.errors import ConfigError
from train.host import extra_for_accelerator
from train.plan.hardware import GPU_MEMORY_SHARE, Hardware, host_memory_bytes, present_hardware
from train.plan.planner import Plan, make_plan, refusal
from train.plan.search import kernel_for
from train.recipe import Recipe


def configure_process() -> None:
    """Settings for the whole process, which must precede its first use of a device."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    os.environ.setdefault(
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_memory_bytes() >> 30)
    )  # for offloading; else 64


def start_devices() -> Hardware:
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"JAX cannot start the devices that were asked for: {str(error).partition(chr(10))[0]}\n"
            "Install podtune's tpu or cuda extra, or set JAX_PLATFORMS=cpu."
        ) from None
    chose_cpu = "cpu" in (jax.config.jax_platforms or "")  # type: ignore[attr-defined]
    if devices[0].platform == "cpu" and not chose_cpu and (extra := extra_for_accelerator()):
        raise ConfigError(
            f"This machine has an accelerator, but JAX sees only the CPU. Install podtune's {extra} extra "
            f"(pip install '.[{extra}]' in its folder), or set JAX_PLATFORMS=cpu to use the CPU."
        )
    return present_hardware(devices)


def cache_programs(folder: Path) -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # it would put the folder's path in each key


def checked_attention(recipe: Recipe, parallel: ParallelConfig, hardware: Hardware, cluster: Cluster) -> str:
    """The kernel that was asked for if it is right on this hardware, else one that is."""
    architecture = recipe.architecture
    wanted = kernel_for(recipe, hardware) if parallel.attention == "auto" else parallel.attention
    sizes = (architecture.heads, architecture.kv_heads, architecture.head_dim, bool(architecture.sliding_window))
    for kernel in dict.fromkeys([wanted, "blockwise"] if wanted != "reference" else []):
        if not (problem := next(filter(None, cluster.share(kernel_problem(kernel, *sizes, recipe.dtype))), None)):
            return kernel
        warn(f"The {kernel} attention kernel {problem}, so a slower one is used.")
    return "reference"


def plan_here(recipe: Recipe, parallel: ParallelConfig, hardware: Hardware, rows: int, cluster: Cluster) -> Plan:
    if hardware.chip.platform == "cpu" and parallel.offload not in ("auto", "none"):
        warn("parallel.offload saves nothing on a CPU, whose memory is the host's.")
    checked = parallel.model_copy(update={"attention": checked_attention(recipe, parallel, hardware, cluster)})
    plan = make_plan(recipe, checked, hardware, rows, jax.devices())
    if not plan.fits:
        raise ConfigError(refusal(recipe, parallel, plan))
    return plan
