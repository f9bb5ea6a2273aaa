"""GRPO and on-policy distillation on prompts with pictures."""

import json
import zlib

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from determined_llm.rendering.example import Example, Media
from determined_llm.training.rollouts.scored import ScoredStep, ScoredTrajectory
from tests.support import faults, tiny, vision
from tests.tasks.test_infer import read

LONG = [pytest.mark.slow, pytest.mark.long]
CODE = '''
import json
import os
import zlib


def by_picture(prompts, completion_ids, images, **columns):
    """It depends on both the answer and the pixels, and notes what it was given."""
    sums = [zlib.crc32(image.tobytes()) for image in images[0]]
    with open(f"seen{os.environ.get('RANK', 0)}.jsonl", "a") as log:
        print(json.dumps({"prompt": prompts[0], "sums": sums, "ids": completion_ids}), file=log)
    return [(sum(ids) + sum(sums)) % 7 for ids in completion_ids]


class Looker:
    def reset(self, images=(), **row):
        return f" {[image.size for image in images or ()]}"

    def respond(self, reply):
        return "again"

    def count(self, text: str) -> int:
        """Count.

        Args:
            text: It.
        """
        return len(text)
'''


def job_for(folder, name, rows, steps=4):
    (folder / "own.py").write_text(CODE)
    data = {"train": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "validation": False}
    return [
        f"model={vision.save(folder / 'base', name)}",
        f"data={json.dumps(data | {'cache': str(folder / 'cache')})}",
        "global_batch_size=3",
        "samples=0",
        f"training={{max_steps: {steps}, learning_rate: 1.0e-3, logging_steps: 1, save_steps: 1}}",
    ]


def grpo(**settings):
    settings = {"num_generations": 3, "max_completion_length": 5} | settings
    return ["task=grpo", f"grpo={json.dumps(settings)}", "rewards.own.function=own.py:by_picture"]


@pytest.fixture
def run_job(run, tmp_path):
    """Run a job whose searcher needs no validation."""
    return lambda name, *job, **options: run(name, *job, "searcher.metric=loss", **options)


def logits_along(model, inputs, answer):
    """Return the logits of the model's plain pass, from which each token of an answer is drawn."""
    added = torch.tensor([answer[:-1]], dtype=torch.long)
    longer = {
        "input_ids": torch.cat([inputs["input_ids"], added], 1),
        "mm_token_type_ids": torch.cat([inputs["mm_token_type_ids"], added * 0], 1),
        "attention_mask": None,
    }
    return model(**(dict(inputs) | longer)).logits[0, -len(answer) :]


@pytest.mark.slow
def test_answers_are_sampled_rewarded_and_scored_with_their_pictures(run_job, tmp_path):
    seeds = (0, 4)
    rows = [{"prompt": "what", "image": vision.write_picture(tmp_path, s).name} for s in seeds]
    job = job_for(tmp_path, "qwen3_vl", [*rows, {"prompt": "what"}], steps=1)
    run_job("run", *job, *grpo()).ok()
    assert tiny.paths(tmp_path / "run")["decoding_pictures"] == "paged"

    drawn = {zlib.crc32(vision.picture(seed).tobytes()): vision.picture(seed) for seed in seeds}
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    processor = AutoProcessor.from_pretrained(tmp_path / "base")
    seen = read(tmp_path / "seen0.jsonl")
    assert sorted(group["sums"] for group in seen) == sorted([[], *([each] for each in drawn)])
    model.model.visual.requires_grad_(False)
    entropies = []
    loss = 0
    for group in seen:
        pictures = [drawn[each] for each in group["sums"]]
        assert group["prompt"] == "what"
        inputs = vision.plain_inputs(processor, [vision.user_turn("what", len(pictures))], pictures)
        rewards = torch.tensor([(sum(ids) + sum(group["sums"])) % 7.0 for ids in group["ids"]])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for ids, advantage in zip(group["ids"], advantages, strict=True):
            policy = torch.distributions.Categorical(logits=logits_along(model, inputs, ids))
            entropies += policy.entropy().tolist()
            loss -= advantage * policy.log_prob(torch.tensor(ids)).sum()
    ((_, entropy),) = tiny.curve(tmp_path / "run", name="entropy")
    assert entropy == pytest.approx(sum(entropies) / len(entropies), abs=1e-4)
    (loss / len(entropies)).backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    ((_, norm),) = tiny.curve(tmp_path / "run", name="grad_norm")
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(gradients)), rel=1e-4)
    (shown,) = json.loads((tmp_path / "run/rollouts.json").read_text())
    assert ("thumbnails" in shown) == ("<image>" in shown["prompt"])


CASES = [
    pytest.param("gemma3", ["lora.r=4"], marks=pytest.mark.slow),
    pytest.param("qwen2_5_vl", ["images.train=all", "training.fsdp=true"], marks=LONG),
    pytest.param("qwen3_vl", ["agent={environment: 'own.py:Looker', max_turns: 2}"], marks=LONG),
]


@pytest.mark.parametrize(("name", "variant"), CASES, ids=str)
def test_grpo_resumes_inside_a_round_and_is_the_same_on_two_ranks(run_job, tmp_path, name, variant):
    job = job_for(tmp_path, name, vision.rows(tmp_path, 6))
    has_agent = "agent" in variant[0]
    job += grpo(num_iterations=2, max_completion_length=40 if has_agent else 5)
    job += variant
    run_job("two", *job, slots=2).ok()
    job = [word for word in job if "fsdp" not in word]
    run_job("unbroken", *job).ok()
    run_job("run", *job, fault=faults.pause_at(3)).ok()
    run_job("run", *job).ok()
    assert tiny.resumes(tmp_path / "run") == [3]
    tiny.assert_same_weights(tmp_path / "run/model", tmp_path / "unbroken/model")
    for metric in ("reward", "grad_norm"):
        one, two = (dict(tiny.curve(tmp_path / each, name=metric)) for each in ("run", "two"))
        assert one == pytest.approx(two, rel=1e-3)


def test_a_stored_episode_keeps_the_places_of_its_pictures():
    prompt = Example.of_prompt(range(9))._replace(media=(Media("a.png", "cat", 2, 5),))
    with_tools = Example.of_prompt(range(30))._replace(media=(prompt.media[0].moved(11),))
    with_tools.labels[-2:] = 7
    step = ScoredStep([ScoredTrajectory(0, [with_tools], 1.0, False)], {})
    (restored,) = ScoredStep.restored(step.stored([prompt]), [prompt]).trajectories
    assert restored.examples[0].media == with_tools.media


@pytest.mark.slow
@pytest.mark.long
def test_a_student_that_is_its_teacher_has_nothing_to_learn(run_job, tmp_path):
    """If either of the two lost a picture, they would disagree."""
    job = job_for(tmp_path, "qwen3_vl", vision.rows(tmp_path, 3), steps=1)
    job += ["task=distill", "distill={on_policy: true, max_completion_length: 5}"]
    blind = vision.model("qwen3_vl")
    torch.nn.init.zeros_(blind.model.visual.merger.linear_fc2.weight)
    blind.save_pretrained(tmp_path / "blind")
    vision.processor("qwen3_vl").save_pretrained(tmp_path / "blind")
    losses = {}
    for teacher in ("base", "blind"):
        run_job(f"from_{teacher}", *job, f"teacher={tmp_path / teacher}").ok()
        ((_, losses[teacher]),) = tiny.curve(tmp_path / f"from_{teacher}")
    assert losses["base"] < 1e-6 < 1e-2 < losses["blind"]
