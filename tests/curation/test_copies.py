"""What counts as a copy, and what only looks like one."""

import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.curation import likeness
from determined_llm.curation.content import RowContent
from determined_llm.curation.shingles import bands_of, shingles_of
from tests.support.curating import chat, curate, edited, prose, write_rows

QUESTION = prose("question", 60)
ANSWER = prose("answer", 80)
TEMPLATE = prose("template", 300)


def test_the_first_of_exact_copies_stays_whatever_their_case_spacing_layout_and_id(tmp_path):
    rows = [
        {"prompt": "Où est l'été ?", "completion": "Ici.", "id": 1},
        {"prompt": "Another question", "completion": "Ici."},
        {"prompt": " OÙ  est\nl'e\u0301te\u0301 ?", "completion": "ici. ", "id": 2},
        chat("où est l'été ?", "Ici."),
        {"prompt": "Où est", "completion": "l'été ? Ici."},
    ]
    result = curate(tmp_path, rows, duplicates="exact")
    assert result.kept == [rows[0], rows[1], rows[4]]
    assert result.dropped == [{"row": row, "reason": "copy", "like": 0} for row in (2, 3)]


@pytest.mark.parametrize(
    ("duplicates", "reasons"),
    [("near", {1: "near copy", 2: "copy"}), ("exact", {2: "copy"}), ("keep", {})],
)
def test_duplicates_says_which_copies_go(tmp_path, duplicates, reasons):
    rows = [{"text": ANSWER}, {"text": edited(ANSWER, 40)}, {"text": ANSWER}]
    assert curate(tmp_path, rows, duplicates=duplicates).reasons == reasons


def calling(city, call_id):
    call = {"id": call_id, "function": {"name": "weather", "arguments": {"city": city}}}
    turns = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sunny"},
        {"role": "assistant", "content": ANSWER},
    ]
    return {"messages": turns}


def pair(chosen, rejected):
    return {"prompt": TEMPLATE, "chosen": chosen, "rejected": rejected}


def test_small_edits_make_near_copies_of_every_kind_of_row(tmp_path):
    chinese = "".join(map(chr, random.Random(0).sample(range(0x4E00, 0x9000), 120)))
    twins = [
        (chat(QUESTION, ANSWER), chat(edited(QUESTION, 20), edited(ANSWER, 30))),
        (chat(prose(1, 90), "yes"), chat(edited(prose(1, 90), 40), "Yes.")),
        (pair(ANSWER, QUESTION), pair(edited(ANSWER, 9), QUESTION)),
        (calling("Oslo", "a"), calling("Oslo", "b")),
        ({"text": chinese}, {"text": f"{chinese[:60]}的 {chinese[61:]}"}),
        ({"text": prose(2, 30)}, {"text": f"“{prose(2, 30)}” (again)"}),
        ({"text": f"{prose(3, 200)} 2024"}, {"text": f"{prose(3, 200)} 2025"}),
    ]
    result = curate(tmp_path, [row for twin in twins for row in twin])
    assert result.likes == {2 * number + 1: 2 * number for number in range(len(twins))}


def test_many_edited_copies_of_one_row_are_no_template(tmp_path):
    rows = [{"text": edited(TEMPLATE, 7 * number)} for number in range(40)]
    rows += [{"text": f"{prose(5, 160)} copy {number}"} for number in range(12)]
    rows += [chat(edited(prose(4, 120), 13 * number), ANSWER) for number in range(9)]
    assert curate(tmp_path, rows).kept == [rows[0], rows[40], rows[52]]


