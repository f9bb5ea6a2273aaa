"""Each method's loss and gradients over a whole step in several micro-batches, against TRL's."""

import contextlib
import copy
import types

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from determined_llm.config.validation import validate_job
from determined_llm.data.tokens.encoding import EncodingConfig
from determined_llm.data.tokens.pairs import pair_sides
from determined_llm.data.tokens.prepared import prepare
from determined_llm.forward import heads
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat, share_prefixes
from determined_llm.forward.padded import PaddedForward
from determined_llm.inference.episodes import Trajectory
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Sample
from determined_llm.plan import Hardware, make_plan
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.training import build
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods import grpo
from determined_llm.training.methods.grpo import GRPO, advantages
from determined_llm.training.micro_batches import Split, StepRunner
from determined_llm.training.rollouts.rewards import Rollouts
from determined_llm.training.rollouts.sampler import StepRollouts
from determined_llm.training.steps import Steps
from determined_llm.training.trainer import StepTrainer
from tests.support import tiny

CPU, PAD = torch.device("cpu"), 3
ON_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


def new_model():
    return tiny.model(initializer_range=0.1)


def moved(model, by=0.5):
    model.model.norm.weight.data *= torch.linspace(1 - by, 1 + by, 32)
    return model


def forward_of(model, is_flat):
    if not is_flat:
        return PaddedForward(model, CPU)
    assert make_flat(model, 256).reason is None
    return FlatForward(model, CPU)


class Ours:
    """A real trainer, whose model has moved since it began, and one step of all the rows."""

    def __init__(self, folder, rows, model, is_flat=True, **values):
        data = {"train": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "holdout": 0}
        job = validate_job({"model": "any", "data": data} | values, {}, 1)
        tokenizer, plan = tiny.tokenizer(), make_plan(job, Hardware(1))
        config = EncodingConfig(tokenizer, Renderer(tokenizer), 256, "drop", job.rows)
        sources = prepare(job.dataset, config).train
        args = transformers.TrainingArguments(folder, use_cpu=True)
        method_class = build.method_of(job)

        def choose_runner():
            forward = forward_of(moved(model), is_flat)
            if is_flat:
                assert share_prefixes(forward) is None
            split = Split(0, 1, 99, 130, not is_flat)
            return StepRunner(model, forward, split, split, method_class.split, lambda _: None)

        self.trainer = trainer = StepTrainer(
            InferenceModel.of_weights(plan, None, types.SimpleNamespace(settings=None), model),
            build.open_parallelism(plan),
            method_class,
            max_length=256,
            choose_runner=choose_runner,
            count_flops=None,
            further_scores=None,
            args=args,
        )
        trainer.open()
        self.method = trainer.method
        trainer.state.max_steps = 9
        self.examples = [sources[0].part[index] for index in range(len(rows))]
        self.step = Steps(self.method.group, sources, len(rows))[0]._replace(is_training=True)

    def take_step(self):
        trainer = self.trainer
        trainer.model.zero_grad()
        self.prepared = trainer._prepare(self.step)
        self.loss = trainer.training_step(trainer.model, self.prepared)
        self.metrics = trainer._take_training_metrics()

    def assert_equals(self, loss, model, metrics=None):
        torch.testing.assert_close(self.loss, loss.detach(), rtol=1e-5, atol=1e-6)
        wanted = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])
        found = torch.cat([weight.grad.flatten() for weight in self.trainer.model.parameters()])
        assert (found - wanted).norm() < 1e-5 * wanted.norm()
        shared = self.metrics.keys() & (metrics or {}).keys()
        assert metrics is None or len(shared) >= 2
        for name in shared:
            assert self.metrics[name] == pytest.approx(metrics[name][-1], abs=1e-4), name


def padded(rows, value, side="right"):
    return pad_sequence([torch.tensor(row).long() for row in rows], True, value, side)


