"""Finds the exact weights that a run started from, even if their folder has changed since.

Example: run B fine-tunes the model of run A. If A is then trained further, or is a pipeline stage
that runs again, A's old weights are moved to a nearby folder. B's `job.yaml` holds a digest (hash)
of the old weights, by which this module finds them.

The parameter `trained` is always the folder of B's model or checkpoint.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from determined_llm.data.tokens.digests import digest_of, files_digest
from determined_llm.records.job_file import ADAPTER_DIGEST, BASE_DIGEST, read_job_file
from determined_llm.records.run_folder import CheckpointRecord, RunFolder, without_training_state
from determined_llm.storage import files
from determined_llm.utils.console import log

_HASHED_FILES = ("*.safetensors", "*.bin", "config.json", "*.py")
_CONFIGS = ("config.json", "adapter_config.json")
_SET_ASIDE = ("superseded-*/model", "damaged-*/model", "checkpoints/*", "superseded-*/checkpoint-*")

IsBase = Callable[[Path], bool]
"""Says whether a folder holds the weights that are looked for."""


def weights_digest(folder: Path) -> str:
    """Return a hash of a model's weights, `config.json` and code, which is equal for any copy."""
    paths = sorted(without_training_state(folder))
    return files_digest(path for path in paths if any(map(path.match, _HASHED_FILES)))


def digest_matcher(digest: str) -> IsBase:
    """Return a predicate that says whether a folder has this `weights_digest`."""
    return lambda folder: weights_digest(folder) == digest


def base_matcher(trained: Path) -> IsBase | None:
    """Return a predicate that says whether a folder holds the base weights of `trained`.

    Return None if the run recorded no usable digest of local weights, as for a base on the Hub.
    """
    described = read_job_file(trained)
    if digest := described.get(BASE_DIGEST):
        return digest_matcher(digest)
    if described.get("hub_commits") or BASE_DIGEST in described:
        return None
    return _test_from_checkpoint(trained, described.get("hyperparameters", {}).get("model", {}))


def start_matcher(trained: Path) -> IsBase | None:
    """Return a predicate that says whether a folder holds what the run of `trained` began with.

    That is an adapter if the run continued one. Otherwise the result is that of `base_matcher`.
    """
    if digest := read_job_file(trained).get(ADAPTER_DIGEST):
        return digest_matcher(digest)
    return base_matcher(trained)


def digest_in_checkpoint(trained: Path) -> str | None:
    """Return the `Location.digest` of the model that a run began with, if a checkpoint is left."""
    run = RunFolder(trained.parent)
    for checkpoint in [trained, *run.saved_checkpoints().values(), run.cleaned]:
        record = CheckpointRecord.read(checkpoint)
        if record:
            return record.settings.get("base model (digest)")
    return None


def _test_from_checkpoint(trained: Path, model: dict[str, object]) -> IsBase | None:
    """Return `base_matcher`'s predicate for a run whose `job.yaml` has no digest, or None.

    The predicate uses the digest in the run's checkpoints, which covers the whole base folder.
    """
    digest = digest_in_checkpoint(trained)
    if not digest or model.get("tokenizer") or not _began_with_base(trained, model):
        return None  # The digest also covers a tokenizer or adapter, which may be gone.
    return lambda folder: (
        digest == digest_of([files_digest(sorted(without_training_state(folder)))])
    )


def _began_with_base(trained: Path, model: dict[str, object]) -> bool:
    """Whether an adapter's job named the base's own folder or run, and not another adapter."""
    if not (trained / "adapter_config.json").is_file():
        return False
    base = files.read_json(trained / "adapter_config.json")["base_model_name_or_path"]
    named = [part for part in Path(str(model.get("name"))).parts if part not in ("/", "..", "~")]
    return f"/{'/'.join(named)}/" in f"{base}/"


def find_original(place: Path, is_base: IsBase) -> Path | None:
    """Return the folder that satisfies `is_base`: `place` itself, a set-aside copy, or None."""
    for folder in itertools.chain([place], _kept_copies(place)):
        has_model = any((folder / name).is_file() for name in _CONFIGS)
        if has_model and is_base(folder):
            if folder != place:
                log.info("%s has changed, so the original in %s is used.", place, folder)
            return folder
    return None


def _kept_copies(place: Path) -> Iterator[Path]:
    """Yield where earlier contents of `place` may lie, if it is in a run or a pipeline's stage."""
    for run in place.parents[:2]:
        if RunFolder(run).job.is_file():
            for pattern in ("model", *_SET_ASIDE):
                yield from sorted(run.glob(pattern))
    for stage in place.parents:
        if stage.parent.name == "stages":
            for old in sorted(stage.parent.parent.glob(f"superseded/{stage.name}-*")):
                yield old / place.relative_to(stage)
