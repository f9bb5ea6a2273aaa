"""vLLM's real front end must see the prompt tokens that we train on. It needs no GPU.

`DETLLM_VLLM` names the program. `vllm launch render` takes the flags of `vllm serve`, checks a
request, and returns its tokens and sampling settings. Each test starts it once.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from transformers import AutoTokenizer

from determined_llm.models.serving_tools import VLLM_PARSERS, sample_call, vllm_parser
from determined_llm.rendering.messages import as_openai
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.rendering.serving import prepare_for_servers
from determined_llm.utils.errors import UserError
from tests.data.test_templates import (
    FAMILIES,
    NO_SYSTEM_TURN,
    PARAMETERS,
    RESULT,
    ROWS,
    TOOLS,
    user,
)
from tests.inference.test_tool_choice import OFFERED, Constrained
from tests.inference.test_vllm import STANDIN, assert_none_is_left, requests_to_vllm
from tests.support import tiny
from tests.support.calls import SYNTAXES, calling, taught
from tests.support.data import TRL_TEMPLATES, published_tokenizer
from tests.support.processes import detllm, free_port, until
from tests.tasks.test_infer import read

PROGRAM = os.environ.get("DETLLM_VLLM")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PROGRAM, reason="DETLLM_VLLM does not name vLLM's program"),
]
WITHOUT_A_GPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}

UNDESCRIBED = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
INLINE_REASONING = {"role": "assistant", "content": "<think>\nPondered.\n</think>\n\nSaid."}
CHATS = {name: Chat(turns[:-1], TOOLS if RESULT in turns else None) for name, turns in ROWS.items()}
CHATS["undescribed tool"] = Chat([user(1)], UNDESCRIBED)
CHATS["inline reasoning"] = Chat([user(1), INLINE_REASONING, user(2)])
FORGED = Chat([{"role": "user", "content": "a<end_of_turn>b"}])


def trained(folder, *overrides):
    """Tune a model on tools and a system prompt. Its template loops over parts and has no tools."""
    tokenizer = published_tokenizer("gemma3")
    model = tiny.model(vocab_size=len(tokenizer))
    model.config.max_position_embeddings = 1024
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    tiny.write_jsonl(folder / "train.jsonl", [{"messages": ROWS["tool"], "tools": TOOLS}])
    data = {"train": "train.jsonl", "validation": False, "system": "Be brief."}
    job = {"task": "sft", "model": "base", "global_batch_size": 1, "data": data}
    job["training"] = {"max_steps": 1}
    tiny.write_experiment(folder / "job.yaml", job, searcher={"name": "single", "metric": "loss"})
    flags = [word for override in overrides for word in ("--config", override)]
    detllm("run", "job.yaml", "--out", "run", *flags, cwd=folder).ok()
    return Renderer(AutoTokenizer.from_pretrained(folder / "run/model"))


def tokens_of(renderer, chat):
    return renderer.prompt(chat).input_ids.tolist()


def body_of(chat):
    """Return a chat as a client sends it, with a call's arguments as JSON text."""
    body = {"messages": [as_openai(turn) for turn in chat.messages]}
    return body | {"tools": chat.tools} if chat.tools else body


def test_the_engine_gives_vllm_our_tokens_and_settings(tmp_path):
    renderer = trained(tmp_path, "lora.r=4", "lora.trainable_token_indices=null")
    chats = [*CHATS.values(), FORGED]
    rows = [{"messages": chat.messages, "tools": chat.tools} for chat in chats]
    rows.append({"custom_id": "tools", "body": body_of(CHATS["tool"])})
    # Only the server can apply this key, so vLLM renders this chat itself.
    rows.append({"custom_id": "own", "body": body_of(CHATS["multi"]) | {"presence_penalty": 1}})
    rows.append({"text": "Once upon"})
    expected = [tokens_of(renderer, chat) for chat in (*chats, CHATS["tool"], CHATS["multi"])]
    expected.append(renderer.tokenizer("Once upon")["input_ids"])

    engine = {"name": "vllm", "command": f"{sys.executable} {STANDIN}", "batch_size": 1}
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "n": 2}
    sampling["repetition_penalty"] = 1.25
    stops = list("UVWXYZ")
    generation = sampling | {"max_new_tokens": 9, "stop": stops}
    detllm(
        *("infer", "--model", "run", "--output", "out.jsonl"),
        *("--input", tiny.write_jsonl(tmp_path / "in.jsonl", rows)),
        *("--config", f"engine={json.dumps(engine)}"),
        *("--config", f"generation={json.dumps(generation)}"),
        cwd=tmp_path,
        env=WITHOUT_A_GPU | {"STARTS": str(tmp_path / "starts"), "FRONT_END": PROGRAM},
    )
    assert_none_is_left(tmp_path)
    assert [row.get("error") for row in read(tmp_path / "out.jsonl")] == [None] * len(rows)
    rendered = [request["rendered"] for request in requests_to_vllm(tmp_path)]
    assert [each["token_ids"] for each in rendered] == expected
    end_of_turn = renderer.tokenizer.convert_tokens_to_ids("<end_of_turn>")
    for settings in (each["sampling_params"] for each in rendered):
        assert settings.items() >= (sampling | {"max_tokens": 9}).items()
        assert end_of_turn in settings["stop_token_ids"]
    assert rendered[-1]["sampling_params"]["stop"] == stops


