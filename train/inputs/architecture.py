"""A model's shape, as a configuration states it."""

import dataclasses
import difflib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from model.architecture import Architecture
from model.errors import ModelError
from model.switches import DeltaNetSizes, MoEConfig, RopeScaling
from train.errors import ConfigError


def build_architecture(fields: dict[str, Any]) -> Architecture:
    nested = {RopeScaling: fields.get("rope_scaling"), DeltaNetSizes: fields.get("delta_net")}
    nested[MoEConfig] = fields.get("mixture")
    for kind, given in [(Architecture, fields), *((kind, x) for kind, x in nested.items() if isinstance(x, dict))]:
        known = [field.name for field in dataclasses.fields(kind)]
        for name in sorted(given.keys() - set(known), key=str):
            nearest = difflib.get_close_matches(str(name), known, cutoff=0)[0]
            raise ConfigError(f"Unknown key {name} in model.architecture. Did you mean {nearest}?")
    try:
        return TypeAdapter(Architecture).validate_python(fields)
    except ValidationError as error:
        lines = (f"model.architecture.{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
        raise ConfigError("\n".join(lines)) from None
    except ModelError as error:
        raise ConfigError(f"model.architecture: {error}") from None
