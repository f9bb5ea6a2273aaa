"""Every shipped recipe runs, shrunk by overrides to a tiny model and a little local data."""

import json

import pytest

from determined_llm.config.tasks import TASKS
from determined_llm.utils.trees import read_yaml
from tests.support import families, tiny
from tests.support.processes import detllm
from tests.training.test_methods import ROWS


def shrinking(config, tmp_path, model_dir):
    job, changes = config["hyperparameters"], {}
    task, model = job["task"], job.get("model", {})
    if "architecture" in model:
        shape = tiny.shape(model["architecture"]) | {"vocab_size": 320}
        shape["num_hidden_layers"] = 4 if "modules" in model else 2
        changes["model.config"] = model["config"] | shape
        changes["model.tokenizer"] = str(model_dir)
    elif model:
        changes["model.name"] = str(model_dir)
    texts = [{"text": f"{row['prompt']} ตะเกียง เสีย"} for row in tiny.rows(60)]
    rows = ROWS.get(TASKS[task].rows, texts if task == "tokenizer" else tiny.rows(20)) * 2
    if "prompt_template" in job.get("data", {}):
        rows = [
            {"text": row["prompt"], "category": "ab"[n % 2]} for n, row in enumerate(tiny.rows(40))
        ]
    if "expert" in job.get("parallel", {}):
        changes["model.name"] = str(families.save(tmp_path / "experts", "qwen3_moe"))
    changes |= {f"parallel.{key}": 2 for key in job.get("parallel", {})}
    if "teacher" in job:
        changes["teacher.name"] = str(model_dir)
    file = str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    if "name" in model and "tokenizer" in model:
        detllm(
            "tokenizer", "train", "--data", file, "--vocab-size", 320, "--out", tmp_path / "new"
        ).ok()
        detllm("tokenizer", "merge", model_dir, tmp_path / "new", "--out", tmp_path / "merged").ok()
        changes["model.tokenizer"] = str(tmp_path / "merged")
    for split, sources in job.get("data", {}).items():
        if split in ("train", "validation"):
            named = isinstance(sources, dict) and "path" not in sources
            changes[f"data.{split}"] = (
                {n: {"path": file, "weight": s.get("weight")} for n, s in sources.items()}
                if named
                else file
            )
    if task == "tokenizer":
        changes["tokenizer.vocab_size"] = 320
        if "merge_into" in job["tokenizer"]:
            changes["tokenizer.merge_into"] = str(model_dir)
    elif "data" in job:
        changes["data.max_length"] = 96
    if "training" in job:
        changes |= {"global_batch_size": 4, "training.max_steps": 2, "training.fp16": False}
    if "input" in job:
        changes["input"] = file
    if "max_new_tokens" in job.get("generation", {}):
        changes["generation.max_new_tokens"] = 4
    if "against" in job.get("evaluation", {}):
        changes["evaluation.against"] = str(model_dir)
    if "lm_eval" in job.get("evaluation", {}):
        own = {
            "task": "mine",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": file},
            "test_split": "train",
        }
        own |= {
            "output_type": "loglikelihood",
            "doc_to_text": "prompt",
            "doc_to_target": "completion",
        }
        (tmp_path / "task.yaml").write_text(json.dumps(own | {"metric_list": [{"metric": "acc"}]}))
        changes["evaluation.lm_eval"] = [str(tmp_path / "task.yaml")]
    if "max_time" in config["searcher"]:
        changes |= {"searcher.max_time": 2, "searcher.time_metric": "batches"}
    if "max_trials" in config["searcher"]:
        changes["searcher.max_trials"] = 2
    return [
        word
        for key, value in changes.items()
        for word in ("--config", f"{key}={json.dumps(value)}")
    ]


IN_CI = ["distill", "evaluate", "experts_30b", "hybrid", "infer", "kto", "new_language", "prepare"]


@pytest.mark.slow
@pytest.mark.parametrize("path", tiny.long_except(IN_CI, tiny.JOBS), ids=lambda path: path.stem)
def test_recipe_runs(path, tmp_path, model_dir):
    config = read_yaml(path)
    slots = min(max(config["resources"]["slots_per_trial"], 1), 2)
    flags = ("--out", tmp_path / "run", "--slots", slots, *shrinking(config, tmp_path, model_dir))
    log = detllm("run", path, *flags, cwd=tiny.ROOT).ok().stderr
    assert ("is the best" if path.parent.name == "searchers" else "detllm: Finished") in log
    assert " failed at step" not in log
