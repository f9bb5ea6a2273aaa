"""What a stage gets from its pipeline. tests/cluster/test_pipelines.py runs it on a real master."""

import pytest

from determined_llm.config.experiment import load_experiment
from determined_llm.pipeline.cluster import storage_that_keeps_result
from determined_llm.pipeline.inheritance import handed_down, with_inherited
from tests.support import tiny


def mount(host, container):
    return {"host_path": host, "container_path": container}


def test_a_stages_item_replaces_the_pipelines_of_the_same_name():
    pipeline = {
        "bind_mounts": [mount("/a", "/data"), mount("/b", "/cache")],
        "log_policies": [{"name": "refused", "pattern": "a"}],
    }
    own = {
        "bind_mounts": [mount("/c", "/data")],
        "log_policies": [{"name": "refused", "pattern": "b"}],
    }
    joined = with_inherited(own, pipeline)
    assert joined["bind_mounts"] == [mount("/b", "/cache"), mount("/c", "/data")]
    assert joined["log_policies"] == own["log_policies"]


def test_a_list_of_variables_joins_those_for_each_device():
    pipeline = {"environment": {"environment_variables": {"cpu": ["A=1"], "gpu": ["A=2"]}}}
    joined = with_inherited({"environment": {"environment_variables": ["B=1"]}}, pipeline)
    expected = {"cpu": ["A=1", "B=1"], "cuda": ["A=2", "B=1"], "rocm": ["B=1"]}
    assert joined["environment"]["environment_variables"] == expected


def test_another_kind_of_storage_inherits_only_how_many_checkpoints_stay():
    pipeline = {"checkpoint_storage": {"type": "s3", "bucket": "a", "save_trial_latest": 3}}
    own = {"type": "directory", "container_path": "/a"}
    joined = with_inherited({"checkpoint_storage": own}, pipeline)
    assert joined["checkpoint_storage"] == own | {"save_trial_latest": 3}


def test_the_defaults_of_the_drivers_pool_are_not_handed_down():
    pool = {
        "environment": {
            "image": {"cpu": "stock"},
            "pod_spec": {"spec": {"nodeSelector": {"kind": "cpu"}}},
            "registry_auth": {"serveraddress": "a", "username": "pool"},
        },
        "bind_mounts": [mount("/pool", "/pool"), mount("/both", "/both")],
    }
    login = {"serveraddress": "a", "username": "me"}
    effective = {
        "project": "",
        "environment": {
            "image": {"cpu": "stock"},
            "pod_spec": {"spec": {"nodeSelector": {"kind": "cpu"}, "serviceAccountName": "me"}},
            "registry_auth": login,
        },
        "bind_mounts": [mount("/template", "/template"), *pool["bind_mounts"]],
    }
    assert handed_down({"bind_mounts": [mount("/both", "/both")]}, effective, pool) == {
        "environment": {"pod_spec": {"spec": {"serviceAccountName": "me"}}, "registry_auth": login},
        "bind_mounts": [mount("/both", "/both"), mount("/template", "/template")],
    }


@pytest.mark.parametrize(
    ("overrides", "best", "latest"),
    [
        ([], 0, 1),
        (["checkpoint_storage.save_trial_latest=3"], 0, 3),
        (["early_stopping.patience=2"], 1, 1),
        (["entrypoint=python3 own.py"], 1, 1),
        (["early_stopping.patience=2", "searcher.metric=eval_exact_match"], 1, 1_000_000),
    ],
)
def test_the_clean_up_is_told_to_keep_the_checkpoint_that_is_delivered(overrides, best, latest):
    none_kept = "checkpoint_storage={save_trial_best: 0, save_trial_latest: 0}"
    experiment = load_experiment(tiny.ROOT / "const.yaml", [none_kept, *overrides])
    kept = storage_that_keeps_result(experiment)
    assert kept == {"save_trial_best": best, "save_trial_latest": latest}
