"""The task `export`: one folder that plain transformers loads, and copies of it elsewhere."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from determined_llm.config.job import Job
from determined_llm.evaluation.export_proof import require_gguf_head, write_verified
from determined_llm.models import lineage
from determined_llm.models.card import model_card
from determined_llm.models.gguf import Gguf
from determined_llm.models.loading import ModelSpec, load_tokenizer
from determined_llm.models.names import is_tokenizer_alone, resolve
from determined_llm.models.publishing import HubRepository
from determined_llm.plan import Plan
from determined_llm.records.job_file import read_job_file
from determined_llm.rendering.serving import prepare_for_servers
from determined_llm.runtime.folders import FolderAction
from determined_llm.runtime.output_store import Output
from determined_llm.runtime.trial import Trial
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


def run(plan: Plan, trial: Trial) -> None:
    """Write the job's model or tokenizer to its `output`, and send copies where the job asks.

    All ranks call this, and only the chief (rank 0) does the work.
    """
    if not trial.ranks.is_chief:
        return
    job = plan.job
    # These two check their settings when they are made, so a mistake shows before any work.
    hub = HubRepository(job.export.hub, job.export.public) if job.export.hub else None
    gguf = Gguf(job.export) if job.export.gguf else None
    source = resolve(str(job.base_model.name))
    # `fill` writes the export's files into the folder that it is given.
    fill: FolderAction
    if is_tokenizer_alone(source):
        if gguf:
            raise UserError(f"hyperparameters.export.gguf: {source} is a tokenizer. Remove it.")
        output = Output(trial, job.output, "export", "an exported tokenizer", [source])
        tokenizer = load_tokenizer(source)
        lineage.drop_private_labels(tokenizer, source)
        fill = tokenizer.save_pretrained
    else:
        spec = ModelSpec.of(job.base_model)
        if gguf:
            gguf.check(spec)
        sources = [source, spec.location.weights, spec.location.tokenizer]
        output = Output(trial, job.output, "export", "an export", sources)
        fill = functools.partial(_write_model, job, spec, read_job_file(Path(source)), gguf)
    output.refuse_if_foreign()
    output.write(fill, _destinations(job, trial, output, hub))
    output.deliver()
    trial.report_progress(1.0)
    log.info("Finished. The export is in %s", output.where)


def _write_model(
    job: Job, spec: ModelSpec, trained: dict[str, Any], gguf: Gguf | None, folder: Path
) -> None:
    """Fill the folder with the export. `trained` is the `job.yaml` saved with the model."""
    lineage.drop_private_labels(spec.tokenizer, spec.location.tokenizer)
    prepare_for_servers(spec.tokenizer)
    config, notes = write_verified(spec, folder, functools.partial(_finite_copy, job))
    lineage.copy_prompts(spec.location, folder)
    if gguf:
        gguf.add_to(folder, spec)
        require_gguf_head(spec, config, folder)
    tokenizer = None if spec.is_reward_model else spec.tokenizer
    card = model_card(trained, spec.location, config, notes, tokenizer)
    files.write_text(folder / "README.md", card)


def _finite_copy(job: Job, name: str, weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of a weight for saving. Raise UserError if it has NaN or infinity.

    For an f16 GGUF export, also raise if the weight would overflow in float16.
    """
    copy = weight.detach().clone()
    narrowest = copy.half() if str(job.export.gguf).lower() == "f16" else copy
    if copy.is_floating_point() and not narrowest.isfinite().all():
        if narrowest.dtype == torch.float16 and not copy.isnan().any():
            remedy = "float16 holds nothing over 65,504. Export it as bfloat16 or float32."
        else:
            remedy = "Its training diverged. Export an earlier checkpoint, or train it again."
        raise UserError(f"{job.base_model.name} is not exported, as {name} is not finite. {remedy}")
    return copy


def _destinations(
    job: Job, trial: Trial, output: Output, hub: HubRepository | None
) -> list[FolderAction]:
    """Return a function for each extra destination: the model registry, DVC or the Hub.

    Each function takes the finished folder, and sends it to its destination.
    """
    export = job.export
    destinations: list[FolderAction] = []
    if export.registry:
        from determined_llm.runtime.registry import registrar

        destinations.append(registrar(trial, export.registry))
    if export.dvc:
        parents = output.folder.resolve().parents if output.folder else []
        if not any((parent / ".dvc").is_dir() for parent in parents):
            raise UserError(
                f"hyperparameters.export.dvc: {output.where} lies in no DVC project. "
                "Run `dvc init` in a folder above it."
            )
        destinations.append(_add_to_dvc)
    if hub:
        destinations.append(hub.push)
    return destinations


def _add_to_dvc(folder: Path) -> None:
    def dvc(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "dvc", *arguments]
        return subprocess.run(command, cwd=folder.parent, capture_output=True, text=True)

    has_remote = dvc("config", "core.remote").returncode == 0
    for action in ("add", "push") if has_remote else ("add",):
        result = dvc(action, "--", folder.name)
        if result.returncode:
            reason = " ".join(result.stderr.split())
            raise UserError(f"The export is in {folder}, but `dvc {action}` failed: {reason:.400}")
    pushed = "and pushed it" if has_remote else "which has no default remote to push to"
    log.info("Added it to DVC, %s. Commit %s.dvc to git.", pushed, folder.name)
