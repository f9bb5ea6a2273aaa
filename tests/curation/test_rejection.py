"""`curate` with a model: on a scripted server, and on tiny real models."""

import base64
import functools
import json
import os
import re
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.batch.ledger import Ledger
from tests.runtime.servers import serving
from tests.support import agents, calls, tiny, vision
from tests.support.curating import chat, prose
from tests.support.processes import detllm
from tests.tasks.test_infer import read

WORTH = """
import json, re

def worth(completions, prompts, level):
    with open("seen.jsonl", "a") as seen:
        print(json.dumps([prompts[0], completions, level[0]]), file=seen)
    found = [re.search(r"worth (\\d)", str(each)) for each in completions]
    return [int(each[1]) if each else None for each in found]

def by_tokens(completion_ids):
    return list(map(len, completion_ids))
"""


def curate(folder, *settings, output="out.jsonl", source="in.jsonl", slots=1, **options):
    flags = [word for setting in settings for word in ("--config", setting)]
    files = ("--input", source, "--output", output)
    return detllm("curate", *files, "--slots", slots, *flags, cwd=folder, **options)


def served(url, n):
    engine = f"engine={{name: server, url: '{url}/v1'}}"
    return "model=teacher", engine, f"generation={{n: {n}, temperature: 1}}"


def choices(*answers):
    """An answer is a message or a text. A text that ends in dots ran out of tokens."""
    listed = []
    for index, answer in enumerate(answers):
        message = {"content": answer} if isinstance(answer, str) else answer
        reason = "length" if str(answer).endswith("...") else "stop"
        listed.append({"index": index, "message": message, "finish_reason": reason})
    return 200, {"choices": listed}


def last_turn(request):
    return json.loads(request.body)["messages"][-1]["content"]


def reasons(folder, name="out"):
    return {line["row"]: line["reason"] for line in read(folder / f"{name}.dropped.jsonl")}


def trains_on(folder, model, task, file, max_length=1500):
    job = {"task": task, "model": str(model), "global_batch_size": 2}
    job |= {"data": {"train": file, "validation": file, "max_length": max_length}}
    tiny.write_experiment(folder / "train.yaml", job | {"training": {"max_steps": 1}})
    return detllm("data", "train.yaml", cwd=folder).ok().stdout


CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"count": 9}'}}
SCRIPT = {
    "first": ["worth 1", {"content": "worth 5", "reasoning_content": "Hm."}, "worth 9..."],
    "second": ["worth 0", "worth 1", "WORTH  9" * 30],
    "third": ["", "worth 9...", "worth 8..."],
    "fourth": [{"content": "worth 3", "tool_calls": [CALL]}, "worth 2", "worth  2"],
    "sixth": ["no", "idea", "at all"],
    "seventh": ["worth 4", "It is worth 4", "worth 4"],
}


def test_a_servers_best_answers_become_rows_and_then_pairs(tmp_path):
    asked = []

    def respond(request):
        asked.append(last_turn(request))
        return choices(*SCRIPT[asked[-1]]) if asked[-1] in SCRIPT else (400, {"error": "too long"})

    tools = calls.TOOLS[:1]
    rows = [
        {"id": 7, "system": "Be brief.", "prompt": "first", "answer": "old", "level": 2},
        {"prompt": "second"},
        {"prompt": "third"},
        {"messages": [{"role": "user", "content": "fourth"}], "tools": tools},
        {"prompt": "fifth"},
        {"prompt": "sixth"},
        {"prompt": "seventh"},
        {"prompt": "SECOND", "id": 8},
    ]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    (tmp_path / "own.py").write_text(WORTH)
    rewards = "rewards={worth: {function: 'own.py:worth', weight: 2}}"
    with serving(respond) as url:
        job = (*served(url, 3), rewards, "curate.min_reward=3")
        log = curate(tmp_path, *job).ok().stderr
        best = read(tmp_path / "out.jsonl")
        dropped = read(tmp_path / "out.dropped.jsonl")
        page = (tmp_path / "out.report.html").read_text()
        curate(tmp_path, *job, "curate.pairs=true").refused("delete only out.jsonl")
        for change in ("model=another", "engine.url=" + url + "/v2", "curate.duplicates=keep"):
            ended = curate(tmp_path, *job, "curate.pairs=true", change)
            ended.refused("another output")
            assert "delete only" not in ended.stderr
        (tmp_path / "out.jsonl").unlink()
        curate(tmp_path, *job, "curate.pairs=true").ok()

    assert sorted(asked) == sorted([*SCRIPT, "fifth"])
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "first"}]
    reply = {"role": "assistant", "content": "worth 5", "reasoning_content": "Hm."}
    assert best[0] == {"id": 7, "level": 2, "messages": [*opening, reply], "reward": 10}
    assert best[1]["tools"] == tools and best[1]["messages"][1]["tool_calls"] == [CALL]
    assert [row["messages"][-1]["content"] for row in best] == ["worth 5", "worth 3", "worth 4"]
    why = {1: "low reward", 2: "cut", 4: "failed", 5: "no reward", 7: "copy"}
    assert {line["row"]: line["reason"] for line in dropped} == why
    assert dropped[0]["detail"] == "2 low reward, 1 repeats; at best 2"
    assert "too long" in dropped[2]["detail"]
    assert "3 of 21 answers could not be sampled or scored" in log
    assert "with the reward 10" in page and "too long" in page

    seen = read(tmp_path / "seen.jsonl")  # The second run called no reward.
    assert len(seen) == 5 and seen[1] == ["second", ["worth 0", "worth 1"], None]
    assert seen[0] == ["Be brief.\n\nfirst", ["worth 1", "<think>\nHm.\n</think>\n\nworth 5"], 2]

    pairs = read(tmp_path / "out.jsonl")
    assert [(row["chosen_reward"], row["rejected_reward"]) for row in pairs] == [(10, 2), (6, 4)]
    assert (pairs[0]["prompt"], pairs[0]["chosen"]) == (opening, [reply])
    assert reasons(tmp_path) == why | {6: "tie"}


