import re
import shutil
import subprocess
import sys

import pytest

from determined_llm.config.experiment import WORKER, load_experiment
from determined_llm.local.run import checked_job
from determined_llm.utils.errors import REFUSAL_PREFIX, UserError
from determined_llm.utils.secrets import secret_variable
from determined_llm.utils.trees import merged, read_yaml, to_yaml
from tests.support import tiny

CONST = tiny.ROOT / "const.yaml"


def job_with(*overrides, slots=1):
    return checked_job(load_experiment(CONST, overrides), slots)


@pytest.mark.parametrize("path", tiny.RECIPES, ids=lambda path: path.name)
def test_shipped_recipes_are_valid(path):
    experiment = load_experiment(path)
    assert experiment.config["log_policies"][0]["pattern"] == REFUSAL_PREFIX
    assert experiment.config["environment"]["image"] in (tiny.ROOT / "Dockerfile").read_text()
    if experiment.command == WORKER:
        assert checked_job(experiment, experiment.slots).task


def test_values_read_as_det_reads_them():
    job = job_with(
        "training.learning_rate=2e-5",
        "hyperparameters.training.save_strategy=no",
        "training.eval_strategy=false",
        "training.max_steps=1e3",
        "lora.target_modules=q_proj,v_proj",
        "data.train.fraction=0.5",
        "global_batch_size={type: const, val: 4}",
    )
    assert job.training["learning_rate"] == 2e-5
    assert job.training["save_strategy"] == job.training["eval_strategy"] == "no"
    assert repr(job.training["max_steps"]) == "1000"
    assert job.lora["target_modules"] == ["q_proj", "v_proj"]
    assert job.data.train[""].model_dump(exclude_defaults=True) == {
        "path": "experiments/support/train.jsonl",
        "fraction": 0.5,
    }
    assert job.global_batch_size == 4


MISTAKES = {
    "task=stf": "hyperparameters.task: expected 'sft'",
    "modle.name=x": "hyperparameters.modle: unknown key. Did you mean `model`?",
    "data.max_len=3": "hyperparameters.data.max_len: unknown key. Did you mean `max_length`?",
    "data.validation.fracton=0.1": "data.validation.fracton: unknown key. Did you mean `fraction`?",
    "data.columns={question: prompt}": "columns.question: unknown role",
    "learning_rate=1": "Move it under `training`",
    "training.learning_rate=abc": "training.learning_rate: expected a number, got 'abc'",
    "training.max_steps=true": "training.max_steps: expected a whole number",
    "training.bf16=no": "training.bf16: expected true or false, got the text 'no'",
    "training.lr_scheduler_type=cosin": "Did you mean `cosine`?",
    "training.weight_decay=-1": "training.weight_decay: expected at least 0",
    "training.warmup_ratio=0.1": "write `warmup_steps`",
    "training.fsdp=full_shard": "training.fsdp: expected true or false",
    "training.hub_token=hf_secret": "HF_TOKEN",
    "training.gradient_accumulation_steps=3": "do not make global_batch_size 8",
    "lora.lora_alfa=1": "Did you mean `lora_alpha`?",
    "lora.r=0": "lora.r: expected at least 1",
    "min_checkpoint_period.batches=5": "Set `training.save_steps`",
    "resources.slot_per_trial=2": "Did you mean `slots_per_trial`?",
    "searcher.max_length=5": "Set `training.max_steps`",
}


def test_all_mistakes_come_together_each_with_its_path():
    with pytest.raises(UserError) as raised:
        job_with(*MISTAKES)
    message = str(raised.value)
    assert message.startswith(f"{len(MISTAKES)} problems")
    assert [phrase for phrase in MISTAKES.values() if phrase not in message] == []
    assert "hf_secret" not in message


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("output=somewhere", "task sft does not use it"),
        ("data.train={a: {path: a, weight: 1}, b: b}", "only some sources have a `weight`"),
        ("data.holdout=0.1", "Remove one of the two"),
        ("training.learning_rate={type: log, base: 10, minval: -5, maxval: -3}", "range to search"),
        ("model.config.rope_theta=5", "would be lost"),
        ("nonsense", "expected KEY=VALUE"),
        ("model=null", "hyperparameters.model: task sft needs it"),
    ],
)
def test_conflicts(override, phrase):
    with pytest.raises(UserError, match=phrase):
        job_with(override)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("name: a\nname: b", "duplicate key"),
        ("name: 2026-13-01", "not valid YAML"),
        ("- a", "expected an experiment file"),
        ("task: sft\nhyperparameter: {}", "Move it under `hyperparameters`"),
        ("searcher: single", "searcher: expected a mapping"),
    ],
)
def test_bad_files(tmp_path, text, phrase):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=phrase):
        checked_job(load_experiment(tmp_path / "job.yaml"), 1)


def const_with(tmp_path, addition, *overrides):
    (tmp_path / "job.yaml").write_text(to_yaml(merged(read_yaml(CONST), addition)))
    return load_experiment(tmp_path / "job.yaml", overrides)


