"""Writes the HTML pages of a run, a search, a pipeline, an evaluation, a comparison or curation.

All of them come from the template `report.html`. A report is made from what a run folder holds,
so it can be written while the run goes on.
"""

import base64
import functools
import hashlib
import itertools
from pathlib import Path
from typing import Any

import jinja2

from determined_llm.config.search import Searcher
from determined_llm.records import charts
from determined_llm.records.curation import (
    CurationReport,
    curation_galleries,
    curation_status,
    curation_tables,
)
from determined_llm.records.data_table import data_table
from determined_llm.records.job_file import read_job_file
from determined_llm.records.places import FileKind, kind_of_file, stamped
from determined_llm.records.results import (
    TrialResult,
    ranked,
    ranking_table,
    searched_settings,
    searched_values,
)
from determined_llm.records.run_folder import (
    CURATION_FILE,
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    SHOWN_ANSWERS_FILE,
    TIMINGS,
    WORST_ROWS,
    RunFolder,
)
from determined_llm.records.scores import POSITION_METRICS, Table, score_cells, score_tables
from determined_llm.records.stages import StageRecord, problem_table, stage_graph, stage_tables
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.trees import to_yaml

Curve = list[tuple[int, Any]]
"""A metric's value at each step where it was reported."""

# Validation metrics with these suffixes are not charted as scores.
_NOT_SCORES = ("loss", "perplexity", "_low", "_high", "eval_rows", "eval_cut", *TIMINGS)
# This script filters the answers. The page's content security policy allows only this script, so
# text in an answer cannot run as code.
_FILTER = """
const [words, kind] = document.querySelectorAll("#filter input, #filter select");
const rows = [...document.querySelectorAll("#answers tr[class]")];
(words.oninput = kind.onchange = () => {
  for (const row of rows) {
    const found = row.textContent.toLowerCase().includes(words.value.toLowerCase());
    row.hidden = !(found && row.classList.contains(kind.value));
  }
  document.querySelector("#filter output").value = rows.filter(row => !row.hidden).length;
})();
"""


def write_report(folder: RunFolder) -> Path:
    """Write the report that fits the kind of run in this folder, and return its path."""
    job_file = read_job_file(folder.root)
    state = folder.state()
    set_aside_if_edited(folder.report)
    if "stages" in state:
        write_pipeline_report(folder.report, job_file.get("name"), state["stages"])
    elif "seed" in state:  # Only a search stores a seed there.
        _write_local_search_report(folder, job_file)
    elif (folder.root / SCORES_FILE).exists():
        scores = files.read_json(folder.root / SCORES_FILE)
        answers = _read_list(folder.root / SHOWN_ANSWERS_FILE)
        write_scores_report(folder.report, scores, answers, job_file.get("given"))
    elif (folder.root / CURATION_FILE).exists():
        curation = files.read_json(folder.root / CURATION_FILE)
        write_curation_report(folder.report, curation, job_file.get("given"))
    else:
        _write_run_report(folder, job_file)
    return folder.report


def set_aside_if_edited(page: Path) -> None:
    """Rename a page that the user changed, so that a new report does not overwrite it."""
    if page.is_file() and kind_of_file(page) is None:
        names = (page.with_stem(f"{page.stem}-edited-{number}") for number in itertools.count(1))
        free_name = next(name for name in names if not name.exists())
        page.rename(free_name)
        log.info("%s was edited, so it is kept as %s.", page, free_name.name)


def _read_list(path: Path) -> list[Any]:
    return files.read_json(path) if path.exists() else []


def _curve(rows: list[dict[str, Any]], group: str, name: str) -> Curve:
    return [
        (row["step"], row["metrics"][name])
        for row in rows
        if row["group"] == group and name in row["metrics"]
    ]


