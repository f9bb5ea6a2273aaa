"""Reads an experiment file, and applies `--config` overrides, as `det experiment create` would.

An experiment file is Determined's YAML config. Our settings, called the job, are under
`hyperparameters`. The other sections are Determined's, and `ExperimentFile` repeats the rules that
the master (Determined's server) has for them. A later master may know more keys, so an unknown key
there is left for the master to judge, unless it looks like a slip. A trial is one run with one set
of hyperparameters, and a slot is one device with its process. A "problem" is an error message for
the user.
"""

import dataclasses
import difflib
import re
import shlex
import typing
from collections.abc import Iterable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any

import pydantic

from determined_llm.config.data import Data
from determined_llm.config.fields import section_in
from determined_llm.config.job import Job
from determined_llm.config.search import Searcher, SearchSpace
from determined_llm.config.sections import ExperimentFile
from determined_llm.config.training import SUPPORTED
from determined_llm.config.validation import explain
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import UserError, near_match, raise_problems
from determined_llm.utils.trees import MAX_DEPTH, parse_yaml, read_yaml

WORKER = ["-m", "determined_llm.worker"]
"""The Python arguments that run this package's worker. Other entrypoints are user scripts."""

_READ_SECTIONS = (
    "hyperparameters", "searcher", "resources", "environment", "data", "checkpoint_storage",
    "reproducibility",
)  # fmt: skip
# Top-level keys by which the configs of other fine-tuning tools are recognised.
_OTHER_TOOLS = {
    "Axolotl": {"base_model", "sequence_len"},
    "LLaMA-Factory": {"finetuning_type", "cutoff_len", "stage"},
    "TRL": {"model_name_or_path", "dataset_name"},
}
# An override for a string field is taken literally, unless it is a null, a quoted or block string,
# or a search range. Those three forms are parsed as YAML.
_NULLS = ("", "null", "Null", "NULL", "~")
_QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*"|[|>][+-]?\n.*""", re.DOTALL)
_RANGE = re.compile(r"""\{\s*["']?(type|vals?)["']?\s*:""")
_STORAGE_MOUNT = "/determined_shared_fs"
_LAUNCH_LAYERS = ("determined.launch.torch_distributed", "determined.launch.deepspeed")


