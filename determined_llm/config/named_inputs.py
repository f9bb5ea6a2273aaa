"""Lists the data sources, models, files and code that a job's settings refer to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from determined_llm.config.data import Source
from determined_llm.config.job import Job
from determined_llm.utils.own_functions import imported_files


class NamedInput(NamedTuple):
    """A data source, a model or a file that a job's settings refer to."""

    key: str
    """Where the job names it, such as `hyperparameters.model.name`."""
    name: str
    """A path, a URL, a name on the Hub, or a name on Determined such as `experiment:12`."""
    kind: Literal["rows", "model", "file"]


def sources_of(job: Job) -> Iterator[tuple[str, str, Source]]:
    """Yield `(dotted key, default split, source)` for each of the job's sources of rows.

    Example: `("hyperparameters.data.train", "train", Source(path="rows.jsonl"))`. A source under
    `data` is yielded as a copy, with `data.columns` filled in if it has no `columns` of its own.
    """
    if job.data:
        by_split = {"train": job.data.train, "validation": job.data.validation or {}}
        for split, sources in by_split.items():
            for name, source in sources.items():
                key = f"hyperparameters.data.{split}" + (f".{name}" if name else "")
                columns = source.columns or job.data.columns
                yield key, split, source.model_copy(update={"columns": columns})
    if job.input:
        yield "hyperparameters.input", "train" if job.curates else "test", job.input
    for index, source in enumerate(job.curate.exclude):
        yield f"hyperparameters.curate.exclude.{index}", "test", source


def named_inputs(job: Job) -> Iterator[NamedInput]:
    """Yield each data source, model and other file that the job's settings refer to.

    Every entry of `evaluation.lm_eval` is yielded as a "file", although it may be the name of a
    built-in task and not a path.
    """
    for key, _, source in sources_of(job):
        yield NamedInput(key, source.path, "rows")
    for key, name in _named_models(job).items():
        yield NamedInput(f"hyperparameters.{key}", name, "model")
    for key, file in _named_files(job).items():
        yield NamedInput(f"hyperparameters.{key}", file, "file")


def own_files(job: Job) -> list[Path]:
    """Return the user's local code and settings files that affect the job's result.

    These are the Python files of rewards, tools, environments, metrics, filters and model classes,
    the local files that they import, and the files with JSON Schemas or `generation.choices`. Data
    files are not included.
    """
    relevant_prefixes = (
        "rewards.",
        "agent.",
        "evaluation.metrics.",
        "model.",
        "generation.",
        "curate.",
    )
    named = [
        Path(file) for key, file in _named_files(job).items() if key.startswith(relevant_prefixes)
    ]
    for metric in map(Path, job.evaluation.metrics):
        # A module of the `evaluate` library is a script, or a folder with a script of its name.
        named.append(metric if metric.suffix == ".py" else metric / f"{metric.name}.py")
    code = imported_files(path for path in named if path.suffix == ".py")
    others = [path for path in named if path.suffix != ".py" and path.is_file()]
    return [*code, *others]


def _named_models(job: Job) -> dict[str, str]:
    """Return the models and tokenizers whose files the job reads, by their keys."""
    named = {key: model.name for key, model in job.frozen_models.items()}
    if job.tokenizer:
        named["tokenizer.merge_into"] = job.tokenizer.merge_into
    judge = job.evaluation.judge
    if judge and judge.engine.spec.reads_model_files:
        named["evaluation.judge.model"] = judge.model
    if job.model and job.engine.spec.reads_model_files:
        named["model.name"] = job.model.name
        named["model.tokenizer"] = job.model.tokenizer
        if job.evaluation.against != "base":
            named["evaluation.against"] = job.evaluation.against
    return {key: name for key, name in named.items() if name}


def _named_files(job: Job) -> dict[str, str]:
    """Return the files that the job names, apart from rows and models, by their keys."""
    named: dict[str, object] = {
        "training.deepspeed": job.deepspeed_file,
        "generation.choices": job.generation.choices,
        "generation.json_schema": job.generation.json_schema,
    }
    for name, reward in job.rewards.items():
        named[f"rewards.{name}.json_schema"] = reward.json_schema
    for index, task in enumerate(job.evaluation.lm_eval):
        named[f"evaluation.lm_eval.{index}"] = task
    template = job.data.chat_template if job.data else None
    if template and not set("{}\n") & set(template):  # With those characters it is Jinja text.
        named["data.chat_template"] = template
    for key, reference in named_code(job).items():
        named[key] = (reference or "").rpartition(":")[0]
    # Keep only strings. Other values, such as a list of choices, are inline and name no file.
    return {key: file for key, file in named.items() if file and isinstance(file, str)}


def named_code(job: Job) -> dict[str, str | None]:
    """Return the settings that may hold `FILE.py:NAME`, by their keys."""
    named = {f"rewards.{name}.function": reward.function for name, reward in job.rewards.items()}
    if job.agent:
        named |= job.agent.code
    for index, metric in enumerate(job.evaluation.metrics):
        named[f"evaluation.metrics.{index}"] = metric
    for index, function in enumerate(job.curate.filters):
        named[f"curate.filters.{index}"] = function
    if job.model:
        named["model.own_class"] = job.model.own_class
        for pattern, reference in job.model.modules.items():
            named[f"model.modules.{pattern}"] = reference
    return named