def test_keys_that_only_a_later_master_knows_are_kept_for_it(tmp_path, capsys):
    addition = {
        "quota": {"team": "a"},
        "resources": {"topology": "ring"},
        "searcher": {"patience_policy": "none", "max_trial": None},
        "bind_mounts": [{"host_path": "/a", "container_path": "/a", "selinux": "z"}],
    }
    experiment = const_with(tmp_path, addition, "quota.team=b")
    assert checked_job(experiment, 1).task == "sft"
    assert experiment.config["quota"] == {"team": "b"}
    unknown = {"quota", "resources.topology", "searcher.patience_policy", "bind_mounts.0.selinux"}
    assert set(experiment.unknown_keys) == unknown
    assert set(re.findall(r"(\S+): Determined 0.38.1 has no", capsys.readouterr().err)) == unknown


@pytest.mark.parametrize(
    ("addition", "meant"),
    [
        ({"max_restart": 1}, "max_restarts"),
        ({"hparams": {}}, "hyperparameters"),
        ({"trainng": {}}, "hyperparameters.training"),
        ({"learning_rate": 1}, "hyperparameters.training.learning_rate"),
        ({"slots_per_trial": 2}, "resources.slots_per_trial"),
        ({"reproducibility": {"seed": 1}}, "experiment_seed"),
        ({"environment": {"variables": []}}, "environment_variables"),
        ({"searcher": {"smaller_better": False}}, "smaller_is_better"),
        ({"checkpoint_storage": {"endpoint": "http://a"}}, "endpoint_url"),
    ],
)
def test_a_slip_in_determineds_sections_is_refused(tmp_path, addition, meant):
    with pytest.raises(UserError, match=f"unknown key. Did you mean `{meant}`"):
        checked_job(const_with(tmp_path, addition), 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "job.yaml").write_text(CONST.read_text(), encoding, newline="\r\n")
    assert load_experiment(tmp_path / "job.yaml").config == load_experiment(CONST).config


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("prompt_template", "Translate: {sentence}", ...),
        ("prompt_template", "{sentence}", ...),
        ("prompt_template", "Hello, {name} # one, two\nReply: ", ...),
        ("prompt_template", '"{word}" means "', ...),
        ("prompt_template", "[INST] {q} [/INST]", ...),
        ("prompt_template", "'{a}, {b}'", "{a}, {b}"),
        ("prompt_template", '"{a}\\n"', "{a}\n"),
        ("prompt_template", "null", None),
        ("prompt_template", "{type: const, val: x}", {"type": "const", "val": "x"}),
        ("stop", "###", ...),
        ("stop", "Question:, 5", ["Question:", "5"]),
        ("stop", "[a, 'b,c']", ["a", "b,c"]),
        ("seed", "5", 5),
    ],
)
def test_a_key_that_takes_text_gets_it_as_typed(key, text, value):
    experiment = load_experiment(CONST, [f"generation.{key}={text}"])
    given = experiment.section("hyperparameters")["generation"][key]
    assert given == (text if value is ... else value)


def test_an_override_changes_one_use_of_an_alias(tmp_path):
    (tmp_path / "job.yaml").write_text("hyperparameters: {a: &both {x: 1}, b: *both}")
    changed = load_experiment(tmp_path / "job.yaml", ["a.x=2"]).section("hyperparameters")
    assert changed == {"a": {"x": 2}, "b": {"x": 1}}


def test_counts_and_switches_are_not_secrets():
    harmless = ["MAX_TOKENS=512", "TOKEN_LIMIT=4096", "NUM_PASSES=3", "EOS_TOKEN=</s>"]
    harmless += ["HF_HUB_DISABLE_IMPLICIT_TOKEN=1", "HF_TOKEN_PATH=/mnt/token"]
    secret = ["HF_TOKEN=hf_x", "DB_PASS=123456", "PGPASSWORD=1", "API_KEY_2=4711", "TOKENS=a,b"]
    secret += ["MAX_TOKENS=hf_x", "PROXY=http://me:pw@host"]
    assert list(filter(secret_variable, harmless + secret)) == secret


def test_the_hook_stops_on_an_old_image(tmp_path):
    for name in ("startup-hook.sh", "requirements.txt"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    (tmp_path / "torch-2.3.0.dist-info").mkdir()
    (tmp_path / "torch-2.3.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.3.0a0\n")
    result = subprocess.run(
        ["bash", "-exc", "source startup-hook.sh; echo went on"],
        cwd=tmp_path,
        env={"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count(REFUSAL_PREFIX) == 1
    assert "torch 2.3.0a0" in result.stderr and "environment.image" in result.stderr


def test_the_cluster_installs_the_tested_versions():
    pins = [
        set(re.findall(r"^[\w-]+==\S+", (tiny.ROOT / name).read_text(), re.M))
        for name in ("requirements.txt", "constraints.txt")
    ]
    # torchao is left out of the tested environment: transformers imports it wherever it is.
    assert {pin.partition("=")[0] for pin in pins[0] - pins[1]} == {"torchao"}
