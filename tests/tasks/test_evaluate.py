"""`detllm evaluate`, and metrics during training."""

import functools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.data.tokens.origins import prompt_keys
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.evaluation.perplexity import score_windows, windows
from determined_llm.forward.padded import PaddedForward
from determined_llm.inference.engines.local import sampling
from determined_llm.models.lineage import prompts_in
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.storage.checksums import FORMAT_VERSION
from determined_llm.utils.trees import to_yaml
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.data import published_tokenizer
from tests.support.processes import Process, detllm


def evaluate(model, *flags, **options):
    return json.loads(detllm("evaluate", "--model", model, *flags, "--json", **options).ok().stdout)


@pytest.mark.parametrize(("stride", "slots"), [(32, 1), (10, 2)])
def test_perplexity_of_a_text_as_it_stands(tmp_path, wide_model, tokenizer, stride, slots):
    text = " \r\n\r\n".join(row["prompt"] for row in tiny.rows(20)) + "\n"
    (tmp_path / "text.txt").write_bytes(text.encode())
    model = tiny.AutoModelForCausalLM.from_pretrained(wide_model)
    ids, losses = tokenizer(text, return_tensors="pt")["input_ids"][0], {}
    for start in range(0, len(ids), stride):
        window = ids[start : start + 32]
        each = torch.nn.functional.cross_entropy(
            model(window[None]).logits[0, :-1], window[1:], reduction="none"
        )
        losses = dict(enumerate(each.tolist(), start + 1)) | losses
    flags = ("--data", tmp_path / "text.txt", "--window", 32, "--stride", stride, "--slots", slots)
    scores = evaluate(wide_model, *flags)
    assert scores["tokens"] == len(losses)
    assert scores["perplexity"] == pytest.approx(math.exp(np.mean(list(losses.values()))), rel=1e-5)
    size = sum(len(tokenizer.decode(ids[at])) for at in losses)
    assert scores["bits_per_byte"] == pytest.approx(
        sum(losses.values()) / math.log(2) / size, rel=1e-5
    )


@given(st.integers(1, 60), st.integers(2, 12), st.integers(1, 12))
def test_windows_score_no_token_twice(length, size, stride):
    stride, tokens = min(stride, size), np.arange(length)
    cut = list(windows(Example(tokens, tokens), size, stride))
    scored = [int(label) for window in cut for label in window.labels if label >= 0]
    assert scored == [at for at in range(1, length) if stride < size or at % size]
    assert all(len(window.input_ids) <= size for window in cut)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mpt"])
def test_windows_of_unlike_lengths_share_a_pass_and_keep_their_own_loss(tokenizer, family):
    model = tiny.model(family).eval()
    cut = []
    for length, unscored in [(5, 1), (23, 9), (2, 1)]:
        tokens = np.arange(10, 10 + length, dtype=np.int32)
        cut.append(Example(tokens, np.where(np.arange(length) < unscored, -100, tokens)))
    [results] = score_windows(PaddedForward(model, model.device), tokenizer, enumerate(cut))
    for window, result in zip(cut, results, strict=True):
        ids, labels = (torch.tensor(x).long() for x in (window.input_ids, window.labels))
        logits = model(ids[None]).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        assert result.outputs[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.slow
def test_only_the_jobs_own_prompt_template_turns_perplexity_off(run, tmp_path, wide_model):
    rows = [{"thing": word, "completion": f"my {word}"} for word in tiny.WORDS[:5]]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    template = "prompt_template: 'where is {thing}'"
    run(
        "run", f"model={wide_model}", f"data={{train: {data}, {template}}}", "training.max_steps=1"
    ).ok()
    tuned, answers = tmp_path / "run", ("--metric", "exact_match", "--max-new-tokens", 2)
    given = ("--data", data, "--config", "generation.prompt_template=where is {thing}")
    written_out = [
        {"prompt": f"where is {r['thing']}", "completion": r["completion"]} for r in rows
    ]
    plain = evaluate(wide_model, "--data", tiny.write_jsonl(tmp_path / "plain.jsonl", written_out))

    assert "perplexity" not in evaluate(wide_model, *given, *answers)
    forced = evaluate(wide_model, *given, *answers, "--config", "evaluation.perplexity=true")
    assert forced["loss"] == evaluate(wide_model, *given)["loss"] == plain["loss"]
    saved = evaluate(tuned, "--data", data, *answers, "--against", "base")
    assert saved["against"]["loss"] == pytest.approx(plain["loss"], rel=1e-5)


def test_perplexity_takes_the_templates_arguments(tmp_path, wide_model):
    model = shutil.copytree(wide_model, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ lead }}" + template.read_text())
    flags = ("--data", tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(3)))
    given = evaluate(model, *flags, "--config", "generation.template_arguments={lead: my box}")
    template.write_text(template.read_text().replace("{{ lead }}", "my box"))
    assert given["loss"] == evaluate(model, *flags)["loss"] != evaluate(wide_model, *flags)["loss"]
    (text := tmp_path / "text.txt").write_text("my box is late")
    detllm("evaluate", "--model", model, "--data", text, "--system", "Hi").refused("is no chat")