def test_other_questions_on_a_passage_and_other_references_are_all_asked(tmp_path):
    passage = prose(0, 200)
    questions = [("Is he alive?", "yes"), ("Is he dead?", "no"), ("Is he dead?", "yes")]
    questions += [("Who is named first?", None), ("Who is named last?", None)]
    rows = [{"context": passage, "question": text, "answer": answer} for text, answer in questions]
    rows += [chat("Name one.", "Ann"), chat("Name one.", "Bob"), chat("NAME one.", "bob")]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    with serving(lambda _: choices("yes")) as url:
        curate(tmp_path, *served(url, 1)).ok()
    assert reasons(tmp_path) == {7: "copy"} and len(read(tmp_path / "out.jsonl")) == 7


def test_weights_that_add_up_to_the_minimum_reach_it(tmp_path):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Twice 3?", "answer": "6"}])
    weights = {"a": 0.6, "b": 0.3, "c": 0.1}
    rewards = {name: {"metric": "exact_match", "weight": each} for name, each in weights.items()}
    with serving(lambda _: choices("6")) as url:
        curate(tmp_path, *served(url, 1), f"rewards={rewards}", "curate.min_reward=1").ok()
    assert [row["reward"] for row in read(tmp_path / "out.jsonl")] == [1]


def test_no_prompt_is_asked_if_every_row_leaks(tmp_path):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Twice 3?", "answer": "6"}])
    job = ("rewards.right.metric=exact_match", "curate.exclude=in.jsonl")
    with serving(lambda _: choices("6")) as url:
        log = curate(tmp_path, *served(url, 1), *job).ok().stderr
    assert "Every row was dropped" in log
    assert read(tmp_path / "out.jsonl") == [] and reasons(tmp_path) == {0: "leak"}


@pytest.mark.slow
def test_failed_requests_are_not_taken_for_bad_answers(tmp_path):
    state = {"teacher": 400, "judge": 400}
    asked = []

    def teacher(request):
        asked.append(last_turn(request))
        if state["teacher"] != 200:
            return state["teacher"], {"error": "not now"}
        return choices(*(f"{asked[-1]} grade {n}" for n in (2, 5 if asked[-1] != "poor" else 1)))

    def judge(request):
        if state["judge"] != 200 or "hard grade 5" in last_turn(request):
            return 400, {"error": "too hard"}
        return choices(json.dumps({"grade": int(re.search(r"grade (\d)", last_turn(request))[1])}))

    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": p} for p in ("easy", "hard", "poor")])
    with serving(teacher) as url, serving(judge) as judge_url:
        engine = f"{{name: server, url: '{judge_url}/v1'}}"
        grading = f"evaluation.judge={{model: judge, rubric: Be fair., engine: {engine}}}"
        job = (*served(url, 2), grading, "curate.min_reward=0.5", "engine.retries=0")
        curate(tmp_path, *job).refused("Every prompt failed", "not now")
        state["teacher"] = 503
        curate(tmp_path, *job).refused("503")
        state["teacher"] = 200
        curate(tmp_path, *job).refused("evaluation.judge: it scored no answer", "too hard")
        assert not (tmp_path / "out.jsonl").exists()
        state["judge"] = 200
        asked.clear()
        curate(tmp_path, *job).ok()
        (tmp_path / "own.py").write_text(WORTH)
        tokens = "rewards.long.function=own.py:by_tokens"
        curate(tmp_path, *job, tokens, output="no.jsonl").refused("no `completion_ids`")

    assert asked == []
    (row,) = read(tmp_path / "out.jsonl")
    assert (row["messages"][-1]["content"], row["reward"]) == ("easy grade 5", 1)
    assert reasons(tmp_path) == {1: "failed", 2: "low reward"}


