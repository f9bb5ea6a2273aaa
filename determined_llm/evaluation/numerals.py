r"""Reads the number that a text gives as its answer, as people and LaTeX write it.

math-verify cannot do this part. It takes `6.1e20` for 6.1 * e * 20, `3 1/2` for 2 and `1\,000`
for 0, and it rounds decimals before it compares them. Here every value is an exact fraction.

A text is read in three steps. `_plain` spells its numbers alike and drops the typesetting.
`_NUMBER` finds the numbers, and `_read` gives one its value. `_standing_alone` rejects a number
that is part of something else, as the 3 is in `x^3`.

A "mark" is an explicit final answer: a `\boxed{}`, or a `#### 42` line as in GSM8K.
"""

import math
import unicodedata
from fractions import Fraction
from typing import NamedTuple

import regex

# Limits the size of numbers, since a model in RL training can write a power that takes hours to
# evaluate.
_MOST_DIGITS = 4000
_SCALE_WORDS = {
    "dozen": 12, "hundred": 100, "thousand": 1000, "lakh": 10**5, "million": 10**6,
    "crore": 10**7, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15,
}  # fmt: skip
_SCALE_SIGNS = {
    "十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8,
    "兆": 10**12, "백": 100, "천": 1000, "만": 10**4, "억": 10**8,
}  # fmt: skip
_SCALES = {**_SCALE_WORDS, **_SCALE_SIGNS, "k": 1000, "bn": 10**9}
# List the cases explicitly: `(?i)` would also match a dotless i, which is not a key of `_SCALES`.
_SCALE_CASES = "|".join(f"{word}|{word.title()}|{word.upper()}" for word in _SCALE_WORDS)
_SCALE_WORD = f"(?:{_SCALE_CASES})"
# 千克 and 千米 are units: the kilogram and the kilometre.
_SCALE_SIGN = f"[{''.join(_SCALE_SIGNS)}](?![克瓦卡焦帕赫]|(?<=千)米|(?<=百)分)"
_SCALE = rf"(?:{_SCALE_WORD}s?|{_SCALE_SIGN})"
_COUNTS = {
    "a": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7,
    "eight": 8, "nine": 9,
}  # fmt: skip
_PARTS = {
    "half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7,
    "eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000,
}  # fmt: skip
_NUMBER_WORD = (
    r"(?:(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
    r"|(?:twen|thir|four|for|fif|six|seven|eigh|nine)(?:teen|ty))\b|[一二两三四五六七八九])"
)
_LENGTHS = "[cdkm]m|ft|in|yd|mi|units?|miles?|yards?|meters?|metres?|feet|inches"
_POWER = r"\^(?:\{-?\d\}|-?\d(?!\d))"
_MONEY_SCALES = {"K": "thousand", "M": "million", "B": "billion"}

# The group `box` is what a box holds, with its braces, which may nest.
_BOX = regex.compile(r"\\(?:boxed|fbox)\s*(?<box>\{(?:[^{}]++|(?&box))*+\})")
# Two boxes make one list if only this stands between them.
_BETWEEN_BOXES = regex.compile(
    r"(?:[ $,;]|\\[()\[\], ]|\\q?quad|\\text\{|\}|\b(?:and|or)\b|\b\w ?=)*"
)
# Markdown's headings begin with #### too, as in `#### Step 3` and `#### 1. Add them`.
_HASHES = regex.compile(r"#{4,}+(?![ \t]*(?:\**\p{L}{2}|\**\d+[.):] ))(?<line>[^\n]*)(?<end>\n)?")
STATED_ANSWER = regex.compile(r"\banswer(?:\s+is\b|\**:)[\s:*]*", regex.IGNORECASE)

