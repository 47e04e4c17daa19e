"""One update, as three small programs of fixed shape that are dispatched without waiting.

`accumulate` adds one micro-batch's gradient to the sums. `reduce` adds up the devices' sums and takes their norm.
`apply` divides by the count, clips, and runs the optimizer. An update's size is only the number of `accumulate` calls,
so it never causes a compilation. `Learner` in `train.learner` calls them, and the planner compiles them for
chips that it does not have. `grad_acc` has the float32 gradient sums, and `totals` what the objective returns.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data.rows.batch import Batch
from model.decoder import Decoder, TargetValues
from model.dithering import dithered_whole
from model.divergence import TeacherOutputs
from model.execution import Execution
from model.packed_rows import Routing, can_share_prefix
from model.sharding import RULES, TOKEN_AXES, gather, stages_to_whole_matrices
from train.objectives import balance_loss, sequence_sums
from train.optimizer import State
from train.shapes import ACCURACY_COUNTS, TEACHER, Arrays, Evaluation, GradientStats, ParamState, Shapes, shardings
from train.workload import Layout, Workload


class Program(NamedTuple):
    jitted: Any
    arguments: tuple[Any, ...]  # abstract


def _partitions(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding.spec, abstract)


def _gathered_together(arrays: Any) -> Any:
    """All devices' rows of some arrays, in one collective."""
    one_row = jax.tree.map(lambda array: array[0], arrays)
    flat_BX = jax.vmap(lambda row: ravel_pytree(row)[0])(arrays)
    return jax.vmap(ravel_pytree(one_row)[1])(gather(flat_BX, RULES["rows"]))