@dataclasses.dataclass
class Experiment:
    """An experiment file that has been read, with its overrides applied."""

    path: Path
    config: dict[str, Any]
    """The whole content of the file. The job in it has not been checked yet."""
    problems: list[str]
    """Error messages about the sections outside `hyperparameters`. They are not raised at once, so
    that the user sees them together with the job's errors."""
    awaited: dict[str, str] = dataclasses.field(default_factory=dict)
    """For a pipeline's stage, maps each input that does not exist yet to the stage that will
    produce it."""
    unknown_keys: list[str] = dataclasses.field(default_factory=list)
    """The dotted keys outside `hyperparameters` that Determined 0.38.1 does not have."""
    near_misses: list[str] = dataclasses.field(default_factory=list)
    """Those of the `problems` that are about an unknown key which resembles a known one. A master
    that accepts the file overrules them."""

    @property
    def certain_problems(self) -> list[str]:
        """Return the `problems` that hold whichever keys a master knows."""
        return [problem for problem in self.problems if problem not in self.near_misses]

    def section(self, name: str) -> dict[str, Any]:
        """Return the top-level section of this name, or an empty mapping if it is missing."""
        return self.config.get(name) or {}

    @property
    def name(self) -> str:
        """Return the experiment's `name`, or else its file's name without the suffix."""
        return str(self.config.get("name") or self.path.stem)

    @property
    def default_folder(self) -> Path:
        """Return the run folder that is used without `--out`: `runs/` and the experiment's name."""
        return Path("runs", re.sub(r"[^\w.-]+", "-", self.name).strip("."))

    @property
    def is_single(self) -> bool:
        """Return whether the experiment is one trial, and not a search."""
        return bool(self.section("searcher").get("name", "single") == "single")

    @property
    def is_pipeline(self) -> bool:
        """Return whether the job's task is `pipeline`."""
        return self.section("hyperparameters").get("task") == "pipeline"

    @property
    def runs_worker(self) -> bool:
        """Return whether the entrypoint is this package's worker (or unset), not a user script."""
        return WORKER[-1] in str(self.config.get("entrypoint") or WORKER)

    @property
    def needs_slots(self) -> bool:
        """Return False if the file asks for zero slots, which on a cluster means no device."""
        return bool(self.section("resources").get("slots_per_trial") != 0)

    @property
    def slots(self) -> int:
        """Return the number of processes in a trial: `slots_per_trial`, but at least 1."""
        slots = self.section("resources").get("slots_per_trial", 1)
        # A value of another type is already reported in `problems`.
        return max(slots, 1) if type(slots) is int else 1

    @property
    def command(self) -> list[str]:
        """Return the entrypoint's arguments to Python, without Determined's launch layer.

        For `python3 -m determined.launch.torch_distributed -- python3 a.py`, that is `["a.py"]`.
        Raise UserError if the entrypoint is anything but one call of Python.
        """
        entrypoint = self.config.get("entrypoint")
        if entrypoint is None:
            return WORKER
        try:
            words = shlex.split(entrypoint) if isinstance(entrypoint, str) else list(entrypoint)
        except (ValueError, TypeError) as error:
            raise UserError(f"entrypoint: not a command line ({error}). Correct it.") from None
        if len(words) > 2 and words[2] in _LAUNCH_LAYERS:
            words = words[words.index("--") + 1 :] if "--" in words else words[3:]
        runs_python = len(words) > 1 and Path(words[0]).name.startswith("python")
        if not runs_python or {"&&", "||", ";", "|", ">"} & set(words):
            raise UserError(
                f"entrypoint: cannot run {entrypoint!r} on this machine. "
                "Write `python3 SCRIPT` or `python3 -m MODULE`, after any launch layer."
            )
        return words[1:]

    def points(self) -> list[dict[str, Any]]:
        """Return the concrete sets of hyperparameters to validate before the experiment runs.

        A single trial has one set. A search has a few, which together cover every categorical value
        and both ends of every numeric range. Raise UserError if a range is malformed, or if a
        single trial has one.
        """
        given = self.section("hyperparameters")
        if self.is_single:
            return [constant_values(given)]
        is_grid = self.section("searcher").get("name") == "grid"
        return SearchSpace.parse(given, for_grid=is_grid).extremes()

    def is_mounted(self, path: Path) -> bool:
        """Return whether a path in the trial's container may be on a persistent mount.

        Bind mounts and checkpoint storage count. With a Kubernetes `pod_spec`, every absolute path
        counts, since the spec may mount anything.
        """
        bind_mounts = self.config.get("bind_mounts")
        mounts = [self.section("checkpoint_storage")]
        if isinstance(bind_mounts, list):
            mounts += [mount for mount in bind_mounts if isinstance(mount, dict)]
        mount_points = [_STORAGE_MOUNT, *(mount.get("container_path") for mount in mounts)]
        if self.section("environment").get("pod_spec"):  # It may mount anything.
            mount_points.append("/")
        return any(path.is_relative_to(str(place)) for place in mount_points if place)

    def environment(self, device: str) -> dict[str, str]:
        """Return the environment variables that the file sets for a trial on `cpu` or `cuda`."""
        variables = self.section("environment").get("environment_variables") or []
        if isinstance(variables, dict) and variables.keys() <= {"cpu", "cuda", "gpu", "rocm"}:
            if device == "cuda" and "cuda" not in variables:
                device = "gpu"  # This is Determined's older name for it.
            variables = variables.get(device) or []
        if not isinstance(variables, list) or not all(map(_is_assignment, variables)):
            raise UserError("environment.environment_variables: expected a list of NAME=value.")
        return dict(str(variable).split("=", 1) for variable in variables)


def _is_assignment(variable: object) -> bool:
    name, equals, _ = str(variable).partition("=")
    return bool(name and equals)


def read_config(path: Path) -> dict[str, Any]:
    """Return a YAML file's content, without validating its keys.

    Raise UserError if the content is not a mapping, or looks like another tool's config.
    """
    config = read_yaml(path)
    if not isinstance(config, dict):
        raise UserError(f"{path}: expected an experiment file, with a `hyperparameters` section.")
    if tool := _other_tool(config):
        raise UserError(
            f"{path} looks like a config of {tool}, which has other keys. Begin with "
            "`detllm init`, and see docs/migrating.md for our key for each of yours."
        )
    return config


def _other_tool(config: dict[str, Any]) -> str | None:
    """Return the name of the fine-tuning tool that `config` seems written for, or None."""
    if "hyperparameters" in config or "entrypoint" in config:
        return None
    for tool, keys in _OTHER_TOOLS.items():
        if keys & config.keys():
            return tool
    return None


def load_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    """Read an experiment file, and apply overrides such as `training.max_steps=10`."""
    return experiment_of(read_config(path), path, overrides)


