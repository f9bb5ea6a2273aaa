"""The config sections of the training methods: `dpo`, `kto`, `reward`, `distill` and `grpo`.

Each section validates itself in `problems`. Through the properties of `MethodSettings`, it also
tells the code that plans batches and memory what its method needs. A row is one record of the
training data, such as a preference pair or a prompt.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from determined_llm.config.fields import Count, Section, as_list

Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
]  # fmt: skip
DpoLosses = Annotated[
    list[Literal[DpoLoss, "orpo", "simpo"]], BeforeValidator(as_list), Field(min_length=1)
]
RewardMetric = Literal["exact_match", "numeric_match", "math", "token_f1", "rougeL", "tool_calls"]

_LOSSES_WITHOUT_REFERENCE = {"orpo", "simpo"}
_SMOOTHED_LOSSES = {"robust", "udpo", "exo_pair", "aot", "aot_unpaired", "simpo"}
# These losses use the chosen and rejected rewards separately, so they need `reverse_kl`. With
# another f-divergence, the formula holds only for the difference of the two rewards.
_LOSSES_OF_SINGLE_REWARDS = {
    "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down",
}  # fmt: skip
_KEYS_THAT_NEED_A_REFERENCE = {"loss_weights", "f_divergence_type", "ld_alpha", "use_weighting"}


class MethodSettings(Section):
    """The base class of a training method's section, with facts that planning code needs.

    A subclass overrides what differs for its method. A method without a section, such as `sft`,
    uses this class itself. `job.method_settings` returns the right instance.

    Example: `grpo: {num_generations: 4, num_iterations: 2}` gives `sequences_per_row == 4`,
    `added_tokens == 512` (the default `max_completion_length`) and `step_repeats == 2`.
    """

    @property
    def sequences_per_row(self) -> int:
        """Return how many sequences the model is trained on for one row of data."""
        return 1

    @property
    def added_tokens(self) -> int:
        """Return the maximum number of tokens that the method samples after a prompt, or 0."""
        return 0

    @property
    def step_repeats(self) -> int:
        """Return how many consecutive optimizer steps are taken on the same rows."""
        return 1

    @property
    def loss_over_micro_batch(self) -> str | None:
        """Return the loss's name for a warning if the loss depends on the micro-batching.

        Return None if the loss is the same however a step is split into micro-batches.
        """
        return None

    def step_size_problem(self, rows_per_step: int) -> str | None:
        """Return an error message if the global batch size is too small for the method, or None."""
        return None

    def problems(self) -> Iterator[str]:
        """Yield an error message for each setting of this section that conflicts with another."""
        yield from ()

    def unused_settings(self) -> Iterator[str]:
        """Yield a warning for each setting that the chosen loss does not read.

        These are not errors, since a hyperparameter search may keep them while it varies the loss.
        """
        yield from ()


class Dpo(MethodSettings):
    """The loss of the task `dpo`, which learns from pairs of replies. The keys are named as in TRL.

    The reference is the model as it was before training.
    """

    beta: float = Field(default=0.1, gt=0)
    """A higher value keeps the model closer to the reference model."""
    loss_type: DpoLosses = ["sigmoid"]
    """The loss, or a list of losses that are summed. `orpo` and `simpo` need no reference model,
    and cannot be combined with other losses."""
    loss_weights: list[float] | None = None
    """Each loss in `loss_type` is multiplied by its number in this list. By default all are 1."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of pairs whose preference is taken to be wrong. Only `robust`, `udpo`, `exo_pair`,
    `simpo`, `aot` and `aot_unpaired` use it."""
    f_divergence_type: Divergence = "reverse_kl"
    """This divergence measures how far the model has moved from the reference."""
    f_alpha_divergence_coef: float = 0.5
    """The parameter alpha of `alpha_divergence`."""
    ld_alpha: float | None = None
    """The weight of the longer reply's tokens beyond the length of the shorter reply (LD-DPO). By
    default they count fully."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model finds its replies (WPO)."""
    discopop_tau: float = 0.05
    """The temperature with which `discopop` blends its logistic and its exponential loss."""
    disable_dropout: bool = True
    """Switch off all dropout, including LoRA's."""
    simpo_gamma: float = 0.5
    """`simpo` aims for this margin between the rewards of the chosen and the rejected reply."""
    cpo_alpha: float = Field(default=0.0, ge=0)
    """`simpo` adds the cross-entropy of the chosen replies with this weight. TRL's default is 1."""

    @property
    def needs_reference(self) -> bool:
        """Return whether the loss compares the model with the reference."""
        return not set(self.loss_type) & _LOSSES_WITHOUT_REFERENCE

    @property
    def sequences_per_row(self) -> int:
        """Return 2, for the chosen and the rejected reply."""
        return 2

    @property
    def loss_over_micro_batch(self) -> str | None:
        """Return "The DPO loss" if a chosen loss sorts or averages over a micro-batch, or None."""
        return "The DPO loss" if set(self.loss_type) & {"aot", "aot_unpaired", "sft"} else None

    def problems(self) -> Iterator[str]:
        """Yield an error message for each setting that the chosen losses cannot work with."""
        path = "hyperparameters.dpo"
        losses = set(self.loss_type)
        if not self.needs_reference:
            if len(self.loss_type) > 1:
                yield f"{path}.loss_type: orpo and simpo cannot be added to other losses. Name one."
            changed = self.model_dump(exclude_defaults=True)
            for key in sorted(changed.keys() & _KEYS_THAT_NEED_A_REFERENCE):
                yield f"{path}.{key}: it needs a loss with a reference. Remove it."
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            yield f"{path}.loss_weights: expected {len(self.loss_type)}, one for each loss."
        need_reverse_kl = losses & _LOSSES_OF_SINGLE_REWARDS
        if need_reverse_kl and self.f_divergence_type != "reverse_kl":
            loss = min(need_reverse_kl)
            yield f"{path}.f_divergence_type: {loss} works only with reverse_kl. Remove it."
        if self.use_weighting and losses & {"aot", "aot_unpaired"}:
            yield f"{path}.use_weighting: the aot losses sort pairs apart. Remove it."
        if self.label_smoothing >= 0.5 and losses & {"robust", "udpo"}:
            yield f"{path}.label_smoothing: this loss needs less than 0.5. Lower it."
        if not self.label_smoothing and "exo_pair" in losses:
            yield f"{path}.label_smoothing: exo_pair needs some. Set it, to 1e-3 for example."

    def unused_settings(self) -> Iterator[str]:
        """Yield a warning for each changed setting that belongs to a loss that was not chosen."""
        is_used = {
            "label_smoothing": bool(_SMOOTHED_LOSSES & set(self.loss_type)),
            "discopop_tau": "discopop" in self.loss_type,
            "f_alpha_divergence_coef": self.f_divergence_type == "alpha_divergence",
            "simpo_gamma": "simpo" in self.loss_type,
            "cpo_alpha": "simpo" in self.loss_type,
        }
        for key in self.model_dump(exclude_defaults=True):
            if not is_used.get(key, True):
                yield f"hyperparameters.dpo.{key} has no effect, as this loss does not use it."


