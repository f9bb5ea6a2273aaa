"""What `startup-hook.sh` installs in a container, and what a job needs there."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from determined_llm.config.experiment import load_experiment
from determined_llm.config.job import Job
from determined_llm.evaluation.metrics import _BUILT_IN_METRICS, _SYNONYMS_OF_LABELS
from determined_llm.pipeline.checking import Review
from determined_llm.preflight.needs import BUILT_IN_METRICS, needed_modules
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import EXTRAS, deferring_extras, needing_vision_extra
from determined_llm.utils.trees import read_yaml
from tests.support import tiny
from tests.test_layout import PACKAGE, imports

REQUIREMENTS = (tiny.ROOT / "requirements.txt").read_text()
LINES = re.findall(r"^([\w-]+)\S*(?:  # for: (.*?)  #)?", REQUIREMENTS, re.M)
COMMON = {name for name, modules in LINES if not modules}
OPTIONAL_MODULES = {module for _, modules in LINES for module in modules.split()}
DEMO = read_yaml(tiny.ROOT / "const.yaml")

# It has no settings, and cannot fetch uv.
RECORDING_PIP = "import sys; print(*sys.argv[3:]); sys.exit('--target' in sys.argv)"


def with_their_requirements(names):
    found = set()
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            required = map(Requirement, importlib.metadata.requires(name) or [])
            waiting += [r.name for r in required if not r.marker or r.marker.evaluate()]
    return found


def test_the_requirements_cover_every_import():
    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(text).name) for text in project["dependencies"]}
    assert declared <= {name for name, _ in LINES}
    assert set(EXTRAS) <= OPTIONAL_MODULES | COMMON

    common = {name.replace("-", "_") for name in with_their_requirements(COMMON)}
    common |= {"PIL", "ruamel"}  # Their packages have other names.
    imported = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imports(path)}
    imported -= {*sys.stdlib_module_names, "determined_llm"}
    # flash_attn is used only where an image has it, and math_verify brings its parser.
    assert imported - common - OPTIONAL_MODULES == {"flash_attn", "latex2sympy2_extended"}


def needs_of(**changes):
    return needed_modules(Job.model_validate(DEMO["hyperparameters"] | changes)) & OPTIONAL_MODULES


def test_a_jobs_needs_follow_from_its_settings(tmp_path):
    (tmp_path / "mine.py").write_text("import helper\n")
    (tmp_path / "helper.py").write_text("from math_verify.grader import verify\n")
    assert set(BUILT_IN_METRICS) == {*_BUILT_IN_METRICS, *_SYNONYMS_OF_LABELS}
    assert needs_of() == set()
    assert needs_of(data={"train": "wandb/deepspeed/rouge.jsonl"}) == set()
    assert needs_of(evaluation={"metrics": ["rouge", "accuracy"]}) == {"rouge_score"}
    assert needs_of(evaluation={"metrics": ["math", "bleu"]}) == {"math_verify", "evaluate"}
    assert needs_of(evaluation={"metrics": [f"{tmp_path}/mine.py:f"]}) == {"math_verify"}
    assert needs_of(evaluation={"lm_eval": ["piqa"]}) == {"lm_eval"}
    assert needs_of(rewards={"close": {"metric": "rougeL"}}) == {"rouge_score"}
    assert needs_of(training={"report_to": ["wandb"], "deepspeed": "a"}) == {"wandb", "deepspeed"}
    assert needs_of(export={"gguf": "f16", "dvc": True}) == {"sentencepiece", "dvc"}
    assert needs_of(images={}) == {"torchvision", "num2words"}


def without(modules):
    for name in list(sys.modules):
        if name.partition(".")[0] in modules:
            del sys.modules[name]
    sys.modules.update(dict.fromkeys(modules))


def test_a_job_runs_with_its_needs_alone(run):
    metrics = ["token_f1", "rouge"]
    settings = (f"evaluation.metrics={metrics}", "generation.max_new_tokens=2")
    settings += ("training.max_steps=1",)
    absent = OPTIONAL_MODULES - needs_of(evaluation={"metrics": metrics})
    assert "rougeL" in run("a", *settings, fault=(without, absent)).ok().stderr


def test_a_driver_needs_none_of_its_stages_extras(monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    for module in OPTIONAL_MODULES:
        monkeypatch.setitem(sys.modules, module, None)
    pipeline = load_experiment(tiny.ROOT / "experiments/pipelines/release.yaml")
    values = pipeline.points()[0]
    tune, score, publish, _ = values["stages"]
    tune["set"] = {"training.report_to": "wandb"}
    score["set"]["evaluation.metrics"] = ["rouge", "bleu"]
    score["require"] = {"bleu": {"min": 0.1}}
    publish["set"]["export.gguf"] = "f16"
    job = Job.model_validate(values)
    assert needed_modules(job) == set()
    with deferring_extras():
        assert Review(pipeline, job.stages, on_cluster=True).problems == []
    assert len(Review(pipeline, job.stages, on_cluster=True).problems) == 3


@pytest.fixture
def hook(tmp_path):
    """Runs the hook with a pip that only records, and returns the requirements that pip got."""
    (tmp_path / "determined_llm").symlink_to(PACKAGE)
    (tmp_path / "pip.py").write_text(RECORDING_PIP)

    def start(config, requirements):
        (tmp_path / "requirements.txt").write_text(requirements)
        env = {
            "PATH": f"{sys.prefix}/bin:/usr/bin:/bin",
            "DET_EXPERIMENT_CONFIG": json.dumps(config),
            "DET_HPARAMS": json.dumps(config["hyperparameters"]),
        }
        command = ["bash", "-ec", f"source {tiny.ROOT}/startup-hook.sh"]
        output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        return {word for word in output.split() if not word.startswith("-")}

    return start


def met_requirements():
    """Return requirements.txt without its pins, as these tests also run on other versions."""
    return re.sub(r"==\S+", "", REQUIREMENTS)


def extras_given(hook, config):
    """Return what the hook installs beyond the common part, if no optional line is met."""
    unmet = re.sub(r"(?=  # for)", "==0", met_requirements())
    return {text.removesuffix("==0") for text in hook(config, unmet) if text.endswith("==0")}


def test_the_hook_installs_a_jobs_needs_and_nothing_that_is_there(hook):
    assert hook(DEMO, met_requirements()) == set()
    job = DEMO["hyperparameters"] | {"evaluation": {"metrics": ["rouge"]}}
    config = DEMO | {"name": "wandb or deepspeed", "hyperparameters": job}
    assert extras_given(hook, config) == {"rouge-score"}


def test_a_users_script_and_lines_go_by_the_patterns(hook):
    script = {"entrypoint": "python3 mine.py --wandb", "hyperparameters": {"metrics": ["math"]}}
    expected = {"wandb", "evaluate", "math-verify", "antlr4-python3-runtime"}
    assert extras_given(hook, script) == expected
    lines = "always>=1\nmatching  # if: mine\nother  # if: theirs\n"
    assert hook(script, lines) == {"always>=1", "matching"}


def test_the_hook_keeps_a_later_harness(hook, tmp_path):
    info = tmp_path / "determined-0.42.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: determined\nVersion: 0.42.0\n")
    given = hook({"hyperparameters": {}}, "determined==0.38.1\nabsent\n")
    assert given == {"determined==0.42.0", "absent"}


@pytest.mark.parametrize(
    ("torch", "torchvision", "expected"),
    [
        ("2.12.1", None, "0.27.1"),
        ("2.12.1+cu128", "0.27.1+cu128", "0.27.1+cu128"),
        ("2.12.1+cpu", None, None),
    ],
)
def test_the_hook_asks_only_for_a_torchvision_that_suits_the_images_torch(
    hook, tmp_path, torch, torchvision, expected
):
    for name, version in (("torch", torch), ("torchvision", torchvision or "")):
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    given = hook({"hyperparameters": {}}, "torch==2.13.0\ntorchvision==0.28.0\nabsent\n")
    assert given - {f"torch=={torch}", "absent"} == (
        {f"torchvision=={expected}"} if expected else set()
    )


def test_a_missing_torchvision_is_named_with_a_command_that_keeps_torch(monkeypatch):
    def load(error):
        with needing_vision_extra("some/model"):
            raise error

    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.12.1+cu128")
    with pytest.raises(UserError, match=r"torch==2.12.1\+cu128 torchvision==0.27.1\+cu128"):
        load(ImportError("PixtralProcessor requires the Torchvision library"))
    with pytest.raises(ImportError, match="timm"):
        load(ImportError("It requires timm"))
