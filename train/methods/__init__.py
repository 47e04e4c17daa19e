"""The training methods, each in a file that is named as the configuration's `objective`. To add one called `x`:

1. Write `x.py`. Its `loss(config)` gives a `Loss`, and its `method(config, inputs)`, a class or a function, gives the
   `Method` that makes its batches. Subclass `sft.StoredRows` to train on the data's answers, or `on_policy.OnPolicy`
   to train on the model's own. `distill.py` is the shortest example.
2. Add its settings, with their `traits`, to `SECTIONS` in `train/config/methods.py`, and to `Config` as the field `x`.
"""

import importlib
from typing import Any

from train.config.schema import Config
from train.inputs.prepare import Inputs
from train.methods.base import Method
from train.objectives import Loss


def _module(config: Config) -> Any:
    return importlib.import_module(f"{__name__}.{config.objective}")


def loss_of(config: Config) -> Loss:
    return _module(config).loss(config)


def method_for(config: Config, inputs: Inputs) -> Method:
    return _module(config).method(config, inputs)
