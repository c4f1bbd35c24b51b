"""Rewrites an answer, as people and models write it, into the LaTeX that the parser reads."""

# ruff: noqa: RUF001
import math
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

_Rules: TypeAlias = list[tuple[str, str | Callable[[re.Match[str]], str]]]

DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")


class Value(NamedTuple):
    latex: str
    unit: str = ""
    """If it had one, in one spelling: `cm^2`, `m/s`, or `_8` for a numeral's base."""


UNITS = {
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "in": "inch(?:es)?",
    "ft": "feet|foot",
    "yd": "yards?|yds",
    "mi": "miles?",
    "g": "grams?",
    "kg": "kilograms?",
    "lb": "pounds?|lbs",
    "oz": "ounces?",
    "ml": "millilit(?:er|re)s?",
    "l": "lit(?:er|re)s?",
    "s": "seconds?|secs?",
    "min": "minutes?|mins",
    "h": "hours?|hrs?",
    "°": "degrees?|deg|°[CF]",
    "rad": "radians?",
    "%": "per ?cent",
    "dollar": "dollars",
    "cent": "cents",
    "": "units?|mph",
}
"""Each unit's other spellings. Those under the empty name conflict with none."""

_SPELLINGS = "|".join(filter(None, (*UNITS, *UNITS.values())))
_UNIT = re.compile(
    r"(?P<value>.*?[\d})i])(?P<gap> ?)(?:(?P<before>square|sq|cubic|cu)\.? ?)?"
    rf"(?P<unit>{_SPELLINGS})\.?"
    rf"(?: ?(?:/|per) ?(?P<per>{_SPELLINGS}))?"
    r"(?P<after> ?\^ ?(?:[23]|\{[23]\})| squared| cubed)?",
    re.IGNORECASE,
)
# The parser passes over a number's subscript.
_NUMERAL = re.compile(r"(-?[\d.]+) ?_ ?\{?(\d+)\}?")
_COMMAND = re.compile(r"\\[a-zA-Z]+")
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname)"
# What is counted, as in `18 \text{ eggs}`. A word that changes the value is no such thing.
_NOUN = re.compile(
    rf"(?<=\d) ?{_TEXT}\{{(?!(?:{_SPELLINGS})\}})"
    r"(?!(?:hundred|thousand|\w+illion|dozen|hal[fv]|third|quarter|\w+ths?\b|squared|cubed|factorial))"
    r"[a-z]{3,}\}$",
    re.IGNORECASE,
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SIGNS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑", "-"),
        **dict.fromkeys("×·⋅∙∗", "*"),
        **dict.fromkeys("÷⁄∕", "/"),
        **dict.fromkeys("º˚", "°"),
        **dict.fromkeys("€£¥\u200b", ""),
        "≈": "=",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3] ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "∪": r"\cup ",
        "∠": r"\angle ",
        "△": r"\triangle ",
        "θ": r"\theta ",
    }
)
_SPACING: _Rules = [
    # Thousands set apart by a space or by LaTeX: `1 200`, `1{,}200`, `1,\!200`.
    (r"(?<=\d)(?<![_^]\d)(?:\{,\}|,\\!|\\,| ) ?(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~|\\displaystyle|\\(?:left|right|[bB]igg?)(?![a-zA-Z])", " "),
    # Dollar signs and the delimiters of maths.
    (r"\\?\$|(?<!\\)\\[()\[\]]", ""),
    (r"\s+", " "),
    # Geometry3K spaces its braces: `\frac { 1 } { 2 }`.
    (r"(?<!\\) ?([{}]) ?(?=[{}])|(?<=\{) | (?=[{}])", r"\1"),
]
_SPELLING: _Rules = [
    (rf"{_TEXT}\{{([^{{}}]*)\}}|\\rm\b", r" \1 "),
    (r"\\(?:boxed|fbox)\{(.*)\}", r"\1"),
    (r"\s+", " "),
    # A closing full stop, then Markdown's bold.
    (r"^ | $|(?<!\.)\. ?$", ""),
    (r"^\*\*(.+)\*\*$", r"\1"),
    (r"\\approx", "="),
    # `Area: 12` is `Area=12`.
    (r"^([a-zA-Z]{3,}) ?: ", r"\1="),
    (r"(?i)(^|=) ?(?:about|approximately|approx\.?|roughly) ", r"\1"),
    (r"^= ?", ""),
    # One sign for degrees. Minutes become a fraction, and `3°4` must not become 34.
    (r" ?(?:\^ ?\{(?:\\circ|°)\}|\^? ?(?:\\circ|°)|\\(?:text)?degree)(?![a-z])", "°"),
    (r"(\d+)° ?([\d.]+) ?(?:'|′|\^\{?\\prime\}?)$", r"(\1+\2/60)°"),
    (r"° ?(?=\d)", "°, "),
    (r"\\%", "%"),
    # The degrees in `\sin 30°` become radians, before `measured` drops the sign.
    (r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(?:\( ?([\d.]+)° ?\)|([\d.]+)°)", r"\1(\2\3\\pi/180)"),
    (r"(?<![\\a-zA-Z])(pi|sqrt|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1"),
    (r"\*\*", "^"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"^([-+]) ", r"\1"),
    (r"^\+", ""),
]
_STRUCTURE: _Rules = [
    (r"(\\sqrt(?:\[\d+\])?) ?(?:\(((?:[^()]|\([^()]*\))*)\)|([\d.]+))", r"\1{\2\3}"),
    # The `e` of `1e3` is not Euler's number.
    (r"(?<=\d)e(?=-?\d+$)", "E"),
    # The parser would divide on and on, and find that 1:2:3 is 1:3:2.
    (r"^[^:=]+(?::[^:=]+){2,}$", lambda ratio: _proportions(*ratio[0].split(":"))),
    # The parser would take a tower from the left.
    (r"\^ ?([\d.]+(?: ?\^ ?[\d.]+)+)", lambda tower: _nested(tower[1].split("^"))),
    (r"\^ ?(-[\d.]+)", r"^{\1}"),
    (r"\\[dtc]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<![\d._^])(\d+) (\d+) ?/ ?(\d+)", r"\1\\frac{\2}{\3}"),
    # The parser takes any two numbers side by side for a mixed number: `2(3)` and `2 3` for 5.
    (r"(?<![\d._^])(?<!frac)[\d.]+ ?(?=[({\[]|\\binom)", r"\g<0>*"),
    (r"(?:\)|\{\d+\}\{\d+\}) ?(?=[(\d]|\\[dtc]?frac|\\binom)", r"\g<0>*"),
    (r"(?<![\d._^])([\d.]+) (?=\d)", r"\1, "),
]
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_NAME = re.compile(r"(?:[a-zA-Z{}' ]|\\(?!pi\b|frac|sqrt)|_\{?\d+|(?<=angle) ?\d+|\([a-zA-Z ]+\))+")


def tidy(text: str) -> str:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text).translate(_SIGNS)
    text = _rewrite(unicodedata.normalize("NFKC", text).translate(_SIGNS), _SPACING).strip()
    text = _rewrite(_NOUN.sub("", text), _SPELLING)
    # In brackets, a comma parts the members of a pair or a set.
    if not re.search(r"[(\[]|\\\{", text):
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return _rewrite(text, _STRUCTURE).strip()


