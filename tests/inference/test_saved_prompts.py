"""How the prompt that a model has saved meets an input's own columns."""

import io
import json
import sys
import types

import pytest
from transformers import AutoTokenizer

from determined_llm.config.validation import validate_job
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.inference.inputs import Input
from determined_llm.inference.settings import completed
from determined_llm.rendering.pictures import MARKER
from determined_llm.utils.errors import UserError
from tests.support import tiny, vision
from tests.support.processes import detllm

TICKET = SavedPrompt("Route.", "Ticket: {text}", {"completion": "category"})
MAPPED = SavedPrompt(columns={"prompt": "subject", "context": "body"})
PAIRS = SavedPrompt(None, "Q: {text}", {"chosen": "good", "rejected": "bad"})
TOTAL = SavedPrompt(prompt_template="{image}Total?")
SCAN = SavedPrompt(None, "Q: {question}{scan}", {"image": "scan"})


def asked(tmp_path, saved, row, columns=None, **generation):
    saved.store_in(tokenizer := tiny.tokenizer())
    source = {"path": str(tiny.write_jsonl(tmp_path / "in.jsonl", [row])), "columns": columns}
    job = validate_job(
        {"task": "infer", "model": "a", "input": source, "generation": generation}, {}, 1
    )
    vision.picture(0).save(tmp_path / "a.png")
    model = types.SimpleNamespace(tokenizer=tokenizer, is_reward_model=False, pictures=True)
    job = completed(job, model)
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
        (TOTAL, {"images": ["a.png"], "prompt": "a"}, {}, [f"{MARKER}Total?", None]),
        (TOTAL, {"x": "a.png"}, {"columns": {"image": "x"}}, [f"{MARKER}Total?", None]),
        (TOTAL, {"image": "a.png", "x": "a"}, {"columns": {"prompt": "x"}}, [f"{MARKER}a", None]),
        (SCAN, {"scan": "a.png", "question": "a"}, {}, [f"Q: a{MARKER}", None]),
        (SCAN, {"image": "a.png", "prompt": "a"}, {}, [f"Q: a{MARKER}", None]),
    ],
)
def test_prompts(tmp_path, saved, row, settings, expected):
    assert asked(tmp_path, saved, row, **settings) == expected


@pytest.mark.parametrize(
    ("saved", "row", "settings", "phrase"),
    [
        (TICKET, {"message": "a"}, {}, "needs the columns text"),
        (TOTAL, {"prompt": "a"}, {}, "needs the columns image"),
        (MAPPED, {"subject": "a"}, {}, "trained with the column `body`"),
        (SavedPrompt(), {"text": "a"}, {"system": "No."}, "raw text has no place"),
    ],
)
def test_refusals(tmp_path, saved, row, settings, phrase):
    with pytest.raises(UserError, match=phrase):
        asked(tmp_path, saved, row, **settings)


@pytest.mark.slow
def test_the_base_gets_the_template_arguments_that_training_saved(run, tmp_path):
    base = tiny.save_model(tmp_path / "base", initializer_range=0.5)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ mood if mood is defined else '' }}" + tokenizer.chat_template
    tokenizer.save_pretrained(base)
    arguments = "template_arguments={mood: lamp box}"
    run("run", f"model={base}", f"data.{arguments}", "training.max_steps=1").ok()
    rows = tiny.write_jsonl(tmp_path / "test.jsonl", tiny.rows(3, seed=5))

    def scores(model, *flags):
        finished = detllm("evaluate", "--model", model, "--data", rows, "--json", *flags)
        return json.loads(finished.ok().stdout)

    compared = scores(tmp_path / "run", "--against", "base")["against"]["perplexity"]
    alone = scores(base, "--config", f"generation.{arguments}")["perplexity"]
    assert compared == pytest.approx(alone)
    assert compared != pytest.approx(scores(base)["perplexity"], rel=1e-3)

    def reply(model, *flags):
        talk = ("chat", model, "--max-new-tokens", 6, *flags)
        return detllm(*talk, before=type_one_turn).ok().stdout.rpartition("[base] ")[2]

    compared = reply(tmp_path / "run", "--against", "base")
    assert compared == reply(base, "--config", f"generation.{arguments}") != reply(base)


def type_one_turn():
    sys.stdin = io.StringIO("late order\n")
