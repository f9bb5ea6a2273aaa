"""The commands that write, check and run an experiment file."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from determined_llm.cli import options
from determined_llm.cli.options import Columns, ConfigFile, Overrides, argument, option, switch
from determined_llm.utils import outages
from determined_llm.utils.console import printable
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.libraries import quiet_libraries

if TYPE_CHECKING:
    from determined_llm.local.repeating import OpenedExperiment

PANEL = "Train"
app = typer.Typer()
command = functools.partial(options.command, app, PANEL)


def _open(
    file: Path, overrides: list[str] | None, out: Path | None = None, slots: int | None = None
) -> "OpenedExperiment":
    """Read an experiment file. For a run's `job.yaml`, also change to that run's working folder."""
    from determined_llm.local.repeating import open_experiment

    opened = open_experiment(file, overrides or (), out, slots)
    opened.enter()
    return opened


@command("detllm init work --recipe qlora --data chats.jsonl")
def init(
    folder: Annotated[Path, argument("DIR", "A new or empty folder.")],
    recipe: Annotated[
        str, option("NAME", "Such as classifier, qlora, dpo, grpo or evaluate.")
    ] = "const",
    model: Annotated[str | None, option("MODEL", "Your own model.", "--model")] = None,
    data: Annotated[Path | None, option("FILE", "Your own data.")] = None,
    columns: Columns = None,
) -> None:
    """Write an experiment folder that runs here and on a cluster."""
    from determined_llm.cli import scaffold

    can_read_data = scaffold.create(folder, recipe, model, data, options.roles(columns))
    if not can_read_data:
        print(f"Wrote {folder}. Correct `data` in its const.yaml, or delete it and run this again")
        print("with your columns, as in --column prompt=Subject --column completion=Queue.")
        return
    print(f"Wrote {folder}. In it, run one of these:")
    print("  detllm run const.yaml               # on this machine")
    print("  det experiment create const.yaml .  # on a cluster")


@command("detllm data const.yaml --examples 5")
def data(
    file: ConfigFile,
    overrides: Overrides = None,
    examples: Annotated[
        int, option("N", "How many to show of each source. Default: 2.", min=0)
    ] = 2,
    as_json: Annotated[
        bool, switch("--json", "Print each training example's tokens and labels.")
    ] = False,
) -> None:
    """Show what a job will train on."""
    experiment = _open(file, overrides).experiment
    from determined_llm.data.tokens import preview, summary
    from determined_llm.local.run import checked_job
    from determined_llm.models.loading import ModelSpec
    from determined_llm.training.inputs import encoding_config, load_inputs

    quiet_libraries()
    job = checked_job(experiment, experiment.slots)
    if job.model is None or job.data is None:
        raise UserError(f"Task {job.task} makes no examples. Name a training or prepare job.")
    if as_json:
        inputs = load_inputs(job)
        summary.log_summary(summary.summarize(inputs.data))
        preview.print_json_lines(inputs.data)
        return
    large = preview.large_sources(job.data) if examples else []
    if large:
        recipe = encoding_config(job, ModelSpec.for_job(job))
        preview.print_first_rows(job.data, large, recipe, examples)
    inputs = load_inputs(job)
    shown = [opened.source.path for opened in large]
    preview.print_preview(inputs.data, inputs.model.tokenizer, examples, shown)


@command("detllm check const.yaml --device-memory 24")
def check(
    file: ConfigFile,
    overrides: Overrides = None,
    local: Annotated[
        bool, switch("--local", "Check it for this machine, not for a cluster.")
    ] = False,
    device_memory: Annotated[
        float | None, option("GB", "Also say whether it fits a device.", min=0)
    ] = None,
    rehearse: Annotated[
        bool, switch("--rehearse", "Also run a few steps, with a pause and a resume.")
    ] = False,
) -> None:
    """Find a file's mistakes before it queues, and estimate its memory."""
    from determined_llm.preflight.slips import start_check

    experiment = _open(file, overrides).experiment
    start_check(experiment, local=local)
    quiet_libraries()
    from determined_llm.pipeline.checking import check_pipeline
    from determined_llm.preflight import check, rehearsal

    examine = check_pipeline if experiment.is_pipeline else check.check
    findings = examine(experiment, local, device_memory)
    for note in findings.notes:
        print(printable(note), flush=True)
    raise_problems(findings.problems)
    if rehearse:
        rehearsal.rehearse(experiment)
    print(f"Found no problem in {file}.")


@command("detllm run const.yaml --config training.learning_rate=2e-4")
def run(
    file: ConfigFile,
    overrides: Overrides = None,
    slots: Annotated[
        int | None, option("N", "GPUs or CPU processes to use; in a search, for all trials.", min=1)
    ] = None,
    out: Annotated[Path | None, option("DIR", "The run folder. Default: runs/NAME.")] = None,
    resume: Annotated[str | None, option("CHECKPOINT", "Go on from this folder or UUID.")] = None,
    track: Annotated[bool, switch("--track", "Show the run in the Web UI of DET_MASTER.")] = False,
) -> None:
    """Run an experiment file on this machine. Ctrl-C pauses; the same command resumes."""
    from determined_llm.preflight.slips import start_run
    from determined_llm.records.places import refuse_taken_file
    from determined_llm.records.run_folder import RunFolder
    from determined_llm.runtime.detignore import leave_out_run

    typed_in = Path.cwd()
    opened = _open(file, overrides, out, slots)
    experiment = opened.experiment
    out = opened.out
    slots = opened.slots
    if resume and Path.cwd() != typed_in and (typed_in / resume).exists():
        resume = str(typed_in / resume)
    if experiment.is_pipeline and (resume or track):
        flag = "--resume" if resume else "--track"
        raise UserError(f"{flag} serves a single trial. Remove it.")
    folder = out or experiment.default_folder
    start_run(experiment, resumes=bool(resume) or RunFolder(folder).has_trained())
    from determined_llm.local.run import run_experiment

    refuse_taken_file(folder / "run.json", own_run=folder)
    leave_out_run(folder)
    with outages.writing_to(folder):
        if not experiment.is_pipeline:
            raise typer.Exit(run_experiment(experiment, slots, out, resume, track))
        from determined_llm.pipeline.local import run_pipeline

        run_pipeline(experiment, slots, out)