def sides(text: str) -> tuple[str, list[str]]:
    """The name that `text` gives its value, if any, and the rest, cut at each equals sign."""
    first, *rest = (side.strip() for side in re.split(r"(?<![<>!])=", text))
    if rest and _NAME.fullmatch(first):
        return re.sub(r"[\s{}]|\\overline|^m ?(?=\\)", "", first).lower(), rest
    return "", [first, *rest]


def has_variable(text: str) -> bool:
    return bool(re.search("[a-zA-Z]", _COMMAND.sub("", text)))


def measured(text: str) -> Value:
    """Takes the unit off a constant. After a variable, or as in `2m`, a letter is a variable."""
    if numeral := _NUMERAL.fullmatch(text):
        return Value(numeral[1], f"_{numeral[2]}")
    found = _UNIT.fullmatch(text)
    if (
        not found
        or has_variable(found["value"])
        or (len(found["unit"]) == 1 and found["unit"].isalpha() and not found["gap"])
    ):
        return Value(text.replace("°", ""))
    unit = "/".join(_unit(name) for name in found.group("unit", "per") if name)
    if unit and (power := found["before"] or found["after"]):
        unit += "^3" if re.search("(?i)3|cu", power) else "^2"
    return Value(found["value"].replace("°", ""), unit)


def rounds_to(value: Fraction, written: str) -> bool:
    """Whether `written` is `value` rounded to one place or more, with something left of it."""
    if not (DECIMAL.fullmatch(written) and "." in written):
        return False
    scale: int = 10 ** len(written.partition(".")[2])
    digits = math.floor(abs(value) * scale + Fraction(1, 2))
    return digits > 0 and Fraction(written) * scale == (digits if value > 0 else -digits)


def approximates(written: str, value: Fraction) -> bool:
    """For a reference, which is more often exact: one digit is too few to pass for a rounding."""
    return len(written.replace(".", "").lstrip("-0")) > 1 and rounds_to(value, written)


def _unit(spelling: str) -> str:
    return next(
        name for name, more in UNITS.items() if re.fullmatch(f"(?i){name}|{more}", spelling)
    )


def _proportions(first: str, *rest: str) -> str:
    return "(1, " + ", ".join(rf"\frac{{{term}}}{{{first}}}" for term in rest) + ")"


def _nested(exponents: list[str]) -> str:
    return "".join(f"^{{{exponent}" for exponent in exponents) + "}" * len(exponents)


def _rewrite(text: str, rules: _Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