def test_a_table_of_the_users_in_the_output_is_not_overwritten(tmp_path, wide_model):
    (table := tmp_path / "answers.csv").write_text(text := "prompt,completion\nmy box,late\n")
    flags = ("--data", table, "--metric", "exact_match", "--output", tmp_path)
    detllm("evaluate", "--model", wide_model, *flags).refused("answers.csv exists")
    assert table.read_text() == text


def test_built_in_metrics():
    answers, references = (
        ["The cat sat. ", "красный дом", "yes"],
        ["the cat sat down", "дом", " yes"],
    )
    scores = MetricSet(["exact_match", "token_f1", "rouge"])(answers, references)
    f1 = (6 / 7 + 2 / 3 + 1) / 3
    assert scores == pytest.approx(
        {"exact_match": 1 / 3, "token_f1": f1, "rouge1": f1, "rouge2": 0.8 / 3, "rougeL": f1}
    )


OWN_METRIC = """
import datasets
import evaluate

class Length(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"wanted_length": sum(map(len, references))}
"""


def test_tuned_beside_base_and_the_same_scores_during_training(run, tmp_path, wide_model):
    rows = [{"prompt": word, "completion": f"my {word}"} for word in tiny.WORDS[:5]]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    trained = run(
        *("run", f"model={wide_model}", f"data={{train: {data}, validation: {data}}}"),
        *(
            "training={max_steps: 60, learning_rate: 5e-3, eval_steps: 30}",
            "evaluation.metrics=[exact_match, token_f1]",
        ),
        *(
            "generation.max_new_tokens=8",
            "searcher={metric: eval_exact_match, smaller_is_better: false}",
        ),
        slots=2,
    ).ok()
    assert "Held-out exact_match: 0.000 at step 0, 1.000 at step 60" in trained.stdout

    (tmp_path / "length").mkdir()
    (tmp_path / "length/length.py").write_text(OWN_METRIC)
    flags = ("--data", data, "--against", "base", "--max-new-tokens", 8, "--metric", "exact_match")
    flags += ("--metric", tmp_path / "length", "--output", tmp_path / "scores", "--slots", 2)
    scores = evaluate(tmp_path / "run", *flags, env={"HF_UPDATE_DOWNLOAD_COUNTS": "0"})
    (_, before), *_, (_, after) = tiny.metric_rows(tmp_path / "run", "validation")
    for ours, theirs in ((scores, after), (scores["against"], before)):
        assert ours["exact_match"] == theirs["eval_exact_match"]
        assert ours["perplexity"] == pytest.approx(theirs["eval_perplexity"], rel=1e-4)
    assert scores["wanted_length"] == sum(len(row["completion"]) for row in rows)
    assert json.loads((tmp_path / "scores/scores.json").read_text()) == scores
    assert "exact_match" in detllm("evaluate", "--model", tmp_path / "run", *flags).ok().stdout


