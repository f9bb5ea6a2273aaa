"""Every private name of Determined's that we use. tests/test_upstream.py watches them."""

from pathlib import Path
from typing import Any

from determined import ClusterInfo, core
from determined.common import api, detignore
from determined.common.storage import StorageManager
from determined.experimental import Determined
from urllib3.util import Retry


def experiment_config(info: ClusterInfo) -> dict[str, Any]:
    return dict(info.trial._config)


def run_id(info: ClusterInfo) -> int:
    return int(info.trial._trial_run_id)


def session(context: core.Context) -> api.Session:
    assert context._session is not None
    return context._session


def replace_metrics_sender(context: core.Context, sender: Any) -> None:
    context.train._metrics = sender


def mounted_path(storage_manager: StorageManager) -> str:
    """Where this container sees storage that is a folder."""
    return str(storage_manager._base_path)


def client_session(client: Determined) -> api.Session:
    return client._session


def set_client_retries(client: Determined, retries: Retry) -> None:
    client._session = client._session.with_retry(retries)


def storage_manager(context: core.Context) -> StorageManager:
    return context.checkpoint._storage_manager


def report_checkpoint(
    context: core.Context, name: str, sizes: dict[str, int], metadata: dict[str, Any]
) -> None:
    context.checkpoint._report_checkpoint(name, sizes, metadata)


def ignore_rules(root: Path) -> Any:
    return detignore._build_detignore_pathspec(root)
