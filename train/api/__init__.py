"""What the commands do, for notebooks and scripts."""

from data.errors import DataError
from data.rows.batch import Batch
from model.errors import ModelError
from train.api.models import convert, generate, init, load, save
from train.api.plans import plan
from train.api.runs import evaluate, preview, train
from train.errors import ConfigError, Interrupted, TrainingError
from train.objectives import sequence_sums
from train.trainer import Trainer

__all__ = [
    "Batch",
    "ConfigError",
    "DataError",
    "Interrupted",
    "ModelError",
    "Trainer",
    "TrainingError",
    "convert",
    "evaluate",
    "generate",
    "init",
    "load",
    "plan",
    "preview",
    "save",
    "sequence_sums",
    "train",
]
