"""A Trainer of transformers whose every batch is one whole optimizer step.

The Trainer still owns the loop, the optimizer, the scheduler and the checkpoints. This subclass
replaces what happens within a step: the `Method` (the objective, such as DPO) prepares the step,
the step is split into micro-batches, and their gradients are accumulated.
"""

import concurrent.futures
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedConfig, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from determined_llm.forward.noise import noisy
from determined_llm.inference.model import InferenceModel
from determined_llm.parallel.ddp import Parallelism
from determined_llm.parallel.upstream import ParallelTrainer
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods import LossSums, Method
from determined_llm.training.metrics import BatchMetrics, MetricSums, detached
from determined_llm.training.micro_batches import MicroBatch, StepRunner
from determined_llm.training.policy import Policy
from determined_llm.training.prefix_sharing import PrefixSharing
from determined_llm.training.steps import Step, Steps


class StepTrainer(ParallelTrainer):
    """Trains a model by a `Method`, on data sets that are `Steps`. Every rank makes the same calls.

    Call `open` once before the first forward pass. It is separate from the constructor because a
    sharded or tensor-parallel model can run only after `train` has wrapped it.
    """

    def __init__(
        self,
        model: InferenceModel,
        parallelism: Parallelism,
        method_class: type[Method],
        *,
        max_length: int,
        choose_runner: Callable[[], StepRunner],
        count_flops: Callable[[Step], float],
        further_scores: Callable[[Policy], dict[str, float]],
        **trainer_arguments: object,
    ) -> None:
        """Set up the Trainer for a model that still has the weights that the job began with.

        Args:
            model: The weights to train, with their plan and trial.
            max_length: The most tokens in a sequence, with any that the method samples.
            choose_runner: Tests and selects the forward pass and its kernels. `open` calls it.
            count_flops: Returns the FLOPs of a step, summed over all ranks.
            further_scores: Returns metrics to add to each validation, such as those of generated
                answers.
            trainer_arguments: The Trainer's own, such as `args` and `train_dataset`.
        """
        super().__init__(
            parallelism, model=model.weights, data_collator=_unchanged, **trainer_arguments
        )
        self.job = model.job
        self.policy = Policy(model, self, parallelism)
        self._method_class = method_class
        self._max_length = max_length
        self._choose_runner = choose_runner
        self._count_flops = count_flops
        self._further_scores = further_scores
        self._training_sums = MetricSums()
        self._validation_sums = MetricSums()

        # Turn the Trainer's NEFTune off and apply our own. The Trainer's would scale the noise by
        # the length of the whole concatenated micro-batch instead of each example's length.
        self.noise_alpha = self.args.neftune_noise_alpha or 0.0
        self.neftune_noise_alpha = None
        # Turn `use_cache` on again. The Trainer turned it off, and the config would be saved that
        # way.
        self.model.config.use_cache = True
        parallelism.attach(self)
        self._first_weights = self._copy_trained_weights() if self.job.has_reference else {}
        if self.job.disables_dropout:
            for module in self.model.modules():
                _set_rates(module, dict.fromkeys(_dropout_rates(module), 0.0))

    def _copy_trained_weights(self) -> dict[torch.nn.Parameter, torch.Tensor]:
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        return {weight: self.parallelism.stored(weight).detach().clone() for weight in trained}

    def open(self) -> None:
        """Choose how the model is run, and build the method, which may load further models."""
        self.runner = self._choose_runner()
        model = self.policy.model
        with self._training_config(), model.plan.autocast():
            self._sharing = PrefixSharing(
                self.runner,
                model.note_optimization,
                has_noise=bool(self.noise_alpha),
                may_regroup=not self.job.method_settings.loss_over_micro_batch,
            )
        context = TrainingContext(
            self, self.parallelism, self.runner, self.policy, self._first_weights, self._max_length
        )
        self.method = self._method_class(self.job, context)

    def main_metric(self) -> tuple[str, bool]:
        """Return the validation metric that ranks checkpoints, and whether smaller is better."""
        if named := self.args.metric_for_best_model:
            return f"eval_{named.removeprefix('eval_')}", not self.args.greater_is_better
        name, smaller_is_better = next(iter(self.job.metrics.items()))
        return f"eval_{name}", smaller_is_better

    # Training

    def get_batch_samples(self, steps: Iterator[Step], *_: object) -> tuple[list[Step], None]:
        """Return `([prepared step], None)`, or `([], None)` when the epoch has no steps left.

        Calling `Method.prepare` here lets the Trainer count tokens and FLOPs on what is really run.
        """
        if hasattr(self.optimizer, "train"):  # Schedule-free optimizers have train and eval modes.
            self.optimizer.train()
        return [self._prepare(step) for step in itertools.islice(steps, 1)], None

    def _prepare(self, step: Step) -> Step:
        prepared = self.method.prepare(step)
        sums = self._training_sums if step.is_training else self._validation_sums
        sums.add_step(prepared.weight, prepared.metrics)
        return prepared

    def training_step(self, model: torch.nn.Module, step: Step, _: object = None) -> torch.Tensor:
        """Compute a whole step's gradients. The result's mean over the ranks is the step's loss.

        `model` is the wrapped model, through which the ranks combine their gradients.
        """
        model.train()
        self.runner.forward.model = model
        with self._training_config():
            return self.runner.run(step, lambda batches: self._accumulate(step, batches))

    def _training_config(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model's config has the dropout rates of training."""
        if self.job.disables_dropout:
            return _without_dropout_in(self.model.config)
        return contextlib.nullcontext()

    def _accumulate(self, step: Step, batches: list[MicroBatch]) -> torch.Tensor:
        self._seed_dropout()
        self._sharing.begin_step(step)
        # Multiply by the data-parallel size, because gradients and the logged loss are averaged
        # over the ranks and we want their sum.
        scale = self.runner.training_split.ranks / step.weight
        total = torch.zeros((), device=self.args.device)
        reported = []
        for batch in batches:
            with self.parallelism.accumulate(self, last=batch is batches[-1]):
                loss, metrics = self._loss(batch, self.noise_alpha)
                loss = loss * scale
                self.accelerator.backward(loss)
            if not batch.is_filler:
                self._sharing.count_pass()
            total += loss.detach()
            reported.append(metrics)
        _add_metrics(self._training_sums, batches, reported)
        return total

    def _seed_dropout(self) -> None:
        """Make dropout depend on the step and the rank alone, not on what ran before."""
        stream = self.args.process_index // self.parallelism.dims.tensor
        entropy = np.random.SeedSequence([self.args.seed, self.state.global_step, stream])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _loss(self, batch: MicroBatch, noise_alpha: float) -> LossSums:
        lengths = [group.length for group in batch.groups]
        with noisy(self.model.get_input_embeddings(), noise_alpha, lengths):
            loss, metrics = self.method.loss(batch.groups, self.runner.forward)
        return LossSums(loss * 0 if batch.is_filler else loss, detached(metrics))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the method's metrics to the Trainer's log of the training loss."""
        if "loss" in logs:
            logs = logs | self._take_training_metrics()
        super().log(logs, start_time)

    def _take_training_metrics(self) -> dict[str, float]:
        """Return the means since the last call, and begin new sums."""
        means = self._means(self._training_sums)
        self._training_sums = MetricSums()
        return means | self.method.derived_metrics(means, is_training=True)

    def _means(self, sums: MetricSums) -> dict[str, float]:
        copies = self.args.world_size // self.parallelism.dims.data
        return sums.means(self.accelerator, copies)

    # Validation

    def evaluate(
        self, eval_dataset: object = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Validate on every set, and add the scores that belong to no single set.

        With several sets, `eval_loss` and `eval_reward` are the means over the sets.
        """
        metrics: dict[str, float] = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if eval_dataset is not None:  # The Trainer calls this method again for each of the sets.
            return metrics
        overall = self._further_scores(self.policy)
        if isinstance(self.eval_dataset, dict):
            for kind in self.job.metrics.keys() & {"loss", "reward"}:
                each = [metrics[f"{metric_key_prefix}_{name}_{kind}"] for name in self.eval_dataset]
                overall[f"{metric_key_prefix}_{kind}"] = sum(each) / len(each)
        if overall:
            self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
        return metrics | overall

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: "_StepLoader", *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        """Return the loss and the method's metrics on one validation set."""
        self.runner.forward.model = self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        self._validation_sums = MetricSums()
        for step in dataloader:
            self.runner.run(self._prepare(step), self._validate)
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        means = self._means(self._validation_sums)
        means |= self.method.derived_metrics(means, is_training=False)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        return EvalLoopOutput(None, None, metrics, dataloader.dataset.examples)

    def _validate(self, batches: list[MicroBatch]) -> None:
        reported: list[BatchMetrics] = []
        for batch in batches:
            loss, metrics = self._loss(batch, noise_alpha=0.0)
            reported.append({**metrics, "loss": loss})
        _add_metrics(self._validation_sums, batches, reported)

    # The rest tells the Trainer how to read and count our steps.

    def get_train_dataloader(self) -> "_StepLoader":
        """Return a loader of whole steps, which gives every rank the same ones."""
        return self._loader(self.train_dataset)

    def get_resumed_dataloader(self, dataloader: "_StepLoader", num_batches: int) -> "_StepLoader":
        """Return a loader that begins after `num_batches` steps, without reading those."""
        return self._loader(dataloader.dataset, first=num_batches)

    def get_eval_dataloader(self, eval_dataset: Steps | str | None = None) -> "_StepLoader":
        """Return a loader for a validation set, which may be given by its name."""
        steps = self.eval_dataset if eval_dataset is None else eval_dataset
        return self._loader(self.eval_dataset[steps] if isinstance(steps, str) else steps)

    def _loader(self, steps: Steps, first: int = 0) -> "_StepLoader":
        def note_coming(step: Step | None) -> None:
            self.runner.coming = step

        looks_ahead = self.parallelism.has_pictures
        return _StepLoader(steps, self.args, first, note_coming if looks_ahead else None)

    def num_examples(self, dataloader: "_StepLoader") -> int:
        """Return the examples in an epoch. The Trainer's own would count the steps."""
        return dataloader.dataset.examples

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        """Return the examples in a step, over all ranks."""
        return int(self.train_dataset.batch_size)

    def floating_point_ops(self, step: Step) -> float:
        """Return one rank's share of a step's FLOPs. The Trainer adds up the ranks' shares.

        The Trainer calls it after the step has run. A prefix that was not computed does not count.
        """
        copies = self.args.world_size // self.parallelism.dims.data
        skipped = self._count_flops(self._sharing.skipped) / copies
        return self._count_flops(step) / self.args.world_size - skipped


def _add_metrics(sums: MetricSums, batches: list[MicroBatch], reported: list[BatchMetrics]) -> None:
    """Add a step's metrics. Call it after the last pass, so that an OOM retry counts only once."""
    for batch, metrics in zip(batches, reported, strict=True):
        sums.add_micro_batch(metrics, is_filler=batch.is_filler)


class _StepLoader(DataLoader[Step]):
    """Loads an epoch's steps in order, from the step `first` on.

    If there is a `note_coming`, it gets the following step, or None, before each step is yielded.
    """

    dataset: Steps

    def __init__(
        self,
        steps: Steps,
        args: TrainingArguments,
        first: int = 0,
        note_coming: Callable[[Step | None], None] | None = None,
    ) -> None:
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
        self._note_coming = note_coming

    def __iter__(self) -> Iterator[Step]:  # type: ignore[override]
        steps = _one_ahead(super().__iter__())
        return _announcing(steps, self._note_coming) if self._note_coming else steps


def _unchanged(step: Step) -> Step:
    return step


def _leave_process_group(_: int) -> None:
    # Give the loader's worker its own OS process group. Otherwise a signal to the job's group would
    # kill the worker before the checkpoint for a pause is saved.
    os.setpgrp()


def _one_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """Yield the steps, while a thread reads the next one."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, steps, None)
        while (step := coming.result()) is not None:
            coming = thread.submit(next, steps, None)
            yield step


def _announcing(steps: Iterator[Step], note: Callable[[Step | None], None]) -> Iterator[Step]:
    """Yield the steps, and before each, call `note` with the one that follows it."""
    step = next(steps, None)
    while step is not None:
        coming = next(steps, None)
        note(coming)
        yield step
        step = coming


def _dropout_rates(holder: object) -> dict[str, float]:
    """Return the dropout rates among a module's or a config's attributes, by attribute name.

    Rates also occur outside `Dropout` modules. For example, attention stores its rate as a float.
    """
    word = "p" if isinstance(holder, torch.nn.Dropout) else "drop"
    attributes = vars(holder).items()
    return {name: value for name, value in attributes if word in name and isinstance(value, float)}


def _set_rates(holder: object, rates: dict[str, float]) -> None:
    for name, rate in rates.items():
        setattr(holder, name, rate)


@contextlib.contextmanager
def _without_dropout_in(config: PreTrainedConfig) -> Iterator[None]:
    """Zero a config's dropout rates, which some models, such as Falcon, read in each pass.

    They are put back afterwards, since the config is saved with the model.
    """
    rates = _dropout_rates(config)
    _set_rates(config, dict.fromkeys(rates, 0.0))
    try:
        yield
    finally:
        _set_rates(config, rates)
