"""`infer`, `evaluate`, `chat` and `export` on rows that differ only in their picture."""

import base64
import functools
import io
import json
import os
import shutil
import signal
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from determined_llm.batch import sharing
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.models import merging
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.utils.console import printable
from tests.inference.test_served_pictures import images_in
from tests.inference.test_server import reply
from tests.runtime.servers import serving
from tests.support import tiny, vision
from tests.support.processes import detllm
from tests.tasks.test_infer import read

pytestmark = pytest.mark.slow

SEEDS = (0, 16, 32)  # These pictures have one size.
QUESTION = "what is this"
SHORT = ("--max-new-tokens", 6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("models") / "qwen", "qwen3_vl")


@functools.cache
def plain(folder):
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(
        folder
    )


def generated(folder, *seeds):
    """Return plain transformers' greedy answer to the question about these pictures."""
    weights, processor = plain(folder)
    turns = [vision.user_turn(QUESTION, len(seeds))]
    inputs = vision.plain_inputs(processor, turns, [vision.picture(seed) for seed in seeds])
    ends = processor.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    tokens = weights.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=ends)
    return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def rows_in(folder, **columns):
    files = [vision.write_picture(folder, seed).name for seed in SEEDS]
    return [{"prompt": QUESTION, "image": file, **columns} for file in files]


def test_infer_answers_each_form_of_row_and_names_a_bad_picture(model, tmp_path):
    rows = rows_in(tmp_path, id=7)
    (tmp_path / "broken.png").write_bytes((tmp_path / "picture0.png").read_bytes()[:90])
    encoded = base64.b64encode((tmp_path / "picture16.png").read_bytes()).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    content = [part, {"type": "text", "text": QUESTION}]
    rows += [
        {"prompt": QUESTION},
        {"prompt": QUESTION, "images": ["picture32.png", "picture0.png"]},
        {"prompt": QUESTION, "image": "broken.png"},
        {"prompt": QUESTION, "image": "missing.png"},
        {"custom_id": "a", "body": {"messages": [{"role": "user", "content": content}]}},
    ]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    output = tmp_path / "elsewhere/out.jsonl"
    command = ("infer", "--model", model, "--input", source, "--output", output, *SHORT)
    assert "8 rows, of which 2 failed" in detllm(*command).ok().stderr
    *answered, broken, missing, batch = read(output)
    expected = [generated(model, *seeds) for seeds in [(0,), (16,), (32,), (), (32, 0)]]
    assert [row["completion"].strip() for row in answered] == [each.strip() for each in expected]
    assert len(set(expected)) == 5 and answered[0].items() >= rows[0].items()
    assert "line 6" in broken["error"] and "broken.png" in broken["error"]
    assert "line 7" in missing["error"] and "missing.png" in missing["error"]
    assert (
        batch["response"]["body"]["choices"][0]["message"]["content"] == answered[1]["completion"]
    )

    # The output's relative paths still lead to the pictures, though it lies in another folder.
    shutil.copy(tmp_path / "picture16.png", tmp_path / "missing.png")
    again = tmp_path / "again.jsonl"
    detllm("infer", "--model", model, "--input", output, "--output", again, *SHORT).ok()
    assert [row["completion"] for row in read(again)[:5]] == [r["completion"] for r in answered]
    assert read(again)[6]["completion"] == answered[1]["completion"]


def pause_at_row(number):
    sharing._SECONDS_IN_A_ROUND = 0
    original = Scheduler._open

    def open_row(self, request):
        if request.number == number:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, request)

    Scheduler._open = open_row


def test_infer_resumes_only_with_the_same_pictures(model, tmp_path):
    tiny.write_jsonl(tmp_path / "in.jsonl", rows_in(tmp_path) * 4)
    flags = ("--input", "in.jsonl", "--output", "out.jsonl", "--config", "engine.batch_size=2")
    infer = functools.partial(detllm, "infer", "--model", model, *flags, *SHORT, cwd=tmp_path)
    assert "Paused" in infer(before=functools.partial(pause_at_row, 6)).ok().stderr
    infer("--config", "images.max_pixels=400").refused("model.images")
    vision.picture(4).save(tmp_path / "picture0.png")
    infer().refused("input.pictures")
    vision.write_picture(tmp_path, 0)
    assert "Resuming: " in infer().ok().stderr
    completions = [row["completion"].strip() for row in read(tmp_path / "out.jsonl")]
    assert completions == [generated(model, seed).strip() for seed in SEEDS] * 4


