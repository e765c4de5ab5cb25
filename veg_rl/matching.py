"""Whether two free-text answers say the same. A part of the gold answer, or more than it, does not."""

import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

from text_to_num import alpha2digit

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u2032\u201c\u201d\u2212\u2013\u2014\u2044\u3002", "'''\"\"---/.")
_QUOTED = re.compile(r"""\A(["'`])(.+)\1\Z""", re.DOTALL)
# In accounts (12.50) is a loss, and in mathematics [0,1] is not (0,1).
_BRACKETED = re.compile(r"[(\[][^\w()\[\]]*\d[^a-z()\[\]]*[)\]]")
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
# Not a part of a date or a version, such as 01.10.2020. A leading zero stays, for 007 may be a code.
_DECIMAL = re.compile(r"(?<![\w.])(\d*)\.(\d+)(?!\d|\.\d)")
_SCALED = re.compile(r"(?<![\w.])(\d{1,9}(?:\.\d{1,9})?) ?(thousand|million|billion)\b")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMBER = re.compile(r"[-+]?(?:0|[1-9]\d{0,17})(?:\.\d{1,18})?(?:e[-+]?\d{1,2}|/[1-9]\d{0,8})?")
_APOSTROPHE = re.compile(r"(?<!\d)'|'(?=[a-z])")  # after a digit, the mark is feet or minutes
# Marks between digits, and a sign or a point before one, carry meaning. So do symbols such as % and +,
# the inches of 6", and the sign of a grade or a blood group such as O-.
_PUNCTUATION = re.compile(
    r"""(?<!\d)[,;:!?"]|[.,;:!?](?!\d)|(?<=[^\W\d])\.|[`*()\[\]]
      | (?<=[^\W\d])-(?=\S) | (?<=\d)-(?=[^\W\d]) | (?:(?<!\w)|(?<=\w{3}))-(?!\d)""",
    re.VERBOSE,
)
_UNITS = {
    "%": "percent|per cent",
    "°": "degrees?",
    "$": "dollars?",
    "€": "euros?",
    **{
        f"{short}m": f"{long}met(?:er|re)s?"
        for short, long in [("", ""), ("k", "kilo"), ("c", "centi"), ("m", "milli")]
    },
    **{f"{short}g": f"{long}grams?" for short, long in [("", ""), ("k", "kilo"), ("m", "milli")]},
    **{f"{short}l": f"{long}lit(?:er|re)s?" for short, long in [("", ""), ("m", "milli")]},
}
_SPELT_UNIT = re.compile(r"(?<=\d )(?:" + "|".join(f"({words})" for words in _UNITS.values()) + r")\b")
_BEFORE_A_UNIT = re.compile(r"(?<=\d)(?=[a-df-z%°$€£]|e(?![-+]?\d))")
_CURRENCY_FIRST = re.compile(r"([$€£]) ?(-?\d+(?:\.\d+)?)")


def normalised(text: str) -> str:
    """Without letter case, spacing, sentence punctuation or a leading article; numbers in one spelling."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY).replace("''", '"')
    text = _QUOTED.sub(r"\2", text.strip().strip("*").removesuffix("."))
    if _BRACKETED.fullmatch(text):
        return _numbers("".join(text.split()))
    text = _numbers(_THOUSANDS.sub(lambda number: number[0].replace(",", ""), _APOSTROPHE.sub("", text)))
    words = _PUNCTUATION.sub(" ", text).split() or text.split()
    if len(words) > 1 and words[0] in ("a", "an", "the") and words[1].isalpha() and len(words[1]) > 1:
        del words[0]  # but not the A of a seat number such as `A 12`
    text = _BEFORE_A_UNIT.sub(" ", _CURRENCY_FIRST.sub(r"\2 \1", " ".join(words)))
    return _SPELT_UNIT.sub(lambda unit: list(_UNITS)[(unit.lastindex or 1) - 1], text)


def _numbers(text: str) -> str:
    text = _SCALED.sub(lambda found: f"{Decimal(found[1]) * _SCALES[found[2]]:f}", text)
    with suppress(UnicodeError):  # half of a surrogate pair, which a model can write
        text = alpha2digit(text, "en", 0)
    return _DECIMAL.sub(lambda found: f"{found[1] or 0}.{found[2]}".rstrip("0").rstrip("."), text)


def matches(answer: str, gold: str) -> bool:
    said, wanted = normalised(answer), normalised(gold)
    # Two fractions must be the same as written, for 1/2 and 2/4 may be dates.
    numeric = _NUMBER.fullmatch(said) and _NUMBER.fullmatch(wanted) and not ("/" in said and "/" in wanted)
    with suppress(ValueError):
        return Fraction(said) == Fraction(wanted) if numeric else said == wanted
    return said == wanted