def _write_run_report(folder: RunFolder, job_file: dict[str, Any]) -> None:
    rows = folder.read_metrics()
    resumes = folder.resumed_steps()
    validations = [row for row in rows if row["group"] == "validation"]

    sentences = []
    if progress := _curve(rows, "training", "progress"):
        step, share = progress[-1]
        sentences.append(f"At step {step:,}, {share:.0%} of the run.")
    if resumes:
        sentences.append(f"It resumed at step {', '.join(map(str, resumes))} (dashed lines).")
    if job_file.get("note"):
        sentences.append(job_file["note"])

    last_validation = validations[-1]["metrics"] if validations else {}
    _render(
        folder.report,
        job_file.get("name") or folder.root.name,
        job=job_file.get("hyperparameters") or job_file.get("given"),
        status=" ".join(sentences),
        charts=_run_charts(rows, list(last_validation), resumes),
        tables={
            "Results": _results_table(validations),
            "Data": data_table(job_file.get("data") or {}),
        },
        samples=_read_list(folder.root / SAMPLES_FILE),
        rollouts=_read_list(folder.root / ROLLOUTS_FILE),
    )


def _run_charts(
    rows: list[dict[str, Any]], validation_keys: list[str], resumes: list[int]
) -> list[dict[str, Any] | None]:
    """Return a chart for each metric, with its curves from training and from validation."""
    scores = [
        key.removeprefix("eval_")
        for key in validation_keys
        if key.startswith("eval_") and not key.endswith(_NOT_SCORES)
    ]
    drawn = []
    for name in ("loss", "perplexity", *scores, "learning_rate", "tokens_per_second"):
        series = {group: _curve(rows, group, name) for group in ("training", "inference")}
        # With several validation sets, each has its own loss, as in `eval_news_loss`.
        is_per_set = name in ("loss", "perplexity")
        for key in validation_keys:
            if key == f"eval_{name}" or (is_per_set and key.endswith(f"_{name}")):
                series[key] = _curve(rows, "validation", key)
        title = name.replace("_", " ")
        drawn.append(charts.chart(title, series, resumes=resumes, log_y=name == "perplexity"))
    return drawn


def _results_table(validations: list[dict[str, Any]]) -> Table:
    """Return the first and the last validation side by side."""
    shown = validations if len(validations) < 2 else [validations[0], validations[-1]]
    columns = [score_cells(row["metrics"]) for row in shown]
    table = [["", *(f"step {row['step']}" for row in shown)]]
    for name in columns[-1] if columns else ():
        if name not in POSITION_METRICS:
            table.append([name, *(column.get(name, "") for column in columns)])
    return table


def _write_local_search_report(folder: RunFolder, job_file: dict[str, Any]) -> None:
    config = job_file["given"] | {"name": job_file.get("name")}
    metric = config["searcher"].get("metric")
    results = []
    curves = {}
    for number, trial in folder.trials().items():
        # Skip folders without `hparams`, which are left over from an earlier, larger search.
        if "hparams" in trial.state():
            results.append(TrialResult.read(number, trial, metric))
            curves[number] = _curve(trial.read_metrics(), "validation", metric)
    write_search_report(folder.report, config, results, curves)


def write_search_report(
    path: Path,
    config: dict[str, Any],
    results: list[TrialResult],
    curves: dict[int, Curve] | None = None,
) -> None:
    """Write a search's page: the ranking, and the score against each searched setting.

    `config` is the experiment config. `curves` maps each trial's number to the (step, value) pairs
    of the metric that the search optimizes.
    """
    searcher = Searcher.parse(config["searcher"])
    results = ranked(results, searcher)
    curves = curves or {}
    series = {f"trial {result.number}": curves.get(result.number, []) for result in results}
    drawn = [charts.chart(f"{searcher.metric} by step", series, log_y=True)]

    values_by_trial = [searched_values(config, result.hparams) for result in results]
    for setting in searched_settings(config):
        values = [trial_values[setting] for trial_values in values_by_trial]
        drawn.append(_scatter_chart(f"{searcher.metric} against {setting}", results, values))

    ended = sum(result.outcome != "unfinished" for result in results)
    _render(
        path,
        config.get("name") or "search",
        job={
            "searcher": config["searcher"],
            "hyperparameters": config.get("hyperparameters") or {},
        },
        status=f"{ended} of {len(results)} trials have ended. Each has its last step's score.",
        charts=drawn,
        tables={"Ranking": ranking_table(config, results)},
    )


