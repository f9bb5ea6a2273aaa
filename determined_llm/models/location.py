"""Finds what a model's name stands for: a Hub name, a folder, a URL, a run or a checkpoint."""

import contextlib
import dataclasses
import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.job import ModelConfig
from determined_llm.data.tokens.cache_entries import downloaded
from determined_llm.data.tokens.digests import cache_folder, digest_of, files_digest
from determined_llm.models import hub, originals
from determined_llm.records.job_file import read_job_file
from determined_llm.records.listing import LISTING_FILE, refuse_damaged
from determined_llm.records.run_folder import (
    RECORD_FILE,
    CheckpointRecord,
    RunFolder,
    is_training_state,
    without_training_state,
)
from determined_llm.storage import files, paths
from determined_llm.storage.paths import AnyPath, RemotePath
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ADAPTER_CONFIG = "adapter_config.json"
BASE_FOLDER = "base"
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


@dataclasses.dataclass(frozen=True)
class Location:
    weights: str
    """The base model's Hub name or folder. Empty for a model from scratch."""
    tokenizer: str
    adapter: Path | None
    options: dict[str, Any]
    """For `from_pretrained` on the weights."""
    quantization: str | None
    commits: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each Hub name, the commit that all its files are read from."""

    @property
    def hub_name(self) -> str | None:
        return self.weights if self.weights and not Path(self.weights).is_dir() else None

    def digest(self) -> str:
        """Of the weights and the tokenizer. A Hub name stands for its commit."""
        return self.digest_function()(self.commits)

    def digest_function(self) -> Callable[[dict[str, str]], str]:
        """Read the local files once, and return what gives the digest for any commits."""
        names = [str(name) for name in (self.weights, self.adapter, self.tokenizer) if name]
        local = {
            name: files_digest(sorted(without_training_state(Path(name))))
            for name in dict.fromkeys(names)
            if Path(name).is_dir()
        }

        def digest(commits: dict[str, str]) -> str:
            parts = [local.get(name) or commits.get(name) for name in names]
            return digest_of(list(dict.fromkeys(parts)))

        return digest

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        if self.tokenizer == self.weights:
            return self.options
        return self.options | {"revision": self.commits.get(self.tokenizer)}


def is_on_master(name: str) -> bool:
    return bool(_UUID.fullmatch(name)) or name.startswith(("experiment:", "registry:"))


def checkpoint_behind(name: str) -> str:
    """The UUID that an experiment or a registry version stands for. Other names pass through."""
    if experiment := re.fullmatch(r"experiment:(\d+)", name):
        from determined_llm.runtime.experiments import model_of

        return model_of(int(experiment[1]))
    if registered := re.fullmatch(r"registry:(.+?)(?:/(\d+))?", name):
        from determined_llm.runtime.registry import registered_checkpoint

        return registered_checkpoint(registered[1], int(registered[2] or -1))
    return name


def resolve(name: str) -> str:
    """A name that `from_pretrained` understands. A folder is held to its checksums."""
    found = _follow(name)
    if Path(found).is_dir():
        refuse_damaged(Path(found))
    return found


def _follow(name: str) -> str:
    name = checkpoint_behind(name)
    if _UUID.fullmatch(name):
        from determined_llm.runtime.master import download_checkpoint

        return str(download_checkpoint(name))
    if isinstance(path := paths.path_of(name), RemotePath):
        return str(_download(path))
    if not path.is_dir():
        if name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1 or path.exists():
            raise UserError(f"There is no folder {name}. Name a folder, or a model on the Hub.")
        return name
    run = RunFolder(path)
    if _holds_model(path):
        return str(path.resolve())
    run = run.winner()
    for result in (run.model, path / "tokenizer", path / "export"):
        if result.is_dir():
            return str(result.resolve())
    if run.job.exists():
        raise UserError(f"The run in {name} has not finished. Finish it, or name a checkpoint.")
    return str(path.resolve())


def fetch_without_weights(name: str | None) -> str | None:
    """A copy of a bucket's model that gives its config and tokenizer. Other names pass through."""
    if name and isinstance(place := paths.path_of(name), RemotePath):
        return str(_download(place, with_weights=False))
    return name


