"""Reads an experiment file as `det experiment create` would, for a local run."""

import dataclasses
import re
import shlex
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pydantic

from determined_llm.config.data_settings import Data
from determined_llm.config.explaining import explain
from determined_llm.config.job import Job
from determined_llm.config.search_space import SearchSpace
from determined_llm.config.sections import ExperimentFile
from determined_llm.config.trees import MAX_DEPTH, parse_yaml, read_yaml
from determined_llm.utils.errors import UserError, raise_problems

WORKER = ["-m", "determined_llm.worker"]

_READ_SECTIONS = (
    "hyperparameters", "searcher", "resources", "environment", "data", "checkpoint_storage",
    "reproducibility",
)  # fmt: skip
_OTHER_TOOLS = {
    "Axolotl": {"base_model", "sequence_len"},
    "LLaMA-Factory": {"finetuning_type", "cutoff_len", "stage"},
    "TRL": {"model_name_or_path", "dataset_name"},
}
_NULLS = ("", "null", "Null", "NULL", "~")
_QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*"|[|>][+-]?\n.*""", re.DOTALL)
_RANGE = re.compile(r"""\{\s*["']?(type|vals?)["']?\s*:""")
_STORAGE_MOUNT = "/determined_shared_fs"
_LAUNCH_LAYERS = ("determined.launch.torch_distributed", "determined.launch.deepspeed")


@dataclasses.dataclass
class Experiment:
    path: Path
    config: dict[str, Any]
    problems: list[str]
    """Mistakes outside the job, to be shown together with the job's own."""
    awaited: dict[str, str] = dataclasses.field(default_factory=dict)
    """In a pipeline, the inputs that do not exist yet, each with the stage that makes it."""

    def section(self, name: str) -> dict[str, Any]:
        return self.config.get(name) or {}

    @property
    def name(self) -> str:
        return str(self.config.get("name") or self.path.stem)

    @property
    def is_single(self) -> bool:
        return bool(self.section("searcher").get("name", "single") == "single")

    @property
    def is_pipeline(self) -> bool:
        return self.section("hyperparameters").get("task") == "pipeline"

    @property
    def runs_worker(self) -> bool:
        """Else it runs a script of the user's own."""
        return WORKER[-1] in str(self.config.get("entrypoint") or WORKER)

    @property
    def needs_slots(self) -> bool:
        return bool(self.section("resources").get("slots_per_trial") != 0)

    @property
    def slots(self) -> int:
        slots = self.section("resources").get("slots_per_trial", 1)
        return max(slots, 1) if type(slots) is int else 1  # Else it is among the problems.

    @property
    def command(self) -> list[str]:
        """The entrypoint's arguments to Python, without Determined's launch layer."""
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
        """The trial's hyperparameters. Of a search, enough points to show each choice and end."""
        given = self.section("hyperparameters")
        if self.is_single:
            return [constant_values(given)]
        return SearchSpace.parse(given, self.section("searcher").get("name") == "grid").extremes()

    def is_mounted(self, path: Path) -> bool:
        """Whether a container sees this path on a disk that outlasts it."""
        listed = self.config.get("bind_mounts")
        mounts = [*(listed if isinstance(listed, list) else []), self.section("checkpoint_storage")]
        places = [mount.get("container_path") for mount in mounts if isinstance(mount, dict)]
        if self.section("environment").get("pod_spec"):  # It may mount anything.
            places.append("/")
        return any(path.is_relative_to(str(place)) for place in [_STORAGE_MOUNT, *places] if place)

    def environment(self, device: str) -> dict[str, str]:
        variables = self.section("environment").get("environment_variables") or []
        if isinstance(variables, dict) and variables.keys() <= {"cpu", "cuda", "gpu", "rocm"}:
            variables = (
                variables.get(device, variables.get("gpu") if device == "cuda" else []) or []
            )
        if not isinstance(variables, list) or not all(str(v).find("=") > 0 for v in variables):
            raise UserError("environment.environment_variables: expected a list of NAME=value.")
        return dict(str(variable).partition("=")[::2] for variable in variables)


def read_config(path: Path) -> dict[str, Any]:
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
    if "hyperparameters" in config or "entrypoint" in config:
        return None
    return next((tool for tool, keys in _OTHER_TOOLS.items() if keys & config.keys()), None)


def load_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    return experiment_of(read_config(path), path, overrides)


