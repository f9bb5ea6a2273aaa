"""Turns a run's `job.yaml` back into an experiment, so that `detllm run` repeats the run.

`job.yaml` travels with the model, so it holds only the job. The rest of what the run was started
with is its "launch", which stays in `run.json`: the working folder, the slots, and the experiment's
other sections without their secrets. Runs of earlier releases have no launch.
"""

import copy
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import Experiment, experiment_of, read_config
from determined_llm.config.search import as_constants
from determined_llm.local import pinning
from determined_llm.records.inventory import holds_run, launch_of
from determined_llm.records.job_file import LENGTH_CHANGES, has_edited_job, refuse_edited_record
from determined_llm.records.places import RUN_ENTRIES
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage.buckets import SCHEMES
from determined_llm.storage.checksums import check_format
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.secrets import SECRET_KEYS, secret_in_file, secret_variable
from determined_llm.utils.trees import differences, flatten, map_texts

_KEYS_OF_A_SEARCH = {"hyperparameters", "searcher", "experiment_seed"}
_ROW_FILES = (".jsonl", ".csv", ".parquet")
# Leaving out a harmless value costs little here, so more counts as a secret than for a warning.
_SECRET_NAME = re.compile(r"(^|_)(auth|authorization|cookies?|dsn|pwd|webhook)(_\w*)?=", re.I)
_SECRET_VALUE = re.compile(r"\bbearer |://\S*\?", re.I)


def variables_of(experiment: Experiment) -> dict[str, str]:
    """Return the environment variables that the experiment sets on this machine."""
    # Detect a GPU without torch, since the variables must be set before torch reads them.
    has_gpu = Path("/dev/nvidiactl").exists()
    return experiment.environment("cuda" if has_gpu else "cpu")


def note_launch(folder: RunFolder, experiment: Experiment, slots: int | None) -> None:
    """Store how the run in `folder` is started. `slots` is the flag `--slots`."""
    config = experiment.config
    sections = {
        key: config[key] for key in ("searcher", "max_restarts") if config.get(key) is not None
    }
    slots_per_trial = experiment.slots
    if slots and experiment.is_single and not experiment.is_pipeline:
        slots_per_trial = slots
        slots = None
    sections["resources"] = {"slots_per_trial": slots_per_trial if experiment.needs_slots else 0}
    if not experiment.runs_worker and not _holds_secret(experiment.command):
        sections["entrypoint"] = ["python3", *experiment.command]
    variables = [f"{name}={value}" for name, value in variables_of(experiment).items()]
    public = [variable for variable in variables if not _holds_secret([variable])]
    if public:
        sections["environment"] = {"environment_variables": public}
    left_out = [each.partition("=")[0] for each in variables if each not in public]
    storage = experiment.section("checkpoint_storage")
    if str(storage.get("type")) in SCHEMES:  # It says which server a job's buckets are on.
        secret = [key for key, value in storage.items() if _is_secret_setting(key, value)]
        sections["checkpoint_storage"] = {key: storage[key] for key in storage if key not in secret}
        left_out += [f"checkpoint_storage.{key}" for key in secret]
    launch = {
        "folder": str(Path.cwd()),
        "slots": slots,
        "sections": json.loads(json.dumps(sections, default=str)),
        "is_script": not experiment.runs_worker,
        "left_out": left_out,
    }
    folder.update_state(launch=launch)


def _holds_secret(words: list[str]) -> bool:
    """Return whether any `NAME=value`, or any flag with the word after it, looks like a secret."""
    flags = [f"{a}={b}" for a, b in itertools.pairwise(words) if a.startswith("--")]
    assignments = [each.replace("-", "_") for each in [*words, *flags]]
    text = " ".join(words)
    has_known_form = secret_in_file("", text.encode(errors="replace"))
    if has_known_form or _SECRET_VALUE.search(text):
        return True
    return any(secret_variable(each) or _SECRET_NAME.search(each) for each in assignments)


def _is_secret_setting(key: str, value: object) -> bool:
    return value is not None and (key in SECRET_KEYS or _holds_secret([f"{key}={value}"]))


@dataclasses.dataclass
class OpenedExperiment:
    """An experiment with the flags `--out` and `--slots` that it is to run with."""

    experiment: Experiment
    out: Path | None
    slots: int | None
    working_folder: Path | None = None
    """Where relative paths start, if the experiment came from a `job.yaml`."""
    unset_secrets: list[str] = dataclasses.field(default_factory=list)
    """The secret variables and keys that the first run had, and that this one lacks."""
    length_changes: list[str] = dataclasses.field(default_factory=list)
    """When the first run got another length, which this one has from its start."""
    pin_weights: Callable[[], None] | None = None
    """Holds the experiment to the weights that the first run began with. It may read them."""

    def enter(self) -> None:
        """Change to the working folder, find the first run's model, and log what will differ."""
        if self.working_folder and self.working_folder != Path.cwd():
            log.info("Relative paths start at %s, as they did for that run.", self.working_folder)
            os.chdir(self.working_folder)
        for name in self.unset_secrets:
            log.warning("That run had %s, which was not stored, as it may be a secret.", name)
        if self.length_changes:
            log.warning(
                "That run's length was changed on the way: %s. This one has the last length from "
                "its start, so its learning rates and its result will differ.",
                "; ".join(self.length_changes),
            )
        if self.pin_weights:
            os.environ.update(variables_of(self.experiment))  # They may name a cache or a server.
            self.pin_weights()


