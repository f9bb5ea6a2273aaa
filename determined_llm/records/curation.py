"""What the report of a `curate` job holds, and its tables."""

from typing import NotRequired, TypedDict

from determined_llm.records.scores import Table


class ShownRow(TypedDict):
    """One row of data, shortened for a page."""

    title: str
    pieces: list[tuple[str, bool]]
    """The row's text in pieces, each with whether it differs from the row beside it."""
    note: NotRequired[str]
    """More about why the row was dropped."""
    thumbnails: NotRequired[list[str]]


class CurationReport(TypedDict):
    """The content of a curate job's page. A run folder keeps it as `curation.json`."""

    output: str
    """The path or URL of the file of kept rows."""
    rows: int
    """The number of input rows."""
    outputs: int
    """The number of rows written. With a model, one input row may give several."""
    dropped: dict[str, int]
    """How many input rows were dropped for each reason."""
    answers: dict[str, int]
    """How many of a model's answers met each fate, such as "kept" or "cut"."""
    examples: dict[str, list[list[ShownRow]]]
    """For each reason its first rows, each with any row that it resembles."""
    written: list[list[ShownRow]]
    """The first rows that were made of a model's answers."""


def curation_status(report: CurationReport) -> str:
    """Return a sentence on how many rows were kept, and where they are."""
    kept = _kept(report)
    share = f"{kept:,} of {report['rows']:,} rows are kept"
    if report["outputs"] != kept:
        share += f", as {report['outputs']:,} rows"
    return f"{share} in {report['output']}"


def curation_tables(report: CurationReport) -> dict[str, Table]:
    """Return the counts of the rows, and of any answers, by title."""
    return {
        "Rows": _counts_table({"kept": _kept(report)} | report["dropped"], "rows"),
        "Answers": _counts_table(report["answers"], "answers"),
    }


def curation_galleries(report: CurationReport) -> dict[str, list[list[ShownRow]]]:
    """Return the examples by heading. The rows of one example stand side by side."""
    galleries = {"The first rows written": report["written"]}
    for reason, examples in report["examples"].items():
        count = report["dropped"][reason]
        part = f" (the first {len(examples)} of {count:,})" if count > len(examples) else ""
        galleries[f"Dropped: {reason}{part}"] = examples
    return galleries


def _kept(report: CurationReport) -> int:
    return report["rows"] - sum(report["dropped"].values())


def _counts_table(counts: dict[str, int], unit: str) -> Table:
    total = max(sum(counts.values()), 1)
    rows = [[name, f"{count:,}", f"{count / total:.1%}"] for name, count in counts.items()]
    return [["", unit, "share"], *rows]
