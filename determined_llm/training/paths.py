"""Chooses how a trainer runs its model, and notes each choice in `run.json`."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from determined_llm.forward import Forward, kernels
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.experts import grouped_forwards
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import Verdict, make_flat, share_prefixes
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.multimodal import towers_of
from determined_llm.models.traits import ModelTraits
from determined_llm.plan import Plan
from determined_llm.runtime.trial import Trial
from determined_llm.training.steps import Split
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

Note = Callable[[str, object, str | None], None]


def choose_forward(plan: Plan, trial: Trial, trainer: StepTrainer, max_length: int) -> None:
    """Flat if that is proved, else padded; then the kernels. Collective."""
    job, model, args, dims = plan.job, trainer.model, trainer.args, plan.dims
    traits = ModelTraits.of(causal_lm_of(model))
    if trial.ranks.is_chief:
        for warning in plan.warnings(traits):
            log.warning("%s", warning)
    forward = open_forward(plan, model, max_length, trial.note_path, traits.router_weight(job.spec))
    _, rows, eval_rows, max_tokens = plan.batch
    if isinstance(forward, PaddedForward) and plan.padding == "max_length":
        max_length += job.rows == "ranked"  # A token follows the one that is scored.
        rows = max(1, min(rows, max_tokens // (max_length * job.spec.sequences)))
        eval_rows, forward.shape = min(rows, eval_rows), (rows * job.spec.sequences, max_length)
    if job.answer_tokens and plan.padding != "max_length":  # A prompt becomes several answers.
        rows, eval_rows = (count * job.grpo.num_generations for count in (rows, eval_rows))
    rank = args.process_index // (args.world_size // dims.data)
    split = Split(
        rank, dims.data, rows, max_tokens * dims.sequence, isinstance(forward, PaddedForward)
    )
    trainer.splits = {True: split, False: split._replace(max_examples=eval_rows)}
    trainer.forward = forward
    if trainer.method.shares_prompts and isinstance(forward, FlatForward):
        with _as_it_will_run(plan, model):
            reason = share_prefixes(forward)
        trial.note_path("shared_prompts", not reason, reason)
    # Other ranks would be waiting in a collective, and a sharded optimizer keeps its own gradients.
    if args.world_size == 1 and dims.stage is None and plan.padding != "max_length":
        trainer.on_smaller_batches = lambda tokens: trial.note_path(
            "micro_batch_tokens", tokens, "larger ones ran out of memory"
        )
    trial.note_path("micro_batch_tokens", max_tokens)
    if job.mlp_tile_tokens:
        tiled = kernels.tiled_feed_forwards(model, job.mlp_tile_tokens)
        kernels.install(tiled)
        trial.note_path("tiled_layers", len(tiled))
    if job.fp8:  # After the proof, whose tolerance it would exceed.
        trial.note_path("fp8_layers", kernels.multiply_in_fp8(model))
    with plan.autocast():
        _compile(plan, trial.note_path, forward)


def open_forward(
    plan: Plan,
    model: torch.nn.Module,
    max_length: int,
    note: Note,
    router_weight: float = 0.0,
) -> Forward:
    """For a trained or a frozen model. Collective."""
    job, dims, device = plan.job, plan.dims, plan.device
    reason, layers = Verdict(None, {})
    if plan.padding in (None, "none"):
        with _as_it_will_run(plan, model):
            reason, layers = make_flat(model, max_length, dims.shards_weights)
    if reason and plan.padding:
        key = (
            "padding"
            if job.padding
            else "parallel.sequence"
            if dims.sequence > 1
            else "model.attention"
        )
        raise UserError(f"hyperparameters.{key}: this model needs padding, as {reason}. Remove it.")
    if reason or plan.padding not in (None, "none"):
        note("forward", "padded", reason)
        return PaddedForward(model, device, router_weight)
    note("forward", "flat", None)
    flat = FlatForward(model, device, router_weight)
    used, reason = choose_kernels(model, layers, plan.attention_kernels, plan.precision.products)
    if reason and job.base_model.attention == "flash":
        raise UserError(f"hyperparameters.model.attention: flash fails here ({reason}). Remove it.")
    note("attention", " and ".join(used) or None, reason)
    if not dims.splits_weights and (grouped := grouped_forwards(model)):
        with plan.autocast():
            reason = kernels.install_if_proved(flat, grouped, with_gradients=True)
        note("grouped_experts", 0 if reason else len(grouped), reason)
    if dims.sequence > 1:
        flat.group = SequenceGroup.of(dims.sequence)
        note("sequence_slots", dims.sequence, None)
    return flat


def _as_it_will_run(plan: Plan, model: torch.nn.Module) -> AbstractContextManager[object]:
    """A trained head on half-precision weights needs autocast. Without it a proof is stricter."""
    is_mixed = len({weight.dtype for weight in model.parameters()}) > 1
    return plan.autocast() if is_mixed else contextlib.nullcontext()


def _compile(plan: Plan, note: Note, forward: Forward) -> None:
    options, is_asked = plan.compile_options, plan.compile_options is not None
    is_proved = plan.fuses_by_default and isinstance(forward, FlatForward)
    if not is_asked and not is_proved:
        return
    blocks = kernels.compiled_blocks(forward.model, options or {})
    reason = None if blocks else "this model's blocks cannot be found"
    if is_proved:
        assert isinstance(forward, FlatForward)
        refusal = kernels.fuse_loss(forward, plan.precision.products, {})
        note("fused_loss", not refusal, refusal)
    if is_proved and blocks:
        alone = FlatForward(forward.model, plan.device)  # Without cutting the sequences.
        reason = kernels.install_if_proved(alone, blocks, not plan.dims.splits_weights)
    else:
        kernels.install(blocks)
    if reason and is_asked:
        raise UserError(f"hyperparameters.training.torch_compile: {reason}. Remove it.")
    note("compiled_blocks", 0 if reason else len(blocks), reason)


def note_what_is_in_force(trial: Trial, trainer: StepTrainer) -> None:
    """Once the wrapper and the optimizer exist."""
    args, model = trainer.args, trainer.model
    mixed = next((name for name in ("bf16", "fp16") if getattr(args, name)), None)
    trial.note_paths(
        device=args.device.type,
        slots=args.world_size,
        precision=mixed or str(model.dtype).removeprefix("torch."),
        **trainer.parallelism.describe(trainer),
    )
    if trainer.noise_alpha:
        trial.note_paths(neftune=trainer.noise_alpha)
    causal_lm = causal_lm_of(model)
    towers = [causal_lm.get_submodule(name) for name in towers_of(causal_lm)]
    if towers and not any(w.requires_grad for tower in towers for w in tower.parameters()):
        trial.note_paths(frozen_towers=len(towers))
    steps, size = trainer.state.max_steps, trainer.train_dataset.batch_size
    log.info("Training for %d steps of %d examples.", steps, size)
    taken = (f"{name}={value}" for name, value in trial.paths.items() if value is not None)
    log.info("Details: %s.", ", ".join(taken))