def open_experiment(
    path: Path, overrides: Iterable[str] = (), out: Path | None = None, slots: int | None = None
) -> OpenedExperiment:
    """Read an experiment file or a run's `job.yaml`, and apply the overrides. Nothing is changed.

    Without `out`, a run's own `job.yaml` goes on in that run's folder. A trial's does not, since
    only its search may decide how far it goes there.
    """
    content = read_config(path)
    if not {"format_version", "given"} <= content.keys():
        return OpenedExperiment(experiment_of(content, path, overrides), out, slots)
    check_format(content["format_version"], path)
    if not isinstance(content["given"], dict):
        raise UserError(f"{path}: given: expected the job's settings. Restore the file.")
    refuse_edited_record(content, path)
    overrides = list(overrides)
    path = path.resolve()
    run = _run_of(path)
    launch = launch_of(run) if run else {}
    is_trial = run is not None and "hparams" in run.state()
    if out is None and run and path == run.job and not is_trial:
        out = run.root
    if out and not re.match(r"\w+:/", str(out)):  # An address is refused later, as it was typed.
        out = out.absolute()
    is_new = not (run and out and out.resolve() == run.root)
    if run and not is_new and run.has_trained() and has_edited_job(content):
        raise UserError(
            f"{path} was edited, and no longer describes the run in its folder. Start a new run "
            "with --out, or undo the edit and use --config."
        )
    config = _config_of(path, content, launch)
    if is_new:
        _set_up_for_new_folder(config, run, out)
    as_given = copy.deepcopy(config["hyperparameters"])
    experiment = experiment_of(config, path, overrides)

    if not is_trial:  # A trial had only a share of its search's slots.
        slots = slots or launch.get("slots")
    known = {*os.environ, *variables_of(experiment), *flatten(experiment.config)}
    unset = [name for name in launch.get("left_out", ()) if name not in known]
    opened = OpenedExperiment(experiment, out, slots, _working_folder(path, content, launch), unset)
    if not is_new:
        return opened

    changed = {*differences(as_given, experiment.section("hyperparameters"))}
    changed |= pinning.edited_keys(as_given, content)
    # A key that `--config` sets to the value that it had counts too. That asks for today's model.
    changed |= {each.partition("=")[0].removeprefix("hyperparameters.") for each in overrides}
    slots_then = launch.get("sections", {}).get("resources", {}).get("slots_per_trial")
    is_unbroken = run is not None and not run.resumed_steps()
    if not (is_unbroken and slots_then == (slots or experiment.slots)):
        pinning.pin_step_size(experiment, content, changed)
    if not changed & pinning.MODEL_KEYS:
        pinning.pin_hub_commit(experiment, content)
        opened.pin_weights = functools.partial(pinning.pin_weights, experiment, content, run, out)
    opened.length_changes = content.get(LENGTH_CHANGES, [])
    return opened


def _run_of(job_file: Path) -> RunFolder | None:
    """Return the run whose own folder, model or checkpoint holds this file, if one does."""
    folder = job_file.parent
    candidates = [folder]
    if folder.name == "model":
        candidates.append(folder.parent)
    if folder.parent.name == "checkpoints":
        candidates.append(folder.parent.parent)
    return next((RunFolder(each) for each in candidates if holds_run(each)), None)


def _config_of(path: Path, content: dict[str, Any], launch: dict[str, Any]) -> dict[str, Any]:
    """Return the content of the experiment file that the run was started with."""
    given = content["given"]
    config = copy.deepcopy(launch.get("sections", {}))
    if not launch:
        slots = content.get("paths", {}).get("slots", 1)
        config = {"searcher": {"name": "single"}, "resources": {"slots_per_trial": slots}}
    if content.get("name"):
        config["name"] = content["name"]
    if given.keys() == _KEYS_OF_A_SEARCH:
        config["hyperparameters"] = given["hyperparameters"]
        config["searcher"] = config["searcher"] | given["searcher"]
        config["reproducibility"] = {"experiment_seed": given["experiment_seed"]}
    else:
        config["hyperparameters"] = as_constants(given)
        is_trial = config.get("searcher", {}).get("name", "single") != "single"
        if is_trial:
            kept = config["searcher"].keys() & {"metric", "smaller_is_better"}
            config["searcher"] = {"name": "single"} | {key: config["searcher"][key] for key in kept}
    is_script = launch.get("is_script", "task" not in config["hyperparameters"])
    if is_script and "entrypoint" not in config:
        raise UserError(
            f"{path} is of your own script, whose command was not stored. Run its experiment file."
        )
    return dict(config)


def _set_up_for_new_folder(config: dict[str, Any], run: RunFolder | None, out: Path | None) -> None:
    """Give a search the seed that it drew, and keep a job off the first run's `output`."""
    if run and "seed" in run.state():
        config["reproducibility"] = {"experiment_seed": run.state()["seed"]}
    job = config["hyperparameters"]
    if "entrypoint" in config or not isinstance(job.get("output"), str):
        return
    name = job.pop("output").rstrip("/").rpartition("/")[2]
    if out and name.endswith(_ROW_FILES) and name not in RUN_ENTRIES:
        job["output"] = str(out / name)


def _working_folder(path: Path, content: dict[str, Any], launch: dict[str, Any]) -> Path:
    """Return the folder that the run was started in.

    If that is unknown or gone, it is the folder that has the most of the job's relative paths: the
    current one, or else one above the run.
    """
    if Path(launch.get("folder", "")).is_absolute() and Path(launch["folder"]).is_dir():
        return Path(launch["folder"])
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text.rpartition(".py:")[0] + ".py" if ".py:" in text else text)
        return text

    map_texts([content["given"], launch.get("sections", {}).get("entrypoint")], note)

    def count_found(folder: Path) -> int:
        return sum(os.path.exists(folder / text) for text in texts if text)  # noqa: PTH110

    return max([Path.cwd(), *path.parent.parents], key=count_found)
