"""Wrong keys and missing files are told before torch is imported, as the full checks tell them."""

import json
import os
import subprocess
import sys

import pytest
from peft import LoraConfig
from transformers import TrainingArguments

from determined_llm.config.experiment import experiment_of
from determined_llm.config.fields import field_types
from determined_llm.config.library_fields import field_names
from determined_llm.config.validation import examine_job, examine_keys
from determined_llm.data.reading import endings, formats
from determined_llm.preflight.slips import find_slips
from tests.support import tiny

SLOW_IMPORTS = {"torch", "transformers", "peft", "numpy", "pyarrow", "determined"}
JOB = {"task": "sft", "model": "./model", "data": {"train": "rows.jsonl"}}
FLAGS = ["--model", "./model", "--output", "out.jsonl"]
# For each mistake: the command's arguments, and a part of the message.
MISTAKES = [
    *(
        ([command, "job.yaml", *(f"--config={each}" for each in overrides)], phrase)
        for command in ("check", "run")
        for *overrides, phrase in (
            ("training.learning_rte=1", "training.learning_rte: unknown key. Did you mean `learni"),
            ("training.output_dir=a", "jobs do not support this argument"),
            ("lora.rr=1", "lora.rr: unknown key. Did you mean `r`?"),
            ("data.holdot=0.1", "Did you mean `holdout`?"),
            ("resources.slots_per_trail=1", "Did you mean `slots_per_trial`?"),
            ("data.train=row.jsonl", "no file or folder row.jsonl. Did you mean `rows.jsonl`?"),
            ("data.validation=data/no.csv.gz", "data.validation: there is no file or folder"),
            ("model=./modle", "hyperparameters.model: There is no folder ./modle."),
            ("task=distill", "teacher=./big", "hyperparameters.teacher: There is no folder"),
            ("task=grpo", "rewards.a.function=no.py:f", "rewards.a.function: expected FILE.py"),
            ("model.own_class=no.py:A", "own_class: there is no file no.py"),
            ("training.deepspeed=zero.json", "zero.json"),
        )
    ),
    (["infer", *FLAGS, "--input", "row.jsonl"], "--input: there is no file or folder row.jsonl"),
    (["infer", *FLAGS, "--input", "rows.jsonl", "--choices", "no.txt"], "--choices: there is no"),
    (["infer", *FLAGS, "--input", "rows.jsonl", "--config", "generation.top_q=1"], "unknown key"),
    (["evaluate", "--model", "./modle", "--data", "rows.jsonl"], "--model: There is no folder"),
    (["evaluate", "--model", "./model", "--data", "row.jsonl"], "--data: there is no file"),
    (
        ["evaluate", "--model", "./model", "--data", "rows.jsonl", "--metric", "no.py:f"],
        "--metric: expected FILE.py:NAME with a file that exists, got 'no.py:f'.",
    ),
]
# It runs each command in one new process, in which any import of a slow library ends the command.
_RUN_ALL = """
import contextlib, io, json, sys

slow, commands = map(json.loads, sys.argv[1:])

class Imported(BaseException):
    pass

def watch(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in slow:
        raise Imported(arguments[0])

sys.addaudithook(watch)
from determined_llm.cli import main

for command in commands:
    sys.argv = ["detllm", *command]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except (SystemExit, Imported) as ending:
            print(json.dumps([repr(ending), stderr.getvalue()]))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "rows.jsonl").touch()
    tiny.write_experiment(tmp_path / "job.yaml", JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT), prepend=os.pathsep)
    return tmp_path


def endings_of(commands):
    arguments = [json.dumps(sorted(SLOW_IMPORTS)), json.dumps(commands)]
    done = subprocess.run([sys.executable, "-c", _RUN_ALL, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_slip_is_refused_and_a_sound_job_speaks_before_any_slow_import(project):
    sound = [
        ["run", "job.yaml", "--out", "sound"],
        ["check", "job.yaml"],
        ["infer", *FLAGS, "--input", "rows.jsonl"],
        ["evaluate", "--model", "./model", "--data", "rows.jsonl"],
        ["check", "job.yaml", "--config=lora.rr=1", "--config=data.train=row.jsonl"],
    ]
    found = endings_of([command for command, _ in MISTAKES] + sound)

    for (command, phrase), (ending, stderr) in zip(MISTAKES, found, strict=False):
        assert ending == "SystemExit(2)" and phrase in stderr, (command, ending, stderr)
        assert stderr.startswith("detllm: error: ") and stderr.count("\n") == 1
    assert not (project / "runs").exists()
    for ending, stderr in found[len(MISTAKES) :]:
        assert ending.startswith("Imported") and stderr.startswith("detllm: ")
        assert "error" not in stderr
    assert len(found) == len(MISTAKES) + len(sound)
    assert "lora.rr" in found[-1][1] and "row.jsonl" in found[-1][1]


@pytest.mark.parametrize("library_class", [TrainingArguments, LoraConfig])
def test_the_names_in_the_source_are_those_of_the_class(library_class):
    assert field_names(library_class.__name__) == list(field_types(library_class))


def test_every_ending_of_a_compressed_file_has_a_reader():
    assert list(formats.COMPRESSIONS) == list(endings.COMPRESSED)


def test_the_quick_messages_are_those_of_the_full_validation():
    training = {"lr": 1, "max_step": 1, "hub_token": "a", "do_train": True, "zzz": None, "seed": 1}
    job = JOB | {"training": training, "lora": {"rank": 1, "r": 2}, "sample": 1, "input": "a"}
    quick = examine_keys(job, {})[1]
    assert len(quick) == 8 and sorted(quick) == sorted(examine_job(job, {}, 1)[1])


def slips_with(*overrides, **options):
    config = json.loads(json.dumps({"hyperparameters": JOB}))
    experiment = experiment_of(config, tiny.ROOT / "job.yaml", overrides)
    return find_slips(experiment, **{"local": True} | options)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=team/model", "data.train=team/rows"],
        ["model=gpt2", "data.train=parts/*.jsonl"],
        ["model=experiment:12", "data.train=s3://bucket/rows.jsonl"],
        ["evaluation.metrics=[exact_match, team/metric]", "data.chat_template='{{ messages }}'"],
        ["entrypoint=python3 own.py", "model=./anything"],
        ["searcher.name=grid", "model.name={type: categorical, vals: [./absent, ./model]}"],
    ],
    ids=str,
)
def test_what_may_be_right_is_no_slip(project, overrides):
    assert slips_with(*overrides) == []


def test_a_file_may_be_on_a_mount_or_yet_to_be_made_only_for_a_check(project):
    mounted = ("bind_mounts=[{host_path: /m, container_path: /m}]", "data.train=/m/rows.jsonl")
    assert slips_with(*mounted) and not slips_with(*mounted, local=False)
    (project / "first.yaml").write_text("name: first\n")
    assert slips_with("model=runs/first") and not slips_with("model=runs/first", in_check=True)
    assert slips_with("searcher.name=grid", "lora.r={type: categorical, vals: [1, 2]}", "model=./a")


def cpu_seconds(*arguments):
    """Return the least of two runs, and the exit status."""
    seconds = []
    for _ in range(2):
        child = subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        seconds.append(usage.ru_utime + usage.ru_stime)
    return min(seconds), child.returncode


@pytest.mark.slow
def test_a_slip_takes_under_a_quarter_of_the_time_of_the_imports(project):
    imports, _ = cpu_seconds("-c", "import torch, transformers")
    for command in (
        ["check", "job.yaml", "--config=training.learning_rte=1"],
        ["run", "job.yaml", "--config=data.train=row.jsonl"],
        ["infer", *FLAGS, "--input", "row.jsonl"],
        ["evaluate", "--model", "./modle", "--data", "rows.jsonl"],
    ):
        seconds, status = cpu_seconds("-m", "determined_llm", *command)
        print(f"{command[0]}: {seconds:.2f} s, against {imports:.2f} s")
        assert status == 2 and seconds < imports / 4
