"""One plan for `check` and `run`, the Trainer's arguments in it, and one set of resume rules."""

import re
import types

import pytest
import torch

from determined_llm.config import resume
from determined_llm.config.experiment import load_experiment
from determined_llm.config.validation import validate_job
from determined_llm.plan import Hardware, make_plan
from determined_llm.runtime import hardware
from determined_llm.utils.errors import Outage, UserError
from tests.support import tiny
from tests.support.processes import detllm

# Each has the architecture, the changes to the job, and the pass and tokens that it should get.
CHECKED_RUNS = {
    "plain": ("llama", [], "flat", 1024),
    "lora": ("llama", ["lora=true"], "flat", 1024),
    "a model that needs padding": ("mpt", ["micro_batch_tokens=300"], "padded", 300),
    "eager attention": ("llama", ["model.attention=eager"], "padded", 1024),
    "two slots": ("llama", ["resources.slots_per_trial=2", "parallel.sequence=2"], "flat", 1024),
}


def check_and_run(folder, architecture, overrides):
    """Return the results of `detllm check` and `detllm run`. A step fills several micro-batches."""
    job = tiny.job(folder, tiny.save_model(folder / "model", architecture), global_batch_size=96)
    job["training"] = {"max_steps": 1}
    tiny.write_jsonl(folder / "train.jsonl", tiny.rows(96))
    tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(4))
    file = tiny.write_experiment(folder / "job.yaml", job)
    flags = [word for override in overrides for word in ("--config", override)]
    checked = detllm("check", file, "--local", *flags, cwd=folder)
    return checked, detllm("run", file, "--out", "run", *flags, cwd=folder)


def on_one_line(result):
    return " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize("case", tiny.slow_except(["lora"], CHECKED_RUNS))
def test_check_foretells_what_a_run_records(tmp_path, case):
    architecture, overrides, forward, tokens = CHECKED_RUNS[case]
    checked, ran = check_and_run(tmp_path, architecture, overrides)
    ran.ok()
    sentence = r"on each (\w+) .*?, with ([\d,]+) tokens in a (\w+) micro-batch"
    said_device, said_tokens, said_forward = re.search(sentence, on_one_line(checked.ok())).groups()
    said = (said_device.lower(), said_forward, int(said_tokens.replace(",", "")))
    paths = tiny.paths(tmp_path / "run")
    recorded = (paths["device"], paths["forward"], paths["micro_batch_tokens"])
    assert said == recorded == ("cpu", forward, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "status", "phrase"),
    [
        (["training.fp16=true"], 2, "fp16: it needs a GPU, and this job runs on CPUs"),
        (["searcher.metric=eval_los"], 2, "never reports 'eval_los'. Did you mean `eval_loss`?"),
        (["training.greater_is_better=true"], 2, "no effect without `metric_for_best_model`"),
        (
            ["task=dpo", "data={train: pairs.jsonl, validation: false}", "dpo.loss_type=aot"],
            0,
            "The DPO loss is taken over each micro-batch",
        ),
    ],
)
def test_check_and_run_give_the_same_refusals_and_warnings(tmp_path, overrides, status, phrase):
    for result in check_and_run(tmp_path, "llama", overrides):
        assert result.status == status and phrase in on_one_line(result), result.stderr


@pytest.mark.parametrize("path", tiny.JOBS, ids=lambda path: path.stem)
def test_each_recipe_gets_a_plan_that_uses_all_its_slots(path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    experiment = load_experiment(path)
    for point in experiment.points():
        job = validate_job(point, experiment.config, experiment.slots)
        dims = make_plan(job, Hardware.of_cluster(experiment.slots)).dims
        assert dims.data * dims.tensor * dims.sequence == experiment.slots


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
    assert make_plan(job_with(), t4).attention_kernels == ()  # Flex has no tensor cores there.
    h100 = make_plan(job_with(), Hardware.of_cluster(1))
    assert h100.attention_kernels[0] == "varlen" and h100.fuses_by_default
    assert h100.optimizer == "adamw_torch_fused"


def test_a_trial_with_gpus_that_torch_cannot_see_does_not_train_on_cpus(monkeypatch):
    info = types.SimpleNamespace(gpu_uuids=["a", "b"])
    monkeypatch.setattr("determined_llm.runtime.launch.cluster_info", lambda: info)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(Outage, match="holds 2 GPUs"):
        make_plan(job_with(), Hardware.detect(2))


@pytest.fixture
def machine_with_a_card(monkeypatch, tmp_path):
    """torch finds no accelerator here, as with a driver that is too old."""
    for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr(hardware, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plan_here(**values):
    return make_plan(validate_job({"model": "any", **values}, {}, 1), Hardware.detect(1))


INFER = {"task": "infer", "input": "rows.jsonl", "output": "answers.jsonl"}
SFT = {"task": "sft", "data": {"train": "a.txt"}}


@pytest.mark.parametrize("job", [SFT, INFER], ids=["sft", "infer"])
def test_a_card_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(
    machine_with_a_card, monkeypatch, job
):
    with pytest.raises(UserError, match=r"driver 580 or later.*CUDA_VISIBLE_DEVICES") as refusal:
        plan_here(**job)
    assert not isinstance(refusal.value, Outage)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="built without CUDA"):
        plan_here(**job)
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert plan_here(**job).hardware.is_cpu


def test_such_a_card_is_no_obstacle_to_a_job_that_would_not_use_it(machine_with_a_card):
    assert plan_here(**SFT, training={"use_cpu": True}).hardware.is_cpu
    assert plan_here(**INFER, engine={"name": "vllm"}).hardware.is_cpu


def test_a_cpu_trial_ignores_the_cards_of_its_agent(machine_with_a_card, monkeypatch):
    info = types.SimpleNamespace(gpu_uuids=[])
    monkeypatch.setattr("determined_llm.runtime.launch.cluster_info", lambda: info)
    assert plan_here(**SFT).hardware.is_cpu


def test_a_card_that_is_too_old_for_torchs_kernels_is_refused(monkeypatch):
    card = types.SimpleNamespace(name="Tesla V100", major=7, minor=0, total_memory=16e9)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    with pytest.raises(UserError, match="no kernels for the Tesla V100"):
        plan_here(**SFT)
    card.minor = 5
    assert plan_here(**SFT).hardware.cuda_capability == (7, 5)
