"""The master as a client sees it: logging in, submitting experiments, and downloading files.

The "master" is Determined's central server, with which the `det` command talks too.
"""

import base64
import contextlib
import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import determined
import filelock
from determined.common import api, constants
from determined.common.api import authentication, bindings, certs
from determined.errors import (
    CheckpointStateException,
    MultipleDownloadsFailed,
    NoDirectStorageAccess,
)
from determined.experimental import Determined
from determined.experimental.client import DownloadMode
from urllib3.util import Retry

from determined_llm.records.damage import find_damage
from determined_llm.runtime import upstream
from determined_llm.storage import files
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, on_one_line
from determined_llm.utils.trees import to_yaml

UPLOAD_LIMIT = constants.MAX_CONTEXT_SIZE
"""Determined accepts this many bytes of files with one experiment."""
_REFUSED_CONFIG = re.compile(
    r"invalid (experiment|resource) configuration|<config>|managed experiments require"
    r"|workspace and project must"
)
"""The master sends these objections with status 500, which otherwise means an outage."""


def _retry_options(times: int) -> dict[str, Any]:
    return {
        "status": times,
        "status_forcelist": sorted(outages.BUSY_STATUSES),
        "raise_on_status": False,  # So that the last reply's status and text reach the user.
        "backoff_factor": 0.5,
    }


def retry_when_busy(times: int) -> None:
    """Make Core API contexts that open later retry up to `times` times if the master is busy.

    By default they retry only lost connections. This function sets the environment variable
    DET_RETRY_CONFIG, unless it is set already.
    """
    options = _retry_options(times) | {"total": 20, "allowed_methods": None}
    os.environ.setdefault("DET_RETRY_CONFIG", json.dumps(options))


def _trial_session() -> api.Session | None:
    """Return a session with the login of the trial whose container this is, or None elsewhere.

    That login acts as the experiment's owner, and lasts as long as the container.
    """
    info = determined.get_cluster_info()
    if info is None or info.task_type != "TRIAL":
        return None
    return authentication.login_from_task(info.master_url, certs.default_load(info.master_url))


def connect() -> Determined:
    """Return a client that is logged in to the trial's master, or to the one that `det` uses."""
    # Prefer the trial's login, since the user's token in a container expires 7 days after the
    # experiment was created.
    return _client(_trial_session() or _user_session())


def _client(session: api.Session) -> Determined:
    return upstream.client_of(session.with_retry(Retry(total=5, **_retry_options(5))))


def _user_session() -> api.Session:
    try:
        client = outages.retry(Determined)
    except api.errors.BadRequestException as error:
        raise outages.explain(
            error,
            f"Cannot log in to the Determined master: {first_line(error)}",
            "Set DET_MASTER to its address, and run `det user login`.",
        ) from None
    return upstream.client_session(client)


def link_to(experiment: int) -> str:
    """Return the URL of the experiment's page in the Web UI."""
    return f"{upstream.client_session(connect()).master}/det/experiments/{experiment}"


def masters_objection(config: dict[str, object], project: int | None = None) -> str | None:
    """Return why the master would refuse this experiment config, or None. Nothing is created.

    `project` is the id of the project that it would go into.
    """
    request = bindings.v1CreateExperimentRequest(
        config=to_yaml(config), projectId=project, validateOnly=True
    )
    try:
        bindings.post_CreateExperiment(upstream.client_session(connect()), body=request)
    except api.errors.BadRequestException as error:
        if outages.find_outage(error) and not _REFUSED_CONFIG.match(str(error)):
            raise outages.explain(error, "The master did not check the file.") from None
        return on_one_line(error)
    return None


