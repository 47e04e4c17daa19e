"""The configuration's schema. Its descriptions are the reference manual."""

import sys
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from data.storage.addresses import check_address, is_remote
from train.config.methods import (
    SECTIONS,
    SFT,
    ClassifyConfig,
    DistillConfig,
    DpoConfig,
    GrpoConfig,
    KtoConfig,
    RewardModelConfig,
    Traits,
)
from train.config.values import (
    NEEDS_NO_BRACKETS,
    AllOrLayers,
    Auto,
    Budget,
    ColumnNames,
    Count,
    Dtype,
    Duration,
    Formats,
    Interval,
    Parts,
    Positive,
    Schedule,
    Section,
    Share,
    Text,
    Whole,
    key,
)
from train.errors import ConfigError

USUAL_ANSWER = 256  # in tokens


class ModelConfig(Section):
    source: Text | None = key(None, "A Hub id, a model folder, a run or a checkpoint. Null is random weights.")
    architecture: dict[str, Any] | None = key(None, "The model's shape. Beside a source, it is checked against it.")
    compute_dtype: Auto | Dtype = key("auto", "Auto is bfloat16 on accelerators, and the faster one on a CPU.")
    matmul_dtype: Literal["float8", "int8"] | None = key(
        None, "Train faster with the layers' matmuls in 8 bits, on a chip that has them. Null is `compute_dtype`."
    )
    rounding: Literal["dithered", "nearest"] = key(
        "dithered", "Of trained weights to 16 bits, in computing and in exports. Nearest loses small updates."
    )
    freeze: Parts = key(
        [],
        "Parts that are not trained: `embedding`, `head`, `norms`, `router`, or layers such as `0-15`, counted from 0.",
    )


class TokenizerConfig(Section):
    source: Text | None = key(None, "A folder, Hub id or tokenizer file, or `bytes`. Null is the model's.")
    chat_template: Text | None = key(
        None,
        "A `.jinja` file, a Hub id or model folder to borrow from, or `llama3`, `chatml` or `raw`. Null is its own.",
    )
    template_vars: dict[str, Any] = key({}, "Extra variables for the template, such as `enable_thinking`.")
    special_tokens: Text | None = key(None, "A `special_tokens_map.json` or `tokenizer_config.json` to apply.")


class SourceConfig(Section):
    path: Text = key(..., "A file, folder, glob or URL.")
    weight: Positive | None = key(None, "This source's share of the mix.")
    fields: ColumnNames = key({}, "As `data.fields`, for this source.")
    format: Formats | None = key(None, "Replaces `data.format` for this source.")
    documents: bool | None = key(None, "Replaces `data.documents` for this source.")


Sources = Text | Annotated[list[Text | SourceConfig], Field(min_length=1)]


class DataConfig(Section):
    train: Sources = key(..., "A file, folder, glob or URL, or a list of `{path, weight, fields}`.")
    eval: Annotated[Share, Field(gt=0)] | Sources | None = key(None, "The same, or a fraction of `train` to hold out.")
    fields: ColumnNames = key(
        {},
        "Your column for messages, tools, system, prompt, response, text, chosen, rejected, label, weight or images.",
    )
    format: Formats | None = key(None, "Build a field from columns, as in `{prompt: '{Subject}: {Body}'}`.")
    ignore: Annotated[list[Text], NEEDS_NO_BRACKETS] = key(
        [], "Columns, or keys on turns, that are left unread on purpose."
    )
    documents: bool = key(False, "Each text, Markdown or source file is one example.")
    system: Text | None = key(None, "A system prompt for the conversations that have none. The export keeps it.")
    mix_by: Literal["examples", "tokens"] = key("examples", "What the weights in `train` are shares of.")
    max_length: Count | None = key(None, "Tokens in one example. Null is `batch.length`.")
    too_long: Literal["auto", "drop", "truncate", "split"] = key("auto", "Auto splits text and drops conversations.")
    loss_on: Literal["assistant", "last", "all"] = key("assistant", "Every answer, the final one, or every token.")
    on_error: Literal["fail", "skip"] = key("fail", "Skip leaves bad examples out and lists them in `skipped.txt`.")
    check_tools: Literal["warn", "strict"] = key(
        "warn", "Strict makes an invalid schema a bad example, as a trained call to an unknown tool always is."
    )
    max_dropped: Annotated[float, Field(ge=0, le=1)] = key(
        0.2, "Refuse to train when a larger share of the examples or target tokens is left out."
    )
    shuffle: bool = key(True, "Take the rows in a new order in each epoch.")


