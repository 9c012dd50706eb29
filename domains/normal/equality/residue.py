"""What the normal form leaves: maxima, choices and small polynomial facts, for Z3.

Reductions and transcendental functions are uninterpreted, with a few true axioms. So `unsat` is a
proof, and a model is only a hint of where to look for a witness.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache, reduce

import z3

from formalera.domains import proof_log
from formalera.domains.core.budget import spend
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import exists
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, monomials
from formalera.domains.values.signs import NONNEGATIVE, POSITIVE, signs

_RESOURCES_PER_STEP = 500  # Of a budget.
_RESOURCES_PER_SECOND = 2_500_000  # What a search that Z3 does not count is charged.
_POLL = 0.25  # Seconds.


def _number(value: Number) -> str:
    size = (
        f"{abs(value.numerator)}.0" if value.denominator == 1 else f"(/ {abs(value.numerator)}.0 {value.denominator}.0)"
    )
    return f"(- {size})" if value < 0 else size


def _call(head: str, operands: Iterable[str]) -> str:
    return f"({head} {' '.join(operands)})"


class _Translation:
    """To SMT-LIB. Atoms are numbered as they are met, so the text is the same whatever indices and blocks they have."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.declarations: list[str] = []
        self.axioms: list[str] = []
        self.done: dict[Term, str] = {}
        self._names: dict[str, str] = {}

    def named(self, text: str, sort: str = "Real") -> str:
        """Keeps the text as short as the term, whose parts are shared."""
        if text not in self._names:
            self._names[text] = name = f"e{len(self.declarations)}"
            self.declarations.append(f"(define-fun {name} () {sort} {text})")
        return self._names[text]

    def apply(self, function: str, argument: str) -> str:
        if (key := f"function {function}") not in self._names:
            self._names[key] = name = f"f{len(self.declarations)}"
            self.declarations.append(f"(declare-fun {name} (Real) Real)")
        return self.named(f"({self._names[key]} {argument})")

    def __call__(self, term: Term) -> str:
        if term not in self.done:
            text = self.translate(term)
            self.done[term] = value = self.named(text, _sort(term)) if text.startswith("(") else text
            if term.sort is not Sort.BOOL and term.op not in (TermOp.CONST, TermOp.POLYNOMIAL, TermOp.MONOMIAL):
                possible = signs(self.facts, term)
                if possible <= NONNEGATIVE:
                    self.axioms.append(f"({'>' if possible <= POSITIVE else '>='} {value} 0.0)")
        return self.done[term]

    def weighted(self, weights: Iterable[tuple[Term, Number]]) -> str:
        return self.named(_call("+", [f"(* {self(term)} {_number(weight)})" for term, weight in weights]))

    def power(self, atom: Term, exponent: Number) -> str:
        if atom.op is TermOp.EXP:
            argument = self.named(f"(* {self(atom.args[0])} {_number(exponent)})")
            value = self.apply("exp", argument)
            self.axioms += [f"(> {value} 0.0)", f"(= (* {value} {self.apply('exp', f'(- {argument})')}) 1.0)"]
            self.axioms += _on_the_same_side(argument, value)
            return value
        base, degree = self(atom), exponent.denominator
        if max(abs(exponent.numerator), degree) > LIMITS.z3_power:
            return self.apply(f"power{exponent}", base)
        if degree > 1:
            root = self.apply(f"root{degree}", base)
            self.axioms.append(f"(=> (>= {base} 0.0) (and (>= {root} 0.0) (= {_call('*', [root] * degree)} {base})))")
            base = root
        whole = _call("*", [base] * abs(exponent.numerator))
        return whole if exponent > 0 else f"(/ 1.0 {whole})"

    def translate(self, term: Term) -> str:
        match term.op:
            case TermOp.TRUE | TermOp.FALSE:
                return "true" if term.op is TermOp.TRUE else "false"
            case TermOp.CONST:
                return _number(term.data)
            case TermOp.POLYNOMIAL:
                return self.weighted(monomials(term).items())
            case TermOp.MONOMIAL:
                if len(exponentials := {a: e for a, e in factors(term).items() if a.op is TermOp.EXP}) > 1:
                    total = self.weighted((atom.args[0], e) for atom, e in exponentials.items())
                    value = _call("*", [self.power(atom, e) for atom, e in exponentials.items()])
                    self.axioms += _on_the_same_side(total, value)
                return _call("*", [self.power(atom, e) for atom, e in factors(term).items()])
            case TermOp.EXP:
                return self.power(term, 1)
            case TermOp.LOG:
                argument = self(term.args[0])
                value = self.apply("log", argument)
                self.axioms.append(f"(=> (> {argument} 0.0) {_call('and', _on_the_same_side(value, argument))})")
                return value
            case TermOp.FUNCTION:
                argument = self(term.args[0])
                value = self.apply(term.data, argument)
                if term.data in ("floor", "rint"):
                    above = _number(int(term.data == "rint"))
                    self.axioms += [f"(> {value} (- {argument} 1.0))", f"(<= {value} (+ {argument} {above}))"]
                return value
            case TermOp.COMPARE if not term.data[1]:
                return _call(_RELATIONS[term.data[0]], map(self, term.args))
            case TermOp.REAL_MAX if all(arg.op is not TermOp.MAX_OVER or self.is_total(arg) for arg in term.args):
                return reduce(lambda a, b: self.named(f"(ite (>= {a} {b}) {a} {b})"), map(self, term.args))
            case op if op in _DIRECT:
                return _DIRECT[op].format(" ".join(map(self, term.args)))
        name = f"atom{len(self.declarations)}"
        self.declarations.append(f"(declare-const {name} {_sort(term)})")
        return name

    def knows(self, term: Term) -> bool:
        """Whether each outermost reduction in it has been translated."""
        return term in self.done or (term.op not in BINDERS and all(map(self.knows, term.args)))

    def is_total(self, maximum: Term) -> bool:
        return self.facts.proves(exists(*unbind(maximum, self.facts.free)[:2]))