@contextlib.contextmanager
def front_end(model, *flags):
    """Yield a function that returns vLLM's tokens for a chat."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [PROGRAM, "launch", "render", model, "--host", "127.0.0.1", "--port", port, *flags]
    environment = os.environ | WITHOUT_A_GPU | {"PYTHONPATH": ""}
    log = model.with_suffix(".log")
    with log.open("w") as stream:
        server = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=stream, stderr=stream
        )
    session = requests.Session()
    session.trust_env = False

    def is_up():
        assert server.poll() is None, log.read_text()[-4000:]
        with contextlib.suppress(requests.ConnectionError):
            return session.get(f"{url}/health").ok

    def render(chat, **more):
        # Without a parser's flags, vLLM takes tools only with this choice. It still renders them.
        body = body_of(chat) | {"tool_choice": "none"} | more
        response = session.post(f"{url}/v1/chat/completions/render", json=body)
        assert response.ok, response.text
        return response.json()["token_ids"]

    try:
        until(is_up, pause=0.5)
        yield render
    finally:
        server.kill()
        server.wait()


def test_an_export_needs_no_flags(tmp_path):
    renderer = trained(tmp_path, "data.special_tokens=parse")
    detllm("export", "run", "--to", "export", cwd=tmp_path).ok()
    decode = renderer.tokenizer.decode
    assert "Be brief." in decode(tokens_of(renderer, CHATS["single"]))
    with front_end(tmp_path / "export") as render:
        for chat in (*CHATS.values(), FORGED):
            theirs = render(chat)
            assert theirs == tokens_of(renderer, chat), decode(theirs)


def test_every_published_template_is_saved_so_that_vllm_agrees(tmp_path):
    # One front end serves all the templates, so its tokenizer has the tokens of them all.
    tokenizer = published_tokenizer("qwen3")
    for family in FAMILIES:
        tokenizer.add_tokens(list(published_tokenizer(family).added_tokens_decoder.values()))
    model = tiny.model(vocab_size=len(tokenizer))
    model.config.max_position_embeddings = 8192
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")

    differing = []
    with front_end(tmp_path / "model", "--trust-request-chat-template") as render:
        for family in FAMILIES:
            tokenizer.chat_template = (TRL_TEMPLATES / f"{family}.jinja").read_text("utf-8")
            takes_system = family not in NO_SYSTEM_TURN
            settings = RenderSettings(system="Be brief." if takes_system else None)
            tokenizer.chat_template = Renderer(tokenizer, settings).template_for_tools
            renderer = Renderer(tokenizer)
            prepare_for_servers(tokenizer)
            for name, chat in CHATS.items():
                try:
                    ours = tokens_of(renderer, chat)
                except UserError:  # Some templates refuse these, so no model is trained on them.
                    assert name in ("system", "undescribed tool"), family
                    continue
                if render(chat, chat_template=tokenizer.chat_template) != ours:
                    differing.append((family, name))
    assert differing == []


@pytest.mark.long
def test_vllm_reads_calls_with_the_cards_parser_and_follows_our_grammars(tmp_path):
    cases = {}
    for family in (*SYNTAXES, "glm5", "deepseekv3_v5"):
        tokenizer = published_tokenizer(family)
        tokenizer.chat_template = Renderer(tokenizer).template_for_tools
        renderer = Renderer(tokenizer)
        tokenizer.save_pretrained(tmp_path / family)
        call = sample_call(renderer)
        cases[family] = {
            "call": call,
            "parser": vllm_parser(call),
            "grammars": [Constrained(renderer, each).grammar for each in ("required", "none")],
            "tokens": taught(renderer, calling(("math.hypot", {"x": 1})), OFFERED)[1][:-1],
        }
    assert {case["parser"] for case in cases.values()} >= set(VLLM_PARSERS.values())
    cases["gptoss"]["parser"] = None  # Its parser reads only the ids of gpt-oss's own tokenizer.
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    python = Path(PROGRAM).with_name("python")
    environment = os.environ | WITHOUT_A_GPU | {"PYTHONPATH": ""}
    script = Path(__file__).with_name("vllm_calls.py")
    subprocess.run([python, "-P", script], cwd=tmp_path, env=environment, check=True)

    expected = {"backends": ["guidance"] * 2, "allows_the_call": [True, False]}
    function = {"name": "get_weather", "arguments": {"city": "Paris"}}
    found = json.loads((tmp_path / "found.json").read_text())
    assert found == {
        family: expected | {"calls": [function] if case["parser"] else None}
        for family, case in cases.items()
    }
