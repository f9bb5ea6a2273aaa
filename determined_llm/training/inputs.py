"""Prepares a training job's tokenizer and data, before the model's weights are loaded."""

import dataclasses
from pathlib import Path

from determined_llm.config.job import Job
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.migration import without_unused_encodings
from determined_llm.data.tokens.prepared import PreparedData, prepare, prepared_recipe
from determined_llm.inference.settings import refuse_unreadable_calls
from determined_llm.models import lineage
from determined_llm.models.configs import fitting_length, position_limit
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.rendering.serving import prepare_for_servers
from determined_llm.rendering.templates import default_system, with_default_system


@dataclasses.dataclass
class Inputs:
    """The model's description and the tokenized data of a training job, without any weights."""

    model: ModelSpec
    data: PreparedData
    recipe: EncodingConfig
    """The settings with which the data was tokenized."""
    stop_tokens: list[int]
    """The ids of the tokens at which the trained model should stop generating."""

    @property
    def max_length(self) -> int:
        """The most tokens that one sequence of the data may have."""
        return self.recipe.max_length


def encoding_config(job: Job, model: ModelSpec) -> EncodingConfig:
    """Return the settings with which this job tokenizes its rows for this model.

    If the job trains on a folder of already tokenized data, any setting that the job leaves unset
    is inherited from that folder.
    """
    data = job.dataset
    inherited = prepared_recipe(data)
    renderer = None
    if not job.data_task.reads_plain_text:
        renderer = model.renderer(RenderSettings.for_data(data, inherited.get("chat_template")))
        refuse_unreadable_calls(job, renderer)
    prompt_template = data.prompt_template
    if prompt_template is None:
        prompt_template = inherited.get("prompt_template")
    given_length = data.max_length or inherited.get("max_length")
    max_length = fitting_length("data.max_length", given_length, model.config)
    if job.data_task.is_reward_model and max_length == position_limit(model.config):
        # Leave room for the dummy token that is appended when a reward model scores a sequence.
        max_length -= 1
    return EncodingConfig(
        tokenizer=model.tokenizer,
        renderer=renderer,
        max_length=max_length,
        overlong=data.overlong or inherited.get("overlong", "drop"),
        rows=str(job.rows),
        prompt_template=prompt_template,
    )


def load_inputs(job: Job, resumed_from: Path | None = None) -> Inputs:
    """Find the job's model, and tokenize its data unless the cache has it.

    This also stores in the model's tokenizer the chat template and the prompt settings that the
    data was rendered with. They are saved with the trained model, so that inference builds prompts
    the same way as training.

    `resumed_from` is the checkpoint being resumed, if any. Every rank calls this function, and one
    rank tokenizes while the others wait on a file lock.
    """
    model = ModelSpec.for_job(job, resumed_from)
    recipe = encoding_config(job, model)
    settings = without_unused_encodings(job.dataset) if resumed_from else job.dataset
    data = prepare(settings, recipe, is_resumed=resumed_from is not None)
    data.learned_before = lineage.trained_prompts(model.location)
    tokenizer = model.tokenizer
    renderer = recipe.renderer
    if renderer is None:
        lineage.drop_private_labels(tokenizer, model.location.tokenizer)
        return Inputs(model, data, recipe, stop_tokens=[tokenizer.eos_token_id])
    uses_tools = data.uses_tools() or job.agent is not None
    tokenizer.chat_template = renderer.template_to_save(
        with_tools=uses_tools, with_pictures=data.has_pictures()
    )
    _save_prompt(job, data, recipe)
    prepare_for_servers(tokenizer)
    stop_tokens = tokenizer.convert_tokens_to_ids(renderer.stop_tokens)
    return Inputs(model, data, recipe, stop_tokens)


def _save_prompt(job: Job, data: PreparedData, recipe: EncodingConfig) -> None:
    """Store the prompt settings in the tokenizer, with any system prompt that all rows share."""
    tokenizer = recipe.tokenizer
    shared_system = data.shared_system()
    if shared_system:
        tokenizer.chat_template = with_default_system(tokenizer.chat_template, shared_system)
    first_source = next(iter(job.dataset.train.values()))
    columns: dict[str, str] = {
        role: name
        for role, name in (first_source.columns or job.dataset.columns or {}).items()
        if role not in ("label", "margin")
    }
    labels = data.labels(job.is_classifier) if job.data_task.reads_replies else None
    saved = SavedPrompt(
        system=default_system(tokenizer.chat_template),
        prompt_template=recipe.prompt_template,
        columns=columns,
        labels=labels,
        labels_may_travel=bool(labels),
    )
    saved.store_in(tokenizer)
