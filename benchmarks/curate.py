"""Dropping near copies: how time and memory grow with the rows, and a race with datatrove.

The documents are strung together from short passages of a text file. One in ten is an earlier
document with one word changed, and one in twenty is an exact copy. Times are those of the whole
command, with its imports.
"""

import collections
import contextlib
import functools
import json
import os
import random
import resource
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.measure import Measured, measure
from benchmarks.results import processor, record

_RESULTS = Path("runs/bench.jsonl")
_WORDS_IN_PASSAGE = 8
_WORDS_IN_RACE = 96
_WORDS_IN_GROWTH = 64


def documents(words: list[str], count: int, length: int) -> Iterator[dict[str, str]]:
    """Yield rows of `id` and `text`. The id of a planted copy begins with `copy`."""
    rng = random.Random(0)
    originals: collections.deque[list[str]] = collections.deque(maxlen=5000)
    for number in range(count):
        draw = rng.random() if originals else 1
        if draw < 0.15:
            text = list(rng.choice(originals))
            if draw < 0.1:
                text[rng.randrange(length)] = "changed"
        else:
            starts = rng.sample(range(len(words) - _WORDS_IN_PASSAGE), length // _WORDS_IN_PASSAGE)
            text = [word for start in starts for word in words[start : start + _WORDS_IN_PASSAGE]]
            originals.append(text)
        yield {"id": f"{'copy' if draw < 0.15 else 'own'}-{number}", "text": " ".join(text)}


def write_files(folder: Path, rows: Iterable[dict[str, str]], count: int, files: int) -> Path:
    """Write the rows in order into so many files, as datatrove gives each worker whole files."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context((folder / f"{n:03}.jsonl").open("w")) for n in range(files)]
        for number, row in enumerate(rows):
            print(json.dumps(row), file=streams[number * files // count])
    return folder


def timed(*arguments: Any, **options: Any) -> Measured:
    """Measure a whole command, and note the processor time of all its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    measured = measure(*arguments, **options)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    measured.work_seconds = measured.seconds
    measured.details = {"cpu_seconds": seconds}
    return measured


def kept_kinds(files: Iterable[Path]) -> collections.Counter[str]:
    """Count the rows in these files that are planted copies (`copy`), and the others (`own`)."""
    kinds: collections.Counter[str] = collections.Counter()
    for file in files:
        with file.open() as stream:
            kinds.update(json.loads(line)["id"].partition("-")[0] for line in stream)
    return kinds


def ours(slots: int, source: Path, folder: Path) -> tuple[Measured, collections.Counter[str]]:
    os.environ["DETLLM_CACHE"] = str(folder / "cache")  # No run profits from an earlier one.
    output = folder / "kept.jsonl"
    flags = ("--input", source, "--output", output, "--slots", slots)
    return timed("-m", "determined_llm", "curate", *flags), kept_kinds([output])


def datatrove(
    python: Path, workers: int, source: Path, folder: Path
) -> tuple[Measured, collections.Counter[str]]:
    # With -P, the script's neighbours do not hide libraries of the same name.
    script = Path(__file__).with_name("peer_datatrove.py")
    measured = timed("-P", script, source, folder, workers, python=python)
    return measured, kept_kinds(folder.glob("kept/*.jsonl"))


def growth(words: list[str], most_rows: int, out: Path) -> None:
    """Print the time and memory of one slot on short rows, and on copies of one row."""
    one_row = next(documents(words, 1, _WORDS_IN_GROWTH))
    cases = [
        ("documents", most_rows // 10, documents(words, most_rows // 10, _WORDS_IN_GROWTH)),
        ("documents", most_rows, documents(words, most_rows, _WORDS_IN_GROWTH)),
        ("copies of one row", most_rows, (one_row for _ in range(most_rows))),
    ]
    print(f"curate on one slot, with {_WORDS_IN_GROWTH} words a row, on {processor()}.\n")
    print("| Rows | Seconds | Peak memory | Kept |\n|---|---|---|---|")
    runs = []
    for name, count, rows in cases:
        with tempfile.TemporaryDirectory() as scratch:
            source = write_files(Path(scratch, "in"), rows, count, files=1)
            measured, kept = ours(1, source, Path(scratch, "out"))
        runs.append(measured)
        cells = f"{measured.seconds:.1f} | {measured.peak_gb:.2f} GB | {kept.total():,}"
        print(f"| {count:,} {name} | {cells} |", flush=True)
        figures = {"job_seconds": measured.seconds, "peak_gb": measured.peak_gb}
        record(out, {"benchmark": "curate growth", "rows": count, "of": name} | figures)
    few, many, copies = runs
    per_million = (many.peak_gb - few.peak_gb) / (0.9 * most_rows) * 1e6
    print(
        f"\nTen times the rows take {many.seconds / few.seconds:.1f} times as long, and "
        f"{per_million:.2f} GB more for each million. Copies of one row take "
        f"{copies.seconds / many.seconds:.2f} times as long as documents.\n"
    )


def race(words: list[str], count: int, python: Path, cores: int, rounds: int, out: Path) -> None:
    # This imports torch. A child's peak memory is at least its parent's, so `growth` comes first.
    from benchmarks.compare import Disagreement, Peer, compare

    with tempfile.TemporaryDirectory() as scratch:
        rows = documents(words, count, _WORDS_IN_RACE)
        source = write_files(Path(scratch, "in"), rows, count, files=cores)
        given = kept_kinds(source.glob("*.jsonl"))

        def same_rows(*results: collections.Counter[str]) -> str:
            shares = [1 - kept["copy"] / given["copy"] for kept in results]
            others = [given["own"] - kept["own"] for kept in results]
            text = f"we drop {shares[0]:.1%} of the copies and {others[0]:,} other rows"
            text += f", it {shares[1]:.1%} and {others[1]:,}"
            if min(shares) < 0.95 or max(others) > 0.005 * given["own"]:
                raise Disagreement(text)
            return text

        run = functools.partial(datatrove, python, cores)
        peer = Peer("datatrove", "datatrove", {f"{cores} workers": run}, same_rows)
        our_run = functools.partial(ours, cores)
        compare("curate", our_run, [peer], source, flops=0, rounds=rounds, chosen="", out=out)


def main(
    text: Path,
    datatrove_python: Annotated[
        Path | None, typer.Option(help="See benchmarks/peer_datatrove.py.")
    ] = None,
    count: Annotated[int, typer.Option("--documents", min=100, help="In the race.")] = 200_000,
    most_rows: Annotated[int, typer.Option(min=0, help="For the growth. 0 skips it.")] = 1_000_000,
    cores: Annotated[int, typer.Option(min=1)] = len(os.sched_getaffinity(0)),
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    out: Path = _RESULTS,
) -> None:
    """Time `detllm curate` on documents made from TEXT. The race needs --datatrove-python."""
    words = text.read_text(encoding="utf-8").split()
    if most_rows:
        growth(words, most_rows, out)
    if datatrove_python:
        race(words, count, datatrove_python, cores, rounds, out)
    else:
        print("datatrove was not run. Name its Python with --datatrove-python.")


if __name__ == "__main__":
    typer.run(main)
