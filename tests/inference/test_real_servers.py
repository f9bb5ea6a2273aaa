"""Each `generation` setting on llama.cpp's real server and on Ollama: it is applied, or refused."""

import contextlib
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import llama_cpp
from determined_llm.config.engines import EngineConfig
from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.inference import batch_requests, engines
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Request
from determined_llm.models.gguf_template import gguf_template
from determined_llm.models.modelfile import write_modelfile
from determined_llm.plan import Hardware, make_plan
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.ollama import running_ollama

pytestmark = pytest.mark.slow

# As Qwen3's template does, it drops earlier reasoning. It does not look for that in a content.
TEMPLATE = """\
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.role == 'assistant' and loop.last %}
    {{- '<think>\\n' + (message.reasoning_content or '') + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' }}
  {%- if enable_thinking is defined and not enable_thinking %}
    {{- '<think>\\n\\n</think>\\n\\n' }}
  {%- endif %}
{%- endif %}"""
THINKING_MODELFILE = '''FROM ./model.gguf
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}<|im_end|>
{{ end }}{{ range .Tools }}{{ . }}{{ end }}<|im_start|>assistant
{{ if not .Think }}<think>

</think>

{{ end }}"""
'''
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}},
    "required": ["a"],
    "additionalProperties": False,
}


def chat(*texts):
    roles = ("user", "assistant")
    return Chat([{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)])


