"""Proves that the *gap*, the difference of two normal forms, is 0 when it is not the term 0."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import combinations

from formalera.domains.core.budget import expect_long_work
from formalera.domains.core.limits import LIMITS
from formalera.domains.normal.equality.sampling import is_seen_nonzero
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.rules.rule import Phase
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, all_of, equal, reals, substitute
from formalera.domains.terms.cases import has_bound_variable, is_integer_only
from formalera.domains.terms.core import bound_variables, rebuild, replace, subterms, unbind
from formalera.domains.terms.logic import conjuncts

_MANY_FORMS = frozenset({TermOp.SELECT, TermOp.REAL_MAX, TermOp.GROUP, TermOp.FLOORDIV})  # Not unique when normal.


def vanishes(normal: Normaliser, facts: Facts, gap: Term) -> bool:
    return prove_zero(normal, facts, gap, FALSE, TRUE)[0]


def is_impossible(normal: Normaliser, facts: Facts, condition: Term) -> bool:
    return facts.proves(~condition) or _refute(facts, condition, _lemmas(normal, facts, condition))[0]


def _lemmas(normal: Normaliser, facts: Facts, condition: Term) -> tuple[Term, ...]:
    rules = [rule for (phase, _), rules in normal.rewriter.table.items() if phase is Phase.SOLVER for rule in rules]
    atoms = ((rule, t) for rule in rules for t in subterms(condition, rule.op) if not has_bound_variable(t))
    lemmas = (normal.rewriter.apply(rule, normal, facts, atom) for rule, atom in atoms)
    return tuple(lemma for lemma in lemmas if lemma is not None)


def _is_hard(condition: Term) -> bool:
    return any(sum(abs(int(n)) for n in m.numbers) > LIMITS.quick_degree for m in subterms(condition, TermOp.MONOMIAL))


def _refute(facts: Facts, condition: Term, lemmas: tuple[Term, ...]) -> tuple[bool, Mapping[Term, Fraction]]:
    from formalera.domains.normal.equality.residue import refute  # Most proofs never load Z3.

    if _is_hard(condition):
        expect_long_work()
    return refute(facts, condition, lemmas)


def prove_zero(
    normal: Normaliser, facts: Facts, gap: Term, fault: Term, given: Term, choices: int = LIMITS.split_choices
) -> tuple[bool, Mapping[Term, Fraction]]:
    """Whether `fault` is impossible and `gap` is 0 where `given` holds; if not, perhaps values that show it."""
    if powers.numerator(gap) is not ZERO:
        gap = normal.normalise(facts, _unified(normal, facts, gap))
    wrong = FALSE if powers.numerator(gap) is ZERO else given & ~reals.compare("==", gap, ZERO)
    if facts.proves(~(fault | wrong)) or (is_integer_only(gap) and facts.proves(~fault & equal(gap, 0))):
        return True, {}
    if wrong is not FALSE and choices and (choice := _hidden_choice(gap)) is not None:
        arms = ((normal.normalise(facts, replace(gap, made)), given & test) for made, test in _outcomes(choice))
        outcomes = (prove_zero(normal, facts, arm, fault, chosen, choices - 1) for arm, chosen in arms)
        return next((outcome for outcome in outcomes if not outcome[0]), (True, {}))
    is_long = wrong is not FALSE and (_is_hard(wrong) or TermOp.EXP in gap.ops) and gap.height
    lemmas = _lemmas(normal, facts, fault | wrong)
    if is_long and is_seen_nonzero(facts, gap, given & all_of(lemmas)):
        return False, {}
    outcome = _refute(facts, fault | wrong, lemmas)
    if not outcome[0] and wrong is FALSE and (at_witnesses := _instantiated(facts, fault)) is not fault:
        return _refute(facts, at_witnesses, _lemmas(normal, facts, at_witnesses))[0], outcome[1]
    return outcome


def _instantiated(facts: Facts, condition: Term) -> Term:
    """Satisfiable if `condition` is. Each point that it says exists gets a name, at which its denials hold too."""
    denials = [p.args[0] for p in conjuncts(condition) if p.op is TermOp.NOT and p.args[0].op is TermOp.EXISTS]
    points: list[tuple[Term, ...]] = []

    def named(term: Term) -> Term:
        if term.op is not TermOp.EXISTS:
            return rebuild(term, [*map(named, term.args)]) if term.op in (TermOp.AND, TermOp.OR) else term
        variables, where, _ = unbind(term, facts.free.union(condition.free, *points))
        points.append(variables)
        return where

    opened = named(condition) if denials else condition
    pairs = [(denial, point) for denial in denials for point in points if len(point) == denial.binder.arity]
    instances = (~substitute(d.args[0], dict(zip(bound_variables(d), point, strict=True))) for d, point in pairs)
    return opened & all_of(instances) if pairs else condition


def _hidden_choice(gap: Term) -> Term | None:
    """A maximum or comparison inside a function, whose identities Z3 lacks. They apply once it is split by cases."""
    for outer in subterms(gap, TermOp.EXP, TermOp.LOG, TermOp.FUNCTION):
        for t in subterms(outer, TermOp.REAL_MAX, TermOp.COMPARE):
            if not has_bound_variable(t) and all(arg.op is not TermOp.MAX_OVER for arg in t.args):
                return t
    return None


def _outcomes(choice: Term) -> Iterator[tuple[dict[Term, Term], Term]]:
    """Each value that a maximum or a comparison may take, with the condition for it."""
    if choice.op is TermOp.COMPARE:
        yield from (({choice: TRUE}, choice), ({choice: FALSE}, ~choice))
    for arg in choice.args if choice.op is TermOp.REAL_MAX else ():
        yield {choice: arg}, all_of(~reals.compare("<", arg, other) for other in choice.args if other is not arg)


def _unified(normal: Normaliser, facts: Facts, gap: Term) -> Term:
    """Gives one form to indices that isl finds equal, and to reductions that Z3 does."""
    same_as: dict[Term, Term] = {}
    reads = list(subterms(gap, TermOp.READ))
    indices = sorted({i for r in reads for i in r.args if not has_bound_variable(i)}, key=lambda i: len(i.ops))
    for a, b in combinations(indices, 2):
        if b not in same_as and (a - b).op is not TermOp.CONST and facts.proves(equal(a, b)):
            same_as[b] = same_as.get(a, a)
    gap = replace(gap, {r: rebuild(r, [same_as.get(i, i) for i in r.args]) for r in reads})
    piecewise = [t for t in subterms(gap, TermOp.SUM_OVER, TermOp.MAX_OVER) if not has_bound_variable(t)]
    for a, b in combinations(piecewise, 2):
        same_set = a.op == b.op and a.data == b.data and a.args[0] is b.args[0]
        if same_set and _tensors(a) == _tensors(b) and (a.ops | b.ops) & _MANY_FORMS:
            taken = facts.free | gap.free
            (_, where, first), (_, _, second) = unbind(a, taken), unbind(b, taken)
            if vanishes(normal, facts.assume(where), first - second):
                return _unified(normal, facts, replace(gap, {b: a}))
    return gap


def _tensors(term: Term) -> set[str]:
    return {read.data for read in subterms(term, TermOp.READ) if read.sort is Sort.REAL}
