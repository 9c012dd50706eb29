"""Gives `Term` its operators. They call the constructors, which need the class, so they cannot stand in its body."""

from formalera.domains.terms.core import Term, lift
from formalera.domains.terms.integers import floordiv, mod
from formalera.domains.terms.logic import all_of, any_of, negate, nonnegative
from formalera.domains.terms.polynomials import ONE, combine, multiply
from formalera.domains.terms.printing import show

Term.__add__ = Term.__radd__ = lambda a, b: combine(((a, 1), (lift(b), 1)))
Term.__sub__ = lambda a, b: combine(((a, 1), (lift(b), -1)))
Term.__rsub__ = lambda a, b: lift(b) - a
Term.__neg__ = lambda a: combine(((a, -1),))
Term.__mul__ = Term.__rmul__ = lambda a, b: multiply(a, lift(b))
Term.__floordiv__ = lambda a, b: floordiv(a, lift(b))
Term.__mod__ = lambda a, b: mod(a, lift(b))
Term.__ge__ = lambda a, b: nonnegative(a - b)
Term.__gt__ = lambda a, b: nonnegative(combine(((a, 1), (lift(b), -1), (ONE, -1))))
Term.__le__ = lambda a, b: lift(b) >= a
Term.__lt__ = lambda a, b: lift(b) > a
Term.__and__ = lambda a, b: all_of((a, b))
Term.__or__ = lambda a, b: any_of((a, b))
Term.__invert__ = lambda a: negate(a)
Term.__repr__ = show  # type: ignore[method-assign, assignment]