def submit(config: dict[str, object], folder: Path, project: int | None = None) -> int:
    """Create an experiment that runs from the files of `folder`, and return its id.

    `project` is the id of the project that it goes into.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        # Pass the config as JSON. The SDK's YAML leaves the string "no" unquoted, and the master
        # reads that as false.
        file = Path(scratch, "config.json")
        file.write_text(json.dumps(config, default=str, ensure_ascii=False), encoding="utf-8")
        try:
            return int(connect().create_experiment(file, folder, project_id=project).id)
        except api.errors.BadRequestException as error:
            problem = f"The master did not take the experiment: {on_one_line(error)}"
            if not _REFUSED_CONFIG.match(str(error)):
                raise outages.explain(error, problem) from None
    raise UserError(problem)


def _downloads() -> Path:
    # Each user has their own, as the first user's folder would be closed to the others.
    return Path(tempfile.gettempdir(), f"detllm-checkpoints-{os.getuid()}")


def is_download(folder: Path) -> bool:
    """Return whether `download_checkpoint` or `download_experiment_files` made this folder."""
    return folder.parent.resolve() == _downloads().resolve()


def _download_once(name: str, fill: Callable[[Path], None]) -> Path:
    """Return the cache folder `name`, and call `fill` to write it if it is missing or damaged.

    If several processes on this machine need the folder, one downloads while the others wait.
    """
    target = _downloads() / name
    if target.is_dir() and not find_damage(target):
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    # Wait without a timeout, as a download may be slow. The lock is released if its holder dies.
    with filelock.FileLock(target.with_suffix(".lock")):
        if target.is_dir() and (damage := find_damage(target)):
            log.warning("The cache entry %s is damaged: %s. It is made again.", target, damage)
            files.remove_folder(target)
        if not target.is_dir():
            with files.building_folder(target) as folder:
                fill(folder)
    return target


def download_checkpoint(uuid: str) -> Path:
    """Return a folder with a checkpoint's files, cached for all processes on this machine."""
    return _download_once(uuid, lambda folder: copy_checkpoint(uuid, folder))


def copy_checkpoint(uuid: str, folder: Path) -> None:
    """Download a checkpoint into `folder`, through the master if its storage is unreachable."""
    try:
        if _trial_session():
            _copy_checkpoint_in_trial(uuid, folder)
        else:
            connect().get_checkpoint(uuid).download(str(folder))
    except (api.errors.BadRequestException, CheckpointStateException) as error:
        problem = f"Cannot download checkpoint {uuid}: {first_line(error)}"
        raise outages.explain(error, problem, "Check the UUID.") from None
    except (MultipleDownloadsFailed, NoDirectStorageAccess):
        raise UserError(
            f"Cannot download checkpoint {uuid}, from its storage or through the master. Mount "
            "the storage, or set its credentials."
        ) from None


def _copy_checkpoint_in_trial(uuid: str, folder: Path) -> None:
    """Download a checkpoint from its storage, or else through the master with the user's token.

    The master's route for a checkpoint's files is the only one that refuses a trial's own login.
    """
    with contextlib.suppress(NoDirectStorageAccess, FileNotFoundError):
        connect().get_checkpoint(uuid).download(str(folder), DownloadMode.DIRECT)
        return
    try:
        checkpoint = _client(_user_session()).get_checkpoint(uuid)
    except api.errors.UnauthenticatedException:
        raise UserError(
            f"Cannot download checkpoint {uuid}: this container does not reach its storage, and "
            "the master sends files only in an experiment's first 7 days. Mount the storage, or "
            "renew the login with `det experiment continue`."
        ) from None
    checkpoint.download(str(folder))


def experiment_of_checkpoint(uuid: str) -> int:
    """Return the id of the experiment that saved a checkpoint, or 0 if none did."""
    session = upstream.client_session(connect())
    training = bindings.get_GetCheckpoint(session, checkpointUuid=uuid).checkpoint.training
    return int(training.experimentId or 0)


def download_experiment_files(experiment: int) -> Path:
    """Return a folder with the files that were uploaded when the experiment was created."""
    session = upstream.client_session(connect())

    def fill(folder: Path) -> None:
        packed = bindings.get_GetModelDef(session, experimentId=experiment).b64Tgz
        _unpack(base64.b64decode(packed), folder)

    return _download_once(f"{bindings.get_GetMaster(session).clusterId}-{experiment}", fill)


def _unpack(packed: bytes, folder: Path) -> None:
    """Write the files and folders of an experiment's upload into `folder`.

    `extractall(filter="data")` would do this, but Debian 12's Python 3.11.2 lacks that argument.
    """
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            target = (folder / member.name).resolve()
            is_inside = target.is_relative_to(folder.resolve())
            if not is_inside or not (member.isfile() or member.isdir()):
                raise UserError(
                    f"The experiment's upload holds {member.name}, which is no plain file or "
                    "folder within it. Create the experiment again with `det experiment create`."
                )
            content = archive.extractfile(member)
            if content is None:
                target.mkdir(parents=True, exist_ok=True)
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content.read())
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
