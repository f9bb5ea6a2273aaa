"""`report.html`. It only reads a run folder, so it works on a run in progress."""

import base64
import functools
import hashlib
import itertools
from pathlib import Path
from typing import Any

import jinja2

from determined_llm.config.search_space import SearchSpace
from determined_llm.config.searcher import Searcher
from determined_llm.config.trees import to_yaml
from determined_llm.records import charts
from determined_llm.records.job_file import read_job_file
from determined_llm.records.results import TrialResult, ranked, ranking_table, value_at
from determined_llm.records.run_folder import (
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    SCORES_FILE,
    SHOWN_ANSWERS_FILE,
    TIMINGS,
    RunFolder,
)
from determined_llm.records.scores import score_cells, score_tables
from determined_llm.records.stages import StageRecord, stage_graph, stage_tables
from determined_llm.records.stamps import FileKind, kind_of_file, stamped
from determined_llm.storage import files
from determined_llm.utils.console import log

_NOT_SCORES = ("loss", "perplexity", "_low", "_high", "eval_rows", "eval_cut", *TIMINGS)
# The page runs this script and no other, whatever its rows hold.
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
    described, state = read_job_file(folder.root), folder.state()
    _set_aside_if_edited(folder.report)
    if "stages" in state:
        write_pipeline_report(folder.report, described.get("name"), state["stages"])
    elif "seed" in state:
        given = described["given"]
        trials = {n: trial for n, trial in folder.trials().items() if "hparams" in trial.state()}
        results = [
            TrialResult.read(n, trial, given["searcher"].get("metric"))
            for n, trial in trials.items()
        ]
        curves = {
            f"trial {n}": _curve(t.read_metrics(), "validation", given["searcher"].get("metric"))
            for n, t in trials.items()
        }
        write_search_report(folder.report, given | {"name": described.get("name")}, results, curves)
    elif (scores := folder.root / SCORES_FILE).exists():
        shown = folder.root / SHOWN_ANSWERS_FILE
        answers = files.read_json(shown) if shown.exists() else []
        write_scores_report(folder.report, files.read_json(scores), answers, described.get("given"))
    else:
        _render(
            folder.report,
            described.get("name") or folder.root.name,
            **_run_content(folder, described),
        )
    return folder.report


def _set_aside_if_edited(page: Path) -> None:
    """A run must not stop for its report, and must not lose what a user wrote in it."""
    if page.is_file() and kind_of_file(page) is None:
        names = (page.with_stem(f"{page.stem}-edited-{number}") for number in itertools.count(1))
        kept = page.rename(next(name for name in names if not name.exists()))
        log.info("%s was edited, so it is kept as %s.", page, kept.name)


def write_scores_report(
    path: Path, result: dict[str, Any], answers: list[dict[str, Any]], job: object = None
) -> None:
    digest = base64.b64encode(hashlib.sha256(_FILTER.encode()).digest()).decode()
    script = {"script": _FILTER, "script_hash": digest} if answers else {}
    status = (
        f"Of {result['rows']:,} answers, the worst are listed."
        if result.get("rows", 0) > len(answers) > 0
        else ""
    )
    _render(
        path,
        f"Scores of {result['model']}",
        job,
        kind="scores page",
        status=status,
        tables=score_tables(result),
        answers=answers,
        **script,
    )


def write_pipeline_report(path: Path, name: str | None, stored: list[dict[str, Any]]) -> None:
    stages = [StageRecord(**each) for each in stored]
    finished = sum(stage.state == "finished" for stage in stages)
    hours = sum(stage.slot_hours for stage in stages)
    status = f"{finished} of {len(stages)} stages have finished, in {hours:.3f} slot-hours."
    graph, tables = stage_graph(stages), stage_tables(stages)
    _render(path, name or "pipeline", None, status=status, graph=graph, tables=tables)


def write_comparison(
    path: Path, tables: dict[str, list[list[str]]], runs: dict[str, RunFolder], names: list[str]
) -> None:
    rows = {name: run.read_metrics() for name, run in runs.items()}
    drawn = [
        charts.chart(metric, {name: _curve(each, group, metric) for name, each in rows.items()})
        for group, metric in [("training", "loss"), *(("validation", name) for name in names)]
    ]
    _render(path, "Runs side by side", None, kind="comparison", charts=drawn, tables=tables)


def _curve(rows: list[dict[str, Any]], group: str, name: str) -> list[tuple[int, Any]]:
    return [
        (r["step"], r["metrics"][name])
        for r in rows
        if r["group"] == group and name in r["metrics"]
    ]