class Kto(MethodSettings):
    """The loss of the task `kto`, which learns from replies that are labelled good or bad.

    The keys are named as in TRL. The reference is the model as it was before training.
    """

    beta: float = Field(default=0.1, gt=0)
    """A higher value keeps the model closer to the reference model."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`kto` compares each reward with a baseline from other rows of the step. `apo_zero_unpaired`
    needs no baseline, which saves two forward passes."""
    desirable_weight: float = Field(default=1.0, ge=0)
    """The loss of each row that is labelled good is multiplied by this."""
    undesirable_weight: float = Field(default=1.0, ge=0)
    """The loss of each row that is labelled bad is multiplied by this."""
    disable_dropout: bool = True
    """Switch off all dropout, including LoRA's."""

    def step_size_problem(self, rows_per_step: int) -> str | None:
        """Return an error message if a step has no second row to compute the baseline from."""
        if self.loss_type == "kto" and rows_per_step == 1:
            return "hyperparameters.global_batch_size: KTO's baseline needs 2 rows. Raise it."
        return None


class Reward(MethodSettings):
    """The loss of the task `reward`, which trains a reward model. The keys are named as in TRL."""

    center_rewards_coefficient: float | None = Field(default=None, ge=0)
    """Add a term with this weight, such as 0.01, that keeps the scores near 0."""
    disable_dropout: bool = True
    """Switch off all dropout, including LoRA's."""

    @property
    def sequences_per_row(self) -> int:
        """Return 2, for the chosen and the rejected chat."""
        return 2


class Distill(MethodSettings):
    """The loss of the task `distill`, in which a student model learns a teacher's predictions."""

    temperature: float = Field(default=1.0, gt=0)
    """The logits of both models are divided by this before they are compared. With `on_policy`,
    the student also samples at this temperature."""
    alpha: float = Field(default=1.0, gt=0, le=1)
    """This share of the loss is the divergence from the teacher. The rest is the cross-entropy of
    the replies in the data."""
    direction: Literal["forward", "reverse"] | None = None
    """`forward` minimises KL(teacher, student), and `reverse` minimises KL(student, teacher). By
    default it is `reverse` with `on_policy`, and otherwise `forward`."""
    on_policy: bool = False
    """The student answers each prompt itself, and learns the teacher's predictions on its own
    answers. Rows then need only a prompt."""
    max_completion_length: Count = 512
    """With `on_policy`, the maximum number of tokens to sample for one answer."""

    @property
    def is_reverse(self) -> bool:
        """Return whether the loss is KL(student, teacher), by `direction` or by its default."""
        return self.direction == "reverse" if self.direction else self.on_policy

    @property
    def added_tokens(self) -> int:
        """Return the length of the longest answer that the student may sample, or 0."""
        return self.max_completion_length if self.on_policy else 0

    def problems(self) -> Iterator[str]:
        """Yield an error message for each setting that belongs to the other kind of distilling."""
        path = "hyperparameters.distill"
        if self.on_policy and self.alpha < 1:
            yield f"{path}.alpha: `on_policy` learns no replies from the data. Remove it."
        if not self.on_policy and "max_completion_length" in self.model_fields_set:
            yield (
                f"{path}.max_completion_length: nothing is sampled. Remove it, or add "
                "`on_policy: true`."
            )


