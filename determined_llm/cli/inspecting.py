"""The commands that show, gather and tidy results."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from determined_llm.cli import options
from determined_llm.cli.options import argument, option, switch
from determined_llm.records.places import FileKind, refuse_other_file, stamped
from determined_llm.storage import files, locks
from determined_llm.utils import strict_json
from determined_llm.utils.console import log, print_table, printable
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import quiet_libraries

app = typer.Typer()
command = functools.partial(options.command, app, "Look at results")


@contextlib.contextmanager
def _replacing(file: Path, *kinds: FileKind) -> Iterator[None]:
    """Lock `file` while the block writes it, and protect files that are not ours to overwrite.

    If `file` exists, it must be an unedited earlier output of one of `kinds`, or `UserError` is
    raised. Afterwards the file is excluded from uploads by `det`, unless it is a best trial's
    config.
    """
    from determined_llm.records.places import refuse_taken_file
    from determined_llm.runtime import detignore

    refuse_taken_file(file)
    with locks.writing_alone(file.resolve(), file):
        refuse_other_file(file, *kinds)
        yield
    # A best trial's config stays in the upload, since a pipeline's stage may refer to it.
    if "best trial" not in kinds:
        detignore.leave_out(file)


@command("detllm runs --json")
def runs(
    folder: Annotated[
        Path | None, argument("FOLDER", "A folder of runs, a search or a pipeline. Default: runs.")
    ] = None,
    as_json: Annotated[bool, switch("--json", "Print one JSON list.")] = False,
) -> None:
    """List runs with their state, task, result, age and size."""
    from determined_llm.records.inventory import list_runs, runs_table

    place = folder or Path("runs")
    summaries = list_runs(place) if folder or place.exists() else []
    if as_json:
        print(strict_json.dumps([dataclasses.asdict(summary) for summary in summaries]))
    elif summaries:
        print_table(runs_table(summaries))
    else:
        print(printable(f"There is no run in {place}."))


@command("detllm clean runs/support-sft")
def clean(
    folders: Annotated[list[Path], argument("RUN...", "Run folders, or folders that hold runs.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
) -> None:
    """Remove the checkpoints that finished runs do not need. It asks first."""
    from determined_llm.local.cleaning import Cleaning
    from determined_llm.records.inventory import show_size
    from determined_llm.records.scores import print_tables

    cleaning = Cleaning(folders)
    print_tables(cleaning.tables())
    if not cleaning.removals:
        print("There is nothing to remove.")
        return
    print(f"This frees {show_size(cleaning.size)}. Every model stays.", flush=True)
    if yes or _confirms("Remove them? A run without its last checkpoint cannot be made longer"):
        print(f"Freed {show_size(cleaning.carry_out())}.")
    else:
        print("Nothing was removed.")


def _confirms(question: str) -> bool:
    try:
        return typer.confirm(question)
    except typer.Abort:  # There is no terminal, or the user pressed Ctrl-C.
        print(flush=True)
        raise UserError("Nothing was removed, as there was no answer. Add --yes.") from None


@command("detllm report runs/support-sft")
def report(
    run: Annotated[str, argument("RUN", "A run folder, a checkpoint, or experiment:ID.")],
) -> None:
    """Write report.html, also for a run in progress."""
    from determined_llm.records.report import write_report
    from determined_llm.records.run_folder import RECORD_FILE, RunFolder

    folder = RunFolder(Path(run))
    if run.startswith("experiment:"):
        from determined_llm.cli import fetching

        experiment = fetching.open_experiment(run)
        page = Path(f"report-{experiment.number}.html")
        with _replacing(page, "report", "scores page"):
            fetching.write_report(experiment, page)
        print(page)
    elif (folder.root / RECORD_FILE).is_file() and folder.report.is_file():
        # Do not rewrite a checkpoint's report, since the checkpoint's checksums cover it.
        print(folder.report)
    elif folder.job.exists() or folder.metrics.exists():
        refuse_other_file(folder.report, "report", "scores page")
        print(write_report(folder))
    else:
        raise UserError(f"{run} is not a run folder, as it has no {folder.job.name}. Name one.")


@command("detllm compare runs/first runs/second")
def compare(
    runs: Annotated[list[Path], argument("RUN...", "Run folders, or folders of scores.")],
    out: Annotated[Path, option("FILE", "The page to write. Default: compare.html.")] = Path(
        "compare.html"
    ),
) -> None:
    """Set runs side by side: the settings that differ, and the results."""
    from determined_llm.records import comparison

    with _replacing(out, "comparison"):
        comparison.compare(runs, out)
    log.info("The page is %s", out)


@command("detllm best 12")
def best(
    experiment: Annotated[int, argument("ID", "An experiment's id on DET_MASTER.")],
    out: Annotated[Path, option("FILE", "The winner's file. Default: best.yaml.")] = Path(
        "best.yaml"
    ),
) -> None:
    """Rank the trials of a search that ran on a cluster, and write the winner as one trial."""
    from determined_llm.records.report import write_search_report
    from determined_llm.records.results import conclude
    from determined_llm.runtime.experiments import RemoteExperiment

    page = out.with_name("report.html")
    if page == out:
        raise UserError(f"--out: the search's report goes to {page}. Name a .yaml file.")
    with _replacing(out, "best trial"):
        search = RemoteExperiment(experiment)
        with _replacing(page, "report"):
            write_search_report(page, search.config, search.results())
        log.info("The report is %s", page)
        conclude(search.config, search.results(), out)
        files.write_text(out, stamped(out.read_text(encoding="utf-8"), "best trial"))


@command("detllm fetch experiment:12 --to runs/results")
def fetch(
    experiment: Annotated[str, argument("experiment:ID", "An experiment on DET_MASTER.")],
    to: Annotated[Path, option("DIR", "A new or empty folder.")],
) -> None:
    """Download the result of any job that ran on a cluster."""
    from determined_llm.cli import fetching

    quiet_libraries()
    fetching.fetch(fetching.open_experiment(experiment), to)
    log.info("The result is in %s", to)


@command("detllm cache --prune --keep-gb 50")
def cache(
    prune: Annotated[bool, switch("--prune", "Remove what no running job uses.")] = False,
    keep_gb: Annotated[float, option("GB", "When pruning, keep so much of the newest.", min=0)] = 0,
    folder: Annotated[str | None, option("DIR", "A job's `data.cache`, if it names one.")] = None,
) -> None:
    """List or prune the cache of tokens and downloads."""
    from determined_llm.data.tokens import cache_entries
    from determined_llm.data.tokens.digests import cache_folder

    if keep_gb and not prune:
        raise UserError("--keep-gb: nothing is removed without --prune. Add that.")
    if prune:
        entries = cache_entries.list_entries(cache_folder(folder))
        removed = cache_entries.prune(entries, keep_gb * 1e9)
        freed = sum(each.size for each in removed) / 1e9
        print(f"Removed {len(removed):,} entries, of {freed:.3f} GB.")
    cache_entries.print_entries(cache_folder(folder))
