"""A whole GRPO step with tools, against TRL's `GRPOTrainer` on the same sampled replies.

TRL gets only the tokens that our model sampled. It parses the calls, runs the tools and the
environment, writes their results, masks them and computes the rewards by itself.
"""

import pickle
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from determined_llm.training.rollouts.sampler import RolloutSampler
from tests.support import agent_code, agents, faults, tiny
from tests.support.data import TRL_TEMPLATES
from tests.training.test_post_training import ON_CPU


def record_episodes():
    original = RolloutSampler.collect

    def collect(self, *args, **kwargs):
        rollouts = original(self, *args, **kwargs)
        Path("episodes.pickle").write_bytes(pickle.dumps(rollouts))
        return rollouts

    RolloutSampler.collect = collect


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using")
@pytest.mark.parametrize("loss_type", ["dapo", pytest.param("grpo", marks=pytest.mark.long)])
def test_the_loss_and_gradients_are_trls(run, tmp_path, loss_type):
    import trl

    template = (TRL_TEMPLATES / "qwen2_5.jinja").read_text()
    folder = agents.save_model(tmp_path / "agent", template=template, gap="\n")
    settings = {"num_generations": 4, "max_completion_length": 250, "loss_type": loss_type}
    agents.write_files(tmp_path, rows=2)
    job = {
        "task": "grpo",
        "model": folder,
        "global_batch_size": 2,
        "data": "{train: games.jsonl, validation: false, max_length: 1500, system: Play.}",
        "agent": agents.AGENT | {"environment": "agent_code.py:Game", "max_turns": 4},
        "rewards.long.function": "agent_code.py:long_episodes",
        "grpo": settings,
        "training": {"max_steps": 1, "max_grad_norm": 0},
    }
    planted = (faults.together, (record_episodes,), (faults.record_gradients, "gradients.pt"))
    run("run", *(f"{key}={value}" for key, value in job.items()), fault=planted).ok()
    rollouts = pickle.loads((tmp_path / "episodes.pickle").read_bytes())
    episodes = [episode for group in rollouts.trajectories for episode in group]
    rows = [
        {"prompt": group.row["turns"], **group.row["columns"]} for group in rollouts.transcripts
    ]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    settings |= {"per_device_train_batch_size": 8, "max_tool_calling_iterations": 3}
    theirs = trl.GRPOTrainer(
        model,
        agent_code.long_episodes,
        trl.GRPOConfig(tmp_path / "trl", **ON_CPU, **settings),
        datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        tools=[agent_code.add, agent_code.echo],
        environment_factory=agent_code.Game,
    )
    turns = iter(range(4))

    def replay(prompts, *_, **__):
        turn = next(turns)
        replies = [each.samples[turn].tokens for each in episodes if len(each.samples) > turn]
        assert len(replies) == len(prompts)
        return replies, None, None

    theirs._generate_single_turn = replay
    theirs.current_gradient_accumulation_steps = 1
    batch = theirs._generate_and_score_completions([row for row in rows for _ in range(4)])
    tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1).bool()
    for episode, row, is_real in zip(episodes, tokens, mask, strict=True):
        assert episode.examples[0].input_ids.tolist() == row[is_real].tolist()
    assert max(len(each.samples) for each in episodes) > 2

    loss = theirs.compute_loss(model, batch)
    loss.backward()
    ((_, metrics),) = tiny.metric_rows(tmp_path / "run", "training")
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-6, rel=1e-5)
    for name in ("reward", "tools/call_frequency", "tools/failure_frequency"):
        assert 0 < metrics[name] == pytest.approx(theirs._metrics["train"][name][-1]), name
    gradients = torch.load(tmp_path / "gradients.pt")
    found = torch.cat([gradients[name].flatten() for name, _ in model.named_parameters()])
    wanted = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (found - wanted).norm() < 1e-5 * wanted.norm()
