"""A process that compares LaTeX by math-verify. It answers each line of JSON with another.

The library ends a long computation by a signal, which only a main thread can have. Here it has
one, whichever thread asks, and the job's own signals are left alone.
"""

import dataclasses
import functools
import json
import logging
import sys
from typing import Any

import math_verify

# By default it rounds to 6 places, and takes any two expressions under 1e-15 for equal.
_DECIMAL_PLACES = 12
_DIGITS = 100
# Its list of units has single letters, so it would read `x + 2t` as `x + 2`.
_NORMALIZATION = dataclasses.replace(
    math_verify.LatexExtractionConfig().normalization_config, units=False
)
_EXTRACTION = math_verify.LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=_NORMALIZATION
)


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> list[Any]:
    """Return the expression, if it can be read, and then its tidied text."""
    boxed = f"\\boxed{{{latex}}}"
    return list(math_verify.parse(boxed, [_EXTRACTION], extraction_mode="first_match"))


def main() -> None:
    logging.disable()  # It logs each answer that it gives up on.
    for line in sys.stdin:
        reference, answer = json.loads(line)
        is_equal = math_verify.verify(
            _parse(reference),
            _parse(answer),
            float_rounding=_DECIMAL_PLACES,
            numeric_precision=_DIGITS,
        )
        print(json.dumps(is_equal), flush=True)


if __name__ == "__main__":
    main()
