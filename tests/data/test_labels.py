"""Labels against references that share no code with ours."""

import itertools
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from determined_llm.data.tokens.summary import summarize
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.data import examples, learned, learned_runs, prepared

# « and » stand where a template with generation markers has them.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    ),
    "brackets, trimmed, no generation prompt": (
        "{% for m in messages %}{% if m.role == 'assistant' %}«{{ ' ' ~ m.content | trim }} </s>»"
        "{% else %}<s>[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}"
    ),
    "thinking only in the last turn": (
        "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}{% if m.role == 'assistant' %}«"
        "{{ '<think></think>' if loop.last }}{{ m.content }}<|im_end|>»{% else %}{{ m.content }}"
        "<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    ),
    "end of text after the last turn": (
        "{% for m in messages %}{{ m.role ~ ':\n' }}{% if m.role == 'assistant' %}«{{ m.content }}"
        "<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{{ 'assistant:\n' if add_generation_prompt else eos_token }}"
    ),
}
SAYING = st.lists(
    st.sampled_from([*tiny.WORDS, "assistant", "é", "{{x}}"]), min_size=1, max_size=3
).map(" ".join)


def chat(*texts, system="be brief"):
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *turns]


def encode(tokenizer, *records, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return examples(tokenizer, tiny.write_jsonl(Path(folder, "a.jsonl"), records), **settings)


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.lists(st.tuples(SAYING, SAYING), min_size=1, max_size=3), st.booleans())
def test_labels_equal_the_generation_mask_of_transformers(tokenizer, name, exchanges, with_markers):
    messages = chat(*itertools.chain(*exchanges))
    marked = TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    bare = TEMPLATES[name].replace("«", "").replace("»", "")
    reference = tokenizer.apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True
    )
    ((ids, labels),) = encode(
        tokenizer, {"messages": messages}, chat_template=marked if with_markers else bare
    )
    assert ids == reference["input_ids"]
    assert labels == [
        t if on else -100 for t, on in zip(ids, reference["assistant_masks"], strict=True)
    ]


@given(st.lists(st.tuples(SAYING, SAYING), min_size=1, max_size=3))
def test_a_reply_follows_its_own_prompt_where_the_system_text_moves(tokenizer, exchanges):
    template = (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
        "{{ m.content }}</s>{% else %}[{{ messages[0].content ~ '|' if loop.last }}"
        "{{ m.content }}]{{ '\n' }}{% endif %}{% endfor %}"
    )
    messages = chat(*itertools.chain(*exchanges))
    found = encode(tokenizer, {"messages": messages}, chat_template=template)
    assert [run for example in found for run in learned_runs(example)] == [
        (
            tokenizer.apply_chat_template(messages[:index], chat_template=template)["input_ids"],
            tokenizer(messages[index]["content"] + "</s>")["input_ids"],
        )
        for index in range(2, len(messages), 2)
    ]


def test_the_end_of_turn_is_learned_though_it_is_the_pad_token_and_weights_count(tokenizer):
    messages = chat("q", "skipped", "q", "kept", "unanswered")
    messages[2]["weight"] = 0
    (example,) = encode(tokenizer, {"messages": messages})
    assert learned(tokenizer, example) == f"kept{tokenizer.pad_token}"


@pytest.mark.parametrize("template", [tiny.CHATML, "{{ bos_token }}" + tiny.CHATML, None])
def test_exactly_one_bos_and_the_same_prompt_at_inference(template):
    tokenizer = tiny.tokenizer(template, adds_bos=True)
    rows = {"messages": chat("q", "a")}, {"text": "plain"}, {"text": "<s>rendered</s>"}
    found = encode(tokenizer, *rows)
    for ids, _ in found:
        assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1
    assert [ids.count(tokenizer.eos_token_id) for ids, _ in found[1:]] == [1, 1]

    tokenizer.chat_template = Renderer(tokenizer).template
    prompt = tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True)["input_ids"]
    ids, labels = found[0]
    assert ids[: len(prompt)] == prompt and labels[len(prompt) - 1] == -100 != labels[len(prompt)]


