"""The shipped pipelines, with their stages cut down to a tiny model and a little data."""

from determined_llm.utils.trees import read_yaml
from tests.support import agents, tiny


def recipe(name, folder, model, searches=True):
    """`folder` gets the data, which the stages name relative to it."""
    config = read_yaml(tiny.ROOT / f"experiments/pipelines/{name}.yaml")
    tiny.write_jsonl(folder / "rows.jsonl", tiny.rows(24))
    tiny.write_jsonl(folder / "test.jsonl", tiny.rows(4, seed=1))
    texts = [{"text": f"{row['prompt']} ตะเกียง เสีย"} for row in tiny.rows(70)]
    tiny.write_jsonl(folder / "thai.jsonl", texts[:60])
    tiny.write_jsonl(folder / "thai_test.jsonl", texts[60:])
    short = {"input": "test.jsonl", "generation.max_new_tokens": 4}
    tune = {"model.name": model, "data": {"train": "rows.jsonl", "max_length": 96}}
    tune |= {"training.max_steps": 2, "reproducibility.experiment_seed": 1}
    tune |= {"searcher.max_time": 2, "searcher.max_trials": 2}
    if not searches:
        tune = {key: value for key, value in tune.items() if key[:2] not in ("se", "re")}
        tune |= {"searcher": {"name": "single", "metric": "eval_loss"}}
        tune |= {"lora.r": 4, "training.learning_rate": 0.01}
    changes = {
        "release": {"tune": tune, "score": short, "answer": short},
        "thai": {
            "tokenizer": {
                "tokenizer": {"vocab_size": 320, "merge_into": model},
                "data.train": "thai.jsonl",
            },
            "prepare": {"model.name": model, "data": {"train": "thai.jsonl", "max_length": 32}},
            "pretrain": {
                "model.name": model,
                "data.max_length": 32,
                "global_batch_size": 4,
                "training.max_steps": 4,
            },
            "score": {"input": "thai_test.jsonl"},
        },
    }[name]
    for stage in config["hyperparameters"]["stages"]:
        stage["set"] = stage.get("set", {}) | changes.get(stage["name"], {})
        if "require" in stage:
            stage["require"] = {"perplexity": {"max": 1000}}
    return config


def raw_to_release(folder, model, config=None):
    """`folder` gets raw rows, and a teacher that says "It is 3." or "It is 7." at random.

    Of the 16 raw rows, 12 are clean. The teacher can get 10 of those right.
    """
    config = config or read_yaml(tiny.ROOT / "experiments/pipelines/raw_to_release.yaml")
    agents.save_model(folder / "teacher", calls=[])
    prompts = [row["prompt"] for row in tiny.rows(16)]
    rows = [{"prompt": prompt, "answer": (3, 7)[n % 2]} for n, prompt in enumerate(prompts)]
    rows[10]["answer"] = rows[11]["answer"] = 5
    faulty = [
        rows[0],
        rows[1] | {"prompt": prompts[1].upper()},
        rows[15],
        rows[12] | {"answer": ""},
    ]
    tiny.write_jsonl(folder / "raw_sums.jsonl", rows[:12] + faulty)
    tiny.write_jsonl(folder / "test_sums.jsonl", rows[13:])
    changes = {
        "clean": {"input": "raw_sums.jsonl", "curate.exclude": ["test_sums.jsonl"]},
        "teach": {"model.name": "teacher", "generation.n": 12},
        "tune": {"model.name": model, "data.max_length": 200, "training.max_steps": 2},
        "score": {"input": "test_sums.jsonl", "generation.max_new_tokens": 2},
    }
    for each in config["hyperparameters"]["stages"]:
        each["set"] |= changes.get(each["name"], {})
    stage(config, "teach")["require"] = {"outputs": {"min": 10, "max": 10}, "errors": {"max": 0}}
    stage(config, "score")["require"] = {"numeric_match": {"min": 0}}
    return config


def stage(config, name):
    return next(each for each in config["hyperparameters"]["stages"] if each["name"] == name)
