"""Writes the starter pipeline that `detllm init` adds to a training experiment.

Its stages are `tune` (a learning-rate search), `score` (an evaluation of the best model, if there
is suitable data) and `publish` (an export). A stage's `set` holds overrides for its experiment
file.
"""

import contextlib
import itertools
import math
from pathlib import Path
from typing import Any

from determined_llm.config.data import Source
from determined_llm.config.experiment import read_config
from determined_llm.config.stages import INHERITED
from determined_llm.config.tasks import TASKS, TaskSpec
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.row_kinds import row_kind
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import to_yaml

_TEST_SHARE = 0.1
_TRIALS = 4
_SAMPLE_ROWS = 300
_PROMPT_ROLES = ("prompt", "context", "messages", "text", "input_ids")
_NOTE = """\
# {steps} the best model.
#   On this machine: detllm run pipeline.yaml
#   On a cluster:    det experiment create pipeline.yaml .
"""
_GATE_NOTE = """\
# To export only a good model, give the stage `score` a bound on one of its scores, as in
#   require: {exact_match: {min: 0.7}}    or    require: {perplexity: {max: 3}}
"""


def write_pipeline(config: dict[str, Any], recipes: dict[str, Path], folder: Path) -> None:
    """Write `pipeline.yaml` and `stages/` into `folder`. Do nothing if `config` does not train.

    `config` is the content of the folder's `const.yaml`. `recipes` maps names to the shipped
    example experiment files, which are the templates for the pipeline and its other stages.
    """
    job = config["hyperparameters"]
    if job.get("task") not in TASKS or not TASKS[job["task"]].method:
        return
    tune: dict[str, Any] = {"name": "tune", "config": "const.yaml", "set": _search(config)}
    publish: dict[str, Any] = {
        "name": "publish",
        "config": "stages/export.yaml",
        "set": {"model.name": "${tune}"},
    }
    stages: list[dict[str, Any]] = [tune, publish]
    (folder / "stages").mkdir()
    _write_stage(folder / "stages/export.yaml", recipes["export"], {"task": "export"})
    scoring = _scoring(job, tune["set"], folder)
    if scoring:
        _write_stage(folder / "stages/evaluate.yaml", recipes["evaluate"], scoring)
        stages.insert(1, publish | {"name": "score", "config": "stages/evaluate.yaml"})
        publish["after"] = ["score"]
    pipeline = read_config(recipes["release"])
    pipeline["name"] = f"{config['name']}-pipeline"
    pipeline |= {key: config[key] for key in INHERITED if key in config}
    pipeline["hyperparameters"]["stages"] = stages
    if scoring:
        note = _NOTE.format(steps="Searches, and then scores and exports") + _GATE_NOTE
    else:
        note = _NOTE.format(steps="Searches, and exports")
    (folder / "pipeline.yaml").write_text(note + to_yaml(pipeline), encoding="utf-8")


def _search(config: dict[str, Any]) -> dict[str, Any]:
    """Return overrides for a grid search from about 1/3 to 3 times the job's learning rate.

    Return `{}` if the experiment is already a search.
    """
    if config["searcher"]["name"] != "single":
        return {}
    job = config["hyperparameters"]
    training = TASKS[job["task"]].training | job.get("training", {})
    rate = training.get("learning_rate", 5e-5)
    middle = round(math.log10(rate), 1)
    ends = {"minval": round(middle - 0.5, 1), "maxval": round(middle + 0.5, 1), "count": _TRIALS}
    return {"searcher.name": "grid", "training.learning_rate": {"type": "log", "base": 10} | ends}


def _scoring(job: dict[str, Any], tuning: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """Return the hyperparameters of the stage `score`, or None if no data suits `evaluate`.

    `tuning` holds the training stage's overrides, which `_test_rows` may change.
    """
    task = TASKS[job["task"]]
    if task.reads_binary_labels or task.reads_prompts:
        return None
    source = _test_rows(job["data"], task, tuning, folder)
    if source is None:
        return None
    evaluation = {}
    # Compare with the base model, except for a reward model or a model trained from scratch.
    if not task.is_reward_model and "architecture" not in job["model"]:
        evaluation["against"] = "base"
    if "metrics" in job.get("evaluation", {}):
        evaluation["metrics"] = job["evaluation"]["metrics"]
    scoring = {"task": "evaluate", "input": source, "evaluation": evaluation}
    if "generation" in job:
        scoring["generation"] = job["generation"]
    return scoring


def _test_rows(
    data: dict[str, Any], task: TaskSpec, tuning: dict[str, Any], folder: Path
) -> dict[str, Any] | None:
    """Return the settings of the data source to evaluate on, or None if there is no suitable one.

    `data.validation` is preferred, then a test or validation split of the training source. Failing
    that, 10% of the training rows are used, grouped by prompt. In that case `tuning`, the training
    stage's overrides, is changed in place to exclude those rows.
    """
    rows = data.get("validation") or data["train"]
    if not (isinstance(rows, str) and (folder / rows).exists()):
        return None
    source: dict[str, Any] = {"path": rows}
    if data.get("validation"):
        return source
    opened = open_source(Source(path=str(folder / rows)), "--data", "train")
    for split in ("test", "validation"):
        if opened.has_other_split(split):
            return source | {"split": split}
    if any(format_of(path) == "text" for path in opened.paths):
        return None
    by = _prompt_columns(folder / rows, data, task)
    tuning["data.train"] = source | {"fraction": -_TEST_SHARE, "by": by}
    return source | {"fraction": _TEST_SHARE, "by": list(by)}


def _prompt_columns(path: Path, data: dict[str, Any], task: TaskSpec) -> list[str]:
    """Return the columns that form the prompts of the first rows, stopping at any read error."""
    layouts = row_kind(task.rows).layouts(data.get("columns"), data.get("prompt_template"))
    columns: list[str] = []
    # Ignore unreadable data here, since `detllm init` reports it separately.
    with contextlib.suppress(UserError):
        rows = open_source(Source(path=str(path)), "--data", "train").rows(layouts.is_header)
        for row in itertools.islice(rows, _SAMPLE_ROWS):
            roles = layouts.read(row).roles
            prompt_names = [name for role in _PROMPT_ROLES for name in roles.get(role, ())]
            # A pair's chats may hold their prompt.
            columns += prompt_names or roles.get("chosen", [])
            columns += roles.get("image", [])  # Many pictures may come with one question.
    return list(dict.fromkeys(columns))


def _write_stage(path: Path, recipe: Path, job: dict[str, Any]) -> None:
    config = read_config(recipe) | {"name": job["task"], "hyperparameters": job}
    config = {key: value for key, value in config.items() if key not in INHERITED}
    config["searcher"]["metric"] = "none"
    note = "# A stage of pipeline.yaml, which names the model.\n"
    path.write_text(note + to_yaml(config), encoding="utf-8")
