"""Finds what an upload should not hold: credentials, and results that the job does not read."""

import glob
from collections.abc import Iterator
from pathlib import Path

import pathspec

from determined_llm.config import secrets
from determined_llm.config.job import Job, NamedInput, named_inputs
from determined_llm.data.reading.formats import format_of
from determined_llm.records.listing import LISTING_FILE
from determined_llm.records.places import RUN_ENTRIES, is_run_folder
from determined_llm.records.run_folder import RECORD_FILE, RunFolder, is_training_state
from determined_llm.records.stamps import kind_of_file
from determined_llm.runtime import detignore
from determined_llm.runtime.scores_store import SCORES_RECORD, SUMMARIES

_SEARCHED_BYTES = 2**22


def find(uploaded: list[Path], jobs: list[Job]) -> Iterator[str]:
    """The paths are relative to the current folder. A `!` line in `.detignore` lets one pass."""
    wanted = detignore.wanted_lines(Path())
    is_credential = pathspec.GitIgnoreSpec.from_lines(detignore.CREDENTIALS).match_file
    inputs = {Path(named.name) for job in jobs for named in named_inputs(job)}
    read = {path for job in jobs for named in named_inputs(job) for path in files_read(named)}
    results: set[Path] = set()
    for path in uploaded:
        with path.open("rb") as stream:
            secret = secrets.secret_in_file(path.name, stream.read(_SEARCHED_BYTES))
        is_wanted = bool(wanted & {detignore.pattern_for(path), path.as_posix(), path.name})
        if not secret and is_credential(str(path)) and not is_wanted:
            secret = "credentials, by its name"
        if secret:
            yield f"{path} would be uploaded, and holds {secret}. Name it in .detignore."
        elif path not in read and inputs.isdisjoint(path.parents) and not is_wanted:
            results.update(filter(None, [_result_holding(path)]))
    for result in sorted(results):
        line = detignore.pattern_for(result)
        if wanted.isdisjoint(map(detignore.pattern_for, (result, *result.parents))):
            yield (
                f"{result} would be uploaded, and is a result that this job does not read. Add "
                f"the line {line} to .detignore, or !{line} to upload it all the same."
            )


def files_read(named: NamedInput) -> set[Path]:
    """The files on this machine without which the job would get another input, or none."""
    path = Path(named.name)
    if path.is_file():
        return {path}
    if named.kind == "model":
        result = Path(RunFolder(path).result()) if is_run_folder(path) else path
        return {f for f in result.glob("*") if f.is_file() and _is_part_of_model(f.name)}
    found = set()
    for match in map(Path, glob.glob(named.name, recursive=True)):  # noqa: PTH207 - may begin with ..
        below = (f for f in match.rglob("*") if _is_rows(f.relative_to(match)))
        found |= {file for file in (match, *below) if file.is_file()}
    return found


def _is_part_of_model(name: str) -> bool:
    endings = (".json", ".safetensors", ".bin", ".model", ".jinja", ".py")
    return name.endswith(endings) and not is_training_state(name)


def _is_rows(path: Path) -> bool:
    return bool(format_of(path)) and not any(part.startswith(".") for part in path.parts)


def _result_holding(path: Path) -> Path | None:
    """The outermost result that a file is part of."""
    for folder in reversed(path.parents):
        entry = folder / path.relative_to(folder).parts[0]
        if folder == Path():
            if is_run_folder(folder) and entry.name in RUN_ENTRIES:
                return entry
        elif is_run_folder(folder) or any(
            (folder / n).is_file() for n in (LISTING_FILE, RECORD_FILE)
        ):
            return folder
        if (entry / "job.json").is_file() and entry.suffix == ".parts":
            return entry
    return path if _is_answers(path) or _is_scores_or_page(path) else None


def _is_answers(path: Path) -> bool:
    """A ledger lies beside its file. An evaluation's table is a copy of its `answers.jsonl`."""
    files = [path, path.with_suffix(".jsonl")] if path.name.endswith("answers.csv") else [path]
    return any(Path(f"{file}.parts/job.json").is_file() for file in files)


def _is_scores_or_page(path: Path) -> bool:
    if path.suffix == ".html":
        return kind_of_file(path) is not None
    return path.name in (*SUMMARIES, SCORES_RECORD) and any(path.parent.glob("*.parts"))
