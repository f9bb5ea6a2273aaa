"""Formats scores with their confidence intervals, for the terminal, the report and the model card.

A `result` here is the content of an evaluation's `scores.json`. It maps each score's name to its
value, and holds the 95% intervals under `intervals` and a second model's result under `against`.
"""

from collections.abc import Mapping
from typing import Any

from determined_llm.records.run_folder import TIMINGS, WORST_ROWS
from determined_llm.utils.console import print_table

Table = list[list[str]]
"""Rows of cells. The first row is the header."""

POSITION_METRICS = ("epoch", "batches", "tokens")
"""The metrics of a validation that say how far training had come, and nothing about the model."""

_INTERVAL_ENDINGS = ("_low", "_high")
_COUNT_ENDINGS = (
    "rows", "rows_in_training", "rows_unchecked", "errors", "cut", "tokens", "batches", "stages",
)  # fmt: skip
_MOST_LISTED_ROWS = 30
_MOST_PRINTED_LINES = 40


def cell(value: object, interval: Mapping[str, Any] | None = None) -> str:
    """Return a value as a table shows it, such as "0.7920 (0.59 to 0.91)" with an interval."""
    if value is None:
        text = ""
    elif isinstance(value, float) and abs(value) < 1e6:
        text = f"{value:.4f}"
    else:
        text = str(value)
    if interval and interval.get("low") is not None:
        text += f" ({interval['low']:.4g} to {interval['high']:.4g})"
    return text


def score_cells(result: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each number in `scores.json`, or in validation metrics, by name.

    Timings are left out, and the bounds of a confidence interval are shown beside their score.
    """
    cells = {}
    for name, value in result.items():
        if not isinstance(value, int | float) or name.endswith((*TIMINGS, *_INTERVAL_ENDINGS)):
            continue
        # Show counts as integers. The Trainer and Determined return every metric as a float.
        if name.endswith(_COUNT_ENDINGS) and float(value).is_integer():
            value = int(value)
        cells[name] = cell(value, _interval_of(name, result))
    return cells


def _interval_of(name: str, result: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if result.get("intervals"):
        return result["intervals"].get(name)
    # A validation's metrics are flat, so they hold NAME_low and NAME_high.
    return {"low": result.get(f"{name}_low"), "high": result.get(f"{name}_high")}


def score_tables(result: Mapping[str, Any]) -> dict[str, Table]:
    """Return an evaluation's tables by title: the scores first, then any breakdowns of them."""
    tables = {"Scores, with 95% intervals": _main_table(result)}
    tables.update(result.get("tables", {}))
    other = result.get("against")
    if other and "better" in other:
        tables["Rows that changed"] = _changed_rows_table(other)
    return {title: [list(map(cell, row)) for row in table] for title, table in tables.items()}


def _main_table(result: Mapping[str, Any]) -> Table:
    other = result.get("against")
    header = ["", result["model"]]
    if other:
        header += [other["model"], "difference"]
    table = [[*header, "n"]]

    other_cells = _cells_of_model(other) if other else {}
    for name, text in _cells_of_model(result).items():
        row = [name, text]
        if other:
            difference = other.get("differences", {}).get(name, {})
            row.append(other_cells.get(name, ""))
            row.append(cell(difference.get("difference"), difference))
        scored_rows = result.get("intervals", {}).get(name, {}).get("rows")
        row.append(f"{scored_rows:,}" if scored_rows else "")
        table.append(row)
    return table


def _cells_of_model(result: Mapping[str, Any]) -> dict[str, str]:
    # Show a null score as "not finite". JSON has no infinity, so such a score is stored as null.
    not_finite = [name for name in result.get("intervals", {}) if result.get(name) is None]
    return dict.fromkeys(not_finite, "not finite") | score_cells(result)


def _changed_rows_table(other: Mapping[str, Any]) -> Table:
    table = [["", "rows", "their numbers"]]
    for change in ("better", "worse"):
        numbers = other[change]
        listed = ", ".join(map(str, numbers[:_MOST_LISTED_ROWS]))
        if len(numbers) > _MOST_LISTED_ROWS:
            listed += ", …"
        table.append([change, str(len(numbers)), listed])
    return table


def print_scores(result: Mapping[str, Any]) -> None:
    """Print an evaluation's tables to stdout: every score, and the start of each breakdown."""
    (title, scores), *breakdowns = score_tables(result).items()
    if len(scores) > 1:
        print(f"{title}:", flush=True)
        print_table(scores)
    for title, (header, *rows) in breakdowns:
        # The user chose the length of the table of the worst rows.
        most_lines = len(rows) if title == WORST_ROWS else _MOST_PRINTED_LINES
        if rows:
            print(f"\n{title}:", flush=True)
            print_table([header, *rows[:most_lines]])
        if len(rows) > most_lines:
            print("The rest is in scores.json.")


def print_tables(tables: Mapping[str, Table]) -> None:
    """Print to stdout each table that has rows, under its title."""
    for title, table in tables.items():
        if len(table) > 1:
            print(f"{title}:", flush=True)
            print_table(table)
            print(flush=True)