def test_a_search_ranks_by_a_metric_on_answers(run, tmp_path):
    for name in ("train", "valid"):
        tiny.write_jsonl(
            tmp_path / f"{name}.jsonl", [{"prompt": w, "completion": "my lamp"} for w in tiny.WORDS]
        )
    searcher = "searcher={name: grid, metric: eval_token_f1, smaller_is_better: false}"
    job = (
        "training.learning_rate={type: categorical, vals: [1e-9, 3e-2]}",
        "evaluation.metrics=token_f1",
    )
    job += ("generation.max_new_tokens=8", "training.num_train_epochs=8", "training.save_steps=24")
    assert "Trial 2 is the best" in run("search", searcher, *job).ok().stderr
    run("wrong", *job, searcher.replace("false", "true")).refused(
        "a larger eval_token_f1 is better"
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--window", 8, "--stride", 9), "would skip text"),
        (("--window", 999), "more than the model's 256"),
        (("--metric", "exact_match"), "no answer to compare with"),
        (("--against", "base"), "names no base"),
        (("--max-new-tokens", 4), "nothing is generated"),
    ],
)
def test_refusals(tmp_path, wide_model, flags, phrase):
    (tmp_path / "text.txt").write_text("my lamp is broken\n")
    detllm("evaluate", "--model", wide_model, "--data", tmp_path / "text.txt", *flags).refused(
        phrase
    )


def test_a_missing_answer_column_is_refused_before_any_scoring(tmp_path, wide_model):
    (tmp_path / "a.csv").write_text("text,topic\nmy lamp is broken,repair\n")
    command = ("evaluate", "--model", wide_model, "--data", tmp_path / "a.csv")
    refusal = detllm(*command, "--metric", "exact_match").refused("no answer to", "`topic`")
    assert "Scoring" not in refusal.stderr
    assert "1 as raw text. Unused columns: `topic`." in detllm(*command).ok().stderr


def test_failed_rows_are_counted_and_have_no_answer(tmp_path, wide_model):
    rows = [{"prompt": "7" * 300, "completion": "?"}, {"prompt": "lamp", "completion": "?"}]
    command = ("evaluate", "--model", wide_model, "--metric", "token_f1", "--max-new-tokens", 2)
    command += ("--data", tiny.write_jsonl(tmp_path / "a.jsonl", rows))
    result = detllm(*command, "--json", "--output", tmp_path / "out").ok()
    scores = json.loads(result.stdout)
    assert (scores["rows"], scores["errors"]) == (2, 1) and "1 of 2 rows failed" in result.stderr
    failed, answered = map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines())
    assert failed["answer"] is None and answered["answer"] is not None
    detllm(*command, "--config", "evaluation.rows=1").refused("Every row failed", "256 positions")


def test_rows_that_a_fraction_left_out_were_not_trained_on(tmp_path):
    rows = [{"prompt": str(number), "completion": "a"} for number in range(8)]
    source = {"path": str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)), "fraction": 0.25}
    trained = {"task": "sft", "model": {"architecture": "llama"}, "data": {"train": source}}
    job = {"format_version": FORMAT_VERSION, "hyperparameters": trained}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    prompts = [Chat([{"role": "user", "content": row["prompt"]}]) for row in rows]
    is_trained = prompts_in(tmp_path).include(prompt_keys(chat)[-1] for chat in prompts)
    assert is_trained.tolist() == [True, False, False, False] * 2


def test_the_judge_sees_no_cut_answer_and_grades_new_references_anew(tmp_path):
    def respond(request):
        body = json.loads(request.body)
        asked = body["messages"][0]["content"]
        choice = {"message": {"content": "blue"}}
        if body["model"] == "judge":
            choice = {"message": {"content": json.dumps({"grade": 1 if "pink" in asked else 5})}}
        elif asked == "hard":
            choice = {"message": {"reasoning": "hm"}, "finish_reason": "length"}
        return 200, {"choices": [choice]}

    def judged(url, reference):
        rows = [{"prompt": prompt, "completion": reference} for prompt in ("sky", "hard")]
        engine = f"{{name: server, url: '{url}'}}"
        flags = ("--data", tiny.write_jsonl(tmp_path / "a.jsonl", rows), "--output", tmp_path / "o")
        flags += ("--config", f"evaluation.judge={{model: judge, rubric: Good, engine: {engine}}}")
        scores = evaluate("served", *flags, "--config", f"engine={engine}")
        return scores["judge"], scores["errors"], scores["judge_errors"]

    with serving(respond) as url:
        assert judged(url, "blue") == (0.5, 1, 0)
        (tmp_path / "o/answers.jsonl").unlink()
        assert judged(url, "pink") == (0, 1, 0)


