"""Determined's own sections of an experiment file, with the master's rules for them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from determined_llm.config.fields import Section

_AbsolutePath = Annotated[str, Field(pattern="^/")]
_Free = dict[str, Any] | None


class Resources(Section):
    slots_per_trial: int | None = Field(default=None, ge=0)
    resource_pool: str | None = None
    priority: int | None = Field(default=None, ge=1, le=99)
    weight: float | None = None
    max_slots: int | None = None
    is_single_node: bool | None = None
    shm_size: Any = None
    devices: list[Any] | None = None
    agent_label: str | None = None
    native_parallel: bool | None = None
    slots: int | None = None


class Environment(Section):
    image: Any = None
    environment_variables: Any = None
    force_pull_image: bool | None = None
    add_capabilities: list[str] | None = None
    drop_capabilities: list[str] | None = None
    proxy_ports: list[Any] | None = None
    registry_auth: _Free = None
    pod_spec: _Free = None
    ports: _Free = None


class BindMount(Section):
    host_path: _AbsolutePath
    container_path: str
    read_only: bool | None = None
    propagation: str | None = None


class Storage(Section):
    type: Literal["shared_fs", "directory", "s3", "gcs", "azure"] | None = None
    save_experiment_best: int | None = Field(default=None, ge=0)
    save_trial_best: int | None = Field(default=None, ge=0)
    save_trial_latest: int | None = Field(default=None, ge=0)
    host_path: _AbsolutePath | None = None
    storage_path: str | None = None
    container_path: str | None = None
    checkpoint_path: str | None = None
    tensorboard_path: str | None = None
    propagation: str | None = None
    bucket: str | None = None
    prefix: str | None = None
    endpoint_url: str | None = None
    access_key: Any = None
    secret_key: Any = None
    container: str | None = None
    connection_string: Any = None
    account_url: str | None = None
    credential: Any = None


class LogPolicy(Section):
    name: str | None = None
    pattern: str | None = None
    action: Any = None


class Profiling(Section):
    enabled: bool | None = None
    begin_on_batch: int | None = None
    end_after_batch: int | None = None
    sync_timings: bool | None = None


class Reproducibility(Section):
    experiment_seed: int | None = Field(default=None, ge=0)


class ExperimentFile(Section):
    """An experiment for Determined 0.38.1, with a determined-llm job under `hyperparameters`."""

    name: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    workspace: str | None = None
    project: str | None = None
    entrypoint: Any = None
    hyperparameters: _Free = None
    searcher: _Free = None
    resources: Resources | None = None
    environment: Environment | None = None
    bind_mounts: list[BindMount] | None = None
    checkpoint_storage: Storage | None = None
    log_policies: list[LogPolicy] | None = None
    profiling: Profiling | None = None
    reproducibility: Reproducibility | None = None
    max_restarts: int | None = Field(default=None, ge=0)
    preemption_timeout: int | None = None
    debug: bool | None = None
    checkpoint_policy: Literal["best", "all", "none"] | None = None
    perform_initial_validation: bool | None = None
    records_per_epoch: int | None = None
    scheduling_unit: int | None = Field(default=None, ge=1)
    min_checkpoint_period: _Free = None
    min_validation_period: _Free = None
    data: _Free = None
    data_layer: _Free = None
    integrations: _Free = None
    internal: None = None
    optimizations: _Free = None
    pbs: _Free = None
    retention_policy: _Free = None
    security: _Free = None
    slurm: _Free = None
    tensorboard_storage: _Free = None
