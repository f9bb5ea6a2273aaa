"""`map_rows` gives what a plain loop gives, on any ranks and through a kill."""

import json
import os
import signal
import time

import pyarrow.parquet as pq
import pytest

from determined_llm.batch.ledger import Ledger, Summary
from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import map_rows
from determined_llm.runtime.launch import LocalLaunch
from determined_llm.runtime.local import LocalTrial
from determined_llm.runtime.output_store import OutputStore
from determined_llm.utils.errors import Damage
from tests.support.processes import start_ranks, wait_for_ranks

ROWS = [{"text": " ".join(f"w{n}.{k}" for k in range(n % 4))} for n in range(40)]


def keep_words(folder, rows, name="kept.jsonl", before_row=lambda number: None):
    """A filter that makes a row of each word, and drops the texts that have none."""

    def work(wanted):
        for number in filter(wanted, range(len(rows))):
            before_row(number)
            words = [{"word": word} for word in rows[number]["text"].split()]
            yield [RowResult(number, words, reason=None if words else f"{number} is empty")]

    with LocalTrial(folder, LocalLaunch(str(folder), {}, {})) as trial:
        ledger = Ledger(OutputStore(trial, str(folder), ""), name, {"rows": len(rows)})
        return map_rows(trial, ledger, len(rows), work), ledger


def one_rank(folder, killed_at):
    def before_row(number):
        if number == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with (folder / "begun.txt").open("a") as stream:
            print(os.environ.get("RANK", 0), number, file=stream)
        time.sleep(0.005)

    summary, ledger = keep_words(folder, ROWS, before_row=before_row)
    print(json.dumps([summary.counts(), list(ledger.dropped())]))


@pytest.mark.parametrize(("first_ranks", "later_ranks"), [(1, 2), (2, 1)])
def test_a_filter_survives_a_kill_and_gives_what_a_loop_gives(tmp_path, first_ranks, later_ranks):
    killed = wait_for_ranks(start_ranks(first_ranks, one_rank, tmp_path, 30))
    assert killed.status and not (tmp_path / "kept.jsonl").exists()
    stored = set()
    for part in tmp_path.glob("kept.jsonl.parts/rows/[0-9]*.jsonl"):
        stored |= {json.loads(line)["row"] for line in part.read_text().splitlines()}
    assert 0 in stored and 30 not in stored
    (tmp_path / "begun.txt").unlink()

    resumed = wait_for_ranks(start_ranks(later_ranks, one_rank, tmp_path, None)).ok()

    begun = [tuple(map(int, line.split())) for line in (tmp_path / "begun.txt").open()]
    assert sorted(begun) == sorted((n % later_ranks, n) for n in range(40) if n not in stored)
    words, empty = [], []
    for number, row in enumerate(ROWS):
        words += [{"word": word} for word in row["text"].split()]
        if not row["text"]:
            empty.append([number, f"{number} is empty", None, None])
    assert list(map(json.loads, (tmp_path / "kept.jsonl").open())) == words
    counts = {"rows": 40, "errors": 0, "tokens": 0, "outputs": 60, "dropped": 10}
    assert json.loads(resumed.stdout) == [counts, empty]


def test_a_finished_job_is_read_back_and_its_dropped_rows_are_guarded(tmp_path):
    first, _ = keep_words(tmp_path, ROWS)
    begun = []
    again, ledger = keep_words(tmp_path, ROWS, before_row=begun.append)
    assert again == first == Summary(rows=40, outputs=60, dropped=10) and begun == []
    ledger.rewrite(row | {"checked": True} for row in ledger.results())
    assert [each.row for each in ledger.dropped()] == list(range(0, 40, 4))
    (tmp_path / "kept.jsonl.parts/dropped.jsonl").write_text("")
    with pytest.raises(Damage, match=r"dropped\.jsonl is damaged"):
        keep_words(tmp_path, ROWS)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_row_may_be_dropped(tmp_path, suffix):
    result = tmp_path / f"kept.{suffix}"
    summary, ledger = keep_words(tmp_path, [{"text": ""}] * 2, result.name)
    assert summary == Summary(rows=2, dropped=2) and len(list(ledger.dropped())) == 2
    if suffix == "parquet":
        assert pq.read_table(result).num_rows == 0
    else:
        assert not result.read_text("utf-8-sig").strip()


@pytest.mark.parametrize(("outputs", "reason"), [([], None), ([{}], "too short")])
def test_a_row_has_outputs_or_a_reason(outputs, reason):
    with pytest.raises(ValueError, match="Row 3 needs either"):
        RowResult(3, outputs, reason)
