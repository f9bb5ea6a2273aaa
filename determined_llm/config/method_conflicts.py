"""Settings of a method that do not work together, or that it does not read."""

from collections.abc import Iterator

from determined_llm.config.job import Job
from determined_llm.config.method_settings import Dpo

_SMOOTHED = {"robust", "udpo", "exo_pair", "aot", "aot_unpaired", "simpo"}
# Another divergence cancels out only in the difference of a pair's two rewards.
_BY_SINGLE_REWARDS = {
    "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down",
}  # fmt: skip
_WITH_REFERENCE = {"loss_weights", "f_divergence_type", "ld_alpha", "use_weighting"}


def method_conflicts(job: Job) -> Iterator[str]:
    yield from _dpo_conflicts(job.dpo)
    if job.rows == "ranked" and job.model and job.model.config.get("output_router_logits"):
        yield "hyperparameters.model.config: a reward model has no router loss. Remove it."
    if teacher := job.teacher:
        if not teacher.name:
            yield "hyperparameters.teacher.name: a teacher is a trained model. Name one."
        for key in ("architecture", "own_class", "modules", "tokenizer", "attention"):
            if getattr(teacher, key):
                yield f"hyperparameters.teacher.{key}: a teacher is taken as it is. Remove it."


def _dpo_conflicts(dpo: Dpo) -> Iterator[str]:
    path, losses = "hyperparameters.dpo", set(dpo.loss_type)
    if not dpo.needs_reference:
        if len(dpo.loss_type) > 1:
            yield f"{path}.loss_type: orpo and simpo cannot be added to other losses. Name one."
        for key in sorted(dpo.model_dump(exclude_defaults=True).keys() & _WITH_REFERENCE):
            yield f"{path}.{key}: it needs a loss with a reference. Remove it."
    if dpo.loss_weights is not None and len(dpo.loss_weights) != len(dpo.loss_type):
        yield f"{path}.loss_weights: expected {len(dpo.loss_type)}, one for each loss."
    if dpo.f_divergence_type != "reverse_kl" and (others := losses & _BY_SINGLE_REWARDS):
        yield f"{path}.f_divergence_type: {min(others)} works only with reverse_kl. Remove it."
    if dpo.use_weighting and losses & {"aot", "aot_unpaired"}:
        yield f"{path}.use_weighting: the aot losses sort pairs apart. Remove it."
    if dpo.label_smoothing >= 0.5 and losses & {"robust", "udpo"}:
        yield f"{path}.label_smoothing: this loss needs less than 0.5. Lower it."
    if not dpo.label_smoothing and "exo_pair" in losses:
        yield f"{path}.label_smoothing: exo_pair needs some. Set it, to 1e-3 for example."


def unused_settings(job: Job) -> Iterator[str]:
    """Not refused, since a search may hold them while it varies the loss."""
    dpo, path = job.dpo, "hyperparameters"
    readers = {
        "label_smoothing": _SMOOTHED & set(dpo.loss_type),
        "discopop_tau": "discopop" in dpo.loss_type,
        "f_alpha_divergence_coef": dpo.f_divergence_type == "alpha_divergence",
        **dict.fromkeys(("simpo_gamma", "cpo_alpha"), "simpo" in dpo.loss_type),
    }
    for key in dpo.model_dump(exclude_defaults=True):
        if not readers.get(key, True):
            yield f"{path}.dpo.{key} has no effect, as this loss does not use it."
    for key in ("epsilon", "epsilon_high", "delta"):
        if job.grpo.num_iterations == 1 and key in job.grpo.model_dump(exclude_defaults=True):
            yield f"{path}.grpo.{key} has no effect, as every ratio is 1 with `num_iterations: 1`."
    if not job.grpo.beta and not job.grpo.use_bias_correction_kl:
        yield f"{path}.grpo.use_bias_correction_kl has no effect without `beta`."
    if job.disables_dropout and (job.lora or {}).get("lora_dropout"):
        yield f"{path}.lora.lora_dropout has no effect without `{job.task}.disable_dropout: false`."
