"""A Trainer whose every batch is one whole optimizer step."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from determined_llm.callback.metrics import TOKEN_COUNT_KEY
from determined_llm.callback.resharding import innermost
from determined_llm.training.steps import Split, Steps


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

    def __init__(self, steps: Steps, args: TrainingArguments, first: int = 0) -> None:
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
        self.model.config.use_cache = True  # The Trainer turned it off, and it would be saved so.
        self.score_answers: Callable[[], dict[str, float]] | None = None

    def use_split(self, split: Split) -> None:
        self.train_dataset.split = split
        named = (
            self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        )
        for steps in filter(None, named.values()):
            steps.split = dataclasses.replace(split, max_examples=self.args.eval_batch_size)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | (self.other_metrics(True) if "loss" in logs else {}), start_time)

    def other_metrics(self, training: bool) -> dict[str, float]:
        """Collective. Those gathered besides the loss since the last call."""
        return {}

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
        metrics: dict[str, float] = Trainer.evaluate(
            self, eval_dataset, ignore_keys, metric_key_prefix
        )
        if eval_dataset is not None:
            return metrics
        overall = self.score_answers() if self.score_answers else {}
        if isinstance(self.eval_dataset, dict):
            losses = [metrics[f"{metric_key_prefix}_{name}_loss"] for name in self.eval_dataset]
            overall[f"{metric_key_prefix}_loss"] = sum(losses) / len(losses)
        if overall:
            self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
        return metrics | overall

    def parameters_to_update(self) -> int:
        """On this rank. ZeRO-3 hands its optimizer the weights only during a step."""
        flat = getattr(
            getattr(self.deepspeed, "optimizer", None), "fp32_partitioned_groups_flat", None
        )
        groups = innermost(self.optimizer).param_groups
        return sum(w.numel() for w in flat or [w for group in groups for w in group["params"]])

    def num_examples(self, dataloader: _StepLoader) -> int:
        return dataloader.dataset.examples

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._examples_per_step

    @functools.cached_property
    def _parameter_count(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(6 * inputs[TOKEN_COUNT_KEY] * self._parameter_count)

    def training_step(
        self, model: PreTrainedModel, step: dict[str, Any], _: object = None
    ) -> torch.Tensor:
        args, split = self.args, self.train_dataset.split
        # Dropout then depends on the step alone, not on what ran before it.
        entropy = np.random.SeedSequence([args.seed, self.state.global_step, split.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        total = torch.zeros((), device=args.device)
        for batch in step["micro_batches"]:
            with self._combining_gradients(model, batch is step["micro_batches"][-1]):
                # Gradients and the logged loss are averaged over ranks, and we want their sum.
                loss = self._loss(model, batch) * (batch["weight"] / step["weight"] * split.ranks)
                self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def _combining_gradients(self, model: PreTrainedModel, is_last: bool) -> Any:
        if self.is_deepspeed_enabled:
            self.accelerator.sync_gradients = is_last  # The engine steps on the last pass.
            return contextlib.nullcontext()
        combines = is_last and not getattr(innermost(self.optimizer), "compresses", False)
        return contextlib.nullcontext() if combines else self.accelerator.no_sync(model)

    def _loss(self, model: PreTrainedModel, batch: dict[str, Any]) -> torch.Tensor:
        inputs = send_to_device(batch["inputs"], self.args.device, non_blocking=True)
        return self.mean_loss(model, inputs, batch["weight"])

    def mean_loss(
        self, model: PreTrainedModel, inputs: dict[str, Any], weight: int
    ) -> torch.Tensor:
        return model(**inputs)["loss"]

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: _StepLoader, *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        total, weight = torch.zeros((), device=self.args.device), 0
        for step in dataloader:
            weight += step["weight"]
            for batch in step["micro_batches"]:
                total += self._loss(self.model, batch) * batch["weight"]
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        copies = self.args.world_size // dataloader.dataset.split.ranks
        loss = float(self.accelerator.reduce(total, "sum")) / copies / weight
        metrics = {"loss": loss} | self.other_metrics(False)
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        return EvalLoopOutput(None, None, named, dataloader.dataset.examples)
