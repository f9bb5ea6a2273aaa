"""Chooses the fastest correct way to run a model, and records each choice.

The "flat" pass concatenates a micro-batch's sequences without padding, and the "padded" pass is the
model's ordinary forward pass. The flat pass and most kernels are "proved" first: their results on
the loaded model are compared with the unoptimized results, and they are dropped if these differ.
Each choice is written to `run.json`, with the reason for any fallback.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from transformers import Trainer, TrainingArguments

from determined_llm.forward import Forward
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.compiling import (
    CompiledBlocks,
    Compiler,
    fuse_loss,
    leave_last_layers_eager,
    rotate_in_autocasts_dtype,
    warm_up,
)
from determined_llm.forward.experts import grouped_forwards
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat, share_prefixes
from determined_llm.forward.kernels import (
    blocks_of,
    install_if_proved,
    multiply_in_fp8,
    tiled_feed_forwards,
)
from determined_llm.forward.lora_layers import lora_forwards
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.picture_proof import prove_pictures
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.forward.vision import vision_of
from determined_llm.models.forwards import replace_forwards
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.multimodal import towers_of
from determined_llm.models.overflow import overflowing_layer
from determined_llm.models.traits import ModelTraits
from determined_llm.parallel.ddp import Parallelism
from determined_llm.plan import Plan
from determined_llm.runtime.trial import Trial
from determined_llm.training.micro_batches import Split, StepRunner
from determined_llm.training.pictures import set_up_tower
from determined_llm.training.steps import Group
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

NoteChoice = Callable[[str, object, str | None], None]
"""Records a choice as `note(name, value, reason)`. `reason` explains a fallback, or is None."""

_NEVER_RAN = "training does not run its compiled code"


def choose_runner(
    plan: Plan,
    trial: Trial,
    model: torch.nn.Module,
    args: TrainingArguments,
    *,
    max_length: int,
    split_group: Callable[[Group, int], list[Group]],
    has_pictures: bool = False,
) -> StepRunner:
    """Choose the pass, the micro-batches and the kernels for the model in training.

    All ranks must call it, once the model can run.

    Args:
        max_length: The most tokens in a sequence.
        split_group: The method's function for dividing a group after an out-of-memory error.
        has_pictures: Whether any example has a picture.
    """
    job = plan.job
    traits = ModelTraits.of(causal_lm_of(model))
    if trial.ranks.is_chief:
        for warning in plan.warnings(traits):
            log.warning("%s", warning)
    router_weight = traits.router_weight(job.spec)
    forward = open_forward(plan, model, max_length, trial.note_choice, router_weight)
    if has_pictures:
        forward = open_for_pictures(plan, forward, trial.note_choice)
    training_split, validation_split = _choose_splits(plan, args, forward, max_length)
    trial.note_choice("micro_batch_tokens", plan.batch.max_tokens)

    # Prove the LoRA layers before tiling. A tile's checkpoint stops its recomputation by raising,
    # which their proof would take for a failure.
    with plan.autocast():
        _speed_up_lora(plan, trial.note_choice, forward)
    if job.mlp_tile_tokens:
        tiled = tiled_feed_forwards(model, job.mlp_tile_tokens)
        replace_forwards(tiled)
        trial.note_choice("tiled_layers", len(tiled))
    if job.fp8:  # Convert to fp8 after the flat pass's proof, whose tolerance fp8 would exceed.
        trial.note_choice("fp8_layers", multiply_in_fp8(model))
    with plan.autocast():
        _compile(plan, trial.note_choice, forward, max_length)

    def note_smaller_batches(tokens: int) -> None:
        trial.note_choice("micro_batch_tokens", tokens, "larger ones ran out of memory")

    # Retry after an OOM only in one process with whole weights and no fixed batch shape. Other
    # ranks would be waiting in a collective, and a sharded optimizer keeps its own gradients.
    can_retry = args.world_size == 1 and plan.dims.stage is None and plan.padding != "max_length"
    return StepRunner(
        model,
        forward,
        training_split,
        validation_split,
        split_group,
        on_smaller_batches=note_smaller_batches if can_retry else None,
        visions=[vision_of(model)] if has_pictures else [],
    )


def open_for_pictures(plan: Plan, forward: Forward, note: NoteChoice) -> Forward:
    """Return the pass, or the padded pass if the flat one fails its proof with a picture."""
    with _precision_for_proof(plan, forward.model):
        reason = prove_pictures(forward)
    if reason and isinstance(forward, FlatForward):
        if plan.padding == "none":
            raise _needs_padding(plan, reason)
        note("forward", "padded", reason)
        forward = PaddedForward(forward.model, forward.device, forward.router_weight)
    vision = vision_of(forward.model)
    note("picture_features", set_up_tower(vision), None if vision.places_features else reason)
    return forward


def _choose_splits(
    plan: Plan, args: TrainingArguments, forward: Forward, max_length: int
) -> tuple[Split, Split]:
    """Return how training steps and validation steps are divided into micro-batches.

    With `padding: max_length`, this also gives `forward` the one shape of all its passes.
    """
    job = plan.job
    dims = plan.dims
    groups = plan.batch.max_examples
    validation_groups = plan.batch.max_eval_examples
    if isinstance(forward, PaddedForward) and plan.padding == "max_length":
        # A reward model's sequence has a dummy token after the token that is scored.
        width = max_length + 1 if job.data_task.is_reward_model else max_length
        fitting = plan.batch.max_tokens // (width * job.spec.sequences)
        groups = max(1, min(groups, fitting))
        validation_groups = min(groups, validation_groups)
        forward.shape = (groups * job.spec.sequences, width)
    if job.method_settings.added_tokens and plan.padding != "max_length":
        # A prompt becomes several answers, each of which may be a group.
        groups *= job.method_settings.sequences_per_row
        validation_groups *= job.method_settings.sequences_per_row
    processes_per_batch = args.world_size // dims.data
    training = Split(
        rank=args.process_index // processes_per_batch,
        ranks=dims.data,
        max_examples=groups,
        max_tokens=plan.batch.max_tokens * dims.sequence,
        padded=isinstance(forward, PaddedForward),
    )
    return training, training._replace(max_examples=validation_groups)


def open_forward(
    plan: Plan,
    model: torch.nn.Module,
    max_length: int,
    note: NoteChoice,
    router_weight: float = 0.0,
) -> Forward:
    """Return the flat pass if the job allows it and it is proved, and else the padded pass.

    For the flat pass, this also chooses the attention and expert kernels, and sets up sequence
    parallelism and shared prefixes. It raises `UserError` if the job requires the flat pass or
    flash attention and that fails its proof, or if the model overflows in fp16. The model may be
    trainable or frozen. All ranks must call it.

    Args:
        max_length: The most tokens in a sequence.
        router_weight: The factor of a mixture of experts' balancing loss.
    """
    dims = plan.dims
    _refuse_overflow(plan, model)
    if plan.padding not in (None, "none"):
        note("forward", "padded", None)
        return PaddedForward(model, plan.device, router_weight)
    with _precision_for_proof(plan, model):
        verdict = make_flat(model, max_length, dims.shards_weights)
    if verdict.reason and plan.padding == "none":
        raise _needs_padding(plan, verdict.reason)
    if verdict.reason:
        note("forward", "padded", verdict.reason)
        return PaddedForward(model, plan.device, router_weight)

    note("forward", "flat", None)
    flat = FlatForward(model, plan.device, router_weight)
    products = plan.precision.products
    used, reason = choose_kernels(model, verdict.layers, plan.attention_kernels, products)
    if reason and plan.job.base_model.attention == "flash":
        raise UserError(f"hyperparameters.model.attention: flash fails here ({reason}). Remove it.")
    note("attention", " and ".join(used) or None, reason)
    if not dims.splits_weights and (grouped := grouped_forwards(model)):
        with plan.autocast():
            reason = install_if_proved(flat, grouped, with_gradients=True)
        note("grouped_experts", 0 if reason else len(grouped), reason)
    if dims.sequence > 1:
        flat.group = SequenceGroup.of(dims.sequence)
        note("sequence_slots", dims.sequence, None)
    with _precision_for_proof(plan, model):
        share_prefixes(flat)
    return flat


def _refuse_overflow(plan: Plan, model: torch.nn.Module) -> None:
    """Raise `UserError` if the model computes in fp16, and its activations do not fit in that."""
    has_fp16_weights = any(weight.dtype == torch.float16 for weight in model.parameters())
    if plan.precision.mixed != "fp16" and not has_fp16_weights:
        return
    causal_lm = causal_lm_of(model)
    with plan.autocast():
        layer = overflowing_layer(causal_lm)
    if layer:
        raise UserError(
            f"{causal_lm.name_or_path or 'The model'} overflows fp16 in {layer}. Set "
            "`training.fp16: false`, and remove any `dtype: float16`. It then computes in bf16 on "
            "a GPU that has it, and otherwise in fp32."
        )


def _needs_padding(plan: Plan, reason: str) -> UserError:
    """Return the refusal of the setting that forbids padding."""
    key = "parallel.sequence" if plan.dims.sequence > 1 else "model.attention"
    if plan.job.padding:
        key = "padding"
    return UserError(f"hyperparameters.{key}: this model needs padding, as {reason}. Remove it.")


def _precision_for_proof(plan: Plan, model: torch.nn.Module) -> AbstractContextManager[object]:
    """Return autocast if the weights have mixed dtypes, and otherwise a no-op context.

    A trained head on half-precision weights needs autocast. Without autocast, a proof is stricter.
    """
    is_mixed = len({weight.dtype for weight in model.parameters()}) > 1
    return plan.autocast() if is_mixed else contextlib.nullcontext()


def _speed_up_lora(plan: Plan, note: NoteChoice, forward: Forward) -> None:
    """Install the GPU's LoRA layers, if the model has whole weights and they pass their proof."""
    if not plan.fuses_by_default or plan.dims.splits_weights:
        return
    forwards = lora_forwards(blocks_of(forward.model))
    if forwards and isinstance(forward, FlatForward):
        unsplit = dataclasses.replace(forward, group=None)  # Without sequence parallelism.
        reason = install_if_proved(unsplit, forwards, with_gradients=True)
        note("fast_layers", 0 if reason else len(forwards), reason)


