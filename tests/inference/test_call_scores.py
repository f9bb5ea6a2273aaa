"""The metric `tool_calls`, on chats and on the Berkeley leaderboard's rows."""

import collections
import copy
import importlib
import json
import os
import random
import sys
import types
from pathlib import Path

import pytest

from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens.row_kinds import row_kind
from determined_llm.evaluation.cases import Case
from determined_llm.evaluation.metrics import MetricSet, row_score
from determined_llm.inference.inputs import Input
from determined_llm.utils.errors import UserError
from tests.support import tiny

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "least": {"type": "float"},
    "hours": {"type": "array", "items": {"type": "integer"}},
    "units": {"type": "dict", "properties": {"wind": {"type": "string"}}},
}
ALLOWED = {
    "city": ["New York, NY", "NYC"],
    "days": [3],
    "least": [2.0, ""],
    "hours": ["", [6, 18]],
    "units": [{"wind": ["km/h"], "rain": ["mm", ""]}, ""],
}
ROW = {
    "id": "own_0",
    "question": [[{"role": "user", "content": "Weather?"}]],
    "function": [
        {
            "name": "sky.weather",
            "parameters": {"type": "dict", "properties": PROPERTIES, "required": ["city"]},
        }
    ],
    "ground_truth": [{"sky.weather": ALLOWED}],
}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def requests_of(path):
    rows = Input(Source(path=str(path)), Generation(), chat=True, whole_bodies=False)
    rows.survey().check(needs_answers=True)
    return list(rows.requests(lambda _: True))


def score(calls, reference_calls):
    case = Case("", "", "row 1", calls, reference_calls)
    metrics = MetricSet(["tool_calls"])
    metrics.check_references([case])
    scored = metrics.score_cases([case])
    reward = row_score("tool_calls", "", None, calls=calls, reference_calls=reference_calls)
    assert reward == scored.scores["call_accuracy"].value
    return scored


@pytest.mark.parametrize(
    ("changes", "mistake"),
    [
        ({}, None),
        ({"city": "new-york ny", "least": 2, "hours": [6, 18], "units": {"wind": "KMH"}}, None),
        ({"city": "York"}, "wrong value"),
        ({"days": 3.0}, "wrong type"),
        ({"days": "3"}, "wrong type"),
        ({"days": None}, "missing argument"),
        ({"least": 10**400}, "wrong type"),
        ({"hours": [18, 6]}, "wrong value"),
        ({"units": {"rain": "mm"}}, "wrong value"),
        ({"units": {"wind": "km/h", "snow": "cm"}}, "wrong value"),
        ({"country": "US"}, "extra argument"),
    ],
)
def test_the_leaderboards_rules(tmp_path, changes, mistake):
    (request,) = requests_of(tiny.write_jsonl(tmp_path / "rows.jsonl", [ROW]))
    arguments = {"city": "NYC", "days": 3} | changes
    arguments = {name: value for name, value in arguments.items() if value is not None}
    scored = score([call("sky.weather", **arguments)], request.reference_calls)
    assert scored.as_dict() == {"call_accuracy": mistake is None, "name_accuracy": 1}
    expected = [[mistake, "sky.weather", *changes, 1, "row 1"]] if mistake else []
    assert scored.tables["Commonest mistakes"][1:] == expected


def test_tables_blame_the_right_tool():
    book, pay = call("book", seats=2), call("pay", amount=1.5)
    answers = [
        ([pay, call("book", seats=2.0)], [book, pay]),
        ([call("book", seats=3), book], [book, call("book", seats=4)]),
        ([call("book", seats="2")], [book]),
        ([book], [pay]),
        (None, [pay]),
        ([pay], None),
        (None, None),
    ]
    cases = [Case("", "Hi", f"row {n}", *pair) for n, pair in enumerate(answers, 1)]
    cases.append(Case("<tool_call>{", "Hi", "row 8", has_malformed_call=True))
    cases.append(Case(None, "", "row 9", reference_calls=[]))
    scored = MetricSet(["tool_calls"]).score_cases(cases)
    assert scored.scores["call_accuracy"].by_row == [1, 0, 0, 0, 0, 0, 1, 0, 0]
    assert scored.scores["name_accuracy"].by_row == [1, 1, 1, 0, 0, 0, 1, 0, 0]
    assert scored.tables["By tool"][1:] == [
        ["(no call)", 4, 1, 1, 0, 1 / 4],
        ["book", 4, 4, 2, 1, 2 / 4],
        ["pay", 3, 1, 1, 1, 1 / 3],
    ]
    assert scored.tables["Commonest mistakes"][1:] == [
        ["wrong value", "book", "seats", 2, "row 2"],
        ["wrong tool", "pay", "book", 1, "row 4"],
        ["missing call", "pay", "", 1, "row 5"],
        ["extra call", "pay", "", 1, "row 6"],
        ["malformed call", "", "", 1, "row 8"],
        ["no answer", "", "", 1, "row 9"],
    ]