def scorer():
    torch.manual_seed(0)
    config = new_model().config
    config.num_labels, config.pad_token_id = 1, PAD
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize("is_flat", [True, False])
def test_reward(tmp_path, tokenizer, is_flat):
    import trl

    rows = [row | {"Margin": number / 4} for number, row in enumerate(tiny.pairs(5))]
    settings = {"center_rewards_coefficient": 0.1}
    ours = Ours(tmp_path, rows, scorer(), is_flat, task="reward", reward=settings)
    ours.take_step()

    def turns(row, side):
        return [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row[side]},
        ]

    chats = [
        {s: turns(r, s) for s in ("chosen", "rejected")} | {"margin": r["Margin"]} for r in rows
    ]
    args, model = trl.RewardConfig(tmp_path, **ON_CPU, **settings), moved(scorer())
    data = datasets.Dataset.from_list(chats)
    theirs = trl.RewardTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    batch = theirs.data_collator(list(theirs.train_dataset))
    assert list(theirs.train_dataset[0]["chosen_ids"]) == list(pair_sides(ours.examples[0])[0][0])
    ours.assert_equals(theirs.compute_loss(model.train(), batch), model, theirs._metrics["train"])


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto(tmp_path, tokenizer, loss_type):
    import trl

    labels = ["TRUE", 0, "yes ", False, 1.0]
    rows = [row | {"label": label} for row, label in zip(tiny.rows(5), labels, strict=True)]
    settings = {
        "loss_type": loss_type,
        "beta": 0.3,
        "undesirable_weight": 1.5,
        "desirable_weight": 0.8,
    }
    model = moved(new_model(), -0.9)  # So that the baseline is positive, and not clamped.
    reference = copy.deepcopy(model)
    ours = Ours(tmp_path, rows, model, task="kto", kto=settings)
    ours.take_step()
    assert (ours.metrics["kl"] > 0) == (loss_type == "kto")

    prompts = [e.input_ids[: np.argmax(e.labels != -100)].tolist() for e in ours.examples]
    replies = [e.input_ids[e.labels != -100].tolist() for e in ours.examples]
    batch = [
        {"prompt_ids": prompts[n], "completion_ids": replies[n], "label": n % 2 == 0}
        | ({"KL_completion_ids": replies[n - 1]} if loss_type == "kto" else {})
        for n in range(5)
    ]
    unused = datasets.Dataset.from_list([{"prompt": "a", "completion": " b", "label": True}] * 2)
    args, model = trl.KTOConfig(tmp_path, **ON_CPU, **settings), moved(copy.deepcopy(reference))
    theirs = trl.KTOTrainer(
        model, reference, args, train_dataset=unused, processing_class=tokenizer
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(batch))
    ours.assert_equals(loss, model, theirs._metrics["train"])


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "orpo"},
        {"loss_type": "simpo", "cpo_alpha": 0.5, "simpo_gamma": 0.2, "label_smoothing": 0.1},
    ],
    ids=str,
)
def test_preferences_without_a_reference(tmp_path, tokenizer, settings):
    from trl.experimental import cpo, orpo

    ours = Ours(tmp_path, tiny.pairs(5), new_model(), task="dpo", dpo=settings | {"beta": 0.7})
    ours.take_step()
    assert not ours.trainer.method.job.has_reference

    batch, model = {}, moved(new_model())
    for number, side in enumerate(("chosen", "rejected")):
        sides = [pair_sides(example)[number] for example in ours.examples]
        batch[f"{side}_input_ids"] = padded([each.input_ids for each in sides], PAD)
        batch[f"{side}_labels"] = padded([each.labels for each in sides], -100)
        batch[f"{side}_attention_mask"] = padded([[1] * len(each.labels) for each in sides], 0)
    kind, config, more = cpo.CPOTrainer, cpo.CPOConfig, settings
    if settings["loss_type"] == "orpo":
        kind, config, more = orpo.ORPOTrainer, orpo.ORPOConfig, {}
    args = config(tmp_path, beta=0.7, remove_unused_columns=False, **ON_CPU, **more)
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    theirs = kind(model, args, train_dataset=unused, processing_class=tokenizer)
    loss, metrics = theirs.get_batch_loss_metrics(model.train(), batch)
    ours.assert_equals(loss, model, {name: [value] for name, value in metrics.items()})


