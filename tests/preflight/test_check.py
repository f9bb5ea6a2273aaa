"""`detllm check`, its memory estimate and its rehearsal, in a folder from `detllm init`."""

import json
import re
import shutil

import pytest
from ruamel.yaml import YAML
from transformers import AutoConfig

from determined_llm.preflight import rehearsal
from determined_llm.utils.trees import flatten, read_yaml
from tests.support import tiny
from tests.support.processes import detllm


@pytest.fixture(scope="session")
def project(tmp_path_factory, model_dir):
    top = tmp_path_factory.mktemp("project")
    (top / "mine.csv").write_text(
        "question,answer\n" + "".join(f"{r['prompt']},{r['completion']}\n" for r in tiny.rows(30))
    )
    detllm("init", top / "work", "--model", model_dir, "--data", top / "mine.csv").ok()
    (top / "work/data/broken.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt"\n')
    (top / "work/data/odd.csv").write_text("ticket,reply\na,b\n")
    (top / "work/runs").mkdir()
    shutil.copy(top / "mine.csv", top / "work/runs")
    return top / "work"


def check(folder, *overrides, flags=(), **options):
    settings = [word for override in overrides for word in ("--config", override)]
    return detllm("check", "const.yaml", *settings, *flags, cwd=folder, **options)


GRID = "searcher.name=grid"
ASHA = "searcher={name: adaptive_asha, metric: eval_loss, max_trials: 4, "
ASHA += "time_metric: batches, max_time: 8}"
ZERO3 = "training.deepspeed=deepspeed_configs/zero3.json"
MISTAKES = {
    "Did you mean `learning_rate`?": ["training.learning_rte=1e-4"],
    "learning_rate: expected a number, got 'fast'": ["training.learning_rate=fast"],
    "write `warmup_steps`": ["training.warmup_ratio=0.1"],
    "has no warm-up": ["training.lr_scheduler_type=constant"],
    "wrong for cosine_with_min_lr": ["training.lr_scheduler_type=cosine_with_min_lr"],
    "bf16 and fp16 are both true": ["training.bf16=true", "training.fp16=true"],
    "do not make global_batch_size 8": ["training.gradient_accumulation_steps=3"],
    "Set `training.seed` instead": ["reproducibility.experiment_seed=0"],
    "training.lr: write `learning_rate`": ["training.lr=1e-4"],
    "Move it under `data` or `input`": ["columns={prompt: question}"],
    "the bounds are exponents, so this tries 1 to 1.007": [
        GRID,
        "training.learning_rate={type: log, base: 10, minval: 1e-4, maxval: 3e-3, count: 2}",
    ],
    "save_trial_latest": ["training.save_total_limit=2"],
    "no module `query`": ["lora.target_modules=[query]"],
    "Add `lora: true`": ["lora=false", "model.quantization=nf4"],
    "There is no folder ./models/lama": ["model.name=./models/lama"],
    "more than the model's 256 positions": ["data.max_length=2048"],
    "longer than data.max_length": ["data.max_length=8"],
    "Did you mean `data/mine.csv`?": ["data.train=data/mien.csv"],
    "broken.jsonl, line 2": ["data.validation=data/broken.jsonl"],
    "found the columns `ticket`, `reply`": ["data.train=data/odd.csv"],
    "pretraining reads plain text": ["task=pretrain"],
    "this task needs a `chosen`": ["task=dpo"],
    "Did you mean `sigmoid`?": ["task=dpo", "dpo.loss_type=sigmod"],
    "exo_pair needs some": ["task=dpo", "dpo.loss_type=exo_pair"],
    "does not write the assistant's": ["data.chat_template='{{ bos_token }}'"],
    "never reports 'eval_accuracy'": ["searcher.metric=eval_accuracy"],
    "searcher.metric: the master needs it": ["searcher.metric=null"],
    "the searcher is `single`": ["lora.r={type: int, minval: 4, maxval: 8}"],
    "a grid needs the number of points": [GRID, "lora.r={type: int, minval: 4, maxval: 8}"],
    "lora.r: expected at least 1, got 0": [
        GRID,
        "lora.r={type: int, minval: 0, maxval: 8, count: 2}",
    ],
    "got 'adamw'": [GRID, "training.optim={type: categorical, vals: [adafactor, adamw]}"],
    "it is 8 batches, and training lasts 100": [ASHA, "training.max_steps=100"],
    "Use ZeRO-2": [ZERO3, "model.quantization=nf4"],
    "Set `training.max_grad_norm` alone": [ZERO3, "deepspeed.gradient_clipping=0.3"],
    "one slot sends nothing": ["training.optim=onebit_adam"],
    "Did you mean `slots_per_trial`?": ["resources.slots_per_trail=2"],
    "resources.priority": ["resources.priority=0"],
    "starts one process for 4 slots": [
        "resources.slots_per_trial=4",
        "entrypoint=python3 -m determined_llm.worker",
    ],
    "host_path: expected an absolute path": ["bind_mounts=[{host_path: data, container_path: /d}]"],
    "checkpoint_storage.bucket": ["checkpoint_storage.type=s3"],
    "HF_TOKEN looks like a secret": ["environment.environment_variables=[HF_TOKEN=abc]"],
    "runs/mine.csv is not uploaded": ["data.train=runs/mine.csv"],
    "../mine.csv is not uploaded": ["data.train=../mine.csv"],
    "is on no mount": ["data.train=/nowhere/mine.csv"],
    "Did you mean `exact_match`?": ["evaluation.metrics=exact_mach"],
}


@pytest.mark.parametrize("phrase", MISTAKES)
def test_mistake(project, phrase):
    check(project, *MISTAKES[phrase]).refused(phrase)


def test_all_at_once_and_none_in_a_sound_file(project):
    assert "Found no problem" in check(project).ok().stdout
    phrases = [
        "Did you mean `learning_rate`?",
        "no module `query`",
        "broken.jsonl, line 2",
        "resources.priority",
    ]
    check(project, *(o for phrase in phrases for o in MISTAKES[phrase])).refused(
        "4 problems", *phrases
    )
    check(project, "training.fp16=true").ok()
    mount = "bind_mounts=[{host_path: /absent, container_path: /absent}]"
    assert "not checked" in check(project, mount, "data.train=/absent/rows.jsonl").ok().stdout
    check(project, "training.fp16=true", flags=["--local"]).refused("needs a GPU")
    check(project, "data.train=../mine.csv", flags=["--local"]).ok()


@pytest.mark.parametrize(
    "mistakes",
    [
        {
            "model.dtyp=bfloat16": "Did you mean `dtype`?",
            "data.holdot=0.1": "Did you mean `holdout`?",
        },
        {"model=5": "model: expected a mapping", "data.max_length=long": "max_length: expected"},
        {
            "data.max_length=2048": "256 positions",
            "lora.target_modules=[query]": "no module `query`",
        },
    ],
    ids=str,
)
def test_a_mistake_in_model_or_data_hides_no_other(project, mistakes):
    others = [
        "broken.jsonl, line 2",
        "never reports 'eval_accuracy'",
        "wrong for cosine_with_min_lr",
    ]
    overrides = [*mistakes, *(override for phrase in others for override in MISTAKES[phrase])]
    check(project, *overrides).refused("5 problems", *mistakes.values(), *others)


def test_the_estimate_follows_the_rows(project):
    tokens = re.search(r"with ([\d,]+) tokens in a flat", check(project).ok().stdout)[1]
    assert 8 * 20 < int(tokens) < 8 * 100


def test_an_evaluation_with_a_wrong_metric_scores_nothing(project, tmp_path):
    job = {"task": "evaluate", "model": "models/llama", "input": "data/mine.csv"}
    searcher = {"name": "single", "metric": "eval_loss"}
    file = tiny.write_experiment(tmp_path / "job.yaml", job, searcher=searcher)
    for command in (("check", file, "--local"), ("run", file, "--out", tmp_path / "run")):
        detllm(*command, cwd=project).refused("searcher.metric: expected one of perplexity, loss")
    assert not (tmp_path / "run/scores").exists()


def test_the_upload(project, tmp_path):
    folder = shutil.copytree(project, tmp_path / "copy")
    token = "hf_" + "x" * 34
    (folder / "notes.txt").write_text(f"my token is {token}")
    assert token not in check(folder).refused("notes.txt would be uploaded").stderr
    with (folder / "dump.bin").open("wb") as stream:
        stream.truncate(100 * 2**20)
    check(folder).refused("dump.bin (100 MiB)")


def test_the_cheapest_change_that_fits(project):
    seven_billion = {"architecture": "llama", "tokenizer": "models/llama"}
    job = (
        f"model={json.dumps(seven_billion)}",
        "lora=false",
        "resources.slots_per_trial=8",
        "global_batch_size=64",
    )
    assert "It fits in 400 GB" in check(project, *job, flags=("--device-memory", 400)).ok().stdout
    message = (
        check(project, *job, flags=("--device-memory", 60)).refused("does not fit in 60 GB").stderr
    )
    lines = YAML(typ="safe").load(message.partition("these lines:")[2])["hyperparameters"]
    changes = [f"{key}={json.dumps(value)}" for key, value in flatten(lines).items()]
    assert changes == ["training.fsdp=true"]
    check(project, *job, *changes, flags=("--device-memory", 60)).ok()
    check(project, *job, flags=("--device-memory", 1)).refused("No setting makes it fit")


def count_every_model_as_large():
    rehearsal._MAX_PARAMETERS = 0


@pytest.mark.slow
def test_rehearsal_uses_the_uploaded_files_alone(project, tmp_path):
    result = check(
        project, "training.fp16=true", flags=["--rehearse"], before=count_every_model_as_large
    ).ok()
    for phrase in ("shrunken", "Paused at step 2 of 4", "Resuming at step 2", "Finished"):
        assert phrase in result.stderr
    check(project, "data.train=runs/mine.csv", flags=["--rehearse", "--local"]).refused(
        "no file or folder"
    )


@pytest.mark.long
def test_a_rehearsal_splits_layers_over_two_slots_at_most(project):
    split = ("deepspeed.tensor_parallel.autotp_size=4", "resources.slots_per_trial=4")
    result = check(project, *split, "lora=false", "samples=0", flags=["--rehearse"]).ok()
    assert "Rehearsed 4 steps" in result.stdout


_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LARGE = {
    "qlora_70b": (24, "llama", _LLAMA | {
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }),
    "long_context_8b": (80, "llama", _LLAMA | {"intermediate_size": 14336}),
    "experts_30b": (40, "qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", tiny.long_except([*LARGE, "const", "release"], tiny.RECIPES), ids=lambda path: path.stem
)
def test_no_recipe_gets_a_false_alarm(path, tmp_path):
    detllm("init", tmp_path / "work", "--recipe", path.stem).ok()
    assert read_yaml(tmp_path / "work/const.yaml") == read_yaml(path)
    if path.stem not in LARGE:
        check(tmp_path / "work").ok()
        if (tmp_path / "work/pipeline.yaml").exists():
            detllm("check", "pipeline.yaml", cwd=tmp_path / "work").ok()
        return
    card, architecture, shape = LARGE[path.stem]  # The Hub is not asked for these.
    AutoConfig.for_model(architecture, **shape).save_pretrained(tmp_path / "work/large")
    tiny.tokenizer().save_pretrained(tmp_path / "work/large")
    (tmp_path / "work/large/model.safetensors").touch()
    result = check(tmp_path / "work", "model.name=large", flags=("--device-memory", card))
    assert f"It fits in {card} GB" in result.ok().stdout
