"""Parses and compares LaTeX. Imported by workers alone: it can take for ever, and alters sympy."""

import logging
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.parsing import sympy_parser

from treadle.envs.maths.notation import approximates, rounds_to

_NORMALISE = NormalizationConfig(malformed_operators=True, boxed="none")
_DIGITS = 50
_CLOSE = 1e-30
_MAX_EXPONENT = 10**7
_KNOWN = [
    (r"\frac{3\sqrt{8}}{4} + 2.5\pi - 1", r"3/\sqrt{2} + (5/2)*\pi - 1^{3}"),
    (r"(x+1)^2 - \sin^2(x)", r"x^2 + 2x + \cos^2(x)"),
]


def prepare() -> None:
    # sympy reads any string that it is handed, and the parser hands it some, by `eval`.
    sympy_parser.parse_expr = _atom
    logging.disable()
    # A broken library would mark every answer wrong. This also loads what both load on first use,
    # which must not count against an answer's time.
    for given, wanted in _KNOWN:
        if not equal(given, wanted):
            raise RuntimeError(f"math-verify does not find that {given} is {wanted}")


def readable(latex: str) -> bool:
    value = _parse(latex)
    return not (_is_number(value) and value.evalf().has(sympy.nan, sympy.zoo))


def equal(given: str, wanted: str) -> bool:
    """Raises whatever the parser does at text that it cannot read."""
    one, other = _parse(given), _parse(wanted)
    if _towers(one) and not _towers(other):
        return False
    if _is_number(one) and _is_number(other):
        a, b = one.evalf(_DIGITS), other.evalf(_DIGITS)
        if _is_settled(a) and _is_settled(b) and abs(a - b) > _CLOSE * abs(b):
            return bool(abs(a - b) < 1) and (
                approximates(wanted, Fraction(str(a))) or rounds_to(Fraction(str(b)), given)
            )
    return bool(verify(other, one, numeric_precision=_DIGITS, timeout_seconds=None))


@lru_cache(256)
def _parse(latex: str) -> Any:
    real = not should_treat_as_complex(latex)
    return latex2sympy(latex, is_real=real, normalization_config=_NORMALISE)


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_number)


def _towers(value: Any) -> bool:
    """Whether a power in it is too large to work out. The time limit would say so, but later."""
    powers = (part for part in sympy.postorder_traversal(value) if isinstance(part, sympy.Pow))
    return any(p.exp.is_number and abs(p.exp.evalf()) > _MAX_EXPONENT for p in powers)


def _is_settled(value: Any) -> bool:
    """Not so for terms that cancel, which leave a float with no right digit."""
    return bool(value.is_Number and value.is_finite and value.is_comparable)


def _atom(text: str, *_: Any, **__: Any) -> Any:
    """A name or a number, else `ValueError`. Exact: math-verify compares floats to six places."""
    return sympy.Symbol(text) if text.isidentifier() else sympy.Rational(Fraction(text))
