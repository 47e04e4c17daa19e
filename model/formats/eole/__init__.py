"""Eole folders."""

import json
import re
from typing import Any

from etils import epath

from data.storage.files import file_names, write_json
from model.architecture import Architecture
from model.formats import generation
from model.formats.eole import config as eole_config
from model.formats.hub import Snapshot
from model.formats.settings import Settings
from model.formats.shards import NameTable, SafetensorsModel, write_shards
from model.formats.stored import WeightStream
from model.formats.tensor_files import StoredTensor

NAMES: NameTable = {
    "embedding": "tgt_emb.embeddings.weight",
    "attention_norm": "decoder.transformer_layers.{}.input_layernorm.weight",
    "query": "decoder.transformer_layers.{}.self_attn.linear_query.weight",
    "key": "decoder.transformer_layers.{}.self_attn.linear_keys.weight",
    "value": "decoder.transformer_layers.{}.self_attn.linear_values.weight",
    "output": "decoder.transformer_layers.{}.self_attn.final_linear.weight",
    "query_bias": "decoder.transformer_layers.{}.self_attn.linear_query.bias",
    "key_bias": "decoder.transformer_layers.{}.self_attn.linear_keys.bias",
    "value_bias": "decoder.transformer_layers.{}.self_attn.linear_values.bias",
    "output_bias": "decoder.transformer_layers.{}.self_attn.final_linear.bias",
    "query_norm": "decoder.transformer_layers.{}.self_attn.q_norm.weight",
    "key_norm": "decoder.transformer_layers.{}.self_attn.k_norm.weight",
    "mlp_norm": "decoder.transformer_layers.{}.post_attention_layernorm.weight",
    "gate": "decoder.transformer_layers.{}.mlp.gate_up_proj.weight",
    "up": "decoder.transformer_layers.{}.mlp.up_proj.weight",
    "down": "decoder.transformer_layers.{}.mlp.down_proj.weight",
    "gate_bias": "decoder.transformer_layers.{}.mlp.gate_up_proj.bias",
    "up_bias": "decoder.transformer_layers.{}.mlp.up_proj.bias",
    "down_bias": "decoder.transformer_layers.{}.mlp.down_proj.bias",
    "final_norm": "decoder.layer_norm.weight",
    "head": "generator.weight",
}
PARALLEL_MLP_NORM = "decoder.transformer_layers.{}.residual_layernorm.weight"
SHARDS = "model.*.safetensors"
SAMPLING_KEYS = {"temperature": float, "top_p": float, "top_k": int}
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
MERGES_HEADER = "v3;false;false;false;Ġ;Ġ"
NUL_BYTES = ("Ā", "<0x00>")  # in byte-level BPE and in SentencePiece
FILLER = "averyunlikelytoken"  # Eole's name for a row that no token uses


def names_for(architecture: Architecture) -> NameTable:
    return NAMES | {"mlp_norm": PARALLEL_MLP_NORM} if architecture.parallel_residual else NAMES


def compute_dtype(config: Settings) -> str | None:
    name = config.section("training").get("compute_dtype", str, "").removeprefix("torch.")
    return DTYPE_NAMES.get(name, name) or None


class EoleModel(SafetensorsModel):
    def __init__(
        self, folder: epath.Path, config: Settings, snapshot: Snapshot | None, max_positions: int | None
    ) -> None:
        super().__init__(folder, snapshot, compute_dtype(config))
        self.config = config
        vocabulary = Settings.read(folder / "vocab.json", optional=True)
        tokens = vocabulary.get("src", list[str], [])
        self.architecture = eole_config.read_config(config, len(tokens), max_positions)
        self.names = names_for(self.architecture)
        self.generation = _read_generation(folder, config, vocabulary, tokens)

    def _shard_names(self) -> list[str]:
        if self._snapshot:
            self._snapshot.download([SHARDS])
        return [name for name in file_names(epath.Path(self.folder)) if epath.Path(name).match(SHARDS)]

    def _has_no_effect(self, tensor: StoredTensor) -> bool:
        if tensor.name == "generator.bias":
            return not tensor.read().any()
        if tensor.name.endswith(".layer_scalar"):
            return bool((tensor.read() == 1).all())
        # Earlier versions of Eole saved the frequencies, and a norm that parallel blocks never use.
        return tensor.name.endswith(".rope.inv_freq") or (
            self.architecture.parallel_residual and tensor.name.endswith(".post_attention_layernorm.weight")
        )


