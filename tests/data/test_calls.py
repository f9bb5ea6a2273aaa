"""Reading a reply is the inverse of rendering it, for every template that TRL ships."""

import json
import random

import pytest
from trl.chat_template_utils import add_response_schema

from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from tests.support import agents, tiny
from tests.support.calls import (
    FAMILIES,
    QUESTION,
    SYNTAXES,
    TOOLS,
    calling,
    functions,
    random_reply,
    renderer_of,
    taught,
)
from tests.support.data import published_tokenizer
from tests.support.processes import detllm

FIND = {"name": "find", "arguments": {"city": "Paris", "count": 2}}


def read_text(renderer, text, tools=TOOLS, finished=True):
    prompt = renderer.prompt(Chat([QUESTION], tools))
    tokens = renderer.tokenizer.encode(text, add_special_tokens=False)
    return renderer.read(prompt, tokens, tools, finished=finished)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rendered_reply_is_read_back(family):
    renderer = renderer_of(family)
    rng = random.Random(family)
    for _ in range(12):
        turn = random_reply(rng, family)
        prompt, tokens = taught(renderer, turn)
        message, is_malformed, _ = renderer.read(prompt, tokens, TOOLS)
        shown = renderer.tokenizer.decode(tokens)
        assert not is_malformed, shown
        assert message["content"].strip() == turn["content"], shown
        assert message.get("reasoning_content") == turn.get("reasoning_content"), shown
        # As JSON, so that 1, 1.0 and true differ.
        assert json.dumps(functions(message), sort_keys=True) == json.dumps(
            functions(turn), sort_keys=True
        ), shown


@pytest.mark.parametrize("template", [None, tiny.CHATML], ids=["headings", "chatml"])
def test_the_fallback_is_read_back(template):
    renderer = Renderer(tiny.tokenizer(template))
    turn = calling(("find", {"city": '</tool_call>"}'}), ("get-time", {}), content="One moment.")
    message = renderer.read(*taught(renderer, turn), TOOLS).message
    assert (message["content"], functions(message)) == ("One moment.", functions(turn))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_6", "glm4moe", "llama3_1", "gptoss"])
def test_trl_reads_the_same_calls(family):
    renderer = renderer_of(family)
    prompt, tokens = taught(renderer, calling((FIND["name"], FIND["arguments"])))
    tokenizer = add_response_schema(published_tokenizer(family))
    theirs = tokenizer.parse_response(tokens, prefix=prompt.input_ids.tolist(), tools=TOOLS)
    assert functions(renderer.read(prompt, tokens, TOOLS).message) == functions(theirs) == [FIND]


@pytest.mark.parametrize("family", tiny.slow_except(SYNTAXES[:2], SYNTAXES))
def test_a_damaged_reply_never_raises_and_a_cut_one_gives_no_wrong_call(family):
    renderer = renderer_of(family)
    rng = random.Random(family)
    seen = set()
    for _ in range(25):
        turn = random_reply(rng, family)
        prompt, tokens = taught(renderer, turn)
        cut = renderer.read(prompt, tokens[: rng.randrange(len(tokens))], TOOLS, finished=False)
        called = functions(cut.message)
        assert called == functions(turn)[: len(called)] and not cut.has_malformed_call
        for _ in range(3):
            tokens[rng.randrange(len(tokens))] = rng.choice(tokens)
        damaged = renderer.read(prompt, tokens, TOOLS)
        json.dumps(damaged.message, ensure_ascii=False, allow_nan=False).encode()
        assert not (damaged.has_malformed_call and "tool_calls" in damaged.message)
        seen |= {("cut", cut.has_unfinished_call), ("damaged", damaged.has_malformed_call)}
    assert len(seen) == 4


