"""Settings that are each well formed, and do not work together."""

import re
from collections.abc import Iterator

from determined_llm.config.inference_conflicts import TEMPLATE_KEYS, inference_conflicts
from determined_llm.config.job import Job, ModelConfig
from determined_llm.config.method_conflicts import method_conflicts
from determined_llm.config.paths import named_inputs
from determined_llm.config.stages import stage_conflicts
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError
from determined_llm.utils.extras import require

_MODEL = "hyperparameters.model"


def conflicts(job: Job) -> list[str]:
    problems = [*inference_conflicts(job), *method_conflicts(job), *stage_conflicts(job.stages)]
    if job.data:
        problems += _data_conflicts(job)
    if job.model:
        problems += _model_conflicts(job, job.model)
    if job.model and job.spec.method:
        problems += _training_conflicts(job, job.model)
    try:
        # Before a login in one can reach a log or a job's record.
        for name in [job.output or "", *(each.name for each in named_inputs(job))]:
            if re.match("(s3|gs|az)://", name):
                path_of(name)
        _require_extras(job)
    except UserError as error:
        problems += error.problems
    return problems


def _require_extras(job: Job) -> None:
    optimizer = job.training.get("optim", "")
    in_bitsandbytes = optimizer.startswith(("lion", "paged", "adamw_8bit", "adamw_bnb"))
    needs = [
        ("bitsandbytes", "model.quantization", job.model and job.model.quantization),
        ("bitsandbytes", "teacher.quantization", job.teacher and job.teacher.quantization),
        ("bitsandbytes", "training.optim", in_bitsandbytes),
        ("deepspeed", "engine.name", job.engine.name == "deepspeed"),
        ("dvc", "export.dvc", job.export.dvc),
        ("sentencepiece", "export.gguf", job.export.gguf),
        ("lm_eval", "evaluation.lm_eval", job.evaluation.lm_eval),
        ("torchao", "fp8", job.fp8),
        ("wandb", "training.report_to", job.wandb_names),
    ]
    for module, key, used in needs:
        if used:
            require(module, f"hyperparameters.{key}")


def _model_conflicts(job: Job, model: ModelConfig) -> Iterator[str]:
    if bool(model.name) == bool(model.architecture):
        yield f"{_MODEL}: give either a `name` to load, or an `architecture` to start from scratch."
    if model.architecture and not model.tokenizer:
        yield f"{_MODEL}.tokenizer: a new model has none. Name one; `detllm tokenizer` makes one."
    if not job.rows:
        for key in ("architecture", "own_class", "modules", "tokenizer"):
            if getattr(model, key):
                yield f"{_MODEL}.{key}: task {job.task} takes a trained model as it is. Remove it."
        if model.attention == "flash":
            yield f"{_MODEL}.attention: flash serves training alone. Remove it."
    if job.export.llama_cpp and not job.export.gguf:
        yield "hyperparameters.export.llama_cpp: only `gguf` uses it. Add that."
    if job.task == "export" and model.quantization:
        yield f"{_MODEL}.quantization: an export has plain weights. Quantize when loading it."
    for key in ("revision", "quantization"):
        if model.architecture and getattr(model, key):
            yield f"{_MODEL}.{key}: a model from scratch has no stored weights. Remove it."


def _training_conflicts(job: Job, model: ModelConfig) -> Iterator[str]:
    if job.lora is None and model.quantization:
        yield f"{_MODEL}.quantization: quantized weights cannot be trained. Add `lora: true`."
    if job.lora is None and model.dtype == "float16":
        yield (
            f"{_MODEL}.dtype: float16 weights cannot be trained. Remove it; "
            "`training.fp16` computes in half precision."
        )
    if model.dtype == "bfloat16" and job.training.get("fp16"):
        yield f"{_MODEL}.dtype: fp16's loss scale cannot act on bfloat16. Remove one of the two."
    if job.lora is not None:
        for key in ("architecture", "own_class", "modules"):
            if getattr(model, key):
                yield (
                    f"{_MODEL}.{key}: an adapter is loaded on a stored base, and this model is "
                    "not stored. Train it without `lora` first, and name that run."
                )
        for key in model.config:
            if model.name and "drop" not in key:  # Dropout acts only while training.
                yield (
                    f"{_MODEL}.config.{key}: an adapter is loaded on the base's own config, so "
                    "this would be lost. Remove it, or train without `lora`."
                )
    if job.fp8 and (job.lora is not None or job.has_reference or job.training.get("fp16")):
        yield (
            "hyperparameters.fp8: it works with neither LoRA, fp16 nor a reference model, as in "
            "DPO. Remove one."
        )
    if job.padding == "none" and model.attention == "eager":
        yield "hyperparameters.padding: eager attention needs padding. Remove one of the two."
    if model.attention == "flash" and job.padding not in (None, "none"):
        yield f"{_MODEL}.attention: flash serves unpadded batches, and these are padded. Use sdpa."
    if job.training.get("neftune_noise_alpha") and job.rows not in ("replies", "text"):
        yield f"hyperparameters.training.neftune_noise_alpha: task {job.task} has none. Remove it."
    if job.early_stopping and job.training.get("eval_strategy") == "no":
        yield "hyperparameters.early_stopping: nothing is validated. Remove it, or `eval_strategy`."
    if "project" in job.training and not job.wandb_names:
        yield "hyperparameters.training.project: only W&B reads it. Add `report_to: wandb`."


def _data_conflicts(job: Job) -> Iterator[str]:
    data, path = job.dataset, "hyperparameters.data"
    weights = [source.weight for source in data.train.values()]
    if None in weights and any(weight is not None for weight in weights):
        yield f"{path}.train: only some sources have a `weight`. Give one to all, or to none."
    if all(weight == 0 for weight in weights):
        yield f"{path}.train: every weight is 0. Give some source a positive weight."
    if any(source.weight is not None for source in (data.validation or {}).values()):
        yield f"{path}.validation: validation sets are scored whole. Remove `weight`."
    if data.validation and data.holdout:
        yield f"{path}.holdout: there is a `validation` source already. Remove one of the two."
    if job.task == "tokenizer":
        for key in sorted(data.model_fields_set - {"train", "columns"}):
            yield f"{path}.{key}: task tokenizer does not use it. Remove it."
        if any(weights):
            yield f"{path}.train: task tokenizer reads sources whole. Use `fraction`, not `weight`."
    if job.rows == "text":
        of_chats = {"overlong", "chat_template", "system", "prompt_template", *TEMPLATE_KEYS}
        for key in sorted(data.model_fields_set & of_chats):
            yield f"{path}.{key}: pretraining cuts plain text into blocks. Remove it."
    if job.rows not in ("replies", "text", None) and data.overlong == "truncate":
        yield f"{path}.overlong: a cut row is not the one that was preferred or asked. Use drop."
    sources = [*data.train.values(), *(data.validation or {}).values()]
    roles = {role for each in [data.columns, *(s.columns for s in sources)] for role in each or ()}
    if data.prompt_template:
        for role in sorted(roles & {"prompt", "context", "messages", "text", "history", "tools"}):
            yield (
                f"{path}.columns.{role}: `prompt_template` makes the prompt. Name the column there."
            )
    for name, rows in {"label": "labelled", "margin": "ranked"}.items():
        if name in roles and job.rows != rows:
            yield f"{path}.columns.{name}: task {job.task} does not read it. Remove it."
