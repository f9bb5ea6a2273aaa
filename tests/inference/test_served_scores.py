"""`evaluate` on a server: cut answers, tool calls, and which server gave the rows."""

import json

import pytest

from determined_llm.storage.checksums import read_stored, write_stored
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.processes import detllm


class Echo:
    """It answers with the prompt, or with the choice that the prompt spells in JSON."""

    def __init__(self):
        self.asked, self.is_down_for = [], None

    def __call__(self, request):
        said = json.loads(request.body)["messages"][-1]["content"]
        self.asked.append(said)
        if said == self.is_down_for:
            return 503, {}
        choice = json.loads(said) if said.startswith("{") else {"message": {"content": said}}
        return 200, {"choices": [choice]}


def engine(url):
    return f"{{name: server, url: '{url}', retries: 0, batch_size: 1}}"


@pytest.fixture
def evaluate(tmp_path):
    def start(url, rows, *flags):
        flags += ("--data", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--json")
        flags += ("--output", tmp_path / "out", "--config", f"engine={engine(url)}")
        return detllm("evaluate", "--model", "echo", *flags)

    return start


def scores_of(process):
    return json.loads(process.ok().stdout)


def saved(tmp_path):
    return list(map(json.loads, (tmp_path / "out/answers.jsonl").read_text().splitlines()))


def chat(choice, content, *calls):
    reply = {"role": "assistant", "content": content, "tool_calls": list(calls)}
    return {"messages": [{"role": "user", "content": json.dumps(choice)}, reply]}


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "track", "arguments": arguments}}


NUMBERS = [{"prompt": str(number), "completion": str(number)} for number in range(3)]
NUMERIC = ("--metric", "numeric_match")


def test_cut_answers_are_counted_and_earn_nothing_from_their_last_number(evaluate, tmp_path):
    rows = [
        chat({"message": {"content": text}, "finish_reason": reason}, "15")
        for text, reason in [("So 15", "stop"), ("So 15", "length"), (r"\boxed{15}, as", "length")]
    ]
    with serving(Echo()) as url:
        for _ in ("asked", "read back"):
            scores = scores_of(evaluate(url, rows, *NUMERIC, "--metric", "math"))
            assert (scores["rows"], scores["errors"], scores["cut"]) == (3, 0, 2)
            assert scores["numeric_match"] == scores["math"] == 2 / 3
    marks = [(row["cut"], row["score"]) for row in saved(tmp_path)]
    assert marks == [(False, 1), (True, 0), (True, 1)]


def test_a_servers_calls_are_compared_as_values(evaluate, tmp_path):
    wanted, same, other = call('{"box": 7}'), call('{ "box":7.0 }'), call('{"box": 8}')
    rows = [
        chat({"message": {"content": "Wait.", "tool_calls": [same]}}, "Wait.", wanted),
        chat({"message": {"tool_calls": [same]}}, None, wanted),
        chat({"message": {"content": "Wait."}}, "Wait.", wanted),
        chat({"message": {"content": "Wait.", "tool_calls": [other]}}, "Wait.", wanted),
        chat({"message": {"content": "Wait.", "tool_calls": [same]}}, "Wait."),
    ]
    generous = {"choices": [{"message": {"content": '{"grade": 5}'}}]}
    with serving(Echo()) as url, serving(lambda _: (200, generous)) as judges_url:
        judge = f"evaluation.judge={{model: j, rubric: Good, engine: {engine(judges_url)}}}"
        for _ in ("asked", "read back"):
            evaluate(url, rows, "--metric", "exact_match", "--config", judge).ok()
            marks = [row["scores"] for row in saved(tmp_path)]
            assert marks == [{"exact_match": mark, "judge": mark} for mark in (1, 1, 0, 0, 0)]


def test_a_bad_reference_is_refused_before_any_request(evaluate):
    rows = [*NUMBERS, {"prompt": "Where?", "completion": "(1, 2)"}]
    with serving(echo := Echo()) as url:
        evaluate(url, rows, *NUMERIC).refused("reference of row 4 is not one number", "`math`")
    assert echo.asked == []


def remove_note_of_server(parts):
    """Leave the parts as a release that noted no server did."""
    (parts / "server.json").unlink()
    manifest = read_stored(parts / "job.json")
    del manifest["server_noted"]
    write_stored(parts / "job.json", manifest)


def test_rows_of_another_server_are_kept_only_if_the_model_has_moved(evaluate, tmp_path):
    first, second = Echo(), Echo()
    first.is_down_for = "2"
    with serving(first) as old, serving(second) as new:
        evaluate(f"{old}/s3cret/v1", NUMBERS, *NUMERIC).refused("503")
        noted = tmp_path / "out/answers.jsonl.parts/server.json"
        refusal = evaluate(new, NUMBERS, *NUMERIC).refused("another `engine.url`", str(noted))
        assert "s3cret" not in refusal.stderr + noted.read_text() and second.asked == []
        noted.unlink()
        assert scores_of(evaluate(new, NUMBERS, *NUMERIC))["numeric_match"] == 1
        assert second.asked == ["2"]
        assert not evaluate(old, NUMBERS, *NUMERIC).refused("another `engine.url`").stdout


