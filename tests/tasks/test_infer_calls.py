"""Tool calls in the output of `detllm infer`, on every engine."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from determined_llm.batch import ledger
from determined_llm.batch.parts import RowResult
from determined_llm.models.serving_tools import tools_section
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage.checksums import read_stored, write_stored
from tests.inference.test_vllm import STANDIN, requests_to_vllm
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.calls import QUESTION, tool
from tests.support.processes import detllm
from tests.tasks.test_infer import read

TOOLS = [tool("to.unit", {"unit": {"enum": ["km", "mi"]}}, required=["unit"]), tool("stop", {})]
ROW = {"messages": [QUESTION], "tools": TOOLS}
NAMED = {"type": "function", "function": {"name": "to.unit"}}
CALL = '<tool_call>{"name": "to.unit", "arguments": {"unit": "km"}}</tool_call>'
FUNCTION = {"name": "to.unit", "arguments": '{"unit": "km"}'}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A random model with room for the list of tools. Its template has no calls of its own."""
    folder = tmp_path_factory.mktemp("models") / "roomy"
    model = tiny.model()
    model.config.max_position_embeddings = 1024
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def infer(tmp_path, roomy):
    def run(rows, *overrides, reply=None, **options):
        source = tmp_path / "in.jsonl"
        if not source.exists():
            tiny.write_jsonl(source, rows)
        if reply:
            engine = {"name": "vllm", "command": f"{sys.executable} {STANDIN}"}
            overrides = (*overrides, f"engine={json.dumps(engine)}")
            options["env"] = {"STARTS": str(tmp_path / "starts"), "REPLY": f"{reply}<|im_end|>"}
        flags = [word for override in overrides for word in ("--config", override)]
        flags += ["--input", source, "--output", tmp_path / "out.jsonl"]
        return detllm("infer", "--model", roomy, "--max-new-tokens", 150, *flags, **options)

    return run


@pytest.mark.slow
def test_a_random_model_calls_the_tool_that_is_named(infer, tmp_path):
    body = ROW | {"tool_choice": {"type": "function", "function": {"name": "stop"}}}
    rows = [ROW, {"custom_id": "own", "body": body}, {"prompt": "It has no tools."}]
    infer(rows, "generation.tool_choice=to.unit").ok()
    row, batched, toolless = read(tmp_path / "out.jsonl")
    (call,) = row["tool_calls"]
    assert (row["completion"], row["finish_reason"]) == ("", "tool_calls")
    assert (len(call["id"]), call["type"], call["function"]["name"]) == (9, "function", "to.unit")
    assert json.loads(call["function"]["arguments"]) in ({"unit": "km"}, {"unit": "mi"})
    (choice,) = batched["response"]["body"]["choices"]
    (other,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert other["function"] == {"name": "stop", "arguments": "{}"} and other["id"] != call["id"]
    assert "offers no tools" in toolless["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("generation.tool_choice=to.units", "which the row does not offer"),
        (
            "generation={tool_choice: required, stop: [a], max_new_tokens: 150}",
            "it would cut the calls",
        ),
    ],
)
def test_check_refuses_what_run_does(infer, tmp_path, roomy, override, complaint):
    ran = infer([ROW], override)
    job = {"task": "infer", "model": str(roomy), "input": str(tmp_path / "in.jsonl")}
    tiny.write_experiment(tmp_path / "job.yaml", job, searcher={"name": "single", "metric": "rows"})
    checked = detllm("check", tmp_path / "job.yaml", "--config", override)
    for process in (ran, checked):
        assert process.status == 2 and complaint in process.stdout + process.stderr


@pytest.mark.slow
def test_vllm_gets_the_grammar_and_its_tokens_are_read(infer, tmp_path):
    infer([ROW], "generation.tool_choice=required", reply=CALL * 2).ok()
    (row,) = read(tmp_path / "out.jsonl")
    assert [call["function"] for call in row["tool_calls"]] == [FUNCTION] * 2
    assert len({call["id"] for call in row["tool_calls"]}) == 2
    (sent,) = requests_to_vllm(tmp_path)
    assert "to.unit" in sent["body"]["structured_outputs"]["grammar"]