def experiment_of(config: dict[str, Any], path: Path, overrides: Iterable[str]) -> Experiment:
    """Apply `KEY=VALUE` overrides to `config` in place, and return it as an `Experiment`.

    `path` is the file that `config` came from. The job itself is not validated. Mistakes in the
    other sections are collected in the experiment's `problems`. UserError is raised only for a
    malformed override, or for a section in `_READ_SECTIONS` that is not a mapping.
    """
    for override in overrides:
        _apply_override(config, override)
    for name in _READ_SECTIONS:
        if not isinstance(config.get(name) or {}, dict):
            raise UserError(f"{path}: {name}: expected a mapping, got {config[name]!r}.")
    job_keys = Job.model_fields.keys() - {"data"}  # Determined has a section `data` too.
    misplaced = config.keys() & job_keys
    problems = [
        f"{key}: this belongs to the job. Move it under `hyperparameters`."
        for key in sorted(misplaced)
    ]
    well_placed = {key: value for key, value in config.items() if key not in misplaced}
    searcher = config.get("searcher") or {}
    unknown: list[tuple[Any, ...]] = [("searcher", key) for key in Searcher.unknown_part(searcher)]
    try:
        ExperimentFile.model_validate(well_placed)
    except pydantic.ValidationError as error:
        sentences = explain(error, ExperimentFile, [])
        for finding, sentence in zip(error.errors(), sentences, strict=True):
            if finding["type"] != "extra_forbidden":
                problems.append(sentence)
            # Skip a null, as it asks for nothing. A master writes one for each key that is unset.
            elif finding["input"] is not None:
                unknown.append(finding["loc"])
    experiment = Experiment(path, config, problems)
    for location in unknown:
        _note_unknown_key(experiment, [str(part) for part in location])
    seed = experiment.section("reproducibility").get("experiment_seed")
    is_job = "task" in experiment.section("hyperparameters")  # A script may use the trial's seed.
    # Reject a seed that would have no effect. This must be checked on the file, because on a
    # cluster the master fills in a seed for every experiment.
    if experiment.is_single and is_job and seed is not None:
        problems.append(
            "reproducibility.experiment_seed: it seeds only a search. Set `training.seed` instead."
        )
    return experiment


def _note_unknown_key(experiment: Experiment, location: list[str]) -> None:
    """Record an unknown key of Determined's sections. It is a problem if it looks like a slip."""
    dotted = ".".join(location)
    experiment.unknown_keys.append(dotted)
    hint = _hint_for(location)
    if not hint:
        warn_once(f"{dotted}: Determined 0.38.1 has no such key. Only a master can apply it.")
        return
    problem = f"{dotted}: unknown key.{hint}"
    experiment.problems.append(problem)
    experiment.near_misses.append(problem)


def _hint_for(location: list[str]) -> str:
    """Return " Did you mean `KEY`?" if the key at `location` resembles a known one, or else ""."""
    *parents, key = location
    section: Any = ExperimentFile
    if parents:
        section = _sections_of(ExperimentFile)[parents[0]]
    neighbours = list(section.model_fields)
    if hint := near_match(key, neighbours):
        return hint
    for name in neighbours:  # Look for a shortened key, such as `seed` for `experiment_seed`.
        if set(key.split("_")) <= set(name.split("_")):
            return f" Did you mean `{name}`?"
    # Look for a key that belongs elsewhere. Among so many, a loose match would mean nothing.
    homes = _homes_of_keys()
    matches = difflib.get_close_matches(key, homes, n=1, cutoff=0.85)
    return f" Did you mean `{homes[matches[0]]}`?" if matches else ""


def _sections_of(parent: Any) -> dict[str, Any]:
    """Return the class of each section that `ExperimentFile` or `Job` has, by its key."""
    sections = {name: section_in(field.annotation) for name, field in parent.model_fields.items()}
    if parent is ExperimentFile:
        sections["searcher"] = Searcher
    return {name: section for name, section in sections.items() if section}


def _homes_of_keys() -> dict[str, str]:
    """Map the name of each key of the file and of its job to a dotted key that ends in it."""
    homes: dict[str, str] = {}
    for parent, prefix in ((ExperimentFile, ""), (Job, "hyperparameters.")):
        for name in parent.model_fields:
            homes.setdefault(name, prefix + name)
        for name, section in _sections_of(parent).items():
            for key in section.model_fields:
                homes.setdefault(key, f"{prefix}{name}.{key}")
    return homes | {key: f"hyperparameters.training.{key}" for key in SUPPORTED}


