"""Applies the rules of one proof, and records which it used. It keeps nothing beyond that proof."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from formalera.domains import proof_log
from formalera.domains.core.budget import check_deadline
from formalera.domains.core.errors import PluginError, blaming
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.algebra import ALGEBRA
from formalera.domains.rules.powers import TooLarge
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import TRUE, Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS, rebind, rebuild, unbind


class Rewriter:
    def __init__(self, loaded: Iterable[Rule] = (), built_in: Iterable[Rule] = ALGEBRA) -> None:
        self.loaded = tuple(loaded)
        self.used: dict[Rule, None] = {}
        self.table: dict[tuple[Phase, TermOp], list[Rule]] = {}
        for rule in (*built_in, *self.loaded):
            self.table.setdefault((rule.phase, rule.op), []).append(rule)
        self._asking: set[tuple[Rule, Term]] = set()  # A rule may ask the prover about the term that it was given.
        self._nested = 0

    def apply(
        self, rule: Rule, prover: Prover, facts: Facts, term: Term, then: Callable[[Term], Term] = lambda t: t
    ) -> Term | None:
        """`then(result)` if the rule fires, else None."""
        if not rule.needs <= term.ops or (rule, term) in self._asking:
            return None
        is_loaded = rule in self.loaded
        self._nested += is_loaded
        try:
            result = self._checked(rule, prover, facts, term) if is_loaded else rule.rewrite(prover, facts, term)
            if result is None or result is term:
                return None
            self.used[rule] = None
            before, after = (result, TRUE) if rule.phase is Phase.SOLVER else (term, result)
            proof_log.step(rule.name, facts.conditions, before, after)
            return then(result)
        finally:
            self._nested -= is_loaded

    def _checked(self, rule: Rule, prover: Prover, facts: Facts, term: Term) -> Term | None:
        check_deadline()
        self._asking.add((rule, term))
        try:
            with blaming(rule.name):
                if self._nested > LIMITS.nested_rewrites:
                    raise RecursionError(f"it does not settle {LIMITS.cite('nested_rewrites')}")
                if rule.phase in (Phase.WRITTEN, Phase.SOLVER) and rule.assumption is None:
                    raise ValueError(f"at {rule.phase} it may hide a NaN, so it must state an assumption")
                result = rule.rewrite(prover, facts, term)
                return None if result is None else _fitting(rule, facts, term, result)
        except PluginError as error:
            if isinstance(error.cause, TooLarge):  # The prover's own limit.
                return None
            raise
        finally:
            self._asking.remove((rule, term))

    def as_written(
        self, rules: Iterable[Rule], prover: Prover, facts: Facts, term: Term, skip: frozenset[TermOp] = frozenset()
    ) -> Term:
        """Applies those of Phase.WRITTEN until none fires, outermost first, but not below the ops in `skip`."""
        rules = [rule for rule in rules if rule.phase is Phase.WRITTEN]

        @cache
        def visit(facts: Facts, t: Term) -> Term:
            if t.op in skip or not any(rule.op in t.ops and rule.needs <= t.ops for rule in rules):
                return t
            for rule in (rule for rule in rules if rule.op is t.op):
                if (result := self.apply(rule, prover, facts, t, lambda new: visit(facts, new))) is not None:
                    return result
            if t.op in BINDERS:
                variables, where, body = unbind(t, facts.free)
                parts = visit(facts, where), visit(facts.assume(where), body)
                rebuilt = t if parts == (where, body) else rebind(t, variables, *parts)
            else:
                rebuilt = rebuild(t, [visit(facts, arg) for arg in t.args])
            return t if rebuilt is t else visit(facts, rebuilt)

        return visit(facts, term)


def _fitting(rule: Rule, facts: Facts, term: Term, result: object) -> Term:
    """The result of a loaded rule, if it can stand where the term does."""
    wants_condition = rule.phase is Phase.SOLVER or term.sort is Sort.BOOL
    if not isinstance(result, Term) or (result.sort is Sort.BOOL) != wants_condition:
        kind = "condition" if wants_condition else "numeric term"
        raise TypeError(f"it must return a {kind} or None, not {result!r}")
    if not result.free <= term.free | facts.free:
        raise ValueError(f"its result {result!r} has a variable that means nothing here")
    if rule.phase is not Phase.WRITTEN and {TermOp.INFINITY, TermOp.NAN} & (result.ops - term.ops):
        raise ValueError(f"each part of its result must be finite, and that is {result!r}")
    return result
