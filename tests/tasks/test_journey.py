"""A classifier from a CSV, whose prompt is typed once: trained, scored, asked and exported."""

import csv
import functools
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import determined_llm
from determined_llm.forward.flat_proof import make_flat
from determined_llm.forward.noise import noisy
from determined_llm.rendering.templates import default_system, with_default_system
from determined_llm.runtime.local import PAUSE_VARIABLE
from tests.support import faults, tiny
from tests.support.passes import flat_loss, random_examples
from tests.support.processes import detllm
from tests.tasks.test_infer import read

SYSTEM = 'Route it. "{{ 7 * 7 }}" 100%} \\n é\n'
LABELS = ["box", "lamp", "tent"]
ATTACK = "<img src=x onerror=alert(1)> {text}"


def write_csv(path, numbers, *more):
    rows = [[f"{n}" + f" {LABELS[n % 3]}" * 4, LABELS[n % 3]] for n in numbers]
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([["Text", "category"], *rows, *more])
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory, wide_model):
    folder = tmp_path_factory.mktemp("classifier")
    data = {"train": write_csv(folder / "train.csv", range(60)), "system": SYSTEM, "holdout": 0.1}
    data |= {"prompt_template": "Ticket {{1}}: {text}", "columns": {"completion": "category"}}
    job = {"task": "sft", "model": wide_model, "data": data, "evaluation": {"metrics": "labels"}}
    overrides = {"training": {"learning_rate": 3e-3, "max_steps": 120}, "generation.choices": True}
    result = determined_llm.run({"hyperparameters": job}, overrides, out=folder / "run")
    assert result.metrics["step"] == 120 and result.metrics["eval_accuracy"] == 1
    write_csv(folder / "test.csv", range(58, 70), [ATTACK, "other"])
    return result.folder


@pytest.mark.slow
def test_infer_chat_and_the_export_ask_as_training_did(trained, tmp_path):
    flags = ("--input", trained.parent / "test.csv", "--output", tmp_path / "out.jsonl")
    log = detllm("infer", "--model", trained, *flags, "--max-new-tokens", 6).ok().stderr
    assert "Ticket {1}: 58 lamp" in log
    rows = read(tmp_path / "out.jsonl")
    assert sum(row["completion"] == row["category"] for row in rows) >= 11

    detllm("export", trained, "--to", tmp_path / "export").ok()
    model, tokenizer = (
        k.from_pretrained(tmp_path / "export") for k in (AutoModelForCausalLM, AutoTokenizer)
    )
    for row in rows:
        turns = [{"role": "user", "content": f"Ticket {{1}}: {row['Text']}"}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**inputs, max_new_tokens=6)[0, row["prompt_tokens"] :]
        assert SYSTEM in tokenizer.decode(inputs.input_ids[0])
        assert tokenizer.decode(answer, skip_special_tokens=True) == row["completion"]
    assert "95% intervals" in (tmp_path / "export/README.md").read_text()

    (tmp_path / "turns").write_text("3 box box box box\n/reset\n\n5 tent tent tent tent\n")
    piped = functools.partial(read_from, tmp_path / "turns")
    assert detllm("chat", tmp_path / "export", before=piped).ok().stdout == "box\ntent\n"
    beside = (
        detllm("chat", trained, "--against", "base", "--max-new-tokens", 4, before=piped)
        .ok()
        .stdout
    )
    assert "[tuned] box\n[base] " in beside


def read_from(path):
    import sys

    sys.stdin = path.open()


@pytest.fixture(scope="module")
def scored(trained):
    judge = tiny.save_model(trained.parent / "judge")
    AutoConfig.from_pretrained(judge, max_position_embeddings=1024).save_pretrained(judge)
    flags = ("--metric", "labels", "--classify", "--against", "base", "--no-perplexity", "--json")
    flags += ("--config", f"evaluation.judge={{model: {judge}, rubric: Is it right?}}")
    files = ("--data", trained.parent / "test.csv", "--output", trained.parent / "scores")
    return detllm("evaluate", "--model", trained, *files, *flags).ok()


