"""Jobs on the stand-in master, under kills, slow or failing storage, and a master that is away."""

import os
import random
import resource
import socket
import sys
import time
from pathlib import Path

import pytest
from determined.common import api
from determined.common.storage import DirectoryStorageManager
from torch.distributed import TCPStore

from determined_llm import worker
from determined_llm.records.run_folder import CheckpointRecord
from determined_llm.runtime.experiments import RemoteExperiment
from determined_llm.runtime.launch import Ranks
from determined_llm.runtime.uploads import Upload, Uploader
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError
from tests.callback.test_on_a_cluster import POLICY, master, settled, stored, values  # noqa: F401
from tests.local.test_best import give_losses
from tests.local.test_failures import exit_natively
from tests.parallel.test_deepspeed import CONFIGS
from tests.support import faults, tiny
from tests.support.processes import free_port, until


def slow_worker(folder, upload_seconds=0.0, fails_from=None):
    """Leaves a note of each step that begins, and of each file that starts to go up."""
    from determined_llm.runtime import uploads

    train, upload = StepTrainer.training_step, DirectoryStorageManager.upload

    def note(text):
        with Path(folder, "notes").open("a") as stream:
            print(text, file=stream)

    def training_step(self, *args):
        note(f"step {self.state.global_step + 1} {time.monotonic()}")
        return train(self, *args)

    def slow_upload(self, source, name, paths=None):
        if not Path(source).name.startswith("checkpoint-"):
            return upload(self, source, name, paths)
        step = int(Path(source).name.rpartition("-")[2])
        for path in sorted(paths):
            upload(self, source, name, {path})
            time.sleep(upload_seconds / len(paths))
            if fails_from and step >= fails_from:
                raise OSError(28, "No space left on device")
        note(f"uploaded {step} {time.monotonic()}")

    StepTrainer.training_step, DirectoryStorageManager.upload = training_step, slow_upload
    uploads._SECONDS_BEFORE_TRIES = (0, 0)
    os.environ["TMPDIR"] = worker.tempfile.tempdir = str(folder)
    worker.main()


@pytest.fixture
def start(master, tmp_path, model_dir):  # noqa: F811
    def create(training, slots=1, restarts=0, **options):
        (tmp_path / "notes").write_text("")
        master.function = (slow_worker, (tmp_path,), options)
        return master.create(
            {
                "entrypoint": "unused",
                "searcher": {"name": "single", "metric": "eval_loss"},
                "resources": {"slots_per_trial": slots},
                "checkpoint_storage": {"type": "directory", "container_path": str(master.storage)},
                "hyperparameters": tiny.job(tmp_path, model_dir, training=training),
                "log_policies": [POLICY],
                "max_restarts": restarts,
            }
        )

    return create


def notes(tmp_path, kind):
    lines = map(str.split, (tmp_path / "notes").read_text().splitlines())
    return {int(line[1]): float(line[2]) for line in lines if line[:1] == [kind] and len(line) == 3}


def assert_as_unbroken(trial, unbroken, steps):
    assert trial.state == "COMPLETED", trial.log[-3000:]
    tiny.assert_same_weights(stored(trial, steps), stored(unbroken, steps))
    assert values(trial, "training", "loss") == values(unbroken, "training", "loss")
    assert tiny.curve(stored(trial, steps)) == list(values(trial, "training", "loss").items())


@pytest.mark.parametrize(
    ("config", "kills"),
    [
        pytest.param("zero2", 6, marks=pytest.mark.slow),
        pytest.param("zero3", 50, marks=pytest.mark.long),
    ],
)
def test_soak(start, tmp_path, config, kills):
    steps, rng = 5 * kills + 10, random.Random(kills)
    training = {"max_steps": steps, "eval_steps": 10, "deepspeed": f"{CONFIGS}/{config}.json"}
    unbroken = settled(start(training, slots=2))
    trial = start(training, slots=2, restarts=kills, upload_seconds=0.1)
    during = []
    for number in range(1, kills + 1):
        until(lambda: trial.run_id == number and trial.task, 60)  # noqa: B023
        (tmp_path / "notes").write_text("")
        wanted = rng.randint(1, 5)
        until(lambda: len(notes(tmp_path, "step")) >= wanted, 60, pause=0.002)  # noqa: B023
        time.sleep(rng.uniform(0, 0.15))
        scratch = max(tmp_path.glob("detllm-*"), key=lambda path: path.stat().st_mtime)
        saving, staged = (any(scratch.glob(p)) for p in ("*.unfinished", "*/metadata.json"))
        during.append("upload" if staged else "save" if saving else "step")
        trial.task.kill(rng.choice([[0], [1], [0, 1]]))
    assert_as_unbroken(settled(trial), unbroken, steps)
    assert trial.restarts == kills
    print({moment: during.count(moment) for moment in set(during)})
    assert kills < 50 or set(during) == {"step", "save", "upload"}


