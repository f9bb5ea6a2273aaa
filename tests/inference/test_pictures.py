"""The local engine on rows with pictures. The reference is each family's own `generate`."""

import contextlib
import functools
import json
import types

import pytest
import torch
from transformers import AutoProcessor

from determined_llm.config.images import Images
from determined_llm.config.inference import Generation
from determined_llm.config.model import ModelConfig
from determined_llm.data.pictures.files import picture_at
from determined_llm.forward.vision import vision_of
from determined_llm.inference import engines
from determined_llm.inference.engines.local import pictures, probe
from determined_llm.inference.engines.local.decoders import PagedDecoder
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.inference.requests import CacheHold, Request
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.rendering.example import Example
from determined_llm.rendering.pictures import MARKER
from determined_llm.rendering.records import Chat
from tests.inference.cuda_standins import Graph, as_on_a_gpu
from tests.support import tiny, vision

DEVICES = {"cpu": contextlib.nullcontext, "gpu": as_on_a_gpu}
# Each number is a picture's seed, which also decides its size.
PROMPTS = [
    (0, "what is this"),
    ("the lamp is late",),
    (1, "what is this"),
    (0, "what is the order"),
    ("compare ", 2, " with ", 3, " please"),
    (0, "what is this"),
    ("my box", 1),
    (4, "what is this"),
]


class Opened:
    """A model as a job loads it, with the processor that plain transformers loads."""

    def __init__(self, name, folder, images=None):
        self.folder = folder
        self.spec = ModelSpec.of(ModelConfig(name=str(name)), images=images)
        self.processor = AutoProcessor.from_pretrained(name, **(images.processor if images else {}))
        self.reload()

    def reload(self):
        self.model = self.spec.for_inference(torch.float32, CPU, merge=True)
        return self

    def engine(self, batch_size=5):
        return Scheduler(self.model, self.spec, batch_size, memory_share=1.0)

    def chat(self, prompt):
        seeds = [part for part in prompt if isinstance(part, int)]
        turn = {
            "role": "user",
            "content": "".join(p if isinstance(p, str) else MARKER for p in prompt),
        }
        files = [str(vision.write_picture(self.folder, seed)) for seed in seeds]
        return Chat(
            [turn | {"pictures": [picture_at(file, "") for file in files]} if seeds else turn]
        )

    def plain_inputs(self, prompt):
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in prompt
        ]
        drawn = [vision.picture(part) for part in prompt if isinstance(part, int)]
        return vision.plain_inputs(self.processor, [{"role": "user", "content": parts}], drawn)

    def generated(self, prompt, most, ends):
        """Return the tokens of transformers' greedy `generate`, and their log-probability."""
        inputs = self.plain_inputs(prompt)
        output = self.model.generate(
            **inputs,
            max_new_tokens=most,
            do_sample=False,
            eos_token_id=ends,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        logprobs = torch.cat(output.logits).log_softmax(1)
        return tokens, float(logprobs[range(len(tokens)), tokens].sum())

    def plain_logprob(self, prompt, following, count):
        """Return the log-probability of the last `count` of the tokens that follow a prompt."""
        inputs = dict(self.plain_inputs(prompt))
        added = torch.tensor([following])
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], added * (name == "input_ids")], 1)
        del inputs["attention_mask"]
        with torch.no_grad():
            logprobs = self.model(**inputs).logits[0, -count - 1 : -1].log_softmax(1)
        return float(logprobs[range(count), following[-count:]].sum())

    def assert_is_generate(self, engine, prompts, lengths=(6, 3, 9)):
        requests = []
        for number, prompt in enumerate(prompts):
            settings = Generation(max_new_tokens=lengths[number % len(lengths)], logprobs=True)
            requests.append(Request(number, self.chat(prompt), settings))
        answers = engines.answer_all(engine, requests)
        ends = sorted({self.spec.tokenizer.eos_token_id, *self.spec.renderer().end_tokens()})
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens, logprob = self.generated(prompt, answer.request.settings.max_new_tokens, ends)
            assert answer.first.tokens == tokens, (prompt, answer.error)
            assert answer.first.logprob == pytest.approx(logprob, abs=2e-4)
        return answers


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Return a family's tiny model, with new weights for each test."""

    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        return Opened(vision.save(folder / "model", name), folder)

    return lambda name: saved(name).reload()


@pytest.fixture
def passes(monkeypatch):
    """For each pass of the paged decoder, its decoding rows and the new tokens of each prefill."""
    seen = []
    original = PagedDecoder.logits

    def logits(self, decoding, prefilling):
        new = [len(row.tokens) - row.cached for row in prefilling]
        seen.append(types.SimpleNamespace(decoding=len(decoding), new=new))
        return original(self, decoding, prefilling)

    monkeypatch.setattr(PagedDecoder, "logits", logits)
    return seen


