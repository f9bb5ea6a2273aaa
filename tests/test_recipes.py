"""Every shipped recipe runs, shrunk by overrides to a tiny model and a little local data."""

import json

import pytest

from determined_llm.config.tasks import TASKS
from determined_llm.utils.trees import read_yaml, to_yaml
from tests.support import agents, families, tiny, vision
from tests.support.processes import detllm
from tests.support.walks import follow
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
    if "rewards" in job:
        rows = [{"prompt": row["prompt"], "answer": 3} for row in rows]
    if "prompt_template" in job.get("data", {}):
        rows = [
            {"text": row["prompt"], "category": "ab"[n % 2]} for n, row in enumerate(tiny.rows(40))
        ]
    if "expert" in job.get("parallel", {}):
        changes["model.name"] = str(families.save(tmp_path / "experts", "qwen3_moe"))
    changes |= {f"parallel.{key}": 2 for key in job.get("parallel", {})}
    if "images" in job:
        changes["model.name"] = str(vision.save(tmp_path / "seeing", "idefics3"))
        rows = vision.rows(tmp_path, 20)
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
        if split in ("train", "validation") and sources:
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
    if "agent" in job:
        changes["model.name"] = str(agents.save_calculating_model(tmp_path / "caller"))
        changes["data.max_length"] = 1000
        changes["grpo.max_completion_length"] = 200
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


CALCULATOR = (tiny.ROOT / "docs/tutorial-calculator.md").read_text()


@pytest.mark.slow
def test_the_calculator_tutorials_commands(tmp_path):
    def shorten(folder, model):
        for name in ("calculator_examples.yaml", "const.yaml"):
            config = read_yaml(folder / name)
            job = config["hyperparameters"]
            job["training"] |= {"max_steps": 2}
            job["data"]["max_length"] = 1000
            if "agent" not in job:
                job["model"]["name"] = str(model)
            (folder / name).write_text(to_yaml(config))
        for path in folder.glob("experiments/calculator/*.jsonl"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:6]))

    model = agents.save_calculating_model(tmp_path / "tiny")
    said = follow(CALCULATOR, tmp_path, model, shorten=shorten)
    assert "an episode offers `calculator`" in said and "call_accuracy" in said
    assert "tool" in (tmp_path / "calc/calculator-model/README.md").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_the_calculator_triples_the_score_and_grpo_adds_to_it(tmp_path):
    """This is the tutorial as it stands, on SmolLM2-135M-Instruct."""
    follow(CALCULATOR, tmp_path, None, shorten=lambda *_: None)

    def score(model, *flags):
        rows = ("--data", "experiments/calculator/test.jsonl", "--metric", "numeric_match")
        flags += ("--no-perplexity", "--max-new-tokens", 64, "--json")
        result = detllm("evaluate", "--model", model, *rows, *flags, cwd=tmp_path / "calc")
        return json.loads(result.ok().stdout)["numeric_match"]

    tool = ("--tool", "experiments/calculator/tools.py:calculator")
    alone = max(score("HuggingFaceTB/SmolLM2-135M-Instruct"), score("runs/calculator-grpo"))
    after_examples = score("runs/calculator-examples", *tool)
    assert after_examples >= 3 * max(alone, 0.1)
    assert score("runs/calculator-grpo", *tool) > after_examples
