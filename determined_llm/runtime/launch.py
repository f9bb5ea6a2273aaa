"""Reads what the launcher, Determined's or `detllm run`, has told this process.

A trial is one run of a job. It has one process, or "rank", for each slot (a GPU, or a share of a
CPU machine).
"""

import contextlib
import copy
import dataclasses
import json
import os
from typing import Any

from determined_llm.utils.errors import UserError

LOCAL_LAUNCH_VARIABLE = "DETLLM_LOCAL_LAUNCH"
REHEARSAL_VARIABLE = "DETLLM_REHEARSAL"
"""This variable is set during the smoke test of `detllm check`: a short run that need not learn."""

_script_read_hyperparameters = False


@dataclasses.dataclass
class LocalLaunch:
    """What `detllm run` tells the processes that it starts, through an environment variable."""

    folder: str
    """The run folder. The launcher holds its lock."""
    config: dict[str, Any]
    """The experiment config."""
    hparams: dict[str, Any]
    """The hyperparameters of this one trial."""
    track: bool = False
    """Whether the run also shows in a master's Web UI."""
    bracket: int | None = None
    """In an ASHA search, the index of the bracket: the group of trials that this one competes with.
    """

    def export(self) -> None:
        """Put this launch into the environment, for this process and those that it starts."""
        os.environ[LOCAL_LAUNCH_VARIABLE] = json.dumps(dataclasses.asdict(self), default=str)

    @classmethod
    def current(cls) -> "LocalLaunch | None":
        """Return the launch in the environment, or None if `detllm run` did not start us."""
        text = os.environ.get(LOCAL_LAUNCH_VARIABLE)
        return cls(**json.loads(text)) if text else None


def cluster_info() -> Any:
    """Return Determined's `ClusterInfo` if this process is part of a cluster's trial, else None."""
    if LocalLaunch.current():
        return None
    import determined

    info = determined.get_cluster_info()
    # In a notebook or shell on a cluster we behave as on any other single machine.
    return info if info is not None and info.task_type == "TRIAL" else None


def gpus_given() -> int:
    """Return the number of GPUs that a cluster has given this container, or 0 off a cluster."""
    # Determined asserts if its launch script has not detected the GPUs yet.
    with contextlib.suppress(AssertionError):
        info = cluster_info()
        return len(info.gpu_uuids) if info else 0
    return 0


def trial_hyperparameters() -> dict[str, Any]:
    """Return this trial's hyperparameters, or {} outside a trial.

    The package's own code calls this function. Unlike `hyperparameters`, it does not record that
    the user's script has read them.
    """
    if launch := LocalLaunch.current():
        return launch.hparams
    info = cluster_info()
    return copy.deepcopy(info.trial.hparams) if info else {}


def hyperparameters() -> dict[str, Any]:
    """Return this trial's hyperparameters, nested as in the experiment file.

    Outside a trial the result is empty. This function is for a user's script that applies the
    hyperparameters itself. The call is recorded for `script_read_hyperparameters`.
    """
    global _script_read_hyperparameters
    _script_read_hyperparameters = True
    return trial_hyperparameters()


def script_read_hyperparameters() -> bool:
    """Return whether the user's script has called `hyperparameters()` in this process."""
    return _script_read_hyperparameters


@dataclasses.dataclass(frozen=True)
class Ranks:
    """This process's rank and the world size, overall and on its own machine."""

    rank: int = 0
    """This process's number among all of them, from 0."""
    size: int = 1
    """The number of processes."""
    local_rank: int = 0
    """This process's number among those of its machine."""
    local_size: int = 1
    """The number of processes on its machine."""
    node: int = 0
    """The number of its machine, from 0."""
    nodes: int = 1
    """The number of machines."""

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0, which reports metrics and writes the run's files."""
        return self.rank == 0

    @classmethod
    def from_launcher(cls) -> "Ranks":
        """Read the ranks from the environment variables of torchrun or of DeepSpeed's launcher.

        Raise `UserError` if a cluster gave the trial several slots, and only one process runs.
        """

        def variable(*names: str, default: int) -> int:
            return next((int(os.environ[name]) for name in names if name in os.environ), default)

        size = variable("WORLD_SIZE", default=1)
        rank = variable("RANK", default=0)
        # Where two variables are given, the first is torchrun's and the second is DeepSpeed's.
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
