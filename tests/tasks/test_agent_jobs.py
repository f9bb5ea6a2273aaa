"""Whole jobs with `agent`: `infer`, `evaluate`, `chat`, `check`, and faults in `grpo`."""

import collections
import io
import json
import sys
import time

import pytest

from tests.runtime.servers import serving
from tests.support import agents, tiny
from tests.support.processes import detllm, start_detllm, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return agents.save_model(tmp_path_factory.mktemp("agent"))


def arguments_of(folder, job, name, *flags):
    file = tiny.write_experiment(folder / f"{name}.yaml", job, searcher={"name": "single"})
    return ("run", file, "--out", folder / name, *flags)


def answering(folder, model, task="infer", **changes):
    agents.write_files(folder)
    job = {"task": task, "model": str(model), "input": "games.jsonl", "agent": agents.AGENT}
    return job | {"generation": {"temperature": 1}} | changes


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def events_in(path):
    return collections.Counter(line.split()[0] for line in path.read_text().splitlines())


HANGING = """

class Stuck(SeededGame):
    def reset(self, seed, secret, prompt):
        if os.path.exists("stuck") and "4" in prompt[-1]["content"]:
            _note("stuck")
            time.sleep(3600)
        return super().reset(seed)

    def close(self):
        _note("close")
"""


def test_infer_pauses_beside_a_hanging_call_and_resumes_on_two_slots(tmp_path, model):
    agent = agents.AGENT | {"environment": "agent_code.py:Stuck", "timeout": 3000}
    job = answering(tmp_path, model, agent=agent)
    code = tmp_path / "agent_code.py"
    code.write_text(code.read_text() + HANGING)
    whole = arguments_of(tmp_path, job | {"output": "whole.jsonl"}, "whole")
    detllm(*whole, cwd=tmp_path).ok()
    rows = rows_in(tmp_path / "whole.jsonl")
    for row in rows:
        replies = [turn for turn in row["transcript"] if turn["role"] == "assistant"]
        assert (row["turns"], row["completion"]) == (len(replies), replies[-1]["content"])
        results = [turn["content"] for turn in row["transcript"] if turn["role"] == "tool"]
        assert row["calls"] == len(results) and (row["reward"] >= 1) == ("yes" in results)
    assert sum(row["calls"] for row in rows) > 3

    log = tmp_path / "events"
    log.touch()
    (tmp_path / "stuck").touch()
    paused = arguments_of(tmp_path, job | {"output": "paused.jsonl"}, "paused")
    process = start_detllm(*paused, cwd=tmp_path, env={"AGENT_LOG": str(log)})
    until(lambda: events_in(log)["close"] == 5 and events_in(log)["stuck"])
    began = time.monotonic()
    process.process.terminate()
    assert "Paused" in process.wait(120).ok().stderr and time.monotonic() - began < 60
    assert events_in(log)["close"] == 6

    (tmp_path / "stuck").unlink()
    original = code.read_text()
    code.write_text(original.replace("a + b", "a - b"))
    detllm(*paused, cwd=tmp_path).refused("agent.code (digest)")
    code.write_text(original)
    assert "5 of 6 rows" in detllm(*paused, "--slots", 2, cwd=tmp_path).ok().stderr
    assert rows_in(tmp_path / "paused.jsonl") == rows


