"""Parses and compares LaTeX. Imported by workers alone: it can take for ever, and alters sympy."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.parsing import sympy_parser

from treadle.envs.maths.notation import rounds_to

_NORMALISE = NormalizationConfig(malformed_operators=True, boxed="none")
_DIGITS = 50
_CLOSE = 1e-30


def prepare() -> None:
    # sympy reads any string that it is handed, and the parser hands it some, by `eval`.
    sympy_parser.parse_expr = _number
    logging.disable()
    # Both libraries load much on first use, which must not count against an answer's time.
    equal(r"\frac{3\sqrt{2}}{4} + 2.5\pi - 1", r"2^{3}*(1/2)")
    equal(r"(x+1)^2 + \sin(x)", r"x^2 + 2x + 1 + \cos(x)")


def readable(latex: str) -> bool:
    value = _parse(latex)
    return not (_is_number(value) and value.evalf().has(sympy.nan, sympy.zoo))


def equal(given: str, wanted: str) -> bool:
    """Raises whatever the parser does at text that it cannot read."""
    one, other = _parse(given), _parse(wanted)
    if _is_number(one) and _is_number(other):
        a, b = one.evalf(_DIGITS), other.evalf(_DIGITS)
        if a.is_Float and b.is_Float and abs(a - b) > _CLOSE * max(1, abs(b)):
            return bool(abs(a - b) < 1) and (
                rounds_to(Fraction(str(a)), wanted) or rounds_to(Fraction(str(b)), given)
            )
    return bool(verify(other, one, numeric_precision=_DIGITS, timeout_seconds=None))


@lru_cache(256)
def _parse(latex: str) -> Any:
    real = not should_treat_as_complex(latex)
    return latex2sympy(latex, is_real=real, normalization_config=_NORMALISE)


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_number)


def _number(text: str, *_: Any, **__: Any) -> Any:
    """Exact, since math-verify takes floats for equal if six places are."""
    if not re.fullmatch(r"[-+.\deE]+", text):
        raise ValueError(f"{text!r} is not a number")
    return sympy.Rational(Fraction(text))
