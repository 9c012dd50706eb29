"""Names for the values that a formula computes on its way, the same in the kernel and in the reference.

A value is put in normal form and its indices are abstracted. What is left gets a name, and the value is then a read of
a tensor of that name: `x[i, j] - sum(k; x[i, k]) / N` becomes `~3[i, j] / N`. So each stage of a long formula is a
small polynomial. A read of `|t|` stands for the magnitude of the same element of `t`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import groupby, islice, permutations, product
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.bounds import number
from formalera.domains.floats.ranges import Range
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, reals, substitute, var
from formalera.domains.terms.cases import has_bound_variable, number_of, tensors_read
from formalera.domains.terms.core import BINDERS, is_size, rebind, rebuild, subterms, unbind
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import (
    add_up,
    constant_part,
    factors,
    from_factors,
    from_monomials,
    monomials,
    raised,
    separate,
)
from formalera.domains.terms.rounding import filled
from formalera.domains.values.signs import NONNEGATIVE, POSITIVE, SIGNS, signs

_PEAK = "~peak"
_PLAIN = frozenset({TermOp.READ, TermOp.EXP, TermOp.VAR, TermOp.GROUP, TermOp.PI, TermOp.LOG, TermOp.FUNCTION})

# An identity that holds for all positive magnitudes holds at 0 too, by continuity.
SIGNS.term(TermOp.READ)(lambda of, term: POSITIVE if term.name[0] == "|" else None)


def symbol(kind: str, of: Term) -> Term:
    """A quantity of some kind that is not negative, and belongs to the element `of`."""
    return reals.read(f"|{kind}{of.name}|", of.args)


def parameter(position: int) -> Term:
    return var(f"~{position}")


def instance(template: Term, indices: Sequence[Term]) -> Term:
    return substitute(template, {parameter(n): index for n, index in enumerate(indices)})


def _outer(index: Term) -> Term | None:
    """The part of an index that no binder around it moves. With a moving part, it has no constant."""
    if not has_bound_variable(index):
        return index
    rest = separate(index, frozenset(v for v in index.free if v.name[0] == "#"))[1]
    return None if all(map(is_size, rest.free)) else rest - constant_part(rest)


def abstracted(term: Term, indices: list[Term], *, extend: bool = True) -> Term:
    """`term` with parameter n in place of `indices[n]`. With `extend`, other indices and variables are added."""

    def name(index: Term) -> Term:
        if index not in indices and extend:
            indices.append(index)
        return parameter(indices.index(index)) if index in indices else visit(index, False)

    def of_index(index: Term) -> Term:
        outer = _outer(index)
        return visit(index) if outer is None else visit(index - outer) + name(outer)

    def of_condition(poly: Term) -> Term:
        outer = {m: c for m, c in monomials(poly).items() if not has_bound_variable(m) and not _is_scalar(m)}
        moving = from_monomials(outer)
        for n, index in enumerate(indices):
            for sign in (sign for sign in (1, -1) if outer and _is_scalar(moving - index * sign)):
                return visit(poly - index * sign) + parameter(n) * sign
        if not (outer and extend and has_bound_variable(poly)):
            return visit(poly)
        sign = 1 if max(outer.values(), key=lambda c: c * c) > 0 else -1
        return visit(poly - moving) + name(moving * sign) * sign

    @cache
    def visit(t: Term, named: bool = True) -> Term:
        if t.op is TermOp.READ:
            return rebuild(t, [*map(of_index, t.args)])
        if t.op is TermOp.VAR:
            return name(t) if named and not is_size(t) and t.name[0] != "#" else t
        if t.op is TermOp.MOD and named and TermOp.READ not in t.ops and not (has_bound_variable(t) or _is_scalar(t)):
            return name(t)  # A digit, which each tiling takes of another variable.
        if t.op in (TermOp.NONNEGATIVE, TermOp.ZERO):
            return rebuild(t, [of_condition(t.args[0])])
        if t.op is TermOp.AND:  # The order of its parts depends on the indices, and that of the parameters must not.
            return all_of(map(visit, sorted(t.args, key=_bound_names)))
        return rebuild(t, [*map(visit, t.args)])

    return visit(term)


def _bound_names(term: Term) -> list[str]:
    return sorted(variable.name for variable in term.free if has_bound_variable(variable))


def _index_orders(form: Term) -> Iterator[list[Term]]:
    """The outer indices of its reads. Reads of one tensor have no order of their own, so each is tried."""

    def rank(read: Term) -> tuple[str, list[int]]:
        return read.name, [*map(_moving_key, read.args)]

    groups = [list(group) for _, group in groupby(sorted(_reads(form), key=rank), rank)]
    seen = set()
    orders = product(*(islice(permutations(group), LIMITS.index_orders) for group in groups))
    for order in islice(orders, LIMITS.index_orders):
        outer = (_outer(index) for group in order for read in group for index in read.args)
        if (indices := tuple(dict.fromkeys(index for index in outer if index is not None))) not in seen:
            seen.add(indices)
            yield list(indices)


def _moving_key(index: Term) -> int:
    outer = _outer(index)
    return (index if outer is None else index - outer).key


def _reads(term: Term) -> set[Term]:
    """Not those inside an index that is abstracted whole."""
    if term.op is TermOp.READ:
        return {term}.union(*(_reads(index) for index in term.args if has_bound_variable(index)))
    return set().union(*map(_reads, term.args)) if TermOp.READ in term.ops else set()


class Named(NamedTuple):
    """coefficient * product(content) * name, where the content is plain atoms that every term of the value has."""

    coefficient: Number
    content: Mapping[Term, Number]
    name: Term  # A read, or ONE.

    @property
    def value(self) -> Term:
        return from_factors(self.content) * self.name * self.coefficient


class Names:
    def __init__(self, normal: Normaliser) -> None:
        self.normal = normal
        self.meanings: dict[str, Term] = {}  # Over parameters.
        self.spans: dict[str, Range] = {}  # For some symbols, a range that holds every element that a bound reads.
        self._names: dict[Term, tuple[str, Number]] = {}
        self._tensors = cache(self._inputs_of)
        self._peaks: dict[Term, Term] = {}
        self._named: dict[tuple[Facts, Term, bool], Named] = {}

    def named(self, facts: Facts, value: Term, *, whole: bool = False) -> Named:
        """If `whole`, only factors that read no tensor count as content."""
        key = facts, value, whole
        if key not in self._named:
            form = self.normal.normalise(facts, value)
            if any(has_bound_variable(read) and self._weights(read) is not None for read in _summands(form)):
                form = self.normal.normalise(facts, self.spelt_out(value))
            self._named[key] = self._name(facts, form, whole)
        return self._named[key]

    def spelt_out(self, value: Term) -> Term:
        """With its sums of exponentials in place of their names, which depend on how their sets are written."""
        return filled(value, self._weights, TermOp.READ)

    def _weights(self, read: Term) -> Term | None:
        """What it stands for, if that is a sum of exponentials. The sum of such parts is named as the whole is."""
        meaning = self.meanings.get(read.name.strip("|"))
        is_sum = meaning is not None and meaning.op is TermOp.SUM_OVER and meaning.height == 1
        if meaning is None or not is_sum or any(atom.op is not TermOp.EXP for atom in factors(meaning.args[1])):
            return None
        return instance(meaning, read.args)

    def _name(self, facts: Facts, form: Term, whole: bool) -> Named:
        if form is ZERO:
            return Named(0, {}, ONE)
        c, common, rest = powers.content(facts, form, positive=False)
        content = {a: e for a, e in common.items() if _is_scalar(a) or (not whole and _is_plain(a))}
        rest *= from_factors({atom: e for atom, e in common.items() if atom not in content})
        if has_peak(rest) and (resolved := self.resolved(facts, rest)) is not rest:
            inner = self.named(facts, resolved, whole=whole)
            return Named(
                c * inner.coefficient, factors(from_factors(content) * from_factors(inner.content)), inner.name
            )
        if rest is ONE or rest.op is TermOp.READ:
            return Named(c, content, rest)
        scale, read = self.read_for(self._joined(facts, rest))
        return Named(c * scale, content, read)

    def _joined(self, facts: Facts, form: Term) -> Term:
        """A sum of the named sums of chunks, as the one sum that it is."""
        part = form.args[1] if form.op is TermOp.SUM_OVER else form
        meaning = self.meanings.get(part.name.strip("|")) if part is not form and part.op is TermOp.READ else None
        if meaning is None or meaning.op is not TermOp.SUM_OVER:
            return form
        whole = self.normal.normalise(facts, self.unfolded(facts, form))
        return whole if whole.op is TermOp.SUM_OVER and whole.binder.arity == 1 else form

    def unfolded(self, facts: Facts, term: Term) -> Term:
        """With what each name stands for. A magnitude stays, unless it is of a value that is never negative."""
        if TermOp.READ not in term.ops:
            return term
        if term.op in BINDERS:
            variables, where, body = unbind(term, facts.free)
            return rebind(term, variables, where, self.unfolded(facts.assume(where), body))
        if term.op is not TermOp.READ:
            return rebuild(term, [self.unfolded(facts, arg) for arg in term.args])
        if (name := term.name.strip("|")) not in self.meanings:
            return term
        value = self.unfolded(facts, instance(self.meanings[name], term.args))
        return value if name == term.name or signs(facts, value) <= NONNEGATIVE else term

    def read_for(self, form: Term) -> tuple[Number, Term]:
        """(c, read) with form = c * read."""
        candidates = []
        for indices in _index_orders(form):
            template = abstracted(form, indices)
            leading = next(iter(monomials(template).values()))
            candidates.append((template * (1 / Fraction(leading)), leading, indices))
        template, leading, indices = min(candidates, key=lambda candidate: candidate[0].key)
        name, scale = self._names.setdefault(template, (f"~{len(self._names)}", 1))
        self.meanings.setdefault(name, template)
        return leading * scale, reals.read(name, indices)

    def flat(self, facts: Facts, value: Term) -> Term:
        """Its normal form, with a name in place of each atom that is not plain."""

        def plain(atom: Term) -> Term:
            return atom if _is_plain(atom) or _is_scalar(atom) else self.named(facts, atom, whole=True).value

        form = self.normal.normalise(facts, value)
        parts = (_product({plain(a): e for a, e in factors(m).items()}) * c for m, c in monomials(form).items())
        return add_up(parts)

    def magnitude(self, facts: Facts, atoms: Mapping[Term, Number]) -> Term:
        """|product(atoms)|, as a monomial over symbols."""
        result = ONE
        for atom, exponent in atoms.items():
            if atom.op is TermOp.EXP or (atom.op is TermOp.READ and atom.name[0] == "|"):
                own = atom
            elif (value := number_of(atom)) is not None and not (value and abs(math.log(abs(value)) * exponent) > 700):
                result *= number(abs(value) ** float(exponent))
                continue
            elif atom.op is TermOp.GROUP and TermOp.READ not in atom.ops:
                own = atom if atom.args[0].sort is Sort.INT and facts.proves(atom.args[0] >= 0) else self._size(atom)
            elif atom.sort is Sort.INT and TermOp.READ not in atom.ops and facts.proves(atom >= 0):
                own = atom
            else:
                own = self._size(atom)
            result *= from_factors({own: exponent})
        return result

    def _size(self, atom: Term) -> Term:
        return symbol("", atom if atom.op is TermOp.READ else self.read_for(atom)[1])

    def scale(self, facts: Facts, named: Named) -> Term:
        """The magnitude of all but the name."""
        return self.magnitude(facts, named.content) * number(abs(float(named.coefficient)))

    def size(self, facts: Facts, named: Named) -> Term:
        return self.scale(facts, named) * self.magnitude(facts, factors(named.name))

    def tensors(self, value: Term) -> frozenset[str]:
        """The inputs that a value is made from."""
        return frozenset().union(*(self._tensors(name.strip("|")) for name in tensors_read(value)))

    def _inputs_of(self, name: str) -> frozenset[str]:
        return self.tensors(self.meanings[name]) if name in self.meanings else frozenset({name})

    def within(self, size: Term, span: Range) -> Term:
        """Records that a symbol's magnitude lies in `span` at this element."""
        for name in [size.name] if size.op is TermOp.READ else ():
            own = Range(span.least, span.largest)
            self.spans[name] = self.spans.get(name, own).join(own)
        return size

    def peak(self, maximum: Term) -> Term:
        """A name for a maximum by its spelling. Most cancel as shifts, and so never need a normal form."""
        if maximum not in self._peaks:
            indices = sorted((v for v in maximum.free if not is_size(v)), key=lambda v: v.name)
            name = f"{_PEAK}{len(self._peaks)}"
            self.meanings[name] = substitute(maximum, {v: parameter(n) for n, v in enumerate(indices)})
            self._peaks[maximum] = reals.read(name, indices)
        return self._peaks[maximum]

    def resolved(self, facts: Facts, term: Term) -> Term:
        """With each maximum named by its value."""
        if not has_peak(term):
            return term
        if term.op in BINDERS:
            variables, where, body = unbind(term, facts.free)
            return rebind(term, variables, where, self.resolved(facts.assume(where), body))
        if term.op is not TermOp.READ:
            return rebuild(term, [self.resolved(facts, arg) for arg in term.args])
        meaning = self.resolved(facts, instance(self.meanings[term.name.strip("|")], term.args))
        named = self.named(facts, meaning, whole=True)
        return self.size(facts, named) if term.name[0] == "|" else named.value


def _summands(form: Term) -> Iterator[Term]:
    """The reads that are the whole body of a sum."""
    return (total.args[1] for total in subterms(form, TermOp.SUM_OVER) if total.args[1].op is TermOp.READ)


def has_peak(term: Term) -> bool:
    return any(read.name.lstrip("|").startswith(_PEAK) for read in subterms(term, TermOp.READ))


def _product(exponents: Mapping[Term, Number]) -> Term:
    return raised(exponents.values(), *exponents)


def _is_scalar(atom: Term) -> bool:
    return TermOp.READ not in atom.ops and all(map(is_size, atom.free))


def _is_plain(atom: Term) -> bool:
    return atom.op in _PLAIN and not atom.height
