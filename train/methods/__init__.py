"""The training methods. The file that is named as the configuration's `objective` has two functions:

`loss(config)` gives its `Loss`, and `method(config, inputs)` gives the `Method` that makes its batches.
Its settings are in `train.config.methods`.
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
