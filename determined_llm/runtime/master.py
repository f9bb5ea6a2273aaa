"""The master as a client sees it: logging in, and downloading another trial's checkpoint."""

import tempfile
from pathlib import Path

import filelock
from determined.common import api
from determined.errors import CheckpointStateException
from determined.experimental import Determined

from determined_llm.utils import files
from determined_llm.utils.errors import UserError, first_line


def connect() -> Determined:
    """A client for the master that `det` is set up for."""
    try:
        return Determined()
    except (api.errors.BadRequestException, api.errors.MasterNotFoundException) as error:
        raise UserError(
            f"Cannot log in to the Determined master: {first_line(error)} "
            "Set DET_MASTER to its address, and run `det user login`."
        ) from None


def download_checkpoint(uuid: str) -> Path:
    """One download serves every rank of this machine."""
    target = Path(tempfile.gettempdir(), "detllm-checkpoints", uuid)
    target.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(target.with_suffix(".lock")):
        if not target.is_dir():
            try:
                with files.building_folder(target) as folder:
                    connect().get_checkpoint(uuid).download(str(folder))
            except (api.errors.BadRequestException, CheckpointStateException) as error:
                raise UserError(
                    f"Cannot download checkpoint {uuid}: {first_line(error)} Check the UUID."
                ) from None
    return target