def test_grades_know_their_judge_and_show_its_failures(evaluate, tmp_path):
    def grade(request):
        text = "no idea" if '\\"answer\\": \\"1\\"' in request.body.decode() else '{"grade": 5}'
        return 200, {"choices": [{"message": {"content": text}}]}

    def judged(judges_url):
        judge = f"evaluation.judge={{model: j, rubric: Good, engine: {engine(judges_url)}}}"
        return evaluate(url, NUMBERS, "--config", judge)

    with serving(Echo()) as url, serving(grade) as first, serving(grade) as second:
        scores = scores_of(judged(first))
        assert (scores["judge"], scores["judge_errors"]) == (2 / 3, 1)
        assert ["judge_error" in row for row in saved(tmp_path)] == [False, True, False]
        judged(second).refused("grades_", "another `engine.url`")


def test_numbers_that_were_stored_without_a_note_of_cuts_are_asked_again(evaluate, tmp_path):
    rows = [row | {"tool_calls": "the input's own"} for row in NUMBERS]
    with serving(echo := Echo()) as url:
        evaluate(url, rows, *NUMERIC).ok()
        kept = ("row", "answer", "reference", "error")
        earlier = [rows[0] | {name: row[name] for name in kept} for row in saved(tmp_path)]
        tiny.write_jsonl(tmp_path / "out/answers.jsonl", earlier)
        parts = tmp_path / "out/answers.jsonl.parts"
        remove_note_of_server(parts)
        manifest = read_stored(parts / "job.json")
        write_stored(parts / "job.json", {k: v for k, v in manifest.items() if k != "result"})
        again = evaluate(url, rows, *NUMERIC)
    assert scores_of(again)["numeric_match"] == 1 and len(echo.asked) == 6
    assert "did not note cuts or calls, so the rows are asked again" in again.stderr


def test_scores_of_an_earlier_release_know_their_server_by_their_job(evaluate, tmp_path):
    with serving(Echo()) as first, serving(Echo()) as second:
        evaluate(first, NUMBERS, *NUMERIC).ok()
        remove_note_of_server(tmp_path / "out/answers.jsonl.parts")
        (tmp_path / "out/detllm_scores.json").unlink()
        job = json.loads((file := tmp_path / "out/scores_job.json").read_text())
        file.write_text(json.dumps(job | {"engine": {"name": "server", "url": first}}))
        evaluate(second, NUMBERS, *NUMERIC).refused("another `engine.url`")
        evaluate(first, NUMBERS, *NUMERIC).ok()


@pytest.fixture
def infer(tmp_path):
    def start(url):
        files = ("--input", tiny.write_jsonl(tmp_path / "in.jsonl", NUMBERS), "--output", "o.jsonl")
        server = ("--config", f"engine={engine(url)}")
        return detllm("infer", "--model", "echo", *files, *server, cwd=tmp_path)

    return start


def test_infer_knows_its_server_too(infer):
    with serving(Echo()) as first, serving(Echo()) as second:
        infer(first).ok()
        infer(second).refused("another `engine.url`", "o.jsonl.parts/server.json")
        infer(first).ok()


def test_unfinished_rows_of_an_unknown_server_resume_and_then_know_their_server(infer, tmp_path):
    first, second = Echo(), Echo()
    first.is_down_for = "2"
    parts = tmp_path / "o.jsonl.parts"
    with serving(first) as old, serving(second) as new:
        infer(old).refused("503")
        remove_note_of_server(parts)
        assert "did not note the server" in infer(new).ok().stderr
        assert second.asked == ["2"]
        infer(old).refused("another `engine.url`")
    answers = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert [row["completion"] for row in answers] == ["0", "1", "2"]


def test_a_finished_result_of_an_unknown_server_opens_and_is_credited_to_none(infer, tmp_path):
    with serving(Echo()) as old, serving(second := Echo()) as new:
        infer(old).ok()
        remove_note_of_server(tmp_path / "o.jsonl.parts")
        for url in (new, old):
            assert "did not note the server" in infer(url).ok().stderr
    assert second.asked == []


def test_no_secret_in_an_address_is_stored(evaluate, tmp_path):
    with serving(Echo()) as url:
        evaluate(f"{url}/v1?key=s3cret", NUMBERS, *NUMERIC).refused("key_variable")
        evaluate(f"{url}/s3cret/v1", NUMBERS, *NUMERIC).ok()
    stored = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert stored and not any(b"s3cret" in path.read_bytes() for path in stored)