def _sort(term: Term) -> str:
    return "Bool" if term.sort is Sort.BOOL else "Real"


def _on_the_same_side(logarithm: str, value: str) -> list[str]:
    return [f"(= ({side} {logarithm} 0.0) ({side} {value} 1.0))" for side in "><"]


_RELATIONS = {"<": "<", "<=": "<=", "==": "="}
_DIRECT = {
    TermOp.AND: "(and {})",
    TermOp.OR: "(or {})",
    TermOp.NOT: "(not {})",
    TermOp.SELECT: "(ite {})",
    TermOp.GROUP: "{}",
    TermOp.NONNEGATIVE: "(>= {} 0.0)",
    TermOp.ZERO: "(= {} 0.0)",
}


def refute(facts: Facts, condition: Term, lemmas: tuple[Term, ...]) -> tuple[bool, Mapping[Term, Fraction]]:
    """Whether `condition` is impossible; if not, perhaps values of the reads that make it true."""
    translation = _Translation(facts)
    claim = translation(condition)
    for lemma in lemmas:  # The others cannot help.
        if translation.knows(lemma):
            translation.axioms.append(translation(lemma))
    assertions = (f"(assert {part})" for part in (claim, *translation.axioms))
    reads = {name: t for t, name in translation.done.items() if t.op is TermOp.READ and t.sort is not Sort.BOOL}
    is_impossible, values, work = _solved("".join([*translation.declarations, *assertions]), tuple(reads))
    spend(work // _RESOURCES_PER_STEP)
    proof_log.step("", facts.conditions, condition, FALSE if is_impossible else condition, "z3")
    return is_impossible, {reads[name]: value for name, value in values.items()}


@contextmanager
def _interrupted_when_slow(context: z3.Context) -> Iterator[threading.Event]:
    """By this process's CPU time. Z3's own timeout reads the wall clock, which a busy machine runs down."""
    done, is_slow, start = threading.Event(), threading.Event(), os.times().user

    def watch() -> None:
        while not done.wait(_POLL):
            if os.times().user - start > LIMITS.z3_cpu_seconds:
                is_slow.set()
                context.interrupt()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield is_slow
    finally:
        done.set()
        watcher.join()


@lru_cache(maxsize=1 << 8)  # Regions and autotune configs mostly leave the same residue.
def _solved(problem: str, wanted: tuple[str, ...]) -> tuple[bool, Mapping[str, Fraction], int]:
    """Whether it has no model, the `wanted` values in one, and the work that it took.

    Each problem has a new context: in a shared one, Z3's search would depend on the problems before it.
    """
    context = z3.Context()
    solver = z3.Solver(ctx=context)
    solver.set("rlimit", LIMITS.z3_steps)
    solver.from_string(problem)
    with _interrupted_when_slow(context) as is_slow:
        outcome = solver.check()
    if is_slow.is_set():
        return False, {}, LIMITS.z3_cpu_seconds * _RESOURCES_PER_SECOND
    work = solver.statistics().get_key_value("rlimit count")
    if outcome != z3.sat:
        return outcome == z3.unsat, {}, work
    model = solver.model()
    values = {name: model.eval(z3.Real(name, context), model_completion=True) for name in wanted}
    return False, {name: value.as_fraction() for name, value in values.items() if z3.is_rational_value(value)}, work
