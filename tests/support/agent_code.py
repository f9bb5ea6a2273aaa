"""A user's tools, environments and rewards, for the tiny agent of `agents.py`.

If `AGENT_LOG` names a file, each call adds a line to it. `AGENT_JITTER` makes calls take a random
time of up to so many seconds.
"""

import asyncio
import os
import random
import time
from pathlib import Path


def _note(event):
    time.sleep(random.SystemRandom().uniform(0, float(os.environ.get("AGENT_JITTER", 0))))
    if path := os.environ.get("AGENT_LOG"):
        with Path(path).open("a") as log:
            log.write(f"{event}\n")


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    _note("add")
    if a < 0:
        raise ValueError("too low")
    return a + b


async def echo(text: str) -> str:
    """Echo.

    Args:
        text: It.
    """
    await asyncio.sleep(0)
    return text


class Game:
    """A class as TRL takes it. It needs the column `secret`."""

    def reset(self, secret, **row):
        _note("reset")
        self.secret = secret
        self.guesses = []
        return f" Below {secret + 3}."

    def guess(self, number: int) -> str:
        """Guess.

        Args:
            number: It.
        """
        _note("guess")
        self.guesses.append(number)
        return "yes" if number == self.secret else "no"

    def get_reward(self):
        return float(self.secret in self.guesses) + len(self.guesses) / 10


class SeededGame(Game):
    """It also uses what we add: a seed, user turns and `close`."""

    def reset(self, seed):
        self.seed = seed
        self.has_asked = False
        self.is_open = True
        return super().reset(random.Random(seed).choice([3, 7]))

    def respond(self, reply):
        if self.has_asked:
            return None
        self.has_asked = True
        return f"Why {reply[:5]}?"

    def close(self):
        _note(f"close {self.seed}")
        self.is_open = False


def long_episodes(completions, environments, **columns):
    assert all(getattr(each, "is_open", True) for each in environments)
    pairs = zip(completions, environments, strict=True)
    return [len(turns) / 10 + each.secret / 100 for turns, each in pairs]