def _compile(plan: Plan, note: NoteChoice, forward: Forward, max_length: int) -> None:
    """Compile the model's blocks, if the job asks for that or it is the default on this hardware.

    Where it is the default, the blocks are proved first, and the loss is fused too. A failure is
    recorded at once. A success is recorded only when training is seen to run the compiled code.
    """
    is_asked = plan.compile_options is not None
    is_default = plan.fuses_by_default and isinstance(forward, FlatForward)
    if not is_asked and not is_default:
        return
    observers: dict[str, Callable[[], object]] = {}
    # A reward model has no softmax, and distillation compares whole distributions.
    if is_default and not plan.job.data_task.is_reward_model and not plan.job.teacher:
        assert isinstance(forward, FlatForward)
        compiler = Compiler({})
        if reason := fuse_loss(forward, plan.precision.products, compiler):
            note("fused_loss", False, reason)
        else:
            calls_in_proof = compiler.calls
            observers["fused_loss"] = lambda: compiler.calls > calls_in_proof

    if is_default:
        rotate_in_autocasts_dtype(forward.model)
    if plan.recomputes_activations and not plan.job.fp8:  # fp8 is slow unless it is compiled.
        leave_last_layers_eager(forward.model)
    blocks = CompiledBlocks(forward.model, Compiler(plan.compile_options or {}))
    reason = _install_blocks(plan, forward, blocks, max_length)
    if reason and is_asked:
        raise UserError(f"hyperparameters.training.torch_compile: {reason}. Remove it.")
    if reason:
        note("compiled_blocks", 0, reason)
    else:
        observers["compiled_blocks"] = blocks.count_running
    _note_after_training_passes(forward.model, observers, note)


