"""The sections of a job that set up a method's loss."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from determined_llm.config.fields import Count, Section, as_list

Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
]  # fmt: skip
WITHOUT_REFERENCE = ("orpo", "simpo")
DpoLosses = Annotated[
    list[Literal[DpoLoss, "orpo", "simpo"]], BeforeValidator(as_list), Field(min_length=1)
]


def _scaling(value: object) -> object:
    return {True: "group", False: "none"}[value] if isinstance(value, bool) else value


class MethodSettings(Section):
    """What the planner and the trainer need to know of a method, whichever method it is.

    A method's section of the job is a subclass, and overrides the facts that differ for it. A
    method without a section, such as `sft`, has these defaults. Read them from
    `job.method_settings`. For example, `grpo: {num_generations: 4, num_iterations: 2}` gives
    `sequences_per_row == 4`, `added_tokens == 512` and `step_repeats == 2`.
    """

    @property
    def sequences_per_row(self) -> int:
        """Return how many sequences the model is trained on for one row of data."""
        return 1

    @property
    def added_tokens(self) -> int:
        """Return the most tokens that the method appends to a stored example, by sampling them."""
        return 0

    @property
    def step_repeats(self) -> int:
        """Return how many optimizer steps in a row are taken on the same rows."""
        return 1

    @property
    def loss_over_micro_batch(self) -> str | None:
        """Return the loss's name if it is taken over each micro-batch and not over the step."""
        return None

    def step_size_problem(self, rows_per_step: int) -> str | None:
        """Return an error message if the method cannot learn from steps of so few rows."""
        return None


class Dpo(MethodSettings):
    """The loss of the task `dpo`, under TRL's names."""

    beta: float = Field(default=0.1, gt=0)
    """How strongly the model is held to the reference."""
    loss_type: DpoLosses = ["sigmoid"]
    """A loss, or a list to add up. `orpo` and `simpo` need no reference, and stand alone."""
    loss_weights: list[float] | None = None
    """One for each loss. By default 1."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of wrong preferences, for `robust`, `udpo`, `exo_pair`, `simpo` and `aot`."""
    f_divergence_type: Divergence = "reverse_kl"
    """The divergence from the reference."""
    f_alpha_divergence_coef: float = 0.5
    """For `alpha_divergence`."""
    ld_alpha: float | None = None
    """The weight of the tokens by which a reply is longer than the other."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model finds it."""
    discopop_tau: float = 0.05
    """For `discopop`."""
    disable_dropout: bool = True
    """Switch all dropout off, LoRA's too."""
    simpo_gamma: float = 0.5
    """For `simpo`: the margin that it aims for."""
    cpo_alpha: float = Field(default=0.0, ge=0)
    """For `simpo`: the weight of the chosen replies' cross-entropy. TRL's default is 1."""

    @property
    def needs_reference(self) -> bool:
        return not set(self.loss_type) & set(WITHOUT_REFERENCE)

    @property
    def sequences_per_row(self) -> int:
        return 2

    @property
    def loss_over_micro_batch(self) -> str | None:
        return "The DPO loss" if set(self.loss_type) & {"aot", "aot_unpaired", "sft"} else None


class Kto(MethodSettings):
    """The loss of the task `kto`, under TRL's names."""

    beta: float = Field(default=0.1, gt=0)
    """How strongly the model is held to the reference."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """The second needs no baseline, which saves two passes."""
    desirable_weight: float = Field(default=1.0, ge=0)
    """Of the rows that are labelled good."""
    undesirable_weight: float = Field(default=1.0, ge=0)
    """Of the rows that are labelled bad."""
    disable_dropout: bool = True
    """Switch all dropout off, LoRA's too."""

    def step_size_problem(self, rows_per_step: int) -> str | None:
        if self.loss_type == "kto" and rows_per_step == 1:
            return "hyperparameters.global_batch_size: KTO's baseline needs 2 rows. Raise it."
        return None


class Reward(MethodSettings):
    """The loss of the task `reward`, under TRL's names."""

    center_rewards_coefficient: float | None = Field(default=None, ge=0)
    """The weight of a term that keeps scores near 0, such as 0.01."""
    disable_dropout: bool = True
    """Switch all dropout off, LoRA's too."""

    @property
    def sequences_per_row(self) -> int:
        return 2


class Distill(MethodSettings):
    """The loss of the task `distill`."""

    temperature: float = Field(default=1.0, gt=0)
    """Both models' logits are divided by it."""
    alpha: float = Field(default=1.0, gt=0, le=1)
    """The share of the divergence in the loss. The rest is the labels' cross-entropy."""
    direction: Literal["forward", "reverse"] = "forward"
    """KL(teacher, student), or KL(student, teacher)."""


class Grpo(MethodSettings):
    """The task `grpo`, under TRL's names."""

    num_generations: Annotated[Count, Field(ge=2)] = 8
    """Answers that are sampled for each prompt."""
    num_generations_eval: Count | None = None
    """The same in validation. By default `num_generations`."""
    max_completion_length: Count = 512
    """Tokens in the longest answer."""
    temperature: float = Field(default=1.0, gt=0)
    """Of the sampling, and of the probabilities in the loss."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """As in `generation`."""
    top_k: int = Field(default=0, ge=0)
    """As in `generation`. 0 is no limit."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """As in `generation`."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """As in `generation`."""
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """A mean for each answer, a mean over the step's tokens, or a sum over a fixed length."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """A ratio for each token, or one for each answer (GSPO)."""
    num_iterations: Count = 1
    """Steps that are taken on the same answers."""
    epsilon: float = Field(default=0.2, gt=0)
    """How far a ratio may move from 1 before it is clipped."""
    epsilon_high: float | None = Field(default=None, gt=0)
    """The same upwards. By default `epsilon`."""
    delta: float | None = Field(default=None, gt=1)
    """The highest ratio that counts for an answer with a negative advantage."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scaling)] = "group"
    """Whose standard deviation divides an advantage."""
    beta: float = Field(default=0.0, ge=0)
    """The weight of the KL divergence from the model that the job began with."""
    use_bias_correction_kl: bool = True
    """Multiply that divergence by the ratio."""
    mask_truncated_completions: bool = False
    """Learn nothing from answers that were cut at their longest."""
    disable_dropout: bool = True
    """Switch all dropout off, LoRA's too."""

    @property
    def sequences_per_row(self) -> int:
        return self.num_generations

    @property
    def added_tokens(self) -> int:
        return self.max_completion_length

    @property
    def step_repeats(self) -> int:
        return self.num_iterations


class RewardSource(Section):
    """One of `function`, `model`, `metric` and `json_schema`."""

    function: str | None = None
    """`FILE.py:NAME`, called as `f(prompts, completions, **columns)`."""
    model: str | None = None
    """A reward model, named as in `model.name`."""
    metric: Literal["exact_match", "numeric_match", "math", "token_f1", "rougeL"] | None = None
    """It compares an answer with the row's own."""
    json_schema: str | dict[str, object] | None = None
    """A JSON Schema, or its file. An answer that follows it gets 1, and any other 0."""
    weight: float = 1.0
    """Its factor in the sum of the rewards."""

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(value is not None for name, value in self if name != "weight") != 1:
            raise ValueError("expected one of `function`, `model`, `metric` and `json_schema`")
        return self