# Each pair in the next two lists is a pattern and its replacement. They are applied in order.
# These spell a number in one way, and leave the mathematics around it as it is.
_SPELLINGS = [
    (r"[\u2212\uff0d]|(?<![\w%] ?)\u2013", "-"),
    (r"(?<!\d )\b(?i:negative|minus) (?=\\?\p{Sc}?\d)", "-"),
    (r"\{([,.])\}|(,)\\! ?", r"\1\2"),
    (r"(?<=\d)(?:\\[,;:! ]|[~\u00a0\u2009\u202f])(?=\d)", " "),
    (r"\\[dtc]frac|\\[ns](?:ice)?frac", r"\\frac"),
    (r"\\frac ?(\d)", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
    (r"(?<=(?:\d|\b[a-z])\)?)\*\*(?=[-(]?\d)", "^"),
    (r"\\text\{\}|\*\*", ""),
    # `5 hundred and 20` and `5万3千` are sums, and neither part is the answer.
    (rf"(?<=\d *{_SCALE}+) ?(?=\d|{_NUMBER_WORD})", " + "),
    (rf"(?<=\d *{_SCALE}) and (?=\d{{1,3}}\b(?![.,]\d| *{_SCALE})|{_NUMBER_WORD})", " + "),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    (r"(?<=\d) factorial\b", r"\\factorial"),
    (r"(?<=\d) ?(?i:per ?cent)\b", "%"),
    (r"\\\$|\\(?:pounds|euro)\b|(?!\$)\p{Sc}|\b(?:USD|EUR|GBP|Rs\.?)(?= ?\d)", ""),
    (r"(?<=°) ?[CF]\b", ""),
    # A unit's power, as in cm^2. Without a space, as in 4m^2, one letter may be a variable.
    (
        rf"(?<=(?:(?<![\\A-Za-z])(?:{_LENGTHS}|m/s)|(?:\d |\\text\{{ ?)(?:m|m ?s|s))\}}?){_POWER}",
        "",
    ),
]
# These remove typesetting commands, and markup that only wraps the answer.
_DECORATIONS = [
    # In a sentence `!` is punctuation. In a formula, or without any word, it is an operator.
    (r"(?<=[\d)])!(?= ?(?:\$|\\[)\]]))|(?<=\A\P{L}*[\d)])!(?=\P{L}*\Z)", r"\\factorial"),
    (rf"(?<=\dm){_POWER}", ""),
    (r"<<[^<>]*>>|</?[a-z]\w*>|\\(?:begin|end)\{\w+\*?\}", " "),
    (r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|num|boxed|fbox) ?\{([^{}]*)\}", r"\1"),
    (r"\^ ?\{?\\circ\}?|\\(?:degree|mu|Omega|left|right|displaystyle|boxed(?= )|q?quad)\b", " "),
    (r"\\(?:approx|[Rr]ightarrow|implies|therefore)\b|≈", "="),
    (r"(?<=(?:=|\$|\\[(\[]) ?)- +|- +(?=\\frac|\$)", "-"),
    (r"\\!|\$|\\(?=%)", ""),
    (r"\\[,;: \\()\[\]]|[~&\u00a0\u2009\u202f]", " "),
    (r"(?<=\p{L})_(?:\d+|\{\w+\})", ""),
    (r"(\\[A-Za-z]+)(?=\d)", r"\1 "),
    (r"[ \t]+", " "),
]
# This matches a Markdown table row, whose bars must not be read as absolute values. It does not
# match real absolute values, such as `| -5 | + | 3 |`.
_TABLE_ROW = regex.compile(r"(?m)^(?!.*\| ?[-+*/=] ?\|) *\|(?= |\p{L}{2})[^|\n]*\|.*\| *$")
# This matches words in `\text{}` that belong to the number, such as "million". They are moved out
# of the `\text{}` first, because its content is later dropped as a unit.
_WORDS_IN_TEXT = regex.compile(
    rf"""
    (?: [ ~] | \\[,; ] ){{0,3}} \\ (?: text | mbox | mathrm ) \{{ [ ]?
    (?<words> (?: [ ]? (?: {_SCALE} | per [ ]? cent | squared | cubed
        | and [ ] \L<counts> [ -] \L<parts> s? | \L<parts> s ) (?! [a-z] ) ){{1,4}} )
    """,
    regex.VERBOSE,
    counts=list(_COUNTS),
    parts=list(_PARTS),
)
# Its branches match `2 and three quarters`, `2 hours and a half` and `2 thirds`.
_FRACTION_IN_WORDS = regex.compile(
    r"""
    (?<= \d ) [ -] and [ -] (?<count> \L<counts> ) [ -] (?<part> \L<parts> ) s? \b
    | (?<= \d ) (?<unit> [ ] \p{L}+ ) [ ] and [ ] (?<count> a ) [ ] (?<part> half ) (?! [ -]? \w )
    | (?<= \d ) [ -] (?! quarters ) (?<part> \L<parts> ) s \b  # Quarters are coins too.
    """,
    regex.VERBOSE,
    counts=list(_COUNTS),
    parts=list(_PARTS),
)
_SUPERSCRIPT = regex.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = regex.compile("[¼-¾⅐-⅞]")
_MONEY_SCALE = regex.compile(r"(?<=\p{Sc}[\d.,]+)[KMB]\b")

# A number is a sign, a body, a power of ten, scale words and a percent sign, all optional but the
# body. The body's branches match `1\frac{1}{2}`, `1 1/2`, `1/2`, `2^3`, `0.\overline{3}` and `1.5`.
_NUMBER = regex.compile(
    r"""
    (?: (?<! [A-Za-z\d)}%] ) (?<sign> [-+] ) | (?<! [A-Za-z\d] ) )
    (?:
        (?: (?<whole> \d+ ) [ ]? )?
        \\frac \{ [ ]? (?<top> -? (?&decimal) ) [ ]? \} \{ [ ]? (?<bottom> -? (?&decimal) ) [ ]? \}
      | (?<whole> \d+ ) (?: [ ] | [ ]and[ ] ) (?<top> \d{1,2} ) / (?<bottom> \d+ )
      | (?<top> (?&decimal) ) [ ]? / [ ]? (?<bottom> (?&decimal) )
      | (?: (?<base> \d+ ) | (?<! [)}] ) \( [ ]? (?<base> -? \d+ ) [ ]? \) )
        [ ]? \^ [ ]? (?<power> (?&exponent) )
      | (?<top> \d* \. \d* ) \\(?: overline | bar ) \{ (?<repeated> \d+ ) \}
      | (?<top> (?&decimal) )
    )
    (?:
        \.? [eE] (?<tens> [-+]? \d+ )
      | [ ]? (?: \\times | \\cdot | [x*\u00d7\u00b7\u22c5] )
        [ ]? 10 [ ]? \^ [ ]? (?<tens> (?&exponent) )
    )?
    """
    rf"""
    (?: (?<scale> k | bn ) \b
      | (?: (?: [ ]* | - ) (?<scale> {_SCALE_WORD} ) s? \b | [ ]* (?<scale> {_SCALE_SIGN} ) ){{1,3}}
    )?
    """
    r"""
    (?<percent> [ ]? \\?% )?
    (?(DEFINE)
        (?<decimal>
            (?: (?&grouped) (?! ,? \d ) | \d++ ) (?: \. \d++ )? | (?<! [\w.] ) \. \d++
        )
        (?<grouped>
            (?! 0 ) \d{1,3} (?: (?: , \d{3} )+ | (?: [ _'\u2019] \d{3} )+ | (?: , \d\d )+ , \d{3} )
        )
        (?<exponent> [-+]? \d++ (?! \. \d ) | [{(] [ ]? [-+]? \d+ [ ]? [})] )
    )
    """,
    regex.VERBOSE,
)
# These two match, at a number's start and at its end, what makes it a part of something else,
# such as a sum, a root, a pair or a time.
_JOINED_BEFORE = regex.compile(
    r"""
    (?<=
        (?: [\^/√∛±≤≥≠⌊⌈\u00d7\u00f7\u00b7] | [<>] = | \D != | \\[A-Za-z]+
          | \b (?: sqrt | log | ln | sin | cos | tan | abs )
          | (?: [\d%}] | \b [b-zB-HJ-Zπ] | \\[a-z]+ ) \)? [ ]? [-+*x<>] =?
        ) [ ]? [({\[]*
      | [}\]] \{ | \d [.,:_(] | \d \) \( | (?<! \w ) - \( [ ]?
      | [(\[{] [^()\[\]{}\n\p{L}]{0,80} \d [ ]? [,;] [ ]?
    )
    | (?<= (?: [\d}] | \b [b-z] ) [ ] ) [-+]
    | (?<= \| [ (]* ) [^|\n]{1,80} \|  # An absolute value.
    """
    rf"| (?<= {_SCALE} [ ] \+ [ ] )",
    regex.VERBOSE,
)
_JOINED_AFTER = regex.compile(
    r"""
    [)}]* [ ]? (?: [\^√∛π±] | \\[A-Za-z] | (?: pi | sqrt | [xyz] ) \b
      | [-+*/<>\u00d7\u00f7\u00b7] [ ]? [({]* (?: [\d\\√π] | [bcefijknp-rt-z] \b ) )
    | [.,:_] \{? \d | \( [\d\\a-z] \b | [a-fijnp-rt-w] \b
    """
    rf"| [ ] \+ [ ] {_NUMBER_WORD}",
    regex.VERBOSE,
)
# Two numbers make a list or a range if only this stands between them.
_LIST_JOINT = regex.compile(r"\W*(?:and|or|to)?\W*(?:\w ?=\W*)?")
_NEXT_EQUATION = regex.compile(r",(?!\d)|[;\n]|\b(?:and|or)\b")


class Number(NamedTuple):
    """A number as it was written. `50%` has the value 50."""

    value: Fraction
    is_percent: bool = False

    def matches(self, other: "Number") -> bool:
        """Whether the two numbers are equal.

        `50%` answers both "how many percent?" and "what share?", so it equals both 50 and 0.5.
        """
        if self.value == other.value:
            return True
        if self.is_percent == other.is_percent:
            return False
        if self.is_percent:
            return self.value / 100 == other.value
        return self.value == other.value / 100


class Mark(NamedTuple):
    """The part of a text that is marked as its answer."""

    text: str
    is_box: bool
    r"""Whether the mark is `\boxed{}`, and not `####`."""


def marked_answer(text: str, *, is_truncated: bool = False) -> Mark | None:
    r"""Return what the last `\boxed{}` or `####` line holds, or None if the text has neither.

    Boxes that stand side by side make one list, joined by commas. If the text was truncated
    (`is_truncated`), a `####` line counts only if it ends in a newline.
    """
    boxes = [box for box in _BOX.finditer(text) if _content_of(box)]
    lines = []
    for line in _HASHES.finditer(text):
        is_whole = line["end"] or not is_truncated
        if is_whole and line["line"].strip():
            lines.append(line)
    if lines and (not boxes or lines[-1].start() >= boxes[-1].end()):
        return Mark(lines[-1]["line"].strip(), is_box=False)
    if not boxes:
        return None
    listed = [boxes.pop()]
    while boxes and _BETWEEN_BOXES.fullmatch(text, boxes[-1].end(), listed[0].start()):
        listed.insert(0, boxes.pop())
    contents = dict.fromkeys(map(_content_of, listed))
    return Mark(", ".join(contents), is_box=True)


def answered_number(answer: str, *, is_truncated: bool = False) -> Number | None:
    r"""Return the number that `answer` marks with `\boxed{}` or `####`, or else its last number.

    Return None if there is no number, or if the number is part of a larger expression, such as a
    list or a sum. If the answer was truncated (`is_truncated`), only a marked number counts.
    """
    mark = marked_answer(answer, is_truncated=is_truncated)
    if mark and mark.is_box:
        return _only_number(mark)
    if mark:
        line = _result_of(_plain(mark.text))
        found = _find_numbers(line)
        if len(found) > 1 and _LIST_JOINT.fullmatch(line, found[0].end(), found[1].start()):
            return None
        if found:  # A remark may follow the first, as in `#### $18 for 3 days`.
            return _standing_alone(found[0])
    if is_truncated:
        return None
    found = _find_numbers(_plain(answer))
    return _standing_alone(found[-1]) if found else None


def reference_number(reference: str) -> Number | None:
    """Return the one number that a reference holds or marks, or None if there is any doubt.

    Without a mark, the text is read from its last "answer is" on, or else as a whole.
    """
    mark = marked_answer(reference)
    if mark is None:
        start = max((found.start() for found in STATED_ANSWER.finditer(reference)), default=0)
        mark = Mark(reference[start:], is_box=False)
    return _only_number(mark)


def lone_number(text: str) -> Number | None:
    """Return the number if the text is one number and nothing else. Otherwise return None."""
    found = _NUMBER.fullmatch(_plain(text).strip())
    return _read(found) if found else None


def number_amid_punctuation(latex: str) -> Number | None:
    r"""Return the number that ends a text such as `x \approx 3.14`, or stands amid punctuation.

    Only what follows the last equals sign counts. Return None if a letter or an operator stands
    there too, since a letter may be a factor.
    """
    right_side = regex.split(r"[=≈→]|\\approx", latex)[-1]
    if regex.search(r"[-^/\p{L}\p{Sm}]", _NUMBER.sub("", right_side)):
        return None
    return _only_number(Mark(latex, is_box=True))


def respelled(text: str) -> str:
    r"""Return `text` with each number in a form that math-verify reads as it was meant.

    For example, `3 1/2` becomes `\frac{7}{2}`, and `2 million` becomes `2000000`.
    """
    return _NUMBER.sub(_number_in_latex, _spelled_alike(text))


def _number_in_latex(found: regex.Match[str]) -> str:
    """Return the number as an integer or LaTeX fraction, or unchanged if that is safer."""
    written = found[0]
    number = _read(found)
    is_digits = regex.fullmatch(r"[-+]?[0-9.]+(?: ?\\?%)?", written)
    if number is None or is_digits or found["base"] or found["scale"] == "k":
        return written
    # In `x^2/3` and `(1,200)`, the digits are not one number.
    is_ambiguous = _JOINED_BEFORE.match(found.string, found.start()) or "," in written
    would_be_misread = found["tens"] or found["scale"] or found["whole"] or found["repeated"]
    if (is_ambiguous or found["bottom"]) and not would_be_misread:
        return written
    sign = "-" if number.value < 0 else found["sign"] or ""
    size = abs(number.value)
    fraction = rf"\frac{{{size.numerator}}}{{{size.denominator}}}"
    digits = str(size) if size.denominator == 1 else fraction
    return sign + digits + (found["percent"] or "")


def _content_of(box: regex.Match[str]) -> str:
    return box["box"][1:-1].strip()


def _spelled_alike(text: str) -> str:
    """Return `text` with one spelling for signs, fractions, powers and scale words."""

    def decomposed(found: regex.Match[str]) -> str:
        return unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/")

    def in_digits(found: regex.Match[str]) -> str:
        top = f" {_COUNTS[found['count']]}" if found["count"] else ""
        return f"{top}/{_PARTS[found['part']]}{found['unit'] or ''}"

    text = _TABLE_ROW.sub(lambda row: row[0].replace("|", " ; "), text)
    text = _WORDS_IN_TEXT.sub(r" \g<words> \\text{", text)
    text = _FRACTION_IN_WORDS.sub(in_digits, text)
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{decomposed(found)}}}", text)
    text = _VULGAR_FRACTION.sub(lambda found: f" {decomposed(found)}", text)
    text = regex.sub(r"(?<=[- ]) (?=\d/)", "", text).replace("\u2044", "/")
    text = _MONEY_SCALE.sub(lambda found: f" {_MONEY_SCALES[found[0]]}", text)
    for pattern, replacement in _SPELLINGS:
        text = regex.sub(pattern, replacement, text)
    return text


