"""A normal form that writes short reductions out, for a kernel that has unrolled them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice
from operator import mul

from formalera.domains.core.limits import LIMITS
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.reductions.reindex import Reduction, short_range
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, reals, scans, select
from formalera.domains.terms.cases import has_bound_variable, is_integer_only
from formalera.domains.terms.core import BINDERS, bound_variables, node, ordered, rebuild, rewritten, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import factors, monomials

_FOLDS = {TermOp.SUM_OVER: (reals.total, reals.add), TermOp.PRODUCT_OVER: (scans.product, reals.multiply)}


def _slices(facts: Facts, r: Reduction) -> Iterator[Reduction]:
    if (short := short_range(facts, r)) is None:
        yield r
        return
    variable, values = short
    for value in values:
        yield from _slices(facts, r.at({variable: value}))


def is_dilated(term: Term) -> bool:
    """Whether it is a reduction that skips elements. Indexed by those, its set no longer shows that it is short."""
    if term.op not in (TermOp.SUM_OVER, TermOp.MAX_OVER):
        return False
    own = bound_variables(term)
    indices = (index for read in subterms(term.args[1], TermOp.READ) for index in read.args)
    steps = ([c for m, c in monomials(index).items() if m in own] for index in indices)
    return any(len(step) == 1 and step[0] not in (1, -1) for step in steps)


def interleaves(term: Term) -> bool:
    """Whether a read skips elements however its loops are tiled. Such sums are slow to merge."""
    indices = (index for read in subterms(term, TermOp.READ) for index in read.args)
    steps = ({m: c for m, c in monomials(index).items() if has_bound_variable(m)} for index in indices)
    return any(step and all(m.op is TermOp.VAR and c > 1 for m, c in step.items()) for step in steps)


class Unrolled(Normaliser):
    """It unrolls closed forms, whose variables no longer depend on the tiling."""

    def normalised(self, facts: Facts, term: Term) -> Term:
        if is_dilated(term) and (written := self._written_out(facts, term)) is not term:
            if term.height == 2:  # Its windows would otherwise be merged, only to be written out.
                written = rewritten(written, term.op, partial(self._written_out, facts))
            return self.normalise_tiled(facts, written)
        return super().normalised(facts, term)

    def normalise(self, facts: Facts, term: Term) -> Term:
        form = super().normalise(facts, term)
        while (written := self._written_out(facts, form)) is not form:
            previous, form = form, super().normalise(facts, written)
            if form is previous:  # Its points merged again.
                break
        return form

    def _written_out(self, facts: Facts, term: Term) -> Term:
        if term.op in (TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.REAL_MAX):
            return rebuild(term, [self._written_out(facts, arg) for arg in term.args])
        if term.op not in BINDERS or term.op in (TermOp.EXISTS, TermOp.SCAN, TermOp.RANKING):
            return term
        slices = list(islice(_slices(facts, whole := Reduction(*unbind(term, facts.free))), LIMITS.unrolled_points + 1))
        if len(slices) > LIMITS.unrolled_points:
            raise powers.TooLarge
        if slices == [whole] or not slices:
            return term
        if term.op is TermOp.MAX_OVER:
            return node(TermOp.REAL_MAX, term.sort, ordered(reals.max_over(*r) for r in slices))
        over, combine = _FOLDS[term.op]
        return reduce(combine, (over(*r) for r in slices))


class Taps(Unrolled):
    """A masked product of reads becomes a product with a 0 or 1 for each bound, so no border is a case of its own."""

    def normalised(self, facts: Facts, term: Term) -> Term:
        form = super().normalised(facts, term)
        if form.op is not TermOp.SELECT or form.args[2] is not ZERO or not is_integer_only(form.args[0]):
            return form
        mask, value, _ = form.args
        # Only what has a value outside the mask too may leave it.
        is_total = all(a.op is TermOp.READ and e == 1 for m in monomials(value) for a, e in factors(m).items())
        if not (is_total and value.sort is Sort.REAL):
            return form
        return reduce(mul, (select(bound, ONE, ZERO) for bound in conjuncts(facts.gist(mask))), value)
