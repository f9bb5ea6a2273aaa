"""Completes a job's settings for generation: from their files, and from what a model has saved."""

from collections.abc import Collection
from pathlib import Path

from determined_llm.config.data_settings import Source
from determined_llm.config.inference_settings import Generation
from determined_llm.config.job import Job
from determined_llm.data.reading.columns import with_nested_fields
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import PromptTemplate, SavedPrompt
from determined_llm.data.reading.rows import normal_name
from determined_llm.data.reading.sources import open_source
from determined_llm.inference.inputs import is_batch_request
from determined_llm.inference.schemas import grammar_of, read_schema
from determined_llm.models.loading import ModelSpec
from determined_llm.utils.errors import UserError, first_line

_PATH = "hyperparameters.generation"


def completed(job: Job, model: ModelSpec | None) -> Job:
    """`model` is None where only a server knows it."""
    saved = SavedPrompt.of(model.tokenizer) if model else SavedPrompt()
    generation, source = (
        with_files_read(job.generation, saved, job.engine.spec.is_remote),
        job.input,
    )
    if model and model.gives_scores:
        _check_for_scores(job)
    if generation.system is None and saved.system and generation.chat is not False:
        generation = generation.model_copy(update={"system": saved.system})
        generation.model_fields_set.discard("system")  # Raw text may do without it.
    if source and (saved.columns or saved.prompt_template):
        source, template = _as_trained(source, job, saved, bool(model and model.gives_scores))
        if template:
            generation = generation.model_copy(update={"prompt_template": template})
    return job.model_copy(update={"generation": generation, "input": source})


def _check_for_scores(job: Job) -> None:
    keys = [
        f"generation.{key}"
        for key in job.generation.model_fields_set - {"system", "prompt_template"}
    ]
    keys += [f"evaluation.{key}" for key in job.evaluation.model_fields_set - {"rows", "against"}]
    if job.engine.spec.is_remote or job.engine.spec.splits_model:
        keys.append("engine.name")
    if keys:
        raise UserError(
            f"hyperparameters.{min(keys)}: a reward model only gives scores. Remove it."
        )


def with_files_read(
    generation: Generation, saved: SavedPrompt, is_remote: bool = False
) -> Generation:
    read: dict[str, object] = {}
    if generation.choices:
        read["choices"] = _choices(generation.choices, saved)
    if generation.json_schema is not None:
        read["json_schema"] = read_schema(generation.json_schema, f"{_PATH}.json_schema")
        if not is_remote:
            grammar_of(read["json_schema"], f"{_PATH}.json_schema")
    return generation.model_copy(update=read)


def _choices(given: bool | str | list[str], saved: SavedPrompt) -> list[str]:
    if isinstance(given, bool):
        if not saved.labels:
            raise UserError(
                f"{_PATH}.choices: this model has no saved labels. List the choices, name a file "
                "of them, or train it as a classifier, with `generation.choices: true`."
            )
        return saved.labels
    choices = given
    if isinstance(given, str):
        try:
            lines = Path(given).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"{_PATH}.choices: cannot read {given} ({first_line(error)}). Name a UTF-8 file "
                "with one choice to a line, or write a list."
            ) from None
        # A space before a word makes it another token, and often the likelier one.
        choices = [line for line in lines if line.strip()]
    if len(unique := list(dict.fromkeys(choices))) < 2:
        raise UserError(f"{_PATH}.choices: expected at least two different ones, got {unique}.")
    return unique


def _as_trained(
    source: Source, job: Job, saved: SavedPrompt, to_score: bool
) -> tuple[Source, str | None]:
    """The saved names serve wherever the input has them, and the job names no other."""
    template = job.generation.prompt_template
    given: dict = dict(source.columns or {})
    own = PromptTemplate(saved.prompt_template, "data") if saved.prompt_template else None
    wanted = {*map(normal_name, [*(saved.columns or {}).values(), *given.values()])}
    wanted |= {name.partition(".")[0] for name in wanted}
    wanted |= own.columns if own else set()
    wanted |= PromptTemplate(template, "generation.prompt_template").columns if template else set()
    usual = Layouts(None, prefer_text=False, for_prompts=True)

    def is_header(names: Collection[str]) -> bool:
        return (
            bool(wanted & {*map(normal_name, names)})
            or usual.is_header(names)
            or is_batch_request(names)
        )

    rows = open_source(source, "hyperparameters.input", "test").rows(is_header, texts=job.generates)
    first = next((row for row in rows if row.fields), None)
    if first is None or is_batch_request(first.fields):
        return source, None
    if given.keys() & {"text", "messages", "input_ids"}:  # The job says what the rows are.
        return source, template
    trained = dict(saved.columns or {})
    present = {*first.fields, *with_nested_fields(first, trained.values()).fields}
    present, taken = set(map(normal_name, present)), set(map(normal_name, given.values()))
    if not to_score and "chosen" in trained:  # The preferred reply is the reference.
        trained["completion"], _ = trained.pop("chosen"), trained.pop("rejected", None)
    columns = {role: name for role, name in trained.items() if normal_name(name) in present - taken}
    lacking = {"context", "system", "history"} & trained.keys() - columns.keys() - given.keys()
    if lacking and (own or "prompt" in columns):
        raise UserError(
            f"{first.where}: the model was trained with the column `{trained[min(lacking)]}` as "
            f"its {min(lacking)}. Add it, or name another with `--column {min(lacking)}=COLUMN`."
        )
    if own and not template:
        template = _fitted(own, columns | given, present, first.where)
        given = {role: name for role, name in given.items() if role != "prompt" or not template}
    if template:
        kept = {"completion", "system", "chosen", "rejected"}
        columns = {role: name for role, name in columns.items() if role in kept}
    return source.model_copy(update={"columns": columns | given or None}), template


def _fitted(
    template: PromptTemplate, columns: dict[str, str], present: set[str], where: str
) -> str | None:
    """A template of one column takes any plain prompt. Chats and tokens are prompts already."""
    if template.columns <= present and "prompt" not in columns:
        return template.text
    if "messages" in columns or present & {"messages", "conversations", "input_ids"}:
        return None
    plain = columns.get("prompt") or ("prompt" if "prompt" in present else None)
    if plain and len(template.names) == 1:
        return template.on_column(plain)
    raise UserError(
        f"{where}: the model's prompt template, {template.text!r:.100}, needs the columns "
        f"{', '.join(template.names)}. Add them, or set `generation.prompt_template`."
    )
