"""The update on bare arrays, without a run around it."""

import jax
import numpy as np

from data.rows.batch import Batch
from model.kernels import kernels_beside
from model.sharding import MeshShape
from tests.model.support import mesh_of
from train.batches import MicroBatches
from train.config.schema import OptimizerConfig
from train.learner import Learner, frozen_weights, starting_masters
from train.objectives import Loss, next_token_loss
from train.step import TrainStep
from train.workload import Layout, Workload


def pack(rows, length):
    """Each row is a list of (ids, how many of the last ones are targets)."""
    tokens, segments, positions = np.zeros((3, len(rows), length), np.int32)
    targets = np.zeros(tokens.shape, bool)
    for row, examples in enumerate(rows):
        end = 0
        for segment, (ids, trained) in enumerate(examples, 1):
            start, end = end, end + len(ids)
            tokens[row, start:end], segments[row, start:end], positions[row, start:end] = ids, segment, range(len(ids))
            targets[row, end - trained : end] = True
    return Batch(tokens, segments, positions, targets, np.arange(len(rows), dtype=np.int32), {})


def make_step(
    architecture,
    length,
    *,
    mesh=(1, 1, 1),
    micro_rows=1,
    remat="none",
    offload="none",
    attention="blockwise",
    mlp_chunks=1,
    dtype="float32",
    objective=next_token_loss,
    **settings,
):
    """`settings` are the optimizer's, or further fields of the workload."""
    optimizer = OptimizerConfig(
        **{name: settings.pop(name) for name in OptimizerConfig.model_fields if name in settings}
    )
    workload = Workload(architecture, dtype, length, optimizer, Loss(objective), stored_dtype="float32", **settings)
    return TrainStep(
        workload,
        Layout(
            MeshShape(*mesh),
            micro_rows,
            remat,
            offload,
            kernels_beside(attention, jax.default_backend()),
            24,
            mlp_chunks,
        ),
        mesh_of(*mesh),
    )


def make_learner(step, read):
    base = frozen_weights(step, read, step.workload.base_dtypes, {})
    programs = {name: program.jitted for name, program in step.programs().items()}
    return Learner(step, programs, base, starting_masters(step, read), 0)


def grouped(step, batch):
    """The rows as the micro-batches of one update."""
    request = MicroBatches(np.array([0, len(batch.row)]), step)[0]
    return batch.map(lambda part: np.concatenate([part, np.zeros_like(part[:1])])[request])


def trained_arrays(learner, field=None):
    """The master weights, or a field of the optimizer's state."""
    arrays = {name: each.state[field] if field else each.weight for name, each in learner.masters.items()}
    return {
        name: np.asarray(array)[: learner.train_step.workload.specs[name].shape[0]] for name, array in arrays.items()
    }