def kill_after_storing(name):
    """Kill the job once a part of the ledger whose name has this text is stored."""
    original = Ledger.add

    def add(self, results):
        results = list(results)
        original(self, results[:2])
        if results and name in self.where.rpartition("/")[2]:
            os.kill(os.getpid(), signal.SIGKILL)
        original(self, results[2:])

    Ledger.add = add


TEXTS = ["It is 3.", "It is 7.", "I say 3", "Maybe 7, my box", "The lamp is late"]


@pytest.mark.long
def test_a_local_model_and_a_reward_model_on_any_slots_and_after_kills(tmp_path):
    teacher = agents.save_model(tmp_path / "teacher", calls=[], texts=TEXTS)
    torch.manual_seed(0)
    config = tiny.model(num_labels=1, pad_token_id=0, initializer_range=0.2).config
    rater = AutoModelForSequenceClassification.from_config(config).eval()
    rater.save_pretrained(tmp_path / "rater")
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path / "rater")
    rows = [{"prompt": row["prompt"], "answer": 3} for row in tiny.rows(9)]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    sampling = ("model=teacher", "generation={n: 6, temperature: 1, max_new_tokens: 4}")
    rewards = "rewards={right: {metric: numeric_match, weight: 100}, liked: {model: rater}}"
    job = (*sampling, rewards, "curate={min_reward: 50, best: 2}")
    curate(tmp_path, *job).ok()

    flags = ("--model", teacher, "--input", "in.jsonl", "--output", "all.jsonl")
    detllm("infer", *flags, "--config", sampling[1], cwd=tmp_path).ok()
    expected = []
    for row in read(tmp_path / "all.jsonl"):
        chats = []
        answers = zip(row["completions"], row["finish_reasons"], strict=True)
        for text in dict.fromkeys(text for text, end in answers if "3" in text and end == "stop"):
            turns = chat(row["prompt"], text)["messages"]
            ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
            chats.append({"messages": turns, "reward": 100 + rater(ids).logits.item()})
        expected += sorted(chats, key=lambda each: -each["reward"])[:2]
    kept = read(tmp_path / "out.jsonl")
    assert [row["messages"] for row in kept] == [row["messages"] for row in expected]
    assert [row["reward"] for row in kept] == pytest.approx([row["reward"] for row in expected])
    prompts = {row["messages"][0]["content"] for row in kept}
    assert 0 < len(prompts) < len(kept) and len(prompts) + len(reasons(tmp_path)) == 9
    assert f"{len(kept)} rows read as messages" in trains_on(tmp_path, teacher, "sft", "out.jsonl")

    for name in ("answers", "reward_", "again"):
        fault = functools.partial(kill_after_storing, name)
        assert curate(tmp_path, *job, output="again.jsonl", before=fault).status
        if name == "answers":
            assert any((tmp_path / "again.jsonl.parts/answers.jsonl.parts/rows").iterdir())
    curate(tmp_path, *job, output="again.jsonl", slots=2).ok()
    curate(tmp_path, *job, output="wide.jsonl", slots=2).ok()
    for other in ("again", "wide"):
        assert (tmp_path / f"{other}.jsonl").read_text() == (tmp_path / "out.jsonl").read_text()
        assert reasons(tmp_path, other) == reasons(tmp_path)

    (tmp_path / "out.jsonl").unlink()
    curate(tmp_path, *sampling, rewards, "curate.pairs=true").ok()
    assert "rows read as preference" in trains_on(tmp_path, teacher, "dpo", "out.jsonl")
    curate(tmp_path, "model=rater", output="no.jsonl").refused("writes no answers")
    wrong = "rewards.liked.model=teacher"
    curate(tmp_path, *sampling, wrong, output="no.jsonl").refused("gives no single score")


