"""Scores with their intervals, as tables for the terminal, the report and the model card."""

from collections.abc import Mapping
from typing import Any

from determined_llm.records.run_folder import TIMINGS
from determined_llm.utils.console import print_table

_ENDS = ("_low", "_high")
_LISTED_ROWS, _PRINTED_LINES = 30, 40


def cell(value: object, interval: Mapping[str, Any] | None = None) -> str:
    text = "" if value is None else str(value)
    if isinstance(value, float) and abs(value) < 1e6:
        text = f"{value:.4f}"
    if interval and interval.get("low") is not None:
        text += f" ({interval['low']:.4g} to {interval['high']:.4g})"
    return text


def score_cells(result: Mapping[str, Any]) -> dict[str, str]:
    """Of `scores.json`, or of a validation's metrics."""
    intervals = result.get("intervals") or {
        name: {end: result.get(f"{name}_{end}") for end in ("low", "high")} for name in result
    }
    return {
        name: cell(value, intervals.get(name))
        for name, value in result.items()
        if isinstance(value, int | float) and not name.endswith((*TIMINGS, *_ENDS))
    }


def score_tables(result: Mapping[str, Any]) -> dict[str, list[list[str]]]:
    other = result.get("against")
    columns = [_not_finite(each) | score_cells(each) for each in filter(None, [result, other])]
    top = ["", result["model"], *([other["model"], "difference"] if other else []), "n"]
    rows = [top]
    for name in columns[0]:
        gap = (other or {}).get("differences", {}).get(name, {})
        count = result.get("intervals", {}).get(name, {}).get("rows")
        gaps = [cell(gap.get("difference"), gap)] if other else []
        rows.append(
            [name, *(each.get(name, "") for each in columns), *gaps, f"{count:,}" if count else ""]
        )
    tables = {"Scores, with 95% intervals": rows} | result.get("tables", {})
    if other and "better" in other:
        tables["Rows that changed"] = [["", "rows", "their numbers"]] + [
            [
                kind,
                len(other[kind]),
                ", ".join(map(str, other[kind][:_LISTED_ROWS]))
                + ", …" * (len(other[kind]) > _LISTED_ROWS),
            ]
            for kind in ("better", "worse")
        ]
    return {title: [list(map(cell, row)) for row in table] for title, table in tables.items()}


def _not_finite(result: Mapping[str, Any]) -> dict[str, str]:
    """`scores.json` has null for such a score."""
    return {name: "not finite" for name in result.get("intervals", {}) if result.get(name) is None}


def print_scores(result: Mapping[str, Any]) -> None:
    for number, (title, table) in enumerate(score_tables(result).items()):
        if len(table) > 1:
            print("\n" * bool(number) + f"{title}:", flush=True)
            print_table(table[: _PRINTED_LINES + 1] if number else table)
        if number and len(table) > _PRINTED_LINES + 1:
            print("The rest is in scores.json.")