def test_a_searchers_metric_that_lm_eval_lacks_is_refused_before_its_work(tmp_path, model_dir):
    rows = str(tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(2)))
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": rows}}
    task |= {"test_split": "train", "output_type": "loglikelihood"}
    task |= {"doc_to_text": "prompt", "doc_to_target": "completion"}
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    job = {"task": "evaluate", "model": str(model_dir), "evaluation": {"lm_eval": "task.yaml"}}
    tiny.write_experiment(tmp_path / "job.yaml", job)

    def start(metric):
        command = ("run", "job.yaml", "--out", metric, "--config", f"searcher.metric=mine/{metric}")
        return detllm(*command, cwd=tmp_path, env={"HF_UPDATE_DOWNLOAD_COUNTS": "0"})

    start("acc_norm").refused("searcher.metric", "give no mine/acc_norm")
    assert not list(tmp_path.rglob("lm_eval_*"))
    start("acc").ok()
    assert "mine/acc" in tiny.metric_rows(tmp_path / "acc", "validation")[-1][1]


def write_task(folder, answer, **more):
    rows = str(tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "ask", "completion": answer}]))
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": rows}}
    task |= {"test_split": "train", "output_type": "generate_until"}
    task |= {"doc_to_text": "prompt", "doc_to_target": "completion"}
    task |= {"metric_list": [{"metric": "exact_match"}]}
    (folder / "task.yaml").write_text(to_yaml(task | more))
    return folder / "task.yaml"


def dictate(tokens, in_our_engine):
    """Make the model write these tokens, in our engine or else in transformers' `generate`."""
    script = iter(tokens)

    def replace(layer, _, logits):
        if isinstance(layer, torch.nn.Linear) and logits.shape[-1] > 200:
            return torch.zeros_like(logits).index_fill(-1, torch.tensor(next(script)), 1)
        return None

    def choose(logits, _):
        return torch.tensor([next(script)]), None

    if in_our_engine:
        sampling.choose = choose
    else:
        torch.nn.modules.module.register_module_forward_hook(replace)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "is_chat", "score"),
    [
        ("<think>\nred\n\nor not\n</think>\n\n7\n\nmore<|im_end|>", True, 1),
        ("<think>\n" + "7" * 60, True, 0),
        ("<think>red</think>7\n\nmore", False, 1),
    ],
)
def test_lm_eval_scores_the_answer_without_its_reasoning(tmp_path, reply, is_chat, score):
    tokenizer = published_tokenizer("qwen3")
    for part in (tiny.model(vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "model")
    options = {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 40}}
    if not score:  # This filter would find the number in the reasoning.
        steps = [{"function": "regex", "regex_pattern": "7"}, {"function": "take_first"}]
        options["filter_list"] = [{"name": "none", "filter": steps}]
    tokens = tokenizer(reply)["input_ids"]
    result = detllm(
        *("evaluate", "--model", tmp_path / "model", "--json"),
        *("--lm-eval", write_task(tmp_path, "7", **options)),
        *("--config", f"generation.chat={is_chat}"),
        env={"HF_UPDATE_DOWNLOAD_COUNTS": "0"},
        before=functools.partial(dictate, tokens, in_our_engine=is_chat),
    )
    assert json.loads(result.ok().stdout)["mine/exact_match"] == score
    assert ("ran out of tokens while reasoning" in result.stderr) == (not score)


@pytest.mark.long
def test_lm_eval_tasks_that_run_code_or_lack_a_package_are_refused(tmp_path, model_dir):
    def start(task):
        env = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_OFFLINE": "1"}
        return detllm("evaluate", "--model", model_dir, "--lm-eval", task, env=env)

    start("humaneval").refused("--lm-eval: humaneval runs code")
    start(write_task(tmp_path, "7", unsafe_code=True)).refused("--lm-eval: mine runs code")
    (tmp_path / "own.py").write_text("raise ModuleNotFoundError('No such one', name='langdetect')")
    task = write_task(tmp_path, "7")
    task.write_text(task.read_text() + "process_docs: !function own.process\n")
    start(task).refused("No such one", "pip install 'lm-eval[ifeval]'")


