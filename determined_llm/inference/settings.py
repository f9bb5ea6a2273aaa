"""Fills in a job's generation settings, from the files that they name and from the model.

A model trained with this package saves how it was prompted (`SavedPrompt`): its system prompt, its
prompt template, the columns of its data, and a classifier's labels. These are the defaults for
whatever the job leaves unset. A column's *role* is what it is used as, such as "prompt".
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from determined_llm.config.data import Source
from determined_llm.config.images import Images
from determined_llm.config.inference import ROLES_BESIDE_A_TEMPLATE, Generation
from determined_llm.config.job import Job
from determined_llm.data.pictures import written
from determined_llm.data.reading.columns import with_nested_fields
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import PromptTemplate, SavedPrompt
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.data.reading.sources import open_source
from determined_llm.inference.batch_requests import is_batch_request
from determined_llm.inference.call_grammar import syntax_of
from determined_llm.inference.schemas import grammar_of, read_schema
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.rendering.templates import shared_settings
from determined_llm.utils.errors import UserError, first_line

_SECTION = "hyperparameters.generation"
# A column with one of these roles holds a whole example. If the job names such a column, the
# model's saved columns are not used.
_ROLES_OF_WHOLE_ROWS = {"text", "messages", "input_ids"}
# If the model was trained with a column in one of these roles, its prompts need that column too.
_ROLES_AROUND_A_PROMPT = {"context", "system", "history"}

_ColumnsByRole = dict[Any, str]
"""The name of the column that plays each role, such as `{"prompt": "question"}`."""


def completed(job: Job, model: ModelSpec | None) -> Job:
    """Return a copy of the job with its files read, and unset settings filled in from the model.

    The files are those that `generation.choices` and `generation.json_schema` name. `model` is None
    if the model is behind an external server. This may read the input's first row. Raises UserError
    if the settings or the input do not suit the model.
    """
    saved = SavedPrompt.of(model.tokenizer) if model else SavedPrompt()
    is_reward_model = model is not None and model.is_reward_model
    generation = with_files_read(job.generation, saved, is_remote=job.engine.spec.is_remote)
    if job.images.processor and not job.engine.spec.reads_model_files:
        raise UserError(
            "hyperparameters.images.processor: the server has its own processor. Set it there."
        )
    if is_reward_model:
        _refuse_settings_unused_by_reward_model(job)
    elif model and job.engine.renders_prompts:
        _check_calls(job, model)
    if generation.system is None and saved.system and generation.chat is not False:
        generation = generation.model_copy(update={"system": saved.system})
        # Mark `system` as not set by the user. A raw-text prompt is an error if the user set a
        # system prompt, but a saved system prompt is simply left out for raw text.
        generation.model_fields_set.discard("system")
    source = job.input
    if model and source and (saved.columns or saved.prompt_template):
        source, template = _as_trained(source, job, model)
        if template:
            generation = generation.model_copy(update={"prompt_template": template})
    return job.model_copy(update={"generation": generation, "input": source})


def input_split(job: Job) -> str:
    """Return the split of the job's input to read, if it has several and the job names none."""
    return "train" if job.curates else "test"


def why_no_pictures(job: Job, model: ModelSpec | None) -> str | None:
    """Return the end of the error for a row with a picture, or None if the job can answer it.

    `model` is None if the model is behind an external server, which its engine then asks.
    """
    if not job.engine.spec.takes_pictures:
        return f"with `engine: {job.engine.name}` only text can be used. Use the local engine."
    if model is None or model.pictures:
        return None
    remedy = "If the text stands alone, ignore a column of pictures with `columns: {image: none}`."
    if model.is_reward_model:
        return f"with a reward model only text can be used. {remedy}"
    return f"with this model only text can be used. Name a vision-language model. {remedy}"


def with_template_settings_of(first: ModelSpec, job: Job, other: ModelSpec) -> Job:
    """Return a copy of the job that renders chats for `other` as training did for `first`.

    Training writes `template_arguments` and `special_tokens` into the chat template that it saves.
    A model that is compared with `first`, such as its base, has another template, and gets them
    through `generation` instead. Values that the job sets itself are kept.

    The job's `images` section becomes that with which `first` sees pictures, as far as it suits
    `other`. Open `other` again with it.
    """
    job = job.model_copy(update={"images": _shared_images(first, other)})
    if not first.tokenizer.chat_template or not other.tokenizer.chat_template:
        return job
    saved_arguments, parses_special_tokens = shared_settings(
        first.tokenizer.get_chat_template(), other.tokenizer.get_chat_template()
    )
    generation = job.generation
    changes: dict[str, object] = {}
    if saved_arguments:
        changes["template_arguments"] = saved_arguments | (generation.template_arguments or {})
    if parses_special_tokens and generation.special_tokens is None:
        changes["special_tokens"] = "parse"
    return job.model_copy(update={"generation": generation.model_copy(update=changes)})


