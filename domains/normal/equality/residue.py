"""What the normal form leaves: maxima, choices and small polynomial facts, for Z3.

Reductions and transcendental functions are uninterpreted, with a few true axioms. So `unsat` is a
proof, and a model is only a hint of where to look for a witness.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any

import z3

from formalera.domains import proof_log
from formalera.domains.core.budget import spend
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.memo import memoised
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import exists
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, monomials
from formalera.domains.values.signs import NONNEGATIVE, POSITIVE, signs

_RESOURCES_PER_STEP = 100  # Of a work limit.


class _Translation:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.context = z3.Context()
        self.axioms: list[Any] = []
        self.done: dict[Term, Any] = {}

    def number(self, value: Number) -> Any:
        return z3.RealVal(str(value), self.context)

    def apply(self, name: str, argument: Any) -> Any:
        real = z3.RealSort(self.context)
        return z3.Function(name, real, real)(argument)

    def __call__(self, term: Term) -> Any:
        if term not in self.done:
            self.done[term] = value = self.translate(term)
            if term.sort is not Sort.BOOL and term.op not in (TermOp.CONST, TermOp.POLYNOMIAL, TermOp.MONOMIAL):
                possible = signs(self.facts, term)
                if possible <= NONNEGATIVE:
                    self.axioms.append(value > 0 if possible <= POSITIVE else value >= 0)
        return self.done[term]

    def power(self, atom: Term, exponent: Number) -> Any:
        if atom.op is TermOp.EXP:
            argument = self(atom.args[0]) * self.number(exponent)
            value = self.apply("exp", argument)
            self.axioms += [value > 0, value * self.apply("exp", -argument) == 1]
            self.axioms += [(argument > 0) == (value > 1), (argument < 0) == (value < 1)]
            return value
        base, degree = self(atom), exponent.denominator
        if max(abs(exponent.numerator), degree) > LIMITS.z3_power:
            return self.apply(f"power{exponent}", base)
        if degree > 1:
            root = self.apply(f"root{degree}", base)
            self.axioms.append(z3.Implies(base >= 0, z3.And(root >= 0, z3.Product([root] * degree) == base)))
            base = root
        whole = z3.Product([base] * abs(exponent.numerator))
        return whole if exponent > 0 else 1 / whole

    def translate(self, term: Term) -> Any:
        match term.op:
            case TermOp.TRUE | TermOp.FALSE:
                return z3.BoolVal(term.op is TermOp.TRUE, self.context)
            case TermOp.CONST:
                return self.number(term.data)
            case TermOp.POLYNOMIAL:
                return z3.Sum([self(m) * self.number(c) for m, c in monomials(term).items()])
            case TermOp.MONOMIAL:
                if len(exponentials := {a: e for a, e in factors(term).items() if a.op is TermOp.EXP}) > 1:
                    total = z3.Sum([self(atom.args[0]) * self.number(e) for atom, e in exponentials.items()])
                    value = z3.Product([self.power(atom, e) for atom, e in exponentials.items()])
                    self.axioms += [(total > 0) == (value > 1), (total < 0) == (value < 1)]
                return z3.Product([self.power(atom, e) for atom, e in factors(term).items()])
            case TermOp.EXP:
                return self.power(term, 1)
            case TermOp.LOG:
                argument = self(term.args[0])
                value = self.apply("log", argument)
                same_sign = z3.And((argument > 1) == (value > 0), (argument < 1) == (value < 0))
                self.axioms.append(z3.Implies(argument > 0, same_sign))
                return value
            case TermOp.FUNCTION:
                argument = self(term.args[0])
                value = self.apply(term.data, argument)
                if term.data in ("floor", "rint"):
                    self.axioms += [value > argument - 1, value <= argument + int(term.data == "rint")]
                return value
            case TermOp.COMPARE if not term.data[1]:
                return _RELATIONS[term.data[0]](*map(self, term.args))
            case TermOp.REAL_MAX if all(arg.op is not TermOp.MAX_OVER or self.is_total(arg) for arg in term.args):
                return reduce(lambda a, b: z3.If(a >= b, a, b), map(self, term.args))
            case op if op in _DIRECT:
                return _DIRECT[op](*map(self, term.args))
        name = f"atom{len(self.done)}.{id(term)}"
        return z3.Bool(name, self.context) if term.sort is Sort.BOOL else z3.Real(name, self.context)

    def knows(self, term: Term) -> bool:
        """Whether each outermost reduction in it has been translated."""
        return term in self.done or (term.op not in BINDERS and all(map(self.knows, term.args)))

    def is_total(self, maximum: Term) -> bool:
        return self.facts.proves(exists(*unbind(maximum, self.facts.free)[:2]))


_RELATIONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
_DIRECT: dict[TermOp, Callable[..., Any]] = {
    TermOp.AND: z3.And,
    TermOp.OR: z3.Or,
    TermOp.NOT: z3.Not,
    TermOp.SELECT: z3.If,
    TermOp.GROUP: lambda a: a,
    TermOp.NONNEGATIVE: lambda a: a >= 0,
    TermOp.ZERO: lambda a: a == 0,
}


@memoised(1 << 8)  # Autotune configs mostly leave the same residue.
def refute(facts: Facts, condition: Term, lemmas: tuple[Term, ...]) -> tuple[bool, Mapping[Term, Fraction]]:
    """Whether `condition` is impossible; if not, perhaps values of the reads that make it true."""
    translation = _Translation(facts)
    solver = z3.Solver(ctx=translation.context)
    solver.set("rlimit", LIMITS.z3_steps)
    solver.set("timeout", LIMITS.z3_milliseconds)
    solver.add(translation(condition))
    for lemma in lemmas:  # The others cannot help.
        if translation.knows(lemma):
            translation.axioms.append(translation(lemma))
    solver.add(*translation.axioms)
    outcome = solver.check()
    spend(solver.statistics().get_key_value("rlimit count") // _RESOURCES_PER_STEP)
    proof_log.step("", facts.conditions, condition, FALSE if outcome == z3.unsat else condition, "z3")
    if outcome != z3.sat:
        return outcome == z3.unsat, {}
    model = solver.model()
    values = {t: model.eval(v, model_completion=True) for t, v in translation.done.items() if t.op is TermOp.READ}
    return False, {read: value.as_fraction() for read, value in values.items() if z3.is_rational_value(value)}
