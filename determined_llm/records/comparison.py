"""`detllm compare`: the settings in which runs differ, beside their results."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from determined_llm.records.job_file import (
    ADAPTER_DIGEST,
    BASE_DIGEST,
    LENGTH_CHANGES,
    read_job_file,
)
from determined_llm.records.report import write_comparison
from determined_llm.records.run_folder import (
    AGAINST_PREFIX,
    SCORED_JOB_FILE,
    SCORES_FILE,
    RunFolder,
)
from determined_llm.records.scores import Table, print_tables, score_cells
from determined_llm.storage import files
from determined_llm.storage.checksums import read_stored
from determined_llm.storage.paths import is_url
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import Damage, UserError
from determined_llm.utils.trees import flatten

_LONGEST_SETTING = 80
_KEYS_OF_ROWS = ("content (digest)", "pictures (digest)", "fraction", "by")
_COUNT_ENDINGS = ("rows", "errors", "eval_cut")


class _Column(NamedTuple):
    """One run's part of the comparison: its settings and its results as text, by name."""

    settings: dict[str, str]
    results: dict[str, str]


def compare(folders: list[Path], page: Path) -> None:
    """Print the runs' differing settings and their results, and write both to the HTML `page`.

    Each of `folders` is a run folder or an evaluation's output folder. Raise `UserError` if there
    are fewer than two, or if one is a hyperparameter search or is neither kind of folder.
    """
    runs = {str(folder): RunFolder(folder) for folder in folders}
    if len(runs) < 2:
        raise UserError("Name at least two runs to compare.")
    columns = [_read_column(run) for run in runs.values()]

    differing = []
    for row in _side_by_side([column.settings for column in columns]):
        if len(set(row[1:])) > 1:
            differing.append([shortened(cell, _LONGEST_SETTING) for cell in row])
    for name, find in (("base (digest)", _base_digest), ("model (digest)", _scored_model)):
        digests = [find(run) or "" for run in runs.values()]
        if len(set(filter(None, digests))) > 1:  # One name may have stood for other weights.
            differing.append([name, *digests])
    results = _side_by_side([column.results for column in columns])
    header = ["", *runs]
    tables = {"Settings that differ": [header, *differing], "Results": [header, *results]}
    for title, table in tables.items():
        if len(table) > 1:
            print_tables({title: table})
        else:
            print(f"{title}: none\n", flush=True)
    if notice := _notice_of_other_rows(runs):
        print_tables(notice)
        tables = notice | tables
    for (name, run), column in zip(runs.items(), columns, strict=True):
        is_validated = any(metric.startswith("eval_") for metric in column.results)
        if is_validated and not (_digest_of_validation_rows(run) or _token_fingerprint(run)):
            log.warning("%s has no record of its validation rows. They may be other rows.", name)

    names = [row[0] for row in results]
    charted = [n for n in names if n.startswith("eval_") and not n.endswith(_COUNT_ENDINGS)]
    write_comparison(page, tables, runs, charted)


def _notice_of_other_rows(runs: dict[str, RunFolder]) -> dict[str, Table]:
    """Return a table, by its title, that numbers the runs' sets of rows, or {} if they are one set.

    Training runs are compared with each other, and so are evaluations.
    """
    finders = {"validated on different rows": _digest_of_validation_rows}
    if any(_token_fingerprint(run) for run in runs.values() if not _digest_of_validation_rows(run)):
        finders["validated on different rows, or on other tokens of them"] = _token_fingerprint
    finders["scored on different rows"] = _scored_rows
    for finding, find in finders.items():
        found = {name: rows for name, run in runs.items() if (rows := find(run))}
        distinct = list(dict.fromkeys(found.values()))
        if len(distinct) > 1:
            table = [[name, f"set {distinct.index(rows) + 1}"] for name, rows in found.items()]
            title = f"These runs were {finding}, so their scores do not compare"
            return {title: [["run", "rows"], *table]}
    return {}


def _digest_of_validation_rows(run: RunFolder) -> str | None:
    return (read_job_file(run.root).get("data") or {}).get("validation_rows")


def _token_fingerprint(run: RunFolder) -> str | None:
    """Return the digest of a run's validation tokens, which is all that an earlier release kept."""
    record = run.last_record()
    if not (record and (read_job_file(run.root).get("data") or {}).get("validation")):
        return None
    return record.settings.get("validation data (fingerprint)")


def _base_digest(run: RunFolder) -> str | None:
    """Return the digest of the weights that a run began with, or their commit on the Hub."""
    job_file = read_job_file(run.root)
    commit = (job_file.get("hub_commits") or {}).get(job_file.get("hub_base"))
    return job_file.get(ADAPTER_DIGEST) or job_file.get(BASE_DIGEST) or commit


def _scoring_jobs(run: RunFolder) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and the stored job of each of an evaluation's files of rows that is here."""
    result = run.result()
    for folder in [run.root] if is_url(result) else [run.root, Path(result)]:
        if not (folder / SCORED_JOB_FILE).is_file():
            continue
        for manifest in sorted(folder.glob("*.jsonl.parts/job.json")):
            if manifest.parent.name.startswith(AGAINST_PREFIX):  # It may be of an earlier job.
                continue
            try:
                job = read_stored(manifest).get("job", {})
            except (Damage, OSError):
                continue
            yield manifest.parent.with_suffix(""), job


def _scored_model(run: RunFolder) -> str | None:
    """Return the digest of the model that an evaluation scored, unless that was served."""
    for path, job in _scoring_jobs(run):
        if path.name in ("answers.jsonl", "windows.jsonl") and path.is_file():
            return job.get("model", {}).get("files (digest)")
    return None


def _scored_rows(run: RunFolder) -> str | None:
    """Return a text that is equal for evaluations of the same rows, if their files are here."""
    for path, job in _scoring_jobs(run):
        with contextlib.suppress(Damage, OSError, KeyError):
            source = job["input"]
            settings = files.read_json(path.with_name(SCORED_JOB_FILE))
            most_rows = settings.get("evaluation", {}).get("rows")
            # The digest is of a split's files, which are the same for any slice of it.
            _, _, split_slice = (source.get("split") or "").partition("[")
            return json.dumps([*map(source.get, _KEYS_OF_ROWS), split_slice, most_rows])
    return None


def _side_by_side(columns: list[dict[str, str]]) -> Table:
    """Return a row for each name that any column has: the name, then each column's text."""
    names: dict[str, str] = {}
    for column in columns:
        names.update(column)
    return [[name, *(column.get(name, "") for column in columns)] for name in names]


def _read_column(run: RunFolder) -> _Column:
    job_file = read_job_file(run.root)
    scores_file = run.root / SCORES_FILE
    if not job_file and not scores_file.exists():
        raise UserError(f"{run.root} is no run folder, and holds no scores. Name one.")
    if "seed" in run.state():  # Only a search stores a seed there.
        raise UserError(f"{run.root} is a search. Name its trials, or see its own report.")

    job = job_file.get("hyperparameters") or job_file.get("given") or {}
    if not job and (run.root / SCORED_JOB_FILE).exists():
        job = files.read_json(run.root / SCORED_JOB_FILE)
    settings = {}
    for key, value in flatten(job).items():
        settings[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if LENGTH_CHANGES in job_file:
        settings["length changed"] = "; ".join(job_file[LENGTH_CHANGES])

    if scores_file.exists():
        scores = files.read_json(scores_file)
        return _Column({"model": str(scores["model"])} | settings, score_cells(scores))
    return _Column(settings, score_cells(run.final_metrics()))
