"""Splits text in any writing system into words, for ROUGE and token F1.

rouge_score's own tokenizer is not used, because it drops all letters other than a to z.
"""

import unicodedata

import regex

# In scripts without spaces, a character or a syllable stands in for a word.
_WORD = regex.compile(
    r"""
    (?&ideograph) \p{M}*
    | (?&leading_vowel)? (?&unspaced) (?:
        [\u17d2\u1039] (?&unspaced)                       # A consonant stacked below.
        | (?&vowel)
        | (?&unspaced) (?= [\u0e4c\u103a] )               # One that is marked as having no vowel.
        | (?! (?&leading_vowel) ) (?&unspaced) (?! (?&vowel) )  # One that closes the syllable.
    )*
    | (?&number_opening)? (?&spaced) (?: (?&spaced) | \p{M} | (?&inside_number) )* (?&suffix)?
    (?(DEFINE)
        (?<ideograph> (?= [\p{L}\p{N}] ) [\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Yi}] )
        (?<unspaced> (?= \p{L} ) \p{Line_Break=Complex_Context} )  # Thai, Lao, Khmer, Burmese.
        (?<leading_vowel> \p{Logical_Order_Exception} )
        (?<vowel> [\p{M}\u0e30\u0e32\u0e33\u0e45\u0eb0\u0eb2\u0eb3] )
        (?<spaced> (?! (?&ideograph) | (?&unspaced) ) [\p{L}\p{N}_] )
        (?<number_opening> (?<! (?&spaced) | [-.)%] ) (?: - \p{Sc}? \.? | \. ) (?= \d ) )
        (?<suffix>  # As in C++, C# and A-, but not in a+b or "pre- and post-war".
            \+\+
            | (?: [+\#\u266f] | (?<= (?<! [a-z\d] ) [a-z]{1,2} ) - )
              (?! (?&spaced) | [-(\[{\\\p{Sc}] )
        )
        (?<inside_number>
            (?<= \d ) [.:/] (?= \d )
            | (?<= \d e ) [-+] (?= \d )
            | (?<= \d ) (?<! \d , \d+ ) , (?= \d++ (?! , \d ) )  # One comma makes no list.
        )
    )
    """,
    regex.VERBOSE,
)
_GROUPED_DIGITS = regex.compile(r"(?<!\d[.,]?)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# With a second point or a colon, it is a version, a date or a time.
_DECIMAL = regex.compile(r"\A(?<sign>-?)(?<whole>\d*)\.(?<places>\d++)(?![.,:/])")


def tokenize(text: str) -> list[str]:
    """Return the words of `text`, case-folded and without punctuation or currency signs.

    A word keeps its combining marks. A number keeps its sign and its point, and is spelt in one
    way, so that `$1,000.50` gives `1000.5`.
    """
    folded = unicodedata.normalize("NFC", text.casefold()).replace("\u2212", "-")
    folded = _GROUPED_DIGITS.sub(lambda found: found[0].replace(",", ""), folded)
    words = (regex.sub(r"\p{Sc}", "", found[0]) for found in _WORD.finditer(folded))
    return [_DECIMAL.sub(_shortest_spelling, word) for word in words]


def _shortest_spelling(decimal: regex.Match[str]) -> str:
    places = decimal["places"].rstrip("0")
    return f"{decimal['sign']}{decimal['whole'] or 0}.{places}".removesuffix(".")