def test_infer_reads_parquet_through_a_template(model, tmp_path):
    cells = [{"bytes": vision.write_picture(tmp_path, s).read_bytes(), "path": None} for s in SEEDS]
    rows = [{"scan": cell, "word": "this"} for cell in cells]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    flags = ("--input", "in.parquet", "--output", "out.jsonl", "--column", "image=scan", *SHORT)
    template = "generation.prompt_template='{scan}what is {word}'"
    detllm("infer", "--model", model, *flags, "--config", template, cwd=tmp_path).ok()
    for seed, cell, row in zip(SEEDS, cells, read(tmp_path / "out.jsonl"), strict=True):
        assert row["completion"].strip() == generated(model, seed).strip()
        assert base64.b64decode(row["scan"]["bytes"]) == cell["bytes"]


def test_what_cannot_see_pictures_is_refused_by_check_and_by_run(model, model_dir, tmp_path):
    source = str(tiny.write_jsonl(tmp_path / "in.jsonl", rows_in(tmp_path, completion="box")))
    job = {"task": "evaluate", "model": str(model), "input": source}
    judge = {"model": str(model_dir), "rubric": "Is it right?"}
    cases = {
        "with this model only text": {"model": str(model_dir), "task": "infer"},
        "evaluation.judge: row 1 has a picture": {"evaluation": {"judge": judge}},
        "a picture needs a chat": {"task": "infer", "generation": {"chat": False}},
    }
    for number, (phrase, changes) in enumerate(cases.items()):
        searcher = {"name": "single", "metric": "rows"}
        file = tiny.write_experiment(tmp_path / "job.yaml", job | changes, searcher=searcher)
        detllm("check", file).refused(phrase)
        detllm("run", file, "--out", tmp_path / f"run{number}").refused(phrase)


