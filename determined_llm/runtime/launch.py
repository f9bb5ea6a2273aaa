"""What the launcher, Determined's or ours, has told this process."""

import contextlib
import copy
import dataclasses
import json
import os
from typing import Any

from determined_llm.utils.errors import UserError

LOCAL_LAUNCH_VARIABLE = "DETLLM_LOCAL_LAUNCH"
REHEARSAL_VARIABLE = "DETLLM_REHEARSAL"
"""Set for a rehearsal, whose few steps need not learn anything."""

_script_read_hyperparameters = False


@dataclasses.dataclass
class LocalLaunch:
    """`detllm run`'s message to its ranks. The launcher holds the run folder's lock."""

    folder: str
    config: dict[str, Any]
    hparams: dict[str, Any]
    track: bool = False
    bracket: int | None = None
    """The trial's bracket, in a search that stops trials early."""

    def export(self) -> None:
        os.environ[LOCAL_LAUNCH_VARIABLE] = json.dumps(dataclasses.asdict(self), default=str)

    @classmethod
    def current(cls) -> "LocalLaunch | None":
        text = os.environ.get(LOCAL_LAUNCH_VARIABLE)
        return cls(**json.loads(text)) if text else None


def cluster_info() -> Any:
    """Determined's description of the trial that this process belongs to, if there is one."""
    if LocalLaunch.current():
        return None
    import determined

    info = determined.get_cluster_info()
    # In a notebook or shell on a cluster we behave as on any other single machine.
    return info if info is not None and info.task_type == "TRIAL" else None


def gpus_given() -> int:
    """To this container, by a cluster."""
    with contextlib.suppress(AssertionError):  # Determined's launch script has not looked yet.
        return len(info.gpu_uuids) if (info := cluster_info()) else 0
    return 0


def trial_hyperparameters() -> dict[str, Any]:
    if launch := LocalLaunch.current():
        return launch.hparams
    info = cluster_info()
    return copy.deepcopy(info.trial.hparams) if info else {}


def hyperparameters() -> dict[str, Any]:
    """This trial's hyperparameters, nested as in the experiment file. Empty outside a trial."""
    global _script_read_hyperparameters
    _script_read_hyperparameters = True
    return trial_hyperparameters()


def script_read_hyperparameters() -> bool:
    return _script_read_hyperparameters


@dataclasses.dataclass(frozen=True)
class Ranks:
    """This process's place among those of the trial."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    nodes: int = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_launcher(cls) -> "Ranks":
        def variable(*names: str, default: int) -> int:
            return next((int(os.environ[name]) for name in names if name in os.environ), default)

        size = variable("WORLD_SIZE", default=1)
        rank = variable("RANK", default=0)
        # torchrun's name comes first, then that of DeepSpeed's launcher.
        ranks = cls(
            rank=rank,
            size=size,
            local_rank=variable("LOCAL_RANK", default=rank),
            local_size=variable("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=size),
            node=variable("GROUP_RANK", "CROSS_RANK", default=0),
            nodes=variable("GROUP_WORLD_SIZE", "CROSS_SIZE", default=1),
        )
        info = cluster_info()
        if info and size == 1 and sum(info.container_slot_counts) > 1:
            raise UserError(
                f"This trial has {sum(info.container_slot_counts)} slots but one process. Begin "
                "`entrypoint` with `python3 -m determined.launch.torch_distributed`."
            )
        return ranks
