"""A job's tokenizer and data, which come before its model."""

import dataclasses
from pathlib import Path

from determined_llm.config.job import Job
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.migration import as_it_can_be_read
from determined_llm.data.tokens.prepared import PreparedData, prepare, prepared_recipe
from determined_llm.models import lineage
from determined_llm.models.configs import fitting_length, position_limit
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.rendering.templates import default_system, with_default_system


@dataclasses.dataclass
class Inputs:
    model: ModelSpec
    data: PreparedData
    recipe: EncodingConfig
    stop_tokens: list[int]

    @property
    def max_length(self) -> int:
        return self.recipe.max_length


def encoding_config(job: Job, model: ModelSpec) -> EncodingConfig:
    data, inherited = job.dataset, prepared_recipe(job.dataset)
    given_length = data.max_length or inherited.get("max_length")
    overlong = data.overlong or inherited.get("overlong", "drop")
    chat = None
    if job.rows != "text":
        chat = model.renderer(RenderSettings.for_data(data, inherited.get("chat_template")))
    prompt = data.prompt_template
    prompt = inherited.get("prompt_template") if prompt is None else prompt
    max_length = fitting_length("data.max_length", given_length, model.config)
    if job.rows == "ranked" and max_length == position_limit(model.config):
        max_length -= 1  # A token follows the one that is scored.
    return EncodingConfig(model.tokenizer, chat, max_length, overlong, str(job.rows), prompt)


def load_inputs(job: Job, resumed_from: Path | None = None) -> Inputs:
    """A run that is resumed passes its checkpoint."""
    model = ModelSpec.for_job(job, resumed_from)
    recipe = encoding_config(job, model)
    settings = as_it_can_be_read(job.dataset) if resumed_from else job.dataset
    data = prepare(settings, recipe, is_resumed=resumed_from is not None)
    data.learned_before = lineage.trained_prompts(model.location)
    tokenizer, chat = model.tokenizer, recipe.chat
    stop_tokens = [tokenizer.eos_token_id]
    if chat:  # Saved with the result, so that inference renders prompts as training did.
        tokenizer.chat_template = chat.template_for_tools if data.uses_tools() else chat.template
        stop_tokens = tokenizer.convert_tokens_to_ids(chat.stop_tokens)
        _save_prompt(job, data, recipe)
    else:
        lineage.drop_private_labels(tokenizer, model.location.tokenizer)
    return Inputs(model, data, recipe, stop_tokens)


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
    labels = data.labels(job.is_classifier) if job.rows == "replies" else None
    system = default_system(tokenizer.chat_template)
    saved = SavedPrompt(system, recipe.prompt_template, columns, labels, bool(labels))
    saved.keep_in(tokenizer)
