"""Hugging Face folders."""

import copy
import fnmatch
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from etils import epath
from pydantic import PositiveInt

from data.storage.files import file_names, write_json
from model.architecture import Architecture
from model.errors import ModelError
from model.formats import generation
from model.formats.expert_tensors import expanded_mxfp4
from model.formats.hf import classifiers, fp8
from model.formats.hf.config import read_config, text_config, warn_of_unused, write_config
from model.formats.hf.families import FAMILIES, WRAPPERS
from model.formats.hf.names import ALONE, WRAPPED, WRAPPED_OLD, on_disk
from model.formats.hf.rope import older_rope_keys
from model.formats.hub import PROCESSOR_FILES, Snapshot
from model.formats.settings import Settings
from model.formats.shards import SafetensorsModel, write_shards
from model.formats.stored import Index, Original, StoredModel, WeightStream
from model.formats.tensor_files import StoredTensor

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# With no version or an earlier one, transformers 4.57 may take a large tokenizer for one of Mistral's faulty ones.
TRANSFORMERS_VERSION = "5.0.0"
ROTATED = ("query", "key", "query_bias", "key_bias", "query_norm", "key_norm")


def is_wrapped(original: Original | None) -> bool:
    return bool(original and original.config.get("model_type") in WRAPPERS)


def loaded_prefixes(original: Original | None) -> tuple[str, str]:
    """The prefixes of the decoder's and the head's modules, in a model that transformers has loaded."""
    if not (original and is_wrapped(original)):
        return ALONE
    return f"model.{WRAPPERS[original.config['model_type']].decoder}.", ""


def _prefixes(original: Original | None, tensors: Iterable[str]) -> tuple[str, str]:
    """The prefixes of the decoder's and the head's tensors.

    A wrapper's untouched tensors are enough to tell which names it uses.
    """
    if not (original and is_wrapped(original)):
        # transformers keeps the wrapper's names when it saves a decoder that it took from one.
        return WRAPPED if f"{WRAPPED[0]}embed_tokens.weight" in tensors else ALONE
    is_old = WRAPPERS[original.config["model_type"]].has_old_names and not any(x.startswith("model.") for x in tensors)
    return WRAPPED_OLD if is_old else loaded_prefixes(original)


class HfModel(SafetensorsModel):
    family: str

    def __init__(self, folder: epath.Path, config: Settings, snapshot: Snapshot | None) -> None:
        text = text_config(config)
        both = replace(config, values=text.values | {key: x for key, x in config.values.items() if x is not None})
        super().__init__(folder, snapshot, both.get("dtype", str, both.get("torch_dtype", str, None)))
        self.architecture, self.family = read_config(config), text.get("model_type", str)
        warn_of_unused(config)
        if (folder / "hf_quant_config.json").exists():
            raise config.error(
                "the weights are pre-quantised with ModelOpt (hf_quant_config.json). Use the original model."
            )
        files = {name: Settings.read(folder / name).values for name in PROCESSOR_FILES if (folder / name).exists()}
        self.original = Original(config.values, files)
        self._quantization = config.section("quantization_config")
        # transformers finds a classifier's last token by the pad id of config.json alone.
        own = (
            Settings({}, config.origin)
            if self.architecture.labels
            else Settings.read(folder / generation.FILE, optional=True)
        )
        self.generation = generation.read_generation(own, both)

    def untouched(self) -> list[StoredTensor]:
        return self._untouched

    def _read_headers(self) -> dict[str, StoredTensor]:
        tensors = super()._read_headers()
        if self._quantization.values.get("quant_method") == "mxfp4":
            tensors = expanded_mxfp4(tensors)
        elif self._quantization.values:
            block = self._quantization.get("weight_block_size", tuple[PositiveInt, PositiveInt], None)
            tensors = fp8.expanded(tensors, block)
        decoder, _ = prefixes = _prefixes(self.original, tensors)
        is_separate = any(name.startswith(f"{decoder}layers.") and ".experts.0." in name for name in tensors)
        self.names, self.expert_form = on_disk(self.architecture, self.family, prefixes, is_separate)
        self.original = self.original and replace(self.original, separate_experts=is_separate)
        # Gemma 4 is published with the key and value weights of layers that borrow theirs.
        borrowers = self.architecture.layers_where(lambda kind: kind.borrows_kv)
        unused = ("mtp.", *(f"{decoder}layers.{layer}.self_attn.{each}_" for layer in borrowers for each in "kv"))
        if self.family == "glm4_moe":  # its head for multi-token prediction is one more layer
            unused += (f"{decoder}layers.{self.architecture.layers}.",)

        def is_untouched(name: str) -> bool:
            is_outside = is_wrapped(self.original) and not name.startswith(
                (decoder, self.names["head"], self.names["score"])
            )
            return is_outside or name.startswith(unused)

        self._untouched = [tensors.pop(name) for name in list(tensors) if is_untouched(name)]
        return tensors

    def _shard_names(self) -> list[str]:
        folder = epath.Path(self.folder)
        listed = _read_index(folder / INDEX) if (folder / INDEX).exists() else []
        # With both, transformers takes the single file. An index that lists it is no leftover, and may name more.
        indexed = bool(listed) and (SINGLE_FILE in listed or not (folder / SINGLE_FILE).exists())
        shards = listed if indexed else [SINGLE_FILE]
        if self._snapshot:
            self._snapshot.download(shards)
        if indexed or (folder / SINGLE_FILE).exists():
            return shards
        if self._snapshot:
            raise ModelError(
                f"{self.pinned} has no safetensors weights, and pickled ones are never read. "
                "If you trust it, save a copy with transformers: "
                "AutoModelForCausalLM.from_pretrained(ID, dtype='auto').save_pretrained(FOLDER)."
            )
        if fnmatch.filter(file_names(folder), "model-*.safetensors"):
            raise ModelError(f"{folder / INDEX} is missing. Copy or download it too.")
        return []

    def _has_no_effect(self, tensor: StoredTensor) -> bool:
        return tensor.name.endswith("rotary_emb.inv_freq")  # saved by old versions, and always recomputed


