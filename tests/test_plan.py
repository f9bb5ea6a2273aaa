"""One plan for `check` and `run`, the Trainer's arguments in it, and one set of resume rules."""

import contextlib
import types

import pytest
import torch

from determined_llm import worker
from determined_llm.config import resume
from determined_llm.config.experiment import WORKER, load_experiment
from determined_llm.config.validation import validate_job
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight import check, contents
from determined_llm.runtime.launch import Ranks
from determined_llm.utils.errors import Outage, UserError
from tests.support import tiny


@pytest.mark.parametrize("path", tiny.JOBS, ids=lambda path: path.stem)
def test_check_and_run_build_equal_plans(path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    monkeypatch.setattr(Hardware, "detect", Hardware.of_cluster)
    experiment, checked, ran = load_experiment(path), [], []
    assert experiment.command == WORKER

    def first_step(inspector, job, steps=contents.Inspector.steps):
        checked.append(next(steps(inspector, job))())  # The later ones would load the model.
        return []

    monkeypatch.setattr(contents.Inspector, "steps", first_step)
    assert check.check(experiment, local=True, device_gb=None).problems == []

    points = experiment.points()
    ranks, task = (
        Ranks(size=experiment.slots),
        types.SimpleNamespace(run=lambda p, _: ran.append(p)),
    )
    monkeypatch.setattr(worker.LocalLaunch, "current", lambda: types.SimpleNamespace(folder="runs"))
    monkeypatch.setattr(worker, "importlib", types.SimpleNamespace(import_module=lambda _: task))
    monkeypatch.setattr(worker, "sys", types.SimpleNamespace(modules={}))
    for point in points:
        trial = types.SimpleNamespace(hparams=point, config=experiment.config, ranks=ranks)
        monkeypatch.setattr(worker, "open_trial", lambda _, t=trial: contextlib.nullcontext(t))
        worker.run_trial()
    assert ran and checked == ran
    assert make_plan(ran[0].job, Hardware.of_cluster(2 * experiment.slots)) != ran[0]


def trainer_arguments(training, step_size=None, **changes):
    given = {"task": "dpo", "model": "any", "data": {"train": "rows.jsonl"}, "training": training}
    job = validate_job(given | changes, {}, 1)
    reported = job.validation_metrics([""], [])
    return make_plan(job, Hardware(1), step_size).trainer_arguments(8, reported, on_cluster=False)


def test_null_leaves_the_best_metric_and_its_direction_to_the_task():
    """The Trainer would take the largest of any metric that is not named a loss."""
    training = {"metric_for_best_model": "divergence", "greater_is_better": None}
    assert trainer_arguments(training, task="distill", teacher="any")["greater_is_better"] is False
    training = {"load_best_model_at_end": True, "metric_for_best_model": None}
    assert trainer_arguments(training)["metric_for_best_model"] == "eval_loss"


@pytest.mark.parametrize(("given", "kept"), [(None, {}), ('{"patience": 2}', {"patience": 2})])
def test_a_plateau_takes_its_options_in_each_form(given, kept):
    training = {"lr_scheduler_type": "greedy", "metric_for_best_model": "rewards/margins"}
    arguments = trainer_arguments(training | {"lr_scheduler_kwargs": given})
    assert arguments["lr_scheduler_kwargs"] == {"mode": "max"} | kept


def test_eval_steps_is_not_passed_over_when_the_best_is_kept_by_epoch():
    training = {"load_best_model_at_end": True, "save_strategy": "epoch", "eval_steps": 2}
    with pytest.raises(UserError, match="eval_steps: it has no effect"):
        trainer_arguments(training)
    assert trainer_arguments(training, step_size=8)["eval_strategy"] == "epoch"  # A resume goes on.


def test_what_an_old_checkpoint_never_recorded_is_not_compared():
    assert resume.recorded_changes({"seed": 1}, {"seed": 1, "a new setting": 5}) == []
    assert resume.recorded_changes({"seed": None}, {"seed": 2}) == ["seed was unset and is now 2"]


def job_with(**changes):
    return validate_job(
        {"task": "sft", "model": "any", "data": {"train": "a.txt"}} | changes, {}, 1
    )


def test_a_card_without_bf16_gets_fp16_also_for_a_frozen_base():
    t4 = Hardware(1, is_cpu=False, cuda_capability=(7, 5))
    assert make_plan(job_with(), t4).precision == ("fp16", torch.float32)
    assert make_plan(job_with(lora=True), t4).precision == ("fp16", torch.float16)
    h100 = make_plan(job_with(), Hardware.of_cluster(1))
    assert h100.attention_kernels[0] == "varlen" and h100.fuses_by_default
    assert h100.optimizer == "adamw_torch_fused"


def test_a_trial_with_gpus_that_torch_cannot_see_does_not_train_on_cpus(monkeypatch):
    info = types.SimpleNamespace(gpu_uuids=["a", "b"])
    monkeypatch.setattr("determined_llm.runtime.launch.cluster_info", lambda: info)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(Outage, match="holds 2 GPUs"):
        make_plan(job_with(), Hardware.detect(2))
