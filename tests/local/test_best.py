"""The best checkpoint is kept and named, and a trial ranks by the model that it delivers."""

from determined_llm.records.results import TrialResult
from determined_llm.records.run_folder import RunFolder
from determined_llm.training.trainer import StepTrainer
from tests.local.test_failures import AS_GRPO, write_reward
from tests.local.test_search import choice, search  # noqa: F401
from tests.support import faults, scripts, tiny
from tests.support.processes import Process

# By learning rate and step. The first dips lowest, and the second ends lowest.
LOSSES = {0.01: [5, 4, 1, 3, 4, 5, 6], 0.02: [5, 4, 3, 2, 2, 2, 2]}


def give_losses():
    original = StepTrainer.evaluation_loop

    def evaluation_loop(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.metrics["eval_loss"] = float(LOSSES[self.args.learning_rate][self.state.global_step])
        return output

    StepTrainer.evaluation_loop = evaluation_loop


def kept(folder):
    return list(RunFolder(folder).saved_checkpoints())


def test_the_best_checkpoint_outlasts_resumes_and_the_last_is_delivered(run, tmp_path):
    folder, each_step = tmp_path / "run", "training.save_steps=1"
    run("run", each_step, fault=(faults.together, (give_losses,), faults.pause_at(4))).ok()
    assert kept(folder) == [2, 3, 4]
    log = run("run", each_step, fault=(give_losses,)).ok().stderr
    assert kept(folder) == [2, 5, 6]
    best = folder / "checkpoints/checkpoint-2"
    assert f"The best checkpoint is {best}, with eval_loss 1.0000 at step 2" in log
    tiny.assert_same_weights(folder / "model", folder / "checkpoints/checkpoint-6")

    flags = ("--resume", folder / "checkpoints/checkpoint-5")
    assert str(best) in run("copy", each_step, flags=flags, fault=(give_losses,)).ok().stderr


def test_a_last_checkpoint_that_is_as_good_as_any_is_not_remarked_on(run, tmp_path):
    job = ("training.save_steps=1", "training.learning_rate=0.02")
    assert "best" not in run("run", *job, fault=(give_losses,)).ok().stderr.replace("_best", "")
    assert kept(tmp_path / "run") == [5, 6]


def test_grpo_keeps_the_checkpoint_with_the_highest_reward(run, tmp_path):
    write_reward(tmp_path, "return [0, [1, 9, 2, 3][trainer_state.global_step]]")
    limits = ("training.max_steps=3", "training.save_steps=1", "training.save_total_limit=1")
    assert "eval_reward 4.5000 at step 1" in run("run", *AS_GRPO, *limits).ok().stderr
    assert kept(tmp_path / "run") == [1, 3]


def test_a_search_ranks_by_the_model_that_early_stopping_delivers(search, tmp_path):  # noqa: F811
    training = {"learning_rate": choice(0.02, 0.01), "max_steps": 6, "save_steps": 1}
    job = {"training": training, "early_stopping": {"patience": 2}}
    result = search({"name": "grid", "metric": "eval_loss"}, before=give_losses, **job).ok()
    assert result.stdout.splitlines()[1].split()[:4] == ["2", "completed", "4", "1"]
    winner = RunFolder(tmp_path / "search").winner()
    tiny.assert_same_weights(winner.model, winner.checkpoints / "checkpoint-2")
    assert winner.final_metrics()["eval_loss"] == 1


def test_a_script_ranks_by_the_model_that_it_loads_at_its_end(model_dir, tmp_path):
    # The worst loss counts as the best, which puts it first.
    options = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    Process(scripts.train, model_dir, tmp_path, greater_is_better=True, **options).wait().ok()
    losses = dict(tiny.curve(tmp_path, "validation", "eval_loss"))
    assert TrialResult.read(1, RunFolder(tmp_path), "eval_loss").score == losses[3] > losses[8]
