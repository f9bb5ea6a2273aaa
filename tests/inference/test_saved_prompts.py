"""How the prompt that a model has saved meets an input's own columns."""

import types

import pytest

from determined_llm.config.validation import validate_job
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.inference.inputs import Input
from determined_llm.inference.settings import completed
from determined_llm.utils.errors import UserError
from tests.support import tiny

TICKET = SavedPrompt("Route.", "Ticket: {text}", {"completion": "category"})
MAPPED = SavedPrompt(columns={"prompt": "subject", "context": "body"})
PAIRS = SavedPrompt(None, "Q: {text}", {"chosen": "good", "rejected": "bad"})


def asked(tmp_path, saved, row, columns=None, **generation):
    saved.store_in(tokenizer := tiny.tokenizer())
    source = {"path": str(tiny.write_jsonl(tmp_path / "in.jsonl", [row])), "columns": columns}
    job = validate_job(
        {"task": "infer", "model": "a", "input": source, "generation": generation}, {}, 1
    )
    job = completed(job, types.SimpleNamespace(tokenizer=tokenizer, is_reward_model=False))
    rows = Input(job.input, job.generation, chat=True, whole_bodies=False)
    rows.survey()
    (request,) = rows.requests(lambda _: True)
    turns = getattr(request.prompt, "messages", [{"content": request.prompt}])
    return [*(turn["content"] for turn in turns), request.reference]


@pytest.mark.parametrize(
    ("saved", "row", "settings", "expected"),
    [
        (TICKET, {"TEXT ": "a", "Category": "b"}, {}, ["Route.", "Ticket: a", "b"]),
        (TICKET, {"prompt": "a"}, {}, ["Route.", "Ticket: a", None]),
        (
            TICKET,
            {"text": "a", "x": "b"},
            {"columns": {"prompt": "x"}},
            ["Route.", "Ticket: b", None],
        ),
        (TICKET, {"text": "a"}, {"system": "No.", "prompt_template": "{text}"}, ["No.", "a", None]),
        (TICKET, {"text": "a"}, {"columns": {"text": "text"}}, ["a", None]),
        (TICKET, {"messages": [{"role": "user", "content": "a"}]}, {}, ["Route.", "a", None]),
        (MAPPED, {"subject": "a", "body": "b"}, {}, ["a\n\nb", None]),
        (MAPPED, {"prompt": "a"}, {}, ["a", None]),
        (PAIRS, {"text": "a", "good": "b", "bad": "c"}, {}, ["Q: a", "b"]),
    ],
)
def test_prompts(tmp_path, saved, row, settings, expected):
    assert asked(tmp_path, saved, row, **settings) == expected


@pytest.mark.parametrize(
    ("saved", "row", "settings", "phrase"),
    [
        (TICKET, {"message": "a"}, {}, "needs the columns text"),
        (MAPPED, {"subject": "a"}, {}, "trained with the column `body`"),
        (SavedPrompt(), {"text": "a"}, {"system": "No."}, "raw text has no place"),
    ],
)
def test_refusals(tmp_path, saved, row, settings, phrase):
    with pytest.raises(UserError, match=phrase):
        asked(tmp_path, saved, row, **settings)
