"""Every field of a row is learned, shown, passed on or listed as unused, or the row is refused."""

import csv
import json

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from trl.data_utils import maybe_extract_prompt

from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.config.tasks import TASKS
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.pairs import split_pair
from determined_llm.inference.inputs import Input
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.data import examples, learned, prepared, published_tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def read(tokenizer, tmp_path):
    """Prepares rows for a task, and returns its one source."""

    def prepare(rows, task="sft", own=tokenizer, **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        return prepared(own, path, task, **settings).train[0]

    return prepare


def fields(source):
    return json.loads(source.part[0].fields)


def pair_texts(tokenizer, source, index=0):
    return [tokenizer.decode(tokens) for tokens in split_pair(source.part[index])]


def test_a_named_completion_wins_over_the_chats_last_reply(read, tokenizer, tmp_path):
    rows = [{"messages": [user("half of 9"), assistant("about 4")], "answer": "4.5"}]
    named = {"columns": {"completion": "answer"}}
    assert learned(tokenizer, read(rows, **named).part[0]) == "4.5<|im_end|>"
    assert fields(read(rows, "grpo", **named))["reference"] == "4.5"
    assert read(rows).account["unused_columns"] == ["answer"]
    source = Source(path=str(tmp_path / "rows.jsonl"), **named)
    (request,) = Input(source, Generation(), True, False).requests(lambda _: True)
    assert (request.prompt.messages, request.reference) == ([user("half of 9")], "4.5")


def test_what_infer_writes_beside_an_old_reply_is_ambiguous(read, tokenizer):
    rows = [{"messages": [user("my order"), assistant("old")], "completion": "new"}]
    with pytest.raises(UserError, match=r"line 1: it is ambiguous whether `completion` or `mess"):
        read(rows)
    for role, reply in (("completion", "new"), ("messages", "old")):
        source = read(rows, columns={role: role})
        assert learned(tokenizer, source.part[0]) == f"{reply}<|im_end|>"


def test_a_prompt_beside_messages_is_grpos_prompt_and_else_must_agree(read, tokenizer):
    chat = [user("half of 9"), assistant("about 4")]
    prompt = [{"role": "system", "content": "use a box"}, chat[0]]
    rows = [{"prompt": prompt, "messages": chat, "answer": "4.5"}]
    stored = fields(read(rows, "grpo"))
    assert (stored["turns"], stored["reference"]) == (prompt, "4.5")
    assert stored["columns"]["messages"] == chat
    with pytest.raises(UserError, match="whether `prompt` or `messages` holds the prompt"):
        read(rows)
    assert read([{"prompt": "half of 9", "messages": chat}]).account["unused_columns"] == ["prompt"]


@pytest.mark.parametrize("as_text", [False, True])
def test_columns_reach_into_nested_fields(read, tokenizer, as_text):
    model = {"style": "rule", "ground_truth": "4"}
    rows = [{"prompt": "half of 8", "reward_model": json.dumps(model) if as_text else model}]
    named = {"columns": {"completion": "reward_model.ground_truth"}}
    stored = fields(read(rows, "grpo", **named))
    assert (stored["reference"], stored["columns"]) == (
        "4",
        {"reward_model": rows[0]["reward_model"]},
    )
    source = read(rows, **named)
    assert learned(tokenizer, source.part[0]) == "4<|im_end|>"
    assert source.account["unused_columns"] == ["reward_model.style"]
    with pytest.raises(UserError, match=r"but not `reward_model\.truth`"):
        read(rows, columns={"completion": "reward_model.truth"})


@pytest.mark.parametrize("answer", [["red", "blue"], {"low": 1}, [{"input": 1, "output": 2}]])
def test_an_answer_that_is_no_text_goes_to_the_rewards(read, answer):
    stored = fields(read([{"prompt": "a colour", "answer": answer}], "grpo"))
    assert (stored["reference"], stored["columns"]) == (None, {"answer": answer})


def test_a_references_calls_go_with_it(read):
    call = {"type": "function", "function": {"name": "find", "arguments": {"order": 4}}}
    rows = [{"messages": [user("my order"), assistant("", tool_calls=[call])]}]
    assert fields(read(rows, "grpo"))["reference_calls"] == [call]


def test_a_pairs_replies_keep_their_white_space(read, tokenizer):
    rows = [{"prompt": "def f():\n", "chosen": "    return 1\n", "rejected": "return 1\n"}]
    assert pair_texts(tokenizer, read(rows, "dpo"))[1:] == [
        "    return 1\n<|im_end|>",
        "return 1\n<|im_end|>",
    ]
    assert "\n    return 1\n<|im_end|>" in tokenizer.decode(read(rows, "reward").part[0].input_ids)


@pytest.mark.parametrize("task", ["sft", "kto", "distill"])
def test_a_reply_that_was_cut_is_dropped_and_counted(read, tokenizer, task):
    rows = [
        {"prompt": "why", "completion": "because the", "finish_reason": "length", "label": 1},
        {"prompt": "what", "completion": "a box", "finish_reason": "stop", "label": 1},
    ]
    source = read(rows, task)
    assert len(source.part) == 1 and learned(tokenizer, source.part[0]) == "a box<|im_end|>"
    assert source.account["counts"]["cut"] == 1
    with_answers = [row | {"answer": "late"} for row in rows]
    assert len(read(with_answers, task, columns={"completion": "answer"}).part) == 2


PICTURES = [
    {"images": ["tower.png"]},
    {"Image": {"bytes": None, "path": "tower.png"}},
    {"scan": "data:image/png;base64,AAAA"},
    {"image_path": "scans/1.JPG"},
    {"messages": [user([{"type": "image", "path": "a.png"}, {"type": "text", "text": "what"}])]},
    {"messages": [user("what") | {"images": ["AAAA"]}, assistant("a box")]},
]


@pytest.mark.parametrize("picture", PICTURES)
def test_a_model_that_reads_only_text_refuses_a_row_with_a_picture(read, tmp_path, picture):
    rows = [{"messages": [user("what"), assistant("a box")], "text": "what"} | picture]
    for task in ("sft", "grpo"):
        with pytest.raises(UserError, match=r"line 1.*(only text can be used|would not see)"):
            read(rows, task)
    templates = [None] if "messages" in picture else [None, "Ask: {text}"]
    for template in templates:
        source = Source(path=str(tmp_path / "rows.jsonl"))
        with pytest.raises(UserError, match=r"line 1.*picture"):
            Input(source, Generation(prompt_template=template), True, False).survey()


def test_a_picture_that_is_only_mentioned_or_absent_is_no_obstacle(read):
    rows = [{"prompt": "a.png", "completion": "box", "thumbnail": "b.jpg", "images": []}]
    assert len(read(rows).part) == 1


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "The lamp is broken.", "rejected": "The lamp is fine."},
        {"chosen": "Order 4\nlate", "rejected": "Order 4\nsent"},
    ],
)
def test_the_opening_that_two_texts_share_is_their_prompt_as_in_trl(read, tokenizer, row):
    expected = maybe_extract_prompt(row)
    prompt, chosen, rejected = pair_texts(tokenizer, read([row], "dpo"))
    assert prompt == f"<|im_start|>user\n{expected['prompt']}<|im_end|>\n<|im_start|>assistant\n"
    assert [chosen, rejected] == [f"{expected[side]}<|im_end|>" for side in ("chosen", "rejected")]
    assert len(read([row], "reward").part) == 1
    with pytest.raises(UserError, match="no prompt"):  # That column may be the prompt.
        read([row | {"query": "how is my lamp"}], "dpo")


