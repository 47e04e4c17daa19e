"""Each training method's section of the configuration, and the traits that follow from it.

A method's loss and batches are in the file of its name in `train/methods/`. The rest of podtune reads only its traits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from data.settings import Use
from train.config.values import NEEDS_NO_BRACKETS, Auto, Count, Labels, Positive, Section, Text, key

USUAL_LENGTH = 2048  # in tokens
USUAL_TOKENS = 2048  # the fewest in an update whose size is not set
USUAL_PROMPTS = 16  # in an update of a method that samples
SMALL_PARAMETERS = 500_000_000  # larger models diverge at rates that suit smaller ones


class RewardConfig(Section):
    name: Text = key(..., "As in `eval.scores`.")
    weight: float = key(1.0, "In the sum of the rewards.")


@dataclass(frozen=True)
class Traits:
    """What a method needs of the data, the chips and the run."""

    learning_rate: float  # the default
    lora_learning_rate: float
    use: Use = "answers"  # what an example is. Both sides of a pair share a row.
    takes_objective: bool = False  # a custom one may replace its own
    takes_eight_bits: bool = False  # its loss is coarse enough for `model.matmul_dtype`
    automatic: Mapping[str, Any] = field(default_factory=dict)  # what its own `auto` settings become, by dotted key

    # An update, and a run, whose size is not set.
    usual_length: int = USUAL_LENGTH  # of a row, before the data asks for more
    shortest_length: int = USUAL_LENGTH  # of a row, where the data is too small to give the fewest updates otherwise
    fewest_examples: int = 0  # in an update. Without it, the fewest tokens decide.
    fewest_tokens: int = USUAL_TOKENS
    fewest_updates: int = 0  # that small data gets, by smaller updates and then by more epochs
    fewest_epochs: int = 1  # that `run.epochs: auto` makes
    # The rates for a model below SMALL_PARAMETERS, where others were measured.
    small_learning_rate: float | None = None
    small_lora_learning_rate: float | None = None
    # Its results.
    metrics: tuple[str, ...] = ("loss", "token_accuracy")  # of its evaluations, by which the best may be chosen
    columns: tuple[str, ...] = ()  # of the data, which its objective reads where there are any
    # A classifier reads each sequence at its last token, through a head of its own.
    is_classifier: bool = False
    labels: tuple[str, ...] = ()  # if they are stated
    # Other models.
    scores_reference: bool = False  # the other model, or else the starting one, scores each example before training
    holds_reference: bool = False  # the starting model stays on the chips
    other_model: str | None = None
    other_model_key: str | None = None  # the setting that names it
    teacher: "DistillConfig | None" = None  # if the other model is one

    # Sampling, where `use` is prompts.
    temperature: float = 1.0  # also of the log-probabilities that it trains on
    max_new_tokens: int = 0
    prompts: int | None = None  # in an update, if `batch` does not say
    group: int = 1  # answers to each
    iterations: int = 1  # steps of the optimizer on them
    rewards: Sequence[str | RewardConfig] | None = None  # a method that takes any is measured by them, not by its loss

    def default_rate(self, parameters: int, has_adapter: bool) -> float:
        usual = self.lora_learning_rate if has_adapter else self.learning_rate
        small = self.small_lora_learning_rate if has_adapter else self.small_learning_rate
        return small if small and parameters < SMALL_PARAMETERS else usual

    @property
    def pairs(self) -> bool:
        return self.use == "pairs"

    @property
    def samples(self) -> bool:
        """Whether it trains on the model's own answers."""
        return self.use == "prompts"

    @property
    def is_rewarded(self) -> bool:
        return self.rewards is not None


# It has no section. docs/performance.md has the evidence for these values.
SFT = Traits(
    2e-5,
    4e-4,
    takes_objective=True,
    takes_eight_bits=True,
    shortest_length=512,
    fewest_tokens=512,
    fewest_updates=40,
    small_learning_rate=5e-5,
    small_lora_learning_rate=1e-3,
)


class DpoConfig(Section):
    beta: Auto | Positive = key(
        "auto", "A larger value keeps the model closer to the reference. Auto is 0.1; 2 for SimPO."
    )
    reference: Text | None = key(None, "A model with the same tokenizer. Null is the starting model.")
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = key("sigmoid", "The last two have no reference.")
    sft_weight: Annotated[float, Field(ge=0)] = key(0.0, "Adds the chosen answer's mean loss for each token.")
    gamma: Annotated[float, Field(ge=0)] = key(0.5, "SimPO's target margin.")

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        if self.reference and self.loss in ("simpo", "orpo"):
            raise ValueError(f"no reference, which {self.loss} does not use. Remove it")
        if self.loss != "simpo" and self.gamma != type(self).model_fields["gamma"].default:
            raise ValueError("loss: simpo, since gamma is set")
        return self

    @property
    def resolved_beta(self) -> float:
        """`beta`, with auto resolved. SimPO compares means over tokens, which differ far less than sums."""
        return self.beta if self.beta != "auto" else 2.0 if self.loss == "simpo" else 0.1

    @property
    def traits(self) -> Traits:
        return Traits(
            5e-7,
            5e-6,
            "pairs",
            takes_objective=True,
            automatic={"dpo.beta": self.resolved_beta},
            scores_reference=self.loss in ("sigmoid", "ipo"),
            other_model=self.reference,
            other_model_key="dpo.reference",
        )


