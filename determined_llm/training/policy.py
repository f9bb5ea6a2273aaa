"""Generates with the model in training, which reinforcement learning calls the policy."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from transformers import Trainer

from determined_llm.inference.engines import Engine, open_engine
from determined_llm.inference.episodes import Start, Trajectory, sample_episodes
from determined_llm.inference.model import InferenceModel
from determined_llm.parallel.ddp import Parallelism
from determined_llm.rendering.renderer import Renderer


class Policy:
    """Samples episodes from the current weights, dividing the prompts among the ranks.

    A `Start` is a prompt with its sampling settings, and a `Trajectory` is one sampled episode. All
    ranks must call a method together with the same `starts`, and all get the same result: a list of
    `settings.n` trajectories for each start. A failed generation does not raise, but sets
    `Trajectory.error`.
    """

    def __init__(self, model: InferenceModel, trainer: Trainer, parallelism: Parallelism) -> None:
        self.model = model
        """The model being trained, with its tokenizer, plan (resolved settings) and trial (run)."""
        self._trainer = trainer
        self._parallelism = parallelism
        self._rollout_engine: Engine | None = None

    def sample_rollouts(
        self, starts: Sequence[Start], renderer: Renderer
    ) -> list[list[Trajectory]]:
        """Sample rollouts for RL. `renderer` renders the later turns of a multi-turn episode.

        This runs at every step, so it trades memory for speed: sharded weights are gathered if the
        backend supports that, and the inference engine is kept open between calls.
        """
        with self._parallelism.gathered(self._trainer) as runs_alone, self._generating():
            if self._rollout_engine is None:
                model = self.model.gathered() if runs_alone else self.model
                self._rollout_engine = open_engine(model)
            return self._sample(self._rollout_engine, renderer, starts, runs_alone=runs_alone)

    def sample_held_out(self, starts: Sequence[Start]) -> list[list[Trajectory]]:
        """Sample single-turn replies for occasional evaluation. Sharded weights stay sharded."""
        runs_alone = not self.model.plan.dims.splits_weights
        with self._generating(), contextlib.closing(open_engine(self.model)) as engine:
            return self._sample(engine, None, starts, runs_alone=runs_alone)

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        """Run in training's precision, without dropout, and without compiling for each shape."""
        weights = self.model.weights
        was_training = weights.training
        weights.eval()
        with torch.compiler.set_stance("force_eager"), self._trainer.accelerator.autocast():
            yield
        if was_training:
            weights.train()

    def _sample(
        self,
        engine: Engine,
        renderer: Renderer | None,
        starts: Sequence[Start],
        *,
        runs_alone: bool,
    ) -> list[list[Trajectory]]:
        """Sample this rank's share, or all starts if the ranks can only run the model together."""
        trial = self.model.trial
        numbers = range(len(starts))
        if runs_alone:
            numbers = numbers[trial.ranks.rank :: trial.ranks.size]
        sampled = sample_episodes(engine, renderer, [starts[number] for number in numbers])
        by_number = {}
        for of_rank in trial.allgather(dict(zip(numbers, sampled, strict=True))):
            by_number.update(of_rank)
        return [by_number[number] for number in range(len(starts))]
