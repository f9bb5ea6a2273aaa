"""Passes with pictures, against each family's own plain pass on its own processor's outputs."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.config.images import Images
from determined_llm.config.model import ModelConfig
from determined_llm.data.pictures.files import picture_of
from determined_llm.forward import lookahead
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.feature_store import FeaturesOnDisk
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat, share_prefixes
from determined_llm.forward.heads import cross_entropy
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.picture_proof import prove_pictures
from determined_llm.forward.prefixes import shared_prefixes
from determined_llm.forward.vision import vision_of
from determined_llm.models import multimodal
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.pictures import MARKER, Picture
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError
from tests.forward.test_families import assert_same_loss_and_gradients
from tests.support import flash, tiny, vision

# The seeds of each chat's pictures, and its reply. The last two share a picture with the first.
CHATS = [
    ((0, 1), "the lamp is broken"),
    ((), "my box"),
    ((2,), "refund the tent please"),
    ((0, 1), "the order is late"),
    ((0, 3), "the lamp is broken"),
]


def reference_to(image):
    content = io.BytesIO()
    image.save(content, "png")
    return picture_of(content.getvalue(), "test")


class Family:
    """A model as we load it, an untouched copy, and chats in our form and in transformers'."""

    def __init__(self, name, chats=CHATS, images=None, **processor_options):
        self.spec = ModelSpec.of(ModelConfig(name=str(name)), images=images)
        self.model = self.spec.for_inference(torch.float32, CPU, merge=True).requires_grad_(True)
        multimodal.give_processor(self.model, None)  # It holds a lock, and cannot be copied.
        self.reference = copy.deepcopy(self.model)
        multimodal.give_processor(self.model, self.spec.pictures)
        self.examples = []
        self.inputs = []
        own = self.spec.pictures.loaded()
        for seeds, reply in chats:
            drawn = [vision.picture(seed) for seed in seeds]
            asked = {"role": "user", "content": MARKER * len(seeds) + "what is it"}
            if drawn:
                asked["pictures"] = [reference_to(image) for image in drawn]
            chat = Chat([asked, {"role": "assistant", "content": reply}])
            (example,) = self.spec.renderer().supervised(chat)
            answered = {"role": "assistant", "content": [{"type": "text", "text": reply}]}
            turns = [vision.user_turn("what is it", len(seeds)), answered]
            inputs = vision.plain_inputs(own, turns, drawn, False, **processor_options)
            length = len(example.input_ids)
            for key in inputs.keys() & vision.PER_TOKEN:
                inputs[key] = inputs[key][:, :length]
            assert inputs["input_ids"][0].tolist() == example.input_ids.tolist()
            self.examples.append(example)
            self.inputs.append(inputs | {"labels": torch.tensor(example.labels[None]).long()})

    def flat(self):
        self.verdict = make_flat(self.model, 512)
        forward = FlatForward(self.model, CPU)
        assert (self.verdict.reason, prove_pictures(forward)) == (None, None)
        return forward

    def assert_matches(self, forward, compare=assert_same_loss_and_gradients):
        counts = [int((example.labels[1:] != -100).sum()) for example in self.examples]
        own = [self.reference(**inputs, use_cache=False).loss for inputs in self.inputs]
        expected = sum(loss * count for loss, count in zip(own, counts, strict=True)) / sum(counts)
        total, _ = forward(self.examples, cross_entropy)
        models = (self.model, self.reference)
        compare((total / sum(counts), expected), models)
        for model in models:
            model.zero_grad()
        return own


@pytest.mark.parametrize(
    "name",
    [
        *tiny.slow_except(["gemma3", "qwen3_vl"], vision.FAMILIES),
        *tiny.long_except([], vision.RELATIVES),
    ],
)
def test_the_flat_pass_gives_the_models_own_results(tmp_path, name):
    family = Family(vision.save(tmp_path, name))
    forward = family.flat()
    own = family.assert_matches(forward)
    assert abs(own[0] - own[4]) > 1e-3  # These differ only in their second picture.

    assert share_prefixes(forward) is None
    family.assert_matches(forward)
    first, second = family.examples[0].media
    shortest, longest = sorted(len(part.input_ids) for part in forward.skipped)[-2:]
    assert first.end <= shortest <= second.start and second.end < longest


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.long_except(["gemma3", "qwen3_vl"], vision.FAMILIES))
def test_so_does_the_padded_pass_in_both_of_its_ways(tmp_path, name):
    family = Family(vision.save(tmp_path, name))
    longest = max(len(example.input_ids) for example in family.examples)
    forward = PaddedForward(family.model, CPU, shape=(6, longest + 3))
    family.assert_matches(forward)
    assert vision_of(family.model).tower_runs == 0  # The model's own pass ran its tower.
    assert prove_pictures(forward) is None
    family.assert_matches(forward)
    assert vision_of(family.model).tower_runs == 1 + 4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernel"), [("gemma4", "varlen"), ("qwen3_vl", "varlen")])
