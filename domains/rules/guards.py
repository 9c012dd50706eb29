"""A test that only keeps a computed float from a pole, as in `x / where(s == 0, 1, s)`.

Floats may take the guarded arm where the reals do not. But the kernel would otherwise divide by zero
there, so it is no worse than with no guard at all, and the test can be read over the reals.
"""

from __future__ import annotations

from formalera.domains.polyhedra import Facts
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import ZERO, Term, TermOp, reals, select
from formalera.domains.terms.core import rebuild

_STRICT = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.NEGATIVE, TermOp.ROUNDED})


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


def _around_pole(prover: Prover, facts: Facts, choice: Term) -> Term | None:
    """where(s == 0, 0, x / s)"""
    found = _tested(choice)
    return found[2] if found and _has_pole_at(found[1], found[0]) else None


def _inside_pole(prover: Prover, facts: Facts, pole: Term) -> Term | None:
    """x / where(s == 0, 1, s)"""
    found = _tested(pole.args[0]) if _is_pole(pole) and pole.args[0].op is TermOp.SELECT else None
    return rebuild(pole, [found[2]]) if found and found[1] is found[0] else None


GUARDS = tuple(
    Rule("a guard against a pole is exact", op, rewrite, phase=Phase.WRITTEN, needs=frozenset({TermOp.COMPARE}))
    for op, rewrite in ((TermOp.SELECT, _around_pole), (TermOp.POWER, _inside_pole), (TermOp.LOG, _inside_pole))
)
