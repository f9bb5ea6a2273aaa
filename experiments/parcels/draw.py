"""Draws parcel labels, and writes three questions about each.

A label has a coloured shape and a number. The colour stands for a loading dock, and the shape for
how to handle the parcel. No model knows that code, so it has to be learned from the examples.
`detllm init` runs this file.
"""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIZE = 512
INKS = {"red": (205, 40, 40), "green": (40, 150, 60), "blue": (40, 80, 205)}
CORNERS = {"circle": 60, "triangle": 3, "square": 4}
DOCKS = {"red": "north", "green": "south", "blue": "west"}
HANDLING = {"circle": "fragile", "triangle": "upright", "square": "heavy"}
LABELS = {"train": 18, "validation": 9}


def draw_label(colour: str, shape: str, number: int, rng: random.Random) -> Image.Image:
    """Return a label. Its paper, and the size, place and shade of its shape, are random."""
    paper = tuple(rng.randint(230, 255) for _ in range(3))
    label = Image.new("RGB", (SIZE, SIZE), paper)
    pen = ImageDraw.Draw(label)
    ink = tuple(channel + rng.randint(-25, 25) for channel in INKS[colour])
    bounds = (rng.randint(170, 340), rng.randint(160, 200), rng.randint(105, 140))
    pen.regular_polygon(bounds, CORNERS[shape], fill=ink)
    place = (rng.randint(200, 310), rng.randint(400, 440))
    pen.text(place, str(number), fill="black", font=ImageFont.load_default(96), anchor="mm")
    return label


def write_labels(folder: Path, name: str, count: int) -> list[dict[str, str]]:
    """Draw `count` labels into `folder/pictures`, and return three rows for each.

    The labels take the combinations of colour and shape in turn. `name` seeds the rest.
    """
    rng = random.Random(name)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    kinds = itertools.cycle(itertools.product(DOCKS, HANDLING))
    rows = []
    for index, (colour, shape) in enumerate(itertools.islice(kinds, count)):
        number = rng.randrange(1000, 10000)
        image = f"pictures/{name}-{index}.png"
        draw_label(colour, shape, number, rng).save(folder / image)
        answers = {
            "What colour is it, and which dock?": f"{colour}, {DOCKS[colour]}",
            "What shape is it, and how is it handled?": f"{shape}, {HANDLING[shape]}",
            "What is its number?": str(number),
        }
        for question, answer in answers.items():
            rows.append({"image": image, "prompt": question, "completion": answer})
    return rows


if __name__ == "__main__":
    here = Path(__file__).parent
    for name, count in LABELS.items():
        text = "".join(json.dumps(row) + "\n" for row in write_labels(here, name, count))
        (here / f"{name}.jsonl").write_text(text, encoding="utf-8")