def _read_generation(folder: epath.Path, config: Settings, vocabulary: Settings, tokens: list[str]) -> dict[str, Any]:
    """Eole's settings, over those of a generation_config.json, which can say more."""
    inference = config.section("inference")
    specials = Settings(config.values | vocabulary.section("specials").values, config.origin)
    ids = {token: number for number, token in enumerate(tokens)}
    stops = [specials.get("eos_token", str, None), *inference.get("optional_eos", list[str], [])]
    named = {
        "bos_token_id": ids.get(specials.get("bos_token", str, None)),
        "eos_token_id": [ids[token] for token in stops if token in ids],
    }
    own = Settings.read(folder / generation.FILE, optional=True)
    settings = generation.read_generation(own, Settings(named, config.origin))
    # In Eole, 0 turns a setting off.
    sampling = {key: value for key, kind in SAMPLING_KEYS.items() if (value := inference.get(key, kind, 0))}
    if any(own.values.get(key) != value for key, value in sampling.items()):
        settings["do_sample"] = True
    if length := inference.get("max_length", int, 0):
        settings["max_length"] = length
    return settings | sampling


def write(folder: epath.Path, stream: WeightStream) -> None:
    """Writes the model beside the tokenizer's files, if there are any, from which it makes Eole's own."""
    model = stream.model
    write_shards(folder, stream, names_for(model.architecture), lambda n, _: f"model.{n:02}.safetensors")
    write_json(folder / generation.FILE, generation.as_saved(model.generation))
    keys = (*SAMPLING_KEYS, "max_length")
    config = {
        "share_vocab": True,
        "src_vocab": "",  # required, though vocab.json is what Eole reads
        "src_vocab_size": model.architecture.vocab_size,
        "tgt_vocab_size": model.architecture.vocab_size,
        "model": eole_config.write_config(model.architecture),
        "training": {"compute_dtype": f"torch.{stream.dtype}"},
        "inference": {key: model.generation[key] for key in keys if model.generation.get(key) is not None},
    }
    if (folder / "tokenizer.json").exists():
        _write_tokenizer(folder, config, model.generation)
    write_json(folder / "config.json", config)  # last, because it marks the folder as whole


def _write_tokenizer(folder: epath.Path, config: dict[str, Any], settings: dict[str, Any]) -> None:
    """Writes vocab.json and bpe.model, and adds to `config` what Eole needs to use them."""
    tokenizer = Settings.read(folder / "tokenizer.json").values
    roles = Settings.read(folder / "tokenizer_config.json").values
    pieces = tokenizer["model"]["vocab"]  # by piece for BPE, in id order for Unigram
    ids = pieces if isinstance(pieces, dict) else {piece: n for n, (piece, _) in enumerate(pieces)}
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    by_id = {number: token for token, number in (ids | added).items()}
    tokens = [by_id.get(number, f"{FILLER}{number}") for number in range(config["tgt_vocab_size"])]

    specials = {key: roles[key] for key in ("bos_token", "eos_token", "unk_token", "pad_token") if roles.get(key)}
    stops = [tokens[number] for number in settings["eos_token_id"] if number < len(tokens)]
    # Eole hides every token that equals its pad, which is id 0 if it has none: Llama 3's "!". Text has no NUL bytes.
    nul = next(filter(ids.__contains__, NUL_BYTES), None)
    if nul and specials.get("pad_token") in (None, specials.get("bos_token"), specials.get("eos_token"), *stops):
        specials["pad_token"] = nul
    start = specials["bos_token"] if tokenizer["post_processor"] else ""  # it only ever adds BOS
    write_json(
        folder / "vocab.json",
        {"src": tokens, "tgt": tokens, "decoder_start_token": start, "specials": specials},
    )
    config |= specials | {"decoder_start_token": start}
    config["inference"]["optional_eos"] = [token for token in stops if token != specials.get("eos_token")]
    if (template := folder / "chat_template.jinja").exists():
        config["inference"]["chat_template"] = template.read_text()

    # Only this transform gives the ids that the model was trained on: onmt_tokenize splits text its own way.
    config["transforms"] = ["huggingface_tokenize"]
    config["transforms_configs"] = {"huggingface_tokenize": {"path": "${MODEL_PATH}/tokenizer.json"}}
    if tokenizer["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(tokenizer["pre_tokenizer"]):
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
        (folder / "bpe.model").write_bytes("\n".join([MERGES_HEADER, *merges, ""]).encode())
        config["transforms_configs"]["onmt_tokenize"] = {
            "src_subword_type": "bpe",
            "src_subword_model": "${MODEL_PATH}/bpe.model",
            "gpt2_pretok": True,
            "mapped_tokens": [[token, re.sub(r"^<\|(.*)\|>$", r"｟\1｠", token)] for token in added],
        }