def experiment_of(config: dict[str, Any], path: Path, overrides: Iterable[str]) -> Experiment:
    for override in overrides:
        _apply_override(config, override)
    for name in _READ_SECTIONS:
        if not isinstance(config.get(name) or {}, dict):
            raise UserError(f"{path}: {name}: expected a mapping, got {config[name]!r}.")
    misplaced = config.keys() & Job.model_fields.keys() - {"data"}
    problems = [
        f"{key}: this belongs to the job. Move it under `hyperparameters`."
        for key in sorted(misplaced)
    ]
    try:
        ExperimentFile.model_validate({k: v for k, v in config.items() if k not in misplaced})
    except pydantic.ValidationError as error:
        problems += explain(error, ExperimentFile, [])
    experiment = Experiment(path, config, problems)
    seed = experiment.section("reproducibility").get("experiment_seed")
    is_job = "task" in experiment.section("hyperparameters")  # A script may use the trial's seed.
    # Only the file shows this. A master fills in a seed for every experiment.
    if experiment.is_single and is_job and seed is not None:
        problems.append(
            "reproducibility.experiment_seed: it seeds only a search. Set `training.seed` instead."
        )
    return experiment


def _apply_override(config: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise UserError(f"--config {override}: expected KEY=VALUE, as in training.max_steps=10.")
    path = _full_path(config, key)
    # A script's hyperparameters are its own, whatever they are called.
    is_scripts = path[0] == "hyperparameters" and len(path) > 1 and not _names_task(config)
    types = [] if is_scripts else _find_types(path)
    set_value(config, key, _parse_value(text, types, f"--config {key}"))


def _full_path(config: dict[str, Any], key: str) -> list[str]:
    """A job's key needs no `hyperparameters.` before it."""
    path = key.split(".")
    if len(path) > MAX_DEPTH:
        raise UserError(f"--config {key:.60}: it nests deeper than {MAX_DEPTH} levels. Flatten it.")
    job_data = path[0] == "data" and (
        "data" not in config or (len(path) > 1 and path[1] in Data.model_fields)
    )
    is_jobs = path[0] not in ExperimentFile.model_fields or job_data
    return ["hyperparameters", *path] if is_jobs else path


def set_value(config: dict[str, Any], key: str, value: object) -> None:
    *parents, leaf = _full_path(config, key)
    node = config
    for parent in parents:
        child = node.get(parent)
        if isinstance(child, dict):
            node[parent] = dict(child)  # A YAML alias may share it with another key.
        else:
            # Keep what the short forms `model: NAME` and `train: PATH` said.
            short_key = "name" if parent in ("model", "teacher") else "path"
            node[parent] = {short_key: child} if isinstance(child, str) else {}
        node = node[parent]
    node[leaf] = value


def _names_task(config: dict[str, Any]) -> bool:
    hyperparameters = config.get("hyperparameters")
    return isinstance(hyperparameters, dict) and "task" in hyperparameters


def _find_types(path: list[str]) -> list[Any]:
    """The types that a key of the experiment file takes, where the schema says."""
    root, keys = (Job, path[1:]) if path[0] == "hyperparameters" else (ExperimentFile, path)
    types: list[Any] = [root]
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
    """The members of a union, without None and without constraints."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _list_alternatives(arguments[0])
    if origin in (typing.Union, type(int | None)):
        return [kind for argument in arguments for kind in _list_alternatives(argument)]
    if origin is list and _list_alternatives(arguments[0]) == [str]:
        return [list[str]]
    return [] if annotation is type(None) else [annotation]


def _parse_value(text: str, types: list[Any], source: str) -> Any:
    """YAML, or a list of values between commas. But a key that takes text gets it as typed."""
    if types == [str]:
        return _parse_text(text, source)
    parse = _parse_text if types == [list[str]] and text[:1] != "[" else parse_yaml
    if "," in text and not text.startswith(("[", "{")) and not _QUOTED.fullmatch(text):
        return [parse(part.strip(), source) for part in text.split(",")]
    return parse(text, source)


def _parse_text(text: str, source: str) -> Any:
    is_yaml = text in _NULLS or _QUOTED.fullmatch(text) or _RANGE.match(text)
    return parse_yaml(text, source) if is_yaml else text


def constant_values(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """The values that a single trial receives."""
    space = SearchSpace.parse(hyperparameters)
    raise_problems(
        [
            f"hyperparameters.{'.'.join(path)}: this is a range to search, and the searcher is "
            "`single`. Give it one value, or choose another `searcher.name`."
            for path in space.ranges
        ]
    )
    return space.point({})
