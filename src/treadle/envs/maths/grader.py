"""Compares an answer with its reference. Only what needs algebra goes to a worker."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

from treadle.core.errors import TaskError
from treadle.envs.maths.answers import final_answer
from treadle.envs.maths.notation import (
    DECIMAL,
    Value,
    approximates,
    has_variable,
    measured,
    rounds_to,
    sides,
    tidy,
)
from treadle.envs.maths.pool import WORKERS, ask

MAX_LENGTH = 1000
"""Of an answer or a reference, in characters."""
MAX_DEPTH = 12
"""Of brackets. sympy's time doubles with each fraction in a fraction."""

_WORDS = re.compile(r"[^\W\d_]{3,}|[^\W\d_]{2,}(?:[ '-][^\W\d_]+)+")
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])(?!and |or )(?:[a-zA-Z]{4}|[a-zA-Z]{2,} (?!and |or )[a-z]{2})"
)
_MISSING = {"", "nan", "none", "null", "n/a"}
# Not the loop's own threads, which slow gradings would take from everything else.
_THREADS = ThreadPoolExecutor(4 * WORKERS, "maths")


def grade_math(response: str, reference: str) -> bool:
    """Whether the last `\\boxed{}` of `response`, outside its reasoning, equals `reference`.

    Safe in any thread; on an event loop, call it through `asyncio.to_thread`. Raises `TaskError`
    if the reference is empty or cannot be read, whatever the response.
    """
    return _same(final_answer(response) or "", reference)


async def same_answer(answer: str, reference: str) -> bool:
    """For an answer that is already taken out of its reply."""
    return await asyncio.wrap_future(_THREADS.submit(_same, answer, reference))


async def check_reference(reference: str) -> None:
    """Raises `TaskError` unless answers can be graded against it."""
    # Most are plain numbers, and a dataset has many.
    if not (isinstance(reference, str) and len(reference) < 20 and DECIMAL.fullmatch(reference)):
        await asyncio.wrap_future(_THREADS.submit(_usable, reference))


def _same(answer: str, reference: str) -> bool:
    expected = _usable(reference)
    if _too_large(answer):
        return False
    given = tidy(final_answer(answer) or answer)
    (name, values), (wanted_name, wanted) = sides(given), sides(expected)
    # Lists, equations and values under two names are math-verify's to compare whole.
    equation = (len(wanted) > 1 and has_variable(wanted[0])) or (
        bool(wanted_name) and len(values) > 1 and has_variable(values[0])
    )
    if "," in expected or equation or (name and wanted_name and name != wanted_name):
        return _equal(measured(given), measured(expected))
    # All of a chain must be right, or `5 = 6` would be a way to hedge.
    return all(_equal(measured(value), measured(wanted[0])) for value in values)


def _equal(given: Value, wanted: Value) -> bool:
    if given.unit and wanted.unit and given.unit != wanted.unit:
        return False
    one, other = given.latex, wanted.latex
    if _matches(one, other):
        return True
    if (given.unit, wanted.unit) == ("%", ""):
        return _matches(one, f"100*({other})")
    return (given.unit, wanted.unit) == ("", "%") and _matches(f"100*({one})", other)


def _matches(given: str, wanted: str) -> bool:
    if DECIMAL.fullmatch(given) and DECIMAL.fullmatch(wanted):
        one, other = Fraction(given), Fraction(wanted)
        return one == other or approximates(wanted, one) or rounds_to(other, given)
    # To the parser a word is a product of letters, and `east` is `seat`.
    if _WORDS.fullmatch(wanted):
        return given.casefold() == wanted.casefold()
    return given == wanted or (bool(given) and ask("equal", given, wanted))


def _too_large(text: str) -> bool:
    depths = accumulate((mark in "{([") - (mark in "})]") for mark in text)
    return len(text) > MAX_LENGTH or max(depths, default=0) > MAX_DEPTH


def _usable(reference: object) -> str:
    if isinstance(reference, bool) or not isinstance(reference, str | int | float):
        raise TaskError(f"the reference answer should be text or a number, not {reference!r:.40}")
    # It may be a worked solution.
    return _read_reference(final_answer(str(reference)) or str(reference))


@lru_cache(4096)
def _read_reference(written: str) -> str:
    if _too_large(written):
        raise TaskError(
            f"the reference answer has over {MAX_LENGTH} characters or {MAX_DEPTH} nested brackets"
        )
    text = tidy(written)
    if text.lower() in _MISSING and "\\" not in written:
        raise TaskError(f"the reference answer is empty: {written!r}")
    name, values = sides(text)
    value = measured(values[0] if name and "," not in text else text).latex
    if _WORDS.fullmatch(value):
        usable = " " not in value or "\\text" in written
    else:
        usable = bool(DECIMAL.fullmatch(value)) or (
            bool(value) and not _PROSE.search(value) and ask("readable", value)
        )
    if not usable:
        raise TaskError(f"the reference answer {written!r:.80} cannot be read as maths")
    return text
