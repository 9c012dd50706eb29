"""The least work that a spec asks for at some sizes: the two numbers of a roofline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite, prod

import numpy as np

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Term, TermOp, all_of, const, substitute, within_box
from formalera.domains.terms.core import BINDERS, ordered, unbind
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.spec import Spec, SpecOutput

_SAMPLES = 1 << 18  # The share of a box that a mask keeps is then right to about 0.2%.


@dataclass(frozen=True, slots=True)
class Cost:
    bytes: int  # Each element that the spec reads, and each of its outputs, once.
    operations: int  # Two for each term of a sum of products.


def _width(facts: Facts, index: Term) -> float:
    span = facts.bounds(index)
    return max(span.hi - span.lo + 1, 0)


def _points(facts: Facts) -> int:
    """How many integer points the facts admit: their box, times the share of it that meets them all."""
    spans = {variable: facts.bounds(variable) for variable in ordered(facts.free)}
    if any(span.is_empty or not isfinite(span.hi - span.lo) for span in spans.values()):
        return 0
    random = np.random.default_rng(0)
    drawn = {v: random.integers(int(span.lo), int(span.hi) + 1, _SAMPLES) for v, span in spans.items()}
    return round(
        prod(span.hi - span.lo + 1 for span in spans.values()) * float(np.mean(evaluate(facts.condition, drawn)))
    )


def _about(facts: Facts, variables: frozenset[Term]) -> Facts:
    """A value is computed once for each point of its own variables, however many others surround it."""
    spans = ((variable, facts.bounds(variable)) for variable in variables)
    box = [(v >= int(s.lo)) & (v <= int(s.hi)) for v, s in spans if not s.is_empty and isfinite(s.hi - s.lo)]
    return Facts.of(all_of([*box, *(part for part in facts.conditions if part.free <= variables)]))


def _on_indices(condition: Term) -> Term:
    return all_of(
        part for part in conjuncts(condition) if part.ops.isdisjoint({TermOp.READ, TermOp.COMPARE, TermOp.EXISTS})
    )


class _Tally:
    def __init__(self) -> None:
        self.reads: dict[str, dict[object, float]] = {}  # For each tensor, the elements in each box that is read.
        self.products: dict[Term, int] = {}
        self._seen: set[tuple[Facts, Term]] = set()

    def visit(self, facts: Facts, term: Term) -> None:
        if TermOp.READ not in term.ops or (facts, term) in self._seen or facts.is_evidently_empty():
            return
        self._seen.add((facts, term))
        if term.op is TermOp.STATE:
            steps = facts.bounds(term.args[1]).hi
            self._open(facts, term.args[0], int(steps) if isfinite(steps) else 0)
        elif term.op in BINDERS:
            self._open(facts, term)
        elif term.op is TermOp.SELECT:
            for side, arg in zip((TRUE, term.args[0], ~term.args[0]), term.args, strict=True):
                self.visit(facts.assume(_on_indices(side)), arg)
        else:
            if term.op is TermOp.READ:
                elements = min(prod(_width(facts, part) for part in parts) for parts in (term.args, term.free))
                self.reads.setdefault(term.name, {})[tuple(map(facts.bounds, term.args))] = elements
            for arg in term.args:
                self.visit(facts, arg)

    def _open(self, facts: Facts, binder: Term, steps: int | None = None) -> None:
        variables, where, body = unbind(binder)
        outer = facts if TermOp.PREVIOUS in binder.ops and steps is None else _about(facts, binder.free)
        inner = outer.assume(_on_indices(where) & (TRUE if steps is None else variables[0] < steps))
        moving = [arg for arg in body.args if not arg.free.isdisjoint(variables)]
        # A set that depends on the data has no known size, and so adds nothing to the floor.
        if (
            binder.op is TermOp.SUM_OVER
            and body.op is TermOp.MULTIPLY
            and len(moving) == 2
            and _on_indices(where) is where
        ):
            self.products[binder] = max(self.products.get(binder, 0), _points(inner))
        self.visit(inner, where)
        self.visit(inner, body)


def cost(spec: Spec, sizes: Mapping[Term, int]) -> Cost:
    tally, values = _Tally(), {size: const(value) for size, value in sizes.items()}
    written = (*spec.outputs, *spec.updates)
    for output in written:
        box = substitute(within_box(output.indices, output.sizes), values)
        tally.visit(Facts.of(box), substitute(output.formula, values))

    def elements(tensor: Buffer | SpecOutput) -> int:
        return prod(int(evaluate(size, sizes)) for size in tensor.sizes)

    read = {t: min(elements(t), sum(tally.reads.get(t.name, {}).values())) for t in spec.signature.tensors}
    bits = sum(t.dtype.bits * n for t, n in read.items()) + sum(y.dtype.bits * elements(y) for y in written)
    return Cost(int(bits) // 8, 2 * sum(tally.products.values()))
