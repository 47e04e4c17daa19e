"""Each fast form of the computation against a plain one, on the chips that are present."""

import dataclasses
import functools
import math
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from model import platforms
from model.architecture import Architecture
from model.attention import CHECKED_LENGTH, kernel_problem
from model.grouped import grouped_problem, grouping
from model.ops import quantize
from model.ops.eight_bit import EightBit, project_in_eight_bits
from model.ops.matmul import project
from model.sharding import MeshShape, make_mesh
from train.commands.check.generated import packed_rows, repeated_updates
from train.config.schema import OptimizerConfig
from train.layout import Layout
from train.learner import Learner, starting_masters
from train.objectives import next_token_loss
from train.plan.flags import compiler_options
from train.plan.hardware import Hardware
from train.step import Step
from train.workload import Workload

SMALL = Architecture(layers=3, hidden_size=256, heads=4, kv_heads=2, mlp_size=512, vocab_size=1000, head_dim=64)
# Of a weight's gradient. Rounding stays well below these, and a wrong mask or a lost shard is far above.
TOLERANCES = {"bfloat16": 0.06, "float32": 1e-3, "float8": 0.3, "int8": 0.1}
PROJECTION_SIZE = {"cpu": 256, "gpu": 8192, "tpu": 8192}
COLLECTIVE_VALUES = {"cpu": 1 << 18, "gpu": 1 << 26, "tpu": 1 << 26}
Trained = tuple[float, dict[str, np.ndarray]]  # the last loss, and Adam's running mean of each weight's gradient


class Mismatch(Exception):
    """A result that differs from the reference's."""


def attention(kernel: str, dtype: str) -> str:
    for head_dim, windowed in [(128, False), (64, True)]:
        if problem := kernel_problem(kernel, 8, 2, head_dim, windowed, dtype):
            raise Mismatch(f"{problem}, with heads of {head_dim}{' and a window' * windowed}")
    return f"output and gradients, on packed rows of {CHECKED_LENGTH[platforms.target()]:,} tokens"


def experts(kernel: str, dtype: str) -> str:
    for usual_rows, inputs, outputs in [(4096, 1152, 704), (1, 256, 8)]:
        if problem := grouped_problem(grouping(kernel, usual_rows), inputs, outputs, dtype):
            raise Mismatch(f"{problem}, with matrices of {outputs} x {inputs}")
    return "output and gradients, on uneven and empty groups"


def quantised_weights() -> str:
    values = np.random.default_rng(0).standard_normal((1280, 1088), "f")
    expand = functools.partial(quantize.expand, dtype=np.float32, table_lookups=platforms.choices().table_lookups)
    kinds: list[quantize.Kind] = ["nf4", "int8"]
    for kind in kinds:
        found = jax.jit(expand)(quantize.stored_codes(values, kind), quantize.stored_scales(values))
        if not np.allclose(found, quantize.round_trip(values, kind), rtol=1e-5):
            raise Mismatch(f"{kind} expands to other values than NumPy's")
    return "nf4 and int8 expand as in NumPy"


def _least_seconds(program: Callable[[], Any]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(program()), number=1, repeat=5))


def _speed_up(dtype: str, matmul_dtype: str) -> float:
    """Of one square projection, with the finding of its scales."""
    x = jax.random.normal(jax.random.key(0), (2, *[PROJECTION_SIZE[platforms.target()]] * 2), dtype)
    forms = project, functools.partial(project_in_eight_bits, EightBit(matmul_dtype, (), row_parallel=False))
    plain, fast = (_least_seconds(functools.partial(jax.jit(form), *x)) for form in forms)
    return plain / fast


def collectives(hardware: Hardware) -> str:
    count, mesh = hardware.chips, make_mesh(MeshShape(fsdp=hardware.chips), jax.devices())
    part = COLLECTIVE_VALUES[hardware.chip.platform] // count

    def wrong_values() -> Array:
        own = lax.axis_index("fsdp") + 1.0
        gathered = lax.all_gather(jnp.full(part, own), "fsdp")
        scattered = lax.psum_scatter(gathered * own, "fsdp")
        wrong = (gathered != jnp.arange(1, count + 1)[:, None]).sum()
        return lax.psum(wrong + (~jnp.isclose(scattered, own * (count * (count + 1) / 2))).sum(), "fsdp")

    program = jax.jit(jax.shard_map(wrong_values, mesh=mesh, in_specs=(), out_specs=P(), check_vma=False))

    def exchange() -> None:
        if wrong := int(program()):
            raise Mismatch(f"{wrong:,} values are wrong after a gather and a scatter")

    fastest = _least_seconds(exchange)
    planned = f"{hardware.fast_gbs:,.0f}" + (
        f", and {hardware.chip.network_gbs:g} between hosts" * (hardware.groups > 1)
    )
    return f"at least {2 * 4 * part * (count - 1) / fastest / 1e9:,.1f} GB/s a chip (planned: {planned})"


