"""The engine that starts its own server. `test_real_vllm.py` holds it to vLLM itself."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import peft
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import llama_cpp
from determined_llm.config.model import ModelConfig
from determined_llm.inference.engines import wire
from determined_llm.inference.engines.token_requests import TokenRequests
from determined_llm.inference.engines.vllm import model_arguments
from determined_llm.inference.outputs import own_fields
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import Location
from determined_llm.utils.errors import UserError
from tests.inference.test_reasoning import scripted
from tests.support import families, tiny
from tests.support.data import published_tokenizer
from tests.support.processes import start_detllm, until
from tests.tasks.test_infer import read

STANDIN = Path(__file__).with_name("vllm_standin.py")


def start(folder, model, count, *overrides, slots=1, env=None):
    rows = tiny.write_jsonl(folder / "in.jsonl", tiny.rows(count))
    engine = {"name": "vllm", "command": f"{sys.executable} {STANDIN}", "batch_size": 2}
    flags = [w for each in (f"engine={json.dumps(engine)}", *overrides) for w in ("--config", each)]
    flags += ["--output", folder / "out.jsonl", "--slots", slots, "--max-new-tokens", 24]
    env = {"STARTS": str(folder / "starts"), "CUDA_VISIBLE_DEVICES": "6,7"} | (env or {})
    return start_detllm("infer", "--model", model, "--input", rows, *flags, env=env)


def starts(folder):
    return read(folder / "starts") if (folder / "starts").exists() else []


def requests_to_vllm(folder):
    return read(folder / "starts.requests")


def assert_none_is_left(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(is_alive(pid) for each in starts(folder) for pid in each["pids"]), 20)


@pytest.mark.slow
@pytest.mark.parametrize("over_all", [False, True])
def test_its_arguments_and_requests(run, tmp_path, over_all):
    run("run", "lora.r=12", "data.system=Be brief.", "training.max_steps=1").ok()
    sampling = ("temperature=1", "n=2", "logprobs=true", "min_p=0.1")
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}')
    reply = {"REPLY": "{}<|im_end|>"}
    overrides = [f"generation.{setting}" for setting in (*sampling, f"json_schema={schema}")]
    overrides.append(f"engine.tensor_parallel={over_all}")
    start(tmp_path, tmp_path / "run", 12, *overrides, slots=2, env=reply).wait().ok()
    devices = sorted(each["variables"]["CUDA_VISIBLE_DEVICES"] for each in starts(tmp_path))
    first = starts(tmp_path)[0]
    command = " ".join(first["arguments"])
    assert devices == (["6,7"] if over_all else ["6", "7"]) and "RANK" not in first["variables"]
    assert ("--tensor-parallel-size 2" in command) == over_all
    assert "--host 127.0.0.1" in command and "--max-lora-rank 16" in command
    rows = read(tmp_path / "out.jsonl")
    assert all(row["completions"] == ["{}", "{}"] and row["logprob"] == -4.5 for row in rows)
    sent = requests_to_vllm(tmp_path)
    body = sent[0]["body"]
    assert tiny.tokenizer().decode(body["prompt"]).startswith("<|im_start|>system\nBe brief.")
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert body["min_p"] == 0.1 and 3 in body["stop_token_ids"]
    assert len({request["port"] for request in sent}) <= 4
    assert_none_is_left(tmp_path)


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", "<think>\nwhy\nso\n</think>\n\nblue\nand more<|im_end|>"),
        ("qwen3", '<tool_call>{"name": "count", "arguments": {}}</tool_call><|im_end|>'),
        ("gemma4_v10", "<|channel>thought\nwhy\n<channel|>blue<turn|>"),
        ("qwen3_5_think", "why " * 30),
    ],
)
def test_generated_tokens_are_read_as_the_local_engine_reads_them(tmp_path, family, reply):
    settings = {"stop": ["\n"], "max_new_tokens": 80}
    local = scripted(family, reply, **settings)
    tokenizer = published_tokenizer(family)
    token_requests = TokenRequests(spec_in(tmp_path, tokenizer))
    rendered = token_requests.render(local.request)
    body = token_requests.complete_body(rendered, wire.body_of(rendered, wire.Dialect()))
    assert "stop" not in body and len(body["prompt"]) == local.prompt_tokens
    tokens = tokenizer(reply)["input_ids"][:80]
    reason = "stop" if tokens[-1] in body["stop_token_ids"] else "length"
    choice = {"token_ids": tokens, "finish_reason": reason}
    served = token_requests.answer_in(rendered, {"choices": [choice]})
    assert served.samples == local.samples and own_fields(served) == own_fields(local)


def spec_in(folder, tokenizer, /, **location):
    """Describe a tiny model in a folder, or where `location` says, without reading any file."""
    usual = {"weights": str(folder), "tokenizer": str(folder), "adapter": None}
    located = Location(**usual | location, options={}, quantization=None)
    config = tiny.model(vocab_size=len(tokenizer)).config
    return ModelSpec(ModelConfig(name=str(folder)), located, tokenizer, config)


def test_a_tokenizer_from_another_repository_has_its_own_commit(tmp_path, tokenizer):
    commits = {"team/model": "aaa", "team/words": "bbb"}
    names = {"weights": "team/model", "tokenizer": "team/words"}
    command = " ".join(model_arguments(spec_in(tmp_path, tokenizer, **names, commits=commits)))
    assert " --revision aaa" in command and " --tokenizer-revision bbb" in command


@pytest.mark.slow
def test_an_adapter_of_fused_experts_is_declared_or_refused(tmp_path, tokenizer):
    def arguments(*names):
        targets = [f"mlp.experts.{name}" for name in names]
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
        peft.get_peft_model(families.model("qwen3_moe"), config).save_pretrained(tmp_path)
        return model_arguments(spec_in(tmp_path, tokenizer, adapter=tmp_path))

    given = arguments("gate_up_proj", "down_proj")
    assert "--enable-mixed-moe-lora-format" in given and json.loads(given[-1])["is_3d_lora_weight"]
    with pytest.raises(UserError, match="detllm export"):
        arguments("down_proj")


@pytest.mark.slow
def test_flags_for_vllms_own_parsers_send_chats_as_messages(tmp_path, model_dir):
    flags = "engine.arguments=[--enable-auto-tool-choice, --tool-call-parser=hermes]"
    refusal = start(tmp_path, model_dir, 2, flags, "generation.special_tokens=text").wait()
    refusal.refused("the server tokenizes")
    start(tmp_path, model_dir, 2, flags).wait().ok()
    assert {row["completion"] for row in read(tmp_path / "out.jsonl")} == {
        "vLLM read the messages."
    }


def test_a_server_that_cannot_start_is_quoted_without_its_key(tmp_path, model_dir):
    result = start(tmp_path, model_dir, 3, "engine.arguments=[--fail]").wait()
    result.refused("no room for the cache, with the key [key]")
    assert_none_is_left(tmp_path)


@pytest.mark.parametrize(
    "is_real",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.long)],
)
def test_kills_of_the_job_and_of_the_server_lose_and_double_no_row(
    run, tmp_path, wide_model, is_real
):
    model, env, count = wide_model, {}, 300
    if is_real:
        if not (program := shutil.which("llama-server")):
            pytest.skip("llama.cpp's llama-server is not on PATH")
        # It fails on the broken characters of an untrained model.
        run("run", f"model={model}", "training.num_train_epochs=20", "training.save_steps=99").ok()
        model, env, count = tmp_path / "run/model", {"LLAMA_SERVER": program}, 1500
        parts = (kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer))
        llama_cpp.write_gguf(*parts, model / "model.gguf")

    def await_more_rows():
        parts = set(tmp_path.glob("out.jsonl.parts/rows/[0-9]*"))
        until(lambda: len(set(tmp_path.glob("out.jsonl.parts/rows/[0-9]*")) - parts) > 1, 60)

    for _ in range(5 if is_real else 1):
        job = start(tmp_path, model, count, env=env)
        await_more_rows()
        known = len(starts(tmp_path))
        os.kill(starts(tmp_path)[-1]["pids"][0], signal.SIGKILL)
        until(lambda known=known: len(starts(tmp_path)) > known, 60)
        await_more_rows()
        job.process.kill()
        assert job.wait().status == -signal.SIGKILL
        assert_none_is_left(tmp_path)
    assert "Resuming" in start(tmp_path, model, count, env=env).wait().ok().stderr
    rows = read(tmp_path / "out.jsonl")
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in tiny.rows(count)]
    assert all("completion" in row for row in rows)
    assert_none_is_left(tmp_path)
