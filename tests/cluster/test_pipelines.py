"""Pipelines and their results, with the same expectations of the stand-in master and a real one."""

import copy
import json
import random
import shutil
import subprocess
import time

import pytest
from determined.common.experimental.checkpoint import Checkpoint
from determined.errors import NoDirectStorageAccess
from transformers import AutoModelForCausalLM

from determined_llm.runtime.detignore import uploaded_files
from determined_llm.utils.trees import parse_yaml, read_yaml, to_yaml
from tests.cluster import throwaway
from tests.cluster.client import Experiment, Gate
from tests.pipeline import shrunk
from tests.support import tiny
from tests.support.processes import detllm, until
from tests.support.walks import follow
from tests.tasks.test_infer import read


def submit(cluster, config, template=None):
    (cluster.shared / "pipeline.yaml").write_text(to_yaml(config))
    return cluster.create(cluster.shared / "pipeline.yaml", template=template)


def stages_of(cluster, config):
    """The name and the experiment of each stage that was ever created, oldest first."""
    listed = cluster.get("experiments", labels=f"pipeline-{config['name']}", limit=-1)[
        "experiments"
    ]
    return [
        (each["name"].partition("/")[2], Experiment(cluster, each["id"]))
        for each in sorted(listed, key=lambda each: each["id"])
        if "/" in each["name"]
    ]


def without_the_mount():
    def refuse(*_):
        raise NoDirectStorageAccess

    Checkpoint._download_direct = refuse


def on_a_laptop(cluster, folder, *arguments):
    """With a temporary folder of its own, so that no earlier download serves."""
    variables = cluster.variables | {"TMPDIR": str(folder)}
    return detllm(*arguments, env=variables, cwd=folder, before=without_the_mount)


def release(cluster, name, searches=False):
    return shrunk.recipe("release", cluster.context, "tiny", searches) | {"name": name}


def test_a_gate_and_a_second_submission(cluster, tmp_path):
    config = release(cluster, "gated")
    del config["hyperparameters"]["stages"][-1]
    shrunk.stage(config, "score")["require"] = {"perplexity": {"max": 2}}
    stopped = submit(cluster, config).wait("ERROR")
    assert stopped.trial["restarts"] == 0
    (_, tune), (_, score) = stages_of(cluster, config)
    assert "Stage score did not meet its `require`: perplexity is " in stopped.log()
    assert f"experiment {score.id} in the Web UI. Not run: publish." in stopped.log()

    shrunk.stage(config, "score")["require"] = {"perplexity": {"max": 1000}}
    driver = submit(cluster, config).wait()
    assert [name for name, _ in stages_of(cluster, config)] == ["tune", "score", "publish"]
    assert driver.metrics("validation")[-1][1]["stages"] == 3

    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    assert "3 of 3 stages have finished" in (tmp_path / "all/report.html").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "all/publish")
    tiny.assert_same_weights(tmp_path / "all/tune/base", cluster.context / "tiny")
    scored = ("evaluate", "--model", "all/tune", "--data", cluster.context / "test.jsonl", "--json")
    stored = json.loads((tmp_path / "all/score/scores.json").read_text())["perplexity"]
    here = json.loads(detllm(*scored, cwd=tmp_path).ok().stdout)["perplexity"]
    assert here == pytest.approx(stored, rel=1e-5)
    for experiment, phrase in ((tune, "eval_loss"), (score, "Scores of"), (driver, "<svg")):
        page = on_a_laptop(cluster, tmp_path, "report", f"experiment:{experiment.id}").ok().stdout
        assert phrase in (tmp_path / page.strip()).read_text()

    # This job's upload has no base for the adapter. That came with the pipeline.
    shutil.copy(cluster.context / "test.jsonl", tmp_path)
    rows = ("--input", tmp_path / "test.jsonl", "--output", "answers.csv", "--max-new-tokens", 2)
    model = ("--model", f"experiment:{tune.id}")
    link = on_a_laptop(cluster, tmp_path, "infer", *model, *rows, "--cluster").ok().stdout.strip()
    assert link.startswith(f"{cluster.url}/det/experiments/")
    answers = Experiment(cluster, int(link.rpartition("/")[2])).wait()
    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{answers.id}", "--to", "rows").ok()
    assert [path.name for path in (tmp_path / "rows").iterdir()] == ["answers.csv"]


