"""The pipeline that `init` writes, on rows with pictures: a search, its scores and an export."""

import json
import os

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from determined_llm.forward.feature_store import FeaturesOnDisk
from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.trees import read_yaml, to_yaml
from tests.support import tiny, vision
from tests.support.processes import detllm

WORDS = {"red": "box", "blue": "lamp"}
PICTURES = 20


def note_each_kept_picture():
    put = FeaturesOnDisk.put

    def noting(store, picture, encoded):
        os.write(2, f"\nencoded {picture.digest}\n".encode())
        put(store, picture, encoded)

    FeaturesOnDisk.put = noting


def write_rows(folder):
    """All rows ask the same, so only a picture's colour tells the answer."""
    rows = []
    for number in range(PICTURES):
        colour = list(WORDS)[number % 2]
        Image.new("RGB", (30 + number, 24), colour).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "prompt": "what", "completion": WORDS[colour]})
    return tiny.write_jsonl(folder / "rows.jsonl", rows)


@pytest.mark.slow
def test_a_search_encodes_each_picture_once_and_its_best_model_is_scored_and_exported(tmp_path):
    model = vision.save(tmp_path / "base", "idefics3")
    work = tmp_path / "work"
    detllm("init", work, "--model", model, "--data", write_rows(tmp_path)).ok()
    config = read_yaml(work / "const.yaml")
    job = config["hyperparameters"]
    del job["lora"]
    job["images"] = {"processor": {"do_image_splitting": False}}
    job["data"]["holdout"] = 0.2
    job["training"] = {"max_steps": 24}
    job |= {"global_batch_size": 4, "samples": 0}
    (work / "const.yaml").write_text(to_yaml(config))
    pipeline = read_yaml(work / "pipeline.yaml")
    tune, score, _ = pipeline["hyperparameters"]["stages"]
    tune["set"]["training.learning_rate"] = {"type": "categorical", "vals": [1e-6, 1e-2]}
    score["set"] |= {"evaluation.metrics": ["exact_match"], "generation.max_new_tokens": 4}
    (work / "pipeline.yaml").write_text(to_yaml(pipeline))

    cache = {"DETLLM_CACHE": str(tmp_path / "cache")}
    detllm("run", "pipeline.yaml", cwd=work, env=cache, before=note_each_kept_picture).ok()
    run = RunFolder(work / "runs/work-pipeline")
    assert len(run.stage("tune").trials()) == 2
    scores = json.loads((run.stage("score").root / "scores.json").read_text())
    assert scores["exact_match"] == 1 and scores["against"]["exact_match"] == 0
    logs = "".join(path.read_text() for path in run.root.glob("stages/tune/trials/*/log.txt"))
    encoded = [line for line in logs.splitlines() if line.startswith("encoded ")]
    assert len(encoded) == len(set(encoded)) == PICTURES - scores["rows"]

    export = run.stage("publish").result()
    plain = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(export)
    for colour, word in WORDS.items():
        picture = Image.new("RGB", (64, 24), colour)
        inputs = vision.plain_inputs(processor, [vision.user_turn("what")], [picture])
        assert inputs["pixel_values"].shape[1] == 1
        reply = plain.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(reply, skip_special_tokens=True).strip() == word
