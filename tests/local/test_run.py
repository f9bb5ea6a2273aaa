"""`detllm run`: interruptions, the run folder, and refusals."""

import json
import os
import signal
import subprocess
import sys

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.trees import read_yaml
from tests.support import faults, tiny
from tests.support.faults import pause_at
from tests.support.processes import detllm, start_detllm, until
from tests.support.tiny import assert_same_run


@pytest.mark.parametrize(("slots", "lora"), [(1, "lora.lora_dropout=0.2"), (2, "lora=false")])
def test_pause_at_every_step(run, tmp_path, slots, lora):
    run("unbroken", lora, slots=slots).ok()
    for step in range(1, 6):
        number = (signal.SIGINT, signal.SIGTERM)[step % 2]
        paused = run("run", lora, slots=slots, fault=pause_at(step, number)).ok()
        assert f"Paused at step {step} of 6" in paused.stderr
        assert not (tmp_path / "run" / "model").exists()
    assert "Finished" in run("run", lora, slots=slots, fault=pause_at(6)).ok().stderr
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [step for step, _ in tiny.curve(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("slots", tiny.slow_except([2], [1, 2, 3]))
def test_sigkill_in_a_step_and_in_a_save(run, tmp_path, slots):
    run("unbroken", slots=slots).ok()
    for fault in [
        (faults.kill_last_rank, 2),
        (faults.kill_during_save, 4),
        (faults.kill_last_rank, 6),
    ]:
        assert run("run", slots=slots, fault=fault).status in (-9, 137, 1)
    assert "Resuming at step 4" in run("run", slots=slots).ok().stderr
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert not list((tmp_path / "run").glob("checkpoint-*"))


def test_dropout_is_really_on(run, tmp_path):
    run("on", "training.max_steps=1").ok()
    run("off", "training.max_steps=1", "model.config.attention_dropout=0").ok()
    assert tiny.curve(tmp_path / "on") != tiny.curve(tmp_path / "off")


def test_resume_on_other_slots_keeps_the_batch_size_of_the_first_start(run, tmp_path):
    common = ("model.config.attention_dropout=0",)
    derived = (*common, "global_batch_size=null", "training.per_device_train_batch_size=2")
    run("unbroken", *common, "global_batch_size=4").ok()
    run("run", *derived, slots=2, fault=pause_at(2)).ok()
    run("run", *derived, slots=1).ok()
    expected = dict(tiny.curve(tmp_path / "unbroken"))
    assert dict(tiny.curve(tmp_path / "run")) == pytest.approx(expected, abs=1e-5)


def test_the_run_folder_and_a_second_run_of_it(run, tmp_path):
    result = run("run", "lora.r=2", "samples=2").ok()
    folder = tmp_path / "run"
    job = read_yaml(folder / "job.yaml")
    assert (job["format_version"], job["versions"]["determined"]) == (1, "0.38.1")
    assert job["hyperparameters"]["data"]["max_length"] == 256
    assert job["data"]["train"][0]["examples"] == 11
    assert result.stdout.count("before:") == 2 and "detllm" not in result.stdout
    assert json.loads((folder / "samples.json").read_text())[0].keys() >= {"before", "after"}
    model = AutoPeftModelForCausalLM.from_pretrained(folder / "model")
    assert model.active_peft_config.r == 2
    assert sorted(p.name for p in (folder / "checkpoints").iterdir()) == [
        "checkpoint-4",
        "checkpoint-6",
    ]

    before = {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}
    assert "finished already" in run("run", "lora.r=2", "samples=2").ok().stderr
    assert {path: path.stat().st_mtime_ns for path in folder.glob("*/*")} == before

    # A run folder is a model's name, and training goes on from its adapter.
    left_off = tiny.curve(folder, "validation", "eval_loss")[-1][1]
    for name, lora in (("adapter", "lora=true"), ("merged", "lora=false")):
        run(name, f"model.name={folder}", lora, "training.max_steps=1").ok()
        assert tiny.curve(tmp_path / name, "validation", "eval_loss")[0][1] == pytest.approx(
            left_off
        )


def test_a_kill_before_the_model_is_written_loses_nothing(run, tmp_path):
    run("run").ok()
    (tmp_path / "run" / "model").rename(tmp_path / "expected")
    assert "nothing to train" in run("run").ok().stderr
    tiny.assert_same_weights(tmp_path / "run" / "model", tmp_path / "expected")
    stops = AutoModelForCausalLM.from_pretrained(
        tmp_path / "expected"
    ).generation_config.eos_token_id
    assert tiny.tokenizer().convert_tokens_to_ids("<|im_end|>") in stops


def test_a_changed_job_or_changed_data_never_resumes(run, tmp_path):
    run("run", fault=pause_at(3)).ok()
    run("run", "training.learning_rate=0.5").refused(
        "learning_rate was 0.01 and is now 0.5", "--out"
    )
    original = (tmp_path / "train.jsonl").read_text()
    (tmp_path / "train.jsonl").write_text(original.replace("lamp", "tent"))
    run("run").refused("training data")
    (tmp_path / "train.jsonl").write_text(original)
    resumed = run("run", "training.logging_steps=2").ok()
    assert "logging_steps was unset and is now 2" in resumed.stderr
    assert [step for step, _ in tiny.curve(tmp_path / "run")] == [1, 2, 3, 4, 6]


def test_resume_flag(run, tmp_path):
    run("first").ok()
    flags = ("--resume", tmp_path / "first" / "checkpoints" / "checkpoint-4")
    run("copy", flags=flags, fault=pause_at(5)).ok()
    run("copy", flags=flags).ok()
    assert tiny.resumes(tmp_path / "copy") == [4, 5]
    assert_same_run(tmp_path / "copy", tmp_path / "first")

    RunFolder(tmp_path / "search").update_state(seed=0)
    run("search", flags=flags).refused("holds a search")
    assert not (tmp_path / "search/job.yaml").exists()

    run("first", "training.learning_rate=0.5", flags=flags).refused("learning_rate was 0.01")
    assert_same_run(tmp_path / "copy", tmp_path / "first")  # A refusal moves nothing.
    run("first", "training.num_train_epochs=3", flags=flags).ok()
    assert [step for step, _ in tiny.curve(tmp_path / "first")] == list(range(1, 10))
    (aside,) = (tmp_path / "first").glob("superseded-*")
    tiny.assert_same_weights(aside / "model", tmp_path / "copy" / "model")


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "source"), [(1, "run"), (2, "run"), (1, "other")])
def test_a_resume_that_the_ranks_refuse_leaves_the_run_as_it_was(run, tmp_path, slots, source):
    def contents():
        paths = [path for path in (tmp_path / "run").rglob("*") if path.name != "log.txt"]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    for name in {"run", source}:
        run(name, slots=slots).ok()
    before = contents()
    rows = (tmp_path / "train.jsonl").read_text()
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows(12))
    flags = ("--resume", tmp_path / source / "checkpoints/checkpoint-4")
    run("run", "training.max_steps=8", slots=slots, flags=flags).refused("training data")
    assert contents() == before

    (tmp_path / "train.jsonl").write_text(rows)
    run("run", "training.max_steps=8", slots=slots, flags=flags).ok()
    assert tiny.resumes(tmp_path / "run") == [4]
    assert [step for step, _ in tiny.curve(tmp_path / "run")] == list(range(1, 9))