_GOOD = '<tool_call>{"name": "find", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<tool_call>{"name": "find", "arguments": {"city": }}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "find"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>[{"name": "find", "arguments": {}}]</tool_call>'),
        ("qwen3", '<tool_call>{"name": "find", "arguments": {"count": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "find", "arguments": {"city": "\\ud83d"}}</tool_call>'),
        ("qwen3", _GOOD.removesuffix("</tool_call>")),
        ("qwen3", _GOOD.removeprefix("<tool_call>")),
        ("qwen3", f"Both. {_GOOD}<tool_call>"),
        ("qwen3", _GOOD.replace("{}", '{"a": ' + "[" * 5000 + "]" * 5000 + "}")),
        ("qwen3_coder", "<tool_call><function=find><parameter=city>Paris</function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=find>city: Paris</function></tool_call>"),
        ("lfm2_2_5_v4", "<|tool_call_start|>[find('Paris')]<|tool_call_end|>"),
        ("lfm2_2_5_v4", "<|tool_call_start|>[find(city=Paris)]<|tool_call_end|>"),
        ("llama3_1", '{"name": "find", "parameters": {"city": "Paris"}'),
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_call_keeps_its_text(family, text):
    reply = read_text(renderer_of(family), text)
    assert reply.has_malformed_call and reply.message == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3_1", '<|python_tag|>{"parameters": {"city": "Paris", "count": 2}, "name": "find"}'),
        ("lfm2_2_5_v4", '<|tool_call_start|>[ find( city="Paris",count = 2 ) ]<|tool_call_end|>'),
        (
            "qwen3_coder",
            "<tool_call><function=find><parameter=city>Paris</parameter>"
            "<parameter=count> 2 </parameter></function></tool_call>",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_model_may_spell_a_call_in_its_own_way(family, text):
    assert functions(read_text(renderer_of(family), text).message) == [FIND]


@pytest.mark.parametrize("family", ["glm5", "qwen3_6", "deepseekv4_1_flash"])
def test_markup_in_a_list_of_strings_does_not_end_the_call(family):
    renderer = renderer_of(family)
    syntax = renderer.call_reader.syntax
    names = [(syntax.pairs.value_close + syntax.end).replace("\n", "")]
    turn = calling(("find", {"names": names, "city": "["}), ("find", {"city": "]"}))
    assert functions(renderer.read(*taught(renderer, turn), TOOLS).message) == functions(turn)


def test_what_is_no_call():
    qwen = renderer_of("qwen3")
    assert read_text(qwen, _GOOD, tools=None) == (calling(content=_GOOD), False, False)
    thought = read_text(qwen, f"<think>{_GOOD}</think>No.")
    assert thought == (calling(content="No.") | {"reasoning_content": _GOOD}, False, False)
    answer = '{"name": "Ann", "age": 3}'
    assert read_text(renderer_of("llama3_1"), answer) == (calling(content=answer), False, False)


def test_a_value_keeps_the_type_that_the_model_gave_it():
    text = _GOOD.replace("{}", '{"count": "2", "city": 7}')
    (function,) = functions(read_text(renderer_of("qwen3"), text).message)
    assert function["arguments"] == {"count": "2", "city": 7}


def template_with(call):
    """Jinja that lists the tools, and writes each call `c` of a turn with the Jinja `call`."""
    turn = "{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return "{{ tools | tojson }}" + tiny.CHATML.replace("{{ m.content }}", turn)


@pytest.mark.parametrize(
    "call",
    [
        "[CALL]{{ c.function.name }}[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        "<call>{{ loop.index0 }} {{ c.function.name }} {{ c.function.arguments }}</call>",
        "<call>{{ c | tojson(indent=2) }}</call>",
    ],
    ids=["ids", "numbers and Python", "nested"],
)
def test_a_template_of_no_known_family_is_read_back(call):
    renderer = Renderer(tiny.tokenizer(), RenderSettings(template_with(call)))
    turn = calling(("find", {"city": "Paris", "names": ["a"], "exact": True}), *[("find", {})] * 2)
    assert functions(renderer.read(*taught(renderer, turn), TOOLS).message) == functions(turn)


def test_the_tokenizers_own_rules_read_what_the_template_does_not_show():
    tokenizer = tiny.tokenizer(template_with("<use>{{ c.function.name }}</use>"))
    assert not Renderer(tokenizer).call_reader.can_read
    function = {"name": "{content}", "arguments": {}}
    calls = {"open": "<use>", "close": "</use>", "repeats": True}
    fields = {"content": {}, "tool_calls": calls | {"transform": {"function": function}}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    message = read_text(Renderer(tokenizer), "Now. <use>find</use>").message
    assert (message["content"], functions(message)) == ("Now.", [{"name": "find", "arguments": {}}])


def test_training_refuses_calls_that_it_must_run_or_score_and_cannot_read(tmp_path):
    template = template_with("<use>{{ c.function.name }}</use>")
    job = agents.job(tmp_path, agents.save_model(tmp_path / "model", template=template))
    scored = {key: value for key, value in job.items() if key != "agent"}
    scored["rewards"] = {"calls": {"metric": "tool_calls"}}
    searcher = {"name": "single", "metric": "eval_reward", "smaller_is_better": False}
    for number, each in enumerate((job, scored)):
        file = tiny.write_experiment(tmp_path / "job.yaml", each, searcher=searcher)
        result = detllm("run", file, "--out", tmp_path / f"run{number}", cwd=tmp_path)
        result.refused("cannot be", "`response_template`")