def test_chats_that_part_before_their_last_turn_are_a_pair_as_in_trl(read, tokenizer):
    row = {
        "chosen": [user("hi"), assistant("good day"), user("open"), assistant("until six")],
        "rejected": [user("hi"), assistant("go away"), user("open"), assistant("guess")],
    }
    expected = maybe_extract_prompt(row)

    def render(turns, to_reply=False):
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=to_reply)

    prompt, chosen, rejected = pair_texts(tokenizer, read([row], "dpo"))
    assert prompt == render(expected["prompt"], to_reply=True)
    assert [f"{prompt}{side}\n" for side in (chosen, rejected)] == list(map(render, row.values()))
    both = tokenizer.decode(read([row], "reward").part[0].input_ids)
    assert both == render(row["chosen"]) + render(row["rejected"])


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_openais_preference_rows_load(read, task):
    row = {
        "input": {"messages": [user("open")], "parallel_tool_calls": True},
        "preferred_output": [assistant("until six")],
        "non_preferred_output": [assistant("guess")],
    }
    theirs = read([row], task)
    ours = read([{"prompt": "open", "chosen": "until six", "rejected": "guess"}], task)
    assert theirs.account["digest"] == ours.account["digest"]
    assert theirs.account["unused_columns"] == ["input.parallel_tool_calls"]