class TrainStep:
    """Builds the programs of a workload under a layout. It holds no values: `Learner` has the arrays."""

    def __init__(self, workload: Workload, layout: Layout, mesh: Mesh) -> None:
        self.workload, self.layout, self.mesh = workload, layout, mesh
        self.offloaded = layout.offloads("optimizer")
        self.dither_seed = None if workload.dtype == "float32" else workload.dither_seed
        self.teacher = TrainStep(workload.teacher, layout, mesh) if workload.teacher else None
        one_row = dataclasses.replace(layout, micro_rows=1, mlp_chunks=1, remat="none", offload="none")
        self.classifiers = {source: TrainStep(each, one_row, mesh) for source, each in workload.classifiers}
        teacher_shapes = self.teacher.shapes if self.teacher else None
        self.shapes: Shapes = Shapes(workload, layout, mesh, teacher_shapes, self._totals)
        # The weights of each `apply` program. With an offloaded optimizer each has its own, so a chip holds only one.
        trained = list(workload.trained)
        self.apply_groups = {f"apply_{name}": [name] for name in trained} if self.offloaded else {"apply": trained}

    # What each device does.

    def _accumulate(self, weights: Arrays, batch: Batch, grad_acc: Arrays, totals: Arrays) -> tuple[Any, ...]:
        teacher, batch = self._teacher_outputs(weights, batch)
        dropout_keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(self.workload.seed), batch.row)
        loss = self.workload.loss

        def forward(grad_acc: Arrays) -> tuple[tuple[Array, Arrays], tuple[Arrays, Array | None]]:
            model = self.model(weights, is_training=True)
            x_BSD, routing, grad_acc = model.run_layers(
                batch.tokens, batch.positions, batch.segments, grad_acc, dropout_keys_B, batch.images
            )
            values, grad_acc = model.run_head(
                x_BSD, batch.tokens, batch.targets, grad_acc, loss.has_uniform_gradient, teacher, loss.from_logits
            )
            micro_totals, losses_BL = self._totals(values, batch), self._token_losses(values, batch)
            summed_loss = micro_totals["loss"]
            if routing is not None:
                micro_totals |= self._routing_totals(routing, batch)
                summed_loss += self.workload.balance * micro_totals["balance_loss"]
            return (summed_loss, grad_acc), (micro_totals, losses_BL)

        # In effect this is `grad_acc += grad(summed_loss)(weights)`, with no second copy of the gradient.
        # The backward pass starts with `grad_acc` as its own cotangent, and each layer adds to it in place.
        # `model.gradient_sums` explains how.
        outputs, backward, aux = jax.vjp(forward, grad_acc, has_aux=True)
        (summed_loss, _), (micro_totals, losses_BL) = outputs, aux
        # Every device that shares a row computes its whole loss, so each differentiates an equal share of it.
        d_loss = 1 / self.layout.mesh.token_shards
        # This makes the backward pass wait for the forward's collectives, which `model.sharding` requires.
        (grad_acc,) = backward((d_loss + 0 * summed_loss, grad_acc))
        return grad_acc, jax.tree.map(jnp.add, totals, micro_totals), losses_BL

    def _reduce(
        self, grad_acc: Arrays, totals: Arrays, steps_taken: Array, extra_count: Array
    ) -> tuple[Arrays, Arrays, Arrays, GradientStats, Array]:
        global_totals = lax.psum({name: total[0] for name, total in totals.items()}, RULES["rows"])
        squares = lax.pcast(jnp.float32(0), self.mesh.axis_names, to="varying")
        for name, abstract in self.shapes.grad_acc.items():
            if (replicas := abstract.shape[0]) > 1:
                grad_acc[name] = lax.psum(grad_acc[name], abstract.sharding.spec[0])
            squares += jnp.square(grad_acc[name]).sum() / replicas
        count = global_totals["count"] + extra_count
        divisor = jnp.where(count > 0, count, 1).astype(jnp.float32)
        norm = jnp.sqrt(lax.psum(squares, self.mesh.axis_names)) / divisor
        is_usable = (count > 0) & jnp.isfinite(norm) & jnp.isfinite(global_totals["loss"])
        stats = GradientStats(divisor, norm, is_usable, steps_taken)
        return grad_acc, jax.tree.map(jnp.zeros_like, totals), global_totals, stats, steps_taken + is_usable

    def _evaluate(self, weights: Arrays, batch: Batch) -> Evaluation:
        model, loss = self.model(weights), self.workload.loss
        teacher, batch = self._teacher_outputs(weights, batch)
        x_BSD, *_ = model.run_layers(batch.tokens, batch.positions, batch.segments, {}, images=batch.images)
        values, _ = model.run_head(x_BSD, batch.tokens, batch.targets, {}, False, teacher, loss.from_logits)
        log_probs_BL, mask_BL = values.log_probs_BL, loss.accuracy_mask(batch)
        counts = dict(zip(ACCURACY_COUNTS, (values.is_top_BL.sum(where=mask_BL), mask_BL.sum()), strict=True))
        by_sequence_BL = None if self.workload.architecture.labels else sequence_sums(log_probs_BL, batch.segments)
        in_rows = _gathered_together((by_sequence_BL, log_probs_BL, self._token_losses(values, batch)))
        # One all-reduce, ordered after the layers'.
        totals, unravel = ravel_pytree(self._totals(values, batch) | counts)
        return Evaluation(unravel(lax.psum(totals, RULES["rows"])), *in_rows)

    # The model, and the parts of its loss.

    @property
    def execution(self) -> Execution:
        workload, layout = self.workload, self.layout
        return Execution(
            workload.dtype,
            layout.kernels,
            layout.remat,
            layout.offloads("activations"),
            layout.head_chunk,
            # An adapter is added to its own projection's output as that is written, which fusing would prevent.
            fuse_projections=not workload.adapter,
            dither_seed=self.dither_seed,
            # Dropout's masks follow a token's place in its row, which must not depend on the kernel.
            shares_prefix=workload.has_groups
            and can_share_prefix(workload.architecture, layout.attention)
            and not (workload.adapter and workload.adapter.dropout),
            mlp_chunks=layout.mlp_chunks,
        )

    def model(self, weights: Arrays, is_training: bool = False) -> Decoder:
        """The decoder over these weights.

        Evaluation always has packed rows. It never uses 8 bits, so that it is of the model that is exported.
        """
        workload, execution, kernels = self.workload, self.execution, self.layout.kernels
        if is_training:
            kernels = kernels._replace(attention=kernels.unpacked_attention or kernels.attention)
            execution = dataclasses.replace(execution, kernels=kernels, matmul_dtype=workload.matmul_dtype)
        architecture = workload.architecture.at_temperature(workload.temperature)
        return Decoder(architecture, weights, self.mesh, execution, workload.adapter, workload.frozen_layers)

    def _totals(self, values: TargetValues, batch: Batch) -> Arrays:
        counts = {"tokens": (batch.segments > 0).sum(), "target_tokens": batch.targets.sum()}
        batch = batch._replace(columns=batch.columns | values.from_logits)
        return self.workload.loss.objective(values.log_probs_BL, batch) | counts

    def _token_losses(self, values: TargetValues, batch: Batch) -> Array | None:
        token_losses = self.workload.loss.token_losses
        return token_losses(values.log_probs_BL, batch) if token_losses else None

    def _teacher_outputs(self, weights: Arrays, batch: Batch) -> tuple[TeacherOutputs | None, Batch]:
        """The teacher's outputs, and the batch.

        The batch waits for them, which orders the teacher's collectives before the student's.
        """
        if not self.teacher:
            return None, batch
        teacher = self.teacher.model({name: weights[TEACHER + name] for name in self.teacher.shapes.weights})
        outputs = teacher.teacher_outputs(batch.tokens, batch.positions, batch.segments, self.workload.divergence_beta)
        hidden_ND, batch = lax.optimization_barrier((outputs.hidden_ND, batch))
        if tokens := self.workload.teacher_vocab_size:
            unpadded = dataclasses.replace(teacher.architecture, vocab_size=tokens)
            outputs = outputs._replace(loss_fn=outputs.loss_fn._replace(teacher=unpadded))
        return outputs._replace(hidden_ND=hidden_ND), batch

    def _routing_totals(self, routing: Routing, batch: Batch) -> Arrays:
        layers = len(self.workload.architecture.weights["router"].layers)
        balance_BL = gather(routing.balance_BS, TOKEN_AXES, axis=1) / layers
        return {"balance_loss": balance_loss(balance_BL, batch, self.workload.loss), "expert_load": routing.load}

    # The optimizer. It works on whole arrays: under `shard_map`, Muon would orthogonalise each shard by itself.

    def _apply(
        self, masters: dict[str, ParamState], grad_acc: Arrays, stats: GradientStats, rate: Array
    ) -> tuple[Any, Arrays]:
        # optax's own clipping needs the whole gradient at once, and an offloaded weight comes alone.
        limit = self.workload.optimizer.clip_norm
        scale = (jnp.minimum(1, limit / stats.norm) if limit else 1) / stats.divisor
        updated = {}
        for name, old in masters.items():
            drop_replica_axis = self._on_each_device(
                lambda grad_sum: grad_sum[0], (self.shapes.grad_acc[name],), self.shapes.weights[name]
            )
            new = self._updated(name, old, drop_replica_axis(grad_acc[name]) * scale, stats.steps_taken, rate)
            updated[name] = jax.tree.map(functools.partial(jnp.where, stats.is_usable), new, old)
        return updated, jax.tree.map(jnp.zeros_like, grad_acc)

    def _updated(self, name: str, master: ParamState, gradient: Array, steps_taken: Array, rate: Array) -> ParamState:
        optimizer = self.workload.optimizers[name]
        inputs = (self._trained_part(name, master.weight), gradient, master.state)
        stages = [] if optimizer.is_elementwise else stages_to_whole_matrices(optimizer.spec)

        def reshard(arrays: Any, stages: list[P]) -> Any:
            def one(array: Array) -> Array:
                for stage in stages if array.shape == gradient.shape else ():
                    array = lax.with_sharding_constraint(array, NamedSharding(self.mesh, stage))
                return array

            return jax.tree.map(one, arrays)

        weight, gradient, state = reshard(inputs, stages)
        weight, state = reshard(optimizer.update(weight, gradient, state, steps_taken, rate), stages[::-1])
        if weight.shape != master.weight.shape:
            weight = master.weight.at[self._trained_places(name)].set(weight, unique_indices=True)
        return ParamState(weight, state)

    def _trained_places(self, name: str) -> np.ndarray:
        return np.searchsorted(self.workload.specs[name].layers, self.workload.trained[name].layers)

    def _trained_part(self, name: str, weight: Array) -> Array:
        spec = self.workload.trained[name]
        return weight if spec.padded_shape == weight.shape else weight[self._trained_places(name)]

    def working_copy(self, name: str, master: Array) -> Array:
        """What the model reads in place of an offloaded master weight."""
        return dithered_whole(master, self.dither_seed, name, self.workload.specs[name]).astype(
            self.shapes.weights[name].dtype
        )

    def initial_states(self, weights: Arrays) -> dict[str, State]:
        optimizers = self.workload.optimizers
        trained = {name: weight for name, weight in weights.items() if name in optimizers}
        return {name: {} for name in weights} | {
            name: optimizers[name].init(self._trained_part(name, weight)) for name, weight in trained.items()
        }

    # The jitted programs, with their abstract arguments.

    def resident(self) -> tuple[Any, ...]:
        """All that stays in memory between programs."""
        copies = {
            name: x for name, x in self.shapes.weights.items() if self.offloaded or name not in self.shapes.masters
        }
        reference = {name: self.shapes.weights[name] for name in self.shapes.masters if self.workload.holds_reference}
        return (
            self.shapes.masters,
            self.shapes.grad_acc,
            self.shapes.batch,
            copies,
            reference,
            [x.shapes.weights for x in self.classifiers.values()],
        )

    def _on_each_device(
        self, function: Callable[..., Any], arguments: Any, results: Any, check_vma: bool = False
    ) -> Any:
        specs = {"in_specs": _partitions(arguments), "out_specs": _partitions(results)}
        return jax.shard_map(function, mesh=self.mesh, **specs, check_vma=check_vma)

    def _program(
        self, function: Any, arguments: Any, results: Any, donated: Any = (), check_vma: bool = False
    ) -> Program:
        sharded = self._on_each_device(function, arguments, results, check_vma)
        return Program(jax.jit(sharded, out_shardings=shardings(results), donate_argnums=donated), arguments)

    def _apply_program(self, names: list[str]) -> Program:
        masters, grad_acc, weights = (
            {name: tree[name] for name in names}
            for tree in (self.shapes.masters, self.shapes.grad_acc, self.shapes.weights)
        )
        arguments = (masters, grad_acc, self.shapes.stats, self.shapes.float_scalar)
        if not self.offloaded:
            return Program(
                jax.jit(self._apply, out_shardings=shardings((masters, grad_acc)), donate_argnums=(0, 1)), arguments
            )

        def apply_from_host(_stale_weights: Arrays, on_host: dict[str, ParamState], *rest: Any) -> tuple[Any, ...]:
            updated, grad_acc = self._apply(jax.device_put(on_host, jax.memory.Space.Device), *rest)
            working = {name: self.working_copy(name, updated[name].weight) for name in names}
            return working, jax.device_put(updated, jax.memory.Space.Host), grad_acc

        results = shardings((weights, masters, grad_acc))
        jitted = jax.jit(apply_from_host, out_shardings=results, donate_argnums=(0, 1, 2), keep_unused=True)
        return Program(jitted, (weights, *arguments))

    def programs(self) -> dict[str, Program]:
        shapes, programs = self.shapes, {}
        accumulators = (shapes.grad_acc, shapes.totals)  # which both programs change in place
        if shapes.grad_acc:
            programs["accumulate"] = self._program(
                self._accumulate,
                arguments=(shapes.weights, shapes.batch, *accumulators),
                results=(*accumulators, shapes.token_losses),
                donated=(2, 3),
            )
            programs["reduce"] = self._program(
                self._reduce,
                arguments=(*accumulators, shapes.int_scalar, shapes.float_scalar),
                results=(*accumulators, shapes.global_totals, shapes.stats, shapes.int_scalar),
                donated=(0, 1),
                check_vma=True,
            )
            programs |= {program: self._apply_program(names) for program, names in self.apply_groups.items()}
        if self.workload.evaluates:
            programs["evaluate"] = self._program(self._evaluate, (shapes.weights, shapes.batch), shapes.evaluation)
        for number, classifier in enumerate(self.classifiers.values()):
            programs[f"classifier_{number}"] = classifier.programs()["evaluate"]
        return programs
