"""Determined's own sections of an experiment file, with the master's rules for them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from determined_llm.config.fields import Section

_AbsolutePath = Annotated[str, Field(pattern="^/")]
_AnyMapping = dict[str, Any] | None


class _ResourcesSection(Section):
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


class _EnvironmentSection(Section):
    image: Any = None
    environment_variables: Any = None
    force_pull_image: bool | None = None
    add_capabilities: list[str] | None = None
    drop_capabilities: list[str] | None = None
    proxy_ports: list[Any] | None = None
    registry_auth: _AnyMapping = None
    pod_spec: _AnyMapping = None
    ports: _AnyMapping = None


class _BindMountSection(Section):
    host_path: _AbsolutePath
    container_path: str
    read_only: bool | None = None
    propagation: str | None = None


class _StorageSection(Section):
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


class _LogPolicySection(Section):
    name: str | None = None
    pattern: str | None = None
    action: Any = None


class _ProfilingSection(Section):
    enabled: bool | None = None
    begin_on_batch: int | None = None
    end_after_batch: int | None = None
    sync_timings: bool | None = None


class _ReproducibilitySection(Section):
    experiment_seed: int | None = Field(default=None, ge=0)


class ExperimentFile(Section):
    """An experiment for Determined 0.38.1, with a determined-llm job under `hyperparameters`."""

    name: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    workspace: str | None = None
    project: str | None = None
    entrypoint: Any = None
    hyperparameters: _AnyMapping = None
    searcher: _AnyMapping = None
    resources: _ResourcesSection | None = None
    environment: _EnvironmentSection | None = None
    bind_mounts: list[_BindMountSection] | None = None
    checkpoint_storage: _StorageSection | None = None
    log_policies: list[_LogPolicySection] | None = None
    profiling: _ProfilingSection | None = None
    reproducibility: _ReproducibilitySection | None = None
    max_restarts: int | None = Field(default=None, ge=0)
    preemption_timeout: int | None = None
    debug: bool | None = None
    checkpoint_policy: Literal["best", "all", "none"] | None = None
    perform_initial_validation: bool | None = None
    records_per_epoch: int | None = None
    scheduling_unit: int | None = Field(default=None, ge=1)
    min_checkpoint_period: _AnyMapping = None
    min_validation_period: _AnyMapping = None
    data: _AnyMapping = None
    data_layer: _AnyMapping = None
    integrations: _AnyMapping = None
    internal: None = None
    optimizations: _AnyMapping = None
    pbs: _AnyMapping = None
    retention_policy: _AnyMapping = None
    security: _AnyMapping = None
    slurm: _AnyMapping = None
    tensorboard_storage: _AnyMapping = None
