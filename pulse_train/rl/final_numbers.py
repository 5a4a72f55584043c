"""Tells a final number from arithmetic that is still to be done.

math-verify parses an answer without evaluating it, so the expression shows what was written.
"""

import math
import re
from typing import Any

import sympy

_LATEX_FRACTION = re.compile(r"\\frac\{-?(\d+)\}\{(\d+)\}")


def is_plain_number(parsed: Any) -> bool:
    """Whether it is like 4, -0.5, 25%, 3/4, a mixed number, or 3 times a power of ten."""
    if isinstance(parsed, sympy.Add) and len(parsed.args) == 2:
        whole, part = parsed.args
        return bool(whole.is_Integer and part.is_Rational and 0 < abs(part) < 1)
    match _factors(parsed):
        case [sympy.Pow(base=sympy.Integer(), exp=-1)]:
            return True
        case [sympy.Integer() as top, sympy.Pow(base=sympy.Integer() as bottom, exp=-1)]:
            return _is_reduced(int(top), int(bottom))
        case [sympy.Number() as first, sympy.Pow(base=10, exp=power)]:
            return bool(1 <= abs(first) < 10) and is_plain_number(power)
        case [only] if only is not parsed:
            return is_plain_number(only)
        case factors:
            return not factors or isinstance(parsed, sympy.Number)


def is_unevaluated(parsed: Any, text: str) -> bool:
    """Whether an answer, which math-verify has parsed from `text`, leaves arithmetic undone."""
    if isinstance(parsed, sympy.Eq):
        return is_unevaluated(parsed.rhs, text.rpartition("=")[2])
    if isinstance(parsed, sympy.FiniteSet):
        return any(is_unevaluated(each, "") for each in parsed.args)
    # The parser itself reduces a fraction in LaTeX.
    fraction = _LATEX_FRACTION.fullmatch(text.strip().removeprefix("-"))
    if fraction and not _is_reduced(int(fraction[1]), int(fraction[2])):
        return True
    return isinstance(parsed, sympy.Expr) and not is_plain_number(parsed)


def _factors(parsed: Any) -> list[Any]:
    """The factors of a product, without its sign and without math-verify's mark for a percent."""
    if not isinstance(parsed, sympy.Mul):
        return [parsed]
    factors = [factor for each in parsed.args for factor in _factors(each)]
    return [each for each in factors if each != -1 and not isinstance(each, sympy.UnevaluatedExpr)]


def _is_reduced(numerator: int, denominator: int) -> bool:
    return denominator != 1 and math.gcd(numerator, denominator) == 1