class KtoConfig(Section):
    beta: Positive = key(0.1, "A larger value keeps the model closer to the starting one.")

    @property
    def traits(self) -> Traits:
        return Traits(1e-6, 1e-5, "labelled", holds_reference=True)


class DistillConfig(Section):
    teacher: Text | None = key(None, "A model with the same tokenizer, of any family.")
    architecture: dict[str, Any] | None = key(
        None, "The teacher's whole shape, so that it can be planned with no download."
    )
    quantize: Literal["nf4", "int8"] | None = key(None, "Hold the teacher's projections in 4 or 8 bits.")
    answers: Literal["student", "data"] = key("student", "Whose answers the teacher corrects.")
    beta: Annotated[float, Field(ge=0, le=1)] = key(
        1.0, "1 is the reverse KL, 0 the forward KL, and between is Jensen-Shannon."
    )
    temperature: Positive = key(1.0, "Of both models' distributions, and of the student's sampling.")
    max_new_tokens: Count = key(512, "In each of the student's answers.")

    @property
    def traits(self) -> Traits:
        samples = self.answers == "student"
        return Traits(
            1e-5,
            1e-4,
            "prompts" if samples else "answers",
            takes_eight_bits=True,
            other_model=self.teacher,
            other_model_key="distill.teacher",
            teacher=self,
            temperature=self.temperature,
            max_new_tokens=self.max_new_tokens if samples else 0,
        )


class GrpoConfig(Section):
    rewards: Annotated[list[Text | RewardConfig], NEEDS_NO_BRACKETS] = key([], "As `eval.scores`, or `{name, weight}`.")
    prompts: Count = key(USUAL_PROMPTS, "In an update.")
    group: Annotated[Count, Field(ge=2, le=4096)] = key(8, "Answers to each prompt.")
    max_new_tokens: Count = key(512, "In each answer, with any tools' replies.")
    temperature: Positive = key(1.0, "Of the sampling, and of the log-probabilities.")
    beta: Annotated[float, Field(ge=0)] = key(0.0, "The weight of a KL term, for which the starting model is kept.")
    iterations: Count = key(1, "Steps of the optimizer on each update's answers.")
    loss: Literal["dapo", "dr_grpo", "grpo", "cispo", "gspo"] = key("dapo", "How tokens are weighted and clipped.")
    scale_rewards: bool = key(True, "Divide advantages by their group's standard deviation. Dr. GRPO's paper does not.")

    @property
    def traits(self) -> Traits:
        return Traits(
            1e-6,
            1e-5,
            "prompts",
            holds_reference=self.beta > 0,
            temperature=self.temperature,
            max_new_tokens=self.max_new_tokens,
            prompts=self.prompts,
            group=self.group,
            iterations=self.iterations,
            rewards=self.rewards,
        )


class ClassifyConfig(Section):
    labels: Auto | Labels = key(
        "auto", "In the order of the head's rows. Auto is the data's, sorted, or the starting classifier's."
    )

    @property
    def traits(self) -> Traits:
        return Traits(
            5e-5,
            4e-4,
            "classes",
            takes_eight_bits=True,
            usual_length=256,
            fewest_examples=16,
            fewest_updates=40,
            fewest_epochs=3,
            small_lora_learning_rate=1.5e-3,
            metrics=("loss", "accuracy", "macro_f1"),
            is_classifier=True,
            labels=() if self.labels == "auto" else tuple(self.labels),
        )


class RewardModelConfig(Section):
    center: Annotated[float, Field(ge=0)] = key(
        0.0, "The weight of a term that keeps the scores around 0, such as 0.01."
    )

    @property
    def traits(self) -> Traits:
        return Traits(
            2e-5,
            2e-4,
            "pairs",
            usual_length=256,
            fewest_examples=8,
            fewest_updates=60,
            metrics=("loss", "accuracy"),
            columns=("margin",),
            is_classifier=True,
        )


# The values of `objective` besides sft. `Config` has each as its section of that name.
SECTIONS: dict[str, Any] = {
    "dpo": DpoConfig,
    "kto": KtoConfig,
    "distill": DistillConfig,
    "grpo": GrpoConfig,
    "classify": ClassifyConfig,
    "reward": RewardModelConfig,
}
REWARDED = " or ".join(name for name, section in SECTIONS.items() if section().traits.is_rewarded)  # for messages
OTHER_MODEL_KEYS = ("dpo.reference", "distill.teacher")


def objective_hint(name: str) -> str:
    """A hint for an `objective` that is in truth one of a method's losses."""
    for objective, section in SECTIONS.items():
        if "loss" in section.model_fields and name in get_args(section.model_fields["loss"].annotation):
            return f". For {name}, set objective={objective} {objective}.loss={name}"
    return ""