@pytest.mark.long
def test_whole_episodes_are_kept_by_their_environments_reward(tmp_path):
    teacher = agents.save_model(tmp_path / "teacher")
    shutil.copy(agents.__file__.replace("agents.py", "agent_code.py"), tmp_path)
    rows = [{"prompt": "Guess.", "secret": secret} for secret in (3, 7, 5)]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    (tmp_path / "own.py").write_text("def turns(completions): return list(map(len, completions))")
    agent = "agent={environment: 'agent_code.py:Game', max_turns: 3}"
    job = ("model=teacher", "generation={n: 48, temperature: 1}", agent, "curate.min_reward=1")
    curate(tmp_path, *job, "rewards.turns={function: 'own.py:turns', weight: 0.001}").ok()

    kept = read(tmp_path / "out.jsonl")
    assert [row["secret"] for row in kept] == [3, 7] and reasons(tmp_path) == {2: "low reward"}
    for row in kept:
        question, *transcript = row["messages"]
        results = [turn["content"] for turn in transcript if turn["role"] == "tool"]
        guesses = results.count("yes") + results.count("no")
        assert question["content"] == f"Guess. Below {row['secret'] + 3}."
        assert "yes" in results and transcript[-1]["content"] in agents.TEXTS
        assert row["reward"] == pytest.approx(1 + guesses / 10 + len(transcript) / 1000)
        assert [tool["function"]["name"] for tool in row["tools"]] == ["guess"]
    assert "2 rows read as messages" in trains_on(tmp_path, teacher, "sft", "out.jsonl")
    closed = "rewards.long.function=agent_code.py:long_episodes"
    curate(tmp_path, *job, closed, output="no.jsonl").refused("`environments` are closed")


@pytest.mark.slow
def test_a_teachers_rows_keep_their_pictures_in_another_folder(tmp_path):
    first, second = (vision.write_picture(tmp_path, seed) for seed in (0, 1))
    inline = base64.b64encode(second.read_bytes()).decode()
    parts = [{"type": "image", "base64": inline}, {"type": "text", "text": "What is it?"}]
    rows = [
        {"prompt": "What is it?", "image": first.name},
        {"messages": [{"role": "user", "content": parts}]},
        {"prompt": "What is it?", "image": first.name},
    ]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    sent = []

    def respond(request):
        if "What is it?" in str(last_turn(request)):  # The others ask whether it sees pictures.
            sent.append(last_turn(request))
        status, body = choices("Boxes.")
        return status, body | {"usage": {"prompt_tokens": len(request.body)}}

    with serving(respond) as url:
        curate(tmp_path, *served(url, 1), output="kept/out.jsonl").ok()
    assert [[part["type"] for part in content] for content in sent] == [["image_url", "text"]] * 2
    kept = read(tmp_path / "kept/out.jsonl")
    assert kept[0]["messages"][0]["content"][0] == {"type": "image", "path": str(first)}
    assert kept[1] == {
        "messages": [*rows[1]["messages"], {"role": "assistant", "content": "Boxes."}]
    }
    assert (tmp_path / "kept/out.report.html").read_text().count("<img ") == 2
    student = vision.save(tmp_path / "student", vision.FAMILIES[0])
    assert "2 pictures" in trains_on(tmp_path, student, "sft", "kept/out.jsonl", max_length=512)


@pytest.mark.slow
def test_check_tries_the_rewards_and_refuses_what_a_run_would(tmp_path, model_dir):
    job = {"task": "curate", "model": str(model_dir), "input": "in.jsonl"}
    job |= {"rewards": {"right": {"metric": "numeric_match"}}}
    tiny.write_experiment(tmp_path / "job.yaml", job, searcher={"name": "single", "metric": "none"})

    def check(*flags):
        return detllm("check", "job.yaml", "--local", *flags, cwd=tmp_path)

    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Twice 3?", "answer": 6}])
    result = check().ok()
    assert "the reward `right` gives 1 for '6'" in result.stdout + result.stderr
    check("--config", f"rewards.liked.model={model_dir}").refused("gives no single score")
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Twice 3?"}])
    check().refused("holds no answer", "`input.columns.completion`")
    detllm("run", "job.yaml", cwd=tmp_path).refused("holds no answer")