def _scaling_from_switch(value: object) -> object:
    """Accept `true` for `group` and `false` for `none`, as TRL does."""
    if isinstance(value, bool):
        return "group" if value else "none"
    return value


class Grpo(MethodSettings):
    """The task `grpo`, which samples answers and learns from their rewards.

    The keys are named as in TRL. An answer's advantage is its reward minus the mean reward of the
    answers to the same prompt. A token's ratio (importance ratio) is its probability under the
    current model divided by its probability when it was sampled.
    """

    num_generations: Annotated[Count, Field(ge=2)] = 8
    """This many answers are sampled for each prompt in training."""
    num_generations_eval: Count | None = None
    """This many answers are sampled for each prompt in validation. By default it equals
    `num_generations`."""
    max_completion_length: Count = 512
    """The maximum number of tokens to sample for one answer."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature. The loss computes its probabilities at the same temperature."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only among the likeliest tokens whose probabilities add up to this share."""
    top_k: int = Field(default=0, ge=0)
    """Sample only among this many of the likeliest tokens. 0 means no limit."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    """Sample only among the tokens that have at least this share of the likeliest token's
    probability."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    """A value over 1 makes tokens less likely if they already occur in the prompt or the answer."""
    loss_type: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    """How the tokens' losses are averaged. `grpo` takes a mean for each answer first, `dapo` takes
    one mean over all tokens of the step, and `dr_grpo` divides each answer's sum by
    `max_completion_length`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`token` takes a ratio for each token, and `sequence` one for each answer (GSPO)."""
    num_iterations: Count = 1
    """This many optimizer steps are taken on the same answers, before new ones are sampled."""
    epsilon: float = Field(default=0.2, gt=0)
    """The lower clipping bound of the ratio is `1 - epsilon`."""
    epsilon_high: float | None = Field(default=None, gt=0)
    """The upper clipping bound of the ratio is `1 + epsilon_high`. The default is `epsilon`."""
    delta: float | None = Field(default=None, gt=1)
    """For an answer with a negative advantage, ratios are capped at this. By default there is no
    cap."""
    scale_rewards: Annotated[
        Literal["group", "batch", "none"], BeforeValidator(_scaling_from_switch)
    ] = "group"
    """Which standard deviation an advantage is divided by. `group` uses the rewards of the same
    prompt's answers, and `batch` all rewards of the step. `none` does not divide."""
    beta: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty against the model that training started from."""
    use_bias_correction_kl: bool = True
    """Multiply the KL penalty by the importance ratio."""
    mask_truncated_completions: bool = False
    """Exclude answers that were truncated at `max_completion_length` from the loss."""
    disable_dropout: bool = True
    """Switch off all dropout, including LoRA's."""

    @property
    def sequences_per_row(self) -> int:
        """Return the number of answers that are sampled for one prompt."""
        return self.num_generations

    @property
    def added_tokens(self) -> int:
        """Return the length of the longest answer that may follow a prompt."""
        return self.max_completion_length

    @property
    def step_repeats(self) -> int:
        """Return how many optimizer steps are taken on the same answers."""
        return self.num_iterations

    def unused_settings(self) -> Iterator[str]:
        """Yield a warning for each clipping or KL setting that has no effect."""
        path = "hyperparameters.grpo"
        changed = self.model_dump(exclude_defaults=True)
        for key in ("epsilon", "epsilon_high", "delta"):
            if key in changed and self.num_iterations == 1:
                yield f"{path}.{key} has no effect, as every ratio is 1 with `num_iterations: 1`."
        if not self.beta and not self.use_bias_correction_kl:
            yield f"{path}.use_bias_correction_kl has no effect without `beta`."


class RewardSource(Section):
    """One reward of the task `grpo`. Give one of `function`, `model`, `metric`, `json_schema`."""

    function: str | None = None
    """Your function, as `FILE.py:NAME`, gives the rewards. It is called as
    `f(prompts, completions, **columns)`, and returns a number for each completion."""
    model: str | None = None
    """This reward model, named as in `model.name`, gives the rewards."""
    metric: RewardMetric | None = None
    """This metric gives the reward, by comparing a sampled answer with the answer in the row.
    `tool_calls` gives 1 if the answer makes exactly the row's calls."""
    json_schema: str | dict[str, object] | None = None
    """An answer that follows this JSON Schema gets 1, and any other gets 0. Write the schema
    itself, or name its file."""
    weight: float = 1.0
    """This reward is multiplied by its weight before all rewards are added up."""

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        kinds = (self.function, self.model, self.metric, self.json_schema)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("expected one of `function`, `model`, `metric` and `json_schema`")
        return self
