"""Turns a stage into its experiment, and says what that experiment's result depends on."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.data_settings import Source
from determined_llm.config.experiment import Experiment, experiment_of, read_config, set_value
from determined_llm.config.job import Job
from determined_llm.config.paths import named_inputs, sources_of
from determined_llm.config.searcher import Searcher
from determined_llm.config.stages import INHERITED, Stage, referenced_stage
from determined_llm.config.validation import examine_job
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.digests import files_digest
from determined_llm.data.tokens.manifest import MANIFEST_FILE
from determined_llm.models import location
from determined_llm.records.listing import LISTING_FILE
from determined_llm.records.run_folder import without_training_state
from determined_llm.storage import paths
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.own_functions import imported_files, module_files

_DECIDING = ("hyperparameters", "searcher", "reproducibility", "data")
"""The sections that a result depends on. The others say where it runs, and how fast."""


def stage_experiment(
    stage: Stage, pipeline: dict[str, Any], result_of: Callable[[str], str] = "${{{}}}".format
) -> Experiment:
    """By default its references stay as they are written."""
    config = read_config(Path(stage.config))
    for key, value in stage.settings(result_of).items():
        set_value(config, key, value)
    for section in INHERITED:
        if (value := _inherit(config.get(section), pipeline.get(section))) is not None:
            config[section] = value
    return experiment_of(config, Path(stage.config), ())


def _inherit(own: Any, inherited: Any) -> Any:
    if isinstance(own, dict) and isinstance(inherited, dict):
        if own.get("type") in (None, inherited.get("type")):  # Else another kind of storage.
            return {key: _inherit(own.get(key), inherited.get(key)) for key in inherited | own}
    elif isinstance(own, list) and isinstance(inherited, list):
        return [*(item for item in inherited if item not in own), *own]
    return copy.deepcopy(inherited) if own is None else own


def jobs_of(experiment: Experiment) -> list[Job]:
    """One, or for a search enough to show each choice. A user's own script has none."""
    if experiment.is_pipeline:
        raise UserError(f"{experiment.path} is a pipeline itself. List its stages here instead.")
    Searcher.parse(experiment.section("searcher")).check_complete()
    points = experiment.points() if experiment.runs_worker else []
    examined = [examine_job(point, experiment.config, experiment.slots) for point in points]
    found = [*experiment.problems, *(each for _, problems in examined for each in problems)]
    raise_problems(list(dict.fromkeys(found)))
    return [job for job, _ in examined if job]


@contextlib.contextmanager
def naming(stage: Stage, problems: list[str]) -> Iterator[None]:
    """Collects the block's problems, under the stage's name."""
    try:
        yield
    except UserError as error:
        problems += [f"Stage {stage.name}: {problem}" for problem in error.problems]


def identity(written: Experiment, runs: dict[str, str]) -> dict[str, Any]:
    """A finished stage is skipped while this stays the same. `runs` are those that it needs."""
    settings = {name: written.section(name) for name in _DECIDING}
    settings["searcher"] = Searcher.parse(settings["searcher"]).model_dump(
        exclude={"max_concurrent_trials"}, exclude_defaults=True
    )
    inputs: dict[str, object] = {}
    code: list[Path] = []
    for job in jobs_of(written):
        sources = {key: (split, source) for key, split, source in sources_of(job)}
        for key, name, kind in named_inputs(job):
            if name not in inputs and not referenced_stage(name):
                is_rows = kind == "rows"
                inputs[name] = _digest_rows(key, *sources[key]) if is_rows else _digest(name, kind)
    if not written.runs_worker:
        words = written.config["entrypoint"]
        words = words.split() if isinstance(words, str) else words
        inputs |= {"entrypoint": words} | {word: _digest(word, "file") for word in words}
        for flag, module in itertools.pairwise(words):
            code += module_files(Path(), f"{module}.__main__") if flag == "-m" else []
    code += [Path(name) for name in inputs if name.endswith(".py")]
    inputs |= {str(path): files_digest([path]) for path in imported_files(code)}
    return settings | {"inputs": inputs, "after": runs}


def _digest_rows(key: str, split: str, source: Source) -> str | None:
    if is_on_hub(source.path):
        return None
    folder = paths.path_of(source.path)
    if (folder / MANIFEST_FILE).is_file():  # These hold the checksums of the rest.
        return files_digest(
            p for p in (folder / MANIFEST_FILE, folder / LISTING_FILE) if p.is_file()
        )
    return files_digest(open_source(source, key, split).found)


def _digest(name: str, kind: str) -> str | None:
    """None for a name on the Hub, which stands for itself."""
    if kind == "file":
        return files_digest([Path(name)]) if Path(name).is_file() else None
    if location.is_on_master(name):
        return location.checkpoint_behind(name)
    if isinstance(place := paths.path_of(name), paths.RemotePath):
        return files_digest(place.files().values())
    folder = Path(location.resolve(name))
    return files_digest(sorted(without_training_state(folder))) if folder.is_dir() else None