def _agreement(trained: Trained, standard: Trained, its_name: str, tolerance: float) -> str:
    (loss, found), (expected_loss, expected) = trained, standard
    errors = {name: np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items()}
    for name, error in errors.items():
        if not error < tolerance:
            raise Mismatch(f"the gradient of {name} differs from {its_name}'s by {error:.1%}")
    if not math.isclose(loss, expected_loss, rel_tol=tolerance / 20):
        raise Mismatch(f"the loss is {loss:.4f}, and {its_name}'s {expected_loss:.4f}")
    return f"gradients within {max(errors.values()):.1e} of {its_name}'s"


@dataclasses.dataclass
class Updates:
    """Two updates of a small model under each layout, against float32 with dense attention and whole weights."""

    hardware: Hardware
    dtype: str
    kernel: str

    def variants(self) -> dict[str, dict[str, Any]]:
        chips = self.hardware.chips
        fsdp = math.gcd(chips, 32)  # what divides the small model
        split: dict[str, Any] = {"mesh": MeshShape(chips // fsdp, fsdp)}
        variants: dict[str, dict[str, Any]] = {
            "fsdp" if fsdp > 1 else "plain": split,
            "remat": split | {"remat": "full"},
        }
        variants |= {f"offloaded {what}": split | {"offload": what} for what in ("optimizer", "activations")}
        if fsdp > 1:
            variants["tensor"] = {"mesh": MeshShape(chips // fsdp, fsdp // 2, tensor=2)}
            variants["context"] = {"mesh": MeshShape(chips // fsdp, fsdp // 2, context=2), "mlp_pieces": 2}
        return variants

    def _train(self, dtype: str, matmul_dtype: str | None = None, **settings: Any) -> Trained:
        hardware, length = self.hardware, CHECKED_LENGTH[self.hardware.chip.platform]
        layout = Layout(MeshShape(hardware.chips), 1, "none", "none", self.kernel, head_chunk=128)
        layout = dataclasses.replace(layout, **settings)
        workload = Workload(SMALL, dtype, length, OptimizerConfig(), next_token_loss, evaluates=False)
        workload = dataclasses.replace(workload, matmul_dtype=matmul_dtype)
        step = Step(workload, layout, make_mesh(layout.mesh, jax.devices()))
        options = compiler_options(hardware.chip, dtype, step.mesh)
        compiled = {name: each.jitted.lower(*each.arguments).compile(options) for name, each in step.programs().items()}
        learner = Learner(step, compiled, {}, starting_masters(step, None), 0)
        *_, last = repeated_updates(learner, packed_rows(hardware.chips + 1, length, SMALL.vocab_size), 2, rate=3e-4)
        means = {
            name: jax.device_put(each.state["mu"], step.weights[name].sharding)
            for name, each in learner.masters.items()
        }
        return last["loss"] / last["count"], multihost_utils.process_allgather(means, tiled=True)

    @functools.cached_property
    def _reference(self) -> Trained:
        return self._train("float32", attention="reference")

    def compare(self, settings: dict[str, Any]) -> str:
        return _agreement(self._train(self.dtype, **settings), self._reference, "the reference", TOLERANCES[self.dtype])

    @functools.cached_property
    def _in_compute_dtype(self) -> Trained:
        return self._train(self.dtype)

    def in_eight_bits(self, matmul_dtype: str) -> str:
        found = self._train(self.dtype, matmul_dtype)
        agreement = _agreement(found, self._in_compute_dtype, self.dtype, TOLERANCES[matmul_dtype])
        return f"{agreement}, and a projection at {_speed_up(self.dtype, matmul_dtype):.2f} times its speed"