def test_each_task_reads_what_it_needs_of_a_leaderboard_row():
    def read(rows, fields):
        kind, row = row_kind(rows), Row("a.jsonl, line 1", fields)
        layouts = kind.layouts({"prompt": "question"})  # As a model may have saved it.
        found = kind.read(row, layouts)
        return found.record, kind.fields(row, found, layouts)

    chat, fields = read("replies", ROW)
    arguments = {"city": "New York, NY", "days": 3, "least": 2.0, "hours": [6, 18]}
    arguments["units"] = {"wind": "km/h", "rain": "mm"}
    function = {"name": "sky.weather", "arguments": arguments}
    assert chat.messages[-1]["tool_calls"] == [{"type": "function", "function": function}]
    schema = chat.tools[0]["function"]["parameters"]
    assert (schema["type"], schema["properties"]["least"]["type"]) == ("object", "number")
    assert fields["reference_calls"] == read("prompts", ROW)[1]["reference_calls"]
    assert fields["reference_calls"][0]["allowed"]["arguments"] == ALLOWED

    assert read("prompts", ROW)[1]["is_chat"]

    irrelevant = ROW | {"ground_truth": []}
    assert read("prompts", irrelevant)[1]["reference_calls"] == []
    assert [turn["role"] for turn in read("replies", irrelevant)[0].messages] == ["user"]
    as_in_csv = {name: json.dumps(value) for name, value in ROW.items()}
    assert read("replies", as_in_csv) == (chat, fields)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"question": ROW["question"] * 2}, "2 rounds"),
        ({"id": "simple_java_3"}, "Java"),
        ({"ground_truth": ["sky.weather(city='NYC')"]}, "allowed values"),
        ({"ground_truth": [{"sky.weather": {"city": "NYC"}}]}, "allowed values"),
        ({"ground_truth": [{"rain": {}}]}, "`rain`, which `function` lacks"),
        ({"function": [{"name": "sky.weather", "parameters": [1]}]}, "no schema"),
        ({"ground_truth": None}, "no answer to compare with"),
    ],
)
def test_a_faulty_leaderboard_row_is_named(tmp_path, changes, phrase):
    with pytest.raises(UserError, match=f"line 1.*{phrase}"):
        requests_of(tiny.write_jsonl(tmp_path / "rows.jsonl", [ROW | changes]))


def test_other_metrics_refuse_a_row_that_only_expects_no_call():
    with pytest.raises(UserError, match="row 1 says only that no tool should be called"):
        MetricSet(["exact_match"]).check_references([Case(None, "", "row 1", None, [])])


def drawn(allowed, rng, depth=0):
    """Return arguments that take one of each argument's allowed values."""

    def value_of(option):
        lists = isinstance(option, dict) and all(isinstance(v, list) for v in option.values())
        return drawn(option, rng, 1) if lists and not depth else copy.deepcopy(option)

    options = {name: rng.choice(values) for name, values in allowed.items() if values}
    return {
        name: list(map(value_of, option)) if isinstance(option, list) else value_of(option)
        for name, option in options.items()
        if option != ""
    }


def changed(value, rng):
    """Return a value that is spelled otherwise, or has another type, or is another value."""
    if isinstance(value, list | dict) and value and rng.random() < 0.7:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.3:
            del value[key]
        else:
            value[key] = changed(value[key], rng)
        return value
    others = [None, "", [], {}, True, 0, 1.0, [value], str(value), {"other": value}]
    if isinstance(value, str):
        others += [value.upper(), f"{value}.", value.replace(" ", "_"), f"{value}!", value[1:]] * 2
    elif isinstance(value, int | float):
        others += [int(value), float(value), value + 1, -value] * 2
    return rng.choice(others)


