"""Joins what a reference returns in each region of the sizes into the outputs of one Spec."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, any_of, equal, select, var, within_box
from formalera.engine.interpret.memory import without_theories
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import SpecOutput
from formalera.frontends.pytorch.aten import rewriting
from formalera.frontends.pytorch.aten.arrays import Formula

_Results = Sequence[tuple[Term, list[Formula]]]


def spec_outputs(
    signature: Signature, cases: _Results, names: Sequence[str], ideal: bool = False
) -> tuple[SpecOutput, ...]:
    if len({tuple((x.rank, x.dtype) for x in arrays) for _, arrays in cases}) != 1:
        raise Unsupported("the number, ranks or dtypes of the reference's results depend on the sizes; use --where")
    domain, outputs = Facts.of(signature.domain), []
    infinite = frozenset(t.name for t in signature.tensors if _admits_infinity(t))
    for position, (name, first) in enumerate(zip(names, cases[0][1], strict=True)):
        indices = tuple(var(f"%{d}") for d in range(first.rank))
        arrays = [(region, results[position]) for region, results in cases]
        sizes = tuple(_size(signature, [(region, x.sizes[d]) for region, x in arrays]) for d in range(first.rank))
        marked = without_theories(_formula(domain, arrays, indices), signature)
        formula = rewriting.plain(rewriting.settled(marked, ideal=ideal))
        stable = rewriting.stable(rewriting.settled(marked), infinite)
        if TermOp.UNKNOWN in formula.ops:
            raise Unsupported("the reference may return memory that it never wrote")
        outputs.append(SpecOutput(name, first.dtype, sizes, indices, formula, None if stable is formula else stable))
    return tuple(outputs)


def _admits_infinity(tensor: Buffer) -> bool:
    ends = (tensor.contents.least, tensor.contents.greatest) if tensor.contents else ()
    return any(end.op is TermOp.INFINITY for end in ends)


def _size(signature: Signature, cases: Sequence[tuple[Term, Term]]) -> Term:
    """One term for every region, if there is one."""
    for size in dict.fromkeys([*(size for _, size in cases), *signature.sizes]):
        if all(own is size or Facts.of(region).proves(equal(own, size)) for region, own in cases):
            return size
    return _by_region(Facts.of(signature.domain), cases)


def _formula(domain: Facts, cases: Sequence[tuple[Term, Formula]], indices: Sequence[Term]) -> Term:
    """Most regions come of torch's shortcuts for a size of 1, and there the last one's formula says the same."""
    last = cases[-1][1]
    general = _element(domain, last, indices)

    def own(region: Term, x: Formula) -> Term:
        if x is last:
            return general
        found = _element(Facts.of(region), x, indices)
        inside = Facts.of(region).assume(within_box(indices, x.sizes))
        return general if inside.simplify(general) is found else found

    return _by_region(domain, [(region, own(region, x)) for region, x in cases])


def _element(facts: Facts, x: Formula, indices: Sequence[Term]) -> Term:
    value = facts.assume(within_box(indices, x.sizes)).simplify(x[indices])
    return select(value, ONE, ZERO) if value.sort is Sort.BOOL else value


def _by_region(domain: Facts, cases: Sequence[tuple[Term, Term]]) -> Term:
    regions: dict[Term, list[Term]] = {}
    for region, term in cases:
        regions.setdefault(term, []).append(region)
    *others, result = regions
    for term in reversed(others):
        result = select(any_of(map(domain.gist, regions[term])), term, result)
    return result
