"""Writes sums with their answers. No pair of numbers is in both files."""

import itertools
import json
import random
from pathlib import Path

WORDINGS = ["What is {} plus {}?", "Add {} and {}.", "Work out the sum of {} and {}."]

if __name__ == "__main__":
    rng = random.Random(0)
    pairs = rng.sample(list(itertools.combinations(range(2, 40), 2)), 192)
    rows = [{"prompt": rng.choice(WORDINGS).format(a, b), "answer": a + b} for a, b in pairs]
    for name, part in {"train": rows[32:], "validation": rows[:32]}.items():
        text = "".join(json.dumps(row) + "\n" for row in part)
        Path(__file__).with_name(f"{name}.jsonl").write_text(text, encoding="utf-8")
