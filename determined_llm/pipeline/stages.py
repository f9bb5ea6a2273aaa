"""Turns a stage into its experiment, and says what that experiment's result depends on.

A stage is one step of a pipeline. It names an experiment file, and its `set` overrides settings of
that file. In those overrides, `${NAME}` refers to the result of the stage NAME.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from determined_llm.config.data import Source
from determined_llm.config.experiment import Experiment, experiment_of, read_config, set_value
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import named_inputs, sources_of
from determined_llm.config.search import Searcher
from determined_llm.config.stages import Stage, referenced_stage
from determined_llm.config.validation import examine_job
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.digests import files_digest, rows_digest
from determined_llm.data.tokens.manifest import MANIFEST_FILE
from determined_llm.models import names
from determined_llm.pipeline.inheritance import with_inherited
from determined_llm.records.run_folder import without_training_state
from determined_llm.storage import paths
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.own_functions import imported_files, module_files

_DECIDING_SECTIONS = ("hyperparameters", "searcher", "reproducibility", "data")
"""The sections that a result depends on. The others say where it runs, and how fast."""


def _as_reference(name: str) -> str:
    return "${" + name + "}"


def stage_experiment(
    stage: Stage, pipeline: dict[str, Any], result_of: Callable[[str], str] = _as_reference
) -> Experiment:
    """Read the stage's experiment file, and apply its `set` and what it inherits from `pipeline`.

    `result_of(NAME)` gives the text that replaces `${NAME}`. By default references stay as written.
    """
    config = read_config(Path(stage.config))
    for key, value in stage.settings(result_of).items():
        set_value(config, key, value)
    return experiment_of(with_inherited(config, pipeline), Path(stage.config), ())


def jobs_of(experiment: Experiment) -> list[Job]:
    """Validate a stage's experiment and return its jobs, or raise all its problems together.

    A single trial has one job. For a search, the jobs cover each listed value and both ends of each
    range. An experiment that runs the user's own script has no jobs. Its `near_misses` are not
    raised, since a master may overrule them.
    """
    if experiment.is_pipeline:
        raise UserError(f"{experiment.path} is a pipeline itself. List its stages here instead.")
    Searcher.parse(experiment.section("searcher")).check_complete()
    jobs = []
    problems = []
    for point in experiment.points() if experiment.runs_worker else []:
        job, job_problems = examine_job(point, experiment.config, experiment.slots)
        problems += job_problems
        if job:
            jobs.append(job)
    raise_problems(list(dict.fromkeys([*experiment.certain_problems, *problems])))
    return jobs


def identity(experiment: Experiment, earlier_runs: dict[str, str]) -> dict[str, Any]:
    """Return a stage's identity: the settings, inputs and runs that its result depends on.

    A finished stage is skipped as long as its identity is unchanged. `experiment` must still have
    its `${NAME}` references. `earlier_runs` has the id of the run of each stage that this one
    needs, so a stage runs anew when one before it did.
    """
    settings = {name: experiment.section(name) for name in _DECIDING_SECTIONS}
    searcher = Searcher.parse(settings["searcher"])
    known = searcher.model_dump(exclude={"max_concurrent_trials"}, exclude_defaults=True)
    settings["searcher"] = known | Searcher.unknown_part(settings["searcher"])
    return settings | {"inputs": _input_digests(experiment), "after": earlier_runs}


def _input_digests(experiment: Experiment) -> dict[str, object]:
    """Return a digest of each data source, model and file of code that the experiment reads."""
    digests: dict[str, object] = {}
    for job in jobs_of(experiment):
        sources = {key: (split, source) for key, split, source in sources_of(job)}
        for key, name, kind in named_inputs(job):
            if name in digests or referenced_stage(name):
                continue
            if kind == "rows":
                with_pictures = not (job.data_task.reads_plain_text or job.tokenizer)
                digests[name] = _digest_rows(key, *sources[key], with_pictures=with_pictures)
            elif kind == "file":
                digests[name] = _digest_file(name)
            else:
                digests[name] = _digest_model(name)

    code: list[Path] = []
    if not experiment.runs_worker:
        entrypoint = experiment.config["entrypoint"]
        words = entrypoint.split() if isinstance(entrypoint, str) else entrypoint
        digests["entrypoint"] = words
        for word in words:
            digests[word] = _digest_file(word)
        for flag, module in itertools.pairwise(words):
            if flag == "-m":
                code += module_files(Path(), f"{module}.__main__")
    code += [Path(name) for name in digests if name.endswith(".py")]
    for path in imported_files(code):
        digests[str(path)] = files_digest([path])
    return digests


def _digest_rows(key: str, split: str, source: Source, *, with_pictures: bool) -> str | None:
    if is_on_hub(source.path):
        return None
    folder = paths.path_of(source.path)
    if (folder / MANIFEST_FILE).is_file():  # Prepared data lists the checksums of its other files.
        lists = [folder / MANIFEST_FILE, folder / LISTING_FILE]
        return files_digest(path for path in lists if path.is_file())
    return rows_digest(open_source(source, key, split), with_pictures=with_pictures)


def _digest_file(name: str) -> str | None:
    return files_digest([Path(name)]) if Path(name).is_file() else None


def _digest_model(name: str) -> str | None:
    """Return a digest of a model's files, or None for a Hub name, which is its own identifier.

    For a name on the master, the result is what `names.checkpoint_behind` returns.
    """
    if names.is_on_master(name):
        return names.checkpoint_behind(name)
    place = paths.path_of(name)
    if place.on_disk is None:
        return files_digest(place.files().values())
    folder = Path(names.resolve(name))
    return files_digest(sorted(without_training_state(folder))) if folder.is_dir() else None