def _plain(text: str) -> str:
    """Return `text` as `_NUMBER` needs it: spelled alike, and without typesetting."""
    text = _spelled_alike(text)
    for pattern, replacement in _DECORATIONS:
        text = regex.sub(pattern, replacement, text)
    return text


def _find_numbers(text: str) -> list[regex.Match[str]]:
    return list(_NUMBER.finditer(text))


def _result_of(text: str) -> str:
    """Return what follows the last `=`, unless the text lists equations, as `x = 3, y = 4` does."""
    *steps, result = regex.split(r"(?<![<>]|\D!)=", text)
    is_list = any(_NEXT_EQUATION.search(step) for step in steps[1:])
    return text if is_list else result


def _only_number(mark: Mark) -> Number | None:
    """Return the mark's number, or None if it holds no number or several different ones."""
    text = _result_of(_plain(mark.text)).strip()
    if mark.is_box and regex.search(r"\d!|[<>]", text):  # In prose, these are punctuation.
        return None
    if mark.is_box:  # In prose, this begins an item of a list.
        text = regex.sub(r"^- ", "-", text)
    numbers = {_standing_alone(found) for found in _find_numbers(text)}
    is_tuple = regex.search(r"\d ?[,;] ?-?\d", _NUMBER.sub("0", text))
    return numbers.pop() if len(numbers) == 1 and not is_tuple else None