class BatchConfig(Section):
    length: Auto | Annotated[Count, Field(ge=2, le=2**20)] = key(
        "auto",
        "Tokens in a row. Auto is 2,048, or more to keep 99% of the target tokens, within the "
        "model's context; down to 512 for small data. A classifier's starts at 256.",
    )
    global_rows: Count | Schedule | None = key(None, "Rows in an update, or a schedule. Wins over the next two.")
    rows_per_device: Count | None = key(None, "An update has `rows_per_device` x `accumulation` x devices rows.")
    accumulation: Count | Schedule | None = key(None, "A count, or a schedule such as `{0: 8, 1000: 32}`.")
    packing: bool = key(True, "Put several examples in a row. They never attend to each other.")


class OptimizerConfig(Section):
    name: Literal["adamw", "muon", "adafactor"] = key(
        "adamw", "Muon is for the layers' matrices and adapters, and leaves the other weights to AdamW."
    )
    learning_rate: Auto | Positive = key(
        "auto",
        "The peak rate. Auto follows [the method, LoRA and the model's size](improving.md#the-defaults).",
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = key(
        "cosine", "The decay after the warm-up. `wsd` holds the peak, and falls linearly over the last 20% of the run."
    )
    final_share: Annotated[float, Field(ge=0, le=1)] = key(0.0, "The final learning rate, as a fraction of the peak.")
    warmup_steps: Auto | Whole | Share = key("auto", "Updates or, below 1, a share of the run. Auto is 3%.")
    weight_decay: Annotated[float, Field(ge=0)] = key(0.0, "On matrices; not on norms or biases.")
    b1: Share = key(0.9, "AdamW's decay of the first moment.")
    b2: Share = key(0.999, "AdamW's decay of the second moment.")
    eps: Positive = key(1e-8, "AdamW's epsilon.")
    clip_norm: Positive | None = key(1.0, "The largest norm of an update's gradient. Null does not clip.")

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        adams = [name for name in ("b1", "b2", "eps") if getattr(self, name) != type(self).model_fields[name].default]
        if self.name == "adafactor" and adams:
            raise ValueError(f"no {adams[0]}, which is for AdamW and not for Adafactor. Remove it")
        if self.schedule == "constant" and self.final_share:
            raise ValueError("a schedule that decays, since final_share is set")
        return self


class RunConfig(Section):
    epochs: Auto | Count | Positive = key(
        "auto", "Passes over the data. Auto is 1, or [more for small data](improving.md#the-defaults)."
    )
    steps: Annotated[Count, Field(le=10**7)] | None = key(None, "Updates. Replaces `epochs`.")
    tokens: Budget | None = key(None, "A budget such as `20B` or `500M`, without padding. Replaces `epochs`.")
    save_every: Interval = key("10m", "Updates, a duration, `epoch` or `never`. The last update is always saved.")
    eval_every: Auto | Interval = key(
        "auto",
        "Updates, a duration, `epoch` or `never`. Unless `never`, also before the first update and after the last.",
    )
    keep: Count = key(3, "The newest checkpoints to keep. The best is kept too.")
    resume: Auto | Count = key("auto", "Auto is the latest checkpoint; a step rolls back to it.")
    stall_timeout: Duration = key("10m", "With several hosts, exit after this long without progress, also at start-up.")
    environment_timeout: Duration = key("60s", "An environment that takes longer over one answer's turn has hung.")
    profile: bool = key(False, "Write a profiler trace of three updates to `profile/`.")

    @property
    def is_open(self) -> bool:
        """Whether the run's length is left to podtune."""
        return self.epochs == "auto" and not self.steps and not self.tokens


class MeshConfig(Section):
    data: Auto | Count = key("auto", "Copies of the model.")
    fsdp: Auto | Count = key("auto", "Devices that share the weights of a copy.")
    tensor: Auto | Count = key("auto", "Devices that share the work on a row.")
    expert: Auto | Count = key(
        "auto", "Devices that each keep some of a mixture's experts, and share the rest as `fsdp`."
    )
    context: Auto | Count = key("auto", "Devices that each take a part of a long row, and share the weights as `fsdp`.")


AttentionSetting = Literal["auto", "splash", "flash", "cudnn", "blockwise", "reference"]


class ParallelConfig(Section):
    mesh: Auto | MeshConfig = key(
        "auto", "`{data, fsdp, tensor, expert, context}`. The planner fills in what is left out."
    )
    micro_rows: Auto | Count = key("auto", "Rows that each data-parallel shard works on at once.")
    remat: Literal["auto", "none", "keep_gate", "keep_attention", "keep_context", "full"] = key(
        "auto", "How much the backward pass computes again, from least to most."
    )
    offload: Literal["auto", "none", "optimizer", "activations", "all"] = key("auto", "What lives in host memory.")
    attention: AttentionSetting = key(
        "auto", "Auto is splash on a TPU, flash on a GPU and blockwise on a CPU. The other kernels follow this one."
    )


Projection = Literal[
    "query", "key", "value", "output", "gate", "up", "down",
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj",
    "qkv_proj", "gate_up_proj", "input_linear", "output_linear", "per_layer_input_gate", "per_layer_projection",
    "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj", "experts", "expert_gate_up", "expert_down",
]  # fmt: skip


class LoraConfig(Section):
    rank: Annotated[Count, Field(le=4096)] = key(16, "Of each adapter.")
    alpha: Auto | Positive = key(
        "auto", "An adapter's output is scaled by alpha / rank. Auto is 32, so that one rate suits every rank."
    )
    targets: Literal["all"] | Annotated[list[Projection], Field(min_length=1)] = key(
        "all",
        "Some of query, key, value, output, gate, up, down and experts, or PEFT's name for any projection.",
    )
    layers: AllOrLayers = key("all", "Those that get adapters, such as `16-31`, counted from 0.")
    dropout: Share = key(0.0, "On the adapters' inputs.")
    also_train: list[Text] = key([], "`embedding` or `head` to train it whole, or a token to train its rows of both.")
    quantize: Literal["nf4", "int8"] | None = key(None, "QLoRA: hold the frozen projections in 4 or 8 bits.")
    init: Text | None = key(None, "A PEFT adapter or a LoRA run to continue. It sets rank, alpha, targets and layers.")


class MoeConfig(Section):
    balance: Annotated[float, Field(ge=0, strict=True)] = key(
        0.0, "The weight of a mixture's balancing loss, which is computed for each example."
    )


class EvalConfig(Section):
    scores: Annotated[list[Text], NEEDS_NO_BRACKETS] = key(
        [],
        "Of `exact_match`, `json_match`, `number_match` and `tool_match`, your own as "
        "`FILE.py:FUNCTION`, or a reward model.",
    )
    prompts: Count | Literal["all"] = key(200, "Held-out prompts that are answered, greedily, when there are scores.")
    max_new_tokens: Auto | Annotated[Count, Field(le=2**20)] = key(
        "auto", "In each of those answers. Auto is 256, or twice the longest expected one. For GRPO it is its own."
    )
    best: Text = key(
        "eval_loss", "What the best checkpoint is chosen by: this, another held-out metric or a score's name."
    )
    patience: Count | None = key(None, "Stop after this many evaluations without a new best.")


class ExportConfig(Section):
    checkpoint: Literal["auto", "last", "best"] = key(
        "auto",
        "The one to export. Auto is the best, by `eval.best`, where the last is clearly worse, and else the last.",
    )
    dtype: Literal["bfloat16", "float16", "float32"] = key(
        "bfloat16", "Of the weights in `hf/`. An adapter is float32."
    )
    formats: Auto | list[Literal["hf", "adapter", "gguf"]] = key(
        "auto", "Auto is `hf`, and `adapter` too with `lora`. `gguf` is for llama.cpp and Ollama."
    )
    gguf: Literal["bf16", "q8_0", "q4_0"] = key("q8_0", "The precision of the weights in `gguf/`.")
    merge_into: Literal["trained", "original"] = key(
        "trained",
        "For QLoRA: merge into the quantised weights that were trained on, or into the original ones.",
    )


class ImagesConfig(Section):
    max_tokens: Annotated[Count, Field(ge=16, le=16384)] = key(
        1024, "Of one image, where the family lets its size vary. The export's processor gets the same limit."
    )


class LogConfig(Section):
    wandb: Text | None = key(None, "A Weights & Biases project to log to. It needs the `wandb` extra.")
    mlflow: Text | None = key(
        None, "An MLflow experiment to log to, on the server in `MLFLOW_TRACKING_URI`. It needs the `mlflow` extra."
    )
    name: Text | None = key(None, "The run's name in those trackers. Null is the name of its folder.")
    tags: list[Text] = key([], "The run's tags in those trackers.")
    samples: Annotated[Whole, Field(le=64)] = key(3, "Held-out prompts to answer before and after the run.")


class Config(Section):
    output: Text = key(..., "The run's folder, on a disk, `gs://` or `s3://`.")
    cache: Text = key("auto", "A local folder for tokens and compiled programs. Auto is `~/.cache/podtune`.")
    shards: Text | None = key(None, "A folder or bucket for `podtune prepare`. Null is `shards/` in `output`.")
    seed: Whole = key(0, "For shuffling, dropout and new weights.")
    objective: Literal["sft", *SECTIONS] = key(  # type: ignore[valid-type]
        "sft", "`sft` predicts the target tokens. `classify` and `reward` train a classifier. See each one's section."
    )
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    images: ImagesConfig = ImagesConfig()
    batch: BatchConfig = BatchConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    run: RunConfig = RunConfig()
    parallel: ParallelConfig = ParallelConfig()
    lora: LoraConfig | None = key(None, "Train adapters instead of every weight. `{}` gives the defaults.")
    dpo: DpoConfig = DpoConfig()
    kto: KtoConfig = KtoConfig()
    distill: DistillConfig = DistillConfig()
    grpo: GrpoConfig = GrpoConfig()
    classify: ClassifyConfig = ClassifyConfig()
    reward: RewardModelConfig = RewardModelConfig()
    moe: MoeConfig = MoeConfig()
    eval: EvalConfig = EvalConfig()
    export: ExportConfig = ExportConfig()
    log: LogConfig = LogConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model.source is None and not (self.model.architecture and self.tokenizer.source):
            raise ValueError("model.source, or else both model.architecture and tokenizer.source")
        if (self.data.max_length or 0) > self.length:
            raise ValueError(
                f"data.max_length ({self.data.max_length}) of at most batch.length ({self.batch.length}), "
                "since an example must fit in a row"
            )
        if is_remote(self.cache):
            raise ValueError("a local folder as cache. With an output in a bucket, its contents are also kept there")
        check_address(self.output, ConfigError, "output")
        check_address(self.shards or "", ConfigError, "shards")
        if self.shards and self.traits.use != "answers":
            raise ValueError(f"no shards, which objective: {self.objective} cannot read")
        if self.model.matmul_dtype and not self.traits.takes_eight_bits:
            raise ValueError(
                f"no model.matmul_dtype, since objective: {self.objective} learns from differences between "
                "log-probabilities that are as small as the noise of 8 bits"
            )
        if self.run.steps and self.run.tokens:
            raise ValueError("run.steps or run.tokens, but not both. Set one of them to null")
        if self.lora and self.model.source is None:
            raise ValueError("a model.source for lora to adapt. Random weights must all be trained")
        if not self.lora and self.export.formats != "auto" and "adapter" in self.export.formats:
            raise ValueError("lora to be set, since export.formats names adapter")
        if self.lora and self.model.freeze:
            raise ValueError("model.freeze or lora, but not both. To adapt fewer layers, set lora.layers")
        for name in SECTIONS.keys() - {self.objective}:
            # The config.yaml of an earlier release spells out what was then the default of dpo.beta.
            if (section := getattr(self, name, None)) and section not in (type(section)(), DpoConfig(beta=0.1)):
                raise ValueError(f"objective: {name}, since {name} is set")
        if self.objective == "distill" and not self.distill.teacher:
            raise ValueError("a model as distill.teacher")
        if self.distill.answers == "data" and self.distill.max_new_tokens != DistillConfig().max_new_tokens:
            raise ValueError("no distill.max_new_tokens, since the answers are the data's. Remove it")
        if self.grpo.iterations > 1 and self.lora and self.lora.dropout:
            raise ValueError(
                "grpo.iterations or lora.dropout, but not both. Dropout's noise would be clipped as change"
            )
        if self.traits.is_classifier and (self.eval.scores or "head" in self.model.freeze):
            raise ValueError(
                f"no eval.scores and no frozen head, since objective: {self.objective} writes no "
                "answers and trains a head of its own"
            )
        if self.traits.samples and "weight" in self.data.fields:
            raise ValueError(
                f"no data.fields.weight, since objective: {self.objective} trains on the model's own answers"
            )
        if self.traits.samples and self.run.tokens:
            raise ValueError(
                "run.steps or run.epochs, since the tokens of answers that are yet to be sampled are unknown"
            )
        if self.traits.samples and self.traits.max_new_tokens >= self.max_length:
            raise ValueError(
                f"{self.objective}.max_new_tokens ({self.traits.max_new_tokens}) below batch.length and "
                f"data.max_length ({self.max_length}), since a row holds a prompt and its answer"
            )
        return self

    @property
    def traits(self) -> Traits:
        """What the rest of podtune needs to know of the method that `objective` names."""
        return getattr(self, self.objective).traits if self.objective in SECTIONS else SFT

    @property
    def best_metric(self) -> str:
        """The name of `eval.best` in the metrics. A method with rewards has no held-out loss."""
        name = f"eval_{self.eval.best.removeprefix('eval_')}"
        return "eval_reward" if self.traits.is_rewarded and name == "eval_loss" else name

    @property
    def dither_seed(self) -> int | None:
        return self.seed if self.model.rounding == "dithered" else None

    @property
    def length(self) -> int:
        """`batch.length` or, until the data has decided that, the least that auto gives in a long enough context."""
        if self.batch.length != "auto":
            return self.batch.length
        usual = self.traits.usual_length
        answers = self.traits.max_new_tokens + usual // 2 if self.traits.samples else 0
        return max(usual, self.data.max_length or answers)

    @property
    def max_length(self) -> int:
        return self.data.max_length or self.length

    @property
    def held_out_prompts(self) -> int:
        return sys.maxsize if self.eval.prompts == "all" else self.eval.prompts

    def answer_limit(self, longest_expected: int = 0) -> int:
        """`eval.max_new_tokens`. Auto leaves an answer room to be wordier than the data's."""
        if self.eval.max_new_tokens != "auto":
            return self.eval.max_new_tokens
        if self.traits.is_rewarded:
            return self.traits.max_new_tokens
        return max(USUAL_ANSWER, 2 * longest_expected)

    @property
    def row_length(self) -> int:
        """The tokens in a row. Both sides of a preference pair share a row."""
        return max(self.length, 2 * self.max_length) if self.traits.pairs else self.length

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted key, in JSON's types."""
        settings = {}
        for name, value in self.model_dump(mode="json").items():
            inner = value.items() if isinstance(value, dict) else [("", value)]
            settings.update({f"{name}.{part}".rstrip("."): item for part, item in inner})
        return settings

    def shared_by_hosts(self) -> dict[str, Any]:
        """The settings that every host must have been given alike."""
        return {name: value for name, value in self.flat().items() if name != "cache"}

    def replace(self, changes: dict[str, Any]) -> "Config":
        tree = self.model_dump(exclude_unset=True)
        for dotted, value in changes.items():
            section, _, name = dotted.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        return Config.model_validate(tree)