def _download(place: RemotePath, with_weights: bool = True) -> Path:
    """A model, tokenizer or checkpoint, or the result in a copy of a run folder."""
    paths.refuse_unfinished(place)
    for folder in (place, place / "model", place / "tokenizer"):
        if _holds_model(folder) or (folder / "tokenizer.json").is_file():
            has_listing = (folder / LISTING_FILE).is_file()
            named = {
                name: path
                for name, path in folder.files(recursive=has_listing).items()
                if has_listing or not is_training_state(name) or name == RECORD_FILE
            }
            if not with_weights:  # By its checksums, the copy would then count as damaged.
                left_out = (*_WEIGHT_ENDINGS, LISTING_FILE, RECORD_FILE)
                named = {name: path for name, path in named.items() if not name.endswith(left_out)}
            return downloaded(folder, named, cache_folder(None))
    raise UserError(f"{place} holds no model or tokenizer. Name the folder with its config.json.")


def _holds_model(folder: AnyPath) -> bool:
    return (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()


def is_tokenizer_alone(name: str) -> bool:
    folder = Path(resolve(name))
    return (folder / "tokenizer.json").is_file() and not _holds_model(folder)


def locate(model: ModelConfig, resumed_from: Path | None = None) -> Location:
    """Hub names lead to the commits that the resumed checkpoint, or an adapter, was trained on."""
    location = _locate_unpinned(_as_begun(model, resumed_from) if resumed_from else model)
    revisions = {location.tokenizer: None, location.weights: location.options["revision"]}
    revisions = {name: each for name, each in revisions.items() if name and not Path(name).is_dir()}
    trained = resumed_from or location.adapter
    recorded = read_job_file(trained).get("hub_commits", {}) if trained and revisions else {}
    commits = {}
    for name, revision in revisions.items():
        is_base = name == location.weights
        with loading("config" if is_base else "tokenizer", name):
            file = "config.json" if is_base else "tokenizer_config.json"
            if commit := hub.find_commit(name, file, revision, recorded.get(name)):
                commits[name] = commit
        if is_base and location.adapter and recorded.get(name, commit) != commit:
            raise UserError(
                f"The adapter in {location.adapter} was trained on commit {recorded[name]} of "
                f"{name}, which is no longer there. Put a copy of it in the adapter's folder as "
                f"`{BASE_FOLDER}/`, or train the adapter again."
            )
    if resumed_from and commits and not recorded:
        commits = _recover_commits(location, commits, revisions, resumed_from)
    revision = commits.get(location.weights, location.options["revision"])
    options = location.options | {"revision": revision}
    return dataclasses.replace(location, options=options, commits=commits)


def _as_begun(model: ModelConfig, checkpoint: Path) -> ModelConfig:
    """A paused adapter goes on with its own base, even if that run has been trained further."""
    is_base = originals.base_test(checkpoint)
    if not (is_base and (checkpoint / ADAPTER_CONFIG).is_file()):
        return model
    began_with_adapter = read_job_file(checkpoint).get(originals.ADAPTER_DIGEST)
    place = Path(files.read_json(checkpoint / ADAPTER_CONFIG)["base_model_name_or_path"])
    original = None if began_with_adapter else originals.find_original(place, is_base)
    if original in (None, place):
        return model  # If it has changed, the resume's own comparison refuses it.
    return model.model_copy(update={"name": str(original)})


def _recover_commits(
    location: Location, current: dict[str, str], revisions: dict[str, Any], checkpoint: Path
) -> dict[str, str]:
    """An older checkpoint holds only a digest of its commits, so try those that there have been."""
    record = CheckpointRecord.read(checkpoint)
    wanted = record.settings.get("base model (digest)") if record else None
    digest = location.digest_function()
    if wanted is None or digest(current) == wanted:
        return current
    known = {name: set(hub.list_cached_commits(name)) for name in current}
    for asks_hub in (False, True):
        for name in known if asks_hub else ():
            known[name].update(hub.list_commits(name, revisions[name]))
        for choice in itertools.product(*known.values()):
            commits = dict(zip(current, choice, strict=True))
            if digest(commits) == wanted:
                log.info("Going on with the Hub commit that this run began on: %s.", commits)
                return commits
    return current  # The resume's own comparison refuses it.


def _locate_unpinned(model: ModelConfig) -> Location:
    found = resolve(model.name) if model.name else ""
    tokenizer = resolve(model.tokenizer) if model.tokenizer else found
    options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    if model.revision and Path(found).is_dir():
        raise UserError("hyperparameters.model.revision: a folder has no revisions. Remove it.")
    if not found or not Path(found, ADAPTER_CONFIG).is_file():
        return Location(found, tokenizer, None, options, model.quantization)
    adapter = files.read_json(Path(found, ADAPTER_CONFIG))
    options["revision"] = adapter.get("revision")
    base = adapter["base_model_name_or_path"]
    trained_on = read_job_file(Path(found)).get("hyperparameters", {}).get("model", {})
    base = _find_base(Path(found), base, trained_on.get("name", base))
    # The adapter has learned to correct its base's rounding too.
    quantization = model.quantization or trained_on.get("quantization")
    return Location(base, tokenizer, Path(found), options, quantization)


def _find_base(adapter: Path, base: str, given: str) -> str:
    """Return the very base that the adapter was trained on.

    `base` is where training found it, and `given` what its job called it.
    """
    is_base, place = originals.base_test(adapter), Path(base)
    carried = _carried_base(adapter, base, given)
    if is_base and not carried and (original := originals.find_original(place, is_base)):
        refuse_damaged(original)
        return str(original)
    if carried:
        found = _locate_unpinned(ModelConfig(name=str(carried))).weights
    elif place.is_absolute() and not place.is_dir():  # It lay there on another machine.
        name = place.name if _UUID.fullmatch(place.name) else given
        found = _locate_unpinned(ModelConfig(name=name)).weights
    else:
        found = base
    if not Path(found).is_dir():
        return found
    refuse_damaged(Path(found))
    # An earlier release's digest also covers files that a carried copy lacks.
    if is_base is None or (carried and originals.BASE_DIGEST not in read_job_file(adapter)):
        return found
    if original := originals.find_original(Path(found), is_base):
        return str(original)
    raise UserError(
        f"The adapter in {adapter} was trained on other weights than {found} holds now, so its "
        f"answers would be wrong. Restore that base, put it in the adapter's folder as "
        f"`{BASE_FOLDER}/`, or train the adapter again."
    )


def _carried_base(adapter: Path, base: str, given: str) -> Path | None:
    """One that lies in the adapter's folder, or was uploaded with the job that trained it."""
    if (adapter / BASE_FOLDER).is_dir():
        return adapter / BASE_FOLDER
    return uploaded_with(adapter, given) if Path(base).is_absolute() else None


def uploaded_with(checkpoint: Path, name: str) -> Path | None:
    """The folder of that name among the files of the experiment that saved the checkpoint."""
    is_relative = not (Path(name).is_absolute() or paths.is_url(name) or is_on_master(name))
    if not (is_relative and _UUID.fullmatch(checkpoint.name)):
        return None
    from determined_llm.runtime import master

    if not master.is_download(checkpoint):
        return None
    uploaded = master.download_upload(master.experiment_of_checkpoint(checkpoint.name)) / name
    return uploaded if uploaded.is_dir() else None


def carry_base(adapter: Path, copy: Path) -> None:
    """Make an adapter's copy usable elsewhere: give it its base, unless that is on the Hub."""
    if (adapter / ADAPTER_CONFIG).is_file() and not (copy / BASE_FOLDER).exists():
        base = Path(_locate_unpinned(ModelConfig(name=str(adapter))).weights)
        if base.is_dir():
            copy_model(base, copy / BASE_FOLDER)


def copy_model(folder: Path, copy: Path) -> None:
    copy.mkdir(parents=True)
    for path in without_training_state(folder):
        if path.name != LISTING_FILE:
            shutil.copyfile(path, copy / path.name)


@contextlib.contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        with hub.refusing_gaps():
            yield
    except (OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        remedy = "Check the name. A private or gated model needs the HF_TOKEN variable."
        if what == "architecture":
            remedy = "Check `model.config` and `model.attention`."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, set `model.trust_remote_code: true`."
        problem = f"Cannot load the {what} of {name}: {first_line(error)}"
        raise outages.explain(error, problem, remedy) from None