def _standing_alone(found: regex.Match[str]) -> Number | None:
    """Return the number, unless the text around it makes it a part of something else."""
    text = found.string
    if _JOINED_BEFORE.match(text, found.start()) or _JOINED_AFTER.match(text, found.end()):
        return None
    return _read(found)


def _read(found: regex.Match[str]) -> Number | None:
    """Return the value of a match of `_NUMBER`, or None if it is like `1/0`, or too long."""
    if len(found[0]) > _MOST_DIGITS / 4:
        return None
    power = _exponent(found["power"])
    tens = _exponent(found["tens"])
    if abs(tens) + abs(power) * len(found["base"] or "") > _MOST_DIGITS / 2:
        return None
    try:
        value = _decimal(found["base"]) ** power if found["base"] else _decimal(found["top"])
        if found["bottom"]:
            value /= _decimal(found["bottom"])
    except ZeroDivisionError:
        return None
    repeated = found["repeated"]
    if repeated:
        places = len(found["top"].partition(".")[2])
        value += Fraction(int(repeated), (10 ** len(repeated) - 1) * 10**places)
    if found["whole"]:
        value += int(found["whole"])
    value *= Fraction(10) ** tens
    value *= math.prod(_SCALES[scale.lower()] for scale in found.captures("scale"))
    return Number(-value if found["sign"] == "-" else value, bool(found["percent"]))


def _decimal(text: str) -> Fraction:
    digits = regex.sub(r"[^-.\d]", "", text)
    return Fraction(0 if digits == "." else digits)


def _exponent(text: str | None) -> int:
    return int(text.strip("{}() ")) if text else 0