@pytest.mark.parametrize("family", [None, "plain", "llama3", "qwen3", "gemma", "deepseekv3"])
@pytest.mark.parametrize("task", ["sft", "grpo", "reward"])
def test_a_rendered_prompt_is_never_templated_twice(read, tokenizer, family, task):
    own = {None: tokenizer, "plain": tiny.tokenizer(None)}.get(family) or published_tokenizer(
        family
    )
    rendered = own.decode(Renderer(own).prompt(Chat([user("half of 8")])).input_ids.tolist())
    replies = {"chosen": "4", "rejected": "5"} if task == "reward" else {"answer": "4"}
    with pytest.raises(UserError, match="line 1: the prompt is in the chat template's form"):
        read([{"prompt": rendered} | replies], task, own)
    assert len(read([{"prompt": f"What does {rendered} mean?"} | replies], task, own).part) == 1


@pytest.mark.parametrize("task", ["sft", "grpo", "dpo"])
def test_a_prompt_that_ends_in_an_opened_reply_is_refused(read, task):
    replies = {"chosen": "4", "rejected": "5"} if task == "dpo" else {"answer": "4"}
    with pytest.raises(UserError, match="field `prompt`: the prompt ends in a turn of the assis"):
        read([{"prompt": [user("half of 8"), assistant("First,")]} | replies], task)


def test_too_many_long_rows_are_refused_with_the_length_that_keeps_them(read, tokenizer, tmp_path):
    rows = tiny.rows(100)
    path = tiny.write_jsonl(tmp_path / "all.jsonl", rows)
    lengths = sorted(len(ids) for ids, _ in examples(tokenizer, path))
    for shard_mb in (32, 0.01):
        with pytest.raises(UserError, match=rf"of 100 rows .*`data.max_length: {lengths[-1]}`"):
            read(rows, max_length=lengths[50], shard_mb=shard_mb)
    assert len(read(rows, max_length=lengths[-1]).part) == 100
    assert len(read(rows, max_length=lengths[95]).part) >= 95
    assert len(read(rows, max_length=lengths[50], overlong="drop").part) < 60


CALL = {"type": "function", "function": {"name": "find", "arguments": {"order": 4}}}
OTHER_CALL = {"type": "function", "function": {"name": "refund", "arguments": {}}}


@pytest.mark.parametrize(
    ("family", "reply", "part"),
    [
        ("gptoss", assistant("", tool_calls=[CALL, OTHER_CALL]), "calls"),
        ("llama3_1", assistant("I will look.", tool_calls=[CALL]), "text"),
        ("qwen2_5", assistant("Late.", reasoning_content="It has not come."), "reasoning"),
    ],
)
def test_what_the_template_drops_from_a_reply_is_refused(read, family, reply, part):
    rows, own = [{"messages": [user("my order"), reply]}], published_tokenizer(family)
    with pytest.raises(UserError, match=rf"line 1\) have {part} .*`data.may_drop: \[{part}\]`"):
        read(rows, own=own)
    assert len(read(rows, own=own, may_drop=[part]).part) == 1


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_rows_that_stray_quotes_swallow_are_refused(tokenizer, tmp_path, name, delimiter):
    lines = [f"order {number}{delimiter}box" for number in range(40)]
    lines[3], lines[33] = lines[3].replace("box", '"box'), f'{lines[33]} 7"'
    lines[9] = lines[9].replace("box", " box")
    (path := tmp_path / name).write_text("\n".join([f"prompt{delimiter}answer", *lines]))
    problem = "line 5: a quote joins several lines"
    with pytest.raises(UserError, match=problem):
        prepared(tokenizer, path)
    with pytest.raises(UserError, match=problem):
        Input(Source(path=str(path)), Generation(), True, False).survey()
    assert len(examples(tokenizer, {"path": str(path), "multiline": True})) == 10


def write_table(path, row, spell=json.dumps):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([row, map(spell, row.values())])
    return path


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sft", {"prompt": [user("sky")], "completion": [assistant("blue")]}),
        (
            "dpo",
            {"prompt": [user("sky")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        ),
        ("dpo", {side: [user("sky"), assistant(side)] for side in ("chosen", "rejected")}),
    ],
)
def test_chats_in_a_tables_cells_are_chats(read, tokenizer, tmp_path, task, row):
    table = prepared(tokenizer, write_table(tmp_path / "a.csv", row), task).train[0]
    found, expected = table.part[0], read([row], task).part[0]
    assert found.input_ids.tolist() == expected.input_ids.tolist()
    assert found.labels.tolist() == expected.labels.tolist()

    with pytest.raises(UserError, match=r"line 2, field .*not valid JSON"):
        prepared(tokenizer, write_table(tmp_path / "pandas.csv", row, repr), task)


