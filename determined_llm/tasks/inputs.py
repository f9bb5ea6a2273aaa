"""A job's tokenizer and data, which come before its model."""

import dataclasses
from pathlib import Path

from determined_llm.config.job import Job
from determined_llm.data.chat import ChatFormat
from determined_llm.data.encoding import EncodingConfig
from determined_llm.data.prepared import PreparedData, prepare, prepared_recipe
from determined_llm.data.prompts import SavedPrompt
from determined_llm.data.templates import default_system, with_default_system
from determined_llm.data.version1 import Version1Config
from determined_llm.models.configs import fitting_length, position_limit
from determined_llm.models.loading import ModelSpec
from determined_llm.utils.errors import UserError


@dataclasses.dataclass
class Inputs:
    model: ModelSpec
    data: PreparedData
    max_length: int
    stop_tokens: list[int]
    labelling: int
    """The version of the rules by which the data was labelled."""
    has_outdated_labels: bool


def encoding_config(job: Job, model: ModelSpec) -> EncodingConfig:
    data, inherited = job.dataset, prepared_recipe(job.dataset)
    given_length = data.max_length or inherited.get("max_length")
    overlong = data.overlong
    if "overlong" not in data.model_fields_set:
        overlong = inherited.get("overlong", overlong)
    chat = None
    if job.rows != "text":
        template = data.chat_template or inherited.get("chat_template")
        switches = data.template_arguments, data.special_tokens
        chat = ChatFormat(model.tokenizer, template, *switches, system=data.system)
    prompt = data.prompt_template
    prompt = inherited.get("prompt_template") if prompt is None else prompt
    max_length = fitting_length("data.max_length", given_length, model.config)
    if job.rows == "ranked" and max_length == position_limit(model.config):
        max_length -= 1  # A token follows the one that is scored.
    return EncodingConfig(model.tokenizer, chat, max_length, overlong, str(job.rows), prompt)


def load_inputs(
    job: Job, labelling: int = EncodingConfig.version, resumed_from: Path | None = None
) -> Inputs:
    """A run that is resumed passes the `labelling` that it began with, and its checkpoint."""
    model = ModelSpec.for_job(job, resumed_from)
    recipe = current = encoding_config(job, model)
    if labelling == Version1Config.version:
        recipe = Version1Config.like(current)
    data = prepare(job.dataset, recipe)
    outdated = recipe is not current and _would_change(job, data, current)
    tokenizer, chat = model.tokenizer, recipe.chat
    stop_tokens = [tokenizer.eos_token_id]
    if chat:  # Saved with the result, so that inference renders prompts as training did.
        tokenizer.chat_template = chat.template_for_tools if data.uses_tools() else chat.template
        stop_tokens = tokenizer.convert_tokens_to_ids(chat.stop_tokens)
        _save_prompt(job, data, recipe)
    return Inputs(model, data, recipe.max_length, stop_tokens, recipe.version, outdated)


def _save_prompt(job: Job, data: PreparedData, recipe: EncodingConfig) -> None:
    tokenizer = recipe.tokenizer
    if system := data.shared_system():
        tokenizer.chat_template = with_default_system(tokenizer.chat_template, system)
    first = next(iter(job.dataset.train.values()))
    columns: dict[str, str] = {
        role: name
        for role, name in (first.columns or job.dataset.columns or {}).items()
        if role not in ("label", "margin")
    }
    labels = data.labels() if job.rows == "replies" else None
    saved = SavedPrompt(
        default_system(tokenizer.chat_template), recipe.prompt_template, columns, labels
    )
    saved.keep_in(tokenizer)


def _would_change(job: Job, data: PreparedData, current: EncodingConfig) -> bool:
    """Whether today's rules give other examples than these, or refuse their rows."""

    def digests(data: PreparedData) -> list[str]:
        return [source.account["digest"] for source in data.train + data.validation]

    try:
        return digests(prepare(job.dataset, current)) != digests(data)
    except UserError:
        return True
