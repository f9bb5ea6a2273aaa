"""Pictures on their way to a server: only pixels go, and a server that drops them is refused."""

import base64
import contextlib
import io
import json
import sys

import pytest
from PIL import Image

from determined_llm.config.data import Source
from determined_llm.config.engines import EngineConfig
from determined_llm.config.images import Images
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.inference import engines
from determined_llm.inference.answering import open_input
from determined_llm.inference.engines.wire import picture_parts_in
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.settings import completed
from determined_llm.plan import Hardware, make_plan
from determined_llm.utils.errors import UserError
from tests.inference.test_real_vllm import PROGRAM, WITHOUT_A_GPU
from tests.inference.test_server import reply
from tests.inference.test_vllm import STANDIN, assert_none_is_left, requests_to_vllm, starts
from tests.runtime.servers import serving
from tests.support import tiny, vision
from tests.support.processes import detllm
from tests.tasks.test_infer import read


def image_of(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])))


def images_in(body):
    parts = [part for message in body["messages"] for part in picture_parts_in(message)]
    return [image_of(part["image_url"]["url"]) for part in parts]


def seeing(body, counts_tokens=True):
    """Answer with the size and the first pixel of each picture, as a model that sees them."""
    images = images_in(body)
    text = repr([(image.size, image.getpixel((0, 0))) for image in images])
    usage = {"prompt_tokens": 9 + 64 * len(images)} if counts_tokens else {}
    return reply(text, usage=usage, sent=body)


def answers(tmp_path, rows, respond, *identify, after_reading=None, **images):
    """Return the answers of a server whose `respond` takes a request's JSON."""
    source = Source(path=str(tiny.write_jsonl(tmp_path / "in.jsonl", rows)))
    with serving(lambda request: respond(json.loads(request.body or "{}")), *identify) as url:
        engine = EngineConfig(name="server", url=f"{url}/v1", retries=0)
        served = ModelConfig(name="served")
        job = Job(task="infer", model=served, engine=engine, input=source, images=Images(**images))
        model = InferenceModel(make_plan(completed(job, None), Hardware.detect(1)), None, served)
        requests = list(open_input(model).requests(lambda _: True))
        if after_reading:
            after_reading()
        with contextlib.closing(engines.open_engine(model)) as opened:
            return engines.answer_all(opened, requests)


def batch_row(*parts):
    messages = [{"role": "user", "content": [{"type": "text", "text": "what"}, *parts]}]
    return {"custom_id": "a", "body": {"messages": messages, "presence_penalty": 1}}


def test_a_server_gets_scaled_pixels_in_their_places_and_nothing_else(tmp_path):
    large = vision.write_picture(tmp_path, 0, (200, 100))
    small = vision.write_picture(tmp_path, 1, (10, 20))
    (tmp_path / "secret.png").write_text("a password")
    inline = f"data:image/png;base64,{base64.b64encode(large.read_bytes()).decode()}"
    rows = [
        {"prompt": "is <image> like <image>?", "images": [large.name, small.name]},
        batch_row({"type": "image_url", "image_url": {"url": inline, "detail": "low"}}),
        batch_row({"type": "image", "path": small.name}),
        batch_row({"type": "image_url", "image_url": {"url": "http://pictures.invalid/a.png"}}),
        batch_row({"type": "image_url", "image_url": {"url": f"file://{tmp_path}/secret.png"}}),
        {"prompt": "what", "image": "secret.png"},
    ]
    sent = []
    found = answers(tmp_path, rows, lambda body: sent.append(body) or seeing(body), max_pixels=800)
    two, inside, by_path = (answer.server_reply.body["sent"] for answer in found[:3])
    texts = [part.get("text") for part in two["messages"][0]["content"]]
    assert texts == ["is ", None, " like ", None, "?"]
    assert [image.size for image in images_in(two)] == [(40, 20), (10, 20)]
    assert images_in(by_path)[0].tobytes() == Image.open(small).tobytes()
    assert images_in(inside)[0].size == (40, 20) and inside["presence_penalty"] == 1
    assert inside["messages"][0]["content"][1]["image_url"]["detail"] == "low"
    assert "URL" in found[3].error and all("is not a JPEG" in each.error for each in found[4:])
    assert len(sent) == 3 + 2  # The probe has a request with a picture, and one without.
    assert ".png" not in json.dumps(sent)


def test_a_picture_that_cannot_be_sent_fails_only_its_row(tmp_path):
    files = [vision.write_picture(tmp_path, seed) for seed in (0, 1)]
    rows = [{"prompt": "what", "image": file.name} for file in files]
    rows.append(batch_row() | {"image": files[0].name})
    sent, gone, beside = answers(tmp_path, rows, seeing, after_reading=files[1].unlink)
    assert sent.first.text == repr([(vision.SIZES[0], vision.picture(0).getpixel((0, 0)))])
    assert gone.error.startswith("row 2: ") and "picture1.png is not there" in gone.error
    assert "would not see the picture in `image`" in beside.error


