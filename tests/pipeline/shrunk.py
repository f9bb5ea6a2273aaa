"""The shipped pipelines, with their stages cut down to a tiny model and a little data."""

from determined_llm.utils.trees import read_yaml
from tests.support import tiny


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


def stage(config, name):
    return next(each for each in config["hyperparameters"]["stages"] if each["name"] == name)