def test_a_template_without_an_end_token_still_teaches_stopping(tokenizer):
    template = "{% for m in messages %}{{ m.role }}> {{ m.content ~ '\n' }}{% endfor %}"
    template += "{{ 'assistant>' if add_generation_prompt }}"
    (example,) = encode(tokenizer, {"messages": chat("q", "a")}, chat_template=template)
    assert learned(tokenizer, example) == " a\n</s>"


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tokenizer):
    template = "{{ strftime_now('%F') }}" + tiny.CHATML
    ((ids, _),) = encode(tokenizer, {"messages": chat("q", "a")}, chat_template=template)
    assert tokenizer.decode(ids).startswith("2026-01-01")


def test_tools_are_not_lost_by_a_template_that_ignores_them(tokenizer):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "wet"},
    ]
    (example,) = encode(tokenizer, {"messages": messages, "tools": tools})
    assert learned(tokenizer, example) == (
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>'
        "wet<|im_end|>"
    )
    text = tokenizer.decode(example[0])
    assert json.dumps(tools[0]) in text and "rain" in text
    saved = {"chat_template": Renderer(tokenizer).template_for_tools, "tokenize": False}
    assert text.startswith(tokenizer.apply_chat_template(messages[:1], tools, **saved))
    plain = chat("q", "a")
    assert tokenizer.apply_chat_template(plain, **saved) == tokenizer.apply_chat_template(
        plain, tokenize=False
    )


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        (
            tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"),
            "leaves out the system",
        ),
        (
            "{{ raise_exception('no system') if messages | length > 2 }}" + tiny.CHATML,
            "line 1.*no system",
        ),
        ("{% for %}", "cannot render"),
        ("missing.jinja", "neither Jinja text nor"),
    ],
)
def test_a_template_that_fails_or_drops_a_turn_is_refused(tokenizer, template, phrase):
    with pytest.raises(UserError, match=phrase):
        encode(tokenizer, {"messages": chat("q", "a")}, chat_template=template)


def test_overlong_and_label_free_rows(tokenizer, tmp_path):
    long = "lamp " * 40
    pairs = [("q", "a"), ("q", long), (long, "a"), ("q", " "), ("", "a"), ("", "")]
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs]
    )

    def account(policy):
        (summary,) = summarize(prepared(tokenizer, path, max_length=30, overlong=policy))["train"]
        return summary["examples"], summary["counts"]

    common = {"rows": 6, "no_prompt": 1, "empty": 1}
    assert account("drop") == (1, common | {"overlong": 2, "no_labels": 1})
    assert account("truncate") == (2, common | {"truncated": 1, "no_labels": 2})
    with pytest.raises(UserError, match=r"line 2: \d+ tokens"):
        account("error")


@pytest.mark.slow
def test_published_templates_on_public_conversations(shared_data):
    """TRL ships the chat templates of real model families."""
    import trl

    path = shared_data / "sharegpt_dummy_conversation.json"
    records = json.loads(path.read_text())[:30]
    families = {
        "llama3": "<|eot_id|>",
        "qwen2_5": "<|im_end|>",
        "qwen3": "<|im_end|>",
        "gemma": "<end_of_turn>",
        "phi3": "<|end|>",
    }
    for family, end in families.items():
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        tokenizer.add_tokens([end], special_tokens=True)
        template = Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja"
        for record, example in zip(
            records, encode(tokenizer, *records, chat_template=str(template)), strict=True
        ):
            replies = [turn["value"] + end for turn in record["conversations"][1::2]]
            if family == "qwen3":
                replies[-1] = "<think>\n\n</think>\n\n" + replies[-1]
            assert learned(tokenizer, example) == "".join(replies), family
