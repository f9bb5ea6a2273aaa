"""Thumbnails on the pages: their bound, and that nothing else in a row becomes a picture."""

import random

from determined_llm.data.pictures.files import picture_at
from determined_llm.data.pictures.thumbnails import Thumbnails
from determined_llm.records.report import write_scores_report
from tests.support import vision


def pictures(folder, count):
    return [picture_at(str(vision.write_picture(folder, seed)), "a row") for seed in range(count)]


def test_thumbnails_stay_within_their_room_and_every_picture_is_accounted_for(tmp_path):
    known = pictures(tmp_path, 5)
    rng = random.Random(0)
    for room in (0, 500, 3000, 20_000):
        thumbnails = Thumbnails(room)
        rows = [rng.choices(known, k=rng.randrange(12)) for _ in range(20)]
        shown = [thumbnails.field(row).get("thumbnails", []) for row in rows]
        assert list(map(len, shown)) == list(map(len, rows))
        assert room - 2000 < sum(len(url) for urls in shown for url in urls) <= room


def test_a_page_shows_what_it_can_and_keeps_text_as_text(tmp_path):
    kept, lost = pictures(tmp_path, 2)
    (tmp_path / "picture1.png").unlink()
    row = {"row": 1, "score": 0, "prompt": "<image><img src=x>"} | Thumbnails().field([kept, lost])
    edited = {"row": 2, "score": 0, "thumbnails": ["other.png", 'data:image/jpeg;base64,"><b>']}
    write_scores_report(tmp_path / "page.html", {"model": "mine"}, [row, edited])
    page = (tmp_path / "page.html").read_text()
    assert page.startswith("<!doctype html>") and "img-src data:;" in page
    assert f'<img src="{row["thumbnails"][0]}"' in page and "1 not shown" in page
    assert page.count("<img") == 2 and "other.png" not in page and '"><b>' not in page
    assert "&lt;image&gt;&lt;img src=x&gt;" in page