@pytest.mark.long
def test_raw_rows_become_a_release(cluster, tmp_path):
    config = shrunk.raw_to_release(cluster.context, "tiny")
    # Write the key `n` by itself, as users do. A real master reads it as false.
    changes = shrunk.stage(config, "teach")["set"]
    recipe = read_yaml(tiny.ROOT / "experiments/rejection_sampling.yaml")["hyperparameters"]
    changes["generation"] = recipe["generation"] | {"n": changes.pop("generation.n")}
    driver = submit(cluster, config).wait()
    metrics = driver.metrics("validation")[-1][1]
    assert (metrics["stages"], metrics["clean/dropped"], metrics["teach/outputs"]) == (5, 4, 10)

    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    fetched = sorted(path.name for path in (tmp_path / "all/teach").iterdir())
    assert fetched == ["curated.dropped.jsonl", "curated.jsonl", "curated.report.html"]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "all/publish")
    teach = dict(stages_of(cluster, config))["teach"]
    page = on_a_laptop(cluster, tmp_path, "report", f"experiment:{teach.id}").ok().stdout
    assert "Dropped: low reward" in (tmp_path / page.strip()).read_text()
    submit(cluster, config).wait()
    assert len(stages_of(cluster, config)) == 5


@pytest.mark.long
def test_curate_is_submitted_with_its_files_and_fetched(cluster, tmp_path):
    rows = tiny.rows(4)
    tiny.write_jsonl(tmp_path / "raw.jsonl", [*rows, rows[0]])
    tiny.write_jsonl(tmp_path / "test.jsonl", rows[1:2])
    (tmp_path / "own.py").write_text("def keep(row): return row['prompt'][0] != '2'")
    flags = ("--input", "raw.jsonl", "--exclude", "test.jsonl", "--filter", "own.py:keep")
    link = on_a_laptop(cluster, tmp_path, "curate", *flags, "--cluster").ok().stdout.strip()
    job = Experiment(cluster, int(link.rpartition("/")[2])).wait()
    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{job.id}", "--to", "rows").ok()
    assert read(tmp_path / "rows/curated.jsonl") == [rows[0], rows[3]]
    dropped = read(tmp_path / "rows/curated.dropped.jsonl")
    assert [line["reason"] for line in dropped] == ["leak", "filtered", "copy"]


@pytest.mark.long
def test_pausing_and_cancelling_reach_the_stage(cluster):
    shutil.copy(cluster.tiny_file(), cluster.context / "stage.yaml")
    config = release(cluster, "steered")
    config["hyperparameters"]["stages"] = [{"name": "tune", "config": "stage.yaml"}]
    first, second = Gate(cluster, 3), Gate(cluster, 6)
    driver = submit(cluster, config)
    first.wait()
    ((_, stage),) = stages_of(cluster, config)

    def steer(action, gate, state):
        cluster.det("experiment", action, driver.id)
        until(lambda: stage.state == state, 60, pause=0.3)
        time.sleep(1)  # For the signal to reach the task within the held step.
        gate.open()
        for experiment in (stage, driver):
            experiment.wait_until_stopped()

    steer("pause", first, "PAUSED")
    cluster.det("experiment", "activate", driver.id)
    second.wait()
    steer("cancel", second, "STOPPING_CANCELED")
    for experiment in (stage, driver):
        experiment.wait("CANCELED")

    submit(cluster, config).wait()
    assert len(stages_of(cluster, config)) == 1
    assert [step for step, _ in stage.curve()] == list(range(1, 9))
    assert stage.resumes() == [3, 6]


