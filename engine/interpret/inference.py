"""Properties of the integer tensors that a wrapper computes, such as that a cumulative sum of counts is offsets.

Such a tensor is read as an input with a theory would be, under a name that its formula decides. With g(0..n-1) as keys,
and R[e] the number of them below e, which are offsets:

    a histogram of g       R[e + 1] - R[e]
    g, sorted              the segment of R that holds the index
    an argsort             a permutation
    a cumulative sum       offsets, if no step is negative
    a scatter              a permutation that finds the writer, if no two write one element
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, const, equal, reals, select, var, within_box
from formalera.domains.terms.cases import has_bound_variable, tensors_read
from formalera.domains.terms.core import replace, substitute, subterms, unbind
from formalera.domains.terms.integers import within
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part, divide, monomials
from formalera.domains.terms.scatters import Scatter, as_scatter
from formalera.domains.theories.axioms import element_under
from formalera.domains.theories.computed import INDEX, Pairing, Sums, Written, at
from formalera.domains.theories.distinct import Distinct, element_at
from formalera.domains.theories.offsets import Offsets, bounds_in, segment_of, with_known_ends
from formalera.domains.theories.theory import Theory
from formalera.engine.ir.spec import Spec

Kind = tuple[TermOp, Sort, frozenset[str]]
COMPUTED = "computed "  # Starts a name that no input can have.
_RANKS, _IN_ROWS = Offsets("offsets", rank=1), Distinct("distinct in rows", in_rows=True)
_IMPROPER = frozenset({TermOp.UNKNOWN, TermOp.TRUNCATE, TermOp.TRUNCDIV, TermOp.TRUNCMOD})
_OTHER = var("@inferred too")


def kinds_in(spec: Spec | None) -> frozenset[Kind]:
    """The sorts and the sums of integers that a spec has too. Those keep their formulas, to be compared with its."""
    formulas = [y.formula for y in (*spec.outputs, *spec.updates)] if spec else []
    return frozenset().union(*map(_kinds, formulas))


@lru_cache(maxsize=64)
def _kinds(formula: Term) -> frozenset[Kind]:
    found = subterms(formula, TermOp.RANKING, TermOp.SUM_OVER)
    return frozenset(_kind(t) for t in found if t.op is TermOp.RANKING or t.sort is Sort.INT)


def _kind(binder: Term) -> Kind:
    return binder.op, binder.sort, frozenset(tensors_read(binder))


def inferred(
    facts: Facts, stage: int, value: Term, indices: Sequence[Term], sizes: Sequence[Term], kept: frozenset[Kind]
) -> Term:
    """The same element of an integer tensor, with all that is inferred of it."""
    if not (indices and value.sort is Sort.INT and TermOp.READ in value.ops):
        return value
    if not (value.height or any(name.startswith(COMPUTED) for name in tensors_read(value))):
        return value
    return _Inference(facts, stage, tuple(indices), tuple(sizes)).of(value, kept)


def _element(theory: Theory, parts: Iterable[object], indices: Sequence[Term], *declared: Term) -> Term:
    name = " ".join(f"{part.key:x}" if isinstance(part, Term) else str(part) for part in parts)
    return element_under(theory, reals.read(COMPUTED + name, indices, Sort.INT), *declared)


@dataclass(frozen=True)
class _Inference:
    facts: Facts
    stage: int
    indices: tuple[Term, ...]
    sizes: tuple[Term, ...]

    @property
    def _inside(self) -> Facts:
        return self.facts.assume(within_box(self.indices, self.sizes))

    def of(self, value: Term, kept: frozenset[Kind]) -> Term:
        is_vector = len(self.indices) == 1 and self.indices[0] is not ZERO
        if is_vector and (scatter := as_scatter(value, self._inside.free)):
            found = None if _kind(value.args[1].args[1]) in kept else self._scattered(scatter)
            return value if found is None else found
        plain = self._inside.simplify(value)
        for place in (t for t in subterms(plain, TermOp.BOUNDED) if t.args[0].op is TermOp.PLACE):
            is_open = _kind(place.args[0].args[0]) not in kept and not has_bound_variable(place)
            if is_open and (found := self._sorted(plain, place)) is not None:
                return found
        for total in subterms(plain, TermOp.SUM_OVER) if is_vector else ():
            is_open = total.sort is Sort.INT and total.binder.arity == 1 and _kind(total) not in kept
            if is_open and not has_bound_variable(total) and (found := self._summed(total)) is not None:
                return self._inside.simplify(replace(plain, {total: found}))
        return self._as_starts(plain) if not plain.height else value

    def _formula(self, term: Term, variable: Term, count: Term) -> Term | None:
        """Over INDEX, if it depends on nothing else but sizes, and has a proper value at each index."""
        formula = self._below(count).simplify(substitute(term, {variable: INDEX}))
        is_closed = formula.free | count.free <= self.facts.free | {INDEX} and INDEX not in count.free
        is_proper = formula.sort is Sort.INT and _IMPROPER.isdisjoint(formula.ops) and TermOp.READ not in count.ops
        return formula if is_closed and is_proper and self.facts.proves(count >= 1) else None

    def _below(self, count: Term) -> Facts:
        return self.facts.assume(within_box([INDEX], [count]))

    def _range(self, formula: Term, count: Term) -> tuple[Term, Term] | None:
        facts, atom = self._below(count), formula - (shift := constant_part(formula))
        if atom.op in (TermOp.BOUNDED, TermOp.SEGMENT):
            ends = atom.args[1:3] if atom.op is TermOp.BOUNDED else (ZERO, atom.args[1].args[3] - 2)
            least, greatest = (end + shift for end in ends)
            are_sizes = (least.free | greatest.free) <= self.facts.free and TermOp.READ not in least.ops | greatest.ops
            if are_sizes and facts.proves((least <= formula) & (formula <= greatest)):
                return least, greatest
        span = facts.box.bounds(formula)
        return None if math.isinf(span.hi - span.lo) else (const(int(span.lo)), const(int(span.hi)))

    def _ranks(self, keys: Term, count: Term) -> tuple[Term, Term] | None:
        """R[0] of the keys less their least possible value, and that value."""
        if (ends := self._range(keys, count)) is None:
            return None
        least, greatest = ends
        return _element(_RANKS, ("ranks", keys, count), [ZERO], ZERO, count, greatest - least + 2), least

    def _sorted(self, value: Term, place: Term) -> Term | None:
        (ranking, k, taken), ties, length = place.args[0].args, place.args[0].data, place.args[2] + 1
        if k is not self.indices[-1] or k in ranking.free or TermOp.UNKNOWN in ranking.ops or TermOp.READ in length.ops:
            return None
        if not self.facts.proves(length >= 1):  # An element's range must not be empty.
            return None
        (j,), _, key = unbind(ranking, self._inside.free)
        keys = self._formula(-1 - key, j, length) if key.sort is Sort.INT and len(self.indices) == 1 else None
        ranks = None if keys is None or ties == "unsorted" else self._ranks(keys, length)
        name = ("order", ranking, ties, taken, *self.sizes)
        if keys is None or ranks is None:
            row = _element(_IN_ROWS, name, self.indices, ZERO, length - 1, *self.sizes)
            return row if value is place and ties != "unseen" else None
        rising = segment_of(ranks[0], INDEX) + ranks[1]
        for sign in (1, -1):
            if (rest := value - self._inside.simplify(at(keys, place)) * sign).op is TermOp.CONST:
                return at(rising, k) * sign + rest
        theory = Pairing("sorted order", rank=1, count=length, of_value=keys, of_index=rising)
        return _element(theory, name, [k], ZERO, length - 1, length) if value is place else None

    def _summed(self, total: Term) -> Term | None:
        ((j,), where, body), (i,), (size,) = unbind(total, self._inside.free), self.indices, self.sizes
        if where is (j >= 0) & (j <= i):
            step = self._formula(body, j, size)
            return None if step is None else self._sums(step, size, i + 1)
        if body.op is TermOp.SELECT and body.args[1:] == (ONE, ZERO):
            where, body = where & body.args[0], ONE
        found = self._placed(j, where) if body is ONE else None
        if found is None or (ranks := self._ranks(*found)) is None:
            return None
        return element_at(ranks[0], [i - ranks[1] + 1]) - element_at(ranks[0], [i - ranks[1]])

    def _placed(self, j: Term, where: Term) -> tuple[Term, Term] | None:
        """(g, n), if it is 0 <= j < n and g(j) == the index."""
        (i,), parts = self.indices, conjuncts(where)
        tests = [part for part in parts if part.op is TermOp.ZERO and monomials(part.args[0]).get(i) in (1, -1)]
        box = all_of(part for part in parts if part not in tests)
        counts = (part.args[0] + j + 1 for part in conjuncts(box) if part.op is TermOp.NONNEGATIVE)
        count = next((n for n in counts if j not in n.free and box is within_box([j], [n])), None)
        if count is None or len(tests) != 1:
            return None
        keys = self._formula(i - tests[0].args[0] * monomials(tests[0].args[0])[i], j, count)
        return None if keys is None else (keys, count)

    def _sums(self, step: Term, count: Term, end: Term) -> Term | None:
        """The sum of the steps before `end`."""
        for start in bounds_in(step):
            if step is at(start, INDEX + 1) - start:
                return with_known_ends(at(start, end) - at(start, ZERO))
        scale = math.gcd(*map(int, monomials(step).values())) or 1
        step = divide(step, const(scale))[0]
        if TermOp.READ not in step.ops or not self._below(count).proves(step >= 0):
            return None
        if (most := self._most(step, count)) is None:
            return None
        whole = within(reals.read(f"{COMPUTED}total {step.key:x} {count.key:x}", [], Sort.INT), 0, most)
        return _element(Sums("sums", rank=1, step=step), ("sums", step, count), [end], ZERO, whole, count + 1) * scale

    def _most(self, step: Term, count: Term) -> Term | None:
        """A bound on the sum of all the steps. The lengths of segments add up to at most their range."""
        if step.op is TermOp.FLOORDIV and step.args[1].op is TermOp.CONST and step.args[1].integer > 0:
            return None if (most := self._most(step.args[0], count)) is None else most // step.args[1]
        for start in bounds_in(step):
            rest = step - at(start, INDEX + 1) + start
            if rest.op is TermOp.CONST and rest.integer >= 0 and TermOp.READ not in start.args[2].ops:
                return start.args[2] - start.args[1] + rest * count
        ends = self._range(step, count)
        return ends[1] * count if ends and self.facts.proves(ends[1] >= 0) else None

    def _as_starts(self, value: Term) -> Term:
        """A cumulative sum less its last step is the one before it. So is one with a 0 put in front."""
        if value.op is TermOp.SELECT:
            for padded, arm, test in (*value.args[1:], value.args[0]), (*value.args[:0:-1], ~value.args[0]):
                if with_known_ends(self._inside.assume(test).simplify(arm)) is padded:
                    return arm
        for end in (end for end in bounds_in(value) if isinstance(end.data, Sums)):
            before = end.args[0].args[0] - 1
            gap = element_at(end, [before]) + self._inside.simplify(at(end.data.step, before)) - end
            shorter = value + gap * monomials(value).get(end, 0)
            is_shorter = len(monomials(shorter)) < len(monomials(value))
            value = shorter if is_shorter and self._inside.proves(within_box([before], [end.args[3] - 1])) else value
        return value

    def _scattered(self, scatter: Scatter) -> Term | None:
        (j, *others), (i,), (size,) = scatter.variables, self.indices, self.sizes
        if others or (found := self._placed(j, scatter.hits)) is None:
            return None
        (place, count), old = found, self._inside.simplify(scatter.old)
        if (value := self._formula(scatter.value, j, count)) is None:
            return None
        one = self._below(count)
        two = one.assume(within_box([_OTHER], [count]) & (INDEX < _OTHER))
        if one.proves(within_box([place], [size])) and two.proves(~equal(place, at(place, _OTHER))):
            # Where nothing is written, the permutation has the numbers from `count` on.
            theory = Pairing("writers", rank=1, count=count, of_value=place)
            writer = _element(theory, ("writer", place, count, size), [i], ZERO, size - 1, size)
            return self._inside.simplify(select(writer < count, at(value, writer), old))
        ends, is_one = self._range(value, count), equal(place, at(place, _OTHER))
        if not (ends and _IMPROPER.isdisjoint(old.ops) and self._inside.proves((ends[0] <= old) & (old <= ends[1]))):
            return None
        if not two.assume(is_one).proves(equal(value, at(value, _OTHER))):  # Any writer may win, in each call anew.
            return within(reals.read(f"{COMPUTED}winner {self.stage}", [i], Sort.INT), *ends)
        written = Written("written", rank=1, count=count, place=place, value=value)
        return _element(written, ("written", place, value, count, old), [i], *ends, size)