def test_a_server_that_would_drop_pictures_is_refused(tmp_path):
    rows = [{"prompt": "what", "image": vision.write_picture(tmp_path, 0).name}]
    assert not answers(tmp_path, rows, lambda body: seeing(body, counts_tokens=False))[0].error
    for usage in ({"prompt_tokens": 9}, {}):
        with pytest.raises(UserError, match=r"engine\.url: row 1 has a picture.* ignores pictures"):
            answers(tmp_path, rows, lambda body, usage=usage: reply("A cat.", usage=usage))
    with pytest.raises(UserError, match="not a multimodal model"):
        answers(tmp_path, rows, lambda body: (400, {"error": "not a multimodal model"}))
    with pytest.raises(UserError, match=r"images\.processor: the server"):
        answers(tmp_path, rows, seeing, processor={"do_image_splitting": False})

    def as_llama_cpp(request):
        return 200, {"data": [{"id": "served", "owned_by": "llamacpp"}]}

    with pytest.raises(UserError, match="--mmproj"):
        answers(tmp_path, rows, lambda _: (200, {"modalities": {"vision": False}}), as_llama_cpp)


def test_ollama_gets_pictures_in_its_own_form(tmp_path):
    names = [vision.write_picture(tmp_path, seed).name for seed in (0, 1)]
    prompts = ["what", "is <image> like <image>?", "what is [img]"]
    rows = [{"prompt": prompt, "images": names} for prompt in prompts]
    sent = {}

    def ask(*capabilities):
        def respond(body):
            if "options" not in body:
                return 200, {"modelfile": "", "capabilities": capabilities}
            (message,) = body["messages"]
            sent[message["content"]] = [image_of(each).size for each in message["images"]]
            return 200, {"model": "m", "done": True, "done_reason": "stop", "message": message}

        listing = {"version": "0.24.0", "data": [{"id": "served:latest"}]}
        return answers(tmp_path, rows, respond, lambda request: (200, listing))

    assert "Reword it" in ask("completion", "vision")[2].error
    sizes = list(vision.SIZES[:2])
    assert sent == {"what": sizes, "is [img] like [img]?": sizes}
    with pytest.raises(UserError, match="no vision tower"):
        ask("completion")


LIMITED = "images.max_pixels=1200"


def infer_with_vllm(tmp_path, name, env, *overrides):
    """Run `infer` on a row of text and two with pictures."""
    model = vision.save(tmp_path / "model", name)
    names = [vision.write_picture(tmp_path, seed).name for seed in (0, 3)]
    rows = [{"prompt": "my lamp"}, {"prompt": "what", "images": names}]
    rows.append({"prompt": "the <image> box", "image": names[0]})
    engine = {"name": "vllm", "command": f"{sys.executable} {STANDIN}", "batch_size": 1}
    settings = (f"engine={json.dumps(engine)}", "generation.logprobs=true", *overrides)
    return detllm(
        *("infer", "--model", model, "--output", "out.jsonl", "--max-new-tokens", 4),
        *("--input", tiny.write_jsonl(tmp_path / "in.jsonl", rows)),
        *(word for setting in settings for word in ("--config", setting)),
        cwd=tmp_path,
        env=env | {"STARTS": str(tmp_path / "starts"), "REPLY": "box<|im_end|>"},
    )


def through_vllm(tmp_path, name, env, setting=LIMITED):
    infer_with_vllm(tmp_path, name, env, setting).ok()
    assert_none_is_left(tmp_path)
    return read(tmp_path / "out.jsonl")


@pytest.mark.slow
def test_vllm_gets_our_text_and_is_held_to_our_tokens(tmp_path):
    text, *with_pictures = through_vllm(tmp_path, "qwen3_vl", {})
    assert text["completion"] == "box"
    # The stand-in has no processor, and so leaves each picture a single token.
    assert all("other tokens than training" in row["error"] for row in with_pictures)
    body = requests_to_vllm(tmp_path)[1]["body"]
    own = vision.processor("qwen3_vl")
    expected = own.apply_chat_template([vision.user_turn("what", 2)], add_generation_prompt=True)
    assert body["chat_template_kwargs"] == {"detllm_prompt": expected}
    # Qwen's processor applies `max_pixels` itself, as it does in training.
    assert [image.size for image in images_in(body)] == [(48, 32), (64, 48)]
    assert "mm_processor_kwargs" not in body  # vLLM refuses it in a request.
    arguments = starts(tmp_path)[0]["arguments"]
    settings = json.loads(arguments[arguments.index("--mm-processor-kwargs") + 1])
    assert settings == {"size": {"shortest_edge": 256, "longest_edge": 1200}}


@pytest.mark.slow
def test_vllms_own_flag_may_not_replace_our_settings_for_pictures(tmp_path):
    flag = "engine.arguments=[--mm-processor-kwargs.do_resize=false]"
    refused = infer_with_vllm(tmp_path, "qwen3_vl", {}, LIMITED, flag)
    refused.refused("Move its values to `images.processor`")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not PROGRAM, reason="DETLLM_VLLM does not name vLLM's program")
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("qwen2_5_vl", LIMITED),
        ("qwen3_vl", LIMITED),
        ("idefics3", "images.processor={do_image_splitting: false}"),
        ("idefics3", LIMITED),
        ("llava", LIMITED),
        ("mistral3", LIMITED),
        ("qwen3_5", LIMITED),
    ],  # vLLM needs tokens that the tiny Gemma 3 lacks, and a setting that the tiny Gemma 4 lacks.
)
def test_the_real_vllm_makes_our_tokens_of_pictures(tmp_path, name, setting):
    rows = through_vllm(tmp_path, name, WITHOUT_A_GPU | {"FRONT_END": PROGRAM}, setting)
    assert [(row.get("error"), row.get("completion")) for row in rows] == [(None, "box")] * 3
    assert all(row["logprob"] < 0 for row in rows)
    lengths = [len(each["rendered"]["token_ids"]) for each in requests_to_vllm(tmp_path)]
    assert lengths == [row["prompt_tokens"] for row in rows] and lengths[1] > lengths[0]