def tune_and_publish(cluster, name):
    config = release(cluster, name)
    tune, _, publish, _ = config["hyperparameters"]["stages"]
    del publish["after"]
    config["hyperparameters"]["stages"] = [tune, publish]
    return config


def in_the_database(statement):
    """Runs SQL in the throwaway master's database, and returns what it prints."""
    psql = [throwaway._postgres_program("psql"), "-h", "127.0.0.1", "-p", "5432", "-U", "postgres"]
    return subprocess.check_output([*psql, "-XAtc", statement], text=True).strip()


@pytest.mark.cluster
def test_jobs_keep_their_login_once_the_users_token_has_expired(throwaway_cluster):
    """The master gives each experiment a token for 7 days. Here each one expires at once."""
    cluster = throwaway_cluster
    last = in_the_database("SELECT max(id) FROM user_sessions")
    config = tune_and_publish(cluster, "aged") | {"max_restarts": 0}
    shrunk.stage(config, "publish")["set"]["export.registry"] = "aged"
    driver = submit(cluster, config)
    expired = set()

    def expire_until_ended():
        update = "UPDATE user_sessions SET expiry = now() - interval '2 days'"
        expired.update(in_the_database(f"{update} WHERE id > {last} RETURNING id").split("\n")[:-1])
        return driver.state in ("COMPLETED", "ERROR", "CANCELED")

    until(expire_until_ended, 850, pause=1)
    driver.wait()
    assert len(expired) >= 3  # The driver has one, and so has each stage.
    assert len(cluster.get("models/aged/versions")["modelVersions"]) == 1


@pytest.mark.cluster
def test_stages_get_the_template_and_their_model_outlasts_its_clean_up(real_cluster):
    cluster = real_cluster
    (cluster.shared / "mounted").mkdir()
    config = tune_and_publish(cluster, "templated")
    del config["environment"]["image"]
    shutil.copy(cluster.context / "rows.jsonl", cluster.shared / "mounted")
    shrunk.stage(config, "tune")["set"] |= {
        "data": {"train": "/opt/mounted/rows.jsonl", "max_length": 96},
        "environment.image": None,
    }
    mount = {"host_path": str(cluster.shared / "mounted"), "container_path": "/opt/mounted"}
    template = {
        "bind_mounts": [mount],
        "environment": {"environment_variables": ["FROM_TEMPLATE=1"]},
        "checkpoint_storage": {"save_trial_best": 0, "save_trial_latest": 0},
    }
    submit(cluster, config, template).wait()

    (_, tune), (_, publish) = stages_of(cluster, config)
    for stage in (tune, publish):
        variables = stage.details["config"]["environment"]["environment_variables"]
        assert {"FROM_TEMPLATE=1", "PIP_BREAK_SYSTEM_PACKAGES=1"} <= set(variables["cuda"])
    # The driver has the master's default image, which is left for the stage's own pool to give.
    assert not parse_yaml(tune.details["originalConfig"], "tune")["environment"]["image"]
    until(lambda: not publish.checkpoints(), 120, pause=0.5)  # No stage needs this one.
    assert list(tune.checkpoints()) == [2]


@pytest.mark.cluster
def test_the_master_judges_a_stages_unknown_key_before_any_stage_runs(real_cluster):
    config = tune_and_publish(real_cluster, "misspelt")
    shrunk.stage(config, "publish")["set"]["resources.slots_per_trail"] = 1
    log = submit(real_cluster, config).wait("ERROR").log()
    assert "Stage publish: The master refuses it" in log
    assert "Did you mean `slots_per_trial`?" in log
    assert stages_of(real_cluster, config) == []


