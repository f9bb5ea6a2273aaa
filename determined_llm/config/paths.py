"""The files, folders and models that a job reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from determined_llm.config.data_settings import Source
from determined_llm.config.job import Job
from determined_llm.utils.own_functions import imported_files


class Named(NamedTuple):
    key: str
    name: str
    """A path or URL, or a name on the Hub or on a master."""
    kind: Literal["rows", "model", "file"]


def sources_of(job: Job) -> Iterator[tuple[str, str, Source]]:
    """Each one's key, default split and settings."""
    for split in ("train", "validation"):
        for name, source in (getattr(job.data, split, None) or {}).items():
            columns = source.columns or job.dataset.columns
            key = f"hyperparameters.data.{split}" + (f".{name}" if name else "")
            yield key, split, source.model_copy(update={"columns": columns})
    if job.input:
        yield "hyperparameters.input", "test", job.input


def named_inputs(job: Job) -> Iterator[Named]:
    yield from (Named(key, source.path, "rows") for key, _, source in sources_of(job))
    for key, name in _models(job).items():
        if name:
            yield Named(f"hyperparameters.{key}", name, "model")
    for key, file in _files(job).items():
        if file and isinstance(file, str):  # The others are given in the job itself.
            yield Named(f"hyperparameters.{key}", file, "file")


def own_files(job: Job) -> list[Path]:
    """The user's code that shapes a result, with all that it imports, and schemas and choices."""
    shaping = ("rewards.", "evaluation.metrics.", "model.", "generation.")
    named = [
        Path(file)
        for key, file in _files(job).items()
        if key.startswith(shaping) and file and isinstance(file, str)
    ]
    for module in map(Path, job.evaluation.metrics):  # Those of the `evaluate` library.
        named += [module] if module.suffix == ".py" else [module / f"{module.name}.py"]
    code = imported_files(path for path in named if path.suffix == ".py")
    return [*code, *(path for path in named if path.suffix != ".py" and path.is_file())]


def _models(job: Job) -> dict[str, str | None]:
    named = {key: model.name for key, model in job.frozen_models.items()}
    named["tokenizer.merge_into"] = job.tokenizer.merge_into if job.tokenizer else None
    if (judge := job.evaluation.judge) and judge.engine.spec.knows_model:
        named["evaluation.judge.model"] = judge.model
    if job.model and job.engine.spec.knows_model:
        named |= {"model.name": job.model.name, "model.tokenizer": job.model.tokenizer}
        if job.evaluation.against != "base":
            named["evaluation.against"] = job.evaluation.against
    return named


def _files(job: Job) -> dict[str, object]:
    named: dict[str, object] = {
        "training.deepspeed": job.deepspeed_file,
        "generation.choices": job.generation.choices,
        "generation.json_schema": job.generation.json_schema,
        **{f"rewards.{name}.json_schema": each.json_schema for name, each in job.rewards.items()},
        **{f"evaluation.lm_eval.{n}": task for n, task in enumerate(job.evaluation.lm_eval)},
    }
    if job.data and not set("{}\n") & set(job.data.chat_template or ""):
        named["data.chat_template"] = job.data.chat_template
    code = {f"rewards.{name}.function": each.function for name, each in job.rewards.items()}
    code |= {f"evaluation.metrics.{n}": name for n, name in enumerate(job.evaluation.metrics)}
    if job.model:
        code["model.own_class"] = job.model.own_class
        code |= {f"model.modules.{pattern}": name for pattern, name in job.model.modules.items()}
    return named | {key: text.rpartition(":")[0] for key, text in code.items() if text}