def test_with_a_gpus_kernel_and_checkpointed_blocks(tmp_path, name, kernel):
    family = Family(vision.save(tmp_path, name))
    forward = family.flat()
    with flash.on_cpu():
        used = choose_kernels(family.model, family.verdict.layers, [kernel], torch.float32)
        assert used == ([kernel], None) and share_prefixes(forward) is None
        family.model.activation_checkpointing_enable({"use_reentrant": False})
        family.model.train()
        family.assert_matches(forward)


def assert_same_by_norm(losses, models):
    """Hold the whole gradient to 1e-5. Among 170 million values, rounding moves a few by more."""
    torch.testing.assert_close(*losses, rtol=0, atol=1e-5)
    for loss in losses:
        loss.backward()
    ours, own = ([each.grad for each in m.parameters() if each.requires_grad] for m in models)
    errors = torch.stack([(first - second).norm() for first, second in zip(ours, own, strict=True)])
    sizes = torch.stack([gradient.norm() for gradient in own])
    assert errors.norm() <= 1e-5 * sizes.norm()
    assert (errors <= 1e-3 * sizes).all()  # No small weight hides behind the large ones.


@pytest.mark.slow
@pytest.mark.long
def test_smolvlms_published_weights():
    one_tile = {"do_image_splitting": False}
    chats = [((0,), "A red square."), ((), "Nothing."), ((1,), "Green boxes.")]
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    family = Family(name, chats, Images(processor=one_tile), **one_tile)
    for model in (family.model, family.reference):
        multimodal.freeze_towers(model, "projector", None)
    family.assert_matches(family.flat(), assert_same_by_norm)


def positions_of_text(_, example, __):
    return np.tile(np.arange(len(example.input_ids)), (4, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "place", "fault"),
    [
        ("gemma3", "picture_proof.see_whole_pictures", lambda _: None),
        ("qwen2_5_vl", "vision.Vision._positions", positions_of_text),
        ("qwen3_vl", "vision._decoder_inputs", lambda *_: {}),
    ],
    ids=["causal pictures", "one axis", "no features"],
)
def test_the_probe_sees_a_fault_and_the_fallback_is_right(
    tmp_path, monkeypatch, name, place, fault
):
    family = Family(vision.save(tmp_path, name))
    monkeypatch.setattr(f"determined_llm.forward.{place}", fault)
    assert make_flat(family.model, 512).reason is None
    forward = FlatForward(family.model, CPU)
    assert "its logits differ" in prove_pictures(forward)
    assert vision_of(family.model).places_features == (name == "gemma3")
    family.assert_matches(forward)


@pytest.mark.slow
def test_a_model_that_fails_in_every_way_is_refused(tmp_path, monkeypatch):
    family = Family(vision.save(tmp_path, "gemma3"), chats=[])
    monkeypatch.setattr("determined_llm.forward.vision.Vision.token_types", lambda *_: {})
    with pytest.raises(UserError, match="cannot be given pictures here"):
        prove_pictures(PaddedForward(family.model, CPU))


@pytest.mark.slow
def test_a_model_whose_text_sees_later_tokens_is_refused(tmp_path):
    family = Family(vision.save(tmp_path, "llava"), chats=[])
    for layer in family.model.get_decoder().layers:
        layer.self_attn.is_causal = False
    family.model.config.text_config.is_causal = False
    with pytest.raises(UserError, match=r"cannot be given pictures here.* its logits differ"):
        prove_pictures(PaddedForward(family.model, CPU))


@pytest.mark.slow
@pytest.mark.parametrize("train", ["none", "projector"])
def test_a_weight_beside_the_tower_learns_only_with_the_projector(tmp_path, train):
    """It goes into the features, so kept ones would go stale if it learned."""
    family = Family(vision.save(tmp_path, "llava_next"), chats=CHATS[2:3])
    for model in (family.model, family.reference):
        multimodal.freeze_towers(model, train, None)
        if train == "none":
            multimodal.freeze_holders(model)
    newline = family.model.model.image_newline
    assert newline.requires_grad == (train == "projector")
    assert any(weight is newline for weight in vision_of(family.model).weights())
    family.assert_matches(family.flat())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl"])