@pytest.mark.cluster
def test_a_search_hands_on_its_winner(real_cluster, tmp_path):
    config = gridded(real_cluster, "searched")
    del config["hyperparameters"]["stages"][2:]
    driver = submit(real_cluster, config).wait()

    (_, tune), (_, score) = stages_of(real_cluster, config)
    trials = real_cluster.get(f"experiments/{tune.id}/trials")["trials"]
    best = min(trials, key=lambda t: t["latestValidation"]["metrics"]["avgMetrics"]["eval_loss"])
    rate = best["hparams"]["training"]["learning_rate"]
    checkpoints = driver.checkpoints()
    stored = real_cluster.get(f"checkpoints/{checkpoints[max(checkpoints)]}")["checkpoint"]
    record = stored["metadata"]["stages"][0]
    assert len(trials) == 2 and list(record["winning_values"].values()) == [rate]
    assert score.trial["hparams"]["model"]["name"] == record["result"]

    on_a_laptop(real_cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    assert read_yaml(tmp_path / "all/tune/job.yaml")["given"]["training"]["learning_rate"] == rate


@pytest.mark.cluster
def test_a_new_language(real_cluster, tmp_path):
    config = shrunk.recipe("thai", real_cluster.context, "tiny")
    driver = submit(real_cluster, config).wait()
    on_a_laptop(real_cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    assert (tmp_path / "all/prepare/prepared.json").is_file()
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "all/publish")
    assert model.config.vocab_size > 320


def gridded(cluster, name):
    """The master's draws vary, so the search is a grid."""
    config = release(cluster, name, searches=True)
    tune = shrunk.stage(config, "tune")
    tune["set"] = {k: v for k, v in tune["set"].items() if not k.startswith("searcher")} | {
        "searcher": {"name": "grid", "metric": "eval_loss"},
        "lora.r": 4,
        "training.learning_rate.count": 2,
    }
    return config


def kill_until_finished(cluster, driver, rng, most):
    """Returns the number of kills. Without a limit, a slow driver would use up its restarts."""
    kills = 0
    while driver.state != "COMPLETED" and kills < most:
        until(lambda n=kills: driver.log().count("detllm: Stage tune") > n, 300, pause=0.5)
        time.sleep(rng.uniform(0, 3))
        for agent in cluster.agents:
            agent.kill_tasks(of_experiment=driver.id)
        until(lambda n=kills: driver.trial["restarts"] > n or driver.state == "COMPLETED")
        kills = driver.trial["restarts"]
    driver.wait()
    return kills


@pytest.mark.cluster
@pytest.mark.timeout(1800)
def test_ten_kills_of_the_driver_create_no_stage_twice(throwaway_cluster, tmp_path):
    cluster, rng, kills = throwaway_cluster, random.Random(0), 0
    while kills < 10:  # The stages go on while the driver is down, so one pipeline may not last.
        config = gridded(cluster, f"killed{kills}")
        driver = submit(cluster, config)
        kills += kill_until_finished(cluster, driver, rng, 10 - kills)
        stages = stages_of(cluster, config)
        assert [name for name, _ in stages] == ["tune", "score", "publish", "answer"]
        assert all(experiment.trial["restarts"] == 0 for _, experiment in stages)

    on_a_laptop(cluster, tmp_path, "fetch", f"experiment:{driver.id}", "--to", "all").ok()
    detllm(
        "run", cluster.shared / "pipeline.yaml", "--out", tmp_path / "run", cwd=cluster.context
    ).ok()
    tiny.assert_same_weights(tmp_path / "all/publish", tmp_path / "run/stages/publish/export")

    shrunk.stage(config, "answer")["set"]["generation.max_new_tokens"] = 2
    submit(cluster, config).wait()
    assert [name for name, _ in stages_of(cluster, config)][4:] == ["answer"]


@pytest.mark.cluster
def test_the_tutorial(real_cluster, tmp_path, model_dir):
    text = (tiny.ROOT / "docs/tutorial-cluster.md").read_text()
    print(follow(text, tmp_path, model_dir, copy.copy(real_cluster)))
    results = tmp_path / "tickets/runs/results"
    assert AutoModelForCausalLM.from_pretrained(results / "publish")
    assert "difference" in (results / "score/scores.html").read_text()
    assert not [path for path in uploaded_files(tmp_path / "tickets") if "results" in path.parts]