PROMPTS = [chat("my lamp"), chat("the box", "is late", "please"), "my tent is"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return an export of a random model that has thinking off, and writes only plain ASCII."""
    folder = tmp_path_factory.mktemp("servers") / "served"
    tokenizer = tiny.tokenizer(TEMPLATE)
    settings = RenderSettings(template_arguments={"enable_thinking": False})
    tokenizer.chat_template = Renderer(tokenizer, settings).template
    model = tiny.model(hidden_size=64, num_attention_heads=2, head_dim=32, initializer_range=0.3)
    texts = [tokenizer.decode([token]) for token in range(model.config.vocab_size)]
    is_plain = [(text.isascii() and text.isalnum()) or text in [*'{}":', "</s>"] for text in texts]
    with torch.no_grad():  # The first feature is made constant, so that it can rule tokens out.
        model.model.embed_tokens.weight[:, 0] = 1
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = 0
            layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[~torch.tensor(is_plain), 0] = -1e4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_modelfile(folder, "model.gguf", tokenizer)
    with (folder / "Modelfile").open("a") as modelfile:
        modelfile.write("\nPARAMETER num_thread 1\nPARAMETER top_k 2\n")
    tokenizer.chat_template = gguf_template(tokenizer)
    llama_cpp.write_gguf(model, tokenizer, folder / "model.gguf")
    return folder


@contextlib.contextmanager
def asking(name, url=None):
    """Yield a function that answers prompts, or the bodies of batch requests, with an engine."""
    engine = EngineConfig(name="server", url=f"{url}/v1", retries=0) if url else EngineConfig()
    job = Job(task="infer", model=ModelConfig(name=name), engine=engine)
    model = InferenceModel(make_plan(job, Hardware.detect(1)), None, job.base_model)

    def request_for(number, prompt, settings):
        if not isinstance(prompt, dict):
            return Request(number, prompt, settings)
        overrides = batch_requests.server_overrides(prompt)
        settings = batch_requests.with_overrides(settings, overrides, "row")
        return Request(number, Chat(prompt["messages"], prompt.get("tools")), settings, body=prompt)

    def ask(prompts, **generation):
        settings = Generation(**{"max_new_tokens": 12} | generation)
        requests = [request_for(number, each, settings) for number, each in enumerate(prompts)]
        with contextlib.closing(engines.open_engine(model)) as opened:
            return engines.answer_all(opened, requests)

    yield ask


@pytest.fixture(scope="module")
def local(folder):
    with asking(str(folder)) as ask:
        yield ask


@pytest.fixture(scope="module")
def llama(folder):
    program = shutil.which("llama-server") or pytest.skip("llama-server is not on PATH")
    options = ("--jinja", "-t", 1, "-np", 1, "-fa", "off", "--repeat-penalty", 3, "--typical", 0.2)
    with (
        llama_cpp.serving(program, folder / "model.gguf", *options) as (url, _),
        asking("served", url) as ask,
    ):
        yield ask


@pytest.fixture(scope="module")
def ollama_server(folder, tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as server:
        server.create(folder)
        yield server


@pytest.fixture(scope="module")
def ollama(ollama_server):
    with asking("served", ollama_server.url) as ask:
        yield ask


@pytest.fixture(params=["llama", "ollama"])
def served(request):
    return request.getfixturevalue(request.param)


def results(answers):
    return [
        (answer.error, answer.prompt_tokens, answer.first.text, answer.first.finish_reason)
        for answer in answers
    ]


def test_chats_and_raw_texts_get_the_local_answers(local, served):
    assert results(served(PROMPTS)) == results(local(PROMPTS))


def test_the_penalty_sees_the_whole_prompt(local, served):
    prompts = ["abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" + "0,1;" * 20]
    expected = results(local(prompts, repetition_penalty=3))
    assert expected != results(local(prompts))
    assert results(served(prompts, repetition_penalty=3)) == expected


def first_tokens(ask, **generation):
    (answer,) = ask(["my tent is"], max_new_tokens=1, **generation)
    assert answer.completion_tokens == len(answer.samples) == generation["n"]
    return {sample.text for sample in answer.samples}


def likeliest_tokens(folder, temperature, min_p):
    """Return the texts that transformers' logits allow as the first token, the likeliest first."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    logits = model(**tokenizer("my tent is", return_tensors="pt")).logits[0, -1]
    shares, tokens = (logits / temperature).softmax(0).sort(descending=True)
    kept = tokens[shares >= min_p * shares[0]]
    return tokenizer.batch_decode(kept[:, None], skip_special_tokens=True)


def test_only_the_jobs_own_limits_narrow_sampling(folder, served):
    ranked = likeliest_tokens(folder, 1, 0)
    assert first_tokens(served, temperature=20, n=20) - set(ranked[:40])
    assert first_tokens(served, temperature=20, n=20, top_k=3) == set(ranked[:3])
    allowed = likeliest_tokens(folder, 1, 0.2)
    assert first_tokens(served, temperature=1, n=20, min_p=0.2) <= set(allowed)


def test_llama_cpp_applies_the_temperature_before_min_p(folder, llama):
    sampled = first_tokens(llama, temperature=4, n=30, min_p=0.4)
    assert sampled <= set(likeliest_tokens(folder, 4, 0.4))
    assert sampled - set(likeliest_tokens(folder, 1, 0.4))


def test_samples_follow_the_seed(served):
    def sampled(seed):
        answers = served([PROMPTS[0]] * 2, temperature=2, n=2, seed=seed)
        return [sample.text for answer in answers for sample in answer.samples]

    assert len({*sampled(1), *sampled(2)}) == 8
    assert sampled(1) == sampled(1)


def test_stop_texts_end_an_answer_where_they_do_locally(local, served):
    for prompt, answer in zip(PROMPTS, local(PROMPTS), strict=True):
        for stop in (answer.first.text[:1], answer.first.text[4:7]):
            assert results(served([prompt], stop=[stop])) == results(local([prompt], stop=[stop]))


def test_llama_cpp_gives_the_local_logprobs_also_with_a_stop_text(local, llama):
    for prompt, whole in zip(PROMPTS[1:], local(PROMPTS[1:]), strict=True):
        for stop in ([], [whole.first.text[:1]], [whole.first.text[4:7]]):
            (ours,) = local([prompt], stop=stop, logprobs=True)
            # With `top_k=1`, all samples are the greedy answer.
            (theirs,) = llama([prompt], stop=stop, logprobs=True, temperature=1, top_k=1, n=3)
            assert results([theirs]) == results([ours])
            assert theirs.completion_tokens == 3 * ours.completion_tokens
            logprobs = [sample.logprob for sample in theirs.samples]
            assert logprobs == pytest.approx([ours.first.logprob] * 3, abs=0.01)


def test_incomplete_logprobs_are_refused_on_llama_cpp(llama):
    (answer,) = llama(["my"], logprobs=True, json_schema={"const": "é"})
    assert "part of a character" in answer.error


def test_llama_cpp_is_offered_only_the_tool_that_it_must_call(llama):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    messages = PROMPTS[0].messages
    named = {"messages": messages, "tools": tools, "tool_choice": tools[1]}
    required = {"messages": messages, "tools": tools[1:], "tool_choice": "required"}
    first, second = results(llama([named, required], temperature=0))
    assert first == second and first[0] is None


def test_ollama_refuses_tool_choice_and_logprobs(ollama):
    with pytest.raises(UserError, match=r"generation\.tool_choice: .* ignores it"):
        tools = [{"type": "function", "function": {"name": "f"}}]
        ollama([Chat(PROMPTS[0].messages, tools)], tool_choice="required")
    with pytest.raises(UserError, match=r"generation\.logprobs: .* ends an answer"):
        ollama(PROMPTS, logprobs=True)


def test_a_schema_holds_for_chats_and_raw_texts(served):
    for answer in served(PROMPTS, json_schema=SCHEMA, max_new_tokens=60):
        assert answer.error is None
        assert json.loads(answer.first.text) in ({"a": "x"}, {"a": "y"})
    for answer in served(PROMPTS, json_schema=SCHEMA, max_new_tokens=2):
        assert answer.error is None
        assert answer.first.is_truncated and answer.first.text == '{"'


def test_a_prompt_is_never_truncated_and_an_answer_ends_with_the_context(served):
    many_turns = chat(*["7" * 40] * 9)
    *overlong, filling = served(["7" * 300, chat("7" * 300), many_turns, "ab7" * 84])
    assert all("said 400" in answer.error for answer in overlong)
    assert filling.first.is_truncated
    assert filling.prompt_tokens + filling.completion_tokens <= 257


def test_llama_cpp_switches_thinking_and_refuses_an_unread_argument(local, llama):
    off = results(local(PROMPTS))
    for thinks in (True, False):
        arguments = {"enable_thinking": thinks}
        expected = results(local(PROMPTS, template_arguments=arguments))
        assert (expected != off) == thinks
        assert results(llama(PROMPTS, template_arguments=arguments)) == expected
    with pytest.raises(UserError, match=r"template_arguments\.enable_thinkng: "):
        llama(PROMPTS, template_arguments={"enable_thinkng": True})


def test_llama_cpp_treats_earlier_reasoning_as_the_local_engine_does(local, llama):
    prompts = [chat("my lamp", "<think>\nthe box\n</think>\n\nis late", "please")]
    assert results(llama(prompts)) == results(local(prompts))


@pytest.mark.parametrize("thinks", [True, False])
def test_ollama_refuses_a_switch_that_its_template_lacks(ollama, thinks):
    with pytest.raises(UserError, match=r"template_arguments\.enable_thinking: "):
        ollama(PROMPTS, template_arguments={"enable_thinking": thinks})


def test_ollama_gets_thinking_and_tools_if_its_template_has_them(local, folder, ollama_server):
    thinker = folder.with_name("thinker")
    shutil.copytree(folder, thinker)
    (thinker / "Modelfile").write_text(THINKING_MODELFILE + "PARAMETER num_thread 1\n")
    ollama_server.create(thinker)
    function = {"name": "f", "arguments": {"a": 1}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "the box"}
    calling["tool_calls"] = [{"type": "function", "function": function}]
    turns = [*PROMPTS[0].messages, calling, {"role": "tool", "content": "late"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    with asking("thinker", ollama_server.url) as ask:
        for thinks in (True, False):
            arguments = {"enable_thinking": thinks}
            expected = results(local(PROMPTS, template_arguments=arguments))
            assert results(ask(PROMPTS, template_arguments=arguments)) == expected
        # The schema makes the random model write a call.
        forced = {"type": "json_schema", "json_schema": {"schema": {"const": function}}}
        body = {"messages": turns, "tools": tools, "response_format": forced}
        (answer,) = ask([body], max_new_tokens=80, template_arguments={"enable_thinking": False})
    assert [call["function"] for call in answer.first.turn["tool_calls"]] == [function]
    # Ollama's own route shows how many tokens the reasoning, the call and the tool should take.
    calling["thinking"] = calling["reasoning_content"]
    own = ollama_server.ask(
        "chat", thinker, messages=turns, tools=tools, think=False, options={"num_predict": 1}
    )
    assert answer.prompt_tokens == own["prompt_eval_count"]


def test_ollama_refuses_the_penalty_on_the_runner_that_ignores_it(local, folder, tmp_path):
    with running_ollama(tmp_path, OLLAMA_NEW_ENGINE="1") as server:
        server.create(folder)
        with asking("served", server.url) as ask:
            try:
                answers = ask(PROMPTS, repetition_penalty=3)
            except UserError as error:
                assert "repetition_penalty" in str(error) and "ignores it" in str(error)
            else:  # Since 0.30, Ollama has no such runner.
                assert results(answers) == results(local(PROMPTS, repetition_penalty=3))


def test_batch_requests_get_their_settings_and_an_openai_reply(local, served):
    body = {"messages": PROMPTS[0].messages, "temperature": 5, "top_k": 1, "n": 2, "logprobs": True}
    unread = body | {"chat_template_kwargs": {"unread": 1}}
    answer, refused = served([body | {"repetition_penalty": 3}, unread])
    (expected,) = local(PROMPTS[:1], repetition_penalty=3)
    reply = answer.server_reply.body
    choices = [(choice["index"], choice["message"]["content"]) for choice in reply["choices"]]
    assert choices == [(0, expected.first.text), (1, expected.first.text)]
    assert reply["choices"][1]["logprobs"]["content"]
    assert reply["usage"]["completion_tokens"] == 2 * expected.completion_tokens
    assert "`template_arguments.unread`" in refused.error


def test_what_ollama_cannot_take_is_an_error_row(ollama):
    body = {"messages": PROMPTS[0].messages, "logit_bias": {"7": 9}}
    out_of_order = Chat([{"role": "tool", "content": "late"}])
    errors = [answer.error for answer in ollama([body, [7, 8], out_of_order])]
    assert "`logit_bias`" in errors[0] and "token ids" in errors[1] and "said 500" in errors[2]


def test_a_chat_that_ollama_would_rewrite_is_an_error_row(ollama):
    question = {"role": "user", "content": "a"}
    reasoned = {"role": "assistant", "content": "<think>b</think>c"}
    twice, inline = ollama([Chat([question, question]), Chat([question, reasoned, question])])
    assert "join the two `user` turns" in twice.error
    assert "`reasoning_content`" in inline.error