def lm_eval_itself(name, tasks):
    import lm_eval.tasks

    arguments = {"pretrained": name, "dtype": "float32"}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate("hf", arguments, tasks, device="cpu", task_manager=manager)
    print(json.dumps(results["results"]))


@pytest.mark.slow
def test_lm_eval_gives_its_own_scores(tmp_path):
    facts = [
        ("The sky is", "blue"),
        ("One, two, three,", "four"),
        ("The United States of", "America"),
        ("Salt and", "pepper"),
        ("Ice is", "cold"),
    ]
    rows = [
        {"q": f"{n}. {q}", "a": a, "options": [a, "green", "the"]}
        for n in range(5)
        for q, a in facts
    ]
    source = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}
        },
    }
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "options",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "word": {
            "output_type": "loglikelihood",
            "doc_to_target": " {{a}}",
            "metric_list": [{"metric": "perplexity"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(
            json.dumps(source | task | {"task": name, "test_split": "test", "doc_to_text": "q"})
        )
    name, paths = (
        "EleutherAI/pythia-70m-deduped",
        [str(tmp_path / f"{name}.yaml") for name in tasks],
    )
    quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    theirs = json.loads(
        Process(lm_eval_itself, name, paths, env=quiet).wait().ok().stdout.splitlines()[-1]
    )
    ours = evaluate(name, "--lm-eval", paths[0], "--lm-eval", paths[1], "--slots", 2, env=quiet)
    print(ours, theirs)
    assert 0 < ours["choice/acc"] == theirs["choice"]["acc,none"]
    assert ours["word/perplexity"] == pytest.approx(theirs["word"]["perplexity,none"], rel=1e-3)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_gpt2_scores_its_published_perplexity(shared_data, tmp_path):
    lines = (shared_data / "wikitext2_raw_test.txt").read_text().splitlines(keepends=True)
    (tmp_path / "wiki.txt").write_text("\n\n".join(line if line.strip() else "" for line in lines))
    scores = evaluate(
        "openai-community/gpt2", "--data", tmp_path / "wiki.txt", "--window", 1024, "--stride", 1024
    )
    print(scores)
    assert scores["tokens"] == 287_644 - 281  # Less each window's first.
    assert scores["perplexity"] == pytest.approx(29.94, abs=0.05)


def test_training_counts_cut_answers_and_compares_calls(run, tmp_path, wide_model):
    def chat(prompt, content, **more):
        reply = {"role": "assistant", "content": content, **more}
        return {"messages": [{"role": "user", "content": prompt}, reply]}

    # The model learns to say 7, and never the call that the second reference makes.
    calls = [{"function": {"name": "count", "arguments": {"boxes": 7}}}]
    learned = [chat("box", "7"), chat("lamp", "7"), chat("order", "7 " * 20)]
    held_out = [chat("box", "7"), chat("lamp", "7", tool_calls=calls), chat("order", "7")]
    tiny.write_jsonl(tmp_path / "train.jsonl", learned)
    tiny.write_jsonl(tmp_path / "valid.jsonl", held_out)
    job = (f"model={wide_model}", "training={max_steps: 60, learning_rate: 5e-3, save_steps: 60}")
    job += ("evaluation.metrics=[numeric_match]", "generation.max_new_tokens=5")
    run("run", *job).ok()
    _, last = tiny.metric_rows(tmp_path / "run", "validation")[-1]
    assert (last["eval_cut"], last["eval_errors"]) == (1, 0)
    assert last["eval_numeric_match"] == pytest.approx(1 / 3)

    tiny.write_jsonl(tmp_path / "valid.jsonl", [chat("box", "7"), chat("lamp", "7 or 8")])
    run("refused", *job).refused("held-out row 2", "is not one number")
    assert not tiny.metric_rows(tmp_path / "refused", "training")