def test_a_completion_that_spells_a_dialogue_stays_text(read, tokenizer):
    dialogue = json.dumps([user("sky"), assistant("blue")])
    example = read([{"prompt": "Write a dialogue", "completion": dialogue}]).part[0]
    assert dialogue in learned(tokenizer, example)


def test_infers_reasoning_is_learned_and_its_failed_rows_are_dropped(read):
    tokenizer = published_tokenizer("qwen3")
    marks = {"finish_reason": "stop", "prompt_tokens": 1, "completion_tokens": 1}
    answered = {"prompt": "sky", "reasoning": "it scatters", "completion": "blue", **marks}
    source = read([answered, {"prompt": "sea", "error": "too long"}], own=tokenizer)
    assert "it scatters" in learned(tokenizer, source.part[0])
    assert source.account["counts"]["empty"] == 1


@pytest.mark.parametrize("marked", [{"weight": 0}, {"train": False}])
def test_a_mark_that_a_pair_cannot_follow_is_refused(read, marked):
    def chat(first, last, **marks):
        return [user("sky"), assistant(first, **marks), user("sea"), assistant(last)]

    with pytest.raises(UserError, match="the two chats have parted"):
        read([{"chosen": chat("a", "b", **marked), "rejected": chat("c", "d")}], "dpo")
    before_parting = {"chosen": chat("a", "b", **marked), "rejected": chat("a", "d")}
    assert len(read([before_parting], "dpo").part) == 1


def mark(name):
    return f"the_{name}_field"


def forms(name):
    """The values that a known column has in the wild. Each holds the column's mark."""
    text, own = mark(name), f"asked in {name}"
    if name in ("messages", "conversations"):
        return [[user(text)], [user(own), assistant(text)]]
    if name in ("prompt", "question"):
        return [text, [user(text)], [user(own), assistant(text)]]
    if name in ("completion", "answer", "output"):
        return [text, [assistant(text)], [text]]
    if name in ("chosen", "rejected"):
        return [text, [assistant(text)], [user("shared"), assistant(text)]]
    special = {"history": [[own, text]], "tools": [{"name": text}], "label": True, "margin": 0.25}
    return [special.get(name, text)]


COLUMNS = (
    "messages", "conversations", "prompt", "question", "input", "context", "completion", "answer",
    "output", "chosen", "rejected", "system", "history", "tools", "text", "label", "margin", "note",
)  # fmt: skip
ROLES = {"question": "prompt", "conversations": "messages", "answer": "completion"}
REPLIES = [("messages",), ("prompt", "completion"), ()]
PAIRS = [
    ("prompt", "chosen", "rejected"),
    ("messages", "chosen", "rejected"),
    ("chosen", "rejected"),
]


@st.composite
def mixed_rows(draw, kind):
    usual = {"text": [("text",)], "pairs": PAIRS, "ranked": PAIRS}.get(kind, REPLIES + PAIRS[:1])
    names = {*draw(st.sampled_from(usual)), *draw(st.lists(st.sampled_from(COLUMNS), max_size=4))}
    row = {name: draw(st.sampled_from(forms(name))) for name in sorted(names | {"label"})}
    named = draw(st.lists(st.sampled_from([*ROLES, "prompt", "completion"]), max_size=1))
    return row, {ROLES.get(name, name): name for name in named if name in row}


@pytest.mark.parametrize("task", [name for name, spec in TASKS.items() if spec.method])
def test_no_field_of_a_row_vanishes_unseen(tokenizer, task):
    chat = None if task == "pretrain" else Renderer(tokenizer)
    recipe = EncodingConfig(tokenizer, chat, 2048, "error", TASKS[task].rows)
    accepted = []

    @settings(max_examples=200)
    @given(mixed_rows(recipe.rows))
    def check(case):
        row, columns = case
        encoder = recipe.build_encoder(Source(path="rows", columns=columns or None))
        try:
            kept = [example for _, example in encoder.encode([Row("line 1", row)])]
        except UserError as error:
            assert str(error).startswith("line 1")
            return event("refused")
        if not kept:
            assert encoder.account()["first_dropped"]
            return event("dropped and counted")
        accepted.append(row)
        seen = " ".join(tokenizer.decode(each.input_ids) + (each.fields or "") for each in kept)
        seen += " the_label_field" * ('"is_good"' in seen or '"label"' in seen)
        seen += " the_margin_field" * ('"margin"' in seen)
        unused = encoder.account()["unused_columns"]
        assert [name for name in row if (mark(name) in seen) == (name in unused)] == [], unused
        assert not set(columns.values()) & set(unused)

    check()
    assert len(accepted) >= 20