def proved(engine, passes):
    """Run the probe with a picture now, so that a test sees only its own passes."""
    assert engine._abilities.batches_pictures, engine.optimizations
    passes.clear()
    return engine


@pytest.mark.parametrize(
    "name",
    [*tiny.slow_except(["qwen3_vl"], vision.FAMILIES), *tiny.long_except([], vision.RELATIVES)],
)
def test_each_family_decodes_pictures_in_batches(opened, passes, name):
    family = opened(name)
    engine = proved(family.engine(), passes)
    runs_before = vision_of(family.model).tower_runs
    answers = family.assert_is_generate(engine, PROMPTS)
    assert engine.optimizations["decoding_pictures"] == ("paged", None)
    assert any(each.decoding and each.new for each in passes)
    assert vision_of(family.model).tower_runs - runs_before == 5
    # These two rows differ only in the pixels of their pictures.
    assert answers[0].prompt_tokens == answers[7].prompt_tokens
    assert answers[0].first.tokens[:3] != answers[7].first.tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen2_5_vl", "qwen3_5"])
def test_through_the_flash_kernel_and_graphs(opened, name):
    family = opened(name)
    with as_on_a_gpu():
        engine = family.engine()
        family.assert_is_generate(engine, PROMPTS)
    taken = {path: value for path, (value, _) in engine.optimizations.items()}
    assert (taken["decoding_pictures"], taken["decoding_attention"]) == ("paged", "flash")
    assert taken["decoding_graphs"] and Graph.replays > 8


def test_tokens_are_shared_only_as_far_as_their_pictures_are_equal(opened, passes):
    family = opened("gemma3")
    prompts = [("the box ", 0, "is late"), ("the box ", 0, "is broken"), ("the box ", 4, "is late")]
    engine = proved(family.engine(), passes)
    family.assert_is_generate(engine, [*prompts, prompts[0]], lengths=[2])
    example = family.spec.renderer().prompt(family.chat(prompts[0]))
    (picture,) = example.media
    length = len(example.input_ids)
    whole, same_picture, other_picture, twin = passes[0].new
    assert (whole, other_picture, twin) == (length, length - picture.start, 0)
    assert same_picture < length - picture.end


@pytest.mark.slow
def test_a_shared_prefix_never_ends_inside_a_picture(opened):
    family = opened("gemma3")
    whole = family.spec.renderer().prompt(family.chat((0, "what")))
    (picture,) = whole.media
    end = picture.end - 1  # The prompt ends with the last token that sees the whole picture.
    prompt = Example.of_prompt(whole.input_ids[:end])._replace(media=(picture._replace(end=end),))
    settings = Generation(max_new_tokens=3, logprobs=True)
    requests = [Request(0, prompt, settings), Request(1, whole, settings)]
    engine = family.engine()
    together = engines.answer_all(engine, requests)
    (alone,) = engines.answer_all(engine, requests[1:])
    assert together[1].first.logprob == pytest.approx(alone.first.logprob, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_choices_are_scored_after_the_picture(opened, name):
    family = opened(name)
    choices = ("red", "green box", "green tent")
    settings = Generation(choices=list(choices))
    prompts = [(0, "which"), ("which",), (4, "which"), (1, " or ", 2)]
    requests = [Request(n, family.chat(prompt), settings) for n, prompt in enumerate(prompts)]
    engine = family.engine()
    answers = engines.answer_all(engine, requests)
    assert engine.optimizations["choices"] == ("in one pass", None)
    spelled = family.spec.renderer().choice_tokens(choices)
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs = torch.tensor([family.plain_logprob(prompt, each, len(each)) for each in spelled])
        found = torch.tensor(list(answer.first.probabilities.values())).log()
        torch.testing.assert_close(found, logprobs.log_softmax(0), atol=1e-3, rtol=0)


def test_a_schema_is_followed_after_the_picture(opened):
    family = opened("qwen3_vl")
    schema = {"enum": ["red box", "green tent"]}
    settings = Generation(json_schema=schema, logprobs=True)
    prompts = [(0, "which"), (4, "which"), ("which",)]
    requests = [Request(n, family.chat(prompt), settings) for n, prompt in enumerate(prompts)]
    answers = engines.answer_all(family.engine(), requests)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert json.loads(answer.first.text) in schema["enum"]
        tokens = answer.first.tokens
        expected = family.plain_logprob(prompt, tokens, len(tokens))
        assert answer.first.logprob == pytest.approx(expected, abs=2e-4)
    assert abs(answers[0].first.logprob - answers[1].first.logprob) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), [("gemma3", "cpu"), ("qwen3_5", "gpu")])
