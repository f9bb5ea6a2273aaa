"""Writes sums with their answers. No pair of numbers is in both `train` and `validation`.

`raw.jsonl` is for the task `curate`. It has training rows, with the faults of collected data.
"""

import itertools
import json
import random
from pathlib import Path

WORDINGS = ["What is {} plus {}?", "Add {} and {}.", "Work out the sum of {} and {}."]


def with_faults(train: list[dict], validation: list[dict], rng: random.Random) -> list[dict]:
    """Return 96 training rows, mixed with 12 copies, 4 validation rows and 4 broken rows."""
    copies = train[:6] + [row | {"prompt": f" {row['prompt'].upper()}"} for row in train[6:12]]
    broken = [row | {"answer": ""} for row in train[96:98]]
    broken += [row | {"answer": "the sum is " * 12} for row in train[98:100]]
    rows = train[:96] + copies + validation[:4] + broken
    rng.shuffle(rows)
    return rows


if __name__ == "__main__":
    rng = random.Random(0)
    pairs = rng.sample(list(itertools.combinations(range(2, 40), 2)), 192)
    rows = [{"prompt": rng.choice(WORDINGS).format(a, b), "answer": a + b} for a, b in pairs]
    parts = {"train": rows[32:], "validation": rows[:32]}
    parts["raw"] = with_faults(parts["train"], parts["validation"], rng)
    for name, part in parts.items():
        text = "".join(json.dumps(row) + "\n" for row in part)
        Path(__file__).with_name(f"{name}.jsonl").write_text(text, encoding="utf-8")
