"""Generates with the model in training, which reinforcement learning calls the policy."""

import contextlib
from collections.abc import Iterator, Sequence

import psutil
import torch
from transformers import Trainer

from determined_llm.inference.engines import Engine, Optimization, open_engine
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.inference.episodes import Start, Trajectory, sample_episodes
from determined_llm.inference.model import InferenceModel
from determined_llm.models.forwards import Forwards, replacing_forwards
from determined_llm.parallel.ddp import Parallelism
from determined_llm.rendering.renderer import Renderer
from determined_llm.training.rollout_weights import copied_forwards, has_memory_for, layers_to_copy
from determined_llm.utils.errors import is_out_of_memory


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
        backend supports that, an adapter is merged into copies of the weights, and the inference
        engine is kept open between calls.
        """
        with self._parallelism.gathered(self._trainer) as runs_alone, self._generating():
            if self._rollout_engine is None:
                model = self.model.gathered() if runs_alone else self.model
                self._rollout_engine = open_engine(model)
            engine = self._rollout_engine
            with replacing_forwards(self._copy_weights() if runs_alone else {}):
                sampled = self._sample(engine, renderer, starts, runs_alone=runs_alone)
            if isinstance(engine, Scheduler):
                engine.reset()  # Whatever an episode still holds, the weights are about to change.
            self._note(engine.optimizations)
            return sampled

    def sample_held_out(self, starts: Sequence[Start]) -> list[list[Trajectory]]:
        """Sample single-turn replies for occasional evaluation. Sharded weights stay sharded."""
        runs_alone = not self.model.plan.dims.splits_weights
        with self._generating(), contextlib.closing(open_engine(self.model)) as engine:
            return self._sample(engine, None, starts, runs_alone=runs_alone)

    def _copy_weights(self) -> Forwards:
        """Return forwards that generate faster with copies of the weights, if memory allows."""
        model = self.model
        layers = layers_to_copy(model.weights)
        if not layers:
            return {}
        device_bytes = model.plan.hardware.memory_gb * 1e9
        if model.plan.hardware.is_cpu:
            device_bytes = psutil.virtual_memory().total / model.ranks.local_size
        forwards: Forwards = {}
        if has_memory_for(layers, model.weights, device_bytes):
            try:
                forwards = copied_forwards(layers)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
        why_slower = None if forwards else "the device has no room for copies of the weights"
        self._note({"rollout_copies": Optimization(len(forwards), why_slower)})
        return forwards

    def _note(self, optimizations: dict[str, Optimization]) -> None:
        """Record the optimizations that have changed, so that a step seldom rewrites `run.json`."""
        for name, (taken, why_slower) in optimizations.items():
            if self.model.trial.choices.get(name) != taken:
                self.model.note_optimization(name, taken, why_slower)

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
        own_starts = [starts[number] for number in numbers]
        sampled = sample_episodes(engine, renderer, own_starts, None if runs_alone else trial)
        by_number = {}
        for of_rank in trial.allgather(dict(zip(numbers, sampled, strict=True))):
            by_number.update(of_rank)
        return [by_number[number] for number in range(len(starts))]
