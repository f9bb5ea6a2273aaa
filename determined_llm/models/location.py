"""Resolves a job's model to the exact files to read: weights, tokenizer and any adapter.

A Hub name is pinned to one commit, and an adapter to the base model that it was trained on, so that
neither a resume nor a later use silently gets different weights. A "digest" is a hash of file
contents, and a "carried" base is a copy of the base model that is shipped with an adapter.
"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from determined_llm.config.model import ModelConfig
from determined_llm.data.tokens.digests import digest_of, files_digest
from determined_llm.models import hub, originals
from determined_llm.models.names import (
    ADAPTER_CONFIG,
    BASE_FOLDER,
    copy_model,
    is_checkpoint_uuid,
    resolve,
    uploaded_with,
)
from determined_llm.records.damage import refuse_damaged
from determined_llm.records.job_file import ADAPTER_DIGEST, BASE_DIGEST, read_job_file
from determined_llm.records.run_folder import (
    CheckpointRecord,
    without_training_state,
)
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Location:
    """Where the parts of one model are. `locate` makes it."""

    weights: str
    """The base model's Hub name or folder. Empty for a model from scratch."""
    tokenizer: str
    """The tokenizer's Hub name or folder."""
    adapter: Path | None
    """The folder of a LoRA adapter that goes on top of the weights."""
    options: dict[str, Any]
    """The keyword arguments for `from_pretrained` on the weights."""
    quantization: str | None
    """How the weights are quantized on loading: as the job asks, or as the adapter was trained."""
    commits: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each Hub name, the commit that all its files are read from."""

    @property
    def hub_name(self) -> str | None:
        """The weights' name on the Hub, or None if they are local or the model is new."""
        return self.weights if self.weights and not Path(self.weights).is_dir() else None

    def digest(self) -> str:
        """Return a digest of the weights, adapter and tokenizer, or of their Hub commits."""
        return self.digest_function()(self.commits)

    def digest_function(self) -> Callable[[dict[str, str]], str]:
        """Return a function that gives the digest that this model would have with other `commits`.

        The local files are read once, here, so that many commits can be tried cheaply.
        """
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
        """The keyword arguments for `from_pretrained` on the tokenizer."""
        if self.tokenizer == self.weights:
            return self.options
        return self.options | {"revision": self.commits.get(self.tokenizer)}


def locate(model: ModelConfig, resumed_from: Path | None = None) -> Location:
    """Return the `Location` of the model that a job's `model` section names.

    A model in object storage or in a Determined checkpoint is downloaded. For a Hub model, only a
    config file is fetched, to pin the commit.

    `resumed_from` is the checkpoint that training resumes from. Hub names are pinned to the commits
    recorded in that checkpoint, or else in the model's adapter. `UserError` is raised if an
    adapter's original base model is no longer available.
    """
    if resumed_from:
        model = _with_original_base(model, resumed_from)
    location = _locate_unpinned(model)
    asked_for = {location.tokenizer: None, location.weights: location.options["revision"]}
    revisions = {name: each for name, each in asked_for.items() if name and not Path(name).is_dir()}
    trained = resumed_from or location.adapter
    recorded = read_job_file(trained).get("hub_commits", {}) if trained and revisions else {}
    commits = {}
    for name, revision in revisions.items():
        is_base = name == location.weights
        with hub.explaining_load_errors("config" if is_base else "tokenizer", name):
            file = "config.json" if is_base else "tokenizer_config.json"
            commit = hub.find_commit(name, file, revision, recorded.get(name))
        if commit:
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


def _with_original_base(model: ModelConfig, checkpoint: Path) -> ModelConfig:
    """Return `model`, renamed if needed to the base that a resumed LoRA run started from.

    The base's folder holds other weights if the run that produced it has been trained further. The
    name is then replaced by the folder in which the original weights were set aside.
    """
    is_base = originals.base_matcher(checkpoint)
    if not (is_base and (checkpoint / ADAPTER_CONFIG).is_file()):
        return model
    began_with_adapter = read_job_file(checkpoint).get(ADAPTER_DIGEST)
    place = Path(files.read_json(checkpoint / ADAPTER_CONFIG)["base_model_name_or_path"])
    original = None if began_with_adapter else originals.find_original(place, is_base)
    if original in (None, place):
        return model  # If the base has changed, the resume's settings check raises later.
    return model.model_copy(update={"name": str(original)})


