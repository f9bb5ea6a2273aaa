"""Resolves the name that a user gives a model to a local folder or a Hugging Face Hub name.

A name may be a Hub name, a model's folder, a run folder (the output folder of a job), a URL in
object storage, or a reference that the Determined master resolves: a checkpoint's UUID,
`experiment:ID` or `registry:MODEL`. Remote models are downloaded to the cache, except for Hub
models, which transformers downloads itself.

An "export" is the result of `task: export`, a model that was converted for use elsewhere. A
folder's "listing" is its `LISTING_FILE`, which names the files that we wrote, with their checksums.
"""

import re
import shutil
from pathlib import Path

from determined_llm.records.damage import refuse_damaged
from determined_llm.records.run_folder import (
    RECORD_FILE,
    RunFolder,
    is_training_state,
    without_training_state,
)
from determined_llm.storage.interface import StoredPath
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.storage.paths import is_url, path_of
from determined_llm.utils.errors import UserError

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ADAPTER_CONFIG = "adapter_config.json"
BASE_FOLDER = "base"
"""The folder inside an adapter's folder in which it may carry a copy of its base model."""
_LATEST_VERSION = -1  # The model registry takes this number for a model's newest version.
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


def is_checkpoint_uuid(name: str) -> bool:
    """Return whether the name has the form of a Determined checkpoint's UUID."""
    return bool(_UUID.fullmatch(name))


def is_on_master(name: str) -> bool:
    """Return whether only a Determined master can say what the name stands for."""
    return is_checkpoint_uuid(name) or name.startswith(("experiment:", "registry:"))


def checkpoint_behind(name: str) -> str:
    """Ask the master for the checkpoint UUID behind `experiment:ID` or `registry:MODEL/VERSION`.

    If the experiment is an export that was not stored as a checkpoint, its path is returned
    instead. Any other name is returned unchanged.
    """
    if experiment := re.fullmatch(r"experiment:(\d+)", name):
        from determined_llm.runtime.experiments import model_of

        return model_of(int(experiment[1]))
    if registered := re.fullmatch(r"registry:(.+?)(?:/(\d+))?", name):
        from determined_llm.runtime.registry import registered_checkpoint

        return registered_checkpoint(registered[1], int(registered[2] or _LATEST_VERSION))
    return name


def resolve(name: str) -> str:
    """Return the local folder or Hub name to pass to `from_pretrained` for this name.

    A run folder resolves to the model, tokenizer or export that the run produced. The folder of a
    hyperparameter search resolves to its best trial's result. An error is raised if a local path
    does not exist, the run has not finished, or the files do not match their stored checksums.
    """
    found = _follow(name)
    if Path(found).is_dir():
        refuse_damaged(Path(found))
    return found


def _follow(name: str) -> str:
    name = checkpoint_behind(name)
    if is_checkpoint_uuid(name):
        from determined_llm.runtime.master import download_checkpoint

        return str(download_checkpoint(name))
    place = path_of(name)
    path = place.on_disk
    if path is None:
        return str(_download(place))
    if not path.is_dir():
        if name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1 or path.exists():
            raise UserError(f"There is no folder {name}. Name a folder, or a model on the Hub.")
        return name
    if _holds_model(path):
        return str(path.resolve())
    # `winner()` returns a finished search's best trial. An ordinary run returns itself.
    run = RunFolder(path).winner()
    for result in (run.model, path / "tokenizer", path / "export"):
        if result.is_dir():
            return str(result.resolve())
    if run.job.exists():
        raise UserError(f"The run in {name} has not finished. Finish it, or name a checkpoint.")
    return str(path.resolve())


def fetch_without_weights(name: str | None) -> str | None:
    """Download all but the weights of a model in object storage, and return the copy's path.

    Any other name is returned as it is.
    """
    if name and path_of(name).on_disk is None:
        return str(_download(path_of(name), with_weights=False))
    return name


def _download(place: StoredPath, with_weights: bool = True) -> Path:
    """Copy a model, tokenizer or checkpoint, or a run folder's result, into the cache."""
    # These import pyarrow, which the quick check of a path can do without.
    from determined_llm.data.tokens.cache_entries import downloaded
    from determined_llm.data.tokens.digests import cache_folder

    place.refuse_unfinished()
    for folder in (place, place / "model", place / "tokenizer"):
        if _holds_model(folder) or (folder / "tokenizer.json").is_file():
            has_listing = (folder / LISTING_FILE).is_file()
            # A folder with a listing is a finished result, and is taken whole, with subfolders.
            named = dict(folder.files(recursive=has_listing))
            if not has_listing:
                # The folder may be a checkpoint. Skip what only a resume needs, such as the
                # optimizer's state, but keep `RECORD_FILE`, which holds the checksums.
                named = {
                    name: path
                    for name, path in named.items()
                    if name == RECORD_FILE or not is_training_state(name)
                }
            if not with_weights:
                # Also skip the files with checksums, or the partial copy would count as damaged.
                left_out = (*_WEIGHT_ENDINGS, LISTING_FILE, RECORD_FILE)
                named = {name: path for name, path in named.items() if not name.endswith(left_out)}
            return downloaded(folder, named, cache_folder(None))
    raise UserError(f"{place} holds no model or tokenizer. Name the folder with its config.json.")


def _holds_model(folder: Path | StoredPath) -> bool:
    return (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()


def is_tokenizer_alone(name: str) -> bool:
    """Return whether the name stands for a folder that has a tokenizer and no model."""
    folder = Path(resolve(name))
    return (folder / "tokenizer.json").is_file() and not _holds_model(folder)


def uploaded_with(checkpoint: Path, name: str) -> Path | None:
    """Find the folder `name` among the files that were uploaded with a checkpoint's experiment.

    A job on a cluster names its model by a path within its upload. Return a downloaded copy of that
    folder, or None if `checkpoint` did not come from a master or the upload has no such folder.
    """
    is_relative = not (Path(name).is_absolute() or is_url(name) or is_on_master(name))
    if not (is_relative and is_checkpoint_uuid(checkpoint.name)):
        return None
    from determined_llm.runtime import master

    if not master.is_download(checkpoint):
        return None
    uploaded = (
        master.download_experiment_files(master.experiment_of_checkpoint(checkpoint.name)) / name
    )
    return uploaded if uploaded.is_dir() else None


def copy_model(folder: Path, copy: Path) -> None:
    """Copy a model and tokenizer to the new folder `copy`, without optimizer and trainer state."""
    copy.mkdir(parents=True)
    for path in without_training_state(folder):
        if path.name != LISTING_FILE:
            shutil.copyfile(path, copy / path.name)
