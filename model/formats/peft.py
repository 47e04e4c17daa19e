"""PEFT's adapter folders: their names, and writing one. `peft_reader` reads them."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from data.storage.files import write_json
from model.architecture import Architecture
from model.formats import hf, hub, peft_experts, runs
from model.formats.hf.names import ALONE, names_for
from model.formats.merged import MergedModel
from model.formats.shards import NameTable, places, stored_shapes
from model.formats.stored import DTYPES, Block, WeightStream, blocks
from model.formats.tensor_files import Tensor, write_file
from model.lora import SMALL_LINEARS, TABLES
from model.ops.rounding import rounded
from model.specs import WeightSpec

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
ROOT = "base_model.model."
TABLE_MODULES = {"embedding": "embed_tokens", "head": "lm_head"}
# Adapters are read under the names of a plain decoder, whichever of these they use instead.
RENAMED = {
    "language_model.lm_head": "lm_head",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    # PEFT shortens a long list of targets to endings that tell them from a tower's modules.
    "language_model.": "model.",
    "text_model.": "model.",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
    "shared_mlp.": "mlp.",
    "shared_experts.": "shared_expert.",
}
ROTATED = ("query_lora_b", "key_lora_b")


def plain_module(name: str) -> str:
    for theirs, usual in RENAMED.items():
        name = re.sub(rf"(?<!\w){re.escape(theirs)}", usual, name, count=1)
    return name


def modules_for(architecture: Architecture, family: str = "llama", prefixes: tuple[str, str] = ALONE) -> NameTable:
    """The names of the linear layers and tables, as transformers has them in a loaded model."""
    names, small = names_for(architecture, family, prefixes), filter(architecture.weights.__contains__, SMALL_LINEARS)
    return {name: names[name].removesuffix(".weight") for name in (*architecture.projections, *TABLES, *small)}


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def tensor_names(modules: NameTable) -> NameTable:
    of_tables = {"": "weight", "_rows": "token_adapter.trainable_tokens_delta"}  # the rows themselves, despite the name
    return {
        name + ours: f"{ROOT}{module}.{theirs}"
        for name, module in modules.items()
        for ours, theirs in (
            of_tables if name in TABLES + SMALL_LINEARS else {"_lora_a": "lora_A.weight", "_lora_b": "lora_B.weight"}
        ).items()
    }


def tensor_shapes(specs: dict[str, WeightSpec], names: NameTable) -> dict[str, tuple[int, ...]]:
    shapes = stored_shapes(specs, names)
    for name, ((weight, _), *_) in places(specs, names).items():
        if specs[weight].experts and weight.endswith("_lora_b"):
            shapes[name] = peft_experts.their_b_shape(shapes[name], specs[weight].experts)
    return shapes


def write(folder: epath.Path, stream: WeightStream) -> None:
    model = stream.model
    assert isinstance(model, MergedModel), "only a LoRA run has an adapter"
    architecture, trained = model.architecture, model.trained()
    family = hf.family_of(hf.config_for(architecture, model.family, model.original))
    modules = modules_for(architecture, family, hf.loaded_prefixes(model.original))
    names = tensor_names(modules)
    place_of, shapes = places(trained.specs, names), tensor_shapes(trained.specs, names)
    if architecture.tied_head and "embedding" in trained.specs and not architecture.labels:
        # A copy serves the versions of PEFT that cannot tie the two.
        place_of[names["head"]], shapes[names["head"]] = place_of[names["embedding"]], shapes[names["embedding"]]

    def contents() -> Iterator[np.ndarray]:
        for name, layer in (place for held in place_of.values() for place in held):
            spec = trained.specs[name]
            for block in blocks(name, spec, None) if layer is None else [Block(name, (slice(layer, layer + 1),))]:
                seed = model.dither_seeds.get(name.removesuffix("_rows"))
                values = rounded(trained.read(*block), DTYPES[stream.dtype], seed, *block)
                if name in ROTATED and hf.is_reordered(architecture):  # as in the base's own export
                    values = values[:, hf.halves_order(values.shape[1], architecture)]
                if spec.experts and name.endswith("_lora_b"):
                    values = peft_experts.their_b(values, spec.experts)
                values = np.ascontiguousarray(values)
                stream.advance(values.nbytes)
                yield values

    nested = [short_name(modules[name]) for name in model.adapter.targets if architecture.weights[name].experts]
    tensors = [Tensor(peft_experts.as_nested(name, nested), stream.dtype, shape) for name, shape in shapes.items()]
    stream.checksums[WEIGHTS] = write_file(folder / WEIGHTS, tensors, contents())
    write_json(folder / CONFIG, _config_for(model, modules))  # last, because it marks the folder as whole


def _config_for(model: MergedModel, modules: NameTable) -> dict[str, Any]:
    adapter, trained = model.adapter, model.adapter.weights(model.architecture)
    on_hub = hub.HUB_ID.fullmatch(model.base)
    base = on_hub["repository"] if on_hub else runs.export_of(model.base) or model.base
    if not on_hub and not any((epath.Path(base) / name).exists() for name in (hf.INDEX, hf.SINGLE_FILE)):
        log.warning("PEFT cannot load the base, %s. Convert that with --to hf, and add the adapter to it.", base)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.architecture.labels else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": on_hub and on_hub["revision"],
        "r": adapter.rank,
        "lora_alpha": adapter.alpha if adapter.alpha % 1 else int(adapter.alpha),
        "lora_dropout": adapter.dropout,
        "target_modules": list(dict.fromkeys(short_name(modules[name]) for name in adapter.targets)),
        "modules_to_save": [TABLE_MODULES[name] for name in TABLES if name in trained] or None,
        "bias": "none",
        "inference_mode": True,
    }
    # A short name would match a vision tower's modules too, or the experts.
    if hf.is_wrapped(model.original) or model.architecture.mixture:
        specs = {name: trained[f"{name}_lora_b"] for name in adapter.targets if f"{name}_lora_b" in trained}
        named = {modules[name].format(layer): spec.experts for name, spec in specs.items() for layer in spec.layers}
        config["target_modules"] = [name for name, experts in named.items() if not experts]
        if parameters := [name for name, experts in named.items() if experts]:
            config["target_parameters"] = parameters
    elif adapter.layers:
        config |= {"layers_to_transform": adapter.layers, "layers_pattern": "layers"}
    # Newer keys appear only when needed, because an older PEFT warns of them.
    if model.architecture.tied_head and "embedding" in trained and not model.architecture.labels:
        config |= {"modules_to_save": list(TABLE_MODULES.values()), "ensure_weight_tying": True}
    if small := [short_name(modules[name]) for name in SMALL_LINEARS if name in trained]:
        config["modules_to_save"] = [*(config["modules_to_save"] or ()), *small]
    if rows := {TABLE_MODULES[name]: adapter.token_ids for name in TABLES if f"{name}_rows" in trained}:
        config["trainable_token_indices"] = rows
    return config