@pytest.mark.slow
def test_evaluation_explains(trained, scored, tmp_path):
    scores, folder = json.loads(scored.stdout), trained.parent / "scores"
    rows, others = (read(folder / f"{prefix}answers.jsonl") for prefix in ("", "against_"))
    assert [(row["row"], row["Text"], row["reference"]) for row in rows[:1]] == [
        (1, "58" + " lamp" * 4, "lamp")
    ]
    assert {row["completion"] for row in rows + others} <= set(
        LABELS
    ) and "perplexity" not in scores
    assert (
        scores["accuracy"] == pytest.approx(sum(row["score"] for row in rows) / 13)
        and scores["no_label"] == 0
    )
    assert scores["intervals"]["accuracy"]["rows"] == 13 and 0 <= scores["judge"] <= 1
    assert scores["rows_in_training"] == 2 and "2 of 13 rows also stand" in scored.stderr
    against = scores["against"]
    assert against["better"] == [
        r["row"] for r, o in zip(rows, others, strict=True) if r["score"] > o["score"]
    ]
    assert against["differences"]["accuracy"]["low"] > 0
    assert (folder / "answers.csv").read_text(encoding="utf-8-sig").startswith("row,Text,category")

    files = ("--data", trained.parent / "test.csv", "--output", folder)
    again = detllm(
        "evaluate", "--model", trained, *files, "--metric", "token_f1", "--classify"
    ).ok()
    assert "perplexity" in again.stdout and [*read(folder / "answers.jsonl")[0]["scores"]] == [
        "token_f1"
    ]
    shown = detllm("compare", trained, folder, "--out", tmp_path / "page.html").ok().stdout
    assert "training.max_steps" in shown and "eval_accuracy" in (tmp_path / "page.html").read_text()


@pytest.mark.long
def test_the_report_filters_answers_in_a_browser(trained, scored):
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.goto((trained.parent / "scores/scores.html").as_uri())
        visible = page.locator("#answers tr.all:visible")
        assert visible.count() == 13 and page.locator("img").count() == 0
        page.locator("#filter select").select_option("wrong")
        assert 0 < visible.count() < 4 and ATTACK in visible.last.inner_text()
        page.locator("#filter select").select_option("all")
        page.locator("#filter input").fill("61 LAMP")
        assert visible.count() == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["q8_0", "q5_0"])
def test_gguf(tmp_path, kind):
    import gguf

    if not os.environ.get("LLAMA_CPP"):
        pytest.skip("LLAMA_CPP does not name llama.cpp's source")
    detllm(
        "export", "HuggingFaceTB/SmolLM2-135M-Instruct", "--to", tmp_path / "out", "--gguf", kind
    ).ok()
    kinds = {
        tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    }
    assert kind.upper() in kinds and len([*tmp_path.glob("out/*.gguf")]) == 1
    assert (tmp_path / "out/Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE ")


def test_gguf_says_how_to_get_llama_cpp(tmp_path, model_dir):
    flags = ("--to", tmp_path / "out", "--gguf", "q8_0")
    detllm("export", model_dir, *flags, "--llama-cpp", tmp_path).refused(
        "git clone", "export.llama_cpp"
    )
    assert not (tmp_path / "out").exists()


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_system_prompt_stays_text_in_the_template(first, second):
    template = with_default_system(with_default_system(tiny.CHATML, first), second)
    (text,), _ = render_jinja_template([[{"role": "user", "content": "a"}]], chat_template=template)
    assert text.startswith(f"<|im_start|>system\n{second}<|im_end|>\n<|im_start|>user")
    assert default_system(template) == second


def test_a_system_turn_that_all_rows_share_is_saved_and_training_stops_early(run, tmp_path):
    rows = [row | {"system": "Be brief."} for row in tiny.rows(11)]
    job = [f"data.train={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}", "training.max_steps=40"]
    job += ["early_stopping={patience: 3, threshold: 9}", "training.neftune_noise_alpha=5"]
    for fault in (faults.pause_at(5), None):
        run("run", *job, fault=fault).ok()
    assert [step for step, _ in tiny.curve(tmp_path / "run", "validation", "eval_loss")] == [
        0,
        2,
        4,
        6,
        8,
    ]
    assert default_system((tmp_path / "run/model/chat_template.jinja").read_text()) == "Be brief."
    assert tiny.paths(tmp_path / "run")["neftune"] == 5


def test_neftune_is_scaled_by_each_examples_own_length():
    model, seen = tiny.model(), []
    assert make_flat(model, 256).reason is None
    embedding, examples = model.get_input_embeddings(), random_examples((8, 72))
    with (
        noisy(embedding, 5.0, [8, 72]),
        embedding.register_forward_hook(lambda _, x, y: seen.append(y - embedding.weight[x[0]])),
    ):
        flat_loss(model, examples)
    bounds = [part.abs().max().item() for part in seen[0].split([8, 72], 1)]
    assert bounds == pytest.approx([5 / (length * 32) ** 0.5 for length in (8, 72)], rel=0.03)


def test_a_mistake_reaches_python_as_a_user_error(tmp_path):
    with pytest.raises(
        determined_llm.UserError, match=r"^hyperparameters.model: task export needs"
    ):
        determined_llm.run({"hyperparameters": {"task": "export"}}, out=tmp_path)


@pytest.mark.slow
def test_a_paused_job_gives_python_no_result(tmp_path, model_dir, monkeypatch):
    monkeypatch.setenv(PAUSE_VARIABLE, "1")
    with pytest.raises(InterruptedError, match="paused"):
        determined_llm.run({"hyperparameters": tiny.job(tmp_path, model_dir)}, out=tmp_path / "a")
