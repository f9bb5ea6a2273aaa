"""The page of a `curate` job."""

import html
import re

from tests.support import tiny
from tests.support.processes import detllm

SCRIPT = "<script>alert('{{ 7 * 7 }}')</script>"
STORY = (
    "The lamp arrived on Monday in a torn box, with its shade bent and its cable cut. I wrote to "
    "the shop twice, waited nine days, and heard nothing. Please send a new one, or pay me back "
    "before the end of the month, since I am moving to another town then and need the money."
)


def test_the_page_shows_each_reason_beside_what_it_resembles(tmp_path):
    rows = [
        {"prompt": SCRIPT, "completion": STORY},
        {"prompt": SCRIPT, "completion": STORY.replace("Monday", "Friday")},
        {"prompt": "What does the exam ask?", "completion": "This."},
        *[{"prompt": "Go on. " * 2000, "completion": "No."}] * 41,
    ]
    tiny.write_jsonl(tmp_path / "raw.jsonl", rows)
    tiny.write_jsonl(tmp_path / "test.jsonl", [rows[2] | {"completion": "The secret answer."}])
    job = {"task": "curate", "input": "raw.jsonl", "output": "clean.jsonl"}
    job["curate"] = {"exclude": "test.jsonl"}
    tiny.write_experiment(tmp_path / "job.yaml", job, searcher={"name": "single", "metric": "none"})
    (tmp_path / "clean.report.html").write_text("mine")
    detllm("run", "job.yaml", "--out", "run", cwd=tmp_path).ok()

    assert (tmp_path / "clean.report-edited-1.html").read_text() == "mine"
    for name in ("clean.report.html", "run/report.html"):
        page = (tmp_path / name).read_text()
        assert len(page) < 30_000 and "<script" not in page and SCRIPT in html.unescape(page)
        assert "2 of 44 rows are kept" in page and "copy (the first 8 of 40)" in page
        assert "<td>near copy</td><td>1</td>" in page and "<td>leak</td><td>1</td>" in page
        assert re.findall("<mark>(.*?day)</mark>", page) == ["Friday", "Monday"]
        assert "test.jsonl, line 1" in page and "The secret answer" in page
