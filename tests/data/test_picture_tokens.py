"""Chats with pictures, held to each family's own processor, and their way into prepared data."""

import functools
import os
import shutil
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoProcessor

from determined_llm.config.images import Images
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.config.tasks import TASKS
from determined_llm.data.pictures import files
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens import method_rows
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.manifest import read_manifest
from determined_llm.data.tokens.pairs import pair_sides
from determined_llm.data.tokens.prepared import prepare
from determined_llm.data.tokens.summary import remarks, summarize
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.records import IGNORE, Chat
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.rendering.serving import prepare_for_servers
from determined_llm.rendering.templates import with_fixed_date
from determined_llm.storage.paths import path_of
from determined_llm.utils.errors import UserError
from tests.data.test_shards import s3
from tests.support import faults, tiny, vision
from tests.support.data import TRL_TEMPLATES, learned


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the folder of a family's tiny model."""
    return functools.cache(lambda name: vision.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def spec_of(saved):
    def load(name="qwen2_5_vl", **images):
        return ModelSpec.of(ModelConfig(name=str(saved(name))), images=Images(**images))

    return load


def said(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


MESSAGES = [
    vision.user_turn("what is this", pictures=2),
    said("assistant", "a box"),
    {"role": "user", "content": [{"type": "text", "text": "and "}, {"type": "image"}]},
    said("assistant", "a lamp"),
]


def chat_of(folder, messages=MESSAGES, count=3, **more):
    names = [str(vision.write_picture(folder, seed)) for seed in range(count)]
    return Layouts(None).record(Row("here", {"messages": messages, "images": names, **more}))


def assert_prompt_is_the_processors(renderer, own, folder):
    chat = chat_of(folder)
    prompt = renderer.prompt(Chat(chat.messages[:3]))
    expected = vision.plain_inputs(own, MESSAGES[:3], map(vision.picture, range(3)))
    assert prompt.input_ids.tolist() == expected["input_ids"][0].tolist()
    assert [item.picture for item in prompt.media] == chat.pictures
    return prompt, expected


FAMILIES = [
    name if name == "qwen2_5_vl" else pytest.param(name, marks=pytest.mark.slow)
    for name in vision.FAMILIES
]


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_pixels_are_those_of_the_familys_processor(spec_of, name, tmp_path):
    spec = spec_of(name)
    own = vision.processor(name)
    prompt, expected = assert_prompt_is_the_processors(spec.renderer(), own, tmp_path)
    types = spec.pictures.token_types(prompt.input_ids)
    assert types.keys() == expected.keys() & {"token_type_ids", "mm_token_type_ids"}
    assert all(marks.tolist() == expected[key][0].tolist() for key, marks in types.items())
    is_feature = prompt.input_ids == spec.config.image_token_id
    assert sum(is_feature[item.start : item.end].sum() for item in prompt.media) == is_feature.sum()
    for seed, item in enumerate(prompt.media):
        alone = vision.plain_inputs(own, [vision.user_turn("a")], [vision.picture(seed)])
        features = (alone["input_ids"] == spec.config.image_token_id).sum()
        assert is_feature[item.start : item.end].sum() == features
        inputs = files.picture_inputs(spec.pictures, item.picture)
        assert inputs.keys() == alone.keys() - {"input_ids", "attention_mask", *types}
        assert all(torch.equal(value, alone[key]) for key, value in inputs.items())

    (example,) = spec.renderer().supervised(chat_of(tmp_path))
    assert example.media == prompt.media
    assert np.array_equal(example.input_ids[: len(prompt.input_ids)], prompt.input_ids)
    assert learned(spec.tokenizer, example) == "a box<|im_end|>a lamp<|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("idefics3", "smolvlm"),
        ("idefics3", "smolvlm_v2"),
        ("idefics3", "idefics3"),
        ("llava", "llava_next"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4_v10"),
        ("mistral3", "mistral_medium_3_5_v2"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_think"),
    ],
)
def test_published_templates_give_the_processors_prompt_before_and_after_saving(
    spec_of, name, template, tmp_path
):
    spec = spec_of(name)
    own = vision.processor(name)
    own.chat_template = with_fixed_date((TRL_TEMPLATES / f"{template}.jinja").read_text())
    spec.tokenizer.chat_template = own.chat_template
    renderer = spec.renderer()
    prompt, _ = assert_prompt_is_the_processors(renderer, own, tmp_path)
    text = renderer.prompt(Chat([{"role": "user", "content": "hello"}]))
    expected = vision.plain_inputs(own, [said("user", "hello")], [])
    assert text.input_ids.tolist() == expected["input_ids"][0].tolist()
    for example in renderer.supervised(chat_of(tmp_path)):
        assert all(
            (example.labels[item.start : item.end] == IGNORE).all() for item in example.media
        )
    assert len(example.media) == 3 and "a lamp" in learned(spec.tokenizer, example)
    tools = [
        {"name": "zoom", "description": "d", "parameters": {"type": "object", "properties": {}}}
    ]
    with_tools = renderer.prompt(method_rows.without_reply(chat_of(tmp_path, tools=tools)))
    assert len(with_tools.media) == 3 and "zoom" in spec.tokenizer.decode(with_tools.input_ids)

    spec.tokenizer.chat_template = renderer.template_to_save(with_tools=True, with_pictures=True)
    prepare_for_servers(spec.tokenizer)
    own.chat_template = spec.tokenizer.chat_template
    again, _ = assert_prompt_is_the_processors(spec.renderer(), own, tmp_path)
    assert again.key() == prompt.key()


@pytest.mark.slow
def test_a_processor_that_does_more_than_replace_each_picture_is_refused(spec_of, tmp_path):
    renderer = spec_of("llava_onevision").renderer()
    asked = [vision.user_turn("what is this")]
    expected = vision.plain_inputs(vision.processor("llava_onevision"), asked, [vision.picture(0)])
    prompt = renderer.prompt(Chat(chat_of(tmp_path, asked, 1).messages[:1]))
    assert prompt.input_ids.tolist() == expected["input_ids"][0].tolist()
    with pytest.raises(UserError, match="line 3: it has 3 pictures, and this model can be given"):
        renderer.prompt(chat_of(tmp_path), "line 3")
    with pytest.raises(UserError, match="also changes the text that follows a picture"):
        spec_of("paligemma").pictures.loaded()


def test_a_template_that_knows_no_pictures_gets_them_and_is_saved_so(spec_of, tmp_path):
    spec = spec_of()
    renderer = spec.renderer(RenderSettings(chat_template=tiny.CHATML))
    own = vision.processor("qwen2_5_vl")
    assert_prompt_is_the_processors(renderer, own, tmp_path)
    own.chat_template = renderer.template_to_save(with_tools=False, with_pictures=True)
    assert_prompt_is_the_processors(renderer, own, tmp_path)
    assert renderer.template == tiny.CHATML


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
def test_text_that_spells_a_pictures_token_stays_text(spec_of, tmp_path, special_tokens):
    spec = spec_of()
    renderer = spec.renderer(RenderSettings(special_tokens=special_tokens))
    spelled = "<|vision_start|><|image_pad|>"
    for count in (0, 1):
        messages = [vision.user_turn(spelled, count), said("assistant", spelled)]
        (example,) = renderer.supervised(chat_of(tmp_path, messages, count))
        in_pictures = sum(item.end - item.start for item in example.media)
        assert (example.input_ids == spec.config.image_token_id).sum() == in_pictures
        assert (example.input_ids == spec.config.vision_start_token_id).sum() == count
        assert learned(spec.tokenizer, example) == f"{spelled}<|im_end|>"


@pytest.mark.slow
def test_an_episodes_next_prompt_keeps_its_pictures_and_gains_new_ones(spec_of, tmp_path):
    renderer = spec_of().renderer()
    turns = chat_of(tmp_path).messages
    first = renderer.prompt(Chat(turns[:1]))
    # The model sampled its reply letter by letter, which is not how the text is tokenized.
    reply = [token for text in [*"a box", "<|im_end|>"] for token in renderer._encode(text)]
    so_far = first._replace(
        input_ids=np.append(first.input_ids, reply).astype(np.int32),
        labels=np.append(first.labels, reply),
    )
    prompt = renderer.next_prompt(so_far, Chat(turns[:3]))
    anew = renderer.prompt(Chat(turns[:3]))
    shift = len(prompt.input_ids) - len(anew.input_ids)
    assert shift > 0 and prompt.media == (*anew.media[:2], anew.media[2].moved(shift))


@pytest.mark.slow
def test_the_images_section_is_applied_and_saved_with_the_model(spec_of, saved, tmp_path):
    spec = spec_of("idefics3", max_pixels=600, processor={"do_image_splitting": False})
    chat = Chat(chat_of(tmp_path, [vision.user_turn("a")], 1).messages[:1])
    (picture,) = chat.pictures
    folder = shutil.copytree(saved("idefics3"), tmp_path / "model")
    spec.tokenizer.save_pretrained(folder)
    spec.save_processor(folder)
    smaller = vision.picture(0).resize((30, 20))
    expected = vision.plain_inputs(
        AutoProcessor.from_pretrained(folder), [vision.user_turn("a")], [smaller]
    )
    assert expected["pixel_values"].shape[1] == 1
    for each in (spec, ModelSpec.of(ModelConfig(name=str(folder)))):
        prompt = each.renderer().prompt(chat)
        assert prompt.input_ids.tolist() == expected["input_ids"][0].tolist()
        ours = files.picture_inputs(each.pictures, picture)["pixel_values"]
        assert torch.equal(ours, expected["pixel_values"])
    with pytest.raises(UserError, match=r"processor.do_image_spliting.*`do_image_splitting`"):
        spec_of("idefics3", processor={"do_image_spliting": False}).pictures.loaded()
    with pytest.raises(UserError, match=r"images.processor: the model's processor fails"):
        spec_of("idefics3", processor={"size": "large"}).pictures.loaded()


def prepared(spec, train, task="sft", max_length=2048, **settings):
    given = {"train": str(train), "validation": False} | settings
    data = Job.model_validate({"task": task, "data": given}).data
    overlong = data.overlong or "drop"
    recipe = EncodingConfig(spec.tokenizer, spec.renderer(), max_length, overlong, TASKS[task].rows)
    return prepare(data, recipe)


def write_rows(folder, seeds, **row):
    rows = [
        {"prompt": "what", "completion": "a box", "image": vision.write_picture(folder, seed).name}
        | row
        for seed in seeds
    ]
    return tiny.write_jsonl(folder / "rows.jsonl", rows)


def test_a_picture_counts_by_its_content_and_text_keeps_its_keys(spec_of, tmp_path):
    spec = spec_of()
    (folder := tmp_path / "set").mkdir()
    path = write_rows(folder, [0, 4, 8, 0])  # They have one size, and so the same tokens.
    data = prepared(spec, path)
    part = data.train[0].part
    origins = list(part.origins())
    assert len({part[index].input_ids.tobytes() for index in range(4)}) == 1
    assert len({part[index].key() for index in range(4)}) == 3
    assert len({origin.content for origin in origins}) == 3
    assert len({origin.prompts for origin in origins}) == 3
    tokens = 4 * int((part[0].input_ids == spec.config.image_token_id).sum())
    assert f"4 pictures take {tokens} tokens" in str(remarks(summarize(data)["train"][0]))
    held = prepared(spec, path, validation=None, holdout=0.5)
    assert not {*held.train[0].part.prompt_keys()} & {*held.validation[0].part.prompt_keys()}

    folder = folder.rename(tmp_path / "moved")
    moved = prepared(spec, folder / "rows.jsonl")
    assert moved.fingerprint() == data.fingerprint()
    assert files.open_picture(moved.train[0].part[1].media[0].picture) == vision.picture(4)
    vision.picture(12).save(folder / "picture4.png")
    assert prepared(spec, folder / "rows.jsonl").fingerprint() != data.fingerprint()

    text = tiny.write_jsonl(tmp_path / "text.jsonl", tiny.rows(3))
    fresh = spec_of()
    with_tower = prepared(fresh, text)
    assert fresh.pictures._processor is None
    fresh = spec_of()
    fresh.pictures = None
    assert prepared(fresh, text).recipe == with_tower.recipe
    assert prepared(fresh, text).fingerprint() == with_tower.fingerprint()


@pytest.mark.slow
def test_no_length_cuts_inside_a_picture(spec_of, tmp_path):
    spec = spec_of()
    chat = chat_of(tmp_path)
    (whole,) = spec.renderer().supervised(chat)
    for length in range(len(whole.input_ids) + 1):
        cut = whole.prefix(length)
        features = (cut.input_ids == spec.config.image_token_id).sum()
        assert features == sum(item.end - item.start for item in cut.media)
        assert cut.media == tuple(item for item in whole.media if item.end <= length)
    row = {"messages": MESSAGES, "images": [picture.address for picture in chat.pictures]}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [row])
    last = whole.media[2]
    example = prepared(spec, path, max_length=last.end - 1, overlong="truncate").train[0].part[0]
    assert len(example.input_ids) == last.start and example.media == whole.media[:2]
    with pytest.raises(UserError, match=r"images\.max_pixels"):
        prepared(spec, path, max_length=last.end)


@pytest.mark.slow
def test_pairs_and_prompts_keep_their_pictures(spec_of, tmp_path):
    spec = spec_of()
    path = write_rows(tmp_path, [1], chosen="a box", rejected="a lamp on a box")
    chat = chat_of(tmp_path, [vision.user_turn("what", 2)], 2)
    picture = chat.pictures[1]
    for side in pair_sides(prepared(spec, path, "dpo").train[0].part[0]):
        (item,) = side.media
        features = np.flatnonzero(side.input_ids == spec.config.image_token_id)
        assert item.picture == picture and features.tolist() == list(range(item.start, item.end))
    example = prepared(spec, write_rows(tmp_path, [1]), "grpo").train[0].part[0]
    again = spec.renderer().prompt(Chat(method_rows.prompt_turns(example)))
    assert again.key() == example.key() and again.media[0].picture == picture

    first = [said("user", "hello")]
    late = [vision.user_turn("what"), said("assistant", "a box")]
    sides = {name: [*first, said("assistant", name), *late] for name in ("chosen", "rejected")}
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [sides | {"image": picture.address}])
    with pytest.raises(UserError, match="line 1: a picture comes after the two chats have parted"):
        prepared(spec, path, "dpo")


