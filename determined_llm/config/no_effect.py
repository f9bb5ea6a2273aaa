"""Training settings that a library would accept and then pass over."""

from collections.abc import Iterator

from determined_llm.config.job import Job
from determined_llm.config.training_options import follows_a_metric

_NOT_CALIBRATED = "it needs a pass over the data before training, which a job does not make"
_UNAPPLIED_LORA = {
    **dict.fromkeys(
        ("eva_config", "corda_config", "astra_config", "lora_ga_config"), _NOT_CALIBRATED
    ),
    **dict.fromkeys(("use_qalora", "qalora_group_size"), "only GPTQ layers apply it"),
    **dict.fromkeys(("megatron_config", "megatron_core"), "only Megatron's layers apply it"),
    **dict.fromkeys(("auto_mapping", "peft_version"), "peft fills it in"),
}


def without_effect(job: Job, validates: bool) -> Iterator[str]:
    for key, reason in _training_keys(job, validates):
        yield f"hyperparameters.training.{key}: it has no effect {reason}. Remove it."
    for key, reason in _lora_keys(job):
        yield f"hyperparameters.lora.{key}: it cannot be applied, as {reason}. Remove it."


def _training_keys(job: Job, validates: bool) -> Iterator[tuple[str, str]]:
    given = {key: value for key, value in job.training.items() if value is not None}
    evaluates = validates and given.get("eval_strategy") != "no"
    if given.get("eval_delay") and not evaluates:
        yield "eval_delay", "without validations during training"
    if "per_device_eval_batch_size" in given and not validates:
        yield "per_device_eval_batch_size", "without validation data"
    if "greater_is_better" in given and not (follows_a_metric(given) or job.early_stopping):
        yield "greater_is_better", "without `metric_for_best_model`"
    if "data_seed" in given and given.get("train_sampling_strategy") == "sequential":
        yield "data_seed", "on data that is not shuffled"
    if "run_name" in given and given.get("report_to", "none") in ("none", [], ["none"]):
        yield "run_name", "without `report_to`"


def _lora_keys(job: Job) -> Iterator[tuple[str, str]]:
    if not job.lora:
        return
    from peft import LoraConfig

    # A stored adapter's config may be pasted whole, with all its defaults.
    lora, defaults = job.lora, vars(LoraConfig())
    given = {key for key, value in lora.items() if value and value != defaults[key]}
    for key in sorted(given & _UNAPPLIED_LORA.keys()):
        yield key, _UNAPPLIED_LORA[key]
    start = lora.get("init_lora_weights")
    if start in ("eva", "corda", "astra"):
        yield "init_lora_weights", _NOT_CALIBRATED
    if "loftq_config" in given and start != "loftq":
        yield "loftq_config", "`init_lora_weights` is not loftq"
    if "revision" in given and lora["revision"] != (job.model and job.model.revision):
        yield "revision", "`model.revision` chooses the base"
    if "alora_invocation_tokens" in given and job.padding in (None, "none"):
        yield "alora_invocation_tokens", "it needs `padding: longest` to tell examples apart"