def test_one_run_at_a_time_and_ranks_end_with_their_launcher(run, tmp_path):
    import psutil

    first = run("run", "training.max_steps=100000", slots=2, launch=start_detllm)
    try:
        until(lambda: "step 1/" in first.output())
        run("run").refused("Another run is using")
        launcher = psutil.Process(first.process.pid)
        ranks = launcher.children()
        listening = [
            c for p in (launcher, *ranks) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert listening and {c.laddr.ip for c in listening} == {"127.0.0.1"}
    finally:
        first.process.kill()
    until(lambda: all(not r.is_running() or r.status() == "zombie" for r in ranks), 20)


def test_several_validation_sets_and_the_best_model(run, tmp_path):
    sets = "data.validation={a: valid.jsonl, b: train.jsonl}"
    best = ("training.load_best_model_at_end=true", "training.greater_is_better=true")
    result = run("run", sets, *best).ok()
    assert "the prompts of 11 rows are in the training data too" in result.stderr
    for _, row in tiny.metric_rows(tmp_path / "run", "validation"):
        assert row["eval_loss"] == (row["eval_a_loss"] + row["eval_b_loss"]) / 2
    tiny.assert_same_weights(tmp_path / "run/model", tmp_path / "run/checkpoints/checkpoint-2")
    run("copy", sets, *best, flags=("--resume", tmp_path / "run/checkpoints/checkpoint-4")).ok()
    tiny.assert_same_weights(tmp_path / "copy/model", tmp_path / "run/model")


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("data.train=trian.jsonl", "Did you mean `train.jsonl`?"),
        ("model.name=./nowhere", "There is no folder"),
        ("model.config.atention_dropout=0", "Did you mean `attention_dropout`?"),
        ("model.config.hidden_size=64", "would start at random"),
        ("data.max_length=4096", "more than the model's 256 positions"),
        ("data.max_length=4", "no usable row"),
        ("lora.target_modules=[q_proj,v_prj]", "no module `v_prj`"),
        ("lora.modules_to_save=[embed_token]", "Did you mean `embed_tokens`?"),
        ("environment.environment_variables=A=b", "expected a list of NAME=value"),
        ("training.report_to=wanb", "training.report_to"),
        ("training.fp16=true", "needs a GPU"),
        ("training.optim=galore_adamw", "training.optim"),
        ("training.lr_scheduler_kwargs={cycles: 2}", "lr_scheduler_kwargs"),
        ("searcher.metric=eval_los", "Did you mean `eval_loss`?"),
    ],
)
def test_a_mistake_is_one_message(run, override, phrase):
    slots = 2 if "max_length" in override else 1
    assert run("run", override, slots=slots).refused(phrase).stderr.count("error:") == 1


