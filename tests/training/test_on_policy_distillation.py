"""On-policy distillation: its loss against TRL's, and whole jobs."""

import contextlib
import copy
import types

import datasets
import numpy as np
import pytest

from determined_llm.config.validation import validate_job
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods import on_policy_distill
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.training.test_post_training import ON_CPU, Ours, forward_of, moved, new_model, scripted

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.rows(11)]


@pytest.mark.parametrize(
    ("settings", "is_flat"),
    [({}, True), ({"temperature": 0.7}, False), ({"direction": "forward", "temperature": 2}, True)],
)
def test_loss_and_gradients_are_trls(tmp_path, tokenizer, monkeypatch, settings, is_flat):
    import trl

    rng = np.random.default_rng(0)
    answers = [[*rng.integers(4, 320, rng.integers(1, 11)).tolist(), 1] for _ in range(6)]
    answers[1][-1] = 9  # It was truncated.
    temperature = settings.get("temperature", 1.0)

    def collect(prompts, generation, is_training):
        assert (generation.temperature, generation.max_new_tokens) == (temperature, 12)
        pairs = zip(prompts, answers, strict=True)
        groups = [[scripted(prompt.input_ids.tolist(), answer)] for prompt, answer in pairs]
        return types.SimpleNamespace(trajectories=groups)

    sampler = types.SimpleNamespace(collect=collect)
    monkeypatch.setattr(on_policy_distill, "RolloutSampler", lambda _: sampler)
    teacher = tiny.model(hidden_size=48, initializer_range=0.2).requires_grad_(False)
    forward = forward_of(copy.deepcopy(teacher), is_flat)
    frozen = types.SimpleNamespace(running=lambda: contextlib.nullcontext(forward), spec=teacher)
    monkeypatch.setattr(TrainingContext, "open_frozen", lambda *_: frozen)
    distill = settings | {"on_policy": True, "max_completion_length": 12}
    ours = Ours(
        tmp_path, PROMPTS[:6], new_model(), is_flat, task="distill", teacher="any", distill=distill
    )
    ours.take_step()

    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PROMPTS[:6]]
    direction = {"beta": 0.0} if "direction" in settings else {}
    args = trl.DistillationConfig(
        tmp_path, per_device_train_batch_size=6, temperature=temperature, **direction, **ON_CPU
    )
    model = moved(new_model()).train()
    theirs = trl.DistillationTrainer(
        model=model,
        teacher_model=teacher,
        args=args,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=copy.deepcopy(tokenizer),
    )
    theirs._generate_single_turn = lambda *_, **__: answers
    batch = theirs._generate_and_score_completions(rows)
    loss = theirs.compute_loss(model, batch)
    metrics = theirs._metrics["train"]
    del metrics["entropy"]  # Ours comes from the sampler.
    ours.assert_equals(loss, model, metrics)
    assert ours.metrics["divergence"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"distill": {"on_policy": True, "alpha": 0.5}}, "alpha: `on_policy` learns no replies"),
        ({"distill": {"max_completion_length": 9}}, "nothing is sampled"),
        ({"distill": {"on_policy": True}, "agent": {"tools": ["a.py:b"]}}, "agent"),
    ],
)
def test_settings_that_would_not_be_applied_are_refused(values, phrase):
    job = {"task": "distill", "model": "a", "teacher": "b", "data": {"train": "rows.jsonl"}}
    with pytest.raises(UserError, match=phrase):
        validate_job(job | values, {}, 1)


def job_for(folder, student):
    tiny.write_jsonl(folder / "train.jsonl", PROMPTS)
    tiny.write_jsonl(folder / "valid.jsonl", PROMPTS[:3] * 2)  # Copies get different answers.
    tiny.save_model(folder / "teacher", initializer_range=0.2)
    job = ["task=distill", f"model={student}", "teacher=teacher", "data.max_length=96"]
    return [*job, "distill={on_policy: true, max_completion_length: 6}"]


@pytest.mark.slow
def test_a_student_may_sample_the_padding_of_its_vocabulary(run, tmp_path):
    student = tiny.save_model(tmp_path / "student", vocab_size=640)
    job = [*job_for(tmp_path, student), "samples=1", "training.max_steps=2"]
    run("run", *job).ok()
    assert all(loss > 0 for _, loss in tiny.curve(tmp_path / "run"))


@pytest.mark.slow
def test_a_teacher_needs_positions_for_the_answer_too(run, tmp_path, wide_model):
    job = job_for(tmp_path, wide_model)
    config = tiny.AutoConfig.from_pretrained(tmp_path / "teacher", max_position_embeddings=100)
    config.save_pretrained(tmp_path / "teacher")
    run("run", *job).refused("100 positions", "distill.max_completion_length")
