"""`detllm export --gguf` with llama.cpp's converter, and its result in llama.cpp and Ollama."""

import json
import os
import shutil

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.tasks import export
from determined_llm.tokenizer.merging import merge_tokenizers
from tests.models.test_gguf_files import TOOLS, greek_tokenizer, post, served_tokens, serving
from tests.support import sentencepieces, tiny
from tests.support.ollama import running_ollama
from tests.support.processes import detllm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP does not name llama.cpp's source"
    ),
]

ANSWERS = {
    "Where is my parcel?": "It left on Monday.",
    "The café says:\n\n\tplease  wait 🙂": "Wait 12 days, please.",
}
CALL = {"name": "find", "arguments": {"query": "lamp"}}
FIND = [{"role": "user", "content": "Find my lamp."}]
_GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 256}


def smollm2():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")


def with_own_stop_token():
    """Its replies end with a token that is not its end token, and that llama.cpp does not know."""
    tokenizer = sentencepieces.llama()
    tokenizer.add_tokens(["<|im_start|>", "<|over|>"], special_tokens=True)
    tokenizer.chat_template = tiny.CHATML.replace("<|im_end|>", "<|over|>")
    return tokenizer


# Each case has an architecture, its settings, and a function that makes its tokenizer.
MODELS = {
    "gemma": ("gemma", {}, lambda: sentencepieces.gemma("gemma")),
    "gemma2": ("gemma2", _GEMMA, lambda: sentencepieces.gemma("gemma")),
    # llama.cpp needs a layer with full attention, and in Gemma 3 that is the sixth.
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6}, sentencepieces.gemma),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}, sentencepieces.phi3),
    "own_stop": ("llama", {}, with_own_stop_token),
    "base_sentencepiece": ("llama", {}, sentencepieces.llama),
    "base_bytes": ("llama", {}, smollm2),
}


def save_model(folder, architecture, tokenizer, **settings):
    shape = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32}
    model = tiny.model(architecture, len(tokenizer), **shape | settings)
    for config in (model.config, model.generation_config):
        config.bos_token_id = tokenizer.bos_token_id
        config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tune_and_export(folder, case, rows, **data):
    """Teach a tiny model these rows by heart, and return the folder of its export."""
    architecture, settings, tokenizer = MODELS[case]
    base = save_model(folder / "base", architecture, tokenizer(), **settings)
    data |= {"train": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "validation": False}
    job = {"task": "sft", "model": str(base), "data": data, "global_batch_size": len(rows)}
    job |= {"samples": 0, "training": {"learning_rate": 5e-3, "max_steps": 80}}
    searcher = {"name": "single", "metric": "loss"}
    file = tiny.write_experiment(folder / "job.yaml", job, searcher=searcher)
    detllm("run", file, "--out", folder / "run").ok()
    detllm("export", folder / "run", "--to", folder / case, "--gguf", "f32").ok()
    return folder / case


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    """Return an export's folder, and for each question the prompt and the answer of `infer`."""
    folder = tmp_path_factory.mktemp(request.param)
    rows = [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()]
    data = {} if request.param in ("gemma", "gemma2") else {"system": "Be brief."}
    model = tune_and_export(folder, request.param, rows, **data)
    files = ("--input", folder / "rows.jsonl", "--output", folder / "answers.jsonl")
    tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": question} for question in ANSWERS])
    detllm("infer", "--model", model, *files, "--max-new-tokens", 40).ok()
    lines = (folder / "answers.jsonl").read_text().splitlines()
    answers = [json.loads(line)["completion"] for line in lines]
    assert [answer.strip() for answer in answers] == list(ANSWERS.values())
    renderer = Renderer(AutoTokenizer.from_pretrained(model))
    results = []
    for question, answer in zip(ANSWERS, answers, strict=True):
        turns = [{"role": "user", "content": question}]
        results.append((turns, renderer.prompt(Chat(turns)).input_ids.tolist(), answer))
    return model, results


