"""Extracts a text's final mathematical answer, and compares two answers with math-verify."""

import atexit
import contextlib
import functools
import json
import os
import select
import subprocess
import sys
import threading
from pathlib import Path

import regex

from determined_llm.evaluation import numerals
from determined_llm.utils.errors import UserError

# math-verify times out each of its steps after 5 seconds. If that fails, the worker is killed after
# this many seconds.
_SECONDS_TO_ANSWER = 60

# This matches LaTeX between dollar signs or escaped brackets.
_DELIMITED = regex.compile(
    r"""
    \$\$ (?<latex> [^$]+ ) \$\$ | \\\[ (?<latex> .+? ) \\\] | \\\( (?<latex> .+? ) \\\)
    | \$ (?<latex> [^$\n]+ ) \$ (?! \d )  # A digit makes it the second of two prices.
    """,
    regex.VERBOSE | regex.DOTALL,
)
# This matches the words and punctuation that lie between pieces of mathematics. Its first branch
# passes over LaTeX's commands and the names of functions, which belong to the mathematics.
_PROSE = regex.compile(
    r"""
    (?: \\begin \{ .*? \\end \{ \w+ \} | \\ (?: text | math | operator | mbox ) \w* \{ [^{}]* \}
      | \\ [A-Za-z]+ | \\ .
      | (?<! [A-Za-z] ) (?: (?: arc )? (?: sin | cos | tan | cot | sec | csc ) | log | ln | exp
          | sqrt | pi | and | or ) (?! [A-Za-z] )
    ) (*SKIP) (*FAIL)
    | </? [a-z]+ > | [A-Za-z]{4,} | [^\P{L}\p{Latin}\p{Greek}]+ | [\u3002\uff0c\uff1a]
    | \p{L}+ ['\u2019] \p{L}+ | \b [aAI] (?= [ ] (?: \p{L}{2} | \d ) ) | [.:?] (?! \S ) | \n
    | [A-Z]{2,} \d* | (?<= \p{L}{2} [ ] [^\n]{0,40} ) ! (?! \S )
    | (?: [ckm]? m | km | mi | ft ) / (?: s | h | hr | min ) \b
    | (?<! [\p{L}\d{_] ) \p{L}{3} (?! [\p{L}\d_({^] )
    # Two letters beside an operator are a product, as in `xy + 1`.
    | (?<! [\p{L}\d{_] | [-+*/=^] [ ]? ) \p{L}{2} (?! [\p{L}\d_({] | [-+*/=^] | [ ] [-+*/=] [ ] )
    """,
    regex.VERBOSE | regex.DOTALL,
)
# These match what a sentence leaves at the ends of a piece, such as a comma or `and`.
_LOOSE_START = regex.compile(r"\A(?:[-=]>|[\s,;=)]|(?:and|or)\b|- (?=\d+$))+")
_LOOSE_END = regex.compile(r"(?r)(?:[-/\s,;(]|\b(?:and|or))+\Z")
_SIGN_OF_MATHEMATICS = regex.compile(r"[\d^=+√π∞]|\\[A-Za-z]")
# This matches a text such as `x` or `a < b`, which has no other sign of being mathematics.
_ONLY_VARIABLES = regex.compile(r"[-(]*\p{L}{1,2}(?: ?[-*/,<>] ?\p{L}{1,2})*\)?\.?")
_LIST_JOINT = regex.compile(r"[ ,]*(?:and|or|,) *")
# Each pair is a pattern and its replacement. In this order, they turn plain signs into LaTeX.
_SYMBOLS = [
    (r"√ ?(?:\(([^()]*)\)|([\d.]+|\w))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
    (r"\^\(([^()]*)\)", r"^{\1}"),
    (r"[\u00d7\u00b7\u22c5]", r"\\cdot "),
    (r"\s+", " "),
    (r"\$|(?<!\\right)\. ?$", ""),
    # A unit at the end.
    (r"(?<=[\d})]|\\pi)(?:\\[,;! ]|[ ~])*\\(?:text|mbox|mathrm)\{(?![ei]\})[^{}]*\} ?$", ""),
    (r"(?<=[\d}]) ?(?:°|[ckm]m|[km]g|m[lL]|ft|mph|st|nd|rd|th)$|(?<=\d )(?:[ghms]|[a-z]{4,})$", ""),
]


def final_expression(text: str, *, is_truncated: bool = False) -> str | None:
    r"""Return the final mathematical answer of `text` in LaTeX, or None if it has none.

    In order of preference, that is the content of `\boxed{}` or of a `####` line, the expression
    after "the answer is", or the last expression in the text. If the text was truncated
    (`is_truncated`), only a complete box or `####` line counts.

    math-verify's own extraction is not used, because outside of `$` it reads only plain numbers. It
    would find no answer in `\sqrt{8}`, and the answer 5 in `It is 5\sqrt{7}`.
    """
    mark = numerals.marked_answer(text, is_truncated=is_truncated)
    if mark and mark.is_box:
        return _with_latex_symbols(numerals.respelled(mark.text))
    marked_pieces = _pieces(mark.text) if mark else []
    if marked_pieces:
        return marked_pieces[0]
    if is_truncated:
        return None
    statements = list(numerals.STATED_ANSWER.finditer(text))
    if statements and not _PROSE.match(text, statements[-1].end()):
        stated_pieces = _pieces(text[statements[-1].start() :])
        if stated_pieces:
            return stated_pieces[0]
    pieces = _pieces(text)
    return pieces[-1] if pieces else None


def are_equal(answer: str, reference: str) -> bool:
    """Return whether two results of `final_expression` are mathematically equal.

    Plain numbers are compared exactly. Anything else goes to math-verify in a worker process, and
    counts as unequal on a timeout. `UserError` is raised if the worker dies.
    """
    given = numerals.lone_number(answer)
    wanted = numerals.lone_number(reference)
    if given and wanted:
        return given.matches(wanted)
    if wanted:
        given = numerals.number_amid_punctuation(answer)
        if given and given.matches(wanted):
            return True
    return _verifier(os.getpid()).verify(reference, answer)


def _pieces(text: str) -> list[str]:
    """Return the stretches of mathematics between a text's words, in order."""
    text = numerals.respelled(text.strip())
    pieces: list[str] = []
    start = 0
    for found in _DELIMITED.finditer(text):
        between = text[start : found.start()]
        if pieces and _LIST_JOINT.fullmatch(between):
            pieces[-1] += f", {found['latex']}"
        else:
            pieces += [*_bare_pieces(between), found["latex"]]
        start = found.end()
    pieces += _bare_pieces(text[start:])
    if not pieces and _ONLY_VARIABLES.fullmatch(text):
        pieces = [text.removesuffix(".")]
    return list(map(_with_latex_symbols, pieces))


def _bare_pieces(text: str) -> list[str]:
    """Return the stretches of mathematics in a text that has no delimiters such as `$`."""
    stretches = (_LOOSE_END.sub("", _LOOSE_START.sub("", part)) for part in _PROSE.split(text))
    return [stretch for stretch in stretches if _SIGN_OF_MATHEMATICS.search(stretch)]


def _with_latex_symbols(latex: str) -> str:
    for pattern, replacement in _SYMBOLS:
        latex = regex.sub(pattern, replacement, latex)
    return latex.strip()


class _Verifier:
    """Starts `math_worker.py` when it is first needed, and asks it one question at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None
        atexit.register(self._end_worker)

    def verify(self, reference: str, answer: str) -> bool:
        with self._lock:
            if self._worker is None:
                self._worker = _start_worker()
            worker = self._worker
            assert worker.stdin and worker.stdout
            with contextlib.suppress(BrokenPipeError):  # A dead worker shows as EOF below.
                print(json.dumps([reference, answer]), file=worker.stdin, flush=True)
            readable, _, _ = select.select([worker.stdout], [], [], _SECONDS_TO_ANSWER)
            if not readable:
                self._end_worker()
                return False
            verdict = worker.stdout.readline()
            if verdict:
                return bool(json.loads(verdict))
            self._end_worker()
            raise UserError(
                f"math: math-verify ended while it compared {answer!r:.60} with {reference!r:.60}. "
                "Check that it is installed and has memory, and run again."
            )

    def _end_worker(self) -> None:
        worker = self._worker
        if worker is not None:
            self._worker = None
            worker.kill()
            worker.communicate()


def _start_worker() -> subprocess.Popen[str]:
    # -P keeps the script's folder off `sys.path`, where our modules could shadow others. The new
    # session shields the worker from Ctrl-C, which only pauses the job. The worker exits when its
    # stdin is closed.
    command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


@functools.cache
def _verifier(process_id: int) -> _Verifier:
    """Return this process's verifier. A forked process must not share its parent's pipes."""
    return _Verifier()
