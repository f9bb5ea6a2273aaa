"""The template and the tokenizer that a GGUF file gets, in `llama-server` and SentencePiece."""

import json
import shutil

import pytest
import requests
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from benchmarks import llama_cpp
from determined_llm.models.gguf_template import gguf_template
from determined_llm.models.gguf_tokenizer import was_made_here, write_tokenizer
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.tokenizer.merging import merge_tokenizers
from tests.support import sentencepieces, tiny
from tests.support.data import published_tokenizer

AWKWARD = 'Say "é"\r\n\\n {{ x }} 🙂\t\x01'
_QUERY = {"type": "object", "properties": {"query": {"type": "string", "description": "What"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "<é>", "parameters": _QUERY}}
    for name in ("find", "count")
]
# Each case has the family of a published template, and the settings that training saved in it.
CASES = {
    "base": ("base", {"system": "Be brief."}),
    "base_awkward": ("base", {"system": AWKWARD}),
    "smollm2": ("smollm2", {"system": "Be brief."}),
    "llama3_1": ("llama3_1", {"system": "Be brief."}),
    "llama3_2": ("llama3_2", {}),
    "qwen2_5": ("qwen2_5", {"system": "Be brief."}),
    "qwen3": ("qwen3", {"system": "Be brief."}),
    "qwen3_off": ("qwen3", {"template_arguments": {"enable_thinking": False}}),
    "qwen3_5_nothink": ("qwen3_5_nothink", {}),
    "gemma": ("gemma", {}),
    "gemma3": ("gemma3", {"system": "Be brief."}),
    "gemma4": ("gemma4", {}),
    "deepseekv3": ("deepseekv3", {}),
    "deepseek_r1_distill": ("deepseek_r1_distill", {}),
    "gptoss": ("gptoss", {}),
    "lfm2_2_5": ("lfm2_2_5", {}),
    "olmo3_instruct": ("olmo3_instruct", {}),
}


def trained_tokenizer(case, with_tools=False):
    """Return the tokenizer as training saves it. The family `base` has no template of its own."""
    family, settings = CASES[case]
    if family == "base":
        tokenizer = tiny.tokenizer(None)
    else:
        tokenizer = published_tokenizer(family, tiny.tokenizer().backend_tokenizer.to_str())
    renderer = Renderer(tokenizer, RenderSettings(**settings))
    tokenizer.chat_template = renderer.template_for_tools if with_tools else renderer.template
    return tokenizer


def chats(case):
    question = {"role": "user", "content": " Where is my café?\n"}
    reply = {"role": "assistant", "content": "Late."}
    yield Chat([question])
    if case != "gemma":
        yield Chat([{"role": "system", "content": "Be kind."}, question])
    yield Chat([question, reply | {"reasoning_content": "Why?"}, question])
    yield Chat([question], TOOLS)
    function = {"name": "find", "arguments": {"query": "it's é"}}
    for count in (1,) if case.startswith("llama") else (1, 2):
        ids = [f"call0000{number}" for number in range(count)]
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        calling = reply | {"content": "", "tool_calls": calls, "reasoning_content": "Look."}
        results = [{"role": "tool", "tool_call_id": each, "content": "lamp"} for each in ids]
        yield Chat([question, calling, *results], TOOLS)


def request_of(chat):
    """Return the chat as OpenAI's clients send it, with each call's arguments as JSON text."""

    def as_text(part):
        return part | {"arguments": json.dumps(part["arguments"])} if "arguments" in part else part

    messages = json.loads(json.dumps(chat.messages), object_hook=as_text)
    return {"messages": messages} | ({"tools": chat.tools} if chat.tools else {})


def post(url, body):
    reply = requests.post(url, json=body, timeout=120)
    assert reply.ok, reply.text
    return reply.json()


def served_tokens(url, body):
    prompt = post(f"{url}/apply-template", body)["prompt"]
    return post(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"]


def serving(file):
    program = shutil.which("llama-server") or pytest.skip("llama-server is not on PATH")
    return llama_cpp.serving(program, file, "--jinja", "--threads", 1)


def serving_template(tokenizer, folder):
    tokenizer.chat_template = gguf_template(tokenizer)
    model = tiny.model(vocab_size=len(tokenizer))
    return serving(llama_cpp.write_gguf(model, tokenizer, folder / "model.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "with_tools"),
    [*((case, False) for case in CASES), ("base", True), ("gemma", True), ("deepseekv3", True)],
)
def test_llama_server_gives_the_tokens_of_infer(tmp_path, case, with_tools):
    renderer = Renderer(trained_tokenizer(case, with_tools))
    decode = renderer.tokenizer.decode
    with serving_template(trained_tokenizer(case, with_tools), tmp_path) as (url, _):
        for chat in chats(case):
            ours = renderer.prompt(chat).input_ids.tolist()
            theirs = served_tokens(url, request_of(chat))
            assert decode(theirs) == decode(ours)
            assert theirs == ours


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "switch", "thinks"),
    [("qwen3_off", "force_thinking", True), ("qwen3", "enable_thinking", False)],
)
def test_a_request_can_switch_thinking(tmp_path, case, switch, thinks):
    settings = RenderSettings(template_arguments={"enable_thinking": thinks})
    chat = next(chats(case))
    ours = Renderer(trained_tokenizer(case), settings).prompt(chat).input_ids.tolist()
    body = request_of(chat)
    with serving_template(trained_tokenizer(case), tmp_path) as (url, _):
        assert served_tokens(url, body) != ours
        assert served_tokens(url, body | {"chat_template_kwargs": {switch: thinks}}) == ours


@pytest.mark.parametrize("case", ["base_awkward", "gemma", "deepseekv3", "deepseek_r1_distill"])
def test_the_template_means_the_same_without_what_llama_cpp_lacks(case):
    tokenizer = trained_tokenizer(case)
    renderer = Renderer(tokenizer)
    text = gguf_template(tokenizer)
    assert not [part for part in ("dict(", "map('tojson')", "\\u00") if part in text]
    for chat in chats(case):
        given = tokenizer.apply_chat_template(
            chat.messages, chat.tools, chat_template=text, add_generation_prompt=True
        )
        assert given["input_ids"] == renderer.prompt(chat).input_ids.tolist()


def test_the_rebuilt_sentencepiece_model_splits_as_the_original(tmp_path):
    write_tokenizer(sentencepieces.gemma(), tmp_path)
    model = ModelProto.FromString((tmp_path / "tokenizer.model").read_bytes())
    # The converter reads only the tokens, so the file leaves these at SentencePiece's defaults.
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    for text in [sentencepieces.TEXT, "🙂 ภาษา", *(row["prompt"] for row in tiny.rows(20, seed=1))]:
        assert rebuilt.encode(text) == sentencepieces.original().encode(text)


def split_by(pattern):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def greek_tokenizer():
    return tiny.tokenizer().train_new_from_iterator(["καλημέρα κόσμε μέρα καλή λημέρι"] * 9, 300)


def test_a_merged_tokenizer_is_told_from_published_ones():
    assert not was_made_here(split_by(tokenization_qwen3_5.PRETOKENIZE_REGEX))
    qwen2 = split_by(tokenization_qwen2.PRETOKENIZE_REGEX)
    for base in (tiny.tokenizer(), qwen2, sentencepieces.gemma()):
        assert not was_made_here(base)
        assert was_made_here(merge_tokenizers(base, greek_tokenizer()))
