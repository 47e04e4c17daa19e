"""The model that a configuration names, and the shape that it states."""

import dataclasses
import difflib
import logging
from typing import Any

from pydantic import TypeAdapter, ValidationError

from model.architecture import Architecture
from model.config import DeltaNetSizes, MoEConfig, RopeScaling
from model.errors import ModelError
from model.formats.eole import EoleModel
from model.formats.source import locate, open_model
from model.formats.stored import StoredModel
from train.config.load import SHIPPED, read_settings
from train.config.schema import Config
from train.errors import ConfigError

log = logging.getLogger(__name__)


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


def with_head(config: Config, architecture: Architecture) -> Architecture:
    """The model with the head that the method trains. Until the data is read, two labels stand in for its own."""
    method, own = config.traits, architecture.labels
    if not method.is_classifier:
        if own:
            raise ConfigError(
                f"{config.model.source} is a classifier, which has no head to write text with, and objective: "
                f"{config.objective} needs one. Name a language model, or set objective: classify or reward."
            )
        return architecture
    if method.pairs:
        return dataclasses.replace(architecture, labels=own if len(own) == 1 else ("score",))
    return dataclasses.replace(architecture, labels=method.labels or (own if len(own) > 1 else ("0", "1")))


def stated_architecture(config: Config) -> Architecture | None:
    """The architecture, if the configuration states enough of it."""
    required = {field.name for field in dataclasses.fields(Architecture) if field.default is dataclasses.MISSING}
    fields = config.model.architecture or {}
    return (
        with_head(config, build_architecture(fields))
        if config.model.source is None or required <= fields.keys()
        else None
    )


def open_source(
    config: Config, only_if_needed: bool = False, is_resumed: bool = False
) -> tuple[StoredModel | None, Architecture]:
    stated = stated_architecture(config)
    if stated and (config.model.source is None or only_if_needed):
        return None, stated
    source, adapter = str(config.model.source), config.lora.init if config.lora else None
    as_base = is_resumed or (adapter is not None and locate(adapter)[0] == locate(source)[0])
    stored, fields = open_model(source, as_base=as_base), config.model.architecture or {}
    if isinstance(stored, EoleModel) and isinstance(fields.get("max_positions"), int):  # which Eole may not store
        stored = open_model(stored.pinned, max_positions=fields["max_positions"])
    expected = build_architecture(dataclasses.asdict(stored.architecture) | fields)
    if differences := [
        f"model.architecture.{name} is {getattr(expected, name)}, but {config.model.source} has {found}."
        for name in fields
        if (found := getattr(stored.architecture, name)) != getattr(expected, name)
    ]:
        raise ConfigError("\n".join([*differences, "Correct it, or set model.architecture=null."]))
    return stored, with_head(config, stored.architecture)


def planned_model(config: Config) -> tuple[StoredModel | None, Architecture]:
    """The stored model, if it is needed, and the architecture to plan.

    A whole architecture is enough: a gated model can be planned before access to it is granted.
    """
    stated, own = stated_architecture(config), config.model.model_dump(include={"source", "architecture"})
    recipes = (read_settings(str(path))["model"] for path in SHIPPED.glob("*.yaml"))
    if stated and any(own.items() <= recipe.items() for recipe in recipes):  # these need no network
        return None, stated
    try:
        return open_source(config)
    except ModelError as error:
        if not stated:
            raise
        log.info("model.architecture is planned without being checked against model.source. %s", error)
        return None, stated
