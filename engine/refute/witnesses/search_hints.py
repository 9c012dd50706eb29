"""The sizes, elements and values that the kernels single out. They only say where to look."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import ceil, inf, isfinite, log10, prod

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.polyhedra.instances import denies_an_element, without_denials
from formalera.domains.terms import Term, TermOp, all_of, equal
from formalera.domains.terms.core import BINDERS, subterms
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ
from formalera.engine.refute.replay.patterns import Pattern, constant_pattern, normal

Point = Mapping[Term, int]
_COMPARING = {Primitive.LESS, Primitive.LESS_EQUAL, Primitive.EQUAL, Primitive.MINIMUM, Primitive.MAXIMUM}
_CARRYING = {Primitive.CAST, Primitive.BROADCAST, Primitive.RESHAPE, Primitive.NEGATE}
_EXACT = (0, 1, -1, 2, 0.5, inf, -inf)
_LEAST_MASK, _GREATEST_MASK, _LARGE = 100, 1e9, 1 << 14
_TERMS, _COLUMNS = 37, 9  # Enough terms in a reduction, and elements in a row, for chance to play no part.


def has_inexact_literals(analysis: Analysis) -> bool:
    floats = (op for op in analysis.operations() if op.result and op.result.dtype.is_float)
    return any(TermOp.LITERAL in formula.ops for formula in analysis.torch_formulas()) or any(
        op.primitive is Primitive.SCALAR or (op.primitive is Primitive.LITERAL and op.attribute not in _EXACT)
        for op in floats
    )


def _compared(analysis: Analysis) -> Iterator[tuple[Op, int | float]]:
    """Each constant that a kernel compares something with."""
    constants: dict[Register | None, int | float] = {}
    for op in analysis.operations():
        if op.primitive is Primitive.LITERAL:
            constants[op.result] = op.attribute
        elif op.primitive in _CARRYING and op.operands[0] in constants:
            constants[op.result] = constants[op.operands[0]] * (-1 if op.primitive is Primitive.NEGATE else 1)
        elif op.primitive in _COMPARING:
            yield from ((op, constants[operand]) for operand in op.operands if operand in constants)


def thresholds(analysis: Analysis) -> list[float]:
    found = (float(c) for op, c in _compared(analysis) if op.operands[0].dtype.is_float and c and isfinite(c))
    return list(dict.fromkeys(found))[: LIMITS.landmarks]


def past_masks(analysis: Analysis) -> list[Pattern]:
    """Inputs at which the weight of a masked lane may count, in a kernel that exponentiates.

    A score, or a product of two, may outweigh a number that stands for -inf. And -inf itself may be made finite, as by
    a soft cap. Every search comes to low scores in the end, but one on large tensors may not get that far.
    """
    if not analysis.exponentiates():
        return []
    literals = {op.attribute for op in analysis.operations() if op.primitive is Primitive.LITERAL}
    finite = [ceil(log10(-number)) for number in literals if -_GREATEST_MASK <= number <= -_LEAST_MASK]
    exponents = (min(finite) // 2 + 1, min(finite) + 1) if finite else ()
    least = (prod(analysis.facts.box.bounds(size).lo for size in t.sizes) for t in analysis.signature.tensors)
    is_large = -inf in literals and max(least, default=0) > _LARGE
    return [*(normal(exponent) for exponent in exponents if exponent < 6), *[constant_pattern(-1e4)] * is_large]


def compared_integers(analysis: Analysis) -> set[int]:
    return {int(c) for op, c in _compared(analysis) if op.operands[0].dtype.is_integer}


def landmarks(analysis: Analysis, indices: Sequence[Term]) -> Iterator[Term]:
    """Conditions that put a size, or an index of the output, at an integer that a kernel tests for or just past it."""
    found = ((op.primitive is Primitive.EQUAL, c) for op, c in _compared(analysis) if op.operands[0].dtype.is_integer)
    for exactly, c in sorted({(exactly, int(c)) for exactly, c in found if c > 2}, reverse=True)[: LIMITS.landmarks]:
        for variable in (*reversed(analysis.signature.sizes), *(indices if exactly else ())):
            yield equal(variable, c) if exactly else variable >= c + 2


def paths(analysis: Analysis, trips: int) -> list[Term]:
    """For each way to an access, the condition that it is taken and that each loop around it runs `trips` times."""
    sites = (access.site for accesses in analysis.accesses for access in accesses if access.site.statement)
    found = (site.path & all_of(counter >= trips - 1 for counter in site.counters) for site in sites)
    return [path for path in dict.fromkeys(found) if TermOp.UNKNOWN not in path.ops]


def size_branches(analysis: Analysis) -> list[Term]:
    """Conditions on the sizes alone that choose a value, or whether it is written."""
    sizes = frozenset(analysis.signature.sizes)
    writes = [access for accesses in analysis.accesses for access in accesses if access.kind != READ]
    found = [choice.args[0] for write in writes for choice in subterms(write.value, TermOp.SELECT)]
    found += [part for write in writes for part in subterms(write.site.path, TermOp.NONNEGATIVE, TermOp.ZERO)]
    return [c for c in dict.fromkeys(found) if c.free and c.free <= sizes and ignores_data(c)]


def wanted(
    formula: Term, shape: Sequence[Term], sizes: Sequence[Term], rows: int = 1, terms: int = _TERMS
) -> dict[Term, int]:
    """Sizes at which an output is not degenerate, and is still cheap."""
    floor = dict.fromkeys(shape[-1].free if shape else (), _COLUMNS)
    floor |= dict.fromkeys(shape[-2].free if len(shape) > 1 and rows > 1 else (), rows)
    floor |= {size: terms for reduction in subterms(formula, *BINDERS) for size in reduction.args[0].free}
    return {size: floor[size] for size in sizes if size in floor}


def ordinary_point(analysis: Analysis, facts: Facts, floor: Point, trips: int) -> Point | None:
    """Sizes that reach `floor`, and at which each loop runs `trips` times, as far as the facts allow."""
    sizes, condition = analysis.signature.sizes, facts.condition
    condition = without_denials(condition) if analysis.signature.predicates else condition
    point = smallest_point(condition, sizes)
    if point is None:
        return None
    for path in paths(analysis, trips) if trips > 1 else ():
        if not holds(path, point):
            held = all_of(size >= point[size] for size in sizes)
            point = smallest_point(condition & held & path, sizes) or point
    for size, least in floor.items():
        least = int(min(least, facts.box.bounds(size).hi))
        # The facts may ask for a multiple of something.
        for value in (least, -(-least // 16) * 16, 64, 128) if point[size] < least else ():
            if holds(condition, {**point, size: value}):
                point[size] = value
                break
    return point


def ignores_data(term: Term) -> bool:
    return term.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN})


def holds(condition: Term, point: Point) -> bool:
    """What is said of all elements is left to the draw of the inputs."""
    condition = all_of(part for part in conjuncts(condition) if not denies_an_element(part))
    with suppress(NotEvaluable):
        return bool(evaluate(condition, dict.fromkeys(condition.free, 0) | {**point}))
    return False