def test_evaluate_scores_each_row_with_its_picture(model, tmp_path):
    reference = generated(model, 0).strip()
    source = tiny.write_jsonl(tmp_path / "in.jsonl", rows_in(tmp_path, completion=reference))

    def grade(request):
        images = images_in(json.loads(request.body))
        is_first = bool(images) and images[0].tobytes() == vision.picture(16).tobytes()
        usage = {"prompt_tokens": 9 + len(images)}
        return reply(json.dumps({"grade": 5 if is_first else 1}), usage=usage)

    with serving(grade) as url:
        judge = {"model": "j", "rubric": "Right?", "engine": {"name": "server", "url": f"{url}/v1"}}
        flags = ("--metric", "exact_match", "--config", f"evaluation.judge={json.dumps(judge)}")
        flags += ("--config", "evaluation.perplexity=true", "--output", tmp_path / "out", *SHORT)
        detllm("evaluate", "--model", model, "--data", source, *flags).ok()
        answers = read(tmp_path / "out/answers.jsonl")
        vision.picture(4).save(tmp_path / "picture0.png")
        detllm("evaluate", "--model", model, "--data", source, *flags).refused("input.pictures")
    assert {row["image_root"] for row in answers} == {str(tmp_path)}
    scores = [row["scores"] for row in answers]
    assert [(each["exact_match"], each["judge"]) for each in scores] == [(1, 0), (0, 1), (0, 0)]

    weights, processor = plain(model)
    turns = [vision.user_turn(QUESTION), {"role": "assistant", "content": reference}]
    for seed, row in zip(SEEDS, read(tmp_path / "out/losses.jsonl"), strict=True):
        inputs = vision.plain_inputs(processor, turns, [vision.picture(seed)], False)
        reply_tokens = slice(-row["tokens"] - 1, -1)  # A newline follows the reply.
        with torch.no_grad():
            logits = weights(**inputs).logits[0, :-1][reply_tokens]
        loss = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, reply_tokens])
        assert row["loss"] == pytest.approx(float(loss), abs=1e-4)


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """A run whose adapter, which is in the tower too, has learned the colours of three pictures."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = [row | {"completion": vision.COLOURS[n]} for n, row in enumerate(rows_in(folder))]
    file = str(tiny.write_jsonl(folder / "rows.jsonl", rows))
    job = {
        "task": "sft",
        "model": str(model),
        "global_batch_size": 3,
        "data": {"train": file, "validation": file},
        "images": {
            "train": "all",
            "processor": {"size": {"shortest_edge": 64, "longest_edge": 512}},
        },
        "lora": {"r": 8},
        "samples": 3,
        "generation": {"choices": True},
        "evaluation": {"metrics": ["labels"]},
        "training": {"max_steps": 30, "learning_rate": 1e-2, "eval_steps": 30, "save_steps": 30},
    }
    detllm("run", tiny.write_experiment(folder / "job.yaml", job), "--out", folder / "run").ok()
    return folder


def test_a_classifier_of_pictures_is_scored_in_training_and_against_its_base(tuned, tmp_path):
    assert tiny.curve(tuned / "run", "validation", "eval_accuracy")[-1][1] == 1
    samples = json.loads((tuned / "run/samples.json").read_text())
    assert all("<image>" in row["prompt"] and row["thumbnails"] for row in samples)
    assert len({row["before"] for row in samples}) == len(samples) > 1

    rows = read(tuned / "rows.jsonl")
    rows.append(rows[0] | {"image": vision.write_picture(tuned, 12).name})
    rows.append(rows[0] | {"image": "missing.png"})
    flags = ("--data", tiny.write_jsonl(tuned / "test.jsonl", rows), "--classify", "--json")
    flags += ("--metric", "labels", "--against", "base", "--output", tmp_path / "out")
    result = detllm("evaluate", "--model", tuned / "run", *flags).ok()
    scores = json.loads(result.stdout)
    assert (scores["trained_rows"], scores["errors"]) == (["line 1", "line 2", "line 3"], 1)
    assert [row["row"] for row in read(tmp_path / "out/losses.jsonl")] == [1, 2, 3, 4]
    assert "perplexity leaves out 1 row(s)" in result.stderr
    detllm("evaluate", "--model", tuned / "run", *flags[:2]).refused("line 5", "missing.png")
    answers = read(tmp_path / "out/answers.jsonl")
    assert [row["score"] for row in answers[:3]] == [1, 1, 1]
    # The base gets the pictures at the size at which the tuned model does.
    first_prompts = {line for line in result.stderr.splitlines() if "The first prompt" in line}
    assert len({line.partition("The first prompt")[2] for line in first_prompts}) == 1


def merge_without_the_tower():
    original = merging.merge

    def merge(model):
        for name, weight in model.named_parameters():
            if "visual" in name and "lora_B" in name:
                weight.data.zero_()
        return original(model)

    merging.merge = merge


def forget_the_processors_settings():
    PictureProcessor.save_settings = lambda self, folder: None


@pytest.mark.long
def test_an_export_is_proved_with_a_picture(tuned, tmp_path):
    export = functools.partial(detllm, "export", tuned / "run", "--to", tmp_path / "export")
    export(before=merge_without_the_tower).refused("logits differ")
    export(before=forget_the_processors_settings).refused("processor for pictures")
    export().ok()
    flags = ("--input", tuned / "rows.jsonl", "--output", tmp_path / "out.jsonl", *SHORT)
    detllm("infer", "--model", tuned / "run", *flags).ok()
    ours = [row["completion"].strip() for row in read(tmp_path / "out.jsonl")]
    assert ours == [generated(tmp_path / "export", seed).strip() for seed in SEEDS]


def type_in(text):
    sys.stdin = io.StringIO(text)


def test_a_chat_takes_pictures(model, model_dir, tmp_path):
    rows_in(tmp_path)

    def chat(name, *lines, flags=()):
        typed = functools.partial(type_in, "\n".join(lines) + "\n")
        return detllm("chat", name, *SHORT, *flags, before=typed, cwd=tmp_path)

    lines = (QUESTION, "/reset", "/image picture16.png", QUESTION, "/reset")
    lines += ("/image picture16.png", "/image 'picture0.png'", QUESTION)
    said = chat(model, *lines, flags=("--image", "picture0.png")).ok().stdout
    expected = [printable(generated(model, *seeds)) for seeds in [(0,), (16,), (16, 0)]]
    assert said.splitlines() == expected and len(set(expected)) == 3
    chat(model, "/image missing.png", QUESTION).refused("missing.png")
    chat(model_dir, "/image picture0.png", QUESTION).refused("only text can be used")


@pytest.mark.long
def test_a_saved_template_with_two_pictures_serves_infer_and_chat(model, tmp_path):
    rows_in(tmp_path)
    saved = shutil.copytree(model, tmp_path / "model")
    tokenizer = AutoProcessor.from_pretrained(saved).tokenizer
    template = "{back}{front}" + QUESTION
    SavedPrompt(prompt_template=template, columns={"image": "front+back"}).store_in(tokenizer)
    tokenizer.save_pretrained(saved)
    expected = generated(model, 16, 0)
    assert expected != generated(model, 0, 16)

    for names, flags in [(("front", "back"), ()), ("ab", ("--column", "image=a+b"))]:
        row = dict(zip(names, ("picture0.png", "picture16.png"), strict=True))
        output = tmp_path / f"{names[0]}.jsonl"
        flags += ("--input", tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), "--output", output)
        detllm("infer", "--model", saved, *flags, *SHORT).ok()
        assert read(output)[0]["completion"].strip() == expected.strip()

    typed = functools.partial(type_in, "picture16.png\npicture0.png\n")
    said = detllm("chat", saved, *SHORT, before=typed, cwd=tmp_path).ok().stdout
    assert said.splitlines() == [printable(expected)]
