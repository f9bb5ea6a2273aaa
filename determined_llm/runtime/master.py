"""The master as a client sees it: logging in, and downloading another trial's checkpoint."""

import base64
import io
import json
import os
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from determined.common import api
from determined.common.api import bindings
from determined.errors import (
    CheckpointStateException,
    MultipleDownloadsFailed,
    NoDirectStorageAccess,
)
from determined.experimental import Determined
from urllib3.util import Retry

from determined_llm.records.listing import build_unless_sound
from determined_llm.runtime import upstream
from determined_llm.storage import files
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError, first_line


def _retry_options(times: int) -> dict[str, Any]:
    return {
        "status": times,
        "status_forcelist": sorted(outages.BUSY_STATUSES),
        "raise_on_status": False,  # So that the last reply's status and text reach the user.
        "backoff_factor": 0.5,
    }


def retry_when_busy(times: int) -> None:
    """For a Core API context that opens next. By itself it retries lost connections only."""
    options = _retry_options(times) | {"total": 20, "allowed_methods": None}
    os.environ.setdefault("DET_RETRY_CONFIG", json.dumps(options))


def connect() -> Determined:
    """A client for the master that `det` is set up for."""
    try:
        client = outages.retry(Determined)
    except api.errors.BadRequestException as error:
        raise outages.explain(
            error,
            f"Cannot log in to the Determined master: {first_line(error)}",
            "Set DET_MASTER to its address, and run `det user login`.",
        ) from None
    upstream.set_client_retries(client, Retry(total=5, **_retry_options(5)))
    return client


def link_to(experiment: int) -> str:
    return f"{upstream.client_session(connect()).master}/det/experiments/{experiment}"


def _downloads() -> Path:
    return Path(tempfile.gettempdir(), "detllm-checkpoints")


def is_download(folder: Path) -> bool:
    return folder.parent.resolve() == _downloads().resolve()


def _download_once(name: str, fill: Callable[[Path], None]) -> Path:
    """One download serves every rank of this machine."""
    target = _downloads() / name
    target.parent.mkdir(parents=True, exist_ok=True)

    def download() -> None:
        with files.building_folder(target) as folder:
            fill(folder)

    build_unless_sound(target, download)
    return target


def download_checkpoint(uuid: str) -> Path:
    return _download_once(uuid, lambda folder: copy_checkpoint(uuid, folder))


def copy_checkpoint(uuid: str, folder: Path) -> None:
    """From the storage, or through the master if this machine cannot reach that."""
    try:
        connect().get_checkpoint(uuid).download(str(folder))
    except (api.errors.BadRequestException, CheckpointStateException) as error:
        problem = f"Cannot download checkpoint {uuid}: {first_line(error)}"
        raise outages.explain(error, problem, "Check the UUID.") from None
    except (MultipleDownloadsFailed, NoDirectStorageAccess):
        raise UserError(
            f"Cannot download checkpoint {uuid}, from its storage or through the master. Mount "
            "the storage, or set its credentials."
        ) from None


def experiment_of_checkpoint(uuid: str) -> int:
    session = upstream.client_session(connect())
    training = bindings.get_GetCheckpoint(session, checkpointUuid=uuid).checkpoint.training
    return int(training.experimentId or 0)


def download_upload(experiment: int) -> Path:
    """The files that an experiment was created with."""
    session = upstream.client_session(connect())

    def fill(folder: Path) -> None:
        packed = bindings.get_GetModelDef(session, experimentId=experiment).b64Tgz
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(packed))) as archive:
            archive.extractall(folder, filter="data")

    return _download_once(f"{bindings.get_GetMaster(session).clusterId}-{experiment}", fill)