@pytest.mark.parametrize(
    ("direction", "alpha", "is_flat"),
    [("forward", 1.0, True), ("reverse", 0.3, True), ("forward", 0.3, False)],
)
def test_distillation(tmp_path, monkeypatch, direction, alpha, is_flat):
    from trl.experimental.gkd import GKDTrainer

    monkeypatch.setattr(heads, "_TILE_ROWS", 4)
    monkeypatch.setitem(heads._LOGITS_PER_CHUNK, "cpu", 1)
    settings = {"direction": direction, "alpha": alpha, "temperature": 2.0}
    teacher, rows = tiny.model(hidden_size=48, initializer_range=0.2).requires_grad_(False), []
    forward = forward_of(copy.deepcopy(teacher), is_flat)
    frozen = types.SimpleNamespace(running=lambda: contextlib.nullcontext(forward))
    monkeypatch.setattr(TrainingContext, "open_frozen", lambda *_: frozen)
    ours = Ours(
        tmp_path,
        tiny.rows(5),
        new_model(),
        is_flat,
        task="distill",
        teacher="any",
        distill=settings,
    )
    monkeypatch.setattr(heads.OutputLayer, "logits", counting(heads.OutputLayer.logits, rows))
    ours.take_step()
    assert max(rows) == 4  # Neither model's logits exist for more than a chunk.

    ids = padded([example.input_ids for example in ours.examples], PAD)
    labels = padded([example.labels for example in ours.examples], -100)
    student = (model := moved(new_model()))(ids, labels=labels)
    logits = (student.logits[:, :-1], teacher(ids).logits[:, :-1])
    beta = float(direction == "reverse")
    divergence = GKDTrainer.generalized_jsd_loss(*logits, labels[:, 1:], beta, temperature=2.0)
    ours.assert_equals(alpha * 4 * divergence + (1 - alpha) * student.loss, model)
    assert ours.metrics["divergence"] == pytest.approx(divergence.item(), rel=1e-5)


def counting(logits, rows):
    return lambda layer, hidden: rows.append(len(hidden)) or logits(layer, hidden)


REWARDS = np.array([[1, 0, 0.5, np.nan], [0.3, 0.3, 0.3, 0.3], [0, 2, 0, 0]])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2, "temperature": 0.7, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.05, "delta": 1.1, "beta": 0.1},
        {"num_iterations": 2, "epsilon": 0.02, "importance_sampling_level": "sequence"},
        {
            "num_iterations": 2,
            "beta": 0.1,
            "use_bias_correction_kl": False,
            "mask_truncated_completions": True,
        },
    ],
    ids=str,
)
def test_grpo_on_the_same_rollouts(tmp_path, tokenizer, monkeypatch, settings):
    assert_grpo_equals_trls(tmp_path, tokenizer, monkeypatch, settings)


def test_running_out_of_memory_splits_one_prompts_answers(tmp_path, tokenizer, monkeypatch):
    score, counts = GRPO._score, []

    def with_room_for_one_answer(self, groups, forward):
        counts.append(sum(len(group.sequences) for group in groups))
        if counts[-1] > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(self, groups, forward)

    monkeypatch.setattr(GRPO, "_score", with_room_for_one_answer)
    for settings in ({}, {"num_iterations": 2, "epsilon": 0.02, "beta": 0.1}):
        assert_grpo_equals_trls(tmp_path, tokenizer, monkeypatch, settings)
    assert max(counts) >= 3


def scripted(prompt, *turns):
    """Return a trajectory of one example, whose turns are sampled and given, in alternation."""
    input_ids, labels = list(prompt), [-100] * len(prompt)
    for number, tokens in enumerate(turns):
        input_ids += tokens
        labels += [-100] * len(tokens) if number % 2 else tokens
    samples = [
        Sample(
            {"role": "assistant", "content": "x"},
            finish_reason="stop" if tokens[-1] == 1 else "length",
            tokens=tokens,
        )
        for tokens in turns[::2]
    ]
    return Trajectory(Chat([]), [Example(np.array(input_ids), np.array(labels))], samples)


