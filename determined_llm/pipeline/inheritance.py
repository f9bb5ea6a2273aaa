"""Works out what a pipeline hands down to its stages, and joins that with a stage's own settings.

The sections in `INHERITED` are handed down. On a cluster, the master (Determined's server) merges
an experiment's file with its config template and with the defaults of its resource pool. The
outcome is the "effective" config.
"""

import copy
from typing import Any

from determined_llm.config.stages import INHERITED

_DEVICES = ("cpu", "cuda", "rocm")
_PER_DEVICE_KEYS = ("image", "environment_variables")
"""The keys of `environment` that take one value, or a mapping with a value for each device."""
_ITEM_NAMES = ("container_path", "proxy_port", "name")
"""The keys that identify a list's item. The master or Docker refuses two items of one name."""
_RETENTION_KEYS = ("save_experiment_best", "save_trial_best", "save_trial_latest")


def with_inherited(own: dict[str, Any], pipeline: dict[str, Any]) -> dict[str, Any]:
    """Return the experiment config `own`, joined with the inherited sections of `pipeline`."""
    config = dict(own)
    for section in INHERITED:
        joined = _join(own.get(section), pipeline.get(section), section)
        if joined is not None:
            config[section] = joined
    return config


def _join(own: Any, inherited: Any, key: str) -> Any:
    """Merge a stage's value of `key` with the pipeline's value.

    Lists are concatenated, and dicts are merged key by key. Otherwise the stage's value wins. If
    the stage names another `type` of checkpoint storage, it inherits only `_RETENTION_KEYS`.
    """
    if own is None:
        return copy.deepcopy(inherited)
    if inherited is None:
        return own
    if key in _PER_DEVICE_KEYS and (isinstance(own, dict) or isinstance(inherited, dict)):
        own = _by_device(own)
        inherited = _by_device(inherited)
    if isinstance(own, list) and isinstance(inherited, list):
        taken = [_name_of(item) for item in own]
        return [item for item in inherited if _name_of(item) not in taken] + own
    if isinstance(own, dict) and isinstance(inherited, dict):
        if own.get("type") not in (None, inherited.get("type")):
            inherited = {name: inherited[name] for name in _RETENTION_KEYS if name in inherited}
        return {name: _join(own.get(name), inherited.get(name), name) for name in inherited | own}
    return own


def _by_device(value: Any) -> dict[str, Any]:
    """Return a value of one of the `_PER_DEVICE_KEYS` as a mapping from devices."""
    if not isinstance(value, dict):
        return {device: copy.deepcopy(value) for device in _DEVICES}
    by_device = dict(value)
    if "gpu" in by_device:  # This is Determined's older name for `cuda`.
        by_device.setdefault("cuda", by_device.pop("gpu"))
    return by_device


def _name_of(item: Any) -> Any:
    """Return what identifies a list's item, such as a mount's path, or else the item itself."""
    if isinstance(item, dict):
        for key in _ITEM_NAMES:
            if item.get(key) is not None:
                return key, item[key]
    return item


def handed_down(
    submitted: dict[str, Any], effective: dict[str, Any], pool_defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return the sections that a pipeline on a cluster hands down to its stages.

    They hold what its file, its template and any `det experiment continue` gave it. The defaults
    of its resource pool are left out: they suit a task without slots, and would displace those of
    a stage's own pool.

    Args:
        submitted: The pipeline's file.
        effective: The pipeline's effective config.
        pool_defaults: The sections that the master gives every task without slots in that pool.
    """
    given = {}
    for section in INHERITED:
        # Skip an empty value, since the master writes "" for an unset workspace or project.
        if value := _without(effective.get(section), pool_defaults.get(section), section):
            given[section] = value
    # Add the file again, as it may name a value that is also the pool's default.
    return with_inherited(given, submitted)


def _without(value: Any, default: Any, key: str) -> Any:
    """Return the part of the value of `key` that is not in `default`, or None if there is none."""
    if value is None or value == default:
        return None
    if isinstance(value, list) and isinstance(default, list):
        return [item for item in value if item not in default] or None
    # Keep a registry's login whole, as the master does not merge its keys.
    if isinstance(value, dict) and isinstance(default, dict) and key != "registry_auth":
        parts = {name: _without(part, default.get(name), name) for name, part in value.items()}
        return {name: part for name, part in parts.items() if part is not None} or None
    return value
