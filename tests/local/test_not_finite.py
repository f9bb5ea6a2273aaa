"""Weights and logits that are not finite end a job, and are never saved or answered from."""

import io
import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.callback import divergence
from determined_llm.records.run_folder import WORST_SCORE, RunFolder
from tests.local.test_failures import AS_GRPO, BY_REWARD, GRPO, write_reward
from tests.local.test_search import choice, outcomes, search  # noqa: F401
from tests.parallel.test_deepspeed import using
from tests.support import faults, scripts, tiny
from tests.support.processes import Process, detllm

UNWATCHED = (
    "training.logging_steps=50",
    "training.save_total_limit=1",
    "data.validation=false",
    "training.max_steps=7",
)


def assert_only_sound_checkpoint(folder, step):
    saved = RunFolder(folder).saved_checkpoints()
    assert list(saved) == [step] and not list(folder.glob("checkpoint-*"))
    assert all(weight.isfinite().all() for weight in tiny.weights(saved[step]).values())
    assert not (folder / "model").exists()


@pytest.mark.parametrize(
    ("spoiled", "paused", "ended", "kept"),
    [(3, None, 4, 2), (4, None, 4, 2), (3, 3, 3, 2), (7, None, 7, 6)],
    ids=["between saves", "at a save", "at a pause", "at the last step"],
)
def test_spoiled_weights_are_never_saved(run, tmp_path, spoiled, paused, ended, kept):
    fault = (faults.together, (faults.spoil_weights, spoiled), faults.pause_at(paused))
    run("run", *UNWATCHED, fault=fault).refused(f"diverged at step {ended}")
    assert_only_sound_checkpoint(tmp_path / "run", kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [["lora.r=2"], ["training.fsdp=true"], using("zero2"), using("zero3")], ids=str
)
def test_one_ranks_spoiled_weights_are_never_saved(run, tmp_path, backend):
    result = run("run", *UNWATCHED, *backend, slots=2, fault=(faults.spoil_weights, 4))
    result.refused("diverged at step 4: the weights of")
    assert_only_sound_checkpoint(tmp_path / "run", 2)


def train_a_script(*arguments, **options):
    faults.spoil_weights(4)
    scripts.train(*arguments, **options)


def test_a_script_saves_no_spoiled_weights(model_dir, tmp_path):
    options = {"logging_steps": 50, "save_total_limit": 1}
    result = Process(train_a_script, model_dir, tmp_path / "run", **options).wait()
    assert result.status == 1 and "diverged at step 6: the weights of" in result.stderr
    assert_only_sound_checkpoint(tmp_path / "run", 3)


def test_fp16_excuses_a_gradient_that_overflows_but_no_loss():
    assert divergence.in_metrics({"loss": 1.0, "grad_norm": torch.inf}, {}, None, fp16=True) is None
    assert divergence.in_metrics({"loss": torch.nan}, {}, None, fp16=True) == "loss is nan"


@pytest.mark.slow
def test_a_trial_whose_rollouts_diverge_gets_the_worst_score(search, tmp_path):  # noqa: F811
    write_reward(tmp_path)
    training = {"learning_rate": choice(1e30, 1e-3), "max_steps": 3, "max_grad_norm": 0}
    rewards = {"own": {"function": f"{tmp_path}/own.py:reward"}}
    search(BY_REWARD, **GRPO | {"rewards": rewards, "training": training}).ok()
    assert outcomes(tmp_path / "search") == ["diverged", "completed"]
    scores = tiny.curve(tmp_path / "search/trials/1", "validation", "eval_reward")
    assert [step for step, _ in scores] == [0, 2] and scores[-1][1] == -WORST_SCORE


def save_broken(model, folder):
    """One logit of all is NaN, which greedy decoding would choose and sampling might pass over."""
    head = model.get_output_embeddings() or model.score
    head.weight.data[-1, 0] = torch.nan
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return save_broken(tiny.model(), tmp_path_factory.mktemp("broken"))


@pytest.mark.parametrize(
    "command",
    [
        "infer --input rows.jsonl --output out.jsonl",
        "infer --input rows.jsonl --output out.jsonl --config generation.temperature=1",
        "infer --input rows.jsonl --output out.jsonl --config generation.choices=[box,lamp]",
        "evaluate --data rows.jsonl",
        "evaluate --data rows.jsonl --metric exact_match --config evaluation.perplexity=false",
    ],
)
def test_a_broken_model_gives_no_result(broken, tmp_path, command):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(2))
    detllm(*command.split(), "--model", broken, cwd=tmp_path).refused("logits are not finite")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_broken_reward_model_gives_no_scores(tmp_path):
    config = tiny.model(num_labels=1, pad_token_id=3).config
    model = save_broken(AutoModelForSequenceClassification.from_config(config), tmp_path / "model")
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(2))
    detllm("evaluate", "--model", model, "--data", pairs).refused("logits are not finite")


def type_a_turn():
    sys.stdin = io.StringIO("my lamp\n")


def test_a_broken_model_ends_a_chat(broken):
    detllm("chat", broken, before=type_a_turn).refused("logits are not finite")


def test_a_broken_model_gives_no_rollouts(run, broken, tmp_path):
    write_reward(tmp_path)
    run("run", *AS_GRPO, f"model={broken}").refused("logits are not finite")