def _install_blocks(
    plan: Plan, forward: Forward, blocks: CompiledBlocks, max_length: int
) -> str | None:
    """Make the model run its compiled `blocks`, or return why it cannot."""
    if not blocks.forwards:
        return "this model's blocks cannot be found"
    # A sharded optimizer's engine traces the model's passes, and expects a backward pass for each.
    if isinstance(forward, FlatForward) and plan.dims.stage is None:
        unsplit = dataclasses.replace(forward, group=None)  # Without sequence parallelism.
        most_sequences = plan.batch.max_examples * plan.job.method_settings.sequences_per_row
        tokens = min(plan.batch.max_tokens, most_sequences * max_length)
        reason = warm_up(unsplit, blocks.forwards, tokens, max_length, plan.recomputes_activations)
        if reason:
            return reason
        if plan.fuses_by_default:
            with_gradients = not plan.dims.splits_weights
            # Prove the blocks with the eager loss, so that no call of the fused one is counted.
            plain = dataclasses.replace(unsplit, fused_loss=None)
            return install_if_proved(plain, blocks.forwards, with_gradients)
    replace_forwards(blocks.forwards)
    return None


def _note_after_training_passes(
    model: torch.nn.Module, observers: dict[str, Callable[[], object]], note: NoteChoice
) -> None:
    """After each pass that trains `model`, record any change in what the `observers` return."""
    noted: dict[str, object] = {}

    def observe(*_: object) -> None:
        if not (model.training and torch.is_grad_enabled()):
            return
        for name, observer in observers.items():
            value = observer()
            if noted.get(name) != value:
                noted[name] = value
                note(name, value, None if value else _NEVER_RAN)

    model.register_forward_hook(observe)


def note_what_is_in_force(
    trial: Trial, trainer: Trainer, parallelism: Parallelism, noise_alpha: float
) -> None:
    """Record the device, precision, parallelism and optimizer that are actually in use.

    Call it once the Trainer has wrapped the model and built the optimizer. `noise_alpha` is the
    strength of NEFTune's noise.
    """
    args = trainer.args
    model = trainer.model
    mixed = next((name for name in ("bf16", "fp16") if getattr(args, name)), None)
    trial.note_choices(
        device=args.device.type,
        slots=args.world_size,
        precision=mixed or str(model.dtype).removeprefix("torch."),
        **parallelism.describe(trainer),
    )
    if noise_alpha:
        trial.note_choices(neftune=noise_alpha)
    causal_lm = causal_lm_of(model)
    towers = [causal_lm.get_submodule(name) for name in towers_of(causal_lm)]
    tower_weights = [weight for tower in towers for weight in tower.parameters()]
    if towers and not any(weight.requires_grad for weight in tower_weights):
        trial.note_choices(frozen_towers=len(towers))
