"""Gives `Term` its operators. They call the constructors, which need the class, so they cannot stand in its body."""

from functools import lru_cache

from formalera.domains.terms.core import Term, lift
from formalera.domains.terms.integers import floordiv, mod
from formalera.domains.terms.logic import all_of, any_of, negate, nonnegative
from formalera.domains.terms.polynomials import ONE, combine, multiply
from formalera.domains.terms.printing import show

_kept = lru_cache(maxsize=1 << 11, typed=True)  # Each region and config repeats the arithmetic of the last.

Term.__add__ = Term.__radd__ = _kept(lambda a, b: combine(((a, 1), (lift(b), 1))))
Term.__sub__ = _kept(lambda a, b: combine(((a, 1), (lift(b), -1))))
Term.__rsub__ = lambda a, b: lift(b) - a
Term.__neg__ = _kept(lambda a: combine(((a, -1),)))
Term.__mul__ = Term.__rmul__ = _kept(lambda a, b: multiply(a, lift(b)))
Term.__floordiv__ = _kept(lambda a, b: floordiv(a, lift(b)))
Term.__mod__ = _kept(lambda a, b: mod(a, lift(b)))
Term.__ge__ = _kept(lambda a, b: nonnegative(a - b))
Term.__gt__ = _kept(lambda a, b: nonnegative(combine(((a, 1), (lift(b), -1), (ONE, -1)))))
Term.__le__ = _kept(lambda a, b: lift(b) >= a)
Term.__lt__ = _kept(lambda a, b: lift(b) > a)
Term.__and__ = lambda a, b: all_of((a, b))
Term.__or__ = lambda a, b: any_of((a, b))
Term.__invert__ = negate
Term.__repr__ = show  # type: ignore[method-assign, assignment]
