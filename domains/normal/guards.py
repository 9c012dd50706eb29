"""A test that only keeps a computed float from a pole, as in `x / where(s == 0, 1, s)`.

Floats may take the guarded arm where the reals do not. But the kernel would otherwise divide by zero
there, so it is no worse than with no guard at all, and the test can be read over the reals.
"""

from __future__ import annotations

from formalera.domains.terms import ZERO, Term, TermOp, reals, select
from formalera.domains.terms.core import replace, subterms

_STRICT = frozenset({"add", "multiply", "negative", "rounded"})


def _tested(choice: Term) -> tuple[Term, Term, Term] | None:
    """(x, the arm for x != 0 or x > 0, the same choice over the reals), if it compares a computed x with 0."""
    condition, then, otherwise = choice.args
    test = condition.args[0] if condition.op is TermOp.NOT else condition
    if test.op is not TermOp.COMPARE or not test.data[1] or ZERO not in test.args:
        return None
    (relation, _), x = test.data, test.args[test.args[0] is ZERO]
    means_clear = relation == "<" and test.args[0] is ZERO
    if not (means_clear or relation == "==" or (relation == "<=" and test.args[1] is ZERO)):
        return None
    exact = reals.compare(relation, *test.args)
    clear = then if means_clear == (condition is test) else otherwise
    return x, clear, select(exact if condition is test else ~exact, then, otherwise)


def _is_pole(term: Term) -> bool:
    return term.op is TermOp.LOG or (term.op is TermOp.POWER and term.data < 0)


def _has_pole_at(term: Term, x: Term) -> bool:
    return (_is_pole(term) and term.args[0] is x) or (term.op in _STRICT and any(_has_pole_at(a, x) for a in term.args))


def with_exact_guards(term: Term) -> Term:
    while TermOp.COMPARE in term.ops:
        exact: dict[Term, Term] = {}
        for t in subterms(term, TermOp.SELECT, TermOp.POWER, TermOp.LOG):
            choice = t.args[0] if _is_pole(t) else t
            if choice.op is TermOp.SELECT and (tested := _tested(choice)):
                x, clear, real = tested
                if _has_pole_at(clear, x) if choice is t else clear is x:
                    exact[t] = real if choice is t else replace(t, {choice: real})
        if not exact:
            break
        term = replace(term, exact)
    return term