@pytest.mark.parametrize("slots", [1, 2])
def test_training_goes_on_while_a_checkpoint_goes_up(start, tmp_path, slots):
    trial = settled(start({"max_steps": 8, "save_steps": 4}, slots, upload_seconds=2))
    began, uploaded = notes(tmp_path, "step"), notes(tmp_path, "uploaded")
    print(f"Step 4 to 5: {began[5] - began[4]:.2f} s. The upload: {uploaded[4] - began[4]:.2f} s.")
    assert began[8] < uploaded[4] and trial.state == "COMPLETED"
    assert [c["metadata"]["steps_completed"] for c in trial.checkpoints] == [4, 8]
    assert set(trial.checkpoints[1]["resources"]) == {p.name for p in stored(trial, 8).iterdir()}
    assert not list(tmp_path.glob("detllm-*/checkpoint-*"))


def test_a_failed_upload_harms_no_earlier_checkpoint(start, master, tmp_path):  # noqa: F811
    unbroken = settled(start({}, slots=2))
    trial = settled(start({}, slots=2, restarts=1, fails_from=4))
    assert (trial.state, trial.run_id) == ("ERROR", 2)  # Unlike a mistake, it is tried again.
    assert "failure: Cannot store checkpoint-4" in trial.log and "Traceback" not in trial.log
    master.function = (slow_worker, (tmp_path,), {})
    master.continue_(trial, {})
    assert "Resuming at step 2" in settled(trial).log
    assert_as_unbroken(trial, unbroken, 6)


@pytest.mark.slow
def test_a_master_that_is_away_for_30_seconds_costs_nothing(start, master, tmp_path):  # noqa: F811
    unbroken = settled(start({"max_steps": 12}))
    trial = start({"max_steps": 12}, upload_seconds=0.2)
    until(lambda: 3 in notes(tmp_path, "step"))
    master.away_until = time.monotonic() + 30
    assert_as_unbroken(settled(trial), unbroken, 12)
    assert time.monotonic() > master.away_until and trial.run_id == 1
    assert [c["metadata"]["steps_completed"] for c in trial.checkpoints] == [2, 4, 6, 8, 10, 12]


def limit_file_size(step, size):
    """Writes then fail as on a full disk."""
    faults._in_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))


@pytest.mark.parametrize("size", [50_000, 200_000], ids=["weights", "optimizer"])
def test_a_full_disk(run, tmp_path, size):
    run("unbroken").ok()
    run("run", fault=(limit_file_size, 3, size)).refused("the disk is full")
    assert "Resuming at step 2" in run("run").ok().stderr
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, 100)], ids=["missing", "cut"]
)
def test_a_damaged_shard_falls_back(run, tmp_path, damage):
    job = (f"training.deepspeed={CONFIGS}/zero2.json",)
    run("unbroken", *job, slots=2).ok()
    run("run", *job, slots=2, fault=faults.pause_at(3)).ok()
    damage(max(tmp_path.glob("run/checkpoints/checkpoint-3/*/*optim_states.pt")))
    log = run("run", *job, slots=2).ok().stderr
    assert "is damaged" in log and "Resuming at step 2" in log
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def take_long_over(step):
    faults._in_step(step, lambda: time.sleep(3))


def test_saving_by_time(run, tmp_path):
    job = ("save_minutes=0.05", "training.save_steps=99", "training.save_total_limit=9")
    run("run", *job, slots=2, fault=(take_long_over, 4)).ok()
    saved = {path.name for path in tmp_path.glob("run/checkpoints/*")}
    assert {"checkpoint-4", "checkpoint-6"} <= saved and "checkpoint-5" not in saved


