"""Proves that a term is defined and equals a formula wherever the formula is defined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import chain, combinations, islice

from formalera.domains.normal import powers
from formalera.domains.normal.cases import case_conditions, has_bound_variable
from formalera.domains.normal.definedness import extended
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.guards import with_exact_guards
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.reductions import alike
from formalera.domains.normal.stages import Staged
from formalera.domains.normal.unrolling import Unrolled
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, all_of, equal, reals, select
from formalera.domains.terms.core import rebuild, replace, subterms, unbind
from formalera.domains.terms.logic import exists

_MAX_CASES = 200
_MAX_OPEN = 8
_MAX_CHOICES = 4
_MAX_DEPTH = 4  # Deeper terms are matched stage by stage first.


@dataclass(frozen=True, slots=True)
class OpenCase:
    """Integer points at which equality was not proved. It may still hold there."""

    condition: Term
    reason: str
    hint: Mapping[Term, Fraction] = field(default_factory=dict)  # Values of reads worth trying.


class Comparison:
    def __init__(self, facts: Facts, term: Term, formula: Term, normal: Normaliser | None = None) -> None:
        """A lemma of a larger proof takes that proof's normaliser, and so its reading of literals."""
        self._facts, self._term, self._formula = facts, extended(with_exact_guards(term)), extended(formula)
        self._normal = normal or Normaliser(Literals(formula), facts, formula)
        self.literals = self._normal.literals
        self._cases = 0

    def open_cases(self) -> list[OpenCase]:
        """None at all is a proof."""
        plain, depth = self._normal, _depth(self._formula.real)

        def vanishes(facts: Facts, gap: Term) -> bool:
            with self._using(plain):
                return self._residue(facts, gap, FALSE, TRUE)[0]

        staged = [Staged(plain, vanishes)] if depth else []
        first, later = (staged, []) if depth > _MAX_DEPTH else ([], staged)
        if any(map(self._holds, first)):
            return []
        cases = self._expanded()
        if (case := next(cases, None)) is None:
            return []
        unrolled = [Unrolled(plain.literals, plain.given, plain.formula)] if plain.reductions.met_a_short_one else []
        return [] if any(map(self._holds, unrolled + later)) else [case, *islice(cases, _MAX_OPEN), *self._rest(cases)]

    def _rest(self, cases: Iterator[OpenCase]) -> list[OpenCase]:
        """Past a few open cases, one stands for all the others."""
        return [OpenCase(self._facts.condition, case.reason) for case in islice(cases, 1)]

    def _holds(self, normal: Normaliser) -> bool:
        with self._using(normal), suppress(powers.TooLarge):
            return next(self._compare(self._facts), None) is None
        return False

    @contextmanager
    def _using(self, normal: Normaliser) -> Iterator[None]:
        outer, self._normal, self._cases = (self._normal, self._cases), normal, 0
        try:
            yield
        finally:
            self._normal, self._cases = outer

    def _expanded(self) -> Iterator[OpenCase]:
        try:
            yield from self._compare(self._facts)
        except powers.TooLarge:
            yield OpenCase(self._facts.condition, "the expanded formula is too large")

    def _compare(self, facts: Facts) -> Iterator[OpenCase]:
        normal, term, formula = self._normal, self._term, self._formula
        # The formula goes first, so that sets get its plain names.
        expected = normal.closed(facts, formula.real)
        gap = normal.reductions.close(facts, normal.closed(facts, term.real) - expected)
        finite = normal.loose(facts, ~formula.infinite)
        astray = select(formula.minus, ~term.minus, select(formula.plus, ~term.plus, term.infinite))
        fault = normal.loose(facts, term.undefined | astray)
        if gap is ZERO and fault is FALSE:
            return
        defined = normal.loose(facts, ~formula.undefined)
        if (gap is ZERO or finite is FALSE) and facts.assume(defined).proves(~fault):
            return
        self._cases += 1
        splits = chain(case_conditions(gap), case_conditions(fault), _set_differences(facts, gap))
        split = next((c for c in splits if facts.decide(c) is None), None)
        if split is not None and self._cases < _MAX_CASES:
            yield from self._compare(facts.assume(split))
            yield from self._compare(facts.assume(~split))
            return
        proved, hint = self._residue(facts, gap, defined & fault, defined & finite)
        if not proved:
            reason = "it may be undefined where the spec is not" if gap is ZERO else "its formula is not the spec's"
            yield OpenCase(facts.condition, reason, hint)

    def _residue(
        self, facts: Facts, gap: Term, fault: Term, given: Term, depth: int = 0
    ) -> tuple[bool, dict[Term, Fraction]]:
        """Whether `fault` is impossible and `gap` is 0 where `given` holds."""
        if powers.numerator(gap) is not ZERO:
            gap = self._normal.closed(facts, self._unified(facts, gap))
        wrong = FALSE if powers.numerator(gap) is ZERO else given & ~reals.compare("==", gap, ZERO)
        if facts.proves(~(fault | wrong)):
            return True, {}
        from formalera.domains.normal.residue import refute  # Most proofs never load Z3.

        proved, hint = refute(facts, fault | wrong)
        if proved or wrong is FALSE or depth == _MAX_CHOICES or (choice := _innermost_choice(gap)) is None:
            return proved, hint
        # With each choice made, the identities of exp and log apply, which Z3 does not know.
        arms = ((self._normal.closed(facts, replace(gap, made)), test) for made, test in _ways(choice))
        return all(self._residue(facts, arm, fault, given & test, depth + 1)[0] for arm, test in arms), hint

    def _unified(self, facts: Facts, gap: Term) -> Term:
        """Gives one spelling to indices that isl finds equal, and to reductions that Z3 does."""
        spelling: dict[Term, Term] = {}
        reads = list(subterms(gap, "read"))
        indices = sorted({i for r in reads for i in r.args if not has_bound_variable(i)}, key=lambda i: len(i.ops))
        for a, b in combinations(indices, 2):
            if b not in spelling and (a - b).op != "const" and facts.proves(equal(a, b)):
                spelling[b] = spelling.get(a, a)
        gap = replace(gap, {r: rebuild(r, [spelling.get(i, i) for i in r.args]) for r in reads})
        piecewise = [t for t in subterms(gap, "sum", "most") if not has_bound_variable(t)]
        for a, b in combinations(piecewise, 2):
            same_set = a.op == b.op and a.data == b.data and a.args[0] is b.args[0]
            if same_set and _tensors(a) == _tensors(b) and (a.ops | b.ops) & {"select", "greatest", "group"}:
                taken = facts.free | gap.free
                (_, where, first), (_, _, second) = unbind(a, taken), unbind(b, taken)
                if self._residue(facts.assume(where), first - second, FALSE, TRUE)[0]:
                    return self._unified(facts, replace(gap, {b: a}))
        return gap


