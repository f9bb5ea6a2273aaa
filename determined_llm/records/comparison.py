"""`detllm compare`: the settings in which runs differ, beside their results."""

import json
from pathlib import Path

from determined_llm.config.trees import flatten
from determined_llm.records.job_file import read_job_file
from determined_llm.records.report import write_comparison
from determined_llm.records.run_folder import SCORED_JOB_FILE, SCORES_FILE, RunFolder
from determined_llm.records.scores import score_cells
from determined_llm.storage import files
from determined_llm.utils.console import print_table, shortened
from determined_llm.utils.errors import UserError


def compare(folders: list[Path], page: Path) -> None:
    runs = {str(folder): RunFolder(folder) for folder in folders}
    if len(runs) < 2:
        raise UserError("Name at least two runs to compare.")
    settings, results = zip(*map(_read, runs.values()), strict=True)
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [
        row
        for key in keys
        for row in [[key, *(each.get(key, "") for each in settings)]]
        if len(set(row[1:])) > 1
    ]
    names = list(dict.fromkeys(name for each in results for name in each))
    tables = {
        "Settings that differ": [
            ["", *runs],
            *([shortened(cell, 80) for cell in row] for row in differing),
        ],
        "Results": [
            ["", *runs],
            *([name, *(each.get(name, "") for each in results)] for name in names),
        ],
    }
    for title, table in tables.items():
        print(f"{title}:" + " none" * (len(table) == 1), flush=True)
        if len(table) > 1:
            print_table(table)
        print()
    write_comparison(
        page,
        tables,
        runs,
        [
            name
            for name in names
            if name.startswith("eval_") and not name.endswith(("rows", "errors", "eval_cut"))
        ],
    )


def _read(run: RunFolder) -> tuple[dict[str, str], dict[str, str]]:
    described, scores = read_job_file(run.root), run.root / SCORES_FILE
    if not described and not scores.exists():
        raise UserError(f"{run.root} is no run folder, and holds no scores. Name one.")
    if "seed" in run.state():
        raise UserError(f"{run.root} is a search. Name its trials, or see its own report.")
    job = described.get("hyperparameters") or described.get("given") or {}
    if not job and (run.root / SCORED_JOB_FILE).exists():
        job = files.read_json(run.root / SCORED_JOB_FILE)
    settings = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for k, v in flatten(job).items()
    }
    if scores.exists():
        result = files.read_json(scores)
        return {"model": str(result["model"])} | settings, score_cells(result)
    return settings, score_cells(run.final_metrics())
