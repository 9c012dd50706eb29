"""The normal form of products over a set, and of exponentials of sums, which are products too.

Both merge as sums do: the factors of a monomial are read as a linear combination of their logarithms.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce

from formalera.domains.normal.reductions.reindex import Reduction, by_reads, count_idle, interval_length
from formalera.domains.normal.reductions.sums import Reductions
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import ONE, Term, TermOp, reals, scans
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import fresh, is_size, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import add_up, as_atom, factors, from_factors, monomials
from formalera.domains.values.signs import is_positive


def product(reductions: Reductions, facts: Facts, reduction: Reduction) -> Term:
    """Splits by factors and by masks, flattens, and re-indexes."""
    return reduce(powers.times, _factors(reductions, facts, reduction), ONE)


def _factors(reductions: Reductions, facts: Facts, reduction: Reduction) -> Iterator[Term]:
    for inner, r in reductions.cases(facts, reduction):
        body = reductions.close(inner, r.body)
        if (mask := reductions.mask(inner, r.variables, body)) is not None:
            yield from (product(reductions, facts, Reduction(r.variables, r.where & c, body)) for c in (mask, ~mask))
            continue
        if (count := _repeats(facts, Reduction(r.variables, r.where, body))) is not None:
            yield _repeated(reductions, facts, body, count)
            continue
        c, common, rest = powers.content(inner, body, positive=False)
        for atom, e in (*common.items(), *((as_atom(t), 1) for t in (rest, ONE * c) if t is not ONE)):
            if atom.op is TermOp.EXP:
                total = reals.total(r.variables, r.where, atom.args[0])
                yield powers.exp(facts, reductions.normal.normalise(facts, total) * e)
            elif e.denominator != 1:
                yield _plain(reductions, facts, Reduction(r.variables, r.where, as_atom(from_factors({atom: e}))))
            elif atom.op is TermOp.PRODUCT_OVER:
                more, where, each = unbind(atom, inner.free | r.free)
                flat = Reduction(r.variables + more, r.where & where, each)
                yield powers.power(facts, product(reductions, facts, flat), e)
            else:
                yield powers.power(facts, _plain(reductions, facts, Reduction(r.variables, r.where, atom)), e)


def _repeats(facts: Facts, r: Reduction) -> Term | None:
    """The number of factors, if they are all the same."""
    if len(r.variables) != 1 or r.variables[0] in r.body.free:
        return None
    count = interval_length(r.variables[0], conjuncts(facts.gist(r.where)))
    return count if count is not None and facts.proves(count >= 0) else None


def _repeated(reductions: Reductions, facts: Facts, base: Term, count: Term) -> Term:
    """base^count, for count >= 0. A base that may be 0 or negative has no logarithm."""
    if count.op is TermOp.CONST:
        return powers.power(facts, base, count.data)
    if is_positive(facts, base):
        return powers.exp(facts, powers.times(count, powers.log(facts, base)))
    (j,) = fresh(1, facts.free | base.free | count.free)
    return scans.product(*reductions.named(facts, Reduction((j,), (j >= 0) & (j < count), base)))


def _one_power(reductions: Reductions, facts: Facts, exponents: Mapping[Term, Number]) -> Term | None:
    """a^m * a^n is a^(m + n)."""
    counts: dict[Term, list[tuple[Term, Term]]] = {}
    for atom, e in exponents.items():
        r = Reduction(*unbind(atom, facts.free)) if atom.op is TermOp.PRODUCT_OVER else None
        count = _repeats(facts, r) if r else ONE
        if count is not None and e > 0 and e.denominator == 1:
            counts.setdefault(r.body if r else atom, []).append((atom, count * e))
    for base, parts in counts.items():
        if len(parts) > 1:
            rest = from_factors({**exponents, **{atom: 0 for atom, _ in parts}})
            return powers.times(rest, _repeated(reductions, facts, base, add_up(count for _, count in parts)))
    return None


def _plain(reductions: Reductions, facts: Facts, reduction: Reduction) -> Term:
    r, idle = by_reads(facts, reduction)
    count, counted = count_idle(facts, r, idle)
    r = reductions.named(facts, counted if count is ONE else Reduction(r.variables + idle, r.where, r.body))
    return scans.product(r.variables, r.where, reductions.normal.normalise(facts.assume(r.where), r.body))


def _is_long(atom: Term) -> bool:
    """A product, or the exponential of a sum whose set moves with an index. A fixed sum has nothing to merge with."""
    inside = factors(atom.args[0]) if atom.op is TermOp.EXP else {}
    sums = (a for a, e in inside.items() if a.op is TermOp.SUM_OVER and e == 1)
    return atom.op is TermOp.PRODUCT_OVER or any(not is_size(v) for a in sums for v in a.args[0].free & a.free)


def _related(exponents: Mapping[Term, Number], long: Term) -> dict[Term, Number]:
    """The factors that might merge with a long one."""
    is_exp = long.op is TermOp.EXP
    same_kind = (a for a in exponents if (a.op is TermOp.EXP) == is_exp and a.op is not TermOp.SUM_OVER)
    return {a: exponents[a] for a in same_kind if tensors_read(a) == tensors_read(long)}


def _merged(reductions: Reductions, facts: Facts, exponents: Mapping[Term, Number]) -> Term | None:
    """The product of related factors in fewer of them, if two merge."""
    if all(atom.op is TermOp.EXP for atom in exponents):
        merged = reductions.merge_once(facts, add_up(atom.args[0] * e for atom, e in exponents.items()))
        return None if merged is None else powers.exp(facts, merged)
    if (power := _one_power(reductions, facts, exponents)) is not None:
        return power
    if any(e.denominator != 1 for e in exponents.values()):
        return None
    logs: dict[Term, Number] = {}
    for atom, e in exponents.items():
        variables, where, body = unbind(atom, facts.free) if atom.op is TermOp.PRODUCT_OVER else ((), ONE, atom)
        marked = reals.formal_log(body.args[0] if body.op is TermOp.GROUP else body)
        logs[reals.total(variables, where, marked) if variables else marked] = e
    merged = reductions.merge_once(facts, add_up(t * e for t, e in logs.items()))
    if merged is None:
        return None
    result = ONE
    for log, e in monomials(merged).items():
        variables, where, marked = unbind(log, facts.free) if log.op is TermOp.SUM_OVER else ((), ONE, log)
        factor = scans.product(variables, where, marked.args[0]) if variables else marked.args[0]
        result = powers.times(result, powers.power(facts, factor, e))
    return result


def merge_factors(reductions: Reductions, facts: Facts, monomial: Term) -> Term | None:
    """An equal form with fewer long factors. One outside a sum moves in, if it merges with one inside."""
    exponents = factors(monomial)
    for long in filter(_is_long, exponents):
        related = _related(exponents, long)
        if len(related) > 1 and (merged := _merged(reductions, facts, related)) is not None:
            return powers.times(from_factors({a: e for a, e in exponents.items() if a not in related}), merged)
    for total in (a for a, e in exponents.items() if a.op is TermOp.SUM_OVER and e == 1 and len(exponents) > 1):
        variables, where, body = unbind(total, facts.free | monomial.free)
        for long in filter(_is_long, factors(body)):
            outer, inner = _related(exponents, long), _related(factors(body), long)
            if outer and (merged := _merged(reductions, facts.assume(where), inner | outer)) is not None:
                moved = powers.times(from_factors({a: e for a, e in factors(body).items() if a not in inner}), merged)
                rest = from_factors({a: e for a, e in exponents.items() if a not in outer and a is not total})
                return powers.times(rest, reductions.normal.normalise(facts, reals.total(variables, where, moved)))
    return None
