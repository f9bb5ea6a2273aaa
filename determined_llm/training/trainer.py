"""A Trainer whose every batch is one whole optimizer step."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from determined_llm.callback.metrics import TOKEN_COUNT_KEY
from determined_llm.training.batches import Steps


def _unchanged(step: Any) -> Any:
    return step


def _leave_process_group(_: int) -> None:
    os.setpgrp()  # A signal to the whole group would kill the loader before the pause is saved.


def _one_ahead(steps: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, steps, None)
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            yield step


class _StepLoader(DataLoader[dict[str, Any]]):
    dataset: Steps

    def __init__(self, steps: Steps, args: Any, first: int = 0) -> None:
        super().__init__(
            steps,
            batch_size=None,
            sampler=range(first, len(steps)),
            collate_fn=_unchanged,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            worker_init_fn=_leave_process_group,
        )

    def __iter__(self) -> Any:
        """A thread builds the next step while this one trains."""
        return _one_ahead(super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)


class StepTrainer(Trainer):
    """Its data sets are `Steps`. The loss is the mean over all of a step's labelled tokens."""

    def __init__(self, examples_per_step: int, **kwargs: Any) -> None:
        super().__init__(data_collator=_unchanged, **kwargs)
        self._examples_per_step = examples_per_step

    def get_train_dataloader(self) -> _StepLoader:
        return _StepLoader(self.train_dataset, self.args)

    def get_resumed_dataloader(self, dataloader: _StepLoader, num_batches: int) -> _StepLoader:
        return _StepLoader(dataloader.dataset, self.args, first=num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> _StepLoader:
        steps = self.eval_dataset if eval_dataset is None else eval_dataset
        return _StepLoader(self.eval_dataset[steps] if isinstance(steps, str) else steps, self.args)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """With several sets, `eval_loss` is the mean of their losses."""
        metrics: dict[str, float] = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if eval_dataset is None and isinstance(self.eval_dataset, dict):
            losses = [metrics[f"{metric_key_prefix}_{name}_loss"] for name in self.eval_dataset]
            overall = {f"{metric_key_prefix}_loss": sum(losses) / len(losses)}
            self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
            metrics |= overall
        return metrics

    def num_examples(self, dataloader: _StepLoader) -> int:
        return dataloader.dataset.examples

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._examples_per_step

    @functools.cached_property
    def _parameter_count(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(6 * inputs[TOKEN_COUNT_KEY] * self._parameter_count)

    def training_step(self, model: Any, step: dict[str, Any], _: Any = None) -> torch.Tensor:
        args = self.args
        # Dropout then depends on the step alone, not on what ran before it.
        entropy = np.random.SeedSequence([args.seed, self.state.global_step, args.process_index])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        total = torch.zeros((), device=args.device)
        for batch in step["micro_batches"]:
            is_last = batch is step["micro_batches"][-1]
            with contextlib.nullcontext() if is_last else self.accelerator.no_sync(model):
                # Gradients and the logged loss are averaged over ranks, and we want their sum.
                share = batch["labelled"] / step["labelled"] * args.world_size
                loss = self._mean_loss(model, batch) * share
                self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def _mean_loss(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        inputs = send_to_device(batch["inputs"], self.args.device, non_blocking=True)
        return model(**inputs)["loss"]

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: _StepLoader, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        total, labelled = torch.zeros((), device=self.args.device), 0
        for step in dataloader:
            labelled += step["labelled"]
            for batch in step["micro_batches"]:
                total += self._mean_loss(self.model, batch) * batch["labelled"]
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        loss = float(self.accelerator.reduce(total, "sum")) / labelled
        return EvalLoopOutput(
            None, None, {f"{metric_key_prefix}_loss": loss}, dataloader.dataset.examples
        )
