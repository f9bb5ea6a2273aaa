"""A job's tokenizer and data, which come before its model."""

import dataclasses

from determined_llm.config.job import Job
from determined_llm.data.chat import ChatFormat
from determined_llm.data.encoding import EncodingConfig
from determined_llm.data.prepared import PreparedData, prepare, prepared_recipe
from determined_llm.models.configs import fitting_length
from determined_llm.models.loading import ModelSpec


@dataclasses.dataclass
class Inputs:
    model: ModelSpec
    data: PreparedData
    max_length: int
    stop_token: int


def encoding_config(job: Job, model: ModelSpec) -> EncodingConfig:
    data, inherited = job.dataset, prepared_recipe(job.dataset)
    given_length = data.max_length or inherited.get("max_length")
    overlong = data.overlong
    if "overlong" not in data.model_fields_set:
        overlong = inherited.get("overlong", overlong)
    chat = None
    if job.rows != "text":
        chat = ChatFormat(model.tokenizer, data.chat_template or inherited.get("chat_template"))
    max_length = fitting_length("data.max_length", given_length, model.config)
    return EncodingConfig(model.tokenizer, chat, max_length, overlong, job.rows == "pairs")


def load_inputs(job: Job) -> Inputs:
    model = ModelSpec.of(job.base_model)
    recipe = encoding_config(job, model)
    data = prepare(job.dataset, recipe)
    tokenizer, chat = model.tokenizer, recipe.chat
    stop_token = tokenizer.eos_token_id
    if chat:  # Saved with the result, so that inference renders prompts as training did.
        tokenizer.chat_template = chat.template_for_tools if data.uses_tools() else chat.template
        stop_token = tokenizer.convert_tokens_to_ids(chat.end_of_turn or tokenizer.eos_token)
    return Inputs(model, data, recipe.max_length, stop_token)
