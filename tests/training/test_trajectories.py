"""GRPO on trajectories of several turns, and on those that a checkpoint holds."""

import dataclasses
import json
import types

import numpy as np
import pytest
import torch

from determined_llm.rendering.example import Example
from determined_llm.training.rollouts.sampler import RolloutSampler
from tests.support import faults, tiny
from tests.training.test_methods import job_for
from tests.training.test_post_training import Ours, moved, new_model, script_rollouts, scripted

REWARDS = {"given": {"metric": "exact_match"}}
FIRST, ASKED, SECOND = [11, 12, 13, 1], [40, 41, 42, 43, 44], [21, 22, 1]
ADVANTAGES = [2.0, -1.5, -0.5]


def three_answers(_, prompt):
    """Two turns in one example, two turns whose history is rewritten, and one turn."""
    rewritten = scripted([*prompt, 13, 1, *ASKED], [31, 32, 33, 34, 1])
    first = scripted(prompt, [14, 13, 1])
    in_two = dataclasses.replace(
        first,
        examples=first.examples + rewritten.examples,
        samples=first.samples + rewritten.samples,
    )
    return [scripted(prompt, FIRST, ASKED, SECOND), in_two, scripted(prompt, [51, 1])]


def logps_of(model, before, tokens):
    logits = model(torch.tensor([before + tokens])).logits[0, len(before) - 1 : -1]
    return logits.log_softmax(1)[range(len(tokens)), tokens]


def sampled_logps(model, prompt):
    """For each of `three_answers`, by running every turn alone after what it followed."""
    turns = [
        [(prompt, FIRST), (prompt + FIRST + ASKED, SECOND)],
        [(prompt, [14, 13, 1]), ([*prompt, 13, 1, *ASKED], [31, 32, 33, 34, 1])],
        [(prompt, [51, 1])],
    ]
    return [torch.cat([logps_of(model, *turn) for turn in each]) for each in turns]


@pytest.mark.parametrize(
    ("loss_type", "is_flat"), [("dapo", True), ("grpo", True), ("dapo", False)]
)
def test_only_the_sampled_tokens_of_both_turns_are_learned(
    tmp_path, monkeypatch, loss_type, is_flat
):
    script_rollouts(monkeypatch, three_answers, np.array([ADVANTAGES]) + 5)
    settings = {"num_generations": 3, "scale_rewards": "none", "loss_type": loss_type}
    job = {"task": "grpo", "grpo": settings, "rewards": REWARDS}
    ours = Ours(tmp_path, tiny.rows(1), new_model(), is_flat, **job)
    ours.take_step()

    model = moved(new_model())
    logps = sampled_logps(model, ours.examples[0].input_ids.tolist())
    losses = [
        -gain * (each - each.detach()).exp() for gain, each in zip(ADVANTAGES, logps, strict=True)
    ]
    if loss_type == "grpo":
        losses = [each.mean()[None] for each in losses]
    ours.assert_equals(torch.cat(losses).mean(), model)
    assert ours.metrics["completions/mean_length"] == pytest.approx((7 + 8 + 2) / 3)


def test_a_later_step_learns_from_the_stored_turns(tmp_path, monkeypatch):
    script_rollouts(monkeypatch, three_answers, np.array([ADVANTAGES]))
    settings = {"num_generations": 3, "scale_rewards": "none", "num_iterations": 2, "epsilon": 9}
    settings["importance_sampling_level"] = "sequence"
    ours = Ours(tmp_path, tiny.rows(1), new_model(), task="grpo", grpo=settings, rewards=REWARDS)
    ours.take_step()
    model, prompt = moved(new_model()), ours.examples[0].input_ids.tolist()
    old = [each.detach() for each in sampled_logps(model, prompt)]

    torch.save(ours.method.state, tmp_path / "state.pt")
    ours.method.state = torch.load(tmp_path / "state.pt")
    for each in (model, ours.trainer.model):
        moved(each, 0.3)
    ours.trainer.state.global_step = 1
    ours.take_step()
    losses = [
        -gain * (new - then).mean().exp() * len(new)
        for gain, new, then in zip(ADVANTAGES, sampled_logps(model, prompt), old, strict=True)
    ]
    ours.assert_equals(sum(losses) / (7 + 8 + 2), model)


def test_a_round_that_an_earlier_release_stored_goes_on(tmp_path, monkeypatch):
    script_rollouts(monkeypatch, None, None)
    settings = {"num_generations": 2, "num_iterations": 2, "epsilon": 9}
    ours = Ours(tmp_path, tiny.rows(1), new_model(), task="grpo", grpo=settings, rewards=REWARDS)
    answers = [(0, FIRST, 0.5, False, [-6.0] * 4, None), (0, SECOND, -1.0, False, [-5.5] * 3, None)]
    sums = {"reward": 3.0, "reward count": 2, "row count logged": 8.0, "row count logged count": 2}
    ours.method.state = {"answers": (answers, sums)}
    ours.trainer.state.global_step = 1
    ours.take_step()

    model, prompt = moved(new_model()), ours.examples[0].input_ids.tolist()
    gain = 0.5 * (logps_of(model, prompt, FIRST) + 6.0).exp().sum()
    gain -= (logps_of(model, prompt, SECOND) + 5.5).exp().sum()
    ours.assert_equals(-gain / 7, model)
    assert (ours.metrics["reward"], ours.metrics["row count"]) == (1.5, 4.0)


def ask_once_more():
    """Every episode gets a scripted second question, which the real engine answers."""
    original = RolloutSampler._start

    def respond(so_far):
        return [{"role": "user", "content": "Once more?"}] if len(so_far.samples) == 1 else None

    RolloutSampler._start = lambda *args: dataclasses.replace(original(*args), respond=respond)


def test_episodes_of_two_turns_resume_exactly(run, tmp_path, wide_model):
    job = [*job_for("grpo", tmp_path, wide_model), "training.max_steps=4", "data.validation=false"]
    run("unbroken", *job, fault=(ask_once_more,)).ok()
    # Steps 1 to 3 learn from the same episodes, so step 3 gets them from the checkpoint.
    run("run", *job, fault=(faults.together, (ask_once_more,), faults.pause_at(2))).ok()
    (state,) = (tmp_path / "run").glob("checkpoints/checkpoint-2/method.pt")
    for _, _, _, _, old_logps, _, *examples in torch.load(state)["answers"][0]:
        is_sampled = np.concatenate([labels for _, labels in examples]) != -100
        assert np.count_nonzero(np.diff(is_sampled.astype(int)) == 1) == 2
        assert len(old_logps) == is_sampled.sum()

    run("run", *job, fault=(ask_once_more,)).ok()
    assert tiny.resumes(tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert all(norm > 0 for _, norm in tiny.curve(tmp_path / "run", "training", "grad_norm"))


def test_rows_with_one_prompt_give_their_environments_different_seeds():
    """Validation has the same step key in all its steps."""
    sampler = object.__new__(RolloutSampler)
    sampler._context = types.SimpleNamespace(seed=0, step=0)
    sampler._job = types.SimpleNamespace(has_environment=True)
    prompt = Example.of_prompt([5, 6])
    rows = [prompt._replace(fields=json.dumps({"where": f"line {n}"})) for n in range(6)]
    steps = (rows[:3], rows[3:])
    assert len({seed for step in steps for seed in sampler._seeds(step, is_training=False)}) == 6