def planted(row, rng):
    """Return an answer as `{tool: arguments}` entries. About half of them have a change."""
    answer = [
        {name: drawn(allowed, rng)}
        for entry in row["ground_truth"]
        for name, allowed in entry.items()
    ]
    rng.shuffle(answer)
    entry = rng.choice(answer)
    ((name, arguments),) = entry.items()
    fault = rng.choice(["none"] * 5 + ["value"] * 6 + ["drop", "twice", "tool", "argument"])
    if fault == "value" and arguments:
        key = rng.choice(list(arguments))
        arguments[key] = changed(arguments[key], rng)
    elif fault == "drop":
        container, key = (arguments, min(arguments)) if arguments else (answer, 0)
        del container[key]
    elif fault == "twice":
        answer[rng.randrange(len(answer) + 1) :] += [entry]
    elif fault == "tool":
        entry[rng.choice([tool["name"] for tool in row["function"]] + ["other"])] = entry.pop(name)
    elif fault == "argument":
        known = [key for tool in row["function"] for key in tool["parameters"]["properties"]]
        arguments[rng.choice([*known, "other"])] = rng.choice(["", 1, []])
    return answer


def as_calls(answer):
    return [
        {"function": {"name": name, "arguments": json.dumps(arguments)}}
        for entry in answer
        for name, arguments in entry.items()
    ]


def test_right_and_wrong_answers_to_real_rows(shared_data):
    requests = requests_of(shared_data / "bfcl_calls.jsonl")
    assert collections.Counter(bool(each.reference_calls) for each in requests) == {1: 48, 0: 12}
    for request in requests:
        expected = request.reference_calls
        right = [{"function": each["function"]} for each in reversed(expected)]
        assert score(right, expected).as_dict() == {"call_accuracy": 1, "name_accuracy": 1}
        one_more = [*right, call(request.prompt.tools[0]["function"]["name"])]
        assert score(one_more, expected).as_dict() == {"call_accuracy": 0, "name_accuracy": 0}


@pytest.fixture
def leaderboard(monkeypatch):
    """The folder of the unpacked package `bfcl_eval`, and its checker."""
    folder = os.environ.get("DETLLM_BFCL")
    if not folder:
        pytest.skip("DETLLM_BFCL does not name a folder that holds the package bfcl_eval")
    monkeypatch.syspath_prepend(folder)
    # The real table of models imports every provider's client. The checker reads one flag of it.
    models = {"any": types.SimpleNamespace(underscore_to_dot=False)}
    table = types.SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    monkeypatch.setitem(sys.modules, "bfcl_eval.constants.model_config", table)
    checker = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    return Path(folder, "bfcl_eval"), checker


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    "category",
    [
        "simple_python", "multiple", "parallel", "parallel_multiple",
        "live_simple", "live_multiple", "live_parallel", "live_parallel_multiple",
    ],
)  # fmt: skip
def test_every_verdict_is_that_of_the_leaderboards_checker(tmp_path, leaderboard, category):
    package, checker = leaderboard

    def lines(folder):
        text = (package / folder / f"BFCL_v4_{category}.json").read_text()
        return [json.loads(line) for line in text.split("\n") if line]

    rows = [a | b for a, b in zip(lines("data"), lines("data/possible_answer"), strict=True)]
    requests = requests_of(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    rng, verdicts = random.Random(0), collections.Counter()
    for row, request in zip(rows, requests, strict=True):
        assert request.problem is None
        for _ in range(40):
            answer = planted(row, rng)
            ours = row_score(
                "tool_calls",
                "",
                None,
                calls=as_calls(answer),
                reference_calls=request.reference_calls,
            )
            arguments = (row["function"], answer, row["ground_truth"], checker.Language.PYTHON)
            try:
                theirs = checker.ast_checker(*arguments, category, "any")["valid"]
            except (AttributeError, TypeError):  # It takes a list's items for objects, unchecked.
                theirs = False
            assert ours == theirs, (row["id"], answer)
            verdicts[theirs] += 1
    assert min(verdicts[True], verdicts[False]) > 0.3 * verdicts.total()