def _shared_images(first: ModelSpec, other: ModelSpec) -> Images:
    """Return the settings that show `other` the pictures at the size at which `first` sees them."""
    if not (first.pictures and other.pictures):
        return Images()
    settings = first.pictures.settings
    if first.config.model_type == other.config.model_type:
        return settings
    return Images(max_pixels=settings.max_pixels)  # Another family's processor has other settings.


def with_files_read(
    generation: Generation, saved: SavedPrompt, is_remote: bool = False
) -> Generation:
    """Return the settings with `choices` as a list, and `json_schema` as the schema itself.

    A job may give either as the name of a file, and `choices: true` means the labels in `saved`.
    Raises UserError for a schema that the local engine cannot enforce, unless a server answers
    (`is_remote`).
    """
    read: dict[str, object] = {}
    if generation.choices:
        read["choices"] = _choices(generation.choices, saved)
    if generation.json_schema is not None:
        read["json_schema"] = read_schema(generation.json_schema, f"{_SECTION}.json_schema")
        if not is_remote:
            grammar_of(read["json_schema"], f"{_SECTION}.json_schema")
    return generation.model_copy(update=read)


def _check_calls(job: Job, model: ModelSpec) -> None:
    """Refuse a chat template whose tool calls the job must read or enforce, but cannot."""
    has_choice = job.generation.tool_choice != "auto"
    if not (has_choice or _reads_calls(job)):
        return
    renderer = model.renderer(RenderSettings.for_generation(job.generation))
    if has_choice:
        syntax_of(renderer, f"{_SECTION}.tool_choice")
    refuse_unreadable_calls(job, renderer)


def _reads_calls(job: Job) -> bool:
    """Return whether the job runs or scores the model's tool calls."""
    metrics = [*job.evaluation.metrics, *(reward.metric for reward in job.rewards.values())]
    return job.agent is not None or "tool_calls" in metrics


def refuse_unreadable_calls(job: Job, renderer: Renderer) -> None:
    """Raise UserError if the job runs or scores tool calls that the renderer cannot read."""
    if _reads_calls(job) and not renderer.call_reader.can_read:
        raise UserError(
            "hyperparameters.model: its chat template writes tool calls in a form that cannot be "
            "read back. Give its tokenizer a `response_template`, or use a server that reads them."
        )


def _refuse_settings_unused_by_reward_model(job: Job) -> None:
    generation_keys = job.generation.model_fields_set - {"system", "prompt_template"}
    evaluation_keys = job.evaluation.model_fields_set - {"rows", "against"}
    keys = [f"generation.{key}" for key in generation_keys]
    keys += [f"evaluation.{key}" for key in evaluation_keys]
    if job.engine.spec.is_remote or job.engine.spec.splits_model:
        keys.append("engine.name")
    if keys:
        raise UserError(
            f"hyperparameters.{min(keys)}: a reward model only gives scores. Remove it."
        )


def _choices(given: bool | str | list[str], saved: SavedPrompt) -> list[str]:
    if isinstance(given, bool):
        if not saved.labels:
            raise UserError(
                f"{_SECTION}.choices: this model has no saved labels. List the choices, name a "
                "file of them, or train it as a classifier, with `generation.choices: true`."
            )
        return saved.labels
    choices = _read_choices(given) if isinstance(given, str) else given
    unique = list(dict.fromkeys(choices))
    if len(unique) < 2:
        raise UserError(f"{_SECTION}.choices: expected at least two different ones, got {unique}.")
    return unique


def _read_choices(file: str) -> list[str]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{_SECTION}.choices: cannot read {file} ({first_line(error)}). Name a UTF-8 file "
            "with one choice to a line, or write a list."
        ) from None
    # Lines are not stripped. A space before a word makes it another token, and often the likelier.
    return [line for line in lines if line.strip()]


