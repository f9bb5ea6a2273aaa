"""A Trainer whose every batch is one whole optimizer step."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from determined_llm.forward import Forward
from determined_llm.forward.noise import noisy
from determined_llm.parallel.ddp import Parallelism
from determined_llm.training import dropout
from determined_llm.training.methods import Method
from determined_llm.training.steps import Group, Split, Step, Steps, deal
from determined_llm.utils.errors import is_out_of_memory

T = TypeVar("T")


def _unchanged(step: Step) -> Step:
    return step


def _leave_process_group(_: int) -> None:
    os.setpgrp()  # A signal to the whole group would kill the loader before the pause is saved.


class _StepLoader(DataLoader[Step]):
    dataset: Steps

    def __init__(self, steps: Steps, args: TrainingArguments, first: int = 0) -> None:
        super().__init__(
            steps,
            batch_size=None,
            sampler=range(first, len(steps)),
            collate_fn=_unchanged,  # type: ignore[arg-type]
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            worker_init_fn=_leave_process_group,
        )
        self.set_epoch = steps.set_epoch

    def __iter__(self) -> Iterator[Step]:  # type: ignore[override]
        return _one_ahead(super().__iter__())


def _one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """A thread reads the next step while this one trains."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, steps, None)
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            yield step


class StepTrainer(Trainer):
    """Its data sets are `Steps`. `build_trainer` gives it the attributes below."""

    method: Method
    forward: Forward
    splits: dict[bool, Split]
    """By whether a step is for training."""
    count_flops: Callable[[Step], float]
    on_smaller_batches: Callable[[int], None] | None = None
    """Without it, running out of memory ends the job."""
    score_answers: Callable[[], dict[str, float]] | None = None

    def __init__(self, parallelism: Parallelism, **kwargs: object) -> None:
        super().__init__(data_collator=_unchanged, **kwargs)
        self.parallelism = parallelism
        # The Trainer's own would scale the noise by the whole micro-batch's length.
        self.noise_alpha, self.neftune_noise_alpha = self.args.neftune_noise_alpha or 0.0, None
        self.model.config.use_cache = True  # The Trainer turned it off, and it would be saved so.
        self._sums: dict[bool, collections.Counter] = collections.defaultdict(collections.Counter)
        self._known: dict[bool, collections.Counter] = collections.defaultdict(collections.Counter)
        """Sums over whole steps, which every rank has."""

    def main_metric(self) -> tuple[str, bool]:
        """Return the validation metric that ranks checkpoints, and whether smaller is better."""
        if named := self.args.metric_for_best_model:
            return f"eval_{named.removeprefix('eval_')}", not self.args.greater_is_better
        name, smaller_is_better = next(iter(self.method.job.metrics.items()))
        return f"eval_{name}", smaller_is_better

    def get_batch_samples(self, steps: Iterator[Step], *_: object) -> tuple[list[Step], None]:
        """It is prepared here, so that tokens and FLOPs are counted on what is really run."""
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        return [self._prepare(step) for step in itertools.islice(steps, 1)], None

    def _prepare(self, step: Step) -> Step:
        step = self.method.prepare(step)
        self._known[step.is_training].update({"weight": step.weight, **step.sums})
        return step

    def training_step(self, model: torch.nn.Module, step: Step, _: object = None) -> torch.Tensor:
        model.train()
        self.forward.model = model
        is_off = self.method.job.disables_dropout
        with dropout.disabled_in_config(self.model.config) if is_off else contextlib.nullcontext():
            return self._within_memory(step, self._accumulate)

    def _accumulate(self, step: Step, batches: list[list[int]]) -> torch.Tensor:
        args, split = self.args, self.splits[True]
        # Dropout then depends on the step alone, not on what ran before it.
        stream = args.process_index // self.parallelism.dims.tensor
        entropy = np.random.SeedSequence([args.seed, self.state.global_step, stream])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        total = torch.zeros((), device=args.device)
        for members in batches:
            with self.parallelism.accumulate(self, last=members is batches[-1]):
                # Gradients and the logged loss are averaged over ranks, and we want their sum.
                loss = self._loss(step, members) * (split.ranks / step.weight)
                self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def _within_memory(self, step: Step, work: Callable[[Step, list[list[int]]], T]) -> T:
        """Deals the step. If memory runs out, it is dealt again in smaller micro-batches."""
        sums = self._sums[step.is_training].copy()
        while True:
            batches = deal(step, self.splits[step.is_training])
            try:
                return work(step, batches)
            except (MemoryError, RuntimeError) as error:
                divisible = filter(self._is_divisible, map(step.select, batches))
                sizes = [sum(group.length for group in groups) for groups in divisible]
                if not (self.on_smaller_batches and is_out_of_memory(error) and sizes):
                    raise
            # Outside that block, where the traceback holds no tensors.
            self._sums[step.is_training] = sums.copy()
            self.model.zero_grad()
            clear_device_cache(garbage_collection=True)
            tokens = max(sizes) // 2
            self.splits = {kind: s._replace(max_tokens=tokens) for kind, s in self.splits.items()}
            parts = [part for group in step.groups for part in self.method.split(group, tokens)]
            step = step._replace(groups=parts)
            self.on_smaller_batches(tokens)

    def _is_divisible(self, groups: list[Group]) -> bool:
        return len(groups) > 1 or len(self.method.split(groups[0], 0)) > 1

    def _loss(self, step: Step, members: list[int]) -> torch.Tensor:
        groups, alpha = step.select(members), self.noise_alpha * step.is_training
        with noisy(self.model.get_input_embeddings(), alpha, [group.length for group in groups]):
            loss, metrics = self.method.loss(groups, self.forward)
        counts = bool(members)  # A filler does not.
        self._sums[step.is_training].update({k: v.detach() * counts for k, v in metrics.items()})
        return loss * counts

    def _take_means(self, is_training: bool) -> dict[str, float]:
        """Of the sums since the last call. Collective."""
        sums, known = self._sums.pop(is_training, None), dict(self._known.pop(is_training, {}))
        if sums:
            totals = self.accelerator.reduce(torch.stack([*sums.values()]), "sum")  # type: ignore[list-item]
            # The ranks that share a micro-batch have all counted it.
            totals = totals * (self.parallelism.dims.data / self.args.world_size)
            known |= dict(zip(sums, totals.tolist(), strict=True))
        return self.method.means(known, known.pop("weight")) if known else {}

    @torch.no_grad()
    def map_groups(self, step: Step, compute: Callable[[list[Group], Forward], list[T]]) -> list[T]:
        """Return a value for each group, without dropout or gradients. The ranks share the work.

        A group that the method splits for lack of memory gives a value for each of its parts.
        """
        self.forward.model = self.model.eval()

        def work(step: Step, batches: list[list[int]]) -> list[tuple[int, T]]:
            each = (zip(m, compute(step.select(m), self.forward), strict=False) for m in batches)
            return list(itertools.chain(*each))

        values = dict(gather_object(self._within_memory(step, work)))
        return [values[index] for index in sorted(values)]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | (self._take_means(True) if "loss" in logs else {}), start_time)

    def evaluate(
        self, eval_dataset: object = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """With several sets, `eval_loss` and `eval_reward` are means over them."""
        metrics: dict[str, float] = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if eval_dataset is not None:
            return metrics
        overall = self.score_answers() if self.score_answers else {}
        if isinstance(self.eval_dataset, dict):
            for kind in self.method.job.metrics.keys() & {"loss", "reward"}:
                each = [metrics[f"{metric_key_prefix}_{name}_{kind}"] for name in self.eval_dataset]
                overall[f"{metric_key_prefix}_{kind}"] = sum(each) / len(each)
        if overall:
            self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
        return metrics | overall

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: _StepLoader, *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        self.forward.model = self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        for step in map(self._prepare, dataloader):
            self._within_memory(step, self._add_losses)
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        metrics = {f"{metric_key_prefix}_{k}": v for k, v in self._take_means(False).items()}
        return EvalLoopOutput(None, None, metrics, dataloader.dataset.examples)

    def _add_losses(self, step: Step, batches: list[list[int]]) -> None:
        for members in batches:
            self._sums[False].update({"loss": self._loss(step, members)})

    # The rest tells the Trainer how to read and count our steps.

    def get_train_dataloader(self) -> _StepLoader:
        return _StepLoader(self.train_dataset, self.args)

    def get_resumed_dataloader(self, dataloader: _StepLoader, num_batches: int) -> _StepLoader:
        return _StepLoader(dataloader.dataset, self.args, first=num_batches)

    def get_eval_dataloader(self, eval_dataset: Steps | str | None = None) -> _StepLoader:
        steps = self.eval_dataset if eval_dataset is None else eval_dataset
        return _StepLoader(self.eval_dataset[steps] if isinstance(steps, str) else steps, self.args)

    def num_examples(self, dataloader: _StepLoader) -> int:
        return dataloader.dataset.examples

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return int(self.train_dataset.batch_size)

    def floating_point_ops(self, step: Step) -> float:
        return self.count_flops(step) / self.args.world_size