@pytest.mark.slow
def test_prepared_data_holds_no_pixels_and_finds_them_in_parquet_again(spec_of, tmp_path):
    spec = spec_of()
    contents = [vision.write_picture(tmp_path, seed).read_bytes() for seed in range(3)]
    rows = [{"prompt": "what", "answer": "box", "image": {"bytes": each}} for each in contents]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    cache = tmp_path / "cache"
    for task in ("grpo", "sft"):
        data = prepared(spec, tmp_path / "rows.parquet", task, cache=str(cache))
        (folder := tmp_path / task).mkdir()
        data.save(folder)
        stored = b"".join(path.read_bytes() for path in folder.rglob("*.arrow"))
        assert b"PNG" not in stored and read_manifest(path_of(folder))["format_version"] == 4

    part = prepared(spec, folder, cache=str(tmp_path / "another cache")).train[0].part
    for index in (2, 0, 1):
        assert files.open_picture(part[index].media[0].picture) == vision.picture(index)
    pq.write_table(pa.Table.from_pylist(rows[:2]), tmp_path / "rows.parquet")
    for warm_or_cold in (cache, tmp_path / "a third cache"):
        part = prepared(spec, folder, cache=str(warm_or_cold)).train[0].part
        with pytest.raises(UserError, match=r"rows\.parquet has changed"):
            files.open_picture(part[2].media[0].picture)

    with pytest.raises(UserError, match="prepared with no settings under `images`"):
        prepared(spec_of(max_pixels=500), folder)
    text_only = spec_of()
    text_only.pictures = None
    with pytest.raises(UserError, match="has pictures, and was prepared for a model"):
        prepared(text_only, folder)


