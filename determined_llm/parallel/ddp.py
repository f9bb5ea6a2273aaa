"""`Parallelism`, the interface of all distributed backends. The base class implements DDP."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from determined_llm.callback.resharding import inner_optimizer
from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.parallel import muon, saving
from determined_llm.parallel.checkpoints import ShardedState

AS_ADAMW: dict[str, object] = {"optim": "adamw_torch_fused", "optim_args": None}
"""Training arguments that select AdamW, so that our own optimizers can reuse AdamW's options."""


class Parallelism:
    """Places a job's weights on the ranks. This base class is DDP, or a single process.

    A subclass overrides what it does differently. All ranks must make the same calls in the same
    order, since a subclass may communicate in any of them. A job goes through them like this:

        args = TrainingArguments(**values | parallelism.trainer_arguments())
        model = parallelism.load(make_model, args)
        trainer = ParallelTrainer(parallelism, model=model, args=args)
        parallelism.attach(trainer)
        trainer.optimizer_cls_and_kwargs = parallelism.optimizer(args, steps)

        for batch in micro_batches:  # Within each training step.
            with parallelism.accumulate(trainer, last=batch is micro_batches[-1]):
                trainer.accelerator.backward(loss_of(batch))

    Args:
        job: The job that trains.
        dims: The parallel layout. `dims.shards_weights` means FSDP2 or ZeRO-3, and
            `dims.splits_weights` also covers tensor parallelism.
    """

    model: PreTrainedModel
    """The model in training, once `load` has returned."""
    has_pictures = False
    """Whether the data has pictures, so that ranks call the model's tower unequally often.

    Set it before `load`.
    """

    def __init__(self, job: Job, dims: ParallelDims) -> None:
        self.job = job
        self.dims = dims

    # Setting up.

    def trainer_arguments(self) -> dict[str, object]:
        """Return the training arguments that must replace the job's."""
        return {} if self.dims.muon is None else AS_ADAMW

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        """Return the model to train, with its weights in place on this rank's device.

        `make` builds the whole model, with any adapter, as it would for a single process.
        """
        self.model = make()
        # Cast the trainable weights to fp32, since peft leaves `modules_to_save` in the base
        # model's dtype.
        if self.job.lora is not None:
            for weight in self.model.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.float()
        return on_device(self.model, args.device)

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        """Return a further model that is not trained, such as a teacher, which `make` builds.

        If `dims.shards_weights` is true, this model is sharded too, and all ranks must run it
        equally often.
        """
        return on_device(make(), args.device)

    def attach(self, trainer: Trainer) -> None:
        """Adjust a new Trainer, before its `train()` wraps the model."""
        # Skip DDP for a single process. Under a launcher, accelerate would still wrap the model,
        # and DDP keeps an extra copy of the gradients.
        if trainer.args.world_size == 1:
            leave_unwrapped(trainer)

    def optimizer(self, args: TrainingArguments, steps: int) -> tuple[type, dict] | None:
        """Return an optimizer's class and options, or None to use the one that `args` name.

        `steps` is the length of the run. Call it after `load`.
        """
        if self.dims.muon is None:
            return None
        _, options = Trainer.get_optimizer_cls_and_kwargs(args)
        # Turn `fused` off, because a fused optimizer is expected to unscale fp16 gradients itself.
        options["fused"] = False
        options["matrices"] = muon.hidden_matrices(self.model)
        options["muon"] = self.dims.muon
        return muon.Muon, options

    def wrapping(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the Trainer builds its optimizer and wraps the model."""
        return contextlib.nullcontext()

    def before_scheduler(self, trainer: Trainer) -> None:
        """Prepare `trainer.optimizer` just before its learning-rate scheduler is built."""

    # Training.

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Return the context for one micro-batch's forward and backward pass.

        `last` is true for the step's last micro-batch. After its backward pass, the gradients must
        have been averaged over the ranks.
        """
        if last:
            return contextlib.nullcontext()
        return trainer.accelerator.no_sync(trainer.model_wrapped)

    def stored(self, weight: torch.nn.Parameter) -> torch.Tensor:
        """Return the part of a weight that this rank keeps, without copying or communicating.

        Its shape is the backend's choice: the whole weight, some of its rows, or a flat slice.
        """
        return weight

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[torch.nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        """Temporarily replace some weights with `values`, for example to run DPO's reference.

        Each value has the shape of `stored(weight)`.
        """
        parts = [self.stored(weight) for weight in values]
        originals = [part.data for part in parts]
        for part, value in zip(parts, values.values(), strict=True):
            part.data = value.to(part)
        try:
            yield
        finally:
            for part, original in zip(parts, originals, strict=True):
                part.data = original

    @contextlib.contextmanager
    def gathered(self, trainer: Trainer) -> Iterator[bool]:
        """Try to gather the full model on each rank within this block. Yield whether it worked.

        If it yields True, each rank may run forward passes without gradients independently, as
        generation does. If it yields False, all ranks must run the same number of passes. Gathering
        takes the memory of a full model on each rank.
        """
        yield not self.dims.splits_weights

    # Saving and restoring.

    @property
    def saves_file_by_file(self) -> bool:
        """Whether `save_model` must replace the Trainer's saving, which needs the whole model."""
        return False

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return the full values, on every rank, of the entry `name` in the model's state dict."""
        return weight

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        """Write the model and its tokenizer as a Hugging Face folder, gathering block by block."""
        saving.save_model(trainer.model, folder, self.whole, writes=trainer.args.should_save)
        if trainer.args.should_save:
            trainer.processing_class.save_pretrained(folder)

    def sharded_state(self, trainer: Trainer) -> ShardedState | None:
        """Return the object that checkpoints weights and optimizer, or None if the Trainer does."""
        return None

    def save(self, trainer: Trainer, checkpoint: Path) -> None:
        """Add any further state that a resume needs to the folder `checkpoint`."""

    def restore(self, trainer: Trainer, checkpoint: Path) -> None:
        """Read what `save` wrote, once the Trainer has restored the model and the optimizer."""

    def describe(self, trainer: Trainer) -> dict[str, object]:
        """Return a summary of the wrapper, the optimizer and the parameter counts for `run.json`.

        `parameters_held` and `parameters_updated` count only this rank's part.
        """
        model = trainer.model
        wrapped = trainer.model_wrapped
        optimizer = inner_optimizer(trainer.optimizer)
        bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)  # bitsandbytes'.
        updated = [weight for group in optimizer.param_groups for weight in group["params"]]
        return {
            "wrapper": None if wrapped is model else type(wrapped).__name__,
            "optimizer": type(optimizer).__name__ + (f" ({bits}-bit)" if bits else ""),
            "parameters": model.num_parameters(),
            "parameters_held": sum(self.stored(weight).numel() for weight in model.parameters()),
            "parameters_updated": sum(self.stored(weight).numel() for weight in updated),
        }


def on_device(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Move a model to `device`. A quantized model is left on the device that it was loaded on."""
    return model if getattr(model, "is_quantized", False) else model.to(device)


def leave_unwrapped(trainer: Trainer) -> None:
    """Keep accelerate from wrapping the Trainer's model in DDP. It still adds mixed precision."""
    prepare = trainer.accelerator.prepare_model
    trainer.accelerator.prepare_model = functools.partial(prepare, evaluation_mode=True)
