"""A worker process that compares LaTeX expressions with math-verify, over stdin and stdout.

math-verify enforces its timeouts with a signal, which works only on a main thread. In a separate
process it always runs on the main thread, whichever thread of the job asks, and it does not disturb
the job's own signal handlers.
"""

import dataclasses
import functools
import json
import logging
import sys
from typing import Any

import math_verify
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.symbols import GREEK_LETTER_MAP, sympy_singleton_map
from math_verify.grader import sympy_compare_symbols
from sympy import Symbol

# Raise the precision. By default math-verify rounds to 6 decimal places, and treats any two
# expressions below 1e-15 as equal.
_DECIMAL_PLACES = 12
_DIGITS = 100
# Do not strip units. The library's units include single letters, so `x + 2t` would become `x + 2`.
_NORMALIZATION = dataclasses.replace(
    math_verify.LatexExtractionConfig().normalization_config, units=False
)
_EXTRACTION = math_verify.LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=_NORMALIZATION
)
_CHOICES = set("abcde")
_GREEK = {name.lower() for name in GREEK_LETTER_MAP.values()}


def _are_one_symbol(reference: Any, answer: Any) -> bool:
    """Compare two symbols, ignoring case for words but not for variables such as `R_1`, `r_1`."""
    if not (isinstance(reference, Symbol) and isinstance(answer, Symbol)):
        return bool(sympy_compare_symbols(reference, answer))
    name = reference.name.lower()
    if len(name) == 1 or name in _GREEK or "_" in name or "{" in name:
        return bool(reference.name == answer.name)
    return bool(name == answer.name.lower())


def _keep_case() -> None:
    """Patch math-verify to tell `R` from `r` in parsing and comparing. It has no such setting."""
    config = ConversionConfig(lowercase_symbols=False)
    math_verify.parser.latex2sympy = functools.partial(latex2sympy, conversion_config=config)
    math_verify.grader.sympy_compare_symbols = _are_one_symbol
    del sympy_singleton_map["Gamma"]  # Otherwise `Gamma`, like `gamma`, is Euler's constant.


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> list[Any]:
    """Return the expression, if it can be read, and then its tidied text."""
    boxed = f"\\boxed{{{latex}}}"
    return list(math_verify.parse(boxed, [_EXTRACTION], extraction_mode="first_match"))


def _lone_name(latex: str) -> str:
    """Return the name in lower case if `latex` is a single symbol, and else an empty text."""
    parsed = _parse(latex)
    return str(parsed[0].name).lower() if parsed and isinstance(parsed[0], Symbol) else ""


def _is_same_choice(reference: str, answer: str) -> bool:
    """Return whether both texts are the same multiple-choice letter, a to e, ignoring case."""
    wanted = _lone_name(reference)
    return wanted in _CHOICES and wanted == _lone_name(answer)


def main() -> None:
    """Read lines of `[reference, answer]`, and print for each whether the two are equal."""
    logging.disable()  # math-verify would log each answer that it gives up on.
    _keep_case()
    for line in sys.stdin:
        reference, answer = json.loads(line)
        is_equal = math_verify.verify(
            _parse(reference),
            _parse(answer),
            float_rounding=_DECIMAL_PLACES,
            numeric_precision=_DIGITS,
        )
        print(json.dumps(is_equal or _is_same_choice(reference, answer)), flush=True)


if __name__ == "__main__":
    main()
