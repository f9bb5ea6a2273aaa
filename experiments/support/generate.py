"""Writes the demo's data: support messages, each with the JSON ticket that it should become.

The sentences are model-written templates, and the order numbers are random. The validation file
uses wordings and products that the training file lacks.
"""

import csv
import json
import random
from pathlib import Path

# The last wording of each intent, and the last three products, are held out.
WORDINGS = {
    "refund": [
        "I want my money back for the {item}, order {order}.",
        "Order {order}: the {item} is not what I expected. Please refund it.",
        "Can I return the {item} from order {order} and get a refund?",
        "Please pay me back for order {order}. I sent the {item} back last week.",
        "The {item} in order {order} is no use to me, so I would like a refund.",
    ],
    "delivery": [
        "Where is my {item}? Order {order} has not arrived.",
        "Order {order} is a week late and I still have no {item}.",
        "Tracking for order {order} has not moved. When does the {item} come?",
        "I am still waiting for the {item} from order {order}.",
        "My {item} should have arrived on Monday. Any news on order {order}?",
    ],
    "damaged": [
        "The {item} from order {order} arrived broken.",
        "Order {order} came today, but the {item} is cracked.",
        "My {item} stopped working after a day. The order is {order}.",
        "The box of order {order} was crushed and the {item} is dented.",
        "I opened order {order} and found the {item} broken in two.",
    ],
    "cancel": [
        "Please cancel order {order}. I no longer need the {item}.",
        "I ordered the {item} by mistake. Can you stop order {order}?",
        "Do not ship the {item}. Cancel order {order}.",
        "I changed my mind about the {item}, so call off order {order}.",
        "Is it too late to cancel the {item} in order {order}?",
    ],
}
PRODUCTS = [
    "kettle", "desk lamp", "backpack", "keyboard", "toaster", "monitor", "rain jacket", "blender",
    "office chair", "camera", "tent", "router", "coffee grinder", "mirror", "printer",
]  # fmt: skip
GREETINGS = ["", "Hi. ", "Hello, team. ", "Good morning. "]
INSTRUCTION = "Write a JSON ticket for this message."


def write(path: Path, count: int, held_out: bool, rng: random.Random) -> None:
    with path.open("w", encoding="utf-8") as stream:
        for index in range(count):
            intent = list(WORDINGS)[index % len(WORDINGS)]
            wording = rng.choice(WORDINGS[intent][-1:] if held_out else WORDINGS[intent][:-1])
            item = rng.choice(PRODUCTS[-3:] if held_out else PRODUCTS[:-3])
            order = rng.randrange(1000, 10000)
            turns = {
                "system": INSTRUCTION,
                "user": rng.choice(GREETINGS) + wording.format(item=item, order=order),
                "assistant": json.dumps({"intent": intent, "item": item, "order": order}),
            }
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            stream.write(json.dumps({"messages": messages}) + "\n")


def write_judged(split: str, rng: random.Random) -> None:
    """Each ticket beside a faulty one: as pairs, and as single rows with a label."""
    folder, pairs = Path(__file__).parent, []
    for line in (folder / f"{split}.jsonl").read_text(encoding="utf-8").splitlines():
        _, prompt, right = (turn["content"] for turn in json.loads(line)["messages"])
        ticket = json.loads(right)
        faults = [
            {"item": rng.choice([item for item in PRODUCTS if item != ticket["item"]])},
            {"order": rng.randrange(1000, 10000)},
            {"intent": "unknown"},
        ]
        pairs.append(
            {"prompt": prompt, "chosen": right, "rejected": json.dumps(ticket | rng.choice(faults))}
        )
    lines = (json.dumps({"system": INSTRUCTION} | pair) + "\n" for pair in pairs)
    (folder / f"pairs_{split}.jsonl").write_text("".join(lines), encoding="utf-8")
    rows = [["prompt", "completion", "label"]]
    for pair in pairs[:80]:
        rows += [[pair["prompt"], pair["chosen"], "yes"], [pair["prompt"], pair["rejected"], "no"]]
    with (folder / f"labelled_{split}.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    rng = random.Random(0)
    write(Path(__file__).with_name("train.jsonl"), 160, held_out=False, rng=rng)
    write(Path(__file__).with_name("validation.jsonl"), 24, held_out=True, rng=rng)
    for split in ("train", "validation"):
        write_judged(split, rng)
