"""A rewrite rule that the normal form lacks: cos(2u) = 1 - 2 sin(u)^2.

formalera verify hann.py --reference hann.py::reference --domain double_angle.py --trust double_angle --reals
"""

from fractions import Fraction

from formalera.extend import Rule, TermOp, const, reals


def halve_the_angle(prover, facts, term):
    """Gets each call of a named function. Its result has no cosine, so it does not fire on that again."""
    if term.name != "cos":
        return None
    half = reals.multiply(const(Fraction(1, 2)), term.args[0])
    square = reals.power(reals.FUNCTIONS["sin"](half), 2)
    return reals.subtract(const(1), reals.multiply(const(2), square))


DOUBLE_ANGLE = Rule("double_angle", TermOp.FUNCTION, halve_the_angle)
