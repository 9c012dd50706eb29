"""A normal form that matches two terms stage by stage, for when expanding them whole is too much.

Four small layers expand to thousands of monomials, and two forms of one activation no longer match once
a sum is split over them. So each stage takes the form of an earlier one that has the same values at
random points and is proved equal, and a stage that is summed against weights becomes an atom.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from formalera.domains.normal.equality.gaps import vanishes
from formalera.domains.normal.equality.sampling import fingerprint
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.reductions.reindex import Reduction, by_reads
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Sort, Term, TermOp, reals, substitute, var
from formalera.domains.terms.core import replace, subterms, unbind
from formalera.domains.terms.polynomials import add_up, factors, from_factors, monomials

_NONLINEAR = frozenset({TermOp.EXP, TermOp.LOG, TermOp.REAL_MAX, TermOp.COMPARE, TermOp.GROUP, TermOp.FUNCTION})
_JOINS = frozenset(
    {TermOp.ADD, TermOp.MULTIPLY, TermOp.NEGATIVE, TermOp.SELECT, TermOp.REAL_MAX, TermOp.POWER, TermOp.LOG}
)


def _template(term: Term) -> tuple[Term, tuple[Term, ...]]:
    """`term` over parameters in place of the variables of the reductions around it, and those variables."""
    reads = sorted(subterms(term, TermOp.READ), key=lambda read: read.data)
    used = [v for read in reads for index in read.args for v in sorted(index.free, key=lambda v: v.data)]
    opened = (v for v in (*used, *sorted(term.free, key=lambda v: v.data)) if v.data.startswith("'") and v in term.free)
    variables = tuple(dict.fromkeys(opened))
    return substitute(term, {v: var(f"~{n}") for n, v in enumerate(variables)}), variables


def _agree(a: Any, b: Any) -> bool:
    both = np.isfinite(a) & np.isfinite(b)
    return bool(both.sum() > 4 and np.isclose(a[both], b[both], rtol=1e-6, atol=1e-9).mean() > 0.9)


class Staged(Normaliser):
    def __init__(self, plain: Normaliser) -> None:
        super().__init__(plain.formula, plain.given, plain.rewriter, plain.literals)
        self._plain = plain
        self._templates: dict[Term, Any] = {}  # Each template, with its fingerprint.
        self._names: dict[Term, str] = {}
        self._meanings: dict[str, Term] = {}

    def normalised(self, facts: Facts, term: Term) -> Term:
        if term.op is TermOp.SUM_OVER and term.sort is Sort.REAL and not _NONLINEAR.isdisjoint(term.args[1].ops):
            return self._total(facts, Reduction(*unbind(term, facts.free)))
        form = super().normalised(facts, term)
        if term.op is TermOp.ADD and _NONLINEAR.isdisjoint(form.ops):
            return self._affine(facts, form)
        return self._representative(facts, form) if term.op in _JOINS and not _NONLINEAR.isdisjoint(form.ops) else form

    def _representative(self, facts: Facts, tiled: Term) -> Term:
        form = self.reductions.close(facts, tiled)
        template, variables = _template(form)
        if template not in self._templates:
            values = fingerprint(template)
            for known in [known for known, other in self._templates.items() if _agree(values, other)]:
                earlier = _at(known, variables)
                if earlier.free <= form.free | facts.free and vanishes(self._plain, facts, form - earlier):
                    return earlier
            self._templates[template] = values
        return form

    def _total(self, facts: Facts, raw: Reduction) -> Term:
        """Masks and tiling go first, so that the stages of the body come out as the other side's do."""
        where = self.normalise_tiled(facts, raw.where)
        inner = facts.assume(where)
        if inner.is_empty():
            return ZERO
        body = inner.simplify(raw.body)
        if (mask := self.reductions.mask(inner, raw.variables, body)) is not None:
            return add_up(self._total(facts, Reduction(raw.variables, where & c, body)) for c in (mask, ~mask))
        r, idle = by_reads(facts, Reduction(raw.variables, where, body))
        body = self._with_named_stage(r, self.normalise(facts.assume(r.where), r.body))
        return self.reductions.total(facts, r.variables + idle, r.where, body)

    def _with_named_stage(self, r: Reduction, body: Term) -> Term:
        """Names the part of a body that is summed against weights, if it has an earlier layer in it."""
        parts = [factors(monomial) for monomial in monomials(body)]
        common = {a: e for a, e in (parts[0] if parts else {}).items() if all(part.get(a) == e for part in parts)}
        outside = {a: e for a, e in common.items() if a.op is TermOp.READ or a.free.isdisjoint(r.variables)}
        weighted = any(not atom.free.isdisjoint(r.variables) for atom in outside)
        stage = body * from_factors({atom: -e for atom, e in outside.items()})
        is_stage = weighted and stage.op is not TermOp.READ and (TermOp.SUM_OVER in stage.ops or _reads(stage, "~"))
        return from_factors(outside) * self._atom_for(stage, "~stage") if is_stage else body

    def _atom_for(self, form: Term, kind: str) -> Term:
        scale = min(max(c, -c) for c in monomials(form).values())
        template, variables = _template(form * (1 / Fraction(scale)))
        name = self._names.setdefault(template, f"{kind}{len(self._names)}")
        self._meanings[name] = template
        return reals.read(name, variables) * scale

    def _affine(self, facts: Facts, form: Term) -> Term:
        """A sum with its biases is one atom too, so that its powers stay short."""
        named = [atom for atom in monomials(form) if atom.op is TermOp.READ and atom.data.startswith("~affine")]
        others = (m for m in monomials(form) if m not in named)
        if any(m.op not in (TermOp.SUM_OVER, TermOp.READ, TermOp.CONST) or _reads(m, "~affine") for m in others):
            return form
        expanded = replace(form, {atom: _at(self._meanings[atom.data], atom.args) for atom in named})
        expanded = self.reductions.close(facts, expanded)
        is_long = expanded.op is TermOp.POLYNOMIAL and TermOp.SUM_OVER in expanded.ops
        return self._atom_for(expanded, "~affine") if is_long else expanded


def _at(template: Term, indices: Sequence[Term]) -> Term:
    return substitute(template, {var(f"~{n}"): index for n, index in enumerate(indices)})


def _reads(term: Term, prefix: str) -> bool:
    return any(read.data.startswith(prefix) for read in subterms(term, TermOp.READ))
