"""Wraps every use of Determined's private API. tests/test_upstream.py checks for changes to it."""

from pathlib import Path
from typing import Any

from determined import ClusterInfo, core
from determined.common import api, detignore
from determined.common.storage import StorageManager
from determined.experimental import Determined


def experiment_config(info: ClusterInfo) -> dict[str, Any]:
    """Return the config of the trial's experiment, with the master's defaults filled in."""
    return dict(info.trial._config)


def run_id(info: ClusterInfo) -> int:
    """Return the trial's attempt number: 1 at first, and higher after a pause or restart."""
    return int(info.trial._trial_run_id)


def session(context: core.Context) -> api.Session:
    """Return the session through which a Core API context talks to the master."""
    assert context._session is not None
    return context._session


def replace_metrics_sender(context: core.Context, sender: Any) -> None:
    """Make `context.train` hand its metrics to `sender.report`, and not to Determined's queue.

    `core.init` builds its own sender, and has no argument for another.
    """
    context.train._metrics = sender


def mounted_path(storage_manager: StorageManager) -> str:
    """Return this container's path to checkpoint storage that is a mounted folder."""
    return str(storage_manager._base_path)


def client_session(client: Determined) -> api.Session:
    """Return the session through which a client of the SDK talks to the master."""
    return client._session


def client_of(session: api.Session) -> Determined:
    """Return a client of the SDK that talks to the master through `session`."""
    client = Determined._from_session(session)
    # Detached mode reads the address from the client, and `_from_session` leaves it unset.
    client._master = session.master
    return client


def storage_manager(context: core.Context) -> StorageManager:
    """Return the object that copies files to and from the trial's checkpoint storage."""
    return context.checkpoint._storage_manager


def report_checkpoint(
    context: core.Context, name: str, sizes: dict[str, int], metadata: dict[str, Any]
) -> None:
    """Tell the master that the checkpoint with the UUID `name` is stored, with these files."""
    context.checkpoint._report_checkpoint(name, sizes, metadata)


def ignore_rules(root: Path) -> Any:
    """Return the `PathSpec` of what `det` leaves out when it uploads the folder `root`."""
    return detignore._build_detignore_pathspec(root)