def test_evaluate_scores_the_last_reply_and_the_environments_reward(tmp_path, model):
    job = answering(tmp_path, model, "evaluate", output="scores")
    job["input"] = {"path": "games.jsonl", "columns": {"completion": "secret"}}
    job |= {"evaluation": {"metrics": "numeric_match"}, "generation": {"temperature": 1, "n": 3}}
    detllm(*arguments_of(tmp_path, job, "run"), cwd=tmp_path).ok()
    scores = json.loads((tmp_path / "scores/scores.json").read_text())
    rows = rows_in(tmp_path / "scores/answers.jsonl")
    episodes = [(row, sample["episode"]) for row in rows for sample in row["samples"]]
    right = [
        each["transcript"][-1]["content"] == f"It is {row['secret']}." for row, each in episodes
    ]
    assert len(episodes) == 18 and 0 < scores["numeric_match"] == pytest.approx(sum(right) / 18)
    assert 0 < scores["reward"] == pytest.approx(sum(each["reward"] for _, each in episodes) / 18)

    alone = answering(tmp_path, model, "evaluate", output="alone", generation=job["generation"])
    detllm(*arguments_of(tmp_path, alone, "second"), cwd=tmp_path).ok()
    assert json.loads((tmp_path / "alone/scores.json").read_text())["reward"] == scores["reward"]


def test_a_server_gets_each_turn_as_a_chat(tmp_path):
    bodies = []

    def respond(request):
        bodies.append(body := json.loads(request.body))
        last = body["messages"][-1]
        message = {"content": f"It is {last['content']}."}
        if last["role"] == "user":
            function = {"name": "add", "arguments": json.dumps({"a": 1, "b": len(last["content"])})}
            call = {"id": "call_7", "type": "function", "function": function}
            message = {"content": None, "tool_calls": [call]}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}

    agents.write_files(tmp_path, rows=2)
    flags = ("--input", "games.jsonl", "--output", "out.jsonl", "--tool", "agent_code.py:add")
    flags += ("--config", "generation.tool_choice=required")
    with serving(respond) as url:
        engine = ("--config", f"engine={{name: server, url: '{url}/v1'}}")
        detllm("infer", "--model", "served", *flags, *engine, cwd=tmp_path).ok()
    assert [row["completion"] for row in rows_in(tmp_path / "out.jsonl")] == ["It is 8."] * 2
    assert [body["tools"][0]["function"]["name"] for body in bodies] == ["add"] * 4
    for body in bodies:
        assert (body.get("tool_choice") == "required") == (len(body["messages"]) == 1)
    _, call, result = bodies[-1]["messages"]
    assert call["tool_calls"][0]["function"]["arguments"] == '{"a": 1, "b": 7}'
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] == "call_7"


def type_lines():
    sys.stdin = io.StringIO("Add.\n" * 6)


def test_chat_runs_a_tool_and_shows_its_call(tmp_path, model):
    agents.write_files(tmp_path)
    flags = ("--tool", "agent_code.py:add", "--temperature", 1)
    said = detllm("chat", model, *flags, cwd=tmp_path, before=type_lines).ok()
    assert 'call: add({"a": 1, "b": 2})\ntool: 3\n' in said.stderr
    assert set(said.stdout.splitlines()) - {""} == set(agents.TEXTS)


def test_check_plays_an_episode_and_a_fault_stops_every_rank(tmp_path, model):
    job = agents.job(tmp_path, model)
    searcher = {"name": "single", "metric": "eval_reward", "smaller_is_better": False}
    file = tiny.write_experiment(tmp_path / "job.yaml", job, searcher=searcher)
    said = detllm("check", file, "--local", cwd=tmp_path).ok().stdout
    assert "an episode offers `add`, `echo`, `guess`. The environment gives 0 for" in said
    assert "the reward `long` gives 0.3" in said

    code = tmp_path / "agent_code.py"
    broken = "    def get_reward(self):\n        return 1 / (self.secret - {})\n"
    original = code.read_text()
    named = ("--config", "agent.environment=agent_code.py:Broken")
    code.write_text(f"{original}\n\nclass Broken(Game):\n{broken.format(3)}")
    detllm("check", file, "--local", *named, cwd=tmp_path).refused("line 1", "`get_reward` raised")
    code.write_text(f"{original}\n\nclass Broken(Game):\n{broken.format(7.0)}")
    result = detllm("run", file, "--slots", 2, *named, cwd=tmp_path)
    result.refused("agent.environment: on line", "`get_reward` raised ZeroDivisionError")