def _scatter_chart(
    title: str, results: list[TrialResult], values: list[Any]
) -> dict[str, Any] | None:
    """Plot each trial's score against its value of one setting, coloured by the trial's outcome."""
    is_numeric = all(type(value) in (int, float) for value in values)
    labels = [] if is_numeric else sorted(set(map(str, values)))
    series: dict[str, list[tuple[Any, Any]]] = {}
    for result, value in zip(results, values, strict=True):
        x = value if is_numeric else labels.index(str(value))
        series.setdefault(result.outcome, []).append((x, result.score))
    return charts.chart(title, series, scatter=True, log_y=True, labels=labels)


def write_scores_report(
    path: Path, result: dict[str, Any], answers: list[dict[str, Any]], job: object = None
) -> None:
    """Write an evaluation's HTML page to `path`.

    `result` is the content of `scores.json`. `answers` are shown in a list that the reader can
    filter. `job` holds the job's settings, which are shown as YAML.
    """
    script = {}
    if answers:
        digest = hashlib.sha256(_FILTER.encode()).digest()
        script = {"script": _FILTER, "script_hash": base64.b64encode(digest).decode()}
    status = ""
    if result.get("rows", 0) > len(answers) > 0:
        status = f"Of {result['rows']:,} answers, the worst are listed."
    _render(
        path,
        f"Scores of {result['model']}",
        job=job,
        kind="scores page",
        status=status,
        tables=score_tables(result),
        worst_rows=WORST_ROWS,
        answers=answers,
        **script,
    )


def write_curation_report(path: Path, curation: CurationReport, job: object = None) -> None:
    """Write the page of a `curate` job: its counts, and examples beside what they resemble."""
    _render(
        path,
        "Curated rows",
        job=job,
        status=f"{curation_status(curation)}.",
        tables=curation_tables(curation),
        galleries=curation_galleries(curation),
    )


def write_pipeline_report(path: Path, name: str | None, stored: list[dict[str, Any]]) -> None:
    """Write a pipeline's page. `stored` holds the fields of each stage's `StageRecord`."""
    stages = [StageRecord(**fields) for fields in stored]
    finished = sum(stage.state == "finished" for stage in stages)
    hours = sum(stage.slot_hours for stage in stages)
    _render(
        path,
        name or "pipeline",
        status=f"{finished} of {len(stages)} stages have finished, in {hours:.3f} slot-hours.",
        graph=stage_graph(stages),
        tables={"Problems": problem_table(stages)} | stage_tables(stages),
    )


def write_comparison(
    path: Path, tables: dict[str, Table], runs: dict[str, RunFolder], metrics: list[str]
) -> None:
    """Write the page of `detllm compare`, with charts of the loss and these validation metrics."""
    rows_by_run = {name: run.read_metrics() for name, run in runs.items()}
    charted = [("training", "loss")]
    charted += [("validation", metric) for metric in metrics]
    drawn = []
    for group, metric in charted:
        series = {name: _curve(rows, group, metric) for name, rows in rows_by_run.items()}
        drawn.append(charts.chart(metric, series))
    _render(path, "Runs side by side", kind="comparison", charts=drawn, tables=tables)


@functools.cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(text)


def _render(
    path: Path, title: str, *, job: object = None, kind: FileKind = "report", **content: object
) -> None:
    """Fill in the template, and write the page with a stamp that marks it as ours and unedited."""
    job_text = to_yaml(job) if job else None
    page = _template().render(title=title, job=job_text, box=charts, **content)
    files.write_text(path, stamped(page, kind))
