"""The master as a client sees it: logging in, and downloading another trial's checkpoint."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from determined.common import api
from determined.errors import CheckpointStateException
from determined.experimental import Determined
from urllib3.util import Retry

from determined_llm.records.listing import build_unless_sound
from determined_llm.runtime import upstream
from determined_llm.utils import files, outages
from determined_llm.utils.errors import first_line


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


def download_checkpoint(uuid: str) -> Path:
    """One download serves every rank of this machine."""
    target = Path(tempfile.gettempdir(), "detllm-checkpoints", uuid)
    target.parent.mkdir(parents=True, exist_ok=True)

    def download() -> None:
        try:
            with files.building_folder(target) as folder:
                connect().get_checkpoint(uuid).download(str(folder))
        except (api.errors.BadRequestException, CheckpointStateException) as error:
            problem = f"Cannot download checkpoint {uuid}: {first_line(error)}"
            raise outages.explain(error, problem, "Check the UUID.") from None

    build_unless_sound(target, download)
    return target