def test_llama_server_gets_the_tokens_of_infer_and_answers_alike(exported):
    folder, results = exported
    with serving(folder / "model.gguf") as (url, _):
        for turns, tokens, answer in results:
            body = {"messages": turns, "temperature": 0, "max_tokens": 40}
            assert served_tokens(url, body) == tokens
            reply = post(f"{url}/v1/chat/completions", body)
            assert reply["usage"]["prompt_tokens"] == len(tokens)
            assert reply["choices"][0]["message"]["content"].strip() == answer.strip()
            assert reply["choices"][0]["finish_reason"] == "stop"


def test_ollama_gets_the_tokens_of_infer_and_answers_alike(exported, tmp_path):
    folder, results = exported
    options = {"num_predict": 40, "num_thread": 1}
    bos = AutoTokenizer.from_pretrained(folder).bos_token_id
    with running_ollama(tmp_path) as ollama:
        ollama.create(folder)
        for turns, tokens, answer in results:
            reply = ollama.ask("chat", folder, messages=turns, options=options)
            assert reply.get("prompt_eval_count") == len(tokens), reply
            assert reply["message"]["content"].strip() == answer.strip()
            assert reply["done_reason"] == "stop"
            # This route returns the tokens of the prompt and the answer, without the BOS token.
            reply = ollama.ask("generate", folder, prompt=turns[0]["content"], options=options)
            without_bos = tokens[1:] if tokens[0] == bos else tokens
            assert reply["context"][: len(without_bos)] == without_bos


def test_llama_server_returns_the_call_that_a_base_model_learned(tmp_path):
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
    rows = [{"messages": [*FIND, calling], "tools": TOOLS[:1]}]
    folder = tune_and_export(tmp_path, "base_bytes", rows)
    with serving(folder / "model.gguf") as (url, _):
        body = {"messages": FIND, "tools": TOOLS[:1], "temperature": 0, "max_tokens": 60}
        message = post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]
    assert len(message.get("tool_calls", [])) == 1, message
    called = message["tool_calls"][0]["function"]
    assert called | {"arguments": json.loads(called["arguments"])} == CALL


def lower_casing():
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama-tokenize is not on PATH")
    backend = sentencepieces.gemma().backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


def forbid_loading():
    export.write_verified = None


@pytest.mark.parametrize(
    ("architecture", "tokenizer", "phrase"),
    [
        ("opt", smollm2, "OPTForCausalLM is not supported"),
        ("llama", tiny.tokenizer, "pre-tokenizer was not recognized"),
        ("llama", lambda: merge_tokenizers(smollm2(), greek_tokenizer()), "trained or merged"),
        ("llama", lower_casing, "other tokens than it was trained on"),
    ],
    ids=["architecture", "new_tokenizer", "merged_tokenizer", "other_tokens"],
)
def test_what_llama_cpp_cannot_take_is_refused_early(tmp_path, architecture, tokenizer, phrase):
    model = save_model(tmp_path / "model", architecture, tokenizer())
    out = tmp_path / "out"
    result = detllm("export", model, "--to", out, "--gguf", "q8_0", before=forbid_loading)
    result.refused("--gguf", phrase)
    assert not out.exists()
    job = {"task": "export", "model": str(model), "output": str(out), "export": {"gguf": "q8_0"}}
    file = tiny.write_experiment(tmp_path / "job.yaml", job)
    detllm("check", file, "--local", cwd=tmp_path).refused("export.gguf", phrase)


def test_check_passes_an_adapter_with_new_tokens_which_is_then_exported(run, tmp_path):
    save_model(tmp_path / "base", "llama", smollm2())
    larger = smollm2()
    larger.add_tokens(["<|ticket|>"], special_tokens=True)
    larger.save_pretrained(tmp_path / "larger")
    model = "model={name: base, tokenizer: larger}"
    run("run", model, "lora.r=4", "training.max_steps=1", "samples=0").ok()
    job = {"task": "export", "model": "./run", "output": "out", "export": {"gguf": "q8_0"}}
    file = tiny.write_experiment(tmp_path / "export.yaml", job)
    detllm("check", file, "--local", cwd=tmp_path).ok()
    detllm("export", "./run", "--to", "out", "--gguf", "q8_0", cwd=tmp_path).ok()
    with serving(tmp_path / "out/model.gguf") as (url, _):
        assert post(f"{url}/tokenize", {"content": "<|ticket|>"})["tokens"] == [len(larger) - 1]
