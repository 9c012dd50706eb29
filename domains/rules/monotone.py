"""Keys that put their points in the same order: a softmax ranks as its logits do."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from formalera.domains.terms import Sort, Term, TermOp, reals

_RISING = frozenset({TermOp.EXP, TermOp.LOG, TermOp.ROUNDED})
_RISING_FUNCTIONS = frozenset({"erf", "tanh", "exp2", "expm1", "log2", "log1p"})


def cores(key: Term, point: Term, sign_of: Callable[[Term], int]) -> Iterator[Term]:
    """`key`, and each part of it of which it is a strictly rising function, wherever both are finite.

    `sign_of` gives 1 or -1 for a term that is proved to have that sign, and otherwise 0.
    """
    way = 1
    while way:
        yield key if way > 0 else reals.negative(key)
        moving = [arg for arg in key.args if point in arg.free]
        if len(moving) != 1 or key.sort is not Sort.REAL:
            return
        if key.op is TermOp.MULTIPLY:
            way *= sign_of(key.args[key.args[0] is moving[0]])
        elif key.op is TermOp.POWER:
            way *= (sign_of(moving[0]) > 0) * ((key.number > 0) - (key.number < 0))
        elif key.op is TermOp.NEGATIVE:
            way = -way
        elif not (key.op is TermOp.ADD or key.op in _RISING or _is_rising_function(key)):
            return
        (key,) = moving


def _is_rising_function(term: Term) -> bool:
    return term.op is TermOp.FUNCTION and term.name in _RISING_FUNCTIONS
