"""A tiny real model that calls tools without having been trained, and a small job for it.

Each of its possible replies is one added token. Its weights make it pick one of those at random,
and then end its turn. The layers add a little, so it can still learn from its context.
"""

import json
import shutil
from pathlib import Path

import torch

from tests.support import tiny

CALLS = [
    ("add", {"a": 1, "b": 2}),
    ("add", {"a": -1, "b": 2}),  # It raises.
    ("guess", {"number": 3}),
    ("guess", {"number": 7}),
    ("echo", {"text": "hi"}),
]
TEXTS = ["It is 3.", "It is 7."]


def call_text(name, arguments, gap=""):
    return f"<tool_call>{gap}{json.dumps({'name': name, 'arguments': arguments})}{gap}</tool_call>"


def save_model(folder, calls=CALLS, texts=TEXTS, template=tiny.CHATML, gap=""):
    """`gap` is what the template writes inside the tags of a call."""
    tokenizer = tiny.tokenizer(template)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.pad_token = "</s>"
    replies = [*(call_text(*call, gap) for call in calls), *texts]
    tokenizer.add_tokens(replies)
    ids = tokenizer.convert_tokens_to_ids(replies)
    model = tiny.model(vocab_size=len(tokenizer), initializer_range=0.05)
    model.config.max_position_embeddings = 2048
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    with torch.no_grad():
        # Feature 0 is always on, and feature 1 says that the last token was a reply.
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        embedding[:, :2] = torch.tensor([1.0, 0.0])
        embedding[ids, 1] = 1.0
        head[ids, :2] = torch.tensor([3.0, -3.0])
        head[tokenizer.eos_token_id, :2] = torch.tensor([0.0, 5.0])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_calculating_model(folder):
    """It calls the tool of the recipe `calculator`."""
    return save_model(folder, [("calculator", {"expression": text}) for text in ("1 + 2", "one")])


def write_files(folder, rows=6):
    """Write the user's `agent_code.py` and `games.jsonl` into the folder that a job runs in."""
    shutil.copy(Path(__file__).with_name("agent_code.py"), folder)
    games = [
        {"prompt": [{"role": "user", "content": f"Game {n}."}], "secret": (3, 7)[n % 2]}
        for n in range(rows)
    ]
    tiny.write_jsonl(folder / "games.jsonl", games)


AGENT = {
    "tools": ["agent_code.py:add", "agent_code.py:echo"],
    "environment": "agent_code.py:SeededGame",
    "max_turns": 3,
}


def job(folder, model):
    """Write a GRPO job's files into `folder`, and return its hyperparameters, with 6 steps."""
    write_files(folder)
    return {
        "task": "grpo",
        "global_batch_size": 3,
        "model": {"name": str(model)},
        "data": {"train": "games.jsonl", "validation": "games.jsonl", "max_length": 1200},
        "agent": AGENT,
        "rewards": {"long": {"function": "agent_code.py:long_episodes"}},
        "grpo": {"num_generations": 4, "num_generations_eval": 2, "max_completion_length": 200},
        "training": {"learning_rate": 1e-2, "max_steps": 6, "save_steps": 2, "eval_steps": 6},
    }