def _apply_override(config: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise UserError(f"--config {override}: expected KEY=VALUE, as in training.max_steps=10.")
    path = _full_path(config, key)
    # Do not apply a job's field types to a user script's hyperparameters, even if the names match.
    is_for_script = path[0] == "hyperparameters" and len(path) > 1 and not _names_task(config)
    types = [] if is_for_script else _find_types(path)
    set_value(config, key, _parse_value(text, types, f"--config {key}"))


def _full_path(config: dict[str, Any], key: str) -> list[str]:
    """Split a dotted key, and put `hyperparameters` before it if it is a key of the job."""
    path = key.split(".")
    if len(path) > MAX_DEPTH:
        raise UserError(f"--config {key:.60}: it nests deeper than {MAX_DEPTH} levels. Flatten it.")
    if path[0] == "data":  # Both the job and Determined have a section of this name.
        names_job_key = len(path) > 1 and path[1] in Data.model_fields
        is_in_job = names_job_key or "data" not in config
    else:
        # Count a top-level key that the file has as Determined's, even if it is not known here.
        is_in_file = path[0] in config and path[0] not in Job.model_fields
        is_in_job = path[0] not in ExperimentFile.model_fields and not is_in_file
    return ["hyperparameters", *path] if is_in_job else path


def set_value(config: dict[str, Any], key: str, value: object) -> None:
    """Set a dotted key in an experiment's `config`, in place, creating missing parent mappings.

    For a key of the job, the prefix `hyperparameters.` is optional.
    """
    *parents, leaf = _full_path(config, key)
    node = config
    for parent in parents:
        child = node.get(parent)
        if isinstance(child, dict):
            # Copy the mapping, since a YAML alias may share it with another key.
            node[parent] = dict(child)
        else:
            # Expand a short form, so that its value is kept: `model: NAME` becomes `{name: NAME}`,
            # and `train: PATH` becomes `{path: PATH}`.
            short_key = "name" if parent in ("model", "teacher") else "path"
            node[parent] = {short_key: child} if isinstance(child, str) else {}
        node = node[parent]
    node[leaf] = value


def _names_task(config: dict[str, Any]) -> bool:
    hyperparameters = config.get("hyperparameters")
    return isinstance(hyperparameters, dict) and "task" in hyperparameters


def _find_types(path: list[str]) -> list[Any]:
    """Return the types that a key of the experiment file takes, or [] if they are not known."""
    is_in_job = path[0] == "hyperparameters"
    types: list[Any] = [Job if is_in_job else ExperimentFile]
    keys = path[1:] if is_in_job else path
    for key in keys:
        inner = []
        for kind in types:
            if typing.get_origin(kind) is dict:
                inner += _list_alternatives(typing.get_args(kind)[1])
            elif key in getattr(kind, "model_fields", ()):
                inner += _list_alternatives(kind.model_fields[key].annotation)
        types = inner
    return types


def _list_alternatives(annotation: Any) -> list[Any]:
    """Return the members of a union, without None and without constraints."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _list_alternatives(arguments[0])
    if origin in (typing.Union, UnionType):
        members = []
        for argument in arguments:
            members += _list_alternatives(argument)
        return members
    if origin is list and _list_alternatives(arguments[0]) == [str]:
        return [list[str]]
    return [] if annotation is type(None) else [annotation]


def _parse_value(text: str, types: list[Any], source: str) -> Any:
    """Parse an override's value as YAML, or as a comma-separated list.

    `types` are the types that the key accepts. If it accepts only strings, the text is kept as
    typed, apart from the forms that `_parse_text` treats as YAML. `source` names the override in
    error messages.
    """
    if types == [str]:
        return _parse_text(text, source)
    holds_plain_texts = types == [list[str]] and not text.startswith("[")
    parse = _parse_text if holds_plain_texts else parse_yaml
    if "," in text and not text.startswith(("[", "{")) and not _QUOTED.fullmatch(text):
        return [parse(part.strip(), source) for part in text.split(",")]
    return parse(text, source)


def _parse_text(text: str, source: str) -> Any:
    is_yaml = text in _NULLS or _QUOTED.fullmatch(text) or _RANGE.match(text)
    return parse_yaml(text, source) if is_yaml else text


def constant_values(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Return a single trial's hyperparameters, with each `{type: const, val: X}` replaced by X.

    Raise UserError if any hyperparameter is a search range.
    """
    space = SearchSpace.parse(hyperparameters)
    raise_problems(
        [
            f"hyperparameters.{'.'.join(path)}: this is a range to search, and the searcher is "
            "`single`. Give it one value, or choose another `searcher.name`."
            for path in space.ranges
        ]
    )
    return space.point({})