def script_rollouts(monkeypatch, answers_to, rewards, weight=1.0):
    """GRPO gets `answers_to(place, prompt's tokens)` with these rewards, and samples nothing."""

    def collect(prompts, settings, is_training):
        trajectories, transcripts = [], []
        for place, prompt in enumerate(prompts):
            answers = answers_to(place, prompt.input_ids.tolist())
            tokens = [[t for turn in each.samples for t in turn.tokens] for each in answers]
            texts, are_truncated = ["x"] * len(answers), [each.is_truncated for each in answers]
            trajectories.append(answers)
            transcripts.append(Rollouts(prompt.row_fields(), texts, texts, tokens, are_truncated))
        return StepRollouts(trajectories, transcripts, {"given": rewards}, {"given": weight})

    monkeypatch.setattr(grpo, "RolloutSampler", lambda _: types.SimpleNamespace(collect=collect))


def assert_grpo_equals_trls(tmp_path, tokenizer, monkeypatch, settings):
    import trl

    rng = np.random.default_rng(0)
    answers = [[*rng.integers(4, 320, rng.integers(1, 11)).tolist(), 1] for _ in range(12)]
    answers[1][-1] = 9  # It was cut.
    settings = settings | {"num_generations": 4, "max_completion_length": 12}
    rewards = {"given": {"metric": "exact_match", "weight": 2.0}}

    def answers_to(place, prompt):
        return [scripted(prompt, tokens) for tokens in answers[4 * place : 4 * place + 4]]

    script_rollouts(monkeypatch, answers_to, REWARDS, weight=2.0)
    ours = Ours(tmp_path, tiny.rows(3), new_model(), task="grpo", grpo=settings, rewards=rewards)
    ours.take_step()
    skipped = sum(len(group.sequences) for group in ours.prepared.skipped)
    assert skipped >= 4 or settings.get("beta")

    def given(**_):
        return [None if np.isnan(value) else value for value in REWARDS.flatten().tolist()]

    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.rows(3)]
    args = trl.GRPOConfig(
        tmp_path, per_device_train_batch_size=12, reward_weights=[2.0], **ON_CPU, **settings
    )
    new_model().save_pretrained(tmp_path / "base")  # It loads its reference from there.
    model = moved(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")).train()
    data = datasets.Dataset.from_list(rows)
    theirs = trl.GRPOTrainer(model, given, args, data, processing_class=copy.deepcopy(tokenizer))
    theirs._generate_single_turn = lambda *_, **__: (answers, None, None)
    theirs.current_gradient_accumulation_steps = 1
    batch = theirs._generate_and_score_completions([row for row in rows for _ in range(4)])
    assert batch["prompt_ids"][0][batch["prompt_mask"][0] == 1].tolist() == list(
        ours.examples[0][0]
    )
    expected = advantages(2 * REWARDS, settings.get("scale_rewards", "group"))
    np.testing.assert_allclose(batch["advantages"], expected.flatten(), atol=1e-5)
    if "num_iterations" in settings:
        for each in (model, ours.trainer.model):
            moved(each, 0.3)
        ours.trainer.state.global_step = 1
        ours.take_step()
        assert ours.metrics["clip_ratio/region_mean"] > 0
    metrics = theirs._metrics["train"]
    del metrics["frac_reward_zero_std"]  # With batch scaling, theirs is not about groups.
    assert ours.metrics["frac_reward_zero_std"] == pytest.approx(1 / 3)
    loss = theirs.compute_loss(model, batch)
    del metrics["entropy"]  # Ours comes from the sampler.
    if skipped:  # We count only the answers that are run.
        del metrics["clip_ratio/region_mean"]
    ours.assert_equals(loss, model, metrics)
