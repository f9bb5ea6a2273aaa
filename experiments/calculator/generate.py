"""Writes sums for a model with a calculator. No pair of numbers is in two files.

The worked examples name their operation. The sums for GRPO are stories, from which the model has to
tell the operation, and have only an answer. The held-out sums are half of each kind.
"""

import json
import random
from pathlib import Path

from tools import calculator
from transformers.utils import get_json_schema

PLAIN = {
    "+": ["What is {} plus {}?", "Please add {} and {} for me."],
    "-": ["What is {} minus {}?", "Start from {} and subtract {}."],
    "*": ["What is {} times {}?", "Can you multiply {} by {}?"],
}
STORIES = {
    "+": ["I have {} coins and find {} more. How many now?", "Give the total of {} and {}."],
    "-": ["I have {} coins and lose {}. How many are left?", "How far is {} above {}?"],
    "*": ["There are {} boxes with {} pens each. How many pens?", "Give the product of {} and {}."],
}
COUNTS = {"examples": 30, "train": 120, "test": 96, "calls": 24}


def row_for(name: str, index: int, first: int, second: int) -> dict[str, object]:
    """Return row `index` of the file `name`. The rows take the operations and wordings in turn."""
    sign = "+-*"[index % 3]
    by_file = {"examples": PLAIN[sign], "train": STORIES[sign]}
    wordings = by_file.get(name, PLAIN[sign] + STORIES[sign])
    prompt = wordings[index // 3 % len(wordings)].format(first, second)
    expression = f"{first} {sign} {second}"
    answer = calculator(expression)
    if name not in ("examples", "calls"):
        return {"prompt": prompt, "answer": answer}
    function = {"name": "calculator", "arguments": {"expression": expression}}
    call = {"type": "function", "function": function}
    messages = [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    if name == "examples":
        messages.append({"role": "tool", "name": "calculator", "content": str(answer)})
        messages.append({"role": "assistant", "content": f"It is {answer}."})
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


if __name__ == "__main__":
    rng = random.Random(0)
    firsts = iter(rng.sample(range(1000, 10000), sum(COUNTS.values())))
    for name, count in COUNTS.items():
        rows = [row_for(name, n, next(firsts), rng.randrange(100, 1000)) for n in range(count)]
        text = "".join(json.dumps(row) + "\n" for row in rows)
        Path(__file__).with_name(f"{name}.jsonl").write_text(text, encoding="utf-8")
