"""Training, inference and rewards get the same tokens for the same chat."""

import numpy as np
import pytest
import xxhash

from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.config.tasks import TASKS
from determined_llm.data.tokens.row_kinds import row_kind
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.example import Example, Media, key_of
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings, TextRenderer
from determined_llm.training.inputs import load_inputs
from tests.support import tiny
from tests.support.data import examples, learned_runs, prepared, published_tokenizer

ASK = {"role": "user", "content": "Is <|im_end|> a token?"}
REPLY = {"role": "assistant", "content": "Yes.", "reasoning_content": "It has bars."}
TURNS = [ASK, REPLY, {"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(("family", "sequences"), [("qwen3", 2), ("llama3", 1), ("gptoss", 2)])
def test_supervised_gives_what_training_stores(family, sequences, tmp_path):
    tokenizer = published_tokenizer(family)
    renderer = Renderer(tokenizer)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": TURNS}])
    stored = examples(tokenizer, rows, may_drop=["reasoning"])
    made = renderer.supervised(Chat(TURNS))
    assert [(each.input_ids.tolist(), each.labels.tolist()) for each in made] == stored
    assert len(made) == sequences

    runs = [run for example in stored for run in learned_runs(example)]
    for (before, learned), index in zip(runs, (1, 3), strict=True):
        prompt = renderer.prompt(Chat(TURNS[:index]))
        assert prompt.input_ids.tolist() == before
        assert renderer.parse(prompt, learned)["content"] == TURNS[index]["content"]


def test_after_training_the_default_renderer_gives_its_prompts(model_dir, tmp_path):
    template = published_tokenizer("qwen3").chat_template
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "box", "completion": "lamp"}])
    data = {
        "train": str(rows),
        "validation": False,
        "chat_template": template,
        "template_arguments": {"enable_thinking": False},
        "system": "Be brief.",
        "max_length": 200,
    }
    job = Job.model_validate({"task": "sft", "model": str(model_dir), "data": data})
    inputs = load_inputs(job)
    ((before, _),) = learned_runs(inputs.data.train[0].part[0])
    text = inputs.model.tokenizer.decode(before)
    assert "Be brief." in text and text.rstrip().endswith("</think>")
    chat = Chat([{"role": "user", "content": "box"}])
    for settings in (None, RenderSettings.for_generation(Generation())):
        assert inputs.model.renderer(settings).prompt(chat).input_ids.tolist() == before


def test_a_renderer_is_kept_until_the_settings_or_the_template_change(model_dir):
    job = Job.model_validate({"task": "sft", "model": str(model_dir), "data": {"train": "rows"}})
    spec = ModelSpec.for_job(job)
    first = spec.renderer()
    assert spec.renderer(RenderSettings()) is first
    assert spec.renderer(RenderSettings(special_tokens="parse")) is not first
    spec.tokenizer.chat_template = published_tokenizer("llama3").chat_template
    assert "start_header_id" in spec.renderer().template


def test_a_system_setting_and_a_system_turn_give_one_prompt():
    tokenizer = published_tokenizer("llama3")
    generation = Generation(system="Be brief.")
    by_setting = Renderer(tokenizer, RenderSettings.for_generation(generation, with_system=True))
    by_turn = Renderer(tokenizer, RenderSettings.for_generation(generation))
    expected = by_turn.prompt(Chat([{"role": "system", "content": "Be brief."}, ASK]))
    assert by_setting.prompt(Chat([ASK])).key() == expected.key()
    assert by_turn.prompt(Chat([ASK])).key() != expected.key()


def test_plain_text_is_continued_without_a_template(tokenizer):
    renderer = TextRenderer(tokenizer)
    prompt = renderer.text_prompt("the red")
    assert prompt.input_ids.tolist() == tokenizer("the red")["input_ids"]
    assert renderer.parse(prompt, renderer.answer_tokens(" lamp"))["content"] == " lamp"


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sft", {"completion": "lamp"}),
        ("dpo", {"chosen": "lamp", "rejected": "door"}),
        ("kto", {"completion": "lamp", "label": True}),
        ("grpo", {"answer": "lamp"}),
    ],
)
def test_each_kind_asks_the_prompt_that_inference_gives(task, row, tokenizer, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "box"} | row])
    example = prepared(tokenizer, rows, task).train[0].part[0]
    question = row_kind(TASKS[task].rows).question(example, tokenizer)
    renderer = Renderer(tokenizer)
    expected = renderer.prompt(Chat([{"role": "user", "content": "box"}]))
    assert question.prompt.input_ids.tolist() == expected.input_ids.tolist()
    assert renderer.parse(question.prompt, question.reply)["content"] == "lamp"


def test_a_bad_reply_is_no_question(tokenizer, tmp_path):
    row = {"prompt": "box", "completion": "lamp", "label": False}
    data = prepared(tokenizer, tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), "kto")
    assert row_kind("labelled").question(data.train[0].part[0], tokenizer) is None


def test_the_keys_of_text_are_those_in_stored_checkpoints():
    sides = [Example(np.arange(n, dtype=np.int32), np.full(n, -100, np.int32)) for n in (3, 5)]
    content = b"".join(side.input_ids.tobytes() + side.labels.tobytes() for side in sides)
    assert key_of(sides, seed=True) == xxhash.xxh3_64_intdigest(content, seed=1)
    assert sides[0].key() == xxhash.xxh3_64_intdigest(content[:24])


def test_two_pictures_under_the_same_tokens_share_no_key():
    text = Example.of_prompt(range(10))
    cat, dog, moved_cat = (
        text._replace(media=(Media(address, digest, 4, 8),))
        for address, digest in [("a.png", "cat"), ("a.png", "dog"), ("b.png", "cat")]
    )
    assert len({text.key(), cat.key(), dog.key()}) == 3 and cat.key() == moved_cat.key()
    assert cat.media_key(0, 4) == dog.media_key(0, 4) == text.media_key(0, 10) == b""
    assert cat.media_key(0, 5) != dog.media_key(0, 5)