@pytest.mark.slow
def test_smolvlms_published_processor(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    spec = ModelSpec.of(ModelConfig(name=name))
    renderer = spec.renderer()
    assert_prompt_is_the_processors(renderer, AutoProcessor.from_pretrained(name), tmp_path)
    (example,) = renderer.supervised(chat_of(tmp_path))
    assert learned(spec.tokenizer, example) == " a box<end_of_utterance> a lamp<end_of_utterance>"
    assert renderer.parse(example, renderer.answer_tokens("a box"))["content"] == "a box"


@pytest.mark.slow
@pytest.mark.long
def test_rows_and_pictures_in_a_bucket(spec_of, tmp_path):
    (folder := tmp_path / "set").mkdir()
    on_disk = prepared(spec_of(), write_rows(folder, [0, 4]))
    with s3(tmp_path) as variables, mock.patch.dict(os.environ, variables):
        bucket = path_of("s3://bucket/set")
        for path in folder.iterdir():
            (bucket / path.name).upload(path)
        data = prepared(spec_of(), bucket)
        assert data.fingerprint() == on_disk.fingerprint()
        picture = data.train[0].part[1].media[0].picture
        assert picture.address == "s3://bucket/set/picture4.png"
        assert files.open_picture(picture) == vision.picture(4)
        (bucket / "picture4.png").upload(vision.write_picture(tmp_path, 8))
        assert prepared(spec_of(), bucket).fingerprint() != data.fingerprint()
        (bucket / "picture4.png").unlink()
        with pytest.raises(UserError, match=r"line 2: the picture s3://\S+ is not there"):
            prepared(spec_of(), bucket)


@pytest.mark.slow
@pytest.mark.long
def test_a_paused_run_does_not_resume_on_a_changed_picture(run, saved, tmp_path):
    rows = write_rows(tmp_path, range(11))
    job = (f"model={saved('qwen2_5_vl')}", f"data.train={rows}")
    run("run", *job, fault=faults.pause_at(3)).ok()
    vision.picture(12).save(tmp_path / "picture4.png")
    run("run", *job).refused("Cannot resume")
    vision.write_picture(tmp_path, 4)
    run("run", *job).ok()
    assert tiny.resumes(tmp_path / "run") == [3]
