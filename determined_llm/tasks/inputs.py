"""A job's tokenizer and data, which come before its model."""

import dataclasses
from typing import Any

from determined_llm.config.job import Job
from determined_llm.data.chat import ChatFormat
from determined_llm.data.encoding import Recipe
from determined_llm.data.prepared import PreparedData, prepare, prepared_recipe
from determined_llm.errors import UserError
from determined_llm.models.loading import load_config, load_tokenizer
from determined_llm.models.location import Location, locate

_DEFAULT_MAX_LENGTH = 2048


@dataclasses.dataclass
class Inputs:
    location: Location
    config: Any
    tokenizer: Any
    data: PreparedData
    max_length: int
    stop_token: int


def load_inputs(job: Job) -> Inputs:
    location = locate(job.base_model)
    config = load_config(job.base_model, location)
    tokenizer = load_tokenizer(location.tokenizer, **location.tokenizer_options)
    inherited = prepared_recipe(job.data)
    max_length = _max_length(job.data.max_length or inherited.get("max_length"), config)
    overlong = job.data.overlong
    if "overlong" not in job.data.model_fields_set:
        overlong = inherited.get("overlong", overlong)
    chat = None
    if "pretrain" not in (job.task, job.prepare_for):
        chat = ChatFormat(tokenizer, job.data.chat_template or inherited.get("chat_template"))
    data = prepare(job.data, Recipe(tokenizer, chat, max_length, overlong))
    stop_token = tokenizer.eos_token_id
    if chat:  # Saved with the result, so that inference renders prompts as training did.
        tokenizer.chat_template = chat.template_for_tools if data.uses_tools() else chat.template
        stop_token = tokenizer.convert_tokens_to_ids(chat.end_of_turn or tokenizer.eos_token)
    return Inputs(location, config, tokenizer, data, max_length, stop_token)


def _max_length(given: int | None, config: Any) -> int:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if given and limit and given > limit:
        raise UserError(
            f"hyperparameters.data.max_length: {given} is more than the model's {limit} "
            f"positions. Use {limit} or less."
        )
    return int(given or min(limit or _DEFAULT_MAX_LENGTH, _DEFAULT_MAX_LENGTH))
