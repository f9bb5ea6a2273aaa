"""Puts a job's model, data and arguments together as a Trainer."""

import dataclasses
import functools
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel, TrainingArguments
from transformers.utils import is_torch_xla_available

from determined_llm.callback.resharding import innermost
from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.data.prepared import PreparedData
from determined_llm.forward import kernels
from determined_llm.forward.batches import padded_inputs
from determined_llm.forward.fast_layers import speed_up
from determined_llm.forward.flat import accept_flat_inputs, why_not_flat
from determined_llm.models import hardware
from determined_llm.models.loading import ModelSpec
from determined_llm.training import arguments
from determined_llm.training.steps import Split, Steps
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


class Assembly:
    def __init__(
        self, job: Job, args: TrainingArguments, sizes: arguments.BatchSizes, max_length: int
    ) -> None:
        if args.n_gpu > 1:
            raise UserError(
                f"One process sees {args.n_gpu} GPUs. Start it with `detllm run` or Determined's "
                "torch_distributed launcher, or set CUDA_VISIBLE_DEVICES."
            )
        self._job, self._args, self._sizes, self._max_length = job, args, sizes, max_length
        self._deepspeed = DeepSpeed.of(job)
        self.splits_weights = bool(self._deepspeed and self._deepspeed.splits_weights)
        self._flash = hardware.uses_flash_attention(job, args.bf16 or args.fp16)
        # ZeRO-3's weights can be used only once its engine runs.
        self._proves_late = bool(self._deepspeed and self._deepspeed.stage == 3)
        group = self._deepspeed.tensor_parallel if self._deepspeed else 1
        self._split = Split(
            args.process_index // group,
            args.world_size // group,
            sizes.max_examples,
            sizes.max_tokens,
            counts_tokens=args.process_index % group == 0,
        )

    def _dtype(self) -> torch.dtype:
        job, args = self._job, self._args
        if self._deepspeed:  # It keeps its own fp32 copy of what is trained.
            return args.hf_deepspeed_config.dtype()
        # Weights that are trained stay in fp32, since small updates vanish in half precision.
        default = "bfloat16" if args.bf16 and job.lora is not None else "float32"
        return getattr(torch, job.base_model.dtype or default)

    def build(self, spec: ModelSpec, data: PreparedData, steps: int) -> StepTrainer:
        job, args, sizes = self._job, self._args, self._sizes
        spec.check_trainable(job, self.splits_weights)
        optimizer = arguments.own_optimizer(job, args, steps, args.world_size)
        transformers.set_seed(args.seed)  # New weights, such as an adapter's, depend on it.
        model = spec.for_training(job, self._dtype(), args.device)
        if job.lora is not None and not self._deepspeed:
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data = weight.data.float()  # peft leaves `modules_to_save` as the base is.
        if not self._proves_late and not spec.quantization:
            model.to(args.device)
        if not self.splits_weights and not job.training.get("torch_compile"):
            speed_up(model)
        kind: Any = StepTrainer
        if job.task == "dpo":
            from determined_llm.training.preference import PreferenceTrainer, pair_inputs

            kind, self._split = PreferenceTrainer, dataclasses.replace(self._split, pad=pair_inputs)
        else:
            accept_flat_inputs(model)
            if not self._proves_late:
                self._choose_padding(model)
        in_steps = functools.partial(Steps, split=self._split, pairs=job.task == "dpo")
        eval_size = sizes.max_eval_examples * self._split.ranks
        eval_sets = {source.name: in_steps([source], eval_size) for source in data.validation}
        trainer: StepTrainer = kind(
            examples_per_step=sizes.per_step,
            model=model,
            args=args,
            processing_class=spec.tokenizer,
            train_dataset=in_steps(
                data.train,
                sizes.per_step,
                seed=args.seed if args.data_seed is None else args.data_seed,
                shuffle=args.train_sampling_strategy == "random",
                drop_last=args.dataloader_drop_last,
            ),
            eval_dataset=eval_sets.get("") or eval_sets or None,
        )
        trainer.optimizer_cls_and_kwargs = optimizer
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.remove_callback(transformers.ProgressCallback)
        if job.fp8:  # After the proof, whose tolerance it would exceed.
            kernels.multiply_in_fp8(model)
        if job.training.get("torch_compile"):
            kernels.compile_blocks(job, model)
        return trainer

    def complete(self, trainer: StepTrainer) -> None:
        """Once the engine and the optimizer exist."""
        if self._proves_late:
            self._choose_padding(trainer.model)
        trainer.use_split(self._split)
        self._log_what_is_in_force(trainer)

    def _choose_padding(self, model: PreTrainedModel) -> None:
        job, split = self._job, self._split
        padding = job.padding or ("max_length" if is_torch_xla_available() else None)
        if padding == "max_length":
            rows = max(1, min(split.max_examples, split.max_tokens // self._max_length))
            pad = functools.partial(padded_inputs, shape=(rows, self._max_length))
            self._split = dataclasses.replace(split, max_examples=rows, pad=pad)
            self._args.per_device_eval_batch_size = min(rows, self._args.eval_batch_size)
            return
        if padding != "longest" and job.base_model.attention != "eager":
            reason = why_not_flat(model, self._max_length, self._flash)
            if reason is None:
                log.info("Using the padding-free path, which matched the model's own forward pass.")
                return
            if padding or job.base_model.attention == "flash":
                key = "padding" if padding else "model.attention"
                raise UserError(
                    f"hyperparameters.{key}: this model needs padding, as {reason}. Remove it."
                )
            log.warning(
                "Using the plain padded path. The padding-free one does not fit: %s.", reason
            )
        self._split = dataclasses.replace(split, pad=padded_inputs)

    def _log_what_is_in_force(self, trainer: StepTrainer) -> None:
        args, model, engine = self._args, trainer.model, trainer.model_wrapped
        mixed = next((name for name in ("bf16", "fp16") if getattr(args, name)), None)
        log.info(
            "Training %s of %s parameters for %d steps of %d examples, on %d x %s in %s.",
            f"{_count(p for p in model.parameters() if p.requires_grad):,}",
            f"{_count(model.parameters()):,}",
            trainer.state.max_steps,
            self._sizes.per_step,
            args.world_size,
            args.device.type,
            mixed or str(model.dtype).removeprefix("torch."),
        )
        name = "none" if engine is model else type(engine).__name__
        if trainer.is_deepspeed_enabled:
            name += f", ZeRO stage {int(engine.zero_optimization_stage())}"
            name += f", tensor parallel {engine.autotp_size() or 1}"
        optimizer = innermost(trainer.optimizer)
        bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
        held = sum(getattr(weight, "ds_tensor", weight).numel() for weight in model.parameters())
        log.info(
            "Engine: %s. Optimizer: %s. This rank holds %s parameters, and updates %s.",
            name,
            type(optimizer).__name__ + (f" ({bits}-bit)" if bits else ""),
            f"{held:,}",
            f"{trainer.parameters_to_update():,}",
        )


def _count(weights: Any) -> int:
    """ZeRO-3 empties a weight, and 4-bit storage packs it."""
    return sum(
        getattr(getattr(w, "quant_state", w), "shape", w.shape).numel() or getattr(w, "ds_numel", 0)
        for w in weights
    )