@pytest.mark.slow
def test_a_malformed_call_is_counted_and_only_rows_with_tools_have_calls(infer, tmp_path):
    broken = CALL.replace('"km"', "km")
    process = infer([ROW, {"prompt": "It has no tools."}], reply=broken).ok()
    row, toolless = read(tmp_path / "out.jsonl")
    assert (row["completion"], row["finish_reason"], row["malformed_call"]) == (
        broken,
        "stop",
        True,
    )
    assert toolless["completion"] == broken and "malformed_call" not in toolless
    assert read_stored(tmp_path / "out.jsonl.parts/job.json")["summary"]["malformed_calls"] == 1
    assert "1 malformed" in process.stderr


@pytest.mark.slow
def test_a_server_is_asked_for_the_choice_and_held_to_it(infer, tmp_path):
    arguments = {"good": '{"unit":"km"}', "wrong": '{"unit": "yd"}', "broken": '{"unit"'}
    choices = []

    def respond(request):
        body = json.loads(request.body or "{}")
        if "tools" not in body:
            return 404, {}
        choices.append(body.get("tool_choice"))
        function = {"name": "to.unit", "arguments": arguments[body["messages"][0]["content"]]}
        message = {"content": None, "tool_calls": [{"function": function}]}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}

    rows = [ROW | {"messages": [{"role": "user", "content": name}]} for name in arguments]
    with serving(respond) as url:
        engine = f"engine={{name: server, url: '{url}'}}"
        infer(rows, engine, "generation.tool_choice=to.unit").ok()
        good, *others = read(tmp_path / "out.jsonl")
        assert choices == [NAMED] * 3 and good["finish_reason"] == "tool_calls"
        assert [(len(call["id"]), call["function"]) for call in good["tool_calls"]] == [
            (9, FUNCTION)
        ]
        assert all("does not follow `tool_choice`" in row["error"] for row in others)
        (tmp_path / "out.jsonl").unlink()
        shutil.rmtree(tmp_path / "out.jsonl.parts")
        infer(rows, engine).ok()
    broken = read(tmp_path / "out.jsonl")[-1]
    assert broken["malformed_call"] and "to.unit" in broken["completion"]


@pytest.mark.slow
@pytest.mark.parametrize("paused_row", [0, 1])
def test_rows_that_an_earlier_release_left_unread_run_again(infer, tmp_path, paused_row):
    rows = [ROW, {"prompt": "It has no tools."}]
    infer(rows, reply=CALL).ok()
    # Put the output back into the state in which the earlier release paused after one row.
    manifest = tmp_path / "out.jsonl.parts/job.json"
    job = read_stored(manifest)["job"]
    (tmp_path / "out.jsonl").unlink()
    write_stored(manifest, {"job": job, "rows_version": 2})
    stored = RowResult(paused_row, [rows[paused_row] | {"completion": "as it was stored"}])
    store = OutputStore(SimpleNamespace(config={}, ephemeral=False), str(tmp_path), "")
    ledger.Ledger(store, "out.jsonl", job).add([stored])

    infer(rows, reply=CALL).ok()
    with_tools, without = read(tmp_path / "out.jsonl")
    assert [call["function"] for call in with_tools["tool_calls"]] == [FUNCTION]
    assert without["completion"] == (CALL, "as it was stored")[paused_row]
    assert read_stored(manifest)["rows_version"] == ledger.ROWS_VERSION


@pytest.mark.slow
def test_the_card_says_how_to_serve_a_model_that_was_trained_on_tools(tmp_path, roomy):
    calling = {"role": "assistant", "tool_calls": [{"function": FUNCTION}]}
    tiny.write_jsonl(tmp_path / "train.jsonl", [ROW | {"messages": [QUESTION, calling]}])
    job = {"task": "sft", "model": str(roomy), "global_batch_size": 1, "training": {"max_steps": 1}}
    job["data"] = {"train": "train.jsonl", "validation": False}
    tiny.write_experiment(tmp_path / "job.yaml", job, searcher={"name": "single", "metric": "loss"})
    detllm("run", "job.yaml", "--out", "run", cwd=tmp_path).ok()
    detllm("export", "run", "--to", "export", cwd=tmp_path).ok()
    card = (tmp_path / "export/README.md").read_text()
    assert "--tool-call-parser hermes" in card and '<tool_call>{"name": "get_weather"' in card
    assert tools_section(tiny.tokenizer()) == []
