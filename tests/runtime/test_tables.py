"""Printed tables fit 100 columns, and lose nothing."""

import unicodedata

import pytest

from determined_llm.utils.console import print_table


def printed(capsys, rows):
    print_table(rows)
    lines = capsys.readouterr().out.splitlines()
    for line in lines:
        assert sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in line) <= 100
    return [line.rstrip() for line in lines]


@pytest.mark.parametrize("name", ["a" * 92, "漢" * 46])
def test_a_table_that_just_fits_stays_one_table(capsys, name):
    lines = printed(capsys, [["name", "loss"], [name, "0.1234"]])
    assert [line.split() for line in lines] == [["name", "loss"], [name, "0.1234"]]


def test_a_wide_table_is_printed_in_parts_that_repeat_the_first_column(capsys):
    headings = [f"training.a_long_name_of_a_setting_{n}" for n in range(6)]
    values = {
        trial: {heading: f"{trial}値{n}" + "漢" * 4 * n for n, heading in enumerate(headings)}
        for trial in ("first", "二番目")
    }
    rows = [["trial", *headings], *([trial, *row.values()] for trial, row in values.items())]
    parts = "\n".join(printed(capsys, rows)).split("\n\n")
    read_back = {}
    for part in parts:
        (first, *names), *body = map(str.split, part.splitlines())
        assert first == "trial"
        for trial, *cells in body:
            read_back.setdefault(trial, {}).update(zip(names, cells, strict=True))
    assert len(parts) > 1 and read_back == values


@pytest.mark.parametrize(
    "long", ["runs/[b]x/" * 25, "a" + "漢字" * 90, "two words " * 30 + "end", "x" * 94]
)
def test_rows_are_stacked_if_one_value_is_too_wide(capsys, long):
    rows = [["stage", "result", "loss"], ["train", long, "1.25"], ["score", "", ":smile:"]]
    first, second = "\n".join(printed(capsys, rows)).split("\n\n")
    assert "".join(first.split()) == f"stage:trainresult:{long.replace(' ', '')}loss:1.25"
    assert second == "stage: score\nloss: :smile:"


def test_tabs_and_line_breaks_in_a_cell_cut_nothing_off(capsys):
    lines = printed(capsys, [["n", "text"], ["1", "a\t" * 12 + "end\nnext"]])
    assert " ".join(lines).split() == ["n:", "1", "text:", *["a"] * 12, "end", "next"]