def test_a_later_turn_goes_on_after_its_picture(opened, passes, name, device):
    family = opened(name)
    prompts = [(0, "what"), (4, "what")]
    settings = Generation(max_new_tokens=3, logprobs=True)
    hold = CacheHold()  # Under one hold, only their pictures tell the two rows apart.
    with DEVICES[device]():
        engine = proved(family.engine(), passes)
        firsts = [family.spec.renderer().prompt(family.chat(prompt)) for prompt in prompts]
        requests = [Request(0, first, settings, hold=hold) for first in firsts]
        histories = [
            [*answer.first.tokens, 7, 8] for answer in engines.answer_all(engine, requests)
        ]
        passes.clear()
        for prompt, first, history in zip(prompts, firsts, histories, strict=True):
            later = Example.of_prompt([*first.input_ids, *history])._replace(media=first.media)
            (answer,) = engines.answer_all(engine, [Request(1, later, settings, hold=hold)])
            tokens = answer.first.tokens
            expected = family.plain_logprob(prompt, history + tokens, len(tokens))
            assert answer.first.logprob == pytest.approx(expected, abs=2e-4)
    assert max(count for each in passes for count in each.new) <= 3


@pytest.mark.slow
def test_rows_are_recomputed_with_their_pictures_after_running_out_of_memory(opened, monkeypatch):
    family = opened("qwen3_vl")
    engine = proved(family.engine(8), [])
    original = PagedDecoder.logits
    calls = []

    def logits(self, decoding, prefilling):
        calls.append(len(decoding))
        if len(calls) == 3:
            torch.empty(2**60, dtype=torch.uint8)
        return original(self, decoding, prefilling)

    monkeypatch.setattr(PagedDecoder, "logits", logits)
    family.assert_is_generate(engine, PROMPTS)
    assert calls[2] > 4 and calls[3] == 0


@pytest.mark.slow
def test_a_sampled_placeholder_is_text_beside_a_picture(opened):
    family = opened("qwen3_vl")
    token = family.spec.pictures.token_id

    def favour(_, __, logits):
        logits[..., token] += 5

    family.model.get_output_embeddings().register_forward_hook(favour)
    answers = family.assert_is_generate(family.engine(2), PROMPTS[:5])
    assert all(token in answer.first.tokens[:-1] for answer in answers)


@pytest.mark.slow
def test_a_picture_that_vanishes_fails_only_its_row(opened):
    family = opened("llava")
    settings = Generation(max_new_tokens=4)
    requests = [Request(n, family.chat((n, "what")), settings) for n in range(4)]
    expected = [answer.first.tokens for answer in engines.answer_all(family.engine(3), requests)]
    (family.folder / "picture1.png").unlink()
    answers = engines.answer_all(family.reload().engine(3), requests)
    error = answers.pop(1).error
    assert error.startswith("row 2: ") and "picture1.png" in error
    assert [answer.first.tokens for answer in answers] == expected[:1] + expected[2:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_the_probe_sees_a_fault_and_rows_then_go_alone(opened, monkeypatch, name):
    monkeypatch.setattr(probe, "layers_seeing_pictures", lambda *_: set())
    original = pictures._uncached_tokens

    def without_offset(tower, row):
        tokens = original(tower, row)
        row.rotary_offset = 0
        return tokens

    monkeypatch.setattr(pictures, "_uncached_tokens", without_offset)
    family = opened(name)
    engine = family.engine()
    family.assert_is_generate(engine, PROMPTS[:5])
    taken, reason = engine.optimizations["decoding_pictures"]
    assert taken == "row by row" and "logits differ" in reason


@pytest.mark.slow
def test_text_that_goes_alone_has_no_offset_from_an_earlier_picture(opened, monkeypatch):
    monkeypatch.setattr(probe, "_prove_decoding", lambda *_: 1 / 0)
    family = opened("qwen2_5_vl")
    engine = family.engine()
    family.assert_is_generate(engine, PROMPTS[:3])
    assert engine.optimizations["decoding"].taken == "row by row"


@pytest.mark.slow
@pytest.mark.long
def test_smolvlms_published_weights(tmp_path):
    images = Images(processor={"do_image_splitting": False})
    family = Opened("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path, images)
    question = "Which colour fills most of this picture?"
    prompts = [(0, question), ("Name a fruit.",), (1, question), ("Compare ", 0, " with ", 1)]
    engine = family.engine()
    answers = family.assert_is_generate(engine, prompts, lengths=[8])
    assert engine.optimizations["decoding_pictures"] == ("paged", None)
    # These two rows differ only in their picture.
    assert answers[0].first.logprob != pytest.approx(answers[2].first.logprob, abs=1e-3)