def _innermost_choice(gap: Term) -> Term | None:
    if gap.ops.isdisjoint({"exp", "log", "function"}):
        return None
    choices = (t for t in subterms(gap, "greatest", "compare") if not has_bound_variable(t))
    return next((t for t in choices if all(arg.op != "most" for arg in t.args)), None)


def _ways(choice: Term) -> Iterator[tuple[dict[Term, Term], Term]]:
    """What a maximum or a comparison may come to, and when."""
    if choice.op == "compare":
        yield from (({choice: TRUE}, choice), ({choice: FALSE}, ~choice))
    for arg in choice.args if choice.op == "greatest" else ():
        yield {choice: arg}, all_of(~reals.compare("<", arg, other) for other in choice.args if other is not arg)


@lru_cache(maxsize=1 << 12)
def _depth(term: Term) -> int:
    """How deeply nonlinear functions of the inputs nest. A sum between two counts as well."""
    below = max(map(_depth, term.args), default=0)
    is_nonlinear = term.op in ("exp", "log", "greatest", "compare", "power", "function") and "read" in term.ops
    return below + (is_nonlinear or (term.op == "sum" and below > 0))


def _tensors(term: Term) -> set[str]:
    return {read.data for read in subterms(term, "read") if read.sort is Sort.REAL}


def _set_differences(facts: Facts, gap: Term) -> Iterator[Term]:
    """Conditions under which a reduction has points, or two of one body have different ones."""
    reductions = [t for t in subterms(gap, "sum", "most", "prod") if not has_bound_variable(t)]
    for a, b in combinations(reductions, 2):
        if pair := alike(facts, a, b):
            r, other = pair
            yield exists(r.variables, r.where & ~other) | exists(r.variables, other & ~r.where)
    for reduction in reductions:
        yield exists(*unbind(reduction, facts.free)[:2])
