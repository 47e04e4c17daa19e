"""What `podtune plan` knows of a run without its weights, and often without its data."""

import dataclasses
from typing import NamedTuple

from model.architecture import Architecture
from model.formats.stored import StoredModel
from train.config.schema import Config
from train.inputs.architecture import open_source, planned_model
from train.inputs.duration import inputs_at_hand
from train.inputs.from_data import first_length
from train.inputs.images import vision_of
from train.inputs.prepare import Inputs
from train.inputs.trained_parts import seeing, stated_adapter, workload_for
from train.methods import loss_of
from train.plan.hardware import Hardware
from train.workload import Workload


class Job(NamedTuple):
    """What is known of a run before its machine is."""

    config: Config  # with what the data decides
    stored: StoredModel | None
    architecture: Architecture
    inputs: Inputs | str  # or why the data was not read

    def workload(self, hardware: Hardware) -> Workload:
        config, stored, architecture, inputs = self
        workload = workload_for(
            config, architecture, stated_adapter(config, architecture), hardware.chip.fastest_dtype, loss_of(config)
        )
        workload = dataclasses.replace(workload, stored_dtype=stored.dtype) if stored else workload
        if not isinstance(inputs, str):
            workload = seeing(workload, inputs)
        elif "images" in config.model_fields_set:  # with no data to go by, half of the tokens are taken to be images'
            workload = dataclasses.replace(
                workload, tower=vision_of(open_source(config)[0], config.images.max_tokens).tower, image_share=0.5
            )
        return workload


def read_job(config: Config) -> Job:
    stored, architecture = planned_model(config)
    inputs = inputs_at_hand(config)
    config = config if isinstance(inputs, str) else inputs.config
    return Job(config.replace(first_length(config, architecture)), stored, architecture, inputs)