def _run_content(folder: RunFolder, described: dict[str, Any]) -> dict[str, Any]:
    rows, resumes = folder.read_metrics(), folder.resumed_steps()
    validations = [row for row in rows if row["group"] == "validation"]
    last = validations[-1]["metrics"] if validations else {}
    scores = [name for name in last if name.startswith("eval_") and not name.endswith(_NOT_SCORES)]
    drawn = []
    for name in (
        "loss",
        "perplexity",
        *(score.removeprefix("eval_") for score in scores),
        "learning_rate",
        "tokens_per_second",
    ):
        held_out = [
            key
            for key in last
            if key == f"eval_{name}"
            or (name in ("loss", "perplexity") and key.endswith(f"_{name}"))
        ]
        series = {group: _curve(rows, group, name) for group in ("training", "inference")}
        series |= {key: _curve(rows, "validation", key) for key in held_out}
        drawn.append(
            charts.chart(name.replace("_", " "), series, resumes, log_y=name == "perplexity")
        )

    progress = _curve(rows, "training", "progress")
    status = f"At step {progress[-1][0]:,}, {progress[-1][1]:.0%} of the run." if progress else ""
    if resumes:
        status += f" It resumed at step {', '.join(map(str, resumes))} (dashed lines)."
    status = " ".join(filter(None, [status, described.get("note")]))
    ends = validations[:1] + validations[1:][-1:]
    cells = [score_cells(row["metrics"]) for row in ends]
    names = [name for name in score_cells(last) if name not in ("epoch", "batches", "tokens")]
    results = [["", *(f"step {row['step']}" for row in ends)]]
    results += [[name, *(each.get(name, "") for each in cells)] for name in names]
    samples, rollouts = folder.root / SAMPLES_FILE, folder.root / ROLLOUTS_FILE
    return {
        "status": status,
        "charts": drawn,
        "tables": {"Results": results, "Data": _data_table(described.get("data") or {})},
        "samples": files.read_json(samples) if samples.exists() else [],
        "rollouts": files.read_json(rollouts) if rollouts.exists() else [],
        "job": described.get("hyperparameters") or described.get("given"),
    }


def _data_table(summary: dict[str, Any]) -> list[list[Any]]:
    table: list[list[Any]] = [
        ["split", "source", "examples", "tokens", "labelled", "median length", "dropped"]
    ]
    for split in ("train", "validation"):
        for source in summary.get(split, []):
            dropped = (f"{source['counts'][why]} {why}" for why in source.get("first_dropped", {}))
            sizes = (source[key] for key in ("examples", "tokens", "labelled_tokens"))
            table.append(
                [split, source["path"], *sizes, source["length"]["median"], ", ".join(dropped)]
            )
    return table


def write_search_report(
    path: Path,
    config: dict[str, Any],
    results: list[TrialResult],
    curves: dict[str, Any] | None = None,
) -> None:
    searcher, job = Searcher.parse(config["searcher"]), config.get("hyperparameters") or {}
    results = ranked(results, searcher)
    drawn = [
        charts.chart(
            f"{searcher.metric} by step",
            {f"trial {r.number}": (curves or {}).get(f"trial {r.number}", []) for r in results},
            log_y=True,
        )
    ]
    for key in SearchSpace.parse(job).ranges:
        values = [value_at(result.hparams, key) for result in results]
        is_numeric = all(type(value) in (int, float) for value in values)
        labels = [] if is_numeric else sorted(set(map(str, values)))
        series: dict[str, list[tuple[Any, Any]]] = {}
        for result, value in zip(results, values, strict=True):
            place = value if is_numeric else labels.index(str(value))
            series.setdefault(result.outcome, []).append((place, result.score))
        title = f"{searcher.metric} against {'.'.join(key)}"
        drawn.append(charts.chart(title, series, scatter=True, log_y=True, labels=labels))
    ended = sum(result.outcome != "unfinished" for result in results)
    _render(
        path,
        config.get("name") or "search",
        status=f"{ended} of {len(results)} trials have ended. Each has its last step's score.",
        charts=drawn,
        tables={"Ranking": ranking_table(config, results)},
        job={"searcher": config["searcher"], "hyperparameters": job},
    )


@functools.cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(text)


def _render(
    path: Path, title: str, job: object, kind: FileKind = "report", **content: object
) -> None:
    page = _template().render(title=title, job=job and to_yaml(job), box=charts, **content)
    files.write_text(path, stamped(page, kind))
