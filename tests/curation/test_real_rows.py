"""Planted copies and leaks in real English and Thai rows, judged by exact Jaccard similarity."""

import collections
import random
import re

import pytest

from tests.support.curating import curate, read_rows, write_rows

pytestmark = pytest.mark.slow


def paragraphs(path, pattern):
    parts = re.split(pattern, path.read_text(encoding="utf-8"))
    return [{"text": " ".join(part.split())} for part in parts if len(part.strip()) > 100]


def real_rows(folder, name):
    """Return the rows, the column of their prompt or text, and all the columns that are learned."""
    if name == "problems":
        return read_rows(folder / "gsm8k_test.jsonl"), ["question", "answer"]
    if name == "instructions":
        return read_rows(folder / "dolly_sample.jsonl"), ["instruction", "context", "response"]
    if name == "english":
        return paragraphs(folder / "wikitext2_raw_test.txt", "\n"), ["text"]
    sections = paragraphs(folder / "thai_constitution_2560.txt", r"\n(?=\s*มาตรา)")
    if name == "thai":
        return sections, ["text"]
    halves = [(row["text"][:60], row["text"][60:]) for row in sections]
    return [{"prompt": one, "completion": two} for one, two in halves], ["prompt", "completion"]


def shingles(row, columns, is_thai):
    """Five words, or in Thai eight characters, in plain Python."""
    text = " ".join(row[column] for column in columns).lower()
    units, size = ("".join(text.split()), 8) if is_thai else (text.split(), 5)
    return {tuple(units[start : start + size]) for start in range(max(len(units) - size + 1, 1))}


def closest_earlier(sets):
    """Return for each set its highest Jaccard similarity to an earlier one."""
    holders = collections.defaultdict(list)
    closest = []
    for number, own in enumerate(sets):
        shared = collections.Counter(other for shingle in own for other in holders[shingle])
        similarities = (n / (len(own) + len(sets[other]) - n) for other, n in shared.items())
        closest.append(max(similarities, default=0))
        for shingle in own:
            holders[shingle].append(number)
    return closest


def with_edit(row, columns, rng):
    """Change, add or remove a word, or three Thai letters, somewhere in the row."""
    (column,) = rng.choices(columns, [len(row[column]) for column in columns])
    text = row[column]
    word = rng.choice(list(re.finditer(r"[A-Za-z]+|[ก-๏]{3}|$", text)))
    new = "indeed" if word[0].isascii() else "และ"
    start, end = word.span()
    replacement = rng.choice([new, f"{word[0]} {new}", ""])
    return row | {column: text[:start] + replacement + text[end:]}


@pytest.mark.parametrize("name", ["problems", "instructions", "english", "thai", "thai chats"])
def test_planted_rows_go_and_the_others_stay(tmp_path, shared_data, name):
    rows, columns = real_rows(shared_data, name)
    rng = random.Random(0)
    rng.shuffle(rows)
    test, rows = rows[:20], rows[20:]
    planted = [with_edit(row, columns, rng) for row in rng.sample(rows, min(len(rows), 400))]
    for row in [*rng.sample(rows, 20), *test]:
        planted.append(row | {columns[0]: row[columns[0]].upper().replace(" ", "  ")})
    leaks = {id(row) for row in planted[-len(test) :]}
    rows += planted
    rng.shuffle(rows)

    result = curate(tmp_path, rows, exclude=str(write_rows(tmp_path / "test.jsonl", test)))

    closest = closest_earlier([shingles(row, columns, "thai" in name) for row in rows])
    gone = result.reasons
    leaked = [number for number, row in enumerate(rows) if id(row) in leaks]
    copies = [number for number in range(len(rows)) if closest[number] >= 0.8]
    # Which side of 0.8 a row falls on depends on what a word is, if it comes close.
    others = {number for number in range(len(rows)) if closest[number] < 0.75} - set(leaked)
    found = sum(number in gone for number in copies)
    wrong = others & gone.keys()
    print(f"{name}: {found} of {len(copies)} copies and {len(wrong)} of {len(others)} others went")
    assert [gone.get(number) for number in leaked] == ["leak"] * len(test)
    assert len(copies) > 60 and found >= 0.95 * len(copies)
    assert len(wrong) <= 0.005 * len(others)
    assert result.kept == [row for number, row in enumerate(rows) if number not in gone]


@pytest.mark.parametrize(
    "name",
    [
        "alpaca_identity.json",
        "bfcl_calls.jsonl",
        "openai_messages_tools.jsonl",
        "preference_hh_sample.jsonl",
        "sharegpt_dummy_conversation.json",
    ],
)
def test_published_sets_of_similar_rows_lose_little_but_exact_copies(tmp_path, shared_data, name):
    result = curate(tmp_path, shared_data / name)
    lost = [reason for reason in result.reasons.values() if reason != "copy"]
    assert len(result.kept) > 40 and set(lost) <= {"near copy"}
    assert len(lost) <= 0.005 * len(result.kept)