def _recover_commits(
    location: Location, current: dict[str, str], revisions: dict[str, Any], checkpoint: Path
) -> dict[str, str]:
    """Return the Hub commits of a checkpoint that recorded only their digest.

    The commits in the local cache are tried first, then all that the Hub lists. If none gives the
    recorded digest, `current` is returned.
    """
    record = CheckpointRecord.read(checkpoint)
    wanted = record.settings.get("base model (digest)") if record else None
    digest = location.digest_function()
    if wanted is None or digest(current) == wanted:
        return current
    known = {name: set(hub.list_cached_commits(name)) for name in current}
    for asks_hub in (False, True):
        if asks_hub:
            for name in known:
                known[name].update(hub.list_commits(name, revisions[name]))
        for choice in itertools.product(*known.values()):
            commits = dict(zip(current, choice, strict=True))
            if digest(commits) == wanted:
                log.info("Going on with the Hub commit that this run began on: %s.", commits)
                return commits
    return current  # No commit matches, so the resume's settings check raises later.


def _locate_unpinned(model: ModelConfig) -> Location:
    """Resolve the model's names and find an adapter's base, without choosing Hub commits."""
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
    # Default to the quantization used in training, whose error the adapter has learned to correct.
    quantization = model.quantization or trained_on.get("quantization")
    return Location(base, tokenizer, Path(found), options, quantization)


def _find_base(adapter: Path, base: str, given: str) -> str:
    """Return the folder or Hub name of the exact base model that the adapter was trained on.

    `base` is the location recorded in the adapter's config, and `given` is the `model.name` of its
    training job. `UserError` is raised if the base's weights have changed and no copy is left.
    """
    is_base = originals.base_matcher(adapter)
    place = Path(base)
    carried = _carried_base(adapter, base, given)
    if is_base and not carried and (original := originals.find_original(place, is_base)):
        refuse_damaged(original)
        return str(original)
    if carried:
        found = _locate_unpinned(ModelConfig(name=str(carried))).weights
    elif place.is_absolute() and not place.is_dir():  # A path on another machine.
        name = place.name if is_checkpoint_uuid(place.name) else given
        found = _locate_unpinned(ModelConfig(name=name)).weights
    else:
        found = base
    if not Path(found).is_dir():
        return found
    refuse_damaged(Path(found))
    # Skip the digest check if there is no digest, or if a carried copy would be checked against an
    # earlier release's digest, which also covers files that the copy lacks.
    if is_base is None or (carried and BASE_DIGEST not in read_job_file(adapter)):
        return found
    if original := originals.find_original(Path(found), is_base):
        return str(original)
    raise UserError(
        f"The adapter in {adapter} was trained on other weights than {found} holds now, so its "
        f"answers would be wrong. Restore that base, put it in the adapter's folder as "
        f"`{BASE_FOLDER}/`, or train the adapter again."
    )


def _carried_base(adapter: Path, base: str, given: str) -> Path | None:
    """Return a base that lies in the adapter's folder, or was uploaded with the adapter's job."""
    if (adapter / BASE_FOLDER).is_dir():
        return adapter / BASE_FOLDER
    return uploaded_with(adapter, given) if Path(base).is_absolute() else None


def carry_base(adapter: Path, copy: Path) -> None:
    """Put an adapter's base model into `copy`, a copy of its folder, so that it works elsewhere.

    Nothing is done for a base on the Hub, or for a model that is no adapter.
    """
    if (adapter / ADAPTER_CONFIG).is_file() and not (copy / BASE_FOLDER).exists():
        base = Path(_locate_unpinned(ModelConfig(name=str(adapter))).weights)
        if base.is_dir():
            copy_model(base, copy / BASE_FOLDER)