def _as_trained(source: Source, job: Job, model: ModelSpec) -> tuple[Source, str | None]:
    """Return the input with the columns that the model was trained on, and any prompt template.

    A saved column is used if the input has it, and the job names no other column for its role.
    """
    saved = SavedPrompt.of(model.tokenizer)
    template = job.generation.prompt_template
    given: _ColumnsByRole = dict(source.columns or {})
    saved_template = None
    if saved.prompt_template:
        saved_template = PromptTemplate(saved.prompt_template, "data")
    first = _first_row(source, job, saved, saved_template)
    if first is None or is_batch_request(first.fields):
        return source, None
    if given.keys() & _ROLES_OF_WHOLE_ROWS:
        return source, template

    trained: _ColumnsByRole = dict(saved.columns or {})
    given_names = written.named_columns(given)
    nested_fields = with_nested_fields(first, written.named_columns(trained) + given_names).fields
    present = {normal_name(name) for name in [*first.fields, *nested_fields]}
    available = present - set(map(normal_name, given_names))
    # A reward model needs both replies. For any other, the preferred one is the reference.
    if "chosen" in trained and not model.is_reward_model:
        trained["completion"] = trained.pop("chosen")
        trained.pop("rejected", None)
    columns = {role: name for role, name in trained.items() if normal_name(name) in available}
    if "image" in trained:  # The first row may have no picture, and "none" names no column.
        columns["image"] = trained["image"]

    lacking = (_ROLES_AROUND_A_PROMPT & trained.keys()) - columns.keys() - given.keys()
    if lacking and (saved_template or "prompt" in columns):
        role = min(lacking)
        raise UserError(
            f"{first.where}: the model was trained with the column `{trained[role]}` as "
            f"its {role}. Add it, or name another with `--column {role}=COLUMN`."
        )
    if saved_template and not template:
        pictures = {}
        if model.pictures:
            pictures = _picture_columns(saved_template, trained, columns | given, present)
        template = _fitted(saved_template, pictures, columns | given, present, first.where)
        if template:
            given.pop("prompt", None)  # The template now names that column.
    if template:
        columns = {role: name for role, name in columns.items() if role in ROLES_BESIDE_A_TEMPLATE}
    return source.model_copy(update={"columns": (columns | given) or None}), template


def _first_row(
    source: Source, job: Job, saved: SavedPrompt, saved_template: PromptTemplate | None
) -> Row | None:
    """Return the input's first row that has any fields.

    A table's header may use any name that the job or the model knows, besides the usual ones.
    """
    named = written.named_columns(saved.columns) + written.named_columns(source.columns)
    known = {normal_name(name) for name in named}
    # For a nested field such as "a.b", also accept its top-level column "a".
    known |= {name.partition(".")[0] for name in known}
    if saved_template:
        known |= saved_template.columns
    if job.generation.prompt_template:
        text = job.generation.prompt_template
        known |= PromptTemplate(text, "generation.prompt_template").columns
    usual = Layouts(None, for_prompts=True)

    def is_header(names: Collection[str]) -> bool:
        has_known_name = any(normal_name(name) in known for name in names)
        return has_known_name or usual.is_header(names) or is_batch_request(names)

    opened = open_source(source, "hyperparameters.input", input_split(job))
    rows = opened.rows(is_header, texts=job.generates)
    return next((row for row in rows if row.fields), None)


def _picture_columns(
    template: PromptTemplate, trained: _ColumnsByRole, columns: _ColumnsByRole, present: set[str]
) -> dict[str, str]:
    """Return the input's column for each of a saved template's placeholders for pictures.

    Several columns replace those of training in the order in which `columns.image` joins them.
    """
    placeholders = template.picture_names(trained.get("image"))
    if len(placeholders) == 1:
        (placeholder,) = placeholders
        candidates = [columns.get("image", placeholder), placeholder, *written.USUAL_COLUMNS]
        found = (name for name in candidates if normal_name(name) in present)
        return {placeholder: next(found, placeholder)}
    old_names = map(normal_name, written.names_in(trained.get("image"))[1:])
    new_names = dict(zip(old_names, written.names_in(columns.get("image"))[1:], strict=False))
    return {name: new_names.get(normal_name(name), name) for name in placeholders}


def _fitted(
    template: PromptTemplate,
    new_names: dict[str, str],
    columns: _ColumnsByRole,
    present: set[str],
    where: str,
) -> str | None:
    """Adapt a model's saved prompt template to an input that has the `present` columns.

    `new_names` has the input's column for each of the template's placeholders for pictures.

    - If the input has the template's columns and no column has the role "prompt", return the
      template.
    - If the input holds chats or token ids, return None, since those need no template.
    - If the template uses one column of text and the input has a prompt column, return the template
      rewritten to use that column. If it uses only pictures, return None.
    - Otherwise raise UserError, with `where` as the row's location.
    """
    has_pictures = all(normal_name(name) in present for name in new_names.values())
    text_names = [name for name in template.names if name not in new_names]
    has_texts = all(normal_name(name) in present for name in text_names)
    if has_pictures and has_texts and "prompt" not in columns:
        return template.renamed(new_names)
    if "messages" in columns or present & {"messages", "conversations", "input_ids"}:
        return None
    prompt_column = columns.get("prompt") or ("prompt" if "prompt" in present else None)
    if prompt_column and has_pictures and not text_names:
        return None
    if prompt_column and has_pictures and len(text_names) == 1:
        return template.renamed(new_names | {text_names[0]: prompt_column})
    raise UserError(
        f"{where}: the model's prompt template, {template.text!r:.100}, needs the columns "
        f"{', '.join(template.names)}. Add them, or set `generation.prompt_template`."
    )