def test_a_diverged_run_is_not_reported_as_finished(run, tmp_path):
    result = run("run", "training.learning_rate=1e30", "training.max_grad_norm=0")
    result.refused("diverged")
    assert not (tmp_path / "run" / "model").exists()


def test_a_script_entrypoint_gets_the_hyperparameters(model_dir, tmp_path):
    overrides = ("--config", f"model={model_dir}", "--config", "training.max_steps=2")
    file = "examples/callback_only.yaml"
    (tmp_path / "examples").symlink_to(tiny.ROOT / "examples")
    (tmp_path / "experiments").symlink_to(tiny.ROOT / "experiments")
    detllm("run", file, *overrides, cwd=tmp_path).ok()
    assert tiny.curve(tmp_path / "runs/callback-only", name="learning_rate") == [
        (1, 1e-4),
        (2, 5e-5),
    ]


def use_a_terminal():
    sys.stderr.isatty = lambda: True
    os.environ["TERM"] = "xterm"


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(run):
    on_terminal, in_log = run("a", fault=(use_a_terminal,)).ok(), run("b").ok()
    assert "━" in on_terminal.stderr and "step 6/6" not in on_terminal.stderr
    assert "step 6/6: loss" in in_log.stderr and not set("━\x1b\r") & set(in_log.stderr)


def test_a_model_with_an_outdated_generation_config_is_saved(run, tmp_path):
    old = tiny.save_model(tmp_path / "old")
    (old / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    run("run", f"model.name={old}").ok()
    assert json.loads((tmp_path / "run/model/generation_config.json").read_text())["top_p"] == 0.9


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "determined_llm", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tokenizer" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize("name", ["report.html", "metrics.jsonl", "job.yaml"])
def test_a_new_run_never_begins_over_a_file_of_the_users(run, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("mine")
    run("mine").refused(f"{name} exists, and would be replaced")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]