def test_nodes_that_share_a_disk_register_every_file(tmp_path, monkeypatch):
    """The other node removes the folder as soon as it may, while the chief is slow to register."""
    port, folder, registered = free_port(), tmp_path / "checkpoint-1", {}
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    listener = socket.create_server(("127.0.0.1", port))
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    folder.mkdir()
    for name in ("shard0", "shard1", "metadata.json"):
        (folder / name).write_text(name)

    def register(sizes):
        until(lambda: not folder.exists(), 20)
        registered.update(sizes)

    uploaders = []
    for rank in range(2):
        record = CheckpointRecord(
            step=1, owner="", finished=False, settings={}, length={}, tokens=0, unlogged_loss=0,
            last_logged_step=0, previous=None, best=None, files={"shard0": 6, "shard1": 6},
        )  # fmt: skip
        storage = DirectoryStorageManager(str(tmp_path / "storage"))
        uploaders.append(Uploader(storage, Ranks(rank, size=2, node=rank, nodes=2)))
        uploaders[-1].start(Upload(folder, "uuid", record, {f"shard{rank}"}, register))
    for uploader in uploaders:
        uploader.wait()
    del store
    saved = tmp_path / "storage/uuid"
    assert registered == {path.name: path.stat().st_size for path in saved.iterdir()}
    (saved / "shard1").write_text("shard2")
    assert CheckpointRecord.read(saved).damage(saved) == "shard1 does not match its checksum"


def faulty_worker(fault):
    faults.together(fault)
    worker.main()


@pytest.fixture
def start_faulty(master, tmp_path, model_dir):  # noqa: F811
    def create(fault, slots=1, **job):
        master.function = (faulty_worker, (fault,), {})
        config = {
            "entrypoint": "unused",
            "searcher": {"name": "single", "metric": "eval_loss"},
            "resources": {"slots_per_trial": slots},
            "checkpoint_storage": {"type": "directory", "container_path": str(master.storage)},
            "hyperparameters": tiny.job(tmp_path, model_dir, **job),
            "log_policies": [POLICY],
            "max_restarts": 0,
        }
        return settled(master.create(config))

    return create


def as_the_master_has_it(trial):
    session = api.UnauthSession(trial.master.url, cert=None)
    experiment = RemoteExperiment(trial.id, session)
    experiment.config = trial.config
    return experiment


def hang_in_a_validation():
    """The others then wait in Determined's own channel, and not in one of torch's."""
    original = StepTrainer.evaluate

    def evaluate(self, *args, **kwargs):
        metrics = original(self, *args, **kwargs)
        time.sleep(99 * (self.args.process_index == 1 and self.state.global_step > 0))
        return metrics

    StepTrainer.evaluate = evaluate


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_trial(start_faulty):
    trial = start_faulty((hang_in_a_validation,), slots=2, training={"ddp_timeout": 5})
    assert trial.state == "ERROR" and "failure: Rank 1 of 2 hung" in trial.log


@pytest.mark.slow
def test_a_trial_without_a_result_is_not_completed(start_faulty):
    trial = start_faulty((faults.on_last_rank, 4, sys.exit))
    assert trial.state == "ERROR" and "before it had a result" in trial.log

    trial = start_faulty((faults.on_last_rank, 5, exit_natively))
    experiment = as_the_master_has_it(trial)
    assert trial.state == "COMPLETED" and experiment.results()[0].outcome == "failed"
    with pytest.raises(UserError, match="exited before it had trained to its end"):
        experiment.delivery()


def test_a_trial_ranks_by_the_model_that_it_delivers(start_faulty):
    trial = start_faulty((give_losses,), training={"load_best_model_at_end": True})
    (result,) = as_the_master_has_it(trial).results()
    assert (result.outcome, result.score) == ("completed", 1)


@pytest.mark.slow
def test_the_best_checkpoint_is_named_on_a_cluster(start_faulty):
    trial = start_faulty((give_losses,))
    assert f"The best checkpoint is {stored(trial, 2).name}" in trial.log
