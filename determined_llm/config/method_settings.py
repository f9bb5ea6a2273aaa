"""The sections of a job that set up a method's loss."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from determined_llm.config.fields import Section, as_list

Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
]  # fmt: skip
DpoLosses = Annotated[list[DpoLoss], BeforeValidator(as_list), Field(min_length=1)]


class Dpo(Section):
    """The loss of the task `dpo`, under TRL's names."""

    beta: float = Field(default=0.1, gt=0)
    """How strongly the model is held to the reference."""
    loss_type: DpoLosses = ["sigmoid"]
    """A loss, or a list of losses to add up."""
    loss_weights: list[float] | None = None
    """One for each loss. By default 1."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of wrong preferences, for `robust`, `udpo`, `exo_pair` and the `aot` losses."""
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
