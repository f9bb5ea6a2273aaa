"""The tool and the reward of the benchmark `agents`, for both sides."""

import functools
import time

SLEEP_SECONDS = 0.2


def stock(item: int) -> int:
    """Count an item.

    Args:
        item: Its number.
    """
    return item * 7 % 90 + 10


@functools.wraps(stock)
def slow_stock(item: int) -> int:
    """Be the same tool to the model, but sleep first."""
    time.sleep(SLEEP_SECONDS)
    return stock(item)


def by_place(completions: list, **_: object) -> list[int]:
    """Give alternate episodes 0 and 1, so that every episode has an advantage and is learned."""
    return [place % 2 for place in range(len(completions))]