def test_a_sampled_placeholder_is_text_as_in_generation(tmp_path, name):
    family = Family(vision.save(tmp_path, name), chats=CHATS[2:3])
    (example,) = family.examples
    (inputs,) = family.inputs
    sampled = [family.spec.pictures.token_id] * 2 + [7]
    prompt_length = len(example.input_ids)
    del inputs["labels"]
    script = iter(sampled)
    output = family.reference.generate(
        **inputs,
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda *_: [next(script)],
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = -torch.cat(output.logits).log_softmax(1)[range(3), sampled].sum()
    ids = output.sequences[0].numpy()
    labels = np.where(np.arange(len(ids)) < prompt_length, -100, ids)
    total, _ = family.flat()([example._replace(input_ids=ids, labels=labels)], cross_entropy)
    torch.testing.assert_close(total, expected, rtol=1e-5, atol=1e-5)


def test_a_frozen_tower_runs_once_and_kept_features_are_the_same(tmp_path):
    family = Family(vision.save(tmp_path / "model", "qwen3_vl"))
    multimodal.freeze_towers(family.model, "none", None)
    calls = []
    family.model.model.visual.merger.register_forward_hook(lambda *_: calls.append(1))
    forward = family.flat()
    assert len(calls) == 1  # All passes of the probe share it.
    vision_of(family.model).store = FeaturesOnDisk(tmp_path, "tower")
    fresh, _ = forward(family.examples, cross_entropy)
    kept, _ = forward(family.examples, cross_entropy)
    assert len(calls) == 1 + 4 and kept == fresh

    damaged, *_ = (tmp_path / "features").iterdir()
    content = bytearray(damaged.read_bytes())
    content[-1] ^= 1
    damaged.write_bytes(content)
    mended, _ = forward(family.examples, cross_entropy)
    assert len(calls) == 1 + 5 and mended == fresh


def test_the_features_on_disk_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("DETLLM_CACHE_GB", "0.00005")
    store = FeaturesOnDisk(tmp_path, "tower")
    pictures = [Picture(f"{number:032x}", 1, 1) for number in range(30)]
    for picture in pictures:
        store.put(picture, {"features": torch.zeros(1000)})
    assert 40_000 < sum(path.stat().st_size for path in tmp_path.glob("features/*")) <= 50_000
    assert store.holds(pictures[-1]) and not store.holds(pictures[0])
    assert not FeaturesOnDisk(tmp_path, "another tower").holds(pictures[-1])

    (tmp_path / "file").touch()
    unwritable = FeaturesOnDisk(tmp_path / "file", "tower")
    unwritable.put(pictures[0], {"features": torch.zeros(1)})
    assert unwritable.get(pictures[0]) is None


def test_pictures_are_decoded_ahead_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(lookahead, "_MAX_BYTES", 5 * 400)
    threads = {}

    def load(picture):
        threads[picture] = threading.current_thread()
        if picture.width == 13:
            raise UserError("broken")
        return {"pixel_values": torch.full([100], float(picture.width))}

    pictures = [Picture(str(number), number, 1) for number in range(40)]
    ahead = lookahead.Lookahead(load)
    ahead.expect(pictures)
    for number, picture in enumerate(pictures):
        if number == 13:
            with pytest.raises(UserError, match="broken"):
                ahead.take(picture)
            continue
        assert ahead.take(picture)["pixel_values"][0] == number
        assert len(threads) <= number + 1 + 5
    assert threading.main_thread() not in threads.values()


@given(st.lists(st.lists(st.sampled_from("tuABC"), min_size=1, max_size=5), min_size=2, max_size=6))
def test_a_shared_prefix_has_the_same_pictures_and_none_is_missed(rows):
    """A capital is a picture of 8 placeholders, and another letter is 8 tokens of text."""
    examples = []
    for row in rows:
        ids = np.repeat([0 if part.isupper() else ord(part) for part in row], 8)
        ids = np.append(ids, 1)
        media = [Media("", part, 8 * n, 8 * n + 8) for n, part in enumerate(row) if part.isupper()]
        examples.append(Example(ids, ids, media=tuple(media)))
    prefixes = shared_prefixes(examples)
    for sequence, source, length in prefixes:
        assert length % 8 == 0 and rows[sequence][: length // 8] == rows[source][: length // 8]
    distinct = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    repeated = 8 * (sum(map(len, rows)) - len(distinct))
    assert sum(prefix.length for prefix in prefixes) == repeated
