"""Reads and adds to Determined's model registry, where each version of a model is a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from determined import core
from determined.common import api
from determined.common.api import bindings
from determined.experimental import Determined, core_v2

from determined_llm.runtime import upstream
from determined_llm.runtime.cluster import ClusterTrial
from determined_llm.runtime.master import connect
from determined_llm.runtime.trial import Trial
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError, first_line


def registered_checkpoint(name: str, version: int) -> str:
    """Return the UUID of the checkpoint of a model's version. Version -1 is the latest."""
    try:
        found = connect().get_model(name).get_version(version)
    except api.errors.NotFoundException:
        found = None
    if found is None or found.checkpoint is None:
        raise UserError(f"The registry has no such version of {name!r}. See `det model list`.")
    return str(found.checkpoint.uuid)


def registrar(trial: Trial, name: str) -> Callable[[Path], None]:
    """Return a function that registers a folder as the next version of the model `name`.

    A failed login or unmounted checkpoint storage raises `UserError` here, before the caller spends
    time on making the folder. The returned function stores the folder as a checkpoint, and creates
    the model if it is new. Only rank 0 may call `registrar` or the returned function.
    """
    client = connect()
    storage = None if isinstance(trial, ClusterTrial) else _storage(client, trial)

    def store(folder: Path) -> str:
        if isinstance(trial, ClusterTrial):
            return trial.store_result(folder)
        config = core_v2.Config(name=f"export of {name}", checkpoint_storage=storage)
        manual = core.TensorboardMode.MANUAL
        with core_v2.init_context(config=config, client=client, tensorboard_mode=manual) as run:
            return str(run.checkpoint.upload(folder, {"steps_completed": 0}))

    def register(folder: Path) -> None:
        try:
            checkpoint = store(folder)
        except Exception as error:  # Each cloud's client has error classes of its own.
            raise Outage(
                f"Cannot store the export in checkpoint storage: {first_line(error):.300}. Check "
                "its space and access, and run again."
            ) from None
        finally:
            (folder / "metadata.json").unlink(missing_ok=True)  # The upload put it there.
        try:
            model = client.get_model(name)
        except api.errors.NotFoundException:
            model = client.create_model(name)
        version = model.register_version(checkpoint).model_version
        log.info("Registered as registry:%s/%d, checkpoint %s.", name, version, checkpoint)

    return register


def _storage(client: Determined, trial: Trial) -> Any:
    """Return checkpoint storage that this machine can write and the cluster can read."""
    if given := trial.config.get("checkpoint_storage"):
        return given
    try:
        settings = bindings.get_GetMasterConfig(upstream.client_session(client)).config
    except api.errors.ForbiddenException:
        settings = {}
    storage = settings.get("checkpoint_storage") or {}
    if storage.get("type") == "shared_fs" and Path(storage["host_path"]).is_dir():
        return str(Path(storage["host_path"], storage.get("storage_path") or ""))
    raise UserError(
        "hyperparameters.export.registry: this machine does not mount the cluster's checkpoint "
        "storage. Run the export on the cluster, or give its file a `checkpoint_storage`."
    )
