"""Finds files that should not be uploaded to a cluster: credentials, and unused results.

`det experiment create` uploads the current folder, minus what `.detignore` excludes. A "result" is
an output of an earlier job, such as a run folder, a checkpoint, an export, generated answers or a
report.
"""

import glob
from collections.abc import Iterator
from pathlib import Path

import pathspec

from determined_llm.config.job import Job
from determined_llm.config.named_inputs import NamedInput, named_inputs
from determined_llm.data.reading.formats import format_of
from determined_llm.records.places import RUN_ENTRIES, is_run_folder, kind_of_file
from determined_llm.records.run_folder import RECORD_FILE, RunFolder, is_training_state
from determined_llm.runtime import detignore
from determined_llm.runtime.scores_store import SCORES_RECORD, SUMMARIES
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.utils.secrets import secret_in_file

_SEARCHED_BYTES = 2**22


def find(uploaded: list[Path], jobs: list[Job]) -> Iterator[str]:
    """Yield an error message for each uploaded secret, and each uploaded result that no job reads.

    `uploaded` are paths relative to the current folder. Only the first 4 MiB of a file are searched
    for secrets. A line `!PATH` in `.detignore` allows a result, or a file whose name alone looks
    like credentials. It never allows a file with a secret in its content.
    """
    # A path is "wanted" if `.detignore` has a line `!PATH` for it. This set holds those patterns.
    wanted = detignore.wanted_lines(Path())
    credential_names = pathspec.GitIgnoreSpec.from_lines(detignore.CREDENTIALS)
    input_paths: set[Path] = set()
    input_files: set[Path] = set()
    for job in jobs:
        for named in named_inputs(job):
            input_paths.add(Path(named.name))
            input_files |= files_read(named)
    results: set[Path] = set()
    for path in uploaded:
        with path.open("rb") as stream:
            secret = secret_in_file(path.name, stream.read(_SEARCHED_BYTES))
        is_wanted = bool(wanted & {detignore.pattern_for(path), path.as_posix(), path.name})
        is_input = path in input_files or not input_paths.isdisjoint(path.parents)
        if not secret and not is_wanted and credential_names.match_file(str(path)):
            secret = "credentials, by its name"
        if secret:
            yield f"{path} would be uploaded, and holds {secret}. Name it in .detignore."
        elif not (is_input or is_wanted):
            holder = _result_holding(path)
            if holder:
                results.add(holder)
    for result in sorted(results):
        line = detignore.pattern_for(result)
        if wanted.isdisjoint(map(detignore.pattern_for, (result, *result.parents))):
            yield (
                f"{result} would be uploaded, and is a result that this job does not read. Add "
                f"the line {line} to .detignore, or !{line} to upload it all the same."
            )


def files_read(named: NamedInput) -> set[Path]:
    """Return the local files that a job would read for one of its inputs.

    The input may be a file, a model's folder, a run folder, or a folder or glob of data files. The
    set is empty if the name matches nothing on this machine, as for a name on the Hub.
    """
    path = Path(named.name)
    if path.is_file():
        return {path}
    if named.kind == "model":
        folder = Path(RunFolder(path).result()) if is_run_folder(path) else path
        return {
            file for file in folder.glob("*") if file.is_file() and _is_part_of_model(file.name)
        }
    found = set()
    for match in map(Path, glob.glob(named.name, recursive=True)):  # noqa: PTH207 - may begin with ..
        below = [file for file in match.rglob("*") if _is_file_of_rows(file.relative_to(match))]
        found |= {file for file in (match, *below) if file.is_file()}
    return found


def _is_part_of_model(name: str) -> bool:
    endings = (".json", ".safetensors", ".bin", ".model", ".jinja", ".py")
    return name.endswith(endings) and not is_training_state(name)


def _is_file_of_rows(path: Path) -> bool:
    return bool(format_of(path)) and not any(part.startswith(".") for part in path.parts)


def _result_holding(path: Path) -> Path | None:
    """Return the outermost result that contains `path`, or None if it is part of no result.

    The result is a folder, or `path` itself.
    """
    for folder in reversed(path.parents):
        # `entry` is the direct child of `folder` that is `path`, or that contains it.
        entry = folder / path.relative_to(folder).parts[0]
        if folder == Path():  # If the upload is itself a run folder, only the run's entries count.
            if is_run_folder(folder) and entry.name in RUN_ENTRIES:
                return entry
        elif _is_result_folder(folder):
            return folder
        # A job that generates answers into the file NAME keeps its progress in `NAME.parts/`.
        if entry.suffix == ".parts" and (entry / "job.json").is_file():
            return entry
    return path if _is_answers(path) or _is_scores_or_page(path) else None


def _is_result_folder(folder: Path) -> bool:
    """Return whether `folder` is a run folder, a checkpoint, an export or prepared data.

    A checkpoint is recognised by its `RECORD_FILE`, and the last two by their `LISTING_FILE`.
    """
    has_mark = (folder / LISTING_FILE).is_file() or (folder / RECORD_FILE).is_file()
    return has_mark or is_run_folder(folder)


def _is_answers(path: Path) -> bool:
    """Return whether `path` holds generated answers, judging by a folder `NAME.parts` next to it.

    An evaluation's `answers.csv` is a copy of `answers.jsonl`, so the folder of that file counts
    too. So does the folder of `NAME.jsonl` for the rows that `curate` left in `NAME.dropped.jsonl`.
    """
    files = [path, path.with_suffix(".jsonl")] if path.name.endswith("answers.csv") else [path]
    if path.name.endswith(".dropped.jsonl"):
        files.append(path.with_name(path.name.removesuffix(".dropped.jsonl") + ".jsonl"))
    return any(Path(f"{file}.parts/job.json").is_file() for file in files)


def _is_scores_or_page(path: Path) -> bool:
    """Return whether `path` is an HTML report of ours, or a file of an evaluation's scores."""
    if path.suffix == ".html":
        return kind_of_file(path) is not None
    return path.name in (*SUMMARIES, SCORES_RECORD) and any(path.parent.glob("*.parts"))