LOOKALIKES = {
    "a system prompt": [chat(prose(n, 3), ANSWER, system=TEMPLATE) for n in range(3)],
    "the system prompt is the data": [chat(QUESTION, "yes", system=prose(n, 9)) for n in range(3)],
    "a template with one word": [chat(f"{TEMPLATE} {prose(n, 1)}", "spam") for n in range(40)],
    "a template with one reply": [chat(f"{prose(n, 9)} {TEMPLATE}", ANSWER) for n in range(8)],
    "a template in text": [{"text": f"{TEMPLATE} {prose(n, 9)} {ANSWER}"} for n in range(600)],
    "two questions on a passage": [chat(f"{TEMPLATE} is {prose(n, 2)}?", "yes") for n in range(2)],
    "a number in a chat": [chat(f"{QUESTION} {n} apples", ANSWER) for n in (3, 4)],
    "a number in a text": [{"text": f"{QUESTION} {n} {ANSWER}"} for n in ("๓", "๔")],
    "a sign": [chat(f"{QUESTION} is 5 {sign} 3", "true") for sign in ("+ 1 >", "- 1 <")],
    "the last number of a reply": [chat(QUESTION, f"{ANSWER} #### {n}") for n in (18, 19)],
    "replies to one prompt": [chat(TEMPLATE, prose(n, 12)) for n in range(3)],
    "labels of one prompt": [chat(TEMPLATE, f"I call it clearly {word}") for word in ("ok", "bad")],
    "prompts of one reply": [chat(prose(n, 4), TEMPLATE) for n in range(3)],
    "only punctuation": [chat(QUESTION, reply) for reply in (".- -", "-. -")],
    "a history": [chat(TEMPLATE, ANSWER, "and then?", prose(n, 6)) for n in range(3)],
    "reasoning": [chat(TEMPLATE, f"<think>{prose(n, 9)}</think>{ANSWER}") for n in range(2)],
    "a call's argument": [calling("Oslo", "a"), calling("Rome", "a")],
    "the sides of a pair": [pair("red", "blue"), pair("blue", "red"), pair("red", "green")],
    "a label": [chat(QUESTION, ANSWER, label=label) for label in (True, False)],
    "a column for rewards": [{"prompt": QUESTION, "nums": [1, n]} for n in range(3)],
    "a list of choices": [chat(QUESTION, "B", choices=[1, n]) for n in range(3)],
    "a choice in a column": [chat(QUESTION, "B", A="cat", B=word) for word in ("oak", "elm")],
    "a list of passages": [chat(QUESTION, "No", found=[{"text": prose(n, 9)}]) for n in range(3)],
    "a short column": [chat("Which country?", "France", city=city) for city in ("Lyon", "Nice")],
    "a number in a column": [chat(QUESTION, ANSWER, size=size) for size in (0, 1)],
    "a text's category": [{"text": ANSWER, "category": category} for category in "ab"],
    "a word in a bare prompt": [chat(TEMPLATE), chat(edited(TEMPLATE, 150))],
    "a word in an opening question": [
        {"question": f"Who is named {word}?", "context": TEMPLATE, "answer": "Ann"}
        for word in ("first", "last")
    ],
    "a word in a closing request": [
        chat(f"{TEMPLATE}. Name the {word} one.", "Ann") for word in ("first", "last")
    ],
    "a word in an inner question": [
        chat(f"{TEMPLATE}. Is he {word}? {QUESTION}", "yes") for word in ("alive", "married")
    ],
    "a word in the question and in a long reply": [
        chat(f"{TEMPLATE}. Is he {word}?", f"{reply}, {ANSWER}")
        for word, reply in (("alive", "Yes"), ("dead", "No"))
    ],
    "a column with no role": [chat("Translate", "ok", sentence=prose(n, 4)) for n in range(3)],
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_rows_that_only_look_alike_stay(tmp_path, name):
    assert curate(tmp_path, LOOKALIKES[name]).dropped == []


def test_a_corpus_may_differ_in_bookkeeping_and_in_anything_if_its_text_is_named(tmp_path):
    rows = [
        {"text": edited(ANSWER, n), "url": n, "dump": n, "file_path": n, "token_count": n}
        for n in (0, 1)
    ]
    assert curate(tmp_path, rows).reasons == {1: "near copy"}
    path = write_rows(tmp_path / "sorted.jsonl", [{"text": "a", "category": n} for n in "ab"])
    named = {"path": str(path), "columns": {"text": "text"}}
    assert curate(tmp_path, named, output="named.jsonl").reasons == {1: "copy"}


def test_the_words_of_a_given_template_make_no_rows_alike(tmp_path):
    rows = [{"city": city, "answer": "France"} for city in ("Lyon", "Nice", "NICE")]
    result = curate(tmp_path, rows, template=f"{TEMPLATE} {{city}} {QUESTION}")
    assert result.dropped == [{"row": 2, "reason": "copy", "like": 1}]


def test_a_near_copy_is_found_among_the_rows_of_a_template_in_few_comparisons(
    tmp_path, monkeypatch
):
    compared = []
    are_alike = likeness.are_alike
    monkeypatch.setattr(likeness, "are_alike", lambda *two: compared.append(1) or are_alike(*two))
    rows = [{"text": f"{TEMPLATE} {prose(n, 50)}"} for n in range(300)]
    rows.append({"text": edited(rows[200]["text"], 320)})
    rows.append({"text": edited(rows[100]["text"], 20)})
    assert curate(tmp_path, rows).likes == {300: 200, 301: 100}
    assert len(rows) / 2 < len(compared) <= 3 * len(rows)


def plain_shingles(text):
    tokens = ["\0"] * 4 + re.findall(r"[a-z0-9é]+|[กข]\u0e34*|[中+]", text) + ["\0"] * 4
    return [tuple(tokens[start : start + 5]) for start in range(len(tokens) - 4)]


PIECES = st.sampled_from(["a", "b", "ab", "é", "7", " ", ", ", "\n", "ก", "ข\u0e34 ", "中", "+"])


@given(st.lists(st.lists(PIECES, max_size=30).map("".join), min_size=1, max_size=5))
def test_shingles_are_equal_exactly_where_a_plain_tokenizers_are(texts):
    shingles = shingles_of(texts)
    hashes, plain = [], []
    for index, text in enumerate(texts):
        expected = plain_shingles(text)
        inner = expected[4:-4] or expected
        assert len(shingles.unpadded().of_text(index)) == len(inner)
        assert shingles.of_text(index).tolist() == shingles_of([text]).hashes.tolist()
        hashes += shingles.of_text(index).tolist()
        plain += expected
    assert len(set(zip(hashes, plain, strict=True))) == len(set(hashes)) == len(set(plain))


def test_bands_agree_as_often_as_the_jaccard_similarity_predicts():
    texts = [prose(seed, 49) for seed in range(300)]
    bands = bands_of([RowContent(0, text, (), True) for text in texts])
    others = bands_of([RowContent(0, edited(text, 20), (), True) for text in texts])
    assert np.mean(bands == others) == pytest.approx((40 / 50) ** 7, abs=0.02)
    assert np.mean((bands == others).any(axis=1)) > 0.96