def _read_index(path: epath.Path) -> list[str]:
    index = Settings.read(path)
    shards = sorted(set(index.get("weight_map", dict[str, str]).values()))
    for shard in shards:
        if not re.fullmatch(r"[^/\\\0]+\.safetensors", shard):
            raise index.error(f"{shard} points outside the folder, or is not a safetensors file.")
    return shards


def halves_order(features: int, architecture: Architecture) -> np.ndarray:
    """Each head's even features, then its odd ones. Applied to queries and keys alike, it keeps every score."""
    return np.arange(features).reshape(-1, architecture.head_dim // 2, 2).mT.reshape(-1)


class _HalvesRotated(StoredModel):
    """A model with interleaved rope, as the equal model that rotates halves. It is rounded before it is reordered."""

    def __init__(self, model: StoredModel, dtypes: dict[str, str]) -> None:
        self._model, self._dtypes = model, dtypes
        self.architecture = replace(model.architecture, rope_interleaved=False)

    def fetch(self) -> None:
        self._model.fetch()

    def _read(self, name: str, index: Index) -> np.ndarray:
        if name not in ROTATED:
            return self._model.read_as(self._dtypes[name], name, index)
        layers = self._model.read_as(self._dtypes[name], name, index[:1])
        order = halves_order(layers.shape[1], self.architecture)
        return layers.take(order[index[1]], axis=1)[:, :, *index[2:]]


def is_reordered(architecture: Architecture) -> bool:
    """Whether an export reorders the features of queries and keys.

    Only the families with a fused MLP, GLM's, rotate adjacent pairs. Any other model's are made halves.
    """
    return architecture.rope_interleaved and not architecture.fused_gate_up and architecture.rotary_share == 1


def config_for(
    architecture: Architecture, family: str | None = None, original: Original | None = None
) -> dict[str, Any]:
    """The architecture's part of config.json. Refuses a model that no family can express."""
    config = _language_model_config(replace(architecture, labels=()), family, original)
    if architecture.labels:
        config |= classifiers.classifier_keys(config["model_type"], architecture.labels)
    return config


def _language_model_config(architecture: Architecture, family: str | None, original: Original | None) -> dict[str, Any]:
    if not original:
        return write_config(
            replace(architecture, rope_interleaved=False) if is_reordered(architecture) else architecture, family
        )
    config = copy.deepcopy(original.config)
    if classifiers.read_labels(Settings(config, "config.json")):
        config = {key: value for key, value in config.items() if key not in (*classifiers.KEYS, "architectures")}
    text = config.setdefault("text_config", {}) if is_wrapped(original) else config
    text |= {"vocab_size": architecture.vocab_size, "max_position_embeddings": architecture.max_positions}
    for key in ("auto_map", "quantization_config", "_name_or_path"):  # no code travels, and the weights are expanded
        config.pop(key, None)
        text.pop(key, None)
    if read_config(Settings(config, "config.json")) != architecture:
        raise ModelError("This model's rope scaling follows from its context length, so that cannot be changed.")
    own = FAMILIES[family_of(config)]
    if not is_wrapped(original):
        config["architectures"] = [own.model_class]
    newer = copy.deepcopy(config)
    text |= older_rope_keys(text, own)
    return config if read_config(Settings(config, "config.json")) == architecture else newer


def family_of(config: dict[str, Any]) -> str:
    return text_config(Settings(config, "config.json")).get("model_type", str)


def write(folder: epath.Path, stream: WeightStream) -> None:
    model, original = stream.model, stream.model.original
    config, untouched = config_for(model.architecture, model.family, original), model.untouched()
    if is_reordered(model.architecture):
        stream = replace(stream, model=_HalvesRotated(model, stream.dtypes))
    prefixes = _prefixes(original, (tensor.name for tensor in untouched))
    names, form = on_disk(model.architecture, family_of(config), prefixes, not original or original.separate_experts)
    shards = write_shards(
        folder, stream, names, lambda n, count: f"model-{n + 1:05}-of-{count:05}.safetensors", untouched, form
    )
    total_size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors)
    weight_map = {tensor.name: shard for shard, tensors in shards.items() for tensor in tensors}
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    for name in original.files.keys() & set(PROCESSOR_FILES) if original else ():
        write_json(folder / name, original and original.files[name])

    settings = generation.as_saved(model.generation)
    if not model.architecture.labels:
        write_json(folder / generation.FILE, settings)
    # Left out, token ids would be the family's usual ones. An original's own are kept if they name tokens,
    # but for the stop ids.
    for section in [config, config["text_config"]] if is_wrapped(original) else [config]:
        valid = [
            key for key in ("bos_token_id", "pad_token_id") if section.get(key) in range(model.architecture.vocab_size)
        ]
        unstated = [key for key in ("bos_token_id", "pad_token_id") if key not in section and is_wrapped(original)]
        section |= {key: settings.get(key) for key in generation.TOKEN_KEYS if key not in valid + unstated}
        if model.architecture.labels:
            section["pad_token_id"] = settings.get("pad_token_id")
        section |= dict.fromkeys(("dtype", "torch_dtype"), stream.dtype)
    config["transformers_version"] = TRANSFORMERS_VERSION
    write_json(folder / "config.json", config)  # last, because it marks the folder as whole
